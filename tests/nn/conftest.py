"""Fixtures that choose how the layers run."""

import contextlib
from unittest import mock

import numpy as np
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


@pytest.fixture
def bounds_checked(device):
    """The interpreter checks each address against the extents of the launch's tensors."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, extents, plain_launch = interpreter.InterpreterBuilder, [], launch.PythonPlan._launch

    def noting_extents(plan, signature, grid, values):
        tensors = [value for value in values if torch.is_tensor(value)]
        extents[:] = [(t.data_ptr(), t[(-1,) * t.dim()].data_ptr()) for t in tensors]
        plain_launch(plan, signature, grid, values)

    def checked(name, mask_position):
        def access(*arguments, plain=getattr(builder, name), **options):  # noqa: B008
            pointers = arguments[1].data
            used = pointers[
                np.broadcast_to(arguments[mask_position].data, pointers.shape).astype(bool)
            ]
            assert np.any([(used >= low) & (used <= high) for low, high in extents], 0).all()
            return plain(*arguments, **options)

        return mock.patch.object(builder, name, access)

    with (
        fusedopt.use_backend("triton"),
        mock.patch.object(
            launch, "replayer", launch.replayer if device.type == "cuda" else lambda: None
        ),
        mock.patch.object(launch.PythonPlan, "_launch", noting_extents),
        checked("create_masked_load", 2),
        checked("create_masked_store", 3),
    ):
        yield
