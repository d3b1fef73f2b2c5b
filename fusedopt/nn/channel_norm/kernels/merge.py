"""Combines partial results into statistics and parameter gradients, and updates the buffers.

Partial results are [samples, rows, channels, fields] in fp32. A *unit* is one statistic: `WIDTH`
neighbouring channels of one sample, over all rows. To pool the batch, call it all one sample.
A tile has units along one axis, and some of their partial results, the *items*, along AXIS.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.tiling import multi_pass as tiling
from fusedopt.nn.core.numerics import load, store

_VARYING = ["elements", "rows", "channels"]
_TILE = tl.constexpr(tiling.MERGE_TILE)


class Running(NamedTuple):
    """A module's buffers, each None if it is absent, and how to update them."""

    mean: tl.tensor
    variance: tl.tensor
    batches: tl.tensor
    momentum: tl.tensor


class Units(NamedTuple):
    """The statistics that a program merges. The same one may come several times."""

    number: tl.tensor
    sample: tl.tensor
    channel: tl.tensor  # its first
    live: tl.tensor
    leads: tl.tensor  # true only once for each, in the whole launch
    rows: tl.tensor
    channels: tl.tensor


@triton.jit
def load_pair(pairs: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return load(pairs + 2 * index, mask), load(pairs + 2 * index + 1, mask)


@triton.jit
def store_pair(
    pairs: tl.tensor, index: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(pairs + 2 * index, first, mask)
    tl.store(pairs + 2 * index + 1, second, mask)


@triton.jit
def reciprocal(count: tl.tensor) -> tl.tensor:
    """Kernels take counts as integers, which a plan can leave open for a new batch size.

    One Newton step, because `div_rn` branches, and registers cannot be scheduled across a branch.
    """
    real = count.to(tl.float32)
    rough = tl.fdiv(1.0, real)
    return tl.fma(tl.fma(-real, rough, 1.0), rough, rough)


@triton.jit
def count_batch(batches: tl.tensor) -> None:
    tl.store(batches, tl.load(batches) + 1)


@triton.jit
def track(
    running: Running,
    elements: tl.tensor,
    channel: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    mask: tl.tensor,
    CUMULATIVE: tl.constexpr,
) -> None:
    """Update the running mean and variance, from statistics of `elements` elements.

    With CUMULATIVE every program reads the count of batches, so an earlier launch has advanced it.
    """
    momentum = reciprocal(tl.load(running.batches)) if CUMULATIVE else running.momentum
    if running.mean is not None:
        old_mean = load(running.mean + channel, mask)
        old_variance = load(running.variance + channel, mask)
        unbiased = variance + variance * reciprocal(elements - 1)
        store(running.mean + channel, (1 - momentum) * old_mean + momentum * mean, mask)
        store(running.variance + channel, (1 - momentum) * old_variance + momentum * unbiased, mask)


@triton.jit
def own_units(
    units: tl.tensor, rows: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr, UNITS: tl.constexpr
) -> Units:
    """A row of UNITS, in a launch that does nothing but merge."""
    number = tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)[None, :]
    sample, live = number // (channels // WIDTH), number < units
    return Units(number, sample, number * WIDTH - sample * channels, live, live, rows, channels)


@triton.jit
def _items(
    units: Units, first: tl.tensor, WIDTH: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The index, channel and mask of a tile of partial results, from item `first` on."""
    item = first + tl.expand_dims(tl.arange(0, _TILE // units.number.numel), 1 - AXIS)
    channel = units.channel + item % WIDTH
    index = units.sample * units.rows * units.channels + channel
    index += (item // WIDTH).to(tl.int64) * units.channels
    return index, channel, (item < units.rows * WIDTH) & units.live


@triton.jit
def _pooled(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    """The count, mean and sum of squared deviations of two sets together, as in Chan et al."""
    count, gap = first[0] + second[0], second[1] - first[1]
    moved = gap * tl.where(first[0] == 0, 1.0, tl.fdiv(second[0], tl.maximum(count, 1.0)))
    return count, first[1] + moved, first[2] + second[2] + moved * (gap * first[0])


@triton.jit
def merged_moments(
    partials: tl.tensor, units: Units, elements: tl.tensor, WIDTH: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each unit's mean and variance, from partial (count, mean, sum of squared deviations)."""
    # Each place in the tile keeps its mean as a distance from its first, or a large mean would
    # gather rounding errors.
    places, _, used = _items(units, 0, WIDTH, AXIS)
    base = load(partials + 3 * places + 1, used)
    counts, means, squares = tl.zeros_like(base), tl.zeros_like(base), tl.zeros_like(base)
    for first in range(0, units.rows * WIDTH, base.shape[AXIS]):
        index, _, mask = _items(units, first, WIDTH, AXIS)
        at = partials + 3 * index
        more = load(at, mask), load(at + 1, mask) - base, load(at + 2, mask)
        counts, means, squares = _pooled((counts, means, squares), more)
    per_element = reciprocal(elements)
    rough = rough_mean(tl.sum(counts * (base + means), AXIS, keep_dims=True), per_element)
    gaps = base - rough + means
    deviations = counts * gaps
    squares = tl.sum(squares + deviations * gaps, AXIS, keep_dims=True)
    return moments_around(rough, tl.sum(deviations, AXIS, keep_dims=True), squares, per_element)


@triton.jit
def merged_pairs(
    partials: tl.tensor, weights: tl.tensor, units: Units, WIDTH: tl.constexpr, AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each unit's sums of partial pairs, times their channels' `weights` if there are any."""
    zero = tl.zeros(_items(units, 0, WIDTH, AXIS)[0].shape, tl.float32)
    firsts, seconds = zero, zero
    for start in range(0, units.rows * WIDTH, zero.shape[AXIS]):
        index, channel, mask = _items(units, start, WIDTH, AXIS)
        first, second = load_pair(partials, index, mask)
        if weights is not None:
            weight = load(weights + channel, mask)
            first, second = first * weight, second * weight
        firsts += first
        seconds += second
    return tl.sum(firsts, AXIS, keep_dims=True), tl.sum(seconds, AXIS, keep_dims=True)


@triton.jit
def rough_mean(total: tl.tensor, per_element: tl.tensor) -> tl.tensor:
    """`total * per_element`, rounded to fp32 before anything uses it.

    A plain product would form one fma with `x - mean`. The sum of those deviations would then not
    show the mean's rounding error, which `moments_around` has to correct.
    """
    return tl.fma(total, per_element, 0.0)


@triton.jit
def moments_around(
    shift: tl.tensor, deviations: tl.tensor, squares: tl.tensor, per_element: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Mean and variance from sums around a value near the mean, which therefore do not cancel."""
    correction = deviations * per_element
    variance = squares * per_element - correction * correction
    return shift + correction, tl.where(variance < 0, 0.0, variance)  # not `maximum`: NaN stays


@triton.jit(do_not_specialize=_VARYING)
def track_instances(
    moments: tl.tensor,
    running: Running,
    elements: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    UNITS: tl.constexpr,
) -> None:
    """An instance norm tracks the average over the batch of its [samples, channels] statistics."""
    units = own_units(channels, rows, channels, 1, UNITS)
    mean, variance = merged_pairs(moments, None, units, 1, 0)
    track(running, elements, units.number, mean / rows, variance / rows, units.live, False)


@triton.jit
def store_parameter_grads(
    weight_grad: tl.tensor, bias_grad: tl.tensor, sums: tl.tuple, units: Units
) -> None:
    """From each channel's sums of the gradient, and of it times `normed`."""
    if bias_grad is not None:
        store(bias_grad + units.number, sums[0], units.leads)
    if weight_grad is not None:
        store(weight_grad + units.number, sums[1], units.leads)


@triton.jit(do_not_specialize=_VARYING)
def parameter_grads(
    partials: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    UNITS: tl.constexpr,
) -> None:
    """Sum partial (grad, grad * normed) over all rows of all samples."""
    units = own_units(channels, rows, channels, 1, UNITS)
    store_parameter_grads(weight_grad, bias_grad, merged_pairs(partials, None, units, 1, 0), units)
