"""Recognizes single steps as links, of which chains are made."""

import ast
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis import dataflow, layers, patches, syntax
from fusedopt.fusion.analysis.layers import Layer
from fusedopt.fusion.analysis.scope import Found, Scope, unchanged
from fusedopt.fusion.analysis.syntax import attribute, same, seen_from, variable
from fusedopt.fusion.runtime import calls, guards, subclasses

_ALIAS, _ADD, _MULTIPLY = Layer("identity", ""), Layer("add", "add"), Layer("multiply", "multiply")
UNPACKING = Layer("identity", "unpacking")  # of a tuple; the step itself stays as it is
_COMBINES = {  # with the chain's value on the left, and on the right
    ast.Add: (_ADD, operator.add, calls.add_to),
    ast.Mult: (_MULTIPLY, operator.mul, calls.multiply_into),
}


@dataclass(frozen=True)
class Link:
    """One step, `target = layer(operand)`."""

    at: int
    layer: Layer
    target: str
    operand: str
    conditions: list[ast.expr] = field(default_factory=list)
    module: Found | None = None
    # An add's or multiply's second operand and combining function, or dropout's p and training.
    other: tuple[Any, ...] = ()
    in_place: bool = False
    unpatched: ast.expr | None = None  # guards that the step still calls torch's own function
    # If the layer is a callee's final one, these are its `FinalLayer`'s.
    call: ast.expr | None = None
    element: int | None = None

    @property
    def kind(self) -> str:
        return self.layer.kind


def link_at(
    scope: Scope, region: dataflow.Region, at: int, operand: str | None = None
) -> Link | None:
    """The step as a link, which must take `operand` if that is given."""
    step = region.steps[at]
    target = dataflow.target_of(step)
    if target is None:
        return None
    link, value = None, step.value
    if isinstance(step, ast.AugAssign):
        if isinstance(step.op, ast.Add) and dataflow.name_of(value):
            other = variable(value.id), operator.iadd
            link = Link(at, _ADD, target, target, other=other, in_place=True)
    elif isinstance(value, ast.Name):
        link = Link(at, _ALIAS, target, value.id)
    elif isinstance(value, ast.BinOp) and type(value.op) in _COMBINES:
        layer, combine, reflected = _COMBINES[type(value.op)]
        first, second = dataflow.name_of(value.left), dataflow.name_of(value.right)
        if operand == second:
            first, second, combine = second, first, reflected
        if first and second:
            link = Link(at, layer, target, first, other=(variable(second), combine))
    elif isinstance(value, ast.Call) and value.args and (first := dataflow.name_of(value.args[0])):
        found = scope.find(value.func)
        link = _call(found, value, Link(at, _ALIAS, target, first)) if found else None
    if link is None or operand not in (None, link.operand):
        return None
    return link if dataflow.reads(step).count(link.operand) == 1 else None


def of_module(found: Found, link: Link) -> Link | None:
    layer = layers.recognize(found.value)
    if layer is None:
        return None
    drops = layer.kind == "dropout"
    if drops and not subclasses.is_edited(found.value):
        return None  # with the chain off, it would draw a different mask
    checks = seen_from(found.code, [*unchanged(found.value), *layer.conditions])
    return replace(
        link,
        layer=layer,
        conditions=[*found.conditions, *checks],
        module=found,
        other=(attribute(found.code, "p"), attribute(found.code, "training")) if drops else (),
        in_place=bool(vars(found.value).get("inplace")),
    )


def _call(found: Found, call: ast.Call, link: Link) -> Link | None:
    if isinstance(found.value, nn.Module):
        return of_module(found, link) if len(call.args) == 1 and not call.keywords else None
    layer = layers.of_function(found.value)
    if layer is None or any(isinstance(argument, ast.Starred) for argument in call.args):
        return None
    conditions = [*found.conditions, same(found.code, found.value)]
    link = replace(link, layer=layer, conditions=conditions, unpatched=syntax.all_of(conditions))
    if layer.kind == "channel_norm":
        return link
    names = ("p", "training", "inplace") if found.value is F.dropout else ()
    given: dict[Any, Any] = dict(zip(names, call.args[1:], strict=False))
    if len(given) != len(call.args) - 1:
        return None
    given |= {keyword.arg: keyword.value for keyword in call.keywords}
    if found.value is F.dropout:
        p, training = given.pop("p", 0.5), given.pop("training", True)
        link = replace(link, other=(p, training))
    if not all(isinstance(value, ast.Constant) for value in given.values()):
        return None
    options = {name: value.value for name, value in given.items()}
    link = replace(link, in_place=bool(options.pop("inplace", False)))
    if found.value is F.gelu and options == {"approximate": "tanh"}:
        return replace(link, layer=replace(layer, label="gelu_tanh"))
    return None if options else link


def only_reader(scope: Scope, region: dataflow.Region, link: Link) -> Link | None:
    """The next link, if nothing else can see this one's result."""
    if link.element is not None:
        return _unpacking(region, link, link.element)
    uses = region.uses(link.at, link.target)
    if uses is None or len(uses.positions) != 1:
        return None
    following = link_at(scope, region, uses.positions[0], link.target)
    return following and replace(following, conditions=uses.assumed + following.conditions)


def _unpacking(region: dataflow.Region, link: Link, element: int) -> Link | None:
    match region.steps[link.at + 1 : link.at + 2]:
        case [ast.Assign([ast.Tuple(targets)], ast.Name(name))] if name == link.target:
            names = [dataflow.name_of(target) for target in targets]
            distinct = all(names) and len(set(names)) == len(names) > element
            if distinct and name.startswith(dataflow.TEMPORARY):
                return Link(link.at + 1, UNPACKING, str(names[element]), name)
    return None


def unaliased_guards(scope: Scope, region: dataflow.Region, link: Link) -> list[ast.expr] | None:
    """Guards under which the link's operand is a new tensor with no other reference, or None."""
    at = None if link.call else region.definition(link.at, link.operand)
    if at is None or not isinstance(region.steps[at], ast.Assign):
        return None
    value, uses = region.steps[at].value, region.uses(at, link.operand)
    found = scope.find(value.func) if isinstance(value, ast.Call) else None
    if not (found and uses and guards.makes_new_tensor(found.value)):
        return None
    cls = type(found.value)
    if guards.is_matmul(cls) and patches.stock_layer(cls) is None:
        return None
    makes_new = syntax.call(guards.makes_new_tensor, found.code)
    return [*uses.assumed, *found.conditions, makes_new, *patches.same_method(cls, "forward")]
