"""Everything that happens around a rule, composed with it into one program and cut into passes.

The order is: unscale, clip, negate, decay, the rule, decoupled decay, threshold, store, max-norm,
average.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusedopt.optim.features import skips
from fusedopt.optim.rule import Rule, is_on
from fusedopt.optim.rules import decays_cautiously
from fusedopt.optim.state import formats
from fusedopt.optim.state.formats import Format
from fusedopt.optim.state.layouts import UNSTARTED, Storage
from fusedopt.optim.state.validation import STEP
from fusedopt.tracing.language import Value, clamp, lerp, lift, rounded, sign, sqrt, where
from fusedopt.tracing.passes import Pass, cut
from fusedopt.tracing.program import (
    GRAD,
    WEIGHT,
    Attribute,
    Column,
    Program,
    ScalarState,
    Sum,
    ordered,
)
from fusedopt.tracing.reductions import REDUCTIONS, NewtonSchulz

SWITCHES = (
    *("maximize", "decoupled_weight_decay", "cautious_weight_decay", "l1_proximal"),
    *("rounding", "master_weights", "state_dtype", "fused", "capturable"),
)
UNWRITTEN = ScalarState("unwritten", torch.float32)
_UNIT_SQUARES, _UNIT_FACTOR = Sum("unit squares", squares=True, per="unit"), "unit factor"
GRAD_NORM, SKIPPED_STEPS = (
    ScalarState("grad_norm", torch.float32),
    ScalarState("skipped_steps", torch.int64),
)
SUMMED = ("square_sum", "found_inf")  # over all devices and ranks, when a step clips
CONTROLS = (*SUMMED, "grad_scale", "clip", "skip")  # one of each on a device


@dataclass(frozen=True)
class GradientScaling:
    """What a step does to all gradients alike: a GradScaler's unscaling and check, and the clip."""

    unscales: bool = False
    checks_overflow: bool = False
    clips: bool = False

    def __bool__(self) -> bool:
        return self.unscales or self.checks_overflow or self.clips


@dataclass(frozen=True)
class Recipe:
    """All that a program depends on. Numbers are not here, so a schedule never recompiles."""

    rule: Rule
    switches: tuple[Any, ...]
    storage: Storage
    scaling: GradientScaling
    grad_dtype: torch.dtype
    step_dtype: torch.dtype
    control_dtype: torch.dtype
    matrix_dtype: torch.dtype  # of what `orthogonalize` gives
    maximize: bool
    decoupled: bool
    cautious: bool
    l1: bool
    proximal: bool
    projects: bool

    @staticmethod
    def options(group: Mapping[str, Any]) -> dict[str, bool]:
        """The fields that come straight from a group."""
        l1 = is_on(group.get("l1_decay"))
        return {
            "maximize": bool(group.get("maximize")),
            "decoupled": bool(group.get("decoupled_weight_decay")),
            "cautious": bool(group.get("cautious_weight_decay")),
            "l1": l1,
            "proximal": l1 and bool(group.get("l1_proximal")),
            "projects": group.get("max_weight_norm") is not None,
        }

    def control(self, name: str) -> Value:
        return ScalarState(name, self.control_dtype).read()

    @property
    def skip(self) -> Value | None:
        if self.scaling.clips:
            return self.control("skip") != 0
        return self.control("found_inf") != 0 if self.scaling.checks_overflow else None

    @property
    def step(self) -> ScalarState:
        return ScalarState(STEP, self.step_dtype)


def _stored(
    recipe: Recipe, values: dict[str, Value], step: Value, seeds: list[Value], first_use: int = 0
) -> tuple[dict[Column, Value], Value]:
    """The stores for a new weight and moments, and the weight as it will read back."""
    layout = recipe.storage
    by_name: dict[str, Format] = {f.name: f for f in (layout.weight, *layout.moments)}
    if layout.weight.needs_noise and not layout.is_coded:  # a 16-bit gradient alone is a weak seed
        seeds = [*seeds, layout.weight.read()]
    inputs = dict.fromkeys(by_name, seeds)
    if any(value.op == "orthogonalize" for value in ordered([values[WEIGHT]])):
        # The moments' pass should not read the weight for a seed, nor the weight's the gradient.
        new_moments = [value for name, value in values.items() if name != WEIGHT]
        inputs = dict.fromkeys(by_name, new_moments) | {WEIGHT: [values[WEIGHT]]}
    noises = {n: formats.draw(step, inputs[n], use) for use, n in enumerate(by_name, first_use)}
    written = formats.write_all(by_name, values, noises)
    kept = written[WEIGHT].value
    assert kept is not None
    return {c: v for name in values for c, v in written[name].stores.items()}, kept


