"""Clocks for the benchmarks. Times are in microseconds."""

import functools
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
Work = Callable[[], object]


def clock() -> float:
    """Seconds, read once the device has finished all that was queued."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def wall_us(work: Work, calls: int) -> float:
    """Time per call of back-to-back calls: the larger of host and device time."""
    start = clock()
    for _ in range(calls):
        work()
    return (clock() - start) / calls * 1e6


def calls_per_round(work: Work, round_us: float = 20_000) -> int:
    """Warm `work` up, and choose how many calls fill one timed round."""
    wall_us(work, 2)
    return max(1, min(300, int(round_us / wall_us(work, 1))))


def kernel_us(work: Work, calls: int = 3) -> float:
    """Summed GPU time of one call's kernels and copies."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        wall_us(work, calls)
    return sum(event.self_device_time_total for event in trace.key_averages()) / calls


@functools.cache
def copy_bytes_per_us() -> float:
    """The memory limit: a copy far larger than any cache, counting bytes read and written."""
    source = torch.ones(2**29 if ON_GPU else 2**26, device=DEVICE)
    copy = functools.partial(torch.ones_like(source).copy_, source)
    return 2 * source.nbytes / min(wall_us(copy, 3) for _ in range(5))
