"""Gives a norm a copy of an input that the model goes on to overwrite, as in `x += f(norm(x))`.

The kernels keep a norm's input for backward. torch may keep a cast or centered copy in its place,
and then lets the model write to the input.
"""

from collections.abc import Collection
from dataclasses import replace

from fusedopt.fusion.deferral.graph import Kind, Node
from fusedopt.fusion.deferral.operations import COPY
from fusedopt.fusion.deferral.programs.simplifying import Wanted

_NORMS = Kind.ROW_NORM, Kind.CHANNEL_NORM, Kind.REDUCTION
_INSIDE_NORMS = {"cast", "pow", "square", "mul"}  # between a decomposed norm's input and its mean


def _base(node: Node) -> Node:
    while node.kind is Kind.VIEW:
        node = node.args[0]
    return node


def with_copies(
    nodes: list[Node], wanted: Wanted, overwritten: Collection[Node]
) -> tuple[list[Node], Wanted]:
    """A changed copy of the graph, and the wanted nodes' copies in their order."""
    bases, normalized = set(map(_base, overwritten)), set[Node]()
    for node in reversed(nodes):
        if node.kind in _NORMS:
            normalized.add(node.args[0])
        elif node in normalized and node.name in _INSIDE_NORMS:
            normalized.update(each for each, whole in node.edges if whole)
    graph: list[Node] = []
    new: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}

    def argument(old: Node, reader: Node) -> Node:
        source = new.get(old, old)
        if reader.kind is Kind.VIEW or old not in normalized or _base(old) not in bases:
            return source
        if old not in copies:
            copies[old] = replace(
                source, operation=COPY, args=(source,), settings=None, whole=(True,)
            )
            graph.append(copies[old])
        return copies[old]

    for node in nodes:
        args = [argument(each, node) if isinstance(each, Node) else each for each in node.args]
        new[node] = replace(node, args=tuple(args))
        graph.append(new[node])
    return graph, {new[node]: exposed for node, exposed in wanted.items()}