def _next_count(recipe: Recipe) -> Value:
    """The step count plus one. In fp32 that stops changing at 2^24, as torch's does.

    A count that seeds rounding noise must keep changing. From 2^24 it rises in twos, which fp32
    can hold, and at 2^25 it returns to 2^24.
    """
    count = recipe.step.read()
    if not recipe.storage.has_noise or recipe.step_dtype is not torch.float32:
        return count + 1
    return where(count < 2**24, count + 1, where(count == 2**25, 2.0**24, count + 2))


def _averaged(recipe: Recipe, average: Value, weight: Value, step: Value) -> dict[Column, Value]:
    """The store for the average after this step."""
    assert recipe.storage.ema is not None
    new = lerp(average, weight, 1 - recipe.rule.number("ema_decay"))
    makes_state_only = (step == 1) & (recipe.rule.number("lr") == 0)
    return {recipe.storage.ema.columns[0]: where(makes_state_only, UNSTARTED, new)}


def _unless_started(recipe: Recipe, average: Value, unstarted: Value, started: Value) -> Value:
    """`unstarted` where the average holds that mark, which it does only after its first step."""
    chosen = where(average == UNSTARTED, unstarted, started)
    if recipe.rule.counts_idle_steps:  # the count does not tell how many steps it has taken
        return chosen
    return where(recipe.step.read() == 1, chosen, started)  # spares a CPU the comparison


def _decayed(recipe: Recipe, weight: Value, change: Value) -> Value:
    """The weight after decoupled decay."""
    rule, decay = recipe.rule, recipe.rule.number("weight_decay")
    rate = rule.call(rule.decay_rate, recipe.switches) if rule.decay_rate else rule.number("lr")
    decayed = (1 - rate * decay) * weight
    if recipe.cautious:
        decayed = where(decays_cautiously(change, weight), decayed, weight)
    return where(decay != 0, decayed, weight)


def _update_program(recipe: Recipe) -> Program:
    """One optimizer step on one element."""
    rule, layout, number = recipe.rule, recipe.storage, recipe.rule.number
    decoupled = recipe.decoupled or rule.decay_rate is not None
    grad_column, step = Column(GRAD, recipe.grad_dtype), recipe.step.read() + 1
    old_weight = weight = layout.weight.read()
    grad, lr, decay = grad_column.read(), number("lr"), number("weight_decay")
    unscaled = {}
    if recipe.scaling.unscales:
        grad = grad * (1 / recipe.control("grad_scale"))
        unscaled[grad_column] = rounded(grad, recipe.grad_dtype)  # as torch's fused steps leave it
    given = grad  # seeds the noise: replicas agree on its bits, whatever the loss scale
    if recipe.scaling.clips:
        grad = where(recipe.control("clip") != 1, recipe.control("clip") * grad, grad)
    if recipe.maximize:
        grad = -grad
    if not decoupled and not rule.applies_decay:
        grad = where(decay != 0, grad + decay * weight, grad)
    if recipe.l1 and not recipe.proximal:
        grad = grad + number("l1_decay") * sign(weight)

    resolution = max((format.resolution for format in layout.moments), default=0)
    first = UNWRITTEN.read() != 0
    supplied = {"weight": weight, "step": step, "first": first, "resolution": resolution}
    moments = {format.name: format.read() for format in layout.moments}
    change, moments = rule.trace(grad, moments, recipe.switches, supplied)

    if decoupled and not rule.applies_decay:
        weight = _decayed(recipe, weight, change)
    weight = weight - change
    if recipe.proximal:
        threshold = lr * number("l1_decay")
        weight = weight - clamp(weight, -threshold, threshold)
    stores, kept = _stored(recipe, {**moments, WEIGHT: weight}, step, [given])
    if layout.ema:
        # Weights may be loaded after the state is made, so the average starts at the first step.
        average = layout.ema.read()
        average = _unless_started(recipe, average, old_weight, average)
        average = where(step == 1, old_weight, average)
        later = {layout.ema.columns[0]: average}  # `_projection_program` averages
        stores |= later if recipe.projects else _averaged(recipe, average, kept, step)

    scalar_state = {recipe.step: _next_count(recipe)} if layout.counts_steps else {}
    if "first" in rule.supplied and layout.moments:
        scalar_state[UNWRITTEN] = lift(0.0)
    approximate = layout.real is torch.float32 and layout.is_coded  # 8-bit rounding hides it
    sums = {_UNIT_SQUARES: kept} if recipe.projects else {}
    return Program(
        layout.real, stores | unscaled, scalar_state, recipe.skip, approximate, sums=sums
    )


