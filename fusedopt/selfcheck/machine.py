"""What this machine has, which slower ways fusedopt takes on it, and how long a step takes."""

import importlib.metadata
import platform
import timeit
from collections.abc import Iterator
from typing import Any

import torch

import fusedopt
from fusedopt.runtime import backend, build, cache, fallback
from fusedopt.runtime.replay import execute
from fusedopt.selfcheck.compare import CPU, layer_backend

TIMED_SHAPES = [(512, 512), (512,)] * 32


def versions() -> str:
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    parts = [f"fusedopt {fusedopt.__version__}", f"Python {platform.python_version()}"]
    parts += [f"torch {torch.__version__}"]
    parts += [f"{n} {installed[n]}" for n in ("triton", "cuda-bindings") if n in installed]
    return f"{', '.join(parts)}\nCompiled kernels are kept in {cache.cache_dir()}"


def devices() -> dict[str, torch.device]:
    """The first GPU of each model by its name, or else the one device that torch would use."""
    gpus: dict[str, torch.device] = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpus.setdefault(torch.cuda.get_device_name(index), torch.device("cuda", index))
    other = torch.accelerator.current_accelerator(check_available=True) or CPU
    return gpus or {other.type.upper(): other}


def is_simulated(name: str) -> bool:
    return name.startswith("Simulated")


def _why_not_built(name: str) -> str | None:
    try:
        build.host_module(name)
    except (build.BuildError, ImportError, OSError):
        return f"csrc/host/{name}.cpp did not build; `python -m fusedopt build` shows why"
    return None


def fallbacks(device: torch.device) -> Iterator[str]:
    """Each slower way that this device's work has taken, with the reason."""
    if forced := backend.forced_backend():
        yield f"FUSEDOPT_BACKEND forces the {forced} back end"
    if device.type == "cuda":
        if reason := backend.why_unusable("cuda"):
            yield f"optimizers run on the {backend.backend_for(device)} back end: {reason}"
        if not backend.serves("triton", device):
            reason = backend.why_unusable("triton") or "TRITON_INTERPRET=1 is set"
            yield f"layers run on PyTorch's operators: {reason}"
        elif layer_backend(device) == "triton" and execute.await_replayer() is None:
            reason = _why_not_built("replay") or "the C++ launch replay cannot use this driver"
            yield f"layer kernels are launched from Python: {reason}"
    elif reason := backend.why_unusable("cpp"):
        yield f"fused=True, narrow storage and norms in rules run on PyTorch's operators: {reason}"
    if reason := _why_not_built("walk"):
        yield f"a step checks its parameters in Python: {reason}"
    for what, reason in fallback.REASONS.items():
        yield f"fusedopt cannot use {what}: {reason}"


def _step_microseconds(cls: Any, device: torch.device, **options: Any) -> float:
    weights = [torch.randn(shape, device=device) for shape in TIMED_SHAPES]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    step = cls(weights, **options).step

    def ten_steps() -> None:
        for _ in range(10):
            step()
        torch.get_device_module(device).synchronize()

    return min(timeit.repeat(ten_steps, number=1, repeat=3)) / 10 * 1e6


def step_times(device: torch.device) -> str:
    ours = _step_microseconds(fusedopt.AdamW, device, fused=True)
    fused = _step_microseconds(torch.optim.AdamW, device, fused=True)
    default = _step_microseconds(torch.optim.AdamW, device)
    return (
        f"An AdamW step over {len(TIMED_SHAPES)} fp32 tensors, with fused=True: {ours:,.0f} us, "
        f"and torch's {fused:,.0f} us. torch's default: {default:,.0f} us."
    )
