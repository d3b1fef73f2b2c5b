"""Runs the kernels on a GPU, or else on the simulated one, or else in Triton's interpreter."""

import os

import pytest
from hypothesis import HealthCheck, settings

from tests import simulator

WHY_NO_GPU = simulator.start()

import torch  # noqa: E402  (the simulator must stand in for the driver before torch loads)

from fusedopt.runtime import build, cold_start  # noqa: E402

if WHY_NO_GPU and os.environ.get("CI"):
    raise pytest.UsageError(f"CI must run the GPU tests, but {WHY_NO_GPU}")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this as it defines each kernel
torch.set_num_threads(1)
# Otherwise the launcher and the walk that a test gets would depend on what is in the cache.
cold_start.ended.update(build.module_names())

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    if torch.cuda.is_available():
        cards = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
        where = f"The GPU tests ran on {cards}, with torch {torch.__version__}."
    else:
        where = f"THE GPU TESTS DID NOT RUN: {WHY_NO_GPU or 'torch sees no GPU'}"
    terminalreporter.write_line(where, bold=True)


def pytest_runtest_setup(item):
    limit = item.get_closest_marker("real_gpu")
    if (limit or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a GPU or the simulator")
    if limit and simulator.active():
        pytest.skip(f"needs a real GPU: {limit.args[0]}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_fault_is_left_behind():
    """A kernel's fault shows at the next wait, which would otherwise be in another test."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@pytest.fixture(scope="session")
def device():
    """Where the kernels run."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def own_allocations():
    """Each new tensor gets its own allocation, which the simulator checks accesses against."""
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.caching_allocator_enable(False)
    yield
    torch.cuda.caching_allocator_enable(not os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"))
