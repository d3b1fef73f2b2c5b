"""Runs an operator's two host functions on layouts, and gives their plans."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedopt.runtime.replay.plan import (
    EMPTY,
    RANDOM,
    VECTOR_BYTES,
    Gpu,
    LaunchPlan,
    Run,
    Scalar,
    Spec,
)

Input = Spec | Scalar | None


class Forward(NamedTuple):
    """What a forward host function returns."""

    outputs: tuple[Spec, ...]  # new tensors, all differentiable
    saved: tuple[Spec | None, ...] = ()  # for backward: inputs, outputs or other new tensors
    noise: Spec | None = None  # a dropout mask follows this layout, or else the first output's


class Request(NamedTuple):
    """What to record, apart from the layouts."""

    host: Any  # has the functions `forward` and `backward`
    options: Any
    gpu: Gpu
    draws: bool = False  # there is dropout
    mutated: tuple[int, ...] = ()
    shapes_only: bool = False
    autocast: bool = False  # a GPU's
    needs: tuple[bool, ...] = ()  # which inputs require a gradient


def specs_of(values: Sequence[Any], symbolic: bool = False) -> list[Any]:
    """Tensors as specs and numbers as scalars. Symbolic tensors have no address to look at."""
    specs: list[Input] = []
    scalars = 0
    for slot, value in enumerate(values):
        if value is None:
            specs.append(None)
        elif isinstance(value, torch.Tensor):
            aligned = symbolic or value.data_ptr() % VECTOR_BYTES == 0
            specs.append(Spec(slot, tuple(value.shape), value.stride(), value.dtype, aligned))
        else:
            specs.append(Scalar(scalars))
            scalars += 1
    return specs


def _as_recorded(run: Run, actual: Spec, expected: Spec, any_layout: bool) -> Spec:
    """A backward input in the layout that forward gave it, unless the host takes `any_layout`.

    Gradients come in any layout, and so does what went through a saved-tensor hook.
    """
    if not run.shapes_only:
        if actual.shape != expected.shape:  # as after `weight.data = ...`
            raise RuntimeError(
                f"a tensor saved for backward changed its shape from {list(expected.shape)} to "
                f"{list(actual.shape)}"
            )
        if actual.strides == expected.strides or (any_layout and 0 not in actual.strides):
            return actual
    return run.with_strides(actual, expected.strides)


class Recording:
    """One forward plan, and the means to record the backward plans that go with it.

    Forward takes the inputs and then a seed, which it draws if that is None. It gives the outputs,
    the saved tensors and the seed. Backward takes the outputs' gradients, the saved tensors, the
    seed and the scalars, and gives a gradient or None for each input.
    """

    __slots__ = "inputs", "noise", "outputs", "plan", "request", "saved"

    def __init__(self, request: Request, inputs: list[Input]) -> None:
        run = Run(len(inputs), request.gpu, request.shapes_only, request.autocast)
        *self.inputs, seed = inputs
        needs_backward = any(request.needs)
        for spec, need in zip(self.inputs, request.needs, strict=False):
            if need and type(spec) is Spec:
                spec.needs_grad = spec.requires_grad = True
        if request.draws:
            run.seed = seed if type(seed) is Spec else run.empty((1,), torch.int64, source=RANDOM)
        run.needs_backward = needs_backward
        self.request = request
        self.outputs, saved, noise = request.host.forward(run, request.options, *self.inputs)
        self.noise = noise or self.outputs[0]
        self.saved = (*saved, run.seed) if needs_backward else ()
        # Saving an input, and not a copy of it, costs no memory and keeps its place in the graph.
        results = [*map(run.origin, self.outputs), *map(run.origin, self.saved)]
        mutated = [slot for slot in request.mutated if inputs[slot] is not None]
        self.plan = LaunchPlan(run.buffers, run.launches, results, mutated, len(self.outputs))

    @property
    def saved_slots(self) -> list[int]:
        return self.plan.results[len(self.outputs) :]

    def backward(self, given: Sequence[Any], needs: Sequence[bool]) -> LaunchPlan:
        """The plan for these gradients and saved tensors, and these needed input gradients."""
        request, count = self.request, len(self.outputs)
        run = Run(len(given), request.gpu, request.shapes_only, request.autocast)
        any_layout = getattr(request.host, "READS_ANY_LAYOUT", False)
        *tensors, run.seed = [
            actual and expected and _as_recorded(run, actual, expected, any_layout)
            for actual, expected in zip(given, (*self.outputs, *self.saved), strict=False)
        ]
        inputs = [
            Spec(None, spec.shape, spec.strides, spec.dtype, True, EMPTY, need, spec.requires_grad)
            if type(spec) is Spec
            else spec
            for spec, need in zip(self.inputs, needs, strict=False)
        ]
        grads = request.host.backward(
            run, request.options, inputs, tensors[count:], tensors[:count]
        )
        results = [run.origin(g) if need else -1 for g, need in zip(grads, needs, strict=False)]
        results += [-1] * (len(needs) - len(results))
        return LaunchPlan(run.buffers, run.launches, results)
