"""What rewritten code calls in place of a chain. Each copes with any second operand."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn import functional, references
from fusedopt.nn.operator import FLOATS
from fusedopt.runtime.private_autograd import PLAIN_TYPES

# Reasoned, not measured: up to here a projection's kernels take less time than their launches.
SMALL_PROJECTION = 2**22
Combine = Callable[[Any, Any], Any]  # takes the chain's value, then the other operand


def add_to(x: Any, other: Any) -> Any:
    return other + x


def multiply_into(x: Any, other: Any) -> Any:
    return other * x


class RowNorm(NamedTuple):
    """How a class spells LayerNorm or RMSNorm."""

    centered: bool
    eps: str = "eps"  # the attribute's name
    weight: str = "weight"
    spelled: bool = False  # as several ops over the last dimension, with a dtype rule of its own
    offset: bool = False  # it multiplies by 1 + weight
    promotes: bool = False  # the result's type takes the weight's into account
    widens: bool = True  # 16-bit input is squared in fp32


def matmul_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would turn `x` into for a matmul. None if it would not."""
    return references.autocast_dtype(x) if x.dtype in FLOATS else None


def is_float_tensor(x: Any) -> bool:
    return type(x) is Tensor and x.is_floating_point()


def narrows(x: Tensor) -> bool:
    return x.dtype == torch.float32 and references.autocast_dtype(x) is not None


def cast_once(x: Tensor) -> Tensor:
    """The cast that each of several matmuls would make."""
    return references.cast(x, matmul_dtype(x))


def worth_merging(x: Tensor, *linears: Any) -> bool:
    """Whether the step waits on the host, so that fewer launches pay for a copy of the weights."""
    if x.numel() > SMALL_PROJECTION or not torch.is_grad_enabled():
        return False
    kinds = set()
    for linear in linears:
        weight, bias = linear._parameters["weight"], linear._parameters.get("bias", False)
        if weight.numel() > SMALL_PROJECTION or not weight.requires_grad or bias is False:
            return False
        kinds.add((weight.dtype, type(bias)))
    return len(kinds) == 1


def merged_linear(x: Tensor, *linears: Any) -> tuple[Tensor, ...]:
    weights = [linear._parameters["weight"] for linear in linears]
    biases = [linear._parameters["bias"] for linear in linears]
    merged = F.linear(x, torch.cat(weights), None if biases[0] is None else torch.cat(biases))
    return merged.split_with_sizes([weight.shape[0] for weight in weights], -1)


def _alike(x: Any, other: Any, combine: Combine) -> bool:
    """Whether a kernel gives the shape, type and layout that `combine` would."""
    if type(other) not in PLAIN_TYPES or type(x) is not Tensor or other.is_nested:
        return False
    if combine is operator.iadd:
        return other.shape == x.shape and other.dtype == x.dtype
    leads = combine is add_to or combine is multiply_into  # the left operand sets the layout
    return other.shape == x.shape and (not leads or other.stride() == x.stride())


def widened(x: Tensor) -> Tensor:
    """`x` in the type that `pow` gives, which autocast on a GPU runs in fp32."""
    return x.float() if x.dtype in FLOATS and references.autocasting(x) else x


def elementwise(
    x: Any, activation: str | None, p: float, residual: Any = None, add: Combine | None = None
) -> Any:
    """`dropout(activation(x)) + residual`."""
    if add is not None and (p or activation) and _alike(x, residual, add):
        return functional.dropout(x, p, activation=activation, residual=residual)
    y = functional.dropout(x, p, activation=activation) if p or activation else x
    return y if add is None else add(y, residual)


def gated(gate: Tensor, activation: str, up: Any, multiply: Combine) -> Any:
    if _alike(gate, up, multiply):
        return functional.gated_activation(gate, up, activation)
    return multiply(references.activate(gate, activation), up)


def apply_function(norm: tuple[Any, ...], x: Tensor, **fusions: Any) -> Tensor:
    """A functional norm whose other arguments were put aside by `arguments`."""
    function, args, kwargs = norm
    return function(x, *args, **kwargs, **fusions)


