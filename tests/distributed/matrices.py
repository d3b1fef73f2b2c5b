"""Scenarios for Muon: each matrix is orthogonalized once and whole, and only replicas share."""

import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from fusedopt import Muon
from fusedopt.engine.orthogonalize import newton_schulz
from fusedopt.optim.features import replicas
from tests.distributed.ranks import WHOLE, gathered, grid, load, mesh, scenario, whole
from tests.optim import harness as h

# The passes do not change with the ranks, so the compiled CPU loops would add nothing.
muon_scenario = functools.partial(scenario, backends=("torch", "cuda"))
WIDTHS = (6, 10, 14, 10, 14, 3)


@contextlib.contextmanager
def counting_matrices():
    """Yields the shapes of the matrices that this rank orthogonalizes."""
    shapes, plain = [], newton_schulz.orthogonalize

    def counted(stacks):
        shapes.extend(tuple(matrix.shape) for stack in stacks for matrix in stack.values)
        plain(stacks)

    with mock.patch.object(newton_schulz, "orthogonalize", counted):
        yield shapes


def of_every_rank(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_divided(shapes, total):
    counts = of_every_rank(len(shapes))
    assert sum(counts) == total and max(counts) < total, counts


def assert_same_moves(got, wanted, start):
    """Another order of summation may flip a 16-bit rounding here and there."""
    for new, exact, old in zip(got, wanted, start, strict=True):
        assert (whole(new) - exact).norm() <= 0.01 * (exact - old).norm(), new.shape


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(*map(nn.Linear, WIDTHS, WIDTHS[1:])).to(h.DEVICE)


def backward(model, seed):
    torch.manual_seed(seed)
    model.zero_grad()
    model(torch.randn(32, WIDTHS[0]).to(h.DEVICE)).sin().sum().backward()


def assert_steps_as_alone(wrapper, optimizer, backward_pass, steps=3):
    """Each rank's steps are those of an optimizer that has its gradients and knows no ranks."""
    start, twin = h.copies(wrapper.parameters()), copy.deepcopy(wrapper.module)
    alone = Muon(twin, split_across_replicas=False)
    for step in range(steps):
        backward_pass(step + 10 * dist.get_rank())
        for mine, other in zip(wrapper.parameters(), twin.parameters(), strict=True):
            other.grad = None if mine.grad is None else mine.grad.clone()
        alone.step()
        with counting_matrices() as shapes:
            optimizer.step()
    assert_same_moves(wrapper.parameters(), twin.parameters(), start)
    return shapes  # of the last step


@muon_scenario
def ddp_ranks_divide_the_matrices_and_stay_identical(folder):
    for optimizer_first in (True, False):
        optimizer = Muon(model := perceptron()) if optimizer_first else None
        wrapper = DistributedDataParallel(model if optimizer_first else perceptron())
        if not optimizer_first:
            wrapper.register_comm_hook(None, default_hooks.allreduce_hook)
        optimizer = optimizer or Muon(wrapper, split_across_replicas="unchecked")
        for steps in (1, 2):
            optimizer.state.clear()
            both = wrapper, optimizer, functools.partial(backward, wrapper)
            assert_divided(assert_steps_as_alone(*both, steps), 4)
        h.assert_identical(*of_every_rank({k: v.cpu() for k, v in h.snapshot(optimizer).items()}))


@muon_scenario
def ddp_ranks_share_past_a_skip_until_they_load_different_state(folder):
    wrapper = DistributedDataParallel(perceptron())
    optimizer = Muon(wrapper, max_grad_norm=1.0)
    for step in range(4):
        backward(wrapper, step + 10 * dist.get_rank())
        wrapper.module[0].bias.grad[0] = torch.inf if step == 0 else 0
        with counting_matrices() as shapes, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the optimizer skipped")
            optimizer.step()
        assert_divided(shapes, 4)
    assert optimizer.skipped_steps == 1
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["momentum_buffer"] += dist.get_rank()
    optimizer.load_state_dict(saved)
    backward(wrapper, 0)
    with counting_matrices() as shapes:
        optimizer.step()
    assert len(shapes) == 4


@muon_scenario
def ranks_whose_gradients_differ_are_not_mixed(folder):
    def unsynchronized(wrapper, seed):
        with wrapper.no_sync():
            backward(wrapper, seed)

    def bypassed(wrapper, seed):
        backward(wrapper.module, seed)

    def edited(wrapper, seed):
        backward(wrapper, seed)
        wrapper.module[2].weight.grad.mul_(1 - 2 * dist.get_rank())

    def edited_late(wrapper, seed):
        (edited if seed % 10 == 2 else backward)(wrapper, seed)

    def local_at_first(wrapper, seed):  # this parts the momenta, though not the later gradients
        (backward if seed % 10 else unsynchronized)(wrapper, seed)

    def hooked(wrapper, seed):
        if not seed % 10:
            wrapper.register_comm_hook(None, debugging_hooks.noop_hook)
        backward(wrapper, seed)

    def thawed(wrapper, seed):  # after it was wrapped, so that its gradient is not averaged
        wrapper.module[2].weight.requires_grad_(seed % 10 > 0)
        backward(wrapper, seed)

    def dropped(wrapper, seed):
        backward(wrapper, seed)
        if dist.get_rank():
            wrapper.module[2].weight.grad = None

    ways = unsynchronized, bypassed, edited, edited_late, local_at_first, hooked, thawed, dropped
    for way in ways:
        model = perceptron()
        model[2].weight.requires_grad_(way is not thawed)
        wrapper = DistributedDataParallel(model)
        # With its own `eps`, the meeting that fails is not counted with those of other scenarios.
        optimizer = Muon(wrapper, eps=2e-7 if way is dropped else 1e-7)
        with mock.patch.object(replicas, "MEETING_SECONDS", 0.05 if way is dropped else 10):
            shapes = assert_steps_as_alone(wrapper, optimizer, functools.partial(way, wrapper))
        assert len(shapes) == 4 - (way is dropped and dist.get_rank()), way


@scenario(backends=["torch"])
def a_parameter_outside_the_wrapper_ends_the_sharing(folder):
    wrapper, outside = DistributedDataParallel(perceptron()), nn.Parameter(torch.ones(3))
    for trained in (False, True):  # its overflow would make a GradScaler skip on one rank alone
        optimizer = Muon([*wrapper.parameters(), outside.requires_grad_(trained)], model=wrapper)
        backward(wrapper, 0)
        with counting_matrices() as shapes:
            optimizer.step()
        assert (len(shapes) == 4) == trained


@muon_scenario
def a_rank_that_leaves_out_a_step_ends_the_sharing(folder):
    wrapper, rank = DistributedDataParallel(perceptron()), dist.get_rank()
    optimizer, leaves_out = Muon(wrapper), {2} if rank else set()
    for step in range(2):
        backward(wrapper, step), optimizer.step()
    with (
        mock.patch.object(replicas, "MEETING_SECONDS", 0.05),
        pytest.warns(UserWarning, match="did not join"),
    ):
        for step in range(2, 5):
            backward(wrapper, step)
            if step not in leaves_out:
                with counting_matrices() as shapes:
                    optimizer.step()
                assert len(shapes) == 4


@scenario(backends=["cuda"])
def a_graph_divides_the_matrices_only_if_unchecked(folder):
    wrapper = DistributedDataParallel(perceptron())
    checked, unchecked = (replicas.Replicas(checks) for checks in (True, False))
    backward(wrapper, 0)
    with mock.patch.object(replicas.cuda_driver, "capturing", lambda: True):
        for each in (checked, unchecked):
            each.begin_step([{"params": list(wrapper.parameters())}], {})
    assert checked.group is None and unchecked.group is wrapper.process_group


@scenario(backends=["torch"])
def ranks_that_step_apart_do_not_hang(folder):
    rank, wrapper = dist.get_rank(), DistributedDataParallel(perceptron())
    matrices = [layer.weight for layer in wrapper.module]
    with mock.patch.object(replicas, "MEETING_SECONDS", 0.05):
        for held in (matrices[rank::2], matrices * (rank == 0)):  # other parts; one rank alone
            optimizer = Muon([{"params": held}])
            for step in range(2):
                backward(wrapper, step)
                with counting_matrices() as shapes:
                    optimizer.step()
                assert len(shapes) == len(held)
    optimizer = Muon(wrapper)
    backward(wrapper, 0), optimizer.step()
    if rank == 0:
        backward(wrapper.module, 0), optimizer.step()
    with wrapper.join():
        for step in range(1 + rank):
            backward(wrapper, step), optimizer.step()
    zero = ZeroRedundancyOptimizer(matrices, Muon, lr=0.02)
    backward(wrapper, 0), zero.step()
    assert zero.optim._replicas is None
    h.assert_identical(*of_every_rank([matrix.detach() for matrix in matrices]))


def assert_whole_matrices(device_mesh, cases, **group):
    """Each case is a shape and its placements. Returns the calls of all-to-all in a step."""
    plain = h.parameters([shape for shape, _ in cases])
    start, placed = h.copies(plain), [placements for _, placements in cases]
    params = [
        nn.Parameter(distribute_tensor(param.detach().clone(), device_mesh, placements))
        for param, placements in zip(plain, placed, strict=True)
    ]
    single, sharded = (Muon([{"params": each, **group}], lr=0.02) for each in (plain, params))
    for step in range(2):
        h.give_gradients(step, single)
        for param, source in zip(params, plain, strict=True):
            param.grad = distribute_tensor(source.grad, device_mesh, param.placements)
        with counting_matrices() as all_shapes:
            single.step()
        with (
            counting_matrices() as shapes,
            mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        ):
            sharded.step()
    assert_same_moves(params, plain, start)
    assert_divided(shapes, len(all_shapes))
    return exchanges.call_count


@muon_scenario
def uneven_and_empty_shards_give_the_whole_matrixs_step(folder):
    rows, columns = [Shard(0)], [Shard(1)]
    cases = [((7, 20), rows)] * 3 + [((7, 20), columns), ((20, 9), columns), ((1, 9), rows)]
    cases += [((9, 1), columns), ((5, 3, 2, 2), rows), ((5, 3, 2, 2), columns)]
    cases += [((3, 5, 9), columns), ((3, 5, 9), [Shard(2)])]
    assert assert_whole_matrices(mesh(), cases) == 2
    whole_ones = [((3, 5, 9), rows), ((1, 5, 9), rows), ((4, 6), [Replicate()])]
    assert assert_whole_matrices(mesh(), whole_ones) == 0
    assert assert_whole_matrices(mesh(), [((3, 5, 9), rows)] * 2, flatten=True) == 2


@muon_scenario(ranks=4)
def any_placements_on_a_grid_give_the_whole_matrixs_step(folder):
    kinds = Shard(0), Shard(1), Replicate()
    placed = [[first, second] for first in kinds for second in kinds]
    cases = [(shape, each) for each in placed for shape in ((7, 13), (13, 3), (3, 5, 7))]
    assert_whole_matrices(grid(), cases)


def assert_trains_as_one_process(model):
    start, single = h.copies(perceptron().parameters()), perceptron()
    both = [Muon(each, max_grad_norm=1.0, ema_decay=0.5) for each in (model, single)]
    for step in range(2):
        backward(model, step), backward(single, step)
        both[1].step()
        with counting_matrices() as shapes:
            both[0].step()
    assert_same_moves(model.parameters(), single.parameters(), start)
    assert_divided(shapes, 4)
    return both[0]


@muon_scenario
def fsdp2_trains_resumes_and_steps_in_backward(folder):
    model, twin, third = (fully_shard(perceptron(), mesh=mesh()) for _ in range(3))
    unbroken = assert_trains_as_one_process(model)
    resumed = Muon(twin, max_grad_norm=1.0, ema_decay=0.5)
    load(twin, resumed, copy.deepcopy(get_state_dict(model, unbroken, options=WHOLE)), WHOLE)
    for each, optimizer in ((model, unbroken), (twin, resumed)):
        backward(each, 2), optimizer.step()
    h.assert_identical(gathered(resumed), gathered(unbroken))
    start, single = h.copies(perceptron().parameters()), perceptron()
    with Muon(third).step_in_backward(bucket_bytes=800):
        backward(third, 0)
    backward(single, 0), Muon(single).step()
    assert_same_moves(third.parameters(), single.parameters(), start)


@muon_scenario(ranks=4)
def hybrid_sharding_and_fsdp2_over_tensor_parallel(folder):
    both = grid()
    assert_trains_as_one_process(fully_shard(perceptron(), mesh=both))
    plan = dict(zip("0123", [ColwiseParallel(), RowwiseParallel()] * 2, strict=True))
    model = parallelize_module(perceptron(), both["tp"], plan)
    assert_trains_as_one_process(fully_shard(model, mesh=both["dp"]))


@scenario(backends=["cuda"])
def fsdp1_is_refused(folder):
    for original in (False, True):
        with pytest.raises(ValueError, match="FSDP2"):
            Muon(FullyShardedDataParallel(perceptron(), use_orig_params=original))
