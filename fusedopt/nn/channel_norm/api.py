"""`batch_norm`, `instance_norm` and `group_norm`: `dropout(activation(norm(x) + residual))`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.channel_norm import reference
from fusedopt.nn.channel_norm.operator import CHANNEL_NORM, tracked_instance_norm
from fusedopt.nn.channel_norm.reference import ChannelNormOptions, Inputs, is_channels_last
from fusedopt.nn.core import references
from fusedopt.nn.core.operator import may_use_kernels
from fusedopt.runtime.backend import forced_backend

# What follows the norm and its residual add: the activation, dropout's p and the output's type.
EpilogueOptions = tuple[str | None, float, torch.dtype | None]
NO_EPILOGUE: EpilogueOptions = None, 0.0, None


def checked_epilogue(
    activation: str | None, dropout_p: float, out_dtype: torch.dtype | None
) -> EpilogueOptions:
    """The options for what follows the norm. They are checked before any buffer changes."""
    if activation is None and dropout_p == 0 and out_dtype is None:
        return NO_EPILOGUE
    references.check_activation(activation)
    if out_dtype is not None and not getattr(out_dtype, "is_floating_point", False):
        raise TypeError(f"out_dtype must be a floating-point torch.dtype, but got {out_dtype!r}")
    return activation, references.active_p(dropout_p, True), out_dtype


def _only_torch_is_needed(
    norm: str,
    input: Tensor,
    use_input_stats: bool,
    residual: Tensor | None,
    epilogue: EpilogueOptions,
) -> bool:
    """Whether a call comes down to torch's own function, which can then be called at once."""
    if residual is not None or epilogue != NO_EPILOGUE or may_use_kernels(input):
        return False
    if use_input_stats and reference.may_lose_digits(norm, input):
        return False
    return not is_channels_last(input) or (norm == "batch" and input.dim() > 3)


def tracking_norm(
    norm: str,
    given: Inputs,
    use_input_stats: bool,
    eps: float,
    epilogue: EpilogueOptions,
    cumulative: bool = False,
) -> Tensor:
    """A batch or instance norm, which may have buffers."""
    x, weight, bias, residual, mean, variance, counter, momentum = given
    if not cumulative and _only_torch_is_needed(norm, x, use_input_stats, residual, epilogue):
        function = F.batch_norm if norm == "batch" else F.instance_norm
        arguments = norm, function, x, mean, variance, weight, bias, use_input_stats, momentum, eps
        return reference.counted(counter, reference.with_safe_strides, *arguments)
    last = is_channels_last(x)
    options = ChannelNormOptions(
        norm, 0, last, bool(use_input_stats), cumulative, float(eps), *epilogue, False
    )
    if norm == "instance" and mean is not None:
        return tracked_instance_norm(options, given._replace(momentum=float(momentum)))
    return CHANNEL_NORM(options, *given[:-1], float(momentum))[0]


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
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    epilogue = checked_epilogue(activation, dropout_p, out_dtype)
    given = Inputs(input, weight, bias, residual, running_mean, running_var, None, momentum)
    return tracking_norm("batch", given, training, eps, epilogue)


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
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    epilogue = checked_epilogue(activation, dropout_p, out_dtype)
    given = Inputs(input, weight, bias, residual, running_mean, running_var, None, momentum)
    return tracking_norm("instance", given, use_input_stats, eps, epilogue)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    epilogue = checked_epilogue(activation, dropout_p, out_dtype)
    if _only_torch_is_needed("group", input, True, residual, epilogue):
        return F.group_norm(input, num_groups, weight, bias, eps)
    autocast = references.autocasting(input)
    options = ChannelNormOptions(
        "group", num_groups, is_channels_last(input), True, False, float(eps), *epilogue, autocast
    )
    inputs = input, weight, bias, residual, None, None, None, 0.0
    if input.dim() == 2 and forced_backend() is None:
        # With one element to a lane, the kernels' partial results would outweigh the data.
        return reference.channel_norm(options, Inputs(*inputs))
    return CHANNEL_NORM(options, *inputs)[0]
