"""What an optimizer keeps for `max_grad_norm`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedopt.optim.state.validation import moved
from fusedopt.runtime.compat import torch_distributed


def _zero(dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu")


@dataclass
class Clipping:
    """The limit, the ranks that share it, and the device tensors that each step reports to."""

    # Shaped like a parameter group, so that the limit reaches the device as any number does.
    group: dict[str, Any] = field(default_factory=lambda: {"params": [], "max_grad_norm": None})
    process_group_name: str | None = None  # a process group itself cannot be copied or pickled
    grad_norm: Tensor = field(default_factory=lambda: _zero(torch.float32))
    skipped_steps: Tensor = field(default_factory=lambda: _zero(torch.int64))

    @property
    def on(self) -> bool:
        return self.group["max_grad_norm"] is not None

    @property
    def process_group(self) -> Any:
        return (
            torch_distributed.process_group(self.process_group_name)
            if self.process_group_name
            else None
        )

    def move_beside(self, params: Sequence[Tensor]) -> torch.device:
        """Move the reports to the first accelerator among the parameters' devices, and name it."""
        devices = (param.device for param in params if param.device.type not in ("cpu", "meta"))
        home = next(devices, torch.device("cpu"))
        self.grad_norm = moved(self.grad_norm, home)
        self.skipped_steps = moved(self.skipped_steps, home)
        return home
