"""Each operator as a pair of `torch.library` operators, for torch.compile and dispatch modes.

Such an operator may neither return nor write to its inputs. So the forward one works on copies of
the buffers that it updates, both return only the tensors that they made, and the seed is an input.
The inputs travel as a list of tensors, a list of numbers and a letter for each: `t`, `n` or `-`.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from fusedopt.nn.core import references
from fusedopt.nn.core.autograd import Call, Differentiable, must_retrace
from fusedopt.runtime import fallback
from fusedopt.runtime.replay import execute, templates
from fusedopt.runtime.replay.binaries import KernelError
from fusedopt.runtime.replay.plan import SEEDS, LaunchPlan, Scalar, Spec
from fusedopt.runtime.replay.record import Input, Recording, Request, specs_of
from fusedopt.tracing.formula import Formula

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    int | None: "int?",
    float: "float",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    tuple[int, ...]: "SymInt[]",
    Formula: "str",
    Formula | None: "str?",
}
_DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
_NONE, _SCALAR = -1, -2


class Registrable(Differentiable, Protocol):
    """What `torch.library` needs of an operator. `Operator` describes each member."""

    options: ClassVar[Any]
    bumps_versions: ClassVar[bool]
    custom_op: Any

    def mutated(self, options: Any) -> Sequence[int]: ...

    def output_places(self, options: Any) -> Sequence[int]: ...

    def request(
        self,
        options: Any,
        device: torch.device,
        needs: Sequence[bool] = (),
        autocast: bool = False,
        shapes_only: bool = False,
    ) -> Request: ...


class _Setting(NamedTuple):
    """What both operators take last: all that a plan depends on, beside the layouts."""

    options: Any
    needs: tuple[bool, ...]
    autocast: bool


def circumstances(inputs: Sequence[Any]) -> tuple[list[bool], bool]:
    """Which inputs require a gradient, and whether autocast is on for them."""
    enabled = torch.is_grad_enabled()
    needs = [enabled and isinstance(v, torch.Tensor) and v.requires_grad for v in inputs]
    return needs, references.autocasting(inputs[0])


def _field(argument: Any, is_formula: bool) -> Any:
    if is_formula and argument is not None:
        return Formula.parse(argument)
    return tuple(argument) if isinstance(argument, list) else argument


def _unpacked(tensors: Sequence[Any], numbers: Sequence[float], kinds: str) -> tuple[Any, ...]:
    sources = {"t": iter(tensors), "n": iter(numbers), "-": itertools.repeat(None)}
    return tuple(next(sources[kind]) for kind in kinds)


def _encode(inputs: Sequence[Input]) -> list[int]:
    """The layouts of the forward's inputs, as numbers that the backward operator can take."""
    numbers = []
    for spec in inputs:
        if isinstance(spec, Spec):
            numbers += [spec.dim(), _DTYPES.index(spec.dtype), *spec.shape, *spec.strides]
        else:
            numbers.append(_NONE if spec is None else _SCALAR)
    return numbers


def _decode(numbers: Sequence[int]) -> list[Input]:
    inputs: list[Input] = []
    rest = iter(numbers)
    for rank in map(int, rest):
        if rank < 0:
            scalars = sum(isinstance(spec, Scalar) for spec in inputs)
            inputs.append(None if rank == _NONE else Scalar(scalars))
        else:
            dtype = _DTYPES[next(rest)]
            shape, strides = (tuple(next(rest) for _ in range(rank)) for _ in range(2))
            inputs.append(Spec(len(inputs), shape, strides, dtype))
    return inputs


def _made(plan: LaunchPlan, inputs: int) -> list[int]:
    """The slots of the new tensors among a plan's results, each once."""
    return [slot for slot in dict.fromkeys(plan.results) if slot >= inputs]


def _giving_made(plan: LaunchPlan, inputs: int) -> LaunchPlan:
    return plan._replace(results=_made(plan, inputs))


def _results(plan: LaunchPlan, inputs: Sequence[Any], made: Sequence[torch.Tensor]) -> list[Any]:
    """A plan's results, from its inputs and the tensors that it made."""
    slots = dict(enumerate(inputs)) | dict(zip(_made(plan, len(inputs)), made, strict=False))
    return [slots.get(slot) for slot in plan.results]


