"""The public way to turn a rule into a fused optimizer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor

from fusedopt.optim import options
from fusedopt.optim.base import FusedOptimizer, Params
from fusedopt.optim.rule import Moment, Rule

_EVERY_RULE = {"weight_decay": 0, "maximize": False}
_OPTIONS = {*options.DEFAULTS, *options.Options.__annotations__}
_AROUND_THE_RULE = {*_EVERY_RULE, *_OPTIONS} - {"eps_inside_sqrt"}


class Optimizer(FusedOptimizer):
    """Subclass this and give it a static method `rule(grad, *moments, **options)`.

    The rule returns the step to subtract, then the new moments. Its keyword arguments become the
    optimizer's, beside `weight_decay`, `maximize` and all of fusedopt's options. It may also ask
    for `step` (counted from 1) and `weight`.
    """

    rule: ClassVar[Callable[..., Any]]
    moments: ClassVar[Mapping[str, Moment]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "rule" in vars(cls) or "moments" in vars(cls):
            cls.fused_rule = Rule(cls.rule, cls.moments)
            if "lr" not in cls.fused_rule.options:
                raise TypeError(f"{cls.__name__}.rule must take `lr` as a keyword argument")
            if around := _AROUND_THE_RULE & cls.fused_rule.options.keys():
                raise TypeError(
                    f"{cls.__name__}.rule cannot take `{min(around)}`: the optimizer applies that "
                    "option around the rule. Leave it out, or give yours another name."
                )

    def __init__(self, params: Params, lr: float | Tensor | None = None, **kwargs: Any) -> None:
        name = type(self).__name__
        if not hasattr(self, "fused_rule"):
            raise TypeError(f"{name} needs a static method `rule`")
        defaults: dict[str, Any] = dict(_EVERY_RULE)
        for key, option in self.fused_rule.options.items():
            if option.default is not option.empty or key not in _OPTIONS:
                defaults[key] = option.default
        defaults |= {key: kwargs.pop(key) for key in defaults.keys() & kwargs.keys()}
        defaults |= {} if lr is None else {"lr": lr}
        for key, value in defaults.items():
            if value is inspect.Parameter.empty:
                raise TypeError(f"{name}() is missing the keyword argument {key!r}")
            if key in ("lr", "weight_decay") and not value >= 0:
                raise ValueError(f"Invalid {key} value: {value}")
        if unknown := kwargs.keys() - _OPTIONS:
            raise TypeError(f"{name}() got an unexpected keyword argument {min(unknown)!r}")
        super().__init__(params, defaults, **kwargs)
        for group in self.param_groups:
            self.fused_rule.divisors(group)  # traces the rule, so a fault in it shows at once
