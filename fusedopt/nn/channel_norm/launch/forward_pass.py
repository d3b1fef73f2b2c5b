"""The forward host function."""

from collections.abc import Sequence
from typing import Any

import torch

from fusedopt.nn.channel_norm import tiling as tilings
from fusedopt.nn.channel_norm.kernels import merge, multi_pass, single_pass, small_maps
from fusedopt.nn.channel_norm.kernels.elements import Norm
from fusedopt.nn.channel_norm.launch.launcher import (
    Fused,
    Launcher,
    Saved,
    Tensors,
    groups_of,
    only,
)
from fusedopt.nn.channel_norm.operands import bound, kernel_strides
from fusedopt.nn.channel_norm.tiling import VECTOR, SinglePass, SmallMaps, Tiling
from fusedopt.nn.core import layouts
from fusedopt.nn.core.binding import Binding
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div
from fusedopt.runtime.replay.record import Forward


def forward(
    run: Run, options: Any, x: Spec, weight: Spec | None, bias: Spec | None, *rest: Any
) -> Forward:
    buffers, operands = merge.Running(*rest[:4]), (x, *rest[4:])
    binding, strides = bound(options, operands, run.autocast), kernel_strides(x)
    dtypes: Any = binding.dtypes
    written = tuple(
        run.empty(x.shape, dtype, strides) if first == at else None
        for at, (dtype, first) in enumerate(zip(dtypes, binding.same_as, strict=True))
    )
    groups = groups_of(options, x)
    means, variances = (
        run.empty((x.shape[0] * groups if groups else x.shape[1],), torch.float32) for _ in range(2)
    )
    bits = None
    if binding.bit and run.needs_backward:
        bits = run.empty((ceil_div(x.numel(), VECTOR),), torch.uint8)
    kept = Saved(run.contiguous(weight), run.contiguous(bias), means, variances, bits)
    if not run.shapes_only:
        _launch(Launcher(run, options, operands), binding, operands, written, kept, buffers)

    wanted = layouts.output_strides(options.formula, operands, x.shape, lambda _: strides)
    relaid = [
        tensor and run.relaid(tensor, wanted[at] if at < len(wanted) else strides)
        for at, tensor in enumerate(written)
    ]
    outputs: Any = tuple(relaid[first] for first in binding.same_as)
    values = (*operands, *outputs)
    saved = [value if slot in binding.saved else None for slot, value in enumerate(values)]
    if len(options.formula.steps) == len(operands) + 1:  # no derivative reads a bare norm's result
        kept = kept._replace(bias=None)
    return Forward(outputs, (*kept, *saved), written[0])


def _launch(
    launcher: Launcher,
    binding: Binding,
    operands: Sequence[Any],
    outputs: Tensors,
    kept: Saved,
    buffers: Any,
) -> None:
    run, options, geometry = launcher.run, launcher.options, launcher.geometry
    bare = binding.argument is not None and binding.argument < len(operands)
    used = only(operands, [at in options.formula.used for at in range(len(operands))])
    fused, values = launcher.fused(binding.forward, operands, used, bare)
    norm = Norm(kept.weight, kept.bias, kept.means, kept.variances, options.eps)
    # An instance norm's buffers average over samples, which no one program sees.
    running = (
        buffers if options.kind == "batch" else merge.Running(None, None, None, buffers.momentum)
    )
    if options.cumulative:
        run.launch(merge.count_batch, 1, buffers.batches, warps=1)

    at_once = launcher.at_once(fused.code, values, outputs, most=2)
    division = at_once or tilings.for_passes(tilings.multi_pass(geometry), run.gpu)
    bits = kept.bits
    if bits and division.tile.ragged:
        bits = run.empty((bits.numel() * VECTOR,), torch.uint8)
    arguments: tuple[Any, ...]
    constants = {}
    if isinstance(division, SmallMaps):
        kernel, arguments = small_maps.small_maps_forward, (outputs, norm, geometry.count)
    elif isinstance(division, SinglePass):
        kernel = single_pass.single_pass_forward
        arguments = outputs, norm, running, geometry.count
        constants = {"CUMULATIVE": options.cumulative}
    elif options.use_input_stats:
        kernel = multi_pass.normalize
        # If the norm's argument is an output, the sums write it, and the pass reads only that.
        stored = (
            None if bare or binding.argument is None else outputs[binding.argument - len(operands)]
        )
        first = only(outputs, [bool(stored) and early for early in fused.code.early])
        outputs = only(outputs, [done is None for done in first])
        _launch_moments(launcher, division.tiling, fused, values, first, norm, running)
        arguments = outputs, norm, multi_pass.Extras(stored, None, None)
    else:
        kernel, extras = multi_pass.normalize, multi_pass.Extras(None, kept.means, kept.variances)
        arguments = outputs, norm._replace(means=buffers.mean, variances=buffers.variance), extras
    launcher.over_tensor(
        kernel, division, fused, values, values, *arguments, bits=bits, **constants
    )

    if kept.bits and bits is not kept.bits:
        count, vectors = kept.bits.numel(), tilings.TILE // VECTOR
        programs = ceil_div(count, vectors)
        run.launch(multi_pass.bytes_to_bits, programs, bits, kept.bits, count, VECTORS=vectors)
    if buffers.mean and geometry.groups:
        arguments = kept.means, kept.variances, buffers, geometry.count
        launcher.merge(merge.track_instances, geometry.channels, geometry.samples, *arguments)


def _launch_moments(
    launcher: Launcher,
    tiling: Tiling,
    fused: Fused,
    values: Sequence[Any],
    outputs: Tensors,
    norm: Norm,
    running: merge.Running,
) -> None:
    geometry, division = launcher.geometry, tilings.for_sums(tiling, launcher.run.gpu)
    partials = launcher.run.empty((*division.partials, 3), torch.float32)
    reads = [values[at] for at in launcher.options.formula.prologue_operands]
    kernel = multi_pass.partial_moments
    launcher.over_tensor(kernel, division, fused, reads, values, outputs, partials)
    launcher.merge(
        *(merge.merge_moments, geometry.units, launcher.rows_of_a_statistic(partials)),
        *(partials, norm.means, norm.variances, running, geometry.count),
        CUMULATIVE=launcher.options.cumulative,
        WIDTH=geometry.width,
    )
