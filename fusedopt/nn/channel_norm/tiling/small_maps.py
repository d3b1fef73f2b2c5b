"""The tiling for contiguous groups of short maps, where a group of one sample is a row."""

import math
from dataclasses import dataclass

from fusedopt.nn.channel_norm.tiling.geometry import (
    SMALL_MAP,
    VECTOR,
    Division,
    Geometry,
    Load,
    Tile,
)
from fusedopt.runtime.replay.plan import Gpu, ceil_div, next_power_of_2

# Positions. Up to here, a map's edges and padding cost the single-pass kernels more than a division
# for each lane costs these. Sequences stop at SMALL_MAP, as longer ones share fewer kernels there.
SMALL_IMAGE = 2 * SMALL_MAP
WARP_BLOCK = 32 * VECTOR  # a thread holds one vector of each block
BLOCKS = 3  # or two: under a third of the lanes are then padding, and with one block up to half
FEWEST_LANES = 2 * VECTOR  # a 32-byte sector in 16 bits, and room for both ends of a row
# By the warps on a multiprocessor, the most of its 65,536 registers that each thread can have.
REGISTERS = {16: 128, 12: 168, 8: 255}
MOST_LANES = max(REGISTERS) * WARP_BLOCK
# Backward has the registers for two such blocks. Forward has no sums to hold, and takes up to four.
LONGEST_BACKWARD_ROW, LONGEST_ROW = 2 * MOST_LANES, 4 * MOST_LANES


@dataclass(frozen=True)
class SmallMaps(Division):
    """Each program takes a few neighbouring groups of some of the samples."""


def divided(geometry: Geometry, gpu: Gpu, load: Load) -> SmallMaps | None:
    """The launch, if the maps are short and a group fits a program."""
    tile = _tile(geometry, load)
    if tile is None:
        return None
    warps = tile.lanes * tile.depth // WARP_BLOCK
    resident = _resident_warps(tile, warps, load)
    # The programs whose tiles end together at the end of a sample, and of a vector.
    groups = geometry.channels // tile.width
    period = math.lcm(groups * (VECTOR if tile.ragged else 1), tile.depth) // tile.depth
    # They should nearly fill one wave, or else run in so many that the last costs little.
    wave = resident // warps * gpu.multiprocessors
    periods = wave // period if 4 * (wave % period) <= wave else ceil_div(4 * wave, period)
    steps = ceil_div(geometry.units, periods * period * tile.depth)
    programs = ceil_div(geometry.units, steps * period * tile.depth) * period
    sizes = geometry.samples, geometry.channels, geometry.positions, steps
    partials = 1, programs * tile.depth // groups, geometry.channels
    return SmallMaps(tile, programs, warps, sizes, partials, REGISTERS[resident])


def _tile(geometry: Geometry, load: Load) -> Tile | None:
    width, positions = geometry.width, geometry.positions
    is_short = positions < (SMALL_MAP if geometry.is_sequence else SMALL_IMAGE)
    if geometry.channels_last or geometry.varies_by_sample or not is_short:
        return None
    # A sequence's tile has to serve odd lengths too, so that few lengths compile.
    factor = 1 if geometry.is_sequence else positions
    overlaps = width * factor % VECTOR > 0
    span = width * positions + (VECTOR - 1 if overlaps else 0)
    longest = LONGEST_BACKWARD_ROW if load.backward else min(load.capacity, LONGEST_ROW)
    if width * positions < VECTOR or span > longest:
        return None
    lanes = min(max(next_power_of_2(ceil_div(span, BLOCKS)), FEWEST_LANES), MOST_LANES)
    depth = max(WARP_BLOCK // lanes, 1)  # one warp where it suffices, whose sums need no barrier
    ragged = geometry.channels * factor % VECTOR > 0
    joins = overlaps and depth * width * factor % VECTOR == 0
    blocks = ceil_div(span, lanes)
    return Tile(
        False, lanes, depth, ragged, True, width, blocks=blocks, overlaps=overlaps, joins=joins
    )


def _resident_warps(tile: Tile, warps: int, load: Load) -> int:
    """As many as have the registers that they need, by what compiling for sm_90 shows.

    Backward holds two sums for each lane too. With two blocks, it spills a little rather than run
    alone on its multiprocessor, where nothing would fill the waits at its barriers.
    """
    if not load.backward:
        return 16
    if tile.blocks == BLOCKS:
        return 8
    return 12 if 12 % warps == 0 else 16
