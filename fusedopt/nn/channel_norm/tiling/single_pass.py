"""The tilings in which one program owns all the elements behind its statistics.

A short map, or an image whose size is a power of two as in most diffusion models, gets a tile that
holds all of it. Any other shares a looping tile with all sizes within a factor of about four.
"""

from dataclasses import dataclass, replace

from fusedopt.nn.channel_norm.tiling.geometry import (
    ROW_LANES,
    SMALL_MAP,
    TILE,
    VECTOR,
    WARP_STEP,
    Division,
    Geometry,
    Load,
    Tile,
    Tiling,
)
from fusedopt.runtime.replay.plan import ceil_div, next_power_of_2

# The capacities are what compiling for sm_90 fits in registers.
CAPACITY = 8192  # elements, for any types and formula; lighter kernels hold more
MOST_WARPS = 8  # the most that may have 255 registers a thread
FULL_BLOCK_LANES = 8  # at most, in a block of a tile that fills the registers; 16 spill
MOST_LANES = 64  # in a block that holds more than CAPACITY, since each has its own coefficients
MOST_UNITS = 16  # groups in a planar tile, whose sums cost units x lanes operations
HELD_BY_A_WARP = 1024  # so programs can share a multiprocessor, and one loads while another stores
SHORT_COLUMN = 64  # positions in channels-last; up to here a loop costs more than padding does

# A program that loops. An H100's L2 keeps about 190 kB for each multiprocessor, and the registers
# hold 128 kB more, of the input and its gradient together.
LOOPING_BYTES = 256 * 1024  # of a program's input; most of what is past this would be read twice
LOOPING_CAPACITY = 3 * CAPACITY  # elements that it holds with no spills, on Triton 3.6 too
FORWARD_MAPS_CAPACITY = 30720  # forward holds no gradient, and a map has one set of coefficients
LOOPING_BLOCKS = 5  # for the widths of diffusion models, which are 5 times a power of two
LOOPING_ROW = 32  # channels: the 64 bytes that DRAM delivers at once
# The warps of the smaller looping programs, and the bytes of input that they hold. Each serves up
# to four times that: then a multiprocessor's programs have more in flight than its share of L2.
SMALLER_LOOPS = (4, 16384), (2, 4096), (1, 1024)


@dataclass(frozen=True)
class SinglePass(Division):
    """Each program owns all the elements behind its statistics."""


def divided(geometry: Geometry, load: Load) -> SinglePass | None:
    """The launch for a group or instance norm, if whole statistics stay on chip."""
    if geometry.channels_last and geometry.channels % VECTOR:
        return None
    positions = geometry.positions
    is_short = positions <= SHORT_COLUMN if geometry.channels_last else positions < SMALL_MAP
    if is_short or (positions == next_power_of_2(positions) and not geometry.is_sequence):
        return _all_held(geometry, load.capacity) or _looping(geometry, load)
    return _looping(geometry, load) or _all_held(geometry, load.capacity)


def _is_ragged(geometry: Geometry) -> bool:
    """A long map's edges add few instructions, so a sequence visits them even if they are empty."""
    shares = geometry.is_sequence and geometry.positions >= SMALL_MAP
    return shares or geometry.positions % VECTOR > 0


