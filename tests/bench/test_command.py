"""The benchmark command writes its files and compares runs. No test looks at a speed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


def bench(*arguments):
    command = [sys.executable, "-m", "bench", *arguments]
    # Taken for one of this run's workers, pytest-benchmark would switch itself off.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, env=environment, text=True)


@pytest.mark.cpu_only
def test_a_users_own_shapes_give_a_table_json_plots_and_a_comparison(tmp_path):
    bench(
        "--parameters",
        "30x7,7",
        "--shape",
        "16x40",
        "-k",
        "RMSprop or your_shape",
        "--out",
        tmp_path,
    )
    results = json.loads((tmp_path / "results.json").read_text())
    case = results["cases"]["your_parameters[30x7,7-RMSprop]"]
    assert case["size"] == 217 and set(case["time_us"]) >= {"fusedopt", "torch"}
    assert any(name.startswith("your_shape") for name in results["cases"])
    assert results["machine"]["torch"] in (tmp_path / "results.md").read_text()
    assert all((tmp_path / f"{name}.png").exists() for name in ("time", "share", "speedup"))
    assert bench("--compare", tmp_path, tmp_path).count(" 1.00 |") >= len(results["cases"])
