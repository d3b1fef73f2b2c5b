"""The channel norms in PyTorch: the CPU path, and the source of every error on bad input."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import layouts, references
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.runtime.replay.plan import channels_last_strides

# Standard deviations between a mean and zero. Up to here torch's CPU kernels lose about one digit.
FAR = 8
# A channels-last group norm's error grows with the square of the mean, and with the map's size.
FAR_IN_CHANNELS_LAST_GROUPS, LARGEST_UNCENTRED_MAP = 3, 64 * 64
# On a CPU, that kernel's backward dies of a segmentation fault if the input needs no gradient.
GROUP_KERNEL_CRASHES = torch.__version__ < "2.14.1"


class ChannelNormOptions(NamedTuple):
    """All about a call that is not a tensor, apart from the momentum."""

    norm: str  # "batch", "group" or "instance"
    groups: int  # for a group norm
    channels_last: bool
    use_input_stats: bool
    cumulative: bool  # the momentum is 1 / num_batches_tracked
    eps: float
    activation: str | None
    p: float
    out_dtype: torch.dtype | None
    autocast: bool  # which makes a group norm's result fp32
    in_place: bool = False  # even under a dispatch mode, the kernels write to the real buffers


class Inputs(NamedTuple):
    """The operator's inputs, in order."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    momentum: float


def is_channels_last(x: Tensor) -> bool:
    """Whether channels are adjacent in memory and positions are not. Any rank from 3 up."""
    return isinstance(x, Tensor) and x.dim() > 2 and not x.is_contiguous() and x.stride(1) == 1


def stays_channels_last(x: Tensor) -> bool:
    """Whether its other dimensions are in order too, so that a norm's result gets its layout."""
    return layouts.in_order(x, layouts.channels_last_order(x.dim()))


