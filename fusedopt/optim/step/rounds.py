"""Puts the passes of all batches in order, with what happens between them.

A round takes some rows through all their passes. Its batches go in step, so that each sum needs one
all-reduce. Rows that are orthogonalized form as many rounds as keep the scratch memory bounded.
Ranks agree on the rounds, even where they sort the rows into different batches.
"""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.dispatch import Device, Job, Work
from fusedopt.engine.orthogonalize import stacks
from fusedopt.engine.rows import Live, Row, Scratch
from fusedopt.optim.step import pipeline
from fusedopt.optim.step.batching import Batch, Batching
from fusedopt.optim.step.routing import CPU
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.program import Program

_ALIGNMENT = 128  # scratch elements: 256 bytes, which cuBLAS prefers


@dataclass(frozen=True)
class _Stacks:
    """The matrices that one pass leaves in a part of the scratch memory."""

    after_pass: int
    key: str
    plan: stacks.Round
    part: slice
    ordinals: Sequence[int]

    def clear(self, scratch: Scratch) -> None:
        self.plan.clear(scratch.buffer[self.part])

    def orthogonalize(self, scratch: Scratch, square_sums: Sequence[Tensor], live: Live) -> None:
        running = list(map(live.running, self.ordinals))
        self.plan.run(scratch.buffer[self.part], running, square_sums)


@dataclass
class Round:
    """Rows on one device, by batch."""

    device: torch.device
    batches: Mapping[Batch, Sequence[Row]]
    stacks: list[_Stacks] = field(default_factory=list)

    def work(self, engine: Device) -> list[Work]:
        """All passes, and what follows each."""
        programs = {batch: pipeline.passes(batch.recipe).programs for batch in self.batches}
        scratch, work = engine.scratch, []
        rows = {row.ordinal: row for members in self.batches.values() for row in members}
        for number in range(max(map(len, programs.values()))):
            jobs = [self._job(b, p[number]) for b, p in programs.items() if number < len(p)]
            work += engine.update(jobs)
            for each in (each for each in self.stacks if each.after_pass == number):
                sums = [rows[ordinal].scalar_state[each.key] for ordinal in each.ordinals]
                work.append(Work(functools.partial(each.orthogonalize, scratch, sums), True))
        if not self.stacks:
            return work
        allocate = functools.partial(_allocate, scratch, self.stacks)
        return [Work(allocate, False), *work, Work(lambda _: scratch.free(), False)]

    def idle_work(self, engine: Device) -> list[Work]:
        """Moves the averages of the weights that have no gradient."""
        averaged = (batch for batch in self.batches if batch.recipe.storage.ema)
        return engine.update([self._job(b, pipeline.idle_program(b.recipe)) for b in averaged])

    def _job(self, batch: Batch, program: Program) -> Job:
        return Job(program, self.batches[batch], batch.backend, batch.scalar_device == CPU)


def _allocate(scratch: Scratch, parts: Sequence[_Stacks], _: object) -> None:
    scratch.allocate(parts[-1].part.stop)
    for part in parts:
        part.clear(scratch)


Members = Sequence[tuple[Batch, Row]]


def _by_batch(members: Members) -> dict[Batch, list[Row]]:
    batches = collections.defaultdict(list)
    for batch, row in members:
        batches[batch].append(row)
    return batches


def _matrix_rounds(
    batching: Batching, members: Members, calls: Sequence[tuple[int, str]]
) -> Iterator[Round]:
    """Rounds for rows whose passes leave the same matrices. Each row learns its slots."""

    def planned(members: Members, call: tuple[int, str]) -> list[stacks.Round]:
        operands = [
            stacks.Operand(batching.params[row.ordinal], pipeline.passes(b.recipe).matrices[call])
            for b, row in members
        ]
        return stacks.plan_rounds(operands, batching.optimizer._replicas)

    for first in planned(members, calls[0]):
        own = [members[index] for index in first.members]
        parts = [(calls[0], first, members)]
        parts += [(call, plan, own) for call in calls[1:] for plan in planned(own, call)]
        result, end = Round(own[0][0].device, _by_batch(own)), 0
        for (number, key), plan, among in parts:
            rows = [among[index][1] for index in plan.members]
            start = ceil_div(end, _ALIGNMENT) * _ALIGNMENT
            end = start + plan.size
            for row, offset in zip(rows, plan.offsets, strict=True):
                row.slots[key] = start + offset
            ordinals = [row.ordinal for row in rows]
            result.stacks.append(_Stacks(number, key, plan, slice(start, end), ordinals))
        yield result


def rounds(batching: Batching) -> list[Round]:
    """The rounds of one step, in their order."""
    alike: dict[tuple[Any, ...], dict[Batch, list[Row]]] = collections.defaultdict(dict)
    for batch, rows in batching.batches.items():
        calls = tuple(pipeline.passes(batch.recipe).matrices)
        alike[batch.wave, calls, batch.device][batch] = rows
    found: list[Round] = []
    for (_, calls, device), batches in sorted(alike.items(), key=lambda item: item[0][:2]):
        if calls:
            members = [(batch, row) for batch, rows in batches.items() for row in rows]
            members.sort(key=lambda member: member[1].ordinal)
            found += _matrix_rounds(batching, members, calls)
        else:
            found.append(Round(device, batches))
    return found
