"""The PyTorch back end: runs a program's generated calls on any device and any layout."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine.backends.eager import sums
from fusedopt.engine.backends.eager.codegen import Code, code
from fusedopt.engine.backends.eager.operations import dtype_of
from fusedopt.engine.backends.eager.scalars import on_device, on_host
from fusedopt.engine.rows import Live, Row, Scratch, is_flat, memory_order, scalar_dtype
from fusedopt.runtime.compat import torch_optim
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.language import BLOCK, where, wrapped
from fusedopt.tracing.program import GRAD, WEIGHT, Column, Program, Sum

# The most tensors in one call. Many more temporaries at once would set off garbage collections.
_MOST_SHARING = 128


def piece_size(device: torch.device) -> int:
    """Elements to take through all the calls at once. On a CPU they should stay in its cache."""
    return 2**18 * min(torch.get_num_threads(), 8) if device.type == "cpu" else 2**24


def _piece_sizes(size: int, limit: int, blocks: bool) -> list[int]:
    """A last, short block gets a piece of its own, so that each piece can be a matrix."""
    edges = sorted({*range(0, size, limit), size - size % BLOCK * blocks, size})
    return [end - start for start, end in itertools.pairwise(edges)]


def _spread(units: Tensor, weight: Tensor) -> Tensor:
    strides = (1,) if weight.dim() and units.shape[0] > 1 else ()
    return units.as_strided(weight.shape, strides + (0,) * (weight.dim() - len(strides)))


def run_in_pieces(
    program: Program,
    body: Code,
    tensors: Sequence[Tensor],
    scalars: Sequence[Any],
    order: Sequence[int],
    totals: Mapping[Sum, Tensor],
) -> None:
    """Run on one parameter's columns, a piece at a time, counting elements in this order."""
    permuted = any(dim != place for place, dim in enumerate(order))
    views = {
        column: tensor.permute(tuple(order)) if permuted and column.per != "block" else tensor
        for column, tensor in zip(program.columns, tensors, strict=True)
    }
    flat = {column: view.reshape(-1) for column, view in views.items()}  # copies an odd layout
    first = next(tensor for column, tensor in flat.items() if column.per != "block")
    sizes = _piece_sizes(first.numel(), piece_size(first.device), program.has_blocks)
    headers = [ceil_div(size, BLOCK) for size in sizes]
    cut = [t.split_with_sizes(headers if c.per == "block" else sizes) for c, t in flat.items()]
    shape = next(view.shape for column, view in views.items() if column.per != "block")
    start, unit_stride = 0, math.prod(shape[order.index(0) + 1 :]) if order else 1
    for size, blocks, *pieces in zip(sizes, headers, *cut, strict=True):
        index = None
        if program.needs_order:
            index = torch.arange(size, dtype=torch.int32, device=first.device)
            index = index.add_(wrapped(start)) if start else index
            if program.has_blocks:
                index, *pieces = (piece.view(blocks, -1) for piece in (index, *pieces))
        add = functools.partial(sums.add_piece, totals, start, unit_stride)
        body.run(add, [index], *[[piece] for piece in pieces], *scalars)
        start += size
    for column in program.stores:
        if flat[column].data_ptr() != views[column].data_ptr():
            views[column].copy_(flat[column].view(views[column].shape))


def run_once(program: Program, columns: Mapping[str, Tensor], order: Sequence[int]) -> None:
    """Run a program that has no per-tensor inputs on one set of tensors."""
    tensors = [columns[column.key] for column in program.columns]
    _, scalars = on_host(program)({})
    body = _host_code(program, tensors[0].device, scalars)
    run_in_pieces(program, body, tensors, scalars, order, {})


def _host_code(program: Program, device: torch.device, scalars: Sequence[Any]) -> Code:
    return code(program, device, tuple([scalar for scalar in scalars if type(scalar) is bool]))


@dataclasses.dataclass(eq=False)
class _Row:
    """What an update keeps of a `Row` between steps: everything but its columns."""

    ordinal: int
    size: int
    order: tuple[int, ...]
    flat: bool
    scalar_state: dict[str, Tensor]
    per_unit: dict[str, Tensor]
    slots: dict[str, int]
    totals: dict[Sum, Tensor]
    attributes: tuple[float, ...]


