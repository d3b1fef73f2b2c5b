"""Decides which methods of a module to rewrite, and how."""

import ast
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import nn

from fusedopt.fusion.analysis import dataflow, layers
from fusedopt.fusion.analysis.layers import Layer
from fusedopt.fusion.analysis.rewriting import Edits
from fusedopt.fusion.analysis.scope import Scope
from fusedopt.fusion.analysis.syntax import SELF, all_of, attribute, call, statements, variable
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.findings import Miss
from fusedopt.fusion.patterns import attention, casts, final_layers, heads, links
from fusedopt.fusion.patterns.chains import Chains
from fusedopt.fusion.patterns.rotary.edits import fuse_rotations
from fusedopt.fusion.runtime import calls, guards, losses
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.nn import functional
from fusedopt.nn.core import references
from fusedopt.nn.max_pool import api as pooling
from fusedopt.runtime.compat import torch_modules


@dataclass
class RewritePlan:
    """One module's edited methods by name, and the labels of their chains for the report."""

    methods: dict[str, FunctionType] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    absorbed: list[nn.Module] = field(default_factory=list)
    dropouts: list[nn.Module] = field(default_factory=list)  # the dropout modules in those chains


def plan_module(module: nn.Module, linear_loss: bool, chained: bool) -> RewritePlan:
    """Raises `CannotFuse` if `forward` cannot be read. Children must have been fused first.

    `chained` is for a dropout that is part of another module's chain.
    """
    plan, layer = RewritePlan(), layers.recognize(module)
    if layer is None and layers.is_listed(module) and not layers.is_stock(module):
        raise CannotFuse("its class, or a function of torch's that it calls, has been patched")
    if layer is None and not torch_modules.children(module):
        return plan
    scopes, seen = [Scope(module)], {"forward"}
    for scope in scopes:  # the loop appends the helper methods that it meets
        edits = Edits(scope.source)
        if layer:
            _plan_layer(scope, layer, edits, chained)
        else:
            plan_method(scope, edits, linear_loss)
            scopes += _helpers(scope, seen)
        plan.misses += edits.misses
        plan.absorbed += edits.absorbed
        if edits.steps or edits.prologue:
            plan.methods[scope.name] = edits.function()
            plan.labels += edits.labels
            plan.dropouts += scope.dropouts
    return plan


def _helpers(scope: Scope, seen: set[str]) -> list[Scope]:
    found = []
    for node in dataflow.nodes_in(scope.source.tree):
        if isinstance(node, ast.Attribute) and node.attr not in seen and scope.is_helper(node):
            seen.add(node.attr)
            try:
                found.append(Scope(scope.module, node.attr))
            except CannotFuse:
                continue  # it runs as it is
    return found


def plan_method(scope: Scope, edits: Edits, linear_loss: bool = False) -> None:
    """Try each pattern at each step of one method, and add the edits of those that match."""
    if scope.conditions:
        original = getattr(original_class(scope.module), scope.name)
        unedited = call(original, *map(variable, scope.source.parameters))
        edits.prologue += statements("if not {}: return {}", all_of(scope.conditions), unedited)
    casts.share_casts(scope, edits)
    attention.merge_projections(scope, edits)
    heads.fuse_losses(scope, edits, plan_method, linear_loss)
    for region in scope.body.with_inner_regions():
        fuse_rotations(scope, region, edits)
        chains = Chains(scope, region, edits)
        for at, step in enumerate(region.steps):
            if step in edits.steps:
                continue
            if head := links.link_at(scope, region, at) or _dropout_inside(scope, region, at):
                chains.start(head)


def _drops(module: Any) -> bool:
    layer = layers.recognize(module)
    return layer is not None and layer.kind == "dropout" and module.p != 0 and not module.inplace


def _dropout_inside(scope: Scope, region: dataflow.Region, at: int) -> links.Link | None:
    """The step as a dropout link, if it calls a child or helper whose final layer is a dropout."""
    step = region.steps[at]
    target = dataflow.target_of(step)
    if not (target and isinstance(step, ast.Assign) and isinstance(step.value, ast.Call)):
        return None
    given = [*step.value.args, *(keyword.value for keyword in step.value.keywords)]
    first = dataflow.name_of(given[0]) if given else None
    final = final_layers.final_layer_of(scope, step.value, _drops, plan_method) if first else None
    if final is None or first is None or dataflow.name_of(final.call) == first:
        return None
    link = links.Link(at, links.UNPACKING, target, first, call=final.call, element=final.element)
    return links.of_module(final.layer, link)


def _plan_layer(scope: Scope, layer: Layer, edits: Edits, chained: bool) -> None:
    """Fuse a known layer's own `forward`, for calls outside a chain. Its code is the fallback."""
    is_ours = original_class(scope.module).__module__.startswith("fusedopt.")
    if is_ours and layer.kind != "dropout":  # already fused; a dropout may have to match a chain
        return
    x, *others = map(variable, scope.source.parameters[1:])
    ready = [call(guards.can_fuse_in_eager, x)]
    if layer.kind == "channel_norm":
        ready = [call(guards.uses_channel_norm_kernel, x)]
        fused = call(functional.apply_channel_norm, SELF, x)
    elif layer.style:
        if layer.style.decomposed:  # for other input, `row_norm` would call this method again
            ready.append(call(calls.supports_decomposed, layer.style, SELF, x))
        fused = call(calls.row_norm, layer.style, SELF, x, None, False)
    elif layer.kind == "dropout":
        settings = [attribute(SELF, name) for name in ("p", "training", "inplace")]
        ready = [call(guards.uses_dropout_kernel, x)]
        fused = call(calls.dropout if chained else functional.dropout, x, *settings)
    elif layer.kind == "pool":
        ready.append(call(pooling.serves, SELF, x))
        fused = call(pooling.max_pool, SELF, x)
    elif layer.kind == "loss":
        ready, fused = [call(losses.is_wanted, x)], call(losses.of_module, SELF, x, others[0])
    elif layer.decomposed:
        ready = [call(calls.is_float_tensor, x)]  # one op is quicker on a CPU too
        operand = call(calls.upcast, x) if layer.upcasts else x
        fused = call(references.activate, operand, layer.label)
    else:
        return
    edits.prologue += statements("if {}: return {}", all_of([*ready, *layer.conditions]), fused)
    edits.labels.append(layer.label)
