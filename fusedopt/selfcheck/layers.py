"""Checks of each family of layer kernels, forward and backward.

Each check compiles its own kernels, so the dtypes are spread over the checks and not multiplied.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn import functional as fused
from fusedopt.nn.max_pool import api as pooling
from fusedopt.nn.pointwise.decorator import elementwise
from fusedopt.selfcheck.compare import (
    CPU,
    Check,
    CheckFailed,
    expect_close,
    layer_backend,
    on_kernels,
    precision,
    randn,
)

Function = Callable[..., Tensor]
ROWS, WIDTH, CLASSES, CHANNELS, DROP = 37, 96, 1003, 8, 0.25
MATRIX, VECTOR = (ROWS, WIDTH), (WIDTH,)
# A norm holds small maps in registers, and has other kernels that loop over large ones.
SMALL_MAPS, LARGE_MAPS = (3, CHANNELS, 8, 8), (9, CHANNELS, 64, 64)
POOL = torch.nn.MaxPool2d(3, 2, 1)


def _results(function: Function, inputs: Sequence[Tensor], upstream: Tensor) -> dict[str, Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = function(*leaves)
    grads = torch.autograd.grad(output, leaves, torch.empty_like(output).copy_(upstream))
    return {"the output": output} | {f"gradient {i}": grad for i, grad in enumerate(grads, 1)}


@dataclass(frozen=True)
class Layer:
    """One of our functions beside the same in torch, on random tensors of these shapes."""

    operator: str
    dtype: torch.dtype
    shapes: Sequence[tuple[int, ...]]
    ours: Function
    baseline: Function

    def __call__(self, device: torch.device) -> str:
        inputs = [randn(*shape, dtype=self.dtype) for shape in self.shapes]
        wide = [tensor.double() for tensor in inputs]
        upstream = randn(*self.baseline(*wide).shape, dtype=self.dtype)
        with on_kernels(device, self.operator):
            got = _results(self.ours, [tensor.to(device) for tensor in inputs], upstream)
        expect_close(got, _results(self.baseline, wide, upstream), precision(self.dtype))
        return layer_backend(device)


def _expect_drops(kept: Tensor) -> None:
    dropped = 1 - kept.double().mean().item()
    if not abs(dropped - DROP) <= 5 * (DROP / kept.numel()) ** 0.5:  # five standard errors
        raise CheckFailed(f"{dropped:.1%} of the elements were dropped, where {DROP:.0%} should be")


def dropout(device: torch.device) -> str:
    """The rate, a new mask for each call, and one mask for a seed in forward and backward."""
    ones = torch.ones(MATRIX, device=device, requires_grad=True)

    def seeded(x: Tensor) -> Tensor:
        torch.manual_seed(1)
        return fused.dropout(x, DROP)

    with on_kernels(device, "dropout"):
        kept, again = (y.to(CPU) != 0 for y in (seeded(ones), fused.dropout(ones, DROP)))
    _expect_drops(kept)
    _expect_drops(again[kept])
    return Layer("dropout", ones.dtype, [MATRIX], seeded, lambda x: x * kept / (1 - DROP))(device)


def dropout_add_norm(device: torch.device) -> str:
    def seeded(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        torch.manual_seed(1)
        return fused.dropout_add_layer_norm(*inputs, p=DROP)  # type: ignore[arg-type, misc]

    def baseline(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        total = residual + x * kept / (1 - DROP)
        return torch.stack([F.layer_norm(total, VECTOR, weight, bias), total])

    name, shapes = "dropout_add_row_norm", [MATRIX, MATRIX, VECTOR, VECTOR]
    with on_kernels(device, name):
        ones = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes]
        kept = seeded(*ones)[1].to(CPU) != 1
    _expect_drops(kept)
    return Layer(name, torch.float32, shapes, lambda *t: torch.stack(seeded(*t)), baseline)(device)


def _last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _labels(like: Tensor) -> Tensor:
    """A class for each row, and one row to ignore."""
    return torch.tensor([-100, *range(CLASSES - 1, 0, -27)][:ROWS], device=like.device)


def _with_statistics(batch_norm: Function, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The output, plus the running statistics that the call leaves."""
    mean, variance = x.new_zeros(CHANNELS), x.new_ones(CHANNELS)
    return (
        batch_norm(3 * x + 1, mean, variance, weight, bias, True) + (mean + variance)[:, None, None]
    )


def _rotated(rotate: Callable[..., Sequence[Tensor]], x: Tensor) -> Tensor:
    """Queries and keys as a projection leaves them, at angles that every dtype holds exactly."""
    angles = torch.arange(ROWS * 32, device=CPU).view(1, ROWS, 32)
    cos, sin = (part(angles).bfloat16().to(x) for part in (torch.cos, torch.sin))
    return torch.stack(list(rotate(x[0].transpose(1, 2), x[1].transpose(1, 2), cos, sin)))


