"""The Triton side of the engine: memory accesses, the language's operations, and sums.

Generated programs import this module. It mirrors elements.cuh and update.cu in csrc/optimizer/.
The algorithm is at the top of update.cu.
"""

import triton
import triton.language as tl

from fusedopt.engine import tables
from fusedopt.runtime import bfloat16

SIZE, FIRST_CHUNK, UNIT_STRIDE = (
    tl.constexpr(tables.FIELDS.index(name)) for name in ("SIZE", "FIRST_CHUNK", "UNIT_STRIDE")
)
PARTIALS, TOTALS, UNIT_COUNT, UNIT_SIZE, PIECE_SIZE, TEAM, TOTAL_WORDS = map(
    tl.constexpr, range(2, 3 + len(tables.TOTAL_FIELDS))
)
THREADS = tl.constexpr(tables.THREADS)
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
def _units(row: tl.tensor, base: tl.tensor, within: tl.tensor, count: tl.constexpr) -> tuple:
    """The unit at `base`, and how many later each element's is. Only one division has 64 bits."""
    stride = tl.load(row + UNIT_STRIDE)
    first = base // stride
    lead = tl.minimum((first + 1) * stride - base, count).to(tl.int32)
    length = tl.minimum(stride, count).to(tl.int32)
    return first, (within + (length - lead)) // length


@triton.jit
def unit_of(row: tl.tensor, base: tl.tensor, within: tl.tensor, count: tl.constexpr) -> tl.tensor:
    first, later = _units(row, base, within, count)
    return first + later


# The order of a Triton reduction depends on the width of the accesses before it. So these two add
# in double, where the order changes almost nothing that rounding to the partials' dtype keeps.
@triton.jit
def store_tensor_partials(
    terms: tl.tensor,
    row: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    size: tl.tensor,
    count: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    pieces, left = tl.arange(0, count // piece), tl.minimum(size - base, count).to(tl.int32)
    inside = pieces[:, None] * piece + tl.arange(0, piece)[None, :] < left
    sums = tl.sum(tl.where(inside, tl.reshape(terms, inside.shape), 0).to(tl.float64), 1)
    tl.store(pointer(partials, terms.dtype) + base // piece + pieces, sums, pieces * piece < left)


@triton.jit
def _add_within_unit(a: tl.tensor, a_unit: tl.tensor, b: tl.tensor, b_unit: tl.tensor) -> tuple:
    return tl.where(a_unit == b_unit, a + b, b), b_unit


@triton.jit
def store_unit_partials(
    terms: tl.tensor,
    row: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    size: tl.tensor,
    count: tl.constexpr,
    piece: tl.constexpr,
) -> None:
    """A running sum that restarts at each unit. A unit's last element in a piece stores it."""
    pieces, left = (
        tl.arange(0, count // piece)[:, None],
        tl.minimum(size - base, count).to(tl.int32),
    )
    within = pieces * piece + tl.arange(0, piece)[None, :]
    first, unit = _units(row, base, within, count)
    wide = tl.reshape(terms, within.shape).to(tl.float64)
    running, _ = tl.associative_scan((wide, unit), 1, _add_within_unit)
    last = (_units(row, base, within + 1, count)[1] != unit) | ((within + 1) % piece == 0)
    target = pointer(partials, terms.dtype) + (base // piece + first)
    tl.store(target + (pieces + unit), running, (last | (within + 1 == left)) & (within < left))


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
        x = bfloat16.truncate(x.to(tl.float32))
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


@triton.jit
def totals(rows: tl.tensor, owners: tl.tensor, dtype: tl.constexpr) -> None:
    """The algorithm is at the top of totals.cu."""
    _, row, _, base = locate(rows, owners, TOTAL_WORDS, THREADS)
    size, piece, team = tl.load(row + UNIT_SIZE), tl.load(row + PIECE_SIZE), tl.load(row + TEAM)
    thread = base + tl.arange(0, THREADS)
    unit, member = thread // team, thread % team
    inside = unit < tl.load(row + UNIT_COUNT)
    partials = pointer(tl.load(row + PARTIALS), dtype) + unit
    first, last = unit * size // piece + member, (unit * size + size - 1) // piece
    total = tl.zeros([THREADS], tl.float64)
    for later in tl.range(0, size // piece + 2, team, loop_unroll_factor=4):
        total += tl.load(partials + first + later, inside & (first + later <= last), 0)
    total = tl.where(team > 1, tl.sum(total), total)
    tl.store(pointer(tl.load(row + TOTALS), tl.float64) + unit, total, inside & (member == 0))
