"""Cross-entropy kernels.

A row's target is a distribution over the classes, times the class weights. It has a dense part
(label smoothing and probability targets) and up to two labels. With `p = softmax(x)`, the loss is
`-sum(target * log(p))` and its gradient is `p * sum(target) - target`.

1. `row_losses` reads each row once, with an online softmax: it keeps the largest logit so far,
   `top`, and sums `exp(x - top)` and `dense * (x - top)`, correcting both whenever `top` rises.
2. It keeps three `statistics` a row: `top`, the log of the sum of exponentials, and the sum of the
   dense part. The first two stay apart because their sum would lose digits.
3. `reduce_losses` adds the tiles' losses in a fixed order, for a sum or a mean.
4. `logit_grads` recomputes `p` from the statistics, and writes the gradient in one pass.

Logits are `[samples, positions, classes]` with strides. A tile is ROWS positions by BLOCK classes.
With PEEL, a tile is one row that starts anywhere: its aligned interior gets 16-byte accesses, and
the few classes before and after that get a tile of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import INTERPRETED, LOG2_E, load, store

LOWEST = tl.constexpr(-3.4028234663852886e38)  # finite, so that `-inf - top` is no NaN


class Inputs(NamedTuple):
    """What both directions read. A pointer is None where its part is absent."""

    logits: tl.tensor
    soft: tl.tensor  # a target of probabilities
    labels: tl.tensor  # or a target of classes
    mix_labels: tl.tensor  # the second label of Mixup or CutMix
    weight: tl.tensor  # for each class
    share_tensor: tl.tensor  # the first label's share of the loss; if None, the number `share`


class Saved(NamedTuple):
    """What forward leaves for `logit_grads`."""

    statistics: tl.tensor
    divisors: tl.tensor  # of a mean: the total weight of each label


@triton.jit
def _locate(
    tile: tl.tensor,
    positions: tl.tensor,
    classes: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows, which of them exist, its offset, and its rows' offsets from that."""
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
def _offsets(lines: tl.tensor, column: tl.tensor, class_stride: tl.tensor) -> tl.tensor:
    if class_stride is not None:
        column = column.to(tl.int64) * class_stride
    return lines + column


