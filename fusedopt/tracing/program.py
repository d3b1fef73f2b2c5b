"""A traced program: what it reads and writes, split into per-tensor and per-element work."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from fusedopt.tracing.language import BLOCK, Extent, Kind, Value, node, wrapped

WEIGHT, GRAD = "weight", "grad"  # every other column is named by its key in the state


@dataclass(frozen=True)
class Column:
    """A tensor with one entry per element, per block, or per slice along dim 0 ("unit").

    A real written to it must be one that its dtype can hold; an integer keeps its low bits.
    """

    key: str
    dtype: torch.dtype
    per: Literal["element", "block", "unit"] = "element"
    temporary: bool = False  # whether it lies in scratch memory, which lasts for one step

    def read(self) -> Value:
        kind = Kind.REAL if self.dtype.is_floating_point else Kind.INT
        extent = Extent.BLOCK if self.per == "block" else Extent.ELEMENT
        return node("column", kind=kind, extent=extent, detail=self)

    @property
    def bytes_per_element(self) -> float:
        return self.dtype.itemsize * {"element": 1, "block": 1 / BLOCK, "unit": 0}[self.per]


@dataclass(frozen=True)
class ScalarState:
    """One real number in a tensor of its own, such as a step count."""

    key: str
    dtype: torch.dtype

    def read(self) -> Value:
        return node("scalar_state", kind=Kind.REAL, extent=Extent.TENSOR, detail=self)


@dataclass(frozen=True)
class Hyperparameter:
    """A number from the parameter group, read at run time: `group[key]` or `group[key][item]`."""

    key: str
    item: int | None
    slot: int  # its place among the numbers that each group sends to the device

    def read(self) -> Value:
        return node("hyperparameter", kind=Kind.REAL, extent=Extent.TENSOR, detail=self)

    def of(self, group: Mapping[str, Any]) -> Any:
        value = group.get(self.key)
        return value if self.item is None or value is None else value[self.item]


@dataclass(frozen=True)
class Attribute:
    """A whole number that describes one parameter and never changes, such as its size."""

    key: str
    kind: Kind = Kind.REAL

    def read(self) -> Value:
        return node("attribute", kind=self.kind, extent=Extent.TENSOR, detail=self)

    def of(self, attributes: Mapping["Attribute", int]) -> float:
        return wrapped(attributes[self]) if self.kind is Kind.INT else float(attributes[self])


@dataclass(frozen=True)
class Sum:
    """A sum of values or of their squares, over a tensor or over each of its units.

    Later programs read the total under the same key: as scalar state, or as a column over units.
    """

    key: str
    squares: bool
    per: Literal["tensor", "unit"] = "tensor"
    local: bool = False  # whether it covers only this rank's shard


def off_host(number: Any) -> bool:
    """Whether a group's number is a device tensor, which the host cannot read without waiting."""
    return not getattr(number, "is_cpu", True)


INDEX = node("index", kind=Kind.INT, extent=Extent.ELEMENT)  # in memory order, low 32 bits
POSITION = Attribute("position", Kind.INT).read()  # among all parameters
OFFSET = Attribute("offset", Kind.INT).read()  # of a shard in its whole tensor


def ordered(
    roots: Iterable[Value], inputs: Callable[[Value], Sequence[Value]] = lambda value: value.args
) -> list[Value]:
    """Everything that the roots need, each value after its inputs."""
    seen: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in seen:
            for needed in inputs(value):
                visit(needed)
            seen[value] = None

    for root in roots:
        visit(root)
    return list(seen)


@dataclass(frozen=True, eq=False)
class Program:
    """All reads see the values from before the program ran. Where `skip` holds, none is written."""

    real: torch.dtype  # of per-element arithmetic
    stores: Mapping[Column, Value]
    scalar_stores: Mapping[ScalarState, Value] = field(default_factory=dict)
    skip: Value | None = None
    approximate: bool = False  # whether roots and quotients may be off by a few last bits
    idle: bool = False  # whether it runs on the rows without a gradient, in place of the others
    sums: Mapping[Sum, Value] = field(default_factory=dict)
    over_units: bool = False  # whether its elements are a tensor's units, and not its elements

    @functools.cached_property
    def _element_graph(self) -> list[Value]:
        roots = *self.stores.values(), *self.sums.values()
        return ordered(roots, lambda v: v.args if v.extent > Extent.TENSOR else ())

    @functools.cached_property
    def body(self) -> list[Value]:
        """The per-element and per-block values, with the constants that they use."""
        return [v for v in self._element_graph if v.extent > Extent.TENSOR or v.op == "constant"]

    @functools.cached_property
    def scalars(self) -> list[Value]:
        """The per-tensor values that the body uses."""
        return [v for v in self._element_graph if v.extent is Extent.TENSOR and v.op != "constant"]

    @functools.cached_property
    def prologue(self) -> list[Value]:
        """The per-tensor values, all of them."""
        skip = [] if self.skip is None else [self.skip]
        return ordered([*skip, *self.scalar_stores.values(), *self.scalars])

    @functools.cached_property
    def columns(self) -> list[Column]:
        """The columns that are read or written."""
        return list(dict.fromkeys([*self.loads, *self.stores]))

    @functools.cached_property
    def loads(self) -> list[Column]:
        """The columns that are read."""
        return [value.detail for value in self.body if value.op == "column"]

    @functools.cached_property
    def scalar_state(self) -> list[ScalarState]:
        """The scalar state that is read or written."""
        read = [value.detail for value in self.prologue if value.op == "scalar_state"]
        return list(dict.fromkeys([*read, *self.scalar_stores]))

    @functools.cached_property
    def attributes(self) -> list[Attribute]:
        """The attributes that are read."""
        return [value.detail for value in self.prologue if value.op == "attribute"]

    @functools.cached_property
    def names(self) -> dict[Value, str]:
        """A variable name for each value."""
        return {v: f"v{i}" for i, v in enumerate(dict.fromkeys([*self.prologue, *self.body]))}

    def uses(self, *ops: str) -> bool:
        """Whether any of these operations occurs."""
        return any(value.op in ops for value in self.names)

    @functools.cached_property
    def has_blocks(self) -> bool:
        return any(value.extent is Extent.BLOCK for value in self.body)

    @functools.cached_property
    def needs_order(self) -> bool:
        """Whether an element's result depends on its place in the tensor."""
        return self.has_blocks or self.uses("index")

    @property
    def bytes_per_element(self) -> float:
        """Memory traffic: what is read plus what is written."""
        moved = () if self.over_units else (*self.loads, *self.stores)
        return sum(column.bytes_per_element for column in moved)


# Operators that C++, Triton and Python spell alike.
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "shift_left": "<<", "shift_right": ">>"},
}


def spell(value: Value, args: Sequence[str], special: Mapping[str, str], prefix: str = "") -> str:
    """Source text for one operation: from `special`, an operator, or else a call by its name."""
    template = special.get(f"{value.kind.value} {value.op}") or special.get(value.op)
    if template:
        return template.format(*args)
    if value.op in _INFIX:
        return f"{args[0]} {_INFIX[value.op]} {args[1]}"
    return f"{prefix}{value.op}({', '.join(args)})"
