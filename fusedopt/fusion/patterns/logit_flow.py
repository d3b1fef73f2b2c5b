"""Follows logits from where they are made to their loss, to see whether they can be deferred.

They can if only views and elementwise steps read them on the way, and nothing in between can change
what they are made from. After the loss, code may at most put them into its result.
"""

import ast
import dataclasses
import inspect
import operator
from collections import OrderedDict
from collections.abc import Collection, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedopt.fusion.analysis import dataflow, patches, syntax
from fusedopt.fusion.analysis.path import Path, is_pure, names_in
from fusedopt.fusion.analysis.scope import Found, Scope, is_called_plainly, unchanged
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.runtime import deferred_logits, guards
from fusedopt.integrations import transformers_models
from fusedopt.tracing.formula import Formula, trace

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
}
_READ_ELSEWHERE = "something else reads the logits"


class Elementwise(NamedTuple):
    """One step as a formula."""

    formula: Formula
    operands: list[str]
    conditions: list[ast.expr]


@dataclasses.dataclass
class Flow:
    """What it takes to defer some logits."""

    conditions: list[ast.expr] = dataclasses.field(default_factory=list)  # to check at the start
    # The elementwise steps, each with the operands that may be deferred.
    steps: dict[ast.stmt, tuple[Elementwise, list[str]]] = dataclasses.field(default_factory=dict)
    returned: list[str] = dataclasses.field(default_factory=list)  # read after the loss
    # The steps that make an output which drops a field of None, with those fields' variables.
    outputs: dict[ast.stmt, dict[str, str]] = dataclasses.field(default_factory=dict)


def _same_function(found: Found) -> list[ast.expr] | None:
    """Guards that a function or module still does what its trace says, or None."""
    value = found.value
    if isinstance(value, nn.Module):
        stock = patches.stock_layer(type(value)) if is_called_plainly(value) else None
        stateless = not (vars(value).keys() - vars(nn.Module()).keys())
        if stock is None or not stateless:
            return None
        return [*found.conditions, *syntax.seen_from(found.code, unchanged(value) + stock)]
    same = [*found.conditions, syntax.same(found.code, value)]
    if guards.defined_by_torch(value):
        return same
    if not isinstance(value, FunctionType):
        return None
    # A number that it reads from outside would be frozen into the formula.
    named = [lookup.value for lookup in patches.lookups(value)]
    if not all(
        each is None or isinstance(each, torch.dtype) or guards.defined_by_torch(each)
        for each in named
    ):
        return None
    return same + patches.same_code(value) + patches.same_helpers(value)


def _operation(scope: Scope, step: Any) -> tuple[Any, list[Any], list[Any], list[ast.expr]] | None:
    """A step's function, its arguments, its keywords, and the guards on that function."""
    match step:
        case ast.AugAssign(ast.Name(left), op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [syntax.variable(left), right], [], []
        case ast.Assign(_, ast.BinOp(left, op, right)) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [left, right], [], []
        case ast.Assign(_, ast.UnaryOp(op, operand)) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)], [operand], [], []
        case ast.Assign(_, ast.Call(function, args, keywords)):
            if found := scope.find(function):
                conditions = _same_function(found)
                called = found.value.forward if isinstance(found.value, nn.Module) else found.value
                return None if conditions is None else (called, args, keywords, conditions)
            if isinstance(function, ast.Attribute) and dataflow.name_of(function.value):
                name = function.attr
                method = lambda x, /, *rest, **named: getattr(x, name)(*rest, **named)  # noqa: E731
                return method, [function.value, *args], keywords, []
    return None


def elementwise(path: Path, at: int) -> Elementwise | None:
    """The step as a formula of the local variables that it reads, if it can be traced."""
    step = path.steps[at]
    found = _operation(path.scope, step) if dataflow.target_of(step) else None
    if found is None:
        return None
    function, args, keywords, conditions = found
    constants: dict[Any, Any] = {}
    for node in (*args, *(keyword.value for keyword in keywords)):
        if not isinstance(node, ast.Name | ast.Constant):
            return None
        value, resolved = path.value_of(node, at), path.resolved(node, at)
        if isinstance(node, ast.Constant) or (
            isinstance(value, torch.dtype) and names_in(resolved) == ["torch"]
        ):
            constants[node] = value
    given = (*args, *(keyword.value for keyword in keywords))
    names = list(dict.fromkeys(node.id for node in given if node not in constants))
    if dataflow.method_called(step) == "to" and len(names) > 1:
        return None  # it may be a device; a stand-in looks when it is called

    def call(*operands: Any) -> Any:
        def value(node: Any) -> Any:
            return constants[node] if node in constants else operands[names.index(node.id)]

        return function(*map(value, args), **{each.arg: value(each.value) for each in keywords})

    try:
        formula = trace(call, len(names))
    except Exception:  # a function that expects tensors can fail in any way
        return None
    plain = formula.outputs == 1 and formula.dropout is None and not formula.has_norm
    return Elementwise(formula, names, conditions) if plain else None


