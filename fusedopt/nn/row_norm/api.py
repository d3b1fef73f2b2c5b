"""LayerNorm and RMSNorm, alone or after dropout and a residual add."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.activations import (
    Activation,
    activate,
    activation_formula,
    prepared,
)
from fusedopt.nn.core.operator import Operator, torch_is_quicker
from fusedopt.nn.row_norm.operator import (
    ADD_NORM,
    INTEGERS,
    NORM,
    RowNormOptions,
    mixed,
    operator_for,
)
from fusedopt.tracing.formula import MOST_CACHED, Formula, cached, normalized, trace

# Around here torch's kernels take an H100 the 30 us that the host needs for both directions:
# estimated from their bytes, and scaled from timings of larger norms on that card.
SMALL_NORM = 2**21


@cached
def norm_formula(
    activation: Formula | None, out_dtype: torch.dtype | None, p: float | None, *given: bool
) -> Formula:
    """Of `x` and of a residual, a weight and a bias, if `given`. With `p`, it gives the sum too."""

    def function(x: Any, *others: Any) -> Any:
        residual, weight, bias = (
            t if there else None for t, there in zip(others, given, strict=True)
        )
        total = F.dropout(x, p) if p else x
        total = total if residual is None else residual + total
        y = references.cast(activate(normalized(total, weight, bias), activation), out_dtype)
        return y if p is None else (y, total)

    return trace(function, 4)


def _call(
    shape: Sequence[int],
    centered: bool,
    eps: float,
    activation: Any,
    out_dtype: torch.dtype | None,
    p: float | None,
    dtype: torch.dtype | None,
    *given: bool,
) -> tuple[Operator, RowNormOptions]:
    references.check_out_dtype(out_dtype)
    formula = norm_formula(activation_formula(activation), out_dtype, p, *given)
    upcasts = out_dtype is not None and out_dtype != dtype
    options = RowNormOptions(formula, _sizes(shape), centered, eps, upcasts=upcasts)
    return operator_for(formula), options


_known_call = functools.lru_cache(MOST_CACHED)(_call)  # a CPU resolves every call


def _resolve(*arguments: Any) -> tuple[Operator, RowNormOptions]:
    shape, centered, eps, activation, out_dtype, p, x, residual, weight, bias = arguments
    if shape is None:
        affine = weight if weight is not None else bias
        shape = () if affine is None else affine.shape
    if eps is None:  # torch computes 16-bit rows in fp32
        eps = 2.0**-52 if x.dtype == torch.float64 else 2.0**-23
    given = residual is not None, weight is not None, bias is not None
    call = _call if torch.compiler.is_compiling() else _known_call
    return call(shape, centered, eps, activation, out_dtype, p, out_dtype and x.dtype, *given)


def _fused(
    operands: tuple[Any, ...],
    shape: tuple[int, ...] | None,
    centered: bool,
    eps: float | None,
    activation: Any,
    out_dtype: torch.dtype | None,
    p: float | None = None,
) -> Sequence[Tensor]:
    """`norm_formula` of its four operands. Further outputs may follow its own.

    With no `shape`, a row has that of the weight or the bias. With no `eps`, it is RMSNorm's.
    """
    if activation is not None and type(activation) is not str:
        if callable(activation := prepared(activation)):
            y, *total = _fused(operands, shape, centered, eps, None, None, p)
            return references.cast(activate(y.clone(), activation), out_dtype), *total
        activation = activation_formula(activation)
    norm = ADD_NORM if p or operands[1] is not None else NORM
    return norm((_resolve, shape, centered, eps, activation, out_dtype, p), *operands)


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    """As plain integers: `LayerNorm(np.prod(...))` keeps NumPy's."""
    if torch.compiler.is_compiling():  # Dynamo makes tensors of those, which `accepts` declines
        return tuple(shape)
    return tuple([n if isinstance(n, INTEGERS) else operator.index(n) for n in shape])


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    r"""Layer normalization, with an optional activation after it, in one pass.

    .. math::
        y = f\left(
        \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \odot \gamma + \beta
        \right)

    The kernels compute in fp32 and round once. The tensors may have different float types.

    Args:
        input: The tensor :math:`x`.
        normalized_shape: The trailing dimensions that form a row, over which the statistics are
            taken.
        weight: The scale :math:`\gamma`, in the shape of a row.
        bias: The shift :math:`\beta`, in the shape of a row.
        eps: Added to the variance, for numerical stability.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"`` or any elementwise function. ``None`` applies none.
        out_dtype: The type of :math:`y`. By default it is the type that torch's norm gives. Under
            autocast, ``torch.bfloat16`` saves the cast before a following matrix product.

    Returns:
        The tensor :math:`y`, in the shape of ``input``.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> x = torch.tensor([[1.0, 3.0]])
        >>> fused.layer_norm(x, (2,), activation="relu").round()
        tensor([[0., 1.]])

    References:
        Ba, Kiros and Hinton, "Layer Normalization", 2016.
    """
    unfused = activation is None and out_dtype is None
    small = unfused and torch_is_quicker(input, SMALL_NORM) and not mixed(input, weight, bias, True)
    if small or not (shape := tuple(normalized_shape)):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    return _fused((input, None, weight, bias), shape, True, float(eps), activation, out_dtype)[0]


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    r"""Root-mean-square normalization, with an optional activation after it, in one pass.

    .. math::
        y = f\left(\frac{x}{\sqrt{\mathrm{E}[x^2] + \epsilon}} \odot \gamma\right)

    The kernels compute in fp32 and round once. The tensors may have different float types.

    Args:
        input: The tensor :math:`x`.
        normalized_shape: The trailing dimensions that form a row, over which the statistics are
            taken.
        weight: The scale :math:`\gamma`, in the shape of a row.
        eps: Added to the mean square. ``None`` means the machine epsilon of fp32, or of fp64 for
            fp64 input.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"`` or any elementwise function. ``None`` applies none.
        out_dtype: The type of :math:`y`. By default it is the type that torch's norm gives. Under
            autocast, ``torch.bfloat16`` saves the cast before a following matrix product.

    Returns:
        The tensor :math:`y`, in the shape of ``input``.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> fused.rms_norm(torch.tensor([[3.0, 4.0]]), (2,))
        tensor([[0.8485, 1.1314]])

    References:
        Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.
    """
    unfused = activation is None and out_dtype is None
    small = (
        unfused and torch_is_quicker(input, SMALL_NORM) and not mixed(input, weight, None, False)
    )
    if small or not (shape := tuple(normalized_shape)):
        return torch.rms_norm(input, normalized_shape, weight, eps)
    eps = None if eps is None else float(eps)
    return _fused((input, None, weight, None), shape, False, eps, activation, out_dtype)[0]


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    eps: float = 1e-5,
    *,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    r"""Dropout, a residual add and LayerNorm in one pass, as between two transformer blocks.

    .. math::
        s = r + \mathrm{dropout}(x), \qquad
        y = f\left(
        \frac{s - \mathrm{E}[s]}{\sqrt{\mathrm{Var}[s] + \epsilon}} \odot \gamma + \beta
        \right)

    A row has the shape of the weight or the bias, and is the last dimension if there is neither.
    Backward keeps :math:`s`, and neither its two terms nor a mask.

    Args:
        x: The output of a block's branch.
        residual: The residual stream :math:`r`, in the shape of ``x``, or ``None``.
        weight: The scale :math:`\gamma`, in the shape of a row.
        bias: The shift :math:`\beta`, in the shape of a row.
        p: The probability of zeroing an element of ``x``.
        training: If false, nothing is dropped or scaled.
        eps: Added to the variance, for numerical stability.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"`` or any elementwise function. ``None`` applies none.
        out_dtype: The type of :math:`y`. By default it is the type that torch's norm gives. Under
            autocast, ``torch.bfloat16`` saves the cast before a following matrix product.

    Returns:
        The pair :math:`(y, s)`. The sum has the wider type of ``x`` and ``residual``, so an fp32
        residual stream stays fp32.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> x, stream = torch.tensor([[1.0, 3.0]]), torch.ones(1, 2)
        >>> y, stream = fused.dropout_add_layer_norm(x, stream)
        >>> y.round(decimals=2), stream
        (tensor([[-1.,  1.]]), tensor([[2., 4.]]))

    References:
        Ba, Kiros and Hinton, "Layer Normalization", 2016.
    """
    p = references.active_p(p, training)
    outputs = _fused((x, residual, weight, bias), None, True, float(eps), activation, out_dtype, p)
    return outputs[0], outputs[1]


