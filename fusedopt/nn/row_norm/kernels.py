"""Kernels for any formula around a LayerNorm or an RMSNorm.

Forward, for ROWS rows held in registers (`normalize`; `normalize_wide` reads longer rows twice):
1. Load the operands, and run the formula's prologue. Store the outputs that it gives.
2. Take each row's mean and `rstd = 1 / sqrt(variance + eps)`, and keep both in `statistics`.
3. Run the epilogue on `normed = (value - mean) * rstd`, and store the other outputs.

Backward (`input_grad`; `wide_input_grad` reads longer rows twice). `g` is the gradient of `normed`:
1. Recompute `normed`. The epilogue's derivative gives `g`, and its own operands' gradients.
2. The gradient of the norm's argument is `rstd * (g - mean(g) - normed * mean(g * normed))`.
3. The prologue's derivative turns that into its operands' gradients.

RMSNorm leaves out the mean and `mean(g)`. `nn/core/tiles.py` reads, writes and sums the tensors.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusedopt.nn.core import tiles
from fusedopt.nn.core.numerics import INTERPRETED, prefetch, widen
from fusedopt.nn.core.tiles import VARYING, Noise, Tile, View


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
def _width_and_reach(width: tl.tensor, VARIANT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A width whose divisor the compiler knows, and how many columns of tiles a row may take."""
    if not VARIANT.shifted:
        width = width // VARIANT.vector * VARIANT.vector
    return width, width + 7 * VARIANT.shifted


