"""The forward host function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusedopt.nn.channel_norm.kernels import merge, single_pass, small_maps
from fusedopt.nn.channel_norm.kernels.elements import Norm
from fusedopt.nn.channel_norm.kernels.multi_pass.forward import bytes_to_bits, multi_pass_forward
from fusedopt.nn.channel_norm.kernels.multi_pass.shares import Handover
from fusedopt.nn.channel_norm.launch.launcher import (
    Launcher,
    Saved,
    Tensors,
    groups_of,
    only,
)
from fusedopt.nn.channel_norm.operands import bound, kernel_strides
from fusedopt.nn.channel_norm.tiling.geometry import TILE, VECTOR, Division
from fusedopt.nn.channel_norm.tiling.multi_pass import PASS, one_sweep, two_sweeps
from fusedopt.nn.channel_norm.tiling.small_maps import SmallMaps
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
    moments = run.empty((x.shape[0] * groups if groups else x.shape[1], 2), torch.float32)
    bits = None
    if binding.bit and run.needs_backward:
        bits = run.empty((ceil_div(x.numel(), VECTOR),), torch.uint8)
    kept = Saved(run.contiguous(weight), run.contiguous(bias), moments, bits)
    if not run.shapes_only:
        _launch(
            Launcher(run, options, operands, backward=False),
            binding,
            operands,
            written,
            kept,
            buffers,
        )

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
    norm = Norm(kept.weight, kept.bias, kept.moments, options.eps)
    if options.cumulative:
        run.launch(merge.count_batch, 1, buffers.batches, warps=1)

    divisions: list[Division]
    arguments: tuple[Any, ...]
    division = launcher.on_chip(fused.code, values, outputs)
    if isinstance(division, SmallMaps):
        kernel, divisions = small_maps.small_maps_forward, division.launches
        arguments = (launcher.row_pairs(division),)
    elif division:
        kernel, divisions, arguments = single_pass.single_pass_forward, [division], ()
    elif options.use_input_stats:
        kernel, divisions = multi_pass_forward, two_sweeps(launcher.tiled(fused.code), run.gpu)
        fused = replace(fused, cumulative=options.cumulative)
        partials = run.empty((*divisions[0].partials, 3), torch.float32)
        # If the norm's argument is an output, the sums write it, and the pass reads only that.
        stored = (
            None if bare or binding.argument is None else outputs[binding.argument - len(operands)]
        )
        arguments = buffers, Handover(partials, stored)
    else:
        kernel = multi_pass_forward
        divisions = [one_sweep(launcher.tiled(fused.code), run.gpu, PASS, sums=False)]
        arguments = buffers, Handover(None, None)

    bits = kept.bits
    if bits and geometry.splits_vectors(divisions[0].tile):
        bits = run.empty((bits.numel() * VECTOR,), torch.int8)
    for each in divisions:
        launcher.over_tensor(
            kernel, each, fused, values, values, outputs, norm, *arguments, bits=bits
        )
    if kept.bits and bits is not kept.bits:
        count, vectors = kept.bits.numel(), TILE // VECTOR
        programs = ceil_div(count, vectors)
        run.launch(bytes_to_bits, programs, bits, kept.bits, count, VECTORS=vectors)
    if buffers.mean and geometry.groups:  # an average over samples, which no one program sees
        arguments = kept.moments, buffers, geometry.positions
        launcher.by_channel(merge.track_instances, geometry.samples, *arguments)
