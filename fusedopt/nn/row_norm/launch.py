"""Host functions and tilings for LayerNorm and RMSNorm."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusedopt.nn.core import layouts, tiling
from fusedopt.nn.core.binding import Binding, bind
from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.tiles import ABSENT
from fusedopt.nn.core.tiling import Grid, Order
from fusedopt.nn.row_norm import kernels
from fusedopt.nn.row_norm.kernels import Variant
from fusedopt.nn.row_norm.operator import (
    RowNormOptions,
    is_decomposed,
    row_dims,
    upcast_by_autocast,
)
from fusedopt.runtime.replay.plan import (
    Gpu,
    Run,
    Shape,
    Spec,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
    next_power_of_2,
)
from fusedopt.runtime.replay.record import Forward

READS_ANY_LAYOUT = True

# A prototype of these kernels measured best on an H100, at widths of 768 and 4,096, with 16
# elements a thread in forward, and in backward with 8 a thread, 16 warps on each multiprocessor
# and 48 kB of loads in flight. The other rules rest on counts of registers and instructions.
SMALLEST_TILE = 1024
WARPS_PER_MULTIPROCESSOR = 16
BYTES_IN_FLIGHT = 48 * 1024
SPARE_SHARED_BYTES = 34 * 1024  # for reductions and changes of layout
REGISTERS = 2**16  # of a multiprocessor
WIDEST_BLOCK = 16384  # a wider row does not fit backward's registers, and is read twice
WALKED_BYTES = 64 * 1024  # of weights, which a forward program can keep in registers beside a row
LOOP_BLOCK = 4096
# What a multiprocessor may move between a prefetch and its use: its share of half an H100's L2,
# less a margin. Beyond that the data is evicted, and comes from memory twice.
PREFETCH_REACH = 170 * 1024


class Tiling(NamedTuple):
    variant: Variant
    warps: int
    slots: int = 0  # the programs that run at a time, if they walk down the rows
    registers: int | None = None  # the most for a thread


class Traffic(NamedTuple):
    """The bytes for each element."""

    read: int  # of the tensors that vary by rows and columns
    written: int
    fixed: int  # of the operands that are the same for every row


def _tiling(kind: Any, width: int, vector: int, per_thread: int, widest: int, loop: int) -> Tiling:
    wide = width > widest
    block = loop if wide else max(8, next_power_of_2(width))
    # Without whole vectors Triton spreads even a short row over all warps, so use a single warp.
    rows = max(1, (SMALLEST_TILE if vector == 8 else 32 * per_thread) // block)
    warps = min(16, rows * block // (32 * per_thread))
    eighths = None if wide else ceil_div(8 * width, block)
    return Tiling(Variant(kind[0], kind[1], rows, block, eighths, vector), warps)


def _walking(tiling: Tiling, width: int, traffic: Traffic, gpu: Gpu) -> Tiling:
    """For programs that stay on their multiprocessor, and load their next tiles ahead."""
    variant, concurrent = tiling.variant, WARPS_PER_MULTIPROCESSOR // tiling.warps
    stage_bytes = concurrent * variant.rows * variant.block * max(1, traffic.read)
    wanted = min(3, max(2, ceil_div(BYTES_IN_FLIGHT, stage_bytes)))
    ahead = min(wanted, (gpu.shared_bytes - SPARE_SHARED_BYTES) // stage_bytes)
    if variant.rereads or variant.vector != 8:  # 2-byte loads cannot be pipelined
        ahead = 0
    held = concurrent * variant.rows * min(width, variant.block)
    near = held * (2 * traffic.read + traffic.written) <= PREFETCH_REACH
    prefetches = near and ahead == 0 and not variant.rereads
    variant = replace(variant, stages=ahead + 1, prefetches=prefetches)
    registers = REGISTERS // (32 * WARPS_PER_MULTIPROCESSOR)
    return Tiling(variant, tiling.warps, gpu.multiprocessors * concurrent, registers)


@functools.lru_cache(256)
def forward_tiling(kind: Any, width: int, vector: int, traffic: Traffic, gpu: Gpu) -> Tiling:
    # Where weights would be much of what a row reads, a program keeps them for many rows.
    fits = width * max(4, traffic.fixed) <= WALKED_BYTES and width <= _widest_walked(vector)
    if fits and 2 * traffic.fixed > traffic.read + traffic.written:
        per_thread = 16 if traffic.fixed <= 4 else 8
        tiling = _walking(_tiling(kind, width, vector, per_thread, width, 0), width, traffic, gpu)
        if tiling.variant.stages > 1 or tiling.variant.prefetches:
            return tiling
    # Scalar accesses need few registers each, and a longer share spreads a thread's reductions.
    per_thread = 32 if vector < 8 and SMALLEST_TILE < width <= WIDEST_BLOCK else 16
    widest = 2 * WIDEST_BLOCK if vector == 8 else WIDEST_BLOCK
    tiling = _tiling(kind, width, vector, per_thread, widest, LOOP_BLOCK)
    if tiling.variant.block == WIDEST_BLOCK and vector == 8:
        # So that two programs fit, and one can load while the other computes.
        return tiling._replace(registers=REGISTERS // (2 * 32 * tiling.warps))
    return tiling


def _widest_walked(vector: int) -> int:
    """Beyond this, a program that keeps a row and its weights or sums spills many registers."""
    return WIDEST_BLOCK if vector == 8 else WIDEST_BLOCK * 3 // 4


@functools.lru_cache(256)
def backward_tiling(kind: Any, width: int, vector: int, traffic: Traffic, gpu: Gpu) -> Tiling:
    variant, warps, *_ = _tiling(kind, width, vector, 8, _widest_walked(vector), SMALLEST_TILE)
    if variant.block == WIDEST_BLOCK:
        stage_bytes = LOOP_BLOCK * max(1, traffic.read + traffic.fixed)
        ahead = min(2, (gpu.shared_bytes - SPARE_SHARED_BYTES) // stage_bytes)
        variant = replace(variant, rereads=LOOP_BLOCK, reread_stages=ahead + 1)
    return _walking(Tiling(variant, warps), width, traffic, gpu)


def _traffic(grid: Grid, read: Sequence[Any], written: Sequence[Any]) -> Traffic:
    groups = grid.wholes(read), grid.wholes(written), grid.wholes(read, by_rows=False)
    return Traffic(*(sum(spec.dtype.itemsize for spec in group) for group in groups))


def _shape(options: RowNormOptions, operands: Sequence[Any]) -> Any:
    return layouts.shape_of(options.formula, options.formula.results[0], operands)


def bound(options: RowNormOptions, operands: Sequence[Any], autocast: bool) -> Binding:
    upcasts = options.upcasts or upcast_by_autocast(options, autocast)
    return bind(options.formula, operands, _shape(options, operands), autocast, upcasts)


def _norm_strides(options: RowNormOptions, shape: Shape, strides: Shape) -> Shape:
    """torch's norms are contiguous, except that RMSNorm keeps a channels-last layout."""
    dims = row_dims(options, len(shape))
    order = [*range(dims.start), *range(dims.stop, len(shape)), *dims]
    moved, steps = (tuple(each[dim] for dim in order) for each in (shape, strides))
    keeps = not options.centered and layouts.suggests_channels_last(moved, steps)
    found = channels_last_strides(moved) if keeps else contiguous_strides(moved)
    return tuple(found[order.index(dim)] for dim in range(len(shape)))


