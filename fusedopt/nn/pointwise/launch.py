"""Host functions of the pointwise family."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusedopt.nn.core import layouts, references, tiling
from fusedopt.nn.core.binding import Binding, bind
from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.sums import Scratch
from fusedopt.nn.core.tiles import View
from fusedopt.nn.core.tiling import Grid, Order
from fusedopt.nn.pointwise import kernels
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div
from fusedopt.runtime.replay.record import Forward

READS_ANY_LAYOUT = True

# Two 16-byte accesses to each 16-bit tensor for each of 128 threads. By estimates for an H100, one
# access is up to 2% slower with dropout, and four, which take twice the code, gain under 1%.
TILE = 2048
# A program that sums keeps a tile for each sum in registers, so its tile is smaller. From counts
# of registers and bytes.
SUMMING_TILE = 1024
SUMMING_PROGRAMS, SUMMING_REGISTERS = 6, 80  # the programs on a multiprocessor fill its registers
STAGES = 3
SUMMED_LINES = 256  # for any width, as it may be a length. Others are estimated within 1% of it.


class _Layouts:
    """What both directions derive from forward's operands."""

    def __init__(self, options: Any, operands: Sequence[Any], autocast: bool) -> None:
        formula = options.formula
        shape: Any = layouts.shape_of(formula, formula.results[0], operands)
        self.strides = layouts.step_strides(formula, operands, shape)
        self.order = order = Order.of(shape, self.strides[formula.results[0]])
        self.binding: Binding = bind(formula, operands, shape, autocast, saves_bit=True)
        if self.binding.bit and not (order.columns and shape[order.columns[0]] % 8 == 0):
            self.binding = bind(formula, operands, shape, autocast)  # a byte would straddle rows
        self.noise = tiling.noise_layout(self.binding, order, self.strides)

    def numbering(self, bits: Spec | None) -> Spec | None:
        """The bits, with the layout of the elements that they stand for."""
        shape = self.order.shape
        return bits and replace(bits, shape=shape, strides=self.order.dense(shape))


def bound(options: Any, operands: Sequence[Any], autocast: bool) -> Binding:
    return _Layouts(options, operands, autocast).binding


def unpacked(options: Any, operands: Sequence[Any], autocast: bool, bits: Tensor) -> Tensor:
    """The saved bits as booleans of the full shape."""
    order = _Layouts(options, operands, autocast).order
    return references.unpacked(bits).as_strided(order.shape, order.dense(order.shape))


def _block(width: int, vector: int) -> int:
    """A tile's columns. There are few choices, since the width may be a sequence's length.

    Narrow blocks spread the loads of a weight over many rows, and leave few partial sums. Very wide
    tensors may have few rows. 32 columns waste fewer lanes of a short row, but where rows start
    anywhere, they share a third of their sectors with other programs.
    """
    if width >= 16384:
        return 512
    return 128 if width >= (384 if vector == 8 else 64) or width % 128 == 0 else 32


def keeps_mask(options: Any, operands: Sequence[Any]) -> bool:
    known = _Layouts(options, operands, False)
    return known.order.fits(known.order.shape, known.strides[options.formula.dropout])


def _is_flat(order: Order, read: Sequence[Any], written: Sequence[Any]) -> bool:
    dense = order.dense(order.shape)
    arrays = [each for each in read if type(each) is Spec and each.numel() != 1]
    return all(
        each.shape == order.shape and each.has_strides(dense)
        for each in (*arrays, *written)
        if each
    )


def _launch(
    run: Run,
    known: _Layouts,
    code: Code,
    values: Sequence[Any],
    grads: Sequence[Any],
    results: Sequence[Any],
    bits: Spec | None,
) -> None:
    """Forward if there are no `grads`, and else backward."""
    order, noise, bits = known.order, known.noise, known.numbering(bits)
    values, grads = ([order.readable(run, each) for each in group] for group in (values, grads))
    p = known.binding.formula.p
    if _is_flat(order, (*values, *grads), (*results, noise)):

        def view(value: Any) -> View:
            flag = 0 if type(value) is Spec and value.shape == order.shape else None
            return View(value, flag, flag, None)

        groups = (tuple(map(view, group)) or None for group in (values, grads, results))
        count = Spec.numel(next(filter(None, results)))
        arguments = *groups, tiling.noise_of(run, view(noise), p), view(bits), count
        run.launch(kernels.pointwise, ceil_div(count, TILE), *arguments, CODE=code, BLOCK=TILE)
        return
    grid = Grid(order, (*values, *grads, *results, noise, bits), any_width=True)
    walks = grid.accumulates(results) > 0
    block = _block(grid.width, grid.vector)
    rows = (SUMMING_TILE if walks or grid.vector == 1 else TILE) // block
    slots = SUMMING_PROGRAMS * run.gpu.multiprocessors if walks else 0
    blocks, scratch = ceil_div(grid.width, block), Scratch(run)
    splits = grid.splits(rows, blocks, slots)
    views = grid.gradient_views(scratch, results, block, splits)
    run.launch(
        kernels.pointwise_tiles,
        grid.groups * splits * blocks,
        *(grid.views(values), grid.views(grads) or None, views, grid.noise(run, noise, p)),
        *(grid.view(bits), grid.rows, grid.sizes, splits, grid.width),
        CODE=code,
        ROWS=rows,
        BLOCK=block,
        VECTOR=grid.vector,
        maxnreg=SUMMING_REGISTERS if walks else None,
        STAGES=(STAGES if grid.vector == 8 else 1) if walks else None,
    )
    scratch.finish(SUMMED_LINES, adapts=True)


def forward(run: Run, options: Any, *operands: Any) -> Forward:
    known = _Layouts(options, operands, run.autocast)
    binding = known.binding
    written, outputs = tiling.new_outputs(run, binding, known.order, known.strides)
    bits = run.empty((outputs[0].numel() // 8,), torch.uint8) if binding.bit else None
    if not run.shapes_only:
        _launch(run, known, binding.forward, tiling.used(binding, operands), (), written, bits)
    slots = *operands, *outputs
    return Forward(outputs, (*(slots[slot] for slot in binding.saved), bits), known.noise)


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> Sequence[Spec | None]:
    known = _Layouts(options, inputs, run.autocast)
    code = tiling.backward_code(known.binding, inputs, grads)
    written, results = tiling.new_gradients(run, code, known.order, inputs, grads)
    if any(written) and not run.shapes_only:
        values = tiling.backward_values(known.binding, code, inputs, saved)
        _launch(run, known, code, values, grads, written, run.contiguous(saved[-1]))
    return results
