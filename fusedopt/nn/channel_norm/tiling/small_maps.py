"""The tiling for contiguous groups of short maps, where a group of one sample is a row.

A group too large for one program is several rows of whole channels, and is read twice.
"""

import math
from dataclasses import dataclass, replace

from fusedopt.nn.channel_norm.tiling.geometry import (
    SMALL_MAP,
    TILE,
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
# A row that is part of a group. Backward would spill with twice as many elements.
LONGEST_PART = TILE
# Each row loads 8 bytes for every part of its group: at most half of its own bytes in 16 bits.
ELEMENTS_FOR_A_PART = 8
MOST_PARTS = LONGEST_PART // ELEMENTS_FOR_A_PART


@dataclass(frozen=True)
class SmallMaps(Division):
    """Each program takes a few neighbouring groups of some of the samples."""

    @property
    def launches(self) -> list[Division]:
        """This one, after one that sums each row if a group has several."""
        if self.tile.parts == 1:
            return [self]
        return [replace(self, tile=replace(self.tile, only_sums=True)), self]


def divided(geometry: Geometry, gpu: Gpu, load: Load) -> SmallMaps | None:
    """The launch, if the maps are short and a group fits a program."""
    longest = LONGEST_BACKWARD_ROW if load.backward else min(load.capacity, LONGEST_ROW)
    if not _serves(geometry) or _span(geometry, geometry.width) > longest:
        return None
    return _launch(geometry, _tile(geometry, geometry.width), gpu, load)


def in_parts(geometry: Geometry, gpu: Gpu, load: Load) -> SmallMaps | None:
    """The launch for a larger group, if its channels divide into a few equal rows."""
    if not _serves(geometry):
        return None
    # Sequences within a factor of two are cut alike, so that few lengths compile.
    room = next_power_of_2(geometry.positions) if geometry.is_sequence else geometry.positions
    widths = [
        geometry.width // parts
        for parts in range(2, MOST_PARTS + 1)
        if geometry.width % parts == 0
        and parts * ELEMENTS_FOR_A_PART <= geometry.width // parts * room <= LONGEST_PART
    ]
    if not widths:
        return None
    longest_aligned = min(widths, key=lambda width: _ends_in_a_vector(geometry, width))
    return _launch(geometry, _tile(geometry, longest_aligned), gpu, load)


def _launch(geometry: Geometry, tile: Tile, gpu: Gpu, load: Load) -> SmallMaps:
    warps = tile.lanes * tile.depth // WARP_BLOCK
    resident = _resident_warps(tile, warps, load)
    # The programs whose tiles end together at the end of a sample, and of a vector.
    sample_rows, rows = geometry.channels // tile.width, geometry.units * tile.parts
    period = math.lcm(sample_rows * (VECTOR if tile.ragged else 1), tile.depth) // tile.depth
    # They should nearly fill one wave, or else run in so many that the last costs little.
    wave = resident // warps * gpu.multiprocessors
    periods = wave // period if 4 * (wave % period) <= wave else ceil_div(4 * wave, period)
    steps = ceil_div(rows, periods * period * tile.depth)
    programs = ceil_div(rows, steps * period * tile.depth) * period
    sizes = geometry.samples, geometry.channels, geometry.positions, steps
    partials = 1, programs * tile.depth // sample_rows, geometry.channels
    return SmallMaps(tile, programs, warps, sizes, partials, REGISTERS[resident])


def _serves(geometry: Geometry) -> bool:
    if not geometry.groups or geometry.channels_last or geometry.varies_by_sample:
        return False
    is_short = geometry.positions < (SMALL_MAP if geometry.is_sequence else SMALL_IMAGE)
    return is_short and geometry.width * geometry.positions >= VECTOR


def _ends_in_a_vector(geometry: Geometry, maps: int) -> bool:
    """A sequence's tile has to serve odd lengths too, so that few lengths compile."""
    return maps * (1 if geometry.is_sequence else geometry.positions) % VECTOR > 0


def _span(geometry: Geometry, width: int) -> int:
    """The lanes that a row of `width` channels needs."""
    return width * geometry.positions + (VECTOR - 1 if _ends_in_a_vector(geometry, width) else 0)


def _tile(geometry: Geometry, width: int) -> Tile:
    span, overlaps = _span(geometry, width), _ends_in_a_vector(geometry, width)
    lanes = min(max(next_power_of_2(ceil_div(span, BLOCKS)), FEWEST_LANES), MOST_LANES)
    depth = max(WARP_BLOCK // lanes, 1)  # one warp where it suffices, whose sums need no barrier
    return Tile(
        *(False, lanes, depth, _ends_in_a_vector(geometry, geometry.channels), True, width),
        blocks=ceil_div(span, lanes),
        overlaps=overlaps,
        joins=overlaps and not _ends_in_a_vector(geometry, depth * width),
        parts=geometry.width // width,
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
