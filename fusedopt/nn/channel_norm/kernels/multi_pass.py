"""The kernels that loop over a tensor of any size: sums, and after a merge, an elementwise pass.

The programs of a sum take turns along their lanes, so together they sweep the memory from start to
end. The pass then runs from end to start, and finds the first of its input still in L2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.elements import (
    Affine,
    Epilogue,
    EpilogueInputs,
    Norm,
    centre,
    norm_grad,
    pack_signs,
    saved_affine,
    write_input_grad,
    write_output,
)
from fusedopt.nn.channel_norm.kernels.lanes import (
    Piece,
    Sizes,
    edges,
    interior,
    lane_sum,
    multi_pass_lanes,
    partial_index,
    step_count,
    strided_count,
)
from fusedopt.nn.channel_norm.kernels.merge import moments_around
from fusedopt.nn.core.numerics import load, store

_VARYING = [*Sizes._fields, "splits", "steps"]


class Snapshot(NamedTuple):
    """Where to copy running statistics, which may change before backward. Both may be None."""

    means: tl.tensor
    variances: tl.tensor


class Gradients(NamedTuple):
    """The tensors of one backward sweep. Each is None where that sweep has no use for it."""

    partials: tl.tensor  # written: each lane's sums of the gradient, and of it times normed x
    means: tl.tensor  # read: what `merge_grads` made of those sums, two for each statistic
    x: tl.tensor
    residual: tl.tensor


@triton.jit(do_not_specialize=_VARYING)
def partial_moments(
    x: tl.tensor,
    partials: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """The count, mean and sum of squared deviations of this program's share of each lane."""
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    lanes, split = multi_pass_lanes(tl.program_id(0), splits, sizes, TILE)
    piece = interior(lanes, split, TILE)
    total, count = (
        lane_sum(load(x + piece.offset, piece.mask), TILE),
        step_count(lanes, split, TILE),
    )
    if TILE.ragged:
        ends = edges(lanes, split, TILE)
        end_values, end_count = (
            load(x + ends.offset, ends.mask),
            lane_sum(ends.mask.to(tl.float32), TILE),
        )
        total += lane_sum(end_values, TILE)
        count += end_count
    shift = total / tl.maximum(count, 1.0)

    deviations = tl.zeros(piece.offset.shape, tl.float32)
    squares = tl.zeros(piece.offset.shape, tl.float32)
    for step in tl.range(0, steps, num_stages=3):
        current = interior(lanes, split + step * splits, TILE)
        deviation = tl.where(current.mask, load(x + current.offset, current.mask) - shift, 0.0)
        deviations += deviation
        squares += deviation * deviation
    deviation_sum, square_sum = lane_sum(deviations, TILE), lane_sum(squares, TILE)
    count = strided_count(lanes, split, splits, TILE)
    if TILE.ragged:
        end_deviations = tl.where(ends.mask, end_values - shift, 0.0)
        deviation_sum += lane_sum(end_deviations, TILE)
        square_sum += lane_sum(end_deviations * end_deviations, TILE)
        count += end_count

    mean, variance = moments_around(shift, deviation_sum, square_sum, 1 / tl.maximum(count, 1.0))
    at = partials + 3 * partial_index(lanes, split, splits, sizes, TILE)
    tl.store(at, count, lanes.live)
    tl.store(at + 1, mean, lanes.live)
    tl.store(at + 2, variance * count, lanes.live)


