"""What the channel norms ask of the private methods of torch's norm modules."""

from torch import Tensor, nn


def allows_unusual_rank(module: nn.Module, input: Tensor) -> bool:
    """Whether a subclass has lifted torch's check of the rank, which otherwise raises here."""
    check = getattr(module, "_check_input_dim", None)
    if check is not None:
        check(input)
    return check is not None
