"""Hides a question about types or shapes from the modes that watch a model's operators."""

import contextlib
from collections.abc import Iterator

import torch

from fusedopt.runtime.fallback import or_else


def _enter(context: object) -> None:
    with context():  # type: ignore[operator]
        pass


@or_else(contextlib.nullcontext, probe=_enter)
@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A selective checkpoint counts operators, and the answer is cached before it repeats them."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield
