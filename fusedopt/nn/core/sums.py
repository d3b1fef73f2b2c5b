"""The last step of every broadcast operand's gradient: adding up what the programs left.

One launch serves all of an operator's gradients. A program takes BLOCK elements of one of them, and
adds their partial sums LINES at a time. The order is fixed, so the result is the same on every run.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fusedopt.nn.core.numerics import store
from fusedopt.runtime.replay.plan import Run, Shape, Spec, ceil_div, contiguous_strides

TILE = 128 * 32  # 32 loads in flight for each thread: the kernel waits on latency, not on bytes
FEW = tl.constexpr(32)  # terms, of which a tile of 128 lines would be mostly padding
FEW_LINES, FEW_BLOCK = tl.constexpr(8), tl.constexpr(128)
# Of each part of a `Scratch`, in elements. Counted in vectors, a start is then still a multiple of
# 16, so Triton's own launcher sees all starts as alike.
PART_ALIGNMENT = 128


class Dim(NamedTuple):
    size: tl.tensor
    step: tl.tensor  # in the partial sums
    out_step: tl.tensor


class Sum(NamedTuple):
    partials: tl.tensor
    out: tl.tensor
    kept: tl.tuple  # dimensions, innermost first
    summed: tl.tuple
    elements: tl.tensor  # of `out`
    terms: tl.tensor  # of each
    start: tl.tensor  # in `partials`
    out_start: tl.tensor


@triton.jit
def _offsets(index: tl.tensor, dims: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    at, out = tl.zeros(index.shape, tl.int64), tl.zeros(index.shape, tl.int64)
    for level in tl.static_range(len(dims)):
        own = index if level == len(dims) - 1 else index % dims[level].size
        at += own.to(tl.int64) * dims[level].step
        out += own.to(tl.int64) * dims[level].out_step
        index //= dims[level].size
    return at, out


@triton.jit
def _add_up(job: Sum, block: tl.tensor, LINES: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Finish a block of a job if it has that many. Returns its number among those of later jobs."""
    first = (block + job.elements * 0) * BLOCK  # the zero makes it as wide as the count
    if (first >= 0) & (first < job.elements):
        element = first + tl.arange(0, BLOCK)[None, :]
        at, out = _offsets(element, job.kept)
        at, out = at + job.start, out + job.out_start
        sums = tl.zeros([LINES, BLOCK], tl.float32)
        for start in range(0, job.terms, LINES):
            term = start + tl.arange(0, LINES)[:, None]
            inside = (term < job.terms) & (element < job.elements)
            sums += tl.load(job.partials + at + _offsets(term, job.summed)[0], inside, 0.0)
        store(job.out + out, tl.sum(sums, 0, keep_dims=True), element < job.elements)
    return block - tl.cast((job.elements - 1) // BLOCK + 1, tl.int32)


@triton.jit(do_not_specialize=["jobs"])
def column_sums(
    jobs: tl.tuple, LINES: tl.constexpr, BLOCK: tl.constexpr, ADAPTS: tl.constexpr
) -> None:
    """The programs take the jobs' blocks in turn."""
    block = tl.program_id(0)
    for i in tl.static_range(len(jobs)):
        if ADAPTS and jobs[i].terms <= FEW:
            block = _add_up(jobs[i], block, FEW_LINES, FEW_BLOCK)
        else:
            block = _add_up(jobs[i], block, LINES, BLOCK)


def _merged(dims: Sequence[Dim], least: int) -> tuple[Dim, ...]:
    """Neighbours that one step serves as one, padded so that a batch of one needs no new kernel."""
    merged: list[Dim] = []
    for dim in dims:
        last = merged[-1] if merged else None
        if last and (dim.step, dim.out_step) == (last.size * last.step, last.size * last.out_step):
            merged[-1] = last._replace(size=last.size * dim.size)
        elif dim.size != 1:
            merged.append(dim)
    return *merged, *[Dim(1, 0, 0)] * (least - len(merged))


def _job(
    partials: Spec, steps: Sequence[Any], out: Spec, start: int = 0, out_start: int = 0
) -> Sum:
    if all(type(step) is bool for step in steps):
        dense = contiguous_strides(
            [n if keep else 1 for n, keep in zip(partials.shape, steps, strict=True)]
        )
        steps = [step if keep else 0 for step, keep in zip(dense, steps, strict=True)]
    dims = [Dim(*each) for each in zip(partials.shape, partials.strides, steps, strict=True)][::-1]
    kept = _merged([dim for dim in dims if dim.out_step != 0], 2)
    summed = _merged([dim for dim in dims if dim.out_step == 0], 1)
    elements, terms = (math.prod(dim.size for dim in each) for each in (kept, summed))
    return Sum(partials, out, kept, summed, elements, terms, start, out_start)


def finish(
    run: Run,
    sums: Sequence[tuple[Any, ...]],
    lines: int = 128,
    adapts: bool = False,
) -> None:
    """Launch the sums of `(fp32 partials, steps, gradient)`. Starts in the two tensors may follow.

    `steps` has the gradient's stride for each dimension of the partials, with 0 for those to sum
    over. For a contiguous gradient, booleans will do. `lines` should be near the number of terms.
    With `adapts`, the kernel has a second tile for sums that turn out to have few.
    """
    if sums:
        jobs, block = tuple(_job(*each) for each in sums), TILE // lines
        blocks = [FEW_BLOCK.value if adapts and job.terms <= FEW.value else block for job in jobs]
        grid = sum(ceil_div(job.elements, each) for job, each in zip(jobs, blocks, strict=True))
        run.launch(column_sums, grid, jobs, LINES=lines, BLOCK=block, ADAPTS=adapts)


class Scratch:
    """One fp32 buffer for all of a backward's partial sums: an allocation costs the host time."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._buffer: Spec | None = None
        self._sums: list[tuple[Any, ...]] = []

    def part(self, shape: Shape) -> tuple[Spec, int]:
        """A contiguous tensor that lies in the buffer, and the element at which it starts."""
        buffer = self._buffer = self._buffer or self._run.empty((0,), torch.float32)
        (start,) = buffer.shape
        buffer.shape = (start + ceil_div(math.prod(shape), PART_ALIGNMENT) * PART_ALIGNMENT,)
        return replace(buffer, shape=shape, strides=contiguous_strides(shape)), start

    def partials(
        self, shape: Shape, steps: Sequence[Any], gradient: Spec, first: int = 0
    ) -> tuple[Spec, int]:
        """A part that `finish` adds up into the gradient, from its element `first` on."""
        partials, start = self.part(shape)
        self._sums.append((partials, steps, gradient, start, first))
        return partials, start

    def finish(self, lines: int, adapts: bool = False) -> None:
        finish(self._run, self._sums, lines, adapts)
