"""The pointwise kernels, which compute any formula that has no norm.

Forward and backward are one kernel, and the code says which it is. For a tile:

1. Load the operands, or in backward what was saved, and draw the dropout mask from the seed.
2. Call the formula's generated code, for the outputs or for the operands' gradients.
3. Store each result. The gradient of a broadcast operand is summed instead, as `tiles.py` says.
4. Where backward needs only a side of a kink, as after ReLU, forward stores that in `bits`.

`pointwise` serves dense tensors of one layout, as flat arrays. `pointwise_tiles` serves broadcast
operands and rows with gaps: each of its programs walks down one block of columns.
"""

import triton
import triton.language as tl

from fusedopt.nn.core import tiles
from fusedopt.nn.core.masks import pack, unpack
from fusedopt.nn.core.tiles import VARYING, Noise, Tile, View


@triton.jit
def _bytes(bits: View, tile: Tile, VECTOR: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Where a tile's bits are, eight to a byte, and which of those bytes exist."""
    first, starts = tiles.row_starts(bits, tile, VECTOR)
    byte = tl.arange(0, tile.column.shape[1] // 8)[None, :]
    inside = tile.left + 8 * byte < tile.width
    if tile.present is not None:
        inside = inside & tile.present
    elif tile.inside is not None:  # the end of a flat array
        inside = 8 * byte < tl.sum(tile.inside.to(tl.int32))
    return bits.data + ((first + tile.left) >> 3) + ((starts >> 3)[:, None] + byte), inside


@triton.jit
def _compute(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    noise: Noise,
    bits: View,
    fixed: tl.tuple,
    seed: tl.tensor,
    sums: tl.tuple,
    tile: Tile,
    VECTOR: tl.constexpr,
    CODE: tl.constexpr,
) -> tl.tuple:
    """One tile. `fixed` has the operands that are the same for every row."""
    values = tiles.read_all(operands, fixed, tile, VECTOR, True)
    if not CODE.is_backward:
        found, bit = CODE.epilogue(values, tiles.noise_factors(noise, seed, tile, VECTOR), 0.0)
        if bits.data is not None:
            at, inside = _bytes(bits, tile, VECTOR)
            tl.store(at, pack(tiles.spread(bit, tile)), inside)
    else:
        upstream = tiles.read_all(grads, None, tile, VECTOR, True)
        factors = tiles.noise_factors(noise, seed, tile, VECTOR)
        bit = False
        if bits.data is not None:
            at, inside = _bytes(bits, tile, VECTOR)
            bit = unpack(tl.load(at, inside).to(tl.int32))
        _, found = CODE.epilogue_grads(values, factors, 0.0, upstream, bit)
    return tiles.write_all(results, found, sums, tile, VECTOR, CODE, None)


@triton.jit
def _run(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    noise: Noise,
    bits: View,
    first: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    CODE: tl.constexpr,
) -> None:
    """Elements `first + lane` of flat arrays, as the one row of a tile."""
    BLOCK: tl.constexpr = lane.shape[1]
    zero, width = tl.zeros([], tl.int32), tl.full([], BLOCK, tl.int32)
    tile = Tile(
        (zero,), first // BLOCK, tl.arange(0, 1), None, zero, lane, inside, inside, width, (), ()
    )
    fixed = tiles.read_all(operands, None, tile, 8, False)
    _compute(
        operands, grads, results, noise, bits, fixed, tiles.seed_of(noise), None, tile, 8, CODE
    )


@triton.jit(do_not_specialize=[*VARYING, "count"])
def pointwise(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    noise: Noise,
    bits: View,
    count: tl.tensor,
    CODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """BLOCK consecutive elements for each program."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    # Only the last block has a mask, so the others get vector accesses whatever the count is.
    if first + BLOCK <= count:
        _run(operands, grads, results, noise, bits, first, tl.arange(0, BLOCK)[None, :], None, CODE)
    else:
        # A quarter at a time. The scalar accesses of a whole masked block would double the
        # registers of every program.
        piece, left = tl.arange(0, BLOCK // 4)[None, :], (count - first).to(tl.int32)
        for done in range(0, left, BLOCK // 4):
            _run(
                operands,
                grads,
                results,
                noise,
                bits,
                first + done,
                piece,
                done + piece < left,
                CODE,
            )


@triton.jit(do_not_specialize=VARYING)
def pointwise_tiles(
    operands: tl.tuple,
    grads: tl.tuple,
    results: tl.tuple,
    noise: Noise,
    bits: View,
    rows: tl.tensor,
    sizes: tl.tuple,
    splits: tl.tensor,
    width: tl.tensor,
    CODE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    VECTOR: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Every `splits`-th tile of one group and one block of columns for each program."""
    width = width // VECTOR * VECTOR  # all that is compiled in, since the width may be a length
    walker, left = tiles.walker_and_left(width, BLOCK)
    group, split = tiles.group_indices(walker // splits, sizes), walker % splits
    start = tiles.tile_at(group, split, left, rows, width, ROWS, BLOCK, VECTOR)
    fixed, seed = tiles.read_all(operands, None, start, VECTOR, False), tiles.seed_of(noise)
    if STAGES is None:  # nothing is summed over rows, so there is a program for each tile
        _compute(operands, grads, results, noise, bits, fixed, seed, None, start, VECTOR, CODE)
    else:
        sums = tiles.no_sums(results, ROWS, BLOCK)
        for index in tl.range(split, (rows - 1) // ROWS + 1, splits, num_stages=STAGES):
            tile = tiles.tile_at(group, index, left, rows, width, ROWS, BLOCK, VECTOR)
            sums = _compute(
                operands, grads, results, noise, bits, fixed, seed, sums, tile, VECTOR, CODE
            )
        tiles.write_sums(results, sums, walker, width, start, VECTOR)
