"""The backward host function."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fusedopt.nn.channel_norm.kernels import merge, single_pass, small_maps
from fusedopt.nn.channel_norm.kernels.elements import Norm
from fusedopt.nn.channel_norm.kernels.multi_pass.backward import Targets, multi_pass_backward
from fusedopt.nn.channel_norm.kernels.multi_pass.shares import Handover
from fusedopt.nn.channel_norm.launch.launcher import (
    Fused,
    Launcher,
    Saved,
    Tensors,
    only,
)
from fusedopt.nn.channel_norm.operands import FIXED_INPUTS, bound, kernel_strides, operands_of
from fusedopt.nn.channel_norm.tiling.geometry import Division
from fusedopt.nn.channel_norm.tiling.multi_pass import SUM, one_sweep, two_sweeps
from fusedopt.nn.channel_norm.tiling.single_pass import CAPACITY, SinglePass
from fusedopt.nn.channel_norm.tiling.small_maps import SmallMaps
from fusedopt.nn.core import sums
from fusedopt.nn.core.formula_code import Code
from fusedopt.runtime.replay.plan import Run, Spec


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> Tensors:
    if not any(grads):
        return ()
    operands = operands_of(inputs)
    binding = bound(options, operands, run.autocast)
    needs = [getattr(operand, "needs_grad", False) for operand in operands]
    code = binding.backward([grad is not None for grad in grads], needs)
    found, written = _operand_grads(run, code, operands, grads)
    normalized = any(
        grad and not early for grad, early in zip(grads, binding.forward.early, strict=True)
    )
    parameters = tuple(
        run.empty(spec.shape, spec.dtype) if normalized and spec and spec.needs_grad else None
        for spec in inputs[1:3]
    )
    if any((*written, *parameters)) and not run.shapes_only:
        kept, stored = Saved(*saved[: len(Saved._fields)]), saved[len(Saved._fields) :]
        layouts = (*operands, *[operands[0]] * len(grads))
        values = [
            (value if type(layout) is Spec else layout) if slot in code.reads else None
            for slot, (layout, value) in enumerate(zip(layouts, stored, strict=True))
        ]
        launcher = Launcher(run, options, operands, backward=True)
        fused, placed = launcher.fused(code, layouts, values, binding.argument in binding.saved)
        _Backward(launcher, fused, placed, grads, kept, written, parameters).launch()
    return found[0], *parameters, *[None] * (FIXED_INPUTS - 3), *found[1:]


def _operand_grads(
    run: Run, code: Code, operands: Sequence[Any], grads: Sequence[Any]
) -> tuple[Tensors, Tensors]:
    """Each operand's gradient, and those of them that a kernel has to write."""
    shape, strides = operands[0].shape, kernel_strides(operands[0])
    found: list[Spec | None] = []
    written: list[Spec | None] = [None] * len(operands)
    for at, operand in enumerate(operands):
        passed, twin = code.passes[at], written[code.same_as[at]]
        if not code.present[at]:
            found.append(None)
        elif operand.shape == shape and passed is not None:  # autograd casts it
            found.append(grads[passed])
        elif twin and operand.shape == twin.shape == shape and operand.dtype == twin.dtype:
            found.append(twin)
        else:
            whole = operand.shape == shape
            written[at] = run.empty(operand.shape, operand.dtype, strides if whole else None)
            found.append(written[at])
    return tuple(found), tuple(written)


