"""The one subclass that all fused modules of a class share. It stands in for that class."""

import abc
import functools
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, Generic

from torch import nn

from fusedopt.fusion.errors import CannotFuse
from fusedopt.integrations import transformers_models

PREFIX = "_fusedopt_"  # starts every attribute and variable name that `fuse` adds
BASE = f"{PREFIX}base"  # the attribute of a fused class that names the class it came from
_OVERRIDES = f"{PREFIX}overrides"  # the methods that `fuse` gave it, by name
# For each such method: the original class, the method's name, and where a module keeps its edit.
_OVERRIDDEN: dict[FunctionType, tuple[type, str, str]] = {}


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


class FusedMeta(abc.ABCMeta):
    """The metaclass of fused classes, which makes each behave as its original class does.

    Construction, `isinstance` and assignments to class attributes go to the original. The two
    cannot also compare equal: Dynamo resolves `super()` by searching the MRO with `==`. It derives
    from `ABCMeta` so that a library can still mix an abstract class into a fused one.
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


def make_subclass(base: Any, **members: Any) -> Any:
    # transformers looks classes up by their module and name.
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["forward"] = _override(base)
    # An `__init_subclass__` might register the class, wrap its methods or reset its attributes.
    # Changing the bases afterwards runs none.
    hooked = [p for p in base.__mro__[:-1] if "__init_subclass__" in vars(p) and p is not Generic]
    try:
        cls: Any = FusedMeta(base.__name__, (nn.Module if hooked else base,), members)
        cls.__bases__ = (base,)
    except TypeError as error:
        raise CannotFuse("its class cannot be subclassed") from error
    for parent in hooked:
        transformers_models.keep_checkpointing(parent, cls)
    setattr(cls, _OVERRIDES, {"forward": cls.forward})
    _OVERRIDDEN[cls.forward] = base, "forward", EDITED_FORWARD
    setattr(cls, BASE, base)  # last: from here on, new attributes go to the original
    return cls


def add_override(cls: Any, name: str) -> None:
    """Let the modules of a fused class have edited versions of one more method."""
    overrides = getattr(cls, _OVERRIDES)
    if name not in overrides:
        overrides[name] = _override(_origin(cls), name)
        _OVERRIDDEN[overrides[name]] = _origin(cls), name, attribute_for(name)
        type.__setattr__(cls, name, overrides[name])


def is_patched(cls: Any, name: str) -> bool:
    """Whether someone has put a method of their own on a fused class."""
    return BASE in vars(cls) and vars(cls).get(name) is not getattr(cls, _OVERRIDES).get(name)


def attribute_for(name: str) -> str:
    """Where a module keeps its `Rewritten` method of this name."""
    return f"{PREFIX}edited_{name}"


EDITED_FORWARD = attribute_for("forward")


def is_edited(module: nn.Module) -> bool:
    return vars(module).get(EDITED_FORWARD) is not None


def method_to_run(module: nn.Module, method: Any) -> Any:
    """What this method of the module's class comes down to, if it is one of `_override`'s."""
    overridden = _OVERRIDDEN.get(method) if type(method) is FunctionType else None
    if overridden is None:
        return method
    base, name, key = overridden
    current, own = getattr(base, name), module.__dict__.get(key)
    if own is not None and current is own.original and current.__code__ is own.code:
        return own.function
    return current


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
    """The class as it would be without `fuse`.

    FSDP and parametrizations subclass whatever class they find, so theirs are rebuilt on the
    original.
    """
    if BASE in vars(cls) or not hasattr(cls, BASE):
        return _origin(cls)
    metaclass = type if type(cls) is FusedMeta else type(cls)
    bases = tuple(map(without_fused_classes, cls.__bases__))
    return metaclass(cls.__name__, bases, dict(vars(cls)))
