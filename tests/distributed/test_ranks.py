"""Two and four ranks on loopback match one process. The scenarios are in the files beside this."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.distributed import matrices, ranks, sums  # noqa: F401

BACKENDS = ["torch", "cpp", "cuda"]
CASES = [
    pytest.param(size, name, backend, marks=[pytest.mark.gpu] * (backend == "cuda"))
    for size in ranks.SCENARIOS
    for backend in BACKENDS
    for name in ranks.scenarios(size, backend)
]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """The folder where the ranks have left their outcomes on the selected back ends."""
    selected = {
        item.callspec.params["backend"]
        for item in request.session.items
        if item.path == request.path
    }
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.distributed.launch", folder, *sorted(selected)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    return folder


@pytest.mark.every_case  # the ranks run them all anyway
@pytest.mark.parametrize(("size", "scenario", "backend"), CASES)
def test_scenario(outcomes, size, scenario, backend):
    if reason := ranks.why_not(backend, size):
        pytest.skip(reason)
    for rank in range(size):
        outcome = (outcomes / f"{size}/{backend}-{scenario}-{rank}.txt").read_text()
        assert not outcome, outcome
