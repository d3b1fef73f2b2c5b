"""What happens to each element of a piece, forward and backward, on either path."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.lanes import Lanes, Piece
from fusedopt.nn.core.masks import drop, keep_bits, unpack
from fusedopt.nn.core.numerics import activate, activation_grad, load, store


class Affine(NamedTuple):
    """For each lane, norm(x) = (x - mean) * scale + bias.

    The mean is not folded into the bias, where a large one would cancel the result's digits.
    """

    mean: tl.tensor
    rstd: tl.tensor
    weight: tl.tensor
    scale: tl.tensor
    bias: tl.tensor


class Norm(NamedTuple):
    """The norm's parameters and statistics, as the kernels take them."""

    weights: tl.tensor
    biases: tl.tensor
    means: tl.tensor
    variances: tl.tensor
    eps: tl.tensor


class EpilogueInputs(NamedTuple):
    """An `Epilogue` less its threshold, on which Triton would specialize if it were in a group."""

    residual: tl.tensor
    signs: tl.tensor
    seed: tl.tensor
    keep_scale: tl.tensor


class Epilogue(NamedTuple):
    """What follows the norm. A pointer is None where its part is absent."""

    residual: tl.tensor
    signs: tl.tensor  # one bit an element: the side of zero that the activation saw
    seed: tl.tensor
    threshold: tl.tensor
    keep_scale: tl.tensor


@triton.jit
def lane_affine(
    mean: tl.tensor,
    variance: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    lanes: Lanes,
) -> Affine:
    rstd = tl.rsqrt(variance + eps)
    weight, bias = tl.full([], 1.0, tl.float32), tl.full([], 0.0, tl.float32)
    if weights is not None:
        weight = load(weights + lanes.channel, lanes.live)
    if biases is not None:
        bias = load(biases + lanes.channel, lanes.live)
    return Affine(mean, rstd, weight, rstd * weight, bias)


@triton.jit
def saved_affine(
    means: tl.tensor,
    variances: tl.tensor,
    weights: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    lanes: Lanes,
) -> Affine:
    mean = load(means + lanes.statistic, lanes.live)
    variance = load(variances + lanes.statistic, lanes.live)
    return lane_affine(mean, variance, weights, biases, eps, lanes)


@triton.jit
def pack_signs(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """A byte for each vector. In torch a NaN passes ReLU's gradient whole, and not leaky ReLU's."""
    upper = ~(value <= 0) if ACTIVATION == "relu" else value > 0
    bits = tl.where(upper, 1 << tl.arange(0, value.shape[1])[None, :] % 8, 0)
    return tl.sum(tl.reshape(bits, [value.shape[0], value.shape[1] // 8, 8]), 2).to(tl.uint8)


@triton.jit
def _dropped(value: tl.tensor, piece: Piece, epilogue: Epilogue, FINE: tl.constexpr) -> tl.tensor:
    if epilogue.seed is not None:
        keep = unpack(keep_bits(tl.load(epilogue.seed), piece.vector, epilogue.threshold, FINE))
        value = drop(value, keep, epilogue.keep_scale)
    return value


@triton.jit
def _before_activation(
    centred: tl.tensor, piece: Piece, affine: Affine, epilogue: Epilogue
) -> tl.tensor:
    # An explicit fma: backward must round as forward did, to see the same side of ReLU's kink.
    value = tl.fma(centred, affine.scale, affine.bias)
    if epilogue.residual is not None:
        value += load(epilogue.residual + piece.offset, piece.mask)
    return value


@triton.jit
def write_output(
    y: tl.tensor,
    x: tl.tensor,
    piece: Piece,
    affine: Affine,
    epilogue: Epilogue,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
) -> None:
    """Store `dropout(activation(norm(x) + residual))` for the values `x`."""
    value = _before_activation(x - affine.mean, piece, affine, epilogue)
    if epilogue.signs is not None:
        tl.store(epilogue.signs + piece.vector, pack_signs(value, ACTIVATION), piece.touched)
    store(
        y + piece.offset, _dropped(activate(value, ACTIVATION), piece, epilogue, FINE), piece.mask
    )


@triton.jit
def norm_grad(
    y_grad: tl.tensor,
    centred: tl.tensor,
    piece: Piece,
    affine: Affine,
    epilogue: Epilogue,
    ACTIVATION: tl.constexpr,
    FINE: tl.constexpr,
) -> tl.tensor:
    """The gradient at the norm's output, which is also the residual's. Zero outside the mask."""
    grad = _dropped(y_grad, piece, epilogue, FINE)
    if epilogue.signs is not None:
        upper = unpack(tl.load(epilogue.signs + piece.vector, piece.touched, 0).to(tl.int32))
        grad = activation_grad(grad, tl.where(upper, 1.0, -1.0), ACTIVATION)
    elif ACTIVATION is not None:
        grad = activation_grad(
            grad, _before_activation(centred, piece, affine, epilogue), ACTIVATION
        )
    return grad


@triton.jit
def centre(x: tl.tensor, piece: Piece, affine: Affine) -> tl.tensor:
    """`x` less its mean. Zero outside the mask, where a slope could otherwise overflow."""
    return tl.where(piece.mask, x - affine.mean, 0.0)


@triton.jit
def write_input_grad(
    x_grad: tl.tensor,
    direct: tl.tensor,
    centred: tl.tensor,
    piece: Piece,
    affine: Affine,
    mean_grad: tl.tensor,
    mean_product: tl.tensor,
) -> None:
    """Add to `direct`, which is grad * scale, what flows through the statistics.

    The two means are over a statistic's elements: of weight * grad, and of that * normed x.
    """
    through_variance = affine.rstd * affine.rstd * mean_product
    value = direct - (affine.rstd * mean_grad + centred * through_variance)
    store(x_grad + piece.offset, value, piece.mask)
