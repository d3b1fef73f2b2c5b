"""LayerNorm and RMSNorm, alone or after dropout and a residual add."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import layouts, references
from fusedopt.nn.core.autograd import Retrace
from fusedopt.nn.core.operator import FLOATS, Operator, torch_is_quicker
from fusedopt.runtime.compat import torch_autograd

# Reasoned, not measured: below this torch's kernels finish before the host has issued the next.
SMALL_NORM = 2**21
_INTEGERS = int, torch.SymInt


class RowNormOptions(NamedTuple):
    shape: tuple[int, ...]  # the trailing dimensions that form a row
    centered: bool  # LayerNorm, not RMSNorm
    eps: float
    activation: str | None
    out_dtype: torch.dtype | None
    p: float = 0.0
    returns_sum: bool = False


def _mixed(x: Any, weight: Any, bias: Any, centered: bool) -> bool:
    """Whether the tensors have a mix of float types for which torch has no kernel."""
    if not isinstance(x, Tensor):  # a torch.fx proxy
        return False
    dtype = x.dtype
    if getattr(weight, "dtype", dtype) == dtype == getattr(bias, "dtype", dtype):
        return False
    dtypes = [t.dtype for t in (weight, bias) if isinstance(t, Tensor)]
    if centered and x.is_cpu and all(other == torch.float32 for other in dtypes):
        return False
    return dtype in FLOATS and all(other in FLOATS for other in dtypes)


def _normalize(options: RowNormOptions, x: Tensor, weight: Any, bias: Any) -> Tensor:
    dtype = options.out_dtype
    if _mixed(x, weight, bias, options.centered) or (
        dtype and x.dtype in FLOATS and dtype != x.dtype
    ):
        dtype = dtype or x.dtype
        x, weight, bias = (
            t.float() if t is not None and t.dtype in FLOATS else t for t in (x, weight, bias)
        )
    if options.centered:
        y = F.layer_norm(x, options.shape, weight, bias, options.eps)
    else:
        y = F.rms_norm(x, list(options.shape), weight, options.eps)
    return references.cast(references.activate(y, options.activation), dtype)


def _norm_is_contiguous(
    options: RowNormOptions, shape: tuple[int, ...], strides: tuple[int, ...]
) -> bool:
    """torch's norms are, except that RMSNorm keeps a channels-last layout."""
    return options.centered or not layouts.suggests_channels_last(shape, strides)


def _has_torchs_strides(options: RowNormOptions, x: Tensor, residual: Tensor | None) -> bool:
    """Whether the kernels can lay out their results as torch would.

    They write the norm contiguous, and the sum in contiguous rows.
    """
    if (x if residual is None else residual).is_contiguous():
        return True
    shape, strides = tuple(x.shape), x.stride()
    if options.returns_sum:
        strides = layouts.sum_strides(x, residual)
        if layouts.row_levels(shape, strides, len(options.shape)) is None:
            return False
    return _norm_is_contiguous(options, shape, strides)


def _strides_of_split_rows(
    options: RowNormOptions, x: Tensor, residual: Any
) -> tuple[int, ...] | None:
    """The strides of torch's sum, if they alone keep the kernels from serving."""
    alike = residual is None or (isinstance(residual, Tensor) and residual.shape == x.shape)
    if not alike or x.dim() < len(options.shape) or _has_torchs_strides(options, x, residual):
        return None
    strides = layouts.sum_strides(x, residual)
    return strides if _norm_is_contiguous(options, tuple(x.shape), strides) else None


class _Norm(Operator):
    """`activation(norm(x))`."""

    name = "row_norm"
    host = "fusedopt.nn.row_norm.launch"
    options = RowNormOptions
    inputs = "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias"

    def reference(
        self, options: RowNormOptions, *inputs: Any, noise: Any = None
    ) -> tuple[Tensor, ...]:
        x, _, weight, bias = inputs
        return (_normalize(options, x, weight, bias),)

    def accepts(self, options: RowNormOptions, *inputs: Any) -> bool:
        whole, row = inputs[0].shape, options.shape
        if torch.compiler.is_compiling() and not all(isinstance(n, _INTEGERS) for n in row):
            return False
        for tensor, shape in zip(inputs, (whole, whole, row, row), strict=True):
            if tensor is not None and (tensor.shape != shape or tensor.dtype not in FLOATS):
                return False
        return (
            len(row) > 0
            and whole[-len(row) :] == row
            and (options.out_dtype is None or options.out_dtype in FLOATS)
            and references.known_activation(options.activation)
            and _has_torchs_strides(options, inputs[0], inputs[1])
        )


