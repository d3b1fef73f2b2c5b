"""Device functions that all families share: fp32 access to any float type, and activations."""

import torch
import triton
import triton.language as tl

from fusedopt.runtime import backend, bfloat16

# The interpreter truncates to bf16 where a GPU rounds, so there we convert bit by bit.
INTERPRETED = tl.constexpr(backend.interpreting())
RUNS_PTX = tl.constexpr(not (backend.interpreting() or torch.version.hip))
LOG2_E = tl.constexpr(1.4426950408889634)
LEAKY_SLOPE = tl.constexpr(0.01)  # torch's default


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """Any float as fp32."""
    if INTERPRETED and value.dtype == tl.bfloat16:
        wide = bfloat16.widen(value)
    else:
        wide = value.to(tl.float32)
    return wide


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An fp32 value rounded to the nearest of `dtype`. NaN stays NaN."""
    if INTERPRETED and dtype == tl.bfloat16:
        rounded = bfloat16.truncate(bfloat16.nearest(value))
    else:
        rounded = value.to(dtype)
    return rounded


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load as fp32, with zeros where masked. A mask of None loads all."""
    if mask is None:  # noqa: SIM108
        value = tl.load(pointer)
    else:
        value = tl.load(pointer, mask, 0.0)
    return widen(value)


@triton.jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Store fp32 values in the pointer's type. A mask of None stores all."""
    tl.store(pointer, narrow(value, pointer.dtype.element_ty), mask)


@triton.jit
def prefetch(pointer: tl.tensor, start: tl.tensor, count: tl.tensor, MOST: tl.constexpr) -> None:
    """Ask L2 for `count` elements from `start`, or MOST if that is fewer. None asks for nothing."""
    if RUNS_PTX and pointer is not None:
        # One request for every 32-byte sector of a 16-bit type, none of them out of bounds.
        at = tl.minimum(16 * tl.arange(0, MOST // 16), count - 1)
        addresses = (pointer + start + at).to(tl.int64)
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(1.0, 1 + tl.exp2(x * -LOG2_E))


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _tanh_cdf(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(u)) / 2 of the tanh form of GELU, which equals sigmoid(2u)."""
    return sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Apply an activation by name, or None. NaN stays NaN, which `tl.maximum` would lose."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "leaky_relu":
        x = tl.where(x > 0, x, x * LEAKY_SLOPE)
    elif ACTIVATION == "gelu":
        x = x * _normal_cdf(x)
    elif ACTIVATION == "gelu_tanh":
        x = x * _tanh_cdf(x)
    elif ACTIVATION == "silu":
        x = x * sigmoid(x)
    return x


@triton.jit
def activation_grad(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`grad` times the activation's slope at its input `x`."""
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0, 0.0, grad)
    elif ACTIVATION == "leaky_relu":
        grad = tl.where(x > 0, grad, grad * LEAKY_SLOPE)
    elif ACTIVATION == "gelu":
        density = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
        grad = grad * (_normal_cdf(x) + x * density)
    elif ACTIVATION == "gelu_tanh":
        smaller = _tanh_cdf(-tl.abs(x))  # of cdf and 1 - cdf, which would cancel for large x
        cdf = tl.where(x > 0, 1 - smaller, smaller)
        inner_slope = 1.5957691216057308 + 0.21406444881780073 * x * x
        grad = grad * (cdf + x * smaller * (1 - smaller) * inner_slope)
    elif ACTIVATION == "silu":
        gate = sigmoid(x)
        grad = grad * gate * (1 + x * (1 - gate))
    return grad
