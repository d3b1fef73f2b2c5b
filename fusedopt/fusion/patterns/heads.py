"""Finds a model's cross-entropy, and the head and the elementwise steps that feed it."""

import ast
import contextlib
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.path import Path
from fusedopt.fusion.analysis.rewriting import Edit, Edits
from fusedopt.fusion.analysis.scope import Scope, as_matmul, is_called_plainly, unchanged
from fusedopt.fusion.analysis.syntax import all_of, assign, call, expression, same, variable
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.findings import LINEAR_LOSS, Miss
from fusedopt.fusion.patterns import final_layers, logit_flow
from fusedopt.fusion.patterns.logit_flow import Flow
from fusedopt.fusion.runtime import deferred_logits, guards, losses
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.integrations import transformers_losses
from fusedopt.integrations.transformers_models import LOGITS
from fusedopt.nn.cross_entropy import api
from fusedopt.nn.cross_entropy.problem import ALIGNMENT

_FUSED_HEAD = "linear + cross_entropy"


class Loss(NamedTuple):
    step: Any
    logits: str
    function: ast.expr  # an expression for the loss, as `call_loss` takes it


class Head(NamedTuple):
    hidden: str  # the step's first argument
    deferred: ast.expr  # evaluates to a stand-in for the logits
    conditions: list[ast.expr]
    layer: final_layers.FinalLayer | None = None


def fuse_losses(scope: Scope, edits: Edits, plan: final_layers.Planner, linear_loss: bool) -> None:
    """Edit each cross-entropy of a method, and as much of what feeds it as can be deferred."""
    reasons = []
    for region in scope.body.with_inner_regions():
        for at in range(len(region.steps)):
            if (loss := _find_loss(scope, region, at, edits)) is None:
                continue
            path = Path(scope, loss.step)
            if linear_loss:
                try:
                    _fuse_head(path, loss, edits, plan)
                    continue
                except CannotFuse as reason:
                    reasons.append(str(reason))
            _fuse_run(path, loss, edits)
            _align_head(path, loss, edits, plan)
    if reasons and _FUSED_HEAD not in edits.labels:
        edits.misses.append(Miss(LINEAR_LOSS, reasons[0]))


def _find_loss(scope: Scope, region: dataflow.Region, at: int, edits: Edits) -> Loss | None:
    """The step, if it may be a cross-entropy. `call_loss` decides that on each call."""
    step = region.steps[at]
    if not (isinstance(step, ast.Assign) and dataflow.target_of(step)) or step in edits.steps:
        return None
    if not isinstance(step.value, ast.Call):
        return None
    args, function = step.value.args, step.value.func
    keywords = {keyword.arg: keyword.value for keyword in step.value.keywords}
    logits = dataflow.name_of(args[0] if args else keywords.get(LOGITS, keywords.get("input")))
    if not logits:
        return None
    if dataflow.is_lookup(function) and ast.unparse(function) == transformers_losses.LOSS_FUNCTION:
        named = transformers_losses.is_language_model_call(len(args), keywords)
        if named and losses.knows_transformers_losses():
            return Loss(step, logits, function)
    if (name := dataflow.name_of(function)) and scope.source.is_local(name):
        return (
            Loss(step, logits, function)
            if _replace_module(scope, region, at, name, edits)
            else None
        )
    found = scope.find(function)
    if found is None or not losses.is_stock():
        return None
    if found.value is F.cross_entropy or found.value is api.cross_entropy:
        return Loss(step, logits, function)
    module = found.value
    if not (isinstance(module, nn.CrossEntropyLoss) and is_called_plainly(module)):
        return None
    if original_class(module) not in (nn.CrossEntropyLoss, api.CrossEntropyLoss):
        return None
    checks = [*found.conditions, *syntax.seen_from(found.code, unchanged(module))]
    plain, criterion = (
        all_of([*checks, call(losses.can_skip_module)]),
        call(losses.criterion_of, found.code),
    )
    edits.absorbed.append(module)
    return Loss(step, logits, expression("{} if {} else {}", criterion, plain, function))


