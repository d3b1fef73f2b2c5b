"""Fixtures that choose an optimizer's back end, and with it `harness.DEVICE`."""

import contextlib

import pytest
import torch

import fusedopt
from fusedopt.engine.backends.eager import backend as eager_backend
from fusedopt.runtime import backend as backends
from fusedopt.runtime import build
from tests.optim import harness

ON_THE_CPU = "torch", "torch-device-scalars", "cpp"


@contextlib.contextmanager
def running_on(name):
    """Force a back end. What follows a hyphen in its name chooses a variant."""
    with pytest.MonkeyPatch.context() as patch:
        if name in ON_THE_CPU:
            patch.setattr(harness, "DEVICE", torch.device("cpu"))
        elif torch.cuda.is_available():
            patch.setattr(harness, "DEVICE", torch.device("cuda", 0))
        elif name != "triton":  # which has an interpreter
            pytest.skip("needs a GPU or the simulator")
        if name == "torch-device-scalars":  # what the PyTorch back end does under capturable=True
            patch.setattr(eager_backend, "HostUpdate", eager_backend.DeviceUpdate)
        if name == "cuda-python-walk":
            patch.setattr(build, "load", lambda name: None)
        name = name.split("-")[0]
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
gpu_backend = _backend_fixture("torch-gpu", "triton", "cuda")


def pytest_generate_tests(metafunc):
    """A test that names no back end runs under each device's defaults."""
    chosen = {"backend", "walker", "kernels", "gpu_backend"} & set(metafunc.fixturenames)
    if not chosen and not metafunc.definition.get_closest_marker("gpu"):
        devices = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
        if metafunc.definition.get_closest_marker("cpu_only"):
            del devices[1]
        metafunc.parametrize("default_device", devices, indirect=True)


@pytest.fixture(autouse=True)
def default_device(request, monkeypatch):
    if hasattr(request, "param"):
        monkeypatch.setattr(harness, "DEVICE", torch.device(request.param))
