"""Forward: partial moments, the statistics and buffers, and the outputs. See `__init__.py`."""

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
    saved_affine,
    write_outputs,
    zeros,
)
from fusedopt.nn.channel_norm.kernels.lanes import (
    Lanes,
    Piece,
    Sizes,
    edges,
    interior,
    lane_sum,
    partial_index,
    statistic_size,
    step_count,
    strided_count,
)
from fusedopt.nn.channel_norm.kernels.merge import (
    Running,
    Units,
    count_batch,
    merged_moments,
    moments_around,
    store_pair,
    track,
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
    leading_lanes,
    merge_turns,
    next_piece,
    own_work,
)
from fusedopt.nn.core.masks import pack
from fusedopt.nn.core.numerics import load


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
        piece = next_piece(lanes, share, done, tile, True)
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
    store_pair(moments, lanes.statistic, mean, variance, leading_lanes(lanes, share))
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


@triton.jit(do_not_specialize=VARYING)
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
    if partials is not None and running.batches is not None and not FUSED.cumulative:  # noqa: SIM102
        if (phases & MERGE != 0) & (tl.program_id(0) == 0):
            count_batch(running.batches)
    if phases == MERGE:
        if partials is not None:
            few = launch_units(sum_splits, sizes, TILE)
            _merge_moments(partials, norm, running, few, sizes, FUSED, TILE, 0)
    else:
        lanes, share = own_work(splits, phases, sizes, TILE)
        source = Source(operands, lane_values(operands, lanes, channels, FUSED), masks)
        if partials is not None:
            if phases & SUM != 0:
                _sum_moments(source, outputs, handover, lanes, share, sizes, FUSED, TILE)
            if phases & MERGE != 0:
                tl.debug_barrier()  # these two let a thread read what another has stored
                for turn in range(merge_turns(lanes, sizes, TILE)):
                    own = lane_units(lanes, share, turn, sizes, TILE)
                    _merge_moments(
                        partials, norm, running, own, sizes, FUSED, TILE, 1 * TILE.planar
                    )
                tl.debug_barrier()
        if phases & PASS != 0:
            if partials is None:
                affine = _running_affine(norm, running, lanes, share)
            else:
                affine = saved_affine(norm, lanes)
            for done in tl.range(0, share.steps, num_stages=FUSED.stages):
                piece = next_piece(lanes, share, done, TILE, False)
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
