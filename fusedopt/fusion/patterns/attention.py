"""Merges attention's projections, and tells which values only attention reads."""

import ast

import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Found, Scope, as_matmul, only_binds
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

_SDPA = expression(transformers_models.USES_SDPA)


def merge_projections(scope: Scope, edits: Edits) -> None:
    """Make q, k and v with one matmul, where each goes straight to torch's attention.

    The steps that `edits` has by now are rotations, which take any strides and give new tensors.
    """
    region = scope.body
    for name in scope.source.parameters[1:]:
        uses = region.uses(-1, name)
        found = {at: _projection(scope, at, name, edits) for at in (uses.positions if uses else ())}
        merged = {at: projection for at, projection in found.items() if projection}
        if len(merged) < 2 or not all(_only_views(scope, s) for s in _others(region, list(merged))):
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


def _only_views(scope: Scope, step: ast.stmt) -> bool:
    is_view = dataflow.method_called(step) in ("view", "transpose")
    return is_view or only_binds(step, scope.source, scope.module)


def _projection(
    scope: Scope, at: int, name: str, edits: Edits
) -> tuple[Found, int, list[ast.expr]] | None:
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
    if any(region.steps[position] in edits.steps for position in path):
        return None
    value = str(dataflow.target_of(step))
    uses = region.uses(path[-1], value)
    rotated = uses and all(region.steps[position] in edits.steps for position in uses.positions)
    last = (
        uses.assumed if uses and rotated else only_attention_reads(scope, region, path[-1], value)
    )
    return None if last is None else (linear, path[1], conditions + last)


def only_attention_reads(
    scope: Scope, region: dataflow.Region, at: int, name: str
) -> list[ast.expr] | None:
    """Guards under which only `scaled_dot_product_attention` reads the value, and no cache."""
    uses = region.uses(at, name)
    if uses is None:
        return None
    conditions = list(uses.assumed)
    for position in uses.positions:
        more = _attention_guards(scope, region, position, name)
        if more is None:
            return None
        conditions += more
    return conditions


def _attention_guards(
    scope: Scope, region: dataflow.Region, at: int, name: str
) -> list[ast.expr] | None:
    step = region.steps[at]
    if dataflow.method_called(step) in ("transpose", "permute", "contiguous"):
        return only_attention_reads(scope, region, at, step.targets[0].id)
    match step:
        case ast.Assign(_, ast.Call(ast.Name(transformers_models.ATTENTION_FUNCTION))):
            return [_SDPA] if transformers_models.has_attention_setting(scope.module) else None
        case ast.Assign(_, ast.Call(function, arguments)) if found := scope.find(function):
            is_operand = name in map(dataflow.name_of, arguments[:3])
            if is_operand and found.value is F.scaled_dot_product_attention:
                own = guards.defined_by_torch(found.value)
                return [*found.conditions, same(found.code, found.value)] if own else None
        case ast.If(orelse=[]) if cache := dataflow.optional_argument(scope.source, step):
            return [same(variable(cache), None)]
    return None
