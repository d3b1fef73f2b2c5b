"""What happens to each element of a piece, forward and backward, on every path.

`FUSED` is a `launcher.Fused`: the formula's generated functions, and the extent of each tensor.
Those functions are given every value of the formula. The compiler drops the loads that a kernel's
results do not depend on, so each kernel reads only what it needs.

Triton 3.6 can neither take the `len` of a tuple that holds a None, nor put it in another with `+`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.channel_norm.kernels.lanes import Lanes, Piece, lane_sum
from fusedopt.nn.channel_norm.kernels.merge import load_pair
from fusedopt.nn.core.masks import keep_bits, pack, unpack
from fusedopt.nn.core.numerics import load, store, widen


class Norm(NamedTuple):
    """The norm's parameters and statistics, as the kernels take them."""

    weights: tl.tensor
    biases: tl.tensor
    moments: tl.tensor  # [statistics, 2]: each mean and its variance
    eps: tl.tensor


class Masks(NamedTuple):
    """The booleans that both directions must agree on. A pointer is None where there are none."""

    bits: tl.tensor  # one for each element, such as the side of zero that a ReLU saw
    seed: tl.tensor  # of dropout
    threshold: tl.tensor
    keep_scale: tl.tensor


class Affine(NamedTuple):
    """For each lane, norm(z) = (z - mean) * scale + bias.

    The mean is not folded into the bias, where a large one would cancel the result's digits.
    """

    mean: tl.tensor
    rstd: tl.tensor
    weight: tl.tensor
    scale: tl.tensor
    bias: tl.tensor


class Source(NamedTuple):
    """Where the formula's values come from, for some lanes."""

    inputs: tl.tuple  # pointers, floats, and None for what is not read
    by_lane: tl.tuple  # from `lane_values`
    masks: Masks


class Point(NamedTuple):
    """All that the formula's derivatives take, for one piece."""

    inputs: tl.tuple
    noise: tl.tensor
    centred: tl.tensor  # the norm's argument less its mean
    normalized: tl.tensor  # the norm's result
    upstream: tl.tuple
    bit: tl.tensor


@triton.jit
def lane_parameters(norm: Norm, lanes: Lanes) -> tuple[tl.tensor, tl.tensor]:
    weights, biases, _, _ = norm
    weight, bias = tl.full([], 1.0, tl.float32), tl.full([], 0.0, tl.float32)
    if weights is not None:
        weight = load(weights + lanes.channel, lanes.live)
    if biases is not None:
        bias = load(biases + lanes.channel, lanes.live)
    return weight, bias


@triton.jit
def affine_of(mean: tl.tensor, variance: tl.tensor, norm: Norm, parameters: tl.tuple) -> Affine:
    _, _, _, eps = norm
    rstd = tl.rsqrt(variance + eps)
    return Affine(mean, rstd, parameters[0], rstd * parameters[0], parameters[1])


@triton.jit
def saved_affine(norm: Norm, lanes: Lanes) -> Affine:
    _, _, moments, _ = norm
    mean, variance = load_pair(moments, lanes.statistic, lanes.live)
    return affine_of(mean, variance, norm, lane_parameters(norm, lanes))


@triton.jit
def _lane_value(
    value: tl.tensor, lanes: Lanes, channels: tl.tensor, FUSED: tl.constexpr, AT: tl.constexpr
) -> tl.tensor:
    EXTENT: tl.constexpr = FUSED.extents[AT]
    if value is None or EXTENT.whole:
        found = tl.full([], 0.0, tl.float32)
    elif EXTENT.number:
        found = value + tl.full([], -0.0, tl.float32)  # the interpreter's is no tensor yet
    else:
        at = lanes.sample * EXTENT.sample_step
        at = at * channels + lanes.channel if EXTENT.by_channel else at + 0 * lanes.channel
        found = load(value + at, lanes.live)
    return found


@triton.jit
def lane_values(
    values: tl.tuple, lanes: Lanes, channels: tl.tensor, FUSED: tl.constexpr
) -> tl.tuple:
    """The values that do not change along a lane, and zeros for the others."""
    found: tl.tuple = ()
    for at in tl.static_range(tl.constexpr(FUSED.value_count)):
        found += (_lane_value(values[at], lanes, channels, FUSED, at),)
    return found


