"""Lion, with the arguments of ``timm.optim.Lion``."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.optim import options, rules
from fusedopt.optim.base import FusedOptimizer, Params
from fusedopt.optim.docstrings import with_shared_arguments
from fusedopt.optim.options import Group, Rounding

_TIMM_OPTIONS = (
    *("lr", "betas", "weight_decay", "caution", "corrected_weight_decay", "foreach", "maximize"),
)


@with_shared_arguments
class Lion(FusedOptimizer):
    r"""Step by the sign of the momentum. A drop-in for ``timm.optim.Lion``.

    .. math::

        w &\leftarrow (1 - \mathrm{lr} \cdot \lambda) \, w
            - \mathrm{lr} \cdot \mathrm{sign}(\beta_1 m + (1 - \beta_1) \, g) \\
        m &\leftarrow \beta_2 m + (1 - \beta_2) \, g

    Here :math:`w` is a weight and :math:`g` its gradient. It keeps one moment, where Adam has two.

    Args:
        <params>
        betas: The weights :math:`\beta_1` and :math:`\beta_2` of :math:`m`, in the step and in the
            running mean.
        weight_decay: :math:`\lambda`. It is always decoupled.
        caution: Leave out the elements whose step and gradient differ in sign, and divide the rest
            by the share of the tensor that they make up. It costs a second pass.
        corrected_weight_decay: Decay by :math:`\mathrm{lr}^2 / \mathrm{lr}_0` and not by
            :math:`\mathrm{lr}`, where :math:`\mathrm{lr}_0` is this constructor's ``lr``.
        foreach: Accepted as in timm. It changes nothing.
        <options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.Lion([weight], lr=0.1)
        >>> (weight * torch.tensor([3.0, -0.5])).sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    References:
        Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023). ``caution`` is from
        Liang et al., "Cautious Optimizers" (2024), and the corrected decay from Defazio, "Why
        Gradients Rapidly Increase Near the End of Training" (2025).
    """

    _fused_rule = rules.LION
    _optional_keys = ("caution", "corrected_weight_decay", "max_lr_snapshot", "maximize", "foreach")

    @options.marks_omitted
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        caution: bool = False,
        corrected_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        fused: bool | None = None,
        capturable: bool = False,
        cautious_weight_decay: bool = False,
        model: nn.Module | None = None,
        max_grad_norm: float | None = None,
        process_group: Any = None,
        l1_decay: float = 0,
        l1_proximal: bool = False,
        max_weight_norm: float | None = None,
        ema_decay: float | None = None,
        rounding: Rounding = "stochastic",
        master_weights: bool = False,
        state_dtype: torch.dtype | str | None = None,
    ) -> None:
        arguments = options.given_arguments(locals())
        options.check_rule(arguments)
        defaults = {name: arguments.pop(name) for name in _TIMM_OPTIONS}
        defaults["max_lr_snapshot"] = options.peak_lr(lr)
        super().__init__(arguments.pop("params"), defaults, **arguments)

    def _check_saved_group(self, saved: Group, live: Group) -> None:
        if "eps" in saved and "eps" not in live:  # Adam's has all of Lion's keys, and its moment
            raise ValueError("this is no checkpoint of Lion: its groups have 'eps'")
