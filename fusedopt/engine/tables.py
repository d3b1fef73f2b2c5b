"""The device tables through which one launch reaches many tensors. A word has 8 bytes."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine.rows import ALWAYS, Row
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.program import GRAD, WEIGHT, Attribute, Column, Program, ScalarState, Sum

# The words that start every row. Its attributes and addresses follow, as `row_words` places them.
FIELDS = ("SIZE", "FIRST_CHUNK", "HYPERPARAMETERS", "UNIT_STRIDE")
# The words of a row in a `TotalsTable`, after the first two.
TOTAL_FIELDS = ("PARTIALS", "TOTALS", "UNIT_COUNT", "UNIT_SIZE", "PIECE_SIZE", "TEAM")
NORM_ROW_WORDS = 2  # the norm needs only the first two
THREADS = 256  # with one 16-byte access each, a prototype reached an H100's copy rate
NORM_CHUNK = 16384  # a pass that only reads needs more bytes in flight for each block
UPLOAD_WORDS = 496  # what fits, beside two more arguments, in a launch's 4 KB
_MOST_PARTIALS_FOR_A_THREAD = 32  # two rounds of loads, which take about as long as a launch

Launcher = Callable[[int], object]  # takes the raw handle of the current stream
Argument = Tensor | int | np.ndarray  # of a kernel. An array's value is read at each launch.
Item = Column | ScalarState | Attribute | Sum


def row_words(program: Program) -> dict[Item, int]:
    """Where a row holds each item. The gradient's address is not there: it changes every step.

    The addresses of the sums' partials come first.
    """
    columns = (column for column in program.columns if column.key != GRAD)
    held: list[Item] = [*program.sums, *columns, *program.scalar_state, *program.attributes]
    return {item: len(FIELDS) + place for place, item in enumerate(held)}


def row_width(program: Program) -> int:
    """Words in each row."""
    return len(FIELDS) + len(row_words(program))


def scalar_words(program: Program) -> int:
    """Words that the prologue leaves for each row: the gradient's address or 0, then scalars."""
    return 1 + len(program.scalars)


def vector_width(program: Program) -> int:
    """Elements in 16 bytes of the weights, or of the gradients if the program needs no weight."""
    widths = {column.key: column.dtype.itemsize for column in program.columns}
    return 16 // widths.get(WEIGHT, widths.get(GRAD, 4))


def partial_size(chunk: int) -> int:
    """Elements for each partial sum. A master weight's sums must add up as an fp32 weight's do."""
    return min(chunk, 4 * THREADS)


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

    def grads(self, rows: Sequence[Row]) -> Tensor:
        """The addresses of these rows' gradients."""
        return self.device_arguments[self.argument_buffer.of(rows) :]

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
    """Rows that start with a size and a first chunk, and for each chunk the row that owns it."""

    def __init__(
        self,
        memory: Memory,
        chunk: int,
        sizes: Sequence[int],
        more_words: Sequence[Sequence[int]] = (),
    ) -> None:
        counts = np.array([ceil_div(size, chunk) for size in sizes], np.int64)
        more = [np.array(more_words, np.int64)] if more_words else []
        self.host = np.column_stack([np.array(sizes, np.int64), counts.cumsum() - counts, *more])
        self.chunks = int(counts.sum())
        self.rows = memory.send(self.host)
        self.owners = memory.send(np.repeat(np.arange(len(sizes), dtype=np.int32), counts))
        memory.kept.append(self)


class Partials(NamedTuple):
    """Where the pieces of one tensor leave their shares of a sum, and where the totals go.

    What piece `p` holds of unit `u` is at `p + u`. No two have the same place, because a unit is
    one run of elements. A sum over a whole tensor has one unit.
    """

    address: int
    totals: Tensor
    unit_size: int
    piece_size: int


class TotalsTable(Table):
    """One row for each sum. A unit's partials are added by a team: one thread, or a whole block."""

    def __init__(self, memory: Memory, sums: Sequence[Partials]) -> None:
        sizes, words = [], []
        for address, totals, unit_size, piece in sums:
            team = THREADS if unit_size > _MOST_PARTIALS_FOR_A_THREAD * piece else 1
            sizes.append(totals.numel() * team)
            words.append([address, totals.data_ptr(), totals.numel(), unit_size, piece, team])
        super().__init__(memory, THREADS, sizes, words)
        memory.kept.append(sums)


class ProgramTable(Table):
    """A table with all that a program reads, and room for its scalars and its partial sums."""

    def __init__(self, program: Program, rows: Sequence[Row], memory: Memory, chunk: int) -> None:
        places, per_group = row_words(program), memory.argument_buffer.per_group
        partials = self._place_partials(program, rows, memory.device, partial_size(chunk))
        self.partials = [each for of_row in partials for each in of_row]
        items = [item for item in places if not isinstance(item, Sum)]
        words = [
            [
                *(row.group * per_group, row.size // max(row.units, 1)),
                *(each.address for each in of_row),
                *(_word(row, item) for item in items),
            ]
            for row, of_row in zip(rows, partials, strict=True)
        ]
        super().__init__(memory, chunk, [row.size_in(program) for row in rows], words)
        memory.kept += [(row.scalar_state, row.per_unit) for row in rows]
        self.scalars = self.rows.new_empty(len(rows) * scalar_words(program))
        self.ordinals = [row.ordinal for row in rows]
        self.weight_words = [word for item, word in places.items() if item.key == WEIGHT]

    def _place_partials(
        self, program: Program, rows: Sequence[Row], device: torch.device, piece: int
    ) -> list[list[Partials]]:
        if not program.sums:
            return [[] for _ in rows]
        totals = [[row.totals(total) for total in program.sums] for row in rows]
        lengths = [
            ceil_div(row.size, piece) + each.numel()
            for row, of_row in zip(rows, totals, strict=True)
            for each in of_row
        ]
        # Zeros, because an empty tensor has no chunk to write its partials.
        self.partial_sums = torch.zeros(sum(lengths), dtype=program.real, device=device)
        sizes = (length * program.real.itemsize for length in lengths)
        addresses = itertools.accumulate(sizes, initial=self.partial_sums.data_ptr())
        return [
            [Partials(next(addresses), t, row.size // max(t.numel(), 1), piece) for t in of_row]
            for row, of_row in zip(rows, totals, strict=True)
        ]

    def follow(self, addresses: Sequence[int], memory: Memory) -> None:
        """Point the rows at these weights, which are listed by ordinal."""
        for word in self.weight_words:
            self.host[:, word] = [addresses[ordinal] for ordinal in self.ordinals]
            memory.send(self.host, self.rows)


def _word(row: Row, item: Column | ScalarState | Attribute) -> int:
    """An attribute's value, a temporary column's offset in bytes, or else an address."""
    if isinstance(item, Attribute):
        return row.attributes[item]
    if isinstance(item, ScalarState):
        tensor = row.scalar_state[item.key]
    elif item.temporary:
        return row.slots[item.key] * item.dtype.itemsize
    else:
        tensor = (row.columns if item.key in row.columns else row.per_unit)[item.key]
    assert tensor.dtype == item.dtype, f"{item} was given {tensor.dtype}"
    return tensor.data_ptr()