def with_safe_strides(norm: str, function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    """`function(x, *arguments)`, for a function that ends in torch's batch-norm kernel.

    A dimension of size 1 may have any stride, so a channels-last tensor may not look it. On a CPU,
    that kernel's backward then reads it as contiguous if the other tensor looks contiguous too. An
    instance norm always has such a dimension, since torch makes one sample of its batch.
    """
    ambiguous = isinstance(x, Tensor) and x.dim() > 3 and (norm == "instance" or 1 in x.shape)
    if not (ambiguous and torch.is_grad_enabled()):
        return function(x, *arguments)
    if not (x.is_contiguous() or layouts.suggests_channels_last(x.shape, x.stride())):
        x = _with_usual_strides(x.movedim(1, -1)).movedim(-1, 1)
    result = function(x, *arguments)
    if isinstance(result, tuple):
        return _with_usual_strides(result[0]), *result[1:]
    return _with_usual_strides(result)


def _with_usual_strides(tensor: Tensor) -> Tensor:
    """If it is contiguous, by way of a flat view, which also makes its gradient contiguous."""
    return tensor.view(-1).view(tensor.shape) if tensor.is_contiguous() else tensor


def may_lose_digits(norm: str, x: Tensor) -> bool:
    """Whether torch would take this input's statistics with a kernel that a large mean upsets.

    On a CPU, a batch norm adds whole columns in fp32 unless its maps are contiguous. A group norm's
    backward subtracts the mean after summing, and in channels-last so does its forward.
    """
    if type(x) not in PLAIN_TYPES or not x.is_cpu or norm == "instance":
        return False
    return norm == "group" or not (x.is_contiguous() and math.prod(x.shape[2:]) > 1)


def is_well_formed(options: ChannelNormOptions, given: Inputs) -> bool:
    """Whether this is an ordinary, valid norm. torch gets to judge everything else."""
    x, statistics = given.x, (given.running_mean, given.running_var)
    if x.dim() < 2 or not x.is_floating_point() or not options.eps > 0:
        return False
    for vector in (given.weight, given.bias, *statistics):
        if vector is not None and not (
            vector.shape == x.shape[1:2]
            and vector.is_floating_point()
            and (options.autocast or vector.dtype in (x.dtype, torch.float32))
            and (x.dtype != torch.float64 or vector.dtype == x.dtype)
        ):
            return False
    tracked = sum(vector is not None and not vector.requires_grad for vector in statistics) == 2
    if not options.use_input_stats:
        return tracked
    if not tracked and any(vector is not None for vector in statistics):
        return False
    if options.norm == "group":
        divides = options.groups > 0 and x.shape[1] % options.groups == 0
        return divides and x.numel() > options.groups
    return math.prod(x.shape[2:]) * (x.shape[0] if options.norm == "batch" else 1) > 1


def channel_norm(options: ChannelNormOptions, given: Inputs) -> Tensor:
    """`dropout(activation(norm(x) + residual))`. If it raises, no buffer has changed."""
    x, residual, counter = given.x, given.residual, given.num_batches_tracked
    if residual is not None:
        _check_addable(x, residual)
    if options.cumulative and counter is not None:
        given = given._replace(momentum=1 / (float(counter) + 1))
    keeps_layout = options.channels_last and stays_channels_last(x)
    if options.norm == "group" and options.channels_last and not keeps_layout:
        given = given._replace(x=x.contiguous())  # or centring could make it channels-last
    y = counted(counter, _in_channels_last if keeps_layout else _norm, options, given)
    if residual is not None:
        y = y + residual
    y = references.dropout(references.activate(y, options.activation), options.p)
    return references.cast(y, options.out_dtype)


def counted(counter: Tensor | None, norm: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a norm, and count the batch unless it is refused.

    The count comes first, because a checkpoint ends its recomputation by raising from inside.
    """
    if counter is None:
        return norm(*arguments)
    counter.add_(1)
    try:
        return norm(*arguments)
    except (RuntimeError, TypeError, ValueError):
        counter.sub_(1)
        raise


def _check_addable(x: Tensor, residual: Tensor) -> None:
    """Raise what the add would, before the norm updates its statistics."""
    if residual.shape != x.shape:
        torch.broadcast_tensors(x, residual)
    if residual.device != x.device and residual.dim() > 0:
        torch.add(x.new_empty(0), residual.new_empty(0))


def _in_channels_last(options: ChannelNormOptions, given: Inputs) -> Tensor:
    """The norm in the input's layout, which torch keeps only for some norms, ranks and devices."""
    x = given.x
    kept_by_torch = options.norm == "batch" and x.dim() > 3
    if kept_by_torch or x.numel() == 0 or not is_well_formed(options, given):
        return _norm(options, given)
    if x.dim() == 3:  # torch's channels-last kernels start at rank 4
        return _in_channels_last(options, given._replace(x=x.unsqueeze(2))).squeeze(2)
    if not options.use_input_stats:
        y = _by_torch(options._replace(norm="batch"), given)
    elif torch_autograd.transforming() or (GROUP_KERNEL_CRASHES and x.is_cpu):
        # torch's channels-last group norm may also refuse a transform.
        y = _norm(options, given._replace(x=x.contiguous()))
    else:
        y = _norm(options, given)
    return y if y.stride(1) == 1 else y.movedim(1, -1).contiguous().movedim(-1, 1)


def _norm(options: ChannelNormOptions, given: Inputs) -> Tensor:
    """torch's norm, on an input less its means where they would cost digits."""
    x = given.x
    at_risk = options.use_input_stats and may_lose_digits(options.norm, x)
    if not (at_risk and x.numel() > 0 and is_well_formed(options, given)):
        return _by_torch(options, given)
    if _may_branch_on_values() and (y := _unless_far_from_zero(options, given)) is not None:
        return y
    return (_centred_group_norm if options.norm == "group" else _centred_batch_norm)(options, given)


def _by_torch(options: ChannelNormOptions, given: Inputs) -> Tensor:
    x, weight, bias, _, mean, variance, _, momentum = given
    if options.norm == "group":
        if _mixed_on_a_gpu(x, weight) and not options.autocast and is_well_formed(options, given):
            return _group_norm_in_fp32(x, options, given)  # CUDA's takes one dtype
        return F.group_norm(x, options.groups, weight, bias, options.eps)
    # Given statistics with gaps, cuDNN would update a copy and drop it.
    dense = [s.contiguous() if _has_gaps(s) else s for s in (mean, variance)]
    norm = F.batch_norm if options.norm == "batch" else F.instance_norm
    settings = options.use_input_stats, momentum, options.eps
    y = with_safe_strides(options.norm, norm, x, *dense, weight, bias, *settings)
    for buffer, updated in zip((mean, variance), dense, strict=True):
        if options.use_input_stats and updated is not None and _has_gaps(buffer):
            buffer.copy_(updated)
    return y


def _has_gaps(buffer: Tensor | None) -> TypeGuard[Tensor]:
    return isinstance(buffer, Tensor) and not buffer.is_contiguous()


def _mixed_on_a_gpu(x: Tensor, weight: Tensor | None) -> bool:
    return isinstance(x, Tensor) and x.is_cuda and weight is not None and weight.dtype != x.dtype


def _may_branch_on_values() -> bool:
    return not (torch.compiler.is_compiling() or torch_autograd.intercepted())


def _unless_far_from_zero(options: ChannelNormOptions, given: Inputs) -> Tensor | None:
    """torch's result, or None if a mean turns out too far from zero. The buffers are then reset.

    This spares ordinary data the two passes and the second saved tensor that centring costs.
    """
    x, weight, bias, _, running_mean, running_var, _, momentum = given
    before = [(s, s.clone()) for s in (running_mean, running_var) if s is not None]
    far = FAR
    if options.norm == "group":
        sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:]), options.groups
        if not is_channels_last(x):
            x = x.contiguous()
        elif sizes[2] <= LARGEST_UNCENTRED_MAP and _is_plainly_channels_last(x):
            far = FAR_IN_CHANNELS_LAST_GROUPS
        else:
            return None
        y, mean, rstd = torch.native_group_norm(x, weight, bias, *sizes, options.eps)
    else:
        arguments = weight, bias, running_mean, running_var, True, momentum, options.eps
        y, mean, rstd = with_safe_strides("batch", torch.native_batch_norm, x, *arguments)
    if (mean.data * rstd.data).abs_().max().item() <= far:
        return y
    for buffer, old in before:
        buffer.data.copy_(old)  # earlier calls have saved it, so its version must stay
    return None


