"""Backward. `input_grad` holds rows in registers, and `wide_input_grad` reads longer ones twice.

1. Recompute `normed`. The epilogue's derivative gives its gradient `g`, and its own operands'.
2. The gradient of the norm's argument is `rstd * (g - mean(g) - normed * mean(g * normed))`.
3. The prologue's derivative turns that into its operands' gradients.

RMSNorm leaves out the mean and `mean(g)`.
"""

import triton
import triton.language as tl

from fusedopt.nn.core import tiles
from fusedopt.nn.core.tiles import VARYING, Noise, Tile, View
from fusedopt.nn.row_norm.kernels import flat
from fusedopt.nn.row_norm.kernels.rows import (
    by_element,
    group_and_split,
    prefetch_next,
    promise_reach,
    rows_of,
    tile_of,
    two_sums,
    width_and_reach,
)


@triton.jit
def _statistic(statistics: View, tile: Tile, FIELD: tl.constexpr) -> tl.tensor:
    rows = rows_of(tile)
    return tl.load(tiles.addresses(statistics, rows, 1) + FIELD, rows.present, 0.0)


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
        normed = CODE.recompute(values, factors)
        rstd = by_element(_statistic(statistics, tile, 0), tile)
        if VARIANT.centered:
            normed -= by_element(_statistic(statistics, tile, 1), tile)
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
        tile = tile_of(group, row, left, rows, width, BLOCK, VARIANT)
        values = tiles.read_all(operands, None, tile, VECTOR, True)
        upstream = tiles.read_all(grads, None, tile, VECTOR, True)
        values = tiles.read_all(operands, values, tile, VECTOR, False)
        factors = tiles.noise_factors(noise, tiles.seed_of(noise), tile, VECTOR)
        normed, _ = _recomputed(values, factors, statistics, tile, CODE, VARIANT)
        grad, _ = CODE.epilogue_grads(values, factors, normed, upstream, False)
        plain = tl.where(tile.in_row, plain + grad, plain)
        weighted = tl.where(tile.in_row, weighted + grad * normed, weighted)
    start = tile_of(group, row, 0, rows, width, BLOCK, VARIANT)
    return two_sums(plain, weighted, start, VARIANT.centered)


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
            plain, weighted = two_sums(terms[0], terms[1], tile, VARIANT.centered)
        else:
            plain, weighted = row_sums
        if VARIANT.eps_mode != "root":
            weighted *= _statistic(statistics, tile, 2 if VARIANT.centered else 1)
        share = 1.0 / rows_of(tile).width
        # Subtract in torch's order. If `plain` came first, it would form one fma with the
        # product in `grad`, and a row of one element would get a rounding error in place of 0.
        grad -= normed * by_element(weighted * share, tile)
        if VARIANT.centered:
            grad -= by_element(plain * share, tile)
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
    width, reach = width_and_reach(width, VARIANT)
    if VARIANT.eighths is None:
        walker, left = tiles.walker_and_left(reach - VARIANT.skipped, BLOCK)
        left += VARIANT.skipped
    else:
        walker, left = tl.program_id(0), 0
        promise_reach(reach, VARIANT.eighths, BLOCK)
    group, split = group_and_split(walker, sizes, splits, GROUPED)
    start = tile_of(group, split, left, rows, width, BLOCK, VARIANT)
    fixed, seed = tiles.read_all(operands, None, start, VECTOR, False), tiles.seed_of(noise)
    sums = tiles.no_sums(results, ROWS, BLOCK)
    for index in tl.range(split, (rows - 1) // ROWS + 1, splits, num_stages=VARIANT.stages):
        tile = tile_of(group, index, left, rows, width, BLOCK, VARIANT)
        if VARIANT.prefetches:
            if VARIANT.eighths is None:  # no sum keeps the warps in step, and they share sectors
                tl.debug_barrier()
            prefetch_next(operands, tile, rows, splits)
            prefetch_next(grads, tile, rows, splits)
        if row_sums.data is None:
            known = None
        else:
            known = _statistic(row_sums, tile, 0), _statistic(row_sums, tile, 1)
        # fmt: off
        sums = _tile_grads(operands, grads, results, statistics, noise, seed, fixed, known, sums,
                           tile, CODE, VARIANT)
        # fmt: on
    tiles.write_sums(results, sums, walker, width - VARIANT.skipped, start, VECTOR)


@triton.jit(do_not_specialize=[*VARYING, "step"])
def flat_input_grad(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    rows: tl.tensor,
    step: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Backward for every `splits`-th tile of flat runs, which have `step` rows each."""
    split, whole, left_over = flat.walk(rows, VARIANT.runs * step, splits)
    start = flat.tile_at(0, step, width, VARIANT)
    fixed, seed = flat.read_weights(operands, start), tiles.seed_of(noise)
    sums = tiles.no_sums(results, 1, VARIANT.run)
    # fmt: off
    for index in tl.range(split, whole, splits, num_stages=VARIANT.stages):
        tile = flat.tile_at(index, step, width, VARIANT)
        sums = _tile_grads(operands, grads, results, statistics, noise, seed, fixed, None, sums,
                           tile, CODE, VARIANT)
    if left_over > 0:
        last = flat.tile_at(whole, step, width, VARIANT, left_over)
        sums = _tile_grads(operands, grads, results, statistics, noise, seed, fixed, None, sums,
                           last, CODE, VARIANT)
    # fmt: on
    tiles.write_sums(results, flat.folded(sums, start), split, width, start.rows, VARIANT.vector)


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
    width, reach = width_and_reach(width, VARIANT)
    tl.assume(reach > (HELD - 1) * BLOCK)  # so that only the last block has masks
    end = width if row_sums.data is None else VARIANT.served
    group, split = group_and_split(tl.program_id(0), sizes, splits, GROUPED)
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
            tile = tile_of(group, row, block * BLOCK, rows, width, BLOCK, VARIANT, end)
            # fmt: off
            added = _tile_grads(operands, grads, results, statistics, noise, seed, None, known,
                                sums[block], tile, CODE, VARIANT)
            # fmt: on
            updated += (tiles.pinned_sums(results, added),)
        sums = updated
    for part in tl.static_range(HELD):
        start = tile_of(group, split, part * BLOCK, rows, width, BLOCK, VARIANT, end)
        tiles.write_sums(results, sums[part], tl.program_id(0), end, start, VECTOR)