def arguments(function: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return function, args, kwargs


def channel_norm(
    apply: Callable[..., Tensor],
    norm: Any,
    x: Tensor,
    activation: str | None,
    p: float,
    narrow: bool,
    residual: Any = None,
    add: Combine | None = None,
) -> Any:
    """`dropout(activation(norm(x) + residual))`; `narrow` if only matmuls read it."""
    if add is not None and not _alike(x, residual, add):
        return elementwise(add(apply(norm, x), residual), activation, p)
    dtype = matmul_dtype(x) if narrow else None
    return apply(norm, x, residual=residual, activation=activation, dropout_p=p, out_dtype=dtype)


def serves_spelled(style: RowNorm, norm: Any, x: Tensor) -> bool:
    """Whether this input gets what probing found the class to compute."""
    weight = getattr(norm, style.weight)
    return (
        (x.dtype in FLOATS if style.widens else x.dtype == torch.float32)
        and type(weight) in PLAIN_TYPES
        and weight.dtype in FLOATS
        and weight.shape == x.shape[-1:]
    )


def _spelled_parts(style: RowNorm, norm: Any, dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
    weight = getattr(norm, style.weight)
    if style.promotes and weight.dtype != dtype:
        dtype = torch.float32
    return (1 + weight.float() if style.offset else weight), dtype


def row_norm(style: RowNorm, norm: Any, x: Tensor, activation: str | None, narrow: bool) -> Tensor:
    """`activation(norm(x))`; `narrow` if only matmuls read it."""
    dtype, eps = matmul_dtype(x) if narrow else None, getattr(norm, style.eps)
    if style.centered:
        parts = norm.normalized_shape, norm.weight, norm.bias
        return functional.layer_norm(x, *parts, eps, activation=activation, out_dtype=dtype)
    if not style.spelled:
        shape, weight = norm.normalized_shape, norm.weight
    elif serves_spelled(style, norm, x):
        weight, own = _spelled_parts(style, norm, x.dtype)
        shape, dtype = weight.shape, dtype or own
    else:
        return references.activate(norm(x), activation)
    return functional.rms_norm(x, shape, weight, eps, activation=activation, out_dtype=dtype)


def _in_rows(left: Tensor, right: Tensor) -> bool:
    """Whether `left + right` may be contiguous, as the kernel makes it.

    `MultiheadAttention` swaps the first two strides in training and not in its inference path, so
    no model can rely on either layout.
    """
    swapped = left.dim() == 3 and left.stride(0) == left.shape[2] and left.stride(2) == 1
    return left.is_contiguous() or (swapped and right.is_contiguous())


def add_row_norm(
    style: RowNorm,
    norm: Any,
    x: Any,
    activation: str | None,
    p: float,
    narrow: bool,
    residual: Any,
    add: Combine,
) -> tuple[Any, Any]:
    """`activation(norm(s)), s` for `s = dropout(x) + residual`."""
    if not (
        _alike(x, residual, operator.add if add is add_to else add)
        and (_in_rows(residual, x) if add is add_to else _in_rows(x, residual))
        and x.dtype in FLOATS
        and residual.dtype in FLOATS
        and (
            serves_spelled(style, norm, x if x.dtype == residual.dtype else residual)
            if style.spelled
            else x.shape[-1:] == norm.normalized_shape
        )
    ):
        total = elementwise(x, None, p, residual, add)
        return references.activate(norm(total), activation), total
    dtype, eps = matmul_dtype(x) if narrow else None, getattr(norm, style.eps)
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
    if style.spelled:
        summed = x.dtype if x.dtype == residual.dtype else torch.float32
        weight, own = _spelled_parts(style, norm, summed)
        dtype = dtype or own
    else:
        weight = norm.weight
    return functional.dropout_add_rms_norm(
        x, residual, weight, p, True, eps, activation=activation, out_dtype=dtype
    )
