"""The recorders, by function and by the name of a tensor's method."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusedopt.fusion.deferral import operations

Recorder = Callable[..., Any]
FUNCTIONS: dict[Any, Recorder] = {}
METHODS: dict[str, Recorder] = {}
LITERALS = frozenset({int, float, bool, str, type(None)})


def register(name: str, recorder: Recorder) -> None:
    FUNCTIONS.update(dict.fromkeys(operations.functions_named(name), recorder))
    if hasattr(Tensor, name):
        METHODS[name] = recorder


def records(name: str) -> Callable[[Recorder], Recorder]:
    def decorate(recorder: Recorder) -> Recorder:
        register(name, recorder)
        return recorder

    return decorate


def is_number(value: Any) -> bool:
    return type(value) is float or (isinstance(value, int | float) and type(value) is not bool)


def are_unused(options: dict[str, Any]) -> bool:
    """Whether a call of one of fusedopt's own functions asks it to fuse nothing itself."""
    return all(each is None or (is_number(each) and each == 0) for each in options.values())
