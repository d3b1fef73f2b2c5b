"""A linear layer and its cross-entropy, by whichever of three ways takes the least memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.cross_entropy import api, sweep, whole
from fusedopt.nn.cross_entropy.api import LogitTransform, differentiates
from fusedopt.nn.cross_entropy.operator import CrossEntropyOptions, computable, targets_fit
from fusedopt.nn.cross_entropy.problem import ALIGNMENT, Problem, multiplies_into_fp32
from fusedopt.nn.cross_entropy.prologue import Prologue, as_prologue, prologue_for
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat import torch_autograd

# Each chunk reads and writes the whole fp32 weight gradient. At an H100's 3 TB/s and 700 TFLOP/s,
# that is estimated to add 15% to its three products with 2,048 rows, 7.5% with 4,096, and 4% with
# 8,192 and twice the memory. A CPU's chunks are small, to stay near its caches.
MOST_ROWS, MOST_LOGITS, MOST_CPU_LOGITS = 4096, 2**28, 2**22
FEW_LOGITS = 2**24  # up to here the unfused layers cost the host less, and little memory
FEW_BYTES = 2**20  # up to here a forced back end works in chunks, so that small checks do too
# Counted in bytes: one pass saves 2 for each logit, and costs 8 for each hidden feature. It has a
# program for each row, which a short row would not fill.
ONE_PASS_CLASSES, ONE_PASS_CLASSES_FOR_EACH_FEATURE = 1024, 4


def _can_sweep(options: CrossEntropyOptions, dtype: torch.dtype, *tensors: Any) -> bool:
    """Whether the call is valid and plain. If not, the unfused layers run, and raise."""
    hidden, weight, bias, target, class_weight, mix_target, share = tensors
    given = [t for t in tensors if t is not None and not isinstance(t, float)]
    allowed = FLOATS if references.autocast_dtype(hidden) else (dtype,)
    return (
        all(type(t) in torch_autograd.PLAIN_TYPES and t.device == hidden.device for t in given)
        and not (hidden.is_meta or torch_autograd.transforming() or torch_autograd.exporting())
        and not differentiates(*tensors[3:])
        and all(t is None or t.dtype in allowed for t in (hidden, weight, bias))
        and weight.dim() == 2
        and hidden.shape[-1:] == weight.shape[1:]
        and hidden.numel() > 0
        and weight.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
        and (isinstance(share, float) or share.dim() == 0)
        and targets_fit(
            options,
            ((*hidden.shape[:-1], weight.shape[0]), hidden.dim() - 1, dtype),
            target,
            class_weight,
            mix_target,
        )
    )


def _holds(condition: bool) -> bool:
    """Whether a condition on sizes holds. A compiled size that depends on data counts as large."""
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_or_true

        return guard_or_true(condition)
    return condition


def _forces_kernels() -> bool:
    return forced_backend() in ("cuda", "triton")


def _many_logits(hidden: Tensor, weight: Tensor) -> bool:
    return _holds(hidden.numel() * weight.shape[0] > FEW_LOGITS * hidden.shape[-1])


def _by_kernels(hidden: Tensor) -> bool:
    return _forces_kernels() or (hidden.is_cuda and forced_backend() is None)


def _fits_whole(problem: Problem, needs: Sequence[bool]) -> bool:
    """Whether all rows at once take no more memory than chunks do, and than torch does."""
    hidden, weight, dtype = problem.hidden, problem.weight, problem.dtype
    if torch.compiler.is_compiling() or torch_autograd.intercepted() or not needs[1]:
        return False
    if dtype == torch.float16 or not (
        _by_kernels(hidden) and multiplies_into_fp32(hidden.device, dtype)
    ):
        return False
    in_chunks = sweep.peak_bytes(problem, needs, by_kernels=True)
    if _forces_kernels() and in_chunks <= FEW_BYTES:
        return False
    # torch's peak is in the loss's backward, in the weight's product, or in autocast's cast.
    logits, product = len(hidden) * len(weight), weight.numel() * dtype.itemsize
    cast = weight.nbytes if weight.dtype != dtype else 0
    by_torch = max(10 * logits, product + max(logits * dtype.itemsize, cast))
    return whole.peak_bytes(problem) <= min(in_chunks, by_torch)


def _saves_memory(problem: Problem, needs: Sequence[bool]) -> bool:
    """Whether working in chunks takes less memory than holding all the logits at once.

    Chunks need the weight's gradient in fp32. With few rows that outweighs the logits, and holding
    them all is then also quicker.
    """
    hidden, weight, dtype = problem.hidden, problem.weight, problem.dtype
    by_kernels = _by_kernels(hidden)
    if by_kernels and weight.shape[0] % ALIGNMENT == 0:
        each = dtype.itemsize * (1 + any(needs))  # the logits and their gradient
    else:
        # Just under what torch holds: three fp32 tensors, or two with no backward. Chunks pad the
        # classes, which makes the products quicker, so they may take up to that much memory.
        each = 10 if any(needs) else 6
        each += 0 if problem.formula is None or by_kernels else 8
    unfused = hidden.shape[0] * weight.shape[0] * each
    if weight.dtype != dtype and needs[0]:
        unfused += weight.numel() * dtype.itemsize  # autocast's copy, which backward keeps
    limit = max(unfused, FEW_BYTES) if _forces_kernels() else unfused
    return _holds(sweep.peak_bytes(problem, needs, by_kernels) <= limit)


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
    softcap: float | None = None,
    logit_scale: float | None = None,
    logit_transform: LogitTransform = None,
    z_loss: float = 0.0,
    return_accuracy: bool = False,
    chunk_rows: int | None = None,
) -> Any:
    r"""A language model's output layer and its loss, without holding all the logits.

    .. math::
        \ell = \mathrm{CrossEntropy}(h W^\top + b, \, t)

    It works through the rows in chunks wherever that takes less memory. It computes gradients
    during forward, so evaluate under :class:`torch.no_grad`. The labels are not shifted.

    Args:
        hidden: The hidden states :math:`h`, of shape ``[..., features]``.
        weight: The matrix :math:`W`, of shape ``[classes, features]``.
        target: The target :math:`t`: class indices of shape ``[...]``, or probabilities of shape
            ``[..., classes]``.
        bias: The vector :math:`b`, of shape ``[classes]``.
        class_weight: The weight of each class in the loss.
        ignore_index: A class index whose positions add nothing to the loss or to its gradient.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``. For class indices, a mean divides by the
            total weight of the targets that count.
        label_smoothing: The amount of smoothing, from 0 to 1.
        mix_target: A second tensor of class indices, for Mixup and CutMix. The result is then
            ``mix_weight * loss(target) + (1 - mix_weight) * loss(mix_target)``.
        mix_weight: The share of ``target``, from 0 to 1. In a CUDA graph, make it a 0-d GPU tensor.
        out_dtype: The type of the loss. ``torch.float32`` gives the loss of the logits cast to
            fp32, and is the default under autocast.
        softcap: Caps the logits at :math:`\pm s`, as :math:`s \tanh(x / s)`.
        logit_scale: A number that multiplies the logits, before the cap.
        logit_transform: Any elementwise function of the logits, applied before the scale. It is
            traced into the kernels, and its derivative is derived.
        z_loss: Adds this multiple of each position's squared log-sum-exp to its loss.
        return_accuracy: Whether to tell also how often ``target`` is the logits' argmax.
        chunk_rows: Always work in chunks of at most this many rows. By default the size follows the
            number of classes.

    Returns:
        The loss: a scalar, or one value for each position if ``reduction`` is ``"none"``. With
        ``return_accuracy``, the loss and an fp32 accuracy that is reduced alike: the fraction of
        the positions that count, their number, or 1 and 0 for each.

    Raises:
        TraceError: If ``logit_transform`` is not elementwise.
        TypeError: If ``weight`` is a layer.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> hidden, head = torch.randn(2, 5, 16), torch.zeros(4, 16)
        >>> fused.linear_cross_entropy(hidden, head, torch.randint(4, (2, 5)), chunk_rows=4)
        tensor(1.3863)

    References:
        Hsu et al., "Liger Kernel: Efficient Triton Kernels for LLM Training", 2024, for chunks.
    """
    keywords = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "mix_target": mix_target,
        "mix_weight": mix_weight,
        "out_dtype": out_dtype,
        "softcap": softcap,
        "logit_scale": logit_scale,
        "logit_transform": logit_transform,
        "z_loss": z_loss,
        "return_accuracy": return_accuracy,
    }
    if isinstance(weight, torch.nn.Module):
        name = type(weight).__name__
        raise TypeError(f"weight must be a tensor, not {name}. Pass the layer's weight and bias.")
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be positive, but got {chunk_rows}")
    return linear_loss(hidden, weight, target, bias, class_weight, keywords, chunk_rows)


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    class_weight: Tensor | None,
    keywords: dict[str, Any],
    chunk_rows: int | None = None,
    divisor: Tensor | None = None,
) -> Any:
    """`linear_cross_entropy`, with any of the `keywords` that it shares with `cross_entropy`.

    A sum is divided by the 0-d `divisor`. Left to the caller, that would cost backward a pass over
    the weight's gradient.
    """
    fuses = chunk_rows or _forces_kernels() or _many_logits(hidden, weight)
    rest = dict(keywords)
    transform, mix_target = rest.pop("logit_transform", None), rest.pop("mix_target", None)
    if fuses and hidden.dtype in FLOATS and (first := as_prologue(transform)) is not None:
        prologue = prologue_for(first, rest.pop("logit_scale", None), rest.pop("softcap", None))
        share = api.checked_share(mix_target, rest.pop("mix_weight", None), hidden)
        options = api.options_for(hidden, target, prologue, **rest)
        dtype = references.autocast_dtype(hidden) or hidden.dtype
        tensors = hidden, weight, bias, target, class_weight, mix_target, share
        if _can_sweep(options, dtype, *tensors) and computable(
            prologue.formula, hidden, prologue.numbers
        ):
            needs = [differentiates(t) for t in (hidden, weight, bias)]
            problem = _problem(options, prologue, dtype, chunk_rows, needs, *tensors, divisor)
            if not chunk_rows and _fits_whole(problem, needs):
                return _results(problem, options, hidden, *whole.whole_loss(problem, needs))
            if chunk_rows or _saves_memory(problem, needs):
                outputs = torch.ops.fusedopt.linear_cross_entropy(*problem)
                return _results(problem, options, hidden, outputs[0], outputs[1])
            hidden = problem.hidden.view(hidden.shape)  # in case flattening has made a copy
    return _unfused(F.linear(hidden, weight, bias), target, class_weight, keywords, divisor)


def _unfused(
    logits: Tensor, target: Tensor, weight: Any, keywords: dict[str, Any], divisor: Tensor | None
) -> Any:
    leading, mix_target = logits.shape[:-1], keywords.get("mix_target")
    if logits.dim() > 2:
        logits, target = logits.flatten(0, -2), _flattened(target, leading)
        if mix_target is not None:
            keywords = {**keywords, "mix_target": _flattened(mix_target, leading)}
    found = api.cross_entropy(logits, target, weight, **keywords)
    loss, *accuracy = found if keywords.get("return_accuracy") else (found,)
    results = [loss if divisor is None else loss / divisor, *accuracy]
    if keywords.get("reduction") == "none":
        results = [each.view(leading) for each in results]
    return tuple(results) if accuracy else results[0]


def _flattened(target: Tensor, leading: torch.Size) -> Tensor:
    if target.shape[: len(leading)] != leading:
        raise ValueError(f"Expected target size {list(leading)}, got {list(target.shape)}")
    return target.flatten(0, len(leading) - 1)


def _problem(
    options: CrossEntropyOptions,
    prologue: Prologue,
    dtype: torch.dtype,
    chunk_rows: int | None,
    needs: Sequence[bool],
    *tensors: Any,
) -> Problem:
    hidden, weight, bias, target, class_weight, mix_target, share, divisor = tensors
    classes, features = weight.shape
    most_logits = MOST_LOGITS if hidden.is_cuda else MOST_CPU_LOGITS
    chunk_rows = chunk_rows or max(256, min(MOST_ROWS, most_logits // classes // 128 * 128))
    has_labels, wide_products = (
        not target.is_floating_point(),
        multiplies_into_fp32(hidden.device, dtype),
    )
    # With an upstream gradient for each row, the sums over the rows must wait for it.
    in_forward = options.reduction != "none" or not any(needs[1:])
    if dtype == torch.float16:  # see `FP16_SCALE`
        bounded = class_weight is None and options.formula is None and not options.z_loss
        in_forward = in_forward and has_labels and bounded and wide_products
    one_pass = (
        has_labels
        and mix_target is None
        and not options.smoothing
        and dtype != torch.float16
        and wide_products
        and _by_kernels(hidden)
        and _holds(classes >= ONE_PASS_CLASSES)
        and _holds(classes >= ONE_PASS_CLASSES_FOR_EACH_FEATURE * features)
    )
    if mix_target is not None and isinstance(share, float):
        share = hidden.new_full((), share, dtype=torch.float32)
    return Problem(
        hidden.reshape(-1, features),
        weight,
        bias,
        target.reshape(-1) if has_labels else target.reshape(-1, classes),
        class_weight,
        None if mix_target is None else mix_target.reshape(-1),
        None if mix_target is None else share.float(),
        divisor,
        None,
        *options[:3],
        options.z_loss,
        options.accuracy,
        None if prologue.formula is None else prologue.formula.text,
        list(prologue.numbers) or None,
        dtype,
        chunk_rows,
        one_pass,
        [in_forward and need for need in needs],
    )


def _results(
    problem: Problem, options: CrossEntropyOptions, hidden: Tensor, total: Tensor, hits: Any
) -> Any:
    """The loss in torch's shape and type, and the accuracy if it is wanted."""
    leading, dtype = hidden.shape[:-1], problem.dtype
    for tensor in (problem.target, problem.class_weight):
        if tensor is not None and tensor.is_floating_point():
            dtype = torch.promote_types(dtype, tensor.dtype)
    total = total.view(leading) if problem.reduction == "none" else total
    total = total.to(options.out_dtype or dtype)
    if not options.accuracy:
        return total
    return api.with_accuracy(options, total, hits.view(leading), problem.target)
