"""The channel norms' host functions: what to allocate, and which kernels to launch.

With statistics that fit on chip, each direction is one single-pass kernel. Otherwise it is a sum,
a merge and an elementwise pass. With running statistics it is the pass alone.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusedopt.nn.channel_norm import tiling as tilings
from fusedopt.nn.channel_norm.kernels import merge, multi_pass, single_pass
from fusedopt.nn.channel_norm.kernels.elements import EpilogueInputs, Norm
from fusedopt.nn.channel_norm.tiling import VECTOR, Geometry, SinglePass, Sweep, Tiling
from fusedopt.nn.core.masks import dropout_of
from fusedopt.runtime.replay.plan import (
    Argument,
    Group,
    Run,
    Scalar,
    Shape,
    Spec,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
    promoted,
)
from fusedopt.runtime.replay.record import Forward

Arguments = tuple[Argument | Group, ...]
PIECEWISE_LINEAR = "relu", "leaky_relu"  # their slopes take one bit an element


class Saved(NamedTuple):
    """What forward leaves for backward."""

    x: Spec
    weight: Spec | None
    bias: Spec | None
    residual: Spec | None
    means: Spec
    variances: Spec
    signs: Spec | None


class Buffers(NamedTuple):
    """What a training call updates, in the order of the inputs."""

    mean: Spec | None
    variance: Spec | None
    batches: Spec | None
    momentum: Scalar


class Gradients(NamedTuple):
    """What backward writes, in the order of the inputs."""

    x: Spec | None
    weight: Spec | None
    bias: Spec | None
    residual: Spec | None


@dataclass(frozen=True)
class Launcher:
    """Launches kernels with the arguments that they have in common, which come last."""

    run: Run
    options: Any
    geometry: Geometry

    def over_tensor(
        self,
        kernel: Any,
        division: tuple[Tiling, Sweep] | SinglePass,
        *arguments: Any,
        residual: Spec | None,
        signs: Spec | None,
        **constants: Any,
    ) -> None:
        if isinstance(division, SinglePass):
            tiling, programs, warps = division.tiling, division.programs, division.warps
            sizes = tiling.sizes
        else:
            tiling, sweep = division
            programs, warps = sweep.programs, tilings.WARPS
            sizes = *tiling.sizes, sweep.splits, sweep.steps
        dropout = dropout_of(self.options.p)
        epilogue = EpilogueInputs(residual, signs, self.run.seed, dropout.scale)
        self.run.launch(
            kernel,
            programs,
            *(*arguments, epilogue, dropout.threshold, *sizes),
            warps=warps,
            ACTIVATION=self.options.activation,
            FINE=dropout.fine,
            TILE=tiling.tile,
            **constants,
        )

    def merge(self, kernel: Any, units: int, rows: int, *arguments: Any, **constants: Any) -> None:
        side_by_side, items, warps = tilings.merge_tile(units, rows * constants.get("WIDTH", 1))
        self.run.launch(
            *(kernel, ceil_div(units, side_by_side), *arguments),
            *(units, rows, self.geometry.channels),
            warps=warps,
            UNITS=side_by_side,
            ITEMS=items,
            **constants,
        )

    def partials(self, tiling: Tiling, sweep: Sweep, fields: int) -> tuple[Spec, int]:
        """Room for partial results, and how many rows of it each statistic has."""
        rows = sweep.splits * tiling.copies
        shape = tiling.samples, rows, tiling.channels, fields
        pooled = 1 if self.geometry.groups else tiling.samples
        return self.run.empty(shape, torch.float32), rows * pooled

    def single_pass(self, x: Spec, y: Spec, *residuals: Spec | None) -> SinglePass | None:
        """The single-pass tiling, if one fits. `y` is the output or its gradient."""
        if not self.options.use_input_stats:
            return None
        narrow = all(tensor.aligned and tensor.element_size() == 2 for tensor in (x, y))
        light = narrow and not any(residuals) and not self.options.p
        return tilings.single_pass(
            self.geometry, light=light, erf=self.options.activation == "gelu"
        )


def _strides(options: Any, x: Spec) -> Shape:
    """The strides of every full-size tensor."""
    strides = (channels_last_strides if options.channels_last else contiguous_strides)(x.shape)
    return x.strides if x.has_strides(strides) else strides


def _groups(options: Any, x: Spec) -> int | None:
    if options.norm == "batch" or not options.use_input_stats:
        return None
    return operator.index(options.groups) if options.norm == "group" else x.shape[1]


def _launcher(run: Run, options: Any, x: Spec) -> Launcher:
    positions = math.prod(x.shape[2:])
    channels_last = options.channels_last or positions == 1
    geometry = Geometry(x.shape[0], x.shape[1], positions, channels_last, _groups(options, x))
    return Launcher(run, options, geometry)


def _output_dtype(options: Any, x: Spec, residual: Spec | None) -> torch.dtype:
    return options.out_dtype or (torch.float32 if options.autocast else promoted(x, residual))


def forward(
    run: Run,
    options: Any,
    x: Spec,
    weight: Spec | None,
    bias: Spec | None,
    residual: Spec | None,
    *buffers: Any,
) -> Forward:
    strides, groups = _strides(options, x), _groups(options, x)
    y = run.empty(x.shape, _output_dtype(options, x, residual), strides)
    units = x.shape[0] * groups if groups else x.shape[1]
    means, variances = (run.empty((units,), torch.float32) for _ in range(2))
    signs = None
    if residual and options.activation in PIECEWISE_LINEAR and run.needs_backward:
        signs = run.empty((ceil_div(x.numel(), VECTOR),), torch.uint8)
    given = Saved(
        run.with_strides(x, strides),
        run.contiguous(weight),
        run.contiguous(bias),
        residual and run.with_strides(residual, strides),
        means,
        variances,
        signs,
    )
    if not run.shapes_only:
        _launch_forward(_launcher(run, options, x), given, y, Buffers(*buffers))
    # Without signs, backward recomputes the activation's input, from the bias and the residual.
    recomputes = options.activation is not None and signs is None
    return Forward((y,), given if recomputes else given._replace(bias=None, residual=None))


def _launch_forward(launcher: Launcher, given: Saved, y: Spec, buffers: Buffers) -> None:
    run, options, geometry = launcher.run, launcher.options, launcher.geometry
    statistics = given.means, given.variances
    norm = Norm(given.weight, given.bias, *statistics, options.eps)
    unbias, per_element = geometry.count / max(geometry.count - 1, 1), 1 / geometry.count
    # An instance norm's buffers average over samples, which no one program sees.
    pooled = buffers if options.norm == "batch" else Buffers(None, None, None, buffers.momentum)
    running = merge.Running(*pooled, unbias)
    if options.cumulative:
        run.launch(merge.count_batch, 1, buffers.batches, warps=1)

    at_once = launcher.single_pass(given.x, y, given.residual)
    tiling = at_once.tiling if at_once else tilings.multi_pass(geometry)
    epilogue = {"residual": given.residual, "signs": None if tiling.tile.ragged else given.signs}
    if at_once:
        launcher.over_tensor(
            single_pass.single_pass_forward,
            at_once,
            *(given.x, y, norm, running, per_element),
            **epilogue,
            CUMULATIVE=options.cumulative,
        )
    else:
        if options.use_input_stats:
            _launch_moments(launcher, tiling, given.x, (*statistics, running, per_element))
            snapshot = multi_pass.Snapshot(None, None)
        else:
            norm = Norm(given.weight, given.bias, buffers.mean, buffers.variance, options.eps)
            snapshot = multi_pass.Snapshot(*statistics)
        division = tiling, tilings.for_passes(tiling, launcher.run.gpu)
        launcher.over_tensor(multi_pass.normalize, division, given.x, y, norm, snapshot, **epilogue)

    if given.signs and tiling.tile.ragged:
        vectors = tilings.TILE // VECTOR
        run.launch(
            *(multi_pass.signs_of_output, ceil_div(given.signs.numel(), vectors)),
            *(y, given.signs, *divmod(geometry.elements, VECTOR)),
            ACTIVATION=options.activation,
            VECTORS=vectors,
        )
    if buffers.mean and geometry.groups:
        running = merge.Running(buffers.mean, buffers.variance, None, buffers.momentum, unbias)
        arguments = *statistics, running
        launcher.merge(merge.track_instances, geometry.channels, geometry.samples, *arguments)


def _launch_moments(launcher: Launcher, tiling: Tiling, x: Spec, moments: Arguments) -> None:
    geometry, sweep = launcher.geometry, tilings.for_sums(tiling, launcher.run.gpu)
    partials, rows = launcher.partials(tiling, sweep, fields=3)
    launcher.run.launch(
        *(multi_pass.partial_moments, sweep.programs, x, partials),
        *(*tiling.sizes, sweep.splits, sweep.steps),
        warps=tilings.WARPS,
        TILE=tiling.tile,
    )
    launcher.merge(
        merge.merge_moments,
        geometry.units,
        rows,
        *(partials, *moments),
        CUMULATIVE=launcher.options.cumulative,
        WIDTH=geometry.width,
    )


def backward(
    run: Run, options: Any, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any]
) -> tuple[Spec | None, ...]:
    (y_grad,), kept = grads, Saved(*saved)
    if y_grad is None:
        return ()
    strides = _strides(options, inputs[0])
    # With nothing after the add, the residual's gradient is the output's. Autograd casts it.
    passes_through = options.activation is None and not options.p
    wanted = *inputs[:3], None if passes_through else inputs[3]
    found = Gradients(
        *(
            run.empty(spec.shape, spec.dtype, strides if spec.dim() > 1 else None)
            if spec and spec.needs_grad
            else None
            for spec in wanted
        )
    )
    if any(found) and not run.shapes_only:
        _launch_backward(_launcher(run, options, inputs[0]), kept, y_grad, found)
    return found._replace(residual=y_grad) if passes_through else found


def _launch_backward(launcher: Launcher, kept: Saved, y_grad: Spec, found: Gradients) -> None:
    geometry = launcher.geometry
    norm = Norm(kept.weight, kept.bias, kept.means, kept.variances, launcher.options.eps)
    tensors = y_grad, kept.x, norm
    epilogue = {"residual": kept.residual, "signs": kept.signs}
    full_size, parameters = (found.x, found.residual), (found.weight, found.bias)
    per_element, unsummed = 1 / geometry.count, any(parameters)
    partials = None

    if division := launcher.single_pass(kept.x, y_grad, kept.residual, kept.signs, found.residual):
        gradients = single_pass.Gradients(None, *parameters, *full_size)
        if geometry.groups and unsummed:
            partials = launcher.run.empty((geometry.samples, geometry.channels, 2), torch.float32)
            gradients = single_pass.Gradients(partials, None, None, *full_size)
        kernel = single_pass.single_pass_backward
        launcher.over_tensor(kernel, division, *tensors, gradients, per_element, **epilogue)
    else:
        kernel, tiling = multi_pass.backward_sweep, tilings.multi_pass(geometry)
        # The input's gradient has to wait for the sums only if the statistics came from the input.
        waits = launcher.options.use_input_stats and found.x is not None
        grad_means = None
        if waits or unsummed:
            sweep = tilings.for_sums(tiling, launcher.run.gpu)
            partials, rows = launcher.partials(tiling, sweep, fields=2)
            written = (None, None) if waits else full_size
            summing = multi_pass.Gradients(partials, None, *written)
            launcher.over_tensor(kernel, (tiling, sweep), *tensors, summing, **epilogue)
        if waits:
            grad_means = launcher.run.empty((geometry.units, 2), torch.float32)
            at_once = (None, None) if geometry.groups else parameters
            arguments: Arguments = partials, kept.weight, grad_means, *at_once, per_element
            launcher.merge(
                merge.merge_grads, geometry.units, rows, *arguments, WIDTH=geometry.width
            )
            unsummed = unsummed and not any(at_once)
        if waits or partials is None:
            sweep = tilings.for_passes(tiling, launcher.run.gpu)
            writing = multi_pass.Gradients(None, grad_means, *full_size)
            launcher.over_tensor(kernel, (tiling, sweep), *tensors, writing, **epilogue)

    if unsummed and partials:
        rows = partials.numel() // (2 * geometry.channels)
        arguments = partials, None, None, *parameters, per_element
        launcher.merge(merge.merge_grads, geometry.channels, rows, *arguments, WIDTH=1)
