"""Follows single elements of a result back through the recorded steps, to what they are made of.

An element is a sum of at most two *terms*, each a sign times one or two elements of the inputs.
Those are named by their *address*, so views need no rules of their own. Any step with no rule here
counts as an input. Terms are an array `[elements, terms, 3]` of a sign and two addresses.
"""

import math
from typing import Any

import numpy as np

from fusedopt.fusion.runtime.rotary.recording import Geometry, Memory, NoRotation, Step, Value
from fusedopt.nn.rotary.operator import TABLE_TYPES

Array = Any
ONE = -1  # the address of a missing factor
MEMORY_SIZE = 2**44  # an address is a memory's number times this, plus an offset
_JOINS = "cat", "stack"
_COPIES = "clone", "_to_copy"


def offsets_of(geometry: Geometry, index: Array) -> Array:
    """Where these elements lie. `index` is `[elements, rank]`, of a shape that it broadcasts to."""
    strides = [0 if n == 1 else s for n, s in zip(geometry.shape, geometry.strides, strict=True)]
    own = index[:, index.shape[1] - len(strides) :]
    return geometry.offset + own @ np.array(strides, dtype=np.int64)


def _index_of(geometry: Geometry, offsets: Array) -> tuple[Array, Array]:
    """The index of the element at each offset, and whether the tensor has one there."""
    index, left = np.zeros((len(offsets), len(geometry.shape)), np.int64), offsets - geometry.offset
    for dim in sorted(range(len(geometry.shape)), key=lambda dim: -geometry.strides[dim]):
        if geometry.shape[dim] > 1:
            index[:, dim], left = np.divmod(left, geometry.strides[dim])
    return index, (left == 0) & ((index >= 0) & (index < geometry.shape)).all(1)


def has_rule(memory: Memory) -> bool:
    """Whether its elements can be followed further back."""
    value, step = memory.values[0], memory.values[0].step
    if step is None or memory.writes:
        return step is not None
    if step.name not in (*_JOINS, *_COPIES, "neg", "add", "sub", "mul", "flip", "roll", "sum"):
        return False
    if step.name == "sum" and not _adds_two(step, value):
        return False
    tensors = 2 if step.name in ("add", "sub", "mul") else 1
    operands = step.args[0] if step.name in _JOINS else step.args[:tensors]
    return step.kwargs.get("alpha", 1) == 1 and all(
        isinstance(other, Value)
        and other.memory.device == memory.device
        and other.dtype.is_complex == value.dtype.is_complex
        and other.dtype.to_real() in TABLE_TYPES
        for other in (value, *operands)
    )


def _adds_two(step: Step, result: Value) -> bool:
    """Whether a sum removes just a last dimension of size 2."""
    shape, dims = step.args[0].geometry.shape, step.args[1] if len(step.args) > 1 else None
    return (
        shape == (*result.geometry.shape, 2)
        and dims in ([-1], [len(shape) - 1])
        and not result.dtype.is_complex
    )


