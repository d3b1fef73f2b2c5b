"""The kernels of channels-last max pooling. A program has a tile of PIXELS by LANES channels.

Forward, for each output pixel:
1. Load every place of its window, and keep the largest value.
2. Store that value, and as one byte its place in the window: the `winners`.

Backward gathers, so it needs neither atomics nor a zeroed result. It cuts the padded input into
cells of STRIDE by STRIDE pixels, which lie under the same windows. For each cell:
1. Load those windows' winners and gradients: `ceil(WINDOW / STRIDE)` along each side.
2. For each pixel, add up the gradients of the windows that it won, and store the sum.
"""

import triton
import triton.language as tl

from fusedopt.nn.core.numerics import load, store


@triton.jit
def _tile(
    pixels: tl.tensor, channels: tl.tensor, LANES: tl.constexpr, PIXELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    across = tl.cdiv(channels, LANES)
    pixel = tl.program_id(0) // across * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.program_id(0) % across * LANES + tl.arange(0, LANES)[None, :]
    return pixel, channel, (pixel < pixels) & (channel < channels)


@triton.jit(do_not_specialize=["pixels", "height", "width", "out_height", "out_width"])
def pool(
    x: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor,
    pixels: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    LANES: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    pixel, channel, inside = _tile(pixels, channels, LANES, PIXELS)
    image, left = pixel // out_width // out_height, pixel % out_width * STRIDE - PADDING
    top = pixel // out_width % out_height * STRIDE - PADDING
    best = tl.full([PIXELS, LANES], float("-inf"), tl.float32)
    # As in torch, the first of equal values wins, even if all are -inf, and any NaN wins.
    first = tl.maximum(-top, 0) * WINDOW + tl.maximum(-left, 0)
    winner = tl.broadcast_to(first, [PIXELS, LANES])
    corner = x + ((image * height + top) * width + left).to(tl.int64) * channels + channel
    for place in tl.static_range(WINDOW * WINDOW):
        row, column = top + place // WINDOW, left + place % WINDOW
        real = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        away = (place // WINDOW * width + place % WINDOW).to(tl.int64) * channels
        value = load(corner + away, real)
        wins = real & ((value > best) | (value != value))
        best, winner = tl.where(wins, value, best), tl.where(wins, place, winner)
    at = pixel.to(tl.int64) * channels + channel
    store(out + at, best, inside)
    if winners is not None:
        tl.store(winners + at, winner.to(tl.uint8), inside)


@triton.jit(do_not_specialize=["cells", "height", "width", "out_height", "out_width"])
def unpool(
    grad: tl.tensor,
    x_grad: tl.tensor,
    winners: tl.tensor,
    cells: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    LANES: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    cell, channel, inside = _tile(cells, channels, LANES, PIXELS)
    FIRST: tl.constexpr = PADDING // STRIDE  # the cells before it have only padding
    down = (height + PADDING - 1) // STRIDE + 1 - FIRST
    across = (width + PADDING - 1) // STRIDE + 1 - FIRST
    image, top, left = cell // across // down, cell // across % down + FIRST, cell % across + FIRST
    last = ((image * out_height + top) * out_width + left).to(tl.int64) * channels + channel
    REACH: tl.constexpr = (WINDOW + STRIDE - 1) // STRIDE  # windows over a pixel, along one side
    places: tl.tuple = ()
    grads: tl.tuple = ()
    for back in tl.static_range(REACH * REACH):
        out_row, out_column = top - back // REACH, left - back % REACH
        real = inside & (out_row >= 0) & (out_column >= 0)
        real &= (out_row < out_height) & (out_column < out_width)
        away = -(back // REACH * out_width + back % REACH).to(tl.int64) * channels
        places += (tl.load(winners + last + away, real, 0),)
        grads += (load(grad + last + away, real),)
    for pixel in tl.static_range(STRIDE * STRIDE):
        total = tl.zeros([PIXELS, LANES], tl.float32)
        for up in tl.static_range((WINDOW - pixel // STRIDE + STRIDE - 1) // STRIDE):
            for aside in tl.static_range((WINDOW - pixel % STRIDE + STRIDE - 1) // STRIDE):
                place = (up * STRIDE + pixel // STRIDE) * WINDOW + aside * STRIDE + pixel % STRIDE
                won = places[up * REACH + aside] == place
                total = tl.where(won, total + grads[up * REACH + aside], total)
        row = top * STRIDE + pixel // STRIDE - PADDING
        column = left * STRIDE + pixel % STRIDE - PADDING
        real = inside & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        at = ((image * height + row) * width + column).to(tl.int64) * channels + channel
        store(x_grad + at, total, real)
