"""The shapes and strides that torch gives its results.

Specs may stand in for tensors, and sizes may be symbols.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from fusedopt.runtime.replay.plan import Shape, contiguous_strides
from fusedopt.tracing.formula import SHAPED_BY_FIRST, Formula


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


def _padded(tensor: Any, rank: int) -> tuple[Shape, Shape]:
    """The shape and strides of a tensor, or of None, at a given rank."""
    shape, strides = ((), ()) if tensor is None else (tensor.shape, tensor.stride())
    return (*[1] * rank, *shape)[len(shape) :], (*[0] * rank, *strides)[len(shape) :]


def step_strides(
    formula: Formula,
    operands: Sequence[Any],
    shape: Shape,
    norm_strides: Callable[[Shape], Shape] | None = None,
) -> list[Shape]:
    """The strides that torch would give each step that has the full `shape`.

    `norm_strides` gives the norm's from its argument's. By default it acts as an elementwise step.
    """
    contiguous = contiguous_strides(shape)
    tensors = {slot: operands[slot] for slot in formula.used if hasattr(operands[slot], "shape")}
    plain = all(tensor.is_contiguous() for tensor in tensors.values())
    if plain and (norm_strides is None or norm_strides(contiguous) == contiguous):
        return [contiguous] * len(formula.steps)
    layouts: list[tuple[Shape, Shape]] = []
    for index, (op, args, _) in enumerate(formula.steps):
        if not args:
            layouts.append(_padded(tensors.get(index), len(shape)))
            continue
        deciding = args[1:] if op == "assign" else args[:1] if op in SHAPED_BY_FIRST else args
        given = [layouts[arg] for arg in deciding]
        own = tuple(
            size if any(sizes[dim] != 1 for sizes, _ in given) else 1
            for dim, size in enumerate(shape)
        )
        steps = [
            tuple(step if n == m else 0 for step, n, m in zip(strides, sizes, own, strict=True))
            for sizes, strides in given
        ]
        if op == "normalized" and norm_strides:
            layouts.append((own, norm_strides(steps[0])))
        elif op == "masked_fill" or (op == "pow" and _is_number(formula, args[0], tensors)):
            layouts.append((own, contiguous_strides(own)))
        else:
            layouts.append((own, _elementwise_strides(own, *steps)))
    found = [strides for _, strides in layouts]
    for index in {*formula.results}.intersection(tensors):  # an operand is copied, without gaps
        found[index] = _elementwise_strides(shape, found[index])
    return found


def _is_number(formula: Formula, step: int, tensors: Collection[int]) -> bool:
    return not any(source in tensors for source in formula.sources[step])


def output_strides(
    formula: Formula, operands: Sequence[Any], shape: Shape, norm_strides: Any = None
) -> list[Shape]:
    found = step_strides(formula, operands, shape, norm_strides)
    return [found[result] for result in formula.results]
