"""The single-pass kernels: one program owns all the elements behind its statistics.

Its lanes come as `TILE.blocks` blocks. Of each it holds `TILE.steps` interior pieces in registers,
followed by one of edges if the lanes are ragged. With `TILE.loops` it also loops over any further
steps twice, once for the sums and once for the results. The second loop runs backwards and finds
its input in L2, so the memory is still read only once.

In Triton 3.6 a named tuple loses its names when it joins a tuple, hence `Lanes(*blocks[block])`.
"""

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.elements import (
    Affine,
    Masks,
    Norm,
    Source,
    added,
    affine_of,
    argument,
    lane_parameters,
    lane_sums,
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
    Piece,
    Sizes,
    all_steps,
    edges,
    interior,
    lane_numbers,
    lane_sum,
    single_pass_lanes,
    statistic_size,
)
from fusedopt.nn.channel_norm.kernels.merge import (
    load_pair,
    moments_around,
    reciprocal,
    rough_mean,
    store_pair,
)
from fusedopt.nn.core.numerics import RUNS_PTX, narrow, widen


@triton.jit
def _blocks(
    values: tl.tuple, sizes: Sizes, FUSED: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tuple, tl.tuple]:
    """The lanes of each block, and their `lane_values`."""
    blocks: tl.tuple = ()
    by_lane: tl.tuple = ()
    for block in tl.static_range(tl.constexpr(tile.blocks)):
        lanes = single_pass_lanes(block, sizes, tile)
        blocks += (lanes,)
        by_lane += (lane_values(values, lanes, sizes.channels, FUSED),)
    return blocks, by_lane


@triton.jit
def _held(blocks: tl.tuple, number: tl.constexpr, tile: tl.constexpr) -> Piece:
    """One of the pieces in registers. They are numbered by step, and within a step by block."""
    lanes = Lanes(*blocks[number % tile.blocks])
    STEP: tl.constexpr = number // tile.blocks
    if STEP < tile.steps:  # noqa: SIM108, SIM300
        piece = interior(lanes, STEP, tile, tile.loops)
    else:
        piece = edges(lanes, 0, tile)
    return piece


