"""Follows values through a region and its helpers, and notes each that looks like a rotation.

These are the shapes of code, where `a` and `b` are parts of one tensor `x`:

    x * cos + join(-b, a) * sin
    join(a * cos - b * sin, b * cos + a * sin)
    view_as_real(view_as_complex(x) * angles)
    (matrices * x.reshape(..., 1, 2)).sum(-1)

A join of such a result with another part of `x` is a partial rotation, and counts too.
"""

import ast
import enum
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fusedopt.fusion.analysis import dataflow
from fusedopt.fusion.patterns.rotary.purity import (
    COPIES,
    JOINS,
    RESHAPES,
    SPLITS,
    TRANSPOSES,
    VIEWS,
    Frame,
    Needs,
    Purity,
)

# A helper with such a name is read even if it is not pure, so that the report can name the miss.
_SUGGESTIVE = re.compile(r"rotary|rotate|rope|(^|_)rot(_|$)", re.IGNORECASE)
_DEEPEST = 5  # helpers inside helpers
_TWO, _LAST = "2", "-1"  # the origins of those numbers
PAIRING, INDEX, ALIAS = "pairing", "index", "alias"  # a pairing is a reshape with a size of 2
_FOLLOW_A_ROTATION = COPIES | RESHAPES | TRANSPOSES | {PAIRING, ALIAS}


class Kind(enum.IntEnum):
    PLAIN = enum.auto()  # a tensor, or a part or a copy of it
    SWAPPED = enum.auto()  # join(-b, a)
    COMPLEX = enum.auto()
    PRODUCT = enum.auto()
    SWAPPED_PRODUCT = enum.auto()
    COMPLEX_PRODUCT = enum.auto()
    MIXED = enum.auto()  # a * cos - b * sin
    ROTATED = enum.auto()


class Link(NamedTuple):
    """One operation, in the step at this position. The first link of a chain is any other code."""

    at: int
    operation: str
    serial: int


Chain = tuple[Link, ...]  # how a tensor came about by views and copies of another


@dataclass(frozen=True)
class Flow:
    kind: Kind
    chains: tuple[Chain, ...]  # a plain value's own, or those of the tensors that it combines
    steps: frozenset[int] = frozenset()  # that lead from those tensors to it
    parts: "tuple[Flow, ...] | None" = None  # of a tuple or a list


def _fork(one: Chain, other: Chain) -> tuple[Chain, frozenset[int]] | None:
    """The whole tensor of which both are parts, and the steps that take it apart."""
    shared = sum(a == b for a, b in zip(one, other, strict=False))
    if not shared:
        return None
    while one[shared - 1].operation in SPLITS:
        shared -= 1
    shared = len(_unpaired(one[:shared]))
    return one[:shared], frozenset(link.at for link in (*one[shared:], *other[shared:]))


def _unpaired(chain: Chain) -> Chain:
    """The chain before a last reshape into pairs, if there is one."""
    for length in range(len(chain) - 1, 0, -1):
        if chain[length].operation == PAIRING:
            return chain[:length]
        if chain[length].operation not in (*COPIES, ALIAS, "unsqueeze"):
            break
    return chain


