"""Host functions and tilings for cross-entropy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusedopt.nn.cross_entropy import kernels
from fusedopt.runtime.replay.plan import (
    Run,
    Shape,
    Spec,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
    next_power_of_2,
    promoted,
)
from fusedopt.runtime.replay.record import Forward

# A prototype measured best on an H100 with 2,048 classes for 4 warps, on 50,257 classes.
TILE = 2048
MOST_CLASSES_ACROSS = 16  # where positions are contiguous, the tile runs along them


def _classes_last(logits: Spec) -> bool:
    return logits.dim() <= 2 or logits.strides[1] == 1


def _strides_for(logits: Spec) -> Shape:
    """The nearer of the two layouts that the kernels read: classes last, or torch's contiguous."""
    if logits.dim() > 2 and _classes_last(logits):
        return channels_last_strides(logits.shape)
    return contiguous_strides(logits.shape)


@dataclass
class _Problem:
    """What the forward and the backward kernel have in common."""

    options: Any
    logits: Spec
    labels: Sequence[Any]  # the target, the class weights, the second target and its share
    share: Any  # of the first target, where no tensor gives it

    def __post_init__(self) -> None:
        logits = self.logits
        target, weight, self.mix_target, self.share_tensor = self.labels
        layout: tuple[Any, ...]
        self.classes = classes = logits.shape[min(1, logits.dim() - 1)]
        positions = logits.numel() // classes
        across = next_power_of_2(classes)
        if _classes_last(logits):
            # Only the chunks of a linear layer have gaps between their rows.
            stride = logits.strides[0] if logits.dim() == 2 and positions > 1 else classes
            self.block = min(TILE, across)
            self.rows = min(256, TILE // self.block)
            self.tiles = ceil_div(positions, self.rows)
            layout = positions, classes, stride, None
        else:
            each = positions // logits.shape[0]
            self.block = min(MOST_CLASSES_ACROSS, across)
            self.rows = TILE // self.block
            self.tiles = logits.shape[0] * ceil_div(each, self.rows)
            layout = positions, classes, 1, each
        soft = target.dtype != torch.int64
        soft_target, labels = (target, None) if soft else (None, target)
        self.inputs = kernels.Inputs(
            logits, soft_target, labels, self.mix_target, weight, self.share_tensor
        )
        self.numbers = self.share, *layout, self.options.ignore_index, self.options.smoothing
        self.constants: dict[str, Any] = {
            "DENSE": soft or self.options.smoothing > 0,
            "PEEL": self.rows == 1 and (classes % 8 != 0 or layout[2] % 8 != 0),
            "ROWS": self.rows,
            "BLOCK": self.block,
        }

    def launch_losses(self, run: Run, statistics: Any, loss: Spec, divisors: Any) -> None:
        reduction = self.options.reduction
        partials = None if reduction == "none" else run.empty((self.tiles, 4), torch.float32)
        results = statistics, None if partials else loss, partials
        arguments = self.inputs, *results, *self.numbers
        run.launch(kernels.row_losses, self.tiles, *arguments, **self.constants)
        if partials:
            run.launch(
                kernels.reduce_losses,
                1,
                *(partials, self.share_tensor, loss, divisors, self.share, self.tiles),
                warps=8,
                LABELS=2 if self.mix_target else 1,
                MEAN=reduction == "mean",
                BLOCK=TILE,
            )

    def launch_grads(self, run: Run, saved: kernels.Saved, upstream: Spec, result: Spec) -> None:
        run.launch(
            kernels.logit_grads,
            self.tiles * ceil_div(self.classes, self.block),
            *(self.inputs, saved, upstream, result),
            *self.numbers,
            PER_ROW=self.options.reduction == "none",
            **self.constants,
        )


def _labels(run: Run, logits: Spec, target: Spec, *others: Any) -> tuple[Any, ...]:
    """The target in the layout that goes with the logits, and the other inputs contiguous."""
    soft = target.dtype != torch.int64
    target = run.with_strides(target, logits.strides) if soft else run.contiguous(target)
    return target, *map(run.contiguous, others)


def forward(run: Run, options: Any, logits: Spec, *others: Any) -> Forward:
    others, share = others[:-1], others[-1]
    dtype, strides = promoted(logits, *others[:2]), _strides_for(logits)
    logits = run.with_strides(logits, strides)
    logits.strides = strides  # they may differ where a size is 1
    labels = _labels(run, logits, *others)
    positions = logits.shape[:1] + logits.shape[2:] if logits.dim() > 1 else ()
    loss = run.empty(positions if options.reduction == "none" else (), options.out_dtype or dtype)
    statistics = divisors = None
    if run.needs_backward:
        statistics = run.empty((*positions, 3), torch.float32)
        if options.reduction == "mean":
            divisors = run.empty((2 if labels[2] else 1,), torch.float32)
    if not run.shapes_only:
        _Problem(options, logits, labels, share).launch_losses(run, statistics, loss, divisors)
    return Forward((loss,), (logits, *labels, statistics, divisors))


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> tuple[Spec, ...]:
    (logits, *labels, statistics, divisors), (upstream,) = saved, grads
    if upstream is None:
        return ()
    logits.strides = _strides_for(inputs[0])
    result = run.empty(logits.shape, logits.dtype, logits.strides)
    if not run.shapes_only:
        problem = _Problem(options, logits, labels, inputs[-1])
        problem.launch_grads(run, kernels.Saved(statistics, divisors), upstream, result)
    return (result,)


class InPlace:
    """Host function for a chunk of a linear layer's logits, which it turns into gradients."""

    @staticmethod
    def forward(run: Run, options: Any, logits: Spec, *others: Any) -> Forward:
        losses = run.empty(logits.shape[:1], torch.float32)
        if not run.shapes_only:
            *labels, upstream = _labels(run, logits, *others)
            problem = _Problem(options, logits, labels, 1.0)
            statistics = upstream and run.empty((logits.shape[0], 3), torch.float32)
            problem.launch_losses(run, statistics, losses, None)
            if upstream:
                problem.launch_grads(run, kernels.Saved(statistics, None), upstream, logits)
        return Forward((losses,))
