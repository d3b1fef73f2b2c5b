"""The one way through a method that leads to its loss, in training and with today's settings."""

import ast
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.scope import MISSING, Scope

# What an expression may be made of, if it is to be evaluated at another time than the code says.
_PURE = (
    *(ast.Attribute, ast.Constant, ast.Load, ast.Name, ast.Subscript, ast.Tuple),
    *(ast.BinOp, ast.operator, ast.BoolOp, ast.boolop, ast.Compare, ast.cmpop),
    *(ast.UnaryOp, ast.unaryop),
)
_PURE_FUNCTIONS = "float", "getattr", "hasattr", "math.sqrt"


def is_pure(expression: ast.expr) -> bool:
    return all(
        isinstance(node, _PURE)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) in _PURE_FUNCTIONS)
        for node in dataflow.nodes_in(expression)
    )


def names_in(node: ast.AST, context: type = ast.Load) -> list[str]:
    nodes = dataflow.nodes_in(node)
    return [each.id for each in nodes if isinstance(each, ast.Name) and type(each.ctx) is context]


class _InTraining:
    """A module as it will be when it trains. `from_pretrained` gives one that does not yet."""

    def __init__(self, module: Any) -> None:
        self.__dict__.update(_module_=module, training=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module_, name)


class Path:
    """The steps before a loss, and the statements after it.

    Where the path takes one branch of an `if`, its step is an `ast.Assert` of what must hold. An
    `if` that may go either way is an `ast.Expr` of its test, and both branches as `optional` steps.
    `reached` is false if no such path leads to the loss, as for one in a loop.
    """

    def __init__(self, scope: Scope, loss: ast.stmt) -> None:
        self.scope, self.loss, self.reached = scope, loss, False
        self.steps: list[Any] = []
        self.optional: set[int] = set()
        self.later: list[ast.stmt] = []
        # For each step, the local names that then stand for an expression of the settings.
        self.settings: list[dict[str, ast.expr]] = [{}]
        self._returned = False
        self._follow(scope.source.tree.body)

    def _pieces(self, statement: ast.stmt) -> Sequence[ast.stmt]:
        """A statement's steps. `a, b = f(x), g(y)` ends in one assignment for each name."""
        pieces = dataflow.pieces_of(self.scope.source).get(statement, [statement])
        match pieces[-2:]:
            case [ast.Assign(_, ast.Tuple(values)), ast.Assign([ast.Tuple(targets)], ast.Name())]:
                names, parts = [*map(dataflow.name_of, targets)], [*map(dataflow.name_of, values)]
                plain = all(names) and not any(isinstance(v, ast.Starred) for v in values)
                if plain and len(names) == len(parts) and set(names).isdisjoint(parts):
                    pairs = zip(targets, values, strict=True)
                    return [*pieces[:-2], *(ast.Assign([target], value) for target, value in pairs)]
        return pieces

    def _has_loss(self, body: Sequence[ast.stmt]) -> bool:
        nodes = [node for statement in body for node in dataflow.nodes_in(statement)]
        return any(self.loss in self._pieces(node) for node in nodes)

    def _follow(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if self._returned:
                return
            taken = None if self.reached else self._taken(statement)
            if isinstance(statement, ast.If) and taken is not None:
                test = statement.test if taken else syntax.expression("not {}", statement.test)
                self._add(ast.Assert(self.resolved(test, len(self.steps))))
                self._follow(statement.body if taken else statement.orelse)
                continue
            if isinstance(statement, ast.If) and not self.reached:
                self._add_optional(statement)
                continue
            for step in self._pieces(statement):
                if self.reached:
                    self.later.append(step)
                elif step is self.loss:
                    self.reached = True
                else:
                    self._add(step)
            self._returned = isinstance(statement, ast.Return)

    def _taken(self, statement: ast.stmt) -> bool | None:
        if not isinstance(statement, ast.If):
            return None
        if self._has_loss(statement.body) or self._has_loss(statement.orelse):
            return self._has_loss(statement.body)
        if isinstance(statement.body[-1], ast.Return | ast.Raise):
            return False
        outcome = self.value_of(statement.test, len(self.steps))
        return bool(outcome) if isinstance(outcome, syntax.LITERALS) else None

    def _add_optional(self, statement: Any) -> None:
        is_branch = isinstance(statement, ast.If)
        for step in [ast.Expr(statement.test)] if is_branch else self._pieces(statement):
            self.optional.add(len(self.steps))
            self._add(step)
        for inner in (*statement.body, *statement.orelse) if is_branch else ():
            self._add_optional(inner)

    def _add(self, step: Any) -> None:
        stored, at = names_in(step, ast.Store), len(self.steps)
        settings = {name: value for name, value in self.settings[at].items() if name not in stored}
        target = dataflow.target_of(step) if isinstance(step, ast.Assign) else None
        certain = target and at not in self.optional
        if target and certain and self._is_setting(value := self.resolved(step.value, at)):
            settings[target] = value
        self.steps.append(step)
        self.settings.append(settings)

    def _is_setting(self, expression: ast.expr) -> bool:
        locals_read = filter(self.scope.source.is_local, names_in(expression))
        return is_pure(expression) and set(locals_read) <= {"self"}

    def resolved(self, expression: ast.expr, at: int) -> ast.expr:
        """An expression of step `at`, with the settings in the place of their local names."""
        if self.settings[at].keys().isdisjoint(names_in(expression)):
            return expression
        return syntax.copied(expression, lambda name: self.settings[at].get(name.id))

    def value_of(self, expression: ast.expr, at: int) -> Any:
        """What an expression of step `at` is now, or MISSING if it depends on the call."""
        if self._is_setting(expression := self.resolved(expression, at)):
            tree = ast.fix_missing_locations(ast.Expression(syntax.copied(expression)))
            names = {"self": _InTraining(self.scope.module)}
            with contextlib.suppress(Exception):  # the model meets it too, if it gets there
                code = compile(tree, "<fusedopt>", "eval")
                return eval(code, self.scope.source.function.__globals__, names)
        return MISSING

    def later_steps(self, body: Sequence[ast.stmt] | None = None) -> Iterator[ast.AST]:
        """All that may run after the loss: steps, and the tests of the branches among them."""
        for statement in self.later if body is None else body:
            if isinstance(statement, ast.If):
                yield statement.test
                yield from self.later_steps([*statement.body, *statement.orelse])
            else:
                yield from self._pieces(statement)
