"""Gives one module its fused class and its edited methods, also as it is copied or loaded."""

import contextlib
import copyreg
import functools
from typing import Any, NamedTuple

from torch import nn

from fusedopt.fusion import planning
from fusedopt.fusion.analysis import subclassing
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.findings import is_excluded
from fusedopt.fusion.runtime import subclasses
from fusedopt.fusion.runtime.subclasses import BASE, PREFIX, Rewritten, original_class
from fusedopt.runtime.compat import torch_modules

_LINEAR_LOSS = f"{PREFIX}linear_loss"  # set from `restore` until `__setstate__`


class Fusion(NamedTuple):
    """All that `fuse` changes in a module."""

    cls: type
    attributes: dict[str, Any]


def fusion_of(module: nn.Module) -> Fusion:
    own = {name: value for name, value in vars(module).items() if name.startswith(PREFIX)}
    return Fusion(type(module), own)


def set_fusion(module: nn.Module, fusion: Fusion) -> None:
    """Avoids `setattr`, which a wrapper module may forward to the module inside it."""
    for name in fusion_of(module).attributes:
        del vars(module)[name]
    vars(module).update(fusion.attributes)
    object.__setattr__(module, "__class__", fusion.cls)


def fuse_module(module: nn.Module, linear_loss: bool) -> planning.RewritePlan:
    """Returns what was fused, or raises `CannotFuse` to say why nothing was.

    A module that already has a fused class keeps it either way, since other modules share it.
    """
    try:
        return _fuse(module, linear_loss)
    except Exception as error:  # no fault in one module's analysis may fail the model
        if subclasses.is_fused(module):
            set_fusion(module, Fusion(type(module), {}))
        if isinstance(error, CannotFuse):
            raise
        raise CannotFuse(f"its analysis failed with {error!r}") from error


def _check_fusable(base: type) -> None:
    if reason := torch_modules.why_unusable():
        raise CannotFuse(reason)
    subclassing.check_subclassable(base)


def _fuse(module: nn.Module, linear_loss: bool) -> planning.RewritePlan:
    if is_excluded(module):
        raise CannotFuse("it was excluded")
    _check_fusable(base := original_class(module))
    plan = planning.plan_module(module, linear_loss)
    cls = _fused_class(base) if plan.methods else type(module)
    attributes: dict[str, Any] = {}
    for name, function in plan.methods.items():
        subclasses.add_override(cls, name)
        original, linear_loss = getattr(base, name), "linear + cross_entropy" in plan.labels
        edited = Rewritten(function, original, original.__code__, linear_loss)
        attributes[subclasses.attribute_for(name)] = edited
    set_fusion(module, Fusion(cls, attributes))
    return plan


def unfuse_module(module: nn.Module) -> None:
    set_fusion(module, Fusion(subclasses.without_fused_classes(type(module)), {}))


@functools.cache
def _fused_class(base: Any) -> Any:
    return subclasses.make_subclass(base, __reduce_ex__=_reduce, __setstate__=_set_state)


def has_linear_loss(module: nn.Module) -> bool:
    attributes = fusion_of(module).attributes
    edited = [value for value in attributes.values() if isinstance(value, Rewritten)]
    return attributes.get(_LINEAR_LOSS) or any(method.linear_loss for method in edited)


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """Pickles and copies hold the original class and state, and are fused again on loading."""
    reduced: Any = object.__reduce_ex__(self, 2)
    make, given, *rest = reduced
    if make is not copyreg.__newobj__ or not subclasses.is_fused(self):  # type: ignore[attr-defined]
        return make, given, *rest
    return restore, (getattr(self, BASE), has_linear_loss(self), *given[1:]), *rest


def restore(base: Any, linear_loss: bool, *args: Any) -> nn.Module:
    """An empty module that fuses itself once it has its state. Pickles refer to this name."""
    try:
        _check_fusable(base)
        module = base.__new__(_fused_class(base), *args)
    except CannotFuse:
        return base.__new__(base, *args)
    vars(module)[_LINEAR_LOSS] = linear_loss
    return module


def _set_state(self: Any, state: Any) -> None:
    linear_loss = has_linear_loss(self)
    getattr(self, BASE).__setstate__(self, state)
    if subclasses.is_fused(self):
        set_fusion(self, Fusion(type(self), {}))
    if _is_fully_loaded(self):
        with contextlib.suppress(CannotFuse):
            fuse_module(self, linear_loss)


def _is_fully_loaded(module: nn.Module) -> bool:
    """False while a cycle of references keeps a child waiting for its state."""
    return all(map(torch_modules.has_state, module.modules()))
