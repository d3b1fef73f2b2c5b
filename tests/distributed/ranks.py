"""Scenarios that every rank runs. Each compares its share with one process that has it all."""

import copy
import faulthandler
import functools
import itertools
import traceback
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusedopt
from fusedopt.optim.features import skips
from fusedopt.runtime.backend import forced_backend, why_unusable
from tests import simulator
from tests.optim import harness as h
from tests.optim.conftest import running_on

EVERYTHING = {"max_grad_norm": 0.3, "l1_decay": 0.01, "max_weight_norm": 0.5, "ema_decay": 0.5}
CODED = {"state_dtype": torch.int8, "master_weights": True, "ema_decay": 0.5}
WHOLE = StateDictOptions(full_state_dict=True)
SECONDS = 120  # for one scenario: a rank that fails alone leaves the others waiting
SCENARIOS = {2: {}, 4: {}}  # by the number of ranks


def scenario(function=None, *, ranks=2, backends=("torch", "cpp", "cuda")):
    if function is None:
        return functools.partial(scenario, ranks=ranks, backends=backends)
    SCENARIOS[ranks][function.__name__] = function, backends
    return function


def scenarios(size, backend):
    return {name: run for name, (run, backends) in SCENARIOS[size].items() if backend in backends}


def why_not(backend, size):
    """The simulator's stand-in for NCCL lets ranks share a GPU."""
    if backend == "cuda" and torch.cuda.device_count() < (1 if simulator.active() else size):
        return f"needs {size} GPUs"
    return why_unusable(backend)


def mesh():
    return init_device_mesh(h.DEVICE.type, (dist.get_world_size(),))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gathered(optimizer):
    return {key: whole(value) for key, value in h.snapshot(optimizer).items()}


