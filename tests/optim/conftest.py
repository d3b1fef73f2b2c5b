import contextlib

import pytest
import torch

import fusedopt
from fusedopt.engine import torch_backend
from fusedopt.runtime import backend as backends
from fusedopt.runtime import native
from tests import cuda_shim
from tests.optim import harness


@contextlib.contextmanager
def running_on(name):
    """Force a back end, with stand-ins for the GPU where there is none."""
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        if name == "torch-device-scalars":  # what the PyTorch back end does off the CPU
            patch.setattr(torch_backend, "HostUpdate", torch_backend.DeviceUpdate)
        if name == "cuda-python-walk":
            patch.setattr(native, "load", lambda name: None)
        name = name.split("-")[0]
        if name == "cuda" and not torch.cuda.is_available():
            pytest.importorskip("cuda.bindings")
            stack.enter_context(cuda_shim.installed())
        if name == "cpp":
            patch.setattr(harness, "DEVICE", torch.device("cpu"))
        if reason := backends.why_unusable(name):
            pytest.skip(reason)
        with fusedopt.use_backend(name):
            yield name


def _backend_fixture(*names):
    @pytest.fixture(params=names)
    def fixture(request):
        with running_on(request.param) as name:
            yield name

    return fixture


# For arithmetic: every generator of code. For the protocol: both walks and both kinds of pass.
backend = _backend_fixture("torch", "torch-device-scalars", "triton", "cuda", "cpp")
walker = _backend_fixture("torch", "cuda", "cuda-python-walk")
kernels = _backend_fixture("triton", "cuda")
