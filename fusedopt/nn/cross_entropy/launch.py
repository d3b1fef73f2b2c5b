"""Host functions for cross-entropy, and for the chunks of the linear loss."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusedopt.nn.core.binding import bind
from fusedopt.nn.cross_entropy import chunk_kernels, grad_kernels, kernels, tiling
from fusedopt.nn.cross_entropy.elements import Inputs, PrologueCode
from fusedopt.nn.cross_entropy.grad_kernels import Saved
from fusedopt.runtime.replay.plan import (
    Run,
    Shape,
    Spec,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
    promoted,
)
from fusedopt.runtime.replay.record import Forward
from fusedopt.tracing.formula import MOST_CACHED, Formula

# From estimates for an H100.
REDUCED_TILES = 4096  # at a time: enough loads in flight to keep one multiprocessor busy
ONE_PASS_BLOCK = 4096  # of a row, so that its maximum is shared among the warps only seldom
RESCALE_BLOCK, RESCALE_PROGRAMS = 2048, 16  # the second for each multiprocessor


def _classes_last(logits: Spec) -> bool:
    return logits.dim() <= 2 or logits.strides[1] == 1


def _strides_for(logits: Spec) -> Shape:
    """The nearer of the two layouts that the kernels read: classes last, or torch's contiguous."""
    if logits.dim() > 2 and _classes_last(logits):
        return channels_last_strides(logits.shape)
    return contiguous_strides(logits.shape)


@functools.lru_cache(MOST_CACHED)
def _code(formula: Formula, dtype: torch.dtype) -> PrologueCode:
    numbers = formula.operands - 1
    logits = Spec(0, (1,), (1,), dtype, requires_grad=True)
    bound = bind(formula, [logits, *[1.0] * numbers], (1,), False, saves_outputs=False)
    return PrologueCode(bound.forward, bound.backward((True,), (True, *[False] * numbers)))


class _Problem:
    """What the forward and the backward kernels have in common."""

    def __init__(
        self, options: Any, logits: Spec, labels: Sequence[Any], numbers: Sequence[Any]
    ) -> None:
        """`labels` has the target, the class weights, the second target and its share.

        `numbers` has the share where no tensor gives it, and then those of the prologue.
        """
        self.options, self.logits = options, logits
        self.width = logits.shape[min(1, logits.dim() - 1)]
        self.classes, self.positions = self.width - options.padding, logits.numel() // self.width
        self.class_stride = None if _classes_last(logits) else self.positions // logits.shape[0]
        target, weight, mix_target, share = labels
        soft, hard = (None, target) if target.dtype == torch.int64 else (target, None)
        amounts = numbers[0], options.smoothing or None, options.z_loss or None
        self.inputs = Inputs(logits, soft, hard, mix_target, weight, share, *amounts)
        self.operands = tuple(numbers[1:]) or None
        self.code = options.formula and _code(options.formula, logits.dtype)

    def tiles(self, rows: int) -> int:
        if self.class_stride is None:
            return ceil_div(self.positions, rows)
        return self.logits.shape[0] * ceil_div(self.class_stride, rows)

    def launch_losses(self, run: Run, saved: Saved, loss: Spec, hits: Spec | None) -> None:
        options, inputs = self.options, self.inputs
        if self.class_stride is None:
            tile = tiling.row_tile(self.classes, self.width, self.logits.element_size())
        else:
            tile = tiling.strided_tiles(self.classes, self.class_stride)[0]
        tiles, labels = self.tiles(tile.ROWS), 2 if inputs.mix_labels else 1
        each = options.reduction == "none"
        partials = None if each else run.empty((tiles, labels, 2), torch.float32)
        results = kernels.Results(*saved[:2], loss if each else None, partials, hits)
        strides = self.width, self.class_stride
        run.launch(
            kernels.row_losses,
            tiles,
            *(inputs, self.operands, results, self.positions, self.classes, *strides),
            options.ignore_index,
            **tile._asdict(),
            CODE=self.code,
        )
        if partials:
            run.launch(
                kernels.reduce_losses,
                1,
                *(partials, inputs.share_tensor, loss, saved.divisors, inputs.share, tiles),
                warps=16,
                LABELS=labels,
                MEAN=options.reduction == "mean",
                BLOCK=REDUCED_TILES,
            )

    def launch_grads(self, run: Run, saved: Saved, upstream: Spec, result: Spec) -> None:
        options, each = self.options, self.options.reduction == "none"
        saved = saved._replace(row_upstream=upstream) if each else saved._replace(upstream=upstream)
        tensors = self.inputs, self.operands, saved, result
        if self.class_stride is None:
            vector = tiling.vector_for(self.width, self.logits.element_size())
            length = tiling.GRAD_TILE if self.width >= tiling.GRAD_TILE else vector
            run.launch(
                grad_kernels.logit_grads,
                ceil_div(self.logits.numel(), tiling.GRAD_TILE),
                *(*tensors, self.positions, self.classes, self.width, options.ignore_index),
                RUNS=tiling.GRAD_TILE // length,
                RUN=length,
                VECTOR=vector,
                STRADDLES=self.width % length != 0,
                PADDED=options.padding > 0,
                CODE=self.code,
            )
        else:
            tile, (rows, block) = tiling.strided_tiles(self.classes, self.class_stride)
            run.launch(
                grad_kernels.strided_logit_grads,
                self.tiles(rows) * ceil_div(self.classes, tiling.GRAD_SPAN),
                *(*tensors, self.classes, self.class_stride, options.ignore_index),
                ROWS=rows,
                BLOCK=block,
                SPAN=tiling.GRAD_SPAN,
                UNIT=tile.UNIT,
                CODE=self.code,
            )


