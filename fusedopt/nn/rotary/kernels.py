"""The rotary embedding's kernel.

The input lies in memory as `[batch, positions, heads, width]`, and a row is one head at one
position. Each program takes ROWS rows:

1. Load each row's two halves, `low` and `high`. Element i of one pairs with element i of the other.
2. Load the position's `cos` and `sin`, from a table for each sample or one for the whole batch.
3. Store `low * cos - high * sin` and `high * cos + low * sin`.

The map is linear, so backward applies its transpose to the gradient and needs no saved input.
"""

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import load, store


@triton.jit(do_not_specialize=["rows", "table_rows"])
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    table_rows: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    inside = (row < rows) & (lane < HALF)
    at = row * (2 * HALF) + lane
    angle = (row // HEADS % table_rows) * (2 * HALF) + lane
    low, high = load(x + at, inside), load(x + at + HALF, inside)
    low_sin, high_sin = load(sin + angle, inside), load(sin + angle + HALF, inside)
    if BACKWARD:  # the transpose of the rotation
        low_sin, high_sin = -high_sin, -low_sin
    store(out + at, low * load(cos + angle, inside) - high * low_sin, inside)
    store(out + at + HALF, high * load(cos + angle + HALF, inside) + low * high_sin, inside)
