"""The fixtures that choose how a fused model runs."""

import gc

import pytest

from tests.fusion.conftest import (  # noqa: F401
    full_precision_convolutions,
    kernels,
    launched,
)


@pytest.fixture(autouse=True)
def quick_collections():
    """Accelerate collects garbage for each Trainer. Visiting all that is imported takes 0.5 s."""
    gc.freeze()
    yield
    gc.unfreeze()
