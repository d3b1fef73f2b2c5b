"""Fixtures that choose how the layers run."""

import contextlib
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.runtime import launch
from tests.runtime import fake_launcher


@contextlib.contextmanager
def _running(path):
    if path == "torch":
        with fusedopt.use_backend("torch"):
            yield
        return
    pytest.importorskip("triton")
    if path == "python":
        launching = mock.patch.object(launch, "replayer", lambda: None)
    else:
        on_gpu = torch.cuda.is_available()
        launching = contextlib.nullcontext() if on_gpu else fake_launcher.replaying()
    with fusedopt.use_backend("triton"), launching:
        yield


@pytest.fixture
def kernels():
    """The kernels, however small the tensor, replayed from C++ as they are on a GPU."""
    with _running("replay"):
        yield


@pytest.fixture(params=["replay", "python"])
def launcher(request):
    """The kernels, with the C++ module and then without it."""
    with _running(request.param):
        yield request.param


@pytest.fixture(params=["replay", "torch"])
def backend(request):
    """The kernels, and then the PyTorch references."""
    with _running(request.param):
        yield request.param
