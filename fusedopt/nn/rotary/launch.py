"""Host functions and the tiling of the rotary embedding."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusedopt.nn.core.sums import Scratch
from fusedopt.nn.rotary import kernels
from fusedopt.nn.rotary.kernels import Form, Layout, Level, Side, Tile
from fusedopt.nn.rotary.operator import RotaryOptions, memory_order
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div, contiguous_strides, next_power_of_2
from fusedopt.runtime.replay.record import Forward

# A thread makes one 16-byte access to each half of a 16-bit head. By estimates for an H100, at
# heads of 64 to 256, half as much is 6 to 12% slower, and twice the elements or warps gain 2%.
WARPS, ELEMENTS_PER_THREAD = 4, 16
# From counted instructions: this many tiles hide the cost of a program's sums over its rows.
SUMMED_TILES = 4
SUMMED_LINES = 512  # many programs leave narrow sums, so the last step spreads along the programs


def _empty_like(run: Run, x: Spec, dtype: torch.dtype, order: Sequence[int] = ()) -> Spec:
    order = [*(order or memory_order(x)), x.dim() - 1]
    ordered = contiguous_strides([x.shape[dim] for dim in order])
    return run.empty(x.shape, dtype, tuple(ordered[order.index(dim)] for dim in range(x.dim())))


def _in_rows(run: Run, tensor: Any) -> Any:
    """The tensor, or a copy if the elements of its last dimension are not neighbours."""
    return tensor if tensor is None or tensor.strides[-1] == 1 else run.contiguous(tensor)


def _leading_strides(tensor: Spec | None, rank: int) -> list[int]:
    """For a tensor that broadcasts to this rank. A stride that is never used counts as 0."""
    pairs = zip(tensor.shape[:-1], tensor.strides, strict=False) if tensor else ()
    strides = [0 if size == 1 else stride for size, stride in pairs]
    return [0] * (rank - 1 - len(strides)) + strides


def _vector(tensors: Sequence[Spec | None]) -> int:
    """How many elements, up to 8, divide the offset of every row, whatever the lengths are."""
    steps = [n for t in tensors if t for n in (t.shape[-1], *_leading_strides(t, t.dim()))]
    return next(vector for vector in (8, 4, 2, 1) if all(step % vector == 0 for step in steps))


def _layout(options: RotaryOptions, side: Side, cos: Spec, sin: Spec, tile: Tile) -> Layout:
    rank = side.y.dim()
    prefixes = {options.prefix[0]: options.prefix[1]} if options.prefix else {}
    units = [(t, tile.vector) for t in (side.x, side.y, side.x_grad)]
    units += [(table, tile.table_vector) for table in (cos, sin)]
    strides = [[n // unit for n in _leading_strides(tensor, rank)] for tensor, unit in units]
    levels, unit = [], kernels.UNIT.value
    for dim in reversed(memory_order(side.x or side.y)):
        numbers = side.y.shape[dim], prefixes.get(dim, 0), *(each[dim] for each in strides)
        levels.append(Level(*(number * unit for number in numbers)))
    return Layout(math.prod(side.y.shape[:-1]) * unit, tuple(levels))


def _form(options: RotaryOptions, width: int) -> Form:
    rest = width - 2 * options.pairs
    return Form(
        width=width,
        pairs=options.pairs,
        start=rest if options.last else 0,
        rest=rest,
        rest_start=0 if options.last else 2 * options.pairs,
        interleaved=options.interleaved,
        interleaved_out=options.interleaved_out,
        pair_step=options.pair_step,
        cos_step=options.cos_step,
        sin_step=options.sin_step,
        first_sign=options.signs[0],
        second_sign=options.signs[1],
        has_prefix=bool(options.prefix),
        normalizes=options.norm is not None,
        centered=options.norm == "layer",
        weight_offset=options.weight_offset,
    )


def _rows_and_warps(width: int) -> tuple[int, int]:
    block = next_power_of_2(width)
    warps = max(WARPS, block // (32 * ELEMENTS_PER_THREAD))
    return warps * 32 * ELEMENTS_PER_THREAD // block, warps


def _programs(y: Spec, repeats: int) -> int:
    return ceil_div(math.prod(y.shape[:-1]), _rows_and_warps(y.shape[-1])[0] * repeats)


def _launch(
    run: Run,
    kernel: Any,
    options: RotaryOptions,
    sides: Sequence[Side],
    tables: Sequence[Spec],
    repeats: int = 1,
) -> None:
    cos, sin = (_in_rows(run, table) for table in tables)
    shape = sides[0].y.shape
    form, (rows, warps) = _form(options, shape[-1]), _rows_and_warps(shape[-1])
    lanes = next_power_of_2(form.pairs), next_power_of_2(max(1, form.rest))
    vector = _vector([tensor for side in sides for tensor in (side.x, side.y)])
    tile = Tile(rows, *lanes, vector, _vector([cos, sin]), repeats)
    layouts = [_layout(options, side, cos, sin, tile) for side in sides]
    programs = [_programs(side.y, repeats) for side in sides]
    groups = *(*sides, None)[:2], *(*layouts, None)[:2]
    run.launch(
        kernel, sum(programs), *groups, cos, sin, programs[0], warps=warps, FORM=form, TILE=tile
    )


def _by_side(inputs: Sequence[Any]) -> list[tuple[Any, ...]]:
    """The tensor, weight, bias and eps of q, and of k if there is one."""
    return [side for side in ((inputs[0], *inputs[4:7]), (inputs[1], *inputs[7:10])) if side[0]]


def forward(run: Run, options: RotaryOptions, *inputs: Any) -> Forward:
    sides, saved = [], [*inputs[2:4]]
    orders = options.q_order, options.k_order
    for (x, weight, bias, eps), order in zip(_by_side(inputs), orders, strict=False):
        y = _empty_like(run, x, options.out_dtype, order)
        sides.append(Side(_in_rows(run, x), y, run.contiguous(weight), run.contiguous(bias), eps))
        saved += [sides[-1].x if options.norm else None, sides[-1].weight]
    if not run.shapes_only:
        _launch(run, kernels.rotate, options, sides, inputs[2:4])
    return Forward(tuple(side.y for side in sides), tuple(saved))


def backward(
    run: Run,
    options: RotaryOptions,
    inputs: Sequence[Any],
    saved: Sequence[Any],
    grads: Sequence[Any],
) -> tuple[Spec | None, ...]:
    results: list[list[Spec | None]] = [[None] * 3, [None] * 3]  # of the tensor, weight and bias
    for found, (x, *parameters, _), grad in zip(results, _by_side(inputs), grads, strict=False):
        if grad:
            found[0] = _empty_like(run, x, x.dtype) if x.needs_grad else None
            found[1:] = [
                run.empty(p.shape, p.dtype) if p and p.needs_grad else None for p in parameters
            ]
    (q_grad, *of_q), (k_grad, *of_k) = results
    if any([q_grad, k_grad, *of_q, *of_k]) and not run.shapes_only:
        repeats, sides, scratch = SUMMED_TILES if any([*of_q, *of_k]) else 1, [], Scratch(run)
        for at, (x_grad, *totals) in enumerate(results):
            if x_grad or any(totals):
                (x, weight), grad = saved[2 + 2 * at : 4 + 2 * at], grads[at]
                shape = _programs(grad, repeats), grad.shape[-1]
                partials = [scratch.partials(shape, (0, 1), t) if t else None for t in totals]
                sides.append(Side(x, grad, weight, None, inputs[6 + 3 * at], x_grad, *partials))
        _launch(run, kernels.rotate_grad, options, sides, saved[:2], repeats)
        scratch.finish(SUMMED_LINES)
    return q_grad, k_grad, None, None, *of_q, None, *of_k
