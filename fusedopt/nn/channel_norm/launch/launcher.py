"""What both directions share: the tensors' layouts, the choice of a path, and common arguments."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fusedopt.nn.channel_norm import tiling as tilings
from fusedopt.nn.channel_norm.kernels.elements import Masks
from fusedopt.nn.channel_norm.norm import is_channels_last
from fusedopt.nn.channel_norm.operands import is_whole, lane_sizes
from fusedopt.nn.channel_norm.tiling import Division, Geometry, MultiPass, SinglePass, SmallMaps
from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.masks import dropout_of
from fusedopt.runtime.replay.plan import (
    Run,
    Shape,
    Spec,
    ceil_div,
    channels_last_strides,
    contiguous_strides,
)

Tensors = tuple[Spec | None, ...]

# A loop keeps two steps in flight if they fit this much shared memory, which every card has.
PIPELINE_BYTES, MOST_STAGES = 48 * 1024, 3


class Saved(NamedTuple):
    """What forward leaves for backward. The formula's saved values follow."""

    weight: Spec | None
    bias: Spec | None
    means: Spec
    variances: Spec
    bits: Spec | None


@dataclass(frozen=True)
class Extent:
    """How a kernel finds one of the formula's values. By default it is one for each lane."""

    whole: bool = False
    number: bool = False
    by_channel: bool = False
    sample_step: int = 0  # in rows of channels if `by_channel`, and else in elements


@dataclass(frozen=True)
class Fused:
    """The formula that a kernel is compiled for."""

    code: Code
    extents: tuple[Extent, ...]
    fine: bool  # dropout draws 31 bits
    bare: bool  # the norm's argument is a loaded tensor, so it is zero outside a mask
    stages: int = 1  # of a loop's pipeline
    sums: bool = False  # a multi-pass sweep leaves partial results
    packs_as: int | None = None  # single-pass: hold a gradient in the type of this upstream one


def only(tensors: Sequence[Any], wanted: Sequence[bool]) -> Tensors:
    """With None in place of the others."""
    return tuple(tensor if keep else None for tensor, keep in zip(tensors, wanted, strict=True))


def kernel_strides(x: Spec) -> Shape:
    """The strides of every full-size tensor in the kernels."""
    strides = (channels_last_strides if is_channels_last(x) else contiguous_strides)(x.shape)
    return x.strides if x.has_strides(strides) else strides


def groups_of(options: Any, x: Spec) -> int | None:
    if options.kind == "batch" or not options.use_input_stats:
        return None
    return operator.index(options.groups) if options.kind == "group" else x.shape[1]


class Launcher:
    """Launches kernels with the arguments that they have in common, which come last."""

    def __init__(self, run: Run, options: Any, operands: Sequence[Any]) -> None:
        x = operands[0]
        self.run, self.options, self.shape, self.strides = run, options, x.shape, kernel_strides(x)
        self.dropout = dropout_of(options.formula.p)
        positions = math.prod(x.shape[2:])
        last = is_channels_last(x) or positions == 1
        by_sample = any(self.lane_sizes(operand)[0] > 1 for operand in operands)
        self.geometry = Geometry(*x.shape[:2], positions, last, groups_of(options, x), by_sample)
        self.per_element = 1 / self.geometry.count

    def lane_sizes(self, operand: Any) -> tuple[int, int]:
        """The samples and channels of a broadcast tensor. Anything else has one of each."""
        broadcast = type(operand) is Spec and operand.shape != self.shape
        return (broadcast and lane_sizes(operand, self.shape)) or (1, 1)

    def whole(self, values: Sequence[Any]) -> list[Spec]:
        return [value for value in values if is_whole(value, self.shape)]

    def laid_out(self, tensor: Spec | None) -> Spec | None:
        return tensor and self.run.with_strides(tensor, self.strides)

    def fused(
        self, code: Code, layouts: Sequence[Any], values: Sequence[Any], bare: bool
    ) -> tuple[Fused, tuple[Any, ...]]:
        """The formula, and its `values` in layouts that kernels read. `layouts` has no gaps."""
        extents, placed = zip(*map(self._placed, layouts, values), strict=True)
        return Fused(code, extents, self.dropout.fine, bare), placed

    def _placed(self, layout: Any, value: Any) -> tuple[Extent, Any]:
        if type(layout) is not Spec:
            return Extent(number=True), value
        if layout.shape == self.shape:
            return Extent(whole=True), self.laid_out(value)
        if value is None:
            return Extent(), None
        samples, channels = self.lane_sizes(value)
        strides = (0,) * (len(self.shape) - value.dim()) + value.strides
        # The halves of a `chunk(2, 1)` have gaps between their samples, and are read in place.
        step, odd = divmod(strides[0], channels) if samples > 1 else (0, 0)
        if odd or (channels > 1 and strides[1] != 1):
            value, step = self.run.contiguous(value), int(samples > 1)
        return Extent(by_channel=channels > 1, sample_step=step), value

    def at_once(
        self, reads: Sequence[Any], writes: Sequence[Any], most: int
    ) -> SmallMaps | SinglePass | None:
        """A tiling that needs one launch, if there is one. A light kernel moves `most` tensors."""
        if not self.options.use_input_stats:
            return None
        tensors = self.whole([*reads, *writes])
        narrow = all(tensor.aligned and tensor.element_size() == 2 for tensor in tensors)
        light = narrow and len(tensors) <= most and not self.options.formula.p
        widest = max(tensor.element_size() for tensor in tensors)
        return tilings.in_one_launch(self.geometry, self.run.gpu, widest, light=light)

    def over_tensor(
        self,
        kernel: Any,
        division: Division,
        fused: Fused,
        reads: Sequence[Any],
        *arguments: Any,
        bits: Spec | None = None,
        **constants: Any,
    ) -> None:
        """`reads` has the tensors that a loop of the kernel would load ahead."""
        if isinstance(division, MultiPass):
            fused, ahead = replace(fused, sums=division.sums), division.sums
        else:
            ahead = not isinstance(division, SinglePass) or division.tile.loops
        if ahead:
            step = division.tile.elements * sum(read.element_size() for read in self.whole(reads))
            fused = replace(fused, stages=min(1 + PIPELINE_BYTES // max(step, 1), MOST_STAGES))
        if isinstance(division, SmallMaps):
            constants["maxnreg"] = 128
        masks = Masks(bits, self.run.seed, self.dropout.scale)
        self.run.launch(
            *(kernel, division.programs, *arguments),
            *(masks, self.dropout.threshold, *division.sizes),
            warps=division.warps,
            **constants,
            FUSED=fused,
            TILE=division.tile,
        )

    def merge(
        self, kernel: Any, units: int, rows: int, *arguments: Any, runs: int = 1, **constants: Any
    ) -> None:
        """Each channel has `runs` partial results side by side."""
        side_by_side, items, warps = tilings.merge_tile(units, rows * constants.get("WIDTH", 1))
        self.run.launch(
            *(kernel, ceil_div(units, side_by_side), *arguments),
            *(units, rows, self.geometry.channels * runs),
            warps=warps,
            UNITS=side_by_side,
            ITEMS=items,
            **constants,
        )

    def rows_of_a_statistic(self, partials: Spec) -> int:
        """How many rows of partial results a merge reads for each."""
        samples, rows = partials.shape[:2]
        return rows if self.geometry.groups else samples * rows