def _viewed(step: ast.stmt) -> str | None:
    """The name of which the step makes an alias, or a view that a stand-in can make."""
    match step:
        case ast.Assign([ast.Name()], ast.Name() | ast.Subscript() as value):
            while isinstance(value, ast.Subscript):
                value = value.value  # type: ignore[assignment]
            return dataflow.name_of(value)
        case ast.Assign([ast.Name()], ast.Call(ast.Attribute(ast.Name(name), method))):
            return name if method in deferred_logits.VIEWS else None
    return None


def ancestors(path: Path, name: str) -> Iterator[tuple[int, Elementwise | None]]:
    """The steps that a loss's argument comes from, latest first.

    It looks through views and elementwise steps. Other steps come with None.
    """
    wanted = {name}
    for at, step in reversed(list(enumerate(path.steps))):
        stored = wanted.intersection(names_in(step, ast.Store))
        wanted -= set() if at in path.optional else stored
        if not stored or stored <= path.settings[at + 1].keys():
            continue
        if found := elementwise(path, at):
            wanted.update(found.operands)
            yield at, found
        elif viewed := _viewed(step):
            wanted.add(viewed)
        else:
            yield at, None


def _root(node: Any) -> str | None:
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return dataflow.name_of(node)


def is_overwritten_later(path: Path, name: str, at: int) -> bool:
    """Whether code after the loss writes to the tensor that step `at` reads as `name`.

    torch's loss keeps its own result for backward. Ours keeps the logits, which must then last.
    """
    aliases = {name}
    for step in reversed(path.steps[:at]):
        if dataflow.target_of(step) in aliases:
            cast = dataflow.method_called(step) == "float"  # which may return its argument
            aliases.add((_root(step.value.func) if cast else _viewed(step)) or name)
    for step in path.steps[at:]:
        aliases |= {str(dataflow.target_of(step))} if _viewed(step) in aliases else set()
    for node in (node for step in path.later for node in dataflow.nodes_in(step)):
        match node:
            case ast.AugAssign(written) | ast.Subscript(written, _, ast.Store()):
                pass
            case ast.Call(ast.Attribute(written, method)) if method.endswith("_"):
                pass
            case _:
                continue
        if _root(written) in aliases:
            return True
    return False


def _values_read(node: ast.AST, names: Collection[str]) -> list[str]:
    """Each mention of these names that asks for more than a shape, a type or a device."""
    nodes = dataflow.nodes_in(node)
    asked = [n.value for n in nodes if getattr(n, "attr", None) in deferred_logits.METADATA]
    mentions = [n for n in nodes if dataflow.name_of(n) in names and n not in asked]
    changed = isinstance(node, ast.AugAssign)
    return [n.id for n in mentions if changed or not isinstance(n.ctx, ast.Store)]


def _changes_nothing(scope: Scope, step: ast.stmt) -> bool:
    """Whether a step only binds names, by operations that write to no tensor."""
    if isinstance(step, ast.Pass):
        return True
    nodes = dataflow.nodes_in(step)
    stores = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    if not isinstance(step, ast.Assign | ast.Expr) or not all(
        isinstance(n, ast.Name | ast.Tuple) for n in stores
    ):
        return False
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        found, name = scope.find(call.func), getattr(call.func, "attr", "")
        if found:
            known = found.value is nn.CrossEntropyLoss or guards.defined_by_torch(found.value)
        else:
            known = is_pure(call) or inspect.ismethoddescriptor(getattr(Tensor, name, None))
        known = known or (name.startswith("get_") and not (call.args or call.keywords))
        in_place = name.endswith("_") or any(k.arg in ("out", "inplace") for k in call.keywords)
        if in_place or not known:
            return False
    return True


def _check_step(path: Path, at: int, deferred: set[str], rebound: set[str], flow: Flow) -> bool:
    """Add what a step between the start and the loss needs. Returns whether it may be deferred."""
    step = path.steps[at]
    read = _values_read(step, deferred)
    if isinstance(step, ast.Assert):
        if not is_pure(step.test) or rebound.intersection(names_in(step.test)):
            raise CannotFuse("whether the loss runs is not known when the logits are made")
        flow.conditions.append(step.test)
    elif read and (found := elementwise(path, at)):
        _check_operands(path, at, found, deferred)
        flow.conditions += found.conditions
        flow.steps[step] = found, [name for name in found.operands if name in deferred]
    elif read and read != [_viewed(step)]:
        raise CannotFuse(_READ_ELSEWHERE)
    elif not _changes_nothing(path.scope, step):
        raise CannotFuse("other code runs between the head and the loss")
    return bool(read)


