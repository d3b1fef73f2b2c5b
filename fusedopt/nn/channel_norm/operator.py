"""The one operator behind BatchNorm, GroupNorm and InstanceNorm, inside any formula.

A non-reentrant checkpoint ends its recomputation by raising, as soon as the last tensor has been
saved again. Whether a buffer then advances a second time depends on whether it is updated before
that. In torch it is, except by an instance norm after which nothing is saved.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from fusedopt.nn.channel_norm import reference
from fusedopt.nn.channel_norm.norm import (
    ChannelNorm,
    is_channels_last,
    is_well_formed,
    stays_channels_last,
)
from fusedopt.nn.channel_norm.operands import (
    FIXED_INPUTS,
    bound,
    have_lanes,
    is_whole,
    kernel_strides,
    operands_of,
)
from fusedopt.nn.core import layouts, references
from fusedopt.nn.core.autograd import Retrace
from fusedopt.nn.core.binding import supports
from fusedopt.nn.core.formula_operator import FormulaOperator
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.core.operator import FLOATS, may_use_kernels
from fusedopt.nn.pointwise.operator import lone_dropout
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat import torch_autograd
from fusedopt.tracing.formula import Formula, normalized, trace

ALONE = trace(normalized, 1)  # the formula of a norm with nothing around it

_TRACKER = ModuleTracker()  # only for `is_bw`, torch's public way to tell a backward pass
_BUFFERS = 3, 4, 5  # among the inputs
# The operations that save no tensor for torch's backward. A product with a number is one more.
_LINEAR = "number", "add", "sub", "neg", "cast", "type_as", "assign"


class ChannelNormOptions(NamedTuple):
    """A formula, and the fields of a `ChannelNorm` that are no inputs."""

    formula: Formula
    kind: str
    groups: int
    use_input_stats: bool
    cumulative: bool
    eps: float
    in_place: bool = False  # even under a dispatch mode, the kernels write to the real buffers


def apply(formula: Formula, norm: ChannelNorm, *operands: Any) -> Sequence[Tensor]:
    """The outputs of a formula whose `normalized(value)` is this norm, with its weight and bias.

    It is right for any operands. The kernels serve it if the first is a full-size tensor that
    reaches the norm, and each other one is full-size or constant over the positions.
    """
    x = operands[0]
    if not may_use_kernels(x):
        return _by_reference(formula, norm, operands)
    options = ChannelNormOptions(formula, *norm[:5])
    if norm.kind == "instance" and norm.running_mean is not None and _updates_copies(options):
        return _tracked_after_saving(options, norm, operands)
    outputs = CHANNEL_NORM(options, x, *norm[5:], *operands[1:])
    # Any further output is an intermediate that backward keeps.
    return outputs if len(outputs) == formula.outputs else outputs[: formula.outputs]


def _by_reference(formula: Formula, norm: ChannelNorm, operands: Sequence[Any]) -> tuple[Any, ...]:
    """By torch's operators, around a norm that still runs on its kernels where it can."""
    if formula is ALONE:
        return (reference.normalize(norm, operands[0]),)
    if not _has_a_bare_norm(formula):
        raise ValueError("the formula needs a `normalized(value)` with no weight and no bias")
    if len(operands) > 1 and norm.running_mean is not None and norm.use_input_stats:
        _check_combinable(formula, operands)
    return evaluate(formula, operands, lambda value, *_: apply(ALONE, norm, value)[0], lone_dropout)


def _has_a_bare_norm(formula: Formula) -> bool:
    weight, bias = formula.parameters  # torch 2.11's Dynamo cannot compare the pair
    return formula.has_norm and weight is None and bias is None


def _check_combinable(formula: Formula, operands: Sequence[Any]) -> None:
    """Raise what the epilogue would, before the norm updates its statistics."""
    for result in formula.results:
        given = [operands[source] for source in formula.sources[result]]
        tensors = [each for each in given if isinstance(each, Tensor) and each.dim() > 0]
        for other in tensors[1:]:
            if other.shape != tensors[0].shape:
                torch.broadcast_tensors(*tensors)
            if other.device != tensors[0].device:
                torch.add(tensors[0].new_empty(0), other.new_empty(0))


def _split(options: ChannelNormOptions, inputs: Sequence[Any]) -> tuple[ChannelNorm, Sequence[Any]]:
    """The norm and the formula's operands, from the operator's inputs."""
    return ChannelNorm(*options[1:6], *inputs[1:FIXED_INPUTS]), operands_of(inputs)


def _has_torchs_strides(kind: str, x: Tensor) -> bool:
    """Whether the kernels' layout suits. A batch norm may keep any order, as cuDNN decides."""
    if is_channels_last(x):
        return stays_channels_last(x)
    return kind != "batch" or x.is_contiguous() or layouts.in_order(x, range(x.dim()))


def _have_the_kernels_layout(formula: Formula, kind: str, operands: Sequence[Any]) -> bool:
    """Whether torch would lay out the norm's result as the kernels do, and the dropout's too."""
    x = operands[0]
    for at in formula.prologue_operands:
        if is_whole(operands[at], x.shape) and not (
            _has_torchs_strides(kind, operands[at])
            and is_channels_last(operands[at]) == is_channels_last(x)
        ):
            return False
    if formula.dropout is None:
        return True
    given = [operands[at] for at in formula.sources[formula.dropout]]
    others = [each for each in given if is_whole(each, x.shape) and each.stride() != x.stride()]
    if not others and (x.is_contiguous() or is_channels_last(x)):
        return True
    strides = kernel_strides(x)
    dropped = layouts.step_strides(formula, operands, x.shape, lambda _: strides)[formula.dropout]
    return all(n == 1 or a == b for n, a, b in zip(x.shape, dropped, strides, strict=True))


