"""Reads a rotation's form off the terms of one row of a result, and checks it on other rows.

Every step that has a rule moves elements by strides, in pieces. So a form that holds at the ends
of each dimension, on both sides of each seam between pieces, and at some random rows, holds in all.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusedopt.fusion.runtime.rotary.recording import Geometry, Memory, NoRotation, Recorder, Value
from fusedopt.fusion.runtime.rotary.terms import (
    MEMORY_SIZE,
    ONE,
    Array,
    Terms,
    has_rule,
    offsets_of,
)
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.rotary.operator import WIDEST_HEAD, RotaryOptions

_RANDOM_ROWS = 4
_OTHER_FORM = "it does not pair a head's halves or neighbours"


class Table(NamedTuple):
    memory: Memory
    geometry: Geometry


class Rotation(NamedTuple):
    """How the kernel can fill one memory."""

    x: Value
    cos: Table
    sin: Table
    options: RotaryOptions
    order: tuple[int, ...]  # the leading dimensions of `x`, as they lie in that memory


def fit(recorder: Recorder, result: Memory) -> Rotation:
    """Raises `NoRotation` unless the whole memory is the rotation of one recorded tensor."""
    reason = NoRotation(_OTHER_FORM)
    # The second round leaves the tables' own arithmetic to torch.
    for follows_tables in (True, False):
        for x in _candidates(result):
            terms = Terms(None if follows_tables else x.memory)
            try:
                return _Fit(recorder, result, x, terms).rotation()
            except NoRotation as error:
                reason = error if reason.args == (_OTHER_FORM,) else reason
    raise reason


def _candidates(result: Memory) -> Iterator[Value]:
    """The inputs' views that are as large as the result and have rows, the likeliest first."""
    count = math.prod(result.values[0].geometry.shape)
    inputs = [memory for memory in result.sources if not has_rule(memory)]
    for memory in sorted(inputs, key=lambda memory: (not memory.learned, -memory.number)):
        seen = set()
        for value in memory.values:
            shape, strides, offset = value.geometry
            rows = len(shape) > 1 and strides[-1] == 1 and 2 <= shape[-1] <= WIDEST_HEAD
            if rows and value.dtype in FLOATS and math.prod(shape) == count:
                layout = offset, shape[-1], *sorted(zip(shape, strides, strict=True))
                if layout not in seen:
                    seen.add(layout)
                    yield value


