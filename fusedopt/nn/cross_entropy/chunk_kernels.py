"""Kernels of the linear loss, which turn a chunk of logits into gradients in one pass.

A row's gradient is `(exps - sum(exps) * one_hot) / sum(exps)`, where `exps = exp(x - shift)` for
any shift. The division can wait: the matrix products that follow take it as a factor of each row of
their small operand. So nothing needs the sum before the row has been written.

1. `relative_grads` takes the largest `x` of a row's first block as the shift, and overwrites the
   logits with `exps`, times the prologue's slope. bf16 has fp32's range, so large ones fit.
2. If a later block lies too far above the shift, it takes a new one and scales what it has written.
3. With the sum known, it corrects the label's element, and writes the row's loss and factor.
"""

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import LOG2_E, load, store
from fusedopt.nn.cross_entropy.elements import (
    LOWEST,
    Inputs,
    check_labels,
    outranks,
    read_labels,
    transform,
    transform_grad,
)

# How far `x` may lie above the shift. `exps` then stay under 2^32, which leaves the products and
# the factors over half of the exponent's range.
HEADROOM = tl.constexpr(22.0)


@triton.jit(do_not_specialize=["ignore_index"], debug=True)
def relative_grads(
    inputs: Inputs,
    operands: tl.tuple,
    upstream: tl.tensor,
    losses: tl.tensor,
    factors: tl.tensor,
    hits: tl.tensor,
    classes: tl.tensor,
    width: tl.tensor,
    ignore_index: tl.tensor,
    BLOCK: tl.constexpr,
    CODE: tl.constexpr,
) -> None:
    """One row of `width` elements. Its padding gets zeros."""
    row = tl.program_id(0).to(tl.int64)
    logits, present = inputs.logits + row * width, row >= 0
    label, counts, class_weight = read_labels(
        inputs.labels, inputs.weight, row, present, classes, ignore_index
    )
    picked_logit = load(logits + label, counts)
    picked = transform(picked_logit, operands, CODE)
    tl.debug_barrier()  # another thread is about to overwrite it
    top, shift = tl.full([], LOWEST, tl.float32), tl.full([], LOWEST, tl.float32)
    sums, beaten = tl.zeros([BLOCK // 8], tl.float32), tl.zeros([BLOCK // 8], tl.int32)
    lanes = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    for start in range(0, width, BLOCK):
        column = start + lanes
        raw = load(logits + column, column < width)
        x = tl.where(column < classes, transform(raw, operands, CODE), float("-inf"))
        beaten |= tl.max(outranks(x, picked, column < label).to(tl.int32), 1)
        top = tl.maximum(top, tl.max(tl.max(x, 1), 0))
        if top - shift > HEADROOM:
            lower = tl.exp2((shift - top) * LOG2_E)
            shift, sums = top, sums * lower
            tl.debug_barrier()
            for earlier in range(0, start, BLOCK):
                written = logits + earlier + lanes
                store(written, load(written, None) * lower, None)
        exps = tl.exp2((x - shift) * LOG2_E)
        sums += tl.sum(exps, 1)
        if CODE is not None:
            exps = tl.where(column < classes, transform_grad(exps, raw, operands, CODE), 0.0)
        store(logits + column, exps, column < width)
    exp_sum = tl.sum(sums, 0)
    # As a ratio to the largest term, because `log(exp_sum) + shift` would cancel.
    log_sum = tl.log(tl.div_rn(exp_sum, tl.exp2((top - shift) * LOG2_E)))
    loss, mass = top - picked + log_sum, 1.0  # `mass` multiplies the softmax in the gradient
    if inputs.z_loss is not None:
        loss += inputs.z_loss * (top + log_sum) * (top + log_sum)
        mass += 2 * inputs.z_loss * (top + log_sum)
        mass = tl.where(mass == 0, 2.0**-24, mass)  # off by one rounding, and safe to divide by
        exp_sum = tl.div_rn(exp_sum, mass)
    tl.debug_barrier()  # the label's element has been written once
    at_label = tl.exp2((picked - shift) * LOG2_E) - exp_sum
    store(logits + label, transform_grad(at_label, picked_logit, operands, CODE), counts)
    tl.store(losses + row, tl.where(counts, class_weight * loss, 0.0))
    tl.store(factors + row, tl.div_rn(tl.load(upstream + row) * class_weight, exp_sum))
    if hits is not None:
        tl.store(hits + row, (counts & (tl.max(beaten, 0) == 0)).to(tl.float32))
    check_labels(inputs.labels, row, present, classes, ignore_index)


@triton.jit
def rescale(values: tl.tensor, factor: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Multiply in place. It has few programs, which loop, so that a factor of 1 costs no time."""
    scale = load(factor, None)
    if scale != 1:
        first = tl.program_id(0).to(tl.int64) * BLOCK
        for start in range(first, count, tl.num_programs(0) * BLOCK):
            at = start + tl.arange(0, BLOCK)
            store(values + at, load(values + at, at < count) * scale, at < count)
