"""Device functions that find a program's elements. Only they know the memory layout.

The second axis of a tile runs along the memory:

    planar:   [lanes, depth * 8]    what belongs to a lane is [lanes, 1]
    in rows:  [depth, lanes]        what belongs to a lane is [1, lanes]

A third axis for the vectors would be simpler, but Triton 3.6 then spreads warps across the memory.

Addresses are counted in vectors and masks cover whole vectors, so Triton can prove that every
access is aligned. What is left at the two ends of a ragged lane is one more, element-masked piece.
"""

from typing import NamedTuple

import triton
import triton.language as tl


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
    length: tl.tensor  # whole vectors if planar, or else whole rows
    pitch: tl.tensor  # vectors from one row to the next
    vectors: tl.tensor  # of each row, that are this program's
    start: tl.tensor  # the elements from `start` to `stop` contain the lane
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
    if tile.ragged:
        first_row = (start + row_size - 1) // row_size
        rows = tl.maximum((start + size) // row_size - first_row, 0).to(tl.int32)
    else:
        rows = (size // row_size if tile.folded else sizes.positions).to(tl.int32)
        first_row = sample * rows
    if tile.folded:
        channel = column // sizes.repeat % sizes.channels
        copy = column // (sizes.repeat * sizes.channels) * sizes.repeat + column % sizes.repeat
    else:
        channel, copy = column, tl.full([], 0, tl.int32)
    origin, stop = first_row * sizes.pitch + first, start + size
    statistic = _statistic(sample, channel, sizes, tile)
    return Lanes(
        origin, rows, sizes.pitch, vectors, start, stop, live, sample, channel, copy, statistic
    )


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
    elif tile.per_sample:
        number = block * tile.lanes + lane_numbers(tile)
        unit, groups = program.to(tl.int64) * tile.units, sizes.channels // tile.width
        live = number < owned
        if tile.units > 1:
            unit += number // tile.width
            live &= unit < sizes.samples.to(tl.int64) * groups
        sample, group = unit // groups, (unit % groups).to(tl.int32)
        channel = group * tile.width + number % tile.width
        lanes = map_lanes(sample, channel, unit + tl.zeros_like(number), live, sizes, tile)
    else:
        sample = lane_numbers(tile)
        channel = program + tl.zeros_like(sample)
        lanes = map_lanes(
            sample.to(tl.int64), channel, channel, sample < sizes.samples, sizes, tile
        )
    return lanes


@triton.jit
def _runs(first: tl.tensor, count: tl.tensor, VECTORS: tl.constexpr) -> Piece:
    """For each of a column of addresses, the `count` vectors from there on, up to VECTORS."""
    vector, element = tl.arange(0, VECTORS)[None, :], tl.arange(0, 8 * VECTORS)[None, :]
    return Piece(first + vector, vector < count, first * 8 + element, element // 8 < count)


@triton.jit
def interior(
    lanes: Lanes, step: tl.tensor, tile: tl.constexpr, FULL: tl.constexpr = False
) -> Piece:
    """The whole vectors of one step. FULL promises that every lane reaches the step's end."""
    done = step * tile.depth
    if FULL and tile.planar:
        # Such steps share their masks, and their addresses but for a constant.
        first = _runs(lanes.origin, tl.where(lanes.live, tile.depth, 0), tile.depth)
        piece = Piece(first.vector + done, first.touched, first.offset + 8 * done, first.mask)
    elif tile.planar:
        piece = _runs(lanes.origin + done, lanes.length - done, tile.depth)
    else:
        row = done + tl.arange(0, tile.depth)[:, None]
        count = tl.where(row < (done + tile.depth if FULL else lanes.length), lanes.vectors, 0)
        piece = _runs(lanes.origin + row.to(tl.int64) * lanes.pitch, count, tile.lanes // 8)
    return piece


@triton.jit
def edges(lanes: Lanes, split: tl.tensor, tile: tl.constexpr) -> Piece:
    """The vector or row on each side of the interior, less what belongs to a neighbour.

    They are the work of split 0, and empty for the others.
    """
    # Only two sides can hold elements. The rest give every thread something of this piece, or
    # else Triton 3.6 may carry its layout over to the interior and copy that to whole warps.
    SIDES: tl.constexpr = 2 if tile.depth <= 32 else tile.depth // 16
    side = tl.arange(0, SIDES)
    if tile.planar:
        element = tl.arange(0, 8 * SIDES)[None, :]
        vector = lanes.origin - 1 + tl.where(side[None, :] == 0, 0, lanes.length) + side[None, :]
        first = lanes.origin - 1 + tl.where(element < 8, 0, lanes.length)
        piece = Piece(vector, lanes.live, first * 8 + element, lanes.live)
    else:
        row = tl.where(side == 0, -1, lanes.length + side - 1)[:, None].to(tl.int64)
        piece = _runs(lanes.origin + row * lanes.pitch, lanes.vectors, tile.lanes // 8)
    stop = tl.where(split == 0, lanes.stop, 0)
    touched = piece.touched & (piece.vector * 8 + 8 > lanes.start) & (piece.vector * 8 < stop)
    mask = piece.mask & (piece.offset >= lanes.start) & (piece.offset < stop)
    return Piece(piece.vector, touched, piece.offset, mask)


@triton.jit
def lane_sum(values: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return tl.sum(values, 1 if tile.planar else 0, keep_dims=True)


@triton.jit
def _elements(length: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return length.to(tl.float32) * (8 if tile.planar else 1)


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
def partial_index(
    lanes: Lanes, split: tl.tensor, splits: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tl.tensor:
    """Where each lane's partial result goes in [samples, splits, copies, channels]."""
    row = lanes.sample * splits + split
    if tile.folded:
        row = row * (sizes.pitch * 8 // sizes.channels) + lanes.copy
    return row * sizes.channels + lanes.channel