def follow(path: Path, start: int, logits: str, may_return: bool) -> Flow:
    """Raises `CannotFuse` unless what step `start` makes can be deferred until the loss.

    `logits` is the loss's argument. With `may_return`, the method may also return them.
    """
    flow, source = Flow(), path.scope.source
    shared = source.function.__code__.co_cellvars + source.function.__code__.co_freevars
    deferred: set[str] = set()
    rebound: set[str] = set()
    unsure: set[str] = set()  # names that hold logits after one branch, and not after another
    for at in range(start, len(path.steps)):
        defers = at == start or _check_step(path, at, deferred, rebound, flow)
        stored = set(names_in(path.steps[at], ast.Store))
        if defers and any(name in shared or not source.is_local(name) for name in stored):
            raise CannotFuse(_READ_ELSEWHERE)
        if at in path.optional and at > start:
            unsure |= stored - deferred if defers else stored & deferred
        else:
            unsure, deferred = unsure - stored, deferred - stored
        rebound, deferred = rebound | stored, deferred | stored if defers else deferred
    if _values_read(path.loss, deferred) != [logits]:
        raise CannotFuse(_READ_ELSEWHERE)
    deferred -= {*names_in(path.loss, ast.Store)}
    flow.returned = sorted({n for step in path.later for n in dataflow.reads(step)} & deferred)
    if flow.returned:
        if not may_return or unsure.intersection(flow.returned):
            raise CannotFuse(_READ_ELSEWHERE)
        _check_results(path, flow)
    return flow


def _check_operands(path: Path, at: int, step: Elementwise, deferred: set[str]) -> None:
    if isinstance(path.steps[at], ast.AugAssign):
        # Made out of place, it would not reach an alias, or a tensor that is not deferred.
        target, later = (
            dataflow.target_of(path.steps[at]),
            (*path.steps[at + 1 :], path.loss, *path.later),
        )
        if target not in deferred or any(_values_read(each, deferred - {target}) for each in later):
            raise CannotFuse("the logits are changed in place")
    if step.formula is not deferred_logits.ADD:  # which may add to the head's bias
        check_numbers(path, at, step)


def check_numbers(path: Path, at: int, step: Elementwise) -> None:
    """Raise if a step reads a setting that is a tensor. Other operands show when they are there."""
    if any(isinstance(path.value_of(syntax.variable(name), at), Tensor) for name in step.operands):
        raise CannotFuse("the logits are combined with another tensor")


def _check_results(path: Path, flow: Flow) -> None:
    """Raise unless the logits only go into containers, and those only into the method's result."""
    bare = set(flow.returned)
    containers: set[str] = set()

    def mentions(node: ast.AST) -> bool:
        return not (bare | containers).isdisjoint(dataflow.reads(node))  # type: ignore[arg-type]

    def only_stored(node: Any) -> bool:
        match node:
            case ast.Tuple(parts) | ast.List(parts):
                return all(map(only_stored, parts))
            case ast.Dict(keys, values):
                return not any(mentions(k) for k in keys if k) and all(map(only_stored, values))
            case ast.BinOp(left, ast.Add(), right) | ast.IfExp(_, left, right):
                tested = isinstance(node, ast.IfExp) and mentions(node.test)
                joined = bare.isdisjoint({dataflow.name_of(left), dataflow.name_of(right)})
                return joined and not tested and only_stored(left) and only_stored(right)
        return isinstance(node, ast.Name) or not mentions(node)

    step: Any
    for step in filter(mentions, path.later_steps()):
        target = dataflow.target_of(step) if isinstance(step, ast.Assign) else None
        if not (target or isinstance(step, ast.Return)):
            raise CannotFuse(_READ_ELSEWHERE)
        parts = [step.value]
        made = path.scope.find(step.value.func) if isinstance(step.value, ast.Call) else None
        if made and _only_stores(made.value):
            keywords = {k.arg: dataflow.name_of(k.value) for k in step.value.keywords}
            parts = [*step.value.args, *(keyword.value for keyword in step.value.keywords)]
            flow.conditions += [*made.conditions, syntax.same(made.code, made.value)]
            if target and dataclasses.is_dataclass(made.value) and issubclass(made.value, dict):  # type: ignore[arg-type]
                flow.outputs[step] = {k: str(name) for k, name in keywords.items() if name in bare}
        if not all(map(only_stored, parts)):
            raise CannotFuse(_READ_ELSEWHERE)
        if target:
            (bare if dataflow.name_of(step.value) in bare else containers).add(target)


def _only_stores(cls: Any) -> bool:
    """Whether this is a class that keeps its arguments without computing anything from them."""
    if not isinstance(cls, type):
        return False
    if dataclasses.is_dataclass(cls):
        after = getattr(cls, "__post_init__", None)
        return after is None or transformers_models.is_output_post_init(after)
    return cls in (dict, OrderedDict, SimpleNamespace) or hasattr(cls, "_fields")
