"""Gives a norm a copy of an input that the model goes on to overwrite, as in `x += f(norm(x))`.

The kernels keep a norm's input for backward. torch may keep a cast or centered copy in its place,
and then lets the model write to the input.
"""

from collections.abc import Collection
from dataclasses import replace

from fusedopt.fusion.deferral.graph import Kind, Node
from fusedopt.fusion.deferral.operations import COPY
from fusedopt.fusion.deferral.programs.decomposed import NormFinder
from fusedopt.fusion.deferral.programs.simplifying import Wanted


def _base(node: Node) -> Node:
    while node.kind is Kind.VIEW:
        node = node.args[0]
    return node


def _inputs_of_norms(nodes: list[Node], wanted: Wanted) -> set[Node]:
    """With what they are cast from, since a kernel would read that."""
    finder, found = NormFinder({node for node, exposed in wanted.items() if exposed}), set[Node]()
    for node in reversed(nodes):
        if node.kind in (Kind.ROW_NORM, Kind.CHANNEL_NORM) or (
            node in found and node.name == "cast"
        ):
            found.add(node.args[0])
        elif norm := finder.norm(node):
            found.add(norm.statistic.of)
    return found


def with_copies(
    nodes: list[Node], wanted: Wanted, overwritten: Collection[Node]
) -> tuple[list[Node], Wanted]:
    """A changed copy of the graph, and the wanted nodes' copies in their order."""
    bases, normalized = set(map(_base, overwritten)), _inputs_of_norms(nodes, wanted)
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
