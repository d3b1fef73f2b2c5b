"""Any formula around a LayerNorm or an RMSNorm, as one operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import layouts, references
from fusedopt.nn.core.formula_operator import FormulaOperator
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.pointwise.operator import lone_dropout
from fusedopt.runtime.compat import torch_autograd
from fusedopt.tracing.formula import Formula

INTEGERS = int, torch.SymInt
EPS_MODES = "root", "added", "floor"


class RowNorm(NamedTuple):
    """What a formula's `normalized` stands for."""

    shape: tuple[int, ...]  # of a row; empty for one dimension of any size
    centered: bool  # LayerNorm, not RMSNorm
    eps: float
    # Written out in elementwise steps, so the result has its argument's type and order of strides.
    decomposed: bool = False
    dim: int | None = None  # the one dimension of a row, if it is not the trailing ones
    # The divisor is sqrt(variance + eps), sqrt(variance) + eps, or max(sqrt(variance), eps).
    eps_mode: str = "root"
    upcasts: bool = False  # the result is fp32 for 16-bit input too


class RowNormOptions(NamedTuple):
    """A formula, and the fields of a `RowNorm`."""

    formula: Formula
    shape: tuple[int, ...]
    centered: bool
    eps: float
    decomposed: bool = False
    dim: int | None = None
    eps_mode: str = "root"
    upcasts: bool = False


def mixed(x: Any, weight: Any, bias: Any, centered: bool) -> bool:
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


def _widened(tensor: Any) -> Any:
    return tensor.float() if tensor is not None and tensor.dtype in FLOATS else tensor


def _decomposed(options: RowNormOptions, x: Tensor, weight: Any, bias: Any) -> Tensor:
    dims = list(range(-max(1, len(options.shape)), 0))
    y = _widened(x)
    if options.centered:
        y = y - y.mean(dims, keepdim=True)
    if options.eps_mode == "root":
        y = y * torch.rsqrt(y.square().mean(dims, keepdim=True) + options.eps)
    else:
        length = torch.linalg.vector_norm(y, dim=dims, keepdim=True)
        root = length * (length.numel() / max(1, y.numel())) ** 0.5
        y = y / (root + options.eps if options.eps_mode == "added" else root.clamp_min(options.eps))
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(x.dtype)


def _normalize(options: RowNormOptions, x: Tensor, weight: Any, bias: Any) -> Tensor:
    if options.dim is not None:
        moved = x.movedim(options.dim, -1)
        return _normalize(options._replace(dim=None), moved, weight, bias).movedim(-1, options.dim)
    x = _widened(x) if options.upcasts else x
    if is_decomposed(options):
        return _decomposed(options, x, weight, bias)
    if mixed(x, weight, bias, options.centered):
        y = _normalize(options, *map(_widened, (x, weight, bias)))
        return y if upcast_by_autocast(options, references.autocasting(x)) else y.to(x.dtype)
    shape = options.shape or x.shape[-1:]
    if options.centered:
        if weight is None and isinstance(bias, Tensor):  # or torch's double backward drops the bias
            weight = torch.ones_like(bias)
        return F.layer_norm(x, shape, weight, bias, options.eps)
    y = F.rms_norm(x, list(shape), weight, options.eps)
    return y if bias is None else (y + bias).to(y.dtype)


def is_decomposed(options: RowNormOptions) -> bool:
    return options.decomposed or options.eps_mode != "root"


def upcast_by_autocast(options: RowNormOptions, autocast: bool) -> bool:
    if not autocast or is_decomposed(options):
        return False
    return options.centered or torch_autograd.autocast_covers("rms_norm")


def row_dims(options: RowNormOptions, rank: int) -> range:
    if options.dim is not None:
        return range(options.dim % rank, options.dim % rank + 1)
    return range(rank - max(1, len(options.shape)), rank)


class _RowNorm(FormulaOperator):
    name = "row_norm"
    host = "fusedopt.nn.row_norm.launch"
    options = RowNormOptions

    def norm(self, options: RowNormOptions) -> Callable[[Any, Any, Any], Any]:
        return functools.partial(_normalize, options)

    def reference(self, options: RowNormOptions, *operands: Any) -> Sequence[Tensor]:
        return evaluate(options.formula, operands, self.norm(options), lone_dropout)

    def accepts(self, options: RowNormOptions, *operands: Any) -> bool:
        formula = options.formula
        if formula.norm is None or not super().accepts(options, *operands):
            return False
        if torch.compiler.is_compiling() and not all(
            isinstance(n, INTEGERS) for n in options.shape
        ):
            return False
        shape: Any = layouts.shape_of(formula, formula.norm, operands)
        rank = len(shape)
        if rank < max(1, len(options.shape)) or not -rank <= (options.dim or 0) < rank:
            return False
        dims = row_dims(options, rank)
        row = shape[dims.start : dims.stop]
        if (options.shape and row != options.shape) or options.eps_mode not in EPS_MODES:
            return False
        for slot in formula.used:
            own = tuple(getattr(operands[slot], "shape", ()))
            if slot in formula.parameters:
                broadcasts = any(slot in formula.sources[result] for result in formula.results)
                if own != row or operands[slot].dtype not in FLOATS:
                    return False
                if broadcasts and dims.stop != rank:
                    return False
            elif len(row) > 1:  # it must have all of a row, or one value for it
                part = ((1,) * len(row) + own)[-len(row) :]
                if part != row and any(size != 1 for size in part):
                    return False
        return self.keeps_mask(options, operands)


class _AddNorm(_RowNorm):
    """The same with work before the norm, under a name of its own in profiles and reports."""

    name = "dropout_add_row_norm"


NORM, ADD_NORM = _RowNorm(), _AddNorm()


def operator_for(formula: Formula) -> FormulaOperator:
    return ADD_NORM if formula.p or len(formula.prologue_operands) > 1 else NORM


def bound(formula: Formula, norm: RowNorm) -> Callable[..., Sequence[Tensor]]:
    """The function from any operands to the formula's outputs, which further ones may follow.

    Kernels serve only if the first operand is a tensor.
    """
    return functools.partial(operator_for(formula), RowNormOptions(formula, *norm))
