"""Any formula without a norm, as one operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusedopt.nn.core.formula_operator import FormulaOperator
from fusedopt.tracing.formula import Formula


class PointwiseOptions(NamedTuple):
    formula: Formula


class _Dropout(FormulaOperator):
    """A formula with a dropout, whose mask torch.compile would store."""

    name = "dropout"
    host = "fusedopt.nn.pointwise.launch"
    options = PointwiseOptions


class _Activation(_Dropout):
    """A formula with no dropout, which Inductor can fuse with its neighbours."""

    name = "activation"
    inductor_matches = True


DROPOUT, ACTIVATION = _Dropout(), _Activation()


def apply(formula: Formula, *operands: Any) -> Sequence[Tensor]:
    """A formula's outputs, for any operands. Kernels serve only if the first is a tensor."""
    operator = DROPOUT if formula.p else ACTIVATION
    return operator(PointwiseOptions(formula), *operands)[: formula.outputs]
