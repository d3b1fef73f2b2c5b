"""Decides which calls the tape follows, and finds the rewritten copy of each callee."""

import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from fusedopt.fusion.analysis import rewriting
from fusedopt.fusion.analysis.source import Source, read
from fusedopt.fusion.deferral.recorders import stock
from fusedopt.fusion.deferral.source.statements import Variant, variant_of
from fusedopt.fusion.findings import EXCLUDED
from fusedopt.fusion.runtime import guards, subclasses
from fusedopt.integrations import transformers_models
from fusedopt.runtime.compat.torch_modules import is_plain, no_global_hooks

# Bytes of bytecode, about forty lines. A longer function is rarely a part of a layer, and each
# followed line costs about a microsecond.
LONGEST_HELPER = 900
MODULE_CALL = nn.Module.__call__ if guards.defined_by_torch(nn.Module.__call__) else None
# Patterns that need no module. They edit a function that is only reached by following a call.
EDITORS: list[Callable[[Source], rewriting.Edits | None]] = []
_UNSEEN = None, None, None
# With the code and the defaults that each was made from. csrc/host/tape.h reads it too.
VARIANTS: dict[FunctionType, tuple[Any, Any, Variant | None]] = {}


def is_worth_following(function: FunctionType, is_method: bool) -> bool:
    if function in guards.FOLLOWED or function in rewriting.EDITED:
        return True
    home = str(function.__globals__.get("__name__"))
    library, short = home.partition(".")[0], len(function.__code__.co_code) <= LONGEST_HELPER
    if library in ("torch", "fusedopt"):
        is_layer = function.__name__ not in vars(nn.Module) or function.__name__ == "forward"
        return is_method and is_layer and short
    return library not in sys.stdlib_module_names and (is_method or short)


def variant_for(function: Any, is_method: bool) -> Variant | None:
    """None if the function must be called as it is."""
    if type(function) is not FunctionType:
        return None
    code, defaults, variant = VARIANTS.get(function, _UNSEEN)
    # IPython's autoreload swaps a function's code and defaults in place.
    if code is not function.__code__ or defaults is not function.__defaults__:
        if "<locals>" in function.__code__.co_qualname and not (
            is_method or function in rewriting.EDITED
        ):
            return None  # there may be a new one on each call
        variant = _made(function, is_method)
        VARIANTS[function] = function.__code__, function.__defaults__, variant
    return variant


def _made(function: FunctionType, is_method: bool) -> Variant | None:
    try:
        if not is_worth_following(function, is_method):
            return None
        if function in rewriting.EDITED:
            variant = variant_of(*rewriting.EDITED[function])
        else:
            source, is_forward = read(function), function.__name__ == "forward"
            edits = next(filter(None, (edit(source) for edit in EDITORS if not is_forward)), None)
            variant = variant_of(source, (edits or rewriting.Edits(source)).body())
    except Exception:  # whatever the reason, the function itself can still run
        return None
    current = variant.body.__defaults__ is variant.source.function.__defaults__
    return variant if variant.decorated and current else None


class Callee(NamedTuple):
    """What a class's `forward` comes down to, for as long as the first four stay as they are.

    csrc/host/tape.h reads the fields by position.
    """

    forward: Any
    base: Any  # the class, or the one that a fused class stands for
    original: Any  # its `forward`
    code: Any
    shortcut: stock.Shortcut | None
    variants: dict[Any, Variant | None]  # by a module's edited function; None if it has none

    def variant(self, module: nn.Module, edited: Any) -> Variant | None:
        """What a call runs, given the module's `Rewritten` forward or None."""
        variant = self.variants.get(key := edited and edited.function)
        if variant is None:
            variant = variant_for(subclasses.method_to_run(module, self.forward), True)
            self.variants[key] = variant
        if variant and variant.checkpoints and transformers_models.is_checkpointing(module):
            return None
        return variant


CALLEES: dict[type, Callee] = {}


def is_plain_method(cls: type, name: str) -> bool:
    """Whether the class has it as a function that takes the instance, unlike a static method."""
    for base in cls.__mro__:
        if name in base.__dict__:
            return type(base.__dict__[name]) is FunctionType
    return False


def callee_of(module: nn.Module) -> Callee | None:
    """None if the module has a hook, or is not called as torch does it."""
    cls, state = type(module), module.__dict__
    if not is_plain(module, cls) or cls.__call__ is not MODULE_CALL or EXCLUDED in state:
        return None
    callee = CALLEES.get(cls)
    if callee is not None:
        forward, base, original, code, _, _ = callee
        if cls.forward is forward and base.forward is original and original.__code__ is code:
            return callee
    base = subclasses.original_class(module)
    if not all(is_plain_method(each, "forward") for each in (cls, base)):
        return None
    shortcut = None if subclasses.is_patched(cls, "forward") else stock.shortcut_for(base)
    callee = Callee(cls.forward, base, base.forward, base.forward.__code__, shortcut, {})
    CALLEES[cls] = callee
    return callee


def forward_of(module: nn.Module) -> Variant | None:
    callee = callee_of(module) if no_global_hooks() else None
    return callee and callee.variant(module, vars(module).get(subclasses.EDITED_FORWARD))


def method_of(owner: Any, function: Any) -> Variant | None:
    """For a method of a module's class, or the `__call__` of another object's."""
    variant = variant_for(subclasses.method_to_run(owner, function), True)
    checkpoints = variant and variant.checkpoints and transformers_models.is_checkpointing(owner)
    return None if checkpoints else variant


def keeps_private(owner: nn.Module, children: Any, depth: int = 0) -> bool:
    """Whether these children or methods of a module only compute with the argument of each."""
    for name, place in children:
        callee = getattr(owner, name, None)
        if isinstance(callee, nn.Module):
            module, variant = callee, forward_of(callee)
        elif type(callee) is MethodType and callee.__self__ is owner:
            module, variant = owner, method_of(owner, callee.__func__)
        elif callee is None:
            continue  # an optional child, which cannot be called
        else:
            return False
        usage = variant and variant.usages.get(place if type(place) is str else place + 1)
        if type(usage) is not tuple or depth > 8 or not keeps_private(module, usage, depth + 1):
            return False
    return True
