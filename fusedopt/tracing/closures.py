"""Caches what was traced from a user's function, for as long as the function would do the same.

A function may read more than its arguments: a global, a variable around it, `self.slope`. If all
that it reads are constants, known operations and other such functions or modules, they are compared
on each call. Anything else might change unseen, so a function that reads it is traced on each call.
"""

import dataclasses
import dis
import functools
import itertools
import math
import types
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fusedopt.runtime.compat import torch_modules
from fusedopt.tracing.formula import MOST_CACHED
from fusedopt.tracing.symbols import SPELLINGS, untraceable

CONSTANTS = frozenset([bool, int, float, np.float64, str, type(None), torch.dtype])
_LIBRARIES = frozenset(["torch", "fusedopt", "math", "numpy", "operator", "_operator"])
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
    [
        *("__import__", "dir", "eval", "exec", "getattr", "globals", "hasattr", "input", "open"),
        *("super", "vars"),
    ]
)
_HARMLESS_METHODS = "__init__", "__setstate__", "__repr__", "__annotate_func__"
_MODULE_CALL = nn.Module.__call__
_MISSING = object()
_TYPED_TENSORS = frozenset(
    f"{kind}Tensor"
    for kind in ("Float", "Double", "Half", "BFloat16", "Bool", "Byte", "Int", "Long")
)
_MOST_VALUES = 200  # only a function that calls itself reads more


class Traces(dict[Any, Any]):
    """What has been traced from one function."""

    # Whether it can tell a stand-in from a number unnoticed, by `type(a)` or `(a > 0) is True`.
    inspects_numbers = False


@dataclasses.dataclass(eq=False, slots=True)
class _Reads:
    """What some code reads, also in its inner functions. It stands for the code in a key."""

    globals: tuple[str, ...]
    of_self: tuple[str, ...]
    # Where its operations are looked up, and under which names: a patch may replace one.
    namespaces: tuple[dict[str, Any], ...]
    operations: tuple[str, ...]
    picks_by_name: bool  # as `getattr(F, name)` does
    inspects_numbers: bool


_known: dict[Any, Traces] = {}


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return sum(map(_instructions, inner), list(dis.get_instructions(code)))


def _reads_of_self(code: types.CodeType) -> dict[int, str]:
    """The name in each `self.name` of a method, by the number of its instruction."""
    found = {}
    for at, (each, following) in enumerate(itertools.pairwise(dis.get_instructions(code)), 1):
        if "FAST" not in each.opname or not code.co_argcount:
            continue
        # From Python 3.13 on, one instruction may handle two variables.
        variables = each.argval if type(each.argval) is tuple else (each.argval,)
        if "STORE" in each.opname and code.co_varnames[0] in variables:
            return {}
        is_read = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and not following.is_jump_target
        if is_read and variables[-1] == code.co_varnames[0]:
            found[at] = following.argval
    return found


@functools.lru_cache(MOST_CACHED)
def _reads(code: types.CodeType, is_method: bool) -> _Reads | None:
    """None if the code may read something that changes unseen."""
    names: dict[str, None] = {}
    of_self = _reads_of_self(code) if is_method else {}
    attributes, tests_boolean, picks_by_name = set(), False, False
    for at, (each, following) in enumerate(itertools.pairwise(_instructions(code))):
        tests_boolean |= type(each.argval) is bool and following.opname == "IS_OP"
        if each.opname == following.opname == "LOAD_GLOBAL" and each.argval == "getattr":
            picks_by_name = True
        elif each.opname == "LOAD_GLOBAL":
            names[each.argval] = None
        elif each.opcode in dis.hasname and at not in of_self:  # also an import, or an assignment
            attributes.add(each.argval if "LOAD" in each.opname else "")
    if "isinstance" in names and (typed := attributes & _TYPED_TENSORS):  # no stand-in is one
        raise untraceable(f"`isinstance` with `{min(typed)}` (test `dtype`)")
    if not (attributes <= STEADY_NAMES and _UNSTEADY_BUILTINS.isdisjoint(names)):
        return None
    operations = sorted(attributes & _OPERATIONS)
    found = [(vars(m), name) for m in (torch, F) for name in operations if name in vars(m)]
    return _Reads(
        globals=tuple(names),
        of_self=tuple(dict.fromkeys(of_self.values())),
        namespaces=tuple(namespace for namespace, _ in found),
        operations=tuple(name for _, name in found),
        picks_by_name=picks_by_name,
        inspects_numbers=tests_boolean or "type" in names,
    )


