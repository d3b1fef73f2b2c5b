"""The channel norms in PyTorch: the CPU path, and the source of every error on bad input."""

import torch
from torch import Tensor

from fusedopt.nn.channel_norm import large_means
from fusedopt.nn.channel_norm.norm import (
    ChannelNorm,
    is_channels_last,
    is_well_formed,
    stays_channels_last,
)
from fusedopt.nn.channel_norm.torch_calls import by_torch, with_dense_parameters
from fusedopt.nn.core import references
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES

# On a CPU, the channels-last kernel's backward dies of a segmentation fault if the input needs no
# gradient.
GROUP_KERNEL_CRASHES = torch.__version__ < "2.14.1"
# Elements. Measured on a CPU: torch's instance norm starts with 15 us of reshaping that its group
# norm does not have, and from about here on a call's work hides that.
SMALL_INSTANCE_NORM = 2**15


def normalize(norm: ChannelNorm, x: Tensor) -> Tensor:
    """The norm of `x`, in its layout. If this raises, no buffer has changed."""
    norm, counter = with_dense_parameters(norm), norm.num_batches_tracked
    if counter is None:
        return _in_its_layout(norm, x)
    if norm.cumulative:
        norm = norm._replace(momentum=1 / (float(counter) + 1))
    # The count comes first, because a checkpoint ends its recomputation by raising from inside.
    counter.add_(1)
    try:
        return _in_its_layout(norm, x)
    except (RuntimeError, TypeError, ValueError):
        counter.sub_(1)
        raise


def _in_its_layout(norm: ChannelNorm, x: Tensor) -> Tensor:
    """torch keeps channels-last only for some norms, ranks and devices."""
    if not isinstance(x, Tensor):
        return by_torch(norm, x)
    if not is_channels_last(x) or (norm.kind == "batch" and x.dim() > 3):
        return _with_its_digits(norm, x)
    if not stays_channels_last(x):  # centring could make a group norm's input channels-last
        return _with_its_digits(norm, x.contiguous() if norm.kind == "group" else x)
    return _in_channels_last(norm, x) if _is_ordinary(norm, x) else by_torch(norm, x)


def _is_ordinary(norm: ChannelNorm, x: Tensor) -> bool:
    any_float = norm.kind == "group" and references.autocasting(x)
    return x.numel() > 0 and is_well_formed(norm, x.shape, x.dtype, any_float)


def _in_channels_last(norm: ChannelNorm, x: Tensor) -> Tensor:
    if norm.kind == "instance" and _has_no_buffers_on_a_cpu(norm, x):
        as_groups = _is_quicker_as_groups(norm, x)
        return _instances_as_groups(norm, x) if as_groups else _instances_as_columns(norm, x)
    if x.dim() == 3:  # torch's channels-last kernels start at rank 4
        return _in_channels_last(norm, x.unsqueeze(2)).squeeze(2)
    if not norm.use_input_stats:
        y = by_torch(norm._replace(kind="batch"), x)
    elif norm.kind != "batch" and (
        torch_autograd.transforming() or (GROUP_KERNEL_CRASHES and x.is_cpu)
    ):
        # torch's channels-last group norm may also refuse a transform.
        y = _with_its_digits(norm, x.contiguous())
    elif large_means.may_lose_digits(norm, x):
        y = large_means.normalize(norm, x)
    else:
        y = by_torch(norm, x)
    return y if y.stride(1) == 1 else _as_channels_last(y)


def _as_channels_last(y: Tensor) -> Tensor:
    """`memory_format` takes one call, but it knows only two ranks, and vmap refuses it."""
    if y.dim() == 4 and 1 not in y.shape and not torch_autograd.transforming():
        return y.contiguous(memory_format=torch.channels_last)
    return y.movedim(1, -1).contiguous().movedim(-1, 1)


def _has_no_buffers_on_a_cpu(norm: ChannelNorm, x: Tensor) -> bool:
    return type(x) in PLAIN_TYPES and x.is_cpu and norm.running_mean is None


def _is_quicker_as_groups(norm: ChannelNorm, x: Tensor) -> bool:
    # A group norm's backward needs a weight wherever there is a bias.
    suits = norm.bias is None or norm.weight is not None
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # for any size
    return suits and not traced and x.numel() < SMALL_INSTANCE_NORM


def _instances_as_groups(norm: ChannelNorm, x: Tensor) -> Tensor:
    """An instance norm as a group norm with one channel in each group."""
    groups = ChannelNorm.group(x.shape[1], norm.weight, norm.bias, norm.eps)
    return _as_channels_last(large_means.normalize(groups, x.contiguous()))


def _instances_as_columns(norm: ChannelNorm, x: Tensor) -> Tensor:
    """An instance norm as a batch norm of [positions, samples x channels].

    That moves whole rows of channels. torch would transpose each sample, element by element.
    """
    samples, channels, *positions = x.shape
    columns = x.movedim(1, -1).movedim(0, -2).reshape(-1, samples * channels)
    weight, bias = (v if v is None else v.repeat(samples) for v in (norm.weight, norm.bias))
    y = _with_its_digits(ChannelNorm.batch(None, None, weight, bias, True, 0.0, norm.eps), columns)
    return y.view(*positions, samples, channels).movedim(-2, 0).contiguous().movedim(-1, 1)


def _with_its_digits(norm: ChannelNorm, x: Tensor) -> Tensor:
    if large_means.may_lose_digits(norm, x) and _is_ordinary(norm, x):
        return large_means.normalize(norm, x)
    return by_torch(norm, x)
