"""Which lanes, steps and statistics a program takes in each phase, in either direction."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.lanes import (
    Lanes,
    Piece,
    Sizes,
    all_steps,
    edge_steps,
    interior,
    multi_pass_lanes,
    sample_rows,
)
from fusedopt.nn.channel_norm.kernels.merge import (
    Units,
    own_units,
)
from fusedopt.nn.channel_norm.tiling import multi_pass as tiling

SUM, MERGE, PASS = tl.constexpr(tiling.SUM), tl.constexpr(tiling.MERGE), tl.constexpr(tiling.PASS)
_MERGED_MAPS = tl.constexpr(tiling.MERGED_MAPS)
VARYING = [*Sizes._fields, "splits", "sum_splits", "phases"]


class Handover(NamedTuple):
    """What the first sweep leaves for the second. Each is None where it has no use."""

    partials: tl.tensor  # backward, the merged pair of each statistic follows them
    stored: tl.tensor  # the norm's argument, or the gradient at its result


class Share(NamedTuple):
    """A program takes `steps` steps along its lanes, as number `split` of `splits`."""

    split: tl.tensor
    splits: tl.tensor
    steps: tl.tensor
    edge_steps: tl.tensor  # of all the splits together


@triton.jit
def own_work(
    splits: tl.tensor, phases: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tuple[Lanes, Share]:
    """In a launch with no sums, the programs run from the end of the memory."""
    program = tl.program_id(0)
    program = tl.where(phases & SUM == 0, tl.num_programs(0) - 1 - program, program)
    lanes, split = multi_pass_lanes(program, splits, sizes, tile)
    steps = tl.cdiv(all_steps(lanes, sizes, tile), splits)
    return lanes, Share(split, splits, steps, edge_steps(lanes, sizes, tile))


@triton.jit
def next_piece(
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
def launch_units(sum_splits: tl.tensor, sizes: Sizes, tile: tl.constexpr) -> Units:
    """This program's statistics, in a launch that only merges."""
    count = (sizes.channels // tile.width).to(tl.int64) * (sizes.samples if tile.per_sample else 1)
    rows = _merge_rows(sum_splits, sizes, tile)
    return own_units(count, rows, sizes.channels, tile.width, tile.merged)


@triton.jit
def leading_lanes(lanes: Lanes, share: Share) -> tl.tensor:
    """Picks one lane of each channel, in the whole launch."""
    # One sum, since Triton 3.9's interpreter cannot combine a scalar condition with a mask.
    place = tl.zeros_like(lanes.channel) + share.split + lanes.sample + lanes.copy
    return lanes.live & (place == 0)


@triton.jit
def _maps(lanes: Lanes, sizes: Sizes) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For a tile by pixel: its first column, and the first and last of the row's maps in it."""
    column = lanes.origin.to(tl.int32) * 8  # the batch is one sample, which starts at row 0
    return column, column // sizes.repeat, (column + lanes.vectors * 8 - 1) // sizes.repeat


@triton.jit
def merge_turns(lanes: Lanes, sizes: Sizes, tile: tl.constexpr) -> tl.tensor:
    """The calls of `lane_units` that it takes to cover the statistics of these lanes."""
    if tile.by_pixel:
        _, first, last = _maps(lanes, sizes)
        turns = (last - first) // _MERGED_MAPS + 1
    else:
        turns = 1
    return turns


@triton.jit
def lane_units(
    lanes: Lanes, share: Share, turn: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> Units:
    """The statistic of each lane, or of each map where a whole run of lanes shares one.

    Only those of a batch norm have a use for `leads`.
    """
    sample = lanes.sample if tile.per_sample else tl.full([], 0, tl.int64)
    if tile.by_pixel:
        column, first, last = _maps(lanes, sizes)
        maps = first + turn * _MERGED_MAPS + tl.arange(0, _MERGED_MAPS)[None, :]
        channel, live = maps % sizes.channels, maps <= last
        # A map may span several programs, and a row may repeat the channels.
        begins_here = (maps * sizes.repeat >= column) & (maps < sizes.channels)
        number, leads = channel, live & begins_here & (tl.zeros_like(maps) + share.split == 0)
    else:
        channel, live = lanes.channel // tile.width * tile.width, lanes.live
        number, leads = lanes.statistic, leading_lanes(lanes, share)
    rows = _merge_rows(share.splits, sizes, tile)
    return Units(number, sample, channel, live, leads, rows, sizes.channels)
