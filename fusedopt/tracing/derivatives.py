"""A formula in primitives, and its gradients.

Between steps this is reverse mode, as in autograd. Inside a step it is forward mode, in which a
`where` selects among slopes and multiplies none by zero. So a defined operation gets the derivative
that one would write by hand, and a slope of zero stops even an infinite gradient.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from fusedopt.tracing.formula import Formula
from fusedopt.tracing.language import Kind, Value, node
from fusedopt.tracing.operations import CLAMPS_TO_TENSORS, OPERATIONS
from fusedopt.tracing.program import ordered
from fusedopt.tracing.symbols import Symbol, leaf, record, value_of

ZERO, ONE = value_of(0.0), value_of(1.0)
NOISE = leaf("noise")  # dropout's factor
NORMED = leaf("normed")  # the norm's result before its weight and bias
NORM_GRAD = leaf("norm_grad")  # the gradient of the norm's argument, which the family computes
_SHORT_FLOATS = torch.float16, torch.bfloat16
_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"


def _apply(op: str, *args: Value) -> Value:
    return record(op, *map(Symbol, args)).value


def _number(value: Value) -> float | None:
    return value.detail if value.op == "number" else None


def _factored(value: Value) -> tuple[float, Value]:
    """A constant and what it multiplies."""
    if value.op == "number":
        return value.detail, ONE
    if value.op == "mul":
        for constant, rest in value.args, value.args[::-1]:
            if constant.op == "number":
                factor, rest = _factored(rest)
                return constant.detail * factor, rest
    return 1.0, value


def _selects(value: Value) -> bool:
    """Whether a `where` has a constant branch, so that a product is better taken inside it."""
    return value.op == "where" and any(b.op == "number" or _selects(b) for b in value.args[1:])


def _where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return chosen if chosen is otherwise else _apply("where", condition, chosen, otherwise)


def _times(a: Value, b: Value) -> Value:
    if _number(a) == 0 or _number(b) == 0:
        return ZERO
    for choice, other in (a, b), (b, a):
        if _selects(choice):
            condition, chosen, otherwise = choice.args
            return _where(condition, _times(chosen, other), _times(otherwise, other))
    (first, a), (second, b) = _factored(a), _factored(b)
    product = b if a is ONE else a if b is ONE else _apply("mul", a, b)
    factor = value_of(float(first * second))
    return (
        product if factor is ONE else factor if product is ONE else _apply("mul", factor, product)
    )


def _plus(a: Value, b: Value) -> Value:
    if _number(a) == 0 or _number(b) == 0:
        return b if _number(a) == 0 else a
    if a is b:
        return _times(value_of(2.0), a)
    if a.op == b.op == "where" and a.args[0] is b.args[0]:
        return _where(a.args[0], *map(_plus, a.args[1:], b.args[1:]))
    return _apply("add", a, b)


def _in_primitives(result: Any) -> Value:
    """A symbol or a number, with each defined operation replaced by its definition."""
    root = value_of(result)
    expanded: dict[Value, Value] = {}
    for value in ordered([root], _inside_step):
        args = [expanded[arg] for arg in _inside_step(value)]
        operation = OPERATIONS.get(value.op)
        if operation is None:
            expanded[value] = value
        elif operation.definition:
            expanded[value] = _in_primitives(operation.definition(*map(Symbol, args)))
        else:
            expanded[value] = _apply(value.op, *args)
    return expanded[root]


def _inside_step(value: Value) -> Sequence[Value]:
    return () if value.op == "step" else value.args


def slope(result: Value, argument: Value) -> Value:
    """The derivative of one step's expression by one of its arguments."""
    slopes = {argument: ONE}
    for value in ordered([result], _inside_step):
        rule = value.op in OPERATIONS and OPERATIONS[value.op].slopes
        if rule and any(arg in slopes for arg in value.args):
            total = ZERO
            partials = rule(Symbol(value), *map(Symbol, value.args))
            for arg, partial in zip(value.args, partials, strict=True):
                if arg in slopes:
                    total = _plus(total, _times(_in_primitives(partial), slopes[arg]))
            slopes[value] = total
    return slopes.get(result, ZERO)


def _opaque(value: Value, index: Any = None, rounding: torch.dtype | None = None) -> Value:
    """A value that no simplification looks into."""
    return node("step", value, detail=(index, rounding))


class Gradients(NamedTuple):
    """Functions of the operands and of the leaves `NOISE`, `NORMED`, `NORM_GRAD` and "grad"."""

    operands: list[Value | None]  # for each element, before any sum over a broadcast
    normed: Value | None  # of `NORMED`, if it is needed


