"""Dropout masks as a function of a seed and an element's offset, so that none is ever stored.

Elements 8g to 8g + 7 form group g. One Philox call gives its eight 16-bit draws, or two give
eight of 31 bits. An element is kept if its draw reaches the threshold.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl


class Dropout(NamedTuple):
    """A probability as the kernels take it. Name `threshold` in `do_not_specialize`."""

    threshold: int
    scale: float  # of the kept elements
    fine: bool  # 31-bit draws; a `tl.constexpr`


@functools.lru_cache(256)
def dropout_of(p: float) -> Dropout:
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


@triton.jit
def drop(value: tl.tensor, keep: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A product and not a choice, so that a dropped NaN stays NaN, as in torch."""
    return value * tl.where(keep, scale, 0.0)
