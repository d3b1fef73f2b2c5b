"""Prepares a recorded graph for grouping.

A decomposed norm becomes one node. A layer's bias and autocast's cast of its input become nodes of
their own, so that each can join the elementwise work beside it.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Kind, Node, Operation
from fusedopt.fusion.deferral.operations import ALIGN, BIAS, CAST, DROPOUT, MUL, PERMUTE, UNBIND
from fusedopt.fusion.deferral.programs.decomposed import Norm, NormFinder
from fusedopt.nn.row_norm.operator import RowNorm

FUSABLE = Kind.ELEMENTWISE, Kind.ROW_NORM, Kind.CHANNEL_NORM
_WHOLE_VIEWS = operations.PERMUTATIONS | operations.RESHAPES
FOR_MATMULS = "for matmuls"  # the settings of a cast that autocast would make
Wanted = dict[Node, bool]  # the nodes that are needed afterwards, and whether each is exposed


def simplified(nodes: list[Node], wanted: Wanted, autocast: Any) -> tuple[list[Node], Wanted]:
    """A changed copy of the graph, and the wanted nodes' copies in their order."""
    finder = NormFinder({node for node, exposed in wanted.items() if exposed})
    copies: dict[Any, Node] = {}
    graph: list[Node] = []

    def copy_of(value: Any) -> Any:
        return copies.get(value, value) if isinstance(value, Node) else value

    for node in nodes:
        if norm := finder.norm(node):
            graph += _composed(node, norm, copy_of)
        else:
            graph.append(replace(node, args=tuple(map(copy_of, node.args))))
        copies[node] = graph[-1]
    wanted = {copies[node]: exposed for node, exposed in wanted.items()}
    graph = _with_biases(_unbound_early(_needed(graph, wanted), wanted), wanted)
    graph = _with_casts(graph, wanted, autocast) if autocast else graph
    return _with_merged_layers(graph, wanted), wanted


def consumers_of(nodes: list[Node]) -> dict[Node, list[Node]]:
    consumers = defaultdict(list)
    for node in nodes:
        for operand in dict.fromkeys(node.operands):
            consumers[operand].append(node)
    return consumers


def _after(first: Node, operation: Operation, *more: Any, **changes: Any) -> Node:
    """A node with the shape of its first argument."""
    args = first, *more
    needs_grad = any(each.needs_grad for each in args if isinstance(each, Node))
    node = Node(operation, args, None, (True, *[False] * len(more)), first.ndim, first.dtype)
    return replace(node, needs_grad=needs_grad, **{"origin": first.origin} | changes)


def _composed(node: Node, norm: Norm, copy_of: Any) -> list[Node]:
    """The nodes that stand for a decomposed norm. The last one has its type."""
    of, dim, _, _, centered, eps, eps_mode = norm.statistic
    chain = [copy_of(of)]

    def cast(dtype: torch.dtype) -> None:
        if chain[-1].dtype != dtype:
            chain.append(_after(chain[-1], CAST, dtype, dtype=dtype))

    cast(torch.promote_types(of.dtype, torch.float32))
    settings = RowNorm((), centered, eps, True, None if dim == -1 else dim + of.ndim, eps_mode)
    operation = operations.LAYER_NORM if centered else operations.RMS_NORM
    chain.append(_after(chain[-1], operation, None, None, settings=settings))
    scale = [] if math.isclose(norm.factor, 1) else [(norm.factor, False)]
    for other, whole in scale + norm.multipliers:
        wider = isinstance(other, Node) and other.dtype == torch.float64 and other.ndim
        dtype = torch.float64 if wider else chain[-1].dtype
        chain.append(_after(chain[-1], MUL, copy_of(other), whole=(True, whole), dtype=dtype))
    cast(node.dtype)
    for each in chain[1:]:
        each.origin = node.origin
    return chain[1:]


def _needed(nodes: list[Node], wanted: Wanted) -> list[Node]:
    """Without what nothing reads, unless it draws random numbers or updates statistics."""
    needed = set(wanted)
    for node in reversed(nodes):
        if node in needed or node.operation is DROPOUT or node.kind is Kind.CHANNEL_NORM:
            needed.update([node, *node.operands])
    return [node for node in nodes if node in needed]


