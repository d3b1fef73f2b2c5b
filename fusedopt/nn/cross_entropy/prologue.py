"""The elementwise function that a loss applies to its logits: a soft cap, a scale, or any other."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from fusedopt.nn.core.activations import prepared
from fusedopt.nn.core.formula_reference import NUMBER, WHOLE, evaluate, step_dtypes
from fusedopt.tracing.formula import Formula, cached, trace


class Prologue(NamedTuple):
    """A formula of the logits and some numbers. New numbers compile nothing."""

    formula: Formula | None = None  # None leaves the logits as they are
    numbers: tuple[float, ...] = ()

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        return (
            logits if self.formula is None else evaluate(self.formula, (logits, *self.numbers))[0]
        )

    def dtype(self, logits: torch.dtype, autocast: bool = False) -> torch.dtype:
        """The type that torch gives the result."""
        return logits if self.formula is None else _result_dtype(self.formula, logits, autocast)


NO_PROLOGUE = Prologue()
_SCALE = trace(lambda logits, scale: logits * scale, 2)
_SOFT_CAP = trace(lambda logits, inverse, cap: torch.tanh(logits * inverse) * cap, 3)


@cached
def _result_dtype(formula: Formula, logits: torch.dtype, autocast: bool) -> Any:
    roles = [(logits, WHOLE), *[(None, NUMBER)] * (formula.operands - 1)]
    return step_dtypes(formula, roles, autocast, False)[formula.results[0]]


@cached
def _composed(outer: Formula, *parts: Formula | str | None) -> Formula:
    """`outer` of parts that are each a formula of the logits, None for the logits, or "number"."""

    def function(logits: Any, *numbers: Any) -> Any:
        rest = iter(numbers)
        operands: list[Any] = []
        for part in parts:
            if isinstance(part, Formula):
                operands += part.inline(logits, *[next(rest) for _ in range(part.operands - 1)])
            else:
                operands.append(logits if part is None else next(rest))
        return outer.inline(*operands)

    counts = [part.operands - 1 if isinstance(part, Formula) else int(bool(part)) for part in parts]
    return trace(function, 1 + sum(counts))


def composed(outer: Formula, operands: Sequence[Prologue | float]) -> Prologue:
    """`outer` of numbers, and of prologues of the same logits."""
    parts: list[Any] = []
    numbers: tuple[float, ...] = ()
    for operand in operands:
        parts.append(operand.formula if isinstance(operand, Prologue) else "number")
        numbers += operand.numbers if isinstance(operand, Prologue) else (float(operand),)
    return Prologue(_composed(outer, *parts), numbers)


def checked_number(name: str, value: Any, above: float = -math.inf) -> float:
    if type(value) not in (float, int) and not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, but got {type(value).__name__}")
    if not above < value < math.inf:
        wanted = "finite" if above == -math.inf else f"finite and above {above}"
        raise ValueError(f"{name} must be {wanted}, but got {value}")
    return float(value)


def as_prologue(transform: Any) -> Prologue | None:
    """None if a user's function of the logits must be called as it is."""
    if transform is None or isinstance(transform, Prologue):
        return NO_PROLOGUE if transform is None else transform
    if not callable(transform):
        raise TypeError(f"logit_transform must be a function, but got {type(transform).__name__}")
    if callable(formula := prepared(transform)):
        return None
    if formula.dropout is not None:
        raise ValueError("logit_transform cannot have a dropout")
    return Prologue(formula)


def prologue_for(first: Prologue | None, scale: Any, cap: Any) -> Prologue:
    """A prologue, and then the losses' scale and cap, as one function."""
    prologue = NO_PROLOGUE if first is None else first
    if scale is not None:
        prologue = composed(_SCALE, (prologue, checked_number("logit_scale", scale)))
    if cap is not None:
        cap = checked_number("softcap", cap, above=0)
        prologue = composed(_SOFT_CAP, (prologue, 1 / cap, cap))
    return prologue
