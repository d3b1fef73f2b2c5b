"""Carries out a plan from Python, where csrc/host/plan.h cannot or is still being built."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedopt.runtime import cuda_driver
from fusedopt.runtime.compat import triton_compiler
from fusedopt.runtime.compat.triton_compiler import map_members
from fusedopt.runtime.replay.binaries import KernelError, keywords_for
from fusedopt.runtime.replay.plan import NUMBERS, RANDOM, SEEDS, LaunchPlan, Scalar, Spec


class PythonPlan:
    """A plan that runs without C++, with the interface of the one in csrc/host/plan.h."""

    def __init__(self, plan: LaunchPlan, device: torch.device) -> None:
        self.plan, self.device, self.outputs = plan, device, plan.outputs
        self.keywords: list[Any] = [keywords_for(each.signature, device) for each in plan.launches]
        for error in self.keywords:
            if isinstance(error, KernelError):
                raise KernelError(*error.args)

    def _allocate(self, buffer: Spec, inputs: Sequence[Any]) -> torch.Tensor:
        tensor = torch.empty_strided(
            buffer.shape, buffer.strides, dtype=buffer.dtype, device=self.device
        )
        if buffer.source == RANDOM:
            return tensor.random_(SEEDS)
        return (
            tensor.copy_(inputs[buffer.source].detach())
            if 0 <= buffer.source < len(inputs)
            else tensor
        )

    def _launch(self, resolve: Callable[[Any], Any]) -> None:
        for each, keywords in zip(self.plan.launches, self.keywords, strict=True):
            each.kernel[each.grid](*map(resolve, each.parameters), **keywords)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The plan's results. Numbers among the inputs are its scalars."""
        scalars = [float(value) for value in inputs if type(value) in NUMBERS]
        slots = [*inputs, *(self._allocate(buffer, inputs) for buffer in self.plan.buffers)]
        for slot in self.plan.mutated:
            torch.autograd.graph.increment_version(slots[slot])

        def resolve(argument: Any) -> Any:
            if type(argument) is Spec:
                return slots[argument.slot]  # type: ignore[index]
            if isinstance(argument, tuple):  # a group
                return map_members(resolve, argument)
            return scalars[argument.index] if type(argument) is Scalar else argument

        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            self._launch(resolve)
        for slot, buffer in enumerate(self.plan.buffers, len(inputs)):
            if buffer.source >= len(inputs):
                slots[slot].copy_(slots[buffer.source])
        return [slots[slot] if slot >= 0 else None for slot in self.plan.results]


def _bits(argument: Any) -> int:
    if isinstance(argument, float):
        return int(torch.tensor(argument, dtype=torch.float32, device="cpu").view(torch.int32))
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


class ColdPlan(PythonPlan):
    """Launches the binaries that C++ will, so that none compiles twice and results are the same."""

    def __init__(
        self,
        plan: LaunchPlan,
        device: torch.device,
        handles: Sequence[Any],
        on_launch: Callable[[LaunchPlan], None],
    ) -> None:
        self.plan, self.device, self.outputs = plan, device, plan.outputs
        self.handles, self.on_launch = handles, on_launch

    def _launch(self, resolve: Callable[[Any], Any]) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        for each, handle in zip(self.plan.launches, self.handles, strict=True):
            function, threads, shared_bytes, passed = handle
            words = [_bits(resolve(each.arguments[position])) for position in passed]
            words += [0] * triton_compiler.SCRATCH_POINTERS
            given = function, self.device, each.grid, threads, words, shared_bytes
            cuda_driver.PackedLaunch(*given)(stream)
        self.on_launch(self.plan)
