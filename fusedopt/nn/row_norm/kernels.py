"""Kernels for LayerNorm and RMSNorm of `residual + dropout(x)`, followed by an activation.

Forward, for ROWS rows held in registers (`normalize`; `normalize_wide` reads longer rows twice):
1. Load `x`, apply dropout, add the residual, and store that sum as `total`.
2. Take each row's mean and `rstd = 1 / sqrt(variance + eps)`, and keep both in `statistics`.
3. Store `y = activation(normed * weight + bias)`, where `normed = (total - mean) * rstd`.

Backward (`input_grad`), with `g` the gradient before the activation, times the weight:
1. Recompute `normed`, and take the row means of `g` and `g * normed`.
2. The sum's gradient is `rstd * (g - mean(g) - normed * mean(g * normed))`, plus `total_grad`.
3. Store it for the residual, and with the same dropout mask for `x`.
4. Each program adds up the parameters' gradients over its rows; `column_sums` adds up the programs.

RMSNorm leaves out the mean and `mean(g)`. Each kernel moves its pointers to the tile by one 64-bit
offset, so the offsets of its elements stay 32-bit. A *scattered* tensor's rows are contiguous, but
out of order or with gaps between them, as in a transposed view. `_shifts` makes it look contiguous.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.masks import drop, keep_runs
from fusedopt.nn.core.numerics import (
    activate,
    activation_grad,
    load,
    narrow,
    prefetch,
    store,
    widen,
)

# Where scattered rows lie. Sequence lengths are among these, so they must not be specialized on,
# and therefore cannot travel as a group.
LEVELS = ["middle", "inner", "outer_step", "middle_step", "inner_step"]


class ForwardTensors(NamedTuple):
    """Forward's pointers. Each is None where its part is absent."""

    x: tl.tensor
    residual: tl.tensor
    weight: tl.tensor
    bias: tl.tensor
    y: tl.tensor
    total: tl.tensor
    statistics: tl.tensor  # [rows, 2]: the mean and rstd
    seed: tl.tensor


class BackwardTensors(NamedTuple):
    """Backward's pointers. Each is None where its part is absent."""

    source: tl.tensor  # what was normalized: `total`, or else `x`
    y_grad: tl.tensor
    total_grad: tl.tensor  # scattered if `source` is
    weight: tl.tensor
    bias: tl.tensor
    statistics: tl.tensor
    row_sums: tl.tensor  # [rows, 2], from `wide_row_sums`, for rows of several blocks
    seed: tl.tensor
    x_grad: tl.tensor
    residual_grad: tl.tensor
    partials: tl.tensor  # [programs, 1 or 2, width]: of the weight's and the bias's gradients


@dataclass(frozen=True)
class Tile:
    """The part of the tensor that a program holds at once. A kernel is compiled for it."""

    rows: int
    block: int  # columns
    eighths: int | None  # of the block that a row reaches into; None if it is several blocks
    vector: int  # elements that divide the start of every row
    stages: int = 1  # of backward's pipelined loop
    rereads: bool = False  # backward has no registers to keep a row while it sums it


@dataclass(frozen=True)
class Scattered:
    """Which of forward's tensors are scattered. A kernel is compiled for it."""

    total: bool
    x: bool
    residual: bool


