"""The layers' fixtures, and a record of which fused operators ran."""

from collections import Counter
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.fusion.deferral import recording
from fusedopt.fusion.deferral.programs import building
from fusedopt.fusion.patterns.runs import label_of
from fusedopt.integrations import transformers_losses
from fusedopt.nn.core.operator import Operator
from fusedopt.runtime import build
from fusedopt.runtime.replay import execute
from tests.nn.conftest import backend, device, kernels, launcher  # noqa: F401


@pytest.fixture(autouse=True)
def full_precision_convolutions():
    """TF32 would turn one rounding of difference into a thousand."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.fixture(autouse=True)
def tape_language(request, monkeypatch):
    """The tape has its part in C++, whatever ran before, unless a test asks for "Python"."""
    in_python = getattr(request, "param", None) == "Python"
    monkeypatch.setattr(execute, "loaded", None if in_python else build.host_module("replay"))


@pytest.fixture
def launched(monkeypatch):
    """Counts, by name, the calls of fused operators."""
    counts, call = Counter(), Operator.__call__

    def counting(self, *arguments):
        counts[self.name] += 1
        return call(self, *arguments)

    # The first `fuse` in a process tries the losses out, which is no part of any model's step.
    uncounted = mock.patch.object(Operator, "__call__", call)(transformers_losses._adopt)
    monkeypatch.setattr(Operator, "__call__", counting)
    monkeypatch.setattr(transformers_losses, "_adopt", uncounted)
    return counts


@pytest.fixture
def planned(monkeypatch):
    """The labels of the kernels in each new program, in their order."""
    labels, add = [], building._Builder._kernel

    def noting(self, group):
        labels.append(label_of(group))
        add(self, group)

    monkeypatch.setattr(recording, "_ROOTS", {})
    monkeypatch.setattr(building._Builder, "_kernel", noting)
    return labels


@pytest.fixture
def programs(monkeypatch):
    """The programs that have run, in their order."""
    ran, run = [], building.Program.run

    def noting(self, values):
        ran.extend([self] if self.calls else [])
        return run(self, values)

    monkeypatch.setattr(recording, "_ROOTS", {})
    monkeypatch.setattr(building.Program, "run", noting)
    return ran


@pytest.fixture
def references():
    """Rewritten code with PyTorch's operators behind it: the quick way to test the rewriting."""
    with fusedopt.use_backend("torch"):
        yield
