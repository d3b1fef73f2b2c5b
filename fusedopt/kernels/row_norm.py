"""Host functions and tilings for LayerNorm and RMSNorm."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedopt.kernels import row_norm_kernels as kernels
from fusedopt.kernels.masks import dropout_of
from fusedopt.runtime.plan import Gpu, Run, Spec, ceil_div, next_power_of_2
from fusedopt.runtime.recording import Forward

# A prototype of these kernels measured best on an H100, at widths of 768 and 4,096, with 16
# elements a thread in forward, and in backward with 8 a thread, 16 warps on each multiprocessor
# and 48 kB of loads in flight. The other rules extend that by reasoning and by register counts.
SMALLEST_TILE = 1024
RESIDENT_WARPS = 16
BYTES_IN_FLIGHT = 48 * 1024
SPARE_SHARED_BYTES = 34 * 1024  # for reductions and changes of layout
WIDEST_BLOCK = 16384  # a wider row does not fit the registers, and is read twice
LOOP_BLOCK = 4096
SUM_ROWS, SUM_COLUMNS = 128, 32


class Tiling(NamedTuple):
    rows: int
    block: int
    warps: int
    wide: bool  # a row is several blocks
    stages: int = 1
    rereads: bool = False
    programs: int = 0  # of backward, for each block of columns


def _tiling(width: int, widest: int, per_thread: int, loop_block: int) -> Tiling:
    wide = width > widest
    block = loop_block if wide else max(8, next_power_of_2(width))
    rows = max(1, SMALLEST_TILE // block)
    return Tiling(rows, block, min(16, rows * block // (32 * per_thread)), wide)


@functools.lru_cache(256)
def forward_tiling(width: int, vectors: bool) -> Tiling:
    return _tiling(width, WIDEST_BLOCK, 16 if vectors else 8, LOOP_BLOCK)


@functools.lru_cache(256)
def backward_tiling(width: int, vectors: bool, loaded_bytes: int, gpu: Gpu) -> Tiling:
    """`loaded_bytes` is for each element."""
    widest = WIDEST_BLOCK if vectors else WIDEST_BLOCK // 2
    tiling = _tiling(width, widest, 8, SMALLEST_TILE)
    rereads = tiling.block == widest
    resident = RESIDENT_WARPS // tiling.warps
    stage_bytes = resident * tiling.rows * tiling.block * loaded_bytes
    wanted = min(3, max(2, ceil_div(BYTES_IN_FLIGHT, stage_bytes)))
    ahead = min(wanted, (gpu.shared_bytes - SPARE_SHARED_BYTES) // stage_bytes)
    if rereads or not vectors:  # 2-byte loads cannot be pipelined
        ahead = 0
    programs = max(1, gpu.multiprocessors * resident // ceil_div(width, tiling.block))
    return tiling._replace(stages=ahead + 1, rereads=rereads, programs=programs)


def _vectors(width: int, *tensors: Spec | None) -> bool:
    """Whether every row can be read 16 bytes at a time."""
    return width % 8 == 0 and all(tensor is None or tensor.aligned for tensor in tensors)


def _like_rows(vectors: bool, *tensors: Any) -> Sequence[Any]:
    """Tensors indexed by column, with their alignment hidden if the rows have none.

    Triton would otherwise give each thread eight neighbouring elements of a row too, and read them
    one by one, uncoalesced.
    """
    return tensors if vectors else [t and dataclasses.replace(t, aligned=False) for t in tensors]


def forward(run: Run, options: Any, x: Spec, residual: Any, weight: Any, bias: Any) -> Forward:
    dtype = x.dtype
    if residual and residual.dtype != dtype:
        dtype = torch.promote_types(dtype, residual.dtype)
    width, rows = math.prod(options.shape), math.prod(x.shape[: -len(options.shape)])
    x, residual, weight, bias = map(run.contiguous, (x, residual, weight, bias))
    y = run.empty(x.shape, options.out_dtype or dtype, x.strides)
    total = run.empty(x.shape, dtype, x.strides) if options.returns_sum else None
    statistics = run.empty((rows, 2), torch.float32) if run.needs_backward else None
    if not run.shapes_only:
        vectors = _vectors(width, x, residual)
        tiling, dropout = forward_tiling(width, vectors), dropout_of(options.p)
        weight, bias = _like_rows(vectors, weight, bias)
        run.launch(
            kernels.normalize_wide if tiling.wide else kernels.normalize,
            ceil_div(rows, tiling.rows),
            *(x, residual, weight, bias, y, total, statistics, run.seed, rows, width),
            *(float(options.eps), dropout.threshold, dropout.scale),
            warps=tiling.warps,
            CENTERED=options.centered,
            ACTIVATION=options.activation,
            FINE=dropout.fine,
            ALIGNED=width % 8 == 0,
            ROWS=tiling.rows,
            BLOCK=tiling.block,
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
    vectors = _vectors(width, source, *grads)
    tiling = backward_tiling(width, vectors, loaded, run.gpu)
    weight, bias = _like_rows(vectors, weight, bias)
    kind = {"CENTERED": options.centered, "ACTIVATION": options.activation}

    row_sums = None
    if tiling.wide and y_grad and (x_grad or residual_grad):
        row_sums = run.empty((rows, 2), torch.float32)
        arguments = source, y_grad, weight, bias, statistics, row_sums, width
        run.launch(kernels.wide_row_sums, rows, *arguments, warps=8, BLOCK=LOOP_BLOCK, **kind)

    programs = min(tiling.programs, ceil_div(rows, tiling.rows))
    sums = [grad for grad in (weight_grad, bias_grad) if grad]
    partials = run.empty((programs, len(sums), width), torch.float32) if sums else None
    dropout = dropout_of(options.p)
    run.launch(
        kernels.input_grad,
        (ceil_div(width, tiling.block), programs),
        *(source, y_grad, total_grad, weight, bias, statistics, row_sums, run.seed),
        *(
            x_grad,
            residual_grad,
            *_like_rows(vectors, partials),
            rows,
            width,
            dropout.threshold,
            dropout.scale,
        ),
        warps=tiling.warps,
        FINE=dropout.fine,
        ALIGNED=width % 8 == 0,
        ROWS=tiling.rows,
        BLOCK=tiling.block,
        STAGES=tiling.stages,
        REREAD=tiling.rereads,
        SUMS_WEIGHT=int(weight_grad is not None),
        SUMS_BIAS=int(bias_grad is not None),
        **kind,
    )
    if sums:
        outputs = (*sums, None)[:2]
        # A wide row has few partial sums, and so many columns that its programs can take more.
        lines = SUM_ROWS if tiling.programs > SUM_ROWS // 4 else SUM_ROWS // 16
        columns = SUM_ROWS * SUM_COLUMNS // lines
        grid = ceil_div(width, columns), len(sums)
        run.launch(
            kernels.column_sums,
            grid,
            partials,
            *outputs,
            programs,
            width,
            ROWS=lines,
            BLOCK=columns,
        )