class Terms:
    def __init__(self, through: Memory | None = None) -> None:
        """If `through` is given, whatever was not computed from it counts as an input too."""
        self.through = through

    def at(self, memory: Memory, offsets: Array) -> Array:
        if not has_rule(memory) or (self.through and self.through not in memory.sources):
            addresses = memory.number * MEMORY_SIZE + offsets
            return np.stack(np.broadcast_arrays(1, addresses, ONE), -1)[:, None]
        if memory.writes:
            return self._written(memory, offsets)
        result = memory.values[0]
        assert result.step is not None
        return self._computed(result.step, result, _index_of(result.geometry, offsets)[0])

    def _of(self, value: Value, index: Array) -> Array:
        return self.at(value.memory, offsets_of(value.geometry, index))

    def _written(self, memory: Memory, offsets: Array) -> Array:
        left, pieces = np.ones(len(offsets), bool), []
        for write in reversed(memory.writes):
            index, inside = _index_of(write.args[0].geometry, offsets)
            pieces.append((left & inside, write.args[1], index))
            left = left & ~inside
        origin = memory.values[0]
        if origin.step and origin.step.name == "clone":
            pieces.append((left, origin.step.args[0], _index_of(origin.geometry, offsets)[0]))
        elif left.any():
            raise NoRotation("it leaves a part of its result empty")
        return self._joined(pieces)

    def _joined(self, pieces: list[tuple[Array, Value, Array]]) -> Array:
        """Each piece is the elements that it gives, its source, and their index in that."""
        found = [(own, self._of(value, index[own])) for own, value, index in pieces if own.any()]
        terms = np.zeros((len(pieces[0][0]), max(part.shape[1] for _, part in found), 3), np.int64)
        for own, part in found:
            terms[own, : part.shape[1]] = part
        return terms

    def _computed(self, step: Step, result: Value, index: Array) -> Array:
        shape, first = result.geometry.shape, step.args[0]
        rank = len(shape) - result.dtype.is_complex
        if step.name in _COPIES:
            return self._of(first, index)
        if step.name == "neg":
            return _negated(self._of(first, index))
        if step.name == "sum":
            return _sum(*(self._of(first, np.insert(index, rank, at, 1)) for at in (0, 1)))
        if step.name in _JOINS:
            return self._joined(_pieces(step, rank, index))
        if step.name in ("flip", "roll"):
            return self._of(first, _moved(step, shape, rank, index))
        if step.name == "mul" and result.dtype.is_complex:
            return self._complex_product(first, step.args[1], index)
        left, right = self._of(first, index), self._of(step.args[1], index)
        if step.name == "mul":
            return _product(left, right)
        return _sum(left, _negated(right) if step.name == "sub" else right)

    def _complex_product(self, left: Value, right: Value, index: Array) -> Array:
        def part(value: Value, imaginary: Array) -> Array:
            return self._of(value, np.column_stack([index[:, :-1], imaginary]))

        wanted = index[:, -1]
        straight = _product(part(left, 0 * wanted), part(right, wanted))
        crossed = _product(part(left, 0 * wanted + 1), part(right, 1 - wanted))
        crossed[wanted == 0] = _negated(crossed[wanted == 0])
        return _sum(straight, crossed)


def _pieces(step: Step, rank: int, index: Array) -> list[tuple[Array, Value, Array]]:
    dim, start, pieces = (step.args[1] if len(step.args) > 1 else 0) % rank, 0, []
    for value in step.args[0]:
        if step.name == "stack":
            size, own = 1, np.delete(index, dim, 1)
        else:
            size, own = value.geometry.shape[dim] if math.prod(value.geometry.shape) else 0, +index
            own[:, dim] -= start
        pieces.append(((index[:, dim] >= start) & (index[:, dim] < start + size), value, own))
        start += size
    return pieces


def _moved(step: Step, shape: tuple[int, ...], rank: int, index: Array) -> Array:
    index = +index
    if step.name == "flip":
        for dim in (dim % rank for dim in step.args[1]):
            index[:, dim] = shape[dim] - 1 - index[:, dim]
    elif len(step.args) < 3 or not step.args[2]:
        raise NoRotation("it rolls a whole tensor")
    else:
        for shift, dim in zip(step.args[1], step.args[2], strict=True):
            index[:, dim % rank] = (index[:, dim % rank] - shift) % shape[dim % rank]
    return index


def _negated(terms: Array) -> Array:
    return terms * [-1, 1, 1]


def _sum(left: Array, right: Array) -> Array:
    if left.shape[1] + right.shape[1] > 2:
        raise NoRotation("an element of its result has more than two terms")
    return np.concatenate([left, right], 1)


def _product(left: Array, right: Array) -> Array:
    if any(side.shape[1] > 1 or (side[..., 2] != ONE).any() for side in (left, right)):
        raise NoRotation("it multiplies more than two tensors")
    return np.stack([left[..., 0] * right[..., 0], left[..., 1], right[..., 1]], -1)
