"""The CUDA driver, through ctypes: load kernels and launch them. Only compiling needs NVRTC."""

import atexit
import contextlib
import ctypes
import functools
import importlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fusedopt.runtime import cache, progress

# The source says where to fuse a multiply and an add, so that every code path rounds alike.
OPTIONS = b"-std=c++17", b"--fmad=false"
# From cuda.h. A kernel must ask for more dynamic shared memory than the default.
_MAX_DYNAMIC_SHARED_BYTES, _PREFER_SHARED, _DEFAULT_SHARED_BYTES = 8, 1, 48 * 1024
_Handle = ctypes.c_void_p


@dataclass(frozen=True)
class EntryPoints:
    """Addresses of C functions, so that C++ can launch kernels without a CUDA toolkit."""

    launch_kernel: int  # cuLaunchKernel
    get_context: int  # cuCtxGetCurrent
    set_context: int  # cuCtxSetCurrent


def _nvrtc() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"NVRTC failed: {result[0]!r}")
    return result[-1]


def _failure(call: str, status: int) -> RuntimeError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(status, ctypes.byref(text))
    return RuntimeError(f"{call} failed with CUDA error {status}: {(text.value or b'').decode()}")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise _failure(name, status)


def _made_by(name: str, *arguments: object) -> int:
    """The handle that a driver function writes to its first argument."""
    handle = _Handle()
    _call(name, ctypes.byref(handle), *arguments)
    return handle.value or 0


def architecture(device: torch.device) -> int:
    """The compute capability as NVRTC counts it: 90 for an H100."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def why_unusable() -> str | None:
    """The reason CUDA source cannot be compiled and run here, or None if it can."""
    if torch.version.hip or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    try:
        supported = _checked(_nvrtc().nvrtcGetSupportedArchs())
        library()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC or the driver did not load ({error})"
    present = {architecture(torch.device("cuda", i)) for i in range(torch.cuda.device_count())}
    if unknown := present - set(supported):
        return f"this NVRTC cannot compile for sm_{min(unknown)}"
    return None


def compile_cuda(source: str, arch: int, output: str = "CUBIN") -> bytes:
    """Compile to a "CUBIN" or to "PTX". Needs no GPU and no toolkit."""
    nvrtc = _nvrtc()
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"fusedopt.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        buffer = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    try:
        options = [*OPTIONS, f"-arch=sm_{arch}".encode()]
        if int(nvrtc.nvrtcCompileProgram(program, len(options), options)[0]):
            raise RuntimeError(f"NVRTC rejected a fusedopt kernel:\n{fetch('ProgramLog').decode()}")
        return fetch(output)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def primary_context(index: int) -> int:
    """The handle of the context in which torch works on a device."""
    torch.cuda.init()
    return _made_by("cuDevicePrimaryCtxRetain", _made_by("cuDeviceGet", index))


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make a device's context current. A new thread, such as autograd's, starts with none."""
    context, previous = primary_context(device.index), _made_by("cuCtxGetCurrent")
    _call("cuCtxSetCurrent", _Handle(context))
    try:
        yield
    finally:  # also to none: torch takes the current context for the thread's current device
        library().cuCtxSetCurrent(_Handle(previous))


@cache.once
def _module(cubin: bytes, device: torch.device) -> int:
    return _made_by("cuModuleLoadData", cubin)


def load_cubin(cubin: bytes, name: str, device: torch.device, shared_bytes: int = 0) -> int:
    """The handle of one kernel on a device. It is never unloaded: a graph may still launch it."""
    with on_device(device):
        function = _made_by("cuModuleGetFunction", _Handle(_module(cubin, device)), name.encode())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            _call("cuFuncSetCacheConfig", _Handle(function), _PREFER_SHARED)
            _call("cuFuncSetAttribute", _Handle(function), _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function


@cache.once
def _cubin(source: str, arch: int) -> bytes:
    key = source, arch, OPTIONS, _nvrtc().nvrtcVersion()[1:]
    with progress.waiting_for("compiling an optimizer's kernel"):
        path = cache.cached_file("kernel.cubin", key, lambda: compile_cuda(source, arch))
    return path.read_bytes()


@functools.cache
def load_function(source: str, name: str, device: torch.device) -> int:
    """The handle of one kernel of CUDA `source` on a device."""
    return load_cubin(_cubin(source, architecture(device)), name, device)


@functools.cache
def library() -> ctypes.CDLL:
    """The driver's own library."""
    # After a backward pass, autograd's thread needs the GIL to free a few objects, and torch aborts
    # if Python has begun to exit by then. A fused step is often too short to let that thread in.
    atexit.register(time.sleep, 0.02)
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def entry_points() -> EntryPoints:
    """The driver functions that the C++ modules call."""
    functions = library().cuLaunchKernel, library().cuCtxGetCurrent, library().cuCtxSetCurrent
    return EntryPoints(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))


class PackedLaunch:
    """A kernel with its arguments packed once: 8-byte integers, or arrays read at each launch."""

    def __init__(
        self,
        function: int,
        device: torch.device,
        blocks: int | tuple[int, ...],
        threads: int,
        arguments: Sequence[int | np.ndarray],
        shared_bytes: int = 0,
    ) -> None:
        self.library, self.device, self.context = library(), device, primary_context(device.index)
        self.arguments = [np.asarray(argument, np.int64) for argument in arguments]
        self.pointers = (ctypes.c_void_p * len(arguments))(*(a.ctypes.data for a in self.arguments))
        grid = (blocks, 1, 1) if isinstance(blocks, int) else blocks
        self.shape = ctypes.c_void_p(function), *grid, threads, 1, 1, shared_bytes
        self.current = (ctypes.c_void_p * 1)()

    def __call__(self, stream: int) -> None:
        self.library.cuCtxGetCurrent(self.current)
        if self.current[0] == self.context:
            self._launch(stream)
        else:
            with on_device(self.device):
                self._launch(stream)

    def _launch(self, stream: int) -> None:
        code = self.library.cuLaunchKernel(
            *self.shape, ctypes.c_void_p(stream), self.pointers, None
        )
        if code:
            raise _failure("cuLaunchKernel", code)


def capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    return torch.cuda.is_current_stream_capturing()
