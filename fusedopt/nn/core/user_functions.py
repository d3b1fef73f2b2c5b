"""Traces a user's function so that its Python takes the branches that it takes on real tensors.

A trace cannot see `x.dtype is torch.half` or `type(number)`. So a function runs with real dtypes
and numbers, and a more general formula serves only if it means the same as the one found that way.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.nn.core.escapes import may_escape
from fusedopt.nn.core.formula_reference import NUMBER, SCALAR, WHOLE, run_step, step_dtypes
from fusedopt.tracing.closures import traces_of
from fusedopt.tracing.formula import Formula, formula_of, trace_in_callers_mode
from fusedopt.tracing.language import Value
from fusedopt.tracing.stand_ins import NeedsRealTensors, StandIns, symbol_of
from fusedopt.tracing.symbols import untraceable

_ACTIVATION_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


def _step_dtypes(formula: Formula, operands: Sequence[Any]) -> list[Any]:
    roles = [
        (each.dtype, WHOLE if each.ndim else SCALAR) if isinstance(each, Tensor) else (None, NUMBER)
        for each in operands
    ]
    return step_dtypes(formula, roles, torch.is_autocast_enabled("cuda"), False)


def dtype_of(operands: Sequence[Any], value: Value) -> torch.dtype:
    """The dtype that torch gives a traced tensor, for these operands."""
    if value.op == "operand":
        return operands[value.detail].dtype
    if value.op == "cast":
        return getattr(torch, value.detail)
    if value.op in ("type_as", "assign"):
        return dtype_of(operands, value.args[1])
    formula = formula_of([value], len(operands))
    dtypes = _step_dtypes(formula, operands)
    for step, dtype in zip(formula.steps, dtypes, strict=True):
        if dtype == torch.int64 and step.op not in ("operand", "cast"):
            raise untraceable("the `dtype` of arithmetic on integers or booleans alone")
    return dtypes[-1]


def _terms(formula: Formula, operands: Sequence[Any], terms: dict[Any, int]) -> list[int]:
    """Number each result in `terms`, so that results with the same meaning get the same number."""
    numbers: dict[int, Any] = {}  # the value of each step that reads no tensor
    found: list[int] = []
    dtypes = None
    for index, step in enumerate(formula.steps):
        term: Any = step.op, *[found[arg] for arg in step.args], step.detail
        if step.op == "operand" and isinstance(operands[index], Tensor):
            term = id(operands[index])
        elif step.op == "operand":
            numbers[index] = float(operands[index])
        elif all(arg in numbers for arg in step.args):
            numbers[index] = run_step(step, [numbers[arg] for arg in step.args], None, None)
        elif step.op == "type_as":
            dtypes = dtypes or _step_dtypes(formula, operands)
            term = "cast", found[step.args[0]], str(dtypes[index]).removeprefix("torch.")
        term = repr(numbers[index]) if index in numbers else term
        found.append(terms.setdefault(term, len(terms)))
    return [found[result] for result in formula.results]


def mean_the_same(*calls: tuple[Formula, Sequence[Any]]) -> bool:
    """Whether these formulas do the same, each on its operands."""
    terms: dict[Any, int] = {}
    first, *others = (_terms(formula, operands, terms) for formula, operands in calls)
    return all(other == first for other in others)


def _trace_activation(function: Callable[[Any], Any], tracer: StandIns) -> Formula:
    def call(x: Any) -> Any:
        returned = tracer.run(function, tracer.stand_in(x.clone()))
        return list(map(symbol_of, returned if isinstance(returned, tuple | list) else [returned]))

    return trace_in_callers_mode(call, 1)


def _for_all_dtypes(function: Callable[[Any], Any]) -> Formula:
    tracer = StandIns()
    formula = _trace_activation(function, tracer)
    for dtype in _ACTIVATION_DTYPES if tracer.gave_dtype else ():
        operands = [torch.empty(1, dtype=dtype, device="meta")]
        actual = _trace_activation(function, StandIns(functools.partial(dtype_of, operands)))
        if not mean_the_same((formula, operands), (actual, operands)):
            raise untraceable("a test of a dtype")
    return formula


def traced(function: Callable[[Any], Any]) -> Formula | None:
    """An activation's one formula for all dtypes, or None if it needs real tensors.

    It gets a temporary, which it may overwrite.
    """
    traces = traces_of(function)
    if "activation" not in traces:
        if not traces.is_kept and may_escape(function):
            return None
        try:
            traces["activation"] = _for_all_dtypes(function)
        except NeedsRealTensors:
            traces["activation"] = None
    return traces["activation"]