def _replace_module(
    scope: Scope, region: dataflow.Region, at: int, name: str, edits: Edits
) -> bool:
    """Whether `name` is a loss module that is made on the spot. If so, a `Criterion` is made."""
    made: Any = [p for p in range(at) if dataflow.target_of(region.steps[p]) == name]
    step = region.steps[made[-1]] if made else None
    found = scope.find(step.value.func) if step and isinstance(step.value, ast.Call) else None
    uses = found and found.value is nn.CrossEntropyLoss and region.uses(made[-1], name)
    if not (step and found and uses):
        return False
    for reader in (region.steps[position] for position in uses.positions):
        called = dataflow.name_of(getattr(getattr(reader, "value", None), "func", None))
        if called != name or dataflow.reads(reader).count(name) != 1:
            return False
    is_torch = all_of([same(found.code, found.value), call(losses.can_skip_module), *uses.assumed])
    criterion = call(losses.Criterion, *syntax.arguments_of(step.value))
    edits.steps[step] = Edit(is_torch, dataflow.assigning(step, criterion))
    return True


def _edit_loss(loss: Loss, edits: Edits, flag: str | None = None, returned: Any = ()) -> None:
    """While `flag` is set, the logits may be deferred, and the `returned` ones become None."""
    fused = call(losses.call_loss, loss.function, *syntax.arguments_of(loss.step.value))
    instead, ready = (
        dataflow.assigning(loss.step, fused),
        call(losses.is_wanted, variable(loss.logits)),
    )
    if flag is None:
        edits.steps[loss.step] = Edit(ready, instead)
    else:
        cleared = [line for name in returned for line in assign(name, None)]
        edits.steps[loss.step] = Edit(
            variable(flag), (*instead, *cleared), (), Edit(ready, instead)
        )


def _edit_flow(flow: Flow, loss: Loss, edits: Edits, flag: str) -> None:
    for step, (found, deferred) in flow.steps.items():
        operands = found.formula, *map(variable, found.operands)
        test = expression("{} and {}", variable(flag), call(deferred_logits.can_defer, *operands))
        made = [assign(name, call(deferred_logits.computed, variable(name))) for name in deferred]
        as_it_was = Edit(variable(flag), (*(line for lines in made for line in lines), step))
        instead = dataflow.assigning(step, call(deferred_logits.defer, *operands))
        edits.steps[step] = Edit(test, instead, (), as_it_was)
    for step, fields in flow.outputs.items():
        edits.steps[step] = Edit(variable(flag), _with_empty_fields(step, fields))
    _edit_loss(loss, edits, flag, flow.returned)


def _with_empty_fields(step: Any, fields: dict[str, str]) -> syntax.Statements:
    """transformers leaves out a field that is given as None, which would move all later ones up."""
    before: list[ast.stmt] = []
    after: list[ast.stmt] = []
    output = step.targets[0].id
    for field, name in fields.items():
        before += assign(name, False)
        after += syntax.statements("{}[{}] = None", variable(output), field)
        after += assign(name, None) if name != output else ()
    return *before, step, *after


def _follow(path: Path, start: int, loss: Loss, edits: Edits, may_return: bool) -> Flow:
    flow = logit_flow.follow(path, start, loss.logits, may_return)
    if any(step in edits.steps for step in (path.steps[start], *flow.steps, *flow.outputs)):
        raise CannotFuse("another loss reads the logits")
    return flow


def _is_linear(module: nn.Module) -> bool:
    return original_class(module) is nn.Linear


