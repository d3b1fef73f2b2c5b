"""The fixtures that choose how a fused model runs."""

from tests.fusion.conftest import (  # noqa: F401
    full_precision_convolutions,
    kernels,
    launched,
)
