"""Which variables later code may read, and whether it could watch or change their tensors."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from fusedopt.fusion.analysis.source import Source
from fusedopt.fusion.deferral import operations
from fusedopt.fusion.runtime.subclasses import PREFIX


class Use(NamedTuple):
    """Something other than arithmetic that later code does with a variable."""

    child: str | None = None  # it passes it to this; or else it may return, store or hook it
    place: int | str = 0  # the argument's position or keyword
    unless: frozenset[tuple[str, str | None]] = (
        frozenset()
    )  # settings, with values that rule it out
    writes: bool = False  # it overwrites the tensor


Usage = frozenset[Use]
PRIVATE: Usage = frozenset()
EXPOSED: Usage = frozenset({Use()})
WRITTEN: Usage = frozenset({Use(writes=True)})
Live = dict[str, Usage]

_FLAG = re.compile(rf"{PREFIX}f\d+")  # as `Edits.new_flag` names them
_LIBRARIES = frozenset({"torch", "F", "nn", "init"})  # as models name them
_RUN_LATER = ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def is_flag(name: str | None) -> bool:
    return bool(name and _FLAG.fullmatch(name))


def joined(*lives: Live) -> Live:
    result: Live = {}
    for live in lives:
        for name, usage in live.items():
            result[name] = result.get(name, PRIVATE) | usage
    return result


def writes_of(usage: Usage) -> Usage:
    """What a tensor takes over from the usage of its view."""
    return frozenset(use for use in usage if use.writes)


def summary(usage: Usage) -> Any:
    """What the tape needs of a usage: the children that get the value, and the place in each.

    Or else None if the value is exposed, and `...` if it may even be overwritten.
    """
    if writes_of(usage):
        return ...
    given = {(use.child, use.place) for use in usage if use.child}
    return tuple(sorted(given, key=str)) if all(use.child for use in usage) else None


class Modes:
    """Tests such as `self.kind == "a"`, which rule out many paths through a method that has modes.

    A use on such a path is dropped. Its variable stays live, in case the setting changes midway.
    """

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.values: dict[str, set[str | None]] = {}  # None stands for any that no test names
        nodes = [node for line in body for node in ast.walk(line)]
        changed = {
            n.attr for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store
        }
        for node in nodes:
            if (tested := _tested(node)) and tested[0] not in changed:
                self.values.setdefault(tested[0], {None}).update(tested[1])

    def given(self, test: ast.expr, outcome: bool, live: Live) -> Live:
        """What is live before a branch, from what is live inside it."""
        while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, outcome = test.operand, not outcome
        if (tested := _tested(test)) is None or tested[0] not in self.values:
            return live
        setting, values, if_among = tested
        every = {(setting, value) for value in self.values[setting]}
        excluded = {pair for pair in every if (pair[1] in values) != (if_among == outcome)}
        narrowed = {
            name: [use._replace(unless=use.unless | excluded) for use in usage]
            for name, usage in live.items()
        }
        return {
            name: frozenset(use for use in usage if not every <= use.unless)
            for name, usage in narrowed.items()
        }


def _tested(node: ast.AST) -> tuple[str, set[str], bool] | None:
    """The setting that is compared with strings, the strings, and the outcome if it is one."""
    match node:
        case ast.Compare(ast.Attribute(ast.Name("self"), setting), [op], [right]):
            is_list = isinstance(op, ast.In | ast.NotIn) and isinstance(right, ast.List | ast.Tuple)
            values = [getattr(each, "value", None) for each in getattr(right, "elts", [right])]
            is_one = isinstance(op, ast.Eq | ast.NotEq) and isinstance(right, ast.Constant)
            if (is_list or is_one) and all(type(value) is str for value in values):
                return setting, set(map(str, values)), isinstance(op, ast.Eq | ast.In)
    return None


def without(live: Live, names: Iterable[str]) -> Live:
    gone = set(names)
    return {name: usage for name, usage in live.items() if name not in gone}


def names_in(node: ast.AST, context: Any = ast.expr_context) -> list[str]:
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]


def written_in(node: ast.AST) -> list[str]:
    """The variables whose tensors this code visibly overwrites, in whole or in part."""
    targets: list[Any] = []
    for each in ast.walk(node):
        match each:
            case ast.AugAssign(target) | ast.Subscript(target, _, ast.Store()):
                targets.append(target)
            case ast.Call():
                targets += written_by(each)
    names = []
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript | ast.Call):
            target = target.func if isinstance(target, ast.Call) else target.value
        names += [target.id] if isinstance(target, ast.Name) else []
    return names


def written_by(call: ast.Call) -> list[ast.expr]:
    """What a call may overwrite, by torch's conventions: `x.add_(y)`, `inplace=` and `out=`."""
    keywords = {each.arg: each.value for each in call.keywords}
    written = [keywords["out"]] if "out" in keywords else []
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    if "inplace" in keywords and getattr(keywords["inplace"], "value", True) is not False:
        written += call.args[:1]
    elif operations.names_a_write(name):
        owner: Any = getattr(call.func, "value", None)
        is_function = owner is None or not _LIBRARIES.isdisjoint(names_in(owner))
        written += call.args[:1] if is_function else [owner]
    return written


def holders(source: Source, body: Sequence[ast.stmt]) -> set[str]:
    """The local variables that may hold a stand-in: those that only the body itself reads."""
    code, nodes = source.function.__code__, [n for line in body for n in ast.walk(line)]
    added = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = {*code.co_varnames, *code.co_cellvars, *(n for n in added if n.startswith(PREFIX))}
    captured = {name for node in nodes if isinstance(node, _RUN_LATER) for name in names_in(node)}
    names -= captured & set(code.co_cellvars)
    names -= {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}
    keywords = source.tree.args.kwarg
    names -= {name for name in names if is_flag(name)}
    return names - {"self", keywords.arg if keywords else ""}


def deleted(body: Sequence[ast.stmt]) -> set[str]:
    nodes = [node for line in body for node in ast.walk(line)]
    caught = {node.name for node in nodes if isinstance(node, ast.ExceptHandler) and node.name}
    return caught | {name for line in body for name in names_in(line, ast.Del)}
