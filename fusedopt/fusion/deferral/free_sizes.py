"""Tells whether a step also holds for other batch sizes and lengths.

csrc/host/free_sizes.h picks a call's *free* sizes. The key says only where each of them occurs, in
the shapes and in the integer arguments, and each differs from all other integers there. So the key
settles every test of sizes for equality. If a recorder does nothing else with free sizes than to
test and copy them, its step holds for any others, once those are put in their place.
"""

from collections.abc import Collection
from typing import Any

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Kind, Node
from fusedopt.fusion.runtime.calls import SMALL_PROJECTION
from fusedopt.fusion.runtime.deferred import Bundle


def only_copies(
    free: Collection[int], nodes: list[Node], function: Any, args: Any, kwargs: Any, result: Any
) -> bool:
    """Whether a call that has recorded these nodes has only tested and copied the free sizes."""
    if not args or _mentions([*kwargs.values()], free):
        return False
    view = nodes[0].name if nodes and nodes[0].kind is Kind.VIEW else None
    if view in operations.RESHAPES or view in operations.PERMUTATIONS:
        return _keeps(free, args[0], result)
    if _mentions(args, free):
        return False
    if view:  # a slice, or a split into one piece, may leave a size whole only while it is small
        is_split = type(result) is Bundle and len(result) > 1
        return is_split and all(_keeps(free, args[0], piece) for piece in result)
    if type(result) is int:
        return function in ("size", "dim")
    return not any(map(_computes_with_sizes, nodes))


def is_small(nodes: list[Node], result: Any) -> bool | None:
    """Whether a linear layer's result is small enough to merge it with another layer.

    That is the one test of a product of sizes, so C++ makes it again for each call. None if the
    call is no layer without a bias.
    """
    may_merge = any(node.kind is Kind.MATMUL and node.args[2] is None for node in nodes)
    return result.numel() <= SMALL_PROJECTION if may_merge else None


def _mentions(value: Any, free: Collection[int]) -> bool:
    if isinstance(value, tuple | list):
        return any(_mentions(each, free) for each in value)
    return type(value) is int and value in free


def _keeps(free: Collection[int], viewed: Any, view: Any) -> bool:
    """Whether a view has each free size as often as its tensor.

    Only then is a `-1`, or a piece's size, the same for all free sizes. `x.view(-1, width)` merges
    two of them, and `x.view(length, -1, 2)` may infer a size that equals the length by chance.
    """
    return all(viewed.shape.count(size) == view.shape.count(size) for size in free)


def _computes_with_sizes(node: Node) -> bool:
    if node.kind is Kind.REDUCTION:  # it may keep the size of its dimension
        return node.settings.size is not None and node.settings.dim != -1
    return node.name == "convolution"
