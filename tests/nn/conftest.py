"""Fixtures that choose how the layers run."""

import contextlib
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.runtime.replay import execute


@contextlib.contextmanager
def _running(path):
    if path == "torch":
        with fusedopt.use_backend("torch"):
            yield
        return
    pytest.importorskip("triton")
    replayer = execute.replayer if path == "replay" else lambda: None
    with fusedopt.use_backend("triton"), mock.patch.object(execute, "replayer", replayer):
        yield


@pytest.fixture
def kernels():
    """The kernels, however small the tensor."""
    with _running("replay"):
        yield


@pytest.fixture(params=[pytest.param("replay", marks=pytest.mark.gpu), "python"])
def launcher(request):
    """The kernels, from the C++ module and then through Triton's public launcher."""
    with _running(request.param):
        yield request.param


@pytest.fixture(params=["replay", "torch"])
def backend(request):
    """The kernels, and then the PyTorch references on a CPU."""
    with _running(request.param):
        yield request.param


@pytest.fixture
def device(request, device):
    references = "backend" in request.fixturenames and request.getfixturevalue("backend") == "torch"
    return torch.device("cpu") if references else device


@pytest.fixture
def bounds_checked(kernels, own_allocations):
    """The kernels, with every access checked against its own tensor."""
