"""Lets an optimizer's own attributes be read and set through the wrappers that hide it.

Lightning's wrappers forward attributes themselves. On Accelerate's and on ZeRO's,
`wrapper.max_grad_norm = 1.0` would make a new attribute that nothing reads.
"""

import sys
from typing import Any

from fusedopt.integrations.parallelism import imported, instances

_CLIPPING = ("max_grad_norm", "grad_norm", "skipped_steps")
_METHODS = ("ema_weights", "ema_state_dict", "master_weight", "explain")
_WRAPPERS = {
    "accelerate.optimizer": ("AcceleratedOptimizer", (*_CLIPPING, *_METHODS)),
    "torch.distributed.optim": ("ZeroRedundancyOptimizer", _CLIPPING),
}

_waiting = tuple(_WRAPPERS)  # the modules whose wrapper class has yet to get its attributes


def wrapped(wrapper: Any, ours: type) -> Any:
    """The optimizer of this class that is inside any number of wrappers, or None."""
    while wrapper is not None and not isinstance(wrapper, ours):
        attributes = getattr(wrapper, "__dict__", {})
        wrapper = attributes.get("optimizer", attributes.get("optim"))
    return wrapper


class _Forwarded:
    """An attribute of the wrapped optimizer if that is one of ours, and else an ordinary one."""

    def __init__(self, name: str, ours: type) -> None:
        self.name, self.ours = name, ours

    def __get__(self, wrapper: Any, cls: type) -> Any:
        if (optimizer := wrapped(wrapper, self.ours)) is not None:
            return getattr(optimizer, self.name)
        if wrapper is None or self.name not in vars(wrapper):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {self.name!r}")
        return vars(wrapper)[self.name]

    def __set__(self, wrapper: Any, value: Any) -> None:
        if (optimizer := wrapped(wrapper, self.ours)) is not None:
            setattr(optimizer, self.name, value)
        else:
            vars(wrapper)[self.name] = value


def forward_attributes(ours: type, late: bool = False) -> None:
    """Add the attributes to each wrapper class that has been imported by now.

    If that is `late`, a wrapper may already hold values of its own, and they are passed on.
    """
    global _waiting
    for module in _waiting:
        if module in sys.modules and (cls := imported(module, _WRAPPERS[module][0])):
            _waiting = tuple(other for other in _waiting if other != module)
            missing = set(_WRAPPERS[module][1]) - set(dir(cls))
            for name in missing:
                setattr(cls, name, _Forwarded(name, ours))
            for wrapper in instances(cls) if late else ():
                for name in missing & vars(wrapper).keys():
                    setattr(wrapper, name, vars(wrapper).pop(name))
