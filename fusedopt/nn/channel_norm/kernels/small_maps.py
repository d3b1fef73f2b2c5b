"""A contiguous group norm whose maps are too short to be lanes, such as 7 x 7.

A group of one sample is often a run of whole vectors where its maps are not, and otherwise shorter
vectors serve. So a program takes that run as a row, and goes down the samples of one group:
1. A lane is a column, which keeps its channel. The parameters are loaded once.
2. Each step takes `TILE.depth` rows, sums along each for its statistic, and writes its results.
3. Backward adds each column's terms over the steps, and in the end over each channel's columns.
"""

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.elements import (
    Masks,
    Norm,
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
from fusedopt.nn.channel_norm.kernels.lanes import Lanes, divided, interior, lane_numbers
from fusedopt.nn.channel_norm.kernels.merge import (
    load_pair,
    moments_around,
    reciprocal,
    rough_mean,
    store_pair,
)

_VARYING = ["samples", "channels", "positions", "steps"]


@triton.jit
def _columns(
    samples: tl.tensor, channels: tl.tensor, positions: tl.tensor, tile: tl.constexpr
) -> tuple[Lanes, tl.tensor]:
    """The program's lanes, and which share of the samples it takes. `statistic` is sample 0's."""
    groups, vectors = channels // tile.width, tile.width * positions // tile.vector
    group, split = tl.program_id(0) % groups, tl.program_id(0) // groups
    origin, zero = group.to(tl.int64) * vectors, tl.full([], 0, tl.int32)
    live = lane_numbers(tile) // tile.vector < vectors
    channel = group * tile.width + divided(lane_numbers(tile), positions)[0]
    pitch = groups * vectors
    return Lanes(
        origin, samples, pitch, vectors, zero, zero, live, zero, channel, zero, group
    ), split


@triton.jit
def _statistics(
    lanes: Lanes, step: tl.tensor, channels: tl.tensor, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where each row's mean is, and whether the row exists."""
    sample = step * tile.depth + tl.arange(0, tile.depth)[:, None]
    return sample.to(tl.int64) * (channels // tile.width) + lanes.statistic, sample < lanes.length


@triton.jit
def _row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit(do_not_specialize=_VARYING)
def small_maps_forward(
    operands: tl.tuple,
    outputs: tl.tuple,
    norm: Norm,
    masks: Masks,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the statistics and the outputs."""
    _, _, moments, _ = norm
    lanes, split = _columns(samples, channels, positions, TILE)
    source = Source(operands, lane_values(operands, lanes, channels, FUSED), masks)
    parameters, per_element = lane_parameters(norm, lanes), reciprocal(TILE.width * positions)
    for step in tl.range(split * steps, split * steps + steps, num_stages=FUSED.stages):
        piece = interior(lanes, step, TILE)
        value = argument(source, outputs, piece, FUSED, True)
        rough = rough_mean(_row_sum(value), per_element)
        deviations, squares = moment_terms(value, piece, rough)
        sums = _row_sum(deviations), _row_sum(squares)
        mean, variance = moments_around(rough, sums[0], sums[1], per_element)
        affine = affine_of(mean, variance, norm, parameters)
        write_outputs(source, outputs, value, piece, affine, FUSED)
        statistic, exists = _statistics(lanes, step, channels, TILE)
        store_pair(moments, statistic, mean, variance, exists)


@triton.jit
def _add_within_channel(
    total: tl.tensor, channel: tl.tensor, term: tl.tensor, next_channel: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(channel == next_channel, total + term, term), next_channel


@triton.jit
def _channel_sums(totals: tl.tuple, members: tl.tensor) -> tl.tuple:
    """Sums over the rows, and running sums over each channel's columns. Its last has the total."""
    sums: tl.tuple = ()
    for at in tl.static_range(len(totals)):
        columns = tl.sum(totals[at], 0, keep_dims=True), members
        sums += (tl.associative_scan(columns, 1, _add_within_channel)[0],)
    return sums


@triton.jit(do_not_specialize=_VARYING)
def small_maps_backward(
    values: tl.tuple,
    upstream: tl.tuple,
    targets: tl.tuple,
    norm: Norm,
    partials: tl.tensor,
    masks: Masks,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write `targets`, and the parameters' `partials` of [splits, channels, 2]."""
    OPERANDS: tl.constexpr = FUSED.result_count
    _, _, moments, _ = norm
    lanes, split = _columns(samples, channels, positions, TILE)
    source = Source(values, lane_values(values, lanes, channels, FUSED), masks)
    parameters, per_element = lane_parameters(norm, lanes), reciprocal(TILE.width * positions)
    blank = interior(lanes, split, TILE)
    totals, norm_totals = zeros(blank, OPERANDS), zeros(blank, 2)
    for step in tl.range(split * steps, split * steps + steps, num_stages=FUSED.stages):
        piece = interior(lanes, step, TILE)
        statistic, exists = _statistics(lanes, step, channels, TILE)
        mean, variance = load_pair(moments, statistic, exists)
        affine = affine_of(mean, variance, norm, parameters)
        point = read_point(source, upstream, piece, affine, FUSED, False)
        grad, early = through_epilogue(point, piece, FUSED)
        normed, weighted = point.centred * affine.rstd, grad * affine.weight
        norm_totals = added(norm_totals, (grad, grad * normed))  # now, so `grad` need not be held
        factor = per_element * affine.rstd
        offset, slope = _row_sum(weighted), _row_sum(weighted * normed)
        argument_grad = through_norm(
            weighted * affine.rstd, normed, slope * factor, offset * factor
        )
        late = through_prologue(point, argument_grad, FUSED)
        terms = write_grads(targets, either(early, late, FUSED), piece, FUSED)
        totals = added(totals, terms)
    # Divided anew: `lanes.channel` would hold a register for each column all through the loop.
    begun, beyond = divided(lane_numbers(TILE) + 1, positions)
    members, last = begun - (beyond == 0).to(tl.int32), (beyond == 0) & (begun <= TILE.width)
    index = tl.program_id(0).to(tl.int64) * TILE.width + members
    write_sums(targets, _channel_sums(totals, members), index, last, FUSED)
    if partials is not None:
        sums = _channel_sums(norm_totals, members)
        store_pair(partials, index, sums[0], sums[1], last)
