"""How a channel norm's tensor is cut into programs. Plain arithmetic on sizes; no Triton.

Every tile is made of aligned vectors of eight elements. A *lane* is a set of elements with one
channel and one sample, so one scale and one shift serve all of it; a program takes *steps* along
its lanes. In a *planar* tile a lane is one contiguous feature map. Otherwise the memory is read as
rows of whole vectors, and a lane is a column.
"""

import math
from dataclasses import dataclass, replace

from fusedopt.runtime.replay.plan import Gpu, ceil_div, next_power_of_2

VECTOR = 8  # elements: 16 bytes of a 16-bit type, one byte of signs and one Philox call

# A prototype measured best on an H100 with 2,048 elements on 4 warps, 64 lanes to a row, and four
# to eight summing programs for each multiprocessor. The others are not timed: they come from
# counts of bytes, instructions and registers, for the reason beside each.
TILE = 2048
WARPS = 4
ROW_LANES = 64
SUM_PROGRAMS = 4  # for each multiprocessor: as many as fit at 128 registers a thread
FEWEST_SUM_STEPS = 4  # below this the partial results are nearly as large as the data
MOST_SUM_STEPS = 1024  # bounds the rounding error of one accumulator
PASS_PROGRAMS = 32  # for each multiprocessor: four waves, so a part-empty last one costs little
RESIDENT_PASS_PROGRAMS = 8  # on each multiprocessor at once, at 64 registers a thread
FEWEST_PASS_STEPS = 4  # with two, L1 serves more requests for coefficients than for data
MOST_PASS_STEPS = 8  # enough to hide the loading of each lane's coefficients
PASS_REGISTERS = 128  # with no limit, Triton 3.6's assembler aims for 64 and spills
MERGE_TILE = 1024  # on WARPS warps: eight loads in flight for each thread
FEW_ITEMS, MANY_UNITS = 16, 8192  # from here the usual merge tile takes several waves, mostly empty

# The capacities are what compiling for sm_90 fits in registers with few or no spills.
SINGLE_PASS_CAPACITY = 8192  # elements, for any types and formula; lighter kernels hold more
FULL_BLOCK_LANES = 8  # at most, in a block of a tile that fills the registers; 16 spill on sm_90
SINGLE_PASS_LEAST_FILL = 55  # percent; with more padding, arithmetic costs more than a second read
SINGLE_PASS_UNITS = 16  # the sums of several groups cost units x lanes operations
# A batch norm's tile has room for this many samples or rows, so small batches share one kernel.
LEAST_SAMPLES, LEAST_ROWS = 32, 512
ODD_STEPS = 3, 5  # for maps such as 12 x 12, which one step would pad to the next power of two
MOST_PIECES = 10  # held by such a program: compiling takes time in proportion to their square
LAUNCH_BOUND = 2**20  # elements; up to here one launch beats three, whatever the padding

# A single-pass program that loops. An H100's L2 keeps about 190 kB for each multiprocessor, and the
# registers hold 128 kB more, of the input and its gradient together.
LOOPING_BYTES = 256 * 1024  # of a program's input; most of what is past this would be read twice
LOOPING_MAPS_CAPACITY, LOOPING_ROWS_CAPACITY = 30720, 24576  # columns have more coefficients
LOOPING_WARPS = 8  # the most that may have 255 registers a thread
LOOPING_STEP = 4096  # elements: two vectors a thread
LOOPING_BLOCKS = 5  # for the widths of diffusion models, which are 5 times a power of two
LOOPING_FILL = 70  # percent; a fuller tile with no loop is quicker, as all its loads overlap
LOOPING_ROW = 32  # channels: the 64 bytes that DRAM delivers at once

