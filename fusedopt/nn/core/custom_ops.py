"""Each operator as a pair of `torch.library` operators, for torch.compile and dispatch modes.

Such an operator may neither return nor write to its inputs. So the forward one works on copies of
the buffers that it updates, both return only the tensors that they made, and the seed is an input.
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import torch

from fusedopt.nn.core.autograd import Call, Differentiable, must_retrace
from fusedopt.runtime import fallback
from fusedopt.runtime.replay import execute
from fusedopt.runtime.replay.plan import SEEDS, LaunchPlan, Scalar, Spec
from fusedopt.runtime.replay.record import Input, Recording, Request, specs_of

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    str | None: "str?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
    tuple[int, ...]: "SymInt[]",
}
_DTYPES = sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)
_NONE, _SCALAR = -1, -2


class Registrable(Differentiable, Protocol):
    """What `torch.library` needs of an operator. `Operator` describes each member."""

    options: ClassVar[Any]
    inputs: ClassVar[str]
    bumps_versions: ClassVar[bool]
    calls: dict[Any, Any]
    custom_op: Any

    def mutated(self, options: Any) -> Sequence[int]: ...

    def remember(self, key: Any, entry: Any) -> Any: ...

    def request(self, options: Any, device: torch.device, shapes_only: bool = False) -> Request: ...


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


def _results(plan: LaunchPlan, inputs: Sequence[Any], made: Sequence[torch.Tensor]) -> list[Any]:
    """A plan's results, from its inputs and the tensors that it made."""
    slots = dict(enumerate(inputs)) | dict(zip(_made(plan, len(inputs)), made, strict=False))
    return [slots.get(slot) for slot in plan.results]


def _fakes(plan: LaunchPlan, inputs: int, device: torch.device) -> list[torch.Tensor]:
    buffers = [plan.buffers[slot - inputs] for slot in _made(plan, inputs)]
    return [torch.empty_strided(b.shape, b.strides, dtype=b.dtype, device=device) for b in buffers]