@triton.jit
def _load(pointer: tl.tensor, piece: Piece, AGAIN: tl.constexpr) -> tl.tensor:
    """AGAIN reads the cache that the values just went through, and not registers kept since.

    Naming the default cache mode stops the compiler from merging the two loads. An eviction policy
    would too, but cards below sm_70 have none.
    """
    if pointer is None:
        value = tl.full([], 0.0, tl.float32)
    elif len(piece.overlap) > 0:
        loaded, singly, _, _, _ = piece.overlap
        value = tl.where(piece.mask, load(pointer + piece.offset, loaded), 0.0)
        value = tl.where(singly, load(pointer + piece.offset, singly), value)
    elif AGAIN:
        value = widen(tl.load(pointer + piece.offset, piece.mask, 0.0, cache_modifier=".ca"))
    else:
        value = load(pointer + piece.offset, piece.mask)
    return value


@triton.jit
def _joined(value: tl.tensor, piece: Piece) -> tl.tensor:
    """`value`, with the neighbours' elements filled into the vectors that the tile stores whole."""
    _, _, _, _, donors = piece.overlap
    if len(donors) > 0:
        vectors = tl.reshape(tl.broadcast_to(value, piece.offset.shape), donors[0].shape)
        given = tl.reshape(tl.gather(vectors, donors[0], 0), piece.offset.shape)
        value = tl.where(piece.mask, value, given)
    return value


@triton.jit
def _store(pointer: tl.tensor, value: tl.tensor, piece: Piece) -> None:
    if len(piece.overlap) > 0:
        _, _, stored, singly, _ = piece.overlap
        store(pointer + piece.offset, _joined(value, piece), stored)
        store(pointer + piece.offset, value, singly)
    else:
        store(pointer + piece.offset, value, piece.mask)


@triton.jit
def _store_bits(bits: tl.tensor, flags: tl.tensor, piece: Piece) -> None:
    """Where two programs would share a byte of bits, each bit gets an int8 for now."""
    if bits.dtype.element_ty == tl.int8:
        _store(bits, flags.to(tl.int8), piece)
    elif len(piece.overlap) > 0:
        _, _, stored, singly, _ = piece.overlap
        joined = _joined(flags.to(tl.int32), piece) != 0
        tl.store(bits + piece.vector, pack(joined), pack(stored | singly) != 0)
    else:
        tl.store(bits + piece.vector, pack(flags), piece.touched)