def _fakes(plan: LaunchPlan, inputs: int, device: torch.device) -> list[torch.Tensor]:
    buffers = [plan.buffers[slot - inputs] for slot in _made(plan, inputs)]
    return [torch.empty_strided(b.shape, b.strides, dtype=b.dtype, device=device) for b in buffers]


class _Operators:
    """The two operators' implementations. Every argument list ends in a `_Setting`, spread out."""

    def __init__(self, operator: Registrable) -> None:
        self.operator = operator
        self.backward_op: Any = None
        kinds = operator.options.__annotations__.values()
        self.are_formulas = [kind in (Formula, Formula | None) for kind in kinds]

    def split(self, arguments: Sequence[Any]) -> tuple[_Setting, tuple[Any, ...]]:
        at = len(arguments) - len(self.are_formulas)
        fields = map(_field, arguments[at:], self.are_formulas)
        *rest, needs, autocast = arguments[:at]
        return _Setting(self.operator.options(*fields), tuple(needs), autocast), tuple(rest)

    def request(self, setting: _Setting, device: torch.device, shapes_only: bool) -> Request:
        options, needs, autocast = setting
        return self.operator.request(options, device, needs, autocast, shapes_only)

    def recording(
        self, setting: _Setting, inputs: list[Input], device: torch.device, shapes_only: bool
    ) -> Recording:
        return Recording(self.request(setting, device, shapes_only), inputs)

    def forward(self, *arguments: Any) -> list[torch.Tensor]:
        setting, packed = self.split(arguments)
        given = _unpacked(*packed)
        mutated = [s for s in self.operator.mutated(setting.options) if given[s] is not None]
        values = tuple(v.clone() if slot in mutated else v for slot, v in enumerate(given))
        device = values[0].device

        def record(specs: list[Input]) -> LaunchPlan:
            return _giving_made(self.recording(setting, specs, device, False).plan, len(values))

        family = "forward", setting
        key = *family, execute.strict_layout_key(values)
        if (plan := self.operator.calls.get(key)) is None:
            plan = templates.executable(self.operator, family, specs_of(values), record, device)
            self.operator.remember(key, plan)
        return [*plan.run(values), *(values[slot] for slot in mutated)]

    def fake_forward(self, *arguments: Any) -> list[torch.Tensor]:
        setting, packed = self.split(arguments)
        values = _unpacked(*packed)
        device = values[0].device
        plan = self.recording(setting, specs_of(values, symbolic=True), device, True).plan
        return _fakes(plan, len(values), device) + [values[s].clone() for s in plan.mutated]

    def backward(self, *arguments: Any) -> list[torch.Tensor]:
        setting, (given, scalars, layouts, wanted) = self.split(arguments)
        values, device = (*given, *scalars), _device_of(given)

        def record(specs: list[Input]) -> LaunchPlan:
            recording = self.recording(setting, specs[: -len(values)], device, False)
            return _giving_made(recording.backward(specs[-len(values) :], wanted), len(values))

        family = "backward", setting, tuple(wanted)
        key = *family, execute.strict_layout_key(values), tuple(layouts)
        if (plan := self.operator.calls.get(key)) is None:
            specs = _decode(layouts) + specs_of(values)
            plan = templates.executable(self.operator, family, specs, record, device)
            self.operator.remember(key, plan)
        return plan.run(values)

    def fake_backward(self, *arguments: Any) -> list[torch.Tensor]:
        setting, (given, _, layouts, wanted) = self.split(arguments)
        recording = self.recording(setting, _decode(layouts), _device_of(given), True)
        plan = recording.backward(specs_of(given, symbolic=True), wanted)
        return _fakes(plan, len(given), _device_of(given))

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
        setting, packed = self.split(inputs)
        values = _unpacked(*packed)
        specs, device = specs_of(values, symbolic=True), values[0].device
        ctx.call = Call(self.operator, self.request(setting, device, True), specs, device)
        recording, ctx.layouts = ctx.call.recording, _encode(specs)
        ctx.scalars, ctx.kinds, ctx.spread_setting = packed[1], packed[2], inputs[len(packed) :]
        ctx.save_for_backward(*_results(recording.plan, values, output)[recording.plan.outputs :])
        ctx.mark_non_differentiable(*output[len(set(recording.outputs)) :])
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, output_grads: list[Any]) -> tuple[Any, ...]:
        recording = ctx.call.recording
        distinct = dict(zip(dict.fromkeys(recording.outputs), output_grads, strict=False))
        grads = [distinct.pop(output, None) for output in recording.outputs]
        given = [*grads, *ctx.saved_tensors]
        asked = _unpacked(ctx.needs_input_grad[0], [False] * len(ctx.kinds), ctx.kinds)
        needs = list(map(bool, asked))
        if all(grad is None for grad in grads):
            found: Sequence[Any] = [None] * len(needs)
        elif must_retrace(grads):
            found = ctx.call.retraced_backward(given, ctx.scalars, needs)
        else:
            plan = recording.backward(specs_of(given, symbolic=True), needs)
            arguments = given, ctx.scalars, ctx.layouts, needs, *ctx.spread_setting
            try:
                made = self.backward_op(*arguments) if _made(plan, len(given)) else ()
                found = _results(plan, given, made)
            except KernelError as error:
                fallback.note(f"its {self.operator.name} kernels", error)
                found = ctx.call.retraced_backward(given, ctx.scalars, needs)
        of_tensors = [grad for grad, kind in zip(found, ctx.kinds, strict=True) if kind == "t"]
        # torch takes an empty list for a list of tensors, and wants one back.
        others = (ctx.scalars, ctx.kinds, *ctx.spread_setting)
        return of_tensors, *([] if isinstance(each, list) and not each else None for each in others)


