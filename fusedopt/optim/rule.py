"""Reads what a rule needs from its signature, and traces it."""

import functools
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusedopt.tracing.language import Extent, Kind, Value, lift, where
from fusedopt.tracing.program import Column, Hyperparameter, off_host, ordered
from fusedopt.tracing.reductions import REDUCTIONS

# Keyword arguments that a rule gets from the optimizer, not from the parameter group.
SUPPLIED = ("weight", "step", "first", "resolution")
# Numbers that the stages around every rule may read.
_STAGE_NUMBERS = ("lr", "weight_decay", "l1_decay", "ema_decay", "max_weight_norm", "max_grad_norm")


@dataclass(frozen=True)
class Moment:
    """Describes one moment of a custom rule, in the class attribute ``Optimizer.moments``.

    With ``state_dtype=torch.int8``, a moment that the rule divides by stays in bf16 unless it is
    described.

    Args:
        squares: It is never negative, as a mean of squares. 8-bit storage then uses a
            logarithmic code that never rounds it to zero.
        relative_to: The name of a moment with ``squares=True``. 8-bit storage holds this one
            divided by the root of that.
        when: The name of an option. The moment exists only while that is on, and the rule gets
            None for it otherwise.
        initial: The name of the option that holds its starting value, if that is not zero.

    Example:
        >>> from fusedopt import Moment
        >>> moments = {"v": Moment(squares=True), "m": Moment(relative_to="v")}
    """

    squares: bool = False
    relative_to: str | None = None
    when: str | None = None
    initial: str | None = None


