"""What rewritten code calls in place of each of its calls and operators."""

import functools
import operator
import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusedopt.fusion.deferral import following, operations, recording, steps
from fusedopt.fusion.deferral.recorders import harmless, table
from fusedopt.fusion.deferral.recording import Recording
from fusedopt.fusion.deferral.source.expressions import OPERATORS, TAPE
from fusedopt.fusion.findings import EXCLUDED, is_excluded
from fusedopt.fusion.runtime import hidden_code
from fusedopt.fusion.runtime.calls import SMALL_PROJECTION
from fusedopt.fusion.runtime.deferred import (
    METADATA,
    STAND_INS,
    TENSORS,
    Bundle,
    Deferred,
    current,
    is_pending,
    pack,
    real,
)
from fusedopt.fusion.runtime.guards import defined_by_torch
from fusedopt.fusion.runtime.subclasses import EDITED_FORWARD
from fusedopt.runtime import backend
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES, transforming
from fusedopt.runtime.compat.torch_checkpoint import HOOKED
from fusedopt.runtime.compat.torch_modules import (
    HOOK_TABLES,
    MEMBER_TABLES,
    REPLACEMENTS,
    no_global_hooks,
)
from fusedopt.runtime.replay import execute

Live = tuple[Any, ...]
_DATA = harmless.DATA
_UNPACKED = _DATA | {Bundle}
_ROUTINES = frozenset({BuiltinFunctionType, FunctionType, type})
_ANY_TENSOR = Tensor, Deferred  # for `isinstance`, so also a subclass
_TUPLES = frozenset({tuple, Bundle})
_EMPTY: Any = (), [], set(), range(0), {}, {}.keys(), {}.values(), {}.items()
# Iterating over these runs no code of the model's, and these are the iterators that they give.
_CONTAINERS: Any = (*_DATA, *map(type, _EMPTY), nn.ModuleList, nn.Sequential, nn.ParameterList)
_INERT = {reversed, type(reversed([0])), *(type(iter(each)) for each in _EMPTY)}
_NOTHING_LIVE: Live = ((),)


def _either(*tables: dict[Any, table.Recorder]) -> dict[Any, tuple[table.Recorder, ...]]:
    keys = {key for each in tables for key in each}
    return {key: tuple(each[key] for each in tables if key in each) for key in keys}


_FUNCTIONS = _either(table.FUNCTIONS, harmless.FUNCTIONS)
_METHODS = _either(table.METHODS, harmless.METHODS)
_MODULE_GETATTR = defined_by_torch(nn.Module.__getattr__) and nn.Module.__getattr__
_JOINS = operator.add, operator.iadd
_UPDATES = [getattr(operator, f"__i{name}__") for name in OPERATORS.values()]


class _Found(NamedTuple):
    """The method of an object that is no tensor, looked up before its arguments are evaluated."""

    function: Any


def can_defer(first: Any) -> bool:
    """Whether a module that gets this first argument should record. On a CPU, torch is best."""
    if is_compiling():
        return False
    on_gpu = first.is_cuda if isinstance(first, Tensor) else torch.cuda.is_initialized()
    return bool(on_gpu or forced_backend()) and not (transforming() or torch.jit.is_tracing())


