"""Host functions of the pointwise family."""

from collections.abc import Sequence
from typing import Any

from fusedopt.nn.core.layouts import sum_strides
from fusedopt.nn.core.masks import dropout_of
from fusedopt.nn.pointwise import kernels
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div, promoted
from fusedopt.runtime.replay.record import Forward

# Two 16-byte accesses to each 16-bit tensor for each of 128 threads. Reasoned, not measured: one
# access a thread already saturates memory in a plain copy, and two leave room for Philox.
BLOCK = 2048


def _gap(tensor: Spec | None, width: int) -> int | None:
    """The elements between one row and the next, if rows are contiguous and evenly spaced."""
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


def _launch(
    run: Run, like: Spec, activation: str | None, p: float, tensors: kernels.Tensors
) -> None:
    width = like.shape[-1] if like.shape else 1
    gaps = _gap(tensors.x, width), _gap(tensors.up, width)
    dropout, count = dropout_of(p), like.numel()
    run.launch(
        kernels.pointwise,
        ceil_div(count, BLOCK),
        *(tensors, count, width if any(gaps) else None, *gaps),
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
        tensors = kernels.Tensors(x, up, residual, None, out, None, run.seed)
        _launch(run, out, options.activation, options.p, tensors)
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
        tensors = kernels.Tensors(x, up, None, grad, x_grad, up_grad, run.seed)
        _launch(run, grad, options.activation, options.p, tensors)
    return x_grad, up_grad, grad  # autograd casts the last to the residual's type
