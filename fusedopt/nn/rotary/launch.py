"""Host functions of the rotary embedding."""

from collections.abc import Sequence
from typing import Any

from fusedopt.nn.rotary import kernels
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div, next_power_of_2
from fusedopt.runtime.replay.record import Forward

PAIRS = 1024  # for each program. Reasoned, not measured: one 16-byte access a thread to each half


def _launch(run: Run, x: Spec, cos: Spec, sin: Spec, out: Spec, backward: bool) -> None:
    heads, width = x.shape[1], x.shape[3]
    lanes, rows = next_power_of_2(width // 2), x.numel() // width
    run.launch(
        kernels.rotate,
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
