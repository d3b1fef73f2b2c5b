"""The channel norms in PyTorch: the CPU path, and the source of every error on bad input."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn import references
from fusedopt.runtime import private_autograd


class Options(NamedTuple):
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


def is_one_image(x: Tensor) -> bool:
    """With one, torch's batch and instance norms can misread a channels-last gradient."""
    return isinstance(x, Tensor) and x.dim() > 3 and x.shape[0] == 1


def is_well_formed(options: Options, given: Inputs) -> bool:
    """Whether this is an ordinary, valid norm. torch gets to judge everything else."""
    x, statistics = given.x, (given.running_mean, given.running_var)
    if x.dim() < 2 or not options.eps > 0:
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


def channel_norm(options: Options, given: Inputs) -> Tensor:
    """`dropout(activation(norm(x) + residual))`. If it raises, no buffer has changed."""
    x, residual, counter = given.x, given.residual, given.num_batches_tracked
    if residual is not None:
        _check_addable(x, residual)
    if options.cumulative and counter is not None:
        given = given._replace(momentum=1 / (float(counter) + 1))
    y = _in_channels_last(options, given) if options.channels_last else _by_torch(options, given)
    if counter is not None:
        counter.add_(1)
    if residual is not None:
        y = y + residual
    y = references.dropout(references.activate(y, options.activation), options.p)
    return references.cast(y, options.out_dtype)


def _check_addable(x: Tensor, residual: Tensor) -> None:
    """Raise what the add would, before the norm updates its statistics."""
    if residual.shape != x.shape:
        torch.broadcast_tensors(x, residual)
    if residual.device != x.device and residual.dim() > 0:
        torch.add(x.new_empty(0), residual.new_empty(0))


def _by_torch(options: Options, given: Inputs) -> Tensor:
    x, weight, bias, _, mean, variance, _, momentum = given
    if options.norm != "group":
        norm = F.batch_norm if options.norm == "batch" else F.instance_norm
        y = norm(x, mean, variance, weight, bias, options.use_input_stats, momentum, options.eps)
        # Going through a flat view makes the gradient contiguous.
        return y.view(-1).view(y.shape) if is_one_image(x) and y.is_contiguous() else y
    mixed = isinstance(x, Tensor) and x.is_cuda and weight is not None and weight.dtype != x.dtype
    if mixed and not options.autocast and is_well_formed(options, given):
        return _group_norm_in_fp32(x, options, given)  # CUDA's takes one dtype
    return F.group_norm(x, options.groups, weight, bias, options.eps)


def _in_channels_last(options: Options, given: Inputs) -> Tensor:
    """The norm in the input's layout, which torch keeps only for some norms, ranks and devices."""
    x = given.x
    kept_by_torch = options.norm == "batch" and x.dim() > 3
    if kept_by_torch or x.numel() == 0 or not is_well_formed(options, given):
        return _by_torch(options, given)
    if x.dim() == 3:  # torch's channels-last kernels start at rank 4
        return _in_channels_last(options, given._replace(x=x.unsqueeze(2))).squeeze(2)
    if not options.use_input_stats:
        y = _by_torch(options._replace(norm="batch"), given)
    elif private_autograd.transforming():  # which torch's channels-last group norm may refuse
        y = _by_torch(options, given._replace(x=x.contiguous()))
    elif x.is_cpu and options.norm == "group":
        y = _group_norm_in_fp32(_centred(x, options.groups), options, given)
    else:
        y = _by_torch(options, given)
    return y if y.stride(1) == 1 else y.movedim(1, -1).contiguous().movedim(-1, 1)


def _at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _centred(x: Tensor, groups: int) -> Tensor:
    """`x` less each group's mean, which changes neither a group norm nor its gradients.

    torch's channels-last CPU kernel finds the variance as E[x^2] - E[x]^2, and so loses it
    altogether where the mean is large.
    """
    x = _at_least_fp32(x)
    means = x.detach().mean(tuple(range(2, x.dim())), keepdim=True)
    grouped = means.unflatten(1, (groups, -1))
    return x - grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1, 2)


def _group_norm_in_fp32(x: Tensor, options: Options, given: Inputs) -> Tensor:
    weight, bias = (None if v is None else _at_least_fp32(v) for v in (given.weight, given.bias))
    return F.group_norm(_at_least_fp32(x), options.groups, weight, bias, options.eps).to(
        given.x.dtype
    )