# Groups of small maps. Below this many positions, a lane's own sums cost more than its elements.
SMALL_MAP = 256
SMALL_MAPS_ROW = 8192  # elements: 16 a thread on 16 warps, which may have 128 registers
SMALL_MAPS_STEPS = 8  # at least; with fewer the partial sums outweigh a quarter of the data
SMALL_MAPS_REGISTERS = 128  # backward would take 170, and leave no room for a second program
SMALL_MAPS_WARPS = 16  # on each multiprocessor, with that many registers a thread


@dataclass(frozen=True)
class Geometry:
    """A dense tensor, and which of its elements share a mean."""

    samples: int
    channels: int
    positions: int
    channels_last: bool
    groups: int | None  # in each sample; None pools every channel over the whole batch
    varies_by_sample: bool = False  # an operand does, so a lane cannot run down the batch

    @property
    def width(self) -> int:
        """The channels behind one statistic."""
        return self.channels // self.groups if self.groups else 1

    @property
    def units(self) -> int:
        """The number of means."""
        return self.samples * self.groups if self.groups else self.channels

    @property
    def elements(self) -> int:
        return self.samples * self.channels * self.positions

    @property
    def count(self) -> int:
        """The elements behind one statistic."""
        return self.elements // self.units


@dataclass(frozen=True)
class Tile:
    """What a kernel is compiled for."""

    planar: bool
    lanes: int
    depth: int  # one step's extent along a lane: vectors if planar, or else rows
    ragged: bool  # lanes begin or end inside a vector or a row, and have edges to visit
    per_sample: bool
    width: int
    folded: bool = False  # a row holds each channel more than once
    exact: bool = False  # single-pass only: a map is one whole step, so masks and addresses fold
    units: int = 1  # single-pass only: the statistics of one program
    blocks: int = 1  # single-pass only: the tiles that one program holds, side by side
    steps: int = 1  # single-pass only: the steps that it holds
    loops: bool = False  # single-pass only: it reads any further steps twice
    run: int = 1  # small maps only: the columns that are sure to have one channel

    @property
    def elements(self) -> int:
        """Those of one step, with its padding."""
        return self.blocks * self.lanes * self.depth * (VECTOR if self.planar else 1)


@dataclass(frozen=True)
class Tiling:
    """A tile, and the sizes that go with it at run time."""

    tile: Tile
    samples: int
    channels: int
    positions: int
    pitch: int = 1  # vectors in a row
    repeat: int = 1  # neighbours in a row that belong to one channel

    @property
    def sizes(self) -> tuple[int, ...]:
        """The run-time arguments that every kernel over the tensor takes, in order."""
        return self.samples, self.channels, self.positions, self.pitch, self.repeat

    @property
    def copies(self) -> int:
        """The lanes that one channel of one sample has."""
        return 1 if self.tile.planar else self.pitch * VECTOR // self.channels

    @property
    def length(self) -> int:
        """The most whole vectors or rows that a lane has."""
        if self.tile.planar:
            return self.positions // VECTOR
        return self.positions * self.channels // (self.pitch * VECTOR)

    @property
    def lane_blocks(self) -> int:
        """The programs that it takes to cover every lane once."""
        if self.tile.planar:
            return ceil_div(self.samples * self.channels, self.tile.lanes)
        return self.samples * ceil_div(self.pitch * VECTOR, self.tile.lanes)


@dataclass(frozen=True)
class Division:
    """The launch of one kernel over the tensor."""

    tile: Tile
    programs: int
    warps: int
    sizes: tuple[int, ...]  # the kernel's last run-time arguments
    partials: tuple[int, int, int, int]  # the sums that it leaves: [samples, rows, channels, runs]


@dataclass(frozen=True)
class MultiPass(Division):
    """Each lane is shared between several programs, which loop."""

    tiling: Tiling
    sums: bool


@dataclass(frozen=True)
class SinglePass(Division):
    """Each program owns all the elements behind its statistics."""

    fill: int  # the percentage of its tiles that is no padding


@dataclass(frozen=True)
class SmallMaps(Division):
    """Each program takes one group of some of the samples."""

    fill: int


