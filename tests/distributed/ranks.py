"""Scenarios that every rank runs. Each compares its share with one process that has it all."""

import copy
import datetime
import functools
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedopt
from tests.optim import harness as h
from tests.optim.conftest import running_on

EVERYTHING = {"max_grad_norm": 0.3, "l1_decay": 0.01, "max_weight_norm": 0.5, "ema_decay": 0.5}
CODED = {"state_dtype": torch.int8, "master_weights": True, "ema_decay": 0.5}
TIMEOUT = datetime.timedelta(seconds=90)  # a rank that fails leaves the other waiting
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gathered(optimizer):
    return {key: whole(value) for key, value in h.snapshot(optimizer).items()}


def network(widths=(5, 7, 1)):
    """Seven rows split unevenly over two ranks, and one row leaves a rank with nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:]))


def fit(model, optimizer, split=False, steps=range(3)):
    for seed in steps:
        torch.manual_seed(seed)
        x = torch.randn(8, 5)
        x = x.chunk(dist.get_world_size())[dist.get_rank()] if split else x
        (model(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_matches_one_process(model, name="AdamW", split=True, widths=(5, 7, 1), **options):
    single = network(widths)
    both = [h.ours(name, m.parameters(), **options) for m in (model, single)]
    fit(model, both[0], split), fit(single, both[1])
    # The ranks add the same gradients in another order.
    h.assert_near(gathered(both[0]), h.snapshot(both[1]), roundings=64)
    if "max_grad_norm" in options:
        h.assert_near({"norm": both[0].grad_norm}, {"norm": both[1].grad_norm}, roundings=64)


@scenario
def fsdp2_with_uneven_and_empty_shards(folder):
    for name in h.EIGHT:
        assert_matches_one_process(fully_shard(network(), mesh=mesh()), name, **EVERYTHING)


@scenario
def fsdp2_stepping_in_backward(folder):
    models = [fully_shard(network(), mesh=mesh()) for _ in range(2)]
    early, late = (h.ours("AdamW", model.parameters()) for model in models)
    with early.step_in_backward(bucket_bytes=40):
        fit(models[0], early, split=True)
    fit(models[1], late, split=True)
    h.assert_identical(gathered(early), gathered(late))


@scenario
def tensor_parallel_beside_plain_weights(folder):
    for plan in (
        {"0": ColwiseParallel(), "2": RowwiseParallel()},
        {"0": ColwiseParallel(output_layouts=Replicate())},
    ):
        model = parallelize_module(network((5, 8, 3)), mesh(), plan)
        assert_matches_one_process(model, split=False, widths=(5, 8, 3), **EVERYTHING)


@scenario
def ddp_replicas_stay_identical_with_stochastic_rounding(folder):
    wrapped = nn.parallel.DistributedDataParallel(network(), gradient_as_bucket_view=True)
    assert_matches_one_process(wrapped, **EVERYTHING)
    model = nn.parallel.DistributedDataParallel(network().bfloat16(), gradient_as_bucket_view=True)
    optimizer = h.ours("AdamW", model.parameters(), max_grad_norm=0.3)
    fit(lambda x: model(x.bfloat16()), optimizer, split=True)
    replicas = [None] * dist.get_world_size()
    dist.all_gather_object(replicas, h.snapshot(optimizer))
    h.assert_identical(*replicas)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        h.ours("AdamW", model.parameters()).step_in_backward()


@scenario
def partial_gradients_are_summed_and_left_as_they_were(folder):
    weight = distribute_tensor(torch.zeros(4), mesh(), [Replicate()])
    optimizer = fusedopt.SGD([weight], lr=1.0, max_grad_norm=100.0)
    for step in (1, 2):
        part = torch.full((4,), dist.get_rank() + 1.0)
        weight.grad = DTensor.from_local(part, weight.device_mesh, [Partial()])
        optimizer.step()
        assert weight.to_local().tolist() == [-3 * step] * 4 and optimizer.grad_norm == 6
        assert weight.grad.placements == (Partial(),)


@scenario
def one_all_reduce_tells_every_rank_to_skip(folder):
    params = [distribute_tensor(torch.ones(4), mesh(), [p]) for p in (Shard(0), Replicate())]
    for param in params:
        param.grad = torch.ones_like(param)
    params[0].grad.to_local()[0] = torch.inf if dist.get_rank() else 1
    optimizer, sizes, plain = fusedopt.SGD(params, lr=1.0, max_grad_norm=1.0), [], dist.all_reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_reduce", lambda t, **k: (sizes.append(t.numel()), plain(t, **k)))
        optimizer.step()
    assert sizes == [1] and optimizer.skipped_steps == 1
    assert all((param.to_local() == 1).all() for param in params)


@scenario
def zero_needs_a_process_group(folder):
    model, single = nn.parallel.DistributedDataParallel(network()), network()
    with pytest.raises(ValueError, match="process_group"):
        ZeroRedundancyOptimizer(model.parameters(), fusedopt.Adam, max_grad_norm=0.1)
    cls = functools.partial(fusedopt.Adam, max_grad_norm=0.1, process_group=dist.group.WORLD)
    sharded = ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.1, eps=0.1)
    fit(model, sharded, split=True)
    fit(single, fusedopt.Adam(single.parameters(), lr=0.1, eps=0.1, max_grad_norm=0.1))
    h.assert_near(model.module.state_dict(), single.state_dict(), roundings=64)
    assert copy.deepcopy(sharded.optim).clipping.process_group is dist.group.WORLD


@scenario
def shardings_that_cannot_be_right_raise(folder):
    staged = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    flat = torch.ones(3)
    flat._is_flat_param = True  # FSDP1's mark, on a machine where FSDP1 cannot run
    cases = [
        (distribute_tensor(torch.ones(4), staged), {"max_grad_norm": 1.0}, "process_group"),
        (flat, {"max_grad_norm": 1.0}, "process_group"),
        (flat, {"max_weight_norm": 1.0}, "whole units"),
        (distribute_tensor(torch.ones(64, 96), mesh(), [Shard(1)]), CODED, "would cut"),
    ]
    for weight, options, message in cases:
        weight.grad = torch.ones_like(weight)
        with pytest.raises(RuntimeError, match=message):
            fusedopt.Adam([weight], **options).step()


def coded_model(placements=None):
    model = nn.ParameterList(h.parameters([(65, 64), (40, 128), (1, 4096), (9,)], torch.bfloat16))
    for index, placement in enumerate(placements or ()):
        model[index] = nn.Parameter(distribute_tensor(model[index].detach(), mesh(), [placement]))
    return model, h.ours("AdamW", model.parameters(), **CODED)


def feed(optimizer, steps):
    for seed in steps:
        torch.manual_seed(seed)
        for param in h.held(optimizer):
            grad = torch.randn(param.shape).bfloat16()
            sharded = isinstance(param, DTensor)
            param.grad = (
                distribute_tensor(grad, param.device_mesh, param.placements) if sharded else grad
            )
        optimizer.step()
    optimizer.zero_grad()


def resumed(folder, placements):
    model, optimizer = coded_model(placements)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder, no_dist=placements is None)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    return optimizer


@scenario
def checkpoints_reshard_with_8_bit_state(folder):
    model, sharded = coded_model([Shard(0)] * 4)
    feed(sharded, range(2))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, sharded), strict=True))
    dcp.save(saved, checkpoint_id=folder)
    _, unbroken = coded_model()
    feed(unbroken, range(2))
    by_columns = resumed(folder, [Shard(1), Shard(1), Replicate(), Replicate()])
    h.assert_identical(gathered(by_columns), h.snapshot(unbroken))
    exported = by_columns.export_state_dict()["state"][1]["exp_avg"].full_tensor()
    h.assert_identical(exported, unbroken.export_state_dict()["state"][1]["exp_avg"])
    alone = resumed(folder, None)
    for optimizer in (sharded, alone, unbroken, by_columns):
        feed(optimizer, [2])
    h.assert_identical(gathered(sharded), h.snapshot(unbroken))
    h.assert_identical(h.snapshot(alone), h.snapshot(unbroken))
    h.assert_identical(gathered(by_columns)["0.ema"], h.snapshot(unbroken)["0.ema"])


@scenario
def offloaded_and_channels_last_shards_keep_their_8_bit_state(folder):
    _, optimizer = coded_model([Shard(0)] * 4)
    for param in h.held(optimizer):
        param.grad = torch.ones_like(param)
    with pytest.MonkeyPatch.context() as patch:  # as with CPUOffloadPolicy, the mesh is elsewhere
        patch.setattr(DeviceMesh, "device_type", "meta")
        optimizer.step()
        assert all(value.is_cpu for value in optimizer.state_dict()["state"][0].values())
    part = torch.randn(16, 32, 3, 3).contiguous(memory_format=torch.channels_last)
    weight = DTensor.from_local(torch.zeros_like(part), mesh(), [Replicate()])
    weight.grad = DTensor.from_local(part, weight.device_mesh, [Replicate()])
    optimizer = fusedopt.Momentum([weight], state_dtype=torch.int8)
    optimizer.step()
    exported = optimizer.export_state_dict()["state"][0]["momentum_buffer"].to_local()
    assert (exported - part).norm() < part.norm() / 8


def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def hybrid_sharding(folder):
    assert_matches_one_process(fully_shard(network(), mesh=grid()), **EVERYTHING)


def fsdp2_over_tensor_parallel(folder):
    both, widths = grid(), (5, 8, 3)
    for plan in (
        {"0": ColwiseParallel(), "2": RowwiseParallel()},
        {"0": ColwiseParallel(output_layouts=Replicate())},  # leaves weights on the "dp" mesh alone
    ):
        model = fully_shard(parallelize_module(network(widths), both["tp"], plan), mesh=both["dp"])
        assert_matches_one_process(model, split=False, widths=widths, **EVERYTHING)


def coded_state_on_a_grid(folder):
    both = grid()
    (whole_weight,) = params = h.parameters([(66, 128)], torch.bfloat16)
    weight = distribute_tensor(whole_weight.detach().clone(), both, [Shard(0), Shard(1)])
    sharded, single = (h.ours("AdamW", p, max_grad_norm=1.0, **CODED) for p in ([weight], params))
    feed(sharded, range(2)), feed(single, range(2))
    sharded.load_state_dict(sharded.state_dict())
    h.assert_near({"norm": sharded.grad_norm}, {"norm": single.grad_norm})
    got, wanted = (whole(o.export_state_dict()["state"][0]["exp_avg"]) for o in (sharded, single))
    assert (got - wanted).norm() < wanted.norm() / 8  # the shards draw other noise


ON_A_GRID = hybrid_sharding, fsdp2_over_tensor_parallel, coded_state_on_a_grid
BY_WORLD_SIZE = {2: SCENARIOS, 4: {function.__name__: function for function in ON_A_GRID}}


def run(rank, size, folder, backends):
    """Leave each scenario's traceback, or an empty file, in the folder."""
    torch.set_num_threads(1)
    h.DEVICE = torch.device("cpu")
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timeout=TIMEOUT, rank=rank, world_size=size
    )
    for backend in backends:
        for name, function in BY_WORLD_SIZE[size].items():
            outcome = ""
            try:
                with running_on(backend):
                    function(Path(folder, f"{backend}-{name}"))
            except (Exception, pytest.fail.Exception):
                outcome = traceback.format_exc()
            Path(folder, f"{backend}-{name}-{rank}.txt").write_text(outcome)
    dist.destroy_process_group()
