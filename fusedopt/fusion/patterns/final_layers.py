"""Finds a child or helper method whose final layer its caller could fuse.

GPT-2's attention ends in a dropout that belongs with the block's add and norm, and BERT's head
ends in a projection that belongs with the loss. The caller then runs a copy of the callee that
returns before that layer, for as long as the callee has no hook and no patch.
"""

import ast
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Found, Scope
from fusedopt.fusion.analysis.syntax import seen_from

DEEPEST = 3  # levels of callees to look through
Planner = Callable[[Scope, Edits], None]  # adds a method's own fusions


class FinalLayer(NamedTuple):
    layer: Found  # with code and guards that are valid in the caller
    call: ast.expr  # evaluates to the layer's input
    element: int | None  # that input's index, if `call` returns a tuple


def final_layer_of(
    scope: Scope,
    call: ast.Call,
    wanted: Callable[[nn.Module], bool],
    plan: Planner,
    depth: int = DEEPEST,
) -> FinalLayer | None:
    """The wanted layer that this call runs last, looking through `depth` levels of callees."""
    found = scope.member(call.func)
    if found and isinstance(found.value, nn.Module) and wanted(found.value):
        operand = (
            dataflow.name_of(call.args[0]) if len(call.args) == 1 and not call.keywords else None
        )
        return FinalLayer(found, syntax.variable(operand), None) if operand else None
    callee = scope.callee(call.func) if depth else None
    ending = callee and _last_call(callee[0])
    if not callee or not ending:
        return None
    (inner, owner), (at, element) = callee, ending
    step = inner.body.steps[at]
    final = final_layer_of(inner, step.value, wanted, plan, depth - 1)
    if final is None or final.element is not None:
        return None
    edits = Edits(inner.source)
    edits.steps[step] = Edit(syntax.node_for(True), dataflow.assigning(step, final.call))
    plan(inner, edits)
    inside = [*inner.body.assumed(0, len(inner.body.steps)), *final.layer.conditions]
    conditions = (*owner.conditions, *seen_from(owner.code, inside))
    layer = Found(final.layer.value, seen_from(owner.code, [final.layer.code])[0], conditions)
    shortened = syntax.call(edits.function(), owner.code, *syntax.arguments_of(call))
    return FinalLayer(layer, shortened, element)


def _last_call(scope: Scope) -> tuple[int, int | None] | None:
    """The step of the call whose result the method returns, if it has one `return`.

    Also gives the result's index, if the method returns it in a tuple.
    """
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
