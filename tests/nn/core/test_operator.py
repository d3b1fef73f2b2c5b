"""Dispatch, the cache of plans, and the C++ replay."""

import contextlib
import gc
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedopt
from fusedopt.nn import functional as fused
from fusedopt.nn.core import operator
from fusedopt.nn.cross_entropy.api import CROSS_ENTROPY, CrossEntropyOptions
from fusedopt.nn.cross_entropy.chunk import CHUNK
from fusedopt.nn.row_norm.operator import NORM
from fusedopt.runtime import backend, build
from fusedopt.runtime.backend import why_unusable
from fusedopt.runtime.replay import execute
from fusedopt.runtime.replay.plan import LaunchPlan
from tests.nn.oracle import assert_matches, assert_same_bits, randn


def norm(x):
    return fused.layer_norm(x, x.shape[-1:], activation="silu")


def torch_norm(x):
    return F.silu(F.layer_norm(x, x.shape[-1:]))


@pytest.fixture
def recorded():
    """Lists the plans as they are recorded, starting from empty caches."""
    NORM.calls.clear(), CROSS_ENTROPY.calls.clear()
    plans, executable = [], execute.executable

    def listing(plan, device, *of_a_template):
        plans.extend([] if of_a_template else [plan])
        return executable(plan, device, *of_a_template)

    with mock.patch.object(execute, "executable", listing):
        yield plans


def test_each_direction_is_recorded_once_for_each_layout(launcher, recorded, device):
    for rows, plans in [(3, 2), (3, 2), (4, 4), (3, 4)]:
        assert_matches(norm, torch_norm, randn(rows, 16, device=device))
        assert len(recorded) == plans


@pytest.mark.gpu
def test_the_autograd_node_is_the_one_in_cpp(kernels, device):
    assert "Replay" in norm(randn(3, 16, device=device)).grad_fn.name()


def test_a_float_input_is_not_part_of_the_key(launcher, recorded, device):
    logits, first, second = randn(4, 9, device=device), *torch.randint(9, (2, 4), device=device)
    shares = 0.2, 0.9
    losses = [fused.cross_entropy(logits, first, mix_target=second, mix_weight=s) for s in shares]
    for share, loss in zip(shares, losses, strict=True):
        wanted = torch.lerp(F.cross_entropy(logits, second), F.cross_entropy(logits, first), share)
        torch.testing.assert_close(*(torch.autograd.grad(each, logits) for each in (loss, wanted)))
    assert len(recorded) == 2


def test_equal_arguments_are_resolved_anew_for_another_type_or_weight(kernels, device):
    x, weight = randn(3, 16, device=device, std=1e-4), randn(16, device=device)
    for given in (x, weight), (x, None), (x.double(), None), (x, weight):
        wanted = F.rms_norm(given[0], (16,), given[1])  # its `eps` follows the type
        torch.testing.assert_close(fused.rms_norm(given[0], (16,), given[1]), wanted)


def test_the_cache_is_bounded_and_a_graph_outlives_its_entry(launcher, recorded, device):
    x = randn(1, 16, device=device)
    with mock.patch.object(operator, "MOST_CALLS", 4):
        y = norm(x)
        for rows in range(2, 9):
            norm(randn(rows, 16, device=device))
    assert len(NORM.calls) <= 4
    gc.collect()
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, torch_norm(x))))


def test_a_plan_keeps_no_tensor_alive(launcher, recorded, device):
    x = randn(3, 16, device=device)
    storage = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    torch.autograd.grad(norm(x).sum(), x)
    del x
    gc.collect()  # the interpreter leaves cycles
    assert storage.expired()


def test_autograd_catches_a_saved_tensor_that_changed_or_was_freed(launcher, device):
    x = randn(3, 16, device=device) * 1
    y = norm(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = norm(x.detach().requires_grad_())
    y.sum().backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


def test_a_saved_weight_that_shrank_is_not_read(launcher, device):
    x, weight = randn(3, 16, device=device), randn(16, device=device)
    y = fused.layer_norm(x, (16,), weight)
    weight.data = weight.data[:2].clone()
    with pytest.raises(RuntimeError, match=r"changed its shape from \[16\] to \[2\]"):
        torch.autograd.grad(y.sum(), x)


@pytest.mark.gpu
def test_a_plan_refuses_a_tensor_of_another_device(kernels, device):
    plan = execute.executable(LaunchPlan([], [], []), device)
    with pytest.raises(RuntimeError, match="found one on meta"):
        plan.run((torch.empty(3, device="meta"),))


@pytest.mark.parametrize("name", ["torch", "cpp"])
def test_a_back_end_without_layer_kernels_takes_the_references(recorded, device, name):
    x, target = randn(3, 16, device=device), torch.arange(3, device=device)
    if reason := why_unusable(name):
        pytest.skip(reason)
    with fusedopt.use_backend(name):
        assert_same_bits(norm(x), torch_norm(x))
        assert_same_bits(fused.cross_entropy(x, target), F.cross_entropy(x, target))
        torch.compiler.reset()
        compiled = torch.compile(norm, fullgraph=True, backend="eager")
        assert_same_bits(compiled(x), torch_norm(x))
    assert not recorded


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("bumps", [True, False])
def test_an_operator_chooses_whether_its_writes_bump_versions(launcher, device, watched, bumps):
    logits, target = torch.ones(3, 8, device=device), torch.arange(3, device=device)
    options = CrossEntropyOptions("none", -100, 0.0, torch.float32)
    mode = FlopCounterMode(display=False) if watched else contextlib.nullcontext()
    with mock.patch.multiple(CHUNK, bumps_versions=bumps, calls={}), mode:
        CHUNK(options, logits, target, None, None, None, torch.ones(3, device=device))
    assert logits.max() < 1 and logits._version == bumps


def test_an_output_can_be_changed_in_place(launcher, device):
    assert_matches(
        lambda x: norm(x).mul_(2), lambda x: torch_norm(x) * 2, randn(3, 16, device=device)
    )


def test_an_error_in_a_saved_tensor_hook_keeps_its_type(launcher, device):
    def refuse(tensor):
        raise KeyError("no room")

    with torch.autograd.graph.saved_tensors_hooks(refuse, refuse), pytest.raises(KeyError):
        norm(randn(3, 16, device=device))


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "disguise",
    [lambda x: x.as_subclass(Subclass), lambda x: torch._neg_view(-x)],
    ids=["subclass", "negative view"],
)
def test_a_tensor_that_is_more_than_its_memory_takes_the_reference(
    launcher, recorded, device, disguise
):
    x = disguise(torch.randn(3, 16, device=device))
    y = norm(x)
    assert type(y) is type(x) and not recorded
    torch.testing.assert_close(y, torch_norm(x))


