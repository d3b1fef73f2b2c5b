"""The options that fusedopt adds to every optimizer."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

import torch

from fusedopt.optim.state import formats
from fusedopt.tracing.program import off_host

Group = Mapping[str, Any]
Rounding = Literal["stochastic", "nearest"]
_Constructor = TypeVar("_Constructor", bound=Callable[..., None])
_Checks = dict[str, tuple[Callable[[Any], bool], str]]  # by option: a test, and what it wants
_OMITTED = object()
_SEQUENCE = tuple, list
_REAL = float, numbers.Real  # the first is quick to test

FOR_ALL_GROUPS = ("model", "max_grad_norm", "process_group")  # the others can differ by group
# An option at its default adds no key to the groups, so they match torch's.
DEFAULTS: dict[str, Any] = {
    "decoupled_weight_decay": False,
    "cautious_weight_decay": False,
    "l1_decay": 0,
    "l1_proximal": False,
    "max_weight_norm": None,
    "ema_decay": None,
    "eps_inside_sqrt": False,
    "rounding": "stochastic",
    "master_weights": False,
    "state_dtype": None,
    "fused": None,
    "capturable": False,
}
STORAGE = ("rounding", "master_weights", "state_dtype")
# These say how a run is carried out and not what it learns. On loading, the user's choice stands.
CHOICES = (*STORAGE, "fused", "capturable")
VERSION = "storage_version"
EMA_BUFFERS = "ema_buffers"  # a group's key for the average of the model's buffers
STATE_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "int8": torch.int8}


class UnreadOptionError(TypeError, ValueError):
    """torch raises the first type for an unknown keyword, and the second for a bad group."""


def marks_omitted(constructor: _Constructor) -> _Constructor:
    """Let `given_arguments` tell an omitted storage option from one given at its default.

    The first follows a loaded checkpoint, and the second converts it. The signature keeps its
    true defaults, for `help()` and for tools that read them.
    """

    @functools.wraps(constructor)
    def marked(*args: Any, **kwargs: Any) -> None:
        constructor(*args, **dict.fromkeys(STORAGE, _OMITTED) | kwargs)

    return cast(_Constructor, marked)


def given_arguments(scope: Mapping[str, Any], rest: str = "newer_torch_options") -> dict[str, Any]:
    """A constructor's `locals()` as keyword arguments. `rest` names its `**` parameter."""
    named = {k: v for k, v in scope.items() if k not in ("self", "__class__", rest)}
    return {k: v for k, v in named.items() if v is not _OMITTED} | scope.get(rest, {})


def _number(test: Callable[[Any], bool], optional: bool = True) -> Callable[[Any], bool]:
    def check(value: Any) -> bool:
        one = isinstance(value, torch.Tensor) and value.numel() == 1
        number = one or (isinstance(value, _REAL) and not isinstance(value, bool))
        return optional if value is None else number and bool(test(value))

    return check


_FLAG = (lambda value: value in (True, False, None)), "True or False"
_POSITIVE = _number(lambda value: value > 0), "a positive number or None"
_CHECKS: _Checks = {
    **dict.fromkeys(("cautious_weight_decay", "l1_proximal"), _FLAG),
    **dict.fromkeys(("eps_inside_sqrt", "master_weights"), _FLAG),
    **dict.fromkeys(("max_grad_norm", "max_weight_norm"), _POSITIVE),
    "l1_decay": (_number(lambda value: 0 <= value < math.inf, False), "a number from 0 up"),
    "ema_decay": (_number(lambda value: 0 <= value <= 1), "a number from 0 to 1, or None"),
    "rounding": (lambda value: value in ("stochastic", "nearest"), "'stochastic' or 'nearest'"),
    "state_dtype": (
        lambda value: value in (None, *STATE_DTYPES.values()),
        "None, torch.float32, torch.bfloat16 or torch.int8, or 'float32', 'bfloat16' or 'int8'",
    ),
}


def _check(options: Mapping[str, Any], checks: _Checks, prefix: str = "") -> None:
    for name in checks:
        if name in options:
            is_valid, wanted = checks[name]
            if not is_valid(value := options[name]):
                raise ValueError(f"Invalid {prefix}{name} value: {value!r}. It must be {wanted}.")


def check(options: Mapping[str, Any]) -> None:
    """Raise for the first of our options that has a bad value. A dtype's name becomes the dtype."""
    if _CHECKS.keys().isdisjoint(options):  # most groups have none of them
        return
    if isinstance(dtype := options.get("state_dtype"), str) and isinstance(options, dict):
        options["state_dtype"] = STATE_DTYPES.get(dtype.removeprefix("torch."), dtype)
    _check(options, _CHECKS)


def _each(length: int, check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda v: isinstance(v, _SEQUENCE) and len(v) == length and all(map(check, v))


def _on_host(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Any number on a device passes, since reading it would wait."""
    check = _number(lambda value: off_host(value) or test(value), optional=False)
    return lambda value: test(value) if type(value) is float else check(value)


_RULE_CHECKS: _Checks = {
    **dict.fromkeys(
        ("lr", "eps", "weight_decay"), (_on_host(lambda value: value >= 0), "a number from 0 up")
    ),
    "betas": (_each(2, _on_host(lambda value: 0 <= value < 1)), "two numbers from 0 to below 1"),
    "ns_coefficients": (_each(3, lambda value: isinstance(value, _REAL)), "three numbers"),
    "ns_steps": (lambda value: value in range(100), "a whole number from 0 to 99"),
}


def check_rule(options: Mapping[str, Any], prefix: str = "") -> None:
    """Raise for a bad value of a rule's own option, where no class of torch's checks that."""
    _check(options, _RULE_CHECKS, prefix)


def peak_lr(lr: float | torch.Tensor) -> float:
    """A group's `max_lr_snapshot`, as timm calls it. A scheduler overwrites a tensor in place."""
    return float(lr.detach() if isinstance(lr, torch.Tensor) else lr)


@functools.cache
def torch_defaults(torch_class: type | None) -> Mapping[str, Any]:
    """The keywords of a class in torch.optim, with their defaults."""
    bases = reversed(torch_class.__mro__[:-2]) if torch_class else ()
    return {n: p.default for base in bases for n, p in inspect.signature(base).parameters.items()}


def refuse_unread(options: Mapping[str, Any], unread: Mapping[str, Any]) -> None:
    """Raise if one of these options, which a newer torch has added, is not at its default.

    Keys that torch does not know either, such as a group's name, are the user's own.
    """
    for name, default in unread.items():
        value = options.get(name, default)
        if torch.is_tensor(value) or value != default:
            raise UnreadOptionError(
                f"torch {torch.__version__} has the option {name!r}, which this release of "
                f"fusedopt does not implement. Leave it at {default!r}, or use torch.optim."
            )


def changed(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of our per-group options that are not at their defaults."""
    given = {name: options[name] for name in DEFAULTS if name in options}
    return {n: v for n, v in given.items() if torch.is_tensor(v) or v != DEFAULTS[n]}


def has_own_formats(group: Group) -> bool:
    """Whether a group's state may hold more than floating-point moments and averages."""
    return group.get("state_dtype") is torch.int8 or bool(group.get("master_weights"))


def stamp(group: dict[str, Any]) -> None:
    """Record the version of our own storage formats in a group that uses one."""
    if has_own_formats(group):
        group[VERSION] = formats.VERSION
    else:
        group.pop(VERSION, None)
