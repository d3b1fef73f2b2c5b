"""Integers that record what is computed from them, so that one plan can serve many sizes.

A host function runs on `Size`s as it would on ints. Arithmetic becomes a line of a generated Python
function. Anything that could steer the host function, such as a comparison, becomes a guard there.
A use that needs a real int, such as `range`, a hash or a float, pins the size to its value, by one
more guard. So for any inputs that pass the guards, the host function would take the same path.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

Resize = Callable[..., tuple[int, ...] | None]


class SizeTrace:
    """The arithmetic and the guards of one run of a host function."""

    def __init__(self) -> None:
        self.thread: int | None = threading.get_ident()  # None once the run is over
        self._inputs: list[str] = []
        self._lines: dict[str, None] = {}  # in order, each once
        self._sizes: dict[str, Size] = {}  # by expression

    def input(self, value: int, varies: bool) -> Any:
        """The next argument of the generated function."""
        name = f"given{len(self._inputs)}"
        self._inputs.append(name)
        if varies:
            return Size(self, name, value)
        self.require(f"{name} == {value}")
        return value

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def computed(self, expression: str, value: int) -> Any:
        if expression not in self._sizes:
            self._sizes[expression] = size = Size(self, f"size{len(self._sizes)}", value)
            self._lines[f"{size.name} = {expression}"] = None
        return _known(self._sizes[expression])

    def function(self, results: Sequence["Size"]) -> Resize:
        """From the inputs to these sizes, or to None if a guard fails."""
        body = [*self._lines, f"return ({''.join(f'{size.name}, ' for size in results)})"]
        scope: dict[str, Any] = {}
        exec("\n    ".join([f"def resize({', '.join(self._inputs)}):", *body]), scope)
        return scope["resize"]


def _known(number: Any) -> Any:
    """A pinned size as an int. Anything else as it is."""
    return number.value if type(number) is Size and number.is_pinned else number


def _text(number: Any) -> str:
    return number.name if type(number) is Size else f"({int(number)})"


def _value(number: Any) -> int:
    return number.value if type(number) is Size else number


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(trace: SizeTrace, left: Any, right: Any) -> Any:
        left, right = _known(left), _known(right)
        if Size not in (type(left), type(right)):
            return function(left, right)
        if not (isinstance(left, int) and isinstance(right, int)):  # a float, or a list to repeat
            return function(*(int(n) if type(n) is Size else n for n in (left, right)))
        if symbol in ("//", "%") and type(right) is Size:
            trace.require(right.name)
        value = function(_value(left), _value(right))
        return trace.computed(f"{_text(left)} {symbol} {_text(right)}", value)

    return (lambda a, b: apply(a.trace, a, b)), (lambda a, b: apply(a.trace, b, a))


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(size: "Size", other: Any) -> Any:
        if any(n.trace.thread != threading.get_ident() for n in (size, other) if type(n) is Size):
            return NotImplemented  # so a cache entry that another trace has left is never found
        if isinstance(other, float):
            return function(int(size), other)
        if not isinstance(other, int):
            return NotImplemented
        left, right = _known(size), _known(other)
        holds = function(_value(left), _value(right))
        unknown = [number for number in (left, right) if type(number) is Size]
        if len(unknown) == 1 and symbol in ("==", "!=") and _value(left) == _value(right):
            int(unknown[0])
        elif unknown:
            size.trace.require(f"{'' if holds else 'not '}{_text(left)} {symbol} {_text(right)}")
        return holds

    return compare


def _pinning(name: str) -> Any:
    return lambda size, *arguments: getattr(int(size), name)(*arguments)


class Size:
    """A traced integer. It passes `isinstance(size, int)`.

    It is no real subclass, since C code would then read its value without telling it.
    """

    __slots__ = "is_pinned", "name", "trace", "value"
    __class__: Any = property(lambda _: int)

    def __init__(self, trace: SizeTrace, name: str, value: int) -> None:
        self.trace, self.name, self.value, self.is_pinned = trace, name, value, False

    def __index__(self) -> int:
        if not self.is_pinned:
            self.trace.require(f"{self.name} == {self.value}")
            self.is_pinned = True
        return self.value

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __divmod__(self, divisor: Any) -> tuple[Any, Any]:
        return self // divisor, self % divisor

    def __truediv__(self, divisor: Any) -> float:
        return int(self) / divisor

    def __rtruediv__(self, dividend: Any) -> float:
        return dividend / int(self)

    def bit_length(self) -> int:
        return int(self.trace.computed(f"{self.name}.bit_length()", self.value.bit_length()))

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __hash__, __pow__ = _pinning("__hash__"), _pinning("__pow__")
    __repr__, __format__ = _pinning("__repr__"), _pinning("__format__")
