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
def lane_units(lanes: Lanes, share: Share, sizes: Sizes, tile: tl.constexpr) -> Units:
    """The statistic of each lane. Only those of a batch norm have a use for `leads`."""
    sample = lanes.sample if tile.per_sample else tl.full([], 0, tl.int64)
    channel, rows = lanes.channel // tile.width * tile.width, _merge_rows(share.splits, sizes, tile)
    leads = leading_lanes(lanes, share)
    return Units(lanes.statistic, sample, channel, lanes.live, leads, rows, sizes.channels)