def dropout_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    eps: float | None = None,
    *,
    activation: Activation = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    r"""Dropout, a residual add and RMSNorm in one pass, as between two transformer blocks.

    .. math::
        s = r + \mathrm{dropout}(x), \qquad
        y = f\left(\frac{s}{\sqrt{\mathrm{E}[s^2] + \epsilon}} \odot \gamma\right)

    A row has the shape of the weight, and is the last dimension if there is none. Backward keeps
    :math:`s`, and neither its two terms nor a mask.

    Args:
        x: The output of a block's branch.
        residual: The residual stream :math:`r`, in the shape of ``x``, or ``None``.
        weight: The scale :math:`\gamma`, in the shape of a row.
        p: The probability of zeroing an element of ``x``.
        training: If false, nothing is dropped or scaled.
        eps: Added to the mean square. ``None`` means the machine epsilon of fp32, or of fp64 for
            fp64 input.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"`` or any elementwise function. ``None`` applies none.
        out_dtype: The type of :math:`y`. By default it is the type that torch's norm gives. Under
            autocast, ``torch.bfloat16`` saves the cast before a following matrix product.

    Returns:
        The pair :math:`(y, s)`. The sum has the wider type of ``x`` and ``residual``, so an fp32
        residual stream stays fp32.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> x, stream = torch.tensor([[1.0, 3.0]]), torch.ones(1, 2)
        >>> y, stream = fused.dropout_add_rms_norm(x, stream)
        >>> y.round(decimals=2), stream
        (tensor([[0.6300, 1.2600]]), tensor([[2., 4.]]))

    References:
        Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.
    """
    p, eps = references.active_p(p, training), None if eps is None else float(eps)
    outputs = _fused((x, residual, weight, None), None, False, eps, activation, out_dtype, p)
    return outputs[0], outputs[1]


