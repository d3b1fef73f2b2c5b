"""Lets a first training step run while the C++ modules in csrc/host/ are still being built.

That step launches from Python, with the same kernels and so the same results, and compiles those
kernels beside the builds. The second step waits for them, since Python would be slower than torch.
"""

from collections.abc import Iterable

from torch import Tensor

from fusedopt.runtime import backend, build

ended: set[str] = set()  # the modules that even a first step waits for


def begin(tensors: Iterable[Tensor], modules: Iterable[str]) -> None:
    """Start these builds if kernels will run on the tensors. On a CPU, only a plan can tell."""
    if backend.forced_backend() != "torch" and any(tensor.is_cuda for tensor in tensors):
        for name in modules:
            is_building(name)


def is_building(name: str) -> bool:
    """Whether a first step should go without this module. Asking starts its build."""
    return name not in ended and not build.started(name).done()
