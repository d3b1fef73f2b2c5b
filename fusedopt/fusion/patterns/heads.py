"""Finds a model's cross-entropy, and the projection that feeds it."""

import ast
import dataclasses
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Scope, as_matmul
from fusedopt.fusion.analysis.syntax import all_of, assign, expression, same, variable
from fusedopt.fusion.patterns import final_layers
from fusedopt.fusion.runtime import guards, losses
from fusedopt.integrations import transformers_losses, transformers_models
from fusedopt.integrations.transformers_models import LOGITS


class Loss(NamedTuple):
    region: dataflow.Region
    at: int
    logits: str
    function: ast.expr  # an expression for the loss


def find_loss(scope: Scope, region: dataflow.Region, at: int) -> Loss | None:
    """The step, if it may be a cross-entropy. `call_loss` decides that on each call."""
    step = region.steps[at]
    if not (isinstance(step, ast.Assign) and dataflow.target_of(step)):
        return None
    call: Any = step.value
    if not isinstance(call, ast.Call):
        return None
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    logits = dataflow.name_of(call.args[0] if call.args else keywords.get(LOGITS))
    function = call.func
    if dataflow.is_lookup(function) and ast.unparse(function) == transformers_losses.LOSS_FUNCTION:
        named = transformers_losses.is_language_model_call(len(call.args), keywords)
        known = named and losses.knows_transformers_losses()
    elif (name := dataflow.name_of(call.func)) and scope.source.is_local(name):
        made = [s.value for s in region.steps[:at] if dataflow.target_of(s) == name]
        found = scope.find(made[-1].func) if made and isinstance(made[-1], ast.Call) else None
        known = found is not None and found.value is nn.CrossEntropyLoss
        untouched = known and region.definition(at, name) is not None
        if found and untouched and not (made[-1].args or made[-1].keywords or call.keywords):
            # Dynamo turns a loss module that is made on the spot into something opaque.
            is_torch = all_of([same(found.code, found.value), syntax.call(losses.is_stock)])
            function = expression("{} if {} else {}", losses.TORCH_FUNCTION, is_torch, function)
    else:
        found = scope.find(call.func)
        known = found is not None and found.value is F.cross_entropy and losses.is_stock()
    return Loss(region, at, logits, function) if known and logits else None


def fuse_loss(loss: Loss, edits: Edits, skipped: str | None) -> None:
    """Edit the loss's step. While the flag `skipped` is set, only the fused loss can run."""
    step, flag = loss.region.steps[loss.at], edits.new_flag("cross_entropy")
    fused = syntax.call(losses.call_loss, loss.function, *syntax.arguments_of(step.value))
    ready = syntax.call(guards.can_fuse_in_eager, variable(loss.logits))
    decision = assign(flag, expression("{} or {}", variable(skipped), ready) if skipped else ready)
    edits.steps[step] = Edit(variable(flag), dataflow.assigning(step, fused), decision)


def _before_view(loss: Loss) -> tuple[int, str]:
    """The step that reads the projection's result, and the name that it reads."""
    at = loss.region.definition(loss.at, loss.logits)
    match None if at is None else loss.region.steps[at]:
        case ast.Assign(_, ast.Call(ast.Attribute(ast.Name(name), "view" | "reshape"), [_, _], [])):
            return at or 0, name
    return loss.at, loss.logits


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear


def fuse_projection(
    scope: Scope, loss: Loss, edits: Edits, plan: final_layers.Planner, skip_logits: bool
) -> str | None:
    """Edit the step that makes the logits. Returns the flag under which it makes none."""
    body, (reader, name) = scope.body, _before_view(loss)
    inside = loss.region.steps[reader]
    holders = [at for at, step in enumerate(body.steps) if _holds(scope, step, inside)]
    writers = [at for at in range(holders[0]) if dataflow.target_of(body.steps[at]) == name]
    step = body.steps[writers[-1]] if writers else None
    if not isinstance(step, ast.Assign) or not isinstance(step.value, ast.Call):
        return None
    depth = final_layers.DEEPEST if skip_logits else 0  # only the linear loss looks into callees
    final = final_layers.final_layer_of(scope, step.value, _is_linear, plan, depth)
    hidden = dataflow.name_of(step.value.args[0]) if step.value.args else None
    if final is None or final.element is not None or hidden is None or step in edits.steps:
        return None
    head, at, checks = final.layer, writers[-1], as_matmul(final.layer)
    if checks is None:
        return None
    exits = _other_readers(scope, loss, at, holders[0]) if skip_logits else None
    if exits is None:
        if head.value.out_features % losses.ALIGNMENT and dataflow.name_of(final.call) == hidden:
            flag = edits.new_flag("aligned projection")
            padded = assign(name, syntax.call(losses.aligned_projection, head.code, final.call))
            aligned = all_of([syntax.call(guards.can_fuse_in_eager, variable(hidden)), *checks])
            edits.steps[step] = Edit(variable(flag), padded, assign(flag, aligned))
        return None
    conditions, outputs = exits
    if any(output in edits.steps for output in outputs):
        return None
    flag = edits.new_flag("linear + cross_entropy")
    can_skip = [expression("self.training"), syntax.call(losses.can_skip_logits, variable(hidden))]
    deferred = assign(name, syntax.call(losses.DeferredLogits, head.code, final.call))
    decision = assign(flag, all_of(can_skip + conditions + checks))
    edits.steps[step] = Edit(variable(flag), deferred, decision)
    for output, cls in outputs.items():
        edits.steps[output] = Edit(variable(flag), _without_logits(output, cls, name))
    return flag


