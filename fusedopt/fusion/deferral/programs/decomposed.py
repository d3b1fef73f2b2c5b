"""Finds the norms that are decomposed into several operations, by algebra on the graph.

A value is a statistic of `x` if it equals `factor * (mean(x^2) + eps) ** power`. Sums, variances,
lengths, roots and products with numbers all keep that form, however they are written. A norm is
`x` times a statistic with power -1/2, and it is centered if `x` is `y - mean(y)`.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from fusedopt.fusion.deferral.graph import Kind, Node, alike

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}


class Statistic(NamedTuple):
    of: Node
    dim: int
    power: float = 1.0
    factor: float = 1.0
    centered: bool = False  # it is that of `of - mean(of)`
    eps: float = 0.0
    # "added" or "floor" if `eps` is applied to the root of the mean square, as in `RowNorm`.
    eps_mode: str = "root"

    def raised(self, exponent: float) -> "Statistic":
        return self._replace(power=self.power * exponent, factor=self.factor**exponent)


class Norm(NamedTuple):
    """`factor * normalized(of)`, times each of the further operands."""

    statistic: Statistic
    factor: float
    multipliers: list[tuple[Any, bool]]  # each with whether it has the result's shape


def _constant(node: Node, *names: str) -> float | None:
    """An operation's one constant argument, given by position or under one of these names."""
    args, keywords = node.settings or ((), ())
    given = [*args, *(value for _, value in keywords)]
    named = all(name in names for name, _ in keywords)
    return given[0] if len(given) == 1 and named and type(given[0]) in (int, float) else None


class NormFinder:
    def __init__(self, exposed: Collection[Node]) -> None:
        self.exposed = exposed

    def norm(self, node: Node) -> Norm | None:
        """The norm that this product or quotient completes."""
        if node.name not in ("mul", "div"):
            return None
        for at in (1, 0) if node.name == "mul" else (1,):
            statistic, other = self._statistic(node.args[at]), node.args[1 - at]
            if statistic and isinstance(other, Node) and node.whole[1 - at]:
                statistic = statistic.raised(-1) if node.name == "div" else statistic
                if statistic.power == -0.5 and (found := self._numerator(other, statistic)):
                    return found
        return None

    def _name(self, node: Any) -> str:
        """An exposed value is never bypassed, since its gradient can be observed."""
        return node.name if isinstance(node, Node) and node not in self.exposed else ""

    def _uncast(self, node: Any) -> Any:
        while self._name(node) == "cast":
            node = node.args[0]
        return node

    def _same(self, first: Node, second: Node) -> bool:
        first, second = self._uncast(first), self._uncast(second)
        return first is second or (
            bool(self._name(first) and self._name(second)) and alike(first, second)
        )

    def _numerator(self, node: Node, statistic: Statistic) -> Norm | None:
        node = self._uncast(node)
        inner = self._centered(node, statistic.dim)
        other = statistic.of if statistic.centered else self._centered(statistic.of, statistic.dim)
        if inner and other and self._same(inner, other):
            found = statistic._replace(of=self._uncast(inner), centered=True)
            return Norm(found, statistic.factor, [])
        if not statistic.centered and self._same(node, statistic.of):
            return Norm(statistic._replace(of=node), statistic.factor, [])
        for at in (0, 1) if self._name(node) == "mul" else ():
            if node.whole[at] and (norm := self._numerator(node.args[at], statistic)):
                norm.multipliers.append((node.args[1 - at], node.whole[1 - at]))
                return norm
        return None

    def _mean(self, node: Any, dim: int | None = None) -> Node | None:
        """The argument of a mean."""
        node = self._uncast(node)
        is_mean = self._name(node) == "mean" and dim in (None, node.settings.dim)
        return node.args[0] if is_mean else None

    def _centered(self, node: Node, dim: int) -> Node | None:
        """The `y` of `y - mean(y)`."""
        node = self._uncast(node)
        of = self._mean(node.args[1], dim) if self._name(node) == "sub" and node.whole[0] else None
        return node.args[0] if of and self._same(of, node.args[0]) else None

    def _squared(self, node: Any) -> Node | None:
        node = self._uncast(node)
        name = self._name(node)
        is_product = name == "mul" and all(node.whole) and self._same(*node.args)
        is_power = name == "pow" and _constant(node, "exponent") == 2
        return self._uncast(node.args[0]) if name == "square" or is_product or is_power else None

    def _statistic(self, node: Any) -> Statistic | None:
        node = self._uncast(node)
        if not self._name(node) or not node.is_statistic:
            return None
        if node.kind is Kind.REDUCTION:
            return self._reduction(node)
        if len(node.operands) == 2:
            return self._difference_of_means(node)
        inner = self._statistic(node.operands[0])
        return inner and _with_number(node, inner)

    def _reduction(self, node: Node) -> Statistic | None:
        (dim, size, correction), x = node.settings, self._uncast(node.args[0])
        if node.name in ("mean", "sum"):
            of = self._squared(x)
            return Statistic(of, dim, factor=size or 1.0) if of else None
        if size <= correction:
            return None
        if node.name == "norm":
            return Statistic(x, dim, factor=size).raised(0.5)
        variance = Statistic(x, dim, factor=size / (size - correction), centered=True)
        return variance.raised(0.5) if node.name == "std" else variance

    def _difference_of_means(self, node: Node) -> Statistic | None:
        """`mean(x^2) - mean(x)^2`."""
        first = self._statistic(node.args[0]) if node.name == "sub" else None
        if first is None or first != Statistic(first.of, first.dim):
            return None
        of = self._mean(self._squared(node.args[1]), first.dim)
        return first._replace(centered=True) if of and self._same(of, first.of) else None


def _with_number(node: Node, statistic: Statistic) -> Statistic | None:
    """The statistic after an operation whose other arguments are numbers."""
    name = node.name
    if name in _POWERS:
        return statistic.raised(_POWERS[name])
    numbers = [each for each in node.args if type(each) is float]
    number = numbers[0] if numbers else _constant(node, "exponent", "min")
    if number is None or not math.isfinite(number):
        return None
    if name == "pow":
        return statistic.raised(number) if 0 < abs(number) <= 2 else None
    if number == 0 and name in ("add", "clamp", "clamp_min"):
        return statistic
    if number <= 0:
        return None
    if name == "mul" or (name == "div" and node.whole[1]):
        statistic = statistic.raised(-1) if name == "div" else statistic
        return statistic._replace(factor=statistic.factor * number)
    if name == "div":
        return statistic._replace(factor=statistic.factor / number)
    eps, unguarded = number / statistic.factor, statistic.eps == 0
    if name == "add" and statistic.power == 1 and statistic.eps_mode == "root":
        return statistic._replace(eps=statistic.eps + eps)
    if name == "add" and statistic.power == 0.5 and unguarded:
        return statistic._replace(eps=eps, eps_mode="added")
    if name in ("clamp", "clamp_min") and statistic.power in (0.5, 1) and unguarded:
        return statistic._replace(eps=eps ** (0.5 / statistic.power), eps_mode="floor")
    return None
