"""The backward kernels of cross-entropy.

With `p = softmax(x)`, the gradient of `x` is `p * sum(target) - target`, and the z-loss adds a
multiple of `p`. The prologue's derivative turns that into the gradient of the logits.

1. `_row_terms` gives the few numbers that a row's elements share, from forward's statistics.
2. With those each element is on its own. So where the classes lie last, `logit_grads` takes the
   logits as one flat array, in aligned vectors. It cuts that into runs, each within two rows.
3. Where the positions lie last, `strided_logit_grads` takes a run of them through all the classes.

Both may overwrite the logits, and apply the upstream gradient in fp32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import LOG2_E, load, store
from fusedopt.nn.cross_entropy.elements import (
    Inputs,
    dense_part,
    read_labels,
    shares_of,
    transform,
    transform_grad,
)
from fusedopt.nn.cross_entropy.kernels import SIZES, locate, offsets


class Saved(NamedTuple):
    """What forward has left, and the loss's own gradient."""

    statistics: tl.tensor = None
    masses: tl.tensor = None
    divisors: tl.tensor = None  # of a mean: the total weight of each label
    upstream: tl.tensor = None  # of a sum or a mean
    row_upstream: tl.tensor = None  # or of each row's loss


@triton.jit
def _scales(inputs: Inputs, saved: Saved) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies all losses of the first label, and of the second."""
    first, second = shares_of(inputs.share_tensor, inputs.share)
    if saved.upstream is not None:
        upstream = load(saved.upstream, None)
        first, second = first * upstream, second * upstream
    if saved.divisors is not None:
        first /= tl.load(saved.divisors)
        if inputs.mix_labels is not None:
            second /= tl.load(saved.divisors + 1)
    return first, second


@triton.jit
def _row_terms(
    inputs: Inputs,
    saved: Saved,
    scales: tl.tuple,
    row: tl.tensor,
    present: tl.tensor,
    start: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
) -> tl.tuple:
    """`top`, what multiplies `exp(x - top)` and the dense part, and each label with its term.

    Labels are counted from the class `start`.
    """
    top = tl.load(saved.statistics + 2 * row, present, 0.0)
    inverse_sum = tl.load(saved.statistics + 2 * row + 1, present, 0.0)
    zero = tl.zeros_like(top)
    scale, mix_scale = scales
    if saved.row_upstream is not None:
        upstream = load(saved.row_upstream + row, present)
        scale, mix_scale = scale * upstream, mix_scale * upstream
    dense_factor, z_factor = scale + zero, scale + zero
    label, factor, mix_label, mix_factor = zero.to(tl.int32), zero, zero.to(tl.int32), zero
    if inputs.labels is not None:
        label, counts, factor = read_labels(
            inputs.labels, inputs.weight, row, present, classes, ignore_index
        )
        dense_factor = tl.where(counts, scale, 0.0)
        factor *= dense_factor
        z_factor = factor
    if inputs.mix_labels is not None:
        mix_label, counts, mix_factor = read_labels(
            inputs.mix_labels, inputs.weight, row, present, classes, ignore_index
        )
        mix_scale = tl.where(counts, mix_scale, 0.0)
        mix_factor *= mix_scale
        dense_factor, z_factor = dense_factor + mix_scale, z_factor + mix_factor
    if inputs.smoothing is not None:
        factor, mix_factor = factor * (1 - inputs.smoothing), mix_factor * (1 - inputs.smoothing)
    total = factor + mix_factor
    if saved.masses is not None:
        total += dense_factor * tl.load(saved.masses + row, present, 0.0)
    elif inputs.smoothing is not None:
        total += dense_factor * inputs.smoothing
    if inputs.z_loss is not None:
        total += z_factor * 2 * inputs.z_loss * (top - tl.log(inverse_sum))
    label, mix_label = label - start, mix_label - start
    return top, total * inverse_sum, -dense_factor, label, -factor, mix_label, -mix_factor


@triton.jit
def _grads(
    inputs: Inputs,
    operands: tl.tuple,
    terms: tl.tuple,
    place: tl.tuple,
    classes: tl.tensor,
    CODE: tl.constexpr,
) -> tl.tensor:
    at, inside, column, lane = place  # `lane` is the class, counted as the labels are
    top, exp_factor, dense_factor, label, term, mix_label, mix_term = terms
    rest = tl.where(lane == label, term, 0.0)
    if inputs.mix_labels is not None:
        rest += tl.where(lane == mix_label, mix_term, 0.0)
    if inputs.soft is not None or inputs.smoothing is not None:
        rest += dense_factor * dense_part(inputs, at, inside, column, column < classes, classes)
    logits = load(inputs.logits + at, inside)
    exps = tl.exp2((transform(logits, operands, CODE) - top) * LOG2_E)
    return transform_grad(exps * exp_factor + rest, logits, operands, CODE)


@triton.jit(do_not_specialize=SIZES)
def logit_grads(
    inputs: Inputs,
    operands: tl.tuple,
    saved: Saved,
    logits_grad: tl.tensor,
    positions: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    VECTOR: tl.constexpr,
    STRADDLES: tl.constexpr,
    PADDED: tl.constexpr,
    CODE: tl.constexpr,
) -> None:
    """RUNS runs of RUN elements. A row has `width` elements, and its padding gets zeros.

    RUN is at most the width. STRADDLES says that it does not divide the width.
    """
    if not STRADDLES:
        width = width // RUN * RUN
    if not PADDED:
        classes = width
    # Last rows first: forward has just left them in cache.
    base = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * (RUNS * RUN)
    size, scales = positions.to(tl.int64) * width, _scales(inputs, saved)
    length = tl.minimum((size - base) // VECTOR, RUNS * RUN).to(tl.int32) * VECTOR
    run, lane = tl.arange(0, RUNS)[:, None] * RUN, tl.arange(0, RUN)[None, :]
    first_row = base // width
    start, line = (base - first_row * width).to(tl.int32) + run, tl.zeros_like(run)
    if RUNS > 1:  # the numbers are small, so this division is exact
        line = ((start + 0.5) * (1.0 / width)).to(tl.int32)
    row, start = first_row + line, start - line * width
    terms = _row_terms(inputs, saved, scales, row, run < length, start, classes, ignore_index)
    at, inside, column = base + (run + lane), run + lane < length, start + lane
    above, more = lane < width - start, row + 1 < positions
    if STRADDLES and RUNS > 1:
        below = _row_terms(
            inputs, saved, scales, row + 1, more, start - width, classes, ignore_index
        )
        merged = ()
        for which in tl.static_range(len(terms)):
            merged += (tl.where(above, terms[which], below[which]),)  # type: ignore[assignment]
        terms, column = merged, column - tl.where(above, 0, width)
    grads = _grads(inputs, operands, terms, (at, inside, column, lane), classes, CODE)
    if STRADDLES and RUNS == 1:  # noqa: SIM102
        if tl.max(start) + RUN > width:  # few runs of a long row do, so they alone pay for it
            below = _row_terms(
                inputs, saved, scales, row + 1, more, start - width, classes, ignore_index
            )
            column -= tl.where(above, 0, width)
            second = _grads(inputs, operands, below, (at, inside, column, lane), classes, CODE)
            grads = tl.where(above, grads, second)
    store(logits_grad + at, tl.where(column < classes, grads, 0.0) if PADDED else grads, inside)
    if STRADDLES and not PADDED:  # noqa: SIM102
        if tl.program_id(0) == 0:  # the last few elements, which fill no vector
            back = tl.arange(0, VECTOR)[None, :] + 1
            last = tl.zeros([1, 1], tl.int64) + positions - 1
            final = _row_terms(inputs, saved, scales, last, last >= 0, 0, classes, ignore_index)
            end, left = size - back, back <= size % VECTOR
            rest = _grads(
                inputs, operands, final, (end, left, width - back, width - back), classes, CODE
            )
            store(logits_grad + end, rest, left)


@triton.jit(do_not_specialize=SIZES)
def strided_logit_grads(
    inputs: Inputs,
    operands: tl.tuple,
    saved: Saved,
    logits_grad: tl.tensor,
    classes: tl.tensor,
    class_stride: tl.tensor,
    ignore_index: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    UNIT: tl.constexpr,
    CODE: tl.constexpr,
) -> None:
    """ROWS positions by SPAN classes, BLOCK of those at a time. UNIT divides `class_stride`."""
    class_stride = class_stride // UNIT * UNIT
    program, spans = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(classes, SPAN)
    row, present, first, lines = locate(program // spans, 0, classes, 1, class_stride, ROWS)
    terms = _row_terms(
        inputs, saved, _scales(inputs, saved), row, present, 0, classes, ignore_index
    )
    begin = program % spans * SPAN
    for start in range(begin, tl.minimum(begin + SPAN, classes), BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        at, inside = first + offsets(lines, column, class_stride), present & (column < classes)
        grads = _grads(inputs, operands, terms, (at, inside, column, column), classes, CODE)
        store(logits_grad + at, grads, inside)
