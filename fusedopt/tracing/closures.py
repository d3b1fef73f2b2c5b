"""Caches what was traced from a user's function, for as long as the function would do the same.

A function may read more than its arguments: a global, a variable around it, `self.slope`. If all
that it reads are constants, modules and other such functions, they are compared on each call. If it
reads anything that can change unseen, it is traced on each call.
"""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from fusedopt.tracing.formula import MOST_CACHED, Formula, trace
from fusedopt.tracing.stand_ins import StandIns, symbol_of

CONSTANTS = frozenset([bool, int, float, str, type(None), torch.dtype])
_LIBRARIES = frozenset(["torch", "fusedopt", "math", "operator", "_operator"])
# How the names start of calls whose answer may differ next time.
_STATEFUL = "rand", "bernoulli", "normal", "uniform", "is_", "get_", "item", "globals", "eval"
_MOST_FACTS = 200  # only a function that calls itself has more
_known: dict[Any, dict[Any, Any]] = {}


@functools.lru_cache(MOST_CACHED)
def _globals_read(code: types.CodeType) -> tuple[tuple[str, ...], bool]:
    """The globals that code reads, also in inner functions, and whether it reads no other state."""
    instructions = list(dis.get_instructions(code))
    names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    imports = any(each.opname == "IMPORT_NAME" for each in instructions)
    is_pure = not (imports or any(name.startswith(_STATEFUL) for name in code.co_names))
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_names, is_inner_pure = _globals_read(inner)
            names += inner_names
            is_pure &= is_inner_pure
    return tuple(dict.fromkeys(names)), is_pure


def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _describe(value: Any, facts: list[Any]) -> bool:
    """Add what decides how a value behaves in a trace. False if it can also change unseen."""
    kind = type(value)
    if kind in CONSTANTS:
        facts += kind, value or repr(value)  # 0.0 and -0.0 are equal
        return True
    if kind is types.ModuleType or kind is types.BuiltinFunctionType:
        facts.append(value)
        return _in_library(value.__name__ if kind is types.ModuleType else value.__module__)
    if kind is tuple:
        facts.append(len(value))
        return all(_describe(member, facts) for member in value)
    if kind is functools.partial:
        return _describe((value.func, value.args, tuple(value.keywords.items())), facts)
    if kind is not types.FunctionType or len(facts) > _MOST_FACTS:
        return False
    if _in_library(value.__globals__.get("__name__")):
        facts.append(value)
        return _describe(getattr(value, "__wrapped__", None), facts)
    names, is_pure = _globals_read(value.__code__)
    facts.append(value.__code__)
    around = [cell.cell_contents for cell in value.__closure__ or ()]
    around += *map(value.__globals__.get, names), *vars(value).items()
    around += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    return is_pure and _describe(tuple(around), facts)


def traces_of(function: Any) -> dict[Any, Any]:
    """A cache for what is traced from a function. It is empty if that may now behave otherwise."""
    facts: list[Any] = [torch.is_autocast_enabled("cuda")]
    try:
        if not _describe(function, facts):
            return {}
    except ValueError:  # a variable that is not yet assigned
        return {}
    if len(_known) >= MOST_CACHED:
        _known.clear()
    return _known.setdefault(tuple(facts), {})


def traced(function: Callable[[Any], Any]) -> Formula:
    """The formula of an activation. It gets a temporary, which it may change in place."""

    def call(x: Any) -> Any:
        tracer = StandIns()
        returned = tracer.run(function, tracer.stand_in(x.clone()))
        return list(map(symbol_of, returned if isinstance(returned, tuple | list) else [returned]))

    traces = traces_of(function)
    if "activation" not in traces:
        traces["activation"] = trace(call, 1)
    return traces["activation"]
