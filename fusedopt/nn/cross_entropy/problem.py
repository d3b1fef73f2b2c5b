"""A linear layer and its loss: the arguments, and the work on some of the rows.

`sweep.py` and `whole.py` are the two ways to go through all the rows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core.autograd import vector_jacobian_product
from fusedopt.nn.cross_entropy.chunk import CHUNK, ONE_PASS_CHUNK
from fusedopt.nn.cross_entropy.operator import CrossEntropyOptions, label_weights, reference
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.formula import Formula

ALIGNMENT, PADDING = 8, 64  # in 16 bits: cuBLAS's quick kernels need 16-byte rows, and prefer 128
# Forward does not know the loss scale that keeps fp16 gradients from underflowing. With plain
# labels a row's gradients lie within 1 of zero, so it uses the largest scale that cannot overflow.
FP16_SCALE = 2.0**15


class Problem(NamedTuple):
    """The arguments of `fusedopt::linear_cross_entropy`, with the rows flattened."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None
    mix_target: Tensor | None
    share: Tensor | None
    divisor: Tensor | None  # of a sum
    upstream: Tensor | None  # the gradient of the loss; None is 1
    reduction: str
    ignore_index: int
    smoothing: float
    z_loss: float
    accuracy: bool
    formula: str | None  # the prologue's text
    numbers: Sequence[float] | None  # and its numbers
    dtype: torch.dtype  # of the matrix products
    chunk_rows: int
    one_pass: bool  # see `chunk_kernels.py`
    wanted: Sequence[bool]  # which gradients of the first three to compute

    def options(self, reduction: str, padding: int = 0) -> CrossEntropyOptions:
        formula = None if self.formula is None else Formula.parse(self.formula)
        settings = self.smoothing, torch.float32, self.z_loss, self.accuracy, formula, padding
        return CrossEntropyOptions(reduction, self.ignore_index, *settings)

    def padded_classes(self) -> int:
        """Aligned rows are not worth a copy of the weight, unless that is made anyway."""
        classes = self.weight.shape[0]
        if self.weight.dtype == self.dtype and classes % ALIGNMENT == 0:
            return classes
        return ceil_div(classes, PADDING) * PADDING

    def copies_weight(self) -> bool:
        return self.weight.dtype != self.dtype or self.padded_classes() != self.weight.shape[0]

    def uses_fp16_scale(self) -> bool:
        return self.dtype == torch.float16 and self.upstream is None

    def hidden_grad_dtype(self) -> torch.dtype:
        """fp32 where the gradient has yet to be scaled by more than the upstream gradient."""
        return torch.float32 if self.uses_fp16_scale() or self.one_pass else self.dtype

    def scale_and_share(self) -> tuple[Tensor, Tensor | None]:
        """What multiplies the sum of the rows' losses, and the first label's share in each."""
        share = self.share
        if self.divisor is not None:
            return 1 / self.divisor.float(), share
        if self.reduction != "mean":
            return self.hidden.new_ones((), dtype=torch.float32), share
        if self.mix_target is None or share is None:
            return 1 / self._total_weight(self.target), share
        first = share / self._total_weight(self.target)  # each label has its own divisor
        scale = first + (1 - share) / self._total_weight(self.mix_target)
        return scale, (first / scale).nan_to_num(1)

    def _total_weight(self, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return target.new_full((), len(target), dtype=torch.float32)
        return label_weights(target, self.class_weight, self.ignore_index).sum(dtype=torch.float32)

    def retraced_grads(self, needs: Sequence[bool]) -> Sequence[Any]:
        """Differentiable gradients, by torch and with all the logits at once."""
        with torch.enable_grad(), torch.autocast(self.hidden.device.type, enabled=False):
            inputs: list[Any] = [t if t is None else t.view_as(t) for t in self[:3]]
            hidden, weight, bias = (t if t is None else t.to(self.dtype) for t in inputs)
            labels = self.target, self.class_weight, self.mix_target, self.share
            logits = F.linear(hidden, weight, bias)  # type: ignore[arg-type]
            total = reference(self.options(self.reduction), logits, *labels, self.numbers or ())[0]
            total = total if self.divisor is None else total / self.divisor
        return vector_jacobian_product([total], [self.upstream], inputs, needs)


TENSORS = Problem._fields.index("upstream")  # those before it are saved for backward


def gradient_scale(scale: Tensor) -> Tensor:
    return scale.nan_to_num(0, 0)  # with every row ignored, the loss is NaN and gradients are 0


@torch_autograd.constant_when_compiled
def multiplies_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has a matrix product of this type with an fp32 result."""
    if dtype == torch.float32:
        return True
    if device.type != "cuda" or torch.version.hip:
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(device) >= (8, 0)


def add_product(
    total: Tensor, left: Tensor, right: Tensor, beta: int, scaled: bool = False
) -> None:
    """`total = beta * total + left @ right`. `scaled` says that `left` carries FP16_SCALE."""
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=beta)
    elif multiplies_into_fp32(total.device, left.dtype):
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    elif total.is_cuda and left.dtype == torch.float16 and not scaled:
        # Under `allow_fp16_accumulation` the user wants these quick products. Only their sum
        # over the chunks needs to be wider.
        (total.add_ if beta else total.copy_)(left @ right)
    else:
        total.addmm_(left.float(), right.float(), beta=beta)


def add_column_sums(total: Tensor, grads: Tensor, factors: Tensor | None) -> None:
    """Add the sum of the rows of `grads`, each times its factor."""
    if factors is None:
        total += grads.sum(0, dtype=torch.float32)
    else:
        add_product(total[None], factors.to(grads.dtype)[None], grads, 1)


def scaled_rows(rows: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Times one factor, or one for each row: straight into `dtype`, with no fp32 copy on a GPU."""
    # With no dimension, the factor would be rounded to 16 bits.
    factors = factors.reshape(-1, *[1] * (rows.dim() - 1))
    return torch.mul(rows, factors, out=rows.new_empty(rows.shape, dtype=dtype))


def unpadded(grad: Tensor, like: Tensor) -> Tensor:
    """No view unless it must be one: autograd adds another gradient to a view out of place."""
    return grad if grad.shape[0] == like.shape[0] else grad[: like.shape[0]]


def _padded(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if rows == len(tensor):
        return tensor.to(dtype)
    padded = tensor.new_empty((rows, *tensor.shape[1:]), dtype=dtype)
    padded[: len(tensor)], padded[len(tensor) :] = tensor, 0
    return padded


class Rows(NamedTuple):
    """What `Head.run` gives for some rows."""

    losses: Tensor
    hits: Tensor | None
    factors: Tensor | None  # that their gradients still lack


class Head:
    """What all rows share: the weight and bias as the products take them, and the loss's scale."""

    def __init__(self, problem: Problem) -> None:
        self.problem, width = problem, problem.padded_classes()
        self.options = problem.options("none", width - len(problem.weight))
        self.matrix = _padded(problem.weight, width, problem.dtype)
        self.offsets = None if problem.bias is None else _padded(problem.bias, width, problem.dtype)
        self.scale, self.share = problem.scale_and_share()
        self.upstream = None
        if any(problem.wanted):
            if problem.uses_fp16_scale():
                upstream = torch.full_like(self.scale, FP16_SCALE)
            else:
                upstream = gradient_scale(self.scale)
            upstream = upstream if problem.upstream is None else upstream * problem.upstream
            self.upstream = upstream.expand(len(problem.hidden)).contiguous()

    def run(self, here: slice, x: Tensor, logits: Tensor, hidden_grad: Tensor | None) -> Rows:
        """Make the logits of the rows `x`, and leave their gradients there and in `hidden_grad`."""
        problem, options = self.problem, self.options
        if self.offsets is None:
            torch.mm(x, self.matrix.T, out=logits)
        else:
            torch.addmm(self.offsets, x, self.matrix.T, out=logits)
        target, mix_target, upstream = (
            None if each is None else each[here]
            for each in (problem.target, problem.mix_target, self.upstream)
        )
        if options.padding and target is not None and target.is_floating_point():
            target = F.pad(target, (0, options.padding))
        one_pass = problem.one_pass and upstream is not None
        labels = target, problem.class_weight, mix_target, self.share
        losses, *others = (ONE_PASS_CHUNK if one_pass else CHUNK)(
            options, logits, *labels, upstream, *(problem.numbers or ())
        )
        if hidden_grad is not None:
            add_product(hidden_grad[here], logits, self.matrix, 0, problem.uses_fp16_scale())
        return Rows(
            losses, others[-1] if options.accuracy else None, others[0] if one_pass else None
        )

    def total(self, losses: Tensor) -> Tensor:
        return losses if self.problem.reduction == "none" else losses.sum() * self.scale
