"""Which back end runs a tensor: chosen from its device, unless the user forces one."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator

import torch

from fusedopt.runtime import build, cuda_driver
from fusedopt.runtime.compat import triton_compiler

BACKENDS = ("cuda", "triton", "cpp", "torch")  # in order of preference

# Process-wide, not per thread: checkpoint recomputation runs on autograd's threads.
_forced: str | None = os.environ.get("FUSEDOPT_BACKEND") or None


def forced_backend() -> str | None:
    """The back end named by `use_backend` or FUSEDOPT_BACKEND, if any."""
    return _forced


@functools.cache
def interpreting() -> bool:
    """Whether Triton runs its kernels on the CPU, as TRITON_INTERPRET=1 asks."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "y", "yes")


@functools.cache
def why_unusable(name: str) -> str | None:
    """The reason this machine cannot run a back end, or None if it can."""
    if name not in BACKENDS:
        raise ValueError(f"unknown fusedopt back end {name!r}: choose from {', '.join(BACKENDS)}")
    if name == "cuda":
        return cuda_driver.why_unusable()
    if name == "cpp":
        return build.why_no_cpu_library()
    if name == "triton":
        try:
            importlib.import_module("triton")
        except ImportError:
            return "Triton is not installed"
        if interpreting():
            return None
        if not torch.cuda.is_available():
            return "torch sees no GPU, and TRITON_INTERPRET=1 is not set"
        return triton_compiler.why_driver_fails()
    return None


def serves(name: str, device: torch.device) -> bool:
    """Whether a back end can run tensors on this device."""
    if name == "torch":
        return True
    if name == "cpp" or why_unusable(name):  # for "cpp", see `optimizer_backend_for`
        return False
    if name == "cuda":
        return device.type == "cuda"
    return device.type == ("cpu" if interpreting() else "cuda")


def require(name: str) -> None:
    """Raise unless this machine can run the back end."""
    if reason := why_unusable(name):
        raise RuntimeError(f"fusedopt's {name} back end cannot run on this machine: {reason}")


def backend_for(device: torch.device) -> str:
    """The back end for tensors on this device."""
    if _forced:
        require(_forced)
        return _forced if serves(_forced, device) else "torch"
    if device.type != "cuda":
        return "torch"
    return next(name for name in BACKENDS if serves(name, device))


def optimizer_backend_for(device: torch.device, wants_one_pass: bool) -> str:
    """As `backend_for`, but optimizers also have compiled loops for the CPU."""
    name = backend_for(device)
    if device.type == "cpu" and (_forced == "cpp" or (wants_one_pass and not _forced)):
        if not why_unusable("cpp"):
            return "cpp"
        build.warn_once()
    return name


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Force a back end inside a ``with`` block, for every tensor that it can serve.

    It holds in all threads. Other tensors run on PyTorch's operators. The environment variable
    ``FUSEDOPT_BACKEND`` does the same for a whole process.

    Args:
        name: ``"cuda"``, ``"triton"``, ``"cpp"`` or ``"torch"``.

    Raises:
        ValueError: If there is no such back end.
        RuntimeError: If this machine cannot run it.

    Example:
        >>> import torch, fusedopt
        >>> optimizer = fusedopt.AdamW(torch.nn.Linear(4, 2), fused=True)
        >>> with fusedopt.use_backend("torch"):
        ...     print(optimizer.explain()[0].reason)
        forced
    """
    global _forced
    require(name)
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous
