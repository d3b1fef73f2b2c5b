"""The strides that torch gives a result, and where a tensor's rows lie. No Triton.

Specs may stand in for tensors, and sizes may be symbols.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusedopt.runtime.replay.plan import Shape, contiguous_strides
from fusedopt.tracing.formula import Formula

MOST_LEVELS = 3  # of a row's index that a kernel takes apart: batch, head and position, say
MOST_ROWS = 2**31  # it does so in 32 bits


class Level(NamedTuple):
    """Neighbouring dimensions that one stride steps through."""

    size: int
    stride: int


def in_order(tensor: Any, order: Sequence[int]) -> bool:
    """Whether the dimensions lie in memory in this order, outermost first. Gaps are allowed."""
    shape, strides, outer = tensor.shape, tensor.stride(), None
    for dim in order:
        if shape[dim] > 1:
            if outer is not None and strides[dim] >= outer:
                return False
            outer = strides[dim]
    return True


def channels_last_order(rank: int) -> tuple[int, ...]:
    return 0, *range(2, rank), 1


def suggests_channels_last(shape: Shape, strides: Shape) -> bool:
    """Whether torch's `suggest_memory_format`, which Python lacks, would name a channels-last one.

    It also heeds the strides of dimensions of size 1.
    """
    if len(shape) not in (4, 5) or strides[1] == 0:
        return False
    reach = 0
    for dim in channels_last_order(len(shape))[::-1]:
        if strides[dim] < reach or (dim == 0 and reach == strides[1]):
            return False
        reach = strides[dim] * shape[dim]
    return True


def _lies_outside(first: int, second: int, shape: Shape, operands: Sequence[Shape]) -> bool | None:
    """Whether dimension `first` belongs outside `second`; None if no operand has a say."""
    for strides in operands:
        if strides[first] == 0 or strides[second] == 0:
            continue
        if strides[first] != strides[second]:
            return strides[first] > strides[second]
        if shape[first] > shape[second]:
            return True
    return None


def _elementwise_strides(shape: Shape, *operands: Shape) -> Shape:
    """Those of an elementwise operator's result: the first operand that can decide does."""
    inside_out: list[int] = []
    for dim in range(len(shape) - 1, -1, -1):
        inside_out.append(dim)
        place = len(inside_out) - 1
        for other in range(place - 1, -1, -1):
            outside = _lies_outside(inside_out[other], dim, shape, operands)
            if outside:
                inside_out[other], inside_out[place], place = dim, inside_out[other], other
            elif outside is not None:
                break
    strides, step = [0] * len(shape), 1
    for dim in inside_out:
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def broadcast_strides(shape: Shape, strides: Shape, rank: int) -> Shape:
    """For a larger rank, with 0 wherever the tensor has one element."""
    own = (0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return *[0] * (rank - len(shape)), *own


def shape_of(formula: Formula, step: int, operands: Sequence[Any]) -> Shape | None:
    """A step's shape, or None if its operands do not broadcast."""
    full: list[Any] = []  # innermost first
    for source in formula.sources[step]:
        for dim, size in enumerate(tuple(getattr(operands[source], "shape", ()))[::-1]):
            if dim == len(full):
                full.append(size)
            elif full[dim] == 1:
                full[dim] = size
            elif size != 1 and size != full[dim]:
                return None
    return tuple(full[::-1])


def has_one_shape(formula: Formula, operands: Sequence[Any]) -> bool:
    """Whether the outputs, the norm and the dropout all have the full shape, as kernels need."""
    shape = shape_of(formula, formula.results[0], operands)
    for step in (*formula.results[1:], formula.norm, formula.dropout):
        if step is not None and shape_of(formula, step, operands) != shape:
            return False
    return shape is not None


def step_strides(
    formula: Formula,
    operands: Sequence[Any],
    shape: Shape,
    norm_strides: Callable[[Shape], Shape] | None = None,
) -> list[Shape]:
    """The strides that torch would give each step, at the rank of the full `shape`.

    `norm_strides` gives the norm's from its argument's. By default it acts as an elementwise step.
    """
    rank, contiguous = len(shape), contiguous_strides(shape)
    tensors = {s: operands[s] for s in formula.used if hasattr(operands[s], "shape")}
    plain = all(tensor.is_contiguous() for tensor in tensors.values())
    if plain and (norm_strides is None or norm_strides(contiguous) == contiguous):
        return [contiguous] * len(formula.steps)  # right for the steps that have the full shape
    shapes: list[Shape] = []
    found: list[Shape] = []
    for index, (op, args, _) in enumerate(formula.steps):
        if not args:
            own, strides = (
                (t.shape, t.stride()) if (t := tensors.get(index)) is not None else ((), ())
            )
            shapes.append((*[1] * (rank - len(own)), *own)[-rank:] if rank else ())
            found.append((*[0] * (rank - len(own)), *strides)[-rank:] if rank else ())
            continue
        args = args[1:] if op == "assign" else args[:1] if op in ("type_as", "normalized") else args
        own = tuple(
            size if any(shapes[arg][dim] != 1 for arg in args) else 1
            for dim, size in enumerate(shape)
        )
        given = [
            tuple(s if n == m else 0 for s, n, m in zip(found[arg], shapes[arg], own, strict=True))
            for arg in args
        ]
        shapes.append(own)
        if op == "normalized" and norm_strides:
            found.append(norm_strides(given[0]))
        else:
            found.append(
                contiguous_strides(own)
                if op == "masked_fill"
                else _elementwise_strides(own, *given)
            )
    for index in {*formula.results}.intersection(range(formula.operands)):  # copied, without gaps
        found[index] = _elementwise_strides(shape, found[index])
    return found


def output_strides(
    formula: Formula, operands: Sequence[Any], shape: Shape, norm_strides: Any = None
) -> list[Shape]:
    found = step_strides(formula, operands, shape, norm_strides)
    return [found[result] for result in formula.results]


def sum_strides(x: Any, residual: Any) -> Shape:
    """The strides of torch's `residual + f(x)` for an elementwise `f`. `residual` may be None."""
    first = x if residual is None else residual
    if first.is_contiguous():
        return contiguous_strides(x.shape)
    branch = _elementwise_strides(x.shape, x.stride())
    return branch if residual is None else _elementwise_strides(x.shape, first.stride(), branch)


def row_levels(shape: Shape, strides: Shape, row_rank: int) -> list[Level] | None:
    """How to find each row of `row_rank` trailing dimensions, outermost level first.

    None unless each row is contiguous and has memory of its own, and a kernel can find it.
    """
    outer, step = len(shape) - row_rank, 1
    for dim in range(len(shape) - 1, outer - 1, -1):
        if shape[dim] > 1 and strides[dim] != step:
            return None
        step = step * shape[dim]
    levels: list[Level] = []
    for dim in range(outer):
        size, stride = shape[dim], strides[dim]
        if size == 1:
            continue
        if stride == 0:
            return None
        if levels and levels[-1].stride == size * stride:
            size = size * levels.pop().size
        levels.append(Level(size, stride))
    few = len(levels) <= MOST_LEVELS and math.prod([level.size for level in levels]) < MOST_ROWS
    return levels if few else None
