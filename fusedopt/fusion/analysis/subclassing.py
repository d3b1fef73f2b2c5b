"""Decides whether a fused subclass can safely stand in for a class."""

import abc
import dis
import functools
import inspect
from types import CodeType
from typing import Any

import torch

from fusedopt.fusion.analysis import patches
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.runtime.subclasses import BASE, FusedMeta
from fusedopt.integrations import transformers_models


def check_subclassable(base: Any) -> None:
    """Raises `CannotFuse` if a subclass would not behave as this class does."""
    if hasattr(base, BASE):
        raise CannotFuse("it was fused, and then another library changed its class")
    if issubclass(base, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise CannotFuse("its code is generated")
    # FSDP2 and parametrizations need their own class to stay the module's exact class.
    sharded = any(cls.__name__ == "FSDPModule" for cls in base.__mro__)
    if sharded or base.__module__ == "torch.nn.utils.parametrize":
        raise CannotFuse("another library has changed its class; call fuse first")
    if base.__reduce__ is not object.__reduce__ or base.__reduce_ex__ is not object.__reduce_ex__:
        raise CannotFuse("it has its own way of being pickled")
    if type(base) not in (type, abc.ABCMeta, FusedMeta):
        raise CannotFuse("its class has a metaclass")
    if reason := _why_subclass_would_show(base):
        raise CannotFuse(reason)


@functools.cache
def _why_subclass_would_show(base: Any) -> str | None:
    own = [m for name, m in vars(base).items() if inspect.isfunction(m) and name != "__init__"]
    for code in (code for method in own for code in _codes(method)):
        if "super" in code.co_names and _mentions(code, "super {}"):
            return "it calls `super(type(self), self)`"
    for code in (c for method in patches.methods_reached(base).values() for c in _codes(method)):
        known = transformers_models.is_checkpointing_code(code)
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
