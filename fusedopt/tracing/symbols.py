"""What an elementwise function gets in place of a tensor, and the spellings that it understands."""

from __future__ import annotations

import functools
import inspect
import itertools
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from fusedopt.tracing.language import Extent, Kind, TraceError, Value, node
from fusedopt.tracing.operations import OPERATIONS, Function

_dropouts = itertools.count()  # two dropouts of one value are two nodes
# In place or not, these give the type and the order of strides of their argument.
_ACTIVATIONS = "relu", "relu6", "leaky_relu", "hardtanh", "hardswish", "silu", "dropout"


def untraceable(operation: str) -> TraceError:
    return TraceError(
        operation,
        f"a fused elementwise function cannot use {operation}. It sees one element of each "
        "argument, and may use arithmetic, comparisons, casts, one dropout, and torch's common "
        "elementwise functions and activations",
    )


def leaf(op: str, detail: Any = None, kind: Kind = Kind.REAL) -> Value:
    return node(op, kind=kind, extent=Extent.ELEMENT, detail=detail)


def _modes() -> tuple[bool, bool]:
    """What changes an operation's meaning. A formula cannot say that it differs between steps."""
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cuda")


def value_of(argument: Any) -> Value:
    """The node of a symbol or a number."""
    if isinstance(argument, Symbol):
        if argument.value is None:
            raise untraceable("a value after an in-place change to what may be the same tensor")
        if argument.modes != (modes := _modes()):
            # An `autograd.Function` runs its forward with gradients off.
            stops_gradients = "`no_grad`, `enable_grad` or an autograd.Function (use `detach`)"
            raise untraceable("`autocast`" if argument.modes[0] == modes[0] else stops_gradients)
        return argument.value
    if isinstance(argument, torch.Tensor):
        raise untraceable("a tensor that is not one of its arguments")
    if not isinstance(argument, numbers.Real):
        raise untraceable(f"a {type(argument).__name__} as an operand")
    if not isinstance(argument, bool):  # NumPy's numbers become Python's
        argument = int(argument) if isinstance(argument, numbers.Integral) else float(argument)
    return leaf("number", argument)


def record(op: str, *arguments: Any, detail: Any = None) -> Symbol:
    kind = Kind.BOOL if op in OPERATIONS and OPERATIONS[op].boolean else Kind.REAL
    return Symbol(node(op, *map(value_of, arguments), kind=kind, detail=detail))


