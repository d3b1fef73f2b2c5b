"""Lets an optimizer take its first step while csrc/host/walk.cpp is still being built.

That step walks and launches from Python, with the same kernels and so the same results. The second
step waits for the build and makes a new plan, since Python would be slower than torch.
"""

from collections.abc import Iterable

from torch import Tensor

from fusedopt.runtime import backend, build

is_over = False  # if set, first steps wait too, and so do not depend on what is in the cache


def begin(params: Iterable[Tensor]) -> None:
    """Start the build if these parameters will need it. On a CPU, only a plan can tell."""
    if backend.forced_backend() != "torch" and any(param.is_cuda for param in params):
        is_building()


def is_building() -> bool:
    """Whether a first step should go without the module. Asking starts the build."""
    return not (is_over or build.started("walk").done())
