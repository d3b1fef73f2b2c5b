"""Finds a child or helper method whose final layer its caller could fuse.

BERT's head ends in a projection that belongs with the loss. The caller then runs a copy of the
callee that returns before that layer, for as long as the callee has no hook and no patch.
"""

import ast
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Found, Scope, only_binds
from fusedopt.fusion.analysis.syntax import seen_from

DEEPEST = 3  # levels of callees to look through
Planner = Callable[[Scope, Edits], None]  # adds a method's own fusions


class FinalLayer(NamedTuple):
    layer: Found  # with code and guards that are valid in the caller
    call: ast.expr  # evaluates to the layer's input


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
        return FinalLayer(found, syntax.variable(operand)) if operand else None
    callee = scope.callee(call.func) if depth else None
    step = callee and _last_call(callee[0])
    if not callee or not step:
        return None
    inner, owner = callee
    final = final_layer_of(inner, step.value, wanted, plan, depth - 1)
    if final is None:
        return None
    edits = Edits(inner.source)
    edits.steps[step] = Edit(syntax.node_for(True), dataflow.assigning(step, final.call))
    plan(inner, edits)
    inside = [*inner.body.assumed(0, len(inner.body.steps)), *final.layer.conditions]
    conditions = (*owner.conditions, *seen_from(owner.code, inside))
    layer = Found(final.layer.value, seen_from(owner.code, [final.layer.code])[0], conditions)
    shortened = syntax.call(edits.function(), owner.code, *syntax.arguments_of(call))
    return FinalLayer(layer, shortened)


def _last_call(scope: Scope) -> Any:
    """The step of the call whose result the method returns, if it has one `return`."""
    region = scope.body
    returns = sum(isinstance(node, ast.Return) for node in dataflow.nodes_in(scope.source.tree))
    working = [
        at
        for at, step in enumerate(region.steps)
        if not only_binds(step, scope.source, scope.module)
    ]
    if returns != 1 or len(working) < 2 or not isinstance(region.steps[working[-1]], ast.Return):
        return None
    name, step = dataflow.name_of(region.steps[working[-1]].value), region.steps[working[-2]]
    is_call = isinstance(step, ast.Assign) and isinstance(step.value, ast.Call)
    is_last = name is not None and region.definition(working[-1], name) == working[-2]
    return step if is_call and is_last else None