def multi_pass(geometry: Geometry) -> Tiling:
    """The tiling of the kernels that loop, which serve any size."""
    samples, channels, positions = geometry.samples, geometry.channels, geometry.positions
    if geometry.channels_last:
        return _in_rows(geometry, repeat=1)
    # Small maps make short lanes. A batch norm can run down the batch instead, with a lane for
    # each pixel, and that also aligns maps such as 7 x 7.
    if _can_pool(geometry) and positions <= samples * (8 if positions % VECTOR else 1):
        return _in_rows(geometry, repeat=positions)
    vectors = max(positions // VECTOR, 1)
    depth = min(next_power_of_2(vectors), TILE // VECTOR)
    while depth > 8 and 100 * ceil_div(vectors, depth) * depth > 115 * vectors:
        depth //= 2
    # Where there are maps to spare, more of them to a program make its loop worth starting.
    while (
        depth > 16 and vectors < 16 * depth and samples * channels * depth > 2048 * TILE // VECTOR
    ):
        depth //= 2
    tile = _tile(geometry, TILE // VECTOR // depth, depth, ragged=positions % VECTOR > 0)
    return Tiling(tile, samples, channels, positions)


def for_sums(tiling: Tiling, gpu: Gpu) -> MultiPass:
    """Few, long programs, since each leaves partial results to merge.

    They should all run at once, or else in so many waves that a part-empty last one costs little.
    """
    wave, blocks = SUM_PROGRAMS * gpu.multiprocessors, tiling.lane_blocks
    splits = wave // blocks
    if 4 * splits * blocks < 3 * wave or _steps(tiling) > splits * MOST_SUM_STEPS:
        splits = ceil_div(4 * wave, blocks)
    steps = ceil_div(_steps(tiling), splits)
    return _sweep(tiling, min(max(steps, FEWEST_SUM_STEPS), MOST_SUM_STEPS), sums=True)


def for_passes(tiling: Tiling, gpu: Gpu) -> MultiPass:
    """Many short programs, so that none is left running alone at the end."""
    steps = _steps(tiling) * tiling.lane_blocks // (PASS_PROGRAMS * gpu.multiprocessors)
    fills_the_gpu = steps * PASS_PROGRAMS >= FEWEST_PASS_STEPS * RESIDENT_PASS_PROGRAMS
    steps = max(steps, FEWEST_PASS_STEPS if fills_the_gpu else 2)
    return _sweep(tiling, min(steps, MOST_PASS_STEPS), sums=False)


def in_one_launch(
    geometry: Geometry, gpu: Gpu, element_bytes: int, capacity: int
) -> SinglePass | SmallMaps | None:
    """The better of the two tilings that read the memory once, if either serves."""
    by_map, by_column = single_pass(geometry, element_bytes, capacity), small_maps(geometry, gpu)
    if by_map and by_column:
        # Edges, or the sums of lanes under eight vectors, cost more than the columns' partial sums.
        regular = _is_regular(geometry) and geometry.positions >= 8 * VECTOR
        return by_map if regular and by_map.fill >= by_column.fill else by_column
    return by_map or by_column


def single_pass(geometry: Geometry, element_bytes: int, capacity: int) -> SinglePass | None:
    """The single-pass tiling, if whole statistics stay on chip and fill its tiles well enough.

    `capacity` is the most elements that the formula leaves room for in a program's registers.
    """
    if geometry.channels_last and (
        geometry.channels % VECTOR or not (geometry.groups or _can_pool(geometry))
    ):
        return None
    held = _all_held(geometry, capacity)
    if held and (geometry.elements <= LAUNCH_BOUND or held.fill >= LOOPING_FILL):
        return held
    stepped = [_all_held(geometry, capacity, steps) for steps in ODD_STEPS if _is_regular(geometry)]
    choices = filter(None, (held, *stepped, _looping(geometry, element_bytes, capacity)))
    best = max(choices, key=lambda choice: choice.fill, default=None)
    if best and geometry.elements > LAUNCH_BOUND and best.fill < SINGLE_PASS_LEAST_FILL:
        return None
    return best


def small_maps(geometry: Geometry, gpu: Gpu) -> SmallMaps | None:
    """The tiling for contiguous groups of short maps, if the batch is long enough to repay it."""
    row = geometry.width * geometry.positions
    if geometry.channels_last or geometry.varies_by_sample or not geometry.groups:
        return None
    if geometry.positions >= SMALL_MAP or row % VECTOR or not 8 * VECTOR <= row <= SMALL_MAPS_ROW:
        return None
    lanes = next_power_of_2(row)
    depth = max(TILE // lanes, 1)
    warps = WARPS * lanes * depth // TILE
    splits = max(SMALL_MAPS_WARPS // warps * gpu.multiprocessors // geometry.groups, 1)
    steps = ceil_div(geometry.samples, depth * splits)
    if geometry.elements <= LAUNCH_BOUND or steps < SMALL_MAPS_STEPS:
        return None
    run = math.gcd(geometry.positions, VECTOR)
    tile = Tile(False, lanes, depth, False, True, geometry.width, run=run)
    splits = ceil_div(geometry.samples, depth * steps)
    sizes = geometry.samples, geometry.channels, geometry.positions, steps
    partials = 1, splits, geometry.channels, geometry.positions // run
    return SmallMaps(tile, splits * geometry.groups, warps, sizes, partials, 100 * row // lanes)


def merge_tile(units: int, items: int) -> tuple[int, int, int]:
    """The units and items that a merge program takes at once, and its warps.

    A merge waits on latency, so long sums get more programs and then larger ones.
    """
    if items > 2 * MERGE_TILE and units <= 128:
        return 1, 4 * MERGE_TILE, 4 * WARPS
    if items <= FEW_ITEMS and units > MANY_UNITS:
        return MERGE_TILE // FEW_ITEMS, FEW_ITEMS, WARPS
    side_by_side = max(MERGE_TILE // next_power_of_2(items), next_power_of_2(units) // 128, 1)
    side_by_side = min(side_by_side, 8)  # so one tile serves every batch of up to 128 samples
    return side_by_side, MERGE_TILE // side_by_side, WARPS


def _all_held(geometry: Geometry, capacity: int, steps: int = 1) -> SinglePass | None:
    """The tiling that holds each statistic's elements in registers, if they fit."""
    if geometry.channels_last:
        depth = next_power_of_2(max(_pooled(geometry)[1], 1 if geometry.groups else LEAST_ROWS))
        tiling, programs = _single_pass_rows(geometry, max(4 * TILE // depth, 2 * VECTOR), depth)
    else:
        tiling, programs = _single_pass_maps(geometry, steps)
    tile = tiling.tile
    # An edge is addressed by the element, which takes as many registers as a long interior.
    held = max(steps * tile.elements, tile.ragged * tile.lanes * 8 * VECTOR)
    scattered = tile.ragged and not tile.per_sample  # multi-pass reads aligned rows
    if held > min(capacity, _capacity(tile)) or _slow_to_sum(tile):
        return None
    if scattered and geometry.elements > LAUNCH_BOUND:
        return None
    if steps > 1 and (tile.depth < 4 or steps * tile.blocks > MOST_PIECES):  # under 64 bytes a lane
        return None
    # 32 values a thread, so that programs can share a multiprocessor and one loads while another
    # stores. But no more than 8 warps, which may have 255 registers a thread.
    warps = min(max(next_power_of_2(held + 1) // 2048, 1), 8)
    return _single_pass(geometry, tiling, programs, warps)


def _looping(geometry: Geometry, element_bytes: int, capacity: int) -> SinglePass | None:
    """The tiling that holds a few full steps, and finds the others in L2 the second time."""
    if geometry.channels_last:
        tiling, programs = _single_pass_rows(geometry, LOOPING_ROW, 1)
        tile = replace(tiling.tile, depth=max(LOOPING_STEP // tiling.tile.lanes, 1))
        length = tiling.positions
    elif geometry.groups:
        choices = [1 << shift for shift in range(6, -1, -1)]
        choices = [lanes for lanes in choices if lanes * LOOPING_BLOCKS >= geometry.width] or [64]
        lanes = min(choices, key=lambda lanes: ceil_div(geometry.width, lanes) * lanes)
        blocks, ragged = ceil_div(geometry.width, lanes), geometry.positions % VECTOR > 0
        depth = LOOPING_STEP // min(blocks, 2) // (lanes * VECTOR)
        tile = replace(_tile(geometry, lanes, depth, ragged=ragged), blocks=blocks)
        tiling = Tiling(tile, geometry.samples, geometry.channels, geometry.positions)
        programs, length = geometry.units, geometry.positions // VECTOR - ragged
    else:
        return None
    most = LOOPING_MAPS_CAPACITY if tile.planar else LOOPING_ROWS_CAPACITY
    fits = min(max(capacity, 2 * SINGLE_PASS_CAPACITY), most) // tile.elements
    # Only the count of held steps is compiled in. Powers of two keep the variants few.
    steps = min(fits, next_power_of_2(length // tile.depth + 1) // 2)
    most_blocks = LOOPING_BLOCKS if capacity > SINGLE_PASS_CAPACITY else 3  # a heavy step spills
    too_long = geometry.elements // programs * element_bytes > LOOPING_BYTES
    if steps == 0 or too_long or tile.blocks > most_blocks or _slow_to_sum(tile):
        return None
    tiling = replace(tiling, tile=replace(tile, steps=steps, loops=True))
    return _single_pass(geometry, tiling, programs, LOOPING_WARPS)


def _single_pass(geometry: Geometry, tiling: Tiling, programs: int, warps: int) -> SinglePass:
    tile = tiling.tile
    steps = _steps(tiling) if tile.loops else tile.steps
    slots = steps * tile.elements + tile.ragged * tile.blocks * tile.lanes * 2 * VECTOR
    fill = 100 * geometry.elements // (slots * programs)
    partials = tiling.samples, 1, tiling.channels, 1
    return SinglePass(tile, programs, warps, tiling.sizes, partials, fill)


def _slow_to_sum(tile: Tile) -> bool:
    return tile.width > 1 and tile.units * tile.lanes > 2 * TILE


def _capacity(tile: Tile) -> int:
    """The elements that a program can hold with no loop, under the lightest formula."""
    if tile.lanes > 64:
        return SINGLE_PASS_CAPACITY
    if tile.ragged or not tile.planar:
        return 2 * SINGLE_PASS_CAPACITY
    if tile.lanes > FULL_BLOCK_LANES:
        return 3 * SINGLE_PASS_CAPACITY
    return (5 if tile.exact and tile.lanes <= 2 else 4) * SINGLE_PASS_CAPACITY


def _is_regular(geometry: Geometry) -> bool:
    """Whether each statistic is contiguous maps of whole vectors."""
    return bool(geometry.groups) and not geometry.channels_last and geometry.positions % VECTOR == 0


def _can_pool(geometry: Geometry) -> bool:
    """Whether the whole batch can count as one sample."""
    return not (geometry.groups or geometry.varies_by_sample)


def _tile(geometry: Geometry, lanes: int, depth: int, *, ragged: bool) -> Tile:
    planar = not geometry.channels_last
    return Tile(planar, lanes, depth, ragged, bool(geometry.groups), geometry.width)


def _pooled(geometry: Geometry) -> tuple[int, int]:
    """Samples and positions, with a batch norm's whole batch as one sample."""
    if _can_pool(geometry):
        return 1, geometry.samples * geometry.positions
    return geometry.samples, geometry.positions


def _in_rows(geometry: Geometry, repeat: int) -> Tiling:
    """Join as many periods of the channel pattern into a row as make whole vectors."""
    samples, positions = _pooled(geometry)
    period, periods = geometry.channels * repeat, positions // repeat
    aligning, filling = (size // math.gcd(period, size) for size in (VECTOR, ROW_LANES))
    if period >= 8 * ROW_LANES or periods < 16 * filling:  # folding would gain little
        filling = aligning
    fold = filling if periods % aligning else _common_power_of_2(periods, filling)
    lanes = min(next_power_of_2(fold * period), ROW_LANES)
    tile = _tile(geometry, lanes, TILE // lanes, ragged=periods % fold > 0)
    tile = replace(tile, planar=False, folded=fold * repeat > 1)
    return Tiling(tile, samples, geometry.channels, positions, fold * period // VECTOR, repeat)


def _common_power_of_2(count: int, most: int) -> int:
    """By remainders and not by `math.gcd`, so that a plan can leave `count` open."""
    while count % most:
        most //= 2
    return most


def _steps(tiling: Tiling) -> int:
    return max(ceil_div(tiling.length, tiling.tile.depth), 1)


def _sweep(tiling: Tiling, most_steps: int, *, sums: bool) -> MultiPass:
    splits = ceil_div(_steps(tiling), most_steps)
    sizes = *tiling.sizes, splits, ceil_div(_steps(tiling), splits)
    partials = tiling.samples, splits * tiling.copies, tiling.channels, 1
    return MultiPass(tiling.tile, tiling.lane_blocks * splits, WARPS, sizes, partials, tiling, sums)


def _single_pass_maps(geometry: Geometry, steps: int) -> tuple[Tiling, int]:
    """A program's lanes are the maps of some groups, or one channel's maps in every sample."""
    depth = next_power_of_2(max(ceil_div(geometry.positions // VECTOR, steps), 1))
    ragged = geometry.positions % VECTOR > 0
    least = min(LEAST_SAMPLES, SINGLE_PASS_CAPACITY // (depth * VECTOR))
    members = geometry.width if geometry.groups else max(geometry.samples, least)
    lanes, units = next_power_of_2(members), 1
    room = TILE // (max(depth, 8 if ragged else 2) * VECTOR)
    if geometry.groups and lanes < room:
        units = room // lanes if members == 1 else min(room // lanes, SINGLE_PASS_UNITS)
        lanes *= units
    elif geometry.groups and not ragged:
        # Ten channels are five blocks of two, where one block would pad them to sixteen.
        choices = [max(lanes >> shift, room, 1) for shift in range(4)]
        lanes = min(choices, key=lambda lanes: ceil_div(members, lanes) * lanes)
        full = ceil_div(members, lanes) * lanes * steps * depth * VECTOR > 3 * SINGLE_PASS_CAPACITY
        if full and members <= 8 * FULL_BLOCK_LANES:  # more blocks take long to compile
            lanes = min(lanes, FULL_BLOCK_LANES)
    tile = _tile(geometry, lanes, depth, ragged=ragged)
    exact = geometry.positions == depth * VECTOR
    tile = replace(tile, exact=exact, units=units, steps=steps, blocks=ceil_div(members, lanes))
    tiling = Tiling(tile, geometry.samples, geometry.channels, geometry.positions)
    return tiling, ceil_div(geometry.units, units)


def _single_pass_rows(geometry: Geometry, least_lanes: int, depth: int) -> tuple[Tiling, int]:
    """A program's lanes are whole groups in whole vectors."""
    samples, positions = _pooled(geometry)
    width, units = geometry.width, 1
    wanted = min(least_lanes, ROW_LANES, geometry.channels)
    while units * width % VECTOR or next_power_of_2(units * width) < wanted:
        units *= 2
    tile = replace(
        _tile(geometry, next_power_of_2(units * width), depth, ragged=False), units=units
    )
    tiling = Tiling(tile, samples, geometry.channels, positions, geometry.channels // VECTOR)
    return tiling, samples * ceil_div(geometry.channels, units * width)
