"""Any formula without a norm, as one operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core.formula_operator import FormulaOperator
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.core.operator import may_use_kernels
from fusedopt.tracing.formula import Formula, cached, trace


class PointwiseOptions(NamedTuple):
    formula: Formula


class _Dropout(FormulaOperator):
    """A formula with a dropout, whose mask torch.compile would store."""

    name = "dropout"
    host = "fusedopt.nn.pointwise.launch"
    options = PointwiseOptions

    def accepts(self, options: PointwiseOptions, *operands: Any) -> bool:
        return super().accepts(options, *operands) and self.keeps_mask(options, operands)

    def reference(self, options: PointwiseOptions, *operands: Any) -> Sequence[Tensor]:
        formula = options.formula
        alone = len(formula.steps) == formula.operands + 1
        return evaluate(formula, operands, None, F.dropout if alone else lone_dropout)


class _Activation(_Dropout):
    """A formula with no dropout, which Inductor can fuse with its neighbours."""

    name = "activation"
    inductor_matches = True


DROPOUT, ACTIVATION = _Dropout(), _Activation()


def operator_for(formula: Formula) -> FormulaOperator:
    return DROPOUT if formula.p else ACTIVATION


def bound(formula: Formula) -> Callable[..., Sequence[Tensor]]:
    """The function from any operands to the formula's outputs, which further ones may follow."""
    return functools.partial(operator_for(formula), PointwiseOptions(formula))


def apply(formula: Formula, *operands: Any) -> Sequence[Tensor]:
    """A formula's outputs, for any operands. Kernels serve only if the first is a tensor."""
    return operator_for(formula)(PointwiseOptions(formula), *operands)[: formula.outputs]


@cached
def _dropout_alone(p: float) -> Formula:
    return trace(lambda x: F.dropout(x, p), 1)


def lone_dropout(x: Any, p: float) -> Any:
    """Dropout for the references: with the mask that it has in any kernel, however small `x` is.

    A checkpoint may recompute in one kernel what it first ran step by step.
    """
    return apply(_dropout_alone(p), x)[0] if may_use_kernels(x) else F.dropout(x, p)