@triton.jit
def _tile_at(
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
def _promise_reach(reach: tl.tensor, EIGHTHS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Tell the compiler in which eighth of the block a row ends.

    It then drops the masks of the columns before that eighth, and all the code of those after it.
    """
    tl.assume(reach > (EIGHTHS - 1) * BLOCK // 8)
    tl.assume(reach <= EIGHTHS * BLOCK // 8)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    return a + c, b + d


@triton.jit
def _two_sums(first: tl.tensor, second: tl.tensor, BOTH: tl.constexpr) -> tl.tuple:
    """The rows' sums of two tiles, for one round of barriers. Unless BOTH, the first is unused."""
    if INTERPRETED or not BOTH:  # the interpreter would call `_add_pairs` for each element
        sums = tl.sum(first, 1, keep_dims=True), tl.sum(second, 1, keep_dims=True)
    else:
        first, second = tl.reduce((first, second), 1, _add_pairs)
        sums = first[:, None], second[:, None]
    return sums


@triton.jit
def _group_and_split(
    walker: tl.tensor, sizes: tl.tuple, splits: tl.tensor, GROUPED: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    return tiles.group_indices(walker // splits, sizes), walker % splits if GROUPED else walker


@triton.jit
def _prefetch_next(views: tl.tuple, tile: Tile, rows: tl.tensor, splits: tl.tensor) -> None:
    """Ask the cache for a program's next tile. A loop of one stage has no other loads in flight."""
    ROWS: tl.constexpr = tile.line.shape[0]
    following = tl.minimum(tile.top + splits * ROWS, rows - 1)
    start = following * tile.width + tile.left
    count = tl.minimum(rows - following, ROWS).to(tl.int32) * tile.width - tile.left
    for i in tl.static_range(tl.constexpr(views.__len__())):
        if views[i].rows is not None and views[i].columns is not None and views[i].groups is None:
            prefetch(views[i].data, start, count, ROWS * tile.column.shape[1])


@triton.jit
def _rstd(
    statistics: View,
    mean: tl.tensor,
    variance: tl.tensor,
    eps: tl.tensor,
    tile: Tile,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """The factor of the centered rows. Stores it, then the mean, and then a slope, as needed.

    The slope is that of the divisor's square by the variance, which is 1 with eps under the root.
    """
    if VARIANT.eps_mode == "root":
        rstd = tl.rsqrt(variance + eps)
    else:
        root = tl.sqrt_rn(variance)
        if VARIANT.eps_mode == "added":
            rstd, slope = 1 / (root + eps), tl.where(root > 0, (root + eps) / root, 0.0)
        else:
            rstd, slope = 1 / tl.where(root < eps, eps, root), tl.where(root > eps, 1.0, 0.0)
    if statistics.data is not None:
        at = tiles.addresses(statistics, tile, 1)
        tl.store(at, rstd, tile.present)
        if VARIANT.centered:
            at += 1
            tl.store(at, mean, tile.present)
        if VARIANT.eps_mode != "root":
            tl.store(at + 1, slope, tile.present)
    return rstd


@triton.jit
def _prologue(
    operands: tl.tuple,
    results: tl.tuple,
    noise: Noise,
    fixed: tl.tuple,
    tile: Tile,
    CODE: tl.constexpr,
    VECTOR: tl.constexpr,
    STORES: tl.constexpr = True,
) -> tuple[tl.tensor, tl.tuple, tl.tensor]:
    """The norm's argument with zeros past a row's end, the operands, and dropout's factors.

    `fixed` has the operands that are the same for every row, or is None if they are yet to be read.
    """
    values = tiles.read_all(operands, fixed, tile, VECTOR, True)
    if fixed is None:
        values = tiles.read_all(operands, values, tile, VECTOR, False)
    factors = tiles.noise_factors(noise, tiles.seed_of(noise), tile, VECTOR)
    value, early = CODE.prologue(values, factors)
    if STORES:
        tiles.write_all(results, early, None, tile, VECTOR, CODE, True)
    return tl.where(tile.in_row, tiles.spread(value, tile), 0.0), values, factors


@triton.jit
def _normalize_tile(
    operands: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    fixed: tl.tuple,
    eps: tl.tensor,
    tile: Tile,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
    packed: tl.tensor = None,
) -> None:
    VECTOR: tl.constexpr = VARIANT.vector
    share = 1.0 / tile.width
    value, values, factors = _prologue(operands, results, noise, fixed, tile, CODE, VECTOR)
    mean = 0.0
    if VARIANT.centered:
        mean = tl.sum(value, 1, keep_dims=True) * share
        value = tl.where(tile.in_row, value - mean, 0.0)
        # Remove the mean's rounding error too, or a constant row would give that error times rstd.
        error, squares = _two_sums(value, value * value, True)
        error *= share
        variance = squares * share - error * error
        variance = tl.where(variance < 0, 0.0, variance)
        value, mean = value - error, mean + error
    else:
        variance = tl.sum(value * value, 1, keep_dims=True) * share
    rstd = _rstd(statistics, mean, variance, eps, tile, VARIANT)
    if fixed is None:  # only now, to spare registers
        values = tiles.read_all(operands, values, tile, VECTOR, False)
    if packed is not None:
        given: tl.tuple = ()
        for i in tl.static_range(len(values)):
            given += (widen(packed) if i == VARIANT.packed else values[i],)
        values = given
    late, _ = CODE.epilogue(values, factors, value * rstd)
    tiles.write_all(results, late, None, tile, VECTOR, CODE, False)


@triton.jit(do_not_specialize=VARYING)
def normalize(
    operands: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    rows: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Forward for rows that fit one block: one tile, or with stages every `splits`-th."""
    ROWS: tl.constexpr = VARIANT.rows
    BLOCK: tl.constexpr = VARIANT.block
    VECTOR: tl.constexpr = VARIANT.vector
    width, reach = _width_and_reach(width, VARIANT)
    _promise_reach(reach, VARIANT.eighths, BLOCK)
    group, split = _group_and_split(tl.program_id(0), sizes, splits, GROUPED)
    start = _tile_at(group, split, 0, rows, width, BLOCK, VARIANT)
    if VARIANT.stages == 0:
        _normalize_tile(operands, results, statistics, noise, None, eps, start, CODE, VARIANT)
    elif VARIANT.packed is not None:
        packed = tiles.read_columns(operands[VARIANT.packed], start, VECTOR)
        # Hoisted out of the loop, the other weights and this one's fp32 values would spill.
        for row in tl.range(split, rows, splits, disable_licm=True):
            tile = _tile_at(group, row, 0, rows, width, BLOCK, VARIANT)
            _normalize_tile(
                operands, results, statistics, noise, None, eps, tile, CODE, VARIANT, packed
            )
    else:
        fixed = tiles.read_all(operands, None, start, VECTOR, False)
        for index in tl.range(split, (rows - 1) // ROWS + 1, splits, num_stages=VARIANT.stages):
            tile = _tile_at(group, index, 0, rows, width, BLOCK, VARIANT)
            if VARIANT.prefetches:
                _prefetch_next(operands, tile, rows, splits)
            _normalize_tile(operands, results, statistics, noise, fixed, eps, tile, CODE, VARIANT)


@triton.jit(do_not_specialize=[*VARYING, "source"])
def normalize_wide(
    operands: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    rows: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    source: View,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Forward for one row of several blocks. Each lane keeps Welford's moments of its columns.

    The second pass reads the norm's argument from `source`. Without one, it computes it again.
    """
    BLOCK: tl.constexpr = VARIANT.block
    VECTOR: tl.constexpr = VARIANT.vector
    STAGES: tl.constexpr = VARIANT.stages
    width, reach = _width_and_reach(width, VARIANT)
    group, row = _group_and_split(tl.program_id(0), sizes, splits, GROUPED)
    blocks = tl.cdiv(reach, BLOCK)
    first = _tile_at(group, row, 0, rows, width, BLOCK, VARIANT)
    means, squares = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    for block in tl.range(blocks, num_stages=STAGES):
        tile = _tile_at(group, row, block * BLOCK, rows, width, BLOCK, VARIANT)
        value = _prologue(operands, results, noise, None, tile, CODE, VECTOR)[0]
        if VARIANT.centered:
            step = tl.where(tile.in_row, value - means, 0.0)
            share = 1.0 / (block + 1)
            if VARIANT.shifted:  # the lanes before the row's start have had one element fewer
                share = tl.where(first.in_row, share, 1.0 / tl.maximum(block, 1))
            means += step * share
            squares += step * (value - means)
        else:
            squares += value * value
    last = _tile_at(group, row, (blocks - 1) * BLOCK, rows, width, BLOCK, VARIANT)
    mean = 0.0
    if VARIANT.centered:
        counts = tl.where(last.in_row, blocks, blocks - 1)
        if VARIANT.shifted:  # its ends may leave lanes out of the first block and the last two
            before = _tile_at(group, row, (blocks - 2) * BLOCK, rows, width, BLOCK, VARIANT)
            counts += first.in_row.to(tl.int32) + before.in_row.to(tl.int32) - 2
        mean = tl.sum(means * counts) / width
        mean += tl.sum((means - mean) * counts) / width
        squares += (means - mean) * (means - mean) * counts
    rstd = _rstd(statistics, mean, tl.sum(squares) / width, eps, last, VARIANT)
    tl.debug_barrier()  # a thread may read back a part of `source` that another one wrote
    for block in tl.range(blocks, num_stages=STAGES):
        left = (blocks - 1 - block) * BLOCK  # last first: that one is still in cache
        tile = _tile_at(group, row, left, rows, width, BLOCK, VARIANT)
        value, values, factors = _prologue(
            operands, results, noise, None, tile, CODE, VECTOR, False
        )
        if source.data is not None:
            value = tiles.read(source, tile, VECTOR)
        late, _ = CODE.epilogue(values, factors, (value - mean) * rstd)
        tiles.write_all(results, late, None, tile, VECTOR, CODE, False)


@triton.jit
def _statistic(statistics: View, tile: Tile, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(tiles.addresses(statistics, tile, 1) + FIELD, tile.present, 0.0)


@triton.jit
def _recomputed(
    values: tl.tuple,
    factors: tl.tensor,
    statistics: View,
    tile: Tile,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`normed` and `rstd`, or zeros if no gradient needs them."""
    normed, rstd = tl.zeros([], tl.float32), tl.zeros([], tl.float32)
    if CODE.reads_normed:
        normed, rstd = CODE.recompute(values, factors), _statistic(statistics, tile, 0)
        if VARIANT.centered:
            normed -= _statistic(statistics, tile, 1)
        normed *= rstd
    return tiles.spread(normed, tile), rstd


@triton.jit
def _row_sums(
    operands: tl.tuple,
    grads: tl.tuple,
    statistics: View,
    noise: Noise,
    group: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    reach: tl.tensor,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """A row's sums of `g` and `g * normed`."""
    BLOCK: tl.constexpr = VARIANT.summing_block
    VECTOR: tl.constexpr = VARIANT.vector
    STAGES: tl.constexpr = VARIANT.summing_stages
    plain, weighted = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    last = (reach - 1) // BLOCK
    for block in tl.range(0, last + 1, num_stages=STAGES):
        left = (last - block if VARIANT.sums_leftwards else block) * BLOCK
        tile = _tile_at(group, row, left, rows, width, BLOCK, VARIANT)
        values = tiles.read_all(operands, None, tile, VECTOR, True)
        upstream = tiles.read_all(grads, None, tile, VECTOR, True)
        values = tiles.read_all(operands, values, tile, VECTOR, False)
        factors = tiles.noise_factors(noise, tiles.seed_of(noise), tile, VECTOR)
        normed, _ = _recomputed(values, factors, statistics, tile, CODE, VARIANT)
        grad, _ = CODE.epilogue_grads(values, factors, normed, upstream, False)
        plain = tl.where(tile.in_row, plain + grad, plain)
        weighted = tl.where(tile.in_row, weighted + grad * normed, weighted)
    return _two_sums(plain, weighted, VARIANT.centered)


@triton.jit
def _tile_grads(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    seed: tl.tensor,
    fixed: tl.tuple,
    row_sums: tl.tuple,
    sums: tl.tuple,
    tile: Tile,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> tl.tuple:
    """Store a tile's gradients, or add them to `sums`. `row_sums` is None if it has whole rows."""
    VECTOR: tl.constexpr = VARIANT.vector
    values = tiles.read_all(operands, fixed, tile, VECTOR, True)
    upstream = tiles.read_all(grads, None, tile, VECTOR, True)
    if fixed is None:
        values = tiles.read_all(operands, values, tile, VECTOR, False)
    factors = tiles.noise_factors(noise, seed, tile, VECTOR)
    normed, rstd = _recomputed(values, factors, statistics, tile, CODE, VARIANT)
    grad, early = CODE.epilogue_grads(values, factors, normed, upstream, False)
    sums = tiles.write_all(results, early, sums, tile, VECTOR, CODE, True)
    if CODE.needs_dz:
        grad = tiles.spread(grad, tile)
        if row_sums is None:
            terms = tl.where(tile.in_row, grad, 0.0), tl.where(tile.in_row, grad * normed, 0.0)
            plain, weighted = _two_sums(terms[0], terms[1], VARIANT.centered)
        else:
            plain, weighted = row_sums
        if VARIANT.eps_mode != "root":
            weighted *= _statistic(statistics, tile, 2 if VARIANT.centered else 1)
        # Subtract in torch's order. If `plain` came first, it would form one fma with the
        # product in `grad`, and a row of one element would get a rounding error in place of 0.
        grad -= normed * (weighted * (1.0 / tile.width))
        if VARIANT.centered:
            grad -= plain * (1.0 / tile.width)
        # What only the prologue's derivative reads comes late, to spare registers.
        if VARIANT.stages == 1:
            upstream = tiles.read_all(grads, None, tile, VECTOR, True)
        factors = tiles.noise_factors(noise, seed, tile, VECTOR)
        late = CODE.prologue_grads(values, factors, normed, upstream, False, grad * rstd)
        sums = tiles.write_all(results, late, sums, tile, VECTOR, CODE, False)
    return sums


@triton.jit(do_not_specialize=[*VARYING, "row_sums"])
def input_grad(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    row_sums: View,
    rows: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Backward. A program walks down one block of columns, and sums broadcast operands' gradients.

    Where a row is several blocks, `wide_input_grad` has left `row_sums`.
    """
    ROWS: tl.constexpr = VARIANT.rows
    BLOCK: tl.constexpr = VARIANT.block
    VECTOR: tl.constexpr = VARIANT.vector
    width, reach = _width_and_reach(width, VARIANT)
    if VARIANT.eighths is None:
        walker, left = tiles.walker_and_left(reach - VARIANT.skipped, BLOCK)
        left += VARIANT.skipped
    else:
        walker, left = tl.program_id(0), 0
        _promise_reach(reach, VARIANT.eighths, BLOCK)
    group, split = _group_and_split(walker, sizes, splits, GROUPED)
    start = _tile_at(group, split, left, rows, width, BLOCK, VARIANT)
    fixed, seed = tiles.read_all(operands, None, start, VECTOR, False), tiles.seed_of(noise)
    sums = tiles.no_sums(results, ROWS, BLOCK)
    for index in tl.range(split, (rows - 1) // ROWS + 1, splits, num_stages=VARIANT.stages):
        tile = _tile_at(group, index, left, rows, width, BLOCK, VARIANT)
        if VARIANT.prefetches:
            if VARIANT.eighths is None:  # no sum keeps the warps in step, and they share sectors
                tl.debug_barrier()
            _prefetch_next(operands, tile, rows, splits)
            _prefetch_next(grads, tile, rows, splits)
        if row_sums.data is None:
            known = None
        else:
            known = _statistic(row_sums, tile, 0), _statistic(row_sums, tile, 1)
        # fmt: off
        sums = _tile_grads(operands, grads, results, statistics, noise, seed, fixed, known, sums,
                           tile, CODE, VARIANT)
        # fmt: on
    tiles.write_sums(results, sums, walker, width - VARIANT.skipped, start, VECTOR)


@triton.jit(do_not_specialize=[*VARYING, "row_sums"])
def wide_input_grad(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    row_sums: View,
    rows: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
    GROUPED: tl.constexpr,
) -> None:
    """Backward for rows of several blocks. It sums a row, and reads it again from the cache.

    It serves the first `VARIANT.held` blocks, whose broadcast operands' sums fill its registers.
    If there are more, it leaves `row_sums` for `input_grad`.
    """
    BLOCK: tl.constexpr = VARIANT.block
    VECTOR: tl.constexpr = VARIANT.vector
    HELD: tl.constexpr = VARIANT.held
    width, reach = _width_and_reach(width, VARIANT)
    tl.assume(reach > (HELD - 1) * BLOCK)  # so that only the last block has masks
    end = width if row_sums.data is None else VARIANT.served
    group, split = _group_and_split(tl.program_id(0), sizes, splits, GROUPED)
    seed = tiles.seed_of(noise)
    sums: tl.tuple = ()
    for _ in tl.static_range(HELD):
        sums += (tiles.no_sums(results, 1, BLOCK),)
    # Each block's addresses, if hoisted out of the loop, would take the registers of the sums.
    for row in tl.range(split, rows, splits, disable_licm=True):
        # fmt: off
        known = _row_sums(operands, grads, statistics, noise, group, row, rows, width, reach, CODE,
                          VARIANT)
        # fmt: on
        if row_sums.data is not None:
            at = tiles.addresses(row_sums, tiles.tile_at(group, row, 0, rows, width, 1, 8, 1), 1)
            tl.store(at, known[0])
            tl.store(at + 1, known[1])
        updated: tl.tuple = ()
        for block in tl.static_range(HELD):
            tile = _tile_at(group, row, block * BLOCK, rows, width, BLOCK, VARIANT, end)
            # fmt: off
            added = _tile_grads(operands, grads, results, statistics, noise, seed, None, known,
                                sums[block], tile, CODE, VARIANT)
            # fmt: on
            updated += (tiles.pinned_sums(results, added),)
        sums = updated
    for part in tl.static_range(HELD):
        start = _tile_at(group, split, part * BLOCK, rows, width, BLOCK, VARIANT, end)
        tiles.write_sums(results, sums[part], tl.program_id(0), end, start, VECTOR)
