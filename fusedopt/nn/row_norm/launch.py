"""Host functions for LayerNorm and RMSNorm."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusedopt.nn.core import layouts, tiling
from fusedopt.nn.core.binding import Binding, bind
from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.sums import Scratch
from fusedopt.nn.core.tiles import ABSENT
from fusedopt.nn.core.tiling import Grid, Order
from fusedopt.nn.row_norm.kernels import backward as backward_kernels
from fusedopt.nn.row_norm.kernels import forward as forward_kernels
from fusedopt.nn.row_norm.operator import (
    RowNormOptions,
    is_decomposed,
    row_dims,
    upcast_by_autocast,
)
from fusedopt.nn.row_norm.tiling import (
    Tiling,
    Work,
    backward_tiling,
    flat_run,
    forward_tiling,
    shifts,
    summed_lines,
    wide_tiling,
)
from fusedopt.runtime.replay.plan import (
    Gpu,
    Run,
    Shape,
    Spec,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
)
from fusedopt.runtime.replay.record import Forward

READS_ANY_LAYOUT = True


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
        self.run, self.options = run, options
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


def keeps_mask(options: RowNormOptions, operands: Sequence[Any]) -> bool:
    known = _Layouts(Run(0, Gpu(0, 0)), options, operands)
    return known.order.fits(known.order.shape, known.strides[options.formula.dropout or 0])


def _work(
    known: _Layouts, grid: Grid, code: Code, read: Sequence[Any], written: Sequence[Any]
) -> Work:
    """What the tiling depends on. Gives the grid vectors at other widths too, where that pays."""
    groups = grid.wholes(read), grid.wholes(written), grid.wholes(read, by_rows=False)
    each_element = [sum(spec.dtype.itemsize for spec in group) for group in groups]
    options, width = known.options, int(grid.width)
    kind = options.centered, options.eps_mode, width, grid.vector, grid.shifted
    weights = tuple(at for at, value in enumerate(read) if value in groups[2])
    counts = grid.accumulates(written), code.length
    work = Work._make((*kind, *each_element, weights, *counts, known.run.gpu, 0))
    if not grid.lacks_only_width(written):
        return work
    run = 0 if grid.has_row_factors(read) else flat_run(work.width)
    if run or shifts(work, known.noise is not None):
        grid.take_vectors(shifted=not run)
    return work._replace(vector=grid.vector, shifted=grid.shifted, run=run)


def _settings(chosen: Tiling, code: Code) -> dict[str, Any]:
    """The keywords that all launches have."""
    limits = {"warps": chosen.warps, "maxnreg": chosen.registers}
    return {**limits, "CODE": code, "VARIANT": chosen.variant}


def _first_field(spec: Spec | None) -> Spec | None:
    return spec and replace(spec, shape=spec.shape[:-1], strides=spec.strides[:-1])


def forward(run: Run, options: RowNormOptions, *operands: Any) -> Forward:
    known = _Layouts(run, options, operands)
    binding = known.binding
    written, outputs = tiling.new_outputs(run, binding, known.order, known.strides)
    fields = 1 + options.centered + (options.eps_mode != "root")
    shape, strides = known.by_rows(fields)
    statistics = run.empty(shape, torch.float32, strides) if run.needs_backward else None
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
    work = _work(known, grid, binding.forward, values, written)
    chosen = forward_tiling(work)
    inputs, outputs = grid.read_views(run, Scratch(run), values), grid.views(written)
    noise = grid.noise(run, known.noise, binding.formula.p)
    tensors = inputs, outputs, grid.row_view(statistics), noise
    splits, settings = grid.splits(chosen.rows, 1, chosen.slots), _settings(chosen, binding.forward)
    numbers = splits, grid.width, known.options.eps
    if work.run:
        flat = *tensors, grid.rows, chosen.step, *numbers
        run.launch(forward_kernels.normalize_flat, splits, *flat, **settings)
        return
    kernel, arguments = forward_kernels.normalize, [*tensors, grid.rows, grid.sizes, *numbers]
    if chosen.variant.eighths is None:
        source = ABSENT if binding.argument is None else (*inputs, *outputs)[binding.argument]
        if grid.shifted and not source.padded:  # an output's last vector would reach past its end
            source = ABSENT
        kernel, arguments = forward_kernels.normalize_wide, [*arguments, source]
    run.launch(kernel, grid.groups * splits, *arguments, **settings, GROUPED=grid.grouped)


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
    work = _work(known, grid, code, (*values, *grads), written)
    scratch, row_sums = Scratch(run), ABSENT
    inputs = grid.read_views(run, scratch, (*values, *grads))
    read = inputs[: len(values)], inputs[len(values) :]
    recomputed = grid.row_view(statistics), grid.noise(run, known.noise, known.binding.formula.p)

    def launch(kernel: Any, chosen: Tiling, blocks: int, first: int, end: int) -> None:
        """For the columns `range(first, end)`, which `blocks` programs share."""
        splits, settings = grid.splits(chosen.rows, blocks, chosen.slots), _settings(chosen, code)
        gradients = written if first < end else [None] * len(written)
        views = grid.gradient_views(scratch, gradients, chosen.variant.block, splits, (first, end))
        if work.run:
            rest: tuple[Any, ...] = grid.rows, chosen.step, splits, grid.width
        else:
            rest = row_sums, grid.rows, grid.sizes, splits, grid.width
            settings["GROUPED"] = grid.grouped
        programs = grid.groups * splits * blocks
        run.launch(kernel, programs, *read, views, *recomputed, *rest, **settings)

    narrow, done, terms = backward_tiling(work), 0, 0
    if narrow.variant.eighths is None and code.needs_dz:
        wide = wide_tiling(work, grid.have_columns(written))
        serves_all = wide.variant.held * wide.variant.block >= work.reach
        done, terms = grid.width if serves_all else wide.variant.served, wide.slots
        if done < grid.width:
            shape, strides = known.by_rows(2)
            part, start = scratch.part(shape)
            row_sums = grid.row_view(_first_field(replace(part, strides=strides)), start)
            narrow = narrow._replace(variant=replace(narrow.variant, skipped=done))
        launch(backward_kernels.wide_input_grad, wide, 1, 0, done)
    if done < grid.width:
        blocks = ceil_div(work.reach - done, narrow.variant.block)
        kernel = backward_kernels.flat_input_grad if work.run else backward_kernels.input_grad
        launch(kernel, narrow, blocks, done, grid.width)
        terms = terms or narrow.slots // blocks
    # A gradient for each sample or row has few terms, unless the batch is small.
    adapts = grid.grouped or not grid.have_columns(written)
    scratch.finish(summed_lines(grid.width, terms), adapts)
