"""Plans that are symbolic in the sizes which vary, so that a new batch or length records nothing.

Calls that differ only in their sizes and strides are a *family*. Its first call is recorded as it
is. A later one that no template serves is recorded again on traced sizes, wherever its own differ
from the first call's. That gives a template: a plan with holes, and a function that fills them in.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fusedopt.runtime.replay import execute
from fusedopt.runtime.replay.plan import LaunchPlan, Spec
from fusedopt.runtime.replay.record import Input
from fusedopt.runtime.replay.sizes import Resize, Size, SizeTrace

# Enough for each layer shape of a convolutional network, in a few tilings each. Trying one that
# does not fit takes a few comparisons. A family that has more is no longer traced.
MOST_TEMPLATES = 128
HOLE = -(2**62)  # HOLE + k stands for the k-th size. csrc/host/plan.h has it too.
Record = Callable[[list[Any]], LaunchPlan]


class Template(NamedTuple):
    resize: Resize  # from the inputs' sizes and strides to the holes' values
    plan: Any  # of csrc/host/plan.h


class Family(NamedTuple):
    first: list[int]  # the sizes and strides of its first call
    templates: list[Template]


class Cache(Protocol):
    """Where an operator keeps what it has recorded."""

    calls: dict[Any, Any]

    def remember(self, key: Any, entry: Any) -> Any: ...


def _with_integers(plan: LaunchPlan, change: Callable[[Any], Any]) -> LaunchPlan:
    """A copy of a plan, with `change` applied to each size, stride, grid and kernel argument."""

    def changed(item: Any, *fields: str) -> Any:
        new: Any = {field: tuple(map(change, getattr(item, field))) for field in fields}
        return dataclasses.replace(item, **new)

    return plan._replace(
        buffers=[changed(buffer, "shape", "strides") for buffer in plan.buffers],
        launches=[changed(launch, "grid", "arguments") for launch in plan.launches],
    )


def _traced(spec: Input, trace: SizeTrace, first: Any) -> Input:
    """`first` is an iterator over the sizes and strides of the family's first call."""
    if type(spec) is not Spec:
        return spec
    shape, strides = (
        tuple([trace.input(number, number != next(first)) for number in numbers])
        for numbers in (spec.shape, spec.strides)
    )
    return dataclasses.replace(spec, shape=shape, strides=strides)


def _template(
    family: Family, specs: Sequence[Input], record: Record, known: LaunchPlan, device: torch.device
) -> Template | None:
    """`known` is the plan for the real sizes. None if the host function cannot be traced."""
    trace, first, holes = SizeTrace(), iter(family.first), []

    def hole(number: Any) -> Any:
        if type(number) is not Size:
            return number
        holes.append(number)
        return HOLE + len(holes) - 1

    try:
        plan = record([_traced(spec, trace, first) for spec in specs])
        # Hashing pins all that a compiled kernel depends on, such as what divides an argument.
        traced, real = ([hash(each.signature) for each in p.launches] for p in (plan, known))
        with_holes = _with_integers(plan, hole)
    except TypeError:  # a function that takes only real ints
        return None
    finally:
        trace.thread = None
    if traced != real:
        return None
    return Template(trace.function(holes), execute.executable(with_holes, device, known))


def executable(
    cache: Cache, key: Hashable, specs: list[Any], record: Record, device: torch.device
) -> Any:
    """As `execute.executable(record(specs), device)`, from a template if one fits.

    `key` has all else that `record` depends on.
    """
    module = execute.replayer()
    if module is None:
        return execute.executable(record(specs), device)
    kinds, sizes = module.kinds_and_sizes(specs)
    key = key, kinds, device, torch.get_default_dtype()
    family = cache.calls.get(key)
    for template in family.templates if family else ():
        if (values := template.resize(*sizes)) is not None:
            return template.plan.resized(values)
    plan = record(specs)
    made = execute.executable(plan, device)
    if family is None:
        cache.remember(key, Family(sizes, []))
    elif type(made) is module.Plan and len(family.templates) < MOST_TEMPLATES:
        new = _template(family, specs, record, plan, device)
        family.templates[:0] = [new] if new else []
    return made
