"""Compiles and loads a plan's kernels, for fusedopt's launchers or for Triton's own."""

import threading
from collections.abc import Sequence
from concurrent.futures import wait
from typing import Any

import torch

from fusedopt.runtime import backend, build, cache, cuda_driver, fallback, progress
from fusedopt.runtime.compat import triton_compiler
from fusedopt.runtime.compat.triton_compiler import (
    KernelSignature,
    Variable,
    flattened,
    map_members,
)
from fusedopt.runtime.replay.plan import VECTOR_BYTES, KernelLaunch

HANDLES: dict[tuple[KernelSignature, torch.device], Any] = {}
_loading = threading.Lock()


class KernelError(RuntimeError):
    """Triton cannot compile or load a kernel for this GPU."""


def _compiled(signature: KernelSignature, device: torch.device) -> Any:
    with torch.cuda.device(device):
        return triton_compiler.compile_kernel(signature)


def _load(signature: KernelSignature, device: torch.device) -> tuple[Any, ...] | None:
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


def handles_for(launches: Sequence[KernelLaunch], device: torch.device) -> list[Any]:
    """What `_load` gives for each launch. Kernels that are new compile side by side."""
    keys = [(launch.signature, device) for launch in launches]
    if any(key not in HANDLES for key in keys):
        with _loading:
            new = [key for key in dict.fromkeys(keys) if key not in HANDLES]
            names = dict.fromkeys(f"`{signature.kernel.__name__}`" for signature, _ in new)
            with progress.waiting_for(f"compiling {' and '.join(names)} for the GPU"):
                if len(new) > 1:  # this fills Triton's disk cache, and leaves any error for below
                    wait([build.in_background(_compiled, *key) for key in new])
                HANDLES.update({key: _load(*key) for key in new})
    return [HANDLES[key] for key in keys]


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
def keywords_for(signature: KernelSignature, device: torch.device) -> dict[str, Any] | KernelError:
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
