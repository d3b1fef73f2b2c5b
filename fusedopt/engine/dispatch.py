"""One device's share of a step: turns programs and rows into work on the right back end."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.engine.backends import cpu, cuda
from fusedopt.engine.backends.compiling import Compiling
from fusedopt.engine.backends.eager import backend as eager_backend
from fusedopt.engine.backends.triton import backend as triton_backend
from fusedopt.engine.rows import Row, Scratch, scalar_dtype
from fusedopt.engine.tables import (
    NORM_CHUNK,
    THREADS,
    ArgumentBuffer,
    Memory,
    Partials,
    ProgramTable,
    Table,
    TotalsTable,
)
from fusedopt.engine.totals import Totals
from fusedopt.runtime.cuda_driver import PackedLaunch
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.program import GRAD, Program

KERNELS: dict[str, Any] = {"cuda": cuda, "triton": triton_backend, "cpp": cpu}


class BackendError(RuntimeError):
    """A back end could not compile or load a kernel."""

    def __init__(self, backend: str, cause: Exception) -> None:
        super().__init__(f"the {backend} back end could not build a kernel: {cause}")
        self.backend = backend


class Work(NamedTuple):
    """Something to call in each step, with the step's `Live` or else with the current stream."""

    call: Any  # a `Compiling`, until `Device.finished` replaces it
    takes_live: bool


class Job(NamedTuple):
    """A program, and the rows to run it on."""

    program: Program
    rows: Sequence[Row]
    backend: str
    scalars_on_host: bool


class Device:
    """Makes work for one device. Nothing runs until that work is called."""

    def __init__(
        self, device: torch.device, kernel_backend: str | None, argument_buffer: ArgumentBuffer
    ) -> None:
        self.device, self.argument_buffer, self.backend = (
            device,
            argument_buffer,
            kernel_backend or "",
        )
        self.kernels: Any = KERNELS.get(self.backend)
        self.tables: list[ProgramTable] = []
        self.scratch = Scratch(device)

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.device, self.argument_buffer)

    def _built(self, maker: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return maker(*arguments)
        except Exception as error:  # compilers, loaders and disks each raise their own
            raise BackendError(self.backend, error) from error

    def finished(self, work: Sequence[Work], module: ModuleType | None) -> list[Work]:
        """The work, once its kernels have compiled. A module joins each run of CUDA launches."""
        ready = [
            Work(self._built(item.call.launcher), False) if type(item.call) is Compiling else item
            for item in work
        ]
        result: list[Work] = []
        for packed, run in itertools.groupby(ready, lambda item: type(item.call) is PackedLaunch):
            if packed and module:
                result.append(Work(cuda.joined([item.call for item in run], module), False))
            else:
                result += run
        return result

    def uploads(self) -> list[Work]:
        """Sends the argument buffer to the device."""
        launches = self._built(self.kernels.uploads, self.memory) if self.kernels else []
        return [Work(launch, False) for launch in launches]

    def update(self, jobs: Sequence[Job]) -> list[Work]:
        """Runs programs on different rows, and leaves the totals of their sums on every rank."""
        for program, rows, *_ in jobs:
            if program.over_units:
                self._add_unit_columns(program, rows)
        sums = [(row, total) for job in jobs for total in job.program.sums for row in job.rows]
        if not sums:
            return [work for job in jobs for work in self._update(*job)]
        totals = Totals(sums, self.device)
        clears = any(job.program.sums and job.backend == "torch" for job in jobs)
        return [
            *[Work(totals.clear, False)] * clears,
            *(work for job in jobs for work in self._update(*job)),
            *[Work(totals.add_over_ranks, False)] * bool(totals.shared),
        ]

    def _add_unit_columns(self, program: Program, rows: Sequence[Row]) -> None:
        units = [row.units for row in rows]
        for column in program.stores:
            whole = torch.zeros(sum(units), dtype=column.dtype, device=self.device)
            for row, part in zip(rows, whole.split_with_sizes(units), strict=True):
                row.per_unit[column.key] = part

    def _update(
        self, program: Program, rows: Sequence[Row], backend: str, scalars_on_host: bool
    ) -> list[Work]:
        """One tiny launch for the per-tensor scalars, one for all elements, one for any totals."""
        if backend == "torch":
            kind = eager_backend.HostUpdate if scalars_on_host else eager_backend.DeviceUpdate
            return [Work(kind(program, rows, self.scratch), True)]
        memory = self.memory
        table = ProgramTable(program, rows, memory, self.kernels.chunk(program))
        self.tables.append(table)
        kernel = functools.partial(self._built, self.kernels.program_kernel)
        arguments = table.rows, memory.device_arguments, memory.grads(rows), table.scalars
        launches = [kernel(program, "prepare", ceil_div(len(rows), THREADS), *arguments, len(rows))]
        if table.chunks:
            tensors = table.rows, table.owners, table.scalars
            launches.append(kernel(program, "update", table.chunks, *tensors, self.scratch.address))
        work = [Work(launch, False) for launch in launches]
        return work + self._add_partials(table.partials, program.real)

    def _add_partials(self, sums: Sequence[Partials], dtype: torch.dtype) -> list[Work]:
        if not any(each.totals.numel() for each in sums):
            return []
        table = TotalsTable(self.memory, sums)
        arguments = dtype, table.chunks, table.rows, table.owners
        return [Work(self._built(self.kernels.totals_kernel, *arguments), False)]

    def follow(self, addresses: Sequence[int]) -> None:
        """Make the work update the weights at these addresses."""
        for table in self.tables:
            table.follow(addresses, self.memory)

    def square_sum(
        self, batches: Sequence[tuple[Sequence[Row], str, int]], grad_scale: Tensor, out: Tensor
    ) -> list[Work]:
        """Sums all squared, unscaled gradients. A batch is rows, their back end and a divisor."""
        tables = [
            None if backend == "torch" else Table(self.memory, NORM_CHUNK, [r.size for r in rows])
            for rows, backend, _ in batches
        ]
        counts = [table.chunks if table else 1 for table in tables]
        sums = torch.zeros(sum(counts), dtype=scalar_dtype(self.device), device=self.device)
        work = []
        for (rows, _, divisor), table, part in zip(
            batches, tables, sums.split(counts), strict=True
        ):
            if table is None:
                call = eager_backend.SquareSum(rows, grad_scale, part, divisor)
                work.append(Work(call, True))
            elif table.chunks:
                dtype = rows[0].columns[GRAD].dtype
                grads = self.memory.grads(rows)
                arguments = table.rows, table.owners, grads, grad_scale, part, divisor
                launch = self._built(
                    self.kernels.square_sums_kernel, dtype, table.chunks, *arguments
                )
                work.append(Work(launch, False))
        if not self.kernels:
            return [*work, Work(lambda _: torch.sum(sums, 0, out=out), False)]
        self.memory.kept.append(sums)
        return work + self._add_partials([Partials(sums.data_ptr(), out, len(sums), 1)], sums.dtype)
