"""A formula's operands as the channel norms' kernels see them. No Triton.

Specs may stand in for tensors, and sizes may be symbols.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusedopt.nn.channel_norm.norm import is_channels_last
from fusedopt.nn.core.binding import Binding, bind
from fusedopt.runtime.replay.plan import Shape, Spec, channels_last_strides, contiguous_strides
from fusedopt.tracing.formula import Formula

FIXED_INPUTS = 7  # operand 0, the parameters, the buffers and the momentum; the others follow


def operands_of(inputs: Sequence[Any]) -> tuple[Any, ...]:
    """The formula's operands among the operator's inputs."""
    return inputs[0], *inputs[FIXED_INPUTS:]


def has_shape(operand: Any) -> bool:
    return isinstance(operand, (Tensor, Spec))


def is_whole(operand: Any, shape: Shape) -> bool:
    return has_shape(operand) and operand.shape == shape


def lane_sizes(operand: Any, shape: Shape) -> tuple[int, int] | None:
    """The samples and channels of a tensor that is broadcast over all positions, or else None."""
    if operand.dim() > len(shape):
        return None
    samples, channels, *positions = (1,) * (len(shape) - operand.dim()) + tuple(operand.shape)
    fits = (samples == 1 or samples == shape[0]) and (channels == 1 or channels == shape[1])
    return (samples, channels) if fits and all(size == 1 for size in positions) else None


def kernel_strides(x: Any) -> Shape:
    """The strides of every full-size tensor in the kernels."""
    strides = (channels_last_strides if is_channels_last(x) else contiguous_strides)(x.shape)
    same = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
    return tuple(x.stride()) if same else strides


def have_lanes(formula: Formula, operands: Sequence[Any]) -> bool:
    """Whether each operand is as large as the first or constant along a lane.

    The first must reach the norm, and whatever the kernels store or drop must be as large.
    """
    shape = operands[0].shape
    whole = [is_whole(operand, shape) for operand in operands]
    for operand, is_full in zip(operands, whole, strict=True):
        if has_shape(operand) and not is_full and lane_sizes(operand, shape) is None:
            return False
    steps = formula.results if formula.dropout is None else (*formula.results, formula.dropout)
    full = [any(whole[source] for source in formula.sources[step]) for step in steps]
    return 0 in formula.prologue_operands and all(full)


def bound(options: Any, operands: Sequence[Any], autocast: bool) -> Binding:
    """The formula for these specs. Of the three norms, autocast makes only a group norm fp32."""
    upcasts = autocast and options.kind == "group"
    found: Binding = bind(
        options.formula,
        operands,
        operands[0].shape,
        autocast,
        upcasts,
        saves_bit=True,
        to_norm=True,
    )
    return found
