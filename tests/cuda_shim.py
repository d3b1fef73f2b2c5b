"""A CUDA driver for machines with no GPU: the real kernels run through csrc/cpu_shim.cuh."""

import contextlib
import ctypes
import functools
import re
import threading

import numpy as np
import pytest

from fusedopt.runtime import backend, driver, native
from fusedopt.runtime.native import CSRC

CONTEXT = 0xC0FFEE
FLAGS = [
    "-O0",
    "-fsanitize=alignment,shift",
    "-fsanitize-undefined-trap-on-error",
]
_Pointer = ctypes.c_void_p
_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_uint, _Pointer)


@functools.cache
def _library(source):
    kernels = re.findall(r"__launch_bounds__\(THREADS\)\s+(\w+)\(", source)
    text = (CSRC / "cpu_shim.cuh").read_text() + source
    text += "".join(f"\nSHIM_KERNEL({name})" for name in kernels)

    return native.cpu_library(text, FLAGS)


def _load_function(source, name, device):
    return ctypes.cast(getattr(_library(source), f"launch_{name}"), _Pointer).value


class Driver:
    """The three functions of libcuda that a launch uses, called through the C interface."""

    def __init__(self):
        self.thread, self.graph, self.launches = threading.local(), None, 0
        self.thread.context = CONTEXT  # other threads start with none
        launch = ctypes.CFUNCTYPE(ctypes.c_int, _Pointer, *[ctypes.c_uint] * 7, *[_Pointer] * 3)
        self.cuLaunchKernel = launch(self._launch)

    def cuCtxGetCurrent(self, out):
        out[0] = getattr(self.thread, "context", None)
        return 0

    def cuCtxSetCurrent(self, context):
        self.thread.context = context.value
        return 0

    def _launch(self, function, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, pointers, _):
        if getattr(self.thread, "context", None) != CONTEXT:
            return 201  # CUDA_ERROR_INVALID_CONTEXT
        if blocks == 0:
            return 1  # CUDA_ERROR_INVALID_VALUE
        self.launches += 1
        if self.graph is None:
            _Kernel(function)(blocks, threads, pointers)
        return 0

    @contextlib.contextmanager
    def capture(self):
        """Record launches with copies of their arguments, as a CUDA graph does. Yields a replay."""
        graph = self.graph = []
        plain = driver.Launch._launch

        def record(launch, stream):
            frozen = [np.array(argument) for argument in launch.arguments]
            graph.append((launch.shape, frozen))
            plain(launch, stream)

        def replay():
            for (function, blocks, _, _, threads, *_), frozen in graph:
                pointers = (_Pointer * len(frozen))(*(array.ctypes.data for array in frozen))
                _Kernel(function.value)(blocks, threads, pointers)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(driver.Launch, "_launch", record)
            try:
                yield replay
            finally:
                self.graph = None


@contextlib.contextmanager
def installed():
    """Make the `cuda` back end serve CPU tensors."""
    fake = Driver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "DEVICE_TYPE", "cpu")
        patch.setattr(driver, "why_unusable", lambda: None)
        patch.setattr(driver, "library", lambda: fake)
        patch.setattr(driver, "primary_context", lambda index: CONTEXT)
        patch.setattr(driver, "load_function", _load_function)
        patch.setattr(driver, "capturing", lambda: fake.graph is not None)
        backend.why_unusable.cache_clear()
        try:
            yield fake
        finally:
            backend.why_unusable.cache_clear()
