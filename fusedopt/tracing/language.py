"""The traced language: arithmetic on a `Value` records a graph in place of computing.

Reals are fp32 (fp64 for fp64 parameters), except that whatever is the same for a whole tensor is
computed once, in fp64. Integers have 32 bits and wrap.
"""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import torch

BLOCK = 32  # elements that share one `block_max`


class Kind(enum.Enum):
    REAL = "real"
    INT = "int"
    BOOL = "bool"


class Extent(enum.IntEnum):
    """How finely a value varies."""

    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2


class TraceError(TypeError):
    """A rule or an elementwise function used something that cannot be traced, such as ``if``.

    Args:
        operation: What it used, for the message.
        message: The whole message, if it is not about a rule.
    """

    def __init__(self, operation: str, message: str | None = None) -> None:
        self.operation = operation
        super().__init__(
            message
            or f"a fused rule cannot use {operation}. It sees one element at a time, and may use "
            f"+ - * / ** abs, comparisons, & | ~ on their results, and {', '.join(FUNCTIONS)} "
            "from fusedopt.ops, which also has norm, mean and orthogonalize for the whole tensor"
        )


Operand: TypeAlias = "Value | float"
_interned: weakref.WeakValueDictionary[Any, Value] = weakref.WeakValueDictionary()


def _binary(op: str) -> tuple[Callable[[Value, Operand], Value], Callable[[Value, Operand], Value]]:
    return (lambda a, b: _combine(op, a, b)), (lambda a, b: _combine(op, b, a))


def _refused(operation: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise TraceError(operation)

    return refuse


class Value:
    """What a rule gets for a gradient, a moment or a hyperparameter: one traced element.

    It has ``+ - * / **``, ``abs``, comparisons, and ``& | ~`` on their results. Each records a node
    of a graph and computes nothing. Equal expressions are one node, so none is computed twice.
    Only fusedopt makes values: a rule needs this name just for its annotations.
    """

    def __init__(
        self, op: str, args: tuple[Value, ...], kind: Kind, extent: Extent, detail: Any
    ) -> None:
        self.op, self.args, self.kind, self.extent, self.detail = op, args, kind, extent, detail

    __hash__ = object.__hash__
    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("shift_left")
    __rshift__, __rrshift__ = _binary("shift_right")
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")
    __eq__: Any = _binary("eq")[0]
    __ne__: Any = _binary("ne")[0]
    __bool__ = _refused("`if`, `and`, `or`, `min` or `max` on a traced value (use `where`)")
    __float__ = __int__ = __index__ = _refused("`float`, `int` or `math` on a traced value")
    __getitem__ = __iter__ = __len__ = _refused("indexing")
    __matmul__ = __rmatmul__ = _refused("`@`")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _refused("`//` or `%`")

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return node("abs", _as_real(self))

    def __invert__(self) -> Value:
        return self ^ (True if self.kind is Kind.BOOL else -1)

    def __pow__(self, exponent: Operand) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: Operand) -> Value:
        return power(base, self)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _named(name)
        return lambda *args: function(self, *args)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any) -> Value:
        name = {"multiply": "mul", "divide": "div", "subtract": "sub"}.get(ufunc.__name__)
        if name or ufunc.__name__ == "add":  # a NumPy number on the left of an operator
            return _combine(name or "add", *args)
        return _named(ufunc.__name__)(*args)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Value:
        if kwargs:
            raise TraceError(f"`{function.__name__}` with keyword arguments")
        return _named(function.__name__)(*args)


def node(
    op: str,
    *args: Value,
    kind: Kind | None = None,
    extent: Extent | None = None,
    detail: Any = None,
) -> Value:
    """The one Value for this expression. Its kind is by default that of its last argument."""
    extent = max(arg.extent for arg in args) if extent is None else extent
    key = op, tuple(map(id, args)), repr(detail)  # repr tells 0, 0.0, -0.0 and False apart
    return _interned.setdefault(key, Value(op, args, kind or args[-1].kind, extent, detail))


def wrapped(x: int) -> int:
    """The low 32 bits, as a signed integer."""
    return (x + 2**31) % 2**32 - 2**31


