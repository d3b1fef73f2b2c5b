"""A stand-in for the CUDA driver, so that csrc/replay.cpp gives real numbers with no GPU.

Its cuLaunchKernel unpacks the parameters as a GPU would, and runs the kernel in the interpreter.
"""

import contextlib
import ctypes
import threading
from unittest import mock

import torch

from fusedopt.runtime import driver, launch, native

CONTEXT, STREAM, LAUNCH_FAILED = 0xC0DE, 0x57EA, 719
_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
_POINTERS = ctypes.POINTER(ctypes.c_void_p)


def _argument(kind, address):
    if kind in _C_TYPES:
        return _C_TYPES[kind].from_address(address).value
    pointer = ctypes.c_void_p.from_address(address).value
    return torch.frombuffer((ctypes.c_char * kind.itemsize).from_address(pointer), dtype=kind)


class FakeLauncher:
    def __init__(self):
        self.signatures, self.launched, self.errors = {}, [], []
        self.thread = threading.local()
        self.status = 0
        self.callbacks = (
            ctypes.CFUNCTYPE(
                ctypes.c_int,
                ctypes.c_void_p,
                *[ctypes.c_uint] * 7,
                ctypes.c_void_p,
                _POINTERS,
                _POINTERS,
            )(self.launch_kernel),
            ctypes.CFUNCTYPE(ctypes.c_int, _POINTERS)(self.get_context),
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self.set_context),
            ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, _POINTERS)(self.get_stream),
        )

    def handle(self, signature, device):
        self.signatures[id(signature)] = signature
        passed = [at for at, kind in enumerate(signature.kinds) if isinstance(kind, tuple)]
        return id(signature), 32 * signature.warps, 0, passed

    def get_context(self, context):
        context[0] = getattr(self.thread, "context", None)
        return 0

    def set_context(self, context):
        self.thread.context = context
        return 0

    def get_stream(self, device, stream):
        stream[0] = STREAM
        return 0

    def launch_kernel(self, function, x, y, z, threads, *rest):
        try:
            signature = self.signatures[function]
            *block, _, stream, parameters, extra = rest
            assert (threads, *block) == (32 * signature.warps, 1, 1) and not extra
            assert (self.thread.context, stream) == (CONTEXT, STREAM)
            self.launched.append(signature)
            if not self.status:
                arguments = self.unpack(signature, parameters)
                signature.kernel[x, y, z](*arguments, **dict(signature.constants))
        except Exception as error:  # it cannot cross the C frames
            self.errors.append(error)
            return LAUNCH_FAILED
        return self.status

    @staticmethod
    def unpack(signature, parameters):
        arguments, position = [], 0
        for kind in signature.kinds:
            if isinstance(kind, tuple):
                value = _argument(kind[0], parameters[position])
                promised = value.data_ptr() if torch.is_tensor(value) else value
                assert kind[1] == 1 or promised % kind[1] == 0, "compiled for another alignment"
                position += 1
            arguments.append(value if isinstance(kind, tuple) else kind)
        scratch = [ctypes.c_void_p.from_address(parameters[position + i]).value for i in (0, 1)]
        assert scratch == [None, None]
        return arguments


_launcher = FakeLauncher()  # cached plans outlive a test, and hold its handles


@contextlib.contextmanager
def replaying():
    """Replay plans from C++ on CPU tensors. Gives the launcher, whose `launched` lists kernels."""
    module = native.build("replay")
    module.bind(*(ctypes.cast(f, ctypes.c_void_p).value for f in _launcher.callbacks))
    _launcher.launched, _launcher.errors, _launcher.status = [], [], 0
    with (
        mock.patch.object(launch, "replayer", lambda: module),
        mock.patch.object(launch, "_handle", _launcher.handle),
        mock.patch.object(launch, "_known_handles", {}),
        mock.patch.object(driver, "primary_context", lambda index: CONTEXT),
    ):
        yield _launcher
    if _launcher.errors:
        raise _launcher.errors[0]