def _unbound_early(nodes: list[Node], wanted: Wanted) -> list[Node]:
    """Unbind a tensor before its permutation, as for q, k and v. The pieces are the same.

    Backward then stacks their gradients in the tensor's own order, and need not copy them again.
    """
    consumers = consumers_of(nodes)
    instead: dict[Node, list[Node]] = {}
    for node in nodes:
        permuted = node.args[0]
        if node.name != "unbind" or not (node.settings and node.needs_grad) or permuted in wanted:
            continue
        if permuted.name in operations.PERMUTATIONS and consumers[permuted] == [node]:
            order = [source for source, _ in permuted.settings]
            dim = order.pop(node.settings[0])
            order = [each + (each < dim) for each in order]
            node.operation, node.args, instead[permuted] = UNBIND, (permuted.args[0], dim), []
            for piece in consumers[node]:
                instead[piece] = [replace(piece), piece]
                piece.operation, piece.args = PERMUTE, (instead[piece][0], tuple(order))
    return [each for node in nodes for each in instead.get(node, [node])]


def _with_biases(nodes: list[Node], wanted: Wanted) -> list[Node]:
    """Move each bias behind the views of its layer's result, if only fusable nodes read those.

    The kernel that adds it then also sums its gradient. A `BIAS` that joins none is put back.
    """
    consumers, added = consumers_of(nodes), defaultdict(list)
    for layer in nodes:
        if layer.kind is not Kind.MATMUL or layer.args[2] is None:
            continue
        last, dim = layer, 1 - layer.ndim if layer.name == "convolution" else -1
        while last not in wanted and len(consumers[last]) == 1:
            view = consumers[last][0]
            if view.name not in _WHOLE_VIEWS or dim not in dict(view.settings):
                break
            last, dim = view, dict(view.settings)[dim]
        readers = consumers[last]
        if last not in wanted and readers and all(_takes_whole(each, last) for each in readers):
            bias = layer.args[2]
            if dim != -1:
                bias = Node(ALIGN, (bias, -dim), (), needs_grad=bias.needs_grad)
                added[last].append(bias)
            added[last].append(_after(last, BIAS, bias, settings=layer, origin=layer.origin))
            _redirect(readers, last, added[last][-1])
    return [each for node in nodes for each in (node, *added[node])]


def _takes_whole(reader: Node, node: Node) -> bool:
    return reader.kind in FUSABLE and reader.whole[reader.args.index(node)]


def _redirect(readers: list[Node], old: Node, new: Node) -> None:
    for reader in readers:
        reader.args = tuple(new if each is old else each for each in reader.args)


def _with_casts(nodes: list[Node], wanted: Wanted, dtype: torch.dtype) -> list[Node]:
    """Cast each matmul's input where it is made: once for all, and in the kernel that makes it."""
    consumers, readers = consumers_of(nodes), defaultdict(list)
    for node in nodes:
        if node.kind is Kind.MATMUL and node.args[0].dtype not in (dtype, torch.float64):
            reader, x = node, node.args[0]
            while x.name in _WHOLE_VIEWS and x not in wanted and len(consumers[x]) == 1:
                reader, x = x, x.args[0]
            readers[x].append(reader)
    before, after = defaultdict(list), {}
    for x, each in readers.items():
        if x.kind in FUSABLE or len(each) > 1:
            cast = _after(x, CAST, dtype, dtype=dtype, origin=each[0].origin, settings=FOR_MATMULS)
            _redirect(each, x, cast)
            if x.kind in FUSABLE:
                after[x] = [cast]
            else:  # as late as it can be, so that no copy waits for long
                before[min(each, key=nodes.index)].append(cast)
    return [each for node in nodes for each in (*before[node], node, *after.get(node, ()))]


def _with_merged_layers(nodes: list[Node], wanted: Wanted) -> list[Node]:
    """One matmul for the small layers that read one input, as a gated MLP's do: it saves launches.

    Each result is then some columns of a wider matrix, so only fusable nodes may read it. The
    layers must lead to the same results, or an unused one would get zeros in place of no gradient.
    """
    consumers, siblings, before = consumers_of(nodes), defaultdict(list), {}
    results: dict[Node, frozenset[Node]] = {}
    for node in reversed(nodes):
        own = frozenset([node] if node in wanted else [])
        results[node] = own.union(*(results[reader] for reader in consumers[node]))
    for node in nodes:
        is_small = node.operation is operations.LINEAR and node.settings and node.args[1].needs_grad
        if is_small and node not in wanted and all(n.kind in FUSABLE for n in consumers[node]):
            siblings[node.args[0], node.settings, results[node]].append(node)
    for (x, *_), layers in siblings.items():
        if len(layers) > 1:
            weights = [layer.args[1] for layer in layers]
            merged = replace(layers[0], operation=operations.MERGED, args=(x, *weights))
            before[layers[0]] = [merged]
            for at, layer in enumerate(layers):
                layer.operation, layer.args, layer.settings = operations.PIECE, (merged, at), ()
    return [each for node in nodes for each in (*before.get(node, ()), node)]