def _refused(operation: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise untraceable(operation)

    return refuse


def _operator(op: str) -> tuple[Function, Function, Function]:
    """The plain, reflected and in-place methods."""
    return (
        lambda a, b: record(op, a, b),
        lambda a, b: record(op, b, a),
        lambda a, b: a.overwrite(record(op, a, b)),
    )


class DtypeOf:
    """What `x.dtype` gives, since a formula serves every type."""

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol

    __eq__ = __ne__ = __hash__ = _refused("a test of a dtype")
    __getattr__ = _refused("an attribute of a dtype")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        """Lets a real tensor's `to` take it, and pass it on to the trace's mode."""
        return NotImplemented


class Symbol:
    """A traced tensor or number. Each operation on it records a node and computes nothing."""

    __slots__ = "aliases", "is_argument", "modes", "value"

    def __init__(self, value: Value, is_argument: bool = False) -> None:
        self.is_argument = is_argument  # of the traced function, and so the caller's tensor
        self.value: Any = value  # None once an alias was changed in place
        self.aliases = [self]  # a cast may return its argument
        self.modes = _modes()

    __hash__ = object.__hash__
    __add__, __radd__, __iadd__ = _operator("add")
    __sub__, __rsub__, __isub__ = _operator("sub")
    __mul__, __rmul__, __imul__ = _operator("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div")
    __pow__, __rpow__, __ipow__ = _operator("pow")
    __and__, __rand__, __iand__ = _operator("bitwise_and")
    __or__, __ror__, __ior__ = _operator("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operator("bitwise_xor")
    __lt__, __le__, __gt__, __ge__ = (_operator(op)[0] for op in ("lt", "le", "gt", "ge"))
    __eq__: Any = _operator("eq")[0]
    __ne__: Any = _operator("ne")[0]
    __bool__ = _refused("`if`, `and`, `or`, `min` or `max` on a traced value (use `torch.where`)")
    __float__ = __int__ = __index__ = _refused("`float`, `int` or `math` on a traced value")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refused("indexing")
    __matmul__ = __rmatmul__ = _refused("`@`")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refused("`//` or `%`")
    __array_ufunc__ = None  # a NumPy number on the left leaves the operator to us

    def __neg__(self) -> Symbol:
        return record("neg", self)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return record("abs", self)

    def __invert__(self) -> Symbol:
        return record("bitwise_not", self)

    @property
    def dtype(self) -> DtypeOf:
        return DtypeOf(self)

    @property
    def number(self) -> Any:
        """Its value if it is a constant, or else None."""
        return self.value.detail if self.value.op == "number" else None

    def overwrite(self, result: Symbol) -> Symbol:
        """Take a result as an in-place operation does, which keeps the type and the strides."""
        if self.aliases[0].is_argument:
            raise untraceable("an in-place operation on one of its arguments")
        op, args = result.value.op, result.value.args
        unary = all(arg.op == "number" for arg in args[1:]) and args[0] is self.value
        keeps = unary and op in _ACTIVATIONS
        value = result.value if keeps else record("assign", result, self).value
        for alias in self.aliases:
            alias.value = None
        self.value = value
        return self

    def aliased_by(self, result: Symbol) -> Symbol:
        result.aliases = self.aliases
        self.aliases.append(result)
        return result

    def __getattr__(self, name: str) -> Function:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":  # the method takes the condition second
            return lambda condition, other: record("where", condition, self, other)
        return functools.partial(spelled(name), self)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Symbol:
        if args and isinstance(args[0], torch.Tensor):
            value_of(args[0])
        return spelled(function.__name__)(*args, **kwargs or {})


def _recorder(op: str) -> Function:
    """Takes an operation's arguments by torch's names, with its defaults."""
    operation = OPERATIONS[op]
    if operation.definition is None:
        if op == "where":
            return lambda condition, input, other: record(op, condition, input, other)
        if op == "sloped_as" or operation.code.count("{}") == 2:
            return lambda input, other: record(op, input, other)
        return lambda input: record(op, input)
    signature = inspect.signature(operation.definition)

    def call(*args: Any, **kwargs: Any) -> Symbol:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return record(op, *bound.args)

    return call


def _scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Symbol) and factor == 1 else x * factor


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    if rounding_mode is not None:
        raise untraceable("`div` with a rounding mode")
    return record("div", input, other)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Symbol:
    if min is None or max is None:
        return record("clamp_max", input, max) if min is None else record("clamp_min", input, min)
    return record("clamp", input, min, max)


def _extreme(op: str) -> Function:
    def call(input: Any, other: Any = None, **keywords: Any) -> Symbol:
        if keywords or not isinstance(other, Symbol):
            raise untraceable(f"`{op[:3]}` over a dimension")
        return record(op, input, other)

    return call


def _gelu(input: Any, approximate: str = "none") -> Symbol:
    if approximate not in ("none", "tanh"):
        raise untraceable(f"`gelu` with approximate={approximate!r}")
    return record("gelu" if approximate == "none" else "gelu_tanh", input)


def _dropout(input: Any, p: Any = 0.5, training: Any = True, train: Any = True) -> Any:
    if not 0.0 <= p <= 1.0:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not (p and training and train):
        return input
    return record("dropout", input, detail=(float(p), next(_dropouts)))


def _to(input: Symbol, dtype: Any) -> Symbol:
    like = dtype.symbol if isinstance(dtype, DtypeOf) else dtype
    if isinstance(like, Symbol):
        return input.aliased_by(record("type_as", input, like))
    if not isinstance(dtype, torch.dtype):
        raise untraceable("`to` with anything but a dtype")
    return input.aliased_by(record("cast", input, detail=str(dtype).removeprefix("torch.")))


def _cast(dtype: torch.dtype) -> Function:
    return lambda input: _to(input, dtype)


def _full_like(input: Symbol, fill_value: Any) -> Symbol:
    """Nothing is less than itself, so `input` gives only its shape, strides and type."""
    return _to(record("where", input < input, record("detach", input), fill_value), input)


def _logical(op: str) -> Function:
    return lambda *arguments: record(op, *(argument.bool() for argument in arguments))


SPELLINGS: dict[str, Function] = {op: _recorder(op) for op in OPERATIONS} | {
    "add": lambda input, other, *, alpha=1: input + _scaled(other, alpha),
    "sub": lambda input, other, *, alpha=1: input - _scaled(other, alpha),
    "rsub": lambda input, other, *, alpha=1: other - _scaled(input, alpha),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: (
        input + _scaled(tensor1 * tensor2, value)
    ),
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: (
        input + _scaled(tensor1 / tensor2, value)
    ),
    "div": _div,
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "gelu": _gelu,
    "dropout": _dropout,
    "clone": lambda input: Symbol(value_of(input)),
    "detach": lambda input: input.aliased_by(record("detach", input)),
    "positive": lambda input: input,
    "full_like": _full_like,
    "zeros_like": lambda input: _full_like(input, 0),
    "ones_like": lambda input: _full_like(input, 1),
    "to": _to,
    "type_as": lambda input, other: _to(input, other),
    "float": _cast(torch.float32),
    "double": _cast(torch.float64),
    "half": _cast(torch.float16),
    "bfloat16": _cast(torch.bfloat16),
    "bool": _cast(torch.bool),
    **{f"logical_{op}": _logical(f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
}
_SYNONYMS = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "logsigmoid": "log_sigmoid",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "sgn": "sign",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
    "type": "to",
    "_threshold": "threshold",
}
SPELLINGS |= {synonym: SPELLINGS[name] for synonym, name in _SYNONYMS.items()}


def spelled(name: str) -> Function:
    """The function behind `torch.name(...)`, `F.name(...)` or `x.name(...)`."""
    function = SPELLINGS.get(name.removesuffix("_"))
    if function is None:
        raise untraceable(f"`{name}`")

    def call(*args: Any, inplace: bool = False, **kwargs: Any) -> Symbol:
        try:
            result = function(*args, **kwargs)
        except TraceError:
            raise
        except TypeError as error:
            raise untraceable(f"`{name}` with these arguments") from error
        changes = (inplace or name.endswith("_")) and result is not args[0]
        return args[0].overwrite(result) if changes else result

    return call


def normalized(value: Any, weight: Any = None, bias: Any = None) -> Any:
    """The one step of a formula that is not elementwise: the norm of the family that runs it.

    `weight` and `bias` are operands, in the shape that torch's norm takes them in.
    """
    given = [each for each in (weight, bias) if each is not None]
    if any(value_of(each).op != "operand" for each in given):
        raise untraceable("a norm whose weight or bias is not one of its arguments")
    return record("normalized", value, *given, detail=(weight is not None, bias is not None))
