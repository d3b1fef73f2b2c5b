"""What rewritten code calls in place of a chain.

The analysis cannot know an add's or multiply's second operand, so each function accepts any, and
falls back to separate operations. A result has the strides that the original statements give it.
A fused dropout draws the same mask as the unfused `dropout` here, since gradient checkpointing
may recompute with the chain on what it first ran with the chain off.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn import functional
from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.pointwise.api import DROPOUT, PointwiseOptions
from fusedopt.runtime.backend import backend_for
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES, transforming
from fusedopt.runtime.compat.torch_modules import weights_and_biases

# Estimated, not measured: up to this many elements, a projection is bound by its launches.
SMALL_PROJECTION = 2**22
Combine = Callable[[Any, Any], Any]  # takes the chain's value, then the other operand


def add_to(x: Any, other: Any) -> Any:
    return other + x


def multiply_into(x: Any, other: Any) -> Any:
    return other * x


class RowNormStyle(NamedTuple):
    """How a class computes LayerNorm or RMSNorm."""

    centered: bool
    eps: str = "eps"  # the attribute's name
    weight: str = "weight"
    decomposed: bool = False  # into several operations; the next fields apply only then
    offset: bool = False  # it multiplies by 1 + weight
    promotes: bool = False  # the result's type takes the weight's into account
    upcasts: bool = True  # 16-bit input is squared in fp32


def matmul_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would turn `x` into for a matmul. None if it would not."""
    return references.autocast_dtype(x) if x.dtype in FLOATS else None


def is_float_tensor(x: Any) -> bool:
    return type(x) is Tensor and x.is_floating_point()


def autocast_downcasts(x: Tensor) -> bool:
    return x.dtype == torch.float32 and references.autocast_dtype(x) is not None


def cast_once(x: Tensor) -> Tensor:
    """The cast that each of several matmuls would make."""
    return references.cast(x, matmul_dtype(x))


def weights_to_merge(x: Tensor, *linears: Any) -> tuple[list[Any], list[Any]] | None:
    """The layers' weights and biases, or None if one matmul for all of them would not be quicker.

    Merging saves launches and costs a copy of the weights, so it pays only on a small layer.
    """
    if x.numel() > SMALL_PROJECTION or not torch.is_grad_enabled():
        return None
    weights, biases = weights_and_biases(linears)
    for weight, bias in zip(weights, biases, strict=True):
        if weight.numel() > SMALL_PROJECTION or not weight.requires_grad or bias is False:
            return None
        if weight.dtype != weights[0].dtype or type(bias) is not type(biases[0]):
            return None
    return weights, biases


def merged_linear(x: Tensor, weights: list[Any], biases: list[Any]) -> tuple[Tensor, ...]:
    merged = F.linear(x, torch.cat(weights), None if biases[0] is None else torch.cat(biases))
    return merged.split_with_sizes([weight.shape[0] for weight in weights], -1)


def _kernel_can_combine(x: Any, other: Any, combine: Combine) -> bool:
    """Whether a kernel gives the shape and type that `combine` would."""
    if type(other) not in PLAIN_TYPES or type(x) is not Tensor or other.is_nested:
        return False
    if combine is operator.iadd and other.dtype != x.dtype:
        return False
    return other.shape == x.shape and other.dtype in FLOATS and x.dtype in FLOATS


def _same_layout(x: Tensor, other: Tensor) -> bool:
    """Whether the strides agree. If not, a sum or product takes its left operand's layout."""
    return x.stride() == other.stride() or (x.is_contiguous() and other.is_contiguous())


def upcast(x: Tensor) -> Tensor:
    """`x` in the type that `pow` gives, which autocast on a GPU runs in fp32."""
    return x.float() if x.dtype in FLOATS and references.autocasting(x) else x


def _laid_out_like(x: Tensor, y: Tensor) -> Tensor:
    """`y`, with the strides that an elementwise operation on `x` gives its result."""
    if y.stride() == torch.empty_like(x, device="meta").stride():
        return y
    return torch.empty_like(x, dtype=y.dtype).copy_(y)


