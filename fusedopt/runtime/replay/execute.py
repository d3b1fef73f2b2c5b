"""Carries out plans: from C++ where it can, and through Triton's public launcher elsewhere."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from fusedopt.runtime import backend, build, cache, cuda_driver, fallback, progress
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
    KernelLaunch,
    LaunchPlan,
    Scalar,
    Spec,
)

Value = torch.Tensor | float | None  # an operator's input
loaded: ModuleType | None = None  # `replayer()`, once a kernel has needed it
_known_handles: dict[Any, Any] = {}


class KernelError(RuntimeError):
    """Triton cannot compile or load a kernel for this GPU."""


def _stream_getter() -> int:
    function = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@dataclass
class ColdStart:
    """While csrc/host/replay.cpp builds, Python launches the same kernels in its place.

    So the first step compiles its kernels beside that build. The second step waits for it, since
    Python would be slower than torch.
    """

    is_over: bool = False
    is_building: bool = False
    saw_backward: bool = False


cold_start = ColdStart()


def await_replayer() -> ModuleType | None:
    """End the cold start. Calls that it recorded are never found again: C++ makes other keys."""
    cold_start.is_over, cold_start.is_building = True, False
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
    if not (cold_start.is_over or build.started("replay").done()):
        build.start_all()  # an optimizer is about to need the other
        cold_start.is_building = True
        return None
    global loaded
    if loaded := build.load("replay"):
        loaded.bind(entries.launch_kernel, entries.get_context, entries.set_context, get_stream)
    return loaded


def _compiled(signature: KernelSignature, device: torch.device) -> Any:
    with torch.cuda.device(device):
        return triton_compiler.compile_kernel(signature)


@cache.once
def _handle(signature: KernelSignature, device: torch.device) -> tuple[Any, ...] | None:
    """A kernel as csrc/host/plan.h takes it, or None if only Triton can launch it."""
    try:
        binary = triton_compiler.plain_binary(_compiled(signature, device), signature)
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


class _ColdPlan(PythonPlan):
    """Launches the binaries that C++ will, so that none compiles twice and results are the same."""

    def __init__(self, plan: LaunchPlan, device: torch.device, handles: Sequence[Any]) -> None:
        self.plan, self.device, self.outputs, self.handles = plan, device, plan.outputs, handles

    def _launch(self, resolve: Callable[[Any], Any]) -> None:
        stream = torch.cuda.current_stream().cuda_stream
        for each, handle in zip(self.plan.launches, self.handles, strict=True):
            function, threads, shared_bytes, passed = handle
            words = [_bits(resolve(each.arguments[position])) for position in passed]
            words += [0] * triton_compiler.SCRATCH_POINTERS
            given = function, self.device, each.grid, threads, words, shared_bytes
            cuda_driver.PackedLaunch(*given)(stream)
        if not self.outputs:
            cold_start.saw_backward = True
        elif cold_start.saw_backward or build.started("replay").done():
            await_replayer()


def _handles(launches: Sequence[KernelLaunch], device: torch.device) -> list[Any]:
    """Each launch's `_handle`. Kernels that are new compile side by side."""
    signatures = [launch.signature for launch in launches]
    if new := [each for each in dict.fromkeys(signatures) if (each, device) not in _known_handles]:
        with progress.waiting_for(f"compiling the kernel `{new[0].kernel.__name__}`"):
            if len(new) > 1:  # this fills Triton's disk cache, and leaves any error for below
                wait([build.in_background(_compiled, each, device) for each in new])
            _known_handles.update({(each, device): _handle(each, device) for each in new})
    return [_known_handles[each, device] for each in signatures]


def executable(plan: LaunchPlan, device: torch.device, kernels_of: LaunchPlan | None = None) -> Any:
    """An object whose `run(inputs)` carries out the plan, with its own kernels or another plan's.

    Compiles them, so a `KernelError` comes before anything has been launched.
    """
    module = replayer()
    if module or cold_start.is_building:
        handles = _handles((kernels_of or plan).launches, device)
        if None not in handles and module:
            return module.Plan(plan, handles, device, cuda_driver.primary_context(device.index))
        if None not in handles:
            return _ColdPlan(plan, device, handles)
    return PythonPlan(plan, device)
