"""Slower ways around a private interface that a new torch or Triton has changed."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# What this process does the slower way, and why. `python -m fusedopt` shows it.
REASONS: dict[str, str] = {}


def note(what: str, reason: object) -> None:
    """Warn, the first time only, that `what` takes a slower path."""
    if what not in REASONS:
        REASONS[what] = f"{type(reason).__name__}: {reason}"
        warnings.warn(
            f"fusedopt cannot use {what}, and computes the same more slowly. {REASONS[what]}",
            stacklevel=2,
        )


def or_else(substitute: Any, probe: Callable[[Any], object]) -> Callable[[F], F]:
    """Try a function once, as `probe(function)`. If that raises, put `substitute` in its place.

    No wrapper is left, so a call costs nothing extra and Dynamo can trace it.
    """

    def choose(function: F) -> F:
        try:
            probe(function)
        except Exception as error:  # a private name can change in any way
            note(f"this torch's private interface for `{function.__name__}`", error)
            return substitute
        return function

    return choose
