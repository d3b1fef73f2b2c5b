"""The small kernels between the passes. Only they know which norm is being computed.

Partial results are [samples, rows, channels, fields] in fp32. A *unit* is one statistic: `WIDTH`
neighbouring channels of one sample, over all rows. To pool the batch, call it all one sample.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import load, store

_VARYING = ["elements", "units", "rows", "channels"]


class Running(NamedTuple):
    """A module's buffers, each None if it is absent, and how to update them."""

    mean: tl.tensor
    variance: tl.tensor
    batches: tl.tensor
    momentum: tl.tensor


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
    """Update the buffers, from statistics of `elements` elements.

    With CUMULATIVE every program reads the count of batches, so an earlier launch has advanced it.
    """
    if CUMULATIVE:
        momentum = reciprocal(tl.load(running.batches))
    else:
        momentum = running.momentum
        if running.batches is not None:  # noqa: SIM102 (one test is static, the other is not)
            if tl.program_id(0) == 0:
                count_batch(running.batches)
    if running.mean is not None:
        old_mean = load(running.mean + channel, mask)
        old_variance = load(running.variance + channel, mask)
        unbiased = variance + variance * reciprocal(elements - 1)
        store(running.mean + channel, (1 - momentum) * old_mean + momentum * mean, mask)
        store(running.variance + channel, (1 - momentum) * old_variance + momentum * unbiased, mask)


@triton.jit
def _own_units(UNITS: tl.constexpr) -> tl.tensor:
    return tl.program_id(0).to(tl.int64) * UNITS + tl.arange(0, UNITS)


@triton.jit
def _items(
    unit: tl.tensor,
    first: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    ITEMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The index, channel and mask of an [ITEMS, units] tile of partial results."""
    item = first + tl.arange(0, ITEMS)[:, None]
    sample = (unit // (channels // WIDTH))[None, :]
    channel = unit[None, :] * WIDTH - sample * channels + item % WIDTH
    index = (sample * rows + item // WIDTH) * channels + channel
    return index, channel, (item < rows * WIDTH) & (unit < units)[None, :]


@triton.jit(do_not_specialize=_VARYING)
def merge_moments(
    partials: tl.tensor,
    means: tl.tensor,
    variances: tl.tensor,
    running: Running,
    elements: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    CUMULATIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    UNITS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Each unit's mean and variance, from partial (count, mean, sum of squared deviations)."""
    unit, per_element = _own_units(UNITS), reciprocal(elements)
    total = tl.zeros([ITEMS, UNITS], tl.float32)
    for first in range(0, rows * WIDTH, ITEMS):
        index, _, mask = _items(unit, first, units, rows, channels, WIDTH, ITEMS)
        total += load(partials + 3 * index, mask) * load(partials + 3 * index + 1, mask)
    rough = rough_mean(tl.sum(total, 0), per_element)
    deviations, squares = tl.zeros_like(total), tl.zeros_like(total)
    for first in range(0, rows * WIDTH, ITEMS):
        index, _, mask = _items(unit, first, units, rows, channels, WIDTH, ITEMS)
        count = load(partials + 3 * index, mask)
        deviation = load(partials + 3 * index + 1, mask) - rough[None, :]
        deviations += count * deviation
        squares += load(partials + 3 * index + 2, mask) + count * deviation * deviation
    mean, variance = moments_around(rough, tl.sum(deviations, 0), tl.sum(squares, 0), per_element)
    tl.store(means + unit, mean, unit < units)
    tl.store(variances + unit, variance, unit < units)
    track(running, elements, unit, mean, variance, unit < units, CUMULATIVE)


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
    means: tl.tensor,
    variances: tl.tensor,
    running: Running,
    elements: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    UNITS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """An instance norm tracks the average over the batch of its [samples, channels] statistics."""
    unit = _own_units(UNITS)
    mean, variance = tl.zeros([ITEMS, UNITS], tl.float32), tl.zeros([ITEMS, UNITS], tl.float32)
    for first in range(0, rows, ITEMS):
        index, _, mask = _items(unit, first, units, rows, channels, 1, ITEMS)
        mean += load(means + index, mask)
        variance += load(variances + index, mask)
    averages = tl.sum(mean, 0) / rows, tl.sum(variance, 0) / rows
    track(running, elements, unit, averages[0], averages[1], unit < units, False)


@triton.jit(do_not_specialize=_VARYING)
def merge_grads(
    partials: tl.tensor,
    weights: tl.tensor,
    grad_means: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    elements: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    WIDTH: tl.constexpr,
    UNITS: tl.constexpr,
    ITEMS: tl.constexpr,
) -> None:
    """Sum partial (grad, grad * normed x), for the parameters and, weighted, for the input."""
    unit = _own_units(UNITS)
    grads, products = tl.zeros([ITEMS, UNITS], tl.float32), tl.zeros([ITEMS, UNITS], tl.float32)
    for first in range(0, rows * WIDTH, ITEMS):
        index, channel, mask = _items(unit, first, units, rows, channels, WIDTH, ITEMS)
        grad, product = load(partials + 2 * index, mask), load(partials + 2 * index + 1, mask)
        if weights is not None and WIDTH > 1:
            weight = load(weights + channel, mask)
            grad, product = grad * weight, product * weight
        grads += grad
        products += product
    grad_sum, product_sum, live = tl.sum(grads, 0), tl.sum(products, 0), unit < units
    if bias_grad is not None:
        store(bias_grad + unit, grad_sum, live)
    if weight_grad is not None:
        store(weight_grad + unit, product_sum, live)
    if grad_means is not None:
        factor = reciprocal(elements)
        if weights is not None and WIDTH == 1:
            factor = factor * load(weights + unit % channels, live)
        tl.store(grad_means + 2 * unit, grad_sum * factor, live)
        tl.store(grad_means + 2 * unit + 1, product_sum * factor, live)
