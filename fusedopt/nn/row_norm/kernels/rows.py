"""What both directions share: a kernel's variant, its tiles, and sums along rows."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedopt.nn.core import tiles
from fusedopt.nn.core.numerics import INTERPRETED, prefetch
from fusedopt.nn.core.tiles import Tile
from fusedopt.nn.row_norm.kernels import flat


@dataclass(frozen=True)
class Variant:
    """The kind of norm, and the part of the tensor that a program holds at once."""

    centered: bool
    eps_mode: str
    rows: int
    block: int  # columns
    eighths: int | None  # of the block that a row reaches into; None if it is several blocks
    vector: int  # elements that divide the start of every tile's rows
    shifted: bool  # the tiles start up to 7 elements before their columns, to have whole vectors
    stages: int = 0  # of the pipelined loop over rows or blocks; 0 if a program has one tile
    prefetches: bool = False  # the loop asks the cache for its next tile
    packed: int | None = None  # the one weight that forward's loop keeps, and in 16 bits
    # For `flat.py`: the runs of a tile, and the elements that each may have.
    runs: int = 0
    run: int = 0
    # The rest is for backward over rows of several blocks.
    summing_block: int = 0  # of a program's first pass over its row
    summing_stages: int = 0
    sums_leftwards: bool = False
    held: int = 1  # blocks whose gradients it then gives
    skipped: int = 0  # columns whose gradients an earlier launch has given

    @property
    def served(self) -> int:
        """The columns that the held blocks cover in every row of a wider tensor."""
        return max(0, self.held * self.block - 8 * self.shifted)


@triton.jit
def width_and_reach(width: tl.tensor, VARIANT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A width whose divisor the compiler knows, and how many columns of tiles a row may take."""
    if not VARIANT.shifted:
        width = width // VARIANT.vector * VARIANT.vector
    return width, width + 7 * VARIANT.shifted


@triton.jit
def tile_of(
    group: tl.tuple,
    index: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    VARIANT: tl.constexpr,
    end: tl.tensor = None,
) -> Tile:
    """`end` is the column at which the launch leaves off, if that may be inside the row."""
    tile = tiles.tile_at(group, index, left, rows, width, VARIANT.rows, BLOCK, VARIANT.vector)
    if VARIANT.shifted:
        return tiles.shifted(tile, rows, VARIANT.skipped, width if end is None else end)
    else:
        return tile


@triton.jit
def promise_reach(reach: tl.tensor, EIGHTHS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Tell the compiler in which eighth of the block a row ends.

    It then drops the masks of the columns before that eighth, and all the code of those after it.
    """
    tl.assume(reach > (EIGHTHS - 1) * BLOCK // 8)
    tl.assume(reach <= EIGHTHS * BLOCK // 8)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@triton.jit
def rows_of(tile: Tile) -> Tile:
    """A tile with a line for each of the tensor's rows, as the statistics have."""
    return tile.rows if len(tile.rows) > 0 else tile


@triton.jit
def row_sum(value: tl.tensor, tile: Tile) -> tl.tensor:
    """[ROWS, 1]. The value must be 0 where the tile is not `in_row`."""
    return flat.row_sum(value, tile) if len(tile.rows) > 0 else tl.sum(value, 1, keep_dims=True)


@triton.jit
def by_element(numbers: tl.tensor, tile: Tile) -> tl.tensor:
    """A number for each row, in a form that broadcasts to the tile's elements."""
    return flat.by_element(numbers, tile) if len(tile.rows) > 0 else numbers


@triton.jit
def two_sums(first: tl.tensor, second: tl.tensor, tile: Tile, BOTH: tl.constexpr) -> tl.tuple:
    """Two of `row_sum`, for one round of barriers. Unless BOTH, the first is unused."""
    # The interpreter would call `_add_pairs` for each element.
    if INTERPRETED or len(tile.rows) > 0 or not BOTH:
        sums = row_sum(first, tile), row_sum(second, tile)
    else:
        first, second = tl.reduce((first, second), 1, _add_pairs)
        sums = first[:, None], second[:, None]
    return sums


@triton.jit
def group_and_split(
    walker: tl.tensor, sizes: tl.tuple, splits: tl.tensor, GROUPED: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    return tiles.group_indices(walker // splits, sizes), walker % splits if GROUPED else walker


@triton.jit
def prefetch_next(views: tl.tuple, tile: Tile, rows: tl.tensor, splits: tl.tensor) -> None:
    """Ask the cache for a program's next tile. A loop of one stage has no other loads in flight."""
    ROWS: tl.constexpr = tile.line.shape[0]
    following = tl.minimum(tile.top + splits * ROWS, rows - 1)
    start = following * tile.width + tile.left
    count = tl.minimum(rows - following, ROWS).to(tl.int32) * tile.width - tile.left
    for i in tl.static_range(tl.constexpr(views.__len__())):
        if views[i].rows is not None and views[i].columns is not None and views[i].groups is None:
            prefetch(views[i].data, start, count, ROWS * tile.column.shape[1])
