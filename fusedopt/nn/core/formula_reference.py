"""A formula by PyTorch's operators, and the types that they give."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.tracing.formula import SHAPED_BY_FIRST, Formula, Step
from fusedopt.tracing.operations import OPERATIONS

Norm = Callable[[Any, Any, Any], Any]  # of a value, a weight and a bias
NUMBER, SCALAR, BROADCAST, WHOLE = range(4)  # what an operand is; SCALAR is a 0-d tensor


def _assigned(new: Any, old: Any) -> Any:
    """What an in-place operation would leave in `old`."""
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)):
        return new
    if new.shape != old.shape or (new.is_floating_point() and not old.is_floating_point()):
        return old.clone().add_(new)  # raises torch's error
    return new.to(old.dtype) if new.stride() == old.stride() else torch.empty_like(old).copy_(new)


def run_step(step: Step, arguments: Sequence[Any], norm: Any, dropout: Any) -> Any:
    op, detail = step.op, step.detail  # torch 2.11's Dynamo cannot unpack it
    if op == "number":
        return detail
    if op == "cast":
        return arguments[0].to(getattr(torch, detail))
    if op == "type_as":
        return arguments[0].to(arguments[1].dtype)
    if op == "assign":
        return _assigned(*arguments)
    if op == "dropout":
        return dropout(arguments[0], detail)
    if op == "normalized":
        weight, bias = arguments[1] if detail[0] else None, arguments[-1] if detail[1] else None
        return norm(arguments[0], weight, bias)
    return OPERATIONS[op].reference(*arguments)


def evaluate(
    formula: Formula,
    operands: Sequence[Any],
    norm: Norm | None = None,
    dropout: Callable[[Any, float], Any] = F.dropout,
) -> tuple[Any, ...]:
    """The outputs."""
    if len(operands) != formula.operands:
        raise TypeError(f"the formula takes {formula.operands} operands, but got {len(operands)}")
    values = list(operands)
    for step in formula.steps[formula.operands :]:
        values.append(run_step(step, [values[arg] for arg in step.args], norm, dropout))
    return tuple([values[result] for result in formula.results])


def _promoted(arguments: Sequence[tuple[Any, int]], real_number: bool) -> torch.dtype:
    """torch's rule: among floats, tensors with dimensions decide, then 0-d ones, then numbers."""
    floats = [(d, role) for d, role in arguments if d is not None and d.is_floating_point]
    deciding = [d for d, role in floats if role > SCALAR] or [d for d, _ in floats]
    if deciding:
        return functools.reduce(torch.promote_types, deciding)
    return torch.get_default_dtype() if real_number else torch.int64


def step_dtypes(
    formula: Formula, operands: Sequence[tuple[Any, int]], autocast: bool, norm_upcasts: bool
) -> list[torch.dtype | None]:
    """Each step's type, from each operand's type and role. A number has None.

    int64 stands for any result of arithmetic on no float at all, which kernels do not compute.
    """
    found = list(operands)
    for op, args, detail in formula.steps[formula.operands :]:
        given = [found[arg] for arg in args]
        shaping = given[:1] if op in SHAPED_BY_FIRST else given
        role = max((role for _, role in shaping), default=NUMBER)
        if role == NUMBER:
            dtype = None
        elif op == "cast":
            dtype = getattr(torch, detail)
        elif op in ("type_as", "assign"):
            dtype = given[1][0]
        elif op == "normalized" and norm_upcasts:
            dtype = torch.float32
        elif op in ("normalized", "dropout", "masked_fill", "hardtanh", "threshold"):
            dtype = given[0][0] if given[0][0] != torch.bool else torch.int64
        elif OPERATIONS[op].boolean:
            on_bools = all(dtype == torch.bool for dtype, _ in given)
            dtype = torch.bool if on_bools or not op.startswith("bitwise") else torch.int64
        else:
            numbers = [formula.steps[arg] for arg in args if found[arg][1] == NUMBER]
            dtype = _promoted(given, any(type(n.detail) not in (int, bool) for n in numbers))
            reciprocal = op == "div" and given[0][1] == NUMBER  # as torch computes `1 / x`
            if autocast and dtype.is_floating_point and (OPERATIONS[op].upcasts or reciprocal):
                dtype = torch.float32
            if op == "where" and given[0][0] != torch.bool:
                dtype = torch.int64
        found.append((dtype, role))
    return [dtype for dtype, _ in found]
