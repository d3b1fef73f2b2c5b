"""The seven channel-norm modules, and their computation with fusions for torch's modules too."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fusedopt.nn.channel_norm import operator
from fusedopt.nn.channel_norm.api import with_epilogue
from fusedopt.nn.channel_norm.norm import ChannelNorm
from fusedopt.nn.channel_norm.operator import ALONE
from fusedopt.nn.core.activations import Activation
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.pointwise.operator import lone_dropout
from fusedopt.runtime.compat.torch_norms import (
    allows_unusual_rank,
    running_statistics,
    weight_and_bias,
)
from fusedopt.tracing.formula import Formula

BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
INSTANCE_NORMS = nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d
_ONE_D, _TWO_D, _ = zip(BATCH_NORMS, INSTANCE_NORMS, strict=True)


def apply_channel_norm(
    module: nn.Module,
    input: Tensor,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    r"""A norm module's computation, fused with a residual add, an activation and dropout.

    .. math::
        y = \mathrm{dropout}(f(\mathrm{module}(x) + r))

    The module's mode is followed and its buffers are updated, but its hooks and any ``forward`` of
    a subclass are not run.

    Args:
        module: A BatchNorm, GroupNorm or InstanceNorm, of torch or of fusedopt.
        input: The tensor :math:`x`, in a shape that the module takes.
        residual: The tensor :math:`r`, added to the norm's result.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"``, or any elementwise function of one tensor, such as
            ``F.hardswish``. ``None`` applies none.
        dropout_p: The probability of zeroing an element. It applies in eval mode too, since a
            frozen norm may be followed by a live dropout: pass 0 to evaluate.
        out_dtype: The type of the result. By default it is the type that torch's operators give.

    Returns:
        The tensor :math:`y`, in the shape of ``input``. Channels-last input gives a channels-last
        result.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> norm, (x, shortcut) = torch.nn.BatchNorm2d(8), torch.randn(2, 4, 8, 5, 5)
        >>> y = fused.apply_channel_norm(norm, x, residual=shortcut, activation="relu")
        >>> y.shape, norm.num_batches_tracked
        (torch.Size([4, 8, 5, 5]), tensor(1))
    """
    return with_epilogue(apply, module, input, residual, activation, dropout_p, out_dtype)


def apply(formula: Formula, module: Any, *operands: Any) -> Sequence[Tensor]:
    """The outputs of a formula whose `normalized(value)` is this module. See `operator.apply`."""
    x = operands[0]
    if len(operands) > 1 and not _stands_for_the_argument(formula, module, operands):
        return evaluate(formula, operands, lambda z, *_: apply(ALONE, module, z)[0], lone_dropout)
    if isinstance(module, BATCH_NORMS):
        return operator.apply(formula, _batch_norm(module, x), *operands)
    if isinstance(module, nn.GroupNorm):
        norm = ChannelNorm.group(module.num_groups, *weight_and_bias(module), module.eps)
        return operator.apply(formula, norm, *operands)
    if not isinstance(module, INSTANCE_NORMS):
        raise TypeError(f"expected a BatchNorm, GroupNorm or InstanceNorm, but got {type(module)}")
    unbatched = _check_instance_input(module, x)
    mean, variance, _ = running_statistics(module)
    norm = ChannelNorm.instance(
        *(mean, variance, *weight_and_bias(module)),
        use_input_stats=module.training or not module.track_running_stats,
        momentum=module.momentum or 0.0,
        eps=module.eps,
    )
    if unbatched:
        return [y.squeeze(0) for y in operator.apply(formula, norm, x.unsqueeze(0))]
    return operator.apply(formula, norm, *operands)


def _stands_for_the_argument(formula: Formula, module: Any, operands: Sequence[Any]) -> bool:
    """Whether the module's checks of the first operand hold for the norm's argument too."""
    x, sources = operands[0], formula.prologue_operands
    if not isinstance(x, Tensor) or 0 not in sources:
        return False
    if isinstance(module, INSTANCE_NORMS) and x.dim() != _batched_rank(module):
        return False  # the other operands would broadcast against the batch that is added to it
    return len(sources) == 1 or all(
        operands[at].dim() <= x.dim() for at in sources if isinstance(operands[at], Tensor)
    )


def _batched_rank(module: nn.Module) -> int:
    return 4 if isinstance(module, _TWO_D) else 3 if isinstance(module, _ONE_D) else 5


def _check_rank(module: nn.Module, input: Tensor, *ranks: int) -> None:
    if input.dim() not in ranks and not allows_unusual_rank(module, input):
        expected = " or ".join(f"{rank}D" for rank in sorted(set(ranks)))
        raise ValueError(f"expected {expected} input (got {input.dim()}D input)")


def _batch_norm(module: Any, input: Tensor) -> ChannelNorm:
    if input.dim() != (rank := _batched_rank(module)):
        _check_rank(module, input, rank, 2 if rank == 3 else rank)
    weight, bias = weight_and_bias(module)
    mean, variance, counter = running_statistics(module)
    training, tracks = module.training, module.track_running_stats
    if not (training and tracks):
        counter = None
    if training and not tracks:
        mean = variance = None
    use_input_stats = training or (mean is None and variance is None)
    cumulative = module.momentum is None and counter is not None
    settings = "batch", 0, use_input_stats, cumulative, float(module.eps)
    return ChannelNorm(
        *settings, weight, bias, mean, variance, counter, float(module.momentum or 0)
    )


def _check_instance_input(module: Any, input: Tensor) -> bool:
    """Raise or warn where torch's module does. Returns whether the input has no batch dimension."""
    rank = _batched_rank(module)
    _check_rank(module, input, rank, rank - 1)
    channel_dim = input.dim() - (rank - 1)
    if input.shape[channel_dim] != module.num_features:
        if module.affine:
            nn.InstanceNorm1d.forward(module, input)  # raises; all three share this method
        message = f"input's size at dim={channel_dim} does not match num_features"
        warnings.warn(f"{message}, which is unused with affine=False", stacklevel=3)
    return channel_dim == 0


