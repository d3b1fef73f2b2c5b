"""The shapes of deferred results. Each function gives None where torch would raise."""

import functools
import operator
from typing import Any, NamedTuple

import torch

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Operation
from fusedopt.runtime.compat import torch_modes

_remembered = functools.lru_cache(maxsize=2**14)  # a few for each batch size and length
_BASIC = frozenset({int, slice, type(None), type(...)})
_INDICES = _BASIC | {torch.memory_format}


@_remembered
def broadcast(first: torch.Size, second: torch.Size) -> torch.Size | None:
    extra = len(first) - len(second)
    pairs = list(zip((1,) * -extra + first, (1,) * extra + second, strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return torch.Size(b if a == 1 else a for a, b in pairs)


@_remembered
def linear(shape: torch.Size, outputs: int, inputs: int) -> torch.Size | None:
    return shape[:-1] + (outputs,) if shape and shape[-1] == inputs else None  # noqa: RUF005


@_remembered
def convolution(shape: torch.Size, weight: torch.Size, settings: Any) -> torch.Size | None:
    """For batched input. `settings` are the stride, the padding, the dilation and the groups."""
    *options, groups = settings
    rank = len(weight) - 2
    if len(shape) != len(weight) or shape[1] != weight[1] * groups:
        return None
    if isinstance(options[1], str):
        if options[1] == "same":
            return torch.Size((shape[0], weight[0], *shape[2:]))
        options[1] = 0
    options = [(each,) * rank if type(each) is int else each for each in options]
    if not all(type(each) is tuple and len(each) == rank for each in options) or 0 in options[0]:
        return None
    sizes = [
        (size + 2 * padding - dilation * (window - 1) - 1) // stride + 1
        for size, window, stride, padding, dilation in zip(
            shape[2:], weight[2:], *options, strict=True
        )
    ]
    return torch.Size((shape[0], weight[0], *sizes)) if min(sizes) > 0 else None


class Viewed(NamedTuple):
    shapes: Any  # a size, or a tuple of sizes for a split
    # For each dimension of the input, counted from the end, where it goes if it is sure to last.
    # `unbind` has only the dimension that it takes away.
    moves: tuple[Any, ...]
    take: operator.methodcaller


def is_basic_index(index: Any) -> bool:
    """Whether it gives a view. A sequence or a boolean inside it picks elements."""
    return _BASIC.issuperset(map(type, index if type(index) is tuple else [index]))


def frozen(value: Any) -> Any:
    """A view's argument in a form that can be hashed."""
    if type(value) is slice:
        return slice, value.start, value.stop, value.step
    return tuple(map(frozen, value)) if type(value) in (tuple, list) else value


def _thawed(value: Any) -> Any:
    if not isinstance(value, tuple):
        if type(value) not in _INDICES:
            raise TypeError  # as an exception, it keeps a tensor out of the cache
        return value
    if value and value[0] is slice:
        return slice(*map(_thawed, value[1:]))
    return tuple(map(_thawed, value))


@_remembered
def view(operation: Operation, shape: torch.Size, args: Any, keywords: Any) -> Viewed | None:
    """Raises `TypeError` if an argument cannot be hashed, or is more than a plain index."""
    given = _thawed(args), {name: _thawed(value) for name, value in keywords}
    rank, take = len(shape), operator.methodcaller(operation.name, *given[0], **given[1])
    with torch_modes.unwatched():
        try:
            result = take(torch.empty(shape, device="meta"))
        except (RuntimeError, IndexError, ValueError):
            return None
        if operation.name in operations.SPLITS:
            dim = (*given[0], *given[1].values(), 0)[0] if operation.name == "unbind" else None
            moves: Any = () if dim is None else (dim % rank - rank,)
            return Viewed(tuple(each.shape for each in result), moves, take)
        if operation.name in operations.PERMUTATIONS:
            order = take(torch.empty([*range(2, rank + 2)], device="meta"))
            moves = [(size - 2 - rank, at - rank) for at, size in enumerate(order.shape)]
            return Viewed(result.shape, tuple(moves), take)
    lasts = operation.name in operations.RESHAPES and result.shape[-1:] == shape[-1:] != ()
    return Viewed(result.shape, ((-1, -1),) * lasts, take)
