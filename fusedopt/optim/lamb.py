"""LAMB, with the arguments and the results of timm's."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.optim import options, rules
from fusedopt.optim.base import FusedOptimizer, Params
from fusedopt.optim.docstrings import with_shared_arguments
from fusedopt.optim.features import group_counts
from fusedopt.optim.state.checkpoint import StateDict
from fusedopt.optim.state.validation import STEP
from fusedopt.runtime.compat import torch_optim


@with_shared_arguments
class Lamb(FusedOptimizer):
    r"""Adam with a step for each tensor in proportion to its norm. A drop-in for timm's ``Lamb``.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) \, g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) \, g^2 \\
        u &= \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon} + \lambda w \\
        w &\leftarrow w - \mathrm{lr} \, \frac{\lVert w \rVert}{\lVert u \rVert} \, u

    The trust ratio :math:`\lVert w \rVert / \lVert u \rVert` is 1 where either norm is zero. As
    in timm, gradients are clipped to a norm of 1 by default. Checkpoints move to and from timm.
    The count :math:`t` is the group's, and includes steps in which a parameter had no gradient.

    Args:
        <params>
        bias_correction: Divide the moments by :math:`1 - \beta^t`.
        betas: The decays :math:`\beta_1` and :math:`\beta_2` of the two running means.
        eps: :math:`\epsilon`, which keeps the divisor above zero.
        weight_decay: :math:`\lambda`. A group without decay takes Adam's step, with no ratio.
        grad_averaging: If False, add the whole gradient to :math:`m`.
        trust_clip: Hold the trust ratio to at most 1.
        always_adapt: Use the trust ratio also in groups without decay.
        caution: Drop the elements of the update whose sign is not the gradient's, and divide the
            rest by their share of the tensor. It costs another pass.
        decoupled_decay: Leave the decay out of :math:`u`, and first multiply the weight by
            ``1 - lr * weight_decay``.
        corrected_weight_decay: With ``decoupled_decay``, multiply ``weight_decay`` by ``lr`` over
            the ``lr`` that the constructor was given.
        foreach: Accepted as in timm. It changes nothing.
        <options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.tensor([3.0, 3.0], requires_grad=True)
        >>> optimizer = fusedopt.Lamb([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([2.7000, 2.7000])

    References:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes"
        (2020).
    """

    _fused_rule = rules.LAMB
    _optional_keys = ("maximize",)

    @options.marks_omitted
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        cautious_weight_decay: bool = False,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        model: nn.Module | None = None,
        process_group: Any = None,
        l1_decay: float = 0,
        l1_proximal: bool = False,
        max_weight_norm: float | None = None,
        ema_decay: float | None = None,
        rounding: options.Rounding = "stochastic",
        master_weights: bool = False,
        state_dtype: torch.dtype | str | None = None,
    ) -> None:
        given = options.given_arguments(locals())
        options.check_rule(given)
        ours = {"params", *options.DEFAULTS, *options.FOR_ALL_GROUPS}
        defaults = {name: given.pop(name) for name in list(given) if name not in ours}
        defaults["max_lr_snapshot"] = options.peak_lr(lr)
        super().__init__(given.pop("params"), defaults, **given)

    @torch_optim.never_compiled
    def _update(self) -> None:
        with self._stepper.lock:
            super()._update()
            plan = self._stepper.plan
            if plan is None or plan.walk.idle or len(plan.ordinals) < plan.size:
                group_counts.advance_idle(self.param_groups, self.state)

    def _first_counts(self) -> Mapping[Tensor, Any]:
        if self._in_backward and self._in_backward._active:  # some buckets have already stepped
            return {}
        return group_counts.current(self.param_groups, self.state)

    def state_dict(self) -> StateDict:
        """The state and the groups. Each group has a ``step`` too, which is where timm looks."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if counts := _counts(saved, group):
                group[STEP] = _largest(counts.values())
        return saved

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint of this class or of timm's. On an error nothing changes.

        Args:
            state_dict: The result of an optimizer's ``state_dict()``.
        """
        # timm carries our counts along unchanged, and advances only the group's.
        states, groups = dict(state_dict["state"]), []
        for group in state_dict["param_groups"]:
            counts = _counts(state_dict, group)
            if counts and STEP in group:
                group = dict(group)
                if missed := float(group.pop(STEP)) - float(_largest(counts.values())):
                    states |= {k: {**states[k], STEP: c + missed} for k, c in counts.items()}
            groups.append(group)
        super().load_state_dict({**state_dict, "state": states, "param_groups": groups})


def _counts(saved: StateDict, group: options.Group) -> dict[Any, Tensor]:
    """The saved step count of each of a group's parameters that has one."""
    states = {key: saved["state"].get(key, {}) for key in group["params"]}
    return {key: torch.as_tensor(state[STEP]) for key, state in states.items() if STEP in state}


def _largest(counts: Collection[Tensor]) -> Tensor:
    first = next(iter(counts))
    return torch.stack([count.to(first) for count in counts]).max()
