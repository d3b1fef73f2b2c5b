"""The elementwise family: `residual + dropout(activation(x)) * up`, where each part is optional.

Outputs are dense and addressed flat. `x` and `up` may be rows with gaps between them, as the
halves of one projection are.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fusedopt.nn.core.layouts import sum_strides
from fusedopt.nn.core.masks import drop, dropout_of, keep_runs
from fusedopt.nn.core.numerics import activate, activation_grad, load, store
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div, promoted
from fusedopt.runtime.replay.record import Forward

# Two 16-byte accesses to each 16-bit tensor for each of 128 threads. Reasoned, not measured: one
# access a thread already saturates memory in a plain copy, and two leave room for Philox.
BLOCK = 2048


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
    x: tl.tensor,
    up: tl.tensor,
    residual: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    up_grad: tl.tensor,
    seed: tl.tensor,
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
def elementwise(
    x: tl.tensor,
    up: tl.tensor,
    residual: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    up_grad: tl.tensor,
    seed: tl.tensor,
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
        _block(x, up, residual, grad, out, up_grad, seed, first, lane, None,
               width, x_gap, up_gap, threshold, scale, ACTIVATION, FINE, VECTOR)
    else:
        # In pieces: whole, its scalar accesses would double the registers of every program.
        piece = tl.arange(0, BLOCK // 4)[None, :]
        left = (count - first).to(tl.int32)
        for done in range(0, left, BLOCK // 4):
            _block(x, up, residual, grad, out, up_grad, seed, first + done, piece,
                   done + piece < left, width, x_gap, up_gap, threshold, scale,
                   ACTIVATION, FINE, VECTOR)
    # fmt: on


def _gap(tensor: Spec | None, width: int) -> int | None:
    """The distance between rows, if the tensor is evenly spaced contiguous rows with gaps."""
    if tensor is None or not 1 < width < 2**30 or tensor.strides[-1] != 1:
        return None
    outer = [(n, step) for n, step in zip(tensor.shape[:-1], tensor.strides, strict=False) if n > 1]
    for (_, step), (size, inner) in zip(outer, outer[1:], strict=False):  # noqa: RUF007
        if step != size * inner:
            return None
    return outer[-1][1] - width if outer and outer[-1][1] > width else None


def _readable(run: Run, tensor: Spec | None, like: Spec) -> Any:
    """An input in a layout that the kernel can read beside an output like `like`."""
    if tensor is None or run.shapes_only:
        return tensor
    in_rows = like.dim() > 1 and _gap(tensor, like.shape[-1]) and like.is_contiguous()
    return tensor if in_rows else run.with_strides(tensor, like.strides)


def _launch(run: Run, like: Spec, activation: str | None, p: float, *tensors: Spec | None) -> None:
    """`tensors` are the kernel's first six arguments."""
    width = like.shape[-1] if like.shape else 1
    gaps = _gap(tensors[0], width), _gap(tensors[1], width)
    dropout, count = dropout_of(p), like.numel()
    run.launch(
        elementwise,
        ceil_div(count, BLOCK),
        *(*tensors, run.seed, count, width if any(gaps) else None, *gaps),
        *(dropout.threshold, dropout.scale),
        ACTIVATION=activation,
        FINE=dropout.fine,
        VECTOR=min(8, width & -width) if any(gaps) else 1,
        BLOCK=BLOCK,
    )


def forward(run: Run, options: Any, x: Spec, up: Spec | None, residual: Spec | None) -> Forward:
    out = run.empty(x.shape, promoted(x, up, residual), sum_strides(x, residual))
    x, up = _readable(run, x, out), _readable(run, up, out)
    if not run.shapes_only:
        residual = residual and run.with_strides(residual, out.strides)
        _launch(run, out, options.activation, options.p, x, up, residual, None, out, None)
    return Forward((out,), (x if options.activation or up else None, up))


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> tuple[Spec | None, ...]:
    (x, up), (grad,) = saved, grads
    if grad is None:
        return ()
    x_grad, up_grad = (
        run.empty(spec.shape, spec.dtype, grad.strides) if spec and spec.needs_grad else None
        for spec in inputs[:2]
    )
    if (x_grad or up_grad) and not run.shapes_only:
        _launch(run, grad, options.activation, options.p, x, up, None, grad, x_grad, up_grad)
    return x_grad, up_grad, grad  # autograd casts the last to the residual's type


def noise(run: Run, like: Spec, p: float) -> Spec:
    """Dropout's factor for each element of a tensor: dropout of ones."""
    out = run.empty(like.shape, torch.float32, like.strides)
    _launch(run, out, None, p, None, None, None, None, out, None)
    return out
