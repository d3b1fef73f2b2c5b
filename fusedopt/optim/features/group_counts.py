"""One step count for each group, as timm's and apex's LAMB have, in each parameter's own state.

A step advances the counts of the parameters that have a gradient. This gives the others the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fusedopt.optim.state.validation import STEP
from fusedopt.runtime.compat import torch_optim

State = Mapping[Tensor, dict[str, Any]]


def _counts(params: Sequence[Tensor], state: State) -> dict[Tensor, Any]:
    return {param: state[param][STEP] for param in params if STEP in state.get(param, ())}


def current(groups: Sequence[dict[str, Any]], state: State) -> dict[Tensor, Any]:
    """Before a step: the count of each parameter's group, if that has taken a step."""
    found: dict[Tensor, Any] = {}
    for group in groups:
        count = next(iter(_counts(group["params"], state).values()), group.get(STEP))
        if count is not None:
            found |= dict.fromkeys(group["params"], count)
    return found


def advance_idle(groups: Sequence[dict[str, Any]], state: State) -> None:
    """After a step: count it for the parameters that had no gradient."""
    for group in groups:
        counts = _counts(group["params"], state)
        idle = [count for param, count in counts.items() if param.grad is None]
        stepped = next((count for param, count in counts.items() if param.grad is not None), None)
        if not counts:  # until a parameter has state, the group holds the count
            group[STEP] = float(group.get(STEP, 0)) + 1
        elif idle and stepped is None:
            torch_optim.foreach("add_")(idle, 1)
        elif idle:  # only the device knows whether the step was skipped
            torch_optim.foreach("copy_")(idle, [stepped] * len(idle))