@triton.jit
def _unit_sum(by_lane: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """For each lane, the sum over the lanes that share its statistic."""
    if tile.width == 1:
        total = by_lane
    elif tile.units == 1:
        total = tl.sum(by_lane, 0 if tile.planar else 1, keep_dims=True)
    else:
        # Units lie along the axis that lane values leave free.
        LANES: tl.constexpr = 0 if tile.planar else 1
        member = lane_numbers(tile) // tile.width == tl.expand_dims(tl.arange(0, tile.units), LANES)
        by_unit = tl.sum(tl.where(member, by_lane, 0.0), LANES, keep_dims=True)
        total = tl.sum(tl.where(member, by_unit, 0.0), 1 - LANES, keep_dims=True)
    return total


@triton.jit
def _summed(
    pieces: tl.tuple, FIRST: tl.constexpr, STOP: tl.constexpr, tile: tl.constexpr
) -> tl.tensor:
    """Each lane's sum over some pieces. They are added first, to reduce only once."""
    total = pieces[FIRST]
    for number in tl.static_range(FIRST + 1, STOP):
        total += pieces[number]
    return lane_sum(total, tile)


@triton.jit(do_not_specialize=Sizes._fields)
def single_pass_forward(
    operands: tl.tuple,
    outputs: tl.tuple,
    norm: Norm,
    masks: Masks,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the statistics and the outputs."""
    BLOCKS: tl.constexpr = TILE.blocks
    INTERIOR: tl.constexpr = BLOCKS * TILE.steps
    PIECES: tl.constexpr = BLOCKS * (TILE.steps + TILE.ragged)
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    per_element = reciprocal(statistic_size(sizes, TILE))
    blocks, by_lane = _blocks(operands, sizes, FUSED, TILE)
    first = Lanes(*blocks[0])  # all blocks share its statistics

    values: tl.tuple = ()
    for number in tl.static_range(PIECES):
        piece = _held(blocks, number, TILE)
        source = Source(operands, by_lane[number % BLOCKS], masks)
        values += (argument(source, outputs, piece, FUSED, True),)
    total = _summed(values, 0, INTERIOR, TILE)
    if TILE.loops:
        # The held steps are full, and a large enough share for their mean to be near the whole's.
        HELD: tl.constexpr = TILE.width * TILE.steps * TILE.depth * (8 if TILE.planar else 1)
        rough = rough_mean(_unit_sum(total, TILE), 1 / HELD)
    else:
        if TILE.ragged:
            total += _summed(values, INTERIOR, PIECES, TILE)
        rough = rough_mean(_unit_sum(total, TILE), per_element)
    moments = moment_terms(values[0], _held(blocks, 0, TILE), rough)
    for number in tl.static_range(1, INTERIOR):
        moments = added(moments, moment_terms(values[number], _held(blocks, number, TILE), rough))
    if TILE.loops:
        for step in tl.range(TILE.steps, all_steps(first, sizes, TILE), num_stages=FUSED.stages):
            for block in tl.static_range(BLOCKS):
                further = interior(Lanes(*blocks[block]), step, TILE)
                looped = Source(operands, by_lane[block], masks)
                value = argument(looped, outputs, further, FUSED, True)
                moments = added(moments, moment_terms(value, further, rough))
    sums = lane_sums(moments, TILE)
    for number in tl.static_range(INTERIOR, PIECES):
        ends = moment_terms(values[number], _held(blocks, number, TILE), rough)
        sums = added(sums, lane_sums(ends, TILE))
    sums = _unit_sum(sums[0], TILE), _unit_sum(sums[1], TILE)
    mean, variance = moments_around(rough, sums[0], sums[1], per_element)

    affines: tl.tuple = ()
    for block in tl.static_range(BLOCKS):
        affines += (affine_of(mean, variance, norm, lane_parameters(norm, Lanes(*blocks[block]))),)
    if TILE.loops:
        last = all_steps(first, sizes, TILE) - 1
        for done in tl.range(0, last + 1 - TILE.steps, num_stages=FUSED.stages):
            for block in tl.static_range(BLOCKS):
                back = interior(Lanes(*blocks[block]), last - done, TILE)
                looped = Source(operands, by_lane[block], masks)
                again = argument(looped, outputs, back, FUSED, False)
                write_outputs(looped, outputs, again, back, Affine(*affines[block]), FUSED)
    for number in tl.static_range(PIECES):
        source = Source(operands, by_lane[number % BLOCKS], masks)
        piece, affine = _held(blocks, number, TILE), Affine(*affines[number % BLOCKS])
        write_outputs(source, outputs, values[number], piece, affine, FUSED)

    _, _, saved, _ = norm
    leads = first.live & (lane_numbers(TILE) % TILE.width == 0)
    store_pair(saved, first.statistic, mean, variance, leads)


@triton.jit
def _by_vector(terms: tl.tuple, tile: tl.constexpr) -> tl.tuple:
    """Shorten an interior's long sums within each thread, which frees the registers of their terms.

    Not for forward: there Triton 3.6 would give every thread a copy of the whole tile.
    """
    if tile.planar and (tile.loops or (tile.exact and tile.depth >= 256)):
        short: tl.tuple = ()
        for at in tl.static_range(len(terms)):
            short += (tl.sum(tl.reshape(terms[at], [tile.lanes, tile.depth, 8]), 2),)
        terms = short
    return terms


@triton.jit
def _in_pairs(halves: tl.tensor) -> tl.tensor:
    """16-bit values, two to a register. Left to itself, the compiler gives each its own."""
    if RUNS_PTX:
        halves = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [halves], halves.dtype, True, 2
        )
    return halves


@triton.jit
def _first_visit(
    source: Source,
    upstream: tl.tuple,
    targets: tl.tuple,
    piece: Piece,
    affine: Affine,
    FUSED: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """Go back through the epilogue. Gives what is worth holding, and the terms of the sums."""
    point = read_point(source, upstream, piece, affine, FUSED, False)
    grad, operand_grads = through_epilogue(point, piece, FUSED)
    terms = write_grads(targets, operand_grads, piece, FUSED) + (grad, grad * point.centred)  # noqa: RUF005
    if FUSED.packs_as is None:
        held = grad, point.centred
    else:
        DTYPE: tl.constexpr = upstream[FUSED.packs_as].dtype.element_ty
        # torch rounds this gradient to DTYPE too. `normed` is below 2^9 in any group that fits.
        normed = point.centred * affine.rstd
        held = _in_pairs(narrow(grad, DTYPE)), _in_pairs(normed.to(tl.float16))
    return held, terms


@triton.jit
def _second_visit(
    source: Source,
    upstream: tl.tuple,
    targets: tl.tuple,
    piece: Piece,
    affine: Affine,
    grad_means: tl.tuple,
    held: tl.tuple,
    FUSED: tl.constexpr,
) -> tl.tuple:
    """Go back through the norm and the prologue. `held` is None for a piece to be read again."""
    point = read_point(source, upstream, piece, affine, FUSED, True)
    offset, slope = affine.rstd * grad_means[0], affine.rstd * grad_means[1]
    if held is None:
        grad, deviation = through_epilogue(point, piece, FUSED)[0], point.centred
    else:
        grad, deviation = widen(held[0]), widen(held[1])
    if held is None or FUSED.packs_as is None:
        slope *= affine.rstd
    argument_grad = through_norm(grad * affine.scale, deviation, slope, offset)
    return write_grads(targets, through_prologue(point, argument_grad, FUSED), piece, FUSED)


@triton.jit
def _by_block(terms: tl.tuple, tile: tl.constexpr) -> tl.tuple:
    """The terms of the held interior pieces, added up for each block."""
    totals: tl.tuple = ()
    for block in tl.static_range(tl.constexpr(tile.blocks)):
        total = _by_vector(terms[block], tile)
        for step in tl.static_range(1, tl.constexpr(tile.steps)):
            total = added(total, _by_vector(terms[step * tile.blocks + block], tile))
        totals += (total,)
    return totals


@triton.jit
def _grown(totals: tl.tuple, terms: tl.tuple, tile: tl.constexpr) -> tl.tuple:
    """Each block's totals, after one more step."""
    grown: tl.tuple = ()
    for block in tl.static_range(tl.constexpr(tile.blocks)):
        grown += (added(totals[block], _by_vector(terms[block], tile)),)
    return grown


@triton.jit
def _block_sums(
    totals: tl.tuple, terms: tl.tuple, block: tl.constexpr, tile: tl.constexpr
) -> tl.tuple:
    """One block's sums for each lane, with its edges."""
    sums = lane_sums(totals[block], tile)
    if tile.ragged:
        sums = added(sums, lane_sums(terms[tile.steps * tile.blocks + block], tile))
    return sums


@triton.jit(do_not_specialize=Sizes._fields)
def single_pass_backward(
    values: tl.tuple,
    upstream: tl.tuple,
    early: tl.tuple,
    late: tl.tuple,
    norm: Norm,
    partials: tl.tensor,
    masks: Masks,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the gradients of the epilogue's operands to `early`, and the prologue's to `late`.

    `partials` is [samples, channels, 2], for the gradients of the bias and the weight.
    """
    BLOCKS: tl.constexpr = TILE.blocks
    PIECES: tl.constexpr = BLOCKS * (TILE.steps + TILE.ragged)
    OPERANDS: tl.constexpr = FUSED.result_count
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    per_element = reciprocal(statistic_size(sizes, TILE))
    blocks, by_lane = _blocks(values, sizes, FUSED, TILE)
    affines: tl.tuple = ()
    first = Lanes(*blocks[0])  # all blocks share its statistics
    _, _, moments, _ = norm
    mean, variance = load_pair(moments, first.statistic, first.live)
    for block in tl.static_range(BLOCKS):
        affines += (affine_of(mean, variance, norm, lane_parameters(norm, Lanes(*blocks[block]))),)

    held: tl.tuple = ()
    terms: tl.tuple = ()
    for number in tl.static_range(PIECES):
        source = Source(values, by_lane[number % BLOCKS], masks)
        affine = Affine(*affines[number % BLOCKS])
        visit = _first_visit(source, upstream, early, _held(blocks, number, TILE), affine, FUSED)
        held += (visit[0],)
        terms += (visit[1],)
    totals = _by_block(terms, TILE)
    if TILE.loops:
        for step in tl.range(TILE.steps, all_steps(first, sizes, TILE), num_stages=FUSED.stages):
            more: tl.tuple = ()
            for block in tl.static_range(BLOCKS):
                further = interior(Lanes(*blocks[block]), step, TILE)
                looped = Source(values, by_lane[block], masks)
                its = Affine(*affines[block])
                more += (_first_visit(looped, upstream, early, further, its, FUSED)[1],)
            totals = _grown(totals, more, TILE)

    # Sum only now: a sum has a barrier, and the compiler cannot move a later load ahead of one.
    weighted_grad, weighted_product = 0.0, 0.0
    for block in tl.static_range(BLOCKS):
        lanes, affine = Lanes(*blocks[block]), Affine(*affines[block])
        sums = _block_sums(totals, terms, block, TILE)
        grad_sum = sums[OPERANDS]
        product_sum = tl.where(lanes.live, sums[OPERANDS + 1] * affine.rstd, 0.0)
        weighted_grad += affine.weight * grad_sum
        weighted_product += affine.weight * product_sum
        index = lanes.sample * channels + lanes.channel
        write_sums(early, sums, index, lanes.live, FUSED)
        if partials is not None:
            store_pair(partials, index, grad_sum, product_sum, lanes.live)
    means = (
        _unit_sum(weighted_grad, TILE) * per_element,
        _unit_sum(weighted_product, TILE) * per_element,
    )

    totals_again: tl.tuple = ()
    if TILE.loops:
        for block in tl.static_range(BLOCKS):
            totals_again += (_by_vector(zeros(_held(blocks, block, TILE), OPERANDS), TILE),)
        last = all_steps(first, sizes, TILE) - 1
        for done in tl.range(0, last + 1 - TILE.steps, num_stages=FUSED.stages):
            terms_again: tl.tuple = ()
            for block in tl.static_range(BLOCKS):
                back = interior(Lanes(*blocks[block]), last - done, TILE)
                looped = Source(values, by_lane[block], masks)
                terms_again += (
                    _second_visit(
                        looped, upstream, late, back, Affine(*affines[block]), means, None, FUSED
                    ),
                )
            totals_again = _grown(totals_again, terms_again, TILE)
    late_terms: tl.tuple = ()
    for number in tl.static_range(PIECES):
        source = Source(values, by_lane[number % BLOCKS], masks)
        affine = Affine(*affines[number % BLOCKS])
        piece = _held(blocks, number, TILE)
        late_terms += (
            _second_visit(source, upstream, late, piece, affine, means, held[number], FUSED),
        )
    late_totals = _by_block(late_terms, TILE)
    for block in tl.static_range(BLOCKS):
        lanes, sums = Lanes(*blocks[block]), _block_sums(late_totals, late_terms, block, TILE)
        if TILE.loops:
            sums = added(sums, lane_sums(totals_again[block], TILE))
        write_sums(late, sums, lanes.sample * channels + lanes.channel, lanes.live, FUSED)