def _without_logits(output: Any, cls: type, logits: str) -> syntax.Statements:
    """The step that makes the model's output, with None in the place of the logits."""
    if not issubclass(cls, dict):
        return (*assign(logits, None), output)
    # transformers leaves out a field that is given as None, which would move all later ones up.
    cleared = syntax.statements("{}[{}] = None", variable(output.targets[0].id), LOGITS)
    return (*assign(logits, False), output, *cleared)


def _holds(scope: Scope, step: ast.stmt, inner: ast.stmt) -> bool:
    pieces = dataflow.pieces_of(scope.source)
    return step is inner or any(inner in pieces.get(n, [n]) for n in dataflow.nodes_in(step))


def _only_prepares(scope: Scope, step: ast.stmt) -> bool:
    """Whether a step only reshapes or moves a tensor, or makes the loss module."""
    call = step.value if isinstance(step, ast.Assign) and dataflow.target_of(step) else None
    found = scope.find(call.func) if isinstance(call, ast.Call) else None
    if found:
        return found.value is nn.CrossEntropyLoss
    return dataflow.method_called(step) in ("view", "reshape", "to")


def _other_readers(
    scope: Scope, loss: Loss, at: int, holder: int
) -> tuple[list[ast.expr], dict[ast.stmt, type]] | None:
    """The guards under which the loss runs, and the steps that store the logits in an output.

    Each such step maps to its output's class. None if anything else reads the logits, as a soft
    cap or a second loss would.
    """
    body, (reader, name) = scope.body, _before_view(loss)
    uses, branch = body.uses(at, name), body.steps[holder]
    if uses is None or uses.positions[:1] != [holder] or dataflow.reads(branch).count(name) != 1:
        return None
    conditions = uses.assumed + loss.region.assumed(0, loss.at)
    if loss.region is not body:
        match branch:
            case ast.If(ast.Compare(ast.Name(labels), [ast.IsNot()], [ast.Constant(None)])):
                taken = dataflow.Region(scope.source, branch.body, body.decide).steps
            case _:
                return None
        rebound = any(labels in dataflow.writes(step) for step in body.steps[at:holder])
        if rebound or loss.region.steps[reader] not in taken:
            return None
        conditions.append(expression("{} is not None", variable(labels)))
    # The projection is deferred to the loss, so nothing in between may change its input.
    waiting = body.steps[at + 1 : holder] + loss.region.steps[: loss.at] * (loss.region is not body)
    waiting += body.steps[holder : loss.at] * (loss.region is body)
    if not all(dataflow.is_inert(step) or _only_prepares(scope, step) for step in waiting):
        return None
    outputs = {}
    for step in (body.steps[position] for position in uses.positions[1:]):
        call = step.value if isinstance(step, ast.Assign) and dataflow.target_of(step) else None
        if not isinstance(call, ast.Call) or dataflow.reads(step).count(name) != 1:
            return None
        made = scope.find(call.func)
        as_field = any(k.arg == LOGITS and dataflow.name_of(k.value) == name for k in call.keywords)
        if not (as_field and made and _only_stores(made.value)):
            return None
        outputs[step] = made.value
        conditions += [*made.conditions, same(made.code, made.value)]
    return conditions, outputs


def _only_stores(cls: Any) -> bool:
    """Whether this is a class that keeps its arguments without computing anything from them."""
    if not isinstance(cls, type):
        return False
    if dataclasses.is_dataclass(cls):
        after = getattr(cls, "__post_init__", None)
        return after is None or transformers_models.is_output_post_init(after)
    return cls in (dict, OrderedDict, SimpleNamespace) or hasattr(cls, "_fields")
