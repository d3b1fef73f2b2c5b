"""Carries out plans: from C++ where it can, and through Triton's public launcher elsewhere."""

import ctypes
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch

from fusedopt.runtime import backend, build, cache, cuda_driver, fallback
from fusedopt.runtime.compat import torch_autograd, triton_compiler
from fusedopt.runtime.compat.triton_compiler import (
    KernelSignature,
    Variable,
    flattened,
    map_members,
)
from fusedopt.runtime.replay.plan import (
    NUMBERS,
    RANDOM,
    SEEDS,
    VECTOR_BYTES,
    LaunchPlan,
    Scalar,
    Spec,
)

Value = torch.Tensor | float | None  # an operator's input
_known_handles: dict[Any, Any] = {}


class KernelError(RuntimeError):
    """Triton cannot compile or load a kernel for this GPU."""


def _stream_getter() -> int:
    function = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache.once
def replayer() -> ModuleType | None:
    """csrc/host/replay.cpp, bound to the CUDA driver; None where plans run from Python."""
    if backend.interpreting() or torch.version.hip or not torch.cuda.is_available():
        return None
    try:
        entries, get_stream = cuda_driver.entry_points(), _stream_getter()
    except (AttributeError, OSError) as error:
        fallback.note("its C++ launcher", error)
        return None
    if module := build.load("replay"):
        module.bind(entries.launch_kernel, entries.get_context, entries.set_context, get_stream)
    return module


@cache.once
def _handle(signature: KernelSignature, device: torch.device) -> tuple[Any, ...] | None:
    """A kernel as csrc/host/plan.h takes it, or None if only Triton can launch it."""
    try:
        with torch.cuda.device(device):
            binary = triton_compiler.plain_binary(
                triton_compiler.compile_kernel(signature), signature
            )
        function = cuda_driver.load_cubin(binary.cubin, binary.name, device, binary.shared_bytes)
    except Exception as error:  # a private interface can change in any way
        fallback.note("its C++ launcher", error)
        return None
    kinds = flattened(signature.kinds)
    passed = [position for position, kind in enumerate(kinds) if type(kind) is Variable]
    return function, binary.threads, binary.shared_bytes, passed


def _example(kind: Any, device: torch.device) -> Any:
    """An argument of this kind, for which Triton's launcher compiles the variant in question."""
    if type(kind) is not Variable:
        return kind
    name, divisor = kind.type, kind.divisor
    if isinstance(name, torch.dtype):
        return torch.empty(2, dtype=name, device=device)[int(divisor < VECTOR_BYTES) :]
    return 1.0 if name == "fp32" else 3 * divisor + 2**40 * (name == "i64")


def _examples(signature: KernelSignature, device: torch.device) -> list[Any]:
    return [map_members(lambda kind: _example(kind, device), each) for each in signature.kinds]


@cache.once
def _keywords(signature: KernelSignature, device: torch.device) -> dict[str, Any] | KernelError:
    """What Triton's launcher takes by name, once the kernel is known to compile and load."""
    keywords = dict(signature.constants)
    if backend.interpreting():
        return keywords
    keywords |= triton_compiler.OPTIONS | {"num_warps": signature.warps}
    examples = _examples(signature, device)
    try:
        with torch.cuda.device(device):
            signature.kernel.warmup(*examples, grid=(1,), **keywords)[1, 1, 1]  # indexing loads it
    except Exception as error:  # the compiler, ptxas and the driver each have their own
        return KernelError(f"Triton failed on the kernel {signature.kernel.__name__}: {error}")
    return keywords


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


class PythonPlan:
    """A plan that runs without C++, with the interface of the one in csrc/host/plan.h."""

    def __init__(self, plan: LaunchPlan, device: torch.device) -> None:
        self.plan, self.device, self.outputs = plan, device, plan.outputs
        self.keywords: list[Any] = [_keywords(each.signature, device) for each in plan.launches]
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
            for each, keywords in zip(self.plan.launches, self.keywords, strict=True):
                each.kernel[each.grid](*map(resolve, each.parameters), **keywords)
        for slot, buffer in enumerate(self.plan.buffers, len(inputs)):
            if buffer.source >= len(inputs):
                slots[slot].copy_(slots[buffer.source])
        return [slots[slot] if slot >= 0 else None for slot in self.plan.results]


def native_plan(plan: LaunchPlan, device: torch.device, kernels_of: LaunchPlan) -> Any:
    """A plan in C++, with another's compiled kernels. None if only Triton can launch them."""
    module = replayer()
    if module is None:
        return None
    handles = []
    for each in kernels_of.launches:
        kinds = module.argument_kinds(each.parameters)  # quicker to make than a signature
        key = id(each.kernel), kinds, each.constants, each.warps, device
        if (handle := _known_handles.get(key)) is None:
            handle = _known_handles[key] = _handle(each.signature, device)
        handles.append(handle)
    if None in handles:
        return None
    return module.Plan(plan, handles, device, cuda_driver.primary_context(device.index))


def executable(plan: LaunchPlan, device: torch.device) -> Any:
    """An object whose `run(inputs)` carries out the plan.

    Compiles the plan's kernels, so a `KernelError` comes before anything has been launched.
    """
    return native_plan(plan, device, plan) or PythonPlan(plan, device)
