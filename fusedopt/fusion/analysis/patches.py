"""Tells a library's own code from a patch, and writes the guards that notice a later one."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis.syntax import SELF, attribute, expression, same
from fusedopt.fusion.runtime.guards import defined_by_torch


class Lookup(NamedTuple):
    """A dotted name in a function's code, such as `nn.functional.silu`, and what it means now."""

    path: tuple[str, ...]
    owner: ModuleType | None  # the module that has the last name; None for a bare global
    value: Any


def is_own_method(cls: type, name: str) -> bool:
    """Whether the method comes from the class statement. `functools.wraps` cannot feign that."""
    home = next(base for base in cls.__mro__ if name in vars(base))
    method = vars(home)[name]
    return (
        isinstance(method, FunctionType)
        and method.__code__.co_qualname.startswith(f"{home.__qualname__}.")
        and method.__globals__ is getattr(sys.modules.get(home.__module__), "__dict__", None)
    )


@functools.cache
def _paths(code: CodeType) -> list[tuple[str, ...]]:
    found: list[tuple[str, ...]] = []
    path: tuple[str, ...] = ()
    for step in dis.get_instructions(code):
        if path and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            found += [path] if path else []
            path = (step.argval,) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else ()
    nested = [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return found + [entry for inner in nested for entry in _paths(inner)]


def lookups(function: FunctionType) -> Iterator[Lookup]:
    """The globals and closure variables that a function names, followed through Python modules."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for path in _paths(function.__code__):
        owner, length, value = None, 1, function.__globals__.get(path[0])
        if path[0] in cells:
            try:
                value = cells[path[0]].cell_contents
            except ValueError:  # it has no value yet
                continue
        while isinstance(value, ModuleType) and length < len(path):
            owner, value, length = value, vars(value).get(path[length]), length + 1
        yield Lookup(path[:length], owner, value)


def methods_reached(cls: type) -> dict[str, Any]:
    """`forward`, and the methods that it names, directly or not, other than `nn.Module`'s."""
    names = ["forward"]
    for name in names:  # the loop appends to it
        code = getattr(inspect.unwrap(getattr(cls, name)), "__code__", None)
        for other in code.co_names if code else ():
            is_method = inspect.isfunction(inspect.getattr_static(cls, other, None))
            if is_method and other not in names and not hasattr(nn.Module, other):
                names.append(other)
    return {name: getattr(cls, name) for name in names}


def same_code(function: Any) -> list[Any]:
    """Guards that a function has not been reloaded in place, as IPython's autoreload does."""
    if not isinstance(function, FunctionType) or defined_by_torch(function):
        return []
    return [same(attribute(function, "__code__"), function.__code__)]


def same_method(cls: type, name: str) -> list[Any]:
    method = getattr(cls, name)
    return [same(attribute(cls, name), method), *same_code(method)]


def not_on_instance(name: str) -> Any:
    return expression("{} not in {}.__dict__", name, SELF)


def stock_layer(cls: type) -> list[Any] | None:
    """Guards that a layer, as `self`, calls only its library's code. None if it is patched now.

    They do not cover `forward` itself, which the code that skips or replaces it must guard.
    """
    conditions = []
    for name, method in methods_reached(cls).items():
        if not is_own_method(cls, name) or method.__code__.co_name != name:
            return None
        if name != "forward":
            conditions += [not_on_instance(name), *same_method(cls, name)]
        for path, owner, value in lookups(method):
            if owner in (F, torch) and callable(value) and not isinstance(value, type):
                if not defined_by_torch(value, path[-1]):
                    return None
                conditions.append(same(attribute(owner, path[-1]), value))
    return conditions


def same_helpers(function: FunctionType, callers: tuple[Any, ...] = ()) -> list[Any]:
    """Guards that no global function which this one calls, directly or not, has been replaced."""
    conditions = []
    for path, owner, value in lookups(function):
        if isinstance(value, FunctionType | BuiltinFunctionType):
            found = expression("{}.__globals__[{}]", function, path[0])
            conditions.append(same(functools.reduce(attribute, path[1:], found), value))
            if owner is None and isinstance(value, FunctionType) and value not in callers:
                conditions += same_code(value) + same_helpers(value, (*callers, value))
    return conditions


@functools.cache
def _inspects_types(code: CodeType) -> bool:
    """Whether the code uses `type(...)` or `__class__`, other than to read a `__name__`."""
    if any(_inspects_types(inner) for inner in code.co_consts if isinstance(inner, CodeType)):
        return True
    if not {"type", "__class__"} & set(code.co_names):
        return False
    steps = [(step.opname, step.argval) for step in dis.get_instructions(code)]
    taken = steps.count(("LOAD_GLOBAL", "type")) + steps.count(("LOAD_ATTR", "__class__"))
    return taken > steps.count(("LOAD_ATTR", "__name__"))


@functools.cache
def _names(code: CodeType) -> frozenset[str]:
    nested = (_names(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    return frozenset(code.co_names).union(*nested)


def _functions_run(cls: type) -> list[FunctionType]:
    """Each base's version of the methods that `forward` may reach, and the helpers they call."""
    names, methods = ["forward"], []
    for name in names:  # the loop appends to it
        for base in cls.__mro__:
            method: Any = vars(base).get(name)
            is_code = isinstance(method, FunctionType | staticmethod | classmethod)
            if is_code and isinstance(method := inspect.unwrap(method), FunctionType):
                methods.append(method)
                names += [
                    n for n in _names(method.__code__) - {*names} if not hasattr(nn.Module, n)
                ]
    functions = list(methods)
    for function in functions:  # also appended to; helpers are followed within their own file
        for _, _, value in lookups(function):
            new = (
                isinstance(value, FunctionType)
                and value not in functions
                and not defined_by_torch(value)
            )
            if new and (function in methods or value.__globals__ is function.__globals__):
                functions.append(value)
    return functions


def compared_classes(modules: Sequence[nn.Module], cls: type) -> Iterator[type]:
    """The classes that the code of these modules may test for exactly, which no subclass passes."""
    for function in _functions_run(cls):
        if _inspects_types(function.__code__):
            values = [found.value for found in lookups(function)]
            for name in _names(function.__code__):
                values += [inspect.getattr_static(cls, name, None)]
                values += [vars(module).get(name) for module in modules]
            for value in values:
                named = (
                    value if isinstance(value, tuple | list | set | frozenset | dict) else [value]
                )
                yield from (each for each in named if isinstance(each, type))