def _rotate_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [x * cos + torch.cat([-x[..., 16:], x[..., :16]], -1) * sin for x in (q, k)]


def _modulated(x: Tensor, bias: Tensor, gate: Tensor) -> Tensor:
    return F.elu(x + bias) * gate.tanh()


def _capped_loss(logits: Tensor) -> Tensor:
    return F.cross_entropy(2 * torch.tanh(logits / 2), _labels(logits))


def _linear_loss(operator: str, classes: int, dtype: torch.dtype) -> Layer:
    return Layer(
        operator,
        dtype,
        [MATRIX, (classes, WIDTH)],
        lambda x, head: fused.linear_cross_entropy(x / 8, head, _labels(x), chunk_rows=16),
        lambda x, head: F.cross_entropy(F.linear(x / 8, head), _labels(x)),
    )


AFFINE = (CHANNELS,), (CHANNELS,)
CHECKS: dict[str, Check] = {
    "dropout": dropout,
    "dropout + add + LayerNorm": dropout_add_norm,
    "RMSNorm": Layer(
        "row_norm",
        torch.bfloat16,
        [MATRIX, VECTOR],
        lambda x, weight: fused.rms_norm(x, VECTOR, weight, 1e-6),
        lambda x, weight: F.rms_norm(x, VECTOR, weight, 1e-6),
    ),
    "BatchNorm": Layer(
        "channel_norm",
        torch.float32,
        [LARGE_MAPS, *AFFINE],
        lambda *inputs: _with_statistics(fused.batch_norm, *inputs),
        lambda *inputs: _with_statistics(F.batch_norm, *inputs),
    ),
    "BatchNorm + add + SiLU, channels last": Layer(
        "channel_norm",
        torch.float16,
        [LARGE_MAPS, LARGE_MAPS, *AFFINE],
        lambda x, skip, weight, bias: fused.batch_norm(
            _last(x), None, None, weight, bias, True, residual=_last(skip), activation="silu"
        ),
        lambda x, skip, weight, bias: F.silu(
            F.batch_norm(x, None, None, weight, bias, True) + skip
        ),
    ),
    "GroupNorm + ReLU": Layer(
        "channel_norm",
        torch.float32,
        [SMALL_MAPS, *AFFINE],
        lambda x, weight, bias: fused.group_norm(x, 2, weight, bias, activation="relu"),
        lambda x, weight, bias: F.group_norm(x, 2, weight, bias).relu(),
    ),
    "InstanceNorm, channels last": Layer(
        "channel_norm",
        torch.bfloat16,
        [SMALL_MAPS, *AFFINE],
        lambda x, weight, bias: fused.instance_norm(_last(x), None, None, weight, bias),
        lambda x, weight, bias: F.instance_norm(x, None, None, weight, bias),
    ),
    "GELU + add": Layer(
        "activation",
        torch.float16,
        [MATRIX, MATRIX],
        lambda x, skip: fused.dropout(x, 0.0, activation="gelu", residual=skip),
        lambda x, skip: F.gelu(x) + skip,
    ),
    "SwiGLU": Layer(
        "activation",
        torch.float32,
        [MATRIX, MATRIX],
        fused.gated_activation,
        lambda gate, up: F.silu(gate) * up,
    ),
    "a traced function, with broadcasts": Layer(
        "activation",
        torch.float32,  # on a CPU each step would round to 16 bits
        [(3, *MATRIX), VECTOR, (3, 1, WIDTH)],
        elementwise(_modulated),
        _modulated,
    ),
    "cross-entropy": Layer(
        "cross_entropy",
        torch.float32,
        [(ROWS, CLASSES)],
        lambda logits: fused.cross_entropy(logits, _labels(logits)),
        lambda logits: F.cross_entropy(logits, _labels(logits)),
    ),
    "cross-entropy with a soft cap": Layer(
        "cross_entropy",
        torch.float16,
        [(ROWS, CLASSES)],
        lambda logits: fused.cross_entropy(logits, _labels(logits), softcap=2.0),
        _capped_loss,
    ),
    "linear + cross-entropy": _linear_loss("cross_entropy_chunk", CLASSES, torch.bfloat16),
    "linear + cross-entropy in one pass": _linear_loss(
        "cross_entropy_one_pass_chunk", 1027, torch.float32
    ),
    "rotary embedding": Layer(
        "rotary",
        torch.bfloat16,
        [(2, 3, ROWS, 4, 32)],
        lambda x: _rotated(fused.rotary_embedding, x),
        lambda x: _rotated(_rotate_halves, x),
    ),
    "max-pool": Layer(
        "max_pool", torch.float32, [SMALL_MAPS], lambda x: pooling.max_pool(POOL, _last(x)), POOL
    ),
}
