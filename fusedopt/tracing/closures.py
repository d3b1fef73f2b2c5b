"""Caches what was traced from a user's function, for as long as the function would do the same.

A function may read more than its arguments: a global, a variable around it, `self.slope`. If all
that it reads are constants, known operations and other such functions, they are compared on each
call. Anything else might change unseen, so a function that reads it is traced on each call.
"""

import dis
import functools
import itertools
import math
import types
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fusedopt.tracing.formula import MOST_CACHED
from fusedopt.tracing.symbols import SPELLINGS, untraceable

CONSTANTS = frozenset([bool, int, float, str, type(None), torch.dtype])
_LIBRARIES = frozenset(["torch", "fusedopt", "math", "operator", "_operator"])
_OPERATIONS = frozenset([*SPELLINGS, *(f"{name}_" for name in SPELLINGS), *dir(math), "truediv"])
# The attributes that mean the same on every call. `torch.rand` or `torch.backends` would not.
STEADY_NAMES = frozenset(
    [
        *(name for name in _OPERATIONS if not name.startswith("__")),
        *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
        *("nn", "functional", "special", "expit", "Tensor", "Parameter", "is_tensor", "append"),
        *("dtype", "finfo", "eps", "tiny", "is_floating_point", "itemsize", "promote_types"),
    ]
)
_UNSTEADY_BUILTINS = frozenset(
    ["__import__", "dir", "eval", "exec", "getattr", "globals", "hasattr", "input", "open", "vars"]
)
_TYPED_TENSORS = frozenset(
    f"{kind}Tensor"
    for kind in ("Float", "Double", "Half", "BFloat16", "Bool", "Byte", "Int", "Long")
)
_MOST_VALUES = 200  # only a function that calls itself reads more


class Traces(dict[Any, Any]):
    """What has been traced from one function."""

    # Whether it can tell a stand-in from a number unnoticed, by `type(a)` or `(a > 0) is True`.
    inspects_numbers = False


class _Reads(NamedTuple):
    """What some code reads, also in its inner functions."""

    globals: tuple[str, ...]
    # Where its operations are looked up, and under which names: a patch may replace one.
    namespaces: tuple[dict[str, Any], ...]
    operations: tuple[str, ...]
    inspects_numbers: bool


_known: dict[Any, Traces] = {}


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return sum(map(_instructions, inner), list(dis.get_instructions(code)))


@functools.lru_cache(MOST_CACHED)
def _reads(code: types.CodeType) -> _Reads | None:
    """None if the code may read something that changes unseen."""
    names: dict[str, None] = {}
    attributes, tests_boolean = set(), False
    for each, following in itertools.pairwise(_instructions(code)):
        tests_boolean |= type(each.argval) is bool and following.opname == "IS_OP"
        if each.opname == "LOAD_GLOBAL":
            picks_operation = each.argval == "getattr" and following.opname == "LOAD_GLOBAL"
            if not picks_operation:  # as `getattr(F, name)` does
                names[each.argval] = None
        elif each.opcode in dis.hasname:  # also an import, or an assignment to a global
            attributes.add(each.argval if "LOAD" in each.opname else "")
    if "isinstance" in names and (typed := attributes & _TYPED_TENSORS):  # no stand-in is one
        raise untraceable(f"`isinstance` with `{min(typed)}` (test `dtype`)")
    if not (attributes <= STEADY_NAMES and _UNSTEADY_BUILTINS.isdisjoint(names)):
        return None
    operations = sorted(attributes & _OPERATIONS)
    found = [(vars(m), name) for m in (torch, F) for name in operations if name in vars(m)]
    namespaces, keys = tuple(pair[0] for pair in found), tuple(pair[1] for pair in found)
    return _Reads(tuple(names), namespaces, keys, tests_boolean or "type" in names)


@functools.cache
def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _facts_of(function: Any) -> list[Any] | None:
    """All that decides how a function behaves in a trace, or None if that cannot be known."""
    facts: list[Any] = [
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.get_default_dtype(),
    ]
    values = [function]
    for value in values:  # which grows
        kind = type(value)
        if kind in CONSTANTS:
            facts += kind, value or repr(value)  # 0.0 and -0.0 are equal
        elif kind is types.FunctionType and not _in_library(value.__globals__.get("__name__")):
            reads = _reads(value.__code__)
            if reads is None or len(values) > _MOST_VALUES:
                return None
            facts += value.__code__, *map(dict.get, reads.namespaces, reads.operations)
            values += map(value.__globals__.get, reads.globals)
            if value.__closure__:
                values += [cell.cell_contents for cell in value.__closure__]
            if value.__defaults__ or value.__kwdefaults__ or vars(value):
                named = *(value.__kwdefaults__ or {}).items(), *vars(value).items()
                values += value.__defaults__, named
        elif kind is tuple:
            facts.append(len(value))
            values += value
        elif kind is functools.partial:
            facts.append(kind)
            values += value.func, value.args, tuple(value.keywords.items())
        elif kind is types.ModuleType and _in_library(value.__name__):
            facts.append(value)
        elif kind is types.FunctionType and hasattr(value, "__wrapped__"):  # a library's decorator
            facts.append(value)
            values.append(value.__wrapped__)
        elif _is_steady(value):
            facts.append(value)
        else:
            return None
    return facts


def _is_steady(value: Any) -> bool:
    """Whether this is one of the libraries' known functions or classes, imported by name."""
    return (
        isinstance(value, (types.BuiltinFunctionType, types.FunctionType, type))
        and value.__name__ in STEADY_NAMES
        and _in_library(value.__module__)
    )


def traces_of(function: Any) -> Traces:
    """A cache for what is traced from a function. It is empty if that may now behave otherwise."""
    try:
        facts = _facts_of(function)
    except ValueError:  # a variable that is not yet assigned
        facts = None
    if facts is None:
        return Traces()
    traces = _known.get(key := tuple(facts))
    if traces is None:
        if len(_known) >= MOST_CACHED:
            _known.clear()
        traces = _known[key] = Traces()
        reads = (_reads(each) for each in facts if type(each) is types.CodeType)
        traces.inspects_numbers = any(each and each.inspects_numbers for each in reads)
    return traces
