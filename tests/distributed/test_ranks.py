"""Two and four gloo ranks on loopback match one process. The scenarios are in ranks.py."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed import ranks

# The shim runs the CUDA kernels and the C++ walk on the ranks' CPU tensors.
BACKENDS = ["torch", "cpp", *["cuda"] * bool(importlib.util.find_spec("cuda"))]
pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return functools.cache(lambda size: run_ranks(size, tmp_path_factory.mktemp("ranks")))


def run_ranks(size, folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    script = "from tests.distributed import ranks; ranks.run({}, {}, {!r}, {})"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script.format(rank, size, str(folder), BACKENDS)],
            cwd=Path(__file__).parents[2],
            env=environment,
        )
        for rank in range(size)
    ]
    for process in processes:
        process.wait()
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("size", "scenario"), [(n, s) for n in ranks.BY_WORLD_SIZE for s in ranks.BY_WORLD_SIZE[n]]
)
def test_scenario(outcomes, size, scenario, backend):
    for rank in range(size):
        outcome = (outcomes(size) / f"{backend}-{scenario}-{rank}.txt").read_text()
        assert not outcome, outcome