def network(widths=(5, 7, 1)):
    """Seven rows split unevenly over two ranks, and one row leaves a rank with nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(*widths[:2]), nn.Tanh(), nn.Linear(*widths[1:])).to(h.DEVICE)


def fit(model, optimizer=None, split=False, steps=range(3)):
    for seed in steps:
        torch.manual_seed(seed)
        x = torch.randn(8, 5).to(h.DEVICE)
        x = x.chunk(dist.get_world_size())[dist.get_rank()] if split else x
        (model(x) - x[:, :1]).square().mean().backward()
        if optimizer:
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
    for name in h.EIGHT if forced_backend() == "torch" else ["Adagrad", "AdamW"]:  # each compiles
        assert_matches_one_process(fully_shard(network(), mesh=mesh()), name, **EVERYTHING)


@scenario
def every_rank_reports_a_long_run_of_skips_in_one_step(folder):
    weight = torch.zeros(3, device=h.DEVICE)
    weight.grad = torch.full_like(weight, torch.nan if dist.get_rank() else 1)
    optimizer = fusedopt.SGD([weight], max_grad_norm=1.0, process_group=dist.group.WORLD)
    optimizer.found_inf = weight.grad[0].isnan().float()  # one rank's scaler explains it to all
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the optimizer skipped")
        optimizer.step(), weight.cpu(), optimizer.step()
    del optimizer.found_inf
    with pytest.warns(UserWarning, match="skipped"):
        for _ in range(skips.LONG_RUN - 1 + skips.LAG * weight.is_cuda):
            optimizer.step()
    with pytest.raises(RuntimeError, match="in a row"):
        optimizer.step()


@scenario
def fsdp2_stepping_in_backward(folder):
    models = [fully_shard(network(), mesh=mesh()) for _ in range(2)]
    early, late = (h.ours("AdamW", model.parameters()) for model in models)
    with early.step_in_backward(bucket_bytes=40):
        fit(models[0], split=True)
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
    dist.all_gather_object(replicas, {k: v.cpu() for k, v in h.snapshot(optimizer).items()})
    h.assert_identical(*replicas)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        h.ours("AdamW", model.parameters()).step_in_backward()


@scenario
def partial_gradients_are_summed_and_left_as_they_were(folder):
    weight = distribute_tensor(torch.zeros(4), mesh(), [Replicate()])
    optimizer = fusedopt.SGD([weight], lr=1.0, max_grad_norm=100.0)
    for step in (1, 2):
        part = torch.full((4,), dist.get_rank() + 1.0, device=h.DEVICE)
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
    assert sizes == [2] and optimizer.skipped_steps == 1
    assert all((param.to_local() == 1).all() for param in params)


@scenario
def zero_clips_by_the_norm_of_all_ranks(folder):
    with pytest.raises(ValueError, match="optimizer_class="):
        ZeroRedundancyOptimizer(network().parameters(), fusedopt.Adam, max_grad_norm=0.1)
    single = network()
    fit(single, fusedopt.Adam(single, lr=0.1, eps=0.1, max_grad_norm=0.1))
    for options in (
        {},
        {"max_grad_norm": 0.1},
        {"max_grad_norm": 0.1, "process_group": dist.group.WORLD},
    ):
        model, cls = (
            nn.parallel.DistributedDataParallel(network()),
            functools.partial(fusedopt.Adam, **options),
        )
        sharded = ZeroRedundancyOptimizer(model.parameters(), cls, lr=0.1, eps=0.1)
        if not options:
            sharded.max_grad_norm = 0.1
        fit(model, sharded, split=True)
        h.assert_near(model.module.state_dict(), single.state_dict(), roundings=64)
    assert copy.deepcopy(sharded.optim)._clipping.process_group is dist.group.WORLD


@scenario
def zero_resumes_narrow_storage_and_refuses_a_partial_average(folder):
    def built(**options):
        return ZeroRedundancyOptimizer(coded_model()[0].parameters(), fusedopt.AdamW, **options)

    unbroken, resumed = built(**CODED | {"state_dtype": "int8"}), built()
    feed(unbroken, range(2))
    unbroken.consolidate_state_dict()
    torch.get_device_module(h.DEVICE).synchronize()  # torch does not wait for its copies
    saved = [copy.deepcopy(unbroken.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    for source, target in zip(h.held(unbroken), h.held(resumed), strict=True):
        target.data.copy_(source)
    resumed.load_state_dict(*saved)
    for steps in ([], [2]):
        feed(unbroken, steps), feed(resumed, steps)
        h.assert_identical(h.snapshot(resumed.optim), h.snapshot(unbroken.optim))
    with pytest.raises(RuntimeError, match="only its own part"), resumed.optim.ema_weights():
        pass


def normed_network():
    return nn.Sequential(network((5, 8, 6)), nn.BatchNorm1d(6), nn.Linear(6, 1)).to(h.DEVICE)


def outputs_around_swaps(model, optimizer, given):
    """Each forward pass leaves gathered weights behind, for the next swap to get rid of."""
    x, outputs = torch.ones(2, 5, device=h.DEVICE), []
    with torch.no_grad():
        outputs.append(model.eval()(x))
        with optimizer.ema_weights():
            outputs.append(model(x))
        outputs.append(model(x))
        with fusedopt.weight_noise(given(model), 1.0):
            assert (model(x) - outputs[0]).abs().min() > 1e-3
        outputs.append(model(x))
    return dict(enumerate(outputs))


def assert_swaps_as_one_process(wrap, build, given):
    results = []
    for model in (wrap(build()), build()):
        fit(model, optimizer := h.ours("SGD", given(model), ema_decay=0.5))
        results.append(outputs_around_swaps(model, optimizer, given))
        if given(model) is model:
            results[-1] |= {k: whole(v).float() for k, v in optimizer.ema_state_dict().items()}
    torch.testing.assert_close(*results)


@scenario(backends=["torch", "cuda"])
def swaps_reach_fsdp2(folder):
    def wrap(model):
        fully_shard(model[0], mesh=mesh(), reshard_after_forward=False)
        return fully_shard(model, mesh=mesh())

    assert_swaps_as_one_process(wrap, normed_network, lambda model: model)
    assert_swaps_as_one_process(wrap, network, nn.Module.parameters)


@scenario(backends=["cuda"])
def swaps_reach_fsdp1_given_the_model(folder):
    for original in (False, True):
        wrap = functools.partial(FullyShardedDataParallel, use_orig_params=original)
        assert_swaps_as_one_process(wrap, normed_network, lambda model: model)
        with pytest.raises(RuntimeError, match="pass the wrapped model"):
            assert_swaps_as_one_process(wrap, network, nn.Module.parameters)


@scenario(backends=["cuda"])
def fsdp1_saves_and_resumes_every_storage(folder):
    def built(original, mode):
        model = FullyShardedDataParallel(network((5, 96, 97)).bfloat16(), use_orig_params=original)
        first, *rest = model.parameters()
        groups = [{"params": [first]}, {"params": rest, "master_weights": False}]
        return model, h.ours("AdamW", groups[: 1 + original], **mode)

    modes = {"master_weights": True}, {"ema_decay": 0.5}, CODED
    for original, mode in itertools.product([False, True], modes):
        (model, unbroken), (twin, resumed) = built(original, mode), built(original, mode)
        fit(lambda x, model=model: model(x.bfloat16()), unbroken, split=True)
        load(twin, resumed, copy.deepcopy(get_state_dict(model, unbroken, options=WHOLE)), WHOLE)
        got, wanted = h.snapshot(resumed), h.snapshot(unbroken)
        for key in [key for key in wanted if "exp_avg" in key and mode is CODED]:  # coded again
            assert (got.pop(key) - wanted[key]).norm() <= wanted.pop(key).norm() / 32
        h.assert_identical(got, wanted)
        fit(lambda x, twin=twin: twin(x.bfloat16()), resumed, split=True, steps=[3])


@scenario
def a_full_state_dict_of_narrow_storage_resumes(folder):
    (model, unbroken), (twin, resumed) = (coded_model([Shard(0)] * 4) for _ in range(2))
    feed(unbroken, range(2))
    saved = get_state_dict(
        model, unbroken, options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    load(
        twin,
        resumed,
        copy.deepcopy(saved),
        StateDictOptions(full_state_dict=True, broadcast_from_rank0=True),
    )
    feed(unbroken, [2]), feed(resumed, [2])
    h.assert_identical(gathered(resumed), gathered(unbroken))


@scenario
def shardings_that_cannot_be_right_raise(folder):
    staged = init_device_mesh(h.DEVICE.type, (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    flat, megatron = torch.ones(2, 3, device=h.DEVICE).unbind()
    flat._is_flat_param = megatron.tensor_model_parallel = True  # FSDP1's mark, and Megatron's
    stage = PipelineStage(network(), dist.get_rank(), 2, h.DEVICE)
    cases = [
        (distribute_tensor(torch.ones(4), staged), {"max_grad_norm": 1.0}, "process_group"),
        (flat, {"max_grad_norm": 1.0}, "process_group"),
        (megatron, {"max_grad_norm": 1.0}, "process_group"),
        (stage.submod[0].weight, {"max_grad_norm": 1.0}, "process_group"),
        (flat, {"max_weight_norm": 1.0}, "whole units"),
        (distribute_tensor(torch.ones(64, 96), mesh(), [Shard(1)]), CODED, "would cut"),
    ]
    for weight, options, message in cases:
        weight.grad = torch.ones_like(weight)
        with pytest.raises(RuntimeError, match=message):
            fusedopt.Adam([weight], **options).step()


@scenario(backends=["torch"])
def another_librarys_zero_needs_a_process_group(folder):
    optimizer = h.ours("SGD", h.parameters(), max_grad_norm=1.0)
    h.give_gradients(0, optimizer)
    step = types.FunctionType(
        (lambda o: o.step()).__code__, {"__name__": "deepspeed.runtime.zero.stage_1_and_2"}
    )
    with pytest.raises(RuntimeError, match="process_group"):
        step(optimizer)


@scenario
def pipeline_stages_clip_by_the_norm_of_all(folder):
    stage = PipelineStage(nn.ParameterList(h.parameters([(4,)])), dist.get_rank(), 2, h.DEVICE)
    optimizer = h.ours("SGD", stage.submod, max_grad_norm=1.0, process_group=dist.group.WORLD)
    stage.submod[0].grad = torch.full((4,), 3.0 + dist.get_rank(), device=h.DEVICE)
    optimizer.step()
    assert optimizer.grad_norm == 10


def coded_model(placements=None):
    model = nn.ParameterList(h.parameters([(65, 64), (40, 128), (1, 4096), (9,)], torch.bfloat16))
    for index, placement in enumerate(placements or ()):
        model[index] = nn.Parameter(distribute_tensor(model[index].detach(), mesh(), [placement]))
    return model, h.ours("AdamW", model.parameters(), **CODED)


def feed(optimizer, steps):
    for seed in steps:
        torch.manual_seed(seed)
        for param in h.held(optimizer):
            grad = torch.randn(param.shape).to(param.device, torch.bfloat16)
            sharded = isinstance(param, DTensor)
            param.grad = (
                distribute_tensor(grad, param.device_mesh, param.placements) if sharded else grad
            )
        optimizer.step()
    optimizer.zero_grad()


def load(model, optimizer, saved, options=None):
    weights, state = saved
    set_model_state_dict(model, weights, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)


def from_checkpoint(folder, placements):
    model, optimizer = coded_model(placements)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(saved, checkpoint_id=folder, no_dist=placements is None)
    load(model, optimizer, saved.values())
    return optimizer


@scenario
def checkpoints_reshard_with_8_bit_state(folder):
    model, sharded = coded_model([Shard(0)] * 4)
    feed(sharded, range(2))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, sharded), strict=True))
    dcp.save(saved, checkpoint_id=folder)
    _, unbroken = coded_model()
    feed(unbroken, range(2))
    by_columns = from_checkpoint(folder, [Shard(1), Shard(1), Replicate(), Replicate()])
    h.assert_identical(gathered(by_columns), h.snapshot(unbroken))
    exported = by_columns.export_state_dict()["state"][1]["exp_avg"].full_tensor()
    h.assert_identical(exported, unbroken.export_state_dict()["state"][1]["exp_avg"])
    alone = from_checkpoint(folder, None)
    for optimizer in (sharded, alone, unbroken, by_columns):
        feed(optimizer, [2])
    h.assert_identical(gathered(sharded), h.snapshot(unbroken))
    h.assert_identical(h.snapshot(alone), h.snapshot(unbroken))
    h.assert_identical(gathered(by_columns)["0.ema"], h.snapshot(unbroken)["0.ema"])


@scenario(backends=["torch", "cpp"])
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
    return init_device_mesh(h.DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))


@scenario(ranks=4)
def hybrid_sharding(folder):
    assert_matches_one_process(fully_shard(network(), mesh=grid()), **EVERYTHING)


@scenario(ranks=4)
def fsdp2_over_tensor_parallel(folder):
    both, widths = grid(), (5, 8, 3)
    for plan in (
        {"0": ColwiseParallel(), "2": RowwiseParallel()},
        {"0": ColwiseParallel(output_layouts=Replicate())},  # leaves weights on the "dp" mesh alone
    ):
        model = fully_shard(parallelize_module(network(widths), both["tp"], plan), mesh=both["dp"])
        assert_matches_one_process(model, split=False, widths=widths, **EVERYTHING)


@scenario(ranks=4)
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


def run(rank, size, folder, backends):
    """Leave each scenario's traceback, or an empty file, in the folder."""
    torch.set_num_threads(1)
    backends = [backend for backend in backends if not why_not(backend, size)]
    if "cuda" in backends:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    transport = "cpu:gloo,cuda:nccl" if "cuda" in backends else "gloo"
    dist.init_process_group(transport, f"file://{folder}/store", rank=rank, world_size=size)
    for backend in backends:
        for name, function in scenarios(size, backend).items():
            with Path(folder, f"{backend}-{name}-{rank}.txt").open("w") as outcome:
                faulthandler.dump_traceback_later(SECONDS, file=outcome, exit=True)
                try:
                    with running_on(backend):
                        if backend == "cuda":
                            h.DEVICE = torch.device("cuda", torch.cuda.current_device())
                        function(Path(folder, f"{backend}-{name}"))
                except (Exception, pytest.fail.Exception):
                    traceback.print_exc(file=outcome)
                faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()