@triton.jit
def _read(
    source: Source, piece: Piece, FUSED: tl.constexpr, AGAIN: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The formula's values, and dropout's factor."""
    values: tl.tuple = ()
    for at in tl.static_range(tl.constexpr(FUSED.value_count)):
        if FUSED.extents[at].whole:
            values += (_load(source.inputs[at], piece, AGAIN),)
        else:
            values += (source.by_lane[at],)
    _, seed, threshold, keep_scale = source.masks
    if seed is None:
        noise = tl.full([], 1.0, tl.float32)
    else:
        keep = unpack(keep_bits(tl.load(seed), piece.vector, threshold, FUSED.fine))
        noise = tl.where(keep, keep_scale, 0.0)
    return values, noise


@triton.jit
def _write(
    outputs: tl.tuple, results: tl.tuple, piece: Piece, FUSED: tl.constexpr, EARLY: tl.constexpr
) -> None:
    for at in tl.static_range(tl.constexpr(FUSED.result_count)):
        if outputs[at] is not None and FUSED.code.early[at] == EARLY:
            _store(outputs[at], results[at], piece)


@triton.jit
def argument(
    source: Source, outputs: tl.tuple, piece: Piece, FUSED: tl.constexpr, FIRST: tl.constexpr
) -> tl.tensor:
    """The norm's argument, zero outside the mask. FIRST also writes the prologue's outputs."""
    values, noise = _read(source, piece, FUSED, False)
    value, results = FUSED.code.prologue(values, noise)
    if FIRST:
        _write(outputs, results, piece, FUSED, True)
    if not FUSED.bare:
        value = tl.where(piece.mask, value, 0.0)
    return value


@triton.jit
def moment_terms(value: tl.tensor, piece: Piece, shift: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The deviations of an `argument` from `shift`, and their squares."""
    deviation = value - tl.where(piece.mask, shift, 0.0)  # one select may serve a whole vector
    return deviation, deviation * deviation


@triton.jit
def _normalized(centred: tl.tensor, affine: Affine) -> tl.tensor:
    # An explicit fma: backward must round as forward did, to see the same side of ReLU's kink.
    return tl.fma(centred, affine.scale, affine.bias)


@triton.jit
def write_outputs(
    source: Source,
    outputs: tl.tuple,
    value: tl.tensor,
    piece: Piece,
    affine: Affine,
    FUSED: tl.constexpr,
) -> None:
    """Store the epilogue's outputs, where the norm's argument is `value`."""
    values, noise = _read(source, piece, FUSED, False)
    results, bit = FUSED.code.epilogue(values, noise, _normalized(value - affine.mean, affine))
    bits, _, _, _ = source.masks
    if bits is not None:
        _store_bits(bits, tl.broadcast_to(bit, piece.offset.shape), piece)
    _write(outputs, results, piece, FUSED, False)


@triton.jit
def read_point(
    source: Source,
    upstream: tl.tuple,
    piece: Piece,
    affine: Affine,
    FUSED: tl.constexpr,
    AGAIN: tl.constexpr,
) -> Point:
    values, noise = _read(source, piece, FUSED, AGAIN)
    value = FUSED.code.recompute(values, noise)
    if not FUSED.bare:
        value = tl.where(piece.mask, value, 0.0)
    grads: tl.tuple = ()
    for at in tl.static_range(tl.constexpr(FUSED.value_count - FUSED.result_count)):
        grads += (_load(upstream[at], piece, AGAIN),)
    bits, _, _, _ = source.masks
    if bits is None:
        bit = tl.full([], 0, tl.int1)
    else:
        bit = unpack(tl.load(bits + piece.vector, piece.touched, 0).to(tl.int32))
    centred = value - affine.mean
    return Point(values, noise, centred, _normalized(centred, affine), grads, bit)


@triton.jit
def through_epilogue(point: Point, piece: Piece, FUSED: tl.constexpr) -> tuple[tl.tensor, tl.tuple]:
    """The gradients of the norm's result, zero outside the mask, and of the epilogue's operands."""
    values, noise, _, normalized, upstream, bit = point
    grad, operand_grads = FUSED.code.epilogue_grads(values, noise, normalized, upstream, bit)
    return tl.where(piece.mask, grad, 0.0), operand_grads


@triton.jit
def through_norm(
    direct: tl.tensor, deviation: tl.tensor, slope: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    """The gradient of the norm's argument: `direct` less what flows through the statistics.

    `direct` is `g * scale`, `deviation * slope` is `rstd * normed * b`, and `offset` is `rstd * a`.
    """
    return direct + tl.fma(deviation, -slope, -offset)


@triton.jit
def through_prologue(point: Point, grad: tl.tensor, FUSED: tl.constexpr) -> tl.tuple:
    """The gradients of the prologue's operands, from that of the norm's argument."""
    values, noise, _, normalized, upstream, bit = point
    return FUSED.code.prologue_grads(values, noise, normalized, upstream, bit, grad)


@triton.jit
def either(early: tl.tuple, late: tl.tuple, FUSED: tl.constexpr) -> tl.tuple:
    """Each operand's gradient, from whichever of the epilogue and the prologue gave it."""
    grads: tl.tuple = ()
    for at in tl.static_range(len(early)):
        grads += (early[at] if FUSED.code.early[at] else late[at],)
    return grads


@triton.jit
def write_grads(targets: tl.tuple, grads: tl.tuple, piece: Piece, FUSED: tl.constexpr) -> tl.tuple:
    """Store the gradients of whole operands. Gives the terms of each broadcast one's sum."""
    terms: tl.tuple = ()
    for at in tl.static_range(tl.constexpr(FUSED.result_count)):
        if targets[at] is not None and not FUSED.extents[at].whole:
            terms += (tl.where(piece.mask, grads[at], 0.0),)
        else:
            terms += (tl.zeros(piece.offset.shape, tl.float32),)
            if targets[at] is not None:
                _store(targets[at], grads[at], piece)
    return terms


@triton.jit
def write_sums(
    targets: tl.tuple, sums: tl.tuple, index: tl.tensor, live: tl.tensor, FUSED: tl.constexpr
) -> None:
    """Store the partial sums of the broadcast operands' gradients, which come first in `sums`."""
    for at in tl.static_range(tl.constexpr(FUSED.result_count)):
        if targets[at] is not None and not FUSED.extents[at].whole:
            tl.store(targets[at] + index, sums[at], live)


@triton.jit
def zeros(piece: Piece, COUNT: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        found += (tl.zeros(piece.offset.shape, tl.float32),)
    return found


@triton.jit
def added(totals: tl.tuple, terms: tl.tuple) -> tl.tuple:
    """The lengths must be equal: Triton 3.6 would take a call on 1 and 3 for one on 2 and 2."""
    found: tl.tuple = ()
    for at in tl.static_range(len(totals)):
        found += (totals[at] + terms[at],)
    return found


@triton.jit
def lane_sums(terms: tl.tuple, tile: tl.constexpr) -> tl.tuple:
    found: tl.tuple = ()
    for at in tl.static_range(len(terms)):
        found += (lane_sum(terms[at], tile),)
    return found
