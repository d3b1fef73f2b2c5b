"""Dropout masks as a function of a seed and an element's offset, so that none is ever stored.

Elements 8g to 8g + 7 form group g. One Philox call gives its eight 16-bit draws, or two give
eight of 31 bits. An element is kept if its draw reaches the threshold.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusedopt.runtime.replay.plan import Run, Spec, ceil_div

NOISE_BLOCK = 2048  # as in the pointwise kernel


class Dropout(NamedTuple):
    """A probability as the kernels take it. Name `threshold` in `do_not_specialize`."""

    threshold: int
    scale: float  # of the kept elements
    fine: bool  # 31-bit draws; a `tl.constexpr`


@functools.lru_cache(256)
def dropout_of(p: float) -> Dropout:
    """16-bit draws if they give both the drop and the keep rate to 0.1%, and else 31-bit ones."""
    if p == 1:
        return Dropout(0, 0.0, False)
    threshold = round(p * 2**16)
    if abs(threshold / 2**16 - p) <= 1e-3 * min(p, 1 - p):
        return Dropout(threshold, 1 / (1 - p), False)
    return Dropout(min(round(p * 2**31), 2**31 - 1), 1 / (1 - p), True)


@triton.jit
def _kept(draw: tl.tensor, threshold: tl.tensor, BIT: tl.constexpr) -> tl.tensor:
    return tl.where(draw.to(tl.int32, bitcast=True) >= threshold, 1 << BIT, 0)


@triton.jit
def keep_bits(
    seed: tl.tensor, group: tl.tensor, threshold: tl.tensor, FINE: tl.constexpr
) -> tl.tensor:
    """For each int64 group, an integer whose bit i says that element 8 * group + i is kept."""
    bits = tl.zeros(group.shape, tl.int32)
    if FINE:
        for half in tl.static_range(2):
            words = tl.randint4x(seed, 2 * group + half)
            for i in tl.static_range(4):
                bits |= _kept(words[i] >> 1, threshold, 4 * half + i)
    else:
        words = tl.randint4x(seed, group)
        for i in tl.static_range(4):
            bits |= _kept(words[i] & 0xFFFF, threshold, 2 * i)
            bits |= _kept(words[i] >> 16, threshold, 2 * i + 1)
    return bits


@triton.jit
def pack(flags: tl.tensor) -> tl.tensor:
    """A byte from each eight booleans of a matrix."""
    bits = tl.where(flags, 1 << tl.arange(0, flags.shape[1])[None, :] % 8, 0)
    return tl.sum(tl.reshape(bits, [flags.shape[0], flags.shape[1] // 8, 8]), 2).to(tl.uint8)


@triton.jit
def unpack(bits: tl.tensor) -> tl.tensor:
    """Eight booleans from each integer of a matrix."""
    flags = (bits[:, :, None] & 1 << tl.arange(0, 8)[None, None, :]) != 0
    return tl.reshape(flags, [bits.shape[0], 8 * bits.shape[1]])


@triton.jit
def keep_runs(
    seed: tl.tensor,
    starts: tl.tensor,
    threshold: tl.tensor,
    FINE: tl.constexpr,
    LENGTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The [runs, LENGTH] mask of runs of consecutive elements, from their [runs] int64 offsets.

    LENGTH is at least 8. ALIGNED promises that 8 divides every start, which halves the work.
    """
    group = (starts >> 3)[:, None] + tl.arange(0, LENGTH // 8)[None, :]
    bits = keep_bits(seed, group, threshold, FINE)
    if not ALIGNED:
        bits |= keep_bits(seed, group + 1, threshold, FINE) << 8
        bits >>= (starts & 7).to(tl.int32)[:, None]
        # Up to eight threads share a group here, and Triton would have each draw it. It cannot
        # move work across a scan, so this one, which changes nothing, makes it share the bits.
        bits = tl.sum(tl.cumsum(bits[None, :, :], 0), 0)
    return unpack(bits)


@triton.jit(do_not_specialize=["count", "threshold"])
def write_noise(
    noise: tl.tensor,
    seed: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    FINE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write dropout's factor, 0 or `scale`, for each of `count` elements."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    keep = keep_runs(tl.load(seed), first + tl.zeros([1], tl.int64), threshold, FINE, BLOCK, True)
    at, factors = first + tl.arange(0, BLOCK)[None, :], tl.where(keep, scale, 0.0)
    if first + BLOCK <= count:  # with no mask, the stores are vectors whatever the count is
        tl.store(noise + at, factors)
    else:
        tl.store(noise + at, factors, at < count)


def launch_noise(run: Run, like: Spec, p: float) -> Spec:
    """The factors that `run.seed` gives a dense tensor of this layout, in fp32."""
    noise, dropout = run.empty(like.shape, torch.float32, like.strides), dropout_of(p)
    run.launch(
        write_noise,
        ceil_div(like.numel(), NOISE_BLOCK),
        *(noise, run.seed, like.numel(), dropout.threshold, dropout.scale),
        FINE=dropout.fine,
        BLOCK=NOISE_BLOCK,
    )
    return noise
