"""A formula: an elementwise function of tensors, traced into a list of torch's operations."""

from __future__ import annotations

import functools
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fusedopt.runtime.compat.torch_autograd import constant_when_compiled
from fusedopt.tracing.language import Value
from fusedopt.tracing.operations import OPERATIONS
from fusedopt.tracing.program import ordered
from fusedopt.tracing.symbols import Symbol, leaf, normalized, record, untraceable, value_of

__all__ = ["Formula", "Step", "cached", "normalized", "trace"]

MOST_CACHED = 1024  # formulas of one builder; a dropout schedule makes one for each probability
SHAPED_BY_FIRST = "type_as", "normalized"  # their other arguments take no part in broadcasting
_Builder = TypeVar("_Builder", bound=Callable[..., Any])
_interned: weakref.WeakValueDictionary[str, Formula] = weakref.WeakValueDictionary()


class Step(NamedTuple):
    """One operation.

    Beside those of `OPERATIONS` there are "operand", "number", "cast", "type_as", "assign" (what an
    in-place operation leaves in its second argument), "dropout" and "normalized".
    """

    op: str
    args: tuple[int, ...]  # earlier steps
    detail: Any = None  # the number, the dtype's name, `p`, or which of weight and bias there are


class Formula:
    """Its first steps are the operands. Equal formulas are one object, so comparing is free."""

    def __init__(self, text: str) -> None:
        self.operands, steps, results = json.loads(text)
        self.text: str = text
        self.steps = tuple(
            Step(op, tuple(args), tuple(detail) if isinstance(detail, list) else detail)
            for op, args, detail in [*[("operand", (), None)] * self.operands, *steps]
        )
        self.results: tuple[int, ...] = tuple(results)  # the step of each output
        self.outputs = len(results)
        distinct = list(dict.fromkeys(results))
        self.places = tuple(map(distinct.index, results))  # of each among the distinct outputs
        self.norm, self.dropout = (self._only(op) for op in ("normalized", "dropout"))
        self.has_norm = self.norm is not None
        self.p: float = 0.0 if self.dropout is None else self.steps[self.dropout].detail
        self.parameters: tuple[int | None, ...] = None, None
        if self.norm is not None:
            given = iter(self.steps[self.norm].args[1:])
            present = self.steps[self.norm].detail
            self.parameters = tuple(next(given) if there else None for there in present)
        # For each step, the operands whose shapes broadcast to its own.
        sources: list[tuple[int, ...]] = [(index,) for index in range(self.operands)]
        for step in self.steps[self.operands :]:
            shaping = step.args[:1] if step.op in SHAPED_BY_FIRST else step.args
            sources.append(tuple(sorted({each for arg in shaping for each in sources[arg]})))
        self.sources = tuple(sources)
        self.prologue_operands = () if self.norm is None else sources[self.norm]
        read = {operand for result in results for operand in sources[result]}
        self.used = tuple(sorted(read.union(p for p in self.parameters if p is not None)))

    def differentiable_in(self, step: int) -> set[int]:
        """The operands to which autograd would pass a step's gradient, if only as zeros."""
        reached = {step}
        for index in range(step, self.operands - 1, -1):
            op, args, detail = self.steps[index]
            is_boolean = detail == "bool" or (op in OPERATIONS and OPERATIONS[op].boolean)
            if index in reached and not is_boolean and op != "detach":
                reached.update(args[:1] if op in ("type_as", "assign") else args)
        return {index for index in reached if index < self.operands}

    def _only(self, op: str) -> int | None:
        found = [index for index, step in enumerate(self.steps) if step.op == op]
        if len(found) > 1:
            raise untraceable(f"more than one `{op}`")
        return found[0] if found else None

    @staticmethod
    def parse(text: str) -> Formula:
        """The formula whose `text` this is."""
        return _interned.get(text) or _interned.setdefault(text, Formula(text))

    def __repr__(self) -> str:
        return f"Formula({self.text})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Formula.parse, (self.text,)

    def replay(self, operands: Any, replaced: dict[int, Any] | None = None) -> list[Any]:
        """Every step, as a part of another trace. `replaced` gives some steps other values."""
        values = list(operands)
        for index, (op, args, detail) in enumerate(self.steps[self.operands :], self.operands):
            arguments = [values[arg] for arg in args]
            if replaced and index in replaced:
                values.append(replaced[index])
            elif op == "number":
                values.append(detail)
            elif op == "dropout":
                values.append(arguments[0].dropout(detail))
            else:
                values.append(record(op, *arguments, detail=detail))
        return values

    def inline(self, *operands: Any) -> tuple[Any, ...]:
        """The outputs, as a part of another trace."""
        values = self.replay(operands)
        return tuple(values[result] for result in self.results)


@torch.enable_grad()  # so that a function which turns gradients off is always noticed
def trace(function: Callable[..., Any], count: int) -> Formula:
    """The formula of a function of `count` tensors or numbers, which returns one or a sequence."""
    return trace_in_callers_mode(function, count)


def trace_in_callers_mode(function: Callable[..., Any], count: int) -> Formula:
    """As `trace`, for a function that may ask whether gradients are on. It holds for this mode."""
    returned = function(*(Symbol(operand, is_argument=True) for operand in _operands(count)))
    outputs = returned if isinstance(returned, tuple | list) else [returned]
    if not outputs or not all(isinstance(output, Symbol) for output in outputs):
        raise untraceable("a result that is not computed from its arguments")
    return formula_of(list(map(value_of, outputs)), count)


def _operands(count: int) -> list[Value]:
    return [leaf("operand", index) for index in range(count)]


def formula_of(results: Sequence[Value], count: int) -> Formula:
    """The formula with these traced values of `count` operands as its outputs."""
    index = {value: at for at, value in enumerate(ordered([*_operands(count), *results]))}
    steps = [
        (v.op, [index[arg] for arg in v.args], v.detail[0] if v.op == "dropout" else v.detail)
        for v in list(index)[count:]
    ]
    parts = count, steps, [index[result] for result in results]
    return Formula.parse(json.dumps(parts, separators=(",", ":")))


def cached(build: _Builder) -> _Builder:
    """Cache a function of constants and formulas. Dynamo calls it, and does not trace it."""
    remembered = functools.lru_cache(MOST_CACHED)(build)

    @constant_when_compiled
    def while_compiling(are_formulas: tuple[bool, ...], *arguments: Any) -> Any:
        pairs = zip(arguments, are_formulas, strict=True)
        return remembered(*(Formula.parse(each) if is_text else each for each, is_text in pairs))

    @functools.wraps(build)
    def call(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            return remembered(*arguments)
        are_formulas = tuple([isinstance(each, Formula) for each in arguments])
        return while_compiling(are_formulas, *[_constant(each) for each in arguments])

    return call  # type: ignore[return-value]


def _constant(argument: Any) -> Any:
    """What Dynamo can pass on. It takes no objects, and may have made a number a symbol."""
    if isinstance(argument, Formula):
        return argument.text
    if isinstance(argument, (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        return guard_scalar(argument)
    if type(argument) is tuple:
        return tuple([_constant(each) for each in argument])
    return argument
