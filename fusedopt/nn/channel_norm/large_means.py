"""Keeps the digits that torch's CPU kernels lose where a mean is far from zero.

On a CPU, a batch norm adds whole columns in fp32 unless its maps are contiguous. A group norm's
backward subtracts the mean after summing, and in channels-last so does its forward. Centring the
input cures all three, but costs two passes and a second saved tensor. So the kernel runs first, and
the statistics that it returns say whether to centre and run again.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.channel_norm.norm import ChannelNorm, is_channels_last
from fusedopt.nn.channel_norm.torch_calls import (
    at_least_fp32,
    by_torch,
    group_norm_in_fp32,
    with_safe_strides,
)
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.runtime.replay.plan import channels_last_strides

# Standard deviations between a mean and zero. Up to here torch's CPU kernels lose about one digit.
FAR = 8
# A channels-last group norm loses as much at 3 deviations, for maps of 64 x 64. Its error grows
# with the square of the mean times the map's size, so larger maps are allowed less.
FAR_IN_CHANNELS_LAST_GROUPS, AT_POSITIONS = 3, 64 * 64


def may_lose_digits(norm: ChannelNorm, x: Tensor) -> bool:
    """Whether torch would take this input's statistics with one of those kernels."""
    if type(x) not in PLAIN_TYPES or not x.is_cpu or not norm.use_input_stats:
        return False
    if norm.kind == "batch":
        return not (x.is_contiguous() and math.prod(x.shape[2:]) > 1)
    return norm.kind == "group"


def normalize(norm: ChannelNorm, x: Tensor) -> Tensor:
    """A well-formed batch or group norm of an input that `may_lose_digits`."""
    is_group = norm.kind == "group"
    if not (torch.compiler.is_compiling() or torch_autograd.intercepted()):
        y = _group_norm_if_near(norm, x) if is_group else _batch_norm_if_near(norm, x)
        if y is not None:
            return y
    return _centred_group_norm(norm, x) if is_group else _centred_batch_norm(norm, x)


def _is_near(mean: Tensor, rstd: Tensor, far: float) -> bool:
    """False if there is a NaN, which could hide another statistic's large mean."""
    lowest, highest = torch.aminmax(mean.data * rstd.data)
    return -far <= lowest.item() and highest.item() <= far


def _group_norm_if_near(norm: ChannelNorm, x: Tensor) -> Tensor | None:
    shape = x.shape
    positions, far = math.prod(shape[2:]), float(FAR)
    if not is_channels_last(x):
        x = x.contiguous()
    elif _is_plainly_channels_last(x):
        far = FAR_IN_CHANNELS_LAST_GROUPS * math.sqrt(min(AT_POSITIONS / positions, 1))
    else:
        return None
    sizes = shape[0], shape[1], positions, norm.groups
    y, mean, rstd = torch.native_group_norm(x, norm.weight, norm.bias, *sizes, norm.eps)
    return y if _is_near(mean, rstd, far) else None


def _is_plainly_channels_last(x: Tensor) -> bool:
    """With other strides or ranks, torch's kernel could take it for either layout."""
    if x.dim() == 4:  # the usual rank, spelled out because this runs on every call
        _, channels, height, width = x.shape
        return x.stride() == (height * width * channels, 1, width * channels, channels)
    return x.dim() <= 5 and x.stride() == channels_last_strides(x.shape)


def _batch_norm_if_near(norm: ChannelNorm, x: Tensor) -> Tensor | None:
    """If it gives None, the buffers are as they were."""
    running = norm.running_mean, norm.running_var
    before = [(buffer, buffer.clone()) for buffer in running if buffer is not None]
    arguments = norm.weight, norm.bias, *running, True, norm.momentum, norm.eps
    y, mean, rstd = with_safe_strides("batch", torch.native_batch_norm, x, *arguments)
    if _is_near(mean, rstd, FAR):
        return y
    for buffer, old in before:
        buffer.data.copy_(old)  # earlier calls have saved it, so its version must stay
    return None


def _centred_batch_norm(norm: ChannelNorm, x: Tensor) -> Tensor:
    """Of `x` less each channel's mean, which changes nothing but the running mean."""
    running_mean, running_var = norm.running_mean, norm.running_var
    means = at_least_fp32(x.detach()).mean((0, *range(2, x.dim())), keepdim=True)
    if running_mean is not None and running_var is not None:
        norm = norm._replace(running_mean=running_mean.clone())
        # A batch of two means updates the buffer under any transform, and leaves its version.
        pair = means.view(1, -1).expand(2, -1).to(running_mean.dtype)
        F.batch_norm(pair, running_mean, running_var.clone(), None, None, True, norm.momentum)
    return by_torch(norm, x - means.to(x.dtype))


def _centred_group_norm(norm: ChannelNorm, x: Tensor) -> Tensor:
    """Of `x` less each group's mean, which changes neither the result nor its gradients."""
    wide = at_least_fp32(x)
    means = wide.detach()
    means = means.mean(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else means
    grouped = means.unflatten(1, (norm.groups, -1))
    centred = wide - grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)
    return group_norm_in_fp32(norm, centred).to(x.dtype)
