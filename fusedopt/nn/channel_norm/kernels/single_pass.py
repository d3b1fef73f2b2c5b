"""The single-pass kernels: a program holds all the elements behind its statistics in registers.

It holds them as `TILE.blocks` interior pieces, followed by one of edges if the lanes are ragged.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.elements import (
    Epilogue,
    EpilogueInputs,
    Norm,
    centre,
    lane_affine,
    norm_grad,
    saved_affine,
    write_input_grad,
    write_output,
)
from fusedopt.nn.channel_norm.kernels.lanes import (
    Lanes,
    Piece,
    Sizes,
    edges,
    interior,
    lane_numbers,
    lane_sum,
    single_pass_lanes,
)
from fusedopt.nn.channel_norm.kernels.merge import Running, moments_around, rough_mean, track
from fusedopt.nn.core.numerics import load, store, widen

_VARYING = [*Sizes._fields, "threshold"]


class Gradients(NamedTuple):
    """What backward writes. Each is None where it is not wanted."""

    partials: tl.tensor  # [samples, channels, 2]: the parameters' gradients, for `merge_grads`
    weight: tl.tensor
    bias: tl.tensor
    x: tl.tensor
    residual: tl.tensor


@triton.jit
def _held(number: tl.constexpr, sizes: Sizes, tile: tl.constexpr) -> tuple[Lanes, Piece]:
    """One of the program's pieces, and its lanes. A ragged tile has one block."""
    lanes = single_pass_lanes(number % tile.blocks, sizes, tile)
    piece = interior(lanes, 0, tile) if number < tile.blocks else edges(lanes, 0, tile)
    return lanes, piece


