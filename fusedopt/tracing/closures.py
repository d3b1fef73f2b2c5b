"""Caches what was traced from a user's function, for as long as the function would do the same.

A function may read more than its arguments: a global, a variable around it, `self.slope`. If all
that it reads are constants, modules and other such functions, they are compared on each call. If it
reads anything that can change unseen, it is traced on each call.
"""

import dis
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedopt.tracing.formula import MOST_CACHED, Formula, trace

_CONSTANTS = bool, int, float, str, type(None), torch.dtype
_LIBRARIES = "torch", "math", "operator", "_operator", "builtins", "numpy"
_known: dict[Any, Any] = {}


@functools.lru_cache(MOST_CACHED)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [_globals_read(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return tuple(dict.fromkeys([*names, *(name for each in inner for name in each)]))


class _Changeable(Exception):
    pass


def _facts(value: Any, seen: list[Any]) -> Iterator[Any]:
    """What decides how a value behaves in a trace."""
    kind = type(value)
    if kind in _CONSTANTS:
        yield value if value else repr(value)  # 0, 0.0 and -0.0 are equal
        yield kind
    elif kind is types.ModuleType and value.__name__.partition(".")[0] in _LIBRARIES:
        yield value
    elif kind is tuple:
        for member in value:
            yield from _facts(member, seen)
        yield len(value)
    elif kind is functools.partial:
        yield from _facts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif kind is types.BuiltinFunctionType or kind is types.MethodDescriptorType:
        if isinstance(getattr(value, "__self__", None), dict | list):
            raise _Changeable
        yield value
    elif kind is not types.FunctionType:
        raise _Changeable
    elif (value.__module__ or "").partition(".")[0] in _LIBRARIES or value in seen:
        yield value
    elif hasattr(value, "traced_function"):  # what `fusedopt.elementwise` returns
        yield from _facts(value.traced_function, seen)
    else:
        seen.append(value)
        yield value.__code__
        around = [cell.cell_contents for cell in value.__closure__ or ()]
        around += map(value.__globals__.get, _globals_read(value.__code__))
        defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
        yield from _facts((*around, *defaults), seen)


def remembered(function: Any, key: Any, build: Callable[[], Any]) -> Any:
    """`build()`, which traces `function`, or its earlier result for this hashable key."""
    try:
        key = tuple(_facts(function, [])), key
    except (_Changeable, ValueError):  # the second for a variable that is not yet assigned
        return build()
    if (found := _known.get(key)) is None:
        if len(_known) >= MOST_CACHED:
            _known.clear()
        found = _known[key] = build()
    return found


def traced(function: Callable[[Any], Any]) -> Formula:
    """The formula of an activation. It gets a temporary, which it may change in place."""
    return remembered(function, None, lambda: trace(lambda x: function(x.clone()), 1))