def _dropped(x: Any, activation: str | None, p: float, residual: Any = None) -> Tensor:
    """`dropout(activation(x)) + residual`, for a residual that is laid out as `x` is.

    A mask depends on each element's position in the output's memory, and a row norm's output is
    always contiguous. To draw the same mask as that kernel, permuted rows are made contiguous.
    """
    options = PointwiseOptions(activation, p)
    if type(x) is not Tensor or x.is_contiguous() or not _drops_by_rows(x):
        return DROPOUT(options, x, None, residual)[0]
    y = _laid_out_like(x, DROPOUT(options, x.contiguous(), None, None)[0])
    return y if residual is None else residual + y


def _drops_by_rows(x: Tensor) -> bool:
    if x.is_nested or torch.compiler.is_compiling():
        return False
    return x.stride(-1) == 1 and backend_for(x.device) != "torch"


def dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """A chain's dropout while the chain is off. However small `x` is, the mask is the kernels'."""
    if not (p := references.active_p(p, training)):
        return x
    return x.copy_(_dropped(x, None, p)) if inplace else _dropped(x, None, p)


def elementwise(
    x: Any, activation: str | None, p: float, residual: Any = None, add: Combine | None = None
) -> Any:
    """`dropout(activation(x)) + residual`."""
    alike = add is not None and _kernel_can_combine(x, residual, add) and _same_layout(x, residual)
    if alike and (p or activation):
        if p:
            return _dropped(x, activation, p, residual)
        return functional.dropout(x, p, activation=activation, residual=residual)
    if p or activation:
        x = _dropped(x, activation, p) if p else references.activate(x, activation)
    return x if add is None else add(x, residual)


def gated(gate: Tensor, activation: str, up: Any, multiply: Combine) -> Any:
    if _kernel_can_combine(gate, up, multiply) and (
        multiply is not multiply_into or _same_layout(gate, up)
    ):
        return functional.gated_activation(gate, up, activation)
    return multiply(references.activate(gate, activation), up)


def apply_function(norm: tuple[Any, ...], x: Tensor, **fusions: Any) -> Tensor:
    """Call a functional norm with the arguments that `arguments` saved at its original step."""
    function, args, kwargs = norm
    return function(x, *args, **kwargs, **fusions)


