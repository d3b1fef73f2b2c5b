"""The device tables through which one launch reaches many tensors. A word has 8 bytes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine.rows import ALWAYS, Row
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.program import GRAD, WEIGHT, Column, Program, ScalarState

# The words that start every row. The addresses of its columns and scalar state follow.
FIELDS = (
    "SIZE",
    "FIRST_CHUNK",
    "HYPERPARAMETERS",
    "POSITION",
    "OFFSET",
    "UNIT_STRIDE",
    "UNIT_COUNT",
)
NORM_ROW_WORDS = 2  # the norm needs only the first two
THREADS = 256  # with one 16-byte access each, a prototype reached an H100's copy rate
NORM_CHUNK = 16384  # a pass that only reads needs more bytes in flight for each block
UPLOAD_WORDS = 496  # what fits, beside two more arguments, in a launch's 4 KB

Launcher = Callable[[int], object]  # takes the raw handle of the current stream


def row_words(program: Program) -> dict[Column | ScalarState, int]:
    """Where a row holds each address. The gradient's is not there: it changes every step."""
    held = [*(column for column in program.columns if column.key != GRAD), *program.scalar_state]
    return {item: len(FIELDS) + place for place, item in enumerate(held)}  # type: ignore[misc]


def row_width(program: Program) -> int:
    """Words in each row."""
    return len(FIELDS) + len(row_words(program))


def scalar_words(program: Program) -> int:
    """Words that the prologue leaves for each row: the gradient's address or 0, then scalars."""
    return 1 + len(program.scalars)


class ArgumentBuffer:
    """What changes between steps: each group's hyperparameters, then each gradient's address."""

    def __init__(self, groups: int, per_group: int, ordinals: Sequence[int]) -> None:
        self.per_group, self.count = per_group, groups * per_group + len(ordinals)
        self.places = {ordinal: slot for slot, ordinal in enumerate(ordinals, groups * per_group)}
        # Padded, because an upload always reads a whole payload.
        self.host = np.zeros(self.count + UPLOAD_WORDS, np.int64)
        self.used = self.host[: self.count]
        if ALWAYS in self.places:
            self.host[self.places[ALWAYS]] = 1  # any address but 0 makes a row run

    def of(self, rows: Sequence[Row]) -> int:
        """The slot of the first row's gradient. Those of the others follow it."""
        slots = [self.places[row.ordinal] for row in rows]
        assert slots == list(range(slots[0], slots[0] + len(rows)))
        return slots[0]


class Memory:
    """A plan's memory on one device. It belongs to the stream that was current at its making."""

    def __init__(self, device: torch.device, argument_buffer: ArgumentBuffer) -> None:
        self.device, self.argument_buffer = device, argument_buffer
        self.device_arguments = torch.empty(argument_buffer.count, dtype=torch.int64, device=device)
        self.numbers = self.device_arguments.view(torch.float64)
        self.kept: list[object] = []  # kept alive, since launches hold only their addresses

    def send(self, array: np.ndarray, target: Tensor | None = None) -> Tensor:
        """Copy to the device without waiting for it."""
        on_gpu = self.device.type == "cuda"
        source = torch.from_numpy(array)
        # A fresh buffer each time: the host runs ahead, so an earlier copy may still be pending.
        # torch never reuses one that a graph copies from.
        staging = torch.empty(array.shape, dtype=source.dtype, device="cpu", pin_memory=on_gpu)
        staging.numpy()[:] = array
        if target is None:
            target = torch.empty_like(staging, device=self.device)
        return target.copy_(staging, non_blocking=True)


class Table:
    """For each chunk of elements the row that owns it, and each row's first two `FIELDS`."""

    def __init__(
        self,
        rows: Sequence[Row],
        memory: Memory,
        chunk: int,
        more_words: Callable[[Row], list[int]] = lambda row: [],
    ) -> None:
        counts = np.array([ceil_div(row.size, chunk) for row in rows], np.int64)
        starts = (counts.cumsum() - counts).tolist()
        table = [
            [row.size, start, *more_words(row)] for row, start in zip(rows, starts, strict=True)
        ]
        self.host = np.array(table, np.int64)
        self.chunks = int(counts.sum())
        self.rows = memory.send(self.host)
        self.owners = memory.send(np.repeat(np.arange(len(rows), dtype=np.int32), counts))
        self.grads = memory.device_arguments[memory.argument_buffer.of(rows) :]
        memory.kept += [self, *((row.scalar_state, row.scratch) for row in rows)]


class ProgramTable(Table):
    """A table with all that a program reads, and room for the scalars that its prologue leaves."""

    def __init__(self, program: Program, rows: Sequence[Row], memory: Memory, chunk: int) -> None:
        places, per_group = row_words(program), memory.argument_buffer.per_group

        def more_words(row: Row) -> list[int]:
            units = max((tensor.numel() for tensor in row.scratch.values()), default=1)
            stride = max(1, row.columns[WEIGHT].stride(0)) if units > 1 else 1
            fields = row.group * per_group, row.position, row.offset, stride, units
            return [*fields, *(_address(row, item) for item in places)]

        super().__init__(rows, memory, chunk, more_words)
        self.scalars = self.rows.new_empty(len(rows) * scalar_words(program))
        self.ordinals = [row.ordinal for row in rows]
        self.weight_words = [word for item, word in places.items() if item.key == WEIGHT]

    def follow(self, addresses: Sequence[int], memory: Memory) -> None:
        """Point the rows at these weights, which are listed by ordinal."""
        for word in self.weight_words:
            self.host[:, word] = [addresses[ordinal] for ordinal in self.ordinals]
            memory.send(self.host, self.rows)


def _address(row: Row, item: Column | ScalarState) -> int:
    tensor = (row.scalar_state if isinstance(item, ScalarState) else row.columns | row.scratch)[
        item.key
    ]
    assert tensor.dtype == item.dtype, f"{item} was given {tensor.dtype}"
    return tensor.data_ptr()
