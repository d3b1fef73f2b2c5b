"""Tells when plain syntax runs a model's code, as `a.b`, `a[i]`, `if a` and `a == b` may.

Such code could write to a tensor, draw random numbers or change a mode, like any other.
"""

import collections
import functools
import operator
import types
import weakref
from typing import Any

import torch
from torch import Tensor

from fusedopt.integrations import lookups
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES

CONTAINERS = frozenset({tuple, list, dict, set, frozenset})
# Python's operators run no Python code on these, nor on a container apart from its items.
SCALARS = {
    *(int, float, bool, str, type(None), range, types.FunctionType),
    *(torch.Size, torch.dtype, torch.device, torch.nn.Parameter),
}
INERT = CONTAINERS | SCALARS
_OPERATORS = frozenset(
    [
        *(name for name, value in vars(operator).items() if name[:2] == "__" and callable(value)),
        *(f"__r{name}__" for name in ("add", "sub", "mul", "truediv", "pow")),
        *("__bool__", "__len__", "__int__", "__float__", "__floor__", "__ceil__", "__hash__"),
        *("__iter__", "__reversed__", "__missing__", "__format__", "__str__", "__repr__"),
        *("__instancecheck__", "__subclasscheck__"),
    ]
) - {"__call__"}
# Built in, but they call other code.
_FORWARDING: tuple[type, ...] = *weakref.ProxyTypes, collections.defaultdict
# The special methods and the properties of these modules' classes only look values up.
_HARMLESS_MODULES = (
    "torch.nn.modules.container",
    "torch.nn.modules.module",
    "enum",
    "inspect",
    "typing",
)
_ABSENT = object()
_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE, which only a built-in class has


def _is_harmless(cls: type) -> bool:
    return bool(cls.__flags__ & _IMMUTABLE) or _is_harmless_module(cls.__module__)


@functools.cache
def _is_harmless_module(name: str) -> bool:
    return name in _HARMLESS_MODULES or lookups.only_looks_up(name)


def has_operators(value: Any) -> bool:
    """Whether testing, comparing, indexing, iterating or formatting it may run a model's code."""
    kind = type(value)
    if kind in INERT or kind is Tensor:
        return False
    if issubclass(kind, (Tensor, *_FORWARDING)) or hasattr(kind, "__next__"):
        return True
    own = [vars(cls) for cls in kind.__mro__ if not _is_harmless(cls)]
    return not all(_is_borrowed(each[name]) for each in own for name in each.keys() & _OPERATORS)


def _is_borrowed(method: Any) -> bool:
    """Whether a class has copied this method from a harmless one, as every `Enum` does."""
    if type(method) is types.FunctionType:
        return _is_harmless_module(method.__globals__.get("__name__", ""))
    return type(method) in (types.WrapperDescriptorType, types.MethodDescriptorType)


def holds_operators(value: Any, depth: int = 4) -> bool:
    """As `has_operators`, for the items of containers too. A deeper one may contain itself."""
    kind = type(value)
    if kind not in CONTAINERS:
        return has_operators(value)
    items = (*value, *value.values()) if kind is dict else value
    if SCALARS.issuperset(map(type, items)):
        return False
    return not depth or any(holds_operators(each, depth - 1) for each in items)


def is_plain_for_class(owner: Any, name: str) -> bool:
    """Whether `reader` gives None for all objects of this one's class, until the class changes."""
    return not issubclass(type(owner), (type, super)) and reader(owner, name, False) is None


def reader(owner: Any, name: str, may_be_shadowed: bool = True) -> Any:
    """The model's code that reading an attribute runs, as a function of the owner, or else None.

    With `may_be_shadowed`, the owner's own `__dict__` counts too.
    """
    kind = type(owner)
    if kind in PLAIN_TYPES or kind in INERT:
        return None
    anything = operator.attrgetter(name)
    if issubclass(kind, (Tensor, *weakref.ProxyTypes)):
        return anything
    own = owner.__self_class__ if kind is super else owner if issubclass(kind, type) else object
    member, has_fallback = _ABSENT, issubclass(kind, types.ModuleType)
    for cls in (*kind.__mro__[:-1], *own.__mro__):
        members = vars(cls)
        if _is_harmless(cls):
            member = None if member is _ABSENT and name in members else member
            continue
        if "__getattribute__" in members:
            return anything
        has_fallback = has_fallback or "__getattr__" in members
        # `super()` skips some classes, so there any of them may be the one.
        if name in members and (member is _ABSENT or (kind is super and member is None)):
            member = members[name] if _is_computed(members[name]) else None
    if type(member) is property and own is object and type(member.fget) is types.FunctionType:
        return member.fget
    if member is None or (member is _ABSENT and not has_fallback):
        return None
    may_be_shadowed = may_be_shadowed and not hasattr(member, "__set__")
    return None if may_be_shadowed and name in getattr(owner, "__dict__", ()) else anything


def _is_computed(member: Any) -> bool:
    """Whether a class's attribute is a property or another descriptor with Python code."""
    kind = type(member)
    return kind is property or (hasattr(kind, "__get__") and not kind.__flags__ & _IMMUTABLE)
