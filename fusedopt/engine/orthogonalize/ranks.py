"""Divides the matrices of a buffer among ranks, so that each is orthogonalized once, and whole.

A buffer holds stacks of matrices back to back. For one dimension of a device mesh, it is cut into
a consecutive range of about equal cost for each rank. Then

    replicas:  each rank works on its range, and broadcasts the result;
    shards:    one all-to-all brings a rank all shards of its range, and a second sends them back.

A mesh of several dimensions nests these. Shards are joined in the order of their ranks, which is
not always their order in the matrix. That changes nothing: the iteration commutes with any
permutation of the rows or of the columns.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.orthogonalize import newton_schulz
from fusedopt.tracing.reductions import NewtonSchulz

Work = Callable[[Tensor], None]  # orthogonalizes a flat buffer in place


class Cut(NamedTuple):
    """How the ranks along one dimension of a mesh hold a matrix."""

    axis: int  # of the stack: 1 for rows, 2 for columns
    sizes: tuple[int, ...]  # of each rank's part


class Level(NamedTuple):
    """One dimension of a mesh."""

    group: Any
    sharded: bool


@dataclass(frozen=True)
class Stack:
    """Matrices of one shape, as this rank holds them."""

    count: int
    rows: int
    columns: int
    settings: NewtonSchulz
    cost: int  # of one whole matrix, and so the same on every rank
    cuts: tuple[Cut, ...] = ()  # one for each sharded level

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.count, self.rows, self.columns

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def resized(self, length: int) -> "Stack":
        """With this length along the axis of its first cut, and without that cut."""
        rows, columns = (length, self.columns) if self.cuts[0].axis == 1 else (self.rows, length)
        return dataclasses.replace(self, rows=rows, columns=columns, cuts=self.cuts[1:])


def _size(stacks: Sequence[Stack]) -> int:
    return sum(stack.size for stack in stacks)


def _views(buffer: Tensor, stacks: Sequence[Stack]) -> list[Tensor]:
    """Each stack of a buffer as a tensor."""
    parts = buffer.split_with_sizes([stack.size for stack in stacks])
    return [part.view(stack.shape) for part, stack in zip(parts, stacks, strict=True)]


def shares(stacks: Sequence[Stack], ranks: int) -> list[list[Stack]]:
    """Each rank's consecutive matrices. One belongs to the rank on which its middle falls."""
    total, done = sum(stack.count * stack.cost for stack in stacks), 0
    found: list[list[Stack]] = [[] for _ in range(ranks)]
    for stack in stacks:
        middles = (2 * done + (2 * index + 1) * stack.cost for index in range(stack.count))
        owners = (middle * ranks // (2 * total + 1) for middle in middles)
        for rank, owned in itertools.groupby(owners):
            found[rank].append(dataclasses.replace(stack, count=len(list(owned))))
        done += stack.count * stack.cost
    return found


def _orthogonalize_all(stacks: Sequence[Stack], buffer: Tensor) -> None:
    pairs = zip(_views(buffer, stacks), stacks, strict=True)
    newton_schulz.orthogonalize([newton_schulz.Matrices(view, s.settings) for view, s in pairs])


class _Replicated:
    def __init__(self, stacks: Sequence[Stack], group: Any, rest: Sequence[Level]) -> None:
        each = shares(stacks, group.size())
        self.group, self.sizes = group, list(map(_size, each))
        self.inner = divide(each[group.rank()], rest)

    def __call__(self, buffer: Tensor) -> None:
        ranges = buffer.split_with_sizes(self.sizes)
        self.inner(ranges[self.group.rank()])
        # An all-gather would pad every range to the largest, and there may be more ranks than
        # matrices.
        pending: list[Any] = [
            dist.broadcast(part, group=self.group, group_src=owner, async_op=True)
            for owner, part in enumerate(ranges)
            if part.numel()
        ]
        for work in pending:
            work.wait()  # on a GPU it is the stream that waits


class _Sharded:
    def __init__(self, stacks: Sequence[Stack], group: Any, rest: Sequence[Level]) -> None:
        each = shares(stacks, group.size())
        mine = each[group.rank()]
        by_source = [[s.resized(s.cuts[0].sizes[rank]) for s in mine] for rank in range(len(each))]
        self.group, self.cuts = group, [stack.cuts[0] for stack in mine]
        self.sent, self.received = list(map(_size, each)), list(map(_size, by_source))
        self.pieces = list(itertools.chain.from_iterable(by_source))
        self.joined = [stack.resized(sum(stack.cuts[0].sizes)) for stack in mine]
        self.inner = divide(self.joined, rest)

    def __call__(self, buffer: Tensor) -> None:
        received, joined = (buffer.new_empty(sum(self.received)) for _ in range(2))
        dist.all_to_all_single(received, buffer, self.received, self.sent, group=self.group)
        pieces, stacks = _views(received, self.pieces), _views(joined, self.joined)
        parts = [pieces[index :: len(stacks)] for index in range(len(stacks))]
        for stack, its_parts, cut in zip(stacks, parts, self.cuts, strict=True):
            torch.cat(its_parts, cut.axis, out=stack)
        self.inner(joined)
        for stack, its_parts, cut in zip(stacks, parts, self.cuts, strict=True):
            torch.split_with_sizes_copy(stack, cut.sizes, cut.axis, out=its_parts)
        dist.all_to_all_single(buffer, received, self.sent, self.received, group=self.group)


def divide(stacks: Sequence[Stack], levels: Sequence[Level]) -> Work:
    """This rank's work on a buffer of these stacks. All ranks of the levels must call theirs."""
    if not stacks:  # then the ranks that this one would meet have none either
        return lambda buffer: None
    if not levels:
        return functools.partial(_orthogonalize_all, stacks)
    kind = _Sharded if levels[0].sharded else _Replicated
    return kind(stacks, levels[0].group, levels[1:])
