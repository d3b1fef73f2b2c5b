"""Finds a model's cross-entropy, and the projection that feeds it."""

import ast
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from fusedopt.fusion import flow, guards, losses, tails
from fusedopt.fusion.edits import Edit, Edits, all_of
from fusedopt.fusion.scope import Scope, seen_from, unchanged
from fusedopt.fusion.source import constant


class Loss(NamedTuple):
    region: flow.Region
    at: int
    logits: str
    function: str  # an expression for the loss


def find_loss(scope: Scope, region: flow.Region, at: int) -> Loss | None:
    """The step, if it may be a cross-entropy. `call_loss` decides that on each call."""
    step = region.steps[at]
    if not (isinstance(step, ast.Assign) and flow.target_of(step)):
        return None
    call: Any = step.value
    if not isinstance(call, ast.Call):
        return None
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    logits = flow.name_of(call.args[0] if call.args else keywords.get("logits"))
    function = ast.unparse(call.func)
    if function == "self.loss_function":
        named = "vocab_size" in keywords or len(call.args) > 2
        known = named and losses.knows_transformers_losses()
    elif (name := flow.name_of(call.func)) and scope.source.is_local(name):
        made = [s.value for s in region.steps[:at] if flow.target_of(s) == name]
        found = scope.find(made[-1].func) if made and isinstance(made[-1], ast.Call) else None
        known = found is not None and found.value is nn.CrossEntropyLoss
        untouched = known and region.definition(at, name) is not None
        if found and untouched and not (made[-1].args or made[-1].keywords or call.keywords):
            # Dynamo turns a loss module that is made on the spot into something opaque.
            is_torch = f"{found.text} is {constant(nn.CrossEntropyLoss)}"
            function = f"({constant(F.cross_entropy)} if {is_torch} else {name})"
    else:
        found = scope.find(call.func)
        known = found is not None and found.value is F.cross_entropy
    return Loss(region, at, logits, function) if known and logits else None


def fuse_loss(loss: Loss, edits: Edits, skipped: str | None) -> None:
    """`skipped` is the flag that says that there are no logits, so that only we can go on."""
    step, flag = loss.region.steps[loss.at], edits.new_flag("cross_entropy")
    call = f"{loss.function}, {tails.arguments_of(step.value)}"
    edits.steps[step] = Edit(
        flag,
        f"{flow.target_of(step)} = {constant(losses.call_loss)}({call})",
        f"{flag} = {skipped or False} or {constant(guards.ready_in_eager)}({loss.logits})",
    )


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
    scope: Scope, loss: Loss, edits: Edits, plan: tails.Planner, skip_logits: bool
) -> str | None:
    """Edit the step that makes the logits. Returns the flag under which it makes none."""
    body, (reader, name) = scope.body, _before_view(loss)
    inside = loss.region.steps[reader]
    holders = [at for at, step in enumerate(body.steps) if _holds(scope, step, inside)]
    writers = [at for at in range(holders[0]) if flow.target_of(body.steps[at]) == name]
    step = body.steps[writers[-1]] if writers else None
    if not isinstance(step, ast.Assign) or not isinstance(step.value, ast.Call):
        return None
    tail = tails.tail_of(scope, step.value, _is_linear, plan, 3 * skip_logits)
    hidden = flow.name_of(step.value.args[0]) if step.value.args else None
    if tail is None or tail.element is not None or hidden is None or step in edits.steps:
        return None
    head, at = tail.layer, writers[-1]
    checks = [*head.conditions, *seen_from(head.text, unchanged(head.value, guards.casts_input))]
    exits = _other_readers(scope, loss, at, holders[0]) if skip_logits else None
    padded = f"{name} = {constant(losses.aligned_projection)}({head.text}, {tail.call})"
    aligned = all_of([f"{constant(guards.ready_in_eager)}({hidden})", *checks])
    if exits is None:
        if head.value.out_features % 8 and tail.call == hidden:
            flag = edits.new_flag("aligned projection")
            edits.steps[step] = Edit(flag, padded, f"{flag} = {aligned}")
        return None
    conditions, outputs = exits
    if any(output in edits.steps for output in outputs):
        return None
    flag = edits.new_flag("linear + cross_entropy")
    conditions = ["self.training", f"{constant(losses.can_skip_logits)}({hidden})", *conditions]
    deferred = f"{name} = {constant(losses.Unprojected)}({head.text}, {tail.call})"
    edits.steps[step] = Edit(flag, deferred, f"{flag} = {all_of(conditions + checks)}")
    for output in outputs:
        edits.steps[output] = Edit(flag, None, f"if {flag}: {name} = None")
    return flag


def _holds(scope: Scope, step: ast.stmt, inner: ast.stmt) -> bool:
    pieces = flow.pieces_of(scope.source)
    return step is inner or any(inner in pieces.get(n, [n]) for n in flow.nodes_in(step))


def _only_prepares(scope: Scope, step: ast.stmt) -> bool:
    """Whether a step only reshapes or moves a tensor, or makes the loss module."""
    call = step.value if isinstance(step, ast.Assign) and flow.target_of(step) else None
    found = scope.find(call.func) if isinstance(call, ast.Call) else None
    if found:
        return found.value is nn.CrossEntropyLoss
    return flow.method_called(step) in ("view", "reshape", "to")


def _other_readers(
    scope: Scope, loss: Loss, at: int, holder: int
) -> tuple[list[str], list[ast.stmt]] | None:
    """When the loss is computed, and the steps that put the logits in the output.

    None if anything else reads the logits, as a soft cap or a second loss would.
    """
    body, (reader, name) = scope.body, _before_view(loss)
    uses, branch = body.uses(at, name), body.steps[holder]
    if uses is None or uses.positions[:1] != [holder] or flow.reads(branch).count(name) != 1:
        return None
    conditions = uses.assumed + loss.region.assumed(0, loss.at)
    if loss.region is not body:
        match branch:
            case ast.If(ast.Compare(ast.Name(labels), [ast.IsNot()], [ast.Constant(None)])):
                taken = flow.Region(scope.source, branch.body, body.decide).steps
            case _:
                return None
        rebound = any(labels in flow.writes(step) for step in body.steps[at:holder])
        if rebound or loss.region.steps[reader] not in taken:
            return None
        conditions.append(f"{labels} is not None")
    # The head's input waits for the loss, so nothing may run that could change it.
    waiting = body.steps[at + 1 : holder] + loss.region.steps[: loss.at] * (loss.region is not body)
    waiting += body.steps[holder : loss.at] * (loss.region is body)
    if not all(flow.is_inert(step) or _only_prepares(scope, step) for step in waiting):
        return None
    outputs = [body.steps[position] for position in uses.positions[1:]]
    for step in outputs:
        call = step.value if isinstance(step, ast.Assign) else None
        if not isinstance(call, ast.Call) or flow.reads(step).count(name) != 1:
            return None
        made = scope.find(call.func)
        as_field = any(k.arg == "logits" and flow.name_of(k.value) == name for k in call.keywords)
        if not (as_field and made and isinstance(made.value, type)):
            return None
    return conditions, outputs
