"""The public way to turn a rule into a fused optimizer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusedopt.optim import options
from fusedopt.optim.base import FusedOptimizer, Params
from fusedopt.optim.docstrings import with_shared_arguments
from fusedopt.optim.rule import Moment, Rule

_EVERY_RULE = {"weight_decay": 0, "maximize": False}
_OPTIONS = {*options.DEFAULTS, *options.FOR_ALL_GROUPS}
_AROUND_THE_RULE = {*_EVERY_RULE, *_OPTIONS} - {"eps_inside_sqrt"}


@with_shared_arguments
class Optimizer(FusedOptimizer):
    r"""The base class for your own fused optimizer.

    Give a subclass a static method ``rule(grad, *moments, **options)``, written for one element
    with Python's operators and :mod:`fusedopt.ops`, which also has norms of whole tensors. It
    returns the step :math:`d` to subtract, then each new moment. The subclass gets every back end
    and every option below.

    .. math::

        d, m_1, \dots, m_n &\leftarrow \mathrm{rule}(g, m_1, \dots, m_n) \\
        w &\leftarrow w - d

    Moments start at zero, and their names are their keys in the state. The class attribute
    ``moments`` may describe them, as a dict of :class:`~fusedopt.Moment` by name. The rule's
    keywords, of which ``lr`` is required, become the optimizer's. It may also ask for ``step``
    (counted from 1) and ``weight``.

    Args:
        <params>
        <decay>
        <options>
        **rule_options: The rule's other keywords. Numbers and tuples of numbers are read at each
            step. One that defaults to a bool, a string or None is a switch for a plain ``if``.

    Example:
        >>> import torch, fusedopt
        >>> from fusedopt.ops import lerp, sign
        >>> class Signum(fusedopt.Optimizer):
        ...     @staticmethod
        ...     def rule(grad, exp_avg, *, lr=1e-4, momentum=0.9):
        ...         exp_avg = lerp(grad, exp_avg, momentum)
        ...         return lr * sign(exp_avg), exp_avg
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = Signum([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    rule: ClassVar[Callable[..., Any]]
    moments: ClassVar[Mapping[str, Moment]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "rule" in vars(cls) or "moments" in vars(cls):
            if "self" in inspect.signature(cls.rule).parameters:
                raise TypeError(f"{cls.__name__}.rule must be a @staticmethod, with no `self`")
            cls._fused_rule = Rule(cls.rule, cls.moments)
            if "lr" not in cls._fused_rule.options:
                raise TypeError(f"{cls.__name__}.rule must take `lr` as a keyword argument")
            if around := _AROUND_THE_RULE & cls._fused_rule.options.keys():
                raise TypeError(
                    f"{cls.__name__}.rule cannot take `{min(around)}`: the optimizer applies that "
                    "option around the rule. Leave it out, or give yours another name."
                )

    @options.marks_omitted
    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        *,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        cautious_weight_decay: bool = False,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        model: nn.Module | None = None,
        max_grad_norm: float | None = None,
        process_group: Any = None,
        l1_decay: float = 0,
        l1_proximal: bool = False,
        max_weight_norm: float | None = None,
        ema_decay: float | None = None,
        rounding: options.Rounding = "stochastic",
        master_weights: bool = False,
        state_dtype: torch.dtype | str | None = None,
        **rule_options: Any,
    ) -> None:
        kwargs = options.given_arguments(locals(), "rule_options")
        del kwargs["params"], kwargs["lr"]
        name = type(self).__name__
        if not hasattr(self, "_fused_rule"):
            raise TypeError(f"{name} needs a static method `rule`")
        defaults: dict[str, Any] = dict(_EVERY_RULE)
        for key, option in self._fused_rule.options.items():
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
            self._fused_rule.divisors(group)  # traces the rule, so a fault in it shows at once
