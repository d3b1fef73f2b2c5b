"""How the pointwise and row-norm kernels read, write and sum a formula's tensors.

The full shape is seen as `[groups..., rows, columns]`, and a program works on tiles of one group.

1. A `View` says along which of the three a tensor varies, and how far it steps. So a weight, a
   factor for each sample, a chunk of a projection and a transposed view are all read in place.
2. A gradient that varies along rows and columns is stored. One without columns is summed over its
   tile's columns. One without rows is added up in registers, and stored when the program ends.
3. `sums.finish` adds up what the programs leave, in a fixed order.
4. A row that 8 does not divide may be `shifted`: its tiles start at the vector boundary before
   it, so all but its ends move as vectors. `pad_inputs` must run first.

A tile's start is 64-bit, so that the offsets inside it stay 32-bit. `tiling.py` is the host's side.

In Triton 3.6, `len` and `is None` fail on a tuple that holds a None. So views are counted by
`__len__()`, and an absent tensor is a view whose `data` is None.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.masks import keep_runs
from fusedopt.nn.core.numerics import INTERPRETED, load, pinned, store, widen

# Steps, sizes and widths follow the batch and the sequence length, so no kernel may be compiled
# for their values. Each kernel names these parameters in `do_not_specialize`.
VARYING = [
    *("operands", "grads", "results", "statistics", "noise", "bits"),
    *("rows", "sizes", "splits", "width"),
]


class View(NamedTuple):
    """A tensor or a number. Each field is None where it does not vary that way."""

    data: tl.tensor
    columns: tl.tensor  # only a flag, since columns are contiguous
    rows: tl.tensor  # the step: in vectors if there are columns, and else in elements
    groups: tl.tuple  # the steps, innermost first. With no groups, rows of columns have no gaps.
    start: tl.tensor = None  # of a part of a larger buffer, in the unit of the steps
    padded: tl.tuple = None  # an fp32 buffer, and at which vector `pad_inputs` writes to it


class Noise(NamedTuple):
    """A dropout. Its view has the seed's address, and the steps that number the elements."""

    view: View
    threshold: tl.tensor
    scale: tl.tensor
    fine: tl.tensor  # None for 16-bit draws


ABSENT = View(None, None, None, None)
NO_NOISE = Noise(ABSENT, None, None, None)


class Shift(NamedTuple):
    """Of a `shifted` tile, whose `inside` has only the vectors that are all `in_row`."""

    head: tl.tensor  # the elements from the vector boundary to the row's start
    place: tl.tensor  # [1, BLOCK], counting from that boundary
    readable: tl.tensor  # [1, BLOCK]: the vectors that reach into the row
    has_ends: tl.tensor  # whether a vector may be only partly in the row
    tail: tl.tensor  # the place from which the row is read from `pad_inputs`'s copy


class Tile(NamedTuple):
    """Where a program is. A mask of None means all."""

    group: tl.tuple  # the indices, innermost first
    top: tl.tensor  # the first row
    line: tl.tensor  # [ROWS], counting from there
    present: tl.tensor  # [ROWS, 1]
    left: tl.tensor  # the first column
    column: tl.tensor  # [1, BLOCK], counting from the row's start
    in_row: tl.tensor  # [1, BLOCK]
    inside: tl.tensor  # [ROWS, BLOCK]
    width: tl.tensor
    shift: tl.tuple  # a `Shift`, or empty: Triton 3.6 cannot return a None
    rows: tl.tuple  # if each line holds several of the tensor's rows, a `Tile` of those; or empty


