"""Chooses what carries out plans: C++ where it can, and Python elsewhere and while C++ builds."""

import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from fusedopt.runtime import backend, build, cold_start, cuda_driver, fallback
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.replay import binaries
from fusedopt.runtime.replay.plan import NUMBERS, VECTOR_BYTES, LaunchPlan
from fusedopt.runtime.replay.python_plans import ColdPlan, PythonPlan

Value = torch.Tensor | float | None  # an operator's input
loaded: ModuleType | None = None  # `replayer()`, once a kernel has needed it


def _stream_getter() -> int:
    function = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@dataclass
class FirstStep:
    """Follows the launches of a cold start, to tell when the second step begins."""

    is_cold: bool = False
    saw_backward: bool = False

    def note_launch(self, plan: LaunchPlan) -> None:
        if plan.is_backward:
            self.saw_backward = True
        elif self.saw_backward or not cold_start.is_building("replay"):
            await_replayer()


first_step = FirstStep()


def await_replayer() -> ModuleType | None:
    """End the cold start. Calls that it recorded are never found again: C++ makes other keys."""
    cold_start.ended.add("replay")
    first_step.is_cold = False
    replayer.cache_clear()
    return replayer()


@functools.cache
def replayer() -> ModuleType | None:
    """csrc/host/replay.cpp, bound to the CUDA driver; None where plans run from Python."""
    if backend.interpreting() or torch.version.hip or not torch.cuda.is_available():
        return None
    try:
        entries, get_stream = cuda_driver.entry_points(), _stream_getter()
    except (AttributeError, OSError) as error:
        fallback.note("its C++ launcher", error)
        return None
    if cold_start.is_building("replay"):
        build.start_all()  # an optimizer is about to need the other
        first_step.is_cold = True
        return None
    global loaded
    if loaded := build.load("replay"):
        loaded.bind(entries.launch_kernel, entries.get_context, entries.set_context, get_stream)
    return loaded


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    aligned = tensor.data_ptr() % VECTOR_BYTES == 0
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, aligned


def _layout_key(inputs: Sequence[Value]) -> tuple[Any, ...] | None:
    """All that a plan may depend on, or None if the call is no plain eager one.

    csrc/host/layouts.h has the same function.
    """
    if torch_autograd.intercepted():
        return None
    key: list[Any] = []
    for value in inputs:
        if value is None or type(value) in NUMBERS:
            key.append(type(value))
        elif isinstance(value, torch.Tensor) and torch_autograd.holds_its_values(value):
            key.append((_layout(value), value.requires_grad and torch.is_grad_enabled()))
        else:
            return None
    return *key, torch.is_autocast_enabled("cuda"), torch.get_default_dtype()


def layout_key(inputs: tuple[Value, ...]) -> Any:
    module = replayer()
    return module.layout_key(inputs) if module else _layout_key(inputs)


def strict_layout_key(inputs: tuple[Any, ...]) -> Any:
    """The key inside a `torch.library` operator, whose tensors are plain whatever is going on."""
    return layout_key(inputs) or tuple(
        _layout(value) if isinstance(value, torch.Tensor) else value is None for value in inputs
    )


def executable(plan: LaunchPlan, device: torch.device, kernels_of: LaunchPlan | None = None) -> Any:
    """An object whose `run(inputs)` carries out the plan, with its own kernels or another plan's.

    Compiles them, so a `KernelError` comes before anything has been launched.
    """
    module = replayer()
    if module or first_step.is_cold:
        handles = binaries.handles_for((kernels_of or plan).launches, device)
        if None not in handles and module:
            return module.Plan(plan, handles, device, cuda_driver.primary_context(device.index))
        if None not in handles:
            return ColdPlan(plan, device, handles, first_step.note_launch)
    return PythonPlan(plan, device)