@triton.jit(do_not_specialize=[*_VARYING, "threshold"])
def normalize(
    x: tl.tensor,
    y: tl.tensor,
    norm: Norm,
    snapshot: Snapshot,
    epilogue_inputs: EpilogueInputs,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the output, from statistics that are already known."""
    kept_means, kept_variances = snapshot
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    weights, biases, means, variances, eps = norm
    residual, signs, seed, keep_scale = epilogue_inputs
    epilogue = Epilogue(residual, signs, seed, threshold, keep_scale)
    lanes, split = multi_pass_lanes(tl.num_programs(0) - 1 - tl.program_id(0), splits, sizes, TILE)
    affine = saved_affine(means, variances, weights, biases, eps, lanes)
    for step in range(steps):
        piece = interior(lanes, split * steps + step, TILE)
        write_output(
            y, load(x + piece.offset, piece.mask), piece, affine, epilogue, ACTIVATION, FINE
        )
    if TILE.ragged:
        ends = edges(lanes, split, TILE)
        write_output(y, load(x + ends.offset, ends.mask), ends, affine, epilogue, ACTIVATION, FINE)
    if kept_means is not None:
        # One sum, since Triton 3.9's interpreter cannot combine a scalar condition with a mask.
        first = lanes.live & (tl.zeros_like(lanes.channel) + split + lanes.sample + lanes.copy == 0)
        tl.store(kept_means + lanes.statistic, affine.mean, first)
        tl.store(kept_variances + lanes.statistic, load(variances + lanes.statistic, first), first)


@triton.jit(do_not_specialize=["vectors", "remainder"])
def signs_of_output(
    y: tl.tensor,
    signs: tl.tensor,
    vectors: tl.tensor,
    remainder: tl.tensor,
    ACTIVATION: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:
    """Write the signs where lanes are ragged, as two programs of `normalize` may share a byte."""
    first = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * VECTORS
    vector, element = tl.arange(0, VECTORS)[None, :], tl.arange(0, 8 * VECTORS)[None, :]
    left = tl.minimum(vectors - first, VECTORS).to(tl.int32)
    whole = load(y + first * 8 + element, element // 8 < left)
    tl.store(signs + first + vector, pack_signs(whole, ACTIVATION), vector < left)
    if (tl.program_id(0) == 0) & (remainder > 0):
        last, eight = tl.zeros([1, 1], tl.int64) + vectors, tl.arange(0, 8)[None, :]
        rest = load(y + last * 8 + eight, eight < remainder)
        tl.store(signs + last, pack_signs(rest, ACTIVATION))


@triton.jit
def _piece_backward(
    y_grad: tl.tensor,
    x: tl.tensor,
    x_grad: tl.tensor,
    residual_grad: tl.tensor,
    piece: Piece,
    affine: Affine,
    epilogue: Epilogue,
    grad_means: tl.tuple,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write the gradients that are asked for, and give the terms of the two sums."""
    centred = centre(load(x + piece.offset, piece.mask), piece, affine)
    grad = norm_grad(
        load(y_grad + piece.offset, piece.mask), centred, piece, affine, epilogue, ACTIVATION, FINE
    )
    if residual_grad is not None:
        store(residual_grad + piece.offset, grad, piece.mask)
    if x_grad is not None:
        direct = grad * affine.scale
        if grad_means is None:  # the statistics are constants
            store(x_grad + piece.offset, direct, piece.mask)
        else:
            write_input_grad(x_grad, direct, centred, piece, affine, grad_means[0], grad_means[1])
    return grad, grad * centred


@triton.jit(do_not_specialize=[*_VARYING, "threshold"])
def backward_sweep(
    y_grad: tl.tensor,
    x: tl.tensor,
    norm: Norm,
    gradients: Gradients,
    epilogue_inputs: EpilogueInputs,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Either sum into `partials` or write the gradients. With running statistics, do both."""
    partials, grad_means, x_grad, residual_grad = gradients
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    weights, biases, means, variances, eps = norm
    residual, signs, seed, keep_scale = epilogue_inputs
    epilogue = Epilogue(residual, signs, seed, threshold, keep_scale)
    SUMS: tl.constexpr = partials is not None
    program = tl.program_id(0) if SUMS else tl.num_programs(0) - 1 - tl.program_id(0)
    lanes, split = multi_pass_lanes(program, splits, sizes, TILE)
    affine = saved_affine(means, variances, weights, biases, eps, lanes)
    pair = None
    if grad_means is not None:
        at = grad_means + 2 * lanes.statistic
        pair = load(at, lanes.live), load(at + 1, lanes.live)

    grads = tl.zeros(interior(lanes, split, TILE).offset.shape, tl.float32)
    products = tl.zeros_like(grads)
    for step in tl.range(0, steps, num_stages=3 if SUMS else 1):
        piece = interior(lanes, split + step * splits if SUMS else split * steps + step, TILE)
        grad, product = _piece_backward(
            y_grad, x, x_grad, residual_grad, piece, affine, epilogue, pair, ACTIVATION, FINE
        )
        grads += grad
        products += product
    grad_sum, product_sum = lane_sum(grads, TILE), lane_sum(products, TILE)
    if TILE.ragged:
        ends = edges(lanes, split, TILE)
        end_grad, end_product = _piece_backward(
            y_grad, x, x_grad, residual_grad, ends, affine, epilogue, pair, ACTIVATION, FINE
        )
        grad_sum += lane_sum(end_grad, TILE)
        product_sum += lane_sum(end_product, TILE)
    if SUMS:
        part = partials + 2 * partial_index(lanes, split, splits, sizes, TILE)
        tl.store(part, grad_sum, lanes.live)
        tl.store(part + 1, product_sum * affine.rstd, lanes.live)
