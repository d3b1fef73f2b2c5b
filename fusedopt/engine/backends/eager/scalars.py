"""A program's per-tensor values for the PyTorch back end: Python numbers, or device tensors."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.backends.eager.operations import dtype_of, operation
from fusedopt.engine.rows import scalar_dtype
from fusedopt.tracing.language import Kind, Value
from fusedopt.tracing.program import Attribute, Program, ScalarState, off_host, spell

_WRAPPED = "(({}) + 0x80000000 & 0xFFFFFFFF) - 0x80000000"
# Python raises where a device gives an infinity or a NaN.
_SPECIAL = {
    "int add": _WRAPPED.format("{} + {}"),
    "int sub": _WRAPPED.format("{} - {}"),
    "int mul": _WRAPPED.format("{} * {}"),
    "shift_left": _WRAPPED.format("{} << {}"),
    "shift_right_logical": _WRAPPED.format("({} & 0xFFFFFFFF) >> {}"),
    "div": "{0} / {1} if {1} else {0} * copysign(inf, {1})",
    "sqrt": "sqrt({0}) if {0} >= 0 else nan",
    "log": "log({0}) if {0} > 0 else nan if {0} else -inf",
    "exp": "inf if {0} > 709.78 else exp({0})",
    "sign": "float(({0} > 0) - ({0} < 0))",
    "maximum": "{0} if {0} > {1} or {0} != {0} else {1}",
    "minimum": "{0} if {0} < {1} or {0} != {0} else {1}",
    "lerp": "{0} + {2} * ({1} - {0}) if {2} < 0.5 else {1} - (1 - {2}) * ({1} - {0})",
    "where": "{1} if {0} else {2}",
    "to_int": _WRAPPED.format("int({})"),
    "to_real": "float({})",
}


@functools.cache
def on_host(program: Program) -> Callable[..., Any]:
    """A function of a group, the scalar state's values and those of the attributes.

    It returns None for a skip, and otherwise the new scalar state and the scalars.
    """
    names = program.names
    inputs = {
        each: f"input{i}" for i, each in enumerate([*program.scalar_state, *program.attributes])
    }
    lines = [f"def prologue(group, {', '.join(inputs.values())}):"]
    for value in program.prologue:
        if value.op == "constant":
            text = repr(value.detail)
        elif value.op == "hyperparameter":
            item = "" if value.detail.item is None else f"[{value.detail.item}]"
            text = f"float(group[{value.detail.key!r}]{item})"
        elif not value.args:
            text = inputs[value.detail]
        else:
            text = spell(value, [names[arg] for arg in value.args], _SPECIAL)
        lines.append(f"{names[value]} = {text}")
        if value is program.skip:
            lines.append(f"if {names[value]}: return None")
    results = program.scalar_stores.values(), program.scalars
    lines.append("return " + ", ".join(f"[{', '.join(names[v] for v in r)}]" for r in results))
    namespace = vars(math).copy()
    exec("\n    ".join(lines), namespace)
    return namespace["prologue"]


def on_device(
    program: Program,
    group: Mapping[str, Any],
    inputs: Mapping[ScalarState | Attribute, Sequence[Tensor]],
    device: torch.device,
) -> dict[Value, Tensor]:
    """Every per-tensor value as a vector over some rows, without reading one back."""
    real = scalar_dtype(device)
    values: dict[Value, Tensor] = {}
    for value in program.prologue:
        if value.op in ("scalar_state", "attribute"):
            result = torch.stack(list(inputs[value.detail])).to(dtype_of(value, real))
        elif value.args:
            result = operation(value, real)(*(values[arg] for arg in value.args))
        else:
            number = value.detail.of(group) if value.op == "hyperparameter" else value.detail
            if off_host(number):
                result = number.to(device, real).reshape(1)
            else:
                number = float(number) if value.kind is Kind.REAL else number
                result = torch.full((1,), number, dtype=dtype_of(value, real), device=device)
        values[value] = result
    return values