def _head_at(scope: Scope, step: Any, plan: final_layers.Planner, depth: int) -> Head | None:
    """The step, if it is a linear layer, or a call that ends in one within `depth` callees."""
    match step:
        case ast.Assign([ast.Name()], ast.BinOp(ast.Name(hidden) as left, ast.MatMult(), right)):
            return Head(hidden, call(deferred_logits.multiply, left, right), [])
        case ast.Assign([ast.Name()], ast.Call(function, [ast.Name(hidden), *_]) as made):
            found = scope.find(function)
            if found and found.value is F.linear and guards.defined_by_torch(F.linear):
                deferred = call(deferred_logits.project, *syntax.arguments_of(made))
                return Head(hidden, deferred, [*found.conditions, same(found.code, F.linear)])
            final = final_layers.final_layer_of(scope, made, _is_linear, plan, depth)
            if final is None or (checks := as_matmul(final.layer)) is None:
                return None
            parameters = [syntax.attribute(final.layer.code, name) for name in ("weight", "bias")]
            return Head(
                hidden, call(deferred_logits.project, final.call, *parameters), checks, final
            )
    return None


def _find_head(
    path: Path, loss: Loss, plan: final_layers.Planner, depth: int
) -> tuple[int, Head] | None:
    for at, found in logit_flow.ancestors(path, loss.logits) if path.reached else ():
        if found is None and (head := _head_at(path.scope, path.steps[at], plan, depth)):
            return at, head
    return None


def _fuse_head(path: Path, loss: Loss, edits: Edits, plan: final_layers.Planner) -> None:
    """Raises `CannotFuse`, with nothing edited, if the logits have to be made."""
    if not path.reached:
        raise CannotFuse("the loss is inside a loop or a `with` block")
    if (found := _find_head(path, loss, plan, final_layers.DEEPEST)) is None:
        raise CannotFuse(
            "more than views and elementwise steps lie between a plain linear layer and the loss"
        )
    at, head = found
    # A helper's caller is the model's own code, which may go on to read what it returns.
    flow = _follow(path, at, loss, edits, may_return=path.scope.name == "forward")
    flag, step = edits.new_flag(_FUSED_HEAD), path.steps[at]
    can_skip = [expression("self.training"), call(losses.can_skip_logits, variable(head.hidden))]
    decision = assign(flag, all_of(can_skip + flow.conditions + head.conditions))
    edits.steps[step] = Edit(variable(flag), dataflow.assigning(step, head.deferred), decision)
    _edit_flow(flow, loss, edits, flag)


def _fuse_run(path: Path, loss: Loss, edits: Edits) -> None:
    """Edit the loss, and the longest run of elementwise steps that nothing but the loss reads."""
    for at, found in sorted(logit_flow.ancestors(path, loss.logits)) if path.reached else ():
        step = path.steps[at]
        logits = [name for name in found.operands if name not in path.settings[at]] if found else []
        if found is None or len(logits) != 1 or isinstance(step, ast.AugAssign):
            continue
        if logit_flow.is_overwritten_later(path, logits[0], at):
            continue
        with contextlib.suppress(CannotFuse):
            logit_flow.check_numbers(path, at, found)
            flow = _follow(path, at, loss, edits, may_return=False)
            flag = edits.new_flag("elementwise + cross_entropy")
            ready = call(guards.can_fuse_in_eager, variable(logits[0]))
            decision = assign(flag, all_of([ready, *found.conditions, *flow.conditions]))
            flow.steps[step] = found, []
            _edit_flow(flow, loss, edits, flag)
            edits.steps[step] = edits.steps[step]._replace(before=decision)
            return
    if not logit_flow.is_overwritten_later(path, loss.logits, len(path.steps)):
        edits.labels.append("cross_entropy")
        _edit_loss(loss, edits)


def _align_head(path: Path, loss: Loss, edits: Edits, plan: final_layers.Planner) -> None:
    at, head = _find_head(path, loss, plan, 0) or (0, None)
    if head is None or head.layer is None or (step := path.steps[at]) in edits.steps:
        return
    layer, hidden = head.layer.layer, variable(head.hidden)
    if layer.value.out_features % ALIGNMENT:
        flag = edits.new_flag("aligned projection")
        padded = dataflow.assigning(step, call(losses.aligned_projection, layer.code, hidden))
        aligned = all_of([call(guards.can_fuse_in_eager, hidden), *head.conditions])
        edits.steps[step] = Edit(variable(flag), padded, assign(flag, aligned))
