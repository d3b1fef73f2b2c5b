"""The rotary embedding's kernels, with the norm of q and k before it.

A row is one head at one position. The first programs take ROWS rows of q each, and the rest of k.
1. Find each row in the input, the output and the tables, from its index at each *level*.
2. Load the `first` and `second` elements of its pairs, and the `rest`, which is not rotated.
3. With a norm, scale all three by the row's `rstd` and by the weight, and add the bias.
4. Store `first * cos - second * sin`, `second * cos + first * sin` and the rest.

Backward applies the rotation's transpose to the gradient, which needs no saved input. With a norm,
it then recomputes `normed` and stores `rstd * (g - mean(g) - normed * mean(g * normed))`, where `g`
includes the weight. Each program also adds up the parameters' gradients over its rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import load, store
from fusedopt.runtime.replay.plan import Scalar, Spec

# Sizes and strides change with the sequence length, and Triton specializes on each integer of a
# group. They travel multiplied by this, so that they all look alike to it.
UNIT = tl.constexpr(16)


class Level(NamedTuple):
    """One dimension before the last: its size, its entries that do not turn, and its strides."""

    size: tl.tensor
    prefix: tl.tensor
    x: tl.tensor
    y: tl.tensor
    x_grad: tl.tensor
    cos: tl.tensor
    sin: tl.tensor


class Layout(NamedTuple):
    rows: tl.tensor
    levels: tl.tuple  # the innermost first


class Side(NamedTuple):
    """The tensors of q or of k. In backward, `y` is the output's gradient."""

    x: Spec | None
    y: Spec
    weight: Spec | None
    bias: Spec | None
    eps: Scalar
    x_grad: Spec | None = None
    # Each is a buffer, and where in it `[programs, width]` partial sums start.
    weight_sums: tuple[Spec, int] | None = None
    bias_sums: tuple[Spec, int] | None = None


@dataclass(frozen=True)
class Form:
    """What is done to a row. `RotaryOptions` explains the fields that it shares."""

    width: int
    pairs: int
    start: int  # of the pairs
    rest: int
    rest_start: int
    interleaved: bool
    interleaved_out: bool
    pair_step: int
    cos_step: int
    sin_step: int
    first_sign: int
    second_sign: int
    has_prefix: bool
    normalizes: bool
    centered: bool
    weight_offset: float


@dataclass(frozen=True)
class Tile:
    rows: int
    lanes: int  # for the pairs: the next power of two
    rest_lanes: int
    vector: int  # the unit of the strides of q, k and the results
    table_vector: int
    repeats: int = 1  # tiles for each program of backward