@triton.jit
def _interior(
    first: tl.tensor, classes: tl.tensor, PEEL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The offset, first class and length of the part of a row that is read in blocks."""
    head = 0
    if PEEL:
        head = (-first & 7).to(tl.int32)
        first = (first + 7) // 8 * 8
        classes = (classes - head) // 8 * 8
    return first, head, classes


@triton.jit
def _edges(head: tl.tensor, length: tl.tensor, classes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The classes on either side of the interior, and which of those exist."""
    lane = tl.arange(0, 16)[None, :]
    column = tl.where(lane < 8, lane, head + length + lane - 8)
    return column, tl.where(lane < 8, lane < head, column < classes)


@triton.jit
def _dense_part(
    soft: tl.tensor,
    weight: tl.tensor,
    at: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    classes: tl.tensor,
    smoothing: tl.tensor,
) -> tl.tensor:
    part = tl.full([1, 1], 1.0, tl.float32) * smoothing / classes
    if soft is not None:
        part += load(soft + at, inside) * (1 - smoothing)
    if weight is not None:
        part *= load(weight + column, column < classes)
    return part


@triton.jit
def _label(
    labels: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's class, whether it counts, and its weight. A class out of range is never read."""
    label = tl.load(labels + row, present, 0)
    counts, in_range = present & (label != ignore_index), (label >= 0) & (label < classes)
    if INTERPRETED:  # the interpreter skips device assertions
        assert tl.sum((counts & ~in_range).to(tl.int32)) == 0, "a target is out of range"
    else:
        tl.device_assert(in_range | ~counts, "a target is out of range")
    counts &= in_range
    label = tl.where(counts, label, -1).to(tl.int32)
    class_weight = counts.to(tl.float32)
    if weight is not None:
        class_weight = load(weight + label, counts)
    return label, counts, class_weight


@triton.jit
def _share(share_tensor: tl.tensor, share: tl.tensor) -> tl.tensor:
    if share_tensor is not None:
        share = tl.load(share_tensor).to(tl.float32)
    return share


@triton.jit(do_not_specialize=["positions", "ignore_index"], debug=True)
def row_losses(
    inputs: Inputs,
    statistics: tl.tensor,
    losses: tl.tensor,
    partials: tl.tensor,
    share: tl.tensor,
    positions: tl.tensor,
    classes: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    DENSE: tl.constexpr,
    PEEL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each row's loss, or the tile's `partials`: each label's summed loss and weight."""
    logits, soft, labels, mix_labels, weight, share_tensor = inputs
    tile = tl.program_id(0)
    row, present, first, lines = _locate(
        tile, positions, classes, position_stride, class_stride, ROWS
    )
    interior, head, length = _interior(first, classes, PEEL)
    # Sums over the classes, lane by lane, of exp(x - top), dense * (x - top) and dense. Plain
    # smoothing is the same for every class, so it needs no sum of its own and multiplies last.
    UNIFORM: tl.constexpr = soft is None and weight is None
    top, dot = tl.full([ROWS, 1], LOWEST, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    exps = tl.zeros([ROWS, BLOCK], tl.float32)
    dots, masses = tl.zeros_like(exps), tl.zeros_like(exps)
    for start in range(0, length, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        at, inside = interior + _offsets(lines, column, class_stride), present & (column < length)
        x = tl.where(column < length, load(logits + at, inside), float("-inf"))
        higher = tl.maximum(top, tl.max(x, 1, keep_dims=True))
        x, drop, top = x - higher, tl.maximum(top - higher, LOWEST), higher
        exps = exps * tl.exp2(drop * LOG2_E) + tl.exp2(x * LOG2_E)
        if DENSE and UNIFORM:
            dots += tl.where(column < length, x, 0.0)
            dot += drop * start
        elif DENSE:
            dense = _dense_part(soft, weight, at, head + column, inside, classes, smoothing)
            dots += masses * drop + tl.where(inside, dense * x, 0.0)
            masses += tl.where(inside, dense, 0.0)
    exp_sum = tl.sum(exps, 1, keep_dims=True)
    dot += tl.sum(dots, 1, keep_dims=True)
    if UNIFORM:
        dot, mass = dot * (smoothing / classes), tl.zeros_like(dot) + length * (smoothing / classes)
    else:
        mass = tl.sum(masses, 1, keep_dims=True)
    if PEEL:
        edge, on_edge = _edges(head, length, classes)
        x = tl.where(on_edge, load(logits + first + edge, on_edge), float("-inf"))
        higher = tl.maximum(top, tl.max(x, 1, keep_dims=True))
        x, drop, top = x - higher, tl.maximum(top - higher, LOWEST), higher
        exp_sum = exp_sum * tl.exp2(drop * LOG2_E) + tl.sum(tl.exp2(x * LOG2_E), 1, keep_dims=True)
        if DENSE:
            part = _dense_part(soft, weight, first + edge, edge, on_edge, classes, smoothing)
            dot += mass * drop + tl.sum(tl.where(on_edge, part * x, 0.0), 1, keep_dims=True)
            mass += tl.sum(tl.where(on_edge, part, 0.0), 1, keep_dims=True)
    log_sum = tl.log(exp_sum)
    if statistics is not None:
        tl.store(statistics + 3 * row, top, present)
        tl.store(statistics + 3 * row + 1, log_sum, present)
        tl.store(statistics + 3 * row + 2, mass, present)

    mixed = tl.zeros([ROWS, 1], tl.float32)
    for which in tl.static_range(1 if mix_labels is None else 2):
        loss, counts, class_weight = tl.zeros_like(mixed), present, present.to(tl.float32)
        if labels is not None:
            these = labels if which == 0 else mix_labels
            label, counts, class_weight = _label(these, weight, row, present, classes, ignore_index)
            picked = load(logits + first + _offsets(lines, label, class_stride), counts)
            loss = (1 - smoothing) * class_weight * (top - picked + log_sum)
        if DENSE:
            loss += mass * log_sum - dot
        loss = tl.where(counts, loss, 0.0)
        if partials is not None:
            tl.store(partials + 4 * tile.to(tl.int64) + 2 * which, tl.sum(loss))
            tl.store(partials + 4 * tile.to(tl.int64) + 2 * which + 1, tl.sum(class_weight))
        first_share = _share(share_tensor, share)
        mixed += loss * (first_share if which == 0 else 1 - first_share)
    if losses is not None:
        store(losses + row, mixed, present)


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
    result, first_share = 0.0, _share(share_tensor, share)
    for which in tl.static_range(LABELS):
        sums, weights = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, count, BLOCK):
            tile = start + tl.arange(0, BLOCK)
            mine = partials + 4 * tile.to(tl.int64) + 2 * which
            sums += tl.load(mine, tile < count, 0.0)
            weights += tl.load(mine + 1, tile < count, 0.0)
        total = tl.sum(sums)
        if MEAN:
            total = tl.div_rn(total, tl.sum(weights))
            if divisors is not None:
                tl.store(divisors + which, tl.sum(weights))
        result += total * (first_share if which == 0 else 1 - first_share)
    store(loss, result, None)


@triton.jit
def _store_grads(
    logits: tl.tensor,
    soft: tl.tensor,
    weight: tl.tensor,
    logits_grad: tl.tensor,
    at: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    terms: tl.tuple,
    classes: tl.tensor,
    smoothing: tl.tensor,
    DENSE: tl.constexpr,
    MIXED: tl.constexpr,
) -> None:
    top, log_sum, mass, dense_factor, label, factor, mix_label, mix_factor = terms
    p = tl.exp2((load(logits + at, inside) - top - log_sum) * LOG2_E)
    # Subtract before scaling, so that a probability of 1 for the right class gives exactly 0.
    grad = factor * tl.where(column == label, p - 1, p)
    if MIXED:
        grad += mix_factor * tl.where(column == mix_label, p - 1, p)
    if DENSE:
        dense = _dense_part(soft, weight, at, column, inside, classes, smoothing)
        grad += dense_factor * (p * mass - dense)
    store(logits_grad + at, grad, inside)


@triton.jit(do_not_specialize=["positions", "ignore_index"])
def logit_grads(
    inputs: Inputs,
    saved: Saved,
    upstream: tl.tensor,
    logits_grad: tl.tensor,
    share: tl.tensor,
    positions: tl.tensor,
    classes: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    ignore_index: tl.tensor,
    smoothing: tl.tensor,
    PER_ROW: tl.constexpr,
    DENSE: tl.constexpr,
    PEEL: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One tile of the gradient, which may overwrite the logits. `upstream` is applied in fp32."""
    logits, soft, labels, mix_labels, weight, share_tensor = inputs
    statistics, divisors = saved
    blocks = tl.cdiv(classes, BLOCK)
    # Last rows first: forward has just left them in cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, block = program // blocks, program % blocks
    row, present, first, lines = _locate(
        tile, positions, classes, position_stride, class_stride, ROWS
    )
    scale = load(upstream + (row if PER_ROW else row * 0), present)
    first_share = _share(share_tensor, share)
    first_scale, mix_scale = scale * first_share, scale * (1 - first_share)
    if divisors is not None:
        first_scale /= tl.load(divisors)
    dense_factor, zero = first_scale, tl.zeros([ROWS, 1], tl.float32)
    label, factor, mix_label, mix_factor = -1, zero, -1, zero
    if labels is not None:
        label, counts, factor = _label(labels, weight, row, present, classes, ignore_index)
        dense_factor = tl.where(counts, first_scale, 0.0)
        factor *= dense_factor * (1 - smoothing)
    if mix_labels is not None:
        if divisors is not None:
            mix_scale /= tl.load(divisors + 1)
        mix_label, counts, mix_factor = _label(
            mix_labels, weight, row, present, classes, ignore_index
        )
        mix_scale = tl.where(counts, mix_scale, 0.0)
        mix_factor *= mix_scale * (1 - smoothing)
        dense_factor += mix_scale
    mass = tl.load(statistics + 3 * row + 2, present, 0.0)
    top = tl.load(statistics + 3 * row, present, 0.0)
    log_sum = tl.load(statistics + 3 * row + 1, present, 0.0)

    terms = top, log_sum, mass, dense_factor, label, factor, mix_label, mix_factor
    interior, head, length = _interior(first, classes, PEEL)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    at, inside = interior + _offsets(lines, column, class_stride), present & (column < length)
    # fmt: off
    _store_grads(logits, soft, weight, logits_grad, at, head + column, inside, terms,
                 classes, smoothing, DENSE, mix_labels is not None)
    if PEEL:  # noqa: SIM102
        if block == 0:
            edge, on_edge = _edges(head, length, classes)
            _store_grads(logits, soft, weight, logits_grad, first + edge, edge, on_edge, terms,
                         classes, smoothing, DENSE, mix_labels is not None)
    # fmt: on
