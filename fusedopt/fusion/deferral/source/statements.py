"""Makes the copy of a function that runs on a tape. Its branches and loops stay as they are."""

import ast
import copy
import dataclasses
import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from fusedopt.fusion.analysis import dataflow, rewriting
from fusedopt.fusion.analysis.source import Source, rebuild
from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.source import liveness
from fusedopt.fusion.deferral.source.expressions import (
    OPERATORS,
    TAPE,
    Expressions,
    load,
    plain_call,
    shadow_of,
)
from fusedopt.fusion.deferral.source.liveness import PRIVATE, Live, joined, without
from fusedopt.fusion.runtime import deferred
from fusedopt.fusion.runtime.subclasses import PREFIX
from fusedopt.integrations import transformers_models

Lines = tuple[list[ast.stmt], Live]
_OUTSIDE: Live = {}  # what is always live outside any `with`


@dataclasses.dataclass(frozen=True, eq=False)
class Variant:
    """A function that takes the tape as a further keyword, and may take and return stand-ins."""

    tree: ast.FunctionDef
    body: FunctionType  # without its decorators
    decorated: FunctionType | None  # None if a decorator might look at the tensors
    checkpoints: bool  # a decorator that may checkpoint the module has been left out
    usages: dict[int | str, Any]  # `liveness.summary` for each parameter, by position and by name
    source: Source


@functools.cache
def variant_of(source: Source, body: tuple[ast.stmt, ...]) -> Variant:
    """`body` is the source's own, or the one that other patterns have edited."""
    expressions = Expressions(source, liveness.holders(source, body), operations.only_reads)
    expressions.narrow(body)
    signature = source.tree.args
    parameters = {a.arg for a in ast.walk(signature) if isinstance(a, ast.arg)}
    lines, live = _Statements(expressions, body).block(body, {})
    if unbound := (live.keys() - parameters) | (liveness.deleted(body) & expressions.holders):
        expressions.shadowed = unbound
        lines, live = _Statements(expressions, body).block(body, {})
    start = [_assign(shadow_of(n), load(n) if n in parameters else None) for n in sorted(unbound)]
    tree = copy.copy(source.tree)
    tree.args = copy.copy(signature)
    tree.args.kwonlyargs = [*signature.kwonlyargs, ast.arg(TAPE)]
    tree.args.kw_defaults = [*signature.kw_defaults, None]
    tree.body = start + _entry(expressions, parameters, live) + lines

    _locate(tree)
    known = transformers_models.is_checkpointing_code
    wrappers = tuple(wrapper for wrapper in source.wrappers if not known(wrapper.__code__))
    bare = Source(source.function, tree)
    function = rebuild(bare, tree.body)
    decorated = dataclasses.replace(bare, wrappers=wrappers)
    usages: dict[Any, Any] = {
        name: liveness.summary(live.get(name, PRIVATE)) if name in expressions.holders else None
        for name in source.parameters
    }
    return Variant(
        tree,
        function,
        (rebuild(decorated, tree.body) if wrappers else function)
        if decorated.transparent
        else None,
        wrappers != source.wrappers,
        usages | dict(enumerate(usages.values())),
        source,
    )


def _locate(tree: ast.FunctionDef) -> None:
    """A traceback shows a method's call where the method's name ends: make that its first line."""
    for node in ast.walk(ast.fix_missing_locations(tree)):
        if isinstance(node, ast.Attribute) and dataflow.name_of(node.value) == TAPE:
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset


def _assign(name: str, value: Any) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value or ast.Constant(None))


def _entry(expressions: Expressions, parameters: set[str], live: Live) -> list[ast.stmt]:
    """Stand-ins must not stay in `**kwargs`, in a plain tuple, or where a closure can read them."""
    source, lines = expressions.source, []
    extra, keywords = source.tree.args.vararg, source.tree.args.kwarg
    if extra:
        values: Any = ast.Starred(load(extra.arg), ast.Load())
        lines.append(_assign(extra.arg, plain_call(deferred.pack, values)))
    is_method = "." in source.function.__qualname__ and source.parameters[:1] == ["self"]
    fixed = {keywords.arg if keywords else "", "self" if is_method else ""}
    names = sorted(parameters - expressions.holders - fixed)
    values = ast.Tuple([*map(load, names)], ast.Load())
    if names:
        given = [load(keywords.arg)] if keywords else []
        lines.append(ast.Expr(expressions.tape("release", live, values, *given)))
        lines += [_assign(name, plain_call(deferred.real, load(name))) for name in names]
    elif keywords:
        release = expressions.tape("release", live, values, load(keywords.arg))
        lines.append(ast.If(load(keywords.arg), [ast.Expr(release)], []))
    return lines