class _Fused:
    def forward(self: Any, input: Tensor) -> Tensor:
        """Normalize ``input``. In training mode, also update any running statistics."""
        # torch.fx keeps torch's modules whole, knowing them by their package. It cannot trace ours.
        if isinstance(input, fx.Proxy) and input.tracer.root is not self:
            path = input.tracer.path_of_module(self)
            return input.tracer.create_proxy("call_module", path, (input,), {})
        return apply(ALONE, self, input)[0]


class BatchNorm1d(_Fused, nn.BatchNorm1d):
    r"""Batch normalization of ``[batch, channels, length]`` input.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta

    Each channel has one mean and one variance, over the batch and all positions. The length may be
    left out.

    A subclass of :class:`torch.nn.BatchNorm1d`, with the same arguments and ``state_dict``. To fuse
    what follows it, call :func:`fusedopt.nn.functional.apply_channel_norm`.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, for numerical stability.
        momentum: The weight of this batch in the running statistics. ``None`` gives every batch the
            same weight.
        affine: Whether to learn :math:`\gamma` and :math:`\beta`, one of each for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where to create the parameters.
        dtype: The type of the parameters.
        bias: If false, there is no :math:`\beta`. Only newer versions of torch take it.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.BatchNorm1d(8)(torch.randn(4, 8, 5)).shape
        torch.Size([4, 8, 5])

    References:
        Ioffe and Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing
        Internal Covariate Shift", 2015.
    """


class BatchNorm2d(_Fused, nn.BatchNorm2d):
    r"""Batch normalization of ``[batch, channels, height, width]`` input.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta

    Each channel has one mean and one variance, over the batch and all positions.

    A subclass of :class:`torch.nn.BatchNorm2d`, with the same arguments and ``state_dict``. To fuse
    what follows it, call :func:`fusedopt.nn.functional.apply_channel_norm`.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, for numerical stability.
        momentum: The weight of this batch in the running statistics. ``None`` gives every batch the
            same weight.
        affine: Whether to learn :math:`\gamma` and :math:`\beta`, one of each for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where to create the parameters.
        dtype: The type of the parameters.
        bias: If false, there is no :math:`\beta`. Only newer versions of torch take it.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.BatchNorm2d(8)(torch.randn(4, 8, 5, 5)).shape
        torch.Size([4, 8, 5, 5])

    References:
        Ioffe and Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing
        Internal Covariate Shift", 2015.
    """


class BatchNorm3d(_Fused, nn.BatchNorm3d):
    r"""Batch normalization of ``[batch, channels, depth, height, width]`` input.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta

    Each channel has one mean and one variance, over the batch and all positions.

    A subclass of :class:`torch.nn.BatchNorm3d`, with the same arguments and ``state_dict``. To fuse
    what follows it, call :func:`fusedopt.nn.functional.apply_channel_norm`.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, for numerical stability.
        momentum: The weight of this batch in the running statistics. ``None`` gives every batch the
            same weight.
        affine: Whether to learn :math:`\gamma` and :math:`\beta`, one of each for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where to create the parameters.
        dtype: The type of the parameters.
        bias: If false, there is no :math:`\beta`. Only newer versions of torch take it.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.BatchNorm3d(8)(torch.randn(4, 8, 5, 5, 5)).shape
        torch.Size([4, 8, 5, 5, 5])

    References:
        Ioffe and Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing
        Internal Covariate Shift", 2015.
    """


