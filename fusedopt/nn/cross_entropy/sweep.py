"""The operator `fusedopt::linear_cross_entropy`: a linear layer and its loss, in chunks of rows.

One sweep over the chunks makes each chunk's logits, turns them into their gradients in place, and
multiplies those out. Where it can, the forward sweep does all that, and backward only scales the
results. Otherwise backward sweeps again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core.autograd import must_retrace, vector_jacobian_product
from fusedopt.nn.cross_entropy import api as loss
from fusedopt.nn.cross_entropy.api import CrossEntropyOptions
from fusedopt.nn.cross_entropy.chunk import CHUNK
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.replay.plan import ceil_div

PADDING = 64  # cuBLAS's quick kernels need 16-byte rows, and prefer 128
# Forward does not know the loss scale that keeps fp16 gradients from underflowing. With plain
# labels a row's gradients lie within 1 of zero, so it uses the largest scale that cannot overflow.
FP16_SCALE = 2.0**15


def _total_weight(target: Tensor, class_weight: Tensor | None, ignore_index: int) -> Tensor:
    """What a mean divides by."""
    if target.is_floating_point():
        return target.new_full((), len(target), dtype=torch.float32)
    counts = target != ignore_index
    if class_weight is None:
        return counts.sum().float()
    # Clamped, so that the loss is what reports a target out of range.
    return (class_weight[target.clamp(0, len(class_weight) - 1)].float() * counts).sum()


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


def _add_product(total: Tensor, left: Tensor, right: Tensor, beta: int, scaled: bool) -> None:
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


def _padded(tensor: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if rows == len(tensor):
        return tensor.to(dtype)
    padded = tensor.new_empty((rows, *tensor.shape[1:]), dtype=dtype)
    padded[: len(tensor)], padded[len(tensor) :] = tensor, 0
    return padded


class Problem(NamedTuple):
    """The arguments of `fusedopt::linear_cross_entropy`, with the rows flattened."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None
    mix_target: Tensor | None
    share: Tensor | None
    upstream: Tensor | None  # the gradient of the loss; None is 1
    reduction: str
    ignore_index: int
    smoothing: float
    dtype: torch.dtype  # of the matrix products
    chunk_rows: int
    wanted: Sequence[bool]  # which gradients of the first three to compute

    def options(self, reduction: str) -> CrossEntropyOptions:
        return CrossEntropyOptions(reduction, self.ignore_index, self.smoothing, torch.float32)

    def padded_classes(self) -> int:
        return ceil_div(self.weight.shape[0], PADDING) * PADDING

    def uses_fp16_scale(self) -> bool:
        return self.dtype == torch.float16 and self.upstream is None

    def hidden_grad_dtype(self) -> torch.dtype:
        return torch.float32 if self.uses_fp16_scale() else self.dtype

    def new_grads(self) -> list[Any]:
        """Those of the weight and the bias include the padding."""
        hidden, classes, wanted = self.hidden, self.padded_classes(), self.wanted
        return [
            hidden.new_empty(hidden.shape, dtype=self.hidden_grad_dtype()) if wanted[0] else None,
            hidden.new_empty((classes, hidden.shape[1]), dtype=torch.float32)
            if wanted[1]
            else None,
            hidden.new_zeros((classes,), dtype=torch.float32) if wanted[2] else None,
        ]

    def peak_bytes(self, needs: Sequence[bool], by_kernels: bool) -> int:
        """A bound on the memory that forward and backward allocate, for these gradients."""
        (rows, features), classes = self.hidden.shape, self.padded_classes()
        item, chunk = self.dtype.itemsize, min(rows, self.chunk_rows)
        sizes = rows * features, classes * features, classes
        sums = self.hidden_grad_dtype().itemsize, 4, 4
        held = results = 0
        for like, size, each, need in zip(self[:3], sizes, sums, needs, strict=True):
            if need and like is not None:
                held += size * each
                # A CPU narrows a result by way of an fp32 copy.
                narrows = like.is_cpu and like.dtype != torch.float32
                results += size * (like.dtype.itemsize + (4 if narrows else 0))

        scratch = chunk * (classes * item + features * (item + 4))
        if classes != self.weight.shape[0] or self.weight.dtype != self.dtype:
            scratch += sizes[1] * item
        narrow_products = needs[1] and not multiplies_into_fp32(self.hidden.device, self.dtype)
        if not by_kernels:
            scratch += chunk * classes * 16  # up to four fp32 tensors in the reference
        elif narrow_products or self.target.is_floating_point():
            scratch += chunk * classes * 4
        if narrow_products and self.dtype == torch.float16:
            scratch += sizes[1] * item
        return held + max(scratch, results) + 32 * rows + 8 * classes  # and a few vectors


_TENSORS = Problem._fields.index("upstream")
_SCHEMA = (
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "Tensor? mix_target, Tensor? share, Tensor? upstream, str reduction, SymInt ignore_index, "
    "float smoothing, ScalarType dtype, SymInt chunk_rows, bool[] wanted) -> Tensor[]"
)


def _scale_and_share(problem: Problem) -> tuple[Tensor, Tensor | None]:
    """What multiplies the sum of the rows' losses, and the first label's share in each."""
    share, rule = problem.share, (problem.class_weight, problem.ignore_index)
    if problem.reduction != "mean":
        return problem.hidden.new_ones((), dtype=torch.float32), share
    if problem.mix_target is None or share is None:
        return 1 / _total_weight(problem.target, *rule), share
    first = share / _total_weight(problem.target, *rule)  # each label has its own divisor
    scale = first + (1 - share) / _total_weight(problem.mix_target, *rule)
    return scale, (first / scale).nan_to_num(1)