class Lowered:
    """A formula for operands of known types. `values` has a "step" node for each step.

    A type of None marks a number. The steps in `rounded` are rounded to their types, as are casts.
    """

    def __init__(
        self, formula: Formula, dtypes: Sequence[torch.dtype | None], rounded: Collection[int]
    ) -> None:
        self.formula, self.dtypes = formula, dtypes
        self.values: list[Value] = []
        for index, step in enumerate(formula.steps):
            if step.op == "number":
                self.values.append(value_of(float(step.detail)))
                continue
            dtype = dtypes[index]
            narrows = step.op in ("cast", "type_as") and dtype != dtypes[step.args[0]]
            rounds = dtype in _SHORT_FLOATS and (narrows or index in rounded)
            expression = _in_primitives(self._expression(index))
            self.values.append(_opaque(expression, index, dtype if rounds else None))

    def _expression(self, index: int) -> Any:
        op, args, detail = self.formula.steps[index]
        arguments = [Symbol(self.values[arg]) for arg in args]
        if op == "operand":
            return Symbol(leaf("operand", index))
        if op in ("cast", "type_as", "assign"):
            converts = self.dtypes[index] == torch.bool and arguments[0].value.kind is Kind.REAL
            return arguments[0] != 0 if converts else arguments[0]
        if op == "dropout":  # a product, so that a dropped NaN stays NaN, as in torch
            return arguments[0] * Symbol(NOISE)
        if op == "normalized":
            result = Symbol(NORMED) * arguments[1] if detail[0] else Symbol(NORMED)
            return result + arguments[-1] if detail[1] else result
        if op in CLAMPS_TO_TENSORS and self.dtypes[args[1]] is not None:
            return CLAMPS_TO_TENSORS[op](*arguments)
        if op in _COMPARISONS:
            # torch rounds a number to the tensor's type, so a bf16 -1e4 equals the number -1e4.
            dtypes = {self.dtypes[arg] for arg in args}
            for short in dtypes.intersection(_SHORT_FLOATS) if None in dtypes else ():
                arguments = [Symbol(_opaque(each.value, None, short)) for each in arguments]
        return record(op, *arguments)

    def expression(self, index: int) -> Value:
        """A step in terms of its arguments."""
        return self.values[index].args[0]

    def gradients(
        self, results: Sequence[int | None], needs: Sequence[bool], to_norm: bool = False
    ) -> Gradients:
        """`results` has the step of each output, or None for one that has no gradient.

        With `to_norm`, the gradient of `NORMED` is wanted for its own sake.
        """
        steps, count = self.formula.steps, self.formula.operands
        needed = list(needs)
        for step, dtype in zip(steps[count:], self.dtypes[count:], strict=True):
            wanted = any(needed[arg] for arg in step.args) or (to_norm and step.op == "normalized")
            needed.append(wanted and dtype != torch.bool)
        grads: dict[int, Value] = {}

        def add(index: int, grad: Value) -> None:
            if needed[index] and _number(grad) != 0:
                grads[index] = _apply("add", grads[index], grad) if index in grads else grad

        for output, result in enumerate(results):
            if result is not None:
                add(result, leaf("grad", output))
        normed = None
        for index in range(len(steps) - 1, count - 1, -1):
            if index not in grads:
                continue
            grad, expression = grads[index], self.expression(index)
            grad = _opaque(grad) if grad.op in OPERATIONS else grad
            for arg in dict.fromkeys(steps[index].args):
                if needed[arg]:
                    add(arg, _times(slope(expression, self.values[arg]), grad))
            if steps[index].op == "normalized" and (to_norm or needed[steps[index].args[0]]):
                normed = _times(slope(expression, NORMED), grad)
                add(steps[index].args[0], NORM_GRAD)
        # Zeros, as through `round`, are not None: an optimizer would skip the parameter.
        reached = [self.formula.differentiable_in(step) for step in results if step is not None]
        zeros = {index: ZERO for operands in reached for index in operands if needs[index]}
        found = [(zeros | grads).get(index) for index in range(count)]
        return Gradients([_bare(grad) for grad in found], _bare(normed))


def _bare(grad: Value | None) -> Value | None:
    """Without the wrapper that `gradients` gave it, so that equal gradients are one node."""
    wrapped = grad is not None and grad.op == "step" and grad.detail[0] is None
    return grad.args[0] if grad is not None and wrapped else grad
