"""Splits a graph into kernels, and the nodes that torch runs between them.

Elementwise nodes join the groups of their arguments, with at most one norm and one dropout to a
group. A group is closed, and takes its place in the order, when anything else needs its values.
"""

import functools
from dataclasses import dataclass, field

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Constants, Kind, Node, Operation, Saves
from fusedopt.fusion.deferral.operations import BIAS, CAST, COPY, DROPOUT, MUL
from fusedopt.fusion.deferral.programs.simplifying import FUSABLE, Wanted, consumers_of
from fusedopt.tracing.formula import trace
from fusedopt.tracing.language import TraceError

MOST_OPERANDS = 12  # each holds registers for the whole kernel


@dataclass(eq=False)
class Group:
    """Nodes of one shape, and the smaller ones that only they read, such as `1 + weight`."""

    members: list[Node]  # arguments before their readers
    broadcast: set[Node] = field(default_factory=set)  # the smaller ones

    @property
    def norms(self) -> list[Node]:
        return [node for node in self.members if node.kind is not Kind.ELEMENTWISE]

    @property
    def dropouts(self) -> list[Node]:
        return [node for node in self.members if node.operation is DROPOUT]

    @property
    def operands(self) -> list[Node]:
        inside = set(self.members)
        found = (each for node in self.members for each in node.operands if each not in inside)
        return list(dict.fromkeys(found))

    def joined(self, other: "Group", is_broadcast: bool) -> "Group":
        smaller = set(other.members) if is_broadcast else other.broadcast
        return Group(other.members + self.members, self.broadcast | smaller)


@functools.cache
def _is_traceable(operation: Operation, constants: Constants | None) -> bool:
    args, keywords = constants or Constants()
    try:
        trace(lambda x: operation.function(x, *args, **dict(keywords)), 1)
    except TraceError:
        return False
    return True


def _saved_by_torch(node: Node) -> list[Node]:
    """The arguments that torch's own backward of this node keeps."""
    saves, operands = node.operation.saves, node.operands
    if not node.needs_grad or saves in (Saves.NOTHING, Saves.RESULT):
        return []
    if saves is Saves.ARGUMENTS:
        return operands
    first, second = node.args
    kept = [first] * getattr(second, "needs_grad", False)
    kept += [second] * (saves is Saves.QUOTIENT or getattr(first, "needs_grad", False))
    return [each for each in kept if each in operands]


def _needed_by_kernel(node: Node) -> list[Node]:
    recomputed = node.needs_grad and node.operation.saves is Saves.RESULT
    return node.operands if recomputed else _saved_by_torch(node)


def _stays(given: Node) -> bool:
    """Whether an input is taken to last until backward: a number, or a layer's or trained weight.

    A frozen parameter in plain arithmetic may be a running average, as a buffer may.
    """
    return given.is_parameter and (given.needs_grad or given.dtype is None)


def _overwritable(nodes: list[Node], wanted: Wanted) -> set[Node]:
    """What other code can reach, and may overwrite before backward since torch does not keep it."""
    bases: dict[Node, Node] = {}
    for node in nodes:
        if node.kind is Kind.VIEW:
            bases[node] = bases.get(node.args[0], node.args[0])
    everything = {*nodes, *(each for node in nodes for each in node.operands)}
    given = [node for node in everything if node.kind is Kind.INPUT and not _stays(node)]
    reachable = {bases.get(node, node) for node in (*given, *wanted)}
    for node in nodes:
        for kept in _saved_by_torch(node) if node.kind is not Kind.MATMUL else ():
            while kept.operation is CAST and node.kind is not Kind.ELEMENTWISE:
                kept = kept.args[0]  # a norm keeps its 16-bit input
            reachable.discard(bases.get(kept, kept))
        if node.needs_grad and node.operation.saves is Saves.RESULT:
            reachable.discard(node)
    return {node for node in everything if bases.get(node, node) in reachable}


