"""The tiling for contiguous groups of short maps, where a group of one sample is a row."""

import math
from dataclasses import dataclass

from fusedopt.nn.channel_norm.tiling.geometry import (
    SMALL_MAP,
    VECTOR,
    WARP_STEP,
    Division,
    Geometry,
    Load,
    Tile,
)
from fusedopt.runtime.replay.plan import Gpu, ceil_div, next_power_of_2

# The warps on each multiprocessor, and the registers that this leaves a thread. Backward holds two
# sums for each column too, and spills with fewer, but a large program needs room for a second.
RESIDENT_WARPS, REGISTERS = 16, 128
BACKWARD_WARPS, BACKWARD_REGISTERS = 12, 168
SHORTEST_ROW = 8 * VECTOR  # one line of the cache in 16 bits
LONGEST_ROW = RESIDENT_WARPS * WARP_STEP  # what one program can hold


@dataclass(frozen=True)
class SmallMaps(Division):
    """Each program takes one group of some of the samples."""


def divided(geometry: Geometry, gpu: Gpu, load: Load) -> SmallMaps | None:
    """The launch, if the maps are short."""
    width = geometry.width
    row, groups = width * geometry.positions, geometry.channels // width
    if geometry.channels_last or geometry.varies_by_sample or geometry.positions >= SMALL_MAP:
        return None
    vector = math.gcd(width, VECTOR) if row % VECTOR else VECTOR
    if width == 1 or not SHORTEST_ROW <= row <= LONGEST_ROW or (load.has_masks and vector < VECTOR):
        return None
    lanes = next_power_of_2(row)
    depth = max(WARP_STEP // lanes, 1)  # one warp where it suffices, whose sums need no barrier
    warps = lanes * depth // WARP_STEP
    resident, registers = RESIDENT_WARPS, REGISTERS
    if load.backward and BACKWARD_WARPS % warps == 0:
        resident, registers = BACKWARD_WARPS, BACKWARD_REGISTERS
    splits = max(resident // warps * gpu.multiprocessors // groups, 1)
    steps = ceil_div(geometry.samples, depth * splits)
    splits = ceil_div(geometry.samples, depth * steps)
    tile = Tile(False, lanes, depth, False, True, width, vector=vector)
    sizes = geometry.samples, geometry.channels, geometry.positions, steps
    return SmallMaps(tile, splits * groups, warps, sizes, (1, splits, geometry.channels), registers)