@triton.jit
def group_indices(group: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """A group's number taken apart. `sizes` lacks the outermost, and is None if that is all."""
    rest = tl.cast(group, tl.uint32)  # a 64-bit division is several times slower
    indices: tl.tuple = ()
    if sizes is not None:
        for level in tl.static_range(len(sizes)):
            size = tl.cast(sizes[level], tl.uint32)
            indices += ((rest % size).to(tl.int64),)
            rest //= size
    return indices + (rest.to(tl.int64),)  # noqa: RUF005


@triton.jit
def walker_and_left(width: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's number among those of its block of columns, and the block's first column."""
    blocks = tl.cast((width - 1) // BLOCK + 1, tl.uint32)
    program = tl.program_id(0).to(tl.uint32)
    # The zero makes the column as wide as the width.
    return (program // blocks).to(tl.int32), ((program % blocks).to(tl.int32) + width * 0) * BLOCK


@triton.jit
def tile_at(
    group: tl.tuple,
    index: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
) -> Tile:
    """A group's `index`-th tile from the top, which starts at column `left`."""
    top, line = tl.cast(index, tl.int64) * ROWS, tl.arange(0, ROWS)
    count = 1 if ROWS == 1 else tl.minimum(rows - top, ROWS).to(tl.int32)
    # Without this hint Triton takes its layout from a weight, which is always aligned. It then
    # gives each thread eight neighbouring elements of an unaligned row, and reads them uncoalesced.
    # In a short row two neighbours still share the cache lines, and halve the shuffles of a sum.
    RUN: tl.constexpr = 2 if VECTOR == 1 and BLOCK <= 32 else VECTOR
    lane = tl.multiple_of(tl.max_contiguous(tl.arange(0, BLOCK), RUN), RUN)
    column, present = left + lane[None, :], line[:, None] < count
    in_row, inside = column < width, present & (column < width)
    start = left + tl.zeros([], tl.int32)
    return Tile(group, top, line, present, start, column, in_row, inside, width + start * 0, (), ())


@triton.jit
def _low_bits(count: tl.tensor) -> tl.tensor:
    return (1 << tl.minimum(tl.maximum(count, 0), 8)) - 1


@triton.jit
def shifted(tile: Tile, rows: tl.tensor, FIRST: tl.constexpr, end: tl.tensor) -> Tile:
    """A tile of one row, moved left to a vector boundary, for the columns `range(FIRST, end)`.

    The tensors have no groups, and 8 divides FIRST. Rows that are 8 apart have the same shift.
    """
    head, place = (tile.top.to(tl.int32) & 7) * (tile.width & 7) & 7, tile.column
    column, stop = place - head, end + head
    # A bit for each element of a vector. Comparing the columns would keep each one in a register.
    lane = tl.arange(0, place.shape[1])[None, :]
    vector = tile.left + (lane & -8)
    bits = _low_bits(stop - vector) & ~_low_bits(FIRST + head - vector)
    in_row = (bits & (1 << (lane & 7))) != 0
    # Triton keeps an access whole only if it can see that 8 divides the bounds of its mask.
    inside = (place >= (FIRST + head + 7) // 8 * 8) & (place < stop // 8 * 8)
    readable = place < (stop + 7) // 8 * 8
    has_ends = (tile.left == FIRST) | (tile.left + place.shape[1] > stop // 8 * 8)
    tail = (tile.width + head + tl.where(tile.top == rows - 1, 0, 8)) // 8 * 8
    shift = Shift(head, place, readable, has_ends, tail)
    group, top, line = tile.group, tile.top, tile.line
    return Tile(
        group, top, line, tile.present, tile.left, column, in_row, inside, tile.width, shift, ()
    )


@triton.jit
def _copy_length(width: tl.tensor) -> tl.tensor:
    return (width + 14) // 8 * 8


@triton.jit
def _padded(view: View) -> tl.tensor:
    buffer, start = view.padded
    return (buffer + tl.cast(start, tl.int64) * 8).to(view.data.dtype)


@triton.jit(do_not_specialize=VARYING)
def pad_inputs(operands: tl.tuple, rows: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Copy what shifted tiles could not read as whole vectors where it lies.

    A weight is written eight times, after 0 to 7 zeros, so that it lines up with any row. Of a
    tensor with rows, only the last elements are copied, as their vector would reach past its end.
    """
    head, length = tl.program_id(0) % 8, _copy_length(width)
    place = tl.program_id(0) // 8 * BLOCK + tl.arange(0, BLOCK)
    size, lane = tl.cast(rows, tl.int64) * width, tl.arange(0, 8)
    for i in tl.static_range(tl.constexpr(operands.__len__())):
        if operands[i].rows is None:
            column = place - head
            value = tl.load(operands[i].data + column, (column >= 0) & (column < width), 0)
            tl.store(_padded(operands[i]) + head * length + place, value, place < length)
        elif tl.program_id(0) == 0:
            last = tl.load(operands[i].data + size // 8 * 8 + lane, lane < size % 8, 0)
            tl.store(_padded(operands[i]) + lane, last)


@triton.jit
def row_starts(view: View, tile: Tile, VECTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The offset of a tile's first row, and from there that of each row."""
    UNIT: tl.constexpr = 1 if view.columns is None else VECTOR
    first, starts = tl.zeros([], tl.int64), tl.zeros_like(tile.line)
    if view.start is not None:
        first += tl.cast(view.start, tl.int64) * UNIT
    if view.groups is not None:
        for level in tl.static_range(len(view.groups)):
            first += tile.group[level] * view.groups[level] * UNIT
    if view.rows is not None:
        if len(tile.shift) > 0 and view.columns is not None:
            first += (tile.top * tile.width >> 3) * 8
        elif view.groups is None and view.columns is not None:
            first, starts = first + tile.top * tile.width, tile.line * tile.width
        else:
            first += tile.top * view.rows * UNIT
            starts = tile.line.to(tl.int64) * view.rows * UNIT
    return first, starts


@triton.jit
def addresses(view: View, tile: Tile, VECTOR: tl.constexpr) -> tl.tensor:
    """[ROWS, BLOCK], or [ROWS, 1] without columns.

    A weight too gets every row, so that it loads in the tile's layout, not through shared memory.
    """
    first, starts = row_starts(view, tile, VECTOR)
    if view.columns is None:
        pointers = view.data + first + starts[:, None]
    elif len(tile.shift) == 0:
        pointers = view.data + first + starts[:, None] + tile.column
    elif view.rows is None:
        pointers = _padded(view) + tile.shift.head * _copy_length(tile.width) + tile.shift.place
    elif view.padded is None:
        pointers = view.data + first + tile.shift.place
    else:
        place, tail = tile.shift.place, tile.shift.tail
        bases = tl.where(place < tail, view.data + first, _padded(view) - tail)
        # The choice hides from Triton that each vector is still whole and aligned.
        ALIGNMENT: tl.constexpr = 8 if view.data.dtype.element_ty.primitive_bitwidth <= 8 else 16
        pointers = tl.max_constancy(tl.multiple_of(bases, [1, ALIGNMENT]), [1, 8]) + place
    return pointers


@triton.jit
def read_columns(view: View, tile: Tile, VECTOR: tl.constexpr) -> tl.tensor:
    """The part of a tile that a view with columns has, in the view's own type."""
    at = addresses(view, tile, VECTOR)
    if len(tile.shift) == 0:
        mask = tile.in_row if view.rows is None else tile.inside
    else:
        mask = tile.shift.readable
    return tl.load(at) if mask is None else tl.load(at, mask, 0.0)


@triton.jit
def read(view: View, tile: Tile, VECTOR: tl.constexpr) -> tl.tensor:
    """A view's part of a tile in fp32. Outside the row it has zeros, or if shifted anything."""
    if INTERPRETED and isinstance(view.data, float):  # a compiled kernel gets it as a tensor
        value = tl.full([], view.data, tl.float32)
    elif not view.data.dtype.is_ptr():
        value = view.data.to(tl.float32)
    elif view.columns is not None:
        value = widen(read_columns(view, tile, VECTOR))
    elif view.rows is not None:
        value = load(addresses(view, tile, VECTOR), tile.present)
    else:
        value = load(view.data + row_starts(view, tile, VECTOR)[0], None)
    return value


@triton.jit
def read_all(
    views: tl.tuple, known: tl.tuple, tile: Tile, VECTOR: tl.constexpr, BY_ROWS: tl.constexpr
) -> tl.tuple:
    """The views that vary by rows, or the others. The rest comes from `known`, if that is given.

    So a loop over rows can read the others once, and a norm can read its weight late.
    """
    values: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(views.__len__())):
        if views[i].data is not None and (views[i].rows is not None) == BY_ROWS:
            values += (read(views[i], tile, VECTOR),)
        elif known is not None:
            values += (known[i],)
        else:
            values += (tl.zeros([], tl.float32),)
    return values


@triton.jit
def seed_of(noise: Noise) -> tl.tensor:
    return 0 if noise.view.data is None else tl.load(noise.view.data)


@triton.jit
def noise_factors(noise: Noise, seed: tl.tensor, tile: Tile, VECTOR: tl.constexpr) -> tl.tensor:
    """Dropout's factor for each element of a tile."""
    if noise.view.data is None:
        factors = tl.full([], 1.0, tl.float32)
    else:
        first, starts = row_starts(noise.view, tile, VECTOR)
        FINE: tl.constexpr = noise.fine is not None
        BLOCK: tl.constexpr = tile.column.shape[1]
        starts = first + tile.left + starts
        keep = keep_runs(seed, starts, noise.threshold, FINE, BLOCK, VECTOR == 8)
        factors = tl.where(keep, noise.scale, 0.0)
    return factors


@triton.jit
def spread(value: tl.tensor, tile: Tile) -> tl.tensor:
    """A result that may be smaller than the tile, for each of its elements."""
    return tl.broadcast_to(value, tile.line.shape[0], tile.column.shape[1])


@triton.jit
def no_sums(views: tl.tuple, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The start of `write_all`'s running sums. The compiler removes those that are not used."""
    sums: tl.tuple = ()
    for _ in tl.static_range(tl.constexpr(views.__len__())):
        sums += (tl.zeros([ROWS, BLOCK], tl.float32),)
    return sums


@triton.jit
def write_all(
    views: tl.tuple,
    results: tl.tuple,
    sums: tl.tuple,
    tile: Tile,
    VECTOR: tl.constexpr,
    CODE: tl.constexpr,
    EARLY: tl.constexpr,
) -> tl.tuple:
    """Store or add up the early or the late results, or all if EARLY is None. Returns the sums."""
    updated: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(views.__len__())):
        total = 0.0 if sums is None else sums[i]
        if views[i].data is not None and (EARLY is None or CODE.early[i] == EARLY):
            value = spread(results[i], tile)
            if views[i].rows is None and len(tile.rows) > 0:  # a thread has a part of every line
                total += tl.sum(tl.where(tile.present, value, 0.0), 0, keep_dims=True)
            elif views[i].rows is None:
                total = tl.where(tile.present, total + value, total)
            elif views[i].columns is None:
                summed = tl.sum(tl.where(tile.in_row, value, 0.0), 1, keep_dims=True)
                block = tile.left // tile.column.shape[1]
                store(addresses(views[i], tile, VECTOR) + block, summed, tile.present)
            else:
                at = addresses(views[i], tile, VECTOR)
                store(at, value, tile.inside)
                if len(tile.shift) > 0:  # noqa: SIM102
                    if tile.shift.has_ends:
                        store(at, value, tile.in_row & ~tile.inside)
        updated += (total,)
    return updated


@triton.jit
def pinned_sums(views: tl.tuple, sums: tl.tuple) -> tl.tuple:
    """Else the compiler may put the additions off to the loop's end, and keep all their terms."""
    found: tl.tuple = ()
    for i in tl.static_range(tl.constexpr(views.__len__())):
        if views[i].data is not None and views[i].rows is None:
            found += (pinned(sums[i]),)
        else:
            found += (sums[i],)
    return found


@triton.jit
def write_sums(
    views: tl.tuple,
    sums: tl.tuple,
    walker: tl.tensor,
    columns: tl.tensor,
    tile: Tile,
    VECTOR: tl.constexpr,
) -> None:
    """Store a program's sums. `walker` numbers the programs of one block of the `columns`."""
    BLOCK: tl.constexpr = tile.column.shape[1]
    for i in tl.static_range(tl.constexpr(views.__len__())):
        if views[i].data is not None and views[i].rows is None:
            start = tl.cast(views[i].start, tl.int64)
            if views[i].columns is None:
                at = start + walker.to(tl.int64) * tl.cdiv(columns, BLOCK) + tile.left // BLOCK
                tl.store(views[i].data + at, tl.sum(tl.where(tile.in_row, sums[i], 0.0)))
            else:
                at = start * VECTOR + walker.to(tl.int64) * columns
                totals = tl.sum(sums[i], 0, keep_dims=True)
                tl.store(views[i].data + at + tile.column, totals, tile.in_row)
