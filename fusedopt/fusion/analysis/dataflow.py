"""Splits a method into steps of one operation each, and finds which steps read each value.

`y = relu(bn(x))` becomes `t0 = bn(x)` and `y = relu(t0)`. A step is named by its position, `at`,
in a `Region`. Position -1 stands for the method's entry, where its arguments are defined.
"""

import ast
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusedopt.fusion.analysis.source import Source
from fusedopt.fusion.analysis.syntax import Statements, assign, expression
from fusedopt.fusion.runtime.subclasses import PREFIX

TEMPORARY = f"{PREFIX}t"  # such a name is written once and read once
BRANCHES = ast.If, ast.For, ast.While, ast.With  # not `try`: a handler could see half a pattern
_EXITS = ast.Return, ast.Break, ast.Continue
Decide = Callable[[ast.expr], bool | None]


class _Splitter:
    """Gives each call and each arithmetic operation a statement, in Python's own order."""

    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.pieces: list[ast.stmt] = []

    def split(self, statement: Any) -> list[ast.stmt]:
        self.pieces, last = [], copy.copy(statement)
        if isinstance(statement, ast.Assign) and target_of(statement):
            last.value = self.shallow(statement.value)
        else:
            last.value = self.atom(statement.value)
        return [*self.pieces, last]

    def atom(self, node: Any) -> Any:
        if isinstance(node, ast.Name | ast.Constant):
            return node
        if isinstance(node, ast.Starred):
            return ast.copy_location(ast.Starred(self.atom(node.value), ast.Load()), node)
        return self.hoisted(self.shallow(node))

    def shallow(self, original: Any) -> Any:
        node = copy.copy(original)
        if isinstance(node, ast.Call):
            if _may_be_rebound(node):
                node.func = self.hoisted(node.func)
            elif not is_lookup(node.func):
                node.func = self.shallow(node.func)
                if not is_lookup(node.func):
                    node.func = self.hoisted(node.func)
            node.args = [self.atom(argument) for argument in node.args]
            node.keywords = [ast.keyword(k.arg, self.atom(k.value)) for k in node.keywords]
        elif isinstance(node, ast.BinOp):
            node.left, node.right = self.atom(node.left), self.atom(node.right)
        elif (isinstance(node, ast.Attribute) and not is_lookup(node)) or (
            isinstance(node, ast.Subscript) and isinstance(node.value, ast.Call)
        ):
            node.value = self.atom(node.value)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Call):
            node.operand = self.atom(node.operand)
        elif isinstance(node, ast.Tuple):
            node.elts = [self.atom(element) for element in node.elts]
        return node

    def hoisted(self, node: ast.expr) -> ast.expr:
        name = f"{TEMPORARY}{next(self.numbers)}"
        self.pieces.append(ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], node), node))
        return ast.copy_location(ast.Name(name, ast.Load()), node)


def _may_be_rebound(call: ast.Call) -> bool:
    """Whether evaluating a call's arguments might rebind the object whose method is called.

    In `self.state.add(self.update(x))`, Python looks `self.state` up first, so the steps must too.
    """
    owner = getattr(call.func, "value", None)
    if owner is None or name_of(owner) or not is_lookup(call.func):
        return False
    nested = sum(isinstance(node, ast.Call) for node in nodes_in(call)) > 1
    return nested and "self" in map(name_of, nodes_in(owner))


def is_mangled(name: str) -> bool:
    """Whether Python renames it inside a class, so that the source does not give the real name."""
    return name.startswith("__") and not name.endswith("__")


def is_lookup(node: ast.AST) -> bool:
    """Whether an expression is a name followed by attributes and constant subscripts."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and is_lookup(node.value)
    return is_lookup(node.value) if isinstance(node, ast.Attribute) else isinstance(node, ast.Name)


def target_of(node: ast.AST) -> str | None:
    """The one plain name that a statement assigns to."""
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        return name_of(node.targets[0])
    return name_of(node.target) if isinstance(node, ast.AugAssign) else None


def assigning(step: ast.stmt, value: Any) -> Statements:
    """The step with another value for its one target."""
    target = target_of(step)
    assert target is not None
    return assign(target, value)


def name_of(node: ast.AST | None) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


@functools.cache
def nodes_in(node: ast.AST) -> tuple[Any, ...]:
    return tuple(ast.walk(node))


@functools.cache
def pieces_of(source: Source) -> dict[ast.stmt, list[ast.stmt]]:
    """The steps of each statement that can be split."""
    splitter = _Splitter()
    return {
        node: splitter.split(node)
        for node in nodes_in(source.tree)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Return)
        and node.value is not None
        and (not isinstance(node, ast.AugAssign) or target_of(node))
        and not any(isinstance(inner, ast.NamedExpr) for inner in nodes_in(node))
    }


@functools.cache
def reads(node: ast.stmt) -> list[str]:
    """The names that a statement may read: every mention but a plain assignment's targets."""
    targets = _assigned(node) if isinstance(node, ast.Assign) else []
    return [n.id for n in nodes_in(node) if isinstance(n, ast.Name) and n not in targets]


