"""Device functions that all families share: fp32 access to any float type, and functions."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusedopt.runtime import backend, bfloat16

# The interpreter truncates to bf16 where a GPU rounds, so there we convert bit by bit.
INTERPRETED = tl.constexpr(backend.interpreting())
RUNS_PTX = tl.constexpr(not (backend.interpreting() or torch.version.hip))
LOG2_E = tl.constexpr(1.4426950408889634)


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
def pinned(value: tl.tensor) -> tl.tensor:
    """The same fp32 values, which the compiler must have computed by this point."""
    if RUNS_PTX:
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [value], tl.float32, False, 1)
    return value


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    divisor = 1 + tl.exp2(x * -LOG2_E)
    if RUNS_PTX:  # a division would also scale for small divisors, which cannot occur
        code: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        result = tl.inline_asm_elementwise(code, "=f,f", [divisor], tl.float32, True, 1)
    else:
        result = 1 / divisor
    return result


@triton.jit
def sigmoid_complement(x: tl.tensor) -> tl.tensor:
    """1 - sigmoid(x), which does not cancel for large x, and shares its work with `sigmoid`."""
    product = tl.exp2(x * -LOG2_E) * sigmoid(x)
    if INTERPRETED:
        product = tl.where(product != product, 1.0, product)
    return tl.minimum(
        product, 1.0
    )  # for very negative x the product is inf * 0, and this drops NaN


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        up = tl.floor(x.to(tl.float64) + 0.5)
        result = tl.where((up - x == 0.5) & (tl.floor(up / 2) * 2 != up), up - 1, up)
    else:
        result = libdevice.rint(x)
    return result.to(tl.float32)


# The interpreter has no libdevice. There, fp64 makes the plain formulas accurate enough.


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Within two last bits. The error of `tl.exp` grows with x."""
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = tl.where(tl.abs(x) < 1e-8, x, (tl.exp(x.to(tl.float64)) - 1).to(tl.float32))
    else:
        result = libdevice.expm1(x)
    return result


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        result = tl.where(tl.abs(x) < 1e-8, x, tl.log(x.to(tl.float64) + 1).to(tl.float32))
    else:
        result = libdevice.log1p(x)
    return result


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        wide = 1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)
        result = tl.where(tl.abs(x) < 1e-4, x, wide.to(tl.float32))
    else:
        result = libdevice.tanh(x)
    return result


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    base, exponent = tl.broadcast(base, exponent)
    if INTERPRETED:
        size = tl.exp(exponent * tl.log(tl.abs(base).to(tl.float64))).to(tl.float32)
        sign = tl.where(tl.floor(exponent / 2) * 2 == exponent, 1.0, -1.0)
        sign = tl.where(tl.floor(exponent) == exponent, sign, float("nan"))
        result = tl.where(exponent == 0, 1.0, tl.where(base < 0, sign * size, size))
    else:
        result = libdevice.pow(base, exponent)
    return result
