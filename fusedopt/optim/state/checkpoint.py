"""What saving and loading a checkpoint share, and what an optimizer keeps for them."""

import dataclasses
import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.options import Group
from fusedopt.optim.state import in_place, unread_options

StateDict = dict[str, Any]


@dataclasses.dataclass
class Choices:
    """Which of `options.CHOICES` the user has made. The others follow a checkpoint."""

    given: frozenset[str] = frozenset()  # to the constructor, perhaps at their defaults
    adopted: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # by group

    def made(self, index: int, group: Group) -> set[str]:
        """Those that the constructor was given, or that were written into this group."""
        made, adopted = {*self.given}, self.adopted.get(index, {})
        for name in options.CHOICES:
            if name not in group or (name in adopted and adopted[name] == group[name]):
                continue
            # torch's classes fill in `fused` and `capturable`, whether or not they are given.
            if name in options.STORAGE or group[name] is not options.DEFAULTS[name]:
                made.add(name)
        return made


@dataclasses.dataclass
class Transient:
    """What saving and loading need to know that no copy of the optimizer inherits."""

    # Beside a user's hooks, saving and loading run as hooks too, which all threads share.
    lock: Any = dataclasses.field(default_factory=threading.RLock)
    loans: in_place.Loans = dataclasses.field(default_factory=in_place.Loans)
    marks: unread_options.Marks = dataclasses.field(default_factory=unread_options.Marks)
    captured: bool = False  # whether a CUDA graph has the state's addresses


def members(optimizer: OptimizerCore, saved: StateDict) -> Iterable[tuple[Any, Tensor, int]]:
    """Each parameter that has saved state, once: its key there, itself, and its group's number."""
    found, states, saved_groups = {}, saved["state"], saved["param_groups"]
    for index, group in enumerate(optimizer.param_groups):
        for key, param in zip(saved_groups[index]["params"], group["params"], strict=True):
            if key in states:
                found[key] = key, param, index
    return found.values()
