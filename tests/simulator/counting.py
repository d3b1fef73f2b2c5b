"""Counts what a call asks of the simulated GPU."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Launch:
    """A kernel, copy or fill.

    For our kernels, `bytes` is the distinct 32-byte sectors read plus those written. For an
    operator of torch's it is the size of its operands, and all on its first launch. No cache
    is modelled.
    """

    name: str
    bytes: int
    ours: bool  # compiled by Triton or NVRTC, and executed


@dataclass(frozen=True)
class Counts:
    launches: list[Launch]
    waits: int  # how often the host waited for the GPU

    @property
    def bytes(self) -> int:
        return sum(launch.bytes for launch in self.launches)


def count(function: Callable[[], object]) -> Counts:
    """The launches and waits of one call, which runs as it always does."""
    from simulated_gpu.device import library

    library.simgpu_set_counting(True)
    try:
        function()
    finally:
        log = library.simgpu_set_counting(False).decode()
    launches, waits = [], 0
    operators = [[]]  # for each that is running, the places of the launches that it made itself
    for kind, name, size in (line.split("\t") for line in log.splitlines()):
        if kind == "wait":
            waits += 1
        elif kind == "start":
            operators.append([])
        elif kind == "end":
            for order, place in enumerate(operators.pop()):
                launches[place] = replace(
                    launches[place], name=name, bytes=0 if order else int(size)
                )
        else:
            if kind == "torch":
                operators[-1].append(len(launches))
            launches.append(Launch(name, int(size), ours=kind == "kernel"))
    return Counts(launches, waits)


@contextlib.contextmanager
def large_kernels_skipped(most_blocks: int = 32) -> Iterator[None]:
    """A quick warm-up with wrong results. Small kernels still run, since some fill in tables."""
    from simulated_gpu.device import library

    library.simgpu_limit_blocks(most_blocks)
    try:
        yield
    finally:
        library.simgpu_limit_blocks(2**64 - 1)
