"""Changes to one method. Each leaves the original statement in place, behind a flag."""

import ast
import copy
import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from fusedopt.fusion.analysis import dataflow
from fusedopt.fusion.analysis.source import Source, rebuild
from fusedopt.fusion.analysis.syntax import Statements, assign, copied
from fusedopt.fusion.findings import Miss
from fusedopt.fusion.runtime.subclasses import PREFIX


class Edit(NamedTuple):
    """What replaces one step: `before; if test: instead; else: otherwise`.

    Where `otherwise` is None, the original step takes its place.
    """

    test: ast.expr
    instead: Statements
    before: Statements = ()
    otherwise: "Edit | None" = None


class Edits:
    """The edits to one method, and the names that the report gives them."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.steps: dict[ast.stmt, Edit] = {}
        self.prologue: list[ast.stmt] = []
        self.entry: Statements = ()  # runs first, and is no part of `body`
        self.shown: ast.FunctionDef | None = None  # the code that the entry leads to
        self.labels: list[str] = []
        self.misses: list[Miss] = []
        self.absorbed: list[nn.Module] = []  # children whose work an edit does in their place

    def new_flag(self, label: str) -> str:
        """A variable that is False until a pattern's first step sets it."""
        self.labels.append(label)
        flag = f"{PREFIX}f{len(self.labels)}"
        self.prologue += assign(flag, False)
        return flag

    def body(self) -> Statements:
        """The edited statements. Modules that need the same edits share them."""
        return _body(self.source, tuple(self.prologue), tuple(self.steps.items()))

    def function(self) -> FunctionType:
        return _compiled(self.source, self.entry, self.body(), self.shown)


# What each edited function was made from: its original's source, and its body after the entry.
EDITED: dict[FunctionType, tuple[Source, Statements]] = {}


@functools.cache
def _body(
    source: Source, prologue: Statements, steps: tuple[tuple[ast.stmt, Edit], ...]
) -> Statements:
    body = source.tree.body
    edited = _edited(body, dataflow.pieces_of(source), dict(steps)) if steps else body
    return (*_placed(prologue, body[0]), *edited)


@functools.cache
def _compiled(
    source: Source, entry: Statements, body: Statements, shown: ast.FunctionDef | None
) -> FunctionType:
    tree = copy.copy(source.tree)
    tree.body = [*_placed(entry, source.tree.body[0]), *body]
    function = rebuild(source, tree.body)
    function.__dict__ = function.__dict__ | {"__fusedopt_tree__": shown or tree}
    EDITED[function] = source, body
    return function


def _edited(
    body: Sequence[Any], pieces: dict[ast.stmt, list[ast.stmt]], edits: dict[ast.stmt, Edit]
) -> list[ast.stmt]:
    result = []
    for statement in body:
        if isinstance(statement, dataflow.BRANCHES):
            statement = copy.copy(statement)
            for field in {"body", "orelse"} & set(statement._fields):
                setattr(statement, field, _edited(getattr(statement, field), pieces, edits))
        steps = pieces.get(statement, [statement])
        if any(step in edits for step in steps):
            for step in steps:
                result += _choice(step, edits.get(step)) + _releases(step)
        else:
            result.append(statement)
    return result


def _choice(step: ast.stmt, edit: Edit | None) -> list[ast.stmt]:
    if edit is None:
        return [step]
    lines = _placed([*edit.before, ast.If(edit.test, list(edit.instead), [])], step)
    lines[-1].orelse = _choice(step, edit.otherwise)
    return lines


def _releases(step: ast.stmt) -> list[ast.stmt]:
    """A temporary must not keep a tensor alive for longer than Python's stack did."""
    spent = [name for name in dataflow.reads(step) if name.startswith(dataflow.TEMPORARY)]
    return _placed([line for name in spent for line in assign(name, None)], step)


def is_added(node: ast.expr) -> bool:
    """Whether an edit has put this expression in. Only those take up no columns."""
    return getattr(node, "end_col_offset", None) == 0


def _placed(lines: Sequence[ast.stmt], place: ast.stmt) -> list[Any]:
    """Copies that a traceback shows as the line which they stand for."""
    tree, line = ast.Module(copied(list(lines)), []), ast.Pass(lineno=place.lineno, col_offset=0)
    line.end_lineno, line.end_col_offset = place.lineno, 0
    for node in ast.walk(tree):
        ast.copy_location(node, line)
    return tree.body
