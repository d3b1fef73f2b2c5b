"""The recorded operations, as a graph that holds types and ranks but no sizes."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Kind(enum.Enum):
    INPUT = enum.auto()  # given anew on each call: a tensor, a number, or a layer's settings
    ELEMENTWISE = enum.auto()
    ROW_NORM = enum.auto()
    CHANNEL_NORM = enum.auto()
    REDUCTION = enum.auto()
    VIEW = enum.auto()
    MATMUL = enum.auto()  # its arguments are the input, the weight, the bias, and any settings


class Saves(enum.Enum):
    """What torch keeps of an operation for backward."""

    NOTHING = enum.auto()
    ARGUMENTS = enum.auto()
    FACTORS = enum.auto()  # each argument, if the other one needs a gradient
    QUOTIENT = enum.auto()  # the divisor, and the dividend if the divisor needs a gradient
    RESULT = enum.auto()


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    kind: Kind
    function: Any = None  # what computes it, unless it is an input or a norm
    saves: Saves = Saves.NOTHING


class Constants(NamedTuple):
    """The arguments that follow an operation's tensors."""

    args: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()


class Reduced(NamedTuple):
    """The settings of a reduction over one dimension that it keeps."""

    dim: int  # counted from the end
    size: int | None  # None for a mean, whose meaning does not depend on it
    correction: float = 0


@dataclass(eq=False, slots=True)
class Node:
    operation: Operation
    args: tuple[Any, ...] = ()  # nodes and constants
    settings: Any = None
    # For each argument, whether it has the result's shape. Any other one is broadcast.
    whole: tuple[bool, ...] = ()
    ndim: int = 0
    dtype: Any = None
    device: Any = None
    needs_grad: bool = False
    is_parameter: bool = False
    is_statistic: bool = False  # it comes from a reduction and from numbers
    origin: Any = ()  # in a preview: the modules whose calls it is inside

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def kind(self) -> Kind:
        return self.operation.kind

    @property
    def operands(self) -> list["Node"]:
        return [each for each in self.args if isinstance(each, Node)]

    @property
    def edges(self) -> list[tuple["Node", bool]]:
        """An elementwise node's operands, each with whether it has the result's shape."""
        pairs = zip(self.args, self.whole, strict=True)
        return [(each, whole) for each, whole in pairs if isinstance(each, Node)]


def alike(first: Any, second: Any) -> bool:
    """Whether two arguments are sure to have the same values."""
    waiting, seen = [(first, second)], set()
    while waiting:
        one, other = pair = waiting.pop()
        if one is other or not (isinstance(one, Node) and isinstance(other, Node)):
            if one != other:
                return False
        elif pair not in seen:  # a value that is used twice in each step would double the work
            pure = one.kind in (Kind.ELEMENTWISE, Kind.REDUCTION) and one.name != "dropout"
            if not pure or (one.operation, one.settings) != (other.operation, other.settings):
                return False
            seen.add(pair)
            waiting += zip(one.args, other.args, strict=True)
    return True


DEFERRED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