def _is_plainly_channels_last(x: Tensor) -> bool:
    """With other strides or ranks, torch's kernel could take it for either layout."""
    return x.dim() <= 5 and x.stride() == channels_last_strides(x.shape)


def _centred_batch_norm(options: ChannelNormOptions, given: Inputs) -> Tensor:
    """Of `x` less each channel's mean, which changes nothing but the running mean."""
    x, running_mean, running_var = given.x, given.running_mean, given.running_var
    means = _at_least_fp32(x.detach()).mean((0, *range(2, x.dim())), keepdim=True)
    centred = given._replace(x=x - means.to(x.dtype))
    if running_mean is not None and running_var is not None:
        centred = centred._replace(running_mean=running_mean.clone())
        # A batch of two means updates the buffer under any transform, and leaves its version.
        pair = means.view(1, -1).expand(2, -1).to(running_mean.dtype)
        F.batch_norm(pair, running_mean, running_var.clone(), None, None, True, given.momentum)
    return _by_torch(options, centred)


def _centred_group_norm(options: ChannelNormOptions, given: Inputs) -> Tensor:
    """Of `x` less each group's mean, which changes neither the result nor its gradients."""
    x = _at_least_fp32(given.x)
    means = x.detach().mean(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x.detach()
    grouped = means.unflatten(1, (options.groups, -1))
    centred = x - grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)
    return _group_norm_in_fp32(centred, options, given)


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _group_norm_in_fp32(x: Tensor, options: ChannelNormOptions, given: Inputs) -> Tensor:
    weight, bias = (None if v is None else _at_least_fp32(v) for v in (given.weight, given.bias))
    y = F.group_norm(_at_least_fp32(x), options.groups, weight, bias, options.eps)
    return y.to(given.x.dtype)
