"""The one subclass that all fused modules of a class share. It stands in for that class."""

import abc
import dis
import functools
import inspect
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, Generic

import torch
from torch import nn

from fusedopt.fusion.analysis import patches
from fusedopt.fusion.analysis.source import Unreadable
from fusedopt.fusion.analysis.syntax import PREFIX

BASE = f"{PREFIX}base"  # the attribute of a fused class that names the class it came from
_OVERRIDES = f"{PREFIX}overrides"  # its methods as they were made, by name
# transformers' base class whose `forward` checkpoints only if no subclass has overridden it
_CHECKPOINTING = "GradientCheckpointingLayer"


@dataclass(frozen=True, eq=False)
class Rewritten:
    """One module's edited method, which it keeps as an attribute."""

    function: FunctionType
    original: FunctionType
    code: CodeType  # the original's, which IPython's autoreload swaps in place
    linear_loss: bool

    def __deepcopy__(self, memo: Any) -> "Rewritten":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a module is fused again as it loads


def _origin(cls: Any) -> Any:
    return vars(cls).get(BASE, cls)


def original_class(module: nn.Module) -> Any:
    return _origin(type(module))


def is_fused(module: nn.Module) -> bool:
    return BASE in vars(type(module))


class StandsIn(abc.ABCMeta):
    """Gives a fused class its original's instances, constructor and class attributes.

    It cannot also make the two equal: Dynamo resolves `super()` by searching the MRO with `==`.
    It derives from `ABCMeta` so that a library can still mix an abstract class into a fused one.
    """

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return type.__call__(_origin(cls), *args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        type.__setattr__(cls if name in vars(cls) else _origin(cls), name, value)

    def __delattr__(cls, name: str) -> None:
        type.__delattr__(cls if name in vars(cls) else _origin(cls), name)

    def __subclasscheck__(cls, other: type) -> bool:
        return type.__subclasscheck__(_origin(cls), other)

    def __instancecheck__(cls, instance: Any) -> bool:
        return issubclass(type(instance), cls)


def check_subclassable(base: Any) -> None:
    """Raises `Unreadable` if a subclass would not behave as this class does."""
    if hasattr(base, BASE):
        raise Unreadable("it was fused, and then another library changed its class")
    if issubclass(base, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise Unreadable("its code is generated")
    # These libraries count on their own class being the last one in.
    sharded = any(cls.__name__ == "FSDPModule" for cls in base.__mro__)
    if sharded or base.__module__ == "torch.nn.utils.parametrize":
        raise Unreadable("another library has changed its class; call fuse first")
    if base.__reduce__ is not object.__reduce__ or base.__reduce_ex__ is not object.__reduce_ex__:
        raise Unreadable("it has its own way of being pickled")
    if type(base) not in (type, abc.ABCMeta, StandsIn):
        raise Unreadable("its class has a metaclass")
    if reason := _why_it_would_notice(base):
        raise Unreadable(reason)


@functools.cache
def _why_it_would_notice(base: Any) -> str | None:
    own = [m for name, m in vars(base).items() if inspect.isfunction(m) and name != "__init__"]
    for code in (code for method in own for code in _codes(method)):
        if "super" in code.co_names and _mentions(code, "super {}"):
            return "it calls `super(type(self), self)`"
    for code in (c for method in patches.methods_reached(base).values() for c in _codes(method)):
        known = code.co_qualname.startswith(_CHECKPOINTING)
        if not known and _mentions(code, "{} forward", "{} __dict__", "{} __bases__", "vars {}"):
            return "its code looks into its own class"
    return None


def _codes(function: Any) -> list[CodeType]:
    """The code of a function and of all that it wraps."""
    if not inspect.isfunction(function):
        return []
    return [function.__code__, *_codes(getattr(function, "__wrapped__", None))]


def _mentions(code: CodeType, *phrases: str) -> bool:
    """Whether these names follow each other, with `type(self)` or `self.__class__` for `{}`."""
    if not {"type", "__class__"} & set(code.co_names):
        return False
    names = " ".join(s.argval for s in dis.get_instructions(code) if isinstance(s.argval, str))
    spellings = [
        phrase.format(own) for phrase in phrases for own in ("type self", "self __class__")
    ]
    return any(f" {spelling} " in f" {names} " for spelling in spellings)


def make_subclass(base: Any, **members: Any) -> Any:
    # transformers looks classes up by their module and name.
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["forward"] = _override(base)
    # An `__init_subclass__` might register the class, wrap its methods or reset its attributes.
    # Changing the bases afterwards runs none.
    hooked = [p for p in base.__mro__[:-1] if "__init_subclass__" in vars(p) and p is not Generic]
    try:
        cls: Any = StandsIn(base.__name__, (nn.Module if hooked else base,), members)
        cls.__bases__ = (base,)
    except TypeError as error:
        raise Unreadable("its class cannot be subclassed") from error
    for parent in hooked:
        if parent.__name__ == _CHECKPOINTING:
            vars(parent)["__init_subclass__"].__func__(cls)
    setattr(cls, _OVERRIDES, {"forward": cls.forward})
    setattr(cls, BASE, base)  # last: from here on, new attributes go to the original
    return cls


def add_override(cls: Any, name: str) -> None:
    """Let the modules of a fused class have edited versions of one more method."""
    overrides = getattr(cls, _OVERRIDES)
    if name not in overrides:
        overrides[name] = _override(_origin(cls), name)
        type.__setattr__(cls, name, overrides[name])


def is_patched(cls: Any, name: str) -> bool:
    """Whether someone has put a method of their own on a fused class."""
    return BASE in vars(cls) and vars(cls).get(name) is not getattr(cls, _OVERRIDES).get(name)


def attribute_for(name: str) -> str:
    """Where a module keeps its `Rewritten` method of this name."""
    return f"{PREFIX}edited_{name}"


def is_edited(module: nn.Module) -> bool:
    return vars(module).get(attribute_for("forward")) is not None


def _override(base: Any, name: str = "forward") -> Any:
    """Runs the module's edited method, for as long as nobody patches the original class."""
    key, found = attribute_for(name), getattr(base, name)

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Accelerate and other wrappers keep this function, and call it also after `unfuse`.
        current, own = getattr(base, name), getattr(self, key) if key in self.__dict__ else None
        if own is not None and current is own.original and current.__code__ is own.code:
            current = own.function
        elif current is found:
            current = found  # torch 2.11's Dynamo cannot call what it looked up on a torch.nn class
        return current(self, *args, **kwargs)

    # Dynamo allows eight compilations for each code object, so classes must not share one.
    method.__code__ = method.__code__.replace(co_name=f"{base.__name__}_{name}")
    return functools.wraps(found)(method)  # Trainer reads the signature


def without_fused_classes(cls: Any) -> Any:
    """FSDP and parametrizations subclass whatever class they find, so theirs are made again."""
    if BASE in vars(cls) or not hasattr(cls, BASE):
        return _origin(cls)
    metaclass = type if type(cls) is StandsIn else type(cls)
    bases = tuple(map(without_fused_classes, cls.__bases__))
    return metaclass(cls.__name__, bases, dict(vars(cls)))