def _labels(run: Run, logits: Spec, target: Spec, *others: Any) -> tuple[Any, ...]:
    """The target in the layout that goes with the logits, and the other inputs contiguous."""
    soft = target.dtype != torch.int64
    target = run.with_strides(target, logits.strides) if soft else run.contiguous(target)
    return target, *map(run.contiguous, others)


def _to_save(run: Run, options: Any, positions: Shape, labels: Sequence[Any]) -> Saved:
    """The buffers that backward needs."""
    target, weight, mix_target, _ = labels
    uneven = target.dtype != torch.int64 or (weight is not None and options.smoothing != 0)
    mean = options.reduction == "mean"
    return Saved(
        run.empty((*positions, 2), torch.float32),
        run.empty(positions, torch.float32) if uneven else None,
        run.empty((2 if mix_target else 1,), torch.float32) if mean else None,
    )


def _outputs(*specs: Spec | None) -> tuple[Spec, ...]:
    return tuple(spec for spec in specs if spec)


def forward(run: Run, options: Any, logits: Spec, *others: Any) -> Forward:
    dtype, strides = promoted(logits, *others[:2]), _strides_for(logits)
    logits = run.with_strides(logits, strides)
    logits.strides = strides  # they may differ where a size is 1
    labels = _labels(run, logits, *others[:4])
    positions = logits.shape[:1] + logits.shape[2:] if logits.dim() > 1 else ()
    loss = run.empty(positions if options.reduction == "none" else (), options.out_dtype or dtype)
    hits = run.empty(positions, torch.float32) if options.accuracy else None
    saved = _to_save(run, options, positions, labels) if run.needs_backward else Saved()
    if not run.shapes_only:
        _Problem(options, logits, labels, others[4:]).launch_losses(run, saved, loss, hits)
    return Forward(_outputs(loss, hits), (logits, *labels, *saved[:3]))


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> tuple[Spec, ...]:
    logits, upstream = saved[0], grads[0]
    if upstream is None:
        return ()
    logits.strides = _strides_for(inputs[0])
    result = run.empty(logits.shape, logits.dtype, logits.strides)
    if not run.shapes_only:
        problem = _Problem(options, logits, saved[1:5], inputs[5:])
        problem.launch_grads(run, Saved(*saved[5:]), upstream, result)
    return (result,)


def _chunk(run: Run, options: Any, logits: Spec, others: Sequence[Any]) -> tuple[Any, ...]:
    """A chunk's problem, its labels, and its upstream gradient."""
    *labels, upstream = _labels(run, logits, *others[:5])
    return _Problem(options, logits, labels, (1.0, *others[5:])), labels, upstream


class InPlace:
    """Host function for a chunk of a linear layer's logits, which it turns into gradients."""

    @staticmethod
    def forward(run: Run, options: Any, logits: Spec, *others: Any) -> Forward:
        losses = run.empty(logits.shape[:1], torch.float32)
        hits = run.empty(logits.shape[:1], torch.float32) if options.accuracy else None
        if not run.shapes_only:
            problem, labels, upstream = _chunk(run, options, logits, others)
            saved = _to_save(run, options, logits.shape[:1], labels) if upstream else Saved()
            problem.launch_losses(run, saved, losses, hits)
            if upstream:
                problem.launch_grads(run, saved, upstream, logits)
        return Forward(_outputs(losses, hits))


class OnePass:
    """The same, for gradients that still lack a factor for each row."""

    @staticmethod
    def forward(run: Run, options: Any, logits: Spec, *others: Any) -> Forward:
        losses, factors = (run.empty(logits.shape[:1], torch.float32) for _ in range(2))
        hits = run.empty(logits.shape[:1], torch.float32) if options.accuracy else None
        if not run.shapes_only:
            problem, _, upstream = _chunk(run, options, logits, others)
            run.launch(
                chunk_kernels.relative_grads,
                problem.positions,
                *(problem.inputs, problem.operands, upstream, losses, factors, hits),
                *(problem.classes, problem.width, options.ignore_index),
                BLOCK=ONE_PASS_BLOCK,
                CODE=problem.code,
            )
        return Forward(_outputs(losses, factors, hits))


class Rescale:
    @staticmethod
    def forward(run: Run, options: Any, values: Spec, factor: Spec) -> Forward:
        if not run.shapes_only:
            count, most = values.numel(), RESCALE_PROGRAMS * run.gpu.multiprocessors
            programs = min(ceil_div(count, RESCALE_BLOCK), most)
            run.launch(chunk_kernels.rescale, programs, values, factor, count, BLOCK=RESCALE_BLOCK)
        return Forward((), noise=values)  # with no output, a recording needs some other layout
