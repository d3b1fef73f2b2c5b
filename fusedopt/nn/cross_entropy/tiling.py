"""How the cross-entropy kernels cut the logits. The choices come from estimates for an H100.

None depends on the number of rows, so a new batch size compiles nothing.
"""

from typing import NamedTuple

from fusedopt.runtime.replay.plan import VECTOR_BYTES, next_power_of_2

# Below each width, the rows of a tile and the lanes of a row. Few lanes leave a thread many classes
# for each loss that it computes. With under four, each load touches too many cache lines.
_BY_WIDTH = (
    (8, 512, 1),
    (32, 256, 1),
    (96, 128, 2),
    (384, 128, 4),
    (768, 32, 8),
    (2048, 16, 16),
    (4096, 8, 32),
    (8192, 4, 64),
    (32768, 2, 128),
)
_WIDEST = 1, 256
_CACHE_LINE = 128  # bytes. Where several warps share a row, each starts on one.
_MANY_POSITIONS, _FEW_CLASSES = 1024, 256  # as in segmentation: a thread then keeps whole rows
GRAD_TILE = 2048  # elements of a backward program: two vectors for each thread
GRAD_SPAN = 64  # classes of a backward program, where the positions lie last


class RowTile(NamedTuple):
    """The constants of `row_losses`."""

    ROWS: int
    LANES: int
    VECTOR: int
    ALIGNMENT: int | None
    UNIT: int


def vector_for(width: int, item_bytes: int) -> int:
    """The elements of one access, at most a row's."""
    return min(VECTOR_BYTES // item_bytes, next_power_of_2(width + 1) // 2)


def row_tile(classes: int, width: int, item_bytes: int) -> RowTile:
    """For logits whose classes lie last, in rows of `width` elements."""
    halves = classes * item_bytes // 2  # the table is for 16 bits
    rows, lanes = next((entry[1:] for entry in _BY_WIDTH if halves < entry[0]), _WIDEST)
    vector = vector_for(classes, item_bytes)
    alignment = _CACHE_LINE // item_bytes if lanes > 32 else vector
    if classes % vector or width % vector:
        return RowTile(rows, lanes, vector, alignment, 1)
    return RowTile(rows, lanes, vector, None, vector)


def strided_tiles(classes: int, positions: int) -> tuple[RowTile, tuple[int, int]]:
    """For logits with this many positions last: the tile forward, and rows by classes backward."""
    unit = 1 if positions % 8 else 8  # a part of a vector gains too little for a kernel of its own
    if positions >= _MANY_POSITIONS and classes <= _FEW_CLASSES:
        return RowTile(1024, 1, 2, None, unit), (1024, 1)
    return RowTile(128, 8, 2, None, unit), (128, 16)
