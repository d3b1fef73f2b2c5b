"""A module's buffers by their place, since `.to()` and assignment replace the tensors."""

from typing import Any

from torch import nn

Slot = tuple[dict[str, Any], str]  # a module's table of buffers, and a name in it


def persistent_buffers(model: nn.Module) -> list[Slot]:
    """Where the buffers of a model's `state_dict` are, without running that method's hooks."""
    return [
        (module._buffers, name)
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