class _Bundles:
    """Rows that have the same scalars. Small ones share each call, and a large one is cut up."""

    def __init__(self, program: Program, rows: Sequence[_Row], scratch: Scratch) -> None:
        self.program, self.rows, self.scratch = program, rows, scratch
        self.ordinals = [row.ordinal for row in rows]
        self.alone: list[int] = []
        self.shared: list[slice] = []
        limit, held = piece_size(scratch.device), math.inf
        for number, row in enumerate(rows):
            if program.needs_order or (row.size > limit and row.flat):
                self.alone.append(number)
                held = math.inf
            else:
                joins = held + row.size <= limit and number - self.shared[-1].start < _MOST_SHARING
                start = self.shared.pop().start if joins else number
                self.shared.append(slice(start, number + 1))
                held = held + row.size if joins else row.size

    def _column(self, live: Live, column: Column) -> list[Tensor]:
        if self.program.over_units:
            return [row.per_unit[column.key] for row in self.rows]
        if column.per != "unit" and not column.temporary:
            return live.column(column.key, self.ordinals)
        pairs = zip(self.rows, live.column(WEIGHT, self.ordinals), strict=True)
        if column.temporary:
            return [self.scratch.column(row.slots[column.key], column.dtype, w) for row, w in pairs]
        return [_spread(row.per_unit[column.key], weight) for row, weight in pairs]

    def run(self, body: Code, live: Live, scalars: Sequence[Any]) -> None:
        columns = [self._column(live, column) for column in self.program.columns]
        # A sum always goes by pieces: torch's norm of a large tensor loses digits on a CPU.
        at_once = body.passes <= 1 or (len(self.shared) == 1 and not self.alone)
        if at_once and not self.program.sums:
            body.run(None, None, *columns, *scalars)
            return
        for part in self.shared:
            add = functools.partial(sums.add_tensors, [row.totals for row in self.rows[part]])
            body.run(add, None, *[column[part] for column in columns], *scalars)
        for number in self.alone:
            tensors, row = [column[number] for column in columns], self.rows[number]
            run_in_pieces(self.program, body, tensors, scalars, row.order, row.totals)


def _by_group(program: Program, rows: Sequence[Row]) -> dict[int, list[_Row]]:
    groups = collections.defaultdict(list)
    keys = [c.key for c in program.columns if c.per != "block" and not c.temporary]
    for row in rows:
        order = memory_order(row.columns[WEIGHT]) if row.columns else ()
        kept = _Row(
            ordinal=row.ordinal,
            size=row.size_in(program),
            order=order,
            flat=all(key in row.columns and is_flat(row.columns[key], order) for key in keys),
            scalar_state=row.scalar_state,
            per_unit=row.per_unit,
            slots=row.slots,
            totals={total: row.totals(total) for total in program.sums},
            attributes=tuple(attribute.of(row.attributes) for attribute in program.attributes),
        )
        groups[row.group].append(kept)
    return groups


class HostUpdate:
    """For rows whose scalar state is on the CPU: the scalars are Python numbers."""

    def __init__(self, program: Program, rows: Sequence[Row], scratch: Scratch) -> None:
        self.program, self.scratch, self.device = program, scratch, scratch.device
        self.prologue = on_host(program)
        self.groups = [
            (group, _Bundles(program, members, scratch), self._scalar_state(members))
            for group, members in _by_group(program, rows).items()
        ]
        self.written = [program.scalar_state.index(scalar) for scalar in program.scalar_stores]

    def _scalar_state(self, rows: Sequence[_Row]) -> list[list[np.ndarray]]:
        """NumPy reads and writes one number many times faster than torch."""
        return [
            [row.scalar_state[scalar.key].numpy() for row in rows]
            for scalar in self.program.scalar_state
        ]

    def __call__(self, live: Live) -> None:
        for group, whole, scalar_state in self.groups:
            values = [list(map(np.ndarray.item, column)) for column in scalar_state]
            alike = all([column.count(column[0]) == len(column) for column in values])  # noqa: C419
            if alike and live.has_all_grads and not (self.program.attributes or self.program.idle):
                self._run(live, group, whole, scalar_state, [column[0] for column in values])
                continue
            sets = collections.defaultdict(list)
            for number, row in enumerate(whole.rows):
                if live.running(row.ordinal) != self.program.idle:
                    inputs = [column[number] for column in values]
                    sets[*inputs, *row.attributes].append(number)
            for key, numbers in sets.items():
                part = _Bundles(self.program, [whole.rows[n] for n in numbers], self.scratch)
                own_state = [[column[n] for n in numbers] for column in scalar_state]
                self._run(live, group, part, own_state, key)

    def _run(
        self,
        live: Live,
        group: int,
        rows: _Bundles,
        scalar_state: list[list[np.ndarray]],
        inputs: Any,
    ) -> None:
        results = self.prologue(live.groups[group], *inputs)
        if results is None:
            return
        new_scalar_state, scalars = results
        rows.run(_host_code(self.program, self.device, scalars), live, scalars)
        for place, value in zip(self.written, new_scalar_state, strict=True):
            if value != inputs[place]:
                for scalar in scalar_state[place]:
                    scalar[()] = value


