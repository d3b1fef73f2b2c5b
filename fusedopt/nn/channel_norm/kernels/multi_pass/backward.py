"""Backward: partial sums, their averages, and the gradients. See `__init__.py`."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.elements import (
    Affine,
    Masks,
    Norm,
    Source,
    added,
    either,
    lane_sums,
    lane_values,
    read_point,
    saved_affine,
    through_epilogue,
    through_norm,
    through_prologue,
    write_grads,
    write_sums,
    zeros,
)
from fusedopt.nn.channel_norm.kernels.lanes import (
    Lanes,
    Piece,
    Sizes,
    edges,
    interior,
    partial_index,
    sample_rows,
    statistic_size,
)
from fusedopt.nn.channel_norm.kernels.merge import (
    Units,
    load_pair,
    merged_pairs,
    reciprocal,
    store_pair,
    store_parameter_grads,
)
from fusedopt.nn.channel_norm.kernels.multi_pass.shares import (
    MERGE,
    PASS,
    SUM,
    VARYING,
    Handover,
    Share,
    lane_units,
    launch_units,
    merge_turns,
    next_piece,
    own_work,
)
from fusedopt.nn.core.numerics import load


class Targets(NamedTuple):
    """Where backward's gradients go. A broadcast operand has room for partial sums."""

    first: tl.tuple  # the operands' that the first sweep writes
    second: tl.tuple
    weight: tl.tensor
    bias: tl.tensor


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


@triton.jit
def _sweep(
    source: Source,
    upstream: tl.tuple,
    targets: tl.tuple,
    stored: tl.tensor,
    grad_means: tl.tensor,
    norm: Norm,
    lanes: Lanes,
    share: Share,
    FUSED: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tuple:
    """Gives each lane's sums for the operands, and then those of `g` and of `g * normed`.

    Only the second sweep has `stored` and `grad_means`.
    """
    OPERANDS: tl.constexpr = FUSED.result_count
    affine, pair = saved_affine(norm, lanes), None
    if grad_means is not None:
        pair = load_pair(grad_means, lanes.statistic, lanes.live)
    totals = zeros(interior(lanes, share.split, tile), OPERANDS + 2)
    for done in tl.range(0, share.steps, num_stages=FUSED.stages):
        piece = next_piece(lanes, share, done, tile, grad_means is None)
        terms = _piece_backward(source, upstream, targets, stored, piece, affine, pair, FUSED)
        totals = added(totals, terms)
    sums = lane_sums(totals, tile)
    if tile.ragged:  # noqa: SIM102
        if share.split < share.edge_steps:
            of_ends = zeros(edges(lanes, 0, tile), OPERANDS + 2)
            for step in range(share.split, share.edge_steps, share.splits):
                ends = edges(lanes, step, tile)
                more = _piece_backward(source, upstream, targets, stored, ends, affine, pair, FUSED)
                of_ends = added(of_ends, more)
            sums = added(sums, lane_sums(of_ends, tile))
    return sums[: OPERANDS + 1] + (sums[OPERANDS + 1] * affine.rstd,)  # noqa: RUF005


@triton.jit
def _merge_grads(
    partials: tl.tensor,
    grad_means: tl.tensor,
    norm: Norm,
    targets: Targets,
    units: Units,
    sizes: Sizes,
    tile: tl.constexpr,
    AXIS: tl.constexpr,
) -> None:
    """Average the weighted sums over each statistic. A batch norm's are its parameters' too."""
    weights, _, _, _ = norm
    _, _, weight_grad, bias_grad = targets
    factor = reciprocal(statistic_size(sizes, tile))
    if tile.width > 1:
        sums = merged_pairs(partials, weights, units, tile.width, AXIS)
    else:
        sums = merged_pairs(partials, None, units, 1, AXIS)
        store_parameter_grads(weight_grad, bias_grad, sums, units)
        if weights is not None:
            factor = factor * load(weights + units.channel, units.live)
    store_pair(grad_means, units.number, sums[0] * factor, sums[1] * factor, units.live)


@triton.jit(do_not_specialize=VARYING)
def multi_pass_backward(
    values: tl.tuple,
    upstream: tl.tuple,
    targets: Targets,
    norm: Norm,
    handover: Handover,
    masks: Masks,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    splits: tl.tensor,
    sum_splits: tl.tensor,
    phases: tl.tensor,
    FUSED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the gradients. Where none goes through the statistics, SUM is the only phase."""
    partials, stored = handover
    first, second, _, _ = targets
    OPERANDS: tl.constexpr = FUSED.result_count
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    rows = samples.to(tl.int64) * sample_rows(sum_splits, sizes, TILE)
    if FUSED.sweeps_twice:
        means = partials + 2 * rows * channels
    if phases == MERGE:
        if FUSED.sweeps_twice:
            few = launch_units(sum_splits, sizes, TILE)
            _merge_grads(partials, means, norm, targets, few, sizes, TILE, 0)
    else:
        lanes, share = own_work(splits, phases, sizes, TILE)
        source = Source(values, lane_values(values, lanes, channels, FUSED), masks)
        if phases & SUM != 0:
            sums = _sweep(source, upstream, first, None, None, norm, lanes, share, FUSED, TILE)
            index = partial_index(lanes, share.split, splits, sizes, TILE)
            write_sums(first, sums, index, lanes.live, FUSED)
            if partials is not None:
                store_pair(partials, index, sums[OPERANDS], sums[OPERANDS + 1], lanes.live)
        if FUSED.sweeps_twice:
            if phases & MERGE != 0:
                tl.debug_barrier()
                for turn in range(merge_turns(lanes, sizes, TILE)):
                    own = lane_units(lanes, share, turn, sizes, TILE)
                    _merge_grads(partials, means, norm, targets, own, sizes, TILE, 1 * TILE.planar)
                tl.debug_barrier()
            if phases & PASS != 0:
                late = _sweep(
                    source, upstream, second, stored, means, norm, lanes, share, FUSED, TILE
                )
                at = partial_index(lanes, share.split, splits, sizes, TILE)
                write_sums(second, late, at, lanes.live, FUSED)
