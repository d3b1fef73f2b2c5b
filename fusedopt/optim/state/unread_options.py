"""Stops `torch.distributed.checkpoint.load` from passing over a checkpoint's options in silence.

That function reads only the keys of the state dict that it is given. An option at its default has
no key, so that checkpoints move to and from torch.optim. An optimizer that was made without
`master_weights` would thus never see the saved master bits, and would round the saved moments.

Only the load planner sees the checkpoint's keys before tensors are overwritten, and it has no hook.
So its default class gets one here. It cannot add what is missing: `set_state_dict` may drop that.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Collection
from typing import Any

from fusedopt.optim import options

_PLANNERS = "torch.distributed.checkpoint.default_planner"
_OPTIONS = frozenset(options.DEFAULTS) - {"fused", "capturable"}  # those two change no result
optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # all of ours
_clock = itertools.count(1)


def watch() -> int:
    """Prepare for a load into a state dict that is being made. Returns a time, for `saved_at`."""
    if _PLANNERS in sys.modules:
        _hook_planner()
    return next(_clock)


@functools.cache
def _hook_planner() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner

    create_local_plan = DefaultLoadPlanner.create_local_plan

    @functools.wraps(create_local_plan)
    def checked(planner: Any) -> Any:
        if planner.metadata is not None:
            _check(planner.metadata.state_dict_metadata, planner.state_dict)
        return create_local_plan(planner)

    DefaultLoadPlanner.create_local_plan = checked  # type: ignore[method-assign,assignment]


def _owner(path: str, wanted: Collection[str]) -> Any:
    """The optimizer whose group is at this path of a state dict, or None if it is not ours.

    Nothing in a state dict says whose it is. This takes the last to save of those whose keys fit.
    """
    savers = (each for each in optimizers if each._transient.saved_at)
    for optimizer in sorted(savers, key=lambda each: -each._transient.saved_at):
        keys = set(optimizer.defaults).intersection(*optimizer.param_groups)
        if all(f"{path}.{name}" in wanted for name in keys):
            return optimizer
    return None


def _check(saved: Collection[str], wanted: Collection[str]) -> None:
    """Both hold flattened keys, such as "optimizer.param_groups.0.lr"."""
    unread = set()
    for key in saved:
        path, _, name = key.rpartition(".")
        if name in _OPTIONS and key not in wanted and "param_groups." in path:
            owner = _owner(path, wanted)
            if owner is not None and name not in owner._choices.given:
                unread.add(name)
    if unread:
        raise ValueError(
            f"this checkpoint's optimizer has {' and '.join(sorted(unread))}, and "
            "torch.distributed.checkpoint would drop that and the state that goes with it. Make "
            "the optimizer with the options of the run that saved; you can change them in its "
            "groups after loading. Nothing was loaded."
        )
