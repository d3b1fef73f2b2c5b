"""`batch_norm`, `instance_norm` and `group_norm`: `dropout(activation(norm(x) + residual))`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.channel_norm.norm import ChannelNorm
from fusedopt.nn.channel_norm.operator import ALONE, apply
from fusedopt.nn.core import references
from fusedopt.nn.core.activations import Activation, activate, activation_formula, prepared
from fusedopt.tracing.formula import Formula, cached, normalized, trace


@cached
def _epilogue(
    adds: bool, activation: Formula | None, p: float, out_dtype: torch.dtype | None
) -> Formula:
    def function(x: Any, *residual: Any) -> Any:
        y = normalized(x) + residual[0] if adds else normalized(x)
        y = F.dropout(activate(y, activation), p) if p else activate(y, activation)
        return references.cast(y, out_dtype)

    return trace(function, 1 + adds)


def with_epilogue(
    apply: Callable[..., Sequence[Tensor]],
    norm: Any,
    input: Tensor,
    residual: Tensor | None,
    activation: Activation,
    dropout_p: float,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """`apply(formula, norm, ...)` for the public keywords, which are checked first."""
    if residual is None and activation is None and dropout_p == 0 and out_dtype is None:
        return apply(ALONE, norm, input)[0]
    references.check_out_dtype(out_dtype)
    p = references.active_p(dropout_p, True)
    if callable(activation) and callable(activation := prepared(activation)):
        y = with_epilogue(apply, norm, input, residual, None, 0.0, None)
        return references.cast(references.dropout(activate(y, activation), p), out_dtype)
    formula = _epilogue(residual is not None, activation_formula(activation), p, out_dtype)
    operands = (input,) if residual is None else (input, residual)
    return apply(formula, norm, *operands)[0]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    r"""Batch normalization, fused with a residual add, an activation and dropout.

    .. math::
        y = \mathrm{dropout}\left(f\left(
        \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta + r
        \right)\right)

    Each channel has one mean and one variance, over the batch and all positions.

    Args:
        input: The tensor :math:`x`, of shape ``[batch, channels, ...]``.
        running_mean: The running mean of each channel, or ``None``.
        running_var: The running variance of each channel, or ``None``.
        weight: The scale :math:`\gamma`, one for each channel.
        bias: The shift :math:`\beta`, one for each channel.
        training: If true, normalize by the statistics of ``input``, and update the running ones in
            place. If false, normalize by the running ones.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance, for numerical stability.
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
        >>> x = torch.tensor([[1.0], [3.0]])
        >>> fused.batch_norm(x, None, None, training=True, activation="relu").round().flatten()
        tensor([0., 1.])

    References:
        Ioffe and Szegedy, "Batch Normalization: Accelerating Deep Network Training by Reducing
        Internal Covariate Shift", 2015.
    """
    norm = ChannelNorm.batch(running_mean, running_var, weight, bias, training, momentum, eps)
    return with_epilogue(apply, norm, input, residual, activation, dropout_p, out_dtype)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    r"""Instance normalization, fused with a residual add, an activation and dropout.

    .. math::
        y = \mathrm{dropout}\left(f\left(
        \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta + r
        \right)\right)

    Each channel of each sample has one mean and one variance, over its positions.

    Args:
        input: The tensor :math:`x`, of shape ``[batch, channels, ...]``.
        running_mean: The running mean of each channel, or ``None``.
        running_var: The running variance of each channel, or ``None``.
        weight: The scale :math:`\gamma`, one for each channel.
        bias: The shift :math:`\beta`, one for each channel.
        use_input_stats: If true, normalize by the statistics of ``input``, and update the running
            ones in place. If false, normalize by the running ones.
        momentum: The weight of this batch in the running statistics.
        eps: Added to the variance, for numerical stability.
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
        >>> x = torch.tensor([[[1.0, 3.0]]])
        >>> fused.instance_norm(x, activation="relu").round()
        tensor([[[0., 1.]]])

    References:
        Ulyanov, Vedaldi and Lempitsky, "Instance Normalization: The Missing Ingredient for Fast
        Stylization", 2016.
    """
    norm = ChannelNorm.instance(
        running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )
    return with_epilogue(apply, norm, input, residual, activation, dropout_p, out_dtype)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: Activation = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    r"""Group normalization, fused with a residual add, an activation and dropout.

    .. math::
        y = \mathrm{dropout}\left(f\left(
        \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \, \gamma + \beta + r
        \right)\right)

    Each group of channels of each sample has one mean and one variance.

    Args:
        input: The tensor :math:`x`, of shape ``[batch, channels, ...]``.
        num_groups: The number of groups. It must divide the number of channels.
        weight: The scale :math:`\gamma`, one for each channel.
        bias: The shift :math:`\beta`, one for each channel.
        eps: Added to the variance, for numerical stability.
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
        >>> x = torch.randn(2, 8, 4, 4)
        >>> fused.group_norm(x, 2, activation="silu", dropout_p=0.1).shape
        torch.Size([2, 8, 4, 4])

    References:
        Wu and He, "Group Normalization", 2018.
    """
    norm = ChannelNorm.group(num_groups, weight, bias, eps)
    return with_epilogue(apply, norm, input, residual, activation, dropout_p, out_dtype)
