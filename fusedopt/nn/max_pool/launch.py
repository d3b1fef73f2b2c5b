"""Host functions of max pooling."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedopt.nn.max_pool import kernels
from fusedopt.runtime.replay.plan import (
    Run,
    Shape,
    Spec,
    ceil_div,
    channels_last_strides,
    next_power_of_2,
)
from fusedopt.runtime.replay.record import Forward

# One 16-byte access a thread to each place in the window, all in flight. By estimates for an H100,
# half the tile is 7% slower forward, and twice the tile is no quicker. More lanes are wasted where
# they do not divide the channels, and fewer fill no cache line.
TILE, MOST_LANES = 1024, 64


def _launch(
    run: Run,
    kernel: Any,
    options: Any,
    sides: Sequence[int],
    x_shape: Shape,
    out_shape: Shape,
    *tensors: Any,
) -> None:
    """Launch either kernel over the pixels or cells, of which an image has these `sides`."""
    batch, channels = x_shape[:2]
    pixels, lanes = batch * sides[0] * sides[1], min(MOST_LANES, next_power_of_2(channels))
    run.launch(
        kernel,
        ceil_div(pixels, TILE // lanes) * ceil_div(channels, lanes),
        *(*tensors, pixels, channels, *x_shape[2:], *out_shape[2:]),
        WINDOW=options.window,
        STRIDE=options.stride,
        PADDING=options.padding,
        LANES=lanes,
        PIXELS=TILE // lanes,
    )


def forward(run: Run, options: Any, x: Spec) -> Forward:
    sides = (
        (side + 2 * options.padding - options.window) // options.stride + 1 for side in x.shape[2:]
    )
    shape = (*x.shape[:2], *sides)
    out = run.empty(shape, x.dtype, channels_last_strides(shape))
    winners = run.empty(shape, torch.uint8, out.strides) if run.needs_backward else None
    if not run.shapes_only:
        x = run.with_strides(x, channels_last_strides(x.shape))
        _launch(run, kernels.pool, options, shape[2:], x.shape, shape, x, out, winners)
    return Forward((out,), (winners,))


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> tuple[Spec, ...]:
    (x,), (winners,), (grad,) = inputs, saved, grads
    if grad is None:
        return ()
    x_grad = run.empty(x.shape, x.dtype, channels_last_strides(x.shape))
    if not run.shapes_only:
        _, stride, padding = options
        cells = [ceil_div(side + padding, stride) - padding // stride for side in x.shape[2:]]
        _launch(run, kernels.unpool, options, cells, x.shape, grad.shape, grad, x_grad, winners)
    return (x_grad,)
