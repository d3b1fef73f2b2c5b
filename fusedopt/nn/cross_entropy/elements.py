"""Device functions that the losses' kernels share: the logits' prologue, and the targets."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from fusedopt.nn.core.formula_code import Code
from fusedopt.nn.core.numerics import INTERPRETED, load

LOWEST = tl.constexpr(-3.4028234663852886e38)  # finite, so that `-inf - top` is no NaN


@dataclass(frozen=True)
class PrologueCode:
    """A kernel's CODE. The prologue's operands are the logits, and then the kernel's `operands`."""

    forward: Code
    backward: Code


class Inputs(NamedTuple):
    """What both directions read. A member is None where its part is absent."""

    logits: tl.tensor
    soft: tl.tensor  # a target of probabilities
    labels: tl.tensor  # or a target of classes
    mix_labels: tl.tensor  # the second label of Mixup or CutMix
    weight: tl.tensor  # for each class
    share_tensor: tl.tensor  # the first label's share of the loss; if None, the number `share`
    share: tl.tensor
    smoothing: tl.tensor
    z_loss: tl.tensor


@triton.jit
def _values(logits: tl.tensor, operands: tl.tuple) -> tl.tuple:
    values = (logits,)
    if operands is not None:
        values += operands
    return values


@triton.jit
def transform(logits: tl.tensor, operands: tl.tuple, CODE: tl.constexpr) -> tl.tensor:
    """The prologue of fp32 logits. CODE is None if there is none."""
    if CODE is not None:
        results, _ = CODE.forward.epilogue(_values(logits, operands), 1.0, 0.0)
        logits = results[0] + tl.zeros_like(logits)
    return logits


@triton.jit
def transform_grad(
    grad: tl.tensor, logits: tl.tensor, operands: tl.tuple, CODE: tl.constexpr
) -> tl.tensor:
    """The gradient of the logits, from that of their prologue."""
    if CODE is not None:
        _, grads = CODE.backward.epilogue_grads(_values(logits, operands), 1.0, 0.0, (grad,), False)
        grad = grads[0] + tl.zeros_like(grad)
    return grad


@triton.jit
def dense_part(
    inputs: Inputs,
    at: tl.tensor,
    readable: tl.tensor,
    column: tl.tensor,
    is_class: tl.tensor,
    classes: tl.tensor,
) -> tl.tensor:
    """What probabilities and label smoothing give each class, times its weight."""
    part = tl.zeros([1, 1], tl.float32)
    if inputs.soft is not None:
        part = load(inputs.soft + at, readable)
    if inputs.smoothing is not None:
        part = part * (1 - inputs.smoothing) + inputs.smoothing / classes
    if inputs.weight is not None:
        part *= load(inputs.weight + column, is_class)
    return part


@triton.jit
def shares_of(share_tensor: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if share_tensor is not None:
        share = load(share_tensor, None)
    return share, 1 - share


@triton.jit
def read_labels(
    labels: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's class, whether it counts, and its weight. A class out of range is never read."""
    label = tl.load(labels + row, present, 0)
    counts = present & (label != ignore_index) & (label.to(tl.uint64) < classes)
    label = tl.where(counts, label.to(tl.int32), -1)
    class_weight = counts.to(tl.float32)
    if weight is not None:
        class_weight = load(weight + label, counts)
    return label, counts, class_weight


@triton.jit
def check_labels(
    labels: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
) -> None:
    """Assert that each label is a class or is ignored. The kernel needs `debug=True`."""
    label = tl.load(labels + row, present, 0)
    valid = (label == ignore_index) | (label.to(tl.uint64) < classes)
    if INTERPRETED:  # the interpreter skips device assertions
        assert tl.sum((~valid).to(tl.int32)) == 0, "a target is out of range"
    else:
        tl.device_assert(valid, "a target is out of range")


@triton.jit
def outranks(x: tl.tensor, picked: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """Whether `torch.argmax` prefers `x` to `picked`: NaN is largest, and the first wins a tie."""
    x, picked = tl.broadcast(x, picked)  # the interpreter cannot widen a scalar's comparison
    nan_wins = (x != x) & (earlier | (picked == picked))
    return (x > picked) | ((x == picked) & earlier) | nan_wins
