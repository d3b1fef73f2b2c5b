"""Finds out whether a function could tell a stand-in from a real tensor without a trace noticing.

A trace sees what goes through `__torch_function__`. TorchScript and C++ extensions read a tensor
directly, and `x is weight` reads nothing. So this searches all that the function could reach, by
any name that its code has. It errs on the safe side: torch then runs the function.
"""

import builtins
import contextlib
import functools
import operator
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.integrations import lookups
from fusedopt.runtime.compat import torch_modules
from fusedopt.tracing.closures import CONSTANTS, STEADY_NAMES, in_library, instructions
from fusedopt.tracing.formula import MOST_CACHED

_MOST_OBJECTS = 2000  # a longer search would cost more host time than a kernel saves
# What Python and torch look up without any code naming it.
_IMPLICIT = frozenset(
    [
        *("forward", "__getattr__", "__getattribute__", "__iter__", "__missing__", "__wrapped__"),
        *(name for name in vars(operator) if name.startswith("__")),
        *(f"__r{name}__" for name in ("add", "sub", "mul", "truediv", "pow")),
        *torch_modules.HOOK_TABLES,
    ]
) - {"__builtins__", "__loader__", "__spec__"}
_REVEALING_BUILTINS = {"id", "hash", "eval", "exec", "globals", "__import__"}
_REVEALING_MODULES = "torch.overrides", "torch.ops", "torch.classes", "torch._"


@functools.lru_cache(MOST_CACHED)
def _names(code: CodeType) -> tuple[frozenset[str], ...]:
    """The globals, the imported modules, and all names and strings that may be an attribute's."""
    found = [each for each in instructions(code) if type(each.argval) is str]
    return tuple(
        frozenset(each.argval for each in found if kind in each.opname)
        for kind in ("LOAD_GLOBAL", "IMPORT_NAME", "")
    )


@functools.cache
def _is_known(home: Any) -> bool:
    """Whether the code of this Python module need not be searched."""
    is_pythons = (home or "builtins").partition(".")[0] in sys.stdlib_module_names
    return is_pythons or in_library(home) or lookups.only_looks_up(home)


def _home(function: Any) -> Any:
    if type(function) is FunctionType:
        return function.__globals__.get("__name__", "?")
    owner = getattr(function, "__objclass__", function)
    return getattr(owner, "__module__", None) or type(function).__module__


def _reveals(value: Any) -> bool:
    """Whether this object itself can look at a tensor unseen."""
    if isinstance(value, ModuleType):
        return value.__name__.startswith(_REVEALING_MODULES)
    # `isinstance(x, torch.FloatTensor)` reads the dtype and the device.
    if isinstance(value, torch.jit.ScriptModule) or type(value).__name__ == "tensortype":
        return True
    if isinstance(value, (nn.Module, MethodType)) or not callable(value):
        return False
    home, name = _home(value), getattr(value, "__name__", "")
    if isinstance(value, type):
        return not (_is_known(home) or _has_python_code(value))
    if home == "builtins":
        return name in _REVEALING_BUILTINS
    if not home.startswith("torch"):
        return not (_is_known(home) or type(value) is FunctionType or _has_python_code(type(value)))
    if not isinstance(value, (FunctionType, type(len), type(Tensor.relu))):
        return in_library(home) or not _has_python_code(type(value))
    is_private = name.startswith("_") and not name.endswith("__") and name not in STEADY_NAMES
    return is_private or home == "torch.overrides"


def _has_python_code(cls: type) -> bool:
    """Whether a class statement made it, and not an extension."""
    return str(getattr(sys.modules.get(cls.__module__), "__file__", None) or ".py").endswith(
        (".py", ".pyc")
    ) and not type(cls).__module__.startswith("pybind11")


def _namespaces(value: Any) -> list[Any]:
    """Where an object's attributes are, apart from those that a known library defines."""
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    # A config's base classes only save it and check it, but their code reaches a whole library.
    mixins = {b for cls in classes if lookups.only_looks_up(cls.__module__) for b in cls.__mro__}
    found: list[Any] = [vars(c) for c in classes if not (_is_known(c.__module__) or c in mixins)]
    if isinstance(value, nn.Module):
        found.append(torch_modules.members(value))
    return found if isinstance(value, type) else [*found, getattr(value, "__dict__", {})]


def _parts(value: Any) -> Iterable[Any]:
    """What code gets from an object without naming an attribute."""
    if isinstance(value, dict):
        return *dict.keys(value), *dict.values(value)
    if isinstance(value, (tuple, list, set, frozenset, nn.Sequential, nn.ModuleList)):
        return value
    if isinstance(value, nn.ModuleDict):
        return value.values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, type) and not _is_known(value.__module__):
        return [vars(cls).get("__init__") for cls in value.__mro__]
    return [value.fget] if isinstance(value, property) else ()


def _closure(function: Any) -> Iterator[Any]:
    """Without the class that `super()` keeps there, whose constructor the function cannot run."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__":
            with contextlib.suppress(ValueError):  # it has no value yet
                yield cell.cell_contents


def may_escape(function: Any, tensors: Collection[int] = ()) -> bool:
    """Whether a trace of the function may be wrong. `tensors` has the ids of its arguments."""
    names, waiting = set(_IMPLICIT), [function]
    seen: dict[int, Any] = {}
    namespaces: list[tuple[Any, bool]] = []  # each with whether it is a known library's
    while waiting:
        for value in waiting:  # which grows
            if type(value) in CONSTANTS or id(value) in seen:
                continue
            seen[id(value)] = value
            if id(value) in tensors or len(seen) > _MOST_OBJECTS or _reveals(value):
                return True
            if type(value) is FunctionType and not _is_known(_home(value)):
                used, imported, mentioned = _names(value.__code__)
                if not all(_is_known(name) and name in sys.modules for name in imported):
                    return True
                names |= mentioned
                waiting += [value.__globals__.get(n, vars(builtins).get(n)) for n in used]
                waiting += [sys.modules[name] for name in imported]
                waiting += _closure(value)
                waiting += value.__defaults__, value.__kwdefaults__
            waiting += _parts(value)
            is_library = isinstance(value, ModuleType) and _is_known(value.__name__)
            namespaces += [(each, is_library) for each in _namespaces(value) if each]
        # `getattr` may get a name that is in no code.
        waiting = [
            each[name]
            for each, is_library in namespaces
            for name in (names & each.keys() if is_library or "getattr" not in names else each)
            if type(each[name]) not in CONSTANTS and id(each[name]) not in seen
        ]
    return False
