"""A linear layer and its cross-entropy, a chunk of rows at a time.

One sweep over the chunks makes each chunk's logits, turns them into their gradients in place, and
multiplies those out. With a reduced loss the forward sweep does all that, and backward only scales
the results. Otherwise backward sweeps again: with `reduction="none"` each row has its own upstream
gradient, and in fp16 the logits' gradients would underflow without the loss scale.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn import cross_entropy as loss
from fusedopt.nn import references
from fusedopt.nn.call import must_retrace, vector_jacobian_product
from fusedopt.nn.cross_entropy import Options
from fusedopt.nn.loss_chunk import CHUNK
from fusedopt.nn.operator import FLOATS
from fusedopt.runtime import private_autograd
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.plan import ceil_div

# Reasoned, not measured. Each chunk reads and writes the whole fp32 weight gradient, which costs
# under a tenth of its three products from about 3,000 rows up. A CPU's chunks are small, to stay
# near its caches.
MOST_ROWS, MOST_LOGITS, MOST_CPU_LOGITS = 4096, 2**28, 2**22
FEW_LOGITS = 2**24  # up to here the unfused layers cost the host less, and little memory
PADDING = 64  # cuBLAS's quick kernels need 16-byte rows, and prefer 128


def _total_weight(target: Tensor, class_weight: Tensor | None, ignore_index: int) -> Tensor:
    """What a mean divides by."""
    if target.is_floating_point():
        return target.new_full((), len(target), dtype=torch.float32)
    counts = target != ignore_index
    if class_weight is None:
        return counts.sum().float()
    # Clamped, so that the loss is what reports a target out of range.
    return (class_weight[target.clamp(0, len(class_weight) - 1)].float() * counts).sum()


def _add_product(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    """Add `left @ right` to the fp32 `total`, or set it, without rounding the product."""
    beta = 0 if first else 1
    if left.dtype != total.dtype and _multiplies_into_fp32(total.device):
        torch.addmm(total, left, right, total.dtype, beta=beta, out=total)
    else:
        total.addmm_(left.float(), right.float(), beta=beta)


def _multiplies_into_fp32(device: torch.device) -> bool:
    on_nvidia = device.type == "cuda" and not torch.version.hip
    return on_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)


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

    def options(self, reduction: str) -> Options:
        return Options(reduction, self.ignore_index, self.smoothing, torch.float32)

    def padded_classes(self) -> int:
        return ceil_div(self.weight.shape[0], PADDING) * PADDING

    def new_grads(self) -> list[Any]:
        """Those of the weight and the bias include the padding."""
        hidden, classes, wanted = self.hidden, self.padded_classes(), self.wanted
        return [
            hidden.new_empty(hidden.shape, dtype=self.dtype) if wanted[0] else None,
            hidden.new_empty((classes, hidden.shape[1]), dtype=torch.float32)
            if wanted[1]
            else None,
            hidden.new_zeros((classes,), dtype=torch.float32) if wanted[2] else None,
        ]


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
    factors = scale.nan_to_num(0, 0)  # with every row ignored, the loss is NaN and gradients are 0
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
            torch.mm(logits, matrix, out=hidden_grad[here])
        if weight_grad is not None:
            _add_product(weight_grad, logits.T, x, start == 0)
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
    found = iter(saved[_TENSORS:] if ready else sweep(*problem)[1:])
    grads = []
    for like, has, need in zip(problem[:3], problem.wanted, needs, strict=True):
        grad = next(found)[: like.shape[0]] if has and like is not None else None
        if grad is not None and need and ready:
            grad = grad * upstream.view(1)  # with no dimension it would be rounded to 16 bits
        grads.append(grad if need else None)  # autograd casts each to its input's type
    return *grads, *rest


sweep.register_autograd(_backward, setup_context=_setup_context)


def _can_sweep(options: Options, dtype: torch.dtype, *tensors: Any) -> bool:
    """Whether the call is valid and plain. If not, the unfused layers run, and raise."""
    hidden, weight, bias, target, class_weight, mix_target, share = tensors
    given = [t for t in tensors if t is not None and not isinstance(t, float)]
    allowed = FLOATS if references.autocast_dtype(hidden) else (dtype,)
    return (
        all(type(t) in private_autograd.PLAIN_TYPES and t.device == hidden.device for t in given)
        and not (hidden.is_meta or private_autograd.transforming() or private_autograd.exporting())
        and not loss.differentiates(*tensors[3:])
        and all(t is None or t.dtype in allowed for t in (hidden, weight, bias))
        and weight.dim() == 2
        and hidden.shape[-1:] == weight.shape[1:]
        and hidden.numel() > 0
        and weight.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
        and (isinstance(share, float) or share.dim() == 0)
        and loss.targets_fit(
            options,
            ((*hidden.shape[:-1], weight.shape[0]), hidden.dim() - 1, dtype),
            target,
            class_weight,
            mix_target,
        )
    )


def _worth_chunks(hidden: Tensor, weight: Tensor) -> bool:
    if forced_backend() in ("cuda", "triton"):
        return True
    few = hidden.numel() * weight.shape[0] <= FEW_LOGITS * hidden.shape[-1]
    if torch.compiler.is_compiling():  # asking about a symbolic size would tie the graph to it
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return not statically_known_true(few)
    return not few


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    class_weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    mix_target: Tensor | None = None,
    mix_weight: float | Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    chunk_rows: int | None = None,
) -> Tensor:
    """`cross_entropy` of `linear(hidden, weight, bias)`, holding `chunk_rows` rows of logits.

    `hidden` is `[..., features]`. `target` is `[...]` of classes or `[..., classes]` of
    probabilities.
    """
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be positive, but got {chunk_rows}")
    if (chunk_rows or _worth_chunks(hidden, weight)) and hidden.dtype in FLOATS:
        options = loss.options_for(hidden, reduction, ignore_index, label_smoothing, out_dtype)
        share = loss.checked_share(mix_target, mix_weight, hidden)
        dtype = references.autocast_dtype(hidden) or hidden.dtype
        tensors = hidden, weight, bias, target, class_weight, mix_target, share
        if _can_sweep(options, dtype, *tensors):
            return _chunked(options, dtype, chunk_rows, *tensors)
    logits = F.linear(hidden, weight, bias)
    leading = logits.shape[:-1]
    if logits.dim() > 2:
        logits, target = logits.flatten(0, -2), _flattened(target, leading)
        mix_target = None if mix_target is None else _flattened(mix_target, leading)
    total = loss.cross_entropy(
        logits,
        target,
        class_weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        mix_target=mix_target,
        mix_weight=mix_weight,
        out_dtype=out_dtype,
    )
    return total.view(leading) if reduction == "none" else total


def _flattened(target: Tensor, leading: torch.Size) -> Tensor:
    if target.shape[: len(leading)] != leading:
        raise ValueError(f"Expected target size {list(leading)}, got {list(target.shape)}")
    return target.flatten(0, len(leading) - 1)


def _chunked(options: Options, dtype: torch.dtype, chunk_rows: int | None, *tensors: Any) -> Tensor:
    hidden, weight, bias, target, class_weight, mix_target, share = tensors
    most_logits = MOST_LOGITS if hidden.is_cuda else MOST_CPU_LOGITS
    chunk_rows = chunk_rows or max(256, min(MOST_ROWS, most_logits // weight.shape[0] // 128 * 128))
    in_forward = options.reduction != "none" and dtype != torch.float16
    if mix_target is not None and isinstance(share, float):
        share = hidden.new_full((), share, dtype=torch.float32)
    total = torch.ops.fusedopt.linear_cross_entropy(
        hidden.reshape(-1, hidden.shape[-1]),
        weight,
        bias,
        target.reshape(-1, weight.shape[0]) if target.is_floating_point() else target.reshape(-1),
        class_weight,
        None if mix_target is None else mix_target.reshape(-1),
        None if mix_target is None else share.float(),
        None,
        *options[:3],
        dtype,
        chunk_rows,
        [in_forward and loss.differentiates(t) for t in (hidden, weight, bias)],
    )[0]
    total = total.view(hidden.shape[:-1]) if options.reduction == "none" else total
    for tensor in (target, class_weight):
        if tensor is not None and tensor.is_floating_point():
            dtype = torch.promote_types(dtype, tensor.dtype)
    return total.to(options.out_dtype or dtype)
