"""Stops `torch.distributed.checkpoint.load` from passing over a checkpoint's options in silence.

That function reads only the keys of the state dict that it is given. An option at its default has
no key, so that checkpoints move to and from torch.optim. An optimizer that was made without
`master_weights` would thus never see the saved master bits, and would round the saved moments.

Only the load planner sees the checkpoint's keys before tensors are overwritten, and it has no hook.
So its default class gets one here. It cannot add what is missing: `set_state_dict` may drop that.

No key says whose a group is, and other optimizers' loads must be left alone. So one float in each
of our saved groups is an object of its own, which torch's helpers and `deepcopy` pass on as it is.
"""

import functools
import sys
import warnings
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fusedopt.optim import options
from fusedopt.optim.state.layouts import EMA

_PLANNERS = "torch.distributed.checkpoint.default_planner"
_OPTIONS = frozenset(options.DEFAULTS) - {"fused", "capturable"}  # those two change no result
_NUMBERS = float, int
_MARKABLE = "lr", "weight_decay", "eps", "momentum"  # any of them may be a tensor instead


class Marks:
    """The floats by which one optimizer's saved groups are recognized."""

    def __init__(self) -> None:
        self.by_group: dict[int, tuple[str, float]] = {}  # the key of the float, and the float
        self.given: Collection[str] = ()  # the options that the constructor was given

    def put(self, optimizer: Any, saved_groups: Sequence[dict[str, Any]]) -> None:
        """Prepare for a load into these groups of a state dict that is being made."""
        if _PLANNERS not in sys.modules:
            return
        if not (marks := self.by_group):
            _hook_planner()
            self.given = optimizer._choices.given
            _in_use.add(self)
        for index, group in enumerate(saved_groups):
            for name in _MARKABLE:
                value: Any = group.get(name)
                if type(value) in _NUMBERS:
                    if marks.get(index) != (name, value):  # else earlier state dicts keep theirs
                        marks[index] = name, value * 1.0  # a new object
                    group[name] = marks[index][1]
                    break


_in_use: weakref.WeakSet[Marks] = weakref.WeakSet()


@functools.cache
def _hook_planner() -> None:
    from torch.distributed.checkpoint import DefaultLoadPlanner

    create_local_plan = DefaultLoadPlanner.create_local_plan

    @functools.wraps(create_local_plan)
    def checked(planner: Any) -> Any:
        if planner.metadata is not None:
            is_strict = not getattr(planner, "allow_partial_load", False)
            _check(planner.metadata.state_dict_metadata, planner.state_dict, is_strict)
        return create_local_plan(planner)

    DefaultLoadPlanner.create_local_plan = checked  # type: ignore[method-assign,assignment]


def _owner(path: str, wanted: Mapping[str, Any]) -> Marks | None:
    """The marks of the optimizer whose group is at this path, or None if it is not ours."""
    for marks in list(_in_use):
        if any(wanted.get(f"{path}.{key}") is mark for key, mark in list(marks.by_group.values())):
            return marks
    return None


def _check(saved: Collection[str], wanted: Mapping[str, Any], is_strict: bool) -> None:
    """Both have flattened keys, such as "optimizer.param_groups.0.lr"."""
    unread, left_out = set(), [key for key in saved if key not in wanted]
    for key in left_out:
        path, _, name = key.rpartition(".")
        if name in _OPTIONS and "param_groups." in path:
            owner = _owner(path, wanted)
            if owner is not None and name not in owner.given:
                unread.add(name)
    if not unread:
        return
    message = (
        f"this checkpoint's optimizer has {' and '.join(sorted(unread))}, and "
        "torch.distributed.checkpoint drops that and any state that goes with it. Make the "
        "optimizer with the options of the run that saved; you can change them in its groups "
        "after loading."
    )
    # An option without state may be one that the program sets in the groups as it trains.
    loses_average = "ema_decay" in unread and any(key.endswith(f".{EMA}") for key in left_out)
    if is_strict and (loses_average or not unread.isdisjoint(options.STORAGE)):
        raise ValueError(f"{message} Nothing was loaded.")
    warnings.warn(message, stacklevel=2)