class Grouping:
    def __init__(self, nodes: list[Node], wanted: Wanted) -> None:
        self.wanted, self.consumers = wanted, consumers_of(nodes)
        self.overwritable = _overwritable(nodes, wanted)
        # Members that backward could recompute only from something overwritable.
        self.fragile: set[Node] = set()
        self.in_layers: set[Node] = set()  # the nodes that a norm or a matmul comes before
        self.open: dict[Node, Group] = {}
        self.steps: list[Node | Group] = []
        for node in nodes:
            self._add(node)
        for node in nodes:
            self._close(node)

    def _add(self, node: Node) -> None:
        is_layer = node.kind in (Kind.MATMUL, Kind.ROW_NORM, Kind.CHANNEL_NORM)
        if is_layer or not self.in_layers.isdisjoint(node.operands):
            self.in_layers.add(node)
        if not self._is_fusable(node):
            for operand in node.operands:
                self._close(operand)
            self.steps.append(node)
            return
        group = Group([node])
        for operand in node.operands:
            other = self.open.get(operand)
            if other is None or operand in group.members:
                continue
            same_shape = all(whole for arg, whole in node.edges if arg in other.members)
            joined = group.joined(other, not same_shape)
            if self._may_join(node, other, same_shape) and _fits_a_kernel(joined):
                group = joined
            else:
                self._close(operand)
        if node.operation is DROPOUT:  # random numbers are drawn in their order
            for each in [n for n in self.open if n.operation is DROPOUT]:
                self._close(each)
        self.open.update(dict.fromkeys(group.members, group))
        inherited = [each in self.fragile for each in node.operands if each in group.members]
        reachable = not self.overwritable.isdisjoint(node.operands)
        if node.kind is Kind.ELEMENTWISE and (reachable or any(inherited)):
            self.fragile.add(node)
        if self.wanted.get(node):  # its gradient is whole only if each reader takes it from outside
            self._close(node)

    def _is_fusable(self, node: Node) -> bool:
        if node.operation is COPY:
            return False
        if node.kind not in FUSABLE or not self.overwritable.isdisjoint(_needed_by_kernel(node)):
            return node.kind in FUSABLE[1:]
        unary = operations.UNARY.get(node.name) is node.operation
        return not unary or _is_traceable(node.operation, node.settings)

    def _may_join(self, node: Node, other: Group, same_shape: bool) -> bool:
        needed = [each for each in _needed_by_kernel(node) if each in other.members]
        # A row norm's kernel writes such an argument out, and a channel norm's keeps ReLU's signs.
        has_signs = node.name == "relu" and any(n.kind is Kind.CHANNEL_NORM for n in other.norms)
        if not (self.fragile.isdisjoint(needed) or has_signs or node.kind is Kind.ROW_NORM):
            return False
        live = [each for each in other.members if each in self.wanted]
        inside = {node, *other.members}
        live += [each for each in other.members if not inside.issuperset(self.consumers[each])]
        if same_shape:  # a kernel's results all need a gradient, if any does
            return all(each.needs_grad == node.needs_grad for each in live)
        tensors = [each for each in other.operands if each.dtype or each.needs_grad]
        return not (live or other.norms or other.dropouts) and len(tensors) == 1

    def _close(self, node: Node) -> None:
        if group := self.open.get(node):
            for member in group.members:
                del self.open[member]
            self.steps += [group] if self._saves_time(group) else group.members

    def _saves_time(self, group: Group) -> bool:
        """Whether torch would make at least two passes. Masks and tables are left to it."""
        if group.norms or group.dropouts:
            return True
        whole = [node for node in group.members if node not in group.broadcast]
        if not any(node.ndim and (node.needs_grad or node in self.in_layers) for node in whole):
            return False
        passes = 0
        for node in whole:
            # torch sums the gradient of a broadcast operand in a pass of its own.
            sums = sum(arg.needs_grad for arg, whole in node.edges if not whole)
            passes += sums if node.operation is BIAS else 1 + sums * (node.operation is MUL)
            outside = [each for each in self.consumers[node] if each not in group.members]
            free = node.operation.saves is Saves.NOTHING and node.operation is not CAST
            passes += node.needs_grad and not free and len(outside) > 1
        return passes > 1


def _fits_a_kernel(group: Group) -> bool:
    few = len(group.operands) <= MOST_OPERANDS
    return few and len(group.norms) <= 1 and len(group.dropouts) <= 1