@functools.cache
def _in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(MOST_CACHED)
def _class_names(cls: type) -> tuple[str, ...] | None:
    """What a call of a module, or code outside it, can read from its class.

    None if it is no module, or if a property or a special method may read more.
    """
    if not issubclass(cls, nn.Module) or torch_modules.why_unusable():
        return None
    names = ["forward"]
    for base in (base for base in cls.__mro__ if base not in nn.Module.__mro__):
        for name, member in vars(base).items():
            is_method = isinstance(member, (types.FunctionType, staticmethod))
            is_special = name.startswith("__") and name not in _HARMLESS_METHODS
            if is_special if is_method else hasattr(member, "__get__"):
                return None
            if name in STEADY_NAMES:
                names.append(name)
    return tuple(names)


def _members(module: nn.Module) -> list[Any] | None:
    """A module's `forward`, and all else that code outside it may read. None if it has a hook."""
    cls: type = type(module)
    names = _class_names(cls)
    if names is None or cls.__call__ is not _MODULE_CALL:
        return None
    if not (torch_modules.is_plain(module, cls) and torch_modules.no_global_hooks()):
        return None
    members = [getattr(module, name, _MISSING) for name in names]
    for table in vars(module), torch_modules.members(module):
        if not STEADY_NAMES.isdisjoint(table):
            members += [item for item in table.items() if item[0] in STEADY_NAMES]
    return members


def _facts_of(function: Any) -> list[Any] | None:
    """All that decides how a function behaves in a trace, or None if that cannot be known."""
    facts: list[Any] = [
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda"),
        torch.get_default_dtype(),
    ]
    modules: dict[int, int] = {}  # their numbers, by id
    values, picks_by_name = [function], False
    for value in values:  # which grows
        kind: type = type(value)
        owner = None
        if kind in CONSTANTS:
            facts += kind, value or repr(value)  # 0.0 and -0.0 are equal
            continue
        if kind is types.MethodType and _class_names(cast(type, type(value.__self__))):
            kind, owner, value = type(value.__func__), value.__self__, value.__func__
            values.append(owner)
        if kind is types.FunctionType and (
            owner is not None or not _in_library(value.__globals__.get("__name__"))
        ):
            reads = _reads(value.__code__, owner is not None)
            if reads is None or len(values) > _MOST_VALUES:
                return None
            picks_by_name |= reads.picks_by_name
            facts += reads, *map(dict.get, reads.namespaces, reads.operations)
            values += map(value.__globals__.get, reads.globals)
            for name in reads.of_self:
                values.append(getattr(owner, name, _MISSING))
            if value.__closure__:
                values += [cell.cell_contents for cell in value.__closure__]
            if value.__defaults__ or value.__kwdefaults__ or vars(value):
                named = *(value.__kwdefaults__ or {}).items(), *vars(value).items()
                values += value.__defaults__, named
        elif kind is types.ModuleType and _in_library(value.__name__):
            facts.append(value)
        elif id(value) in modules:
            facts += kind, modules[id(value)]
        elif isinstance(value, nn.Module) and (members := _members(value)):
            facts += kind, modules.setdefault(id(value), len(modules)), len(members)
            values += members
        elif kind is tuple:
            facts.append(len(value))
            values += value
        elif kind is functools.partial:
            facts.append(kind)
            values += value.func, value.args, tuple(value.keywords.items())
        elif kind is types.FunctionType and hasattr(value, "__wrapped__"):  # a library's decorator
            facts.append(value)
            values.append(value.__wrapped__)
        elif _is_steady(value):
            facts.append(value)
        else:
            return None
    return None if modules and picks_by_name else facts


def _is_steady(value: Any) -> bool:
    """Whether this is one of the libraries' known functions or classes, imported by name."""
    if type(value) is types.MethodDescriptorType:  # such as `Tensor.relu`
        return value.__name__ in STEADY_NAMES and _in_library(value.__objclass__.__module__)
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
        traces.inspects_numbers = any(type(f) is _Reads and f.inspects_numbers for f in facts)
    return traces
