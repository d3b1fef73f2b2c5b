"""The calls that can run at once while other operations are pending.

None of them writes to a tensor that anything else can see, runs a model's code, or changes a mode.
"""

import abc
import functools
import inspect
import math
import operator
from types import FunctionType, MappingProxyType, MethodType, UnionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.recorders.table import Recorder
from fusedopt.fusion.runtime import hidden_code
from fusedopt.fusion.runtime.deferred import STAND_INS, Bundle, Deferred, current, is_pending, real
from fusedopt.runtime.compat import torch_modules
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES

_SCALARS = frozenset({int, float, bool, str, type(None), torch.Size})
DATA = _SCALARS | {tuple, list, dict, set, MappingProxyType}
DATA_METHODS = {
    *("get", "pop", "copy", "keys", "values", "items", "append", "index", "count", "numel"),
    *("startswith", "endswith", "split", "lower", "format"),
}
NEW_TENSORS = {"empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full"}
_RANDOM = {"rand", "randn", "bernoulli", "bernoulli_", "uniform_", "normal_"}
_QUESTIONS = {"size", "dim", "numel", "ndimension", "is_floating_point"}
_READERS = {
    *(*operations.VIEWS, *operations.BINARY, *_QUESTIONS, *NEW_TENSORS, *_RANDOM),
    *("to", "type_as", "float", "long", "expand", "repeat", "cat", "stack", "arange", "tensor"),
    *("neg", "abs", "pow", "sqrt", "exp", "log", "sin", "cos", "floor", "where", "gather"),
    *("is_contiguous", "stride", "is_grad_enabled", "is_autocast_enabled"),
}
_WRITERS = {"add_", "sub_", "mul_", "div_", "floor_", "bernoulli_", "uniform_", "normal_"}
_METACLASSES = type, abc.ABCMeta, type(Tensor), type(torch.nn.Parameter)
_EMBEDDING = F.embedding
_PURE = (
    *(len, int, float, bool, str, min, max, abs, range, enumerate, zip, reversed, slice),
    *(tuple, list, dict, set, issubclass),
    *(math.sqrt, math.log, math.exp, math.prod, math.ceil, math.floor),
    *(torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling),
    *torch_modules.DIAGNOSTICS,
)


def _can_read(tape: Any, value: Any) -> bool:
    kind = type(value)
    if kind is Deferred:
        return value.value is not None and _can_read(tape, value.value)
    if kind in PLAIN_TYPES:
        return not tape.is_outdated(value)
    if kind in (tuple, list, Bundle):
        return all(map(functools.partial(_can_read, tape), value))
    return kind in DATA or not hidden_code.has_operators(value)


