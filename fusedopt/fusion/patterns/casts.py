"""Saves autocast's casts, by finding values that only matmuls read.

A kernel can write such a value in 16 bits at once, and an argument can be cast once for all.
"""

import ast
from typing import Any, NamedTuple

from fusedopt.fusion.analysis import dataflow
from fusedopt.fusion.analysis.rewriting import Edits
from fusedopt.fusion.analysis.scope import MISSING, Scope, as_matmul, children_of
from fusedopt.fusion.analysis.syntax import (
    all_of,
    attribute,
    call,
    expression,
    same,
    seen_from,
    statements,
    variable,
)
from fusedopt.fusion.runtime import calls, guards

_UNTYPED = {"shape", "size", "dim", "ndim", "device"}  # the same for a tensor of any dtype
_DEEPEST = 3  # calls to follow: enough for block, attention, inner attention


class Readers(NamedTuple):
    conditions: list[ast.expr]
    matmuls: int


def share_casts(scope: Scope, edits: Edits) -> None:
    """Cast an argument once where autocast would cast it for each of several matmuls."""
    if any(map(_writes_in_place, dataflow.nodes_in(scope.source.tree))):
        return  # another argument may be the same tensor
    for name in scope.source.parameters[1:]:
        readers = matmul_readers(scope, scope.body, -1, name)
        if readers and readers.matmuls > 1:
            x = variable(name)
            applies = [call(guards.can_fuse_in_eager, x), call(calls.autocast_downcasts, x)]
            test, cast = all_of(applies + readers.conditions), call(calls.cast_once, x)
            edits.prologue += statements("if {}: {} = {}", test, x, cast)
            edits.labels.append("shared cast")


def _writes_in_place(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr.endswith("_") and not node.attr.endswith("__")
    return isinstance(node, ast.AugAssign)


def matmul_readers(
    scope: Scope, region: dataflow.Region, at: int, name: str, depth: int = 0
) -> Readers | None:
    """Guards under which only matmuls read `name` after step `at`. None if anything else does."""
    uses = region.uses(at, name)
    if uses is None or depth > _DEEPEST:
        return None
    conditions, matmuls = list(uses.assumed), 0
    for position in uses.positions:
        nodes = dataflow.nodes_in(region.steps[position])
        if any(isinstance(node, ast.With) for node in nodes):  # it may switch autocast
            return None
        if isinstance(nodes[0], ast.AugAssign) and dataflow.target_of(nodes[0]) == name:
            return None
        for parent in nodes:
            for child in _operands(parent):
                if dataflow.name_of(child) != name:
                    continue
                if isinstance(parent, ast.Attribute) and parent.attr in _UNTYPED:
                    continue
                if isinstance(child.ctx, ast.Store) and not isinstance(parent, ast.AugAssign):
                    continue
                found = isinstance(parent, ast.Call) and _as_argument(scope, parent, child, depth)
                if not found:
                    return None
                conditions, matmuls = conditions + found.conditions, matmuls + found.matmuls
    return Readers(conditions, matmuls)


def _operands(node: ast.AST) -> list[Any]:
    if isinstance(node, ast.Call):
        return [node.func, *node.args, *(keyword.value for keyword in node.keywords)]
    return [] if isinstance(node, ast.keyword) else list(ast.iter_child_nodes(node))


def _as_argument(scope: Scope, call: ast.Call, argument: ast.expr, depth: int) -> Readers | None:
    found = (scope.member if depth else scope.find)(call.func)
    if found is None or any(isinstance(other, ast.Starred) for other in call.args):
        return None
    if found.value is None:  # an optional child, in a branch that cannot be running
        return Readers([*found.conditions, same(found.code, None)], 0)
    if found.value is MISSING:
        assert isinstance(found.code, ast.Attribute)
        tables = children_of(found.code.value), attribute(found.code.value, "__dict__")
        absent = [expression("{} not in {}", found.code.attr, table) for table in tables]
        return Readers([*found.conditions, *absent], 0)
    if conditions := as_matmul(found):
        return Readers(conditions, 1)
    callee = scope.callee(call.func)
    if callee is None:
        return None
    inner, owner = callee
    bound = dict(zip(call.args, inner.source.parameters[1:], strict=False))
    named = {k.value: k.arg for k in call.keywords if k.arg in inner.source.parameters}
    parameter = bound.get(argument) or named.get(argument)
    readers = matmul_readers(inner, inner.body, -1, parameter, depth + 1) if parameter else None
    if readers is None:
        return None
    return Readers([*owner.conditions, *seen_from(owner.code, readers.conditions)], readers.matmuls)
