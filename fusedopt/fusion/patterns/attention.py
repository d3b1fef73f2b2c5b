"""What can be fused inside attention: its projections and the rotary embedding."""

import ast
from types import FunctionType

from torch import nn

from fusedopt.fusion.analysis import dataflow, probing, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Found, Scope, as_matmul
from fusedopt.fusion.analysis.syntax import (
    all_of,
    assign,
    call,
    expression,
    same,
    statements,
    variable,
)
from fusedopt.fusion.runtime import calls, guards
from fusedopt.integrations import transformers_models
from fusedopt.nn.rotary import api as rotary

_SDPA = expression(transformers_models.USES_SDPA)


def merge_projections(scope: Scope, edits: Edits) -> None:
    """Make q, k and v with one matmul, where each goes straight to torch's attention."""
    region = scope.body
    for name in scope.source.parameters[1:]:
        uses = region.uses(-1, name)
        found = {at: _projection(scope, at, name) for at in (uses.positions if uses else ())}
        merged = {at: projection for at, projection in found.items() if projection}
        if len(merged) < 2 or not all(map(_only_views, _others(region, list(merged)))):
            continue
        x, linears = variable(name), [linear.code for linear, _, _ in merged.values()]
        conditions = [call(guards.can_fuse_in_eager, x), *region.assumed(min(merged), max(merged))]
        conditions += [condition for _, _, checks in merged.values() for condition in checks]
        conditions.append(call(calls.weights_to_merge, x, *linears))
        flag = edits.new_flag("merged projections")
        test, results = variable(flag), variable(f"{flag}y")
        before = assign(flag, all_of(conditions))  # if true, the flag is the last condition's value
        before += statements("if {0}: {1} = {2}({3}, *{0})", test, results, calls.merged_linear, x)
        for number, (at, (_, viewed_at, _)) in enumerate(merged.items()):
            step, view = region.steps[at], region.steps[viewed_at]
            result = dataflow.assigning(step, expression("{}[{}]", results, number))
            edits.steps[step], before = Edit(test, result, before), ()
            # Each result is now some columns of a wider matrix, which not every view allows.
            reshape = syntax.attribute(view.value.func.value, "reshape")
            edits.steps[view] = Edit(
                test, dataflow.assigning(view, call(reshape, *view.value.args))
            )


def _others(region: dataflow.Region, positions: list[int]) -> list[ast.stmt]:
    return [region.steps[at] for at in range(positions[0], positions[-1]) if at not in positions]


def _only_views(step: ast.stmt) -> bool:
    return dataflow.is_inert(step) or dataflow.method_called(step) in ("view", "transpose")


def _projection(scope: Scope, at: int, name: str) -> tuple[Found, int, list[ast.expr]] | None:
    """For `linear(name).view(...).transpose(...)`: the layer, the view's step, and conditions."""
    region = scope.body
    match region.steps[at]:
        case ast.Assign(_, ast.Call(function, [ast.Name(given)], [])) if given == name:
            linear = scope.find(function)
        case _:
            return None
    conditions = as_matmul(linear) if linear and type(linear.value) is nn.Linear else None
    if linear is None or conditions is None:
        return None
    path = [at]
    for method in ("view", "transpose"):
        value = dataflow.target_of(region.steps[path[-1]])
        uses = region.uses(path[-1], value) if value else None
        if uses is None or len(uses.positions) != 1:
            return None
        step = region.steps[uses.positions[0]]
        if (
            dataflow.method_called(step) != method
            or dataflow.name_of(step.value.func.value) != value
        ):
            return None
        if step.value.keywords and method == "view":  # `reshape` has other names for them
            return None
        path, conditions = path + uses.positions, conditions + uses.assumed
    last = _only_attention_reads(scope, region, path[-1], str(dataflow.target_of(step)))
    return None if last is None else (linear, path[1], conditions + last)


def fuse_rotary(scope: Scope, region: dataflow.Region, at: int, edits: Edits) -> None:
    step = region.steps[at]
    match step:
        case ast.Assign(_, ast.Call(ast.Name(), [ast.Name(q), k, cos, sin], []) as rotation):
            found = scope.find(rotation.func) if all(map(dataflow.name_of, (k, cos, sin))) else None
        case _:
            return
    formula = transformers_models.unwrap_hub_kernel(found.value) if found else None
    is_rotary = probing.rotary_conditions(formula) if isinstance(formula, FunctionType) else None
    if found is None or is_rotary is None or not dataflow.target_of(step):
        return
    flag, downcast = edits.new_flag("rotary embedding"), _can_downcast_pair(scope, region, at + 1)
    conditions = [call(guards.can_fuse_in_eager, variable(q)), same(found.code, found.value)]
    fused = call(rotary.rotate, found.code, downcast, *rotation.args)
    decision = assign(flag, all_of(conditions + is_rotary))
    edits.steps[step] = Edit(variable(flag), dataflow.assigning(step, fused), decision)


def _can_downcast_pair(scope: Scope, region: dataflow.Region, at: int) -> ast.expr:
    """An expression for whether the q and k that this step unpacks may be written in 16 bits."""
    match region.steps[at : at + 1]:
        case [ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], ast.Name(pair))]:
            first, second = (_only_attention_reads(scope, region, at, name) for name in (q, k))
            if first and second and pair.startswith(dataflow.TEMPORARY):
                return all_of(first + second)
    return syntax.node_for(False)


def _only_attention_reads(
    scope: Scope, region: dataflow.Region, at: int, name: str
) -> list[ast.expr] | None:
    """Guards under which only `scaled_dot_product_attention` reads the value, and no cache."""
    uses = region.uses(at, name)
    if uses is None or not transformers_models.has_attention_setting(scope.module):
        return None
    conditions = [_SDPA, *uses.assumed]
    for position in uses.positions:
        match step := region.steps[position]:
            case ast.Assign(_, ast.Call(ast.Name(transformers_models.ATTENTION_FUNCTION))):
                pass
            case ast.If(orelse=[]) if cache := dataflow.optional_argument(scope.source, step):
                conditions.append(same(variable(cache), None))
            case _:
                return None
    return conditions
