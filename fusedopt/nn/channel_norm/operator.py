"""The one operator behind BatchNorm, GroupNorm and InstanceNorm.

A non-reentrant checkpoint ends its recomputation by raising, as soon as the last tensor has been
saved again. Whether a buffer then advances a second time depends on whether it is updated before
that. In torch it is, except by an instance norm after which nothing is saved.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from fusedopt.nn.channel_norm import reference
from fusedopt.nn.channel_norm.reference import ChannelNormOptions, Inputs
from fusedopt.nn.core import layouts, references
from fusedopt.nn.core.autograd import Retrace
from fusedopt.nn.core.operator import FLOATS, Operator
from fusedopt.runtime.compat import torch_autograd

_TRACKER = ModuleTracker()  # only for `is_bw`, torch's public way to tell a backward pass
_BUFFERS = tuple(map(Inputs._fields.index, ("running_mean", "running_var", "num_batches_tracked")))


def _has_torchs_strides(options: ChannelNormOptions, x: Tensor) -> bool:
    """Whether the kernels' layout suits. A batch norm may keep any order, as cuDNN decides."""
    if options.channels_last:
        return reference.stays_channels_last(x)
    return options.norm != "batch" or x.is_contiguous() or layouts.in_order(x, range(x.dim()))


def _recomputing() -> bool:
    return not torch.compiler.is_compiling() and _TRACKER.is_bw


def _torch_updates_after_saving(options: ChannelNormOptions) -> bool:
    return options.norm == "instance" and options.activation is None and not options.p


class _ChannelNorm(Operator):
    name = "channel_norm"
    host = "fusedopt.nn.channel_norm.launch"
    options = ChannelNormOptions
    inputs = (
        "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? running_mean,"
        " Tensor? running_var, Tensor? num_batches_tracked, float momentum"
    )
    # As in torch, which also saves the buffers: a bump would break an earlier call that it served.
    bumps_versions = False

    def reference(self, options: ChannelNormOptions, *inputs: Any, **noise: Any) -> tuple[Tensor]:
        return (reference.channel_norm(options, Inputs(*inputs)),)

    def accepts(self, options: ChannelNormOptions, *inputs: Any) -> bool:
        given = Inputs(*inputs)
        x, residual, counter = given.x, given.residual, given.num_batches_tracked
        statistics = given.running_mean, given.running_var
        floats = x, given.weight, given.bias, residual, *statistics
        return (
            reference.is_well_formed(options, given)
            and all(tensor is None or tensor.dtype in FLOATS for tensor in floats)
            and all(tensor is None or tensor.is_contiguous() for tensor in statistics)
            and (residual is None or residual.shape == x.shape)
            and (counter is None or (counter.dtype == torch.int64 and counter.numel() == 1))
            and (options.out_dtype is None or options.out_dtype in FLOATS)
            and _has_torchs_strides(options, x)
        )

    def mutated(self, options: ChannelNormOptions) -> Sequence[int]:
        return _BUFFERS if options.use_input_stats and not options.in_place else ()

    def _traced(self, options: Any, inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        if _recomputing() and not _torch_updates_after_saving(options):
            # Otherwise the operator would update copies, and the copying back might not be reached.
            options = options._replace(in_place=True)
        compiling = torch.compiler.is_compiling()
        if not (compiling and self.mutated(options) and self._serves(options, inputs)):
            return super()._traced(options, inputs)
        given = Inputs(*inputs)
        # A compiled checkpoint runs the operator again in backward, when the buffers have changed.
        # So it gets blank ones, in which a momentum of 1 leaves this batch's statistics.
        running = given.running_mean, given.running_var
        batch = [None if buffer is None else torch.zeros_like(buffer) for buffer in running]
        outputs = super()._traced(
            options._replace(cumulative=False), (*given[:4], *batch, None, 1.0)
        )
        momentum: Any = given.momentum
        if given.num_batches_tracked is not None:
            given.num_batches_tracked.add_(1)
            momentum = 1 / given.num_batches_tracked if options.cumulative else momentum
        for buffer, statistic in zip(running, batch, strict=True):
            if buffer is not None and statistic is not None:
                buffer.copy_((1 - momentum) * buffer.float() + momentum * statistic.float())
        return outputs

    def retrace(self, options: ChannelNormOptions, call: Retrace) -> tuple[Tensor]:
        """The forward again, with no buffer written and with saved signs for a lost residual."""
        x = call.inputs[0].float()
        weight, bias, residual = (t if t is None else t.float() for t in call.inputs[1:4])
        *_, mean, variance, signs = call.saved
        if options.use_input_stats:
            mean = variance = None
        bare = options._replace(activation=None, p=0.0, out_dtype=None, autocast=False)
        # torch's channels-last backward cannot always be batched.
        x, bare = x.contiguous(), bare._replace(channels_last=False)
        given = Inputs(x, weight, bias, residual, mean, variance, None, 0.0)
        y = reference.channel_norm(bare, given)
        if signs is None:
            y = references.activate(y, options.activation)
        else:
            # These activations are linear on each side of zero, so each has two slopes.
            negative_slope = -references.activate(y.new_full((), -1.0), options.activation)
            y = y * torch.where(_unpacked(signs, x, options), 1.0, negative_slope)
        return (references.dropout(y, options.p, call.noise),)


def _unpacked(signs: Tensor, x: Tensor, options: ChannelNormOptions) -> Tensor:
    """One bit for each element of the output, in memory order, as booleans shaped like `x`."""
    bits = signs[:, None] >> torch.arange(8, dtype=torch.uint8, device=signs.device) & 1
    flat = bits.flatten()[: x.numel()].bool()
    if options.channels_last:
        return flat.view(x.movedim(1, -1).shape).movedim(-1, 1)
    return flat.view(x.shape)


CHANNEL_NORM = _ChannelNorm()


def tracked_instance_norm(options: ChannelNormOptions, given: Inputs) -> Tensor:
    """An instance norm with running statistics, which a recomputation advances as in torch."""
    updates_last = options.use_input_stats and _torch_updates_after_saving(options)
    # Under a dispatch mode the operator works on copies anyway.
    if not (updates_last and _recomputing()) or torch_autograd.watched():
        return CHANNEL_NORM(options, *given)[0]
    buffers: Any = given.running_mean, given.running_var
    mean, variance = copies = [buffer.clone() for buffer in buffers]
    y = CHANNEL_NORM(options, *given._replace(running_mean=mean, running_var=variance))[0]
    for buffer, updated in zip(buffers, copies, strict=True):
        buffer.data.copy_(updated)
    return y