@dataclasses.dataclass
class _Loop:
    after: Live
    start: Live
    ending: list[ast.stmt]  # runs before each further item is taken


class _Statements:
    """Each method takes what is live after a statement, and also returns what is live before."""

    def __init__(self, expressions: Expressions, body: Sequence[ast.stmt]) -> None:
        self.expressions, self.modes = expressions, liveness.Modes(body)
        self.loops: list[_Loop] = []
        self.always = _OUTSIDE  # inside `with`: an exception may leave it at any point

    def block(self, body: Sequence[ast.stmt], live: Live) -> Lines:
        result: list[ast.stmt] = []
        for statement in reversed(body):
            self.expressions.temporaries = []
            lines, live = self._statement(statement, joined(live, self.always))
            simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Expr)
            if simple:
                lines += self._shadows(statement)
                lines += [_assign(name, None) for name in self.expressions.temporaries]
            result[:0] = [ast.copy_location(line, statement) for line in lines]
        return result, live

    def _shadows(self, node: Any) -> list[ast.stmt]:
        """Keep the copies of the variables that a statement or a loop's target has assigned."""
        if isinstance(node, ast.AnnAssign) and node.value is None:
            return []
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        stored = {name for t in targets if t for name in liveness.names_in(t, ast.Store)}
        return [_assign(shadow_of(n), load(n)) for n in sorted(stored & self.expressions.shadowed)]

    def _statement(self, node: ast.stmt, live: Live) -> Lines:
        expressions = self.expressions
        match node:
            case ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Expr(ast.Constant()):
                return [copy.copy(node)], live
            case ast.Expr(value):
                value, live = expressions.rewrite(value, live)
                return [ast.Expr(value)], live
            case ast.Assign([ast.Name(name)], value) if liveness.is_flag(name):
                value, live = self._test(value, live, True)
                return [_assign(name, value)], live
            case ast.Assign(targets, value):
                return self._assignment(targets, value, live)
            case ast.AnnAssign(ast.Name() as target, _, value) if value:
                return self._assignment([target], value, live)
            case ast.AnnAssign(ast.Name()):
                return [ast.Pass()], live
            case ast.AugAssign(ast.Name(name), op, value) if name in expressions.holders:
                method, after = f"__i{OPERATORS[type(op)]}__", without(live, [name])
                value, live = expressions.operation(method, load(name), value, after)
                return [_assign(name, ast.copy_location(value, node))], live
            case ast.Return(None):
                return [ast.Return(None)], self.always
            case ast.Return(value):
                rewrite = expressions.forced if self.always is not _OUTSIDE else expressions.rewrite
                value, live = rewrite(value, self.always)
                return [ast.Return(value)], live
            case ast.If(test, body, orelse):
                (body, one), (orelse, other) = self.block(body, live), self.block(orelse, live)
                one, other = self.modes.given(test, True, one), self.modes.given(test, False, other)
                expressions.temporaries = []
                test, live = self._test(test, joined(one, other), rewriting.is_added(test))
                return [ast.If(test, body, orelse)], live
            case ast.Assert(test, message):
                message, failing = expressions.forced(message, self.always)
                test, live = expressions.forced(test, joined(live, failing))
                return [ast.Assert(test, message)], live
            case ast.For(target, _, _, []) if _only_names(target):
                return self._loop(node, live)
            case ast.Break():
                return [ast.Break()], self.loops[-1].after
            case ast.Continue():
                return [*self.loops[-1].ending, ast.Continue()], self.loops[-1].start
            case ast.With():
                return self._with(node, live)
        return self._unknown(node, live)

    def _test(self, test: ast.expr, live: Live, is_guard: bool) -> tuple[Any, Live]:
        self.expressions.in_guard = is_guard
        rewritten = self.expressions.forced(test, live)
        self.expressions.in_guard = False
        return rewritten

    def _exits(self, node: ast.stmt, live: Live) -> Live:
        """What is live wherever control can go from a compound statement."""
        jumps = any(isinstance(n, ast.Break | ast.Continue) for n in ast.walk(node))
        loop = self.loops[-1] if jumps and self.loops else None
        return joined(live, loop.after, loop.start) if loop else live

    def _unknown(self, node: ast.stmt, live: Live) -> Lines:
        """The statement as it is, after all that is pending has been computed."""
        live = self.always if isinstance(node, ast.Raise) else self._exits(node, live)
        live = joined(live, self.expressions.reads(node))
        lines = self.expressions.unwrapped(ast.Module([node], [])).body
        return [*self._computing(live, [node]), *lines], live

    def _computing(self, live: Live, nodes: Sequence[ast.AST]) -> list[ast.stmt]:
        """What precedes code that is not rewritten. No copy may keep alive what that code drops."""
        dropped = {n for node in nodes for n in liveness.names_in(node, ast.Store | ast.Del)}
        copies = map(shadow_of, sorted(dropped & self.expressions.shadowed))
        compute = ast.Expr(self.expressions.tape("compute", live))
        return [compute, *(_assign(name, None) for name in copies)]

    def _assignment(self, targets: list[ast.expr], value: ast.expr, live: Live) -> Lines:
        expressions = self.expressions
        elements = targets[0].elts if isinstance(targets[0], ast.Tuple) else None
        names = [dataflow.name_of(target) for target in elements or targets]
        if all(name in expressions.holders for name in names) and not (elements and targets[1:]):
            after = joined(without(live, map(str, names)), self.always)
            if elements is None:
                usage = PRIVATE.union(*(live.get(str(name), PRIVATE) for name in names))
                value, live = expressions.rewrite(value, after, usage)
            else:
                value, live = expressions.rewrite(value, after)
                value = ast.copy_location(expressions.tape("items", after, value), value)
        else:
            plain = all(map(_only_names, targets))
            stored = [n for t in targets for n in liveness.names_in(t, ast.Store)] if plain else []
            after = joined(without(live, stored), self.always, *map(expressions.reads, targets))
            # Storing into an object may run any code, or change what a pending operation reads.
            if all(map(dataflow.name_of, targets)):
                value, live = expressions.forced(value, after, None)
            else:
                new, live = expressions.rewrite(value, after)
                method = "iterator" if plain and len(targets) == 1 else "stored"
                value = ast.copy_location(expressions.tape(method, after, new), value)
        return [ast.Assign([*map(expressions.unwrapped, targets)], value)], live

    def _loop(self, node: ast.For, after: Live) -> Lines:
        """An iterator that runs code, as a generator does, must find nothing pending."""
        expressions, targets = self.expressions, liveness.names_in(node.target)
        items, inert = (f"{PREFIX}{kind}{len(self.loops)}" for kind in ("items", "inert"))
        start, previous = after, None
        while start != previous:
            compute = ast.Expr(expressions.tape("compute", start))
            ending: list[ast.stmt] = [ast.If(ast.UnaryOp(ast.Not(), load(inert)), [compute], [])]
            self.loops.append(_Loop(after, start, ending))
            body, live = self.block(node.body, start)
            self.loops.pop()
            start, previous = joined(start, without(live, targets)), start
        expressions.temporaries = []
        value, live = expressions.rewrite(node.iter, start)
        is_inert = ast.Call(ast.Attribute(load(TAPE), "is_inert", ast.Load()), [load(items)], [])
        lines = [
            _assign(items, expressions.tape("iterator", start, value)),
            _assign(inert, is_inert),
        ]
        body = self._shadows(node) + body + ending
        lines += [ast.For(node.target, load(items), body, []), _assign(items, None)]
        return lines, live

    def _with(self, node: ast.With, live: Live) -> Lines:
        """Nothing is pending as the context is entered or left: it may switch autocast."""
        expressions, outer = self.expressions, self.always
        self.always = leaving = dict(self._exits(node, live))
        body, live = self.block(node.body, leaving)
        self.always = outer
        live = joined(live, leaving, *map(expressions.reads, node.items))
        guarded = ast.Try(body, [], [], [ast.Expr(expressions.tape("compute", leaving))])
        items = [*map(expressions.unwrapped, node.items)]
        return [*self._computing(live, node.items), ast.With(items, [guarded])], live


def _only_names(target: ast.expr) -> bool:
    parts = ast.Name, ast.Tuple, ast.List, ast.Starred, ast.expr_context
    return all(isinstance(node, parts) for node in ast.walk(target))
