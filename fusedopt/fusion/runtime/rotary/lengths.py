"""Lets one recipe serve every batch size and length, since learning one takes milliseconds.

This is only for statements that the analysis has shown to read no size but a last dimension's, so
that no length can make them take another path.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusedopt.fusion.runtime.rotary.recipes import Recipe


def sizes_of(tensors: Sequence[Tensor]) -> list[int]:
    """Strides count too, since a table's offset may be a multiple of one."""
    return [size for tensor in tensors for size in (*tensor.shape, *tensor.stride())]


def family_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What layouts must share to share a recipe: how they broadcast, and their order in memory."""
    sizes = [0, 1, *(size for tensor in tensors for size in tensor.shape)]
    family: list[Any] = [*map(sizes.index, sizes)]
    for tensor in tensors:
        strides = tensor.stride()
        order = sorted({0, 1, *strides})
        family.append((tensor.shape[-1:], strides[-1:], *map(order.index, strides)))
    return tuple(family)


@dataclass
class SharedRecipe:
    """A size is free once two of its values have led to the same recipe."""

    recipe: Recipe
    sizes: list[int | None]

    def serves(self, sizes: Sequence[int]) -> bool:
        return all(own in (None, size) for own, size in zip(self.sizes, sizes, strict=True))

    def widen(self, sizes: Sequence[int]) -> None:
        pairs = zip(self.sizes, sizes, strict=True)
        self.sizes = [own if own == size else None for own, size in pairs]
