"""Changes to one method. Each leaves the original statement in place, behind a flag."""

import ast
import copy
import functools
from collections.abc import Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from fusedopt.fusion import flow
from fusedopt.fusion.source import PREFIX, Source, rebuild


class Edit(NamedTuple):
    """`before`, and then `instead` of the step if `flag` is set."""

    flag: str
    instead: str | None
    before: str = ""


def all_of(conditions: Iterable[str]) -> str:
    return " and ".join(dict.fromkeys(conditions)) or "True"


class Edits:
    """The edits to one method, and the names that the report gives them."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.steps: dict[ast.stmt, Edit] = {}
        self.prologue: list[str] = []
        self.labels: list[str] = []
        self._flags = 0

    def new_flag(self, label: str | None) -> str:
        """A variable that is False until a chain's first step sets it."""
        self._flags += 1
        self.labels += [label] if label else []
        self.prologue.append(f"{PREFIX}f{self._flags} = False")
        return f"{PREFIX}f{self._flags}"

    def function(self) -> FunctionType:
        """The edited method. Modules that need the same edits share one."""
        return _compiled(self.source, tuple(self.prologue), tuple(self.steps.items()))


@functools.cache
def _compiled(
    source: Source, prologue: tuple[str, ...], steps: tuple[tuple[ast.stmt, Edit], ...]
) -> FunctionType:
    body = _edited(source.tree.body, flow.pieces_of(source), dict(steps))
    return rebuild(source, _parsed("\n".join(prologue), source.tree.body[0]) + body)


def _edited(
    body: Sequence[Any], pieces: dict[ast.stmt, list[ast.stmt]], edits: dict[ast.stmt, Edit]
) -> list[ast.stmt]:
    result = []
    for statement in body:
        if isinstance(statement, flow.BRANCHES):
            statement = copy.copy(statement)
            for field in {"body", "orelse"} & set(statement._fields):
                setattr(statement, field, _edited(getattr(statement, field), pieces, edits))
        steps = pieces.get(statement, [statement])
        if any(step in edits for step in steps):
            result += [line for step in steps for line in _step(step, edits.get(step))]
        else:
            result.append(statement)
    return result


def _step(step: ast.stmt, edit: Edit | None) -> list[ast.stmt]:
    lines = _parsed(edit.before, step) if edit else []
    if edit and edit.instead:
        (choice,) = _parsed(f"if {edit.flag}: {edit.instead}", step)
        choice.orelse = [step]
        lines.append(choice)
    else:
        lines.append(step)
    # A temporary must not keep a tensor alive for longer than Python's stack did.
    spent = [name for name in flow.reads(step) if name.startswith(flow.TEMPORARY)]
    return lines + _parsed("".join(f"{name} = None\n" for name in spent), step)


def _parsed(text: str, place: ast.stmt) -> list[Any]:
    """Statements that a traceback shows as the line which they stand for."""
    tree, line = ast.parse(text), ast.Pass(lineno=place.lineno, col_offset=0)
    line.end_lineno, line.end_col_offset = place.lineno, 0
    for node in ast.walk(tree):
        ast.copy_location(node, line)
    return tree.body