def run(function: Any, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that only reads its arguments."""
    if "out" in kwargs or "key" in kwargs:
        return NotImplemented
    tape.scratch = None  # the result may be a view of it
    if not kwargs and _SCALARS.issuperset(map(type, args)):
        return function(*args)
    if not _can_read(tape, (*args, *kwargs.values())):
        return NotImplemented
    return function(*map(real, args), **{name: real(value) for name, value in kwargs.items()})


def _on_tensors(name: str, function: Any, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A mask is drawn in steps that write to it. They are harmless while it is `tape.scratch`."""
    if name in _RANDOM and tape.draws:  # the random numbers must be drawn in their order
        return NotImplemented
    writes = name in _WRITERS
    if writes and args[0] is not tape.scratch:
        # Only floating-point tensors are operands, so a norm's count of batches is none.
        is_count = type(args[0]) is Tensor and args[0].dtype is torch.int64 and not args[0].ndim
        return (
            run(function, tape, *args, **kwargs) if is_count and name == "add_" else NotImplemented
        )
    result = run(function, tape, *args, **kwargs)
    is_plain = type(result) is Tensor and not result.requires_grad
    if is_plain and (name in NEW_TENSORS or _are_tables(tape, args)):
        tape.tables[id(result)] = result
        is_new = name in NEW_TENSORS or name in _RANDOM or name in operations.BINARY
        tape.scratch = result if is_new or writes else None
    return result


def _are_tables(tape: Any, values: Any) -> bool:
    for value in map(current, values):
        if type(value) in (tuple, list) and not _are_tables(tape, value):
            return False
        if isinstance(value, Tensor) and value.is_floating_point() and id(value) not in tape.tables:
            return False
    return True


def _embedding(
    tape: Any, input: Any, weight: Any, padding: Any = None, max_norm: Any = None, *rest: Any
) -> Any:
    """With `max_norm` it would write to its weight."""
    return (
        run(_EMBEDDING, tape, input, weight, padding, None, *rest)
        if max_norm is None
        else NotImplemented
    )


def _method(name: str, tape: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not Deferred:
        return _on_tensors(name, getattr(Tensor, name), tape, x, *args, **kwargs)
    if name in NEW_TENSORS:
        options = {"dtype": x.dtype, "device": x.device} | kwargs
        function = getattr(torch, name.removeprefix("new_"))
        return _on_tensors(name, function, tape, *args, **options)
    if name == "size" and not kwargs.keys() - {"dim"}:
        dims = [*args, *kwargs.values()]
        fits = all(type(dim) is int and -x.ndim <= dim < x.ndim for dim in dims) and not dims[1:]
        return (x.shape[dims[0]] if dims else x.shape) if fits else NotImplemented
    if name in _QUESTIONS and not (args or kwargs):
        return x.numel() if name == "numel" else name == "is_floating_point" or x.ndim
    return NotImplemented


def _goes_by_class(classes: Any) -> bool:
    """Whether `isinstance` looks only at the class. For `torch.FloatTensor` it does not."""
    if type(classes) is UnionType:
        classes = classes.__args__
    if type(classes) is tuple:
        return all(map(_goes_by_class, classes))
    return type(classes) in _METACLASSES


def _asks_a_model(classes: Any) -> bool:
    """Whether `isinstance` would run the code of a metaclass of the model's."""
    if type(classes) in (tuple, UnionType):
        return any(map(_asks_a_model, getattr(classes, "__args__", classes)))
    return hidden_code.has_operators(classes)


def _isinstance(tape: Any, value: Any, classes: Any) -> Any:
    if not _goes_by_class(classes) and (is_pending(value) or _asks_a_model(classes)):
        return NotImplemented
    if type(value) is Deferred and value.value is None:
        return issubclass(Tensor, classes)
    return issubclass(tuple, classes) if type(value) is Bundle else isinstance(real(value), classes)


def _len(tape: Any, value: Any) -> Any:
    return len(value) if type(value) in DATA or type(value) is Bundle else run(len, tape, value)


def _signature(tape: Any, function: Any) -> Any:
    """Layers ask for a method's on every call, which takes as long as launching three kernels."""
    if type(function) is not MethodType or type(function.__func__) is not FunctionType:
        return run(inspect.signature, tape, function)
    own = function.__func__
    return _method_signature(own, getattr(getattr(own, "__wrapped__", own), "__code__", None))


@functools.lru_cache(maxsize=256)
def _method_signature(function: FunctionType, code: Any) -> inspect.Signature:
    """`code` is part of the key, since IPython's autoreload swaps it in place."""
    return inspect.signature(MethodType(function, object()))


def _pure(function: Any, tape: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Not on tensors, for which `float` or `max` would wait for the device."""
    for each in args:
        if type(each) is Deferred or isinstance(each, Tensor):
            return NotImplemented
    return run(function, tape, *args, **kwargs)


def _about_object(function: Any, tape: Any, value: Any, *rest: Any) -> Any:
    """`type` and `callable`, which run none of an object's code, and `getattr` and `hasattr`."""
    if type(value) in STAND_INS or isinstance(value, Tensor) or any(map(is_pending, rest)):
        return NotImplemented
    if rest and (type(rest[0]) is not str or hidden_code.reader(value, rest[0])):
        return NotImplemented
    tape.scratch = None
    return function(value, *map(real, rest))


METHODS: dict[str, Recorder] = {
    name: functools.partial(_method, name) for name in _READERS | _WRITERS if hasattr(Tensor, name)
}
FUNCTIONS: dict[Any, Recorder] = {
    **{function: functools.partial(_pure, function) for function in _PURE},
    **{
        function: functools.partial(_on_tensors, name, function)
        for name in _READERS
        for function in operations.functions_named(name)
    },
    **{each: functools.partial(run, each) for each in (torch.finfo, torch.Size, operator.getitem)},
    **dict.fromkeys({_EMBEDDING} & {*operations.functions_named("embedding")}, _embedding),
    **{each: functools.partial(_about_object, each) for each in (type, callable, getattr, hasattr)},
    isinstance: _isinstance,
    len: _len,
    inspect.signature: _signature,
    torch.is_tensor: lambda tape, value: _isinstance(tape, value, Tensor),
}
