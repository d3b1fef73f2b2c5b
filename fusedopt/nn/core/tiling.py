"""The host's side of `tiles.py`: a formula's tensors as views of `[groups..., rows, columns]`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.layouts import broadcast_strides
from fusedopt.nn.core.masks import dropout_of
from fusedopt.nn.core.sums import Scratch
from fusedopt.nn.core.tiles import ABSENT, NO_NOISE, Noise, View, pad_inputs
from fusedopt.runtime.replay.plan import Run, Shape, Spec, ceil_div, contiguous_strides

COPIED_BLOCK = 1024  # one vector for each thread


class Order(NamedTuple):
    """The order in which a kernel goes through the full shape. Neither part has a size of 1."""

    shape: Shape
    outer: tuple[int, ...]  # dimensions, outermost first
    columns: tuple[int, ...]  # those after them, which a tensor has contiguously or not at all

    @staticmethod
    def of(shape: Shape, strides: Shape, columns: Sequence[int] | None = None) -> "Order":
        """That of a tensor's memory. Unless they are given, the columns are the innermost."""
        dims = [dim for dim in range(len(shape)) if shape[dim] != 1]
        if strides != contiguous_strides(shape):
            dims.sort(key=lambda dim: -strides[dim])
        last = dims[-1:] if columns is None else [dim for dim in columns if dim in dims]
        return Order(shape, tuple(dim for dim in dims if dim not in last), tuple(last))

    def dense(self, shape: Shape) -> Shape:
        """Strides in this order for a shape that broadcasts to the full one."""
        strides, step, missing = list(contiguous_strides(shape)), 1, len(self.shape) - len(shape)
        for dim in (*self.outer, *self.columns)[::-1]:
            if dim >= missing:
                strides[dim - missing], step = step, step * shape[dim - missing]
        return tuple(strides)

    def fits(self, shape: Shape, strides: Shape) -> bool:
        """Whether a kernel can reach a tensor of this layout."""
        steps, step = broadcast_strides(shape, strides, len(self.shape)), 1
        if all(steps[dim] == 0 for dim in self.columns):
            return True
        for dim in self.columns[::-1]:
            if steps[dim] != step:
                return False
            step = step * self.shape[dim]
        return True

    def reachable(self, shape: Shape, strides: Shape) -> Shape:
        return strides if self.fits(shape, strides) else self.dense(shape)

    def readable(self, run: Run, value: Any) -> Any:
        """An input, copied if need be."""
        if type(value) is not Spec or self.fits(value.shape, value.strides):
            return value
        return run.with_strides(value, self.dense(value.shape))


def new_outputs(
    run: Run, binding: Any, order: Order, strides: Sequence[Shape]
) -> tuple[list[Spec | None], tuple[Spec, ...]]:
    """What the kernel writes, with None for a repeat, and the outputs in torch's `strides`."""
    written: list[Spec | None] = []
    outputs: list[Spec] = []
    for index, (step, dtype) in enumerate(zip(binding.results, binding.dtypes, strict=True)):
        if (first := binding.same_as[index]) != index:
            written.append(None)
            outputs.append(outputs[first])
        else:
            buffer = run.empty(order.shape, dtype, order.reachable(order.shape, strides[step]))
            written.append(buffer)
            seen = index < binding.formula.outputs
            outputs.append(run.relaid(buffer, strides[step]) if seen else buffer)
    return written, tuple(outputs)


def noise_layout(binding: Any, order: Order, strides: Sequence[Shape]) -> Spec | None:
    """The layout that numbers a dropout's elements: its result's, wherever a kernel can use it."""
    if (step := binding.formula.dropout) is None:
        return None
    return Spec(None, order.shape, order.reachable(order.shape, strides[step]), torch.float32)


def used(binding: Any, operands: Sequence[Any]) -> list[Any]:
    """The `values` that forward's code reads. The rest are None."""
    return [each if slot in binding.formula.used else None for slot, each in enumerate(operands)]


def backward_code(binding: Any, inputs: Sequence[Any], grads: Sequence[Any]) -> Code:
    needs = [getattr(each, "needs_grad", False) for each in inputs]
    return binding.backward([grad is not None for grad in grads], needs)


def backward_values(binding: Any, code: Code, inputs: Sequence[Any], saved: Sequence[Any]) -> Any:
    """The `values` that backward's code reads: saved tensors and numbers. The rest are None."""
    slots = dict(zip(binding.saved, saved, strict=False))
    values = [slots.get(slot) for slot in range(len(inputs) + len(binding.results))]
    for slot, value in enumerate(inputs):
        if type(value) is not Spec:
            values[slot] = value
    assert all(values[slot] for slot in code.reads), "an operand has come to require a gradient"
    return [value if slot in code.reads else None for slot, value in enumerate(values)]


