"""Cross-entropy with torch's arguments, two labels, a function of the logits, and a z-loss."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS, may_use_kernels
from fusedopt.nn.cross_entropy.operator import (
    CROSS_ENTROPY,
    CrossEntropyOptions,
    reduced,
    reference,
)
from fusedopt.nn.cross_entropy.prologue import Prologue, as_prologue, checked_number, prologue_for
from fusedopt.runtime.compat import torch_autograd

LogitTransform = Callable[[Tensor], Tensor] | None
# What a module that an earlier release pickled lacks.
_NEWER_SETTINGS = {"softcap": None, "logit_scale": None, "logit_transform": None, "z_loss": 0.0}


def checked_share(mix_target: Tensor | None, mix_weight: Any, like: Tensor) -> Any:
    """`mix_weight` as a float or as a tensor beside `like`."""
    if (mix_target is None) != (mix_weight is None):
        raise ValueError("mix_target and mix_weight must be given together")
    if mix_weight is None:
        return 1.0
    if isinstance(mix_weight, Tensor):
        return mix_weight.to(like.device, non_blocking=mix_weight.is_cpu)
    if not 0 <= mix_weight <= 1:
        raise ValueError(f"mix_weight must be between 0.0 and 1.0. Got: {mix_weight}")
    if torch.compiler.is_compiling():  # a float argument would be compiled in as a constant
        return like.new_ones((), dtype=torch.float32) * mix_weight
    return float(mix_weight)


def checked_z_loss(z_loss: Any) -> float:
    if checked_number("z_loss", z_loss) < 0:
        raise ValueError(f"z_loss must not be negative, but got {z_loss}")
    return float(z_loss)


def options_for(
    x: Tensor,
    target: Any,
    prologue: Prologue,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    out_dtype: torch.dtype | None = None,
    z_loss: float = 0.0,
    return_accuracy: bool = False,
) -> CrossEntropyOptions:
    """The options as plain numbers. Autocast gives an fp32 loss on every device."""
    if z_loss != 0:
        z_loss = checked_z_loss(z_loss)
    if return_accuracy and isinstance(target, Tensor) and target.is_floating_point():
        raise ValueError("accuracy needs a target of class indices, but got probabilities")
    if out_dtype is None and x.dtype in FLOATS:
        if references.autocast_dtype(x):
            out_dtype = torch.float32
        elif (z_loss or prologue.formula is not None) and isinstance(target, Tensor):
            # With an `out_dtype` the reference computes in fp32, as the kernels do.
            dtype = torch.promote_types(prologue.dtype(x.dtype), target.dtype)
            out_dtype = dtype if dtype in FLOATS else None
    integer: Any = int if torch.compiler.is_compiling() else operator.index  # Dynamo lacks NumPy's
    numbers = integer(ignore_index), float(label_smoothing), out_dtype, float(z_loss)
    return CrossEntropyOptions(reduction, *numbers, bool(return_accuracy), prologue.formula)


def with_accuracy(
    options: CrossEntropyOptions, loss: Tensor, hits: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    return loss, reduced(hits.detach(), target != options.ignore_index, options.reduction)


def differentiates(*tensors: Any) -> bool:
    """Whether any of these needs a gradient. The kernels give only that of the logits."""
    return torch.is_grad_enabled() and any(
        isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors
    )


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    mix_target: Tensor | None = None,
    mix_weight: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    logit_scale: float | None = None,
    logit_transform: LogitTransform = None,
    z_loss: float = 0.0,
    return_accuracy: bool = False,
) -> Any:
    r"""Cross-entropy, computed in fp32 with no copy of the logits.

    .. math::
        \ell = -\sum_{c=1}^{C} w_c \, q_c \log \mathrm{softmax}(x)_c
        + z \Big(\log \sum_{c=1}^{C} e^{x_c}\Big)^2, \qquad
        q = (1 - \varepsilon) \, t + \varepsilon / C

    Here :math:`t` is one position's target, as a distribution over the :math:`C` classes, and
    :math:`x` its logits after ``logit_transform``, ``logit_scale`` and ``softcap``.

    Args:
        input: The logits, of shape ``[classes]`` or ``[batch, classes, ...]``.
        target: Class indices, in the shape of ``input`` less its classes, or probabilities in the
            shape of ``input``.
        weight: The weight :math:`w_c` of each class.
        size_average: Deprecated, as in torch. Use ``reduction``.
        ignore_index: A class index whose positions add nothing to the loss or to its gradient.
        reduce: Deprecated, as in torch. Use ``reduction``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. For class indices, a mean divides by the
            total weight of the targets that count.
        label_smoothing: The amount :math:`\varepsilon` of smoothing, from 0 to 1.
        mix_target: A second tensor of class indices, for Mixup and CutMix. The result is then
            ``mix_weight * loss(target) + (1 - mix_weight) * loss(mix_target)``.
        mix_weight: The share of ``target``, from 0 to 1. In a CUDA graph, make it a 0-d GPU tensor.
        out_dtype: The type of the loss. ``torch.float32`` gives the loss of the logits cast to
            fp32, and is the default under autocast.
        softcap: Caps the logits at :math:`\pm s`, as :math:`s \tanh(x / s)`.
        logit_scale: A number that multiplies the logits, before the cap.
        logit_transform: Any elementwise function of the logits, applied before the scale. It is
            traced into the kernels, and its derivative is derived.
        z_loss: The factor :math:`z`. A position's z-loss has the weight of its label.
        return_accuracy: Whether to tell also how often ``target`` is the argmax of :math:`x`.

    Returns:
        The loss: a scalar, or one value for each position if ``reduction`` is ``"none"``. With
        ``return_accuracy``, the loss and an fp32 accuracy that is reduced alike: the fraction of
        the positions that count, their number, or 1 and 0 for each.

    Raises:
        TraceError: If ``logit_transform`` is not elementwise.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> logits, labels = torch.zeros(2, 4), torch.tensor([0, 3])
        >>> fused.cross_entropy(logits, labels, mix_target=labels.roll(1), mix_weight=0.7)
        tensor(1.3863)
        >>> fused.cross_entropy(logits, labels, softcap=30.0, z_loss=1e-4, return_accuracy=True)
        (tensor(1.3865), tensor(0.5000))

    References:
        Szegedy et al., "Rethinking the Inception Architecture for Computer Vision", 2016, for label
        smoothing. Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018. Chowdhery et
        al., "PaLM", 2022, for the z-loss. Gemma Team, "Gemma 2", 2024, for the soft cap.
    """
    first = as_prologue(logit_transform)
    if first is None:
        input = logit_transform(input.clone())  # type: ignore[misc]  # it may work in place
    prologue = prologue_for(first, logit_scale, softcap)
    plain = mix_target is None and mix_weight is None and out_dtype is None and z_loss == 0
    if plain and not (may_use_kernels(input) or return_accuracy or prologue.formula is not None):
        return F.cross_entropy(
            input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )
    if size_average is not None or reduce is not None:
        reduction = torch_autograd.legacy_reduction(size_average, reduce)
    settings = reduction, ignore_index, label_smoothing, out_dtype, z_loss, return_accuracy
    options = options_for(input, target, prologue, *settings)
    share = checked_share(mix_target, mix_weight, input)
    labels, numbers = (target, weight, mix_target), prologue.numbers
    if differentiates(*labels, share) or not isinstance(target, Tensor):
        outputs: Any = reference(options, input, *labels, share, numbers)
    else:
        shares = (share, 1.0) if isinstance(share, Tensor) else (None, share)
        outputs = CROSS_ENTROPY(options, input, *labels, *shares, *numbers)
    return with_accuracy(options, outputs[0], outputs[1], target) if return_accuracy else outputs[0]


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    r"""Cross-entropy that makes no copy of the logits, and takes a second label for Mixup.

    .. math::
        \ell = -\sum_{c=1}^{C} w_c \, q_c \log \mathrm{softmax}(x)_c
        + z \Big(\log \sum_{c=1}^{C} e^{x_c}\Big)^2, \qquad
        q = (1 - \varepsilon) \, t + \varepsilon / C

    Here :math:`t` is one position's target, as a distribution over the :math:`C` classes, and
    :math:`x` its logits after ``logit_transform``, ``logit_scale`` and ``softcap``.

    A subclass of :class:`torch.nn.CrossEntropyLoss`, with its arguments and ``state_dict``.

    Args:
        weight: The weight :math:`w_c` of each class.
        size_average: Deprecated, as in torch. Use ``reduction``.
        ignore_index: A class index whose positions add nothing to the loss or to its gradient.
        reduce: Deprecated, as in torch. Use ``reduction``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. For class indices, a mean divides by the
            total weight of the targets that count.
        label_smoothing: The amount :math:`\varepsilon` of smoothing, from 0 to 1.
        softcap: Caps the logits at :math:`\pm s`, as :math:`s \tanh(x / s)`.
        logit_scale: A number that multiplies the logits, before the cap.
        logit_transform: Any elementwise function of the logits, applied before the scale. It is
            traced into the kernels, and its derivative is derived.
        z_loss: The factor :math:`z`. A position's z-loss has the weight of its label.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> criterion = fusedopt.nn.CrossEntropyLoss(label_smoothing=0.1)
        >>> criterion(torch.zeros(2, 4), torch.tensor([0, 3]))
        tensor(1.3863)

    References:
        Szegedy et al., "Rethinking the Inception Architecture for Computer Vision", 2016, for label
        smoothing. Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018. Chowdhery et
        al., "PaLM", 2022, for the z-loss. Gemma Team, "Gemma 2", 2024, for the soft cap.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        softcap: float | None = None,
        logit_scale: float | None = None,
        logit_transform: LogitTransform = None,
        z_loss: float = 0.0,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        # To raise now, and not in a step.
        prologue_for(as_prologue(logit_transform), logit_scale, softcap)
        self.softcap, self.logit_scale, self.z_loss = softcap, logit_scale, checked_z_loss(z_loss)
        self.logit_transform = logit_transform

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, default in _NEWER_SETTINGS.items():
            if not hasattr(self, name):
                setattr(self, name, default)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mix_target: Tensor | None = None,
        mix_weight: float | Tensor | None = None,
        return_accuracy: bool = False,
    ) -> Any:
        """Compute the loss.

        Args:
            input: The logits, of shape ``[classes]`` or ``[batch, classes, ...]``.
            target: Class indices, in the shape of ``input`` less its classes, or probabilities in
                the shape of ``input``.
            mix_target: A second tensor of class indices, for Mixup and CutMix. The result is then
                ``mix_weight * loss(target) + (1 - mix_weight) * loss(mix_target)``.
            mix_weight: The share of ``target``, from 0 to 1. In a CUDA graph, make it a 0-d GPU
                tensor.
            return_accuracy: Whether to tell also how often ``target`` is the argmax of :math:`x`.

        Returns:
            The loss: a scalar, or one value for each position if ``reduction`` is ``"none"``. With
            ``return_accuracy``, the loss and an fp32 accuracy that is reduced alike.
        """
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            mix_target=mix_target,
            mix_weight=mix_weight,
            softcap=self.softcap,
            logit_scale=self.logit_scale,
            logit_transform=self.logit_transform,
            z_loss=self.z_loss,
            return_accuracy=return_accuracy,
        )
