"""Dropout, gated activations, row norms and cross-entropy: forward + backward in bf16."""

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.layers import (
    DEPTH,
    DTYPE,
    Layer,
    Shape,
    assert_keeps_nine_tenths,
    both_ways,
    check,
    contest,
    full,
    leaves,
    quick,
)
from bench.race import Case, Race
from bench.timing import DEVICE, ON_GPU, Work
from fusedopt.nn import functional as fused

AHEAD = {"eager": 1.0, "compile": 1.0}


def liger(path: str) -> Any:
    """One of Liger's autograd functions, where it is installed and there is a GPU."""
    module, name = path.split(".")
    if ON_GPU and importlib.util.find_spec("liger_kernel"):
        return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply
    return None


def eager_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float = 0.1
) -> Any:
    total = residual + F.dropout(x, p)
    return F.layer_norm(total, weight.shape, weight, bias), total


def fused_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, p: float = 0.1
) -> Any:
    return fused.dropout_add_layer_norm(x, residual, weight, bias, p)


def check_add_norm(inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
    """With the mask that the same seed gives."""

    def seeded(*tensors: Tensor) -> Any:
        torch.manual_seed(1)
        return fused_add_norm(*tensors)

    with torch.no_grad():
        kept = seeded(torch.ones_like(inputs[0]), torch.zeros_like(inputs[0]), *inputs[2:])[1] != 0
    assert_keeps_nine_tenths(kept)
    check(seeded, lambda x, *rest: eager_add_norm(x * kept / 0.9, *rest, 0), inputs, upstream)


def add_norm_case(shape: Shape) -> Case:
    inputs = leaves(shape, shape, shape[-1:], shape[-1:])
    upstream = [torch.randn_like(t) for t in inputs[:2]]
    check_add_norm(inputs, upstream)
    fields = contest(fused_add_norm, {"eager": eager_add_norm}, inputs, upstream, 9)
    return Case("dropout + add + LayerNorm", **fields)


@pytest.mark.parametrize(
    ("rows", "width"), [quick(65536, 768), quick(16384, 4096), full(20011, 2560), full(9001, 5120)]
)
def test_dropout_add_layer_norm(race: Race, rows: int, width: int) -> None:
    targets = {"compile": 1.45, "eager": 2.2}
    race(replace(add_norm_case((rows, width)), speedup_targets=targets, share_target=0.93))


@pytest.mark.parametrize(("rows", "width"), [full(65536, 1023), full(20011, 2730)])
def test_dropout_add_layer_norm_without_vectors(race: Race, rows: int, width: int) -> None:
    race(replace(add_norm_case((rows, width)), speedup_targets=AHEAD))


ALIGNED_WIDTHS = 64, 128, 320, 768, 1000, 2048, 4096, 5120, 8192, 12288, 16384
OTHER_WIDTHS = 127, 1023, 4099, 32768, 100_003, 262_144
QUICK_NORMS = {("layer_norm", 64), ("layer_norm", 16384), ("layer_norm", 1023), ("rms_norm", 4096)}


def norm_case(name: str, shape: Shape) -> Case:
    width = shape[-1]
    inputs = leaves(shape, *[(width,)] * (2 if name == "layer_norm" else 1))
    upstream = [torch.randn_like(inputs[0])]

    def ours(x: Tensor, *affine: Tensor) -> Tensor:
        return getattr(fused, name)(x, (width,), *affine, eps=1e-5)

    def eager(x: Tensor, *affine: Tensor) -> Tensor:
        return torch_norm(x, (width,), *affine, eps=1e-5)

    torch_norm = getattr(F, name)
    check(ours, eager, inputs, upstream)
    peers: dict[str, Any] = {"eager": eager}
    if (
        width <= 16384
        and name == "layer_norm"
        and (peer := liger("layer_norm.LigerLayerNormFunction"))
    ):
        peers["Liger"] = lambda *tensors: peer(*tensors, 1e-5)
    if width <= 16384 and name == "rms_norm" and (peer := liger("rms_norm.LigerRMSNormFunction")):
        peers["Liger"] = lambda *tensors: peer(*tensors, 1e-5, 0.0, "llama", False)
    return Case(name, **contest(ours, peers, inputs, upstream, 5))


@pytest.mark.parametrize(
    ("name", "width"),
    [
        (quick if (name, width) in QUICK_NORMS else full)(name, width)
        for name in ("layer_norm", "rms_norm")
        for width in ALIGNED_WIDTHS + OTHER_WIDTHS
    ],
)
def test_norm(race: Race, name: str, width: int) -> None:
    case, share = norm_case(name, (2**26 // width, width)), 0.9 if width in ALIGNED_WIDTHS else None
    race(replace(case, speedup_targets=AHEAD, share_target=share))


def dropout_case(shape: Shape) -> Case:
    inputs = leaves(shape)
    upstream = [torch.randn_like(inputs[0])]

    def ours(x: Tensor) -> Tensor:
        return fused.dropout(x, 0.1)

    def seeded(x: Tensor) -> Tensor:
        torch.manual_seed(1)
        return ours(x)

    kept = seeded(torch.ones_like(inputs[0])) != 0
    assert_keeps_nine_tenths(kept)
    check(seeded, lambda x: x * kept / 0.9, inputs, upstream)
    fields = contest(ours, {"eager": lambda x: F.dropout(x, 0.1)}, inputs, upstream, 4)
    return Case("dropout", **fields)


@pytest.mark.parametrize("shape", [quick((16384, 4096)), full((10007, 3001))], ids=str)
def test_dropout(race: Race, shape: Shape) -> None:
    race(replace(dropout_case(shape), share_target=0.93))


@pytest.mark.parametrize(
    ("rows", "width", "activation"),
    [quick(8192, 11008, "silu"), full(5003, 14336, "gelu_tanh"), full(20011, 2730, "gelu")],
)
def test_gated_activation(race: Race, rows: int, width: int, activation: str) -> None:
    inputs = leaves((rows, width), (rows, width))
    upstream = [torch.randn_like(inputs[0])]

    def ours(gate: Tensor, up: Tensor) -> Tensor:
        return fused.gated_activation(gate, up, activation)

    def eager(gate: Tensor, up: Tensor) -> Tensor:
        if activation == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up

    check(ours, eager, inputs, upstream)
    race(
        Case(
            "gated activation",
            **contest(ours, {"eager": eager}, inputs, upstream, 8),
            share_target=0.93,
        )
    )


def loss_case(shape: Shape) -> Case:
    inputs, upstream = leaves(shape), [torch.ones((), device=DEVICE, dtype=DTYPE)]
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=DEVICE)

    def ours(logits: Tensor) -> Tensor:
        return fused.cross_entropy(logits, target, label_smoothing=0.1)

    def eager(logits: Tensor) -> Tensor:
        return F.cross_entropy(logits, target, label_smoothing=0.1)

    check(ours, eager, inputs, upstream)
    fields = contest(ours, {"eager": eager}, inputs, upstream, 3)
    if len(shape) == 2 and (peer := liger("cross_entropy.LigerCrossEntropyFunction")):
        # Liger overwrites its logits, so it gets its own. Their values do not affect its speed.
        own = [inputs[0].detach().clone().requires_grad_()]
        fields["peers"]["Liger"] = both_ways(
            lambda logits: peer(logits, target, None, -100, 0.0, 0.1)[0], own, upstream
        )
    return Case("cross-entropy", **fields)


@pytest.mark.parametrize(
    "shape",
    [quick((8192, 50257)), full((4096, 128256)), full((65536, 1000)), full((16, 21, 512, 512))],
    ids=str,
)
def test_cross_entropy(race: Race, shape: Shape) -> None:
    share = 0.9 if shape[1] > 2048 else None
    race(replace(loss_case(shape), speedup_targets={"Liger": 2.4}, share_target=share))


CASES: dict[str, Callable[[Shape], Case]] = {
    "layer_norm": lambda shape: norm_case("layer_norm", shape),
    "rms_norm": lambda shape: norm_case("rms_norm", shape),
    "dropout_add_layer_norm": add_norm_case,
    "dropout": dropout_case,
    "cross_entropy": lambda shape: loss_case((math.prod(shape[:-1]), shape[-1])),
}


@pytest.mark.parametrize("name", CASES)
def test_your_shape(race: Race, name: str, your_shape: str) -> None:
    """The last size is the width of a row, or the number of classes."""
    race(CASES[name](tuple(map(int, your_shape.split("x")))))


def peak_bytes(work: Work) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("rows", "features", "classes"),
    [(2100, 64, 8191), quick(16384, 768, 50257), full(8192, 2048, 128256)],
)
def test_linear_cross_entropy(race: Race, rows: int, features: int, classes: int) -> None:
    inputs = leaves((rows, features), (classes, features))
    inputs[1].data *= features**-0.5
    upstream = [torch.ones((), device=DEVICE, dtype=DTYPE)]
    target = torch.randint(classes, (rows,), device=DEVICE)

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return fused.linear_cross_entropy(hidden, weight, target)

    def eager(hidden: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight), target)

    check(ours, eager, inputs, upstream)
    works = [both_ways(layer, inputs, upstream) for layer in (ours, eager)]
    notes = (
        {"peak memory / eager's (target 0.25)": peak_bytes(works[0]) / peak_bytes(works[1])}
        if ON_GPU
        else {}
    )
    peers, targets = {"eager": works[1]}, {"eager": 1.0}
    race(Case("linear cross-entropy", rows * classes, works[0], peers, None, targets, notes=notes))


def chained(layer: Layer) -> Layer:
    def chain(x: Tensor, residual: Tensor, *affine: Tensor) -> Any:
        for weight, bias in zip(affine[::2], affine[1::2], strict=True):
            x, residual = layer(x, residual, weight, bias)
        return x, residual

    return chain


@pytest.mark.parametrize("rows", [quick(512), full(32), full(4096)])
def test_add_norm_in_a_chain(race: Race, rows: int) -> None:
    inputs = leaves((rows, 768), (rows, 768), *[(768,)] * 2 * DEPTH)
    upstream = [torch.randn_like(t) for t in inputs[:2]]
    check_add_norm(inputs[:4], upstream)
    ours, eager = (
        both_ways(chained(f), inputs, upstream) for f in (fused_add_norm, eager_add_norm)
    )
    feature, targets = "dropout + add + LayerNorm in a chain", {"eager": 1.6}
    race(Case(feature, rows * 768, ours, {"eager": eager}, speedup_targets=targets, repeats=DEPTH))
