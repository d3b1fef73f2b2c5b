"""A batch, group or instance norm as a value: all that torch's function takes but the input."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.nn.core import layouts


class ChannelNorm(NamedTuple):
    """The first five fields are part of a recorded call's key, and the others are its inputs."""

    kind: str  # "batch", "group" or "instance"
    groups: int  # for a group norm
    use_input_stats: bool
    cumulative: bool  # the momentum is 1 / num_batches_tracked
    eps: float
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    momentum: float = 0.0

    @staticmethod
    def batch(
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> "ChannelNorm":
        """From the arguments of `F.batch_norm`."""
        tensors = weight, bias, running_mean, running_var, None
        return ChannelNorm("batch", 0, bool(training), False, float(eps), *tensors, float(momentum))

    @staticmethod
    def instance(
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> "ChannelNorm":
        """From the arguments of `F.instance_norm`."""
        settings = "instance", 0, bool(use_input_stats), False, float(eps)
        return ChannelNorm(
            *settings, weight, bias, running_mean, running_var, None, float(momentum)
        )

    @staticmethod
    def group(
        num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
    ) -> "ChannelNorm":
        """From the arguments of `F.group_norm`."""
        return ChannelNorm("group", num_groups, True, False, float(eps), weight, bias)


def is_channels_last(x: Any) -> bool:
    """Whether channels are adjacent in memory and positions are not. It takes a spec too."""
    return x.dim() > 2 and not x.is_contiguous() and x.stride(1) == 1


def stays_channels_last(x: Tensor) -> bool:
    """Whether its other dimensions are in order too, so that a norm's result gets its layout."""
    return layouts.in_order(x, layouts.channels_last_order(x.dim()))


def is_well_formed(
    norm: ChannelNorm, shape: tuple[int, ...], dtype: torch.dtype, any_float: bool = False
) -> bool:
    """Whether this is an ordinary, valid norm of such an input. torch judges everything else.

    With `any_float`, as under autocast, a parameter's type need not suit the input's.
    """
    mean, variance = norm.running_mean, norm.running_var
    if len(shape) < 2 or not dtype.is_floating_point or not norm.eps > 0:
        return False
    channels = shape[1]
    for vector in (norm.weight, norm.bias, mean, variance):
        if vector is None:
            continue
        if vector.shape != (channels,):
            return False
        if vector.dtype != dtype:
            mixes = vector.is_floating_point() if any_float else vector.dtype == torch.float32
            if dtype == torch.float64 or not mixes:
                return False
    if mean is None or variance is None:
        if mean is not None or variance is not None or not norm.use_input_stats:
            return False
    elif mean.requires_grad or variance.requires_grad:
        return False
    if not norm.use_input_stats:
        return True
    if norm.kind == "group":
        return norm.groups > 0 and channels % norm.groups == 0 and math.prod(shape) > norm.groups
    return math.prod(shape[2:]) * (shape[0] if norm.kind == "batch" else 1) > 1
