"""Names parameters, and says in an error which one it is about."""

import inspect
import traceback
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn


def _culprit(error: BaseException) -> Tensor | None:
    """The `param` argument of the innermost of our functions that the error has passed through.

    So the checks need not pass names around, and a step that raises nothing pays nothing.
    """
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
            arguments = inspect.getargvalues(frame)
            if "param" in arguments.args:
                return arguments.locals["param"]
    return None


def known_names(groups: Sequence[dict[str, Any]], model: nn.Module | None) -> dict[Tensor, str]:
    """The names that the model or else the groups give to parameters."""
    names: dict[Tensor, str] = {}
    for group in groups:
        names.update(zip(group["params"], group.get("param_names", ()), strict=False))
    if model is not None:
        names.update((param, name) for name, param in model.named_parameters())
    return names


def _name(param: Tensor, groups: Sequence[dict[str, Any]], model: nn.Module | None) -> str | None:
    if (name := known_names(groups, model).get(param)) is not None:
        return f"parameter {name!r}"
    for index, group in enumerate(groups):
        for place in (place for place, other in enumerate(group["params"]) if other is param):
            return f"parameter {place} of group {index}"
    return None


def name_parameter(
    error: Exception, groups: Sequence[dict[str, Any]], model: nn.Module | None
) -> None:
    """If an error is about one parameter, start its message with that parameter's name."""
    if (param := _culprit(error)) is not None and [type(arg) for arg in error.args] == [str]:
        name = _name(param, groups, model)
        if name and not error.args[0].startswith(name):
            error.args = (f"{name}: {error.args[0]}",)