def test_a_negative_view_as_a_gradient_keeps_its_sign(launcher, device):
    x, upstream = randn(3, 16, device=device), torch._neg_view(torch.randn(3, 16, device=device))
    torch.testing.assert_close(
        *(torch.autograd.grad(f(x), x, upstream) for f in (norm, torch_norm))
    )


def test_an_exported_or_traced_model_holds_only_torchs_operators(launcher, device):
    model, x = fusedopt.nn.LayerNorm(16, device=device), torch.randn(3, 16, device=device)
    assert "fusedopt" not in torch.export.export(model, (x,)).graph_module.code
    if hasattr(torch.jit, "trace"):  # gone from torch 2.16
        torch.testing.assert_close(torch.jit.trace(model, x)(x.exp()), model(x.exp()))


def test_inductor_runs_the_kernels(kernels, recorded, device):
    def block(x, residual, weight, target):
        y, total = fused.dropout_add_rms_norm(x.sin(), residual, weight)
        return fused.cross_entropy(y + total, target)

    torch.compiler.reset()
    inputs = [randn(*shape, device=device) for shape in [(5, 16), (5, 16), (16,)]]
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    assert_matches(compiled, block, *inputs, torch.randint(16, (5,), device=device))
    assert {"forward", "backward"} <= {key[0] for key in CROSS_ENTROPY.calls}


def test_a_compiled_checkpoint_redraws_the_same_mask(kernels, device):
    def block(x):
        return checkpoint(lambda x: fused.dropout(x.exp(), 0.5).square(), x, use_reentrant=False)

    torch.compiler.reset()
    x = randn(64, device=device)
    y = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    assert 0 < y.count_nonzero() < 64
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "cross_entropy"])
@pytest.mark.gpu
def test_a_gpus_autocast_gives_the_types_that_it_gives_torch(name, dtype):
    x, weight = torch.ones(4, 8, dtype=dtype, device="cuda"), torch.ones(8, device="cuda")
    target = torch.zeros(4, dtype=torch.int64, device="cuda")
    second, fusion = (8,), {"activation": "relu"}
    if name == "cross_entropy":
        second, fusion = target, {"mix_target": target, "mix_weight": 0.5}
    with torch.autocast("cuda", torch.bfloat16):
        got = getattr(fused, name)(x, second, weight, **fusion)
        assert got.dtype == getattr(F, name)(x, second, weight).dtype


def test_where_triton_cannot_start_the_layers_warn_and_take_the_references():
    triton = pytest.importorskip("triton")
    fails = mock.PropertyMock(side_effect=RuntimeError("Failed to find C compiler"))
    with (
        mock.patch.object(type(triton.runtime.driver), "active", fails),
        mock.patch.object(backend, "why_unusable", backend.why_unusable.__wrapped__),
        mock.patch.object(build, "warn_once", build.warn_once.__wrapped__),
        mock.patch.object(backend, "interpreting", return_value=False),
        mock.patch.object(backend, "backend_for", return_value="cuda"),
        mock.patch("torch.cuda.is_available", return_value=True),
        pytest.warns(UserWarning, match="could not build"),
    ):
        assert "C compiler" in backend.why_unusable("triton")
        assert not operator._has_kernels(torch.device("cuda", 0), None)


def test_cpu_layers_import_no_triton():
    script = """
import sys, torch, fusedopt.nn as nn
x = torch.randn(4, 8, requires_grad=True)
y, _ = nn.functional.dropout_add_layer_norm(nn.Dropout()(x), x, p=0.1)
nn.CrossEntropyLoss()(nn.RMSNorm(8)(y), torch.arange(4)).backward()
assert not {"triton", "torch._dynamo"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
