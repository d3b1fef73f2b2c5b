"""Lays out the matrices of a step as stacks, in rounds that bound the scratch memory.

For each round, a first pass writes its members into a buffer as bf16, `Round.run` orthogonalizes
them there, and a second pass reads them back as `result_dtype`. All ranks make the same rounds.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.orthogonalize import newton_schulz, placements, ranks
from fusedopt.engine.orthogonalize.newton_schulz import result_dtype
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
        key = rows * columns % _ALIGNMENT != 0, min(rows, columns), rows, columns, sharding
        return cls(
            index,
            Stack(*settings.matrices(local.shape), settings, cost, cuts),
            levels,
            is_plain,
            key,
            math.prod(first or local.shape),
            None if as_it_is else (local.shape, order),
        )


def _stacked(members: Sequence[_Member]) -> list[Stack]:
    """Join neighbours of one shape and one iteration."""
    runs = itertools.groupby(members, lambda member: (member.order_key, member.stack.settings))
    parts = ([member.stack for member in run] for _, run in runs)
    return [dataclasses.replace(same[0], count=sum(s.count for s in same)) for same in parts]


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
        self._members, self._stacks = members, _stacked(members)
        self._replicas = replicas if members[0].is_plain else None
        self._work = ranks.divide(self._stacks, members[0].levels)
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

    def run(self, buffer: Tensor, running: Sequence[bool]) -> None:
        """Orthogonalize in place. `running` says of each member whether it has a gradient."""
        buffer = buffer[: self.size]
        slots = [_both_layouts(buffer, *each) for each in self._reordered]
        for as_written, as_stacked in slots:
            as_stacked.copy_(as_written.clone())
        if (group := self._group) is not None and self._replicas and self._replicas.agree(buffer):
            if group not in self._shared_work:
                self._shared_work[group] = ranks.divide(self._stacks, [Level(group, False)])
            self._shared_work[group](buffer)
        elif self._members[0].levels or all(running):
            self._work(buffer)
        else:
            self._run_some(buffer, running)
        for as_written, as_stacked in slots:
            as_written.copy_(as_stacked.clone())

    def _run_some(self, buffer: Tensor, running: Sequence[bool]) -> None:
        work = []
        for runs, places in itertools.groupby(range(len(running)), running.__getitem__):
            first, *others = places
            if runs:
                stacks = _stacked(self._members[first : first + 1 + len(others)])
                part = buffer.narrow(0, self.offsets[first], sum(stack.size for stack in stacks))
                work += zip(ranks.views(part, stacks), (s.settings for s in stacks), strict=True)
        newton_schulz.orthogonalize(work)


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