class _Backward:
    """The launches that write `targets`, one for each operand, and the parameters' gradients."""

    def __init__(
        self,
        launcher: Launcher,
        fused: Fused,
        values: tuple[Any, ...],
        grads: Sequence[Any],
        kept: Saved,
        targets: Tensors,
        parameters: Tensors,
    ) -> None:
        self.launcher, self.run, self.geometry = launcher, launcher.run, launcher.geometry
        self.fused, self.values, self.bits = fused, values, kept.bits
        self.upstream = tuple(map(launcher.laid_out, grads))
        self.reads = *self.values, *self.upstream
        self.norm = Norm(kept.weight, kept.bias, kept.moments, launcher.options.eps)
        self.targets, self.parameters = targets, parameters
        # Those of the epilogue, and those that have to wait for the norm's sums.
        self.early = only(targets, fused.code.early)
        self.late = only(targets, [not early for early in fused.code.early])
        self.unfinished: list[Any] = []  # the broadcast operands' partial sums

    def launch(self) -> None:
        division = self.launcher.on_chip(self.fused.code, self.reads, self.targets)
        if isinstance(division, SmallMaps):
            self._small_maps(division)
        elif isinstance(division, SinglePass):
            self._single_pass(division)
        elif self.launcher.options.use_input_stats and any(self.late):
            self._two_sweeps()
        else:
            self._one_sweep()
        if self.unfinished:
            sums.finish(self.run, self.unfinished, adapts=True)

    def _small_maps(self, division: SmallMaps) -> None:
        partials = self._parameter_partials(division)
        arguments = self._aimed(self.targets, division), self.norm, partials
        # Only a gradient through the statistics needs the sums of a group's other rows.
        by_row = self.launcher.row_pairs(division) if any(self.late) else None
        for each in division.launches if by_row else [division]:
            self._over_tensor(small_maps.small_maps_backward, each, *arguments, by_row)
        self._sum_parameters(partials, division)

    def _single_pass(self, division: SinglePass) -> None:
        partials = self._parameter_partials(division)
        moved = self.launcher.whole((*self.upstream, *self.late))
        narrow = len({tensor.dtype for tensor in moved}) == 1 and moved[0].element_size() == 2
        if narrow and division.tile.elements * division.tile.steps > CAPACITY:
            self.fused = replace(self.fused, packs_as=self.upstream.index(moved[0]))
        targets = self._aimed(self.early, division), self._aimed(self.late, division)
        self._over_tensor(single_pass.single_pass_backward, division, *targets, self.norm, partials)
        self._sum_parameters(partials, division)

    def _one_sweep(self) -> None:
        """No gradient goes through the statistics."""
        summing = any(self.parameters) or self.launcher.sums_any(self.targets)
        tiling = self.launcher.tiled(self.fused.code, self.reads, self.targets)
        division = one_sweep(tiling, self.run.gpu, SUM, sums=summing)
        partials = self._parameter_partials(division)
        targets = Targets(self._aimed(self.targets, division), None, None, None)
        arguments = targets, self.norm, Handover(partials, None)
        self._over_tensor(multi_pass_backward, division, *arguments)
        self._sum_parameters(partials, division)

    def _two_sweeps(self) -> None:
        geometry, pass_sums = self.geometry, self.launcher.sums_any(self.late)
        tiling = self.launcher.tiled(self.fused.code, self.reads, self.targets)
        self.fused = replace(self.fused, sweeps_twice=True)
        divisions = two_sweeps(tiling, self.run.gpu, pass_sums=pass_sums)
        first, last = divisions[0], divisions[-1]
        # One buffer: a pair for each partial sum, and then one for each statistic.
        partials = self.run.empty((math.prod(first.partials) + geometry.units, 2), torch.float32)
        parameters = (None, None) if geometry.groups else self.parameters
        operands = self._aimed(self.early, first), self._aimed(self.late, last)
        handover = Handover(partials, self._stored_grad())
        arguments = Targets(*operands, *parameters), self.norm, handover
        for division in divisions:
            self._over_tensor(multi_pass_backward, division, *arguments)
        if geometry.groups:
            self._sum_parameters(partials, first)

    def _stored_grad(self) -> Spec | None:
        """A gradient that the first sweep wrote, if the second needs no more of the epilogue.

        A residual's is the gradient at the norm's result, with ReLU's mask applied and with the
        gradients of two consumers added.
        """
        code, dtypes = self.fused.code, {target.dtype for target in self.launcher.whole(self.late)}
        if code.late_reads_epilogue:
            return None
        equal = [target for target, same in zip(self.early, code.is_dn, strict=True) if same]
        precise = [
            t for t in self.launcher.whole(equal) if t.dtype == torch.float32 or dtypes == {t.dtype}
        ]
        return precise[0] if precise else None

    def _over_tensor(self, kernel: Any, division: Division, *arguments: Any) -> None:
        tensors = self.values, self.upstream, *arguments
        self.launcher.over_tensor(
            kernel, division, self.fused, self.reads, *tensors, bits=self.bits
        )

    def _parameter_partials(self, division: Division) -> Spec | None:
        wanted = any(self.parameters)
        return self.run.empty((*division.partials, 2), torch.float32) if wanted else None

    def _aimed(self, targets: Tensors, division: Division) -> Tensors:
        """`targets`, with room for partial sums in place of each broadcast one."""
        aimed = list(targets)
        for at, target in enumerate(targets):
            if target and target.shape != self.launcher.shape:
                samples, channels = self.launcher.lane_sizes(target)
                aimed[at] = partials = self.run.empty(division.partials, torch.float32)
                self.unfinished.append((partials, (samples > 1, False, channels > 1), target))
        return tuple(aimed)

    def _sum_parameters(self, partials: Spec | None, division: Division) -> None:
        if any(self.parameters):
            rows = math.prod(division.partials[:2])
            self.launcher.by_channel(merge.parameter_grads, rows, partials, *self.parameters)
