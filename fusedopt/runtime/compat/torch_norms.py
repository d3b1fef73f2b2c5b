"""What the channel norms ask of the private methods and tables of torch's norm modules."""

from typing import Any

from torch import Tensor, nn

_TRACKING = "weight", "bias", "running_mean", "running_var", "num_batches_tracked"


def allows_unusual_rank(module: nn.Module, input: Tensor) -> bool:
    """Whether a subclass has lifted torch's check of the rank, which otherwise raises here."""
    check = getattr(module, "_check_input_dim", None)
    if check is not None:
        check(input)
    return check is not None


def tracking_tensors(module: Any) -> list[Any]:
    """A batch norm's weight, bias, running mean, running variance and count of batches.

    The tables are read in place, since `Module.__getattr__` takes ten times as long. A tensor that
    is parametrized, pruned or sharded has left its table.
    """
    parameters, buffers = module._parameters, module._buffers
    try:
        mean, variance = buffers["running_mean"], buffers["running_var"]
        return [parameters["weight"], parameters["bias"], mean, variance, buffers[_TRACKING[4]]]
    except KeyError:
        return [getattr(module, name, None) for name in _TRACKING]
