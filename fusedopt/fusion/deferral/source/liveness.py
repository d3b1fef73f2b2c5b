"""Which variables later code may read, and whether it could watch or change their tensors."""

import ast
import re
from collections.abc import Iterable, Sequence
from typing import Any

from fusedopt.fusion.analysis.source import Source
from fusedopt.fusion.runtime.subclasses import PREFIX

# What later code does with a variable. A tuple means that it only computes with the tensor, and
# passes it to these children, each with the argument's position or keyword.
Usage = tuple[tuple[str, int | str], ...] | None
PRIVATE: Usage = ()
EXPOSED: Usage = None  # it may be returned, stored, hooked or written to
Live = dict[str, Usage]

_FLAG = re.compile(rf"{PREFIX}f\d+")  # as `Edits.new_flag` names them
_RUN_LATER = ast.Lambda, ast.GeneratorExp, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef


def joined(*lives: Live) -> Live:
    result: Live = {}
    for live in lives:
        for name, usage in live.items():
            known = result.get(name, PRIVATE)
            exposed = usage is EXPOSED or known is EXPOSED
            result[name] = EXPOSED if exposed else tuple(sorted({*known, *usage}, key=str))  # type: ignore[misc]
    return result


def without(live: Live, names: Iterable[str]) -> Live:
    gone = set(names)
    return {name: usage for name, usage in live.items() if name not in gone}


def names_in(node: ast.AST, context: Any = ast.expr_context) -> list[str]:
    return [n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)]


def holders(source: Source, body: Sequence[ast.stmt]) -> set[str]:
    """The local variables that may hold a stand-in: those that only the body itself reads."""
    code, nodes = source.function.__code__, [n for line in body for n in ast.walk(line)]
    added = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = {*code.co_varnames, *code.co_cellvars, *(n for n in added if n.startswith(PREFIX))}
    captured = {name for node in nodes if isinstance(node, _RUN_LATER) for name in names_in(node)}
    names -= captured & set(code.co_cellvars)
    names -= {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}
    keywords = source.tree.args.kwarg
    names -= {name for name in names if _FLAG.fullmatch(name)}
    return names - {"self", keywords.arg if keywords else ""}


def deleted(body: Sequence[ast.stmt]) -> set[str]:
    nodes = [node for line in body for node in ast.walk(line)]
    caught = {node.name for node in nodes if isinstance(node, ast.ExceptHandler) and node.name}
    return caught | {name for line in body for name in names_in(line, ast.Del)}
