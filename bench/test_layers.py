"""Dropout, gated activations, row norms and cross-entropy: forward + backward in bf16."""

import importlib
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.race import Case
from bench.timing import DEVICE, ON_GPU, Work
from fusedopt.nn import functional as fused

Race = Callable[[Case], None]
Layer = Callable[..., Any]
Shape = tuple[int, ...]
AHEAD = {"eager": 1.0, "compile": 1.0}
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
DEPTH = 24  # layers in a chain: one `autograd.grad` call costs more than a small layer


def quick(*values: Any) -> Any:
    return pytest.param(*values, marks=pytest.mark.gpu)


def full(*values: Any) -> Any:
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.full])


def leaves(*shapes: Shape) -> list[Tensor]:
    return [torch.randn(s, device=DEVICE, dtype=DTYPE, requires_grad=True) for s in shapes]


def both_ways(layer: Layer, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> Work:
    def work() -> tuple[Tensor, ...]:
        outputs = layer(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return *outputs, *torch.autograd.grad(outputs, inputs, upstream)

    return work


def check(ours: Layer, eager: Layer, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
    """Each result is within a few roundings of torch's in fp32."""
    wide = [[t.detach().float().requires_grad_() for t in each] for each in (inputs, upstream)]
    results: Any = both_ways(ours, inputs, upstream)(), both_ways(eager, *wide)()
    for got, wanted in zip(*results, strict=True):
        assert (got.float() - wanted).norm() <= (1e-2 if ON_GPU else 1e-4) * wanted.norm()


def assert_keeps_nine_tenths(kept: Tensor) -> None:
    assert abs(kept.sum() / kept.numel() - 0.9) < 1e-3 + 2 * kept.numel() ** -0.5


def liger(path: str) -> Any:
    """One of Liger's autograd functions, where it is installed and there is a GPU."""
    module, name = path.split(".")
    if ON_GPU and importlib.util.find_spec("liger_kernel"):
        return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), name).apply
    return None


def contest(
    ours: Layer,
    peers: Mapping[str, Layer | None],
    inputs: Sequence[Tensor],
    upstream: Sequence[Tensor],
    passes: float,
) -> dict[str, Any]:
    """The fields of a case whose least traffic is `passes` over its first input."""
    peers = {name: layer for name, layer in peers.items() if layer}
    if ON_GPU:
        torch.compiler.reset()
        peers["compile"] = torch.compile(peers["eager"], dynamic=False)
    return {
        "size": inputs[0].numel(),
        "ours": both_ways(ours, inputs, upstream),
        "peers": {name: both_ways(layer, inputs, upstream) for name, layer in peers.items()},
        "traffic": int(passes * inputs[0].nbytes) if ON_GPU else None,
        "by_kernel_time": True,
    }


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


def alone(module: Any, **options: Any) -> Layer:
    return lambda x, rest, weight, bias: (
        module.layer_norm(x, (768,), weight, bias, **options),
        rest,
    )


CHAINS = {
    "dropout + add + LayerNorm": (fused_add_norm, eager_add_norm, 1.6),
    "LayerNorm": (alone(fused), alone(F), 1.0),
    "LayerNorm by its kernels": (alone(fused, out_dtype=DTYPE), alone(F), 1.0),
}


@pytest.mark.parametrize("rows", [512, full(32), full(4096)])
@pytest.mark.parametrize("name", CHAINS)
def test_chain(race: Race, name: str, rows: int) -> None:
    ours, eager, target = CHAINS[name]
    inputs = leaves((rows, 768), (rows, 768), *[(768,)] * 2 * DEPTH)
    upstream = [torch.randn_like(t) for t in inputs[:2]]
    if ours is fused_add_norm:
        check_add_norm(inputs[:4], upstream)
    else:
        check(ours, eager, inputs[:4], upstream)
    works = [both_ways(chained(layer), inputs, upstream) for layer in (ours, eager)]
    targets = {"eager": target} if ON_GPU else {}
    peers = {"eager": works[1]}
    race(Case(f"{name} in a chain", rows * 768, works[0], peers, None, targets, repeats=DEPTH))
