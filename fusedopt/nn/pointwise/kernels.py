"""The pointwise kernel: `residual + dropout(activation(x)) * up`, where each part is optional.

Forward and backward are one kernel. Each program takes BLOCK consecutive elements of the output:

1. Load `x`. It and `up` may be rows with gaps between them, as the halves of one projection are.
2. Start from `activation(x)` in forward, and from the output's gradient in backward.
3. In backward, store that gradient times `activation(x)`, which is the gradient of `up`.
4. Multiply by `up`, and by the dropout mask, which both directions draw from the same seed.
5. Add the residual in forward, or multiply by the activation's slope in backward. Store.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.masks import drop, keep_runs
from fusedopt.nn.core.numerics import activate, activation_grad, load, store


class Tensors(NamedTuple):
    """The kernel's pointers. Each is None where its part is absent."""

    x: tl.tensor
    up: tl.tensor
    residual: tl.tensor
    grad: tl.tensor  # of the output; giving it selects backward
    out: tl.tensor  # the output in forward, and the gradient of `x` in backward
    up_grad: tl.tensor
    seed: tl.tensor


@triton.jit
def _load_rows(
    pointer: tl.tensor,
    first: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    gap: tl.tensor,
    VECTOR: tl.constexpr,
) -> tl.tensor:
    """Elements `first + lane` of rows of `width` that lie `gap` apart, or of a flat array."""
    at = first + lane
    if gap is not None:
        # The one 64-bit division is shared by the block. VECTOR divides `width`, so each run of
        # that many elements lies in one row, and the compiler can see that it does.
        ahead = ((first % width).to(tl.int32) // VECTOR + lane // VECTOR) // (width // VECTOR)
        at += (first // width + ahead) * gap
    return load(pointer + at, inside)


@triton.jit
def _block(
    tensors: Tensors,
    first: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    x_gap: tl.tensor,
    up_gap: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Compute elements `first + lane`, where `inside` is true or None."""
    x, up, residual, grad, out, up_grad, seed = tensors
    at = first + lane
    if x is not None:
        value = _load_rows(x, first, lane, inside, width, x_gap, VECTOR)
    else:
        value = tl.full(lane.shape, 1.0, tl.float32)
    if grad is None:
        result = activate(value, ACTIVATION)
    else:
        result = load(grad + at, inside)
        if up_grad is not None:
            store(up_grad + at, result * activate(value, ACTIVATION), inside)
    if up is not None:
        result *= _load_rows(up, first, lane, inside, width, up_gap, VECTOR)
    if seed is not None:
        starts = first + tl.zeros([1], tl.int64)
        keep = keep_runs(tl.load(seed), starts, threshold, FINE, lane.shape[1], True)
        result = drop(result, keep, scale)
    if grad is not None:
        result = activation_grad(result, value, ACTIVATION)
    if residual is not None:
        result += load(residual + at, inside)
    if out is not None:
        store(out + at, result, inside)


@triton.jit(do_not_specialize=["count", "threshold"])
def pointwise(
    tensors: Tensors,
    count: tl.tensor,
    width: tl.tensor,
    x_gap: tl.tensor,
    up_gap: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Forward into `out`, or given `grad`, backward into `out` and `up_grad`."""
    first, lane = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)[None, :]
    # Only the last block has a mask, so the others get vector accesses whatever the count is.
    # fmt: off
    if first + BLOCK <= count:
        _block(tensors, first, lane, None,
               width, x_gap, up_gap, threshold, scale, ACTIVATION, FINE, VECTOR)
    else:
        # A quarter at a time. The scalar accesses of a whole masked block would double the
        # registers of every program.
        piece = tl.arange(0, BLOCK // 4)[None, :]
        left = (count - first).to(tl.int32)
        for done in range(0, left, BLOCK // 4):
            _block(tensors, first + done, piece,
                   done + piece < left, width, x_gap, up_gap, threshold, scale,
                   ACTIVATION, FINE, VECTOR)
    # fmt: on
