"""One benchmark case: fusedopt and its peers, timed in turns because host speed drifts."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from bench import timing
from bench.timing import Work
from fusedopt.runtime.backend import forced_backend

OURS = "fusedopt"
GPU, FULL = pytest.mark.gpu, pytest.mark.full


@dataclass
class Case:
    """What to time. The caller checks that the contenders agree before it builds one."""

    feature: str  # cases of one feature share a plot
    size: int  # elements or parameters: the plot's x axis
    ours: Work
    peers: Mapping[str, Work]
    traffic: int | None = None  # the fewest bytes that one call must move
    speedup_targets: Mapping[str, float] = field(default_factory=dict)  # by peer
    share_target: float | None = None  # of the copy rate
    by_kernel_time: bool = False  # on a GPU, judge by kernel time and not by wall time
    repeats: int = 1  # how many layers or steps one call holds; times are per repeat
    notes: Mapping[str, float] = field(default_factory=dict)  # other figures, such as memory


Race = Callable[[Case], None]  # the `race` fixture


def race(benchmark: BenchmarkFixture, case: Case, rounds: int) -> None:
    """Time the case, and leave the figures in pytest-benchmark's record."""
    calls = {name: timing.calls_per_round(work) for name, work in case.peers.items()}
    samples: dict[str, list[float]] = {name: [] for name in case.peers}

    def peers_take_a_turn() -> None:
        for name, work in case.peers.items():
            samples[name].append(timing.wall_us(work, calls[name]))

    benchmark.group = case.feature
    iterations = timing.calls_per_round(case.ours)
    benchmark.pedantic(case.ours, teardown=peers_take_a_turn, rounds=rounds, iterations=iterations)
    samples[OURS] = [benchmark.stats["median"] * 1e6]
    wall = {name: statistics.median(times) / case.repeats for name, times in samples.items()}
    contenders = {OURS: case.ours, **case.peers} if timing.ON_GPU else {}
    kernel = {name: timing.kernel_us(work) / case.repeats for name, work in contenders.items()}
    judged = kernel if kernel and case.by_kernel_time else wall
    floor = case.traffic / case.repeats / timing.copy_bytes_per_us() if case.traffic else None
    benchmark.extra_info.update(
        feature=case.feature,
        label=f"{OURS}, {forced_backend()}" if forced_backend() else OURS,
        size=case.size,
        wall_us=wall,
        kernel_us=kernel,
        time_us=judged,
        share={name: floor / time for name, time in judged.items()} if floor else {},
        speedup={name: judged[name] / judged[OURS] for name in case.peers},
        speedup_targets={k: v for k, v in case.speedup_targets.items() if k in case.peers},
        share_target=case.share_target,
        notes=dict(case.notes),
    )
