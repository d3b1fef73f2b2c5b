"""The `race` fixture and the closing report."""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

import fusedopt
from bench import published, report, timing
from bench import race as racing
from tests import simulator

RECORDS = pytest.StashKey[dict[str, dict]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--full", action="store_true", help="run the cases marked `full` too")
    parser.addoption("--published", action="store_true", help="only the benchmarks page's cases")
    parser.addoption("--out", type=Path, help="a folder for the table, JSON and plots")
    for name in ("--parameters", "--shape"):
        parser.addoption(name, action="append", default=[], help="see `python -m bench -h`")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name in ("parameters", "shape"):
        if f"your_{name}" in metafunc.fixturenames:
            metafunc.parametrize(f"your_{name}", metafunc.config.getoption(name))


def pytest_configure(config: pytest.Config) -> None:
    if simulator.active():
        raise pytest.UsageError(
            "A simulated GPU's times mean nothing. Use `python -m bench --counts`."
        )
    config.stash[RECORDS] = {}
    if timing.ON_GPU:  # unpinned, host times drift by 2x
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])


def _name(item: pytest.Item) -> str:
    return item.name.removeprefix("test_")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Leave out what this run cannot or should not time."""
    left_out = {"skip": True, "gpu": not timing.ON_GPU, "full": not config.getoption("--full")}
    items[:] = [i for i in items if not any(left_out.get(m.name) for m in i.iter_markers())]
    if config.getoption("--published"):
        items[:] = [item for item in items if _name(item) in published.CASES]
        if missing := published.CASES - set(map(_name, items)):
            raise pytest.UsageError(f"These published cases do not exist: {sorted(missing)}")
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=timing.clock))


@pytest.fixture
def race(benchmark: BenchmarkFixture, request: pytest.FixtureRequest) -> Iterator[racing.Race]:
    """Call it once with a `Case`."""

    def run(case: racing.Case) -> None:
        racing.race(benchmark, case, rounds=15 if request.config.getoption("--full") else 7)
        request.config.stash[RECORDS][_name(request.node)] = benchmark.extra_info

    torch.manual_seed(0)
    yield run
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(params=["cuda", "triton"] if timing.ON_GPU else ["default", "cpp"])
def backend(request: pytest.FixtureRequest) -> Iterator[None]:
    """Each optimizer back end. On a CPU, `cpp` is what `fused=True` selects."""
    default = request.param == "default"
    with contextlib.nullcontext() if default else fusedopt.use_backend(request.param):
        yield


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    records, folder = config.stash[RECORDS], config.getoption("--out")
    terminalreporter.write_line(report.table(records))
    if records and folder:
        report.write(records, folder)
        terminalreporter.write_line(f"The table, JSON and plots are in {folder}")
