"""Cross-entropy of one chunk of a linear layer's logits, forward and backward at once."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core.operator import Operator
from fusedopt.nn.cross_entropy.api import CrossEntropyOptions


def _by_probabilities(
    options: CrossEntropyOptions,
    log_p: Tensor,
    target: Tensor,
    weight: Tensor,
    upstream: Tensor | None,
) -> Tensor:
    """The losses. Given `upstream`, `log_p` becomes the gradient of the logits."""
    wanted = (target.float() * (1 - options.smoothing) + options.smoothing / len(weight)) * weight
    losses = -(wanted * log_p).sum(1)
    if upstream is not None:
        log_p.exp_().mul_(wanted.sum(1, keepdim=True)).sub_(wanted).mul_(upstream[:, None])
    return losses


def _by_labels(
    options: CrossEntropyOptions,
    log_p: Tensor,
    shares: Sequence[tuple[Tensor, Any]],
    weight: Tensor,
    upstream: Tensor | None,
) -> Tensor:
    """The same for labels, each with its share, without ever making a dense target."""
    ignored, sharp = options.ignore_index, 1 - options.smoothing
    losses, floor = log_p.new_zeros(2, len(log_p))  # `floor` is what smoothing gives each class
    picks = []
    for labels, share in shares:
        losses += share * sharp * F.nll_loss(log_p, labels, weight, None, ignored, None, "none")
        counts = labels != ignored
        floor += counts * (share * options.smoothing / len(weight))
        picks.append((labels * counts, weight[labels * counts] * counts * (share * sharp)))
    if options.smoothing:
        losses -= torch.where(floor != 0, floor * (log_p * weight).sum(1), 0)
    if upstream is not None:
        mass = floor * weight.sum() + sum(amount for _, amount in picks)
        grad = log_p.exp_().mul_((mass * upstream)[:, None])
        if options.smoothing:
            grad.addr_(floor * upstream, weight, alpha=-1)
        for labels, amount in picks:
            grad.scatter_add_(1, labels[:, None], -(amount * upstream)[:, None])
    return losses


class _Chunk(Operator):
    """Each row's loss. Given `upstream`, it also replaces the logits by their gradients."""

    name = "cross_entropy_chunk"
    host = "fusedopt.nn.cross_entropy.launch:InPlace"
    options = CrossEntropyOptions
    inputs = (
        "Tensor logits, Tensor target, Tensor? weight, Tensor? mix_target, Tensor? share, "
        "Tensor? upstream"
    )

    def reference(self, options: CrossEntropyOptions, *inputs: Any, **noise: Any) -> tuple[Tensor]:
        """With the gradient written by hand: autograd is off inside a `torch.library` operator."""
        logits, target, weight, mix_target, share, upstream = inputs
        log_p = logits.log_softmax(1, dtype=torch.float32)
        weight = log_p.new_ones(log_p.shape[1]) if weight is None else weight.float()
        if target.is_floating_point():
            losses = _by_probabilities(options, log_p, target, weight, upstream)
        else:
            both = mix_target is not None
            shares = [(target, share), (mix_target, 1 - share)] if both else [(target, 1)]
            losses = _by_labels(options, log_p, shares, weight, upstream)
        if upstream is not None:
            logits.copy_(log_p)
        return (losses,)

    def accepts(self, options: CrossEntropyOptions, *inputs: Any) -> bool:
        return True  # `linear_cross_entropy` has checked

    def mutated(self, options: CrossEntropyOptions) -> Sequence[int]:
        return (0,)


CHUNK = _Chunk()