class _AddNorm(_Norm):
    """`activation(norm(s)), s` for `s = residual + dropout(x)`."""

    name = "dropout_add_row_norm"
    outputs = 2

    def reference(
        self, options: RowNormOptions, *inputs: Any, noise: Any = None
    ) -> tuple[Tensor, ...]:
        x, residual, weight, bias = inputs
        total = references.dropout(x, options.p, noise)
        total = total if residual is None else residual + total
        return _normalize(options, total, weight, bias), total

    def retrace(self, options: RowNormOptions, call: Retrace) -> Sequence[Tensor]:
        # Neither term was saved, so both are zeros here, and the saved sum supplies the value.
        x, residual, weight, bias = call.inputs
        residual = call.saved[0] if residual is None else residual + call.saved[0]
        return self.reference(options, x, residual, weight, bias, noise=call.noise)

    def _record(self, options: RowNormOptions, values: tuple[Any, ...]) -> Callable[[Any], Any]:
        """A sum whose rows are not contiguous is computed contiguous, and copied to torch's layout.

        After a convolutional stem, a transformer's residual stream is often transposed in every
        block. Under torch.compile the reference serves, since Inductor fuses its transposes.
        """
        strides = _strides_of_split_rows(options, *values[:2])
        if strides is None:
            return super()._record(options, values)

        def by_way_of_a_copy(values: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
            terms = (term if term is None else term.contiguous() for term in values[:2])
            y, total = self(options, *terms, *values[2:4])
            return y, total.new_empty_strided(total.shape, strides).copy_(total)

        return by_way_of_a_copy


NORM, ADD_NORM = _Norm(), _AddNorm()


def _out_dtype(x: Tensor, out_dtype: torch.dtype | None, centered: bool) -> torch.dtype | None:
    if out_dtype is not None or not references.autocasting(x) or x.dtype == torch.float64:
        return out_dtype
    return torch.float32 if centered or torch_autograd.autocast_covers("rms_norm") else None


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    """As plain integers: `LayerNorm(np.prod(...))` keeps NumPy's."""
    if torch.compiler.is_compiling():  # Dynamo makes tensors of those, which `accepts` declines
        return tuple(shape)
    return tuple([n if isinstance(n, _INTEGERS) else operator.index(n) for n in shape])


def _rms_eps(x: Tensor, eps: float | None) -> float:
    if eps is not None:
        return float(eps)
    return 2.0**-52 if x.dtype == torch.float64 else 2.0**-23  # torch computes 16-bit rows in fp32


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    if unfused and torch_is_quicker(input, SMALL_NORM) and not _mixed(input, weight, bias, True):
        return F.layer_norm(input, normalized_shape, weight, bias, eps)
    out_dtype = _out_dtype(input, out_dtype, True)
    options = RowNormOptions(_sizes(normalized_shape), True, float(eps), activation, out_dtype)
    return NORM(options, input, None, weight, bias)[0]


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    if unfused and torch_is_quicker(input, SMALL_NORM) and not _mixed(input, weight, None, False):
        return torch.rms_norm(input, normalized_shape, weight, eps)
    out_dtype = _out_dtype(input, out_dtype, False)
    options = RowNormOptions(
        _sizes(normalized_shape), False, _rms_eps(input, eps), activation, out_dtype
    )
    return NORM(options, input, None, weight, None)[0]


def _row_shape(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[int, ...]:
    affine = weight if weight is not None else bias
    return tuple(x.shape[-1:] if affine is None else affine.shape)


def dropout_add_layer_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    out_dtype, p = _out_dtype(x, out_dtype, True), references.active_p(p, training)
    shape = _row_shape(x, weight, bias)
    options = RowNormOptions(shape, True, float(eps), activation, out_dtype, p, True)
    y, total = ADD_NORM(options, x, residual, weight, bias)
    return y, total


def dropout_add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None = None,
    p: float = 0.0,
    training: bool = True,
    eps: float | None = None,
    *,
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    out_dtype, p = _out_dtype(x, out_dtype, False), references.active_p(p, training)
    shape = _row_shape(x, weight, None)
    options = RowNormOptions(shape, False, _rms_eps(x, eps), activation, out_dtype, p, True)
    y, total = ADD_NORM(options, x, residual, weight, None)
    return y, total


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
