"""The elementwise optimizers of torch.optim. Each takes torch's arguments, then our options."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.optim import rules
from fusedopt.optim.base import FusedOptimizer, Params
from fusedopt.optim.docstrings import with_shared_arguments
from fusedopt.optim.options import Group, Rounding, given_arguments, marks_omitted


@with_shared_arguments
class SGD(FusedOptimizer, torch.optim.SGD):
    r"""Stochastic gradient descent, with optional momentum. A drop-in for ``torch.optim.SGD``.

    .. math::

        w \leftarrow w - \mathrm{lr} \cdot g

    Here :math:`w` is a weight and :math:`g` its gradient. With ``momentum``, the step is that of
    :class:`Momentum` or :class:`NAG`.

    Args:
        <params>
        momentum: The decay of the buffer :math:`b`. At 0 no buffer is kept.
        dampening: The share of each gradient that the buffer leaves out.
        nesterov: Step by :math:`g + \mathrm{momentum} \cdot b` and not by :math:`b`.
        <decay>
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.SGD([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])

    References:
        Robbins and Monro, "A Stochastic Approximation Method" (1951).
    """

    _fused_rule = rules.SGD
    _takes_sparse_gradients = True

    @marks_omitted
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        super().__init__(**given_arguments(locals()))


@with_shared_arguments
class Momentum(SGD):
    r"""Gradient descent with momentum: :class:`SGD` with ``momentum=0.9`` by default.

    .. math::

        b &\leftarrow \mathrm{momentum} \cdot b + (1 - \mathrm{dampening}) \, g \\
        w &\leftarrow w - \mathrm{lr} \cdot b

    Here :math:`w` is a weight and :math:`g` its gradient. The first step sets :math:`b = g`.

    Args:
        <params>
        momentum: The decay of the buffer :math:`b`. At 0 no buffer is kept.
        dampening: The share of each gradient that the buffer leaves out.
        nesterov: Step by :math:`g + \mathrm{momentum} \cdot b` and not by :math:`b`.
        <decay>
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.Momentum([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7100, 0.7100])

    References:
        Polyak, "Some methods of speeding up the convergence of iteration methods" (1964).
    """

    @marks_omitted
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        super().__init__(**given_arguments(locals()))


@with_shared_arguments
class NAG(Momentum):
    r"""Nesterov's accelerated gradient: :class:`Momentum` with ``nesterov=True`` by default.

    .. math::

        b &\leftarrow \mathrm{momentum} \cdot b + g \\
        w &\leftarrow w - \mathrm{lr} \, (g + \mathrm{momentum} \cdot b)

    Here :math:`w` is a weight and :math:`g` its gradient.

    Args:
        <params>
        momentum: The decay of the buffer :math:`b`. At 0 no buffer is kept.
        dampening: The share of each gradient that the buffer leaves out. It must be 0 with
            ``nesterov``.
        nesterov: Step by :math:`g + \mathrm{momentum} \cdot b` and not by :math:`b`.
        <decay>
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.NAG([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8100, 0.8100])

    References:
        Sutskever, Martens, Dahl and Hinton, "On the importance of initialization and momentum in
        deep learning" (2013).
    """

    @marks_omitted
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = True,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        decoupled_weight_decay: bool = False,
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        super().__init__(**given_arguments(locals()))


@with_shared_arguments
class Adagrad(FusedOptimizer, torch.optim.Adagrad):
    r"""Divide by the root of all squared gradients so far. A drop-in for ``torch.optim.Adagrad``.

    .. math::

        s &\leftarrow s + g^2 \\
        w &\leftarrow w - \frac{\mathrm{lr}}{1 + (t - 1) \, \mathrm{lr\_decay}} \,
            \frac{g}{\sqrt{s} + \epsilon}

    Here :math:`w` is a weight, :math:`g` its gradient and :math:`t` its step count.

    Args:
        <params>
        lr_decay: How fast the learning rate falls with the step count.
        initial_accumulator_value: The value that :math:`s` starts from.
        eps: :math:`\epsilon`, which keeps the divisor above zero.
        <decay>
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.Adagrad([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])

    References:
        Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization" (2011).
    """

    _fused_rule = rules.ADAGRAD
    _takes_sparse_gradients = True
    _makes_state_early = True

    @marks_omitted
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        super().__init__(**given_arguments(locals()))

    def share_memory(self) -> None:
        """Move the state to shared memory, in whichever format it is."""
        for entries in self.state.values():
            for key in entries.keys() - {"step"}:
                entries[key].share_memory_()


@with_shared_arguments
class Adadelta(FusedOptimizer, torch.optim.Adadelta):
    r"""Scale by recent steps over recent gradients. A drop-in for ``torch.optim.Adadelta``.

    .. math::

        v &\leftarrow \rho v + (1 - \rho) \, g^2 \\
        d &= g \, \sqrt{(u + \epsilon) / (v + \epsilon)} \\
        u &\leftarrow \rho u + (1 - \rho) \, d^2 \\
        w &\leftarrow w - \mathrm{lr} \cdot d

    Here :math:`w` is a weight and :math:`g` its gradient.

    Args:
        <params>
        rho: The decay :math:`\rho` of both running means.
        eps: :math:`\epsilon`, which also sets the size of the first steps.
        <decay>
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.Adadelta([weight], lr=1.0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9968, 0.9968])

    References:
        Zeiler, "ADADELTA: An Adaptive Learning Rate Method" (2012).
    """

    _fused_rule = rules.ADADELTA

    @marks_omitted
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        super().__init__(**given_arguments(locals()))


@with_shared_arguments
class RMSprop(FusedOptimizer, torch.optim.RMSprop):
    r"""Divide by the gradient's running root mean square. A drop-in for ``torch.optim.RMSprop``.

    .. math::

        v &\leftarrow \alpha v + (1 - \alpha) \, g^2 \\
        w &\leftarrow w - \mathrm{lr} \, \frac{g}{\sqrt{v} + \epsilon}

    Here :math:`w` is a weight and :math:`g` its gradient.

    Args:
        <params>
        alpha: The decay :math:`\alpha` of the running means.
        eps: :math:`\epsilon`, which keeps the divisor above zero.
        momentum: If not 0, step by a sum of the quotients that decays by this factor.
        centered: Use :math:`v - m^2` for :math:`v`, where :math:`m` is the gradient's running mean.
        <decay>
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.RMSprop([weight], lr=0.01)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])

    References:
        Tieleman and Hinton, lecture 6.5 of "Neural Networks for Machine Learning" (2012). The
        centered form is from Graves, "Generating Sequences With Recurrent Neural Networks" (2013).
    """

    _fused_rule = rules.RMSPROP

    @marks_omitted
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        super().__init__(**given_arguments(locals()))


@with_shared_arguments
class Adam(FusedOptimizer, torch.optim.Adam):
    r"""Adaptive moment estimation. A drop-in for ``torch.optim.Adam``.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) \, g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) \, g^2 \\
        w &\leftarrow w - \mathrm{lr} \,
            \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}

    Here :math:`w` is a weight, :math:`g` its gradient and :math:`t` its step count.

    Args:
        <params>
        betas: The decays :math:`\beta_1` and :math:`\beta_2` of the two running means.
        eps: :math:`\epsilon`, which keeps the divisor above zero.
        amsgrad: Divide by the largest :math:`v` so far.
        <decay>
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.Adam([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])

    References:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015). AMSGrad is from Reddi,
        Kale and Kumar, "On the Convergence of Adam and Beyond" (2018).
    """

    _fused_rule = rules.ADAM

    @marks_omitted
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        super().__init__(**given_arguments(locals()))

    def _check_saved_group(self, saved: Group, live: Group) -> None:
        # Lamb's groups have all of Adam's keys, and its state both moments.
        if "trust_clip" in saved and "trust_clip" not in live:
            raise ValueError(f"this is a checkpoint of Lamb, and not of {type(self).__name__}")


@with_shared_arguments
class AdamW(Adam, torch.optim.AdamW):
    r""":class:`Adam` with decoupled weight decay. A drop-in for ``torch.optim.AdamW``.

    .. math::

        m &\leftarrow \beta_1 m + (1 - \beta_1) \, g \\
        v &\leftarrow \beta_2 v + (1 - \beta_2) \, g^2 \\
        w &\leftarrow (1 - \mathrm{lr} \cdot \lambda) \, w - \mathrm{lr} \,
            \frac{m / (1 - \beta_1^t)}{\sqrt{v / (1 - \beta_2^t)} + \epsilon}

    Here :math:`w` is a weight, :math:`g` its gradient and :math:`t` its step count.

    Args:
        <params>
        betas: The decays :math:`\beta_1` and :math:`\beta_2` of the two running means.
        eps: :math:`\epsilon`, which keeps the divisor above zero.
        amsgrad: Divide by the largest :math:`v` so far.
        weight_decay: :math:`\lambda`. It shrinks the weight and stays out of the moments.
        decoupled_weight_decay: Must be True. For an L2 penalty use :class:`Adam`.
        <torch's options>
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = fusedopt.AdamW([weight], lr=0.1, weight_decay=0.5, max_grad_norm=1.0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8500, 0.8500])

    References:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).
    """

    @marks_omitted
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
        decoupled_weight_decay: bool = True,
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
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        arguments = given_arguments(locals())
        if not arguments.pop("decoupled_weight_decay"):
            raise ValueError("AdamW's decay is always decoupled. For L2 decay use Adam.")
        FusedOptimizer.__init__(self, **arguments)
