"""One device's share of a step: turns programs and rows into work on the right back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.engine.backends import cpu, cuda
from fusedopt.engine.backends.eager import backend as eager_backend
from fusedopt.engine.backends.triton import backend as triton_backend
from fusedopt.engine.rows import Row, scalar_dtype
from fusedopt.engine.tables import NORM_CHUNK, THREADS, ArgumentBuffer, Memory, ProgramTable, Table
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

    call: Callable[[Any], object]
    takes_live: bool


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

    @functools.cached_property
    def memory(self) -> Memory:
        return Memory(self.device, self.argument_buffer)

    def _built(self, maker: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return maker(*arguments)
        except Exception as error:  # compilers, loaders and disks each raise their own
            raise BackendError(self.backend, error) from error

    def uploads(self) -> list[Work]:
        """Sends the argument buffer to the device."""
        launches = self._built(self.kernels.uploads, self.memory) if self.kernels else []
        return [Work(launch, False) for launch in launches]

    def update(
        self, program: Program, rows: Sequence[Row], backend: str, scalars_on_host: bool
    ) -> list[Work]:
        """Runs a program: one tiny launch for the per-tensor scalars, one for all elements."""
        if backend == "torch":
            kind = eager_backend.HostUpdate if scalars_on_host else eager_backend.DeviceUpdate
            return [Work(kind(program, rows, self.device), True)]
        table = ProgramTable(program, rows, self.memory, self.kernels.chunk(program))
        self.tables.append(table)
        kernel = functools.partial(self._built, self.kernels.program_kernel)
        arguments = table.rows, self.memory.device_arguments, table.grads, table.scalars, len(rows)
        launches = [kernel(program, "prepare", ceil_div(len(rows), THREADS), *arguments)]
        if table.chunks:
            tensors = table.rows, table.owners, table.scalars
            launches.append(kernel(program, "update", table.chunks, *tensors))
        return [Work(launch, False) for launch in launches]

    def follow(self, addresses: Sequence[int]) -> None:
        """Make the work update the weights at these addresses."""
        for table in self.tables:
            table.follow(addresses, self.memory)

    def square_sum(
        self, batches: Sequence[tuple[Sequence[Row], str, int]], grad_scale: Tensor, out: Tensor
    ) -> list[Work]:
        """Sums all squared, unscaled gradients. A batch is rows, their back end and a divisor."""
        tables = [
            None if backend == "torch" else Table(rows, self.memory, NORM_CHUNK)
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
                arguments = table.rows, table.owners, table.grads, grad_scale, part, divisor
                launch = self._built(
                    self.kernels.square_sums_kernel, dtype, table.chunks, *arguments
                )
                work.append(Work(launch, False))
        return [*work, Work(lambda _: torch.sum(sums, 0, out=out), False)]
