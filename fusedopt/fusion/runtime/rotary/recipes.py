"""Turns a recording into calls that give its results: the kernel's, and torch's for the rest."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.fusion.runtime.rotary import fitting, terms
from fusedopt.fusion.runtime.rotary.fitting import Rotation, Table
from fusedopt.fusion.runtime.rotary.recording import (
    NORM,
    Geometry,
    Memory,
    NoRotation,
    Recorder,
    Step,
    Value,
    values_in,
)
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.rotary.operator import ROTARY
from fusedopt.runtime.compat import torch_dispatch
from fusedopt.runtime.replay.plan import contiguous_strides


class Norm(NamedTuple):
    """A module that normalizes its input's last dimension, with its present parameters."""

    module: Any
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    kind: str  # as in `RotaryOptions`, as is the next
    weight_offset: float
    width: int | None  # None if it takes any, and 0 if it normalizes several dimensions


@dataclass(frozen=True)
class Slot:
    """A place in the list of a running recipe: a tensor argument, a norm, or a call's result."""

    number: int


def _filler(tree: Any) -> Callable[[list[Any]], Any]:
    """A function that gives the tree with each slot's contents in its place."""
    if isinstance(tree, Slot):
        return operator.itemgetter(tree.number)
    if not _has_slot(tree):
        return lambda _: tree
    varying = [(at, _filler(part)) for at, part in enumerate(tree) if _has_slot(part)]

    def fill(slots: list[Any]) -> Any:
        parts = list(tree)
        for at, filler in varying:
            parts[at] = filler(slots)
        return type(tree)(parts)

    return fill


def _has_slot(tree: Any) -> bool:
    return isinstance(tree, Slot) or (type(tree) in (tuple, list) and any(map(_has_slot, tree)))


@dataclass
class Recipe:
    """Calls and results, with slots in the place of tensors. Equal recipes compute the same."""

    calls: list[tuple[Callable[..., Any], tuple[Any, ...]]]
    results: tuple[Any, ...]

    def __post_init__(self) -> None:
        self._calls = [(function, _filler(arguments)) for function, arguments in self.calls]
        self._results = _filler(self.results)

    def run(self, slots: list[Any]) -> Any:
        """`slots` has the tensor arguments and then the norms."""
        for function, arguments in self._calls:
            slots.append(function(*arguments(slots)))
        return self._results(slots)


def _table_at(tensor: Tensor, geometry: Geometry) -> Tensor:
    shape, strides, offset = geometry
    return tensor.as_strided(shape, strides, offset + tensor.storage_offset())


def _table_along(tensor: Tensor, dims: Sequence[int], columns: int, offset: int) -> Tensor:
    """The same for any lengths: `dims` are whole dimensions of the tensor, or -1 for none."""
    sizes, steps = (*tensor.shape, 1), (*tensor.stride(), 0)
    shape, strides = [*[sizes[dim] for dim in dims], columns], [*[steps[dim] for dim in dims], 1]
    return tensor.as_strided(shape, strides, offset + tensor.storage_offset())


def _with_keywords(function: Any, keywords: tuple[tuple[str, Any], ...], *args: Any) -> Any:
    return function(*args, **dict(keywords))


def _normalize(norm: Norm, x: Tensor) -> Tensor:
    return norm.module(x)


_NO_NORM = None, None, 0.0


def _rotate(options: Any, cos: Tensor, sin: Tensor, q: Any, q_norm: Any, *keys: Any) -> Any:
    k, k_norm = keys or (None, None)
    of_q, of_k = q_norm[1:4] if q_norm else _NO_NORM, k_norm[1:4] if k_norm else _NO_NORM
    return ROTARY(options, q, k, cos, sin, *of_q, *of_k)


def _by_strides(geometry: Geometry) -> list[int]:
    return sorted(range(len(geometry.shape)), key=lambda dim: -geometry.strides[dim])


