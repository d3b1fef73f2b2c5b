"""The tiling of the kernels that loop, which serve any size.

One kernel has all three phases of a direction. So the number of launches, like everything else
that follows from the batch size, is decided at run time.
"""

from dataclasses import replace

from fusedopt.nn.channel_norm.tiling.geometry import (
    ROW_LANES,
    SMALL_MAP,
    TILE,
    VECTOR,
    WARPS,
    Division,
    Geometry,
    Tile,
    Tiling,
)
from fusedopt.runtime.replay.plan import Gpu, ceil_div, next_power_of_2

SUM, MERGE, PASS = 1, 2, 4  # the phases; a launch runs one or several

# The programs that share a multiprocessor, and the registers that this leaves a thread. With no
# limit, Triton 3.6's assembler aims for 64 and spills. Long formulas spill with 128.
LIGHT, HEAVY = 4, 3
REGISTERS = {LIGHT: 128, HEAVY: 168}
FEWEST_STEPS = 4  # with fewer, partial results and coefficients are nearly as large as the data
MOST_SUM_STEPS = 1024  # bounds the rounding error of one accumulator
PASS_PROGRAMS = 16  # for each multiprocessor: four waves, so a part-empty last one costs little
MOST_PASS_STEPS = 16  # enough to hide the loading of each lane's coefficients

# The vectors in a step along a map, by the fewest positions that it is for. Two maps of eight long
# steps fill a tile, which suits images of few channels; 16 vectors are two lines of the cache; and
# 4 are what DRAM delivers at once.
MAP_STEPS = (8 * 128 * VECTOR, 128), (SMALL_MAP, 16), (0, 4)
CHAINED_MAP = 8 * VECTOR  # a shorter map is less than a line of the cache
LONGEST_CHAIN = 2**33  # elements; a chain's vectors are numbered in 32 bits
BATCH_LANES = 128  # of a tile that runs down the batch, so that 16 samples fill it
WIDE_ROW = 8 * ROW_LANES  # from here, under an eighth of the lanes are padding

MERGE_TILE = 1024  # partial results: eight for each thread, in about 56 registers
MERGED = 4  # statistics of a merge program: their partial results fill a 32-byte sector
MERGED_MAPS = 16  # channels that a tile by pixel merges at once: all of them, from 3 x 3 maps on
FEW_CHANNELS, FEW_GROUPS = 64, 8  # below these, each statistic's merge is worth a program
# A small launch takes an estimated 3 to 4 us of the GPU, and as much of the host. So do this many
# steps of a program that waits for memory, or this many merge tiles on one multiprocessor.
STEPS_FOR_A_LAUNCH, MERGES_FOR_A_LAUNCH = 16, 16


def tiled(geometry: Geometry, *, heavy: bool = False) -> Tiling:
    """The tile for this layout. A `heavy` formula gets more registers."""
    return replace(_tiled(geometry), resident=HEAVY if heavy else LIGHT)


