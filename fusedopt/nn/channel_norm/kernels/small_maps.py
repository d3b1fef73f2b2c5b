"""A contiguous group or instance norm whose maps are too short to be lanes, such as 7 x 7.

The tensor is a matrix with one statistic's elements in each row, and a program goes down it:
1. Each step takes `TILE.depth` neighbouring rows, as a few blocks side by side.
2. Steps are whole samples apart. So a lane is one place in the tile, which keeps its channel, and
   the parameters are loaded once.
3. A step sums along each row for its statistic, and writes its results.
4. Backward adds each lane's terms over the steps, and in the end over each channel's lanes.

With `TILE.parts` above one, a statistic has that many rows, which are in different programs. An
earlier launch then leaves a pair of sums for each row, and step 3 adds up those of its statistic.

With `TILE.overlaps` a row may share its first and last vector with its neighbours. Both rows load
such a vector, and each masks the other's elements. A row's last vector then comes first in the
tile, so that only block 0 needs such masks:

    block 0: last, 0, 1, 2    block 1: 3, 4, 5, padding

With `TILE.joins` the later row also stores it, since stores of single elements are slow. Otherwise
the rows may be in two programs, and each stores its own elements. With `TILE.ragged` the tensor may
end inside a vector, and that one is loaded and stored by the element.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.elements import (
    Masks,
    Norm,
    Point,
    Source,
    added,
    affine_of,
    argument,
    either,
    lane_parameters,
    lane_values,
    moment_terms,
    read_point,
    through_epilogue,
    through_norm,
    through_prologue,
    write_grads,
    write_outputs,
    write_sums,
    zeros,
)
from fusedopt.nn.channel_norm.kernels.lanes import (
    Lanes,
    Overlap,
    Piece,
    divided,
    lane_numbers,
    runs,
)
from fusedopt.nn.channel_norm.kernels.merge import (
    load_pair,
    moments_around,
    reciprocal,
    rough_mean,
    store_pair,
)
from fusedopt.nn.core.numerics import RUNS_PTX

_VARYING = ["samples", "channels", "positions", "steps"]


class Rows(NamedTuple):
    """Those of one step. Each field is a column, or a number that they share."""

    number: tl.tensor  # divided by `TILE.parts`, also where the row's mean is
    exists: tl.tensor
    is_last: tl.tensor  # of the tensor
    origin: tl.tensor  # the vector of its first element
    head: tl.tensor  # the elements before that one in the vector
    size: tl.tensor
    vectors: tl.tensor  # that it reaches into


@triton.jit
def _rows(step: tl.tensor, count: tl.tensor, size: tl.tensor, tile: tl.constexpr) -> Rows:
    """The tensor has `count` rows of `size` elements."""
    first = (tl.program_id(0) * tile.depth + tl.arange(0, tile.depth)[:, None]).to(tl.int64)
    stride = (tl.num_programs(0) * tile.depth).to(tl.int64)
    number, origin = first + step * stride, (first * size >> 3) + step * (stride * size >> 3)
    head = (first * size & 7).to(tl.int32) if tile.overlaps else tl.full([], 0, tl.int32)
    vectors = (head + size + 7) >> 3
    return Rows(number, number < count, number == count - 1, origin, head, size, vectors)


@triton.jit
def _turned(
    slots: tl.tensor, rows: Rows, block: tl.constexpr, tile: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """What to add to a block's `slots`, UNIT to a vector, so that the last vector comes first."""
    if not tile.overlaps:
        shift = tl.full([], 0, tl.int32)
    elif block > 0:
        shift = tl.full([], -UNIT, tl.int32)
    else:
        shift = tl.where(slots < UNIT, rows.vectors - 1, -1) * UNIT
    return shift


@triton.jit
def _opaque(numbers: tl.tensor) -> tl.tensor:
    """The same integers, whose origin LLVM cannot see. The assembler drops the move.

    A mask can have two layouts. Triton 3.6's LLVM then pairs `thread & 31` of one with a shift of
    the other in 64 bits, where the first spills into the second and gives a lane the wrong number.
    """
    if RUNS_PTX:
        numbers = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [numbers], tl.int32, True, 1)
    return numbers