def _writes_first(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether one of torch's functions, or a tensor's method of this name, works in place."""
    if function in _UPDATES or kwargs.get("inplace"):
        return True
    if type(function) is FunctionType and "inplace" in function.__code__.co_varnames:
        return any(each is True for each in args)
    return operations.names_a_write(getattr(function, "__name__", function))


def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a rewritten function from code that is not rewritten."""
    kwargs[TAPE] = tape = _tape_class(execute.loaded)()
    result = function(*args, **kwargs)
    tape.compute(_NOTHING_LIVE, result)
    return real(result)


class Tape(Recording):
    """`live` is what the rewritten function will read afterwards; see `expressions`."""

    __slots__ = ("is_fused",)
    is_private = staticmethod(following.keeps_private)

    def __init__(self) -> None:
        super().__init__()
        # Whether the running code would also record if a hook had ended its caller's run. If not,
        # its dropout and its channel norms stay torch's, so that a hook changes no mask.
        self.is_fused = True

    def call(self, live: Live, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind, variant, is_fused = type(function), None, self.is_fused
        if kind in _ROUTINES and (found := _FUNCTIONS.get(function)):
            return self._known(live, found, function, args, kwargs)
        if isinstance(function, nn.Module):
            self.is_unhooked = self.is_unhooked or no_global_hooks()
            if self.is_unhooked and (callee := following.callee_of(function)):
                edited = function.__dict__.get(EDITED_FORWARD)
                self.is_fused = edited is not None
                position = self.position
                usual = len(args) == 1 and not (kwargs or (position and position.is_full))
                shortcut = callee.shortcut
                if usual and shortcut and (given := shortcut.arguments(function)) is not None:
                    result = steps.attempt(self, shortcut.recorders, (*args, *given), {})
                    if result is not NotImplemented:
                        self.is_fused = is_fused
                        return result
                if variant := callee.variant(function, edited):
                    args = function, *args
        elif kind is FunctionType:
            has_tensor = any(isinstance(each, _ANY_TENSOR) for each in (*args, *kwargs.values()))
            if has_tensor or self.position:
                variant = following.variant_for(function, False)
                self.is_fused = is_fused and has_tensor
        elif kind is MethodType or kind is BuiltinFunctionType:
            owner = function.__self__
            if type(owner) in PLAIN_TYPES:
                return self.method(live, owner, function.__name__, *args, **kwargs)
            if type(owner) in _DATA and function.__name__ in harmless.DATA_METHODS:
                found = (functools.partial(harmless.run, function),)
                return self._known(live, found, function, args, kwargs)
            if kind is MethodType and isinstance(owner, nn.Module) and not is_excluded(owner):
                variant = following.method_of(owner, function.__func__)
                args = (owner, *args) if variant else args
        elif kind is functools.partial:
            given = function.keywords | kwargs
            return self.call(live, function.func, *function.args, *args, **given)
        elif following.is_plain_method(kind, "__call__") and not isinstance(function, type):
            variant = following.method_of(function, kind.__call__)
            args = (function, *args) if variant else args
        callers = self.callers
        try:
            if variant is None:
                return self._unknown(live, function, args, kwargs)
            self.callers, kwargs[TAPE] = (live, callers), self
            return variant.decorated(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.callers, self.is_fused = callers, is_fused

    def method(self, live: Live, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if type(owner) in TENSORS:
            return self._known(live, _METHODS.get(name, ()), name, (current(owner), *args), kwargs)
        return self.call(live, owner.function, *args, **kwargs)

    def receiver(self, live: Live, owner: Any, name: str) -> Any:
        """What `method` takes as its owner."""
        return owner if type(owner) in TENSORS else _Found(self.attribute(live, owner, name))

    def attribute(self, live: Live, owner: Any, name: str) -> Any:
        """`owner.name`. A property is followed like a function, and other such code ends a run."""
        kind = type(owner)
        if kind is Tensor or kind in STAND_INS:
            return getattr(current(owner) if name in METADATA else self.value(live, owner), name)
        if self.position is None:
            self.is_unhooked = False
            return getattr(owner, name)
        if (reader := hidden_code.reader(owner, name)) is None:
            return getattr(owner, name)
        try:
            return self.value(live, self.call(live, reader, owner))
        except AttributeError:
            if type(reader) is not FunctionType or not hasattr(kind, "__getattr__"):
                raise
        return self._unknown(live, kind.__getattr__, (owner, name), {})

    def binary(self, live: Live, function: Any, left: Any, right: Any) -> Any:
        if type(left) in _DATA and type(right) in _DATA:
            return function(left, self.inspected(live, right) if type(left) is str else right)
        if type(left) in _TUPLES and type(right) in _TUPLES and function in _JOINS:
            return pack(*left, *right)
        return self._known(live, _FUNCTIONS.get(function, ()), function, (left, right), {})

    def item(self, live: Live, owner: Any, index: Any) -> Any:
        kind = type(owner)
        if kind is Bundle:
            return pack(*owner[index]) if type(index) is slice else owner[index]
        if kind in TENSORS:
            return self.method(live, owner, "__getitem__", index)
        return self.value(live, owner)[index]

    def _known(self, live: Live, recorders: Any, function: Any, args: Any, kwargs: Any) -> Any:
        """Record the call or run it at once. `function` may be the name of a tensor's method."""
        for _ in range(2):  # what was pending may have been all that prevented it
            if self.position is None or not self.position.is_full:
                result = steps.attempt(self, recorders, args, kwargs)
                if result is not NotImplemented:
                    return result
            # Read after the attempt, which may leave operands: C++ may have made one before it.
            was_empty = self.position is None
            if not was_empty and args and _writes_first(function, args, kwargs):
                live = args[0], *live[:-1], (..., *live[-1])
            self.compute(live, *args, *kwargs.values())
            args, kwargs = [*map(real, args)], {name: real(each) for name, each in kwargs.items()}
            if was_empty:
                break
        if type(function) is str:
            return getattr(args[0], function)(*args[1:], **kwargs)
        return function(*args, **kwargs)

    def _unknown(self, live: Live, function: Any, args: Any, kwargs: Any) -> Any:
        self.compute(live, *args, *kwargs.values())
        if not STAND_INS.isdisjoint(map(type, (*args, *kwargs.values()))):
            args, kwargs = map(real, args), {name: real(each) for name, each in kwargs.items()}
        if not (overwritten := self.overwritten(live)):
            return function(*args, **kwargs)
        token = recording.OUTER.set(((*overwritten, (...,) * len(overwritten)), None))
        try:
            return function(*args, **kwargs)
        finally:
            recording.OUTER.reset(token)

    def value(self, live: Live, value: Any) -> Any:
        """The real value, on which Python may now run an operator."""
        kind = type(value)
        if kind in STAND_INS:
            if is_pending(value):
                self.compute(live, value)
            return real(value)
        if kind is Tensor:
            self.scratch = None
            if self.is_outdated(value):
                self.compute(live)
        elif kind not in hidden_code.INERT:
            self._before_operator(live, value, hidden_code.has_operators)
        return value

    def inspected(self, live: Live, value: Any) -> Any:
        """As `value`, for an operator that may look into a container, as `==` does."""
        value = self.value(live, value)
        if type(value) in hidden_code.CONTAINERS:
            self._before_operator(live, value, hidden_code.holds_operators)
        return value

    def _before_operator(self, live: Live, value: Any, runs_code: Any) -> None:
        if self.position is None:
            self.is_unhooked = False
        elif runs_code(value):
            self.compute(live)

    def stored(self, live: Live, value: Any) -> Any:
        """The real value, with nothing pending."""
        self.compute(live, value)
        return real(value)

    def items(self, live: Live, value: Any) -> Any:
        """The value, ready to be unpacked into variables or arguments."""
        return value if type(value) in _UNPACKED else self.iterator(live, value)

    def iterator(self, live: Live, value: Any) -> Any:
        """An iterator over real values."""
        if isinstance(value, _CONTAINERS) and type(value) is not Bundle:
            value = iter(self.value(live, value))
        return value if self.is_inert(value) else iter(self.stored(live, value))

    def is_inert(self, iterator: Any) -> bool:
        """Whether taking an item runs no Python code."""
        kind = type(iterator)
        if kind is enumerate or kind is zip:
            inner = iterator.__reduce__()[1]
            return all(map(self.is_inert, inner[:1] if kind is enumerate else inner))
        return kind in _INERT

    def release(self, live: Live, values: Any, keywords: Any = None) -> None:
        """Compute these values, and put real ones in the dictionary."""
        given = (*values, *keywords.values()) if keywords else values
        if not STAND_INS.isdisjoint(map(type, given)):
            if any(map(is_pending, given)):
                self.compute(live, *given)
            for name in keywords or ():
                keywords[name] = real(keywords[name])


@functools.cache
def _tape_class(host_module: ModuleType | None) -> type[Tape]:
    """With the host module, a subclass that takes the commonest calls in csrc/host/tape.h."""
    if host_module is None:
        return Tape
    cls = type("QuickTape", (Tape,), {"__slots__": ()})
    host_module.quicken_tape(
        cls,
        slow_tape=Tape,
        deferred_class=Deferred,
        bundle_class=Bundle,
        position_class=recording.Position,
        step_class=steps.Step,
        runs_at_once=steps.RUNS_AT_ONCE,
        by_sizes=steps.BY_SIZES,
        small_projection=SMALL_PROJECTION,
        methodcaller=operator.methodcaller,
        learn=steps.learn,
        recording=vars(recording),
        backend=vars(backend),
        functions=_FUNCTIONS,
        methods=_METHODS,
        callees=following.CALLEES,
        variants=following.VARIANTS,
        module_call=following.MODULE_CALL,
        module_getattr=_MODULE_GETATTR,
        is_plain_for_class=hidden_code.is_plain_for_class,
        plain_names={},
        module_class=nn.Module,
        length=len,
        metadata=METADATA,
        data_classes=_DATA,
        unpacked_classes=_UNPACKED,
        inert_classes=hidden_code.INERT,
        scalar_classes=hidden_code.SCALARS,
        member_tables=MEMBER_TABLES,
        hooked=HOOKED,
        no_global_hooks=no_global_hooks,
        hook_tables=HOOK_TABLES,
        absent_names=(*REPLACEMENTS, EXCLUDED),
        edited_forward=EDITED_FORWARD,
        tape_keyword=(sys.intern(TAPE),),
    )
    return cls