class Flows:
    def __init__(self, purity: Purity, steps: Sequence[Any]) -> None:
        self.purity, self.serials = purity, itertools.count()
        self.rotations: dict[int, list[Flow]] = {}  # by the step that makes or continues them
        self.computing: set[int] = set()  # the steps that do more than take views
        variables: dict[str, Flow] = {}
        for self.at, step in enumerate(steps):
            if isinstance(step, ast.Assign):
                self._run([step], variables, purity.frame, 0)
            else:
                for name in stored_by(step):
                    variables.pop(name, None)

    def _new(self, origin: str = "") -> Flow:
        return Flow(Kind.PLAIN, ((Link(self.at, origin, next(self.serials)),),))

    def _made(self, kind: Kind, chains: Iterable[Chain], *steps: frozenset[int]) -> Flow:
        flow = Flow(kind, tuple(dict.fromkeys(chains)), frozenset({self.at}).union(*steps))
        if kind is Kind.ROTATED:
            self.rotations.setdefault(self.at, []).append(flow)
        return flow

    def _moved(self, flow: Flow, operation: str) -> Flow:
        if operation not in (*VIEWS, PAIRING, INDEX, ALIAS):
            self.computing.add(self.at)
        if flow.parts is not None:
            parts = tuple(self._moved(part, operation) for part in flow.parts)
            return replace(flow, parts=parts) if operation == ALIAS else self._new()
        if flow.kind is Kind.PLAIN:
            link = Link(self.at, operation, next(self.serials))
            return Flow(Kind.PLAIN, ((*flow.chains[0], link),))
        if flow.kind is Kind.ROTATED and operation not in _FOLLOW_A_ROTATION:
            return self._new()
        # With a 2 x 2 matrix for each pair, one sum of products is the whole rotation.
        whole = flow.kind is Kind.MIXED and len(flow.chains) > 1 and operation in RESHAPES
        return self._made(Kind.ROTATED if whole else flow.kind, flow.chains, flow.steps)

    def _forked(self, kind: Kind, one: Flow, other: Flow, differ: bool = False) -> Flow:
        """A combination of two values, if they come from the same tensor."""
        pairs = [
            p for p in itertools.product(one.chains, other.chains) if not differ or p[0] != p[1]
        ]
        forks = [fork for pair in pairs if (fork := _fork(*pair))]
        if not forks:
            return self._new()
        chains, steps = zip(*forks, strict=True)
        return self._made(kind, chains, one.steps, other.steps, *steps)

    def _product(self, left: Flow, right: Flow) -> Flow:
        self.computing.add(self.at)
        low, high = sorted((left, right), key=lambda flow: flow.kind)
        if low.kind is high.kind is Kind.COMPLEX:
            return self._made(Kind.COMPLEX_PRODUCT, low.chains + high.chains, low.steps, high.steps)
        if high.kind is Kind.PLAIN:
            return self._made(Kind.PRODUCT, left.chains + right.chains)
        kinds = {Kind.SWAPPED: Kind.SWAPPED_PRODUCT, Kind.COMPLEX: Kind.COMPLEX_PRODUCT}
        kind = kinds.get(high.kind)
        return self._made(kind, high.chains, high.steps) if kind else self._new()

    def _sum(self, left: Flow, right: Flow) -> Flow:
        self.computing.add(self.at)
        if {left.kind, right.kind} == {Kind.PRODUCT, Kind.SWAPPED_PRODUCT}:
            return self._forked(Kind.ROTATED, left, right)
        if left.kind is right.kind is Kind.PRODUCT:
            return self._forked(Kind.MIXED, left, right, differ=True)
        return self._new()

    def _joined(self, sequence: Flow) -> Flow:
        self.computing.add(self.at)
        parts = sorted(sequence.parts or (), key=lambda flow: -flow.kind)
        if len(parts) < 2:
            return self._new()
        first, second, *others = parts
        if first.kind is second.kind is Kind.MIXED:
            first, parts = self._forked(Kind.ROTATED, first, second), [first, *others]
        elif first.kind is Kind.PLAIN:
            negated = any(link.operation == "neg" for part in parts for link in part.chains[0])
            return self._forked(Kind.SWAPPED, first, second) if negated else self._new()
        for part in parts[1:]:
            first = self._forked(first.kind, first, part) if first.kind is Kind.ROTATED else first
        return first if first.kind is Kind.ROTATED else self._new()

    def _operation(self, name: str, operands: list[Flow]) -> Flow:
        first = operands[0] if operands else self._new()
        if name in JOINS:
            return self._joined(first)
        if name in ("mul", "add", "sub") and len(operands) == 2:
            return (self._product if name == "mul" else self._sum)(*operands)
        numbers = [
            n.chains[0][0].operation for given in operands[1:] for n in given.parts or [given]
        ]
        # Along another dimension, these mix samples or tokens.
        swaps = name in ("flip", "roll") and numbers[name == "roll" :] == [_LAST]
        if (swaps or name == "view_as_complex") and first.kind is Kind.PLAIN:
            self.computing.add(self.at)
            whole, steps = _fork(first.chains[0], first.chains[0]) or ((), frozenset())
            return self._made(Kind.COMPLEX if "complex" in name else Kind.SWAPPED, [whole], steps)
        if name == "sum" and first.kind is Kind.PRODUCT:
            forks = [_fork(chain, chain) for chain in first.chains if _unpaired(chain) != chain]
            for whole, steps in filter(None, forks):
                return self._made(Kind.ROTATED, [whole], first.steps, steps)
        if name == "view_as_real" and first.kind is Kind.COMPLEX_PRODUCT:
            return self._made(Kind.ROTATED, first.chains, first.steps)
        if name in ("view", "reshape", "unflatten") and _TWO in numbers[-2:]:
            name = PAIRING
        moves = name in (*VIEWS, *COPIES, PAIRING, "neg")
        return self._moved(first, name) if moves else self._new()

    def _call(self, call: ast.Call, variables: dict[str, Flow], frame: Frame, depth: int) -> Flow:
        def value(node: ast.expr) -> Flow:
            return self._value(node, variables, frame, depth)

        if operation := self.purity.operation(call, frame):
            operands = *operation[1], *(keyword.value for keyword in call.keywords)
            return self._operation(operation[0], list(map(value, operands)))
        given = {at: value(argument) for at, argument in enumerate(call.args)}
        helper = self.purity.helper(call.func, frame, Needs()) if depth < _DEEPEST else None
        if helper is None:
            return self._new()
        tree = helper.frame.tree
        suggestive = _SUGGESTIVE.search(tree.name) and not helper.bound
        if not suggestive and self.purity.needs(tree.body, helper.frame) is None:
            return self._new()
        names = [a.arg for a in (*tree.args.posonlyargs, *tree.args.args)][helper.bound :]
        inner = dict(zip(names, given.values(), strict=False))
        inner |= {keyword.arg: value(keyword.value) for keyword in call.keywords if keyword.arg}
        inner = {name: flow for name, flow in inner.items() if flow.kind is not Kind.ROTATED}
        self.computing.add(self.at)
        return self._run(tree.body, inner, helper.frame, depth + 1) or self._new()

    def _value(self, node: Any, variables: dict[str, Flow], frame: Frame, depth: int) -> Flow:
        def value(node: ast.expr) -> Flow:
            return self._value(node, variables, frame, depth)

        match node:
            case ast.Name(name):
                return variables.get(name) or variables.setdefault(name, self._new())
            case ast.Constant(2):
                return self._new(_TWO)
            case ast.UnaryOp(ast.USub(), ast.Constant(1)):
                return self._new(_LAST)
            case ast.Tuple(elements) | ast.List(elements):
                return replace(self._new(), parts=tuple(map(value, elements)))
            case ast.ListComp(element) | ast.GeneratorExp(element):
                self._value(element, dict(variables), frame, depth)
            case ast.Subscript(base):
                return self._moved(value(base), INDEX)
            case ast.UnaryOp(ast.USub(), operand):
                return self._moved(value(operand), "neg")
            case ast.BinOp(left, ast.Mult(), right):
                return self._product(value(left), value(right))
            case ast.BinOp(left, ast.Add() | ast.Sub(), right):
                return self._sum(value(left), value(right))
            case ast.IfExp(_, first, second):
                return _stronger(value(first), value(second))
            case ast.Call():
                return self._call(node, variables, frame, depth)
        return self._new()

    def _run(
        self, body: Sequence[Any], variables: dict[str, Flow], frame: Frame, depth: int
    ) -> Flow | None:
        """What the statements return. Of two branches, the one nearer to a rotation counts."""
        results: list[Flow | None] = []
        for statement in body:
            match statement:
                case ast.Assign(targets, node):
                    flow = self._value(node, variables, frame, depth)
                    for target in targets:
                        self._bind(target, flow, variables)
                case ast.Return(node) if node:
                    results.append(self._value(node, variables, frame, depth))
                case ast.If(_, first, second):
                    branches = dict(variables), dict(variables)
                    for inner, own in zip((first, second), branches, strict=True):
                        results.append(self._run(inner, own, frame, depth))
                    for name in branches[0] | branches[1]:
                        variables[name] = _stronger(*(own.get(name) for own in branches))
                case ast.With(_, inner) | ast.For(_, _, inner):
                    results.append(self._run(inner, variables, frame, depth))
        return _stronger(*results) if any(results) else None

    def _bind(self, target: Any, flow: Flow, variables: dict[str, Flow]) -> None:
        match target:
            case ast.Name(name):
                # A step that only hands a value on is one of its steps too.
                last = flow.chains[0][-1].at if flow.kind is Kind.PLAIN else max(flow.steps)
                here = last == self.at and flow.parts is None
                variables[name] = flow if here else self._moved(flow, ALIAS)
            case ast.Tuple(targets) | ast.List(targets):
                parts = flow.parts if flow.parts and len(flow.parts) == len(targets) else None
                for at, each in enumerate(targets):
                    self._bind(each, parts[at] if parts else self._moved(flow, INDEX), variables)
            case ast.Subscript(ast.Name(name)) if flow.kind in (Kind.MIXED, Kind.ROTATED):
                earlier = variables.get(name)
                half = flow.kind is Kind.MIXED and not (earlier and earlier.kind is Kind.MIXED)
                variables[name] = (
                    flow if half else self._made(Kind.ROTATED, flow.chains, flow.steps)
                )
            case _:
                for name in stored_by(target):
                    variables.pop(name, None)


def _strength(flow: Flow) -> int:
    return max([flow.kind, *map(_strength, flow.parts or ())])


def _stronger(*flows: Flow | None) -> Flow:
    return max((flow for flow in flows if flow), key=_strength)


def stored_by(node: ast.AST) -> list[str]:
    """The names that a statement may bind, in any of its branches."""
    nodes = dataflow.nodes_in(node)
    names = [n.id for n in nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)]
    return list(dict.fromkeys(names))
