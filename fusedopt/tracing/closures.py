"""Caches what was traced from a user's function, for as long as the function would do the same.

A function may read more than its arguments: a global, a variable around it, `self.config.slope`. If
all that it reads are constants, known operations, and other such functions, modules or containers,
they are compared on each call. Anything else might change unseen, so a function that reads it is
traced on each call.
"""

import builtins
import dataclasses
import dis
import functools
import itertools
import math
import types
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from fusedopt.runtime.compat import torch_modules
from fusedopt.tracing.formula import MOST_CACHED
from fusedopt.tracing.symbols import SPELLINGS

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
        *("is_grad_enabled", "is_scripting"),
    ]
)
_UNSTEADY_BUILTINS = frozenset(
    [
        *("__import__", "dir", "eval", "exec", "getattr", "globals", "hasattr", "input", "open"),
        *("hash", "id", "super", "vars"),
    ]
)
_HARMLESS_METHODS = "__init__", "__setstate__", "__repr__", "__annotate_func__"
_MODULE_CALL = nn.Module.__call__
_MISSING = object()
_CHAINS = nn.Sequential, nn.ModuleList  # their special methods only give their children
_CHAIN_ITERATORS = [each.__iter__ for each in _CHAINS]
_MOST_VALUES = 200  # only a function that calls itself, or one with a large table, reads more


class Traces(dict[Any, Any]):
    """What has been traced from one function."""

    is_kept = False  # whether all that it reads is known
    # Whether it can tell a stand-in from a number unnoticed, by `type(a)` or `(a > 0) is True`.
    inspects_numbers = False


class _Path(NamedTuple):
    """A chain of attributes such as `config.act.slope`, of which only the end matters."""

    root: str | int | None  # a global's name, a place in the closure, or None for `self`
    attributes: tuple[str, ...]
    is_steady: bool  # each attribute has one of the `STEADY_NAMES`


@dataclasses.dataclass(eq=False, slots=True)
class _Reads:
    """What some code reads, also in its inner functions. It stands for the code in a key."""

    globals: tuple[str, ...]  # those that it uses whole
    cells: tuple[int, ...]  # the same, by their place in the closure
    paths: tuple[_Path, ...]
    # Where its operations are looked up, and under which names: a patch may replace one.
    namespaces: tuple[dict[str, Any], ...]
    operations: tuple[str, ...]
    picks_by_name: bool  # as `getattr(F, name)` does
    inspects_numbers: bool


_known: dict[Any, Traces] = {}


