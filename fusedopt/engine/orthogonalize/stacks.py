"""Lays out the matrices of a step as stacks, in rounds that bound the scratch memory.

For each round, a first pass writes its members into a buffer as bf16, `Round.run` orthogonalizes
them there, and a second pass reads them back as `result_dtype`. All ranks make the same rounds.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.orthogonalize import newton_schulz, placements, ranks
from fusedopt.engine.orthogonalize.newton_schulz import Matrices, result_dtype
from fusedopt.engine.orthogonalize.ranks import Level, Stack
from fusedopt.engine.rows import memory_order
from fusedopt.runtime.compat import torch_distributed
from fusedopt.tracing.reductions import NewtonSchulz

__all__ = ["Operand", "Replicas", "Round", "plan_rounds", "result_dtype"]

# The elements of a round on a CPU that works alone. malloc reuses a buffer of this size, whereas
# it maps a large one anew, and the page faults then take longer than both passes.
_CPU_ROUND = 2**22
_ALIGNMENT = 8  # elements in the 16 bytes that a kernel loads at once


class Operand(NamedTuple):
    """A parameter, perhaps a DTensor, and how its update is to be orthogonalized."""

    param: Tensor
    settings: NewtonSchulz


class Replicas(Protocol):
    """The ranks that may hold the same plain tensors as this one."""

    group: Any  # their process group, or None if this rank takes the current step alone

    def agree(self, buffer: Tensor) -> bool:
        """Whether all hold the same bits in their buffers. All must ask, and get one answer."""


@dataclass(frozen=True)
class _Member:
    index: int  # among the operands
    stack: Stack  # of its own matrices
    levels: tuple[Level, ...]
    is_plain: bool
    order_key: tuple[Any, ...]  # the same on every rank, and for all members of one stack
    largest_size: int  # on any rank
    # The local shape and its order in memory, if the passes' layout is not that of the stack.
    layout: tuple[torch.Size, tuple[int, ...]] | None

    @classmethod
    def of(cls, index: int, param: Any, settings: NewtonSchulz) -> "_Member":
        is_plain, distributed = not hasattr(param, "placements"), placements.is_distributed(param)
        local = param if is_plain else torch_distributed.local_shard(param)
        levels, cuts = placements.levels_and_cuts(param, settings) if distributed else ((), ())
        count, rows, columns = settings.matrices(param.shape)
        cost = newton_schulz.cost(rows, columns, settings.steps)
        order = memory_order(local)
        # Channels-last memory only permutes a filter's columns, but ranks could differ in it.
        permutes_columns = is_plain and order[0] == 0 and (count, rows) == (1, len(param))
        as_it_is = local.is_contiguous() or permutes_columns
        first = placements.shard_shape(param, [0] * param.device_mesh.ndim) if distributed else None
        sharding = () if is_plain else (str(param.placements), *param.shape)
        # An odd size would misalign all that follows it. Equal short sides share launches.
        key = rows * columns % _ALIGNMENT != 0, min(rows, columns), rows, columns, count, sharding
        return cls(
            index,
            Stack(*settings.matrices(local.shape), settings, cost, cuts),
            levels,
            is_plain,
            key,
            math.prod(first or local.shape),
            None if as_it_is else (local.shape, order),
        )


def _alike(members: Iterable[_Member]) -> list[list[_Member]]:
    """The runs of neighbours that have one shape and one iteration."""
    runs = itertools.groupby(members, lambda member: (member.order_key, member.stack.settings))
    return [list(run) for _, run in runs]


def _joined(members: Sequence[_Member]) -> Stack:
    return dataclasses.replace(members[0].stack, count=sum(each.stack.count for each in members))


class Round:
    """The parameters that share one buffer. It keeps none of them.

    Attributes:
        members: Their indices among the operands.
        offsets: Where each starts in the buffer. It lies there in its weight's memory order.
        size: The elements of the buffer.
    """

    def __init__(self, members: Sequence[_Member], replicas: Replicas | None) -> None:
        self.members = [member.index for member in members]
        sizes = (member.stack.size for member in members)
        *self.offsets, self.size = itertools.accumulate(sizes, initial=0)
        self._alike = _alike(members)
        self._stacks = list(map(_joined, self._alike))
        self._replicas = replicas if members[0].is_plain else None
        levels = members[0].levels
        self._mesh_work = ranks.divide(self._stacks, levels) if levels else None
        self._shared_work: dict[Any, ranks.Work] = {}  # by the replicas' group
        self._reordered = [
            (offset, *member.layout)
            for member, offset in zip(members, self.offsets, strict=True)
            if member.layout
        ]

    @property
    def _group(self) -> Any:
        return self._replicas and self._replicas.group

    def clear(self, buffer: Tensor) -> None:
        """Call it before the first pass. Replicas compare their buffers, also what is unwritten."""
        if self._group is not None:
            buffer.zero_()

    def run(self, buffer: Tensor, running: Sequence[bool], square_sums: Sequence[Tensor]) -> None:
        """Orthogonalize in place.

        For each member, `running` says whether it has a gradient, and `square_sums` has the sum of
        the squares of its slot.
        """
        buffer = buffer[: self.size]
        slots = [_both_layouts(buffer, *each) for each in self._reordered]
        for as_written, as_stacked in slots:
            as_stacked.copy_(as_written.clone())
        if (group := self._group) is not None and self._replicas and self._replicas.agree(buffer):
            if group not in self._shared_work:
                self._shared_work[group] = ranks.divide(self._stacks, [Level(group, False)])
            self._shared_work[group](buffer)
        elif self._mesh_work:
            self._mesh_work(buffer)
        else:
            sums = torch.stack(list(square_sums)).view(-1, 1, 1)
            newton_schulz.orthogonalize(list(self._running_stacks(buffer, running, sums)))
        for as_written, as_stacked in slots:
            as_written.copy_(as_stacked.clone())

    def _running_stacks(
        self, buffer: Tensor, running: Sequence[bool], square_sums: Tensor
    ) -> Iterator[Matrices]:
        """The stacks, cut where a member has no gradient."""
        end = 0
        for members in self._alike:
            one = members[0].stack
            for runs, flags in itertools.groupby(running[end : end + len(members)]):
                start, end = end, end + len(list(flags))
                if runs and one.size:
                    values = buffer.narrow(0, self.offsets[start], (end - start) * one.size)
                    sums = square_sums[start:end] if one.count == 1 else None
                    yield Matrices(values.view(-1, one.rows, one.columns), one.settings, sums)


def _both_layouts(
    buffer: Tensor, offset: int, shape: torch.Size, order: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """A member's memory in its weight's order and row-major, both with the dimensions in order."""
    slot = buffer.narrow(0, offset, shape.numel())
    return slot.view([shape[dim] for dim in order]), slot.view(shape).permute(*order)


def _in_rounds(members: Sequence[_Member], device: torch.device) -> Iterator[list[_Member]]:
    alone = not (dist.is_available() and dist.is_initialized())
    limit = _CPU_ROUND if device.type == "cpu" and alone else newton_schulz.GPU_BATCH
    sharded = [level.group.size() for level in members[0].levels if level.sharded]
    limit //= 1 + len(sharded)  # each exchange takes two more buffers
    current: list[_Member] = []
    size = 0
    for member in members:
        # With fewer matrices than ranks, some would idle, and the others need no less memory.
        if size + member.largest_size > limit and len(current) >= math.prod(sharded):
            yield current
            current, size = [], 0
        current.append(member)
        size += member.largest_size
    yield current


def plan_rounds(operands: Sequence[Operand], replicas: Replicas | None) -> list[Round]:
    """The rounds for operands on one device. They do not depend on the steps or coefficients."""
    together = collections.defaultdict(list)
    for index, operand in enumerate(operands):
        member = _Member.of(index, *operand)
        together[member.is_plain, member.levels].append(member)
    rounds = []
    for members in together.values():
        members.sort(key=lambda member: member.order_key)
        device = operands[members[0].index].param.device
        rounds += [Round(part, replicas) for part in _in_rounds(members, device)]
    return rounds