def _all_held(geometry: Geometry, capacity: int) -> SinglePass | None:
    """The tiling that holds each statistic's elements in registers, if they fit."""
    if geometry.channels_last:
        depth = next_power_of_2(geometry.positions)
        tile = _rows(geometry, max(4 * TILE // depth, 2 * VECTOR), depth)
    else:
        tile = _held_maps(geometry)
    # An edge is addressed by the element, which takes as many registers as a long interior.
    held = max(tile.elements, tile.ragged * tile.lanes * 8 * VECTOR)
    if held > min(capacity, _capacity(tile)) or _slow_to_sum(tile):
        return None
    warps = next_power_of_2(held + 1) // 2 // HELD_BY_A_WARP
    return _launch(geometry, tile, min(max(warps, 1), MOST_WARPS))


def _looping(geometry: Geometry, load: Load) -> SinglePass | None:
    """The tiling that holds a few full steps, and finds the others in the cache the second time."""
    if geometry.channels_last:
        tile, length = _rows(geometry, LOOPING_ROW, 1), geometry.positions
    else:
        tile = _looping_maps(geometry)
        length = geometry.positions // VECTOR - tile.ragged
    most = FORWARD_MAPS_CAPACITY if tile.planar and not load.backward else LOOPING_CAPACITY
    most_blocks = LOOPING_BLOCKS if load.capacity > CAPACITY else 3  # a heavy step spills
    too_long = tile.units * tile.width * geometry.positions * load.element_bytes > LOOPING_BYTES
    if too_long or tile.blocks > most_blocks or _slow_to_sum(tile):
        return None
    largest = MOST_WARPS, min(max(load.capacity, 2 * CAPACITY), most)
    smaller = [(warps, size // load.element_bytes) for warps, size in SMALLER_LOOPS]
    for warps, held in (largest, *smaller):
        # Several blocks take one vector a thread each.
        depth = warps * WARP_STEP * tile.blocks // min(tile.blocks, 2) // tile.elements
        steps = max(held // (max(depth, 1) * tile.elements), 1)
        if 0 < steps * depth <= length:
            return _launch(geometry, replace(tile, depth=depth, steps=steps, loops=True), warps)
    return None


def _launch(geometry: Geometry, tile: Tile, warps: int) -> SinglePass:
    samples, channels = geometry.samples, geometry.channels
    if tile.planar:
        pitch, programs = 1, ceil_div(geometry.units, tile.units)
    else:
        pitch, programs = channels // VECTOR, samples * ceil_div(channels, tile.units * tile.width)
    sizes = Tiling(tile, samples, channels, geometry.positions, pitch).sizes
    return SinglePass(tile, programs, warps, sizes, (samples, 1, channels))


def _slow_to_sum(tile: Tile) -> bool:
    return tile.width > 1 and tile.units * tile.lanes > 2 * TILE


def _capacity(tile: Tile) -> int:
    """The elements that a program can hold with no loop, under the lightest formula."""
    if tile.lanes > MOST_LANES:
        return CAPACITY
    if tile.ragged or not tile.planar:
        return 2 * CAPACITY
    if tile.lanes > FULL_BLOCK_LANES:
        return 3 * CAPACITY
    return (5 if tile.exact and tile.lanes <= 2 else 4) * CAPACITY


def _least_padded(width: int, choices: list[int]) -> int:
    """Ten channels are five blocks of two lanes, where one block would pad them to sixteen."""
    return min(choices, key=lambda lanes: ceil_div(width, lanes) * lanes)


def _held_maps(geometry: Geometry) -> Tile:
    """A program's lanes are the maps of one group, or of several small ones."""
    width, ragged = geometry.width, _is_ragged(geometry)
    depth = next_power_of_2(max(geometry.positions // VECTOR, 1))
    lanes, units = next_power_of_2(width), 1
    room = TILE // (max(depth, 8 if ragged else 2) * VECTOR)
    if lanes < room:
        units = room if width == 1 else min(room // lanes, MOST_UNITS)
        lanes *= units
    elif not ragged:
        lanes = _least_padded(width, [max(lanes >> shift, room, 1) for shift in range(4)])
        full = ceil_div(width, lanes) * lanes * depth * VECTOR > 3 * CAPACITY
        if full and width <= 8 * FULL_BLOCK_LANES:  # more blocks take long to compile
            lanes = min(lanes, FULL_BLOCK_LANES)
    exact, blocks = not ragged and geometry.positions == depth * VECTOR, ceil_div(width, lanes)
    return Tile(True, lanes, depth, ragged, True, width, exact=exact, units=units, blocks=blocks)


def _looping_maps(geometry: Geometry) -> Tile:
    """A program's lanes are the maps of one group."""
    width = geometry.width
    powers = [MOST_LANES >> shift for shift in range(MOST_LANES.bit_length())]
    lanes = _least_padded(width, [n for n in powers if n * LOOPING_BLOCKS >= width] or powers[:1])
    return Tile(True, lanes, 1, _is_ragged(geometry), True, width, blocks=ceil_div(width, lanes))


def _rows(geometry: Geometry, least_lanes: int, depth: int) -> Tile:
    """A program's lanes are whole groups in whole vectors."""
    width, units = geometry.width, 1
    wanted = min(least_lanes, ROW_LANES, geometry.channels)
    while units * width % VECTOR or next_power_of_2(units * width) < wanted:
        units *= 2
    return Tile(False, next_power_of_2(units * width), depth, False, True, width, units=units)
