"""Autograd for a recorded call: by its backward kernels, or by its reference where they cannot."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch

from fusedopt.runtime import fallback
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.replay import execute, templates
from fusedopt.runtime.replay.binaries import KernelError
from fusedopt.runtime.replay.plan import NUMBERS, LaunchPlan, Run, Scalar, Spec, gpu_of
from fusedopt.runtime.replay.record import Input, Recording, Request, specs_of

MOST_BACKWARD_PLANS = 16  # of one call; they differ in the gradients that came and are needed


@dataclass(frozen=True)
class Retrace:
    """What is left of a forward call when its backward has to be differentiable."""

    inputs: list[Any]  # zeros stand in for the tensors that were not saved
    saved: Sequence[Any]  # as the forward host function listed them
    noise: torch.Tensor | None  # dropout's factor for each element: 0 or 1 / (1 - p), in fp32
    specs: Sequence[Input]  # the inputs as the forward host function saw them
    autocast: bool
    # Where `retrace` goes on from a saved intermediate, it lists that and its recomputation from
    # the inputs. Only first derivatives may go through the latter: the saved one has its own graph.
    cuts: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)


class Differentiable(templates.Cache, Protocol):
    """What autograd needs of an operator. `Operator` describes each member."""

    name: ClassVar[str]

    def dropout_p(self, options: Any) -> float: ...

    def retrace(self, options: Any, call: Retrace) -> Sequence[torch.Tensor]: ...


def dropout_noise(like: Spec, p: float, seed: torch.Tensor) -> torch.Tensor:
    """The factors that the kernels draw from this seed for a tensor of this layout."""
    from fusedopt.nn.core import masks  # here, because it imports Triton

    run = Run(1, gpu_of(seed.device))
    run.seed = specs_of([seed])[0]
    noise = masks.launch_noise(run, like, p)
    plan = LaunchPlan(run.buffers, run.launches, [run.origin(noise)])
    return execute.executable(plan, seed.device).run((seed,))[0]


def _stand_in(spec: Spec, device: torch.device, needs_grad: bool) -> torch.Tensor:
    zeros = torch.empty_strided(spec.shape, spec.dense_strides(), dtype=spec.dtype, device=device)
    # Under vmap `requires_grad_()` is forbidden.
    return zeros.zero_() + torch.zeros(
        (), dtype=spec.dtype, device=device, requires_grad=needs_grad
    )


def must_retrace(grads: Sequence[torch.Tensor | None]) -> bool:
    """Whether backward needs PyTorch's operators, as it is differentiated or batched itself."""
    return (
        torch.is_grad_enabled()
        or torch_autograd.transforming()
        or any(grad is not None and torch_autograd.batched(grad) for grad in grads)
    )


def vector_jacobian_product(
    outputs: Sequence[torch.Tensor],
    grads: Sequence[Any],
    inputs: Sequence[Any],
    needs: Sequence[bool],
) -> tuple[Any, ...]:
    """A gradient or None for each of `needs`. They are differentiable if grad mode is on."""
    pairs = [
        (y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad
    ]
    wanted = [value for value, need in zip(inputs, needs, strict=False) if need]
    if not pairs or not wanted:
        return (None,) * len(needs)
    used, upstream = zip(*pairs, strict=True)
    again = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(used, wanted, upstream, True, again, allow_unused=True))
    return tuple(next(found) if need else None for need in needs)


