"""Starting the simulator, and what child processes inherit. None of these imports torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import simulator

pytestmark = pytest.mark.skipif(not simulator.active(), reason="the simulated GPU is not in use")
ROOT = Path(__file__).parents[2]
INHERITED = "SIMGPU_LIBRARY", "SIMGPU_DEVICES", "CUDA_VISIBLE_DEVICES", "PYTHONPATH"
FRESH = {name: value for name, value in os.environ.items() if name not in INHERITED}
DEVICE_COUNT = "from cuda.bindings import driver; print(driver.cuDeviceGetCount()[1])"


def python(*arguments, environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "devices"),
    [({}, 2), ({"SIMGPU_DEVICES": "3"}, 3), ({"CUDA_VISIBLE_DEVICES": "1,7,0"}, 1)],
)
def test_the_command_gives_a_program_its_devices(variables, devices):
    command = "-m", "tests.simulator", sys.executable, "-c", DEVICE_COUNT
    assert python(*command, environment=FRESH | variables).stdout == f"{devices}\n"


def test_a_child_with_no_visible_device_loads_nothing():
    code = "import cuda.bindings; print('libcuda.so' in open('/proc/self/maps').read())"
    assert python("-c", code, environment=os.environ).stdout == "True\n"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert python("-c", code, environment=hidden).stdout == "False\n"


def test_an_unknown_card_is_refused():
    result = python("-c", DEVICE_COUNT, environment=os.environ | {"SIMGPU_ARCH": "91"})
    assert "SIMGPU_ARCH must be one of" in result.stderr


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CXX": "no-such-compiler"}, "no-such-compiler"),
        ({"CXX": "c++ --no-such-option"}, "no-such-option"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
    ],
)
def test_a_failed_start_gives_its_reason_and_changes_nothing(variables, reason):
    code = """import os, sys
from tests import simulator
before = dict(os.environ), list(sys.path), list(sys.meta_path)
print(simulator.start())
assert before == (dict(os.environ), sys.path, sys.meta_path) and not simulator.active()"""
    result = python("-c", code, environment=FRESH | variables)
    assert reason in result.stdout and result.returncode == 0
