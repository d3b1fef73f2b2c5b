"""Two gloo ranks on loopback match one process. The scenarios are in ranks.py."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed import ranks

# The shim runs the CUDA kernels and the C++ walk on the ranks' CPU tensors.
BACKENDS = ["torch", "cpp", *["cuda"] * bool(importlib.util.find_spec("cuda"))]
pytestmark = pytest.mark.xdist_group("two ranks")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    script = "from tests.distributed import ranks; ranks.run({}, {!r}, {})"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script.format(rank, str(folder), BACKENDS)],
            cwd=Path(__file__).parents[2],
            env=environment,
        )
        for rank in range(2)
    ]
    for process in processes:
        process.wait()
    return folder


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("scenario", ranks.SCENARIOS)
def test_scenario(outcomes, scenario, backend):
    for rank in range(2):
        outcome = (outcomes / f"{backend}-{scenario}-{rank}.txt").read_text()
        assert not outcome, outcome