class _Fit:
    """One attempt. A row is an index of the leading dimensions of `x`."""

    def __init__(self, recorder: Recorder, result: Memory, x: Value, terms: Terms) -> None:
        self.recorder, self.result, self.x, self.terms = recorder, result, x, terms
        *self.sizes, self.width = x.geometry.shape

    def _terms_at(self, offsets: Array) -> Array:
        """`[elements, 2, 3]`: each term's sign, its offset in `x`, and its other factor."""
        found = self.terms.at(self.result, offsets)
        terms = np.zeros((len(found), 2, 3), np.int64)
        terms[:, : found.shape[1]] = found
        swapped = terms[..., 1] // MEMORY_SIZE != self.x.memory.number
        terms[swapped] = terms[swapped][:, [0, 2, 1]]
        terms[..., 1] -= self.x.memory.number * MEMORY_SIZE
        terms[terms[..., 0] == 0] = 0, MEMORY_SIZE, ONE
        return np.take_along_axis(terms, terms[..., 1].argsort(1)[..., None], 1)

    def _order(self) -> tuple[int, ...]:
        """Which dimension of `x` each step through the result's rows moves along."""
        counts = {1}
        for size in self.sizes:
            counts |= {count * size for count in counts}
        rows = sorted(counts - {math.prod(self.sizes)})
        starts = self._terms_at(np.array([0, *rows]) * self.width)[:, 0, 1]
        steps, strides = dict(zip(rows, starts[1:] - starts[0], strict=True)), self.x.geometry[1]
        left, inside_out, count = list(range(len(self.sizes)))[::-1], [], 1
        while left:
            dim = next((d for d in left if self.sizes[d] > 1 and strides[d] == steps[count]), None)
            dim = left[0] if self.sizes[left[0]] == 1 else dim
            if dim is None:
                raise NoRotation(_OTHER_FORM)
            left.remove(dim)
            inside_out.append(dim)
            count *= self.sizes[dim]
        return tuple(inside_out[::-1])

    def _rows(self) -> Array:
        """The last row, its neighbour along each dimension, and then the others to check."""
        last, seams = np.array(self.sizes) - 1, {0}
        for step in self.recorder.steps:
            pieces = step.args[0] if step.name == "cat" else step.args[:1]
            if step.name in ("cat", "copy_"):
                for sizes in zip(*(piece.geometry.shape for piece in pieces), strict=False):
                    ends = list(itertools.accumulate(sizes))
                    seams |= {*ends, *(end - 1 for end in ends)}
        rows = [last, *np.maximum(last - np.eye(len(last), dtype=np.int64), 0), 0 * last]
        for dim, index in itertools.product(range(len(last)), sorted(seams)):
            if 0 <= index < last[dim] - 1:
                rows.append(np.where(np.arange(len(last)) == dim, index, last))
        generator = np.random.default_rng(0)
        return np.array([*rows, *generator.integers(0, self.sizes, (_RANDOM_ROWS, len(last)))])

    def rotation(self) -> Rotation:
        order, rows, lanes = self._order(), self._rows(), np.arange(self.width)
        numbers = np.ravel_multi_index(rows[:, order].T, [self.sizes[dim] for dim in order])
        terms = self._terms_at((numbers[:, None] * self.width + lanes).ravel())
        terms = terms.reshape(len(rows), self.width, 2, 3)
        starts = offsets_of(self.x.geometry, np.column_stack([rows, 0 * numbers]))
        terms[..., 1] -= np.where(terms[..., 0] == 0, 0, starts[:, None, None])  # now its lane
        options, first = self._form(terms[0])
        options = options._replace(prefix=self._prefix(rows, terms[:, first, 1, 0] != 0))
        # In a pair's first result, the term with the lower lane has the cosine.
        cos, sin = (self._table(options, terms[:, first, which, 2], which) for which in (0, 1))
        if not np.array_equal(terms, self._predicted(options, rows, cos, sin)):
            raise NoRotation(_OTHER_FORM)
        if cos.memory.learned or sin.memory.learned:
            raise NoRotation("its angles are learned")
        return Rotation(self.x, cos, sin, options, order)

    def _form(self, row: Array) -> tuple[RotaryOptions, int]:
        """The options that one row's terms suggest, and the lane of its first pair."""
        turned = np.flatnonzero(row[:, 1, 0])
        if len(turned) < 2 or len(turned) % 2:
            raise NoRotation(_OTHER_FORM)
        first, pairs = int(turned[0]), len(turned) // 2
        interleaved = pairs > 1 and row[first, 1, 1] == first + 1
        interleaved_out = pairs > 1 and row[first + 1, 0, 1] == first
        one, other = row[first], row[first + (1 if interleaved_out else pairs)]
        following = row[first + (2 if interleaved_out else 1)] if pairs > 1 else one + 1
        steps = following[0, 2] - one[0, 2], other[1, 2] - one[0, 2], other[0, 2] - one[1, 2]
        if min(steps) < 0 or steps[0] == 0 or max(steps) > 4 * self.width:
            raise NoRotation(_OTHER_FORM)
        signs = int(one[1, 0]), int(other[0, 0])
        form = first > 0, bool(interleaved), bool(interleaved_out), *map(int, steps), signs
        return RotaryOptions(self.result.values[0].dtype.to_real(), pairs, *form), first  # type: ignore[arg-type]

    def _prefix(self, rows: Array, turns: Array) -> tuple[int, ...]:
        """The dimension whose first entries are not rotated, such as class tokens, and how many."""
        for dim in range(len(self.sizes)) if not turns.all() else ():
            count = int(rows[turns, dim].min())
            if np.array_equal(turns, rows[:, dim] >= count) and count < self.sizes[dim] - 1:
                return dim, count
        return ()

    def _table(self, options: RotaryOptions, addresses: Array, which: int) -> Table:
        """From the table's address for the first pair of each row."""
        number, offset = divmod(int(addresses[0]), MEMORY_SIZE)
        strides = [int(addresses[0] - other) for other in addresses[1 : 1 + len(self.sizes)]]
        if number < 0 or not all(0 <= stride <= offset for stride in strides):
            raise NoRotation(_OTHER_FORM)
        sizes = np.array(self.sizes) - _skipped(options, len(self.sizes))
        shape = [int(size) if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
        offset -= sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        second = options.sin_step if which else options.cos_step
        columns = (options.pairs - 1) * options.pair_step + second + 1
        geometry = Geometry((*shape, columns), (*strides, 1), offset)
        return Table(self.recorder.memories[number], geometry)

    def _predicted(self, options: RotaryOptions, rows: Array, cos: Table, sin: Table) -> Array:
        """The terms that the kernel gives these rows."""
        terms = np.zeros((len(rows), self.width, 2, 3), np.int64)
        terms[:] = [1, 0, ONE], [0, MEMORY_SIZE, ONE]
        terms[:, :, 0, 1] = np.arange(self.width)
        index = np.column_stack([rows - _skipped(options, len(self.sizes)), 0 * rows[:, 0]])
        turning = np.flatnonzero((index >= 0).all(1))[:, None]
        columns = np.arange(options.pairs) * options.pair_step
        cosines, sines = (
            memory.number * MEMORY_SIZE + offsets_of(geometry, index)[turning] + columns
            for memory, geometry in (cos, sin)
        )
        low, high = self._lanes(options, options.interleaved)
        first, second = self._lanes(options, options.interleaved_out)
        for lanes, place, term in (
            (first, 0, (1, low, cosines)),
            (first, 1, (options.signs[0], high, sines)),
            (second, 0, (options.signs[1], low, sines + options.sin_step)),
            (second, 1, (1, high, cosines + options.cos_step)),
        ):
            terms[turning, lanes, place] = np.stack(np.broadcast_arrays(*term), -1)
        return terms

    def _lanes(self, options: RotaryOptions, interleaved: bool) -> Sequence[Array]:
        """Those of the pairs' first elements, and of their second ones."""
        lanes = np.arange(2 * options.pairs) + (self.width - 2 * options.pairs) * options.last
        return (lanes[::2], lanes[1::2]) if interleaved else np.split(lanes, 2)


def _skipped(options: RotaryOptions, rank: int) -> Array:
    counts = np.zeros(rank, np.int64)
    if options.prefix:
        counts[options.prefix[0]] = options.prefix[1]
    return counts