class _Layouts:
    """What both directions derive from forward's operands."""

    def __init__(self, run: Run, options: RowNormOptions, operands: Sequence[Any]) -> None:
        self.run, self.options, self.kind = run, options, (options.centered, options.eps_mode)
        self.binding = bound(options, operands, run.autocast)
        formula, shape = self.binding.formula, _shape(options, operands)
        self.dims = row_dims(options, len(shape))
        own = None if is_decomposed(options) else functools.partial(_norm_strides, options, shape)
        self.strides = layouts.step_strides(formula, operands, shape, own)
        self.order = Order.of(shape, self.strides[formula.norm or 0], self.dims)
        self.noise = tiling.noise_layout(self.binding, self.order, self.strides)
        self.row_shape = tuple(1 if dim in self.dims else n for dim, n in enumerate(shape))

    def aligned(self, values: Sequence[Any]) -> list[Any]:
        """Slots' specs, with the weight and the bias shaped so that they broadcast to the rows."""
        values, after = list(values), len(self.row_shape) - self.dims.stop
        for slot in set(self.binding.formula.parameters) if after else ():
            if slot is not None and (spec := values[slot]):
                spec = self.run.contiguous(spec)
                values[slot] = replace(
                    spec, shape=(*spec.shape, *[1] * after), strides=(*spec.strides, *[1] * after)
                )
        return values

    def readable(self, values: Sequence[Any]) -> list[Any]:
        return [self.order.readable(self.run, value) for value in self.aligned(values)]

    def by_rows(self, fields: int) -> tuple[Shape, Shape]:
        """The shape and strides of a tensor with some numbers for each row."""
        strides = (fields * step for step in self.order.dense(self.row_shape))
        return (*self.row_shape, fields), (*strides, 1)

    def new_by_rows(self, fields: int) -> Spec:
        shape, strides = self.by_rows(fields)
        return self.run.empty(shape, torch.float32, strides)