@triton.jit
def _places(rows: Rows, block: tl.constexpr, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Which element of its row each lane is, and whether it is one."""
    lane = block * tile.lanes + lane_numbers(tile) + tl.full([tile.depth, 1], 0, tl.int32)
    shift, live = _turned(lane, rows, block, tile, 8) - rows.head, lane // 8 < rows.vectors
    if tile.overlaps and block == 0:
        place = _opaque(lane) + shift
        live &= (place >= 0) & (place < rows.size)
    else:
        place = lane + shift
    return place, live


@triton.jit
def _overlap(rows: Rows, reached: tl.tensor, own: tl.tensor, tile: tl.constexpr) -> Overlap:
    """How block 0 moves its `own` elements, which lie in the vectors `reached`."""
    VECTORS: tl.constexpr = tile.lanes // 8
    slot = lane_numbers(tile) // 8
    start = (slot + _turned(slot, rows, 0, tile, 1)) * 8 - rows.head
    runs_on = start + 8 > rows.size
    # A constant, where it can be, so that the compiler drops the accesses that it masks.
    past_the_tensor = runs_on & rows.is_last if tile.ragged else tl.zeros(own.shape, tl.int1)
    if tile.joins:
        # A row's first vector is in slot 1, and is the one in slot 0 of the row before.
        COUNT: tl.constexpr = tile.depth * VECTORS
        before = (tl.arange(0, COUNT)[:, None] + (COUNT - VECTORS - 1)) % COUNT
        donors: tl.tuple = (tl.broadcast_to(before, [COUNT, 8]),)
        left_out, singly = runs_on, past_the_tensor
    else:
        donors = ()
        left_out = runs_on | (start < 0)
        singly = left_out
    return Overlap(
        reached & ~past_the_tensor, own & past_the_tensor, reached & ~left_out, own & singly, donors
    )


@triton.jit
def _piece(rows: Rows, block: tl.constexpr, tile: tl.constexpr) -> Piece:
    """One block of these rows."""
    VECTORS: tl.constexpr = tile.lanes // 8
    left = tl.where(rows.exists, rows.vectors - block * VECTORS, 0)
    plain = runs(rows.origin + block * VECTORS, left, VECTORS)
    vector = plain.vector + _turned(tl.arange(0, VECTORS)[None, :], rows, block, tile, 1)
    offset = plain.offset + _turned(lane_numbers(tile), rows, block, tile, 8)
    if tile.overlaps and block == 0:
        own = rows.exists & _places(rows, block, tile)[1]
        piece = Piece(vector, plain.touched, offset, own, _overlap(rows, plain.mask, own, tile))
    else:
        piece = Piece(vector, plain.touched, offset, plain.mask, ())
    return piece


@triton.jit
def _lane_constants(
    values: tl.tuple,
    norm: Norm,
    rows: Rows,
    channels: tl.tensor,
    positions: tl.tensor,
    FUSED: tl.constexpr,
    tile: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Each block's `lane_values` and `lane_parameters`."""
    by_lane: tl.tuple = ()
    parameters: tl.tuple = ()
    group, zero = rows.number.to(tl.int32) % (channels // tile.width), tl.full([], 0, tl.int32)
    for block in tl.static_range(tl.constexpr(tile.blocks)):
        place, live = _places(rows, block, tile)
        channel = group * tile.width + divided(place, positions)[0]
        lanes = Lanes(zero, zero, zero, zero, zero, zero, live, zero, channel, zero, zero)
        by_lane += (lane_values(values, lanes, channels, FUSED),)
        parameters += (lane_parameters(norm, lanes),)
    return by_lane, parameters


@triton.jit
def _row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _row_sums(blocks: tl.tuple) -> tl.tuple:
    """Each row's sums of the blocks' terms. The blocks are added first, to reduce only once."""
    totals = blocks[0]
    for block in tl.static_range(1, len(blocks)):
        totals = added(totals, blocks[block])
    sums: tl.tuple = ()
    for at in tl.static_range(len(totals)):
        sums += (_row_sum(totals[at]),)
    return sums


@triton.jit
def _row_moments(
    values: tl.tuple, rows: Rows, per_element: tl.tensor, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rough = rough_mean(_row_sums(values)[0], per_element)
    terms: tl.tuple = ()
    for block in tl.static_range(tl.constexpr(tile.blocks)):
        terms += (moment_terms(values[block][0], _piece(rows, block, tile), rough),)
    deviations, squares = _row_sums(terms)
    return moments_around(rough, deviations, squares, per_element)


@triton.jit
def _of_parts(by_row: tl.tensor, rows: Rows, tile: tl.constexpr) -> tl.tuple:
    """Along each row, the pairs of all the rows of its statistic, and which of them exist."""
    part = tl.arange(0, triton.next_power_of_2(tile.parts))[None, :]
    exists = rows.exists & (part < tile.parts)
    first, second = load_pair(by_row, rows.number // tile.parts * tile.parts + part, exists)
    return first, second, exists


@triton.jit
def _pooled_moments(
    by_row: tl.tensor, rows: Rows, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those of each row's statistic. The rows are equally long, so they weigh the same."""
    means, variances, exists = _of_parts(by_row, rows, tile)
    per_part = tl.full([], 1 / tile.parts, tl.float32)
    rough = rough_mean(_row_sum(means), per_part)
    gaps = tl.where(exists, means - rough, 0.0)
    return moments_around(rough, _row_sum(gaps), _row_sum(variances + gaps * gaps), per_part)


@triton.jit(do_not_specialize=_VARYING)
def small_maps_forward(
    operands: tl.tuple,
    outputs: tl.tuple,
    norm: Norm,
    by_row: tl.tensor,
    masks: Masks,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the statistics and the outputs, or with `TILE.only_sums` the moments `by_row`."""
    BLOCKS: tl.constexpr = TILE.blocks
    _, _, moments, _ = norm
    count, size = samples.to(tl.int64) * (channels // TILE.width), TILE.width * positions
    first, per_element = _rows(0, count, size, TILE), reciprocal(size)
    by_lane, parameters = _lane_constants(operands, norm, first, channels, positions, FUSED, TILE)
    for step in tl.range(0, steps, num_stages=FUSED.stages):
        rows = _rows(step, count, size, TILE)
        values: tl.tuple = ()
        for block in tl.static_range(BLOCKS):
            source, piece = Source(operands, by_lane[block], masks), _piece(rows, block, TILE)
            values += ((argument(source, outputs, piece, FUSED, not TILE.only_sums),),)
        if by_row is None or TILE.only_sums:
            mean, variance = _row_moments(values, rows, per_element, TILE)
        else:
            mean, variance = _pooled_moments(by_row, rows, TILE)
        if TILE.only_sums:
            store_pair(by_row, rows.number, mean, variance, rows.exists)
        else:
            for block in tl.static_range(BLOCKS):
                source, piece = Source(operands, by_lane[block], masks), _piece(rows, block, TILE)
                affine = affine_of(mean, variance, norm, parameters[block])
                write_outputs(source, outputs, values[block][0], piece, affine, FUSED)
            leads = rows.exists & (rows.number % TILE.parts == 0)
            store_pair(moments, rows.number // TILE.parts, mean, variance, leads)


@triton.jit
def _add_unless_begun(
    total: tl.tensor, begun: tl.tensor, term: tl.tensor, begins: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(begins != 0, term, total + term), begun | begins


@triton.jit
def _running_sums(
    totals: tl.tuple, AT: tl.constexpr, begins: tl.tuple, tile: tl.constexpr
) -> tl.tuple:
    """Each block's running sums of its total number AT, which start anew with each channel.

    Lanes past the row's end hold zeros. So the last sum reaches the end of the last block, and goes
    on from there into a last vector that was put first.
    """
    is_last = lane_numbers(tile) == tile.lanes - 1
    first, begun_in_first = tl.associative_scan((totals[0][AT], begins[0]), 1, _add_unless_begun)
    carry = _row_sum(tl.where(is_last, first, 0.0))
    later: tl.tuple = ()
    for block in tl.static_range(1, tl.constexpr(tile.blocks)):
        sums, begun = tl.associative_scan((totals[block][AT], begins[block]), 1, _add_unless_begun)
        sums += tl.where(begun != 0, 0.0, carry)
        carry = _row_sum(tl.where(is_last, sums, 0.0))
        later += (sums,)
    if tile.overlaps:
        first += tl.where(begun_in_first != 0, 0.0, carry)
    return (first,) + later  # noqa: RUF005


@triton.jit
def _write_channel_sums(
    targets: tl.tuple,
    partials: tl.tensor,
    totals: tl.tuple,
    rows: Rows,
    positions: tl.tensor,
    FUSED: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Add up each channel's lanes. A block's `totals` are the operands', then the norm's two."""
    OPERANDS: tl.constexpr = FUSED.result_count
    begins: tl.tuple = ()
    ends: tl.tuple = ()
    for block in tl.static_range(tl.constexpr(tile.blocks)):
        # Divided anew: else the channels would hold a register for each lane all through the loop.
        place, live = _places(rows, block, tile)
        done, beyond = divided(place + 1, positions)
        starts = live & (beyond == 1)
        if tile.overlaps and block == 0:  # the row's last vector ends here
            starts |= lane_numbers(tile) == 8
        begins += (starts.to(tl.int32),)
        ends += ((rows.number * tile.width + (done - 1), live & (beyond == 0)),)
    running: tl.tuple = ()
    for at in tl.static_range(OPERANDS + 2):
        running += (_running_sums(totals, at, begins, tile),)
    for block in tl.static_range(tl.constexpr(tile.blocks)):
        sums: tl.tuple = ()
        for at in tl.static_range(OPERANDS + 2):
            sums += (running[at][block],)
        index, last = ends[block]
        write_sums(targets, sums, index, last, FUSED)
        if partials is not None:
            store_pair(partials, index, sums[OPERANDS], sums[OPERANDS + 1], last)


@triton.jit(do_not_specialize=_VARYING)
def small_maps_backward(
    values: tl.tuple,
    upstream: tl.tuple,
    targets: tl.tuple,
    norm: Norm,
    partials: tl.tensor,
    by_row: tl.tensor,
    masks: Masks,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write `targets`, and the parameters' `partials` of [samples in a step, channels, 2].

    With `TILE.only_sums`, write only the norm's two sums `by_row`.
    """
    BLOCKS: tl.constexpr = TILE.blocks
    OPERANDS: tl.constexpr = FUSED.result_count
    _, _, moments, _ = norm
    count, size = samples.to(tl.int64) * (channels // TILE.width), TILE.width * positions
    first, per_element = _rows(0, count, size, TILE), reciprocal(size * TILE.parts)
    by_lane, parameters = _lane_constants(values, norm, first, channels, positions, FUSED, TILE)
    totals: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        totals += (zeros(_piece(first, block, TILE), OPERANDS + 2),)
    for step in tl.range(0, steps, num_stages=FUSED.stages):
        rows = _rows(step, count, size, TILE)
        mean, variance = load_pair(moments, rows.number // TILE.parts, rows.exists)
        held: tl.tuple = ()
        terms: tl.tuple = ()
        for block in tl.static_range(BLOCKS):
            source, piece = Source(values, by_lane[block], masks), _piece(rows, block, TILE)
            affine = affine_of(mean, variance, norm, parameters[block])
            point = read_point(source, upstream, piece, affine, FUSED, False)
            grad, early = through_epilogue(point, piece, FUSED)
            normed, weighted = point.centred * affine.rstd, grad * affine.weight
            # Added now, so that `grad` need not be held.
            of_norm = added(totals[block][OPERANDS:], (grad, grad * normed))
            held += ((point, early, normed, weighted, of_norm),)
            terms += ((weighted, weighted * normed),)
        if by_row is None or TILE.only_sums:
            offset, slope = _row_sums(terms)
        else:
            offsets, slopes, _exist = _of_parts(by_row, rows, TILE)
            offset, slope = _row_sum(offsets), _row_sum(slopes)
        if TILE.only_sums:
            store_pair(by_row, rows.number, offset, slope, rows.exists)
        else:
            rstd = affine_of(mean, variance, norm, parameters[0]).rstd
            offset, slope = offset * (per_element * rstd), slope * (per_element * rstd)
            grown: tl.tuple = ()
            for block in tl.static_range(BLOCKS):
                seen, early, normed, weighted, of_norm = held[block]
                argument_grad = through_norm(weighted * rstd, normed, slope, offset)
                grads = either(early, through_prologue(Point(*seen), argument_grad, FUSED), FUSED)
                of_operands = write_grads(targets, grads, _piece(rows, block, TILE), FUSED)
                grown += (added(totals[block][:OPERANDS], of_operands) + of_norm,)
            totals = grown
    if not TILE.only_sums:
        _write_channel_sums(targets, partials, totals, first, positions, FUSED, TILE)
