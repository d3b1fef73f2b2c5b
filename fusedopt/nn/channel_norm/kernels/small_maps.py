"""A contiguous group norm whose maps are too short to be lanes, such as 7 x 7.

A group of one sample is a run of whole vectors even where its maps are not. So a program takes
that run as a row, and goes down the samples of one group:
1. A lane is a column, which keeps its channel. The parameters are loaded once.
2. Each step takes `TILE.depth` rows, sums along each for its statistic, and writes its results.
3. Backward adds each column's terms over the steps, and leaves them as partial sums.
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
    read_point,
    saved_moments,
    through_epilogue,
    through_norm,
    through_prologue,
    write_grads,
    write_outputs,
    write_sums,
    zeros,
)
from fusedopt.nn.channel_norm.kernels.lanes import Lanes, interior, lane_numbers
from fusedopt.nn.channel_norm.kernels.merge import moments_around, reciprocal, rough_mean

_VARYING = ["threshold", "elements", "samples", "channels", "positions", "steps"]


@triton.jit
def _columns(
    samples: tl.tensor, channels: tl.tensor, positions: tl.tensor, tile: tl.constexpr
) -> tuple[Lanes, tl.tensor]:
    """The program's lanes, and which share of the samples it takes. `statistic` is sample 0's."""
    groups, vectors = channels // tile.width, tile.width * positions // 8
    group, split = tl.program_id(0) % groups, tl.program_id(0) // groups
    origin, zero = group.to(tl.int64) * vectors, tl.full([], 0, tl.int32)
    live = lane_numbers(tile) // 8 < vectors
    channel = group * tile.width + lane_numbers(tile) // positions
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


@triton.jit
def _row_sums(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two sums behind one set of barriers."""
    return tl.split(tl.sum(tl.join(first, second), 1, keep_dims=True))


@triton.jit(do_not_specialize=_VARYING)
def small_maps_forward(
    operands: tl.tuple,
    outputs: tl.tuple,
    norm: Norm,
    elements: tl.tensor,
    masks: Masks,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the statistics and the outputs."""
    _, _, means, variances, _ = norm
    lanes, split = _columns(samples, channels, positions, TILE)
    source = Source(operands, lane_values(operands, lanes, channels, FUSED), masks, threshold)
    parameters, per_element = lane_parameters(norm, lanes), reciprocal(elements)
    for step in tl.range(split * steps, split * steps + steps, num_stages=FUSED.stages):
        piece = interior(lanes, step, TILE)
        value = argument(source, outputs, piece, FUSED, True)
        rough = rough_mean(_row_sum(value), per_element)
        deviation = tl.where(piece.mask, value - rough, 0.0)
        sums = _row_sums(deviation, deviation * deviation)
        mean, variance = moments_around(rough, sums[0], sums[1], per_element)
        affine = affine_of(mean, variance, norm, parameters)
        write_outputs(source, outputs, value, piece, affine, FUSED, False)
        statistic, exists = _statistics(lanes, step, channels, TILE)
        tl.store(means + statistic, mean, exists)
        tl.store(variances + statistic, variance, exists)


@triton.jit
def _run_sums(totals: tl.tuple, tile: tl.constexpr) -> tl.tuple:
    """Sums over the rows, and over each `tile.run` columns, which belong to one channel."""
    sums: tl.tuple = ()
    for at in tl.static_range(len(totals)):
        runs = tl.reshape(tl.sum(totals[at], 0), [tile.lanes // tile.run, tile.run])
        sums += (tl.sum(runs, 1),)
    return sums


@triton.jit(do_not_specialize=_VARYING)
def small_maps_backward(
    values: tl.tuple,
    upstream: tl.tuple,
    targets: tl.tuple,
    norm: Norm,
    partials: tl.tensor,
    elements: tl.tensor,
    masks: Masks,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write `targets`, and the parameters' `partials` of [splits, channels, runs of a map, 2]."""
    OPERANDS: tl.constexpr = FUSED.result_count
    lanes, split = _columns(samples, channels, positions, TILE)
    source = Source(values, lane_values(values, lanes, channels, FUSED), masks, threshold)
    parameters, per_element = lane_parameters(norm, lanes), reciprocal(elements)
    totals = zeros(interior(lanes, split, TILE), OPERANDS + 2)
    for step in tl.range(split * steps, split * steps + steps, num_stages=FUSED.stages):
        piece = interior(lanes, step, TILE)
        statistic, exists = _statistics(lanes, step, channels, TILE)
        mean, variance = saved_moments(norm, statistic, exists)
        affine = affine_of(mean, variance, norm, parameters)
        point = read_point(source, upstream, piece, affine, FUSED, False)
        grad, early = through_epilogue(point, piece, FUSED)
        normed, weighted = point.centred * affine.rstd, grad * affine.weight
        factor = per_element * affine.rstd
        offset, slope = _row_sums(weighted, weighted * normed)
        argument_grad = through_norm(
            weighted * affine.rstd, normed, slope * factor, offset * factor
        )
        late = through_prologue(point, argument_grad, FUSED)
        terms = write_grads(targets, either(early, late, FUSED), piece, FUSED)
        totals = added(totals, terms + (grad, grad * normed))  # noqa: RUF005
    sums, run = _run_sums(totals, TILE), tl.arange(0, TILE.lanes // TILE.run)
    runs = lanes.vectors * (8 // TILE.run)
    index = tl.program_id(0).to(tl.int64) * runs + run
    write_sums(targets, sums, index, run < runs, FUSED)
    if partials is not None:
        tl.store(partials + 2 * index, sums[OPERANDS], run < runs)
        tl.store(partials + 2 * index + 1, sums[OPERANDS + 1], run < runs)
