"""NVRTC and the CUDA driver: compile CUDA source, load it on a device and launch it."""

import contextlib
import ctypes
import functools
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fusedopt.runtime import cache

DEVICE_TYPE = "cuda"
# The source says where to fuse a multiply and an add, so that every code path rounds alike.
OPTIONS = b"-std=c++17", b"--fmad=false"


@dataclass(frozen=True)
class EntryPoints:
    """Addresses of C functions, so that C++ can launch kernels without a CUDA toolkit."""

    launch_kernel: int  # cuLaunchKernel
    get_context: int  # cuCtxGetCurrent
    set_context: int  # cuCtxSetCurrent


def _bindings(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


def _checked(result: tuple[Any, ...]) -> Any:
    if int(result[0]):
        raise RuntimeError(f"CUDA call failed: {result[0]!r}")
    return result[-1]


def architecture(device: torch.device) -> int:
    """The compute capability as NVRTC counts it: 90 for an H100."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def why_unusable() -> str | None:
    """The reason CUDA source cannot be compiled and run here, or None if it can."""
    if torch.version.hip or not torch.cuda.is_available():
        return "torch sees no NVIDIA GPU"
    try:
        supported = _checked(_bindings("nvrtc").nvrtcGetSupportedArchs())
        library()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC or the driver did not load ({error})"
    present = {architecture(torch.device("cuda", i)) for i in range(torch.cuda.device_count())}
    if unknown := present - set(supported):
        return f"this NVRTC cannot compile for sm_{min(unknown)}"
    return None


def compile_cuda(source: str, arch: int, output: str = "CUBIN") -> bytes:
    """Compile to a "CUBIN" or to "PTX". Needs no GPU and no toolkit."""
    nvrtc = _bindings("nvrtc")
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
    cuda = _bindings("driver")
    torch.cuda.init()
    return int(_checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(index)))))


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Make a device's context current. A new thread, such as autograd's, starts with none."""
    previous = (ctypes.c_void_p * 1)()
    context = ctypes.c_void_p(primary_context(device.index))
    _checked((library().cuCtxGetCurrent(previous),))
    _checked((library().cuCtxSetCurrent(context),))
    try:
        yield
    finally:  # also to none: torch takes the current context for the thread's current device
        library().cuCtxSetCurrent(ctypes.c_void_p(previous[0]))


@functools.cache
def _module(source: str, device: torch.device) -> Any:
    arch = architecture(device)
    key = source, arch, OPTIONS, _bindings("nvrtc").nvrtcVersion()[1:]
    cubin = cache.cached_file("kernel.cubin", key, lambda: compile_cuda(source, arch)).read_bytes()
    with on_device(device):
        return _checked(_bindings("driver").cuModuleLoadData(cubin))


def load_function(source: str, name: str, device: torch.device) -> int:
    """The handle of one kernel of `source` on a device. It stays loaded for the process's life."""
    module = _module(source, device)
    with on_device(device):
        return int(_checked(_bindings("driver").cuModuleGetFunction(module, name.encode())))


@functools.cache
def library() -> ctypes.CDLL:
    """The driver's own library."""
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def entry_points() -> EntryPoints:
    """The driver functions that the C++ modules call."""
    functions = library().cuLaunchKernel, library().cuCtxGetCurrent, library().cuCtxSetCurrent
    return EntryPoints(*(ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions))


class Launch:
    """A kernel with its arguments packed once: 8-byte integers, or arrays read at each launch."""

    def __init__(
        self,
        function: int,
        device: torch.device,
        blocks: int,
        threads: int,
        arguments: Sequence[int | np.ndarray],
    ) -> None:
        self.library, self.device, self.context = library(), device, primary_context(device.index)
        self.arguments = [np.asarray(argument, np.int64) for argument in arguments]
        self.pointers = (ctypes.c_void_p * len(arguments))(*(a.ctypes.data for a in self.arguments))
        self.shape = ctypes.c_void_p(function), blocks, 1, 1, threads, 1, 1, 0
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
            raise RuntimeError(f"a kernel launch failed: {_bindings('driver').CUresult(code)!r}")


def capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    return torch.cuda.is_current_stream_capturing()
