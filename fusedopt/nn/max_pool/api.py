"""Channels-last max pooling that keeps a byte for each output, where torch keeps an int64."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedopt.nn.core.autograd import Retrace
from fusedopt.nn.core.layouts import suggests_channels_last
from fusedopt.nn.core.operator import FLOATS, Operator, torch_is_quicker

# Below this torch's kernels finish before the host, at 30 us a call, has issued the next. They move
# 11 bytes for each 16-bit element, both ways together, and are taken to reach a third of an H100's
# memory limit, as its LayerNorm was measured to.
SMALL_POOL = 2**21
LARGEST_WINDOW = 5  # the kernels unroll a window, and a stride


class MaxPoolOptions(NamedTuple):
    window: int
    stride: int
    padding: int


class _MaxPool(Operator):
    name = "max_pool"
    host = "fusedopt.nn.max_pool.launch"
    options = MaxPoolOptions
    inputs = "Tensor x"
    inductor_matches = True

    def reference(self, options: MaxPoolOptions, *inputs: Any) -> tuple[Tensor]:
        return (F.max_pool2d(inputs[0], *options),)

    def accepts(self, options: MaxPoolOptions, *inputs: Any) -> bool:
        (x,), (window, stride, padding) = inputs, options
        return (
            x.dim() == 4
            and x.dtype in FLOATS
            and suggests_channels_last(x.shape, x.stride())
            and 0 < window <= LARGEST_WINDOW
            and 0 <= 2 * padding <= window
            and 0 < stride <= LARGEST_WINDOW
            and x.shape[2] + 2 * padding >= window
            and x.shape[3] + 2 * padding >= window
            and x.shape[0] * (x.shape[2] + 1) * (x.shape[3] + 1) < 2**30  # pixels are int32
        )

    def retrace(self, options: MaxPoolOptions, call: Retrace) -> tuple[Tensor]:
        """The input was not saved, but the winners' places in their windows were."""
        x, winners = call.inputs[0], call.saved[0].long()
        top, left = (
            torch.arange(size, device=x.device) * options.stride - options.padding
            for size in winners.shape[2:]
        )
        rows, columns = top[:, None] + winners // options.window, left + winners % options.window
        return (x.flatten(2).gather(2, (rows * x.shape[3] + columns).flatten(2)).view_as(winners),)


MAX_POOL = _MaxPool()


def serves(pool: nn.MaxPool2d, x: Tensor) -> bool:
    """Whether the kernels know this module's options, and the input is large enough to gain."""
    return (
        not torch_is_quicker(x, SMALL_POOL)
        and type(pool.kernel_size) is type(pool.stride) is type(pool.padding) is int
        and pool.dilation == 1
        and not (pool.ceil_mode or pool.return_indices)
    )


def max_pool(pool: Any, x: Tensor) -> Tensor:
    """`pool(x)`, for a module and an input that `serves` has accepted."""
    return MAX_POOL(MaxPoolOptions(pool.kernel_size, pool.stride, pool.padding), x)[0]
