"""Cross-entropy with torch's arguments, and with two labels for Mixup and CutMix."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS, Operator, may_use_kernels
from fusedopt.runtime.compat import torch_autograd

REDUCTIONS = "none", "mean", "sum"


class CrossEntropyOptions(NamedTuple):
    reduction: str
    ignore_index: int
    smoothing: float
    out_dtype: torch.dtype | None


def reference(
    options: CrossEntropyOptions,
    logits: Tensor,
    target: Tensor,
    weight: Any,
    mix_target: Any,
    share: Any,
) -> Tensor:
    """The loss by torch. `share` is the weight of `target` beside `mix_target`."""
    if options.out_dtype:
        logits, weight = (
            t.float() if t is not None and t.dtype in FLOATS else t for t in (logits, weight)
        )

    def loss(target: Tensor) -> Tensor:
        return F.cross_entropy(
            logits,
            target,
            weight,
            ignore_index=options.ignore_index,
            reduction=options.reduction,
            label_smoothing=options.smoothing,
        )

    result = loss(target)
    if mix_target is not None:
        result = (share * result + (1 - share) * loss(mix_target)).to(result.dtype)
    return references.cast(result, options.out_dtype)


def targets_fit(
    options: CrossEntropyOptions,
    logits: tuple[tuple[int, ...], int, torch.dtype],
    target: Tensor,
    weight: Tensor | None,
    mix_target: Tensor | None,
) -> bool:
    """Whether a call is valid for logits of this shape, class dimension and type."""
    shape, class_dim, dtype = logits
    if target.dtype == torch.int64:
        positions = shape[:class_dim] + shape[class_dim + 1 :]
        fits = (
            target.shape == positions
            and (weight is None or weight.dtype == dtype or options.out_dtype is not None)
            and (
                mix_target is None
                or (mix_target.shape, mix_target.dtype) == (positions, torch.int64)
            )
        )
    else:
        fits = (
            target.dtype in FLOATS
            and target.shape == shape
            and options.ignore_index < 0
            and mix_target is None
        )
    return (
        fits
        and dtype in FLOATS
        and (weight is None or (weight.shape == (shape[class_dim],) and weight.dtype in FLOATS))
        and (options.out_dtype is None or options.out_dtype in FLOATS)
        and options.reduction in REDUCTIONS
        and 0 <= options.smoothing <= 1
    )


class _CrossEntropy(Operator):
    name = "cross_entropy"
    host = "fusedopt.nn.cross_entropy.launch"
    options = CrossEntropyOptions
    inputs = (
        "Tensor logits, Tensor target, Tensor? weight, Tensor? mix_target, "
        "Tensor? share_tensor, float share"
    )

    def reference(self, options: CrossEntropyOptions, *inputs: Any, **noise: Any) -> tuple[Tensor]:
        logits, target, weight, mix_target, share_tensor, share = inputs
        share = share if share_tensor is None else share_tensor
        return (reference(options, logits, target, weight, mix_target, share),)

    def accepts(self, options: CrossEntropyOptions, *inputs: Any) -> bool:
        logits, target, weight, mix_target, share, _ = inputs
        described = tuple(logits.shape), min(1, logits.dim() - 1), logits.dtype
        return (
            logits.dim() > 0
            and targets_fit(options, described, target, weight, mix_target)
            and (share is None or (share.dim() == 0 and share.is_floating_point()))
        )


CROSS_ENTROPY = _CrossEntropy()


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


def options_for(
    x: Tensor, reduction: str, ignore_index: int, smoothing: float, out_dtype: torch.dtype | None
) -> CrossEntropyOptions:
    """The options as plain numbers. Autocast gives an fp32 loss on every device."""
    if out_dtype is None and x.dtype in FLOATS and references.autocast_dtype(x):
        out_dtype = torch.float32
    integer: Any = int if torch.compiler.is_compiling() else operator.index  # Dynamo lacks NumPy's
    return CrossEntropyOptions(reduction, integer(ignore_index), float(smoothing), out_dtype)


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
) -> Tensor:
    r"""Cross-entropy, computed in fp32 with no copy of the logits.

    .. math::
        \ell = -\sum_{c=1}^{C} w_c \, q_c \log \mathrm{softmax}(x)_c, \qquad
        q = (1 - \varepsilon) \, t + \varepsilon / C

    Here :math:`t` is one position's target, as a distribution over the :math:`C` classes.

    Args:
        input: The logits :math:`x`, of shape ``[classes]`` or ``[batch, classes, ...]``.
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

    Returns:
        The loss: a scalar, or one value for each position if ``reduction`` is ``"none"``.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> logits, labels = torch.zeros(2, 4), torch.tensor([0, 3])
        >>> fused.cross_entropy(logits, labels, mix_target=labels.roll(1), mix_weight=0.7)
        tensor(1.3863)

    References:
        Szegedy et al., "Rethinking the Inception Architecture for Computer Vision", 2016, for label
        smoothing. Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018.
    """
    unfused = mix_target is None and mix_weight is None and out_dtype is None
    if unfused and not may_use_kernels(input):
        return F.cross_entropy(
            input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )
    if size_average is not None or reduce is not None:
        reduction = torch_autograd.legacy_reduction(size_average, reduce)
    options = options_for(input, reduction, ignore_index, label_smoothing, out_dtype)
    share = checked_share(mix_target, mix_weight, input)
    if differentiates(target, weight, mix_target, share) or not isinstance(target, Tensor):
        return reference(options, input, target, weight, mix_target, share)
    shares = (share, 1.0) if isinstance(share, Tensor) else (None, share)
    return CROSS_ENTROPY(options, input, target, weight, mix_target, *shares)[0]


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    r"""Cross-entropy that makes no copy of the logits, and takes a second label for Mixup.

    .. math::
        \ell = -\sum_{c=1}^{C} w_c \, q_c \log \mathrm{softmax}(x)_c, \qquad
        q = (1 - \varepsilon) \, t + \varepsilon / C

    Here :math:`t` is one position's target, as a distribution over the :math:`C` classes.

    A subclass of :class:`torch.nn.CrossEntropyLoss`, with the same arguments and ``state_dict``.

    Args:
        weight: The weight :math:`w_c` of each class.
        size_average: Deprecated, as in torch. Use ``reduction``.
        ignore_index: A class index whose positions add nothing to the loss or to its gradient.
        reduce: Deprecated, as in torch. Use ``reduction``.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. For class indices, a mean divides by the
            total weight of the targets that count.
        label_smoothing: The amount :math:`\varepsilon` of smoothing, from 0 to 1.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> criterion = fusedopt.nn.CrossEntropyLoss(label_smoothing=0.1)
        >>> criterion(torch.zeros(2, 4), torch.tensor([0, 3]))
        tensor(1.3863)

    References:
        Szegedy et al., "Rethinking the Inception Architecture for Computer Vision", 2016, for label
        smoothing. Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018.
    """

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        mix_target: Tensor | None = None,
        mix_weight: float | Tensor | None = None,
    ) -> Tensor:
        """Compute the loss.

        Args:
            input: The logits :math:`x`, of shape ``[classes]`` or ``[batch, classes, ...]``.
            target: Class indices, in the shape of ``input`` less its classes, or probabilities in
                the shape of ``input``.
            mix_target: A second tensor of class indices, for Mixup and CutMix. The result is then
                ``mix_weight * loss(target) + (1 - mix_weight) * loss(mix_target)``.
            mix_weight: The share of ``target``, from 0 to 1. In a CUDA graph, make it a 0-d GPU
                tensor.

        Returns:
            The loss: a scalar, or one value for each position if ``reduction`` is ``"none"``.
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
        )
