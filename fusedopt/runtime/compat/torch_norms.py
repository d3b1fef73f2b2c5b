"""What the channel norms ask of the private methods and tables of torch's norm modules."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def allows_unusual_rank(module: nn.Module, input: Tensor) -> bool:
    """Whether a subclass has lifted torch's check of the rank, which otherwise raises here."""
    check = getattr(module, "_check_input_dim", None)
    if check is not None:
        check(input)
    return check is not None


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """Read from the module's table, since `Module.__getattr__` takes ten times as long.

    A tensor that is parametrized, pruned or sharded has left its table.
    """
    parameters = module._parameters
    try:
        return parameters["weight"], parameters["bias"]
    except KeyError:
        return getattr(module, "weight", None), getattr(module, "bias", None)


def running_statistics(module: Any) -> Sequence[Any]:
    """The running mean, the running variance and the count of batches, read in the same way."""
    buffers = module._buffers
    try:
        return buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    except KeyError:
        return [getattr(module, name, None) for name in _STATISTICS]
