"""Carries out plans: from C++ where it can, and through Triton's own launcher elsewhere."""

import ctypes
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from fusedopt.runtime import backend, driver, native, private_autograd, private_triton
from fusedopt.runtime.plan import RANDOM, SEEDS, VECTOR_BYTES, Plan, Scalar, Signature, Spec

Value = torch.Tensor | float | None  # an operator's input
_known_handles: dict[Any, Any] = {}


def _stream_getter() -> int:
    function = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _on_nvidia_gpu() -> bool:
    return not (backend.interpreting() or torch.version.hip or driver.why_unusable())


@functools.cache
def replayer() -> ModuleType | None:
    """csrc/replay.cpp, bound to the CUDA driver; None where plans run from Python."""
    module = native.load("replay") if _on_nvidia_gpu() else None
    if module:
        entries = driver.entry_points()
        module.bind(
            entries.launch_kernel, entries.get_context, entries.set_context, _stream_getter()
        )
    return module


# Never evicted: Triton unloads a kernel that is dropped, and plans hold bare handles.
@functools.cache
def _compiled(signature: Signature, device: torch.device) -> Any:
    with torch.cuda.device(device):
        return private_triton.compile_kernel(signature)


@functools.cache
def _handle(signature: Signature, device: torch.device) -> tuple[Any, ...] | None:
    """A kernel as csrc/plan.h takes it, or None if only Triton can launch it."""
    compiled = _compiled(signature, device)
    if not private_triton.takes_plain_launch(compiled, signature):
        return None
    with torch.cuda.device(device), driver.on_device(device):
        handle = private_triton.load(compiled)
    passed = [position for position, kind in enumerate(signature.kinds) if type(kind) is tuple]
    return handle.function, handle.threads, handle.shared_bytes, passed


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned


def _layout_key(inputs: Sequence[Value]) -> tuple[Any, ...] | None:
    """All that a plan may depend on, or None if the call is no plain eager one.

    csrc/layouts.h has the same function.
    """
    if private_autograd.intercepted():
        return None
    key: list[Any] = []
    needs_backward = False
    for value in inputs:
        if value is None or type(value) is float:
            key.append(value is None)
        elif isinstance(value, torch.Tensor) and private_autograd.holds_its_values(value):
            key.append(_layout(value))
            needs_backward |= value.requires_grad
        else:
            return None
    return *key, needs_backward and torch.is_grad_enabled()


def layout_key(inputs: tuple[Value, ...]) -> Any:
    module = replayer()
    return module.layout_key(inputs) if module else _layout_key(inputs)


def strict_layout_key(inputs: tuple[Any, ...]) -> Any:
    """The key inside a `torch.library` operator, whose tensors are plain whatever is going on."""
    return layout_key(inputs) or tuple(
        _layout(value) if isinstance(value, torch.Tensor) else value is None for value in inputs
    )


class PythonPlan:
    """A plan that runs without C++, with the interface of the one in csrc/plan.h."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.launches = [(each.signature, each.grid, each.arguments) for each in plan.launches]

    def _allocate(self, buffer: Spec, slots: list[Any]) -> torch.Tensor:
        tensor = torch.empty_strided(
            buffer.shape, buffer.strides, dtype=buffer.dtype, device=self.device
        )
        if buffer.source == RANDOM:
            return tensor.random_(SEEDS)
        return tensor.copy_(slots[buffer.source].detach()) if buffer.source >= 0 else tensor

    def _launch(self, signature: Signature, grid: tuple[int, ...], values: list[Any]) -> None:
        if backend.interpreting():
            signature.kernel[grid](*values, **dict(signature.constants))
            return
        constants = private_triton.constants_in_order(signature)
        with torch.cuda.device(self.device):
            _compiled(signature, self.device)[grid](*values, *constants)

    def run(self, inputs: Sequence[Value]) -> list[Any]:
        """The plan's results. Floats among the inputs are its scalars."""
        scalars = [value for value in inputs if type(value) is float]
        slots: list[Any] = list(inputs)
        for buffer in self.plan.buffers:
            slots.append(self._allocate(buffer, slots))
        for slot in self.plan.mutated:
            torch.autograd.graph.increment_version(slots[slot])

        def resolve(argument: Any) -> Any:
            if type(argument) is Spec:
                return slots[argument.slot]  # type: ignore[index]
            return scalars[argument.index] if type(argument) is Scalar else argument

        for signature, grid, arguments in self.launches:
            self._launch(signature, grid, list(map(resolve, arguments)))
        return [slots[slot] if slot >= 0 else None for slot in self.plan.results]


def executable(plan: Plan, device: torch.device) -> Any:
    """An object whose `run(inputs)` carries out the plan. Compiles the plan's kernels."""
    module = replayer()
    if module is None:
        return PythonPlan(plan, device)
    handles = []
    for each in plan.launches:
        # A key that is quick to make: with a new row count, every call records its plans.
        kinds = module.argument_kinds(each.arguments)
        key = id(each.kernel), kinds, each.constants, each.warps, device
        if (handle := _known_handles.get(key)) is None:
            handle = _known_handles[key] = _handle(each.signature, device)
        handles.append(handle)
    if None in handles:
        return PythonPlan(plan, device)
    return module.Plan(plan, handles, device, driver.primary_context(device.index))
