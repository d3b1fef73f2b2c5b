"""Turns a recording into calls that give its results: the kernel's, and torch's for the rest."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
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


class Slot:
    """A place in the list of a running recipe: a tensor argument, a norm, or a call's result."""

    def __init__(self, number: int) -> None:
        self.number = number


def _filler(tree: Any) -> Callable[[list[Any]], Any]:
    """A function that gives the tree with each slot's contents in its place."""
    if isinstance(tree, Slot):
        return operator.itemgetter(tree.number)
    if not any(isinstance(leaf, Slot) for leaf in torch_dispatch.leaves(tree)):
        return lambda _: tree
    if len(tree) > 1 and type(tree) is tuple and all(isinstance(part, Slot) for part in tree):
        return operator.itemgetter(*(part.number for part in tree))
    parts, container = [_filler(part) for part in tree], type(tree)
    return lambda slots: container([part(slots) for part in parts])


class Recipe(NamedTuple):
    calls: list[tuple[Callable[..., Any], Callable[[list[Any]], Any]]]
    results: Callable[[list[Any]], Any]

    def run(self, slots: list[Any]) -> Any:
        """`slots` has the tensor arguments and then the norms."""
        for function, arguments in self.calls:
            slots.append(function(*arguments(slots)))
        return self.results(slots)


def _table(geometry: Geometry, tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    shape, strides, offset = geometry
    return tensor.as_strided(shape, strides, offset + tensor.storage_offset())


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
    return dense and whole and offset == 0 and not value.dtype.is_complex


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
        return Recipe(self.calls, _filler(filled))

    def _is_rotated(self, value: Value) -> bool:
        memory = value.memory
        if not (_fills_its_memory(value) and _has_product(memory)):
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
        self.calls.append((function, _filler(arguments)))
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
                self.slots[id(step)] = self._call(lambda norm, x: norm.module(x), norm, *args)
            elif values_in(step.kwargs):
                raise NoRotation("it passes a tensor by keyword")
            else:
                function = functools.partial(step.operator, **step.kwargs)
                self.slots[id(step)] = self._call(function, *args)
        slot = self.slots[id(step)]
        if step.name == NORM or torch_dispatch.returns_one_tensor(step.operator):
            return slot
        return self._call(operator.itemgetter(value.position), slot)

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
        if None not in self.readers[memory] and options.out_dtype != torch.float64:
            options = options._replace(out_dtype=self.readers[memory][0])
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
            return options, self.rotations[memory][1:3], x.geometry.shape[-1]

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
            tables = self._table_slot(rotation.cos), self._table_slot(rotation.sin)
            results = self._call(functools.partial(_rotate, options), *tables, *inputs)
            for position, each in enumerate(group):
                self.slots[each] = self._call(operator.itemgetter(position), results)
        return self.slots[memory]

    def _table_slot(self, table: Table) -> Slot:
        if table not in self.slots:
            whole = self._slot_of(table.memory.values[0])
            self.slots[table] = self._call(functools.partial(_table, table.geometry), whole)
        return self.slots[table]