def _gradient_scale(scale: Tensor) -> Tensor:
    return scale.nan_to_num(0, 0)  # with every row ignored, the loss is NaN and gradients are 0


def _chunk_size(rows: int, most: int) -> int:
    """Even chunks, in whole tiles of a matrix product."""
    even = ceil_div(rows, ceil_div(rows, most))
    return min(most, rows, ceil_div(even, 128) * 128)


def _sweep(*arguments: Any) -> list[Tensor]:
    """The fp32 loss, then the wanted gradients."""
    problem = Problem(*arguments)
    hidden, weight, bias, target, class_weight, mix_target = problem[:6]
    rows, classes, dtype = len(hidden), len(weight), problem.dtype
    scale, share = _scale_and_share(problem)
    scaled = problem.uses_fp16_scale()
    factors = torch.full_like(scale, FP16_SCALE) if scaled else _gradient_scale(scale)
    if problem.upstream is not None:
        factors = factors * problem.upstream
    factors = factors.expand(rows).contiguous()

    # The padding's logits are 0, which is also right for their gradients.
    width = problem.padded_classes()
    matrix = _padded(weight, width, dtype)
    offsets = None if bias is None else _padded(bias, width, dtype)
    hidden_grad, weight_grad, bias_grad = grads = problem.new_grads()
    size = _chunk_size(rows, problem.chunk_rows)
    scratch = hidden.new_empty((size, width), dtype=dtype)
    losses: list[Tensor] = []
    for start in range(0, rows, size):
        here = slice(start, start + size)
        x = hidden[here].to(dtype)
        logits = scratch[: len(x)]
        if offsets is None:
            torch.mm(x, matrix.T, out=logits)
        else:
            torch.addmm(offsets, x, matrix.T, out=logits)
        labels = target[here], class_weight, None if mix_target is None else mix_target[here]
        upstream = factors[here] if any(problem.wanted) else None
        losses += CHUNK(problem.options("none"), logits[:, :classes], *labels, share, upstream)
        if hidden_grad is not None:
            _add_product(hidden_grad[here], logits, matrix, 0, scaled)
        if weight_grad is not None:
            _add_product(weight_grad, logits.T, x, int(start > 0), scaled)
        if bias_grad is not None:
            bias_grad += logits.sum(0, dtype=torch.float32)
    each = torch.cat(losses)
    total = each if problem.reduction == "none" else each.sum() * scale
    return [total, *(grad for grad in grads if grad is not None)]


@torch.library.custom_op("fusedopt::linear_cross_entropy", mutates_args=(), schema=_SCHEMA)
def sweep(*arguments: Any) -> list[Tensor]:
    with torch.autocast(arguments[0].device.type, enabled=False), torch.no_grad():
        return _sweep(*arguments)


@sweep.register_fake
def _fake_sweep(*arguments: Any) -> list[Tensor]:
    problem = Problem(*arguments)
    shape = problem.hidden.shape[:1] if problem.reduction == "none" else ()
    total = problem.hidden.new_empty(shape, dtype=torch.float32)
    return [total, *(grad for grad in problem.new_grads() if grad is not None)]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.settings = inputs[_TENSORS + 1 :]
    ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _retraced_grads(problem: Problem, needs: Sequence[bool]) -> Sequence[Any]:
    """Differentiable gradients, by torch and with all the logits at once."""
    with torch.enable_grad(), torch.autocast(problem.hidden.device.type, enabled=False):
        inputs: list[Any] = [t if t is None else t.view_as(t) for t in problem[:3]]
        hidden, weight, bias = (t if t is None else t.to(problem.dtype) for t in inputs)
        labels = problem.target, problem.class_weight, problem.mix_target, problem.share
        logits = F.linear(hidden, weight, bias)  # type: ignore[arg-type]
        total = loss.reference(problem.options(problem.reduction), logits, *labels)
    return vector_jacobian_product([total], [problem.upstream], inputs, needs)


def _scaled(grad: Tensor, factor: Tensor, like: Tensor) -> Tensor:
    """Straight into the input's type, with no second fp32 tensor on a GPU."""
    # With no dimension, the factor would be rounded to 16 bits.
    return torch.mul(grad, factor.view(1), out=grad.new_empty(grad.shape, dtype=like.dtype))


def _backward(ctx: Any, output_grads: list[Any]) -> tuple[Any, ...]:
    upstream, saved, needs = output_grads[0], ctx.saved_tensors, ctx.needs_input_grad[:3]
    problem = Problem._make((*saved[:_TENSORS], upstream, *ctx.settings))
    rest = [None] * (len(ctx.needs_input_grad) - 3)
    if upstream is None:
        return None, None, None, *rest
    if must_retrace([upstream]):
        return *_retraced_grads(problem, needs), *rest
    ready = all(has or not need for has, need in zip(problem.wanted, needs, strict=True))
    if not ready:
        problem = problem._replace(wanted=needs)
    elif problem.dtype == torch.float16:
        upstream = upstream * _gradient_scale(_scale_and_share(problem)[0]) / FP16_SCALE
    found = iter(saved[_TENSORS:] if ready else sweep(*problem)[1:])
    grads = []
    for like, has, need in zip(problem[:3], problem.wanted, needs, strict=True):
        grad = next(found)[: like.shape[0]] if has and like is not None else None
        if grad is not None and like is not None and need and ready:
            grad = _scaled(grad, upstream, like)
        grads.append(grad if need else None)  # autograd casts each to its input's type
    return *grads, *rest


sweep.register_autograd(_backward, setup_context=_setup_context)