class Rule:
    """`function(grad, *moments, **options)` returns the step to subtract, then the new moments.

    An option that is a bool, a string or None is a switch, fixed when the rule is traced.
    Numbers and tuples of numbers are read at run time, unless `fixed` names them as switches.

    Weight decay is applied around the rule, unless the rule takes `weight_decay`. With
    `decay_rate`, a function of options that stands in for `lr`, it is always decoupled.
    `clip_eps` is what `max_grad_norm` adds to the norm before it divides. With
    `counts_idle_steps`, the optimizer also advances the count of a parameter with no gradient.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        moments: Mapping[str, Moment] | None = None,
        counts_steps: bool = True,
        *,
        fixed: Collection[str] = (),
        decay_rate: Callable[..., Value] | None = None,
        clip_eps: float = 1e-6,
        counts_idle_steps: bool = False,
    ) -> None:
        self.function, self.counts_steps, self.declared = function, counts_steps, moments or {}
        self.decay_rate, self.clip_eps = decay_rate, clip_eps
        self.counts_idle_steps = counts_idle_steps
        parameters = list(inspect.signature(function).parameters.values())[1:]
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        names = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self.moments = {name: self.declared.get(name, Moment()) for name in names}
        if unknown := set(self.declared) - set(names):
            raise TypeError(f"{function.__name__} has no moment named {min(unknown)!r}")
        for p in parameters:
            reserved = p.name in (*SUPPLIED, "grad", "ema", *_STAGE_NUMBERS)
            if p.name in names and (reserved or p.default is not p.empty):
                raise TypeError(f"{p.name!r} is no moment, so the rule must take it after a `*`")
        self.supplied = [p.name for p in keywords if p.name in SUPPLIED]
        self.options = {p.name: p for p in keywords if p.name not in SUPPLIED}
        self.applies_decay = "weight_decay" in self.options
        if decay_rate:
            self.options = {**inspect.signature(decay_rate).parameters, **self.options}
        squares = [name for name, moment in self.moments.items() if moment.squares]
        for name, moment in self.moments.items():
            if moment.relative_to not in (None, *squares):
                raise TypeError(f"{name!r} can be relative only to a moment with squares=True")
        self.switches = tuple(
            name for name, p in self.options.items() if _is_switch(p) or name in fixed
        )
        self.numbers = [name for name in self.options if name not in self.switches]
        numbers = [(name, item) for name in self.numbers for item in _items(self.options[name])]
        numbers += [(name, None) for name in _STAGE_NUMBERS if name not in self.options]
        self.hyperparameters = tuple(
            Hyperparameter(name, item, slot) for slot, (name, item) in enumerate(numbers)
        )

    def for_group(self, group: Mapping[str, Any]) -> "Rule":
        """The rule that updates a group's parameters. A subclass may choose among several."""
        return self

    def number(self, name: str) -> Any:
        """An option as a traced value, or as a tuple of them."""
        hyperparameters = [
            hyperparameter for hyperparameter in self.hyperparameters if hyperparameter.key == name
        ]
        return (
            hyperparameters[0].read()
            if hyperparameters[0].item is None
            else tuple(h.read() for h in hyperparameters)
        )

    def switch_values(self, group: Mapping[str, Any]) -> tuple[Any, ...]:
        """How a group sets each of `switches`."""
        values = map(group.get, self.switches)  # a tuple may come back from JSON as a list
        return tuple(tuple(value) if isinstance(value, list) else value for value in values)

    def call(
        self, function: Callable[..., Any], switches: tuple[Any, ...], *args: Any, **supplied: Any
    ) -> Any:
        """Call a function with those of the options and of the supplied values that it names."""
        known = supplied | dict(zip(self.switches, switches, strict=True))
        names = list(inspect.signature(function).parameters)[len(args) :]
        return function(*args, **{n: known[n] if n in known else self.number(n) for n in names})

    def active(self, group: Mapping[str, Any]) -> list[str]:
        """The moments that a group's options call for."""
        return [n for n, m in self.moments.items() if m.when is None or is_on(group.get(m.when))]

    def trace(
        self,
        grad: Value,
        moments: Mapping[str, Value],
        switches: tuple[Any, ...],
        supplied: Mapping[str, Any],
    ) -> tuple[Value, dict[str, Value]]:
        """The step to subtract, and the new value of each of these moments."""
        old = map(moments.get, self.moments)
        results = self.call(self.function, switches, grad, *old, **supplied)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) != 1 + len(self.moments):
            wanted = ", ".join(["the step", *self.moments])
            raise TypeError(f"{self.function.__name__} must return {wanted}")
        new = dict(zip(self.moments, results[1:], strict=True))
        return _per_element(results[0], grad), {n: _per_element(new[n], grad) for n in moments}

    def divisors(self, group: Mapping[str, Any]) -> set[str]:
        """The moments that the rule divides by, however indirectly, element by element."""
        names = tuple(self.active(group))
        graph = _graph(self, self.switch_values(group), names)
        divisors = (value.args[-1] for value in graph if value.op in ("div", "log"))
        below = set(ordered(divisors, lambda value: () if value.op in REDUCTIONS else value.args))
        return {name for name in names if Column(name, torch.float32).read() in below}

    def sums(self, group: Mapping[str, Any]) -> bool:
        """Whether the rule takes a norm or a mean."""
        graph = _graph(self, self.switch_values(group), tuple(self.active(group)))
        return any(value.op == "sum" for value in graph)


@functools.cache
def _graph(rule: Rule, switches: tuple[Any, ...], names: tuple[str, ...]) -> list[Value]:
    """Every value of a rule that is traced on its own, with these moments."""
    moments = {name: Column(name, torch.float32).read() for name in names}
    other = Column("", torch.float32).read()
    supplied = {"weight": other, "step": lift(1.0), "first": lift(False), "resolution": 0}
    step, new = rule.trace(other, moments, switches, supplied)
    return ordered([step, *new.values()])


def is_on(option: Any) -> bool:
    """Whether an option is set and not zero. A device tensor counts: reading it would wait."""
    return off_host(option) or bool(option)


def _is_switch(parameter: inspect.Parameter) -> bool:
    return parameter.annotation is bool or isinstance(parameter.default, bool | str | None)


def _items(parameter: inspect.Parameter) -> typing.Iterable[int | None]:
    if isinstance(parameter.default, tuple | list):
        return range(len(parameter.default))
    if typing.get_origin(parameter.annotation) is tuple:
        return range(len(typing.get_args(parameter.annotation)))
    return [None]


def _per_element(result: Any, grad: Value) -> Value:
    value = lift(result)
    value = value if value.kind is Kind.REAL else value * 1.0
    return where(grad == grad, value, value) if value.extent is Extent.TENSOR else value
