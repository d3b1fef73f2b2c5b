"""How the row-norm kernels cut their rows. Nothing here depends on the number of rows.

A prototype of these kernels measured best on an H100, at widths of 768 and 4,096, with 16 elements
a thread in forward, and in backward with 8 a thread, 16 warps on each multiprocessor and 48 kB of
loads in flight. The other rules come from the compiler's counts of registers, and from estimates
for an H100 at widths from 27 to 131,072.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from fusedopt.nn.row_norm.kernels.rows import Variant
from fusedopt.runtime.replay.plan import Gpu, ceil_div, next_power_of_2

SMALLEST_TILE = 1024
NARROWEST_SHIFTED = 128  # a shifted tile has one row, and a warp has a vector for each thread
# Flat runs have a vector for each thread of 4, 8 or 16 warps. They cost the same instructions
# however full they are, and below three quarters other tiles are estimated to do as well.
RUNS, LEAST_FILL = (1024, 2048, 4096), 3 / 4
WIDEST_FLAT = RUNS[-1] // 8  # as a run may need eight rows
WARPS_PER_MULTIPROCESSOR = 16
THREADS = 32 * WARPS_PER_MULTIPROCESSOR
BYTES_IN_FLIGHT = 48 * 1024
SPARE_SHARED_BYTES = 34 * 1024  # for reductions and changes of layout
REGISTERS = 2**16  # of a multiprocessor
WIDEST_HELD = 16 * THREADS  # of the rows that any formula's backward holds in registers
WIDEST_WITHOUT_VECTORS = 24 * THREADS  # of those that a program holds beside weights and sums
WIDEST_BLOCK = 16384  # of which two programs fit a multiprocessor in forward
WALKED_WEIGHTS = 32768  # elements, which a forward program can keep in registers beside a row
LOOP_BLOCK, FORWARD_LOOP_BLOCK = 4096, 8192  # one vector for each thread, and two
# What a multiprocessor may move between a prefetch and its use: its share of half an H100's L2,
# less a margin. Beyond that the data is evicted, and comes from memory twice.
PREFETCH_REACH = 170 * 1024
# Of a backward thread's 128 registers, those that can hold a row without vectors with its weights
# and sums, and those that can hold a wider row's sums. The second of each is for a `lean` formula.
ROW_REGISTERS, SUM_REGISTERS = (80, 100), (64, 80)
# Of a formula's code. A norm alone has 11 values, and backward with SiLU 23 and with GELU 32.
LEAN_LENGTH, LONG_LENGTH = 12, 24
# What backward may move for the part of a row beyond WIDEST_BLOCK that it reads again from the
# cache: a multiprocessor's share of half an H100's L2.
CACHED_ROW_BYTES = 192 * 1024
# A row that moves more is estimated to be quicker on three quarters of the multiprocessors.
CROWDED_ROW_BYTES = 224 * 1024


class Tiling(NamedTuple):
    variant: Variant
    warps: int
    slots: int = 0  # the programs that run at a time, if they walk down the rows
    registers: int | None = None  # the most for a thread
    step: int = 0  # the rows of a flat run

    @property
    def rows(self) -> int:
        """Of the tensor, in a full tile."""
        return self.variant.runs * self.step or self.variant.rows


class Work(NamedTuple):
    """What a tiling depends on."""

    centered: bool
    eps_mode: str
    width: int
    vector: int
    shifted: bool
    # The bytes for each element: of the tensors that vary by rows and columns, and of the operands
    # that are the same for every row.
    read: int
    written: int
    fixed: int
    weights: tuple[int, ...]  # the places of those operands
    sums: int  # gradients that a program adds up over its rows
    length: int  # of the formula's code
    gpu: Gpu
    run: int = 0  # the length of its flat runs, if it has those

    @property
    def reach(self) -> int:
        """The columns of tiles that a row may take."""
        return self.width + 7 * self.shifted

    def variant(self, rows: int, block: int, eighths: int | None) -> Variant:
        return Variant(
            self.centered, self.eps_mode, rows, block, eighths, self.vector, self.shifted
        )

    @property
    def lean(self) -> bool:
        """Whether it needs no more registers than a 16-bit norm alone."""
        return self.read + self.written <= 6 and self.length <= LEAN_LENGTH


def _filled(run: int, width: int) -> int:
    """The elements of the most rows that fit a run, and are whole vectors together."""
    return run - run % math.lcm(width, 8)


def flat_run(width: int) -> int:
    """The shortest run that rows of this width fill well, or 0 if there is none."""
    lengths = RUNS if 8 < width <= WIDEST_FLAT else ()
    return next((run for run in lengths if _filled(run, width) >= LEAST_FILL * run), 0)


def shifts(work: Work, has_dropout: bool) -> bool:
    """Whether rows that 8 does not divide gain more from shifted tiles than their ends cost.

    Single accesses serve a row that is read once, but they make a dropout draw each group twice.
    """
    width = work.width
    if width > (WIDEST_WITHOUT_VECTORS if work.lean else WIDEST_HELD):  # backward reads it twice
        return True
    fits = next_power_of_2(width + 7) == next_power_of_2(width)
    return has_dropout and fits and width > NARROWEST_SHIFTED


def _tiling(work: Work, per_thread: int, widest: int, loop: int) -> Tiling:
    """Rows beyond `widest` go in blocks of `loop` columns."""
    wide = work.reach > widest
    block = loop if wide else max(8, next_power_of_2(work.reach))
    # Without whole vectors Triton spreads even a short row over all warps, so use a single warp.
    rows = max(1, (SMALLEST_TILE if work.vector == 8 else 32 * per_thread) // block)
    rows = 1 if work.shifted else rows
    warps = min(WARPS_PER_MULTIPROCESSOR, max(1, rows * block // (32 * per_thread)))
    eighths = None if wide else ceil_div(8 * work.reach, block)
    return Tiling(work.variant(rows, block, eighths), warps)


def _stages(work: Work, stage_bytes: int, ahead: int) -> int:
    """Of a loop that would like to load so many tiles `ahead`."""
    return 1 + min(ahead, (work.gpu.shared_bytes - SPARE_SHARED_BYTES) // stage_bytes)


def _walking(work: Work, tiling: Tiling) -> Tiling:
    """For programs that stay on their multiprocessor, and load their next tiles ahead."""
    variant, concurrent = tiling.variant, WARPS_PER_MULTIPROCESSOR // tiling.warps
    stage_bytes = concurrent * variant.rows * variant.block * max(1, work.read)
    ahead = min(3, max(2, ceil_div(BYTES_IN_FLIGHT, stage_bytes)))
    # 2-byte loads cannot be pipelined.
    stages = _stages(work, stage_bytes, ahead) if work.vector == 8 else 1
    held = concurrent * variant.rows * min(work.width, variant.block)
    near = held * (2 * work.read + work.written) <= PREFETCH_REACH
    variant = replace(variant, stages=stages, prefetches=near and stages == 1)
    slots = work.gpu.multiprocessors * concurrent
    return Tiling(variant, tiling.warps, slots, REGISTERS // THREADS)


def _flat(work: Work) -> Tiling:
    """For `normalize_flat` and `flat_input_grad`."""
    # A second run shares the first one's weights, predicates and barriers, where registers allow.
    run, runs = work.run, 2 if work.lean else 1
    # A block covers all the vectors that a row reaches into.
    block = next_power_of_2(work.width + 8 - math.gcd(work.width, 8))
    rows = 2 * run // block  # a row is at least about half a block
    tiling = _walking(work, Tiling(work.variant(runs, run, 8), run // (32 * 8)))
    variant = replace(tiling.variant, rows=runs * rows, block=block, runs=runs, run=run)
    step = min(rows, _filled(run, work.width) // work.width)
    return tiling._replace(variant=replace(variant, prefetches=False), step=step)


def _wide_forward(work: Work) -> Tiling:
    """For `normalize_wide`."""
    if work.vector < 8:
        return Tiling(replace(work.variant(1, LOOP_BLOCK, None), stages=1), 8)
    # The stages fill shared memory, so a multiprocessor has one row in flight and L2 can keep it.
    stages = _stages(work, FORWARD_LOOP_BLOCK * (work.read + work.fixed + work.written), 6)
    variant = replace(work.variant(1, FORWARD_LOOP_BLOCK, None), stages=stages)
    return Tiling(variant, WARPS_PER_MULTIPROCESSOR, registers=REGISTERS // THREADS)


@functools.lru_cache(256)
def forward_tiling(work: Work) -> Tiling:
    if work.run:
        return _flat(work)
    width, vectors, weights = work.reach, work.vector == 8, len(work.weights)
    # Where weights would be much of what a row reads, a program keeps them for many rows.
    widest_walked = WIDEST_BLOCK if vectors else WIDEST_WITHOUT_VECTORS
    most = WALKED_WEIGHTS * 3 // 4 if work.shifted else WALKED_WEIGHTS  # its masks take registers
    fits = width * weights <= most and width <= widest_walked
    # Shifted rows would read eight copies of each.
    if fits and 2 * work.fixed * (8 if work.shifted else 1) > work.read + work.written:
        # Shifted 16-bit rows are limited by instructions. Of a thread's four vectors, the compiler
        # drops the last if no row reaches it. Of two, it would keep both. A single warp spills.
        three_quarters = SMALLEST_TILE < width <= next_power_of_2(width) * 3 // 4
        drops = work.shifted and work.read <= 4 and three_quarters
        per_thread = 8 if weights > 2 else 32 if drops else 16
        tiling = _walking(work, _tiling(work, per_thread, width, 0))
        if tiling.variant.stages > 1 or tiling.variant.prefetches:
            return tiling
    # Scalar accesses need few registers each, and a longer share spreads a thread's reductions.
    per_thread = 32 if not vectors and SMALLEST_TILE < width <= WIDEST_BLOCK else 16
    tiling = _tiling(work, per_thread, 2 * WIDEST_BLOCK if vectors else WIDEST_BLOCK, LOOP_BLOCK)
    if tiling.variant.eighths is None:
        return _wide_forward(work)
    only_16_bits = work.lean and work.read <= 2 and work.fixed == 2 * weights
    # Whether the row takes so many registers that a multiprocessor has one program.
    alone = tiling.variant.block >= (WIDEST_BLOCK if work.shifted else 2 * WIDEST_BLOCK)
    if alone and only_16_bits and weights:
        # The weights would be up to half of what L2 serves. The row leaves registers for one.
        variant = replace(tiling.variant, stages=1, packed=work.weights[-1])
        return Tiling(variant, tiling.warps, work.gpu.multiprocessors, REGISTERS // THREADS)
    spills = work.shifted and work.read > 4  # over 100 bytes a thread, if two programs had to fit
    if tiling.variant.block == WIDEST_BLOCK and vectors and not spills:
        # Every warp runs the code for each vector that a thread may have. With eight warps a vector
        # for each thread is an eighth of the block, so that an odd number of eighths wastes none.
        warps = 8 if ceil_div(8 * width, WIDEST_BLOCK) % 2 else tiling.warps
        # So that two programs fit, and one can load while the other computes.
        return tiling._replace(warps=warps, registers=REGISTERS // (2 * 32 * warps))
    return tiling


@functools.lru_cache(256)
def backward_tiling(work: Work) -> Tiling:
    """For `input_grad`. A row of several blocks first needs `wide_tiling`."""
    if work.run:
        return _flat(work)
    widest, per_thread = WIDEST_HELD, 8
    if work.vector < 8 and work.width > 32:  # the statistics of more short rows would spill
        # With no pipeline, a thread needs more elements to cover the waits of a row. Each takes a
        # register for the row, its gradient, each sum and the weight.
        most = ROW_REGISTERS[work.lean] // (3 + work.sums) // 4 * 4
        widest = max(16, min(24, most)) * THREADS
        per_thread = 16 if most >= 16 and work.length <= LONG_LENGTH else 8
    return _walking(work, _tiling(work, per_thread, widest, SMALLEST_TILE))


@functools.lru_cache(256)
def wide_tiling(work: Work, divisible: bool) -> Tiling:
    """For `wide_input_grad`. Only if the row is `divisible` may it leave a part to `input_grad`."""
    block, registers = LOOP_BLOCK, SUM_REGISTERS[work.lean]
    if work.vector == 1:  # each access then has an address of its own, which takes registers
        block, registers = LOOP_BLOCK // 2, min(SUM_REGISTERS)
    blocks, moved = ceil_div(work.reach, block), work.read + work.written
    slots, share = work.gpu.multiprocessors, CACHED_ROW_BYTES
    # Fewer programs have more of L2 each. They keep the memory busy only with plain vector loads.
    if work.width * moved > CROWDED_ROW_BYTES and work.vector == 8 and not work.shifted:
        slots, share = slots - slots // 4, share * 4 // 3
    cached = blocks if work.width <= WIDEST_BLOCK else share // (moved * block)
    held = min(registers * THREADS // max(1, work.sums) // block, cached, blocks)
    variant = replace(work.variant(1, block, None), summing_block=LOOP_BLOCK)
    # Serving under half of a row saves about as many bytes as the partial sums cost.
    if blocks > held * (2 if divisible else 1):
        return Tiling(replace(variant, summing_stages=1, held=0), 8)
    stages = _stages(work, LOOP_BLOCK * max(1, work.read + work.fixed), 2)
    # The second pass then starts with what was read last, but ends with what was read longest ago.
    leftwards = held < blocks or (held - 1) * block * moved <= PREFETCH_REACH
    variant = replace(variant, summing_stages=stages, sums_leftwards=leftwards, held=held)
    return Tiling(variant, WARPS_PER_MULTIPROCESSOR, slots, REGISTERS // THREADS)


def summed_lines(width: int, terms: int) -> int:
    """For `sums.finish`. Wide rows leave few partial sums of many columns, and narrow ones many."""
    if terms <= 32:
        return 8
    return 32 if width > 8192 else 128 if terms <= 1056 and width > 256 else 512
