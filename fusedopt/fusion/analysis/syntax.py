"""Builds generated code as syntax trees.

A model's names and values never pass through text: they are nodes, or objects bound to a name.
Nodes are shared and never changed, and the same request gives the same node. So modules that need
the same code can be recognized, and share one function.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from fusedopt.fusion.runtime.subclasses import PREFIX

LITERALS = bool, int, float, str, type(None)
BOUND: dict[str, Any] = {}  # the objects that generated code names; they stay alive for good
_NODES: dict[int, ast.expr] = {}  # by the id of the object
Statements = tuple[ast.stmt, ...]


@functools.cache
def variable(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


SELF = variable("self")


@functools.lru_cache(maxsize=None, typed=True)
def _first_equal(value: Any) -> Any:
    return value


def node_for(value: Any) -> Any:
    """A node as it is, and for any other object an expression that gives that object."""
    if isinstance(value, ast.AST):
        return value
    if isinstance(value, (*LITERALS, tuple)):
        value = _first_equal(value)
    if id(value) not in _NODES:
        label = re.sub(r"\W", "", getattr(value, "__name__", ""), flags=re.ASCII)
        BOUND[name := f"{PREFIX}c{id(value):x}_{label}"] = value
        _NODES[id(value)] = ast.Constant(value) if type(value) in LITERALS else variable(name)
    return _NODES[id(value)]


def copied(node: Any, replace: Callable[[ast.Name], ast.expr | None] = lambda _: None) -> Any:
    """A copy of a tree, in which `replace` may put something else in the place of a name."""
    if isinstance(node, list):
        return [copied(item, replace) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.Name) and (other := replace(node)):
        return other
    return type(node)(**{name: copied(value, replace) for name, value in ast.iter_fields(node)})


@functools.cache
def _filled(template: str, parts: tuple[Any, ...]) -> Statements:
    holes = {f"{PREFIX}{number}": part for number, part in enumerate(parts)}

    def fill(name: ast.Name) -> ast.expr | None:
        part = holes.get(name.id)
        return ast.Name(part.id, name.ctx) if isinstance(part, ast.Name) else part

    return tuple(copied(ast.parse(template.format(*holes)).body, fill))


def statements(template: str, *parts: Any) -> Statements:
    """A fixed piece of Python, with a node or an object for each `{}`."""
    return _filled(template, tuple(map(node_for, parts)))


def expression(template: str, *parts: Any) -> ast.expr:
    (statement,) = statements(template, *parts)
    assert isinstance(statement, ast.Expr)
    return statement.value


def assign(name: str, value: Any) -> Statements:
    return statements("{} = {}", variable(name), value)


def same(first: Any, second: Any) -> ast.expr:
    return expression("{} is {}", first, second)


def attribute(owner: Any, name: str) -> ast.expr:
    return _attribute(node_for(owner), name)


@functools.cache
def _attribute(owner: ast.expr, name: str) -> ast.expr:
    return ast.Attribute(owner, name, ast.Load())


def call(function: Any, *arguments: Any) -> ast.expr:
    """The arguments may include the keyword and starred nodes of another call."""
    return _call(*map(node_for, (function, *arguments)))


@functools.cache
def _call(function: ast.expr, *arguments: Any) -> ast.expr:
    keywords = [argument for argument in arguments if isinstance(argument, ast.keyword)]
    return ast.Call(function, [a for a in arguments if a not in keywords], keywords)


def arguments_of(original: ast.Call) -> list[ast.AST]:
    return [*original.args, *original.keywords]


_structure = functools.cache(ast.dump)


def all_of(conditions: Iterable[ast.expr]) -> ast.expr:
    """The conditions in their order, each only once."""
    distinct = {_structure(condition): condition for condition in conditions}
    return expression(" and ".join(["{}"] * len(distinct)) or "True", *distinct.values())


def seen_from(owner: ast.expr, expressions: Iterable[ast.expr]) -> list[ast.expr]:
    """Expressions on `self`, restated for code in which that module is `owner`."""
    return [_seen_from(owner, node) for node in expressions]


@functools.cache
def _seen_from(owner: ast.expr, node: ast.expr) -> ast.expr:
    return copied(node, lambda name: owner if name.id == "self" else None)
