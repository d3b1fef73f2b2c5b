"""Finds a child or helper method whose last act is a layer that its caller could fuse.

GPT-2's attention ends in a dropout that belongs with the block's add and norm, and BERT's head
ends in a projection that belongs with the loss. The caller then runs a copy of the callee that
stops short of that layer, for as long as nothing watches the callee.
"""

import ast
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Found, Scope
from fusedopt.fusion.analysis.syntax import seen_from

Planner = Callable[[Scope, Edits], None]  # adds a method's own fusions


class Tail(NamedTuple):
    layer: Found  # as the caller sees it
    call: ast.expr  # gives what would have been the layer's input
    element: int | None  # where that is, if the call returns a tuple


def tail_of(
    scope: Scope, call: ast.Call, wanted: Callable[[nn.Module], bool], plan: Planner, depth: int = 3
) -> Tail | None:
    """The wanted layer that this call ends in, or is."""
    found = scope.member(call.func)
    if found and isinstance(found.value, nn.Module) and wanted(found.value):
        operand = (
            dataflow.name_of(call.args[0]) if len(call.args) == 1 and not call.keywords else None
        )
        return Tail(found, syntax.variable(operand), None) if operand else None
    callee = scope.callee(call.func) if depth else None
    ending = callee and _last_call(callee[0])
    if not callee or not ending:
        return None
    (inner, owner), (at, element) = callee, ending
    step = inner.body.steps[at]
    tail = tail_of(inner, step.value, wanted, plan, depth - 1)
    if tail is None or tail.element is not None:
        return None
    edits = Edits(inner.source)
    edits.steps[step] = Edit(syntax.node_for(True), dataflow.assigning(step, tail.call))
    plan(inner, edits)
    inside = [*inner.body.assumed(0, len(inner.body.steps)), *tail.layer.conditions]
    conditions = (*owner.conditions, *seen_from(owner.code, inside))
    layer = Found(tail.layer.value, seen_from(owner.code, [tail.layer.code])[0], conditions)
    shortened = syntax.call(edits.function(), owner.code, *syntax.arguments_of(call))
    return Tail(layer, shortened, element)


def _last_call(scope: Scope) -> tuple[int, int | None] | None:
    """The last step that does anything, if the method's only exit returns its result."""
    region, element = scope.body, None
    returns = sum(isinstance(node, ast.Return) for node in dataflow.nodes_in(scope.source.tree))
    working = [at for at, step in enumerate(region.steps) if not dataflow.is_inert(step)]
    if returns != 1 or len(working) < 2 or not isinstance(region.steps[working[-1]], ast.Return):
        return None
    reader = working.pop()
    name, step = dataflow.name_of(region.steps[reader].value), region.steps[working[-1]]
    if dataflow.target_of(step) == name and isinstance(step.value, ast.Tuple) and len(working) > 1:
        if region.definition(reader, str(name)) != working[-1]:
            return None
        names, reader = [dataflow.name_of(e) for e in step.value.elts], working.pop()
        step = region.steps[working[-1]]
        name = dataflow.target_of(step)
        if not all(names) or names.count(name) != 1:
            return None
        element = names.index(name)
    is_call = isinstance(step, ast.Assign) and isinstance(step.value, ast.Call)
    last = name is not None and region.definition(reader, name) == working[-1]
    return (working[-1], element) if is_call and last else None
