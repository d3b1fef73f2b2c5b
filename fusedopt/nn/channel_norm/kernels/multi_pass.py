"""The kernels that loop over a tensor of any size: sums, and after a merge, an elementwise pass.

The programs of a sum take turns along their lanes, so together they sweep the memory from start to
end. The pass then runs from end to start, and finds the first of its input still in L2.

Where the formula has a tensor for it anyway, the first sweep writes what the second would have to
recompute from several: forward the norm's argument, and backward the gradient at its result.
"""

from typing import NamedTuple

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
    either,
    lane_parameters,
    lane_sums,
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
from fusedopt.nn.channel_norm.kernels.lanes import (
    Piece,
    Sizes,
    edges,
    interior,
    lane_sum,
    multi_pass_lanes,
    partial_index,
    step_count,
    strided_count,
)
from fusedopt.nn.channel_norm.kernels.merge import moments_around
from fusedopt.nn.core.masks import pack
from fusedopt.nn.core.numerics import load

_VARYING = [*Sizes._fields, "splits", "steps", "threshold"]


class Extras(NamedTuple):
    """What `normalize` may also read or write. Each is None where it has no use."""

    argument: tl.tensor  # read: the norm's argument, as `partial_moments` wrote it
    means: tl.tensor  # written: a copy of the running statistics, which may change before backward
    variances: tl.tensor


class Sums(NamedTuple):
    """What passes between the two backward sweeps. Each is None where a sweep has no use for it."""

    partials: tl.tensor  # written: each lane's sums of the gradient, and of it times `normed`
    means: tl.tensor  # read: what `merge_grads` made of those sums, two for each statistic
    grad: tl.tensor  # read: the gradient at the norm's result, as the first sweep wrote it


