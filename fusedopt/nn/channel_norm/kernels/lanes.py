"""Device functions that find a program's elements. Only they know the memory layout.

The second axis of a tile runs along the memory:

    planar:   [lanes, depth * 8]    what belongs to a lane is [lanes, 1]
    chained:  [depth, 8]            what belongs to the lane is [1, 1]
    in rows:  [depth, lanes]        what belongs to a lane is [1, lanes]

A third axis for the vectors would be simpler, but Triton 3.6 then spreads warps across the memory.

Addresses are counted in vectors and masks cover whole vectors, so Triton can prove that every
access is aligned. What is left at the two ends of a ragged lane is one more, element-masked piece.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# Those whose edges are one piece of a chain: eight loads in flight for each thread.
_EDGE_SAMPLES = tl.constexpr(64)


class Sizes(NamedTuple):
    """`Tiling.sizes` on the device."""

    samples: tl.tensor
    channels: tl.tensor
    positions: tl.tensor
    pitch: tl.tensor
    repeat: tl.tensor


class Lanes(NamedTuple):
    """The lanes of one program. Addresses are 64-bit: a tensor may pass 2^31 elements."""

    origin: tl.tensor  # the first whole vector
    length: tl.tensor  # whole rows, or else vectors
    pitch: tl.tensor  # vectors from one row to the next; in a chain, elements between its maps
    vectors: tl.tensor  # of each row, that are this program's; in a chain, the most of a map
    start: tl.tensor  # the elements from `start` to `stop` contain the lane, or its first map
    stop: tl.tensor
    live: tl.tensor
    sample: tl.tensor
    channel: tl.tensor
    copy: tl.tensor  # which of its channel's lanes this is
    statistic: tl.tensor  # where its mean is


class Piece(NamedTuple):
    """One tile of elements."""

    vector: tl.tensor  # an eighth as wide as `offset`
    touched: tl.tensor  # by vector: whether any of its elements is in `mask`
    offset: tl.tensor
    mask: tl.tensor
    overlap: tl.tuple  # an `Overlap` if other pieces have elements of these vectors, else empty


class Overlap(NamedTuple):
    """How a piece moves whole vectors, although its `mask` cuts through some.

    The masks are by element, and those of vectors are constant over each.
    """

    loaded: tl.tensor  # vectors
    loaded_singly: tl.tensor
    stored: tl.tensor  # vectors
    stored_singly: tl.tensor
    # Empty, or for each vector of the tile, the one that has its elements outside `mask`.
    donors: tl.tuple


@triton.jit
def divided(numbers: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotients and remainders in 32 bits, for a quarter of the instructions of a division.

    The product with the divisor's inverse is at most one too small.
    """
    inverse = tl.full([], 2**32 - 1, tl.uint32) // divisor.to(tl.uint32)
    quotients = tl.umulhi(numbers.to(tl.uint32), inverse).to(tl.int32)
    quotients += (numbers - quotients * divisor >= divisor).to(tl.int32)
    return quotients, numbers - quotients * divisor


