"""The rotary embedding's kernel. A row is one head at one position, and rows are dense."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import load, store
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div, next_power_of_2
from fusedopt.runtime.replay.record import Forward

PAIRS = 1024  # for each program. Reasoned, not measured: one 16-byte access a thread to each half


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


def _launch(run: Run, x: Spec, cos: Spec, sin: Spec, out: Spec, backward: bool) -> None:
    heads, width = x.shape[1], x.shape[3]
    lanes, rows = next_power_of_2(width // 2), x.numel() // width
    run.launch(
        rotate,
        ceil_div(rows, PAIRS // lanes),
        *(x, cos, sin, out, rows, cos.numel() // width),
        HEADS=heads,
        HALF=width // 2,
        LANES=lanes,
        ROWS=PAIRS // lanes,
        BACKWARD=backward,
    )


def forward(run: Run, options: Any, x: Spec, cos: Spec, sin: Spec) -> Forward:
    cos, sin = run.contiguous(cos), run.contiguous(sin)
    out = run.empty(x.shape, options.out_dtype, x.strides)
    if not run.shapes_only:
        _launch(run, x, cos, sin, out, False)
    return Forward((out,), (cos, sin))


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> tuple[Spec, ...]:
    x, (cos, sin), (grad,) = inputs[0], saved, grads
    if grad is None:
        return ()
    x_grad = run.empty(x.shape, x.dtype, x.strides)
    if not run.shapes_only:
        _launch(run, grad, cos, sin, x_grad, True)
    return (x_grad,)
