"""The operator `fusedopt::cross_entropy`, and its reference in PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import binding, references
from fusedopt.nn.core.operator import FLOATS, Operator
from fusedopt.nn.cross_entropy.prologue import Prologue
from fusedopt.tracing.formula import Formula

REDUCTIONS = "none", "mean", "sum"


class CrossEntropyOptions(NamedTuple):
    reduction: str
    ignore_index: int
    smoothing: float
    out_dtype: torch.dtype | None
    z_loss: float = 0.0
    accuracy: bool = False  # a last output says of each row whether its label is its argmax
    formula: Formula | None = None  # the prologue's; its numbers are inputs
    padding: int = 0  # how many of a row's last elements are no classes


def label_weights(target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """What each position counts for in a mean. Without class weights, these are booleans."""
    counts = target != ignore_index
    if weight is None:
        return counts
    # Clamped, so that the loss is what reports a target out of range.
    return weight[target.clamp(0, len(weight) - 1)] * counts


def reduced(each: Tensor, weights: Tensor, reduction: str) -> Tensor:
    """A value for each position, already times its weight, reduced as torch's losses do."""
    if reduction == "none":
        return each
    return each.sum() if reduction == "sum" else each.sum() / weights.sum()


def _z_loss(options: CrossEntropyOptions, log_sums: Tensor, target: Tensor, weight: Any) -> Tensor:
    if target.is_floating_point():
        weights = torch.ones_like(log_sums)
    else:
        weights = label_weights(target, weight, options.ignore_index).view_as(log_sums)
    # `where` also stops the NaN gradients of a mean over no position.
    squares = torch.where(weights != 0, log_sums, 0).square()
    return reduced(options.z_loss * squares * weights, weights, options.reduction)


def hits_of(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """1 for each position that counts and whose label is its argmax, and 0 for the others."""
    best = logits.argmax(min(1, logits.dim() - 1))
    return ((best == target.view_as(best)) & (best != ignore_index)).float()


def reference(
    options: CrossEntropyOptions,
    logits: Tensor,
    target: Tensor,
    weight: Any,
    mix_target: Any,
    share: Any,
    numbers: Sequence[float] = (),
) -> tuple[Tensor, ...]:
    """The outputs by torch. `share` is the weight of `target` beside `mix_target`."""
    if options.out_dtype:
        logits, weight = (
            t.float() if t is not None and t.dtype in FLOATS else t for t in (logits, weight)
        )
    if options.formula is not None:
        logits = Prologue(options.formula, tuple(numbers))(logits)
        logits = logits.float() if options.out_dtype and logits.dtype in FLOATS else logits

    def loss(target: Tensor) -> Tensor:
        plain = F.cross_entropy(
            logits,
            target,
            weight,
            ignore_index=options.ignore_index,
            reduction=options.reduction,
            label_smoothing=options.smoothing,
        )
        if not options.z_loss:
            return plain
        return plain + _z_loss(options, logits.logsumexp(min(1, logits.dim() - 1)), target, weight)

    result = loss(target)
    if mix_target is not None:
        result = (share * result + (1 - share) * loss(mix_target)).to(result.dtype)
    result = references.cast(result, options.out_dtype)
    return (
        (result, hits_of(logits, target, options.ignore_index)) if options.accuracy else (result,)
    )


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


def computable(formula: Formula | None, logits: Tensor, numbers: Sequence[float]) -> bool:
    """Whether the kernels can compute a prologue for logits of this tensor's type."""
    return formula is None or binding.supports(formula, (logits, *numbers))


class _CrossEntropy(Operator):
    name = "cross_entropy"
    host = "fusedopt.nn.cross_entropy.launch"
    options = CrossEntropyOptions
    inputs = (
        "Tensor logits, Tensor target, Tensor? weight, Tensor? mix_target, "
        "Tensor? share_tensor, float share, *operands"
    )

    def reference(self, options: CrossEntropyOptions, *inputs: Any) -> Any:
        logits, target, weight, mix_target, share_tensor, share, *numbers = inputs
        share = share if share_tensor is None else share_tensor
        return reference(options, logits, target, weight, mix_target, share, numbers)

    def accepts(self, options: CrossEntropyOptions, *inputs: Any) -> bool:
        logits, target, weight, mix_target, share, _, *numbers = inputs
        described = tuple(logits.shape), min(1, logits.dim() - 1), logits.dtype
        return (
            logits.dim() > 0
            and targets_fit(options, described, target, weight, mix_target)
            and (share is None or (share.dim() == 0 and share.is_floating_point()))
            and computable(options.formula, logits, numbers)
        )

    def output_places(self, options: CrossEntropyOptions) -> Sequence[int]:
        return range(2 if options.accuracy else 1)


CROSS_ENTROPY = _CrossEntropy()