def _device_of(tensors: Sequence[torch.Tensor | None]) -> torch.device:
    return next(tensor.device for tensor in tensors if tensor is not None)


def register(operator: Registrable) -> Any:
    """Define `fusedopt::<name>` and `fusedopt::<name>_backward`, and return the first."""
    fields = operator.options.__annotations__.items()
    options = "".join(f", {_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)
    setting = f"bool[] require_grad, bool under_autocast{options}"
    define: Any = functools.partial(torch.library.custom_op, mutates_args=())
    parts = _Operators(operator)
    forward = define(
        f"fusedopt::{operator.name}",
        parts.forward,
        schema=f"(Tensor[] tensors, float[] numbers, str kinds, {setting}) -> Tensor[]",
    )
    parts.backward_op = define(
        f"fusedopt::{operator.name}_backward",
        parts.backward,
        schema=f"(Tensor?[] given, float[] scalars, SymInt[] layouts, bool[] needs, {setting})"
        " -> Tensor[]",
    )
    forward.register_fake(parts.fake_forward)
    parts.backward_op.register_fake(parts.fake_backward)
    forward.register_autograd(parts.differentiate, setup_context=parts.setup_context)
    return getattr(torch.ops.fusedopt, operator.name).default


def arguments_of(options: Any, inputs: Sequence[Any], seed: torch.Tensor | None) -> list[Any]:
    """What the forward operator takes for a call."""
    tensors, numbers, kinds = [], [], ""
    for value in (*inputs, seed):
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif value is not None:
            numbers.append(float(value))
        kinds += "-" if value is None else "t" if isinstance(value, torch.Tensor) else "n"
    fields = [field.text if isinstance(field, Formula) else field for field in options]
    return [tensors, numbers, kinds, *circumstances(inputs), *fields]


def call(operator: Registrable, options: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Run an operator through its `torch.library` form."""
    seed = None
    if operator.dropout_p(options) > 0:
        seed = torch.randint(SEEDS, (1,), device=inputs[0].device)
    results = operator.custom_op(*arguments_of(options, inputs, seed))
    mutated = [inputs[slot] for slot in operator.mutated(options) if inputs[slot] is not None]
    for buffer, updated in zip(mutated, results[len(results) - len(mutated) :], strict=True):
        counted = operator.bumps_versions or torch.compiler.is_compiling()
        (buffer if counted else buffer.data).copy_(updated)
    return [results[place] for place in operator.output_places(options)]