class Call:
    """An operator with its options and input layouts fixed."""

    def __init__(
        self, operator: Differentiable, request: Request, specs: list[Input], device: torch.device
    ) -> None:
        self.operator, self.request, self.specs, self.device = operator, request, specs, device
        self.backward_plans: dict[Any, Any] = {}

    @functools.cached_property
    def recording(self) -> Recording:
        """Made on demand, since a call that templates serve needs none."""
        return Recording(self.request, self.specs)

    def entry(self) -> Callable[[Any], Any]:
        """The function from the inputs to the outputs. Its plan draws the seed."""

        def record(specs: list[Input]) -> LaunchPlan:
            return Recording(self.request, specs).plan

        forward = templates.executable(self.operator, self.request, self.specs, record, self.device)
        module = execute.replayer()
        if module and type(forward) is module.Plan:
            return module.entry(forward, self)
        trains = any(self.request.needs)

        def apply(inputs: Any) -> Any:
            # Inference mode makes no graph, even inside `enable_grad`.
            if trains and not torch.is_inference_mode_enabled():
                return _PythonNode.apply(self, forward, *inputs, None)
            return forward.run((*inputs, None))[: forward.outputs]

        return apply

    def record_backward(self, given: Sequence[Input], needs: Sequence[bool]) -> Any:
        """The backward plan, ready to run, or None if only PyTorch's operators can serve."""
        count = len(self.specs)

        def record(specs: list[Input]) -> LaunchPlan:
            return Recording(self.request, specs[:count]).backward(specs[count:], needs)

        key, specs = (self.request, tuple(needs)), [*self.specs, *given]
        try:
            return templates.executable(self.operator, key, specs, record, self.device)
        except KernelError as error:
            fallback.note(f"its {self.operator.name} kernels", error)
            return None

    def backward(
        self, given: Sequence[Any], scalars: Sequence[float], needs: Sequence[bool]
    ) -> tuple[Any, ...]:
        """The inputs' gradients, from the outputs' gradients followed by the saved tensors."""
        values = (*given, *scalars)
        layouts = None if torch.is_grad_enabled() else execute.layout_key(values)
        if layouts is None:
            return self.retraced_backward(given, scalars, needs)
        key = layouts, tuple(needs)
        if (plan := self.backward_plans.get(key)) is None:
            if len(self.backward_plans) >= MOST_BACKWARD_PLANS:
                self.backward_plans.clear()
            plan = self.backward_plans[key] = self.record_backward(specs_of(values), needs)
        return tuple(plan.run(values)) if plan else self.retraced_backward(given, scalars, needs)

    def retraced_backward(
        self, given: Sequence[Any], scalars: Sequence[float], needs: Sequence[bool]
    ) -> tuple[Any, ...]:
        """The same gradients by PyTorch operators, which autograd and vmap can see through."""
        recording, options = self.recording, self.request.options
        grads, (*saved, seed) = given[: recording.plan.outputs], given[recording.plan.outputs :]
        kept = dict(zip(recording.saved_slots, saved, strict=False))
        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            inputs: list[Any] = []
            for slot, spec in enumerate(recording.inputs):
                if isinstance(spec, Scalar):
                    inputs.append(scalars[spec.index])
                elif slot in kept:  # as a view, because one tensor may be two of the inputs
                    inputs.append(kept[slot].view_as(kept[slot]))
                else:
                    inputs.append(spec and _stand_in(spec, self.device, needs[slot]))
            p = self.operator.dropout_p(options)
            noise = dropout_noise(recording.noise, p, seed) if p else None
            call = Retrace(inputs, saved, noise, recording.inputs, recording.request.autocast)
            outputs = self.operator.retrace(options, call)
        for saved_value, recomputed in reversed(call.cuts):
            (grad,) = vector_jacobian_product(outputs, grads, [saved_value], [True])
            outputs, grads = (*outputs, recomputed), (*grads, grad)
        return vector_jacobian_product(outputs, grads, inputs, needs)


class _PythonNode(torch.autograd.Function):
    """The counterpart of the node in csrc/host/node.h."""

    @staticmethod
    def forward(ctx: Any, call: Call, plan: Any, *values: Any) -> tuple[torch.Tensor, ...]:
        results = plan.run(values)
        ctx.call, ctx.scalars = call, [float(value) for value in values if type(value) in NUMBERS]
        ctx.save_for_backward(*results[plan.outputs :])
        ctx.set_materialize_grads(False)
        outputs = results[: plan.outputs]
        # An output that is listed twice becomes two tensors, so that each gets its own gradient.
        return tuple(
            y.detach() if any(y is other for other in outputs[:at]) else y
            for at, y in enumerate(outputs)
        )

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        given = (*grads, *ctx.saved_tensors)
        return None, None, *ctx.call.backward(given, ctx.scalars, ctx.needs_input_grad[2:])
