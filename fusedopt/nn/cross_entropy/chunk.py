"""Cross-entropy of one chunk of a linear layer's logits, forward and backward at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core.operator import Operator
from fusedopt.nn.cross_entropy.operator import CrossEntropyOptions, hits_of
from fusedopt.nn.cross_entropy.prologue import Prologue


def _by_probabilities(
    options: CrossEntropyOptions,
    log_p: Tensor,
    target: Tensor,
    weight: Tensor,
    upstream: Tensor | None,
    z_terms: tuple[Any, Any],
) -> Tensor:
    """The losses. Given `upstream`, `log_p` becomes the gradient of the logits.

    `z_terms` has each row's z-loss, and its derivative by the log of the sum of exponentials.
    """
    wanted = (target.float() * (1 - options.smoothing) + options.smoothing / len(weight)) * weight
    losses = z_terms[0] - (wanted * log_p).sum(1)
    if upstream is not None:
        mass = wanted.sum(1) + z_terms[1]
        log_p.exp_().mul_(mass[:, None]).sub_(wanted).mul_(upstream[:, None])
    return losses


def _by_labels(
    options: CrossEntropyOptions,
    log_p: Tensor,
    shares: Sequence[tuple[Tensor, Any]],
    weight: Tensor,
    upstream: Tensor | None,
    z_terms: tuple[Any, Any],
) -> Tensor:
    """The same for labels, each with its share, without ever making a dense target."""
    ignored, sharp = options.ignore_index, 1 - options.smoothing
    losses, floor = log_p.new_zeros(2, len(log_p))  # `floor` is what smoothing gives each class
    picks = []
    for labels, share in shares:
        losses += share * sharp * F.nll_loss(log_p, labels, weight, None, ignored, None, "none")
        counts = labels != ignored
        floor += counts * (share * options.smoothing / len(weight))
        picks.append((labels * counts, weight[labels * counts] * counts * share))
    counted: Any = sum(amount for _, amount in picks)
    if options.z_loss:
        losses += torch.where(counted != 0, counted * z_terms[0], 0)
    if options.smoothing:
        losses -= torch.where(floor != 0, floor * (log_p * weight).sum(1), 0)
    if upstream is not None:
        mass = floor * weight.sum() + counted * (sharp + z_terms[1])
        grad = log_p.exp_().mul_((mass * upstream)[:, None])
        if options.smoothing:
            grad.addr_(floor * upstream, weight, alpha=-1)
        for labels, amount in picks:
            grad.scatter_add_(1, labels[:, None], (amount * upstream * -sharp)[:, None])
    return losses


class _Chunk(Operator):
    """Each row's loss. Given `upstream`, it also replaces the logits by their gradients.

    The logits, and a target of probabilities, have `options.padding`. It gets gradients of 0.
    """

    name = "cross_entropy_chunk"
    host = "fusedopt.nn.cross_entropy.launch:InPlace"
    options = CrossEntropyOptions
    inputs = (
        "Tensor logits, Tensor target, Tensor? weight, Tensor? mix_target, Tensor? share, "
        "Tensor? upstream, *operands"
    )

    def reference(self, options: CrossEntropyOptions, *inputs: Any) -> Any:
        """With the gradient written by hand: autograd is off inside a `torch.library` operator."""
        padded, target, weight, mix_target, share, upstream, *numbers = inputs
        classes = padded.shape[1] - options.padding
        x = logits = padded[:, :classes]
        chain_rule = None
        if options.formula is not None:
            prologue = Prologue(options.formula, tuple(numbers))
            x, chain_rule = torch.func.vjp(lambda x: prologue(x).float(), logits.float())[:2]
        log_p = x.log_softmax(1, dtype=torch.float32)
        hits = (hits_of(x, target, options.ignore_index),) if options.accuracy else ()
        z_terms: Any = 0, 0
        if options.z_loss:
            log_sums = x.amax(1) - log_p.amax(1)
            z_terms = options.z_loss * log_sums.square(), 2 * options.z_loss * log_sums
        weight = log_p.new_ones(classes) if weight is None else weight.float()
        if target.is_floating_point():
            soft = target[:, :classes]
            losses = _by_probabilities(options, log_p, soft, weight, upstream, z_terms)
        else:
            both = mix_target is not None
            shares = [(target, share), (mix_target, 1 - share)] if both else [(target, 1)]
            losses = _by_labels(options, log_p, shares, weight, upstream, z_terms)
        if upstream is not None:
            logits.copy_(chain_rule(log_p)[0] if chain_rule else log_p)
            padded[:, classes:] = 0
        return losses, *hits

    def accepts(self, options: CrossEntropyOptions, *inputs: Any) -> bool:
        return True  # `linear_cross_entropy` has checked

    def mutated(self, options: CrossEntropyOptions) -> Sequence[int]:
        return (0,)

    def output_places(self, options: CrossEntropyOptions) -> Sequence[int]:
        return range(self.outputs + options.accuracy)


class _OnePassChunk(_Chunk):
    """The same in one pass, for one label and no smoothing.

    It leaves each row's gradients divided by some factor. Those factors are its second output.
    """

    name = "cross_entropy_one_pass_chunk"
    host = "fusedopt.nn.cross_entropy.launch:OnePass"
    outputs = 2

    def reference(self, options: CrossEntropyOptions, *inputs: Any) -> Any:
        losses, *hits = super().reference(options, *inputs)
        return losses, torch.ones_like(losses), *hits


class _NoOptions(NamedTuple):
    pass


class _Rescale(Operator):
    """Multiplies a contiguous tensor in place by a 0-d one, and touches nothing if that is 1."""

    name = "rescale"
    host = "fusedopt.nn.cross_entropy.launch:Rescale"
    options = _NoOptions
    inputs = "Tensor values, Tensor factor"
    outputs = 0

    def reference(self, options: Any, *inputs: Any) -> Any:
        values, factor = inputs
        if not (factor.is_cpu and factor == 1):
            values.mul_(factor)
        return ()

    def accepts(self, options: Any, *inputs: Any) -> bool:
        return inputs[0].is_contiguous()

    def mutated(self, options: Any) -> Sequence[int]:
        return (0,)


CHUNK, ONE_PASS_CHUNK, _RESCALE = _Chunk(), _OnePassChunk(), _Rescale()


def rescale(values: Tensor, factor: Tensor) -> Tensor:
    _RESCALE(_NoOptions(), values, factor)
    return values
