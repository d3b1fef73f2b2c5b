"""A formula for given operands: the types of its results, what backward keeps, and its code."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.nn.core import formula_code
from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.formula_reference import (
    BROADCAST,
    NUMBER,
    SCALAR,
    WHOLE,
    Norm,
    run_step,
    step_dtypes,
)
from fusedopt.nn.core.operator import FLOATS
from fusedopt.runtime.replay.plan import Spec
from fusedopt.tracing import derivatives
from fusedopt.tracing.derivatives import NORMED, Gradients, Lowered
from fusedopt.tracing.formula import MOST_CACHED, Formula, cached
from fusedopt.tracing.language import Value
from fusedopt.tracing.program import ordered

MOST_OPERANDS = 32  # the C++ autograd node tells its inputs apart by the bits of one word
_MASKS = torch.bool, torch.uint8, torch.int32, torch.int64  # read as fp32, as torch converts them
Roles = tuple[tuple[Any, int], ...]  # each operand's dtype, or None for a number, and its role


def _roles(operands: Sequence[Any], shape: Any) -> Roles:
    roles: list[tuple[Any, int]] = []
    for operand in operands:
        if not isinstance(operand, (Tensor, Spec)):
            roles.append((None, NUMBER))
        elif len(operand.shape) == 0:
            roles.append((operand.dtype, SCALAR))
        else:
            roles.append((operand.dtype, WHOLE if operand.shape == shape else BROADCAST))
    return tuple(roles)


@cached
def _computable(formula: Formula, roles: Roles, absent: tuple[bool, ...]) -> bool:
    """Whether fp32 arithmetic gives what torch does. Autocast has no bearing on that."""
    if not len(roles) == formula.operands <= MOST_OPERANDS:
        return False
    dtypes = step_dtypes(formula, roles, False, False)
    for (op, args, _), dtype in zip(formula.steps, dtypes, strict=True):
        if dtype not in (None, *FLOATS, *(_MASKS if op == "operand" else [torch.bool])):
            return False
        if any(arg < formula.operands and absent[arg] for arg in args):
            return False
        large = dtype == torch.bool and any(dtypes[arg] in _MASKS[2:] for arg in args)
        if large and not all(_is_small(formula, arg) or arg == args[0] for arg in args):
            return False  # integers above 2^24 would compare equal
    return all(dtypes[result] in FLOATS for result in formula.results)


def _is_small(formula: Formula, index: int) -> bool:
    op, _, detail = formula.steps[index]
    return op == "number" and abs(detail) < 2**24


def supports(formula: Formula, operands: Sequence[Any]) -> bool:
    """Whether kernels can compute the formula for operands of these types."""
    roles = _roles(operands, None)
    kinds = [type(operand) for operand in operands]
    if int in kinds and any(dtype is not None and dtype not in FLOATS for dtype, _ in roles):
        return False  # a mask times an integer is no float
    return _computable(formula, roles, tuple([operand is None for operand in operands]))


def bind(
    formula: Formula,
    operands: Sequence[Any],
    shape: Any,
    autocast: bool,
    norm_upcasts: bool = False,
    saves_outputs: bool = True,
    saves_bit: bool = False,
    to_norm: bool = False,
) -> Any:
    """The `Binding` for specs or tensors that broadcast to `shape`; None unless `supports`.

    With `norm_upcasts` the norm gives fp32. `saves_outputs` lets backward keep a sum in place of
    its terms, and `saves_bit` one boolean for each element. With `to_norm`, backward can always
    recompute the norm's argument and give its result's gradient, as parameters outside the formula
    need.
    """
    needs = [getattr(each, "requires_grad", False) for each in operands]
    settings = autocast, norm_upcasts, saves_outputs, saves_bit, to_norm, torch.get_default_dtype()
    return _bind(formula, _roles(operands, shape), tuple(needs), *settings)


@functools.lru_cache(MOST_CACHED)
def _bind(formula: Formula, roles: Roles, needs: tuple[bool, ...], *settings: Any) -> Any:
    computable = _computable(formula, roles, (False,) * len(roles))
    return Binding(formula, roles, needs, *settings[:-1]) if computable else None


class Binding:
    """See `bind`. A *slot* is an index into the operands followed by the outputs."""

    def __init__(
        self,
        formula: Formula,
        roles: Roles,
        needs: tuple[bool, ...],
        autocast: bool,
        norm_upcasts: bool,
        saves_outputs: bool,
        saves_bit: bool,
        to_norm: bool,
    ) -> None:
        self.formula, self._to_norm = formula, to_norm
        self._whole = {index for index, (_, role) in enumerate(roles) if role == WHOLE}
        self._dtypes: list[Any] = step_dtypes(formula, roles, autocast, norm_upcasts)
        # All are rounded, saved or not, so that results do not depend on what needs a gradient.
        candidates = self._worth_saving() if saves_outputs else []
        self._lowered = Lowered(formula, self._dtypes, candidates)
        self._backward: dict[Any, Code] = {}

        gradients = self._lowered.gradients(formula.results, needs, to_norm)
        choices = [each for size in range(3) for each in itertools.combinations(candidates, size)]
        self._kept = min(choices, key=lambda kept: self._bytes(gradients, kept, None))
        self._bit: tuple[int, Value] | None = None  # a step, and its slope
        if saves_bit:
            bits = [None, *self._two_sloped()]
            self._bit = min(bits, key=lambda bit: self._bytes(gradients, self._kept, bit))
        self.bit = self._bit is not None

        self.results = (*formula.results, *(s for s in self._kept if s not in formula.results))
        self.dtypes = tuple(self._dtypes[result] for result in self.results)
        self.same_as = tuple(map(self.results.index, self.results))
        read = self._read(gradients, self._kept, self._bit)
        self.saved = tuple(sorted(map(self._slot, read)))

    @property
    def argument(self) -> int | None:
        """The slot of a tensor that has the values of the norm's argument, if there is one."""
        steps, dtypes = self.formula.steps, self._dtypes
        step = None if self.formula.norm is None else steps[self.formula.norm].args[0]
        while step is not None and step >= self.formula.operands and step not in self.results:
            widens = (
                steps[step].op in ("cast", "type_as", "assign") and dtypes[step] == torch.float32
            )
            step = steps[step].args[0] if widens else None
        return None if step is None else self._slot(step)

    def _worth_saving(self) -> list[int]:
        """The steps that join several whole operands, and the outputs on the way to the norm."""
        formula, found = self.formula, []
        wholes = [self._whole.intersection(sources) for sources in formula.sources]
        after_norm, before_norm = {formula.norm}, {formula.norm}
        for index, step in reversed(list(enumerate(formula.steps))):
            before_norm.update(step.args if index in before_norm else ())
        for index, step in enumerate(formula.steps):
            if index in after_norm or after_norm.intersection(step.args):
                after_norm.add(index)
            elif step.args and self._dtypes[index] in FLOATS and wholes[index]:
                joins = all(wholes[index] != wholes[arg] for arg in step.args)
                if joins or (index in formula.results and index in before_norm):
                    found.append(index)
        return found

    def _two_sloped(self) -> list[tuple[int, Value]]:
        """The steps, such as ReLU, whose slope is one of two numbers."""
        found = []
        for index, (_, args, _) in enumerate(self.formula.steps):
            if args and all(self.formula.steps[arg].op == "number" for arg in args[1:]):
                argument = self._lowered.values[args[0]]
                slope = derivatives.slope(self._lowered.expression(index), argument)
                if slope.op == "where" and all(arg.op == "number" for arg in slope.args[1:]):
                    found.append((index, slope))
        return found

    def _slot(self, step: int) -> int:
        count = self.formula.operands
        return step if step < count else count + self.results.index(step)

    def _norm_input(self) -> Value | None:
        norm = self.formula.norm
        return None if norm is None else self._lowered.values[self.formula.steps[norm].args[0]]

    def _read(self, gradients: Gradients, kept: Collection[int], bit: Any) -> list[int]:
        """The operands and the kept steps that these gradients are computed from."""
        given = {
            self._lowered.values[step]: step for step in (*range(self.formula.operands), *kept)
        }
        condition = bit and bit[1].args[0]

        def inputs(value: Value) -> Sequence[Any]:
            if value is NORMED:
                return [self._norm_input()]
            return () if value in given or value is condition else value.args

        roots = [grad for grad in gradients.operands if grad is not None]
        roots += [] if gradients.normed is None else [gradients.normed, NORMED]
        reached = [given[value] for value in ordered(roots, inputs) if value in given]
        return [step for step in reached if self._dtypes[step] is not None]

    def _bytes(self, gradients: Gradients, kept: Collection[int], bit: Any) -> float:
        """Saved for each element. A tie goes to an output, which saves recomputing it."""
        total = 0.0 if bit is None else 1 / 8
        for step in self._read(gradients, kept, bit):
            if step in kept:
                total += self._dtypes[step].itemsize + (
                    -0.01 if step in self.formula.results else 0.5
                )
            elif step in self._whole:
                total += self._dtypes[step].itemsize
        return total

    def _condition(self) -> Value | None:
        return None if self._bit is None else self._bit[1].args[0]

    @functools.cached_property
    def forward(self) -> Code:
        outputs = [self._lowered.values[result] for result in self.results]
        return formula_code.forward(self._norm_input(), outputs, self._condition())

    def backward(self, arrived: Sequence[bool], needs: Sequence[bool]) -> Code:
        """The code for the gradients that came for the outputs, and are needed of the operands."""
        key = tuple(arrived), tuple(needs)
        if key not in self._backward:
            results = [r if came else None for r, came in zip(self.results, arrived, strict=True)]
            gradients = self._lowered.gradients(results, needs, self._to_norm)
            stored = {self._lowered.values[step]: self._slot(step) for step in self._kept}
            self._backward[key] = formula_code.backward(
                self._norm_input(), gradients, stored, self._condition()
            )
        return self._backward[key]

    def retrace(
        self,
        operands: Sequence[Any],
        outputs: Sequence[Tensor | None],
        norm: Norm | None,
        noise: Tensor | None,
        bit: Tensor | None = None,
        *,
        cuts: list[tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, ...]:
        """A function in fp32 with the formula's derivatives, from what forward saved.

        Zeros stand in for the operands that it did not save. No derivative reads what they give.
        `cuts` is that of the `Retrace`.
        """
        values = [
            each.float() if isinstance(each, Tensor) and each.is_floating_point() else each
            for each in operands
        ]
        for index, step in list(enumerate(self.formula.steps))[len(values) :]:
            arguments = [values[arg] for arg in step.args]
            if self._bit is not None and bit is not None and index == self._bit[0]:
                slopes = (branch.detail for branch in self._bit[1].args[1:])
                value: Any = arguments[0] * torch.where(bit, *slopes)
            elif step.op == "assign":
                value = arguments[0]
            else:
                value = run_step(step, arguments, norm, lambda x, p: x * noise)
            if index in self._kept and (saved := outputs[self.results.index(index)]) is not None:
                cuts.append((saved.view_as(saved).float(), value))
                value = cuts[-1][0]
            floating = isinstance(value, Tensor) and value.is_floating_point()
            values.append(value.float() if floating else value)
        return tuple(values[result] for result in self.results)