def lift(x: Operand) -> Value:
    """A Python number as a constant."""
    if isinstance(x, Value):
        return x
    if isinstance(x, bool):
        kind = Kind.BOOL
    elif isinstance(x, int):
        kind, x = Kind.INT, wrapped(x)
    elif isinstance(x, float):
        kind, x = Kind.REAL, float(x)
    else:
        raise TraceError(f"a {type(x).__name__} as an operand")
    return node("constant", kind=kind, extent=Extent.TENSOR, detail=x)


def _as_real(x: Operand) -> Value:
    x = lift(float(x) if isinstance(x, int) else x)
    return x if x.kind is Kind.REAL else node("to_real", x, kind=Kind.REAL)


def _alike(a: Operand, b: Operand) -> tuple[Value, Value]:
    # Two Python integers are reals, as in `where(mask, 1, 0)`: a rule's numbers must never wrap.
    if lift(a).kind is not lift(b).kind or type(a) is type(b) is int:
        return _as_real(a), _as_real(b)
    return lift(a), lift(b)


def _is_scaled(x: Value) -> bool:
    return x.op == "mul" and x.args[0].extent is Extent.TENSOR < x.extent


def _real_arithmetic(op: str, a: Value, b: Value) -> Value:
    """Put per-tensor factors first and outermost, and fuse multiplications into additions.

    Fusing here, with the compilers' own fusion off, gives every code path the same bits.
    """
    if op == "mul" and b.extent < a.extent:
        a, b = b, a
    if op == "mul" and a.extent is Extent.TENSOR and _is_scaled(b):
        return (a * b.args[0]) * b.args[1]
    if op == "div" and _is_scaled(a):
        return a.args[0] * (a.args[1] / b)
    if op == "sub" and _is_scaled(b):
        return a + -b
    if op == "add":
        for product, addend in ((b, a), (a, b)):
            if product.op == "mul" and product.extent > Extent.TENSOR:
                return node("fma", *product.args, addend)
    return node(op, a, b)


def _combine(op: str, left: Operand, right: Operand) -> Value:
    a, b = _alike(left, right)
    if op in ("and", "or", "xor", "shift_left", "shift_right", "shift_right_logical"):
        if a.kind is Kind.REAL:
            raise TraceError("a bit operation on a real number")
        return node(op, a, b)
    if op == "div" or a.kind is Kind.BOOL:
        a, b = _as_real(left), _as_real(right)
    if op in ("lt", "le", "eq", "ne"):
        return node(op, a, b, kind=Kind.BOOL)
    return _real_arithmetic(op, a, b) if a.kind is Kind.REAL else node(op, a, b)


def sqrt(x: Operand) -> Value:
    r"""The square root.

    .. math:: \sqrt{x}

    Args:
        x: A traced value or a number.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * grad / ops.sqrt(grad * grad + 1e-8)
    """
    return node("sqrt", _as_real(x))


def exp(x: Operand) -> Value:
    """The exponential function.

    .. math:: e^x

    Args:
        x: A traced value or a number.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * grad * ops.exp(-abs(grad))
    """
    return node("exp", _as_real(x))


def log(x: Operand) -> Value:
    r"""The natural logarithm.

    .. math:: \ln x

    Args:
        x: A traced value or a number.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * ops.sign(grad) * ops.log(1 + abs(grad))
    """
    return node("log", _as_real(x))


def sign(x: Operand) -> Value:
    """-1, 0 or 1, as the argument is negative, zero or positive.

    .. math:: [x > 0] - [x < 0]

    Args:
        x: A traced value or a number.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * ops.sign(grad)
    """
    return node("sign", _as_real(x))