@functools.cache
def _without_branch(program: Program) -> Program:
    """The host cannot see a skip that is decided on the device, so a skip rewrites old values."""
    if program.skip is None:
        return program
    stores, scalar_stores = (
        {target: where(program.skip, target.read(), value) for target, value in pairs.items()}
        for pairs in (program.stores, program.scalar_stores)
    )
    return dataclasses.replace(program, stores=stores, scalar_stores=scalar_stores, skip=None)  # type: ignore[arg-type]


class DeviceUpdate:
    """For rows whose scalar state is on their device: slower, but it never waits for it."""

    def __init__(self, program: Program, rows: Sequence[Row], scratch: Scratch) -> None:
        self.program, self.scratch, self.device = _without_branch(program), scratch, scratch.device
        self.groups = _by_group(self.program, rows)
        self.inputs = {row: self._inputs(row) for rows in self.groups.values() for row in rows}

    def _inputs(self, row: _Row) -> dict[Any, Tensor]:
        """The row's scalar state and attributes."""
        inputs: dict[Any, Tensor] = {s: row.scalar_state[s.key] for s in self.program.scalar_state}
        for attribute, number in zip(self.program.attributes, row.attributes, strict=True):
            dtype = dtype_of(attribute.read(), scalar_dtype(self.device))
            inputs[attribute] = torch.full((), number, dtype=dtype, device=self.device)
        return inputs

    def __call__(self, live: Live) -> None:
        program = self.program
        for group, all_rows in self.groups.items():
            rows = [row for row in all_rows if live.running(row.ordinal) != program.idle]
            if not rows:
                continue
            inputs = {
                each: [self.inputs[row][each] for row in rows] for each in self.inputs[rows[0]]
            }
            values = on_device(program, live.groups[group], inputs, self.device)
            scalars = [
                values[value].to(dtype_of(value, program.real)).expand(len(rows)).unbind()
                for value in program.scalars
            ]
            body = code(program, self.device, None)
            for number, row in enumerate(rows):
                _Bundles(program, [row], self.scratch).run(body, live, [s[number] for s in scalars])
            for scalar, value in program.scalar_stores.items():
                torch_optim.foreach("copy_")(
                    inputs[scalar], values[value].expand(len(rows)).unbind()
                )


class SquareSum:
    """Writes the sum of the squares of unscaled gradients that share a dtype, over a divisor."""

    def __init__(self, rows: Sequence[Row], grad_scale: Tensor, out: Tensor, divisor: int) -> None:
        self.ordinals = [row.ordinal for row in rows]
        self.grad_scale, self.out, self.divisor = grad_scale, out, divisor

    def __call__(self, live: Live) -> None:
        grads = live.column(GRAD, [i for i in self.ordinals if live.grads[i] is not None])
        if not grads:
            self.out.zero_()
            return
        limit = piece_size(self.out.device)
        real = torch.promote_types(grads[0].dtype, torch.float32)
        pieces: list[Tensor] = []
        for grad in grads:  # short sums stay accurate, and their temporaries small
            if grad.numel() > limit:
                pieces += grad.permute(memory_order(grad)).reshape(-1).split(limit)
            else:
                pieces.append(grad)
        if self.grad_scale.is_cpu and self.grad_scale.item() == 1:
            norms = torch_optim.foreach("norm")(pieces, 2, real)
        else:  # unscaling comes first: under a large loss scale the squares would overflow
            scale = self.grad_scale.to(real)
            norms = [torch.linalg.vector_norm(piece.to(real) / scale) for piece in pieces]
        stacked = torch.stack(norms).to(self.out.dtype)
        torch.div(stacked.dot(stacked), self.divisor, out=self.out[0])