def _tiled(geometry: Geometry) -> Tiling:
    samples, channels, positions = geometry.samples, geometry.channels, geometry.positions
    if geometry.channels_last:
        return _in_rows(geometry, repeat=1)
    # A batch norm can run down the batch with a lane for each pixel, which aligns maps like 7 x 7.
    if geometry.pools and positions < (SMALL_MAP if positions % VECTOR else CHAINED_MAP):
        return _in_rows(geometry, repeat=positions)
    if geometry.pools and samples * positions <= LONGEST_CHAIN:
        tile = replace(_tile(geometry, 1, TILE // VECTOR), chained=True)
        return Tiling(tile, 1, channels, samples * positions, repeat=positions)
    depth = next(vectors for fewest, vectors in MAP_STEPS if positions >= fewest)
    tile = replace(_tile(geometry, TILE // VECTOR // depth, depth), planar=True)
    return Tiling(tile, samples, channels, positions)


def one_sweep(tiling: Tiling, gpu: Gpu, phase: int, *, sums: bool) -> Division:
    """The only launch of a direction, where no result waits for a statistic."""
    splits = (_sum_splits if sums else _pass_splits)(tiling, gpu)
    return _launch(tiling, phase, splits, splits)


def two_sweeps(tiling: Tiling, gpu: Gpu, *, pass_sums: bool = False) -> list[Division]:
    """The launches that sum, merge and make the pass. With `pass_sums`, the last leaves sums too.

    A small tensor takes one. A middling one takes two: each program of the pass merges for itself.
    """
    splits, fewest = _sum_splits(tiling, gpu), ceil_div(tiling.steps, STEPS_FOR_A_LAUNCH)
    # One launch walks its lanes twice, which is no loss with a program for each multiprocessor.
    walked = tiling.steps * (1 if tiling.lane_blocks >= gpu.multiprocessors else 2)
    if (splits == 1 or walked <= STEPS_FOR_A_LAUNCH) and _holds_whole_statistics(tiling):
        return [_launch(tiling, SUM | MERGE | PASS, 1, 1)]
    for fewer in (splits, ceil_div(splits, 2), fewest):
        if fewest <= fewer <= splits and _merges(tiling, fewer, gpu) <= MERGES_FOR_A_LAUNCH:
            return [_launch(tiling, phases, fewer, fewer) for phases in (SUM, MERGE | PASS)]
    last = splits if pass_sums else _pass_splits(tiling, gpu)
    phases = (SUM, splits), (MERGE, splits), (PASS, last)
    return [_launch(tiling, phase, own, splits) for phase, own in phases]


def channels_to_merge(channels: int) -> int:
    """For one program of a sum over the batch, so that there are about 128 programs or more."""
    return min(max(next_power_of_2(channels) // 128, 1), MERGED)


def _launch(tiling: Tiling, phases: int, splits: int, sum_splits: int) -> Division:
    tile, programs = tiling.tile, tiling.lane_blocks * splits
    if phases == MERGE:
        units = tiling.channels // tile.width * (tiling.samples if tile.per_sample else 1)
        programs = ceil_div(units, tile.merged)
    partials = tiling.samples, splits * tiling.copies, tiling.channels
    sizes = *tiling.sizes, splits, sum_splits, phases
    return Division(tile, programs, WARPS, sizes, partials, REGISTERS[tiling.resident])


def _sum_splits(tiling: Tiling, gpu: Gpu) -> int:
    """Few, long programs, since each leaves partial results to merge.

    They should nearly fill their last wave, or else run in so many that it costs little.
    """
    wave, blocks = tiling.resident * gpu.multiprocessors, tiling.lane_blocks
    for waves in (1, 2, 3):
        splits = waves * wave // blocks
        if 4 * splits * blocks >= 3 * waves * wave and tiling.steps <= splits * MOST_SUM_STEPS:
            break
    else:
        splits = ceil_div(4 * wave, blocks)
    steps = min(max(ceil_div(tiling.steps, splits), FEWEST_STEPS), MOST_SUM_STEPS)
    return ceil_div(tiling.steps, steps)


def _pass_splits(tiling: Tiling, gpu: Gpu) -> int:
    """Many short programs, so that none is left running alone at the end."""
    steps = tiling.steps * tiling.lane_blocks // (PASS_PROGRAMS * gpu.multiprocessors)
    # A power of two divides the steps of most maps, and then no program has empty ones.
    steps = next_power_of_2(min(max(steps, FEWEST_STEPS), MOST_PASS_STEPS))
    return ceil_div(tiling.steps, steps)


def _holds_whole_statistics(tiling: Tiling) -> bool:
    """Whether all the lanes behind a statistic are in one tile."""
    tile = tiling.tile
    if not tile.per_sample and (tile.planar or tiling.samples > 1):
        return False
    one_block = tile.in_rows and tiling.pitch * VECTOR <= tile.lanes
    return one_block or (tiling.copies == 1 and tile.lanes % tile.width == 0)


def _merges(tiling: Tiling, splits: int, gpu: Gpu) -> int:
    """The merge tiles of one multiprocessor, if every program merges for its own lanes."""
    tile = tiling.tile
    items = splits * tiling.copies * (tile.width if tile.per_sample else tiling.samples)
    programs = ceil_div(tiling.lane_blocks * splits, gpu.multiprocessors)
    if tile.by_pixel:
        turns = ceil_div(tile.lanes, tiling.repeat * MERGED_MAPS)
        return programs * turns * ceil_div(items * MERGED_MAPS, MERGE_TILE)
    return programs * ceil_div(items * tile.lanes, MERGE_TILE)


def _tile(geometry: Geometry, lanes: int, depth: int) -> Tile:
    """It is ragged, which costs a size with no edges only a branch."""
    few = geometry.channels < FEW_CHANNELS or (geometry.groups or FEW_GROUPS) < FEW_GROUPS
    merged = 1 if few else MERGED
    return Tile(False, lanes, depth, True, bool(geometry.groups), geometry.width, merged=merged)


def _in_rows(geometry: Geometry, repeat: int) -> Tiling:
    """Join as many periods of the channel pattern into a row as make whole vectors."""
    samples, channels, positions = geometry.samples, geometry.channels, geometry.positions
    if geometry.pools:
        samples, positions = 1, samples * positions
    period = channels * repeat
    fold = _fewest_to_fill(period, VECTOR if period >= WIDE_ROW else ROW_LANES)
    by_pixel = bool(repeat > 1)
    folded = by_pixel or fold > 1  # whatever the batch then makes of `fold`
    if positions // repeat < 16 * fold:  # so few rows that their partial results would weigh
        fold = _fewest_to_fill(period, VECTOR)
    lanes = BATCH_LANES if by_pixel else ROW_LANES
    tile = _tile(geometry, lanes, TILE // lanes)
    tile = replace(tile, ragged=folded, folded=folded, by_pixel=by_pixel)
    return Tiling(tile, samples, channels, positions, fold * period // VECTOR, repeat)


def _fewest_to_fill(period: int, size: int) -> int:
    """By remainders and not by `math.gcd`, so that a plan can leave `period` open."""
    count = 1
    while count * period % size:
        count *= 2
    return count
