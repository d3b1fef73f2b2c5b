"""Forward. `normalize` holds whole rows in registers, and `normalize_wide` reads longer ones twice.

1. Load the operands, and run the formula's prologue. Store the outputs that it gives.
2. Take each row's mean and `rstd = 1 / sqrt(variance + eps)`, and keep both in `statistics`.
3. Run the epilogue on `normed = (value - mean) * rstd`, and store the other outputs.

RMSNorm leaves out the mean.
"""

import triton
import triton.language as tl

from fusedopt.nn.core import tiles
from fusedopt.nn.core.numerics import widen
from fusedopt.nn.core.tiles import VARYING, Noise, Tile, View
from fusedopt.nn.row_norm.kernels import flat
from fusedopt.nn.row_norm.kernels.rows import (
    by_element,
    group_and_split,
    prefetch_next,
    promise_reach,
    row_sum,
    rows_of,
    tile_of,
    two_sums,
    width_and_reach,
)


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
    share = 1.0 / rows_of(tile).width
    value, values, factors = _prologue(operands, results, noise, fixed, tile, CODE, VECTOR)
    mean = 0.0
    if VARIANT.centered:
        mean = row_sum(value, tile) * share
        value = tl.where(tile.in_row, value - by_element(mean, tile), 0.0)
        # Remove the mean's rounding error too, or a constant row would give that error times rstd.
        error, squares = two_sums(value, value * value, tile, True)
        error *= share
        variance = squares * share - error * error
        variance = tl.where(variance < 0, 0.0, variance)
        value, mean = value - by_element(error, tile), mean + error
    else:
        variance = row_sum(value * value, tile) * share
    rstd = _rstd(statistics, mean, variance, eps, rows_of(tile), VARIANT)
    if fixed is None:  # only now, to spare registers
        values = tiles.read_all(operands, values, tile, VECTOR, False)
    if packed is not None:
        given: tl.tuple = ()
        for i in tl.static_range(len(values)):
            given += (widen(packed) if i == VARIANT.packed else values[i],)
        values = given
    late, _ = CODE.epilogue(values, factors, value * by_element(rstd, tile))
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
    width, reach = width_and_reach(width, VARIANT)
    promise_reach(reach, VARIANT.eighths, BLOCK)
    group, split = group_and_split(tl.program_id(0), sizes, splits, GROUPED)
    start = tile_of(group, split, 0, rows, width, BLOCK, VARIANT)
    if VARIANT.stages == 0:
        _normalize_tile(operands, results, statistics, noise, None, eps, start, CODE, VARIANT)
    elif VARIANT.packed is not None:
        packed = tiles.read_columns(operands[VARIANT.packed], start, VECTOR)
        # Hoisted out of the loop, the other weights and this one's fp32 values would spill.
        for row in tl.range(split, rows, splits, disable_licm=True):
            tile = tile_of(group, row, 0, rows, width, BLOCK, VARIANT)
            _normalize_tile(
                operands, results, statistics, noise, None, eps, tile, CODE, VARIANT, packed
            )
    else:
        fixed = tiles.read_all(operands, None, start, VECTOR, False)
        for index in tl.range(split, (rows - 1) // ROWS + 1, splits, num_stages=VARIANT.stages):
            tile = tile_of(group, index, 0, rows, width, BLOCK, VARIANT)
            if VARIANT.prefetches:
                prefetch_next(operands, tile, rows, splits)
            _normalize_tile(operands, results, statistics, noise, fixed, eps, tile, CODE, VARIANT)


@triton.jit(do_not_specialize=[*VARYING, "step"])
def normalize_flat(
    operands: tl.tuple,
    results: tl.tuple,
    statistics: View,
    noise: Noise,
    rows: tl.tensor,
    step: tl.tensor,
    splits: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    CODE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    """Forward for every `splits`-th tile of flat runs, which have `step` rows each."""
    split, whole, left_over = flat.walk(rows, VARIANT.runs * step, splits)
    fixed = flat.read_weights(operands, flat.tile_at(0, step, width, VARIANT))
    for index in tl.range(split, whole, splits, num_stages=VARIANT.stages):
        tile = flat.tile_at(index, step, width, VARIANT)
        _normalize_tile(operands, results, statistics, noise, fixed, eps, tile, CODE, VARIANT)
    if left_over > 0:
        last = flat.tile_at(whole, step, width, VARIANT, left_over)
        _normalize_tile(operands, results, statistics, noise, fixed, eps, last, CODE, VARIANT)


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
    width, reach = width_and_reach(width, VARIANT)
    group, row = group_and_split(tl.program_id(0), sizes, splits, GROUPED)
    blocks = tl.cdiv(reach, BLOCK)
    first = tile_of(group, row, 0, rows, width, BLOCK, VARIANT)
    means, squares = tl.zeros([1, BLOCK], tl.float32), tl.zeros([1, BLOCK], tl.float32)
    for block in tl.range(blocks, num_stages=STAGES):
        tile = tile_of(group, row, block * BLOCK, rows, width, BLOCK, VARIANT)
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
    last = tile_of(group, row, (blocks - 1) * BLOCK, rows, width, BLOCK, VARIANT)
    mean = 0.0
    if VARIANT.centered:
        counts = tl.where(last.in_row, blocks, blocks - 1)
        if VARIANT.shifted:  # its ends may leave lanes out of the first block and the last two
            before = tile_of(group, row, (blocks - 2) * BLOCK, rows, width, BLOCK, VARIANT)
            counts += first.in_row.to(tl.int32) + before.in_row.to(tl.int32) - 2
        mean = tl.sum(means * counts) / width
        mean += tl.sum((means - mean) * counts) / width
        squares += (means - mean) * (means - mean) * counts
    rstd = _rstd(statistics, mean, tl.sum(squares) / width, eps, last, VARIANT)
    tl.debug_barrier()  # a thread may read back a part of `source` that another one wrote
    for block in tl.range(blocks, num_stages=STAGES):
        left = (blocks - 1 - block) * BLOCK  # last first: that one is still in cache
        tile = tile_of(group, row, left, rows, width, BLOCK, VARIANT)
        value, values, factors = _prologue(
            operands, results, noise, None, tile, CODE, VECTOR, False
        )
        if source.data is not None:
            value = tiles.read(source, tile, VECTOR)
        late, _ = CODE.epilogue(values, factors, (value - mean) * rstd)
        tiles.write_all(results, late, None, tile, VECTOR, CODE, False)