@triton.jit(do_not_specialize=_VARYING)
def partial_moments(
    operands: tl.tuple,
    outputs: tl.tuple,
    partials: tl.tensor,
    masks: Masks,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The count, mean and sum of squared deviations of this program's share of each lane."""
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    lanes, split = multi_pass_lanes(tl.program_id(0), splits, sizes, TILE)
    source = Source(operands, lane_values(operands, lanes, channels, FUSED), masks, threshold)
    piece = interior(lanes, split, TILE)
    total = lane_sum(argument(source, outputs, piece, FUSED, False), TILE)
    count = step_count(lanes, split, TILE)
    if TILE.ragged:
        ends = edges(lanes, split, TILE)
        end_values = argument(source, outputs, ends, FUSED, True)
        end_count = lane_sum(ends.mask.to(tl.float32), TILE)
        total += lane_sum(end_values, TILE)
        count += end_count
    shift = total / tl.maximum(count, 1.0)

    deviations = tl.zeros(piece.offset.shape, tl.float32)
    squares = tl.zeros(piece.offset.shape, tl.float32)
    for step in tl.range(0, steps, num_stages=FUSED.stages):
        current = interior(lanes, split + step * splits, TILE)
        value = argument(source, outputs, current, FUSED, True)
        deviation = tl.where(current.mask, value - shift, 0.0)
        deviations += deviation
        squares += deviation * deviation
    deviation_sum, square_sum = lane_sum(deviations, TILE), lane_sum(squares, TILE)
    count = strided_count(lanes, split, splits, TILE)
    if TILE.ragged:
        end_deviations = tl.where(ends.mask, end_values - shift, 0.0)
        deviation_sum += lane_sum(end_deviations, TILE)
        square_sum += lane_sum(end_deviations * end_deviations, TILE)
        count += end_count

    mean, variance = moments_around(shift, deviation_sum, square_sum, 1 / tl.maximum(count, 1.0))
    at = partials + 3 * partial_index(lanes, split, splits, sizes, TILE)
    tl.store(at, count, lanes.live)
    tl.store(at + 1, mean, lanes.live)
    tl.store(at + 2, variance * count, lanes.live)


@triton.jit
def _piece_forward(
    source: Source,
    outputs: tl.tuple,
    stored: tl.tensor,
    piece: Piece,
    affine: Affine,
    FUSED: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    if stored is None:
        value = argument(source, outputs, piece, FUSED, True)
    else:
        value = load(stored + piece.offset, piece.mask)
    write_outputs(source, outputs, value, piece, affine, FUSED, RAGGED)


@triton.jit(do_not_specialize=_VARYING)
def normalize(
    operands: tl.tuple,
    outputs: tl.tuple,
    norm: Norm,
    extras: Extras,
    masks: Masks,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the outputs, from statistics that are already known."""
    stored, kept_means, kept_variances = extras
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    lanes, split = multi_pass_lanes(tl.num_programs(0) - 1 - tl.program_id(0), splits, sizes, TILE)
    source = Source(operands, lane_values(operands, lanes, channels, FUSED), masks, threshold)
    mean, variance = saved_moments(norm, lanes.statistic, lanes.live)
    affine = affine_of(mean, variance, norm, lane_parameters(norm, lanes))
    for step in range(steps):
        piece = interior(lanes, split * steps + step, TILE)
        _piece_forward(source, outputs, stored, piece, affine, FUSED, TILE.ragged)
    if TILE.ragged:
        _piece_forward(source, outputs, stored, edges(lanes, split, TILE), affine, FUSED, True)
    if kept_means is not None:
        _, _, _, variances, _ = norm
        # One sum, since Triton 3.9's interpreter cannot combine a scalar condition with a mask.
        first = lanes.live & (tl.zeros_like(lanes.channel) + split + lanes.sample + lanes.copy == 0)
        tl.store(kept_means + lanes.statistic, affine.mean, first)
        tl.store(kept_variances + lanes.statistic, load(variances + lanes.statistic, first), first)


@triton.jit(do_not_specialize=["vectors"])
def bytes_to_bits(
    flags: tl.tensor, bits: tl.tensor, vectors: tl.tensor, VECTORS: tl.constexpr
) -> None:
    """Pack the flags that ragged lanes wrote. Both tensors have room for whole vectors."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * VECTORS
    vector, element = tl.arange(0, VECTORS)[None, :], tl.arange(0, 8 * VECTORS)[None, :]
    left = tl.minimum(vectors - first, VECTORS).to(tl.int32)
    whole = tl.load(flags + first * 8 + element, element // 8 < left, 0)
    tl.store(bits + first + vector, pack(whole == 1), vector < left)


@triton.jit
def _piece_backward(
    source: Source,
    upstream: tl.tuple,
    targets: tl.tuple,
    stored: tl.tensor,
    piece: Piece,
    affine: Affine,
    grad_means: tl.tuple,
    FUSED: tl.constexpr,
) -> tl.tuple:
    """Write the gradients that are asked for. Gives the operands' terms, and the norm's two."""
    point = read_point(source, upstream, piece, affine, FUSED, False)
    grad, early = through_epilogue(point, piece, FUSED)
    if stored is not None:
        grad = load(stored + piece.offset, piece.mask)
    if grad_means is None:  # the statistics are constants, or this sweep only sums
        argument_grad = grad * affine.scale
    else:
        slope = affine.rstd * affine.rstd * grad_means[1]
        argument_grad = through_norm(
            grad * affine.scale, point.centred, slope, affine.rstd * grad_means[0]
        )
    grads = either(early, through_prologue(point, argument_grad, FUSED), FUSED)
    return write_grads(targets, grads, piece, FUSED) + (grad, grad * point.centred)  # noqa: RUF005


@triton.jit(do_not_specialize=_VARYING)
def backward_sweep(
    values: tl.tuple,
    upstream: tl.tuple,
    targets: tl.tuple,
    norm: Norm,
    sums: Sums,
    masks: Masks,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write each of `targets`: a whole operand's gradient, or a broadcast one's partial sums."""
    partials, grad_means, stored = sums
    OPERANDS: tl.constexpr = FUSED.result_count
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    SUMS: tl.constexpr = FUSED.sums
    program = tl.program_id(0) if SUMS else tl.num_programs(0) - 1 - tl.program_id(0)
    lanes, split = multi_pass_lanes(program, splits, sizes, TILE)
    source = Source(values, lane_values(values, lanes, channels, FUSED), masks, threshold)
    mean, variance = saved_moments(norm, lanes.statistic, lanes.live)
    affine = affine_of(mean, variance, norm, lane_parameters(norm, lanes))
    pair = None
    if grad_means is not None:
        at = grad_means + 2 * lanes.statistic
        pair = load(at, lanes.live), load(at + 1, lanes.live)

    totals = zeros(interior(lanes, split, TILE), OPERANDS + 2)
    for step in tl.range(0, steps, num_stages=FUSED.stages):
        piece = interior(lanes, split + step * splits if SUMS else split * steps + step, TILE)
        terms = _piece_backward(source, upstream, targets, stored, piece, affine, pair, FUSED)
        totals = added(totals, terms)
    by_lane = lane_sums(totals, TILE)
    if TILE.ragged:
        ends = edges(lanes, split, TILE)
        end_terms = _piece_backward(source, upstream, targets, stored, ends, affine, pair, FUSED)
        by_lane = added(by_lane, lane_sums(end_terms, TILE))
    index = partial_index(lanes, split, splits, sizes, TILE)
    write_sums(targets, by_lane, index, lanes.live, FUSED)
    if partials is not None:
        tl.store(partials + 2 * index, by_lane[OPERANDS], lanes.live)
        tl.store(partials + 2 * index + 1, by_lane[OPERANDS + 1] * affine.rstd, lanes.live)
