"""Counts what a call asks of the simulated GPU."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    """A kernel, copy or fill.

    For our kernels, `bytes` is the distinct 32-byte sectors read plus those written. For an
    operator of torch's it is the size of its operands. No cache is modelled.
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
    from simulated_gpu.stand_ins import configure

    configure(True)
    try:
        function()
    finally:
        lines = [line.split("\t") for line in library.simgpu_take_log().decode().splitlines()]
        configure()
    launches = []
    for kind, *fields in lines:
        if kind == "kernel":
            launches.append(Launch(fields[0], int(fields[-2]), True))
        elif kind != "wait":
            launches.append(Launch(fields[0] if kind == "torch" else kind, int(fields[-1]), False))
    return Counts(launches, lines.count(["wait"]))
