"""The optimizers. Each takes its torch.optim namesake's arguments, and `Options`.

`params` may also be a model. `ema_decay` then averages its buffers too.
"""

from typing import Any, Unpack

import torch
from torch import Tensor

from fusedopt.optim import rules
from fusedopt.optim.base import FusedOptimizer, Params
from fusedopt.optim.options import Options


def _arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()` as keyword arguments."""
    named = {k: v for k, v in scope.items() if k not in ("self", "options", "__class__")}
    return named | scope["options"]


class SGD(FusedOptimizer, torch.optim.SGD):
    """Gradient descent, with optional momentum: b = momentum b + (1 - dampening) g; w -= lr b."""

    fused_rule = rules.SGD
    takes_sparse_gradients = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**_arguments(locals()))


class Momentum(SGD):
    """`SGD` with a momentum of 0.9 by default."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, lr, momentum, *args, **kwargs)


class NAG(Momentum):
    """Nesterov's accelerated gradient: `Momentum` that steps by g + momentum b."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, **kwargs)


class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    """s += g^2; w -= lr g / (sqrt(s) + eps)."""

    fused_rule = rules.ADAGRAD
    takes_sparse_gradients = True
    makes_state_early = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**_arguments(locals()))

    def share_memory(self) -> None:
        """Move the state to shared memory, in whichever format it is."""
        for entries in self.state.values():
            for key in entries.keys() - {"step"}:
                entries[key].share_memory_()


class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    """d = g sqrt((u + eps) / (v + eps)), with running means v of g^2 and u of d^2; w -= lr d."""

    fused_rule = rules.ADADELTA

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**_arguments(locals()))


class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    """v = alpha v + (1 - alpha) g^2; w -= lr g / (sqrt(v) + eps)."""

    fused_rule = rules.RMSPROP

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**_arguments(locals()))


class Adam(FusedOptimizer, torch.optim.Adam):
    """w -= lr m / (sqrt(v) + eps), with bias-corrected running means m of g and v of g^2."""

    fused_rule = rules.ADAM

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(**_arguments(locals()))


class AdamW(Adam, torch.optim.AdamW):
    """`Adam` with decoupled decay: w *= 1 - lr weight_decay, in the same pass."""

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        arguments = _arguments(locals())
        if not arguments.pop("decoupled_weight_decay", True):
            raise ValueError("AdamW's decay is always decoupled. For L2 decay use Adam.")
        FusedOptimizer.__init__(self, **arguments)