def instructions(code: types.CodeType) -> list[dis.Instruction]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return sum(map(instructions, inner), list(dis.get_instructions(code)))


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may handle two."""
    if instruction.opcode not in (*dis.haslocal, *dis.hasfree):
        return ()
    return instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)


def _reads_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not instruction.is_jump_target


def _paths(code: types.CodeType, is_method: bool) -> dict[int, _Path]:
    """By the number of the instruction that loads the root. Inner functions have none."""
    own = list(dis.get_instructions(code))
    stored = {name for each in own if "STORE" in each.opname for name in _variables(each)}
    has_self = is_method and code.co_argcount and code.co_varnames[0] not in stored
    found = {}
    for at, each in enumerate(own):
        root: Any
        if each.opname == "LOAD_GLOBAL" and each.argval not in vars(builtins):
            root = each.argval
        elif each.opname == "LOAD_DEREF" and each.argval in code.co_freevars:
            root = code.co_freevars.index(each.argval)
        elif has_self and "FAST" in each.opname and _variables(each)[-1] == code.co_varnames[0]:
            root = None
        else:
            continue
        if names := tuple(n.argval for n in itertools.takewhile(_reads_attribute, own[at + 1 :])):
            found[at] = _Path(root, names, STEADY_NAMES.issuperset(names))
    return found


@functools.lru_cache(MOST_CACHED)
def _reads(code: types.CodeType, is_method: bool) -> _Reads | None:
    """None if the code may read something that changes unseen."""
    names: dict[str, None] = {}
    paths = _paths(code, is_method)
    in_paths = {at + i for at, path in paths.items() for i in range(len(path.attributes) + 1)}
    attributes, variables, tests_boolean, picks_by_name = set(), set[str](), False, False
    for at, (each, following) in enumerate(itertools.pairwise(instructions(code))):
        tests_boolean |= type(each.argval) is bool and following.opname == "IS_OP"
        if at in in_paths:
            continue
        variables.update(_variables(each))
        if each.opname == following.opname == "LOAD_GLOBAL" and each.argval == "getattr":
            picks_by_name = True
        elif each.opname == "LOAD_GLOBAL":
            names[each.argval] = None
        elif each.opcode in dis.hasname:  # also an import, or an assignment
            attributes.add(each.argval if "LOAD" in each.opname else "")
    if not (attributes <= STEADY_NAMES and _UNSTEADY_BUILTINS.isdisjoint(names)):
        return None
    operations = sorted(attributes.union(*(p.attributes for p in paths.values())) & _OPERATIONS)
    found = [(vars(m), name) for m in (torch, F) for name in operations if name in vars(m)]
    return _Reads(
        globals=tuple(names),
        cells=tuple(at for at, name in enumerate(code.co_freevars) if name in variables),
        paths=tuple(dict.fromkeys(paths.values())),
        namespaces=tuple(namespace for namespace, _ in found),
        operations=tuple(name for _, name in found),
        picks_by_name=picks_by_name,
        inspects_numbers=tests_boolean or "type" in names,
    )


@functools.cache
def in_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(MOST_CACHED)
def _class_names(cls: type) -> tuple[str, ...] | None:
    """What a call of a module, or code outside it, can read from its class.

    None if it is no module, or if a property or a special method may read more.
    """
    if not issubclass(cls, nn.Module) or torch_modules.why_unusable():
        return None
    names = ["forward"]
    for base in (base for base in cls.__mro__ if base not in (*nn.Module.__mro__, *_CHAINS)):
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
    if issubclass(cls, _CHAINS):
        if cls.__iter__ not in _CHAIN_ITERATORS:
            return None
        members += torch_modules.children(module).values()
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
            owner is not None or not in_library(value.__globals__.get("__name__"))
        ):
            reads = _reads(value.__code__, owner is not None)
            if reads is None or len(values) > _MOST_VALUES:
                return None
            picks_by_name |= reads.picks_by_name
            facts += reads, *map(dict.get, reads.namespaces, reads.operations)
            values += map(value.__globals__.get, reads.globals)
            for place in reads.cells:
                values.append(value.__closure__[place].cell_contents)
            for root, attributes, is_steady in reads.paths:
                if type(root) is int:
                    found = value.__closure__[root].cell_contents
                else:
                    found = owner if root is None else value.__globals__[root]
                if not (is_steady and type(found) is types.ModuleType):  # see `_Reads.namespaces`
                    found = functools.reduce(getattr, attributes, found)
                values.append(found)
            if value.__defaults__ or value.__kwdefaults__ or vars(value):
                named = *(value.__kwdefaults__ or {}).items(), *vars(value).items()
                values += value.__defaults__, named
        elif kind is types.ModuleType and in_library(value.__name__):
            facts.append(value)
        elif id(value) in modules:
            facts += kind, modules[id(value)]
        elif isinstance(value, nn.Module) and (members := _members(value)):
            facts += kind, modules.setdefault(id(value), len(modules)), len(members)
            values += members
        elif kind is tuple or (kind in (list, dict) and len(values) + len(value) <= _MOST_VALUES):
            facts += kind, len(value)
            values += value.items() if kind is dict else value
        elif kind is types.BuiltinMethodType and value.__qualname__ == "dict.get":
            facts.append(dict.get)
            values.append(value.__self__)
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
        return value.__name__ in STEADY_NAMES and in_library(value.__objclass__.__module__)
    return (
        isinstance(value, (types.BuiltinFunctionType, types.FunctionType, type))
        and value.__name__ in STEADY_NAMES
        and in_library(value.__module__)
    )


def traces_of(function: Any) -> Traces:
    """A cache for what is traced from a function. It is empty if that may now behave otherwise."""
    try:
        facts = _facts_of(function)
    except Exception:  # a variable that is not yet assigned, or an attribute that is missing
        facts = None
    if facts is None:
        return Traces()
    traces = _known.get(key := tuple(facts))
    if traces is None:
        if len(_known) >= MOST_CACHED:
            _known.clear()
        traces = _known[key] = Traces()
        traces.is_kept = True
        traces.inspects_numbers = any(type(f) is _Reads and f.inspects_numbers for f in facts)
    return traces
