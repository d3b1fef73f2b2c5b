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
from fusedopt.tracing.symbols import untraceable

CONSTANTS = frozenset([bool, int, float, str, type(None), torch.dtype])
_LIBRARIES = frozenset(["torch", "math", "operator", "_operator"])
_STATEFUL = "rand", "is_", "get_", "item"  # torch's calls whose answer may differ next time
_known: dict[Any, dict[Any, Any]] = {}


class _Changeable(Exception):
    """A function reads something that cannot be compared."""


@functools.lru_cache(MOST_CACHED)
def _globals_read(code: types.CodeType) -> tuple[str, ...] | None:
    """The globals that code reads, also in inner functions. None if it asks torch for its state."""
    for name in {"isinstance", "is_tensor"}.intersection(code.co_names):
        raise untraceable(f"`{name}`")  # a traced value would take the wrong branch
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (found := _globals_read(inner)) is None:
                return None
            names += found
    stateful = any(name.startswith(_STATEFUL) for name in code.co_names)
    return None if stateful else tuple(dict.fromkeys(names))


def _describe(value: Any, facts: list[Any]) -> None:
    """Add what decides how a value behaves in a trace."""
    kind = type(value)
    if kind in CONSTANTS:
        facts += kind, value or repr(value)  # 0.0 and -0.0 are equal
    elif kind is types.ModuleType or kind is types.BuiltinFunctionType:
        name = value.__name__ if kind is types.ModuleType else value.__module__
        if (name or "").partition(".")[0] not in _LIBRARIES:
            raise _Changeable
        facts.append(value)
    elif kind is tuple:
        facts.append(len(value))
        for member in value:
            _describe(member, facts)
    elif kind is functools.partial:
        _describe((value.func, value.args, tuple(value.keywords.items())), facts)
    elif kind is not types.FunctionType:
        raise _Changeable
    elif hasattr(value, "traced_function"):  # what `fusedopt.elementwise` returns
        _describe(value.traced_function, facts)
    elif value.__globals__.get("__name__", "").partition(".")[0] in _LIBRARIES:
        facts.append(value)
    else:
        names = _globals_read(value.__code__)
        if names is None or len(facts) > 200:  # the second for a function that calls itself
            raise _Changeable
        facts.append(value.__code__)
        around = [cell.cell_contents for cell in value.__closure__ or ()]
        around += map(value.__globals__.get, names)
        around += *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        for each in around:
            _describe(each, facts)


def traces_of(function: Any) -> dict[Any, Any]:
    """A cache for what is traced from a function. It is empty if that may now behave otherwise."""
    facts: list[Any] = []
    try:
        _describe(function, facts)
    except (_Changeable, ValueError):  # the second for a variable that is not yet assigned
        return {}
    if len(_known) >= MOST_CACHED:
        _known.clear()
    return _known.setdefault(tuple(facts), {})


def traced(function: Callable[[Any], Any]) -> Formula:
    """The formula of an activation. It gets a temporary, which it may change in place."""
    traces = traces_of(function)
    if "activation" not in traces:
        traces["activation"] = trace(lambda x: function(x.clone()), 1)
    return traces["activation"]
