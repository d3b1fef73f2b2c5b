"""Small functions that edited methods call."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.fusion.runtime import guards
from fusedopt.fusion.runtime.deferred import Deferred
from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.pointwise import operator as pointwise
from fusedopt.runtime.compat.torch_modules import weights_and_biases
from fusedopt.tracing import formula

# Up to this many elements, a projection is bound by its launches. Estimated: 4,096 x 1,024 x 1,024
# takes an H100's tensor cores about 12 us, and the host needs longer than that to issue it.
SMALL_PROJECTION = 2**22


class RowNormStyle(NamedTuple):
    """How a class computes LayerNorm or RMSNorm."""

    centered: bool
    eps: str = "eps"  # the attribute's name
    weight: str = "weight"
    decomposed: bool = False  # into several operations; the next field applies only then
    offset: bool = False  # it multiplies by 1 + weight


def matmul_dtype(x: Tensor) -> torch.dtype | None:
    """What autocast would turn `x` into for a matmul. None if it would not."""
    return references.autocast_dtype(x) if x.dtype in FLOATS else None


@guards.takes_deferred
def is_float_tensor(x: Any) -> bool:
    return type(x) is Deferred or (type(x) is Tensor and x.is_floating_point())


@guards.followed
def activate(x: Tensor, activation: str, upcasts: bool) -> Tensor:
    """A decomposed activation as one operation. Autocast `upcasts` it if it has a `pow`."""
    if upcasts and x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype in FLOATS:
        x = x.float()
    if activation == "silu":
        return F.silu(x)
    return F.gelu(x, approximate="tanh" if activation == "gelu_tanh" else "none")


def cast_once(x: Tensor) -> Tensor:
    """The cast that each of several matmuls would make."""
    return references.cast(x, matmul_dtype(x))


@guards.takes_deferred
def weights_to_merge(x: Tensor, *linears: Any) -> tuple[Tensor, Any, tuple[int, ...]] | None:
    """The layers' joined weights and biases, and their sizes.

    None if one matmul for all of them would not be quicker. Merging saves launches and costs a copy
    of the weights, so it pays only on a small layer.
    """
    if x.numel() > SMALL_PROJECTION or not torch.is_grad_enabled():
        return None
    weights, biases = weights_and_biases(linears)
    for weight, bias in zip(weights, biases, strict=True):
        if weight.numel() > SMALL_PROJECTION or not weight.requires_grad or bias is False:
            return None
        if weight.dtype != weights[0].dtype or type(bias) is not type(biases[0]):
            return None
    bias = None if biases[0] is None else torch.cat(biases)
    return torch.cat(weights), bias, tuple([weight.shape[0] for weight in weights])


@guards.followed
def merged_linear(x: Tensor, weight: Tensor, bias: Any, sizes: tuple[int, ...]) -> Any:
    return F.linear(x, weight, bias).split_with_sizes(sizes, -1)


def dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    """Dropout with the mask that a fused model draws, however small `x` is."""
    if not (p := references.active_p(p, training)):
        return x
    (y,) = pointwise.apply(_dropout_formula(p), x)
    return x.copy_(y) if inplace else y


@formula.cached
def _dropout_formula(p: float) -> formula.Formula:
    return formula.trace(lambda x: x.dropout(p), 1)
