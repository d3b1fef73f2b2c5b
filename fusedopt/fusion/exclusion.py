"""Finds and marks the modules that `fuse(model, exclude=...)` names."""

import difflib
import fnmatch
import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from fusedopt.fusion.findings import EXCLUDED

Choice = str | re.Pattern[str] | type[nn.Module] | nn.Module


def chosen(model: nn.Module, exclude: Choice | Iterable[Choice]) -> set[int]:
    """The ids of the chosen modules, and of all inside them."""
    # A container of modules can be iterated over, but stands for itself.
    single = isinstance(exclude, str | nn.Module) or not isinstance(exclude, Iterable)
    choices: Any = [exclude] if single else exclude
    named = dict(model.named_modules(remove_duplicate=False))
    found = [module for choice in choices for module in _matches(named, choice)]
    return {id(inner) for module in found for inner in module.modules()}


def _matches(named: dict[str, nn.Module], choice: Any) -> list[nn.Module]:
    if isinstance(choice, type) and issubclass(choice, nn.Module):
        return [module for module in named.values() if isinstance(module, choice)]
    if isinstance(choice, nn.Module):
        if not any(module is choice for module in named.values()):
            raise ValueError(f"`exclude` has a {type(choice).__name__} that is not in the model")
        return [choice]
    if isinstance(choice, str):
        names = (
            [choice] if choice in named else [n for n in named if fnmatch.fnmatchcase(n, choice)]
        )
    elif isinstance(choice, re.Pattern):
        names = [name for name in named if choice.fullmatch(name)]
    else:
        raise TypeError(
            f"`exclude` takes names, patterns, module classes and modules, but got {choice!r}"
        )
    if not names:
        near = difflib.get_close_matches(getattr(choice, "pattern", choice), named, 1)
        hint = f" Did you mean {near[0]!r}?" if near else ""
        raise ValueError(f"`exclude` has {choice!r}, which matches no module's whole name.{hint}")
    return [named[name] for name in names]


def mark(module: nn.Module, excluded: bool) -> None:
    if excluded:
        vars(module)[EXCLUDED] = True
    else:
        vars(module).pop(EXCLUDED, None)