def arguments(function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return function, args, kwargs


def _has_standard_layout(x: Tensor) -> bool:
    """Whether `x` is contiguous or channels-last, as a channel norm's result then is too."""
    if transforming():  # vmap refuses to test for channels-last
        return x.is_contiguous()
    if x.dim() == 3 and x.stride() == (x.shape[1] * x.shape[2], 1, x.shape[1]):
        return True
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return x.is_contiguous() or x.is_contiguous(memory_format=layout)


def channel_norm(
    apply: Callable[..., Tensor],
    norm: Any,
    x: Tensor,
    activation: str | None,
    p: float,
    downcast: bool,
    residual: Any = None,
    add: Combine | None = None,
) -> Any:
    """`dropout(activation(norm(x) + residual))`; `downcast` if only matmuls read it."""
    if add is not None and not _kernel_can_combine(x, residual, add):
        return elementwise(add(apply(norm, x), residual), activation, p)
    # In other layouts the kernel's mask, or the strides of `residual + y`, would differ.
    if (p or add is add_to) and not (
        _has_standard_layout(x) and (add is None or _same_layout(x, residual))
    ):
        y = apply(norm, x)
        return elementwise(y if add is None else add(y, residual), activation, p)
    dtype = matmul_dtype(x) if downcast else None
    return apply(norm, x, residual=residual, activation=activation, dropout_p=p, out_dtype=dtype)


def supports_decomposed(style: RowNormStyle, norm: Any, x: Tensor) -> bool:
    """Whether probing covered these types and shapes, so that the kernel matches the class."""
    weight = getattr(norm, style.weight)
    return (
        (x.dtype in FLOATS if style.upcasts else x.dtype == torch.float32)
        and type(weight) in PLAIN_TYPES
        and weight.dtype in FLOATS
        and weight.shape == x.shape[-1:]
    )


def _decomposed_weight_and_dtype(
    style: RowNormStyle, norm: Any, dtype: torch.dtype
) -> tuple[Tensor, torch.dtype]:
    weight = getattr(norm, style.weight)
    if style.promotes and weight.dtype != dtype:
        dtype = torch.float32
    return (1 + weight.float() if style.offset else weight), dtype


def row_norm(
    style: RowNormStyle, norm: Any, x: Tensor, activation: str | None, downcast: bool
) -> Tensor:
    """`activation(norm(x))`; `downcast` if only matmuls read it."""
    dtype, eps = matmul_dtype(x) if downcast else None, getattr(norm, style.eps)
    if style.centered:
        parts = norm.normalized_shape, norm.weight, norm.bias
        return functional.layer_norm(x, *parts, eps, activation=activation, out_dtype=dtype)
    if not style.decomposed:
        parts = norm.normalized_shape, norm.weight, eps
        return functional.rms_norm(x, *parts, activation=activation, out_dtype=dtype)
    if not supports_decomposed(style, norm, x):
        return references.activate(norm(x), activation)
    weight, own = _decomposed_weight_and_dtype(style, norm, x.dtype)
    rows, back = (x, None) if x.is_contiguous() else _in_memory_order(x)
    y = functional.rms_norm(
        rows, weight.shape, weight, eps, activation=activation, out_dtype=dtype or own
    )
    # Elementwise operations keep their input's order of strides, and `rms_norm` does not.
    return y if back is None else _laid_out_like(x, y.permute(back))


def _in_memory_order(x: Tensor) -> tuple[Tensor, list[int]]:
    """`x` with the dimensions before the last sorted by stride, and the way back."""
    strides, last = x.stride(), x.dim() - 1
    order = [*sorted(range(last), key=lambda dim: -strides[dim]), last]
    return x.permute(order), [order.index(dim) for dim in range(last + 1)]


def _sums_as_torch(
    style: RowNormStyle, x: Tensor, p: float, residual: Tensor, add: Combine
) -> bool:
    """Whether the kernel, which lays its sum out as the residual, gives torch's strides.

    It must also draw the mask that the unfused dropout would.
    """
    if x.is_contiguous() and residual.is_contiguous():
        return True
    left = residual if add is add_to else x
    if style.decomposed and not left.is_contiguous():  # then neither is the norm's result
        return False
    if not p:
        return True
    in_rows = residual.is_contiguous() or (x.dim() == 3 and residual.stride(2) == 1)
    return in_rows and x.stride(-1) == 1 and (add is add_to or _same_layout(x, residual))


def add_row_norm(
    style: RowNormStyle,
    norm: Any,
    x: Any,
    activation: str | None,
    p: float,
    downcast: bool,
    residual: Any,
    add: Combine,
) -> tuple[Any, Any]:
    """`activation(norm(s)), s` for `s = dropout(x) + residual`."""
    if not (
        _kernel_can_combine(x, residual, add)
        and _sums_as_torch(style, x, p, residual, add)
        and (
            supports_decomposed(style, norm, x if x.dtype == residual.dtype else residual)
            if style.decomposed
            else x.shape[-1:] == norm.normalized_shape
        )
    ):
        total = elementwise(x, None, p, residual, add)
        return references.activate(norm(total), activation), total
    if not p and add is not add_to:
        x, residual = residual, x
    dtype, eps = matmul_dtype(x) if downcast else None, getattr(norm, style.eps)
    if style.centered:
        return functional.dropout_add_layer_norm(
            x,
            residual,
            norm.weight,
            norm.bias,
            p,
            True,
            eps,
            activation=activation,
            out_dtype=dtype,
        )
    if style.decomposed:
        summed = x.dtype if x.dtype == residual.dtype else torch.float32
        weight, own = _decomposed_weight_and_dtype(style, norm, summed)
        dtype = dtype or own
    else:
        weight = norm.weight
    return functional.dropout_add_rms_norm(
        x, residual, weight, p, True, eps, activation=activation, out_dtype=dtype
    )
