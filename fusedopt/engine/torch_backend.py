"""The PyTorch back end: runs a program's generated calls on any device and any layout."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine import torch_scalars
from fusedopt.engine.language import BLOCK, where
from fusedopt.engine.program import GRAD, WEIGHT, Column, Program
from fusedopt.engine.rows import Live, Row, is_flat, memory_order
from fusedopt.engine.torch_code import Code, code
from fusedopt.engine.torch_ops import dtype_of
from fusedopt.runtime import private


def piece_size(device: torch.device) -> int:
    """Elements to take through all the calls at once. On a CPU they should stay in its cache."""
    return 2**16 * min(max(2, torch.get_num_threads()), 32) if device.type == "cpu" else 2**24


def _pieces(size: int, limit: int, blocks: bool) -> Iterator[tuple[int, int]]:
    """Ranges of elements. A last, short block gets its own, so that each can be a matrix."""
    edges = sorted({*range(0, size, limit), size - size % BLOCK * blocks, size})
    return itertools.pairwise(edges)


def _spread(units: Tensor, weight: Tensor) -> Tensor:
    return units.view(-1, *[1] * (weight.dim() - 1)).expand_as(weight) if weight.dim() else units[0]


def run_in_pieces(
    program: Program,
    body: Code,
    tensors: Sequence[Tensor],
    scalars: Sequence[Any],
    order: Sequence[int],
) -> None:
    """Run on one parameter's columns, a piece at a time, counting elements in this order."""
    pairs = list(zip(program.columns, tensors, strict=True))
    views = {c: t.permute(tuple(order)) if c.per != "block" else t for c, t in pairs}
    flat = {column: view.reshape(-1) for column, view in views.items()}  # copies an odd layout
    first = next(tensor for column, tensor in flat.items() if column.per != "block")
    blocks, indexed = program.has_blocks, program.uses("index")
    for start, end in _pieces(len(first), piece_size(first.device), blocks):
        shape = (-1, min(BLOCK, end - start)) if blocks else (-1,)
        columns = [
            [tensor[start // BLOCK : -(-end // BLOCK), None]]
            if column.per == "block"
            else [tensor[start:end].view(shape)]
            for column, tensor in flat.items()
        ]
        index = []
        if indexed:
            low = (start + 2**31) % 2**32 - 2**31
            counts = torch.arange(end - start, dtype=torch.int32, device=first.device)
            index = [(counts.add_(low) if low else counts).view(shape)]
        body.run(index, *columns, *scalars)
    for column in program.stores:
        if flat[column].data_ptr() != views[column].data_ptr():
            views[column].copy_(flat[column].view(views[column].shape))


def run_once(program: Program, columns: Mapping[str, Tensor], order: Sequence[int]) -> None:
    """Run a program that has no per-tensor inputs on one set of tensors."""
    tensors = [columns[column.key] for column in program.columns]
    _, scalars = torch_scalars.on_host(program)({})
    run_in_pieces(program, _host_code(program, tensors[0].device, scalars), tensors, scalars, order)


def _host_code(program: Program, device: torch.device, scalars: Sequence[Any]) -> Code:
    return code(program, device, tuple([scalar for scalar in scalars if type(scalar) is bool]))


@dataclasses.dataclass
class _Row:
    """What a pass keeps of a row."""

    ordinal: int
    size: int
    order: tuple[int, ...]
    flat: bool
    cells: dict[str, Tensor]
    scratch: dict[str, Tensor]
    place: tuple[int, int]


class _Pass:
    def __init__(self, program: Program, rows: Sequence[Row], device: torch.device) -> None:
        self.program, self.device = program, device
        self.needs_order = program.uses("index") or program.has_blocks
        self.groups: dict[int, list[_Row]] = collections.defaultdict(list)
        for row in rows:
            order = memory_order(row.columns[WEIGHT]) if row.columns else ()
            shaped = [row.columns.get(c.key) for c in program.columns if c.per != "block"]
            flat = all(t is not None and is_flat(t, order) for t in shaped)
            place = row.position, (row.offset + 2**31) % 2**32 - 2**31
            kept = _Row(row.ordinal, row.size, order, flat, row.cells, row.scratch, place)
            self.groups[row.group].append(kept)

    def column(self, live: Live, column: Column, rows: Sequence[_Row], ordinals: list[int]) -> Any:
        if column.per != "unit":
            return live.column(column.key, ordinals)
        weights = zip(rows, live.column(WEIGHT, ordinals), strict=True)
        return [_spread(row.scratch[column.key], weight) for row, weight in weights]

    def run(
        self, program: Program, body: Code, live: Live, rows: list[_Row], scalars: Sequence[Any]
    ) -> None:
        """Small tensors share each call; a large one is cut up."""
        ordinals = [row.ordinal for row in rows]
        columns = [self.column(live, column, rows, ordinals) for column in program.columns]
        if body.passes <= 1:
            body.run(None, *columns, *scalars)
            return
        limit, start, held = piece_size(self.device), 0, 0
        for end, row in enumerate(rows):
            alone = self.needs_order or (row.size > limit and row.flat)
            if end > start and (alone or held + row.size > limit):
                body.run(None, *[column[start:end] for column in columns], *scalars)
                start, held = end, 0
            if alone:
                tensors = [column[end] for column in columns]
                run_in_pieces(program, body, tensors, scalars, row.order)
                start = end + 1
            else:
                held += row.size
        if start < len(rows):
            body.run(None, *[column[start:] for column in columns], *scalars)


class HostUpdate(_Pass):
    """For rows whose cells are on the CPU: the scalars are Python numbers."""

    def __init__(self, program: Program, rows: Sequence[Row], device: torch.device) -> None:
        super().__init__(program, rows, device)
        self.prologue = torch_scalars.on_host(program)
        self.placed = program.uses("position", "offset")
        # NumPy reads and writes one number many times faster than torch.
        self.cells = {
            row.ordinal: [row.cells[cell.key].numpy() for cell in program.cells] for row in rows
        }
        self.written = [program.cells.index(cell) for cell in program.cell_stores]

    def alike(self, rows: list[_Row]) -> Mapping[tuple[Any, ...], list[_Row]]:
        """The rows that have the same scalars, by the prologue's inputs."""
        if not self.program.cells and not self.placed:
            return {(): rows} if rows else {}
        sets = collections.defaultdict(list)
        for row in rows:
            inputs = tuple(map(np.ndarray.item, self.cells[row.ordinal]))
            sets[inputs + row.place if self.placed else inputs].append(row)
        return sets

    def __call__(self, live: Live) -> None:
        grads = live.grads
        for group, all_rows in self.groups.items():
            running = [row for row in all_rows if grads[row.ordinal] is not None]
            for inputs, rows in self.alike(running).items():
                results = self.prologue(live.groups[group], *inputs)
                if results is None:
                    continue
                new_cells, scalars = results
                body = _host_code(self.program, self.device, scalars)
                self.run(self.program, body, live, rows, scalars)
                for place, value in zip(self.written, new_cells, strict=True):
                    for row in rows:
                        self.cells[row.ordinal][place].fill(value)


@functools.cache
def _without_branch(program: Program) -> Program:
    """The host cannot see a skip that is decided on the device, so a skip rewrites old values."""
    if program.skip is None:
        return program
    stores, cell_stores = (
        {target: where(program.skip, target.read(), value) for target, value in pairs.items()}
        for pairs in (program.stores, program.cell_stores)
    )
    return Program(program.real, stores, cell_stores)  # type: ignore[arg-type]


class DeviceUpdate(_Pass):
    """For rows whose cells are on their device: slower, but it never waits for that device."""

    def __init__(self, program: Program, rows: Sequence[Row], device: torch.device) -> None:
        super().__init__(_without_branch(program), rows, device)
        integer = functools.partial(torch.full, (), dtype=torch.int32, device=device)
        self.places = {
            row.ordinal: list(map(integer, row.place))
            for rows in self.groups.values()
            for row in rows
        }

    def __call__(self, live: Live) -> None:
        program = self.program
        for group, all_rows in self.groups.items():
            rows = [row for row in all_rows if live.grads[row.ordinal] is not None]
            if not rows:
                continue
            cells = {cell.key: [row.cells[cell.key] for row in rows] for cell in program.cells}
            integers = {
                name: torch.stack([self.places[row.ordinal][place] for row in rows])
                for place, name in enumerate(("position", "offset"))
            }
            values = torch_scalars.on_device(program, live.groups[group], cells, integers)
            scalars = [
                values[value].to(dtype_of(value, program.real)).expand(len(rows)).unbind()
                for value in program.scalars
            ]
            body = code(program, self.device, None)
            for number, row in enumerate(rows):
                self.run(program, body, live, [row], [scalar[number] for scalar in scalars])
            for cell, value in program.cell_stores.items():
                private.foreach("copy_")(cells[cell.key], values[value].expand(len(rows)).unbind())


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
            norms = private.foreach("norm")(pieces, 2, real)
        else:  # unscaling comes first: under a large loss scale the squares would overflow
            scale = self.grad_scale.to(real)
            norms = [torch.linalg.vector_norm(piece.to(real) / scale) for piece in pieces]
        stacked = torch.stack(norms).to(self.out.dtype)
        torch.div(stacked.dot(stacked), self.divisor, out=self.out[0])