def _recomputing() -> bool:
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def _torch_updates_after_saving(options: ChannelNormOptions) -> bool:
    formula = options.formula
    if options.kind != "instance":
        return False
    return all(
        step.op in _LINEAR
        or (step.op in ("mul", "div") and formula.steps[step.args[1]].op == "number")
        for step in formula.steps[formula.norm :][1:]
    )


def _updates_copies(options: ChannelNormOptions) -> bool:
    # Under a dispatch mode the operator works on copies anyway.
    late = options.use_input_stats and _recomputing() and _torch_updates_after_saving(options)
    return late and not torch_autograd.watched()


def _tracked_after_saving(
    options: ChannelNormOptions, norm: ChannelNorm, operands: Sequence[Any]
) -> Sequence[Tensor]:
    """An instance norm with running statistics, which a recomputation advances as in torch."""
    buffers: Any = norm.running_mean, norm.running_var
    mean, variance = copies = [buffer.clone() for buffer in buffers]
    inputs = norm._replace(running_mean=mean, running_var=variance)[5:]
    outputs = CHANNEL_NORM(options, operands[0], *inputs, *operands[1:])
    for buffer, updated in zip(buffers, copies, strict=True):
        buffer.data.copy_(updated)
    return outputs[: options.formula.outputs]


class _ChannelNorm(FormulaOperator):
    name = "channel_norm"
    host = "fusedopt.nn.channel_norm.launch"
    options = ChannelNormOptions
    inputs = (
        "Tensor x, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var,"
        " Tensor? num_batches_tracked, float momentum, *operands"
    )
    # As in torch, which also saves the buffers: a bump would break an earlier call that it served.
    bumps_versions = False

    def reference(self, options: ChannelNormOptions, *inputs: Any) -> tuple[Any, ...]:
        return _by_reference(options.formula, *_split(options, inputs))

    def accepts(self, options: ChannelNormOptions, *inputs: Any) -> bool:
        formula, (norm, operands), x = options.formula, _split(options, inputs), inputs[0]
        if not _has_a_bare_norm(formula):
            return False
        statistics, counter = (norm.running_mean, norm.running_var), norm.num_batches_tracked
        floats = x, norm.weight, norm.bias, *statistics
        any_float = norm.kind == "group" and references.autocasting(x)
        return (
            is_well_formed(norm, x.shape, x.dtype, any_float)
            and all(tensor is None or tensor.dtype in FLOATS for tensor in floats)
            and all(tensor is None or tensor.is_contiguous() for tensor in statistics)
            and (counter is None or (counter.dtype == torch.int64 and counter.numel() == 1))
            # With one element to a lane, the kernels' partial results would outweigh the data.
            and (x.dim() > 2 or norm.kind != "group" or forced_backend() is not None)
            and supports(formula, operands)
            and have_lanes(formula, operands)
            and _have_the_kernels_layout(formula, norm.kind, operands)
        )

    def operands(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return operands_of(inputs)

    def mutated(self, options: ChannelNormOptions) -> Sequence[int]:
        return _BUFFERS if options.use_input_stats and not options.in_place else ()

    def _traced(self, options: Any, inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        if _recomputing() and not _torch_updates_after_saving(options):
            # Otherwise the operator would update copies, and the copying back might not be reached.
            options = options._replace(in_place=True)
        compiling = torch.compiler.is_compiling()
        if not (compiling and self.mutated(options) and self._serves(options, inputs)):
            return super()._traced(options, inputs)
        norm, operands = _split(options, inputs)
        # A compiled checkpoint runs the operator again in backward, when the buffers have changed.
        # So it gets blank ones, in which a momentum of 1 leaves this batch's statistics.
        running = norm.running_mean, norm.running_var
        batch = [None if buffer is None else torch.zeros_like(buffer) for buffer in running]
        outputs = super()._traced(
            options._replace(cumulative=False), (*inputs[:3], *batch, None, 1.0, *operands[1:])
        )
        momentum: Any = norm.momentum
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
            momentum = 1 / norm.num_batches_tracked if options.cumulative else momentum
        for buffer, statistic in zip(running, batch, strict=True):
            if buffer is not None and statistic is not None:
                buffer.copy_((1 - momentum) * buffer.float() + momentum * statistic.float())
        return outputs

    def retrace(self, options: ChannelNormOptions, call: Retrace) -> Sequence[Tensor]:
        """The forward again, with no buffer written, and with saved bits for a lost operand."""
        norm, operands = _split(options, call.inputs)
        specs = _split(options, call.specs)[1]
        _, _, moments, bits, *values = call.saved
        weight, bias = (t if t is None else t.float() for t in (norm.weight, norm.bias))
        running = (None, None) if options.use_input_stats else moments.t().contiguous()
        norm = ChannelNorm(*options[1:4], False, options.eps, weight, bias, *running)

        def normalize(value: Tensor, *_: Any) -> Tensor:
            # torch's channels-last backward cannot always be batched.
            return reference.normalize(norm, value.contiguous())

        bit = None if bits is None else _unpacked(bits, specs[0])
        binding = bound(options, specs, call.autocast)
        return binding.retrace(
            operands, values[len(operands) :], normalize, call.noise, bit, cuts=call.cuts
        )


def _unpacked(bits: Tensor, x: Any) -> Tensor:
    """One bit for each element, in the kernels' memory order, as booleans shaped like `x`."""
    flat = references.unpacked(bits)[: x.numel()]
    if is_channels_last(x):
        return flat.view(x.shape[0], *x.shape[2:], x.shape[1]).movedim(-1, 1)
    return flat.view(x.shape)


CHANNEL_NORM = _ChannelNorm()