class _Operators:
    """The two operators' implementations. Every argument list ends in the options' fields."""

    def __init__(self, operator: Registrable) -> None:
        self.operator = operator
        self.backward_op: Any = None

    def split(self, arguments: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
        at = len(arguments) - len(self.operator.options._fields)
        fields = (tuple(field) if isinstance(field, list) else field for field in arguments[at:])
        return self.operator.options(*fields), tuple(arguments[:at])

    def shapes(self, options: Any, inputs: list[Input], device: torch.device) -> Recording:
        return Recording(self.operator.request(options, device, shapes_only=True), inputs)

    def executable(self, key: Any, device: torch.device, inputs: int, record: Any) -> Any:
        """A cached plan that gives only the tensors that it made."""
        if (found := self.operator.calls.get(key)) is None:
            plan = record()
            made = execute.executable(plan._replace(results=_made(plan, inputs)), device)
            found = self.operator.remember(key, made)
        return found

    def forward(self, *arguments: Any) -> list[torch.Tensor]:
        options, given = self.split(arguments)
        mutated = [slot for slot in self.operator.mutated(options) if given[slot] is not None]
        values = tuple(v.clone() if slot in mutated else v for slot, v in enumerate(given))
        device = values[0].device

        def record() -> LaunchPlan:
            return Recording(self.operator.request(options, device), specs_of(values)).plan

        key = "forward", options, execute.strict_layout_key(values)
        made = self.executable(key, device, len(values), record).run(values)
        return [*made, *(values[slot] for slot in mutated)]

    def fake_forward(self, *arguments: Any) -> list[torch.Tensor]:
        options, values = self.split(arguments)
        device = values[0].device
        plan = self.shapes(options, specs_of(values, symbolic=True), device).plan
        return _fakes(plan, len(values), device) + [values[s].clone() for s in plan.mutated]

    def backward(self, *arguments: Any) -> list[torch.Tensor]:
        options, (given, scalars, layouts, needs) = self.split(arguments)
        values, device = (*given, *scalars), _device_of(given)

        def record() -> LaunchPlan:
            recording = Recording(self.operator.request(options, device), _decode(layouts))
            return recording.backward(specs_of(values), needs)

        key = "backward", options, execute.strict_layout_key(values), tuple(layouts), tuple(needs)
        return self.executable(key, device, len(values), record).run(values)

    def fake_backward(self, *arguments: Any) -> list[torch.Tensor]:
        options, (given, _, layouts, needs) = self.split(arguments)
        recording = self.shapes(options, _decode(layouts), _device_of(given))
        plan = recording.backward(specs_of(given, symbolic=True), needs)
        return _fakes(plan, len(given), _device_of(given))

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
        options, values = self.split(inputs)
        specs, device = specs_of(values, symbolic=True), values[0].device
        recording = self.shapes(options, specs, device)
        ctx.call, ctx.layouts = Call(self.operator, recording, device), _encode(specs)
        ctx.scalars = [v for v, spec in zip(values, specs, strict=True) if type(spec) is Scalar]
        ctx.save_for_backward(*_results(recording.plan, values, output)[self.operator.outputs :])
        ctx.mark_non_differentiable(*output[self.operator.outputs :])
        ctx.set_materialize_grads(False)

    def differentiate(self, ctx: Any, output_grads: list[Any]) -> tuple[Any, ...]:
        recording, grads = ctx.call.recording, output_grads[: self.operator.outputs]
        options = recording.request.options
        given = [*grads, *ctx.saved_tensors]
        needs = list(ctx.needs_input_grad[: len(recording.inputs) + 1])
        if all(grad is None for grad in grads):
            found: Sequence[Any] = ()
        elif must_retrace(grads):
            found = ctx.call.retraced_backward(given, ctx.scalars, needs)
        else:
            plan = recording.backward(specs_of(given, symbolic=True), needs)
            arguments = given, ctx.scalars, ctx.layouts, needs, *options
            try:
                made = self.backward_op(*arguments) if _made(plan, len(given)) else ()
                found = _results(plan, given, made)
            except execute.KernelError as error:
                fallback.note(f"its {self.operator.name} kernels", error)
                found = ctx.call.retraced_backward(given, ctx.scalars, needs)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))


def _device_of(tensors: Sequence[torch.Tensor | None]) -> torch.device:
    return next(tensor.device for tensor in tensors if tensor is not None)


def register(operator: Registrable) -> Any:
    """Define `fusedopt::<name>` and `fusedopt::<name>_backward`, and return the first."""
    fields = operator.options.__annotations__.items()
    options = "".join(f", {_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)
    define: Any = functools.partial(torch.library.custom_op, mutates_args=())
    parts = _Operators(operator)
    forward = define(
        f"fusedopt::{operator.name}",
        parts.forward,
        schema=f"({operator.inputs}, Tensor? seed{options}) -> Tensor[]",
    )
    parts.backward_op = define(
        f"fusedopt::{operator.name}_backward",
        parts.backward,
        schema=f"(Tensor?[] given, float[] scalars, SymInt[] layouts, bool[] needs{options})"
        " -> Tensor[]",
    )
    forward.register_fake(parts.fake_forward)
    parts.backward_op.register_fake(parts.fake_backward)
    forward.register_autograd(parts.differentiate, setup_context=parts.setup_context)
    return getattr(torch.ops.fusedopt, operator.name).default


def call(operator: Registrable, options: Any, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Run an operator through its `torch.library` form."""
    seed = None
    if operator.dropout_p(options) > 0:
        seed = torch.randint(SEEDS, (1,), device=inputs[0].device)
    results = operator.custom_op(*inputs, seed, *options)
    mutated = [inputs[slot] for slot in operator.mutated(options) if inputs[slot] is not None]
    for buffer, updated in zip(mutated, results[len(results) - len(mutated) :], strict=True):
        counted = operator.bumps_versions or torch.compiler.is_compiling()
        (buffer if counted else buffer.data).copy_(updated)
    return results[: operator.outputs]
