"""Short rows that 8 does not divide, taken together as flat runs of whole vectors.

1. A run has `step` rows, so many that they fill whole vectors. It is loaded, computed and stored as
   one long row. A place in it is the same column in every run, so a walking program keeps the
   weights repeated `step` times, and adds up their gradients place by place.
2. A row is longer than a vector, so a vector has pieces of at most two rows. `row_sum` adds up
   each piece in its thread, and gathers the pieces by rows through shared memory.
3. `by_element` gathers the other way: each vector gets the numbers of its two rows.
4. `folded` turns the weights' sums into rows again, once, when the program ends.

Rows that do not fill a last tile need a mask for each element, so kernels take them after the loop.
"""

import triton
import triton.language as tl

from fusedopt.nn.core import tiles
from fusedopt.nn.core.tiles import Tile


@triton.jit
def walk(rows: tl.tensor, tile_rows: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """This program's first tile, the number of full tiles, and its share of the rows after them."""
    split, whole = tl.program_id(0), rows // tile_rows
    left_over = tl.cast(rows - whole * tile_rows, tl.int32)
    return split, whole, tl.where(whole % splits == split, left_over, 0)


@triton.jit
def tile_at(
    index: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    VARIANT: tl.constexpr,
    left_over: tl.tensor = None,
) -> Tile:
    """The `index`-th tile, with a run in each line. The last one may have only `left_over` rows.

    The places after a run's end need a mask only in memory, as no gather takes them.
    """
    RUNS: tl.constexpr = VARIANT.runs
    top, line, length = tl.cast(index, tl.int64) * RUNS, tl.arange(0, RUNS), step * width // 8 * 8
    place, every = tl.arange(0, VARIANT.run)[None, :], tl.full([1, 1], True, tl.int1)
    if left_over is None:
        count, present, inside = RUNS * step, every, place < length
    else:
        count, present = left_over, line[:, None] * length + place < left_over * width
        inside = present & (place < length)
    group, left = (top * 0,), tl.zeros([], tl.int32)
    row, column = tl.arange(0, VARIANT.rows), tl.arange(0, VARIANT.block)[None, :]
    exists, in_row = row[:, None] < count, column < width
    both = exists & in_row
    rows = Tile(group, top * step, row, exists, left, column, in_row, both, width, (), ())
    return Tile(group, top, line, present, left, place, every, inside, length, (), rows)


@triton.jit
def read_weights(operands: tl.tuple, tile: Tile) -> tl.tuple:
    """The operands that are the same for every row, repeated along a run.

    They are gathered, since Triton would pass the layout of an unvectorized load on to the tile.
    """
    BLOCK: tl.constexpr = tile.rows.column.shape[1]
    row = tiles.tile_at(tile.group, 0, 0, 1, tile.rows.width, 1, BLOCK, 1)
    values = tiles.read_all(operands, None, row, 1, False)
    column = tl.arange(0, tile.column.shape[1]) % tile.rows.width
    found: tl.tuple = ()
    for i in tl.static_range(len(values)):
        if len(values[i].shape) > 0:
            found += (tl.gather(tl.reshape(values[i], [BLOCK]), column, 0)[None, :],)
        else:
            found += (values[i],)
    return found


@triton.jit
def _in_first_piece(tile: Tile) -> tl.tensor:
    """[1, vectors, 8]: whether an element is in the same row as its vector's first."""
    width, start = tile.rows.width, 8 * tl.arange(0, tile.column.shape[1] // 8)
    return tl.arange(0, 8)[None, None, :] < (width - start % width)[None, :, None]


@triton.jit
def row_sum(value: tl.tensor, tile: Tile) -> tl.tensor:
    """[ROWS, 1]. It selects a piece's elements, as a product with 0 would pass a NaN on."""
    RUNS: tl.constexpr = tile.line.shape[0]
    VECTORS: tl.constexpr = tile.column.shape[1] // 8
    ROWS: tl.constexpr = tile.rows.line.shape[0]
    MOST: tl.constexpr = tile.rows.column.shape[1] // 8  # pieces of a row
    SERIAL: tl.constexpr = min(2 * RUNS, MOST)  # a thread's share of them, which needs no shuffle
    LANES: tl.constexpr = MOST // SERIAL
    value, first = tl.reshape(value, [RUNS, VECTORS, 8]), _in_first_piece(tile)
    pieces = tl.join(tl.sum(tl.where(first, value, 0.0), 2), tl.sum(tl.where(first, 0.0, value), 2))
    slot, width = tl.arange(0, SERIAL * ROWS * LANES), tile.rows.width
    start = slot // LANES % ROWS * width
    start += start // tile.width * (8 * VECTORS - tile.width)
    vector = start // 8 + slot // (ROWS * LANES) * LANES + slot % LANES
    piece = tl.minimum(2 * vector + (8 * vector < start), 2 * RUNS * VECTORS - 1)
    terms = tl.gather(tl.reshape(pieces, [2 * RUNS * VECTORS]), piece, 0)
    terms = tl.reshape(tl.where(8 * vector < start + width, terms, 0.0), [SERIAL, ROWS, LANES])
    return tl.reshape(tl.sum(tl.sum(terms, 0), 1), [ROWS, 1])


@triton.jit
def by_element(numbers: tl.tensor, tile: Tile) -> tl.tensor:
    """For each element of the tile, the one of the [ROWS, 1] numbers that its row has."""
    RUNS: tl.constexpr = tile.line.shape[0]
    VECTORS: tl.constexpr = tile.column.shape[1] // 8
    ROWS: tl.constexpr = numbers.shape[0]
    piece = tl.arange(0, 2 * RUNS * VECTORS)
    start = piece // (2 * VECTORS) * tile.width + piece // 2 % VECTORS * 8
    row = tl.minimum(start // tile.rows.width + piece % 2, ROWS - 1)
    pairs = tl.gather(tl.reshape(numbers, [ROWS]), row, 0)
    first, second = tl.split(tl.reshape(pairs, [RUNS, VECTORS, 2]))
    chosen = tl.where(_in_first_piece(tile), first[:, :, None], second[:, :, None])
    return tl.reshape(chosen, [RUNS, 8 * VECTORS])


@triton.jit
def folded(sums: tl.tuple, tile: Tile) -> tl.tuple:
    """Each [1, run] of sums as the rows of that run, with zeros for the rows that it lacks."""
    ROWS: tl.constexpr = tile.rows.line.shape[0] // tile.line.shape[0]
    BLOCK: tl.constexpr = tile.rows.column.shape[1]
    slot = tl.arange(0, ROWS * BLOCK)
    place = slot // BLOCK * tile.rows.width + slot % BLOCK
    found: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        run = tl.reshape(sums[i], [sums[i].shape[1]])
        terms = tl.gather(run, tl.minimum(place, tile.width - 1), 0)
        found += (tl.reshape(tl.where(place < tile.width, terms, 0.0), [ROWS, BLOCK]),)
    return found