@triton.jit
def _unit_sum(by_lane: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """For each lane, the sum over the lanes that share its statistic."""
    if tile.width == 1 and (tile.per_sample or not tile.planar):
        total = by_lane
    elif tile.units == 1:
        total = tl.sum(by_lane, 0 if tile.planar else 1, keep_dims=True)
    else:
        # Units lie along the axis that lane values leave free.
        LANES: tl.constexpr = 0 if tile.planar else 1
        member = lane_numbers(tile) // tile.width == tl.expand_dims(tl.arange(0, tile.units), LANES)
        by_unit = tl.sum(tl.where(member, by_lane, 0.0), LANES, keep_dims=True)
        total = tl.sum(tl.where(member, by_unit, 0.0), 1 - LANES, keep_dims=True)
    return total


@triton.jit
def _total(pieces: tl.tuple, tile: tl.constexpr) -> tl.tensor:
    """For each lane, the sum over its statistic. Blocks are added first, to reduce only once."""
    BLOCKS: tl.constexpr = tile.blocks
    blocks = pieces[0]
    for number in tl.static_range(1, BLOCKS):
        blocks += pieces[number]
    by_lane = lane_sum(blocks, tile)
    if tile.ragged:
        by_lane += lane_sum(pieces[1], tile)
    return _unit_sum(by_lane, tile)


@triton.jit
def _by_vector(terms: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    """Shorten a long sum within each thread, which frees the registers of its terms.

    Not for forward: there Triton 3.6 would give every thread a copy of the whole tile.
    """
    if tile.exact and tile.depth >= 256:
        terms = tl.sum(tl.reshape(terms, [tile.lanes, tile.depth, 8]), 2)
    return terms


@triton.jit
def _leads(lanes: Lanes, tile: tl.constexpr) -> tl.tensor:
    """Picks one lane of each statistic, to write what they share."""
    if tile.planar and not tile.per_sample:
        first = lane_numbers(tile) == 0
    else:
        first = lane_numbers(tile) % tile.width == 0
    return lanes.live & first


@triton.jit(do_not_specialize=_VARYING)
def single_pass_forward(
    x: tl.tensor,
    y: tl.tensor,
    norm: Norm,
    running: Running,
    per_element: tl.tensor,
    epilogue_inputs: EpilogueInputs,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    CUMULATIVE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Write the statistics and the output, and update a batch norm's buffers."""
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    weights, biases, means, variances, eps = norm
    residual, signs, seed, keep_scale = epilogue_inputs
    epilogue = Epilogue(residual, signs, seed, threshold, keep_scale)
    PIECES: tl.constexpr = TILE.blocks + TILE.ragged
    values: tl.tuple = ()
    for number in tl.static_range(PIECES):
        piece = _held(number, sizes, TILE)[1]
        values += (load(x + piece.offset, piece.mask),)
    rough = rough_mean(_total(values, TILE), per_element)
    deviations: tl.tuple = ()
    squares: tl.tuple = ()
    for number in tl.static_range(PIECES):
        deviation = tl.where(_held(number, sizes, TILE)[1].mask, values[number] - rough, 0.0)
        deviations += (deviation,)
        squares += (deviation * deviation,)
    sums = _total(deviations, TILE), _total(squares, TILE)
    mean, variance = moments_around(rough, sums[0], sums[1], per_element)

    for number in tl.static_range(PIECES):
        lanes, piece = _held(number, sizes, TILE)
        affine = lane_affine(mean, variance, weights, biases, eps, lanes)
        write_output(y, values[number], piece, affine, epilogue, ACTIVATION, FINE)

    lanes = single_pass_lanes(0, sizes, TILE)
    leads = _leads(lanes, TILE)
    tl.store(means + lanes.statistic, mean, leads)
    tl.store(variances + lanes.statistic, variance, leads)
    track(running, lanes.channel, mean, variance, leads, CUMULATIVE)


@triton.jit(do_not_specialize=_VARYING)
def single_pass_backward(
    y_grad: tl.tensor,
    x: tl.tensor,
    norm: Norm,
    gradients: Gradients,
    per_element: tl.tensor,
    epilogue_inputs: EpilogueInputs,
    threshold: tl.tensor,
    samples: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    pitch: tl.tensor,
    repeat: tl.tensor,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A batch norm writes the parameters' gradients; the others leave `partials` by sample."""
    partials, weight_grad, bias_grad, x_grad, residual_grad = gradients
    sizes = Sizes(samples, channels, positions, pitch, repeat)
    weights, biases, means, variances, eps = norm
    residual, signs, seed, keep_scale = epilogue_inputs
    epilogue = Epilogue(residual, signs, seed, threshold, keep_scale)
    PIECES: tl.constexpr = TILE.blocks + TILE.ragged
    directs: tl.tuple = ()
    grad_terms: tl.tuple = ()
    product_terms: tl.tuple = ()
    for number in tl.static_range(PIECES):
        lanes, piece = _held(number, sizes, TILE)
        affine = saved_affine(means, variances, weights, biases, eps, lanes)
        centred = centre(load(x + piece.offset, piece.mask), piece, affine)
        upstream = load(y_grad + piece.offset, piece.mask)
        grad = norm_grad(upstream, centred, piece, affine, epilogue, ACTIVATION, FINE)
        if residual_grad is not None:
            store(residual_grad + piece.offset, grad, piece.mask)
        directs += (grad * affine.scale,)
        grad_terms += (_by_vector(grad, TILE),)
        product_terms += (_by_vector(grad * centred, TILE),)

    # Sum only now: a sum has a barrier, and the compiler cannot move a later load ahead of one.
    weighted_grad, weighted_product = 0.0, 0.0
    for block in tl.static_range(PIECES - TILE.ragged):
        lanes = single_pass_lanes(block, sizes, TILE)
        affine = saved_affine(means, variances, weights, None, eps, lanes)
        grad_sum = lane_sum(grad_terms[block], TILE)
        product_sum = lane_sum(product_terms[block], TILE)
        if TILE.ragged:
            grad_sum += lane_sum(grad_terms[1], TILE)
            product_sum += lane_sum(product_terms[1], TILE)
        product_sum = tl.where(lanes.live, product_sum * affine.rstd, 0.0)
        weighted_grad += affine.weight * grad_sum
        weighted_product += affine.weight * product_sum
        if partials is not None:
            at = partials + 2 * (lanes.sample * channels + lanes.channel)
            tl.store(at, grad_sum, lanes.live)
            tl.store(at + 1, product_sum, lanes.live)
        if weight_grad is not None:
            store(weight_grad + lanes.channel, _unit_sum(product_sum, TILE), _leads(lanes, TILE))
        if bias_grad is not None:
            store(bias_grad + lanes.channel, _unit_sum(grad_sum, TILE), _leads(lanes, TILE))
    mean_grad = _unit_sum(weighted_grad, TILE) * per_element
    mean_product = _unit_sum(weighted_product, TILE) * per_element

    if x_grad is not None:
        for number in tl.static_range(PIECES):
            lanes, piece = _held(number, sizes, TILE)
            affine = saved_affine(means, variances, None, None, eps, lanes)
            # The registers are full of gradients, so x comes from the cache that it just went
            # through. Naming the default cache mode stops the compiler from merging this load with
            # the first. An eviction policy would too, but cards below sm_70 have none.
            again = tl.load(x + piece.offset, piece.mask, 0.0, cache_modifier=".ca")
            centred, direct = widen(again) - affine.mean, directs[number]
            write_input_grad(x_grad, direct, centred, piece, affine, mean_grad, mean_product)
