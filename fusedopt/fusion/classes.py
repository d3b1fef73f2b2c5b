"""Fused classes: subclasses of the same name, which hold all of a fusion and no state."""

import copyreg
import dis
import functools
import inspect
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from fusedopt.fusion import planning
from fusedopt.fusion.scope import BASE, original_class
from fusedopt.fusion.source import Unreadable

_LINEAR_LOSS = "_fusedopt_linear_loss"
_ACTS_ONCE = "GradientCheckpointingLayer."  # of its wrappers, only the outermost does anything
Methods = tuple[tuple[str, FunctionType], ...]


def fuse_module(module: nn.Module, linear_loss: bool) -> list[str]:
    """Give one module its fused class, or its own. Returns what was fused, or says why not."""
    base = original_class(module)
    if hasattr(base, BASE):
        raise Unreadable("it was fused, and then another library changed its class")
    cls = base
    try:
        _check_subclassable(module)
        plan = planning.plan_module(module, linear_loss)
        if methods := tuple(plan.methods.items()):
            cls = _fused_class(base, methods, "linear + cross_entropy" in plan.labels)
    finally:
        set_class(module, cls)
    return plan.labels


def unfuse_module(module: nn.Module) -> None:
    set_class(module, _unfused_class(type(module)))


def set_class(module: nn.Module, cls: type) -> None:
    """Not by assignment, which a wrapper may pass on to the module inside it."""
    object.__setattr__(module, "__class__", cls)


def _unfused_class(cls: Any) -> Any:
    """FSDP and parametrizations subclass whatever class they find, so theirs are made again."""
    if BASE in vars(cls) or not hasattr(cls, BASE):
        return getattr(cls, BASE, cls)
    return type(cls)(cls.__name__, tuple(map(_unfused_class, cls.__bases__)), dict(vars(cls)))


def _check_subclassable(module: nn.Module) -> None:
    base = original_class(module)
    if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
        raise Unreadable("its code is generated")
    # These libraries count on their own class being the last one in.
    sharded = any(cls.__name__ == "FSDPModule" for cls in base.__mro__)
    if sharded or parametrize.is_parametrized(module):
        raise Unreadable("another library has changed its class; call fuse first")
    if base.__reduce__ is not object.__reduce__ or base.__reduce_ex__ is not object.__reduce_ex__:
        raise Unreadable("it has its own way of being pickled")
    if _recurses_in_a_subclass(base):
        raise Unreadable("it calls `super(type(self), self)`")


@functools.cache
def _recurses_in_a_subclass(cls: Any) -> bool:
    methods = [m for name, m in vars(cls).items() if inspect.isfunction(m) and name != "__init__"]
    for method in map(inspect.unwrap, methods):
        if inspect.isfunction(method) and "super" in method.__code__.co_names:
            names = " ".join(str(step.argval) for step in dis.get_instructions(method))
            if "super type self" in names or "super self __class__" in names:
                return True
    return False


@functools.cache
def _fused_class(base: Any, methods: Methods, linear_loss: bool) -> Any:
    # transformers looks classes up by their module and name.
    namespace = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {name: _override(base, name, function) for name, function in methods}
    namespace |= {BASE: base, _LINEAR_LOSS: linear_loss}
    namespace |= {"__reduce_ex__": _reduce, "__setstate__": _set_state}
    try:
        cls = type(base)(base.__name__, (base,), dict(namespace))
    except Exception as error:  # from a metaclass or `__init_subclass__`
        raise Unreadable("its class cannot be subclassed") from error
    for name, value in vars(cls).items():
        added = inspect.isfunction(value) and value is not namespace.get(name)
        if added and not value.__code__.co_qualname.startswith(_ACTS_ONCE):
            raise Unreadable("a subclass would have its methods wrapped a second time")
    return cls


def _override(base: Any, name: str, fused: FunctionType) -> Any:
    """The fused method, for as long as nobody patches the original class."""
    original = inspect.getattr_static(base, name)
    code = original.__code__  # which IPython's autoreload swaps in place

    def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(base, name)
        # Accelerate and other wrappers keep the function that they found, also after `unfuse`.
        live = current is original and original.__code__ is code and hasattr(type(self), BASE)
        return (fused if live else current)(self, *args, **kwargs)

    # Dynamo allows eight compilations for each code object, so classes must not share one.
    method.__code__ = method.__code__.replace(co_name=f"{base.__name__}_{name}")
    return functools.wraps(original)(method)  # Trainer reads the signature


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """Pickles and copies hold the original class and state, and are fused again on loading."""
    reduced: Any = object.__reduce_ex__(self, 2)
    make, given, *rest = reduced
    if make is not copyreg.__newobj__ or BASE not in vars(type(self)):  # type: ignore[attr-defined]
        return make, given, *rest
    return restore, (getattr(self, BASE), getattr(self, _LINEAR_LOSS), *given[1:]), *rest


def restore(base: Any, linear_loss: bool, *args: Any) -> nn.Module:
    """An empty module that fuses itself once it has its state. Pickles refer to this name."""
    return base.__new__(_fused_class(base, (), linear_loss), *args)


def _set_state(self: Any, state: Any) -> None:
    linear_loss = getattr(self, _LINEAR_LOSS)
    getattr(self, BASE).__setstate__(self, state)
    try:
        fuse_module(self, linear_loss) if _is_whole(self) else unfuse_module(self)
    except Unreadable:
        unfuse_module(self)


def _is_whole(module: nn.Module) -> bool:
    """False while a cycle of references keeps a child waiting for its state."""
    return all("_modules" in vars(inner) for inner in module.modules())