@triton.jit
def _locate(tile: tl.tensor, layout: Layout, TILE: tl.constexpr) -> tl.tuple:
    """Which rows exist and which of those turn, and their offsets in x, y, x_grad, cos and sin."""
    row = (tile * TILE.rows + tl.arange(0, TILE.rows)[:, None]).to(tl.uint32)
    present = row < (layout.rows // UNIT).to(tl.uint32)
    turns = present
    x = tl.zeros(row.shape, tl.int64)
    y, x_grad, cos, sin = x, x, x, x
    for at in tl.static_range(len(layout.levels)):
        level = layout.levels[at]
        if at < len(layout.levels) - 1:
            size = (level.size // UNIT).to(tl.uint32)
            index, row = (row % size).to(tl.int32), row // size
        else:
            index = row.to(tl.int32)
        x += index.to(tl.int64) * (level.x // UNIT)
        y += index.to(tl.int64) * (level.y // UNIT)
        x_grad += index.to(tl.int64) * (level.x_grad // UNIT)
        index -= (level.prefix // UNIT).to(tl.int32)
        turns &= index >= 0
        cos += index.to(tl.int64) * (level.cos // UNIT)
        sin += index.to(tl.int64) * (level.sin // UNIT)
    cos, sin = cos * TILE.table_vector, sin * TILE.table_vector
    return present, turns, x * TILE.vector, y * TILE.vector, x_grad * TILE.vector, cos, sin


@triton.jit
def _load_pairs(
    row: tl.tensor,
    present: tl.tensor,
    PAIR_STEP: tl.constexpr,
    SECOND: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """`row[i * PAIR_STEP]` and `row[i * PAIR_STEP + SECOND]` for each pair i."""
    if PAIR_STEP == 2 and SECOND == 1:
        lane = tl.arange(0, 2 * TILE.lanes)[None, :]
        both = load(row + lane, present & (lane < 2 * FORM.pairs))
        first, second = tl.split(tl.reshape(both, [both.shape[0], both.shape[1] // 2, 2]))
    else:
        lane = tl.arange(0, TILE.lanes)[None, :]
        inside = present & (lane < FORM.pairs)
        first = load(row + lane * PAIR_STEP, inside)
        second = load(row + SECOND + lane * PAIR_STEP, inside) if SECOND else first
    return first, second


@triton.jit
def _load_row(
    row: tl.tensor,
    present: tl.tensor,
    INTERLEAVED: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The pairs' first and second elements and the rest, with zeros where there are none."""
    if INTERLEAVED:
        first, second = _load_pairs(row + FORM.start, present, 2, 1, FORM, TILE)
    else:
        first, second = _load_pairs(row + FORM.start, present, 1, FORM.pairs, FORM, TILE)
    if FORM.rest:
        lane = tl.arange(0, TILE.rest_lanes)[None, :]
        rest = load(row + FORM.rest_start + lane, present & (lane < FORM.rest))
    else:
        rest = tl.zeros(present.shape, tl.float32)
    return first, second, rest


@triton.jit
def _store_row(
    row: tl.tensor,
    parts: tl.tuple,
    present: tl.tensor,
    INTERLEAVED: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first, second, rest = parts
    if INTERLEAVED:
        lane = tl.arange(0, 2 * TILE.lanes)[None, :]
        both = tl.reshape(tl.join(first, second), [first.shape[0], 2 * first.shape[1]])
        store(row + FORM.start + lane, both, present & (lane < 2 * FORM.pairs))
    else:
        lane = tl.arange(0, TILE.lanes)[None, :]
        store(row + FORM.start + lane, first, present & (lane < FORM.pairs))
        store(row + FORM.start + FORM.pairs + lane, second, present & (lane < FORM.pairs))
    if FORM.rest:
        rest_lane = tl.arange(0, TILE.rest_lanes)[None, :]
        store(row + FORM.rest_start + rest_lane, rest, present & (rest_lane < FORM.rest))


@triton.jit
def _parameter(pointer: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    row = pointer + tl.zeros([1, 1], tl.int32)
    return _load_row(row, tl.full([1, 1], True, tl.int1), FORM.interleaved, FORM, TILE)


@triton.jit
def _add(one: tl.tuple, other: tl.tuple) -> tl.tuple:
    return one[0] + other[0], one[1] + other[1], one[2] + other[2]


@triton.jit
def _multiply(one: tl.tuple, other: tl.tuple) -> tl.tuple:
    return one[0] * other[0], one[1] * other[1], one[2] * other[2]


@triton.jit
def _row_mean(parts: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    total = tl.sum(parts[0] + parts[1], 1, keep_dims=True)
    if FORM.rest:
        total += tl.sum(parts[2], 1, keep_dims=True)
    return total * (1.0 / FORM.width)


@triton.jit
def _centered(parts: tl.tuple, FORM: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Less the row's mean. The lanes past the row's end stay zero."""
    mean = _row_mean(parts, FORM)
    paired = tl.arange(0, TILE.lanes)[None, :] < FORM.pairs
    left = tl.arange(0, TILE.rest_lanes)[None, :] < FORM.rest
    first, second = tl.where(paired, parts[0] - mean, 0.0), tl.where(paired, parts[1] - mean, 0.0)
    return first, second, tl.where(left, parts[2] - mean, 0.0)


@triton.jit
def _normalized(
    parts: tl.tuple, present: tl.tensor, eps: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    if FORM.centered:
        parts = _centered(parts, FORM, TILE)
    # With an eps of 0, an absent row would put NaN into the parameters' gradients.
    rstd = tl.where(present, tl.rsqrt(_row_mean(_multiply(parts, parts), FORM) + eps), 0.0)
    return _multiply(parts, (rstd, rstd, rstd)), rstd


@triton.jit
def _weighted(
    parts: tl.tuple, weight: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    if weight is not None:
        first, second, rest = _parameter(weight, FORM, TILE)
        if FORM.weight_offset != 0:
            first, second = first + FORM.weight_offset, second + FORM.weight_offset
            rest += FORM.weight_offset
        parts = _multiply(parts, (first, second, rest))
    return parts


@triton.jit
def _turned(
    parts: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    turns: tl.tensor,
    TRANSPOSED: tl.constexpr,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    first_cos, second_cos = _load_pairs(cos, turns, FORM.pair_step, FORM.cos_step, FORM, TILE)
    first_sin, second_sin = _load_pairs(sin, turns, FORM.pair_step, FORM.sin_step, FORM, TILE)
    first_sin, second_sin = first_sin * FORM.first_sign, second_sin * FORM.second_sign
    if TRANSPOSED:
        first_sin, second_sin = second_sin, first_sin
    first = parts[0] * first_cos + parts[1] * first_sin
    second = parts[1] * second_cos + parts[0] * second_sin
    if FORM.has_prefix:
        first, second = tl.where(turns, first, parts[0]), tl.where(turns, second, parts[1])
    return first, second, parts[2]


@triton.jit
def _rotate_side(
    tile: tl.tensor,
    side: Side,
    layout: Layout,
    cos: tl.tensor,
    sin: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    present, turns, x_at, y_at, _, cos_at, sin_at = _locate(tile, layout, TILE)
    parts = _load_row(side.x + x_at, present, FORM.interleaved, FORM, TILE)
    if FORM.normalizes:
        parts, _rstd = _normalized(parts, present, side.eps, FORM, TILE)
        parts = _weighted(parts, side.weight, FORM, TILE)
        if side.bias is not None:
            parts = _add(parts, _parameter(side.bias, FORM, TILE))
    parts = _turned(parts, cos + cos_at, sin + sin_at, turns, False, FORM, TILE)
    _store_row(side.y + y_at, parts, present, FORM.interleaved_out, FORM, TILE)


@triton.jit(do_not_specialize=["q_programs"])
def rotate(
    q: Side,
    k: Side | None,
    q_layout: Layout,
    k_layout: Layout | None,
    cos: tl.tensor,
    sin: tl.tensor,
    q_programs: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < q_programs:
        _rotate_side(program, q, q_layout, cos, sin, FORM, TILE)
    elif k_layout is not None:  # Triton 3.6 cannot compare a group that holds a None
        _rotate_side(program - q_programs, k, k_layout, cos, sin, FORM, TILE)


@triton.jit
def _store_sums(
    sums: tl.tuple, program: tl.tensor, parts: tl.tuple, FORM: tl.constexpr, TILE: tl.constexpr
) -> None:
    if sums is not None:
        row = sums[0] + sums[1] + program.to(tl.int64) * FORM.width + tl.zeros([1, 1], tl.int32)
        first, second = tl.sum(parts[0], 0, keep_dims=True), tl.sum(parts[1], 0, keep_dims=True)
        totals = first, second, tl.sum(parts[2], 0, keep_dims=True)
        _store_row(row, totals, tl.full([1, 1], True, tl.int1), FORM.interleaved, FORM, TILE)


@triton.jit
def _zeros(ROWS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Triton 3.6 takes no field of a dataclass in a shape."""
    return tl.zeros([ROWS, LANES], tl.float32)


@triton.jit
def _side_grads(
    program: tl.tensor,
    side: Side,
    layout: Layout,
    cos: tl.tensor,
    sin: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    zeros = _zeros(TILE.rows, TILE.lanes)
    weight_sums = zeros, zeros, _zeros(TILE.rows, TILE.rest_lanes)
    bias_sums = weight_sums
    for repeat in range(TILE.repeats):
        where = _locate(program * TILE.repeats + repeat, layout, TILE)
        present, turns, x_at, y_at, x_grad_at, cos_at, sin_at = where
        grads = _load_row(side.y + y_at, present, FORM.interleaved_out, FORM, TILE)
        if FORM.normalizes:  # before the first use of `grads`, so that both loads are in flight
            parts = _load_row(side.x + x_at, present, FORM.interleaved, FORM, TILE)
        grads = _turned(grads, cos + cos_at, sin + sin_at, turns, True, FORM, TILE)
        if FORM.normalizes:
            normed, rstd = _normalized(parts, present, side.eps, FORM, TILE)
            weight_sums = _add(weight_sums, _multiply(grads, normed))
            bias_sums = _add(bias_sums, grads)
            grads = _weighted(grads, side.weight, FORM, TILE)
            along = -_row_mean(_multiply(grads, normed), FORM)
            if FORM.centered:
                grads = _centered(grads, FORM, TILE)
            grads = _add(grads, _multiply(normed, (along, along, along)))
            grads = _multiply(grads, (rstd, rstd, rstd))
        if side.x_grad is not None:
            _store_row(side.x_grad + x_grad_at, grads, present, FORM.interleaved, FORM, TILE)
    _store_sums(side.weight_sums, program, weight_sums, FORM, TILE)
    _store_sums(side.bias_sums, program, bias_sums, FORM, TILE)


@triton.jit(do_not_specialize=["q_programs"])
def rotate_grad(
    q: Side,
    k: Side | None,
    q_layout: Layout,
    k_layout: Layout | None,
    cos: tl.tensor,
    sin: tl.tensor,
    q_programs: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < q_programs:
        _side_grads(program, q, q_layout, cos, sin, FORM, TILE)
    elif k_layout is not None:  # Triton 3.6 cannot compare a group that holds a None
        _side_grads(program - q_programs, k, k_layout, cos, sin, FORM, TILE)
