"""The backward host function."""

from collections.abc import Sequence
from dataclasses import replace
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
    only,
)
from fusedopt.nn.channel_norm.operands import FIXED_INPUTS, bound, kernel_strides, operands_of
from fusedopt.nn.channel_norm.tiling import Division, SinglePass, SmallMaps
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
        launcher = Launcher(run, options, operands)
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
        self.norm = Norm(kept.weight, kept.bias, kept.means, kept.variances, launcher.options.eps)
        self.targets, self.parameters = targets, parameters
        # Those of the epilogue, and those that have to wait for the norm's sums.
        self.early = only(targets, fused.code.early)
        self.late = only(targets, [not early for early in fused.code.early])
        self.unfinished: list[Any] = []  # the broadcast operands' partial sums

    def launch(self) -> None:
        reads = *self.values, *self.upstream
        division = self.launcher.at_once(self.fused.code, reads, self.targets, most=3)
        if isinstance(division, SmallMaps):
            partials = self._partials(division) if any(self.parameters) else None
            arguments = self._aimed(self.targets, division), self.norm, partials
            self._over_tensor(
                small_maps.small_maps_backward, division, *arguments, self.geometry.count
            )
            self._sum_parameters(partials)
        elif isinstance(division, SinglePass):
            self._single_pass(division)
        else:
            self._multi_pass()
        if self.unfinished:
            sums.finish(self.run, self.unfinished, adapts=True)

    def _single_pass(self, division: SinglePass) -> None:
        partials, grads = None, single_pass.ParameterGrads(None, *self.parameters)
        if self.geometry.groups and any(self.parameters):
            partials = self._partials(division)
            grads = single_pass.ParameterGrads(partials, None, None)
        moved = self.launcher.whole((*self.upstream, *self.late))
        narrow = len({tensor.dtype for tensor in moved}) == 1 and moved[0].element_size() == 2
        if narrow and division.tile.elements * division.tile.steps > tilings.SINGLE_PASS_CAPACITY:
            self.fused = replace(self.fused, packs_as=self.upstream.index(moved[0]))
        targets = self._aimed(self.early, division), self._aimed(self.late, division)
        arguments = *targets, self.norm, grads, self.geometry.count
        self._over_tensor(single_pass.single_pass_backward, division, *arguments)
        self._sum_parameters(partials)

    def _multi_pass(self) -> None:
        launcher, geometry = self.launcher, self.geometry
        tiling = tilings.multi_pass(geometry)
        if not (launcher.options.use_input_stats and any(self.late)):
            self._sum_parameters(self._sweep(tiling, self.targets, any(self.parameters)))
            return
        partials: Any = self._sweep(tiling, self.early, True)
        means = self.run.empty((geometry.units, 2), torch.float32)
        launcher.merge(
            *(merge.merge_grads, geometry.units, launcher.rows_of_a_statistic(partials)),
            *(partials, self.norm.weights, means),
            *((None, None) if geometry.groups else self.parameters),
            geometry.count,
            WIDTH=geometry.width,
        )
        if stored := self._stored_grad():
            self.upstream, self.bits = (None,) * len(self.upstream), None
        self._sweep(tiling, self.late, False, means, stored)
        if geometry.groups:
            self._sum_parameters(partials)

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

    def _sweep(
        self,
        tiling: tilings.Tiling,
        targets: Tensors,
        sums_norm: bool,
        means: Spec | None = None,
        stored: Spec | None = None,
    ) -> Spec | None:
        """One multi-pass sweep. With `sums_norm` it gives partial sums of the norm's two terms."""
        summing = sums_norm or self.launcher.sums_any(targets)
        division = (tilings.for_sums if summing else tilings.for_passes)(tiling, self.run.gpu)
        partials = self._partials(division) if sums_norm else None
        arguments = (
            self._aimed(targets, division),
            self.norm,
            multi_pass.Sums(partials, means, stored),
        )
        self._over_tensor(multi_pass.backward_sweep, division, *arguments, also_reads=stored)
        return partials

    def _over_tensor(
        self, kernel: Any, division: Division, *arguments: Any, also_reads: Spec | None = None
    ) -> None:
        reads = *self.values, *self.upstream, also_reads
        tensors = self.values, self.upstream, *arguments
        self.launcher.over_tensor(kernel, division, self.fused, reads, *tensors, bits=self.bits)

    def _partials(self, division: Division) -> Spec:
        return self.run.empty((*division.partials, 2), torch.float32)

    def _aimed(self, targets: Tensors, division: Division) -> Tensors:
        """`targets`, with room for partial sums in place of each broadcast one."""
        aimed = list(targets)
        for at, target in enumerate(targets):
            if target and target.shape != self.launcher.shape:
                samples, channels = self.launcher.lane_sizes(target)
                aimed[at] = partials = self.run.empty(division.partials, torch.float32)
                self.unfinished.append(
                    (partials, (samples > 1, False, channels > 1, False), target)
                )
        return tuple(aimed)

    def _sum_parameters(self, partials: Spec | None) -> None:
        if partials and any(self.parameters):
            samples, rows, channels, runs, _ = partials.shape
            self.launcher.merge(
                *(merge.merge_grads, channels, samples * rows),
                *(partials, None, None, *self.parameters, self.geometry.count),
                runs=runs,
                WIDTH=runs,
            )