def _factor_program(recipe: Recipe) -> Program:
    """The factor by which `max_weight_norm` shrinks each unit after the update."""
    real, limit = recipe.control_dtype, recipe.rule.number("max_weight_norm")
    norm = sqrt(Column(_UNIT_SQUARES.key, real).read())
    factor = where(norm > limit, limit / (norm + 1e-7), 1.0)  # as in `torch.renorm`
    column = Column(_UNIT_FACTOR, recipe.storage.real)
    return Program(real, {column: rounded(factor, column.dtype)}, skip=recipe.skip, over_units=True)


def _projection_program(recipe: Recipe) -> Program:
    """Shrinks each unit by its factor."""
    layout = recipe.storage
    weight, factor = layout.weight.read(), Column(_UNIT_FACTOR, layout.real, "unit").read()
    values = {WEIGHT: where(recipe.rule.number("lr") != 0, weight * factor, weight)}
    stores, kept = _stored(recipe, values, recipe.step.read(), [], 1 + len(layout.moments))
    if layout.ema:
        stores |= _averaged(recipe, layout.ema.read(), kept, recipe.step.read())
    return Program(layout.real, stores, skip=recipe.skip)


class Passes:
    """The programs of one step, in their order, and what they need to know of a parameter."""

    def __init__(self, recipe: Recipe) -> None:
        whole = _update_program(recipe)
        self.rule_reduces, self.reads_first = (
            whole.uses(*REDUCTIONS),
            UNWRITTEN in whole.scalar_state,
        )
        passes = cut(whole, recipe.control_dtype, recipe.matrix_dtype)
        if recipe.projects:
            passes += Pass(_factor_program(recipe)), Pass(_projection_program(recipe))
        self.programs = [each.program for each in passes]
        # By the pass that writes each matrix, and the key of its column.
        self.matrices: dict[tuple[int, str], NewtonSchulz] = {
            (number, key): iteration
            for number, each in enumerate(passes)
            for key, iteration in each.matrices.items()
        }
        self.sums_per = {total.per for program in self.programs for total in program.sums}
        self.attributes: set[Attribute] = {a for each in self.programs for a in each.attributes}
        self.bytes_per_element = sum(program.bytes_per_element for program in self.programs)


passes = functools.cache(Passes)


@functools.cache
def idle_program(recipe: Recipe) -> Program:
    """Moves the average of a weight that has no gradient in this step, if it has started."""
    layout = recipe.storage
    assert layout.ema is not None
    average, count = layout.ema.read(), recipe.step.read()
    new = lerp(average, layout.weight.read(), 1 - recipe.rule.number("ema_decay"))
    new = _unless_started(recipe, average, average, new)
    stores = {layout.ema.columns[0]: new}
    skip = count == 0 if recipe.skip is None else (count == 0) | recipe.skip
    return Program(layout.real, stores, skip=skip, idle=True)


@functools.cache
def clip_program(rule: Rule, dtype: torch.dtype) -> Program:
    """From the sum of all squared gradients: the norm, the clip coefficient and the skip flag."""
    controls = {name: ScalarState(name, dtype) for name in CONTROLS}
    norm = sqrt(controls["square_sum"].read())
    overflow = controls["found_inf"].read() != 0
    skip = ~(norm < float("inf")) | overflow
    factor = rule.number("max_grad_norm") / (norm + rule.clip_eps)
    stores = {
        GRAD_NORM: norm,
        SKIPPED_STEPS: SKIPPED_STEPS.read() + skip,
        controls["clip"]: where(factor < 1, factor, 1.0),
        controls["skip"]: skip * 1.0,
        controls["found_inf"]: lift(0.0),  # a rank that no scaler writes to must not keep the sum
    }
    return Program(torch.float32, {}, stores | skips.tallied(skip, skip & ~overflow))