class LayerNorm(torch.nn.LayerNorm):
    r"""Layer normalization in one pass each way.

    .. math::
        y = \frac{x - \mathrm{E}[x]}{\sqrt{\mathrm{Var}[x] + \epsilon}} \odot \gamma + \beta

    A subclass of :class:`torch.nn.LayerNorm`, with the same arguments and ``state_dict``.

    Args:
        normalized_shape: The trailing dimensions that form a row, over which the statistics are
            taken.
        eps: Added to the variance, for numerical stability.
        elementwise_affine: Whether to learn :math:`\gamma` and :math:`\beta`.
        bias: If false, there is no :math:`\beta`.
        device: Where to create the parameters.
        dtype: The type of the parameters.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.LayerNorm(16)(torch.randn(4, 16)).shape
        torch.Size([4, 16])

    References:
        Ba, Kiros and Hinton, "Layer Normalization", 2016.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Normalize each row of ``input``."""
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    r"""Root-mean-square normalization in one pass each way.

    .. math::
        y = \frac{x}{\sqrt{\mathrm{E}[x^2] + \epsilon}} \odot \gamma

    A subclass of :class:`torch.nn.RMSNorm`, with the same arguments and ``state_dict``.

    Args:
        normalized_shape: The trailing dimensions that form a row, over which the statistics are
            taken.
        eps: Added to the mean square. ``None`` means the machine epsilon of fp32, or of fp64 for
            fp64 input.
        elementwise_affine: Whether to learn :math:`\gamma`.
        device: Where to create the parameters.
        dtype: The type of the parameters.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.RMSNorm(16)(torch.randn(4, 16)).shape
        torch.Size([4, 16])

    References:
        Zhang and Sennrich, "Root Mean Square Layer Normalization", 2019.
    """

    def forward(self, x: Tensor) -> Tensor:
        """Normalize each row of ``x``."""
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
