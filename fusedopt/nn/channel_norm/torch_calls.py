"""torch's own norms, called so as to avoid their faults with unusual strides and types."""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.channel_norm.norm import ChannelNorm, is_well_formed
from fusedopt.nn.core import layouts, references


def by_torch(norm: ChannelNorm, x: Tensor) -> Tensor:
    """torch's function for this norm, which also raises its errors. It counts no batch."""
    kind, groups, use_input_stats, _, eps, weight, bias, mean, variance, _, momentum = norm
    if kind == "group":
        if _mixed_on_a_gpu(x, weight) and is_well_formed(norm, x.shape, x.dtype):
            return group_norm_in_fp32(norm, x).to(x.dtype)  # CUDA's takes one dtype
        return F.group_norm(x, groups, weight, bias, eps)
    function = F.batch_norm if kind == "batch" else F.instance_norm
    arguments = weight, bias, use_input_stats, momentum, eps
    if not (_has_gaps(mean) or _has_gaps(variance)):
        return with_safe_strides(kind, function, x, mean, variance, *arguments)
    # Given statistics with gaps, cuDNN would update a copy and drop it.
    dense = _dense(mean), _dense(variance)
    y = with_safe_strides(kind, function, x, *dense, *arguments)
    for buffer, updated in zip((mean, variance), dense, strict=True):
        if use_input_stats and updated is not None and _has_gaps(buffer):
            buffer.copy_(updated)
    return y


def with_dense_parameters(norm: ChannelNorm) -> ChannelNorm:
    """On a CPU, `native_group_norm` and a channels-last batch norm's backward assume them."""
    weight, bias = norm.weight, norm.bias
    if _has_gaps(weight) or _has_gaps(bias):
        return norm._replace(weight=_dense(weight), bias=_dense(bias))
    return norm


def with_safe_strides(kind: str, function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    """`function(x, *arguments)`, for a function that ends in torch's batch-norm kernel.

    A dimension of size 1 may have any stride, so a channels-last tensor may not look it. On a CPU,
    that kernel's backward then reads it as contiguous if the other tensor looks contiguous too. An
    instance norm always has such a dimension, since torch makes one sample of its batch.
    """
    ambiguous = isinstance(x, Tensor) and x.dim() > 3 and (kind == "instance" or 1 in x.shape)
    if not (ambiguous and torch.is_grad_enabled()):
        return function(x, *arguments)
    if not (x.is_contiguous() or layouts.suggests_channels_last(x.shape, x.stride())):
        x = _with_usual_strides(x.movedim(1, -1)).movedim(-1, 1)
    result = function(x, *arguments)
    if isinstance(result, tuple):
        return _with_usual_strides(result[0]), *result[1:]
    return _with_usual_strides(result)


def at_least_fp32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def group_norm_in_fp32(norm: ChannelNorm, x: Tensor) -> Tensor:
    weight, bias = (None if v is None else at_least_fp32(v) for v in (norm.weight, norm.bias))
    return F.group_norm(at_least_fp32(x), norm.groups, weight, bias, norm.eps)


def _with_usual_strides(tensor: Tensor) -> Tensor:
    """If it is contiguous, by way of a flat view, which also makes its gradient contiguous."""
    return tensor.view(-1).view(tensor.shape) if tensor.is_contiguous() else tensor


def _has_gaps(vector: Tensor | None) -> TypeGuard[Tensor]:
    return isinstance(vector, Tensor) and not vector.is_contiguous()


def _dense(vector: Tensor | None) -> Tensor | None:
    return vector.contiguous() if _has_gaps(vector) else vector


def _mixed_on_a_gpu(x: Tensor, weight: Tensor | None) -> bool:
    mixed = isinstance(x, Tensor) and x.is_cuda and weight is not None and weight.dtype != x.dtype
    return mixed and not references.autocasting(x)
