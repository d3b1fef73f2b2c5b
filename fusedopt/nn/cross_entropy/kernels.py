"""The forward kernels of cross-entropy.

The loss is that of `x = prologue(logits)`, for any traced elementwise function. A row's target is a
distribution over the classes, times the class weights: a dense part (label smoothing and
probabilities) and up to two labels. The loss is `-sum(target * log(softmax(x)))`, plus the z-loss.

1. `row_losses` reads each row once, in lanes that each run an online softmax: a lane keeps its
   largest `x` so far, `top`, and sums `exp(x - top)` and `dense * (x - top)`, correcting both
   whenever `top` rises. The lanes are merged at the end, so the loop has no exchange of values.
2. A row that starts anywhere is read in aligned vectors all the same, and its neighbours' classes
   are masked out. Only the tensor's last few elements, which fill no vector, are read one by one.
3. For backward it keeps `top` and 1 over the sum. One log-sum-exp in their place would lose digits.
4. `reduce_losses` adds the tiles' losses in a fixed order, for a sum or a mean.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import LOG2_E, load, store
from fusedopt.nn.cross_entropy.elements import (
    LOWEST,
    Inputs,
    check_labels,
    dense_part,
    outranks,
    read_labels,
    shares_of,
    transform,
)

# Each may follow the batch or a length: a contrastive loss has as many classes as samples.
SIZES = ["positions", "classes", "width", "position_stride", "class_stride", "ignore_index"]


class Results(NamedTuple):
    """What `row_losses` writes, where it is not None."""

    statistics: tl.tensor  # for each row: `top`, and 1 over the sum of exponentials
    masses: tl.tensor  # for each row: the dense part's sum, unless that is just the smoothing
    losses: tl.tensor  # for each row
    partials: tl.tensor  # for each tile and label: the sums of the losses and of the weights
    hits: tl.tensor  # for each row: whether its label is its argmax


@triton.jit
def locate(
    tile: tl.tensor,
    positions: tl.tensor,
    classes: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, which of them exist, its offset, and its rows' offsets from that.

    Logits are `[samples, positions, classes]`. A `class_stride` of None says that it is 1.
    """
    line = tl.arange(0, ROWS)[:, None]
    if class_stride is None:
        top = tile.to(tl.int64) * ROWS
        first, present = (
            top * position_stride,
            line < tl.minimum(positions - top, ROWS).to(tl.int32),
        )
    else:  # `class_stride` is then the number of positions, and its divisibility is known
        tiles = tl.cdiv(class_stride, ROWS)
        sample, start = (tile // tiles).to(tl.int64), tile % tiles * ROWS
        top, first = sample * class_stride + start, sample * class_stride * classes + start
        present = start + line < class_stride
    return top + line, present, first, line * position_stride


@triton.jit
def offsets(lines: tl.tensor, column: tl.tensor, class_stride: tl.tensor) -> tl.tensor:
    if class_stride is not None:
        column = column.to(tl.int64) * class_stride
    return lines + column


@triton.jit
def _raised(sums: tl.tuple, higher: tl.tensor) -> tl.tuple:
    """The same sums, relative to a higher `top`."""
    top, exps, dots, masses, beaten = sums
    drop = tl.maximum(top - higher, LOWEST)
    return higher, exps * tl.exp2(drop * LOG2_E), dots + masses * drop, masses, beaten


@triton.jit
def _absorb(
    sums: tl.tuple,
    inputs: Inputs,
    operands: tl.tuple,
    place: tl.tuple,
    classes: tl.tensor,
    label: tl.tensor,
    picked: tl.tensor,
    CODE: tl.constexpr,
) -> tl.tuple:
    """Add `[rows, lanes, vector]` logits to `[rows, lanes]` sums. Unused ones are compiled out."""
    at, column, readable, valid, count = place
    x = transform(load(inputs.logits + at, readable), operands, CODE)
    x = tl.where(valid, x, float("-inf"))
    top, exps, dots, masses, beaten = _raised(sums, tl.maximum(sums[0], tl.max(x, 2)))
    if inputs.labels is not None:
        ahead = outranks(x, picked[:, :, None], valid & (column < label[:, :, None]))
        beaten |= tl.max(ahead.to(tl.int32), 2)
    x -= top[:, :, None]
    exps += tl.sum(tl.exp2(x * LOG2_E), 2)
    if inputs.soft is None and inputs.weight is None:
        # Plain smoothing is the same for every class, so it multiplies last.
        dots, masses = dots + tl.sum(tl.where(valid, x, 0.0), 2), masses + count
    else:
        dense = dense_part(inputs, at, readable, column, valid, classes)
        dots += tl.sum(tl.where(valid, dense * x, 0.0), 2)
        masses += tl.sum(tl.where(valid, dense, 0.0), 2)
    return top, exps, dots, masses, beaten


@triton.jit
def _merged(sums: tl.tuple) -> tl.tuple:
    """The sums of all of a row's lanes."""
    top, exps, dots, masses, beaten = _raised(sums, tl.max(sums[0], 1, keep_dims=True))
    return (
        top,
        tl.sum(exps, 1, keep_dims=True),
        tl.sum(dots, 1, keep_dims=True),
        tl.sum(masses, 1, keep_dims=True),
        tl.max(beaten, 1, keep_dims=True),
    )


@triton.jit
def _picked(
    inputs: Inputs, operands: tl.tuple, at: tl.tensor, counts: tl.tensor, CODE: tl.constexpr
) -> tl.tensor:
    return transform(load(inputs.logits + at, counts), operands, CODE)


@triton.jit(do_not_specialize=SIZES, debug=True)
def row_losses(
    inputs: Inputs,
    operands: tl.tuple,
    results: Results,
    positions: tl.tensor,
    classes: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    ignore_index: tl.tensor,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    UNIT: tl.constexpr,
    CODE: tl.constexpr,
) -> None:
    """ROWS rows, each by LANES lanes that read VECTOR classes at a time.

    Rows that are no whole vectors are read from a multiple of ALIGNMENT. For others it is None.
    UNIT divides the dimension that lies last.
    """
    if class_stride is None:
        classes, position_stride = classes // UNIT * UNIT, position_stride // UNIT * UNIT
    else:
        class_stride, position_stride = class_stride // UNIT * UNIT, 1
    tile = tl.program_id(0)
    row, present, first, lines = locate(
        tile, positions, classes, position_stride, class_stride, ROWS
    )
    label, counts, class_weight, picked = 0, present, present.to(tl.float32), 0.0
    if inputs.labels is not None:
        label, counts, class_weight = read_labels(
            inputs.labels, inputs.weight, row, present, classes, ignore_index
        )
        picked = _picked(
            inputs, operands, first + offsets(lines, label, class_stride), counts, CODE
        )

    # A row's window starts `head` elements before it, and has `length` classes in whole vectors.
    base, windows, head, length, reach, span = first, lines, 0, classes, classes, classes
    if ALIGNMENT is not None:
        base = first // ALIGNMENT * ALIGNMENT
        starts = (first - base).to(tl.int32) + lines
        windows, head = starts // ALIGNMENT * ALIGNMENT, starts % ALIGNMENT
        vectors = tl.minimum((positions.to(tl.int64) * position_stride - base) // VECTOR, 2**27)
        length = tl.where(present, tl.minimum(classes, vectors.to(tl.int32) * VECTOR - starts), 0)
        reach = (head + length + VECTOR - 1) // VECTOR * VECTOR
        span = tl.max(reach)
        certain = 0 if tile == tl.num_programs(0) - 1 else classes  # a length that all rows have
    zero, zeros = tl.zeros([ROWS, 1], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
    sums = zeros + LOWEST, zeros, zeros, zeros, zeros.to(tl.int32)
    within = tl.arange(0, VECTOR)[None, None, :]
    for start in range(0, span, LANES * VECTOR):
        lane = start + tl.arange(0, LANES)[None, :] * VECTOR
        low, high = head - lane, head + length - lane  # of the classes within each vector
        at = base + offsets(windows[:, :, None], lane[:, :, None] + within, class_stride)
        column = within - low[:, :, None]
        if ALIGNMENT is not None:
            valid = column.to(tl.uint32) < length[:, :, None].to(tl.uint32)  # and not negative
            readable = (present & (lane < reach))[:, :, None]
        else:
            valid = column < classes
            readable = present[:, :, None] & valid
        count = tl.maximum(tl.minimum(high, VECTOR) - tl.maximum(low, 0), 0)
        # Most of a row has none of its neighbours' classes, and the masks are a third of the work.
        if ALIGNMENT is not None and (start >= ALIGNMENT) & (start + LANES * VECTOR <= certain):
            every = tl.full([1, 1, 1], True, tl.int1)
            inner = at, column, every, every, VECTOR
            sums = _absorb(sums, inputs, operands, inner, classes, label, picked, CODE)
        else:
            place = at, column, readable, valid, count
            sums = _absorb(sums, inputs, operands, place, classes, label, picked, CODE)
    totals = _merged(sums)
    if ALIGNMENT is not None:
        left_over = (positions.to(tl.int64) * position_stride % VECTOR).to(tl.int32)
        for step in range(left_over if tile == tl.num_programs(0) - 1 else 0):
            last, left = length + step, present & (length + step < classes)
            one = left[:, :, None]
            lone = (first + lines + last)[:, :, None], last[:, :, None], one, one, left.to(tl.int32)
            totals = _absorb(totals, inputs, operands, lone, classes, label, picked, CODE)
    top, exp_sum, dot, mass, missed = totals
    log_sum = tl.log(exp_sum)
    if inputs.smoothing is not None and inputs.soft is None and inputs.weight is None:
        dot, mass = dot * (inputs.smoothing / classes), zero + inputs.smoothing
    if results.statistics is not None:
        tl.store(results.statistics + 2 * row, top, present)
        tl.store(results.statistics + 2 * row + 1, 1 / exp_sum, present)
    if results.masses is not None:
        tl.store(results.masses + row, mass, present)
    if results.hits is not None:
        tl.store(results.hits + row, (counts & (missed == 0)).to(tl.float32), present)

    LABELS: tl.constexpr = 1 if inputs.mix_labels is None else 2
    mixed, shares = zero, shares_of(inputs.share_tensor, inputs.share)
    for which in tl.static_range(LABELS):
        loss = zero
        if which == 1:
            label, counts, class_weight = read_labels(
                inputs.mix_labels, inputs.weight, row, present, classes, ignore_index
            )
            second = first + offsets(lines, label, class_stride)
            picked = _picked(inputs, operands, second, counts, CODE)
        if inputs.labels is not None:
            loss = class_weight * (top - picked + log_sum)
            if inputs.smoothing is not None:
                loss *= 1 - inputs.smoothing
            these = inputs.labels if which == 0 else inputs.mix_labels
            check_labels(these, row, present, classes, ignore_index)
        if inputs.soft is not None or inputs.smoothing is not None:
            loss += mass * log_sum - dot
        if inputs.z_loss is not None:
            loss += class_weight * inputs.z_loss * (top + log_sum) * (top + log_sum)
        loss = tl.where(counts, loss, 0.0)
        if results.partials is not None:
            mine = results.partials + 2 * (LABELS * tile.to(tl.int64) + which)
            tl.store(mine, tl.sum(loss))
            tl.store(mine + 1, tl.sum(class_weight))
        mixed += loss * shares[which]
    if results.losses is not None:
        store(results.losses + row, mixed, present)


@triton.jit(do_not_specialize=["count"])
def reduce_losses(
    partials: tl.tensor,
    share_tensor: tl.tensor,
    loss: tl.tensor,
    divisors: tl.tensor,
    share: tl.tensor,
    count: tl.tensor,
    LABELS: tl.constexpr,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program that adds the tiles' partial sums in a fixed order."""
    result, shares = 0.0, shares_of(share_tensor, share)
    for which in tl.static_range(LABELS):
        sums = tl.zeros([BLOCK, 2], tl.float32)
        for start in range(0, count, BLOCK):
            tile = start + tl.arange(0, BLOCK)[:, None]
            mine = partials + 2 * (LABELS * tile.to(tl.int64) + which)
            sums += tl.load(mine + tl.arange(0, 2)[None, :], tile < count, 0.0)
        total, weight = tl.split(tl.sum(sums, 0))
        if MEAN:
            total = tl.div_rn(total, weight)
            if divisors is not None:
                tl.store(divisors + which, weight)
        result += total * shares[which]
    store(loss, result, None)
