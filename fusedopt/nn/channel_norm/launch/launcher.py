"""What both directions share: the tensors' layouts, the choice of a path, and common arguments."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusedopt.nn.channel_norm import tiling
from fusedopt.nn.channel_norm.kernels.elements import Masks
from fusedopt.nn.channel_norm.norm import is_channels_last
from fusedopt.nn.channel_norm.operands import is_whole, kernel_strides, lane_sizes
from fusedopt.nn.channel_norm.tiling import multi_pass, single_pass, small_maps
from fusedopt.nn.channel_norm.tiling.geometry import Division, Geometry, Load, Tiling
from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.masks import dropout_of
from fusedopt.runtime.replay.plan import Run, Spec, ceil_div

Tensors = tuple[Spec | None, ...]

# A loop keeps two steps in flight if they fit this much shared memory, which every card has.
PIPELINE_BYTES, MOST_STAGES = 48 * 1024, 3
# What the tiles that fill the registers allow, as compiling for sm_90 shows. SiLU's backward has 13
# operations, and these functions' machine code branches.
SHORTEST_FORMULA, SHORT_FORMULA = 14, 40
BRANCHING = "erf", "sin", "cos", "sqrt_rn", "power"
MOST_CHUNKS = 12  # twice adaLN's six. A wider gap is copied away, as each is compiled in.


class Saved(NamedTuple):
    """What forward leaves for backward. The formula's saved values follow."""

    weight: Spec | None
    bias: Spec | None
    moments: Spec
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
    cumulative: bool = False  # the momentum is 1 / num_batches_tracked
    sweeps_twice: bool = False  # multi-pass backward: a gradient goes through the statistics
    packs_as: int | None = None  # single-pass: hold a gradient in the type of this upstream one

    @property
    def value_count(self) -> int:
        """The operands, and in backward the outputs too."""
        return len(self.extents)

    @property
    def result_count(self) -> int:
        """The outputs, or in backward the operands."""
        return len(self.code.early)


def only(tensors: Sequence[Any], wanted: Sequence[bool]) -> Tensors:
    """With None in place of the others."""
    return tuple(tensor if keep else None for tensor, keep in zip(tensors, wanted, strict=True))


def _operations(code: Code) -> int:
    return code.source.count(" = ")


def groups_of(options: Any, x: Spec) -> int | None:
    if options.kind == "batch" or not options.use_input_stats:
        return None
    return operator.index(options.groups) if options.kind == "group" else x.shape[1]


class Launcher:
    """Launches kernels with the arguments that they have in common, which come last."""

    def __init__(self, run: Run, options: Any, operands: Sequence[Any], *, backward: bool) -> None:
        x, self.backward = operands[0], backward
        self.run, self.options, self.shape, self.strides = run, options, x.shape, kernel_strides(x)
        self.dropout = dropout_of(options.formula.p)
        positions = math.prod(x.shape[2:])
        last = is_channels_last(x) or positions == 1
        by_sample = any(self.lane_sizes(operand)[0] > 1 for operand in operands)
        groups = groups_of(options, x)
        samples, channels = x.shape[:2]
        self.geometry = Geometry(
            samples, channels, positions, last, groups, by_sample, x.dim() == 3
        )

    def lane_sizes(self, operand: Any) -> tuple[int, int]:
        """The samples and channels of a broadcast tensor. Anything else has one of each."""
        broadcast = type(operand) is Spec and operand.shape != self.shape
        return (broadcast and lane_sizes(operand, self.shape)) or (1, 1)

    def whole(self, values: Sequence[Any]) -> list[Spec]:
        return [value for value in values if is_whole(value, self.shape)]

    def sums_any(self, targets: Sequence[Spec | None]) -> bool:
        """Whether one of these gradients is a broadcast operand's."""
        return any(target and target.shape != self.shape for target in targets)

    def laid_out(self, tensor: Spec | None) -> Spec | None:
        return tensor and self.run.with_strides(tensor, self.strides)

    def fused(
        self, code: Code, layouts: Sequence[Any], values: Sequence[Any], bare: bool
    ) -> tuple[Fused, tuple[Any, ...]]:
        """The formula, and its `values` as kernels read them. `layouts` has the unread too."""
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
        step = strides[0] // channels if samples > 1 else 0
        odd = samples > 1 and (strides[0] % channels > 0 or step > MOST_CHUNKS)
        if odd or (channels > 1 and strides[1] != 1):
            value, step = self.run.contiguous(value), int(samples > 1)
        return Extent(by_channel=channels > 1, sample_step=int(step)), value

    def on_chip(
        self, code: Code, reads: Sequence[Any], writes: Sequence[Any]
    ) -> small_maps.SmallMaps | single_pass.SinglePass | None:
        """The single-pass or the small-maps tiling, if either serves."""
        tensors = self.whole([*reads, *writes])
        narrow = all(tensor.aligned and tensor.element_size() == 2 for tensor in tensors)
        if not narrow or self._is_heavy(code, tensors):
            room = 1
        else:
            room = 3 if _operations(code) > SHORTEST_FORMULA or self.sums_any(writes) else 5
        widest = max(tensor.element_size() for tensor in tensors)
        load = Load(widest, room * single_pass.CAPACITY, self.backward)
        return tiling.on_chip(self.geometry, self.run.gpu, load)

    def row_pairs(self, division: small_maps.SmallMaps) -> Spec | None:
        """Room for two sums of each row, if a group has several rows."""
        parts = division.tile.parts
        return self.run.empty((self.geometry.units, parts, 2), torch.float32) if parts > 1 else None

    def tiled(self, code: Code, reads: Sequence[Any] = (), writes: Sequence[Any] = ()) -> Tiling:
        """The multi-pass tiling. Forward names no tensors, since they cost it few registers."""
        heavy = self._is_heavy(code, self.whole([*reads, *writes])) or self.sums_any(writes)
        return multi_pass.tiled(self.geometry, heavy=heavy)

    def _is_heavy(self, code: Code, tensors: Sequence[Spec]) -> bool:
        """Whether a kernel needs more registers than a norm and a plain activation do."""
        if self.options.formula.p or len(tensors) > (3 if self.backward else 2):
            return True
        branches = any(f".{function}(" in code.source for function in BRANCHING)
        return branches or _operations(code) > SHORT_FORMULA

    def over_tensor(
        self,
        kernel: Any,
        division: Division,
        fused: Fused,
        reads: Sequence[Any],
        *arguments: Any,
        bits: Spec | None,
    ) -> None:
        """`reads` has the tensors that a loop of the kernel would load ahead."""
        if not isinstance(division, single_pass.SinglePass) or division.tile.loops:
            step = division.tile.elements * sum(read.element_size() for read in self.whole(reads))
            fused = replace(fused, stages=min(1 + PIPELINE_BYTES // max(step, 1), MOST_STAGES))
        masks = Masks(bits, self.run.seed, self.dropout.threshold, self.dropout.scale)
        self.run.launch(
            *(kernel, division.programs, *arguments, masks, *division.sizes),
            warps=division.warps,
            maxnreg=division.registers,
            FUSED=fused,
            TILE=division.tile,
        )

    def by_channel(self, kernel: Any, rows: int, *arguments: Any) -> None:
        """Launch a kernel that merges `rows` partial results for each channel."""
        channels = self.geometry.channels
        units = multi_pass.channels_to_merge(channels)
        self.run.launch(kernel, ceil_div(channels, units), *arguments, rows, channels, UNITS=units)