def keeps_mask(options: RowNormOptions, operands: Sequence[Any]) -> bool:
    known = _Layouts(Run(0, Gpu(0, 0)), options, operands)
    return known.order.fits(known.order.shape, known.strides[options.formula.dropout or 0])


def _first_field(spec: Spec | None) -> Spec | None:
    return spec and replace(spec, shape=spec.shape[:-1], strides=spec.strides[:-1])


def forward(run: Run, options: RowNormOptions, *operands: Any) -> Forward:
    known = _Layouts(run, options, operands)
    binding = known.binding
    written, outputs = tiling.new_outputs(run, binding, known.order, known.strides)
    fields = 1 + options.centered + (options.eps_mode != "root")
    statistics = known.new_by_rows(fields) if run.needs_backward else None
    if not run.shapes_only:
        values = known.readable(tiling.used(binding, operands))
        _launch_forward(known, values, written, _first_field(statistics))
    slots = *operands, *outputs
    return Forward(outputs, (*(slots[slot] for slot in binding.saved), statistics), known.noise)


def _launch_forward(
    known: _Layouts, values: Sequence[Any], written: Sequence[Any], statistics: Spec | None
) -> None:
    run, binding = known.run, known.binding
    grid = Grid(known.order, (*values, *written, statistics, known.noise))
    traffic = _traffic(grid, values, written)
    variant, warps, slots, registers = forward_tiling(
        known.kind, grid.width, grid.vector, traffic, run.gpu
    )
    source = None if binding.argument is None else (*values, *written)[binding.argument]
    splits = grid.splits(variant.rows, variant.block, slots)
    run.launch(
        kernels.normalize if variant.eighths else kernels.normalize_wide,
        grid.groups * splits,
        *(grid.views(values), grid.views(written), grid.row_view(statistics)),
        grid.noise(run, known.noise, binding.formula.p),
        *(grid.rows, grid.sizes, splits, grid.width, known.options.eps),
        *(() if variant.eighths else [grid.view(source)]),
        warps=warps,
        CODE=binding.forward,
        VARIANT=variant,
        GROUPED=grid.grouped,
        maxnreg=registers,
    )


def backward(
    run: Run,
    options: RowNormOptions,
    inputs: Sequence[Any],
    saved: Sequence[Any],
    grads: Sequence[Any],
) -> Sequence[Spec | None]:
    known = _Layouts(run, options, inputs)
    code = tiling.backward_code(known.binding, inputs, grads)
    parameters = known.binding.formula.parameters
    written, results = tiling.new_gradients(run, code, known.order, inputs, grads, parameters)
    if any(written) and not run.shapes_only:
        values = known.readable(tiling.backward_values(known.binding, code, inputs, saved))
        statistics = run.with_strides(saved[-1], known.by_rows(saved[-1].shape[-1])[1])
        grads = [known.order.readable(run, grad) for grad in grads]
        _launch_backward(known, code, values, grads, known.aligned(written), statistics)
    return results


def _launch_backward(
    known: _Layouts,
    code: Code,
    values: Sequence[Any],
    grads: Sequence[Any],
    written: Sequence[Any],
    saved_statistics: Spec,
) -> None:
    run, statistics = known.run, _first_field(saved_statistics)
    grid = Grid(known.order, (*values, *grads, *written, statistics, known.noise))
    traffic = _traffic(grid, (*values, *grads), written)
    variant, warps, slots, registers = backward_tiling(
        known.kind, grid.width, grid.vector, traffic, run.gpu
    )
    read = grid.views(values), grid.views(grads)
    recomputed = grid.row_view(statistics), grid.noise(run, known.noise, known.binding.formula.p)
    constants: dict[str, Any] = {"CODE": code, "VARIANT": variant, "GROUPED": grid.grouped}

    row_sums = ABSENT
    if not (variant.eighths or variant.rereads) and code.needs_dz:
        row_sums = grid.row_view(_first_field(known.new_by_rows(2)))
        arguments = *read, *recomputed, row_sums, grid.rows, grid.sizes, grid.width
        programs = grid.groups * grid.rows
        run.launch(
            kernels.wide_row_sums, programs, *arguments, warps=8, **constants, BLOCK=LOOP_BLOCK
        )

    splits = grid.splits(variant.rows, variant.block, slots)
    views, unfinished = grid.gradient_views(run, written, variant.block, splits)
    run.launch(
        kernels.input_grad,
        grid.groups * splits * ceil_div(grid.width, variant.block),
        *(*read, views, *recomputed, row_sums, grid.rows, grid.sizes, splits, grid.width),
        warps=warps,
        maxnreg=registers,
        **constants,
    )
    grid.finish(run, unfinished, variant.block, slots)