@triton.jit
def _statistic(
    sample: tl.tensor, channel: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tl.tensor:
    if tile.per_sample:
        index = sample * (sizes.channels // tile.width) + channel // tile.width
    else:
        index = channel
    return index


@triton.jit
def map_lanes(
    sample: tl.tensor,
    channel: tl.tensor,
    statistic: tl.tensor,
    live: tl.tensor,
    sizes: Sizes,
    tile: tl.constexpr,
) -> Lanes:
    """Planar lanes."""
    row = sample * sizes.channels + channel
    start = row * sizes.positions
    stop = start + sizes.positions
    if tile.ragged:
        origin = (start + 7) >> 3
        length = tl.maximum((stop >> 3) - origin, 0).to(tl.int32)
    else:
        length = (
            tl.full([], tile.depth, tl.int32) if tile.exact else (sizes.positions >> 3).to(tl.int32)
        )
        origin = row * length
    length = tl.where(live, length, 0)
    one, zero = tl.full([], 1, tl.int32), tl.full([], 0, tl.int32)
    return Lanes(origin, length, one, one, start, stop, live, sample, channel, zero, statistic)


@triton.jit
def column_lanes(
    sample: tl.tensor, first: tl.tensor, vectors: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> Lanes:
    """The columns of `vectors` vectors in every row of a sample, from vector `first` on."""
    vectors = tl.minimum(vectors, sizes.pitch - first)
    live, column = lane_numbers(tile) // 8 < vectors, first * 8 + lane_numbers(tile)
    # Rows are counted from the start of the tensor, so a sample may begin in the middle of one.
    size, row_size = sizes.positions.to(tl.int64) * sizes.channels, sizes.pitch * 8
    start = sample * size
    if tile.folded:
        first_row = (start + row_size - 1) // row_size
        rows = tl.maximum((start + size) // row_size - first_row, 0).to(tl.int32)
        run, within = divided(column, sizes.repeat)
        period, channel = divided(run, sizes.channels)
        copy = period * sizes.repeat + within
    else:
        rows = sizes.positions.to(tl.int32)
        first_row = sample * rows
        channel, copy = column, tl.full([], 0, tl.int32)
    origin, stop = first_row * sizes.pitch + first, start + size
    statistic = _statistic(sample, channel, sizes, tile)
    return Lanes(
        origin, rows, sizes.pitch, vectors, start, stop, live, sample, channel, copy, statistic
    )


@triton.jit
def _chain(channel: tl.tensor, sizes: Sizes) -> Lanes:
    """One channel of the whole batch. A map that has a whole vector fewer leaves a gap in it."""
    size, zero = sizes.repeat.to(tl.int64), tl.full([], 0, tl.int32)
    vectors, start = (size >> 3).to(tl.int32), channel * size
    length = (sizes.positions // sizes.repeat).to(tl.int32) * vectors
    channels, live = channel + tl.zeros([1, 1], tl.int32), tl.full([1, 1], 1, tl.int1)
    pitch, stop, sample = size * sizes.channels, start + size, zero.to(tl.int64)
    return Lanes(zero, length, pitch, vectors, start, stop, live, sample, channels, zero, channels)


@triton.jit
def multi_pass_lanes(
    program: tl.tensor, splits: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tuple[Lanes, tl.tensor]:
    """A looping program's lanes, and which share of them it takes. Programs follow the memory."""
    if tile.planar:
        split = program % splits
        row = (program // splits).to(tl.int64) * tile.lanes + lane_numbers(tile)
        sample, channel = row // sizes.channels, (row % sizes.channels).to(tl.int32)
        statistic = _statistic(sample, channel, sizes, tile)
        lanes = map_lanes(sample, channel, statistic, sample < sizes.samples, sizes, tile)
    elif tile.chained:
        lanes, split = _chain(program % sizes.channels, sizes), program // sizes.channels
    else:
        blocks = tl.cdiv(sizes.pitch, tile.lanes // 8)
        split, sample = program // blocks % splits, (program // blocks // splits).to(tl.int64)
        first = program % blocks * (tile.lanes // 8)
        lanes = column_lanes(sample, first, tile.lanes // 8, sizes, tile)
    return lanes, split


@triton.jit
def lane_numbers(tile: tl.constexpr) -> tl.tensor:
    numbers = tl.arange(0, tile.lanes)
    return numbers[:, None] if tile.planar else numbers[None, :]


@triton.jit
def single_pass_lanes(block: tl.constexpr, sizes: Sizes, tile: tl.constexpr) -> Lanes:
    """One block of the lanes of a program that holds whole statistics."""
    program = tl.program_id(0)
    owned: tl.constexpr = tile.units * tile.width
    if not tile.planar:
        blocks = tl.cdiv(sizes.channels, owned)
        sample, first = (program // blocks).to(tl.int64), program % blocks * (owned // 8)
        lanes = column_lanes(sample, first, owned // 8, sizes, tile)
    else:
        number = block * tile.lanes + lane_numbers(tile)
        unit, groups = program.to(tl.int64) * tile.units, sizes.channels // tile.width
        live = number < owned
        if tile.units > 1:
            unit += number // tile.width
            live &= unit < sizes.samples.to(tl.int64) * groups
        sample, group = unit // groups, (unit % groups).to(tl.int32)
        channel = group * tile.width + number % tile.width
        lanes = map_lanes(sample, channel, unit + tl.zeros_like(number), live, sizes, tile)
    return lanes


@triton.jit
def runs(first: tl.tensor, count: tl.tensor, VECTORS: tl.constexpr) -> Piece:
    """For each of a column of addresses, the `count` vectors from there on, up to VECTORS."""
    vector, element = tl.arange(0, VECTORS)[None, :], tl.arange(0, 8 * VECTORS)[None, :]
    return Piece(first + vector, vector < count, first * 8 + element, element // 8 < count, ())


@triton.jit
def _links(lanes: Lanes, done: tl.tensor, tile: tl.constexpr) -> Piece:
    """A chain's vectors from number `done` on."""
    link = done + tl.arange(0, tile.depth)[:, None]
    sample, within = divided(link, lanes.vectors)
    start = lanes.start + 7 + sample * lanes.pitch
    # A map's last vector is cut off if the elements before its first outnumber the remainder.
    cut = ~start.to(tl.int32) & 7 > (lanes.stop - lanes.start).to(tl.int32) & 7
    exists = (link < lanes.length) & ~(cut & (within == lanes.vectors - 1))
    return runs((start >> 3) + within, exists.to(tl.int32), 1)


@triton.jit
def interior(
    lanes: Lanes, step: tl.tensor, tile: tl.constexpr, FULL: tl.constexpr = False
) -> Piece:
    """The whole vectors of one step. FULL promises that every lane reaches the step's end."""
    done = step * tile.depth
    if FULL and tile.planar:
        # Such steps share their masks, and their addresses but for a constant.
        first = runs(lanes.origin, tl.where(lanes.live, tile.depth, 0), tile.depth)
        piece = Piece(first.vector + done, first.touched, first.offset + 8 * done, first.mask, ())
    elif tile.planar:
        piece = runs(lanes.origin + done, lanes.length - done, tile.depth)
    elif tile.chained:
        piece = _links(lanes, done, tile)
    else:
        row = done + tl.arange(0, tile.depth)[:, None]
        count = tl.where(row < (done + tile.depth if FULL else lanes.length), lanes.vectors, 0)
        starts = lanes.origin + row.to(tl.int64) * lanes.pitch
        piece = runs(starts, count, tile.lanes // 8)
    return piece


@triton.jit
def _map_edges(origin: tl.tensor, length: tl.tensor, live: tl.tensor, SIDES: tl.constexpr) -> Piece:
    side, element = tl.arange(0, SIDES)[None, :], tl.arange(0, 8 * SIDES)[None, :]
    vector = origin - 1 + tl.where(side == 0, 0, length) + side
    first = origin - 1 + tl.where(element < 8, 0, length)
    return Piece(vector, live, first * 8 + element, live, ())


@triton.jit
def edges(lanes: Lanes, step: tl.tensor, tile: tl.constexpr) -> Piece:
    """The vector or row on each side of the interior, less what belongs to a neighbour.

    A chain has those of each map, in several steps. Any other lane has only step 0.
    """
    # Only two sides can hold elements. The rest give every thread something of this piece, or
    # else Triton 3.6 may carry its layout over to the interior and copy that to whole warps.
    SIDES: tl.constexpr = 2 if tile.depth <= 32 else tile.depth // 16
    start, stop = lanes.start, lanes.stop
    if tile.planar:
        piece = _map_edges(lanes.origin, lanes.length, lanes.live, SIDES)
    elif tile.chained:
        sample = step * _EDGE_SAMPLES + tl.arange(0, _EDGE_SAMPLES)[:, None]
        start, stop = start + sample * lanes.pitch, stop + sample * lanes.pitch
        origin, exists = (start + 7) >> 3, sample < lanes.length // lanes.vectors
        piece = _map_edges(origin, (stop >> 3) - origin, exists, 2)
    else:
        side = tl.arange(0, SIDES)
        row = tl.where(side == 0, -1, lanes.length + side - 1)[:, None].to(tl.int64)
        piece = runs(lanes.origin + row * lanes.pitch, lanes.vectors, tile.lanes // 8)
    touched = piece.touched & (piece.vector * 8 + 8 > start) & (piece.vector * 8 < stop)
    mask = piece.mask & (piece.offset >= start) & (piece.offset < stop)
    return Piece(piece.vector, touched, piece.offset, mask, ())


@triton.jit
def edge_steps(lanes: Lanes, sizes: Sizes, tile: tl.constexpr) -> tl.tensor:
    """The steps that it takes to visit the edges of a ragged tile's lanes."""
    if tile.planar:
        steps = tl.where(sizes.positions % 8 == 0, 0, 1)
    elif tile.chained:
        steps = tl.cdiv(lanes.length // lanes.vectors, _EDGE_SAMPLES)
        steps = tl.where(sizes.repeat % 8 == 0, 0, steps)
    else:
        whole = lanes.length.to(tl.int64) * lanes.pitch * 8 == lanes.stop - lanes.start
        steps = tl.where(whole, 0, 1)
    return steps


@triton.jit
def all_steps(lanes: Lanes, sizes: Sizes, tile: tl.constexpr) -> tl.tensor:
    """The steps of the longest of these lanes."""
    return tl.cdiv((sizes.positions >> 3).to(tl.int32) if tile.planar else lanes.length, tile.depth)


@triton.jit
def statistic_size(sizes: Sizes, tile: tl.constexpr) -> tl.tensor:
    """The elements behind one statistic."""
    return sizes.positions.to(tl.int64) * (tile.width if tile.per_sample else sizes.samples)


@triton.jit
def lane_sum(values: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    if tile.chained:  # one axis after the other, Triton 3.6 has each thread add up a whole column
        total = tl.sum(values) + tl.zeros([1, 1], tl.float32)
    else:
        total = tl.sum(values, 1 if tile.planar else 0, keep_dims=True)
    return total


@triton.jit
def _elements(length: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return length.to(tl.float32) * (1 if tile.in_rows else 8)


@triton.jit
def step_count(lanes: Lanes, step: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """How many elements of each lane's interior lie in one step."""
    return _elements(tl.minimum(tl.maximum(lanes.length - step * tile.depth, 0), tile.depth), tile)


@triton.jit
def strided_count(
    lanes: Lanes, split: tl.tensor, splits: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """How many elements of each lane's interior lie in steps `split + i * splits`."""
    rounds = lanes.length // (splits * tile.depth)
    return _elements(rounds * tile.depth, tile) + step_count(lanes, rounds * splits + split, tile)


@triton.jit
def sample_rows(splits: tl.tensor, sizes: Sizes, tile: tl.constexpr) -> tl.tensor:
    """The rows of partial results that so many splits of one sample leave."""
    return splits * (sizes.pitch * 8 // sizes.channels) if tile.folded else splits


@triton.jit
def partial_index(
    lanes: Lanes, split: tl.tensor, splits: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tl.tensor:
    """Where each lane's partial result goes in [samples, splits, copies, channels]."""
    row = lanes.sample * sample_rows(splits, sizes, tile) + sample_rows(split, sizes, tile)
    return (row + lanes.copy) * sizes.channels + lanes.channel