def _assigned(node: ast.Assign) -> list[ast.Name]:
    flat = [e for t in node.targets for e in (t.elts if isinstance(t, ast.Tuple) else [t])]
    return [element for element in flat if isinstance(element, ast.Name)]


@functools.cache
def writes(node: ast.stmt) -> set[str | None]:
    """The names that a statement is certain to rebind."""
    return {n.id for n in _assigned(node)} if isinstance(node, ast.Assign) else {target_of(node)}


def is_inert(node: ast.stmt) -> bool:
    """Whether a statement only binds a name, and so cannot change a tensor."""
    if isinstance(node, ast.Assign) and target_of(node):
        return (
            isinstance(node.value, ast.Constant) or is_lookup(node.value) or _is_minus(node.value)
        )
    return isinstance(node, ast.Pass)


def _is_minus(node: ast.expr) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant)


def method_called(node: ast.stmt) -> str | None:
    """The method in `name = other.method(...)`."""
    match node:
        case ast.Assign([ast.Name()], ast.Call(ast.Attribute(ast.Name(), method))):
            return method
    return None


def optional_argument(source: Source, node: ast.stmt) -> str | None:
    """The argument in `if argument is not None:`, provided that it is never rebound."""
    match node:
        case ast.If(ast.Compare(ast.Name(name), [ast.IsNot()], [ast.Constant(None)])):
            mentions = [n for n in nodes_in(source.tree) if name_of(n) == name]
            lasting = all(isinstance(mention.ctx, ast.Load) for mention in mentions)
            return name if lasting and name in source.parameters else None
    return None


def may_exit(node: ast.stmt) -> bool:
    return any(isinstance(inner, _EXITS) for inner in nodes_in(node))


@dataclass(frozen=True)
class Uses:
    """Where one value is read."""

    positions: list[int]
    assumed: list[ast.expr]  # the branch conditions under which there is no other reader


class Region:
    """Steps that run one after another, taking the branches that the module's settings choose."""

    def __init__(
        self, source: Source, body: Sequence[ast.stmt], decide: Decide, nested: bool = False
    ) -> None:
        self.source, self.decide, self.nested = source, decide, nested
        self.steps: list[Any] = []
        self._tests: list[tuple[ast.expr, ...]] = []
        self._extend(body, ())

    def _extend(self, body: Sequence[ast.stmt], tests: tuple[ast.expr, ...]) -> None:
        for statement in body:
            taken = self.decide(statement.test) if isinstance(statement, ast.If) else None
            if isinstance(statement, ast.If) and taken is not None:
                inner = (*tests, statement.test if taken else expression("not {}", statement.test))
                self.steps.append(_BRANCH_MARKER)  # holds the test, even for an empty branch
                self._tests.append(inner)
                self._extend(statement.body if taken else statement.orelse, inner)
            else:
                for piece in pieces_of(self.source).get(statement, [statement]):
                    self.steps.append(piece)
                    self._tests.append(tests)

    def with_inner_regions(self) -> Iterator["Region"]:
        yield self
        for step in self.steps:
            if isinstance(step, BRANCHES):
                for body in (step.body, getattr(step, "orelse", [])):
                    yield from Region(self.source, body, self.decide, True).with_inner_regions()

    def assumed(self, first: int, last: int) -> list[ast.expr]:
        """The tests that make these steps, and no others, run."""
        return [test for tests in self._tests[max(first, 0) : last + 1] for test in tests]

    def uses(self, at: int, name: str) -> Uses | None:
        """The readers of the value that `name` has after step `at`. None if they are unknown."""
        if name in self.source.function.__code__.co_cellvars or not self.source.is_local(name):
            return None
        found = []
        for position in range(at + 1, len(self.steps)):
            step = self.steps[position]
            if name in reads(step):
                found.append(position)
            if self.nested and may_exit(step) and not isinstance(step, ast.Return):
                return None
            if name in writes(step) or (found and name.startswith(TEMPORARY)):
                return Uses(found, self.assumed(at, position))
        mentions = sum(reads(self.steps[position]).count(name) for position in found)
        if self.nested and reads(self.source.tree).count(name) > mentions + 1:
            return None
        if name in self.source.function.__code__.co_freevars:
            return None
        return Uses(found, self.assumed(at, len(self.steps)))

    def definition(self, at: int, name: str) -> int | None:
        """The step that assigned the value of `name` that step `at` reads, if it alone reads it."""
        for position in reversed(range(at)):
            if target_of(self.steps[position]) == name:
                uses = self.uses(position, name)
                return position if uses and uses.positions == [at] else None
        return None


_BRANCH_MARKER = ast.Pass()
