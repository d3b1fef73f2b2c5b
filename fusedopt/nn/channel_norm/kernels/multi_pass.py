"""The kernels that loop over a tensor of any size. Each direction is one kernel with three phases:

1. SUM: each program adds up its share of some lanes, and leaves partial results.
2. MERGE: those become the statistics. In a launch of its own, a program takes a few of them.
   Ahead of the pass, each takes those of its lanes, so several may store the same value.
3. PASS: each program writes the results for its share of the lanes.
The argument `phases` says which to run, so a tensor of any size needs the same two binaries.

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
    moment_terms,
    read_point,
    saved_affine,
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
    edge_steps,
    edges,
    interior,
    lane_sum,
    multi_pass_lanes,
    partial_index,
    sample_rows,
    statistic_size,
    step_count,
    strided_count,
)
from fusedopt.nn.channel_norm.kernels.merge import (
    Running,
    Units,
    load_pair,
    merged_moments,
    merged_pairs,
    moments_around,
    own_units,
    reciprocal,
    store_pair,
    store_parameter_grads,
    track,
)
from fusedopt.nn.channel_norm.tiling import multi_pass as tiling
from fusedopt.nn.core.masks import pack
from fusedopt.nn.core.numerics import load

SUM, MERGE, PASS = tl.constexpr(tiling.SUM), tl.constexpr(tiling.MERGE), tl.constexpr(tiling.PASS)
_VARYING = [*Sizes._fields, "splits", "sum_splits", "phases"]


class Handover(NamedTuple):
    """What the first sweep leaves for the second. Each is None where it has no use."""

    partials: tl.tensor  # backward, the merged pair of each statistic follows them
    stored: tl.tensor  # the norm's argument, or the gradient at its result


class Targets(NamedTuple):
    """Where backward's gradients go. A broadcast operand has room for partial sums."""

    first: tl.tuple  # the operands' that the first sweep writes
    second: tl.tuple
    weight: tl.tensor
    bias: tl.tensor


class Share(NamedTuple):
    """A program takes `steps` steps along its lanes, as number `split` of `splits`."""

    split: tl.tensor
    splits: tl.tensor
    steps: tl.tensor
    edge_steps: tl.tensor  # of all the splits together


