"""Runs a user's function on real tensors that stand in for symbols.

Code may ask what it was given, as `isinstance` and `autograd.Function.apply` do, and treat anything
but a tensor differently without a word. So a user's function never sees a `Symbol`. It gets plain
tensors without data, and a torch function mode turns each call on them into a call on symbols.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fusedopt.runtime.compat.torch_custom_functions import custom_function_signs
from fusedopt.tracing.language import Kind, TraceError, Value
from fusedopt.tracing.symbols import DtypeOf, Symbol, spelled, untraceable, value_of

with torch.inference_mode(False):
    _BLANK = torch.empty((), device="meta")  # every stand-in is an alias of it

_REFLECTED = "add sub mul truediv floordiv mod pow and or xor"
_ONE_SIDED = (
    "lt le gt ge eq ne neg pos abs bool float int round trunc floor ceil hash str repr format"
)


# By each living stand-in's id. As an attribute, its symbol would show in `vars(x)`.
_SYMBOLS: dict[int, Symbol] = {}


class NeedsRealTensors(TraceError):
    """The function could tell a stand-in from a tensor, so torch must run it."""

    def __init__(self, operation: str) -> None:
        super().__init__(operation, f"a function that uses {operation} needs real tensors")


def is_stand_in(value: Any) -> bool:
    return id(value) in _SYMBOLS


def symbol_of(value: Any) -> Any:
    """What a stand-in stands for. Anything else is returned as it is."""
    return _SYMBOLS.get(id(value), value)


def _is_traced(value: Any) -> bool:
    if type(value) in (tuple, list):
        return any(map(_is_traced, value))
    return type(value) is DtypeOf or is_stand_in(value)


class _Float:
    """Stands in for a float. A subclass of float would let `math` read a value unseen."""

    __array_ufunc__ = None  # a NumPy number on the left leaves the operator to us

    def __init__(self, tracer: "StandIns") -> None:
        self._tracer = tracer

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` goes by."""
        return bool if symbol_of(self).value.kind is Kind.BOOL else float

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise untraceable(f"`{name}` of a float")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Lets torch take it for any argument. The mode is asked first."""
        return NotImplemented


def _float_operator(name: str) -> Callable[..., Any]:
    def call(self: _Float, *others: Any) -> Any:
        if others and isinstance(others[0], Tensor):
            return NotImplemented  # as a float does
        return self._tracer.apply(name, (self, *others), {})

    return call


for _name in [*_ONE_SIDED.split(), *(side + op for op in _REFLECTED.split() for side in ("", "r"))]:
    setattr(_Float, f"__{_name}__", _float_operator(f"__{_name}__"))


class StandIns(TorchFunctionMode):
    """The stand-ins of one trace, and the mode that records what is done with them.

    Without `dtype_of`, `x.dtype` is a placeholder that only a cast takes.
    """

    def __init__(self, dtype_of: Callable[[Value], torch.dtype] | None = None) -> None:
        super().__init__()
        self.dtype_of, self.gave_dtype = dtype_of, False
        self.made: dict[int, Any] = {}  # by the symbol's id: an in-place result is its argument
        self.error: TraceError | None = None
        self.signs = custom_function_signs(_BLANK)

    def stand_in(self, symbol: Symbol, kind: type = Tensor) -> Any:
        """A stand-in for a float, or one of this class of tensor."""
        if id(symbol) not in self.made:
            made: Any = _BLANK.as_subclass(kind) if issubclass(kind, Tensor) else _Float(self)
            self.made[id(symbol)], _SYMBOLS[id(made)] = made, symbol
            weakref.finalize(made, _SYMBOLS.pop, id(made))
        return self.made[id(symbol)]

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function of stand-ins. No refusal is lost, even if the function catches it."""
        try:
            with self:
                returned = function(*args, **kwargs)
        except TypeError:
            if self.error is None:  # else a tensor's operator may have put its own in its place
                raise
        if self.error is not None:
            raise self.error
        self._refuse_custom_functions()
        return returned

    def _refuse_custom_functions(self) -> None:
        if custom_function_signs(_BLANK) != self.signs:
            raise untraceable("an autograd.Function or `inference_mode` (use `detach`)")

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__name__ if _is_traced([*args, *kwargs.values()]) else None
        if name is None:
            return function(*args, **kwargs)
        if name in ("__repr__", "__format__"):
            self.error = NeedsRealTensors("a tensor's text")
            raise self.error
        if name in ("__get__", "__set__"):  # of a property
            name = getattr(function.__self__, "__name__", name) + "=" * (name == "__set__")
        elif function is Tensor.where:
            name = "Tensor.where"
        return self.apply(name, args, kwargs)

    def apply(self, name: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One operation on stand-ins, by the name that torch or Python has for it."""
        given = [*args, *kwargs.values()]
        try:
            self._refuse_custom_functions()
            for each in map(symbol_of, given):
                if type(each) is Symbol or isinstance(each, Tensor):
                    value_of(each)
            keywords = {key: symbol_of(each) for key, each in kwargs.items()}
            result = _operation(name)(*map(symbol_of, args), **keywords)
            self.gave_dtype |= type(result) is DtypeOf
            if self.dtype_of is not None:
                result = _with_known_dtypes(result, self.dtype_of)
        except TraceError as error:
            self.error = self.error or error
            raise
        if type(result) is not Symbol:
            return result
        is_tensor = any(isinstance(each, Tensor) for each in given)
        return self.stand_in(result, Tensor if is_tensor else float)


def _with_known_dtypes(result: Any, dtype_of: Callable[[Value], torch.dtype]) -> Any:
    """`x.dtype` is a real dtype, and an argument that is cast to its own dtype is itself."""
    if type(result) is DtypeOf:
        return dtype_of(result.symbol.value)
    if type(result) is Symbol and result.value.op in ("cast", "type_as"):
        source = result.aliases[0]
        is_of_argument = source.is_argument and result.value.args[0] is source.value
        if is_of_argument and dtype_of(result.value) == dtype_of(source.value):
            return source
    return result


def _operation(name: str) -> Callable[..., Any]:
    """The function of symbols behind a function, a method, an operator or a property."""
    if name == "dtype":
        return DtypeOf
    if name == "Tensor.where":
        return lambda input, *args, **kwargs: input.where(*args, **kwargs)
    if not name.startswith("__"):
        return spelled(name)
    name = "__rtruediv__" if name == "__rdiv__" else name
    if name == "__hash__" or name not in vars(Symbol):
        raise untraceable(f"`{name}`")
    return vars(Symbol)[name]