def new_gradients(
    run: Run,
    code: Code,
    order: Order,
    operands: Sequence[Any],
    grads: Sequence[Any],
    parameters: Sequence[Any] = (),
) -> tuple[list[Spec | None], list[Spec | None]]:
    """What the kernel writes, and each operand's gradient. Equal gradients are written once.

    A norm's `parameters` may broadcast in a way of their own. Their gradients are contiguous.
    """
    written: list[Spec | None] = [None] * len(operands)
    results: list[Spec | None] = [None] * len(operands)
    for index, operand in enumerate(operands):
        if not code.present[index]:
            continue
        alike = (i for i in range(index) if (i in parameters) == (index in parameters))
        equal = [results[i] for i in alike if code.same_as[i] == code.same_as[index]]
        if (output := code.passes[index]) is not None:
            equal.append(grads[output])
        fitting = (g for g in equal if g and g.dtype == operand.dtype and g.shape == operand.shape)
        if (found := next(fitting, None)) is None:
            strides = (
                None
                if index in parameters
                else order.reachable(operand.shape, operand.dense_strides())
            )
            found = written[index] = run.empty(operand.shape, operand.dtype, strides)
        results[index] = found
    return written, results


class Grid:
    """The levels `[groups..., rows]` and the width that suit all the tensors of a launch.

    With `any_width`, the width may be a sequence's length. The columns then take in further
    dimensions until they are whole vectors, and no kernel is compiled for a part of a vector.
    """

    def __init__(self, order: Order, tensors: Sequence[Any], any_width: bool = False) -> None:
        self.shape = shape = order.shape
        specs = [tensor for tensor in tensors if type(tensor) is Spec]
        self._strides = {s: broadcast_strides(s.shape, s.strides, len(shape)) for s in specs}
        layouts = list(self._strides.values())

        def continues(inner: int, size: int, outer: int) -> bool:
            return all(strides[outer] == strides[inner] * size for strides in layouts)

        outer = list(order.outer)
        self._column = order.columns[-1] if order.columns else None
        self.width = math.prod(shape[dim] for dim in order.columns)
        while any_width and outer and self.width % 8 != 0 and self._column is not None:
            if not continues(self._column, self.width, outer[-1]):
                break
            self.width = self.width * shape[outer.pop()]

        levels: list[tuple[Any, int]] = []  # innermost first: the innermost dimension, and the size
        for dim in outer[::-1]:
            if levels and continues(*levels[-1], dim):
                levels[-1] = levels[-1][0], levels[-1][1] * shape[dim]
            else:
                levels.append((dim, shape[dim]))
        if len(levels) > 1:
            # Walk where most tensors stand still: they are read once, and summed in registers.
            still = [sum(strides[dim] == 0 for strides in layouts) for dim, _ in levels]
            candidates = [at for at, count in enumerate(still) if count == max(still)]
            levels.insert(0, levels.pop(max(candidates, key=lambda at: levels[at][1])))
        self._levels = levels or [(None, 1)]
        self.rows = self._levels[0][1]
        # Without groups a tile's offsets are 32-bit, and it may have several rows of any width.
        self.grouped = len(levels) > 1 or self.width >= 2**26 or not all(map(self._is_plain, specs))
        if self.grouped:  # as many levels for a batch of one as for any other
            self._levels += [(None, 1)] * (min(3, max(2, len(shape) - 1)) - len(self._levels))
        self.groups = math.prod(size for _, size in self._levels[1:])
        self.sizes = tuple(size for _, size in self._levels[1:-1]) or None

        # The elements that divide the start of every row.
        self.vector = next(size for size in (8, 4, 2, 1) if self.width % size == 0)
        for spec in filter(self._has_columns, specs):
            if self._has_rows(spec) and not spec.aligned:
                self.vector = 1
            elif self.grouped:
                for step in self._steps(spec):
                    while step % self.vector != 0:
                        self.vector //= 2
        if any_width and self.vector < 8:
            self.vector = 1
        self.shifted = False

    def lacks_only_width(self, gradients: Sequence[Spec | None]) -> bool:
        """Whether only the width keeps the rows from being vectors, and no row is summed."""
        wholes = self.wholes(list(self._strides))
        plain = not self.grouped and all(spec.aligned for spec in wholes)
        return plain and self.vector < 8 and self.have_columns(gradients)

    def take_vectors(self, shifted: bool) -> None:
        """Serve a kernel whose tiles are `tiles.shifted`, or else take several rows as one."""
        self.shifted, self.vector = shifted, 8

    def has_row_factors(self, values: Sequence[Any]) -> bool:
        """Whether one of these varies by rows and not by columns."""
        specs = (value for value in values if type(value) is Spec)
        return any(self._has_rows(spec) and not self._has_columns(spec) for spec in specs)

    def _steps(self, spec: Spec) -> list[int]:
        return [0 if dim is None else self._strides[spec][dim] for dim, _ in self._levels]

    def _has_columns(self, spec: Spec) -> bool:
        if self._column is None:
            return spec.dim() > 0 or not self.shape
        return self._strides[spec][self._column] != 0

    def _has_rows(self, spec: Spec) -> bool:
        dim = self._levels[0][0]
        return spec.dim() == len(self.shape) if dim is None else self._strides[spec][dim] != 0

    def _is_plain(self, spec: Spec) -> bool:
        """Whether it needs no steps, also with another batch size."""
        if not self._has_rows(spec):
            return spec.dim() < max(2, len(self.shape))
        return not self._has_columns(spec) or self._steps(spec)[0] in (0, self.width)

    def _view(
        self, data: Spec, columns: bool, rows: bool, steps: Sequence[int], start: int | None = None
    ) -> View:
        row, *groups = (step // self.vector if columns else step for step in steps)
        grouped = tuple(groups) if self.grouped else None
        if columns and start is not None:
            start = start // self.vector
        return View(data, 0 if columns else None, row if rows else None, grouped, start)

    def view(self, value: Any) -> View:
        """Of one of the tensors, of a number, or of None."""
        if type(value) is not Spec:
            return View(value, None, None, None)
        return self._view(
            value, self._has_columns(value), self._has_rows(value), self._steps(value)
        )

    def views(self, values: Sequence[Any]) -> tuple[View, ...]:
        return tuple(map(self.view, values))

    def read_views(self, run: Run, scratch: Scratch, values: Sequence[Any]) -> tuple[View, ...]:
        """Of a kernel's inputs. For shifted tiles, this launches `pad_inputs`."""
        views = list(self.views(values))
        if not self.shifted:
            return tuple(views)
        length = 8 * ceil_div(self.width + 7, 8)
        for at, view in enumerate(views):
            if view.columns is not None:
                elements = 8 * length if view.rows is None else 8
                buffer, start = scratch.part((elements * view.data.dtype.itemsize // 4,))
                views[at] = view._replace(padded=(buffer, start // 8))
        if padded := tuple(view for view in views if view.padded):
            programs = 8 * ceil_div(length, COPIED_BLOCK)
            run.launch(pad_inputs, programs, padded, self.rows, self.width, BLOCK=COPIED_BLOCK)
        return tuple(views)

    def row_view(self, spec: Spec | None, start: int | None = None) -> View:
        """Of a tensor with an entry for each row, even if there is one row or one column."""
        if spec is None:
            return ABSENT
        self._strides[spec] = broadcast_strides(spec.shape, spec.strides, len(self.shape))
        return self._view(spec, False, True, self._steps(spec), start)

    def wholes(self, values: Sequence[Any], by_rows: bool = True) -> list[Spec]:
        """Those that vary by columns, and also or not by rows."""
        specs = [value for value in values if type(value) is Spec]
        return [
            spec for spec in specs if self._has_columns(spec) and self._has_rows(spec) == by_rows
        ]

    def noise(self, run: Run, layout: Spec | None, p: float) -> Noise:
        return noise_of(run, self.view(layout), p)

    def accumulates(self, gradients: Sequence[Spec | None]) -> int:
        """How many of these a program adds up over its rows."""
        return sum(not self._has_rows(gradient) for gradient in gradients if gradient)

    def have_columns(self, gradients: Sequence[Spec | None]) -> bool:
        return all(self._has_columns(gradient) for gradient in gradients if gradient)

    def splits(self, tile_rows: int, blocks: int, slots: int) -> int:
        """How many programs share each of a group's `blocks` of columns, if `slots` run at a time.

        With no slots there is a program for each tile.
        """
        tiles, columns = ceil_div(self.rows, tile_rows), self.groups * blocks
        if slots == 0:
            return tiles
        # One wave if it is nearly full. Otherwise several, so that the last one matters little.
        splits = slots // columns
        if splits * columns < slots * 7 // 8:
            splits = ceil_div(4 * slots, columns)
        unit = 8 if self.shifted else 1  # so that all of a program's rows have the same shift
        return min(tiles, max(1, splits // unit) * unit)

    def gradient_views(
        self,
        scratch: Scratch,
        gradients: Sequence[Spec | None],
        block: int,
        splits: int,
        span: tuple[int, int] | None = None,
    ) -> tuple[View, ...]:
        """Where a kernel leaves each gradient, or its partial sums.

        A kernel may serve only the columns `range(*span)`, if all the gradients `have_columns`.
        """
        first, end = span or (0, self.width)
        views = []
        for gradient in gradients:
            if gradient is None:
                views.append(ABSENT)
                continue
            columns, rows = self._has_columns(gradient), self._has_rows(gradient)
            steps = self._steps(gradient)
            spans = all(s != 0 or d is None for s, (d, _) in zip(steps, self._levels, strict=True))
            if rows and spans and (columns or self.width <= block):
                views.append(self.view(gradient))
                continue
            inner = (
                self.rows if rows else splits,
                end - first if columns else ceil_div(self.width, block),
            )
            shape = *(size for _, size in self._levels[:0:-1]), *inner
            partials, start = scratch.partials(shape, (*steps[::-1], int(columns)), gradient, first)
            strides = partials.strides[-2::-1]
            views.append(self._view(partials, columns, rows, strides, start - first))
        return tuple(views)


def noise_of(run: Run, view: View, p: float) -> Noise:
    if view.data is None:
        return NO_NOISE
    threshold, scale, fine = dropout_of(p)
    return Noise(view._replace(data=run.seed), threshold, scale, 0 if fine else None)