def maximum(a: Operand, b: Operand) -> Value:
    r"""The larger of two values, or NaN if either is.

    .. math:: \max(a, b)

    Args:
        a: A traced value or a number.
        b: Another.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * grad / ops.maximum(abs(grad), 1.0)
    """
    return _combine("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    r"""The smaller of two values, or NaN if either is.

    .. math:: \min(a, b)

    Args:
        a: A traced value or a number.
        b: Another.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * grad * ops.minimum(abs(grad), 1.0)
    """
    return _combine("minimum", a, b)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    r"""A value held between two bounds. NaN stays NaN.

    .. math:: \min(\max(x, \mathrm{low}), \mathrm{high})

    Args:
        x: A traced value or a number.
        low: The lower bound.
        high: The upper bound.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * ops.clamp(grad, -1.0, 1.0)
    """
    return minimum(maximum(x, low), high)


def lerp(start: Operand, end: Operand, weight: Operand) -> Value:
    r"""Linear interpolation, exact at both ends.

    .. math:: \mathrm{start} + \mathrm{weight} \, (\mathrm{end} - \mathrm{start})

    Args:
        start: The result at a weight of 0.
        end: The result at a weight of 1.
        weight: How far to go from one to the other.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, mean, *, lr=0.1):
        ...     return lr * mean, ops.lerp(mean, grad, 0.1)
    """
    return node("lerp", _as_real(start), _as_real(end), _as_real(weight))


def where(condition: Value | bool, chosen: Operand, otherwise: Operand) -> Value:
    """One of two values, chosen for each element. It stands in for ``if``.

    Args:
        condition: A comparison, or comparisons joined by ``& | ~``.
        chosen: The result where it holds.
        otherwise: The result elsewhere.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return ops.where(abs(grad) < 10, lr * grad, 0.0)
    """
    if lift(condition).kind is not Kind.BOOL:
        raise TraceError("`where` on anything but a comparison")
    return node("where", lift(condition), *_alike(chosen, otherwise))


def _power_of_minus_one(exponent: Value) -> Value:
    fits = where(abs(exponent) < 2.0**31, exponent, 0.0)  # larger ones count as even
    whole = to_int(fits)
    return where(whole == fits, 1.0 - 2.0 * (whole & 1), math.nan)


def power(base: Operand, exponent: Operand) -> Value:
    """base ** exponent. As in torch, a negative base gives NaN unless the exponent is whole."""
    base = _as_real(base)
    if isinstance(exponent, Value) or not float(2 * exponent).is_integer():
        exponent = _as_real(exponent)
        magnitude = where(exponent == 0, 1.0, exp(exponent * log(abs(base))))
        return magnitude * where(base < 0, _power_of_minus_one(exponent), 1.0)
    if exponent <= 0:
        return 1 / power(base, -exponent) if exponent else lift(1.0)
    if exponent <= 1:
        return base if exponent == 1 else sqrt(base)
    half = max(1, exponent // 2)
    return power(base, half) * power(base, exponent - half)


def shift_right_logical(x: Value, count: int) -> Value:
    """Shift zeros in from the left, where `>>` shifts the sign in."""
    return _combine("shift_right_logical", x, count)


def normal_sqrt(x: Value) -> Value:
    """The root of a number that is not subnormal, which a GPU approximates in one instruction."""
    return node("normal_sqrt", x)


def normal_rsqrt(x: Value) -> Value:
    """1 over `normal_sqrt`, also in one instruction."""
    return node("normal_rsqrt", x)


def bits(x: Value) -> Value:
    """The bit pattern of x as an fp32 number."""
    return node("bits", x, kind=Kind.INT)


def from_bits(x: Value) -> Value:
    """The fp32 number with this bit pattern."""
    return node("from_bits", x, kind=Kind.REAL)


def to_int(x: Value) -> Value:
    """A whole real number or a comparison as an integer."""
    return node("to_int", x, kind=Kind.INT)


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """The nearest number that `dtype` can hold, ties to even."""
    return x if dtype is torch.float64 else node(f"round_{str(dtype).removeprefix('torch.')}", x)


def block_max(x: Value) -> Value:
    """The largest integer in each block of 32 elements. The last block may be shorter."""
    return node("block_max", x, extent=Extent.BLOCK)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    f.__name__: f for f in (sqrt, exp, log, sign, maximum, minimum, clamp, lerp, where)
}


def _named(name: str) -> Callable[..., Value]:
    """The function behind `torch.sqrt(x)` or `x.sqrt()`."""
    known: dict[str, Callable[..., Value]] = {**FUNCTIONS, "abs": Value.__abs__, "pow": power}
    if name not in known:
        raise TraceError(f"`{name}`")
    return known[name]
