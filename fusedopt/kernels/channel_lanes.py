"""Device functions that find a program's elements. Only they know the memory layout.

A tile has three axes, the last of which is a vector of eight neighbours in memory:

    planar:   [lanes, depth, 8]        what belongs to a lane is [lanes, 1, 1]
    in rows:  [depth, lanes / 8, 8]    what belongs to a lane is [1, lanes / 8, 8]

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
    pitch: tl.tensor  # vectors from one step to the next
    length: tl.tensor  # whole vectors
    start: tl.tensor  # the elements from `start` to `stop` contain the lane
    stop: tl.tensor
    live: tl.tensor
    sample: tl.tensor
    channel: tl.tensor
    copy: tl.tensor  # which of its channel's lanes this is


class Piece(NamedTuple):
    """One tile of elements."""

    vector: tl.tensor
    touched: tl.tensor  # by vector: whether any of its elements is in `mask`
    offset: tl.tensor
    mask: tl.tensor


@triton.jit
def map_lanes(row: tl.tensor, live: tl.tensor, sizes: Sizes) -> Lanes:
    """Planar lanes. `row` counts feature maps from the start of the tensor."""
    start = row * sizes.positions
    stop = tl.where(live, start + sizes.positions, start)
    origin = (start + 7) >> 3
    length = tl.maximum((stop >> 3) - origin, 0).to(tl.int32)
    sample = row // sizes.channels
    channel = (row - sample * sizes.channels).to(tl.int32)
    one, zero = tl.full([], 1, tl.int32), tl.full([], 0, tl.int32)
    return Lanes(origin, one, length, start, stop, live, sample, channel, zero)


@triton.jit
def column_lanes(
    sample: tl.tensor, first: tl.tensor, vectors: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> Lanes:
    """The columns of `vectors` vectors in every row of a sample, from vector `first` on."""
    index = tl.arange(0, tile.lanes // 8)[None, :, None]
    live = (index < vectors) & (first + index < sizes.pitch)
    column = (first + index) * 8 + tl.arange(0, 8)[None, None, :]
    # Rows are counted from the start of the tensor, so a sample may begin in the middle of one.
    size, row_size = sizes.positions.to(tl.int64) * sizes.channels, sizes.pitch * 8
    start = sample * size
    first_row = (start + row_size - 1) // row_size
    rows = tl.maximum((start + size) // row_size - first_row, 0).to(tl.int32)
    if tile.folded:
        channel = column // sizes.repeat % sizes.channels
        copy = column // (sizes.repeat * sizes.channels) * sizes.repeat + column % sizes.repeat
    else:
        channel, copy = column, tl.full([], 0, tl.int32)
    origin = first_row * sizes.pitch + first + index
    length, stop = tl.where(live, rows, 0), tl.where(live, start + size, start)
    return Lanes(origin, sizes.pitch, length, start, stop, live, sample, channel, copy)


@triton.jit
def streamed_lanes(
    program: tl.tensor, splits: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tuple[Lanes, tl.tensor]:
    """A looping program's lanes, and which share of them it takes. Programs follow the memory."""
    if tile.planar:
        split = program % splits
        row = (program // splits).to(tl.int64) * tile.lanes + tl.arange(0, tile.lanes)[
            :, None, None
        ]
        lanes = map_lanes(row, row < sizes.samples.to(tl.int64) * sizes.channels, sizes)
    else:
        blocks = tl.cdiv(sizes.pitch, tile.lanes // 8)
        split, sample = program // blocks % splits, (program // blocks // splits).to(tl.int64)
        first = program % blocks * (tile.lanes // 8)
        lanes = column_lanes(sample, first, tile.lanes // 8, sizes, tile)
    return lanes, split


@triton.jit
def lane_numbers(tile: tl.constexpr) -> tl.tensor:
    if tile.planar:
        numbers = tl.arange(0, tile.lanes)[:, None, None]
    else:
        numbers = tl.arange(0, tile.lanes // 8)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]
    return numbers


@triton.jit
def resident_lanes(block: tl.constexpr, sizes: Sizes, tile: tl.constexpr) -> Lanes:
    """One block of the lanes of a program that holds whole statistics."""
    program = tl.program_id(0)
    owned: tl.constexpr = tile.units * tile.width
    if not tile.planar:
        blocks = tl.cdiv(sizes.channels, owned)
        sample, first = (program // blocks).to(tl.int64), program % blocks * (owned // 8)
        lanes = column_lanes(sample, first, owned // 8, sizes, tile)
    elif tile.per_sample:
        number = block * tile.lanes + lane_numbers(tile)
        row = program.to(tl.int64) * owned + number
        live = (number < owned) & (row < sizes.samples.to(tl.int64) * sizes.channels)
        lanes = map_lanes(row, live, sizes)
    else:
        sample = lane_numbers(tile).to(tl.int64)
        lanes = map_lanes(sample * sizes.channels + program, sample < sizes.samples, sizes)
    return lanes


@triton.jit
def along_lanes(count: tl.constexpr, tile: tl.constexpr) -> tl.tensor:
    """0 to `count` on the axis that runs along the lanes."""
    index = tl.arange(0, count)
    return index[None, :, None] if tile.planar else index[:, None, None]


@triton.jit
def interior(lanes: Lanes, step: tl.tensor, tile: tl.constexpr) -> Piece:
    """The whole vectors of one step."""
    index = step * tile.depth + along_lanes(tile.depth, tile)
    vector, mask = lanes.origin + index.to(tl.int64) * lanes.pitch, index < lanes.length
    return Piece(vector, mask, vector * 8 + tl.arange(0, 8)[None, None, :], mask)


@triton.jit
def edges(lanes: Lanes, wanted: tl.tensor, tile: tl.constexpr) -> Piece:
    """The vectors just before and just after the interior, less what belongs to a neighbour."""
    index = tl.where(along_lanes(2, tile) == 0, -1, lanes.length)
    vector = lanes.origin + index.to(tl.int64) * lanes.pitch
    offset = vector * 8 + tl.arange(0, 8)[None, None, :]
    touched = wanted & lanes.live & (vector * 8 + 8 > lanes.start) & (vector * 8 < lanes.stop)
    return Piece(vector, touched, offset, touched & (offset >= lanes.start) & (offset < lanes.stop))


@triton.jit
def lane_sum(values: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    if tile.planar:
        total = tl.sum(tl.sum(values, 2, keep_dims=True), 1, keep_dims=True)
    else:
        total = tl.sum(values, 0, keep_dims=True)
    return total


@triton.jit
def lane_count(piece: Piece, tile: tl.constexpr) -> tl.tensor:
    """How many elements of each lane a piece has."""
    return lane_sum(tl.broadcast_to(piece.mask, piece.offset.shape).to(tl.float32), tile)


@triton.jit
def strided_count(
    lanes: Lanes, split: tl.tensor, splits: tl.tensor, tile: tl.constexpr
) -> tl.tensor:
    """How many elements of each lane's interior lie in steps `split + i * splits`."""
    rounds = lanes.length // (splits * tile.depth)
    rest = lanes.length - (rounds * splits + split) * tile.depth
    count = rounds * tile.depth + tl.minimum(tl.maximum(rest, 0), tile.depth)
    return count.to(tl.float32) * (8 if tile.planar else 1)


@triton.jit
def statistic_index(lanes: Lanes, sizes: Sizes, tile: tl.constexpr) -> tl.tensor:
    """Where each lane's mean is."""
    if tile.per_sample:
        index = lanes.sample * (sizes.channels // tile.width) + lanes.channel // tile.width
    else:
        index = lanes.channel
    return index


@triton.jit
def partial_index(
    lanes: Lanes, split: tl.tensor, splits: tl.tensor, sizes: Sizes, tile: tl.constexpr
) -> tl.tensor:
    """Where each lane's partial result goes in [samples, splits, copies, channels]."""
    row = lanes.sample * splits + split
    if tile.folded:
        row = row * (sizes.pitch * 8 // sizes.channels) + lanes.copy
    return row * sizes.channels + lanes.channel