@triton.jit
def _shifts(row: tl.tensor, width: tl.tensor, levels: tl.tuple, VECTOR: tl.constexpr) -> tl.tensor:
    """How far some rows of a scattered tensor lie from where a contiguous one has them.

    The rows count through `[outer, middle, inner]`, and the steps are in vectors.
    """
    middle, inner, outer_step, middle_step, inner_step = levels
    index = row.to(tl.uint32)  # a 64-bit division is several times slower
    inner, middle = inner.to(tl.uint32), middle.to(tl.uint32)
    start = (index % inner).to(tl.int64) * inner_step
    start += (index // inner % middle).to(tl.int64) * middle_step
    start += (index // inner // middle).to(tl.int64) * outer_step
    return (start - row * (width // VECTOR)) * VECTOR


@triton.jit
def _promise_width(width: tl.tensor, EIGHTHS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Tell the compiler in which eighth of the block a row ends.

    It then drops the masks of the columns before that eighth, and all the code of those after it.
    """
    tl.assume(width > (EIGHTHS - 1) * BLOCK // 8)
    tl.assume(width <= EIGHTHS * BLOCK // 8)


@triton.jit
def _columns(BLOCK: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """A block's columns, in runs no longer than a row's alignment.

    Without this hint Triton takes its layout from the weight, which is always aligned. It then
    gives each thread eight neighbouring elements of an unaligned row, and reads them uncoalesced.
    """
    return tl.multiple_of(tl.max_contiguous(tl.arange(0, BLOCK), VECTOR), VECTOR)[None, :]


@triton.jit
def _present(top: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Which rows of a tile exist."""
    count = 1 if ROWS == 1 else tl.minimum(rows - top, ROWS).to(tl.int32)
    return tl.arange(0, ROWS)[:, None] < count


@triton.jit
def _dropped(
    value: tl.tensor,
    seed: tl.tensor,
    starts: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    FINE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    keep = keep_runs(seed, starts, threshold, FINE, value.shape[1], VECTOR == 8)
    return drop(value, keep, scale)


@triton.jit
def _add_and_store(
    value: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    first: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Add the residual and store the sum. Returns it rounded, as backward will read it."""
    if residual is not None:
        value += load(residual + first + at, inside)
    if total is not None:
        rounded = narrow(value, total.dtype.element_ty)
        tl.store(total + first + at, rounded, inside)
        value = widen(rounded)
    return value


@triton.jit
def _affine(
    normed: tl.tensor, weight: tl.tensor, bias: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tl.tensor:
    if weight is not None:
        normed *= load(weight + column, column < width)
    if bias is not None:
        normed += load(bias + column, column < width)
    return normed


@triton.jit(do_not_specialize=["rows", "threshold", *LEVELS])
def normalize(
    tensors: ForwardTensors,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    outer_step: tl.tensor,
    middle_step: tl.tensor,
    inner_step: tl.tensor,
    SCATTERED: tl.constexpr,
    CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Forward for rows that fit one block."""
    x, residual, weight, bias, y, total, statistics, seed = tensors
    ROWS: tl.constexpr = TILE.rows
    BLOCK: tl.constexpr = TILE.block
    VECTOR: tl.constexpr = TILE.vector
    _promise_width(width, TILE.eighths, BLOCK)
    top, line = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)
    column = _columns(BLOCK, VECTOR)
    present = _present(top, rows, ROWS)
    first, at, inside = top * width, line[:, None] * width + column, present & (column < width)
    if inner is not None:
        levels = middle, inner, outer_step, middle_step, inner_step
        shifts = _shifts(top + line[:, None], width, levels, VECTOR)
        x = x + shifts if SCATTERED.x else x
        residual = residual + shifts if SCATTERED.residual else residual
        total = total + shifts if SCATTERED.total else total
    value = load(x + first + at, inside)
    if seed is not None:
        value = _dropped(value, tl.load(seed), first + line * width, threshold, scale, FINE, VECTOR)
    value = _add_and_store(value, residual, total, first, at, inside)
    if CENTERED:
        mean = tl.sum(value, 1, keep_dims=True) / width
        value = tl.where(inside, value - mean, 0.0)
        # Remove the mean's rounding error too, or a constant row would give that error times rstd.
        error = tl.sum(value, 1, keep_dims=True) / width
        variance = tl.sum(value * value, 1, keep_dims=True) / width - error * error
        variance = tl.where(variance < 0, 0.0, variance)
        value, mean = value - error, mean + error
    else:
        mean = 0.0
        variance = tl.sum(value * value, 1, keep_dims=True) / width
    rstd = tl.rsqrt(variance + eps)
    # With broadcast columns, the parameters load in the tile's layout, not through shared memory.
    columns = tl.broadcast_to(column, ROWS, BLOCK)
    result = activate(_affine(value * rstd, weight, bias, columns, width), ACTIVATION)
    store(y + first + at, result, inside)
    if statistics is not None:
        tl.store(statistics + 2 * top + 2 * line[:, None] + 1, rstd, present)
        tl.store(statistics + 2 * top + 2 * line[:, None], mean, present)


@triton.jit(do_not_specialize=["rows", "threshold", *LEVELS])
def normalize_wide(
    tensors: ForwardTensors,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    outer_step: tl.tensor,
    middle_step: tl.tensor,
    inner_step: tl.tensor,
    SCATTERED: tl.constexpr,
    CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Forward for one row of several blocks. Each lane keeps Welford's moments of its columns."""
    x, residual, weight, bias, y, total, statistics, seed = tensors
    BLOCK: tl.constexpr = TILE.block
    VECTOR: tl.constexpr = TILE.vector
    row, lane = tl.program_id(0).to(tl.int64), _columns(BLOCK, VECTOR)
    if inner is not None:
        levels = middle, inner, outer_step, middle_step, inner_step
        shifts = _shifts(row, width, levels, VECTOR)
        x = x + shifts if SCATTERED.x else x
        residual = residual + shifts if SCATTERED.residual else residual
        total = total + shifts if SCATTERED.total else total
    blocks = tl.cdiv(width, BLOCK)
    means, squares = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    for block in range(blocks):
        first, inside = row * width + block * BLOCK, lane < width - block * BLOCK
        value = load(x + first + lane, inside)
        if seed is not None:
            starts = first + tl.zeros([1], tl.int64)
            value = _dropped(value, tl.load(seed), starts, threshold, scale, FINE, VECTOR)
        value = _add_and_store(value, residual, total, first, lane, inside)
        if CENTERED:
            step = tl.where(inside, value - means, 0.0)
            means += step * (1.0 / (block + 1))
            squares += step * (value - means)
        else:
            squares += value * value
    mean = 0.0
    if CENTERED:
        counts = tl.where(lane < width - (blocks - 1) * BLOCK, blocks, blocks - 1)
        mean = tl.sum(means * counts) / width
        mean += tl.sum((means - mean) * counts) / width
        squares += (means - mean) * (means - mean) * counts
    rstd = tl.rsqrt(tl.sum(squares) / width + eps)
    if statistics is not None:
        tl.store(statistics + 2 * row, mean)
        tl.store(statistics + 2 * row + 1, rstd)
    tl.debug_barrier()  # a thread may read back a part of the sum that another one wrote
    for block in range(blocks):
        column = (blocks - 1 - block) * BLOCK + lane  # last first: that one is still in cache
        if total is not None:
            value = load(total + row * width + column, column < width)
        else:
            value = load(x + row * width + column, column < width)
        result = activate(_affine((value - mean) * rstd, weight, bias, column, width), ACTIVATION)
        store(y + row * width + column, result, column < width)


@triton.jit
def _normed_and_grad(
    source: tl.tensor,
    y_grad: tl.tensor,
    statistics: tl.tensor,
    present: tl.tensor,
    inside: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The normalized tile, the gradient before its activation (0 where masked), and rstd."""
    normed, rstd = load(source, inside), tl.load(statistics + 1, present, 0.0)
    if CENTERED:
        normed -= tl.load(statistics, present, 0.0)
    normed *= rstd
    return normed, activation_grad(load(y_grad, inside), normed * gain + shift, ACTIVATION), rstd


@triton.jit
def _gain_and_shift(
    weight: tl.tensor, bias: tl.tensor, column: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    gain, shift = tl.full([1, 1], 1.0, tl.float32), tl.zeros([1, 1], tl.float32)
    if weight is not None:
        gain = load(weight + column, column < width)
    if bias is not None:
        shift = load(bias + column, column < width)
    return gain, shift


@triton.jit
def _row_sums(
    source: tl.tensor,
    y_grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    row: tl.tensor,
    width: tl.tensor,
    CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two sums over a row that each of its input gradients needs, a block at a time."""
    plain, weighted = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + _columns(BLOCK, VECTOR)
        gain, shift = _gain_and_shift(weight, bias, column, width)
        # fmt: off
        normed, grad, _ = _normed_and_grad(
            source + row * width + column, y_grad + row * width + column, statistics + 2 * row,
            row >= 0, column < width, gain, shift, CENTERED, ACTIVATION,
        )
        # fmt: on
        plain += grad * gain
        weighted += grad * gain * normed
    return tl.sum(plain), tl.sum(weighted)


@triton.jit(do_not_specialize=LEVELS)
def wide_row_sums(
    source: tl.tensor,
    y_grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    row_sums: tl.tensor,
    width: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    outer_step: tl.tensor,
    middle_step: tl.tensor,
    inner_step: tl.tensor,
    CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Backward's first pass over rows of several blocks: the sums of `g` and `g * normed`."""
    row = tl.program_id(0).to(tl.int64)
    if inner is not None:
        source += _shifts(row, width, (middle, inner, outer_step, middle_step, inner_step), VECTOR)
    plain, weighted = _row_sums(
        source, y_grad, weight, bias, statistics, row, width, CENTERED, ACTIVATION, VECTOR, BLOCK
    )
    tl.store(row_sums + 2 * row, plain)
    tl.store(row_sums + 2 * row + 1, weighted)


@triton.jit(do_not_specialize=["rows", "threshold", *LEVELS])
def input_grad(
    tensors: BackwardTensors,
    rows: tl.tensor,
    width: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    outer_step: tl.tensor,
    middle_step: tl.tensor,
    inner_step: tl.tensor,
    CENTERED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    TILE: tl.constexpr,
    SUMS_WEIGHT: tl.constexpr,
    SUMS_BIAS: tl.constexpr,
) -> None:
    """Backward. A program walks down one block of columns, and sums its parameters' gradients.

    With `TILE.rereads` a row is read a second time, from the cache. A loop of one stage has no
    loads in flight, so over contiguous tensors it prefetches its next tile into the cache.
    """
    source, y_grad, total_grad = tensors.source, tensors.y_grad, tensors.total_grad
    weight, bias, statistics = tensors.weight, tensors.bias, tensors.statistics
    row_sums, seed, partials = tensors.row_sums, tensors.seed, tensors.partials
    x_grad, residual_grad = tensors.x_grad, tensors.residual_grad
    ROWS: tl.constexpr = TILE.rows
    BLOCK: tl.constexpr = TILE.block
    EIGHTHS: tl.constexpr = TILE.eighths
    VECTOR: tl.constexpr = TILE.vector
    STAGES: tl.constexpr = TILE.stages
    REREAD: tl.constexpr = TILE.rereads
    left, line = 0, tl.arange(0, ROWS)
    if EIGHTHS is None:
        left = tl.program_id(0) * BLOCK
    else:
        _promise_width(width, EIGHTHS, BLOCK)
    program, programs = tl.program_id(1), tl.num_programs(1)
    column = left + _columns(BLOCK, VECTOR)
    at = line[:, None] * width + column
    gain, shift = _gain_and_shift(weight, bias, tl.broadcast_to(column, ROWS, BLOCK), width)
    weight_sums, bias_sums = tl.zeros(at.shape, tl.float32), tl.zeros(at.shape, tl.float32)
    if seed is not None:
        key = tl.load(seed)
    for tile in tl.range(program, (rows - 1) // ROWS + 1, programs, num_stages=STAGES):
        top = tl.cast(tile, tl.int64) * ROWS
        present = _present(top, rows, ROWS)
        first, inside = top * width, present & (column < width)
        pair = 2 * top + 2 * line[:, None]
        sources, total_grads = source, total_grad
        if inner is not None:
            levels = middle, inner, outer_step, middle_step, inner_step
            shifts = _shifts(top + line[:, None], width, levels, VECTOR)
            sources += shifts
            if total_grad is not None:
                total_grads += shifts
        elif STAGES == 1:
            following = tl.minimum(top + programs * ROWS, rows - 1)
            start = following * width + left
            count = tl.minimum(rows - following, ROWS).to(tl.int32) * width - left
            prefetch(source, start, count, ROWS * BLOCK)
            prefetch(y_grad, start, count, ROWS * BLOCK)
            prefetch(total_grad, start, count, ROWS * BLOCK)
        result = tl.zeros(at.shape, tl.float32)
        if y_grad is not None:
            if REREAD:
                # fmt: off
                plain, weighted = _row_sums(sources, y_grad, weight, bias, statistics, top, width,
                                            CENTERED, ACTIVATION, VECTOR, BLOCK // 4)
                # fmt: on
                gain, shift = _gain_and_shift(weight, bias, column, width)
            # fmt: off
            normed, grad, rstd = _normed_and_grad(
                sources + first + at, y_grad + first + at, statistics + pair,
                present, inside, gain, shift, CENTERED, ACTIVATION,
            )
            # fmt: on
            if SUMS_WEIGHT:
                weight_sums += grad * normed
            if SUMS_BIAS:
                bias_sums += grad
            grad *= gain
            if row_sums is not None:
                plain = tl.load(row_sums + pair, present, 0.0)
                weighted = tl.load(row_sums + pair + 1, present, 0.0)
            elif not REREAD:
                plain = tl.sum(grad, 1, keep_dims=True)
                weighted = tl.sum(grad * normed, 1, keep_dims=True)
            # Subtract in torch's order. If `plain` came first, it would form one fma with
            # `grad * gain`, and a row of one element would get a rounding error in place of 0.
            grad -= normed * (weighted * (1.0 / width))
            if CENTERED:
                grad -= plain * (1.0 / width)
            result = grad * rstd
        if total_grad is not None:
            result += load(total_grads + first + at, inside)
        if residual_grad is not None:
            store(residual_grad + first + at, result, inside)
        if x_grad is not None:
            if seed is not None:
                starts = first + left + line * width
                result = _dropped(result, key, starts, threshold, scale, FINE, VECTOR)
            store(x_grad + first + at, result, inside)
    if partials is not None:
        mine = partials + program.to(tl.int64) * (SUMS_WEIGHT + SUMS_BIAS) * width + column
        if SUMS_WEIGHT:
            tl.store(mine, tl.sum(weight_sums, 0, keep_dims=True), column < width)
        if SUMS_BIAS:
            tl.store(
                mine + SUMS_WEIGHT * width, tl.sum(bias_sums, 0, keep_dims=True), column < width
            )


@triton.jit(do_not_specialize=["count"])
def column_sums(
    partials: tl.tensor,
    first_sums: tl.tensor,
    second_sums: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum `[count, 1 or 2, width]` partial gradients over `count`, in a fixed order."""
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    which, sums = tl.program_id(1), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at = (row * tl.num_programs(1) + which).to(tl.int64) * width + column
        sums += tl.load(partials + at, (row < count) & (column < width), 0.0)
    result = tl.sum(sums, 0, keep_dims=True)
    if which == 0:
        store(first_sums + column, result, column < width)
    elif second_sums is not None:
        store(second_sums + column, result, column < width)
