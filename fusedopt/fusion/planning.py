"""Decides which methods of a module to rewrite, and how."""

import ast
import contextlib
import itertools
from dataclasses import dataclass, field
from types import FunctionType

from torch import nn

from fusedopt.fusion.analysis import dataflow, layers
from fusedopt.fusion.analysis.layers import Layer
from fusedopt.fusion.analysis.rewriting import Edits
from fusedopt.fusion.analysis.scope import Scope
from fusedopt.fusion.analysis.source import read
from fusedopt.fusion.analysis.syntax import SELF, all_of, call, statements, variable
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.findings import Miss
from fusedopt.fusion.patterns import attention, heads, runs
from fusedopt.fusion.patterns.rotary.delegates import describe_delegates
from fusedopt.fusion.patterns.rotary.edits import fuse_rotations
from fusedopt.fusion.runtime import calls, guards, losses, subclasses
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.integrations import transformers_models
from fusedopt.nn import functional
from fusedopt.nn.max_pool import api as pooling
from fusedopt.runtime.compat import torch_modules


@dataclass
class RewritePlan:
    """One module's edited methods by name, and the labels of their runs for the report."""

    methods: dict[str, FunctionType] = field(default_factory=dict)
    labels: list[str] = field(default_factory=list)
    misses: list[Miss] = field(default_factory=list)
    absorbed: list[nn.Module] = field(default_factory=list)


def plan_module(module: nn.Module, linear_loss: bool) -> RewritePlan:
    """Raises `CannotFuse` if `forward` cannot be read. Children must have been fused first."""
    if layers.is_listed(module) and not layers.is_stock(module):
        raise CannotFuse("its class, or a function of torch's that it calls, has been patched")
    plan, is_leaf = RewritePlan(), not torch_modules.children(module)
    try:
        scopes, seen = [Scope(module)], {"forward"}
    except CannotFuse:
        if is_leaf and not any(True for _ in module.parameters()):
            return plan
        raise
    layer = layers.edited_layer(module) if is_leaf else None
    scopes += _helpers_of_decorators(scopes[0], seen)
    entries = set(seen)  # the methods that code without a tape may call
    for scope in scopes:  # the loop appends the helper methods that it meets
        edits = Edits(scope.source)
        if layer:
            _plan_layer(scope, layer, edits)
        elif not layers.is_listed(module):
            plan_method(scope, edits, linear_loss)
            scopes += _helpers(scope, seen)
            entries |= _handed_on(scope)
        if not layer and scope.name in entries:
            edits = _plan_runs(scope, edits)
        plan.labels += edits.labels
        plan.misses += edits.misses
        plan.absorbed += edits.absorbed
        if edits.steps or edits.prologue or edits.entry:
            plan.methods[scope.name] = edits.function()
    return plan


def _plan_runs(scope: Scope, edits: Edits) -> Edits:
    module, edited = scope.module, bool(edits.steps or edits.prologue)
    if scope.conditions and not edited:  # a `Sequential` need not be unrolled
        edits = Edits(read(getattr(original_class(module), scope.name)))
    # A module with fused children records too, so that a run can go from one into the next. So
    # does an idle dropout, which a schedule may turn on.
    inner = itertools.islice(module.modules(), 1, None)
    joins = isinstance(module, nn.Dropout) or any(map(subclasses.is_edited, inner))
    if (
        runs.describe(module, edits)
        or edited
        or edits.labels
        or (joins and scope.name == "forward")
    ):
        runs.defer(module, edits)
    return edits


def _handed_on(scope: Scope) -> set[str]:
    """The attributes that are not called on the spot, as a method is that `checkpoint` gets."""
    nodes = dataflow.nodes_in(scope.source.tree)
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in called}


def _helpers_of_decorators(scope: Scope, seen: set[str]) -> list[Scope]:
    """A decorator may run other code in place of `forward`, which calls the class's own methods."""
    wrappers = [each.__code__ for each in scope.source.wrappers]
    if scope.source.transparent or any(map(transformers_models.is_checkpointing_code, wrappers)):
        return []
    children, found = torch_modules.children(scope.module).keys(), []
    for name, method in vars(original_class(scope.module)).items():
        is_new = isinstance(method, FunctionType) and name not in seen
        if is_new and not hasattr(nn.Module, name) and children & set(method.__code__.co_names):
            with contextlib.suppress(CannotFuse):
                found.append(Scope(scope.module, name))
                seen.add(name)
    return found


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
    """Add the edits of the patterns for attention and losses that match in one method."""
    for region in scope.body.with_inner_regions():
        fuse_rotations(scope, region, edits)
    attention.merge_projections(scope, edits)
    heads.fuse_losses(scope, edits, plan_method, linear_loss)
    describe_delegates(scope, edits)
    if scope.conditions and edits.steps:
        original = getattr(original_class(scope.module), scope.name)
        unedited = call(original, *map(variable, scope.source.parameters))
        edits.prologue += statements("if not {}: return {}", all_of(scope.conditions), unedited)


def _plan_layer(scope: Scope, layer: Layer, edits: Edits) -> None:
    """Put one call in the place of a known layer's `forward`. Its own code is the fallback."""
    if original_class(scope.module).__module__.startswith("fusedopt."):
        return  # it is fused already
    x, *others = map(variable, scope.source.parameters[1:])
    ready = [call(guards.can_fuse_in_eager, x)]
    if layer.kind == "channel_norm":
        # A hook must not change the result's layout, on which later dropout masks depend.
        ready, fused = [call(guards.uses_kernels, x)], call(functional.apply_channel_norm, SELF, x)
    elif layer.kind == "pool":
        ready.append(call(pooling.serves, SELF, x))
        fused = call(pooling.max_pool, SELF, x)
    elif layer.kind == "loss":
        ready, fused = [call(losses.is_wanted, x)], call(losses.of_module, SELF, x, others[0])
    else:  # a decomposed activation: one operation is quicker on a CPU too
        ready = [call(calls.is_float_tensor, x)]
        fused = call(calls.activate, x, layer.label, layer.upcasts)
    edits.prologue += statements("if {}: return {}", all_of([*ready, *layer.conditions]), fused)
    edits.labels.append(layer.label)
