"""What torch's `Optimizer.state_dict` and `load_state_dict` do when nothing is hooked into them.

Registering our own hooks takes as long as torch's whole call on a small model. These shortcuts
leave that time to our checks. Each declines a case that is not the usual one.
"""

import collections
import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from fusedopt.runtime.fallback import or_else

_SAVE, _LOAD = torch.optim.Optimizer.state_dict, torch.optim.Optimizer.load_state_dict
_IMMUTABLE = frozenset([bool, int, float, str, type(None), torch.dtype])


def _probe_optimizer() -> Any:
    """torch's constructor imports Dynamo, which is slow. Its unpickling makes the same tables."""
    optimizer: Any = object.__new__(type("Probe", (torch.optim.Optimizer,), {}))
    params = object(), torch.empty(0, device="cpu")
    groups = [{"params": [param], "lr": 1} for param in params]
    optimizer.__setstate__({"defaults": {}, "state": {params[1]: {"a": 1}}, "param_groups": groups})
    return optimizer


def _probe_packing(pack: Callable[..., Any]) -> None:
    optimizer = _probe_optimizer()
    if pack(optimizer, _SAVE.__get__(optimizer)) != inspect.unwrap(_SAVE)(optimizer):
        raise ValueError("torch packs an optimizer's state in another way")


@or_else(lambda optimizer, inherited: None, probe=_probe_packing)
def packed(optimizer: Any, inherited: Any) -> dict[str, Any] | None:
    """What the method `inherited` would return, with a copy of each parameter's dict. Or None."""
    if (
        optimizer._optimizer_state_dict_pre_hooks
        or optimizer._optimizer_state_dict_post_hooks
        or getattr(inherited, "__func__", None) is not _SAVE
    ):
        return None
    numbers, groups, count = {}, [], 0
    for group in optimizer.param_groups:
        keys, group = [], group.copy()
        for param in group.pop("params"):
            keys.append(count)
            numbers[id(param)] = count
            count += 1
        group["params"] = keys
        groups.append(group)
    if len(numbers) != count:  # a parameter is listed twice
        return None
    state = {}
    try:
        for param, live in optimizer.state.items():
            key = numbers[id(param)]
            state[key] = live.copy()
    except KeyError:  # a key of the user's own
        return None
    return {"state": state, "param_groups": groups}


@or_else(
    lambda optimizer, inherited: False, probe=lambda function: function(_probe_optimizer(), None)
)
def loads_unobserved(optimizer: Any, inherited: Any) -> bool:
    """Whether the method `inherited` is torch's `load_state_dict`, and would run no hook."""
    return (
        not optimizer._optimizer_load_state_dict_pre_hooks
        and not optimizer._optimizer_load_state_dict_post_hooks
        and getattr(inherited, "__func__", None) is _LOAD
    )


def load_groups(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    """Load a checkpoint that has no state. The groups must fit, and become the optimizer's own."""
    memo: dict[int, Any] = {}  # groups that shared a tensor go on sharing its copy
    for index, live in enumerate(optimizer.param_groups):
        group = groups[index]
        group["params"] = None
        for name, value in group.items():
            if type(value) in _IMMUTABLE:
                continue
            if type(value) is not tuple or not _IMMUTABLE.issuperset(map(type, value)):
                group[name] = copy.deepcopy(value, memo)
        group["params"] = live["params"]
        if "param_names" in live:
            group.setdefault("param_names", live["param_names"])
    optimizer.__setstate__({"state": collections.defaultdict(dict), "param_groups": groups})
