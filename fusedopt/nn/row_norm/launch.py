"""Host functions and tilings for LayerNorm and RMSNorm."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusedopt.nn.core.layouts import MOST_LEVELS, Level, row_levels, sum_strides
from fusedopt.nn.core.masks import dropout_of
from fusedopt.nn.row_norm import kernels
from fusedopt.nn.row_norm.kernels import BackwardTensors, ForwardTensors, Scattered, Tile
from fusedopt.runtime.replay.plan import Gpu, Run, Spec, ceil_div, next_power_of_2, promoted
from fusedopt.runtime.replay.record import Forward

# A prototype of these kernels measured best on an H100, at widths of 768 and 4,096, with 16
# elements a thread in forward, and in backward with 8 a thread, 16 warps on each multiprocessor
# and 48 kB of loads in flight. The other rules rest on counts of registers and instructions.
SMALLEST_TILE = 1024
WARPS_PER_MULTIPROCESSOR = 16
BYTES_IN_FLIGHT = 48 * 1024
SPARE_SHARED_BYTES = 34 * 1024  # for reductions and changes of layout
WIDEST_BLOCK = 16384  # a wider row does not fit the registers, and is read twice
LOOP_BLOCK = 4096
SUM_TILE = 128 * 32


class Tiling(NamedTuple):
    tile: Tile
    warps: int
    programs: int = 0  # of backward, for each block of columns


def _tiling(width: int, vector: int, per_thread: int, widest: int, loop_block: int) -> Tiling:
    wide = width > widest
    block = loop_block if wide else max(8, next_power_of_2(width))
    # Without whole vectors Triton spreads even a short row over all warps, so use a single warp.
    rows = max(1, (SMALLEST_TILE if vector == 8 else 32 * per_thread) // block)
    warps = min(16, rows * block // (32 * per_thread))
    return Tiling(Tile(rows, block, None if wide else ceil_div(8 * width, block), vector), warps)


@functools.lru_cache(256)
def forward_tiling(width: int, vector: int) -> Tiling:
    return _tiling(width, vector, 16, WIDEST_BLOCK, LOOP_BLOCK)


@functools.lru_cache(256)
def backward_tiling(width: int, vector: int, loaded_bytes: int, gpu: Gpu) -> Tiling:
    """`loaded_bytes` is for each element."""
    widest = WIDEST_BLOCK if vector == 8 else WIDEST_BLOCK // 2
    tile, warps, _ = _tiling(width, vector, 8, widest, SMALLEST_TILE)
    rereads = tile.block == WIDEST_BLOCK
    concurrent = WARPS_PER_MULTIPROCESSOR // warps  # programs on one multiprocessor
    stage_bytes = concurrent * tile.rows * tile.block * loaded_bytes
    wanted = min(3, max(2, ceil_div(BYTES_IN_FLIGHT, stage_bytes)))
    ahead = min(wanted, (gpu.shared_bytes - SPARE_SHARED_BYTES) // stage_bytes)
    if rereads or vector != 8:  # 2-byte loads cannot be pipelined
        ahead = 0
    programs = max(1, gpu.multiprocessors * concurrent // ceil_div(width, tile.block))
    return Tiling(replace(tile, stages=ahead + 1, rereads=rereads), warps, programs)


Levels = list[Level] | None  # None for rows that follow one another
_NO_LEVELS = (None,) * (2 * MOST_LEVELS - 1)
NONE_SCATTERED = Scattered(False, False, False)


def _levels(tensor: Spec | None, options: Any) -> Levels:
    """Where the rows lie, if they are contiguous but out of order or with gaps between them."""
    if tensor is None or tensor.is_contiguous():
        return None
    return row_levels(tensor.shape, tensor.strides, len(options.shape))


def _level_arguments(levels: Levels, vector: int) -> tuple[int | None, ...]:
    """The two inner sizes, and the three strides in vectors."""
    if not levels:
        return _NO_LEVELS
    sizes, strides = zip(*[Level(1, 0)] * (MOST_LEVELS - len(levels)), *levels, strict=True)
    return *sizes[1:], *(stride // vector for stride in strides)


def _vector(width: int, levels: Levels, *tensors: Spec | None) -> int:
    """How many elements, up to 8, every row can be read in at a time."""
    for tensor in tensors:
        if tensor and not tensor.aligned:
            return 1
    return math.gcd(width, 8, *(level.stride for level in levels)) if levels else math.gcd(width, 8)


def forward(run: Run, options: Any, x: Spec, residual: Any, weight: Any, bias: Any) -> Forward:
    dtype = promoted(x, residual)
    width, rows = math.prod(options.shape), math.prod(x.shape[: -len(options.shape)])
    y = run.empty(x.shape, options.out_dtype or dtype)
    total = run.empty(x.shape, dtype, sum_strides(x, residual)) if options.returns_sum else None
    statistics = run.empty((rows, 2), torch.float32) if run.needs_backward else None
    weight, bias = run.contiguous(weight), run.contiguous(bias)
    if not run.shapes_only:
        # A launch takes one layout besides the contiguous one. An input in any other is copied.
        found = [_levels(tensor, options) for tensor in (total, x, residual)]
        levels = found[0] or found[1] or found[2]
        scattered = Scattered(*(own == levels for own in found)) if levels else NONE_SCATTERED
        x = x if scattered.x else run.contiguous(x)
        residual = residual if scattered.residual else run.contiguous(residual)
        vector = _vector(width, levels, x, residual)
        (tile, warps, _), dropout = forward_tiling(width, vector), dropout_of(options.p)
        run.launch(
            kernels.normalize if tile.eighths else kernels.normalize_wide,
            ceil_div(rows, tile.rows),
            ForwardTensors(x, residual, weight, bias, y, total, statistics, run.seed),
            *(rows, width, options.eps, dropout.threshold, dropout.scale),
            *_level_arguments(levels, vector),
            warps=warps,
            SCATTERED=scattered,
            CENTERED=options.centered,
            ACTIVATION=options.activation,
            FINE=dropout.fine,
            TILE=tile,
            # So that two programs fit, and one can load while the other computes.
            maxnreg=64 if tile.block == WIDEST_BLOCK and vector * dtype.itemsize == 16 else None,
        )
    saved = total or x, weight, bias if options.activation else None, statistics
    return Forward((y, total) if total else (y,), saved)


def _grad_of(run: Run, tensor: Spec | None) -> Spec | None:
    return run.empty(tensor.shape, tensor.dtype) if tensor and tensor.needs_grad else None


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> tuple[Spec | None, ...]:
    x, residual = inputs[:2]
    y_grad, total_grad = grads if options.returns_sum else (grads[0], None)
    if not y_grad and not (total_grad and options.p):
        return total_grad, total_grad  # autograd casts them
    x_grad = _grad_of(run, x)
    shared = x_grad and residual and residual.dtype == x.dtype and not options.p
    residual_grad = None if shared else _grad_of(run, residual)
    weight_grad, bias_grad = (_grad_of(run, t) if y_grad else None for t in inputs[2:])
    results = x_grad, residual_grad, weight_grad, bias_grad
    if any(results) and not run.shapes_only:
        _launch_backward(run, options, saved, (y_grad, total_grad), results)
    return x_grad, x_grad if shared else residual_grad, weight_grad, bias_grad


def _launch_backward(
    run: Run, options: Any, saved: Sequence[Any], grads: Sequence[Any], results: Sequence[Any]
) -> None:
    (source, weight, bias, statistics), (y_grad, total_grad) = saved, grads
    x_grad, residual_grad, weight_grad, bias_grad = results
    rows, width = statistics.shape[0], math.prod(options.shape)
    loaded = sum(tensor.dtype.itemsize for tensor in (source, *grads) if tensor)
    levels = _levels(source, options)  # the sum's gradient has them too
    vector = _vector(width, levels, source, *grads)
    where = _level_arguments(levels, vector)
    tile, warps, most_programs = backward_tiling(width, vector, loaded, run.gpu)
    kind = {"CENTERED": options.centered, "ACTIVATION": options.activation}

    row_sums = None
    if not tile.eighths and y_grad and (x_grad or residual_grad):
        row_sums = run.empty((rows, 2), torch.float32)
        arguments = source, y_grad, weight, bias, statistics, row_sums, width, *where
        run.launch(
            kernels.wide_row_sums,
            rows,
            *arguments,
            warps=8,
            VECTOR=vector,
            BLOCK=LOOP_BLOCK,
            **kind,
        )

    programs = min(most_programs, ceil_div(rows, tile.rows))
    sums = [grad for grad in (weight_grad, bias_grad) if grad]
    partials = run.empty((programs, len(sums), width), torch.float32) if sums else None
    dropout = dropout_of(options.p)
    run.launch(
        kernels.input_grad,
        (ceil_div(width, tile.block), programs),
        BackwardTensors(
            *(source, y_grad, total_grad, weight, bias, statistics, row_sums, run.seed),
            *(x_grad, residual_grad, partials),
        ),
        *(rows, width, dropout.threshold, dropout.scale, *where),
        warps=warps,
        FINE=dropout.fine,
        TILE=tile,
        SUMS_WEIGHT=int(weight_grad is not None),
        SUMS_BIAS=int(bias_grad is not None),
        **kind,
    )
    if sums:
        outputs = (*sums, None)[:2]
        # Wide rows leave few partial sums of many columns, and narrow ones the opposite.
        lines = 8 if most_programs <= 32 else 128 if most_programs <= 1024 else 512
        columns = SUM_TILE // lines
        grid = ceil_div(width, columns), len(sums)
        tensors = partials, *outputs
        run.launch(kernels.column_sums, grid, *tensors, programs, width, ROWS=lines, BLOCK=columns)
