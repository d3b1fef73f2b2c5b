"""The Triton side of the engine: memory accesses, the language's operations, and the norm.

Generated programs import this module. It mirrors elements.cuh and update.cu in csrc/optimizer/.
The algorithm is at the top of update.cu.
"""

import triton
import triton.language as tl

from fusedopt.engine import tables
from fusedopt.runtime import bfloat16

SIZE, FIRST_CHUNK, UNIT_STRIDE, UNIT_COUNT = (
    tl.constexpr(tables.FIELDS.index(name))
    for name in ("SIZE", "FIRST_CHUNK", "UNIT_STRIDE", "UNIT_COUNT")
)
ROW_WORDS = tl.constexpr(tables.NORM_ROW_WORDS)
NORM_CHUNK = tl.constexpr(tables.NORM_CHUNK)


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr, aligned: tl.constexpr = False) -> tl.tensor:
    typed = address.to(tl.pointer_type(dtype))
    if aligned:
        typed = tl.multiple_of(typed, 16)
    return typed


@triton.jit
def locate(rows: tl.tensor, owners: tl.tensor, width: tl.constexpr, chunk: tl.constexpr) -> tuple:
    """This program's row, the row's size, and the first element of its chunk."""
    owner = tl.load(owners + tl.program_id(0)).to(tl.int64)
    row = rows + owner * width
    return owner, row, tl.load(row + SIZE), (tl.program_id(0) - tl.load(row + FIRST_CHUNK)) * chunk


@triton.jit
def unit_of(row: tl.tensor, index: tl.tensor) -> tl.tensor:
    return index // tl.load(row + UNIT_STRIDE) % tl.load(row + UNIT_COUNT)


@triton.jit
def block_max(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if inside is not None:
        x = tl.where(inside, x, -0x7FFFFFFF)
    return tl.max(x, 1, keep_dims=True)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def approximate_sqrt(x: tl.tensor) -> tl.tensor:
    subnormal = tl.abs(x) < 2.0**-126  # which tl.sqrt reads as zero
    return tl.sqrt(x * tl.where(subnormal, 2.0**24, 1.0)) * tl.where(subnormal, 2.0**-12, 1.0)


@triton.jit
def div(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    a, b = tl.broadcast(a, b)
    return tl.fma(a, b, c)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return tl.where((a > b) | (a != a), a, b)  # tl.maximum drops a NaN


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def lerp(start: tl.tensor, end: tl.tensor, weight: tl.tensor) -> tl.tensor:
    near_start = weight < 0.5
    slope = tl.where(near_start, weight, weight - 1)
    return fma(slope, end - start, tl.where(near_start, start, end))


@triton.jit
def shift_right_logical(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return (x.to(tl.uint32, bitcast=True) >> count.to(tl.uint32)).to(tl.int32, bitcast=True)


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.bfloat16:
        x = bfloat16.widen(x)
    return x.to(dtype)


@triton.jit
def store(target: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    """Programs round a real before they store it, so this loses nothing."""
    if target.dtype.element_ty == tl.bfloat16:
        x = bfloat16.truncate(x)
    tl.store(target, x, inside)


@triton.jit(do_not_specialize=["replicas"], do_not_specialize_on_alignment=["grads", "sums"])
def square_sums(
    rows: tl.tensor,
    owners: tl.tensor,
    grads: tl.tensor,
    grad_scale: tl.tensor,
    sums: tl.tensor,
    replicas: tl.int32,
    dtype: tl.constexpr,
) -> None:
    real: tl.constexpr = tl.float64 if dtype == tl.float64 else tl.float32
    owner, _, size, base = locate(rows, owners, ROW_WORDS, NORM_CHUNK)
    address, index = tl.load(grads + owner), base + tl.arange(0, NORM_CHUNK)
    # Unscaling comes first: under a large loss scale the squares would overflow.
    unscale = (1 / tl.load(grad_scale)).to(real)
    if (address != 0) & (address % 16 == 0) & (base + NORM_CHUNK <= size):
        whole = widen(tl.load(pointer(address, dtype, True) + index), real) * unscale
        total = tl.sum(whole * whole)
    else:
        total = tl.zeros([], real)
        for start in range(0, NORM_CHUNK, 2048):
            at = base + start + tl.arange(0, 2048)
            inside = at < tl.where(address != 0, size, 0)
            part = tl.where(inside, widen(tl.load(pointer(address, dtype) + at, inside), real), 0)
            total += tl.sum((part * unscale) * (part * unscale))
    tl.store(sums + tl.program_id(0), total.to(tl.float64) / replicas)