class InstanceNorm1d(_Fused, nn.InstanceNorm1d):
    r"""Instance normalization of ``[batch, channels, length]`` input.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta

    Each channel of each sample has one mean and one variance, over its positions. The batch may be
    left out.

    A subclass of :class:`torch.nn.InstanceNorm1d`, with the same arguments and ``state_dict``. To
    fuse what follows it, call :func:`fusedopt.nn.functional.apply_channel_norm`.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, for numerical stability.
        momentum: The weight of this batch in the running statistics.
        affine: Whether to learn :math:`\gamma` and :math:`\beta`, one of each for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where to create the parameters.
        dtype: The type of the parameters.
        bias: If false, there is no :math:`\beta`. Only newer versions of torch take it.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.InstanceNorm1d(8)(torch.randn(4, 8, 5)).shape
        torch.Size([4, 8, 5])

    References:
        Ulyanov, Vedaldi and Lempitsky, "Instance Normalization: The Missing Ingredient for Fast
        Stylization", 2016.
    """


class InstanceNorm2d(_Fused, nn.InstanceNorm2d):
    r"""Instance normalization of ``[batch, channels, height, width]`` input.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta

    Each channel of each sample has one mean and one variance, over its positions. The batch may be
    left out.

    A subclass of :class:`torch.nn.InstanceNorm2d`, with the same arguments and ``state_dict``. To
    fuse what follows it, call :func:`fusedopt.nn.functional.apply_channel_norm`.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, for numerical stability.
        momentum: The weight of this batch in the running statistics.
        affine: Whether to learn :math:`\gamma` and :math:`\beta`, one of each for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where to create the parameters.
        dtype: The type of the parameters.
        bias: If false, there is no :math:`\beta`. Only newer versions of torch take it.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.InstanceNorm2d(8)(torch.randn(4, 8, 5, 5)).shape
        torch.Size([4, 8, 5, 5])

    References:
        Ulyanov, Vedaldi and Lempitsky, "Instance Normalization: The Missing Ingredient for Fast
        Stylization", 2016.
    """


class InstanceNorm3d(_Fused, nn.InstanceNorm3d):
    r"""Instance normalization of ``[batch, channels, depth, height, width]`` input.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta

    Each channel of each sample has one mean and one variance, over its positions. The batch may be
    left out.

    A subclass of :class:`torch.nn.InstanceNorm3d`, with the same arguments and ``state_dict``. To
    fuse what follows it, call :func:`fusedopt.nn.functional.apply_channel_norm`.

    Args:
        num_features: The number of channels.
        eps: Added to the variance, for numerical stability.
        momentum: The weight of this batch in the running statistics.
        affine: Whether to learn :math:`\gamma` and :math:`\beta`, one of each for each channel.
        track_running_stats: Whether to keep running statistics, and to use them in eval mode.
        device: Where to create the parameters.
        dtype: The type of the parameters.
        bias: If false, there is no :math:`\beta`. Only newer versions of torch take it.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.InstanceNorm3d(8)(torch.randn(4, 8, 5, 5, 5)).shape
        torch.Size([4, 8, 5, 5, 5])

    References:
        Ulyanov, Vedaldi and Lempitsky, "Instance Normalization: The Missing Ingredient for Fast
        Stylization", 2016.
    """


class GroupNorm(_Fused, nn.GroupNorm):
    r"""Group normalization of ``[batch, channels, ...]`` input.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta

    Each group of channels of each sample has one mean and one variance.

    A subclass of :class:`torch.nn.GroupNorm`, with the same arguments and ``state_dict``. To fuse
    what follows it, call :func:`fusedopt.nn.functional.apply_channel_norm`.

    Args:
        num_groups: The number of groups. It must divide the number of channels.
        num_channels: The number of channels.
        eps: Added to the variance, for numerical stability.
        affine: Whether to learn :math:`\gamma` and :math:`\beta`, one of each for each channel.
        device: Where to create the parameters.
        dtype: The type of the parameters.
        bias: If false, there is no :math:`\beta`. Only newer versions of torch take it.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.GroupNorm(2, 8)(torch.randn(4, 8, 5, 5)).shape
        torch.Size([4, 8, 5, 5])

    References:
        Wu and He, "Group Normalization", 2018.
    """