def _fills_its_memory(value: Value) -> bool:
    shape, strides, offset = value.geometry
    order = [dim for dim in _by_strides(value.geometry) if shape[dim] > 1]
    dense = contiguous_strides([shape[dim] for dim in order]) == tuple(strides[d] for d in order)
    whole = math.prod(shape) == math.prod(value.memory.values[0].geometry.shape)
    return dense and whole and offset == 0


def _has_product(memory: Memory) -> bool:
    made = [each.values[0].step for each in (memory, *memory.sources) if terms.has_rule(each)]
    return terms.has_rule(memory) and any(step and step.name == "mul" for step in made)


class Builder:
    """Works back from the results, so that each rotation takes in as many steps as it can."""

    def __init__(self, recorder: Recorder, tensors: int, norms: Sequence[Norm | None]) -> None:
        self.recorder, self.tensors, self.norms = recorder, tensors, norms
        self.rotations: dict[Memory, Rotation] = {}
        self.refusals: dict[Memory, NoRotation] = {}
        self.readers: dict[Memory, list[torch.dtype | None]] = defaultdict(list)
        self.calls: list[Any] = []
        self.slots: dict[Any, Slot] = {}

    def recipe(self, results: Sequence[Any], dtypes: Sequence[torch.dtype | None]) -> Recipe:
        """`dtypes` has, for each result, the narrower type that it may take."""
        for result, dtype in zip(results, dtypes, strict=True):
            for value in values_in(result):
                self._find_rotations(value, dtype)
        if not self.rotations:
            raise next(iter(self.refusals.values()), NoRotation("it rotates nothing"))
        filled = torch_dispatch.map_leaves(Value, self._slot_of, tuple(results))
        return Recipe(self.calls, filled)

    def _is_rotated(self, value: Value) -> bool:
        memory = value.memory
        if not (value.dtype in FLOATS and _fills_its_memory(value) and _has_product(memory)):
            return False
        if memory not in self.rotations and memory not in self.refusals:
            try:
                self.rotations[memory] = fitting.fit(self.recorder, memory)
            except NoRotation as reason:
                self.refusals[memory] = reason
        return memory in self.rotations

    def _find_rotations(self, value: Value, dtype: torch.dtype | None = None) -> None:
        if self._is_rotated(value):
            self.readers[value.memory].append(dtype)
            x, cos, sin, _, _ = self.rotations[value.memory]
            needed = [x, cos.memory.values[0], sin.memory.values[0]]
        elif value.memory.writes and value is value.memory.values[0]:
            raise self.refusals.get(value.memory, NoRotation("it changes a tensor in place"))
        else:
            needed = values_in(value.step.args, value.step.kwargs) if value.step else []
        for other in needed:
            self._find_rotations(other)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Slot:
        self.calls.append((function, arguments))
        return Slot(self.tensors + len(self.norms) + len(self.calls) - 1)

    def _slot_of(self, value: Value) -> Slot:
        if value.step is None:
            return Slot(value.position)
        if value not in self.slots:
            rotated = self._is_rotated(value)
            self.slots[value] = (
                self._viewed(value) if rotated else self._replayed(value.step, value)
            )
        return self.slots[value]

    def _replayed(self, step: Step, value: Value) -> Slot:
        if id(step) not in self.slots:
            args = torch_dispatch.map_leaves(Value, self._slot_of, step.args)
            if step.name == NORM:
                norm = Slot(self.tensors + step.operator)
                self.slots[id(step)] = self._call(_normalize, norm, *args)
            elif values_in(step.kwargs):
                raise NoRotation("it passes a tensor by keyword")
            else:
                keywords = tuple(step.kwargs.items())
                self.slots[id(step)] = self._call(_with_keywords, step.operator, keywords, *args)
        slot = self.slots[id(step)]
        if step.name == NORM or torch_dispatch.returns_one_tensor(step.operator):
            return slot
        return self._call(operator.getitem, slot, value.position)

    def _viewed(self, value: Value) -> Slot:
        """The kernel's result, which has the shape of `x`, as this view of its memory."""
        rotation, slot = self.rotations[value.memory], self._rotated(value.memory)
        own, shape = rotation.x.geometry.shape, value.geometry.shape
        own_order, order = [*rotation.order, len(own) - 1], _by_strides(value.geometry)
        long, own_long = ([d for d in o if s[d] > 1] for o, s in ((order, shape), (own_order, own)))
        if len(own) == len(shape) and [shape[d] for d in long] == [own[d] for d in own_long]:
            short = iter(dim for dim in range(len(own)) if own[dim] == 1)
            matched = dict(zip(long, own_long, strict=True))
            dims = [matched[dim] if dim in matched else next(short) for dim in range(len(shape))]
            return self._permuted(slot, dims)
        slot = self._call(Tensor.view, self._permuted(slot, own_order), [shape[d] for d in order])
        return self._permuted(slot, [order.index(dim) for dim in range(len(shape))])

    def _permuted(self, slot: Slot, dims: list[int]) -> Slot:
        return slot if dims == sorted(dims) else self._call(Tensor.permute, slot, dims)

    def _prepared(self, memory: Memory) -> tuple[Any, Value, Slot | None]:
        """A rotation's options, and its input and norm, which the kernel takes in if it can."""
        x, _, _, options, _ = self.rotations[memory]
        if None not in self.readers[memory]:
            options = options._replace(out_dtype=self.readers[memory][0] or options.out_dtype)
        norm = self.norms[x.step.operator] if x.step and x.step.name == NORM else None
        if not (x.step and norm and norm.width in (None, x.geometry.shape[-1])):
            return options, x, None
        options = options._replace(norm=norm.kind, weight_offset=norm.weight_offset)
        return options, x.step.args[0], Slot(self.tensors + x.step.operator)

    def _partner(self, memory: Memory) -> Memory | None:
        """Another rotation that one launch can do with this one, as it can k with q."""

        def traits(memory: Memory) -> Any:
            options, x, _ = self._prepared(memory)
            if x.memory.sources & self.rotations.keys() or x.memory in self.rotations:
                return memory  # it may have to wait for the other
            # Of one call's results, either all need a gradient or none does.
            return options, self.rotations[memory][1:3], x.geometry.shape[-1], memory.learned

        others = (other for other in self.readers if other is not memory)
        alike = (other for other in others if traits(other) == traits(memory))
        return next((other for other in alike if other not in self.slots), None)

    def _rotated(self, memory: Memory) -> Slot:
        if memory not in self.slots:
            group = [each for each in (memory, self._partner(memory)) if each]
            rotation, inputs = self.rotations[memory], []
            for options, x, norm in map(self._prepared, group):  # noqa: B007
                inputs += [self._slot_of(x), norm]
            orders = [self.rotations[each].order for each in group]
            options = options._replace(has_k=len(group) > 1, q_order=orders[0], k_order=orders[-1])
            tables = [self._table_slot(table, bool(options.prefix)) for table in rotation[1:3]]
            results = self._call(_rotate, options, *tables, *inputs)
            for position, each in enumerate(group):
                self.slots[each] = self._call(operator.getitem, results, position)
        return self.slots[memory]

    def _table_slot(self, table: Table, has_prefix: bool) -> Slot:
        if table not in self.slots:
            whole, (shape, strides, offset) = table.memory.values[0], table.geometry
            slot, own = self._slot_of(whole), list(zip(*whole.geometry[:2], strict=True))
            slot = self._call(torch.view_as_real, slot) if whole.dtype.is_complex else slot
            leading = list(zip(shape[:-1], strides, strict=False))
            if has_prefix or any(dim[0] > 1 and own.count(dim) != 1 for dim in leading):
                self.slots[table] = self._call(_table_at, slot, table.geometry)
            else:
                dims = [own.index(dim) if dim[0] > 1 else -1 for dim in leading]
                self.slots[table] = self._call(_table_along, slot, dims, shape[-1], offset)
        return self.slots[table]