@triton.jit
def _work(
    splits: tl.tensor, phases: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tuple[Lanes, Share]:
    program = tl.program_id(0)
    program = tl.where(phases & SUM == 0, tl.num_programs(0) - 1 - program, program)
    lanes, split = multi_pass_lanes(program, splits, sizes, tile)
    steps = tl.cdiv(all_steps(lanes, sizes, tile), splits)
    return lanes, Share(split, splits, steps, edge_steps(lanes, sizes, tile))


@triton.jit
def _step(
    lanes: Lanes, share: Share, done: tl.tensor, tile: tl.constexpr, FIRST: tl.constexpr
) -> Piece:
    """The next piece of the first sweep or of the second."""
    if FIRST:
        step = share.split + done * share.splits
    else:
        step = (share.split + 1) * share.steps - 1 - done
    return interior(lanes, step, tile)


@triton.jit
def _merge_rows(sum_splits: tl.tensor, sizes: Sizes, tile: tl.constexpr) -> tl.tensor:
    return sample_rows(sum_splits, sizes, tile) * (1 if tile.per_sample else sizes.samples)


@triton.jit
def _launch_units(sum_splits: tl.tensor, sizes: Sizes, tile: tl.constexpr) -> Units:
    """This program's statistics, in a launch that only merges."""
    count = (sizes.channels // tile.width).to(tl.int64) * (sizes.samples if tile.per_sample else 1)
    rows = _merge_rows(sum_splits, sizes, tile)
    return own_units(count, rows, sizes.channels, tile.width, tile.merged)


@triton.jit
def _leads(lanes: Lanes, share: Share) -> tl.tensor:
    """Picks one lane of each channel, in the whole launch."""
    # One sum, since Triton 3.9's interpreter cannot combine a scalar condition with a mask.
    place = tl.zeros_like(lanes.channel) + share.split + lanes.sample + lanes.copy
    return lanes.live & (place == 0)


@triton.jit
def _lane_units(lanes: Lanes, share: Share, sizes: Sizes, tile: tl.constexpr) -> Units:
    """The statistic of each lane. Only those of a batch norm have a use for `leads`."""
    sample = lanes.sample if tile.per_sample else tl.full([], 0, tl.int64)
    channel, rows = lanes.channel // tile.width * tile.width, _merge_rows(share.splits, sizes, tile)
    leads = _leads(lanes, share)
    return Units(lanes.statistic, sample, channel, lanes.live, leads, rows, sizes.channels)


@triton.jit
def _shift(
    source: Source,
    outputs: tl.tuple,
    lanes: Lanes,
    share: Share,
    FUSED: tl.constexpr,
    tile: tl.constexpr,
) -> tl.tensor:
    """The mean of each lane's first step, which is near that of all its steps."""
    piece = interior(lanes, share.split, tile)
    total = lane_sum(argument(source, outputs, piece, FUSED, False), tile)
    if tile.chained:
        count = 8 * lane_sum(piece.touched.to(tl.float32), tile)
    else:
        count = step_count(lanes, share.split, tile)
    if tile.ragged and not tile.chained:
        count += tl.zeros_like(total)
        if share.steps * share.splits <= share.edge_steps:  # may be all edges
            ends = edges(lanes, 0, tile)
            total += lane_sum(argument(source, outputs, ends, FUSED, False), tile)
            count += lane_sum(ends.mask.to(tl.float32), tile)
    return total / tl.maximum(count, 1.0)


@triton.jit
def _sum_moments(
    source: Source,
    outputs: tl.tuple,
    handover: Handover,
    lanes: Lanes,
    share: Share,
    sizes: Sizes,
    FUSED: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The count, mean and sum of squared deviations of this program's share of each lane."""
    partials, stored = handover
    WRITES: tl.constexpr = stored is not None
    shift = _shift(source, outputs, lanes, share, FUSED, tile)
    blank = interior(lanes, 0, tile)
    totals, vectors = zeros(blank, 2), tl.zeros(blank.touched.shape, tl.float32)
    for done in tl.range(0, share.steps, num_stages=FUSED.stages):
        piece = _step(lanes, share, done, tile, True)
        value = argument(source, outputs, piece, FUSED, WRITES)
        totals = added(totals, moment_terms(value, piece, shift))
        vectors += piece.touched.to(tl.float32)
    sums = lane_sums(totals, tile)
    if tile.chained:
        count = 8 * lane_sum(vectors, tile)
    else:
        count = strided_count(lanes, share.split, share.splits, tile) + tl.zeros_like(shift)
    if tile.ragged:  # noqa: SIM102 (one test is static, the other is not)
        if share.split < share.edge_steps:
            of_ends = zeros(edges(lanes, 0, tile), 3)
            for step in range(share.split, share.edge_steps, share.splits):
                ends = edges(lanes, step, tile)
                terms = moment_terms(argument(source, outputs, ends, FUSED, WRITES), ends, shift)
                of_ends = added(of_ends, (terms[0], terms[1], ends.mask.to(tl.float32)))
            end_sums = lane_sums(of_ends, tile)
            sums, count = added(sums, end_sums), count + end_sums[2]

    mean, variance = moments_around(shift, sums[0], sums[1], 1 / tl.maximum(count, 1.0))
    at = partials + 3 * partial_index(lanes, share.split, share.splits, sizes, tile)
    tl.store(at, count, lanes.live)
    tl.store(at + 1, mean, lanes.live)
    tl.store(at + 2, variance * count, lanes.live)


@triton.jit
def _merge_moments(
    partials: tl.tensor,
    norm: Norm,
    running: Running,
    units: Units,
    sizes: Sizes,
    FUSED: tl.constexpr,
    tile: tl.constexpr,
    AXIS: tl.constexpr,
) -> None:
    _, _, moments, _ = norm
    elements = statistic_size(sizes, tile)
    mean, variance = merged_moments(partials, units, elements, tile.width, AXIS)
    store_pair(moments, units.number, mean, variance, units.live)
    if not tile.per_sample:
        track(running, elements, units.number, mean, variance, units.leads, FUSED.cumulative)


@triton.jit
def _running_affine(norm: Norm, running: Running, lanes: Lanes, share: Share) -> Affine:
    """Backward gets a copy of the running statistics, which may change before it runs."""
    _, _, moments, _ = norm
    mean = load(running.mean + lanes.statistic, lanes.live)
    variance = load(running.variance + lanes.statistic, lanes.live)
    store_pair(moments, lanes.statistic, mean, variance, _leads(lanes, share))
    return affine_of(mean, variance, norm, lane_parameters(norm, lanes))


@triton.jit
def _piece_forward(
    source: Source,
    outputs: tl.tuple,
    stored: tl.tensor,
    piece: Piece,
    affine: Affine,
    FUSED: tl.constexpr,
) -> None:
    if stored is None:
        value = argument(source, outputs, piece, FUSED, True)
    else:
        value = load(stored + piece.offset, piece.mask)
    write_outputs(source, outputs, value, piece, affine, FUSED)


@triton.jit(do_not_specialize=_VARYING)
def multi_pass_forward(
    operands: tl.tuple,
    outputs: tl.tuple,
    norm: Norm,
    running: Running,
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
    """Write the statistics and the outputs. With no partial results, use the running statistics."""
    partials, stored = handover
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    if phases == MERGE:
        if partials is not None:
            few = _launch_units(sum_splits, sizes, TILE)
            _merge_moments(partials, norm, running, few, sizes, FUSED, TILE, 0)
    else:
        lanes, share = _work(splits, phases, sizes, TILE)
        source = Source(operands, lane_values(operands, lanes, channels, FUSED), masks)
        if partials is not None:
            if phases & SUM != 0:
                _sum_moments(source, outputs, handover, lanes, share, sizes, FUSED, TILE)
            if phases & MERGE != 0:
                tl.debug_barrier()  # these two let a thread read what another has stored
                own = _lane_units(lanes, share, sizes, TILE)
                _merge_moments(partials, norm, running, own, sizes, FUSED, TILE, 1 * TILE.planar)
                tl.debug_barrier()
        if phases & PASS != 0:
            if partials is None:
                affine = _running_affine(norm, running, lanes, share)
            else:
                affine = saved_affine(norm, lanes)
            for done in tl.range(0, share.steps, num_stages=FUSED.stages):
                piece = _step(lanes, share, done, TILE, False)
                _piece_forward(source, outputs, stored, piece, affine, FUSED)
            if TILE.ragged:
                for step in range(share.split, share.edge_steps, splits):
                    _piece_forward(source, outputs, stored, edges(lanes, step, TILE), affine, FUSED)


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
        piece = _step(lanes, share, done, tile, grad_means is None)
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


@triton.jit(do_not_specialize=_VARYING)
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
            few = _launch_units(sum_splits, sizes, TILE)
            _merge_grads(partials, means, norm, targets, few, sizes, TILE, 0)
    else:
        lanes, share = _work(splits, phases, sizes, TILE)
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
                own = _lane_units(lanes, share, sizes, TILE)
                _merge_grads(partials, means, norm, targets, own, sizes, TILE, 1 * TILE.planar)
                tl.debug_barrier()
            if phases & PASS != 0:
                late = _sweep(
                    source, upstream, second, stored, means, norm, lanes, share, FUSED, TILE
                )
                at = partial_index(lanes, share.split, splits, sizes, TILE)
                write_sums(second, late, at, lanes.live, FUSED)
