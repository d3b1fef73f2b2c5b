"""Host functions of the pointwise family."""

import functools
from collections.abc import Sequence
from typing import Any

from fusedopt.nn.core import layouts, tiling
from fusedopt.nn.core.binding import Binding, bind
from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.tiles import View
from fusedopt.nn.core.tiling import Grid, Order
from fusedopt.nn.pointwise import kernels
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div, next_power_of_2
from fusedopt.runtime.replay.record import Forward

READS_ANY_LAYOUT = True

# Two 16-byte accesses to each 16-bit tensor for each of 128 threads. Reasoned, not measured: one
# access a thread already saturates memory in a plain copy, and two leave room for Philox.
TILE = 2048
# A program that sums keeps a tile for each sum in registers, so its tile is smaller. Its block is
# narrow, since it leaves a partial sum for each column. From counts of registers and bytes.
SUMMING_TILE, SUMMING_BLOCK = 1024, 128
SUMMING_PROGRAMS = 8  # on each multiprocessor
STAGES = 3


def bound(options: Any, operands: Sequence[Any], autocast: bool) -> Binding:
    formula = options.formula
    shape = layouts.shape_of(formula, formula.results[0], operands)
    return bind(formula, operands, shape, autocast)


def _layouts(binding: Binding, operands: Sequence[Any]) -> tuple[Order, Any, Spec | None]:
    formula = binding.formula
    shape: Any = layouts.shape_of(formula, formula.results[0], operands)
    strides = layouts.step_strides(formula, operands, shape)
    order = Order.of(shape, strides[formula.results[0]])
    return order, strides, tiling.noise_layout(binding, order, strides)


@functools.lru_cache(256)
def _block(width: int, widest: int) -> int:
    """The most columns that waste at most an eighth of the lanes. 32 still fill two sectors."""
    block = min(widest, max(8, next_power_of_2(width)))
    while block > 32 and 8 * (-width % block) > width:
        block //= 2
    return block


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
    binding: Binding,
    code: Code,
    order: Order,
    noise: Spec | None,
    values: Sequence[Any],
    grads: Sequence[Any],
    results: Sequence[Any],
) -> None:
    """Forward if there are no `grads`, and else backward."""
    values, grads = ([order.readable(run, each) for each in group] for group in (values, grads))
    p = binding.formula.p
    if _is_flat(order, (*values, *grads), (*results, noise)):

        def view(value: Any) -> View | None:
            flag = 0 if type(value) is Spec and value.shape == order.shape else None
            return value and View(value, flag, flag, None)

        groups = (tuple(map(view, group)) or None for group in (values, grads, results))
        count = Spec.numel(next(filter(None, results)))
        arguments = *groups, tiling.noise_of(run, view(noise), p), count
        run.launch(kernels.pointwise, ceil_div(count, TILE), *arguments, CODE=code, BLOCK=TILE)
        return
    grid = Grid(order, (*values, *grads, *results, noise), widens=True)
    walks = grid.accumulates(results) > 0
    block = _block(grid.width, SUMMING_BLOCK if walks else TILE // 4)
    rows = (SUMMING_TILE if walks or grid.vector < 4 else TILE) // block
    slots = SUMMING_PROGRAMS * run.gpu.multiprocessors
    splits = grid.splits(rows, block, slots) if walks else ceil_div(grid.rows, rows)
    views, unfinished = grid.gradient_views(run, results, block, splits)
    run.launch(
        kernels.pointwise_tiles,
        grid.groups * splits * ceil_div(grid.width, block),
        *(grid.views(values), grid.views(grads) or None, views, grid.noise(run, noise, p)),
        *(grid.rows, grid.sizes, splits, grid.width),
        CODE=code,
        ROWS=rows,
        BLOCK=block,
        VECTOR=grid.vector,
        STAGES=(STAGES if grid.vector == 8 else 1) if walks else None,
    )
    grid.finish(run, unfinished, block, slots)


def forward(run: Run, options: Any, *operands: Any) -> Forward:
    binding = bound(options, operands, run.autocast)
    order, strides, noise = _layouts(binding, operands)
    written, outputs = tiling.new_outputs(run, binding, order, strides)
    if not run.shapes_only:
        values = tiling.used(binding, operands)
        _launch(run, binding, binding.forward, order, noise, values, (), written)
    slots = *operands, *outputs
    return Forward(outputs, tuple(slots[slot] for slot in binding.saved), noise)


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> Sequence[Spec | None]:
    binding = bound(options, inputs, run.autocast)
    code = tiling.backward_code(binding, inputs, grads)
    order, _, noise = _layouts(binding, inputs)
    written, results = tiling.new_gradients(run, code, order, inputs, grads)
    if any(written) and not run.shapes_only:
        values = tiling.backward_values(binding, code, inputs, saved)
        _launch(run, binding, code, order, noise, values, grads, written)
    return results
