"""A linear layer and its cross-entropy: in chunks of rows wherever that takes less memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS
from fusedopt.nn.cross_entropy import api as loss
from fusedopt.nn.cross_entropy.api import CrossEntropyOptions
from fusedopt.nn.cross_entropy.sweep import PADDING as PADDING
from fusedopt.nn.cross_entropy.sweep import Problem, multiplies_into_fp32
from fusedopt.runtime.backend import forced_backend
from fusedopt.runtime.compat import torch_autograd

# Reasoned, not measured. Each chunk reads and writes the whole fp32 weight gradient, which costs
# under a tenth of its three products from about 3,000 rows up. A CPU's chunks are small, to stay
# near its caches.
MOST_ROWS, MOST_LOGITS, MOST_CPU_LOGITS = 4096, 2**28, 2**22
FEW_LOGITS = 2**24  # up to here the unfused layers cost the host less, and little memory
FEW_BYTES = 2**20  # up to here a forced back end works in chunks, so that small checks do too


def _can_sweep(options: CrossEntropyOptions, dtype: torch.dtype, *tensors: Any) -> bool:
    """Whether the call is valid and plain. If not, the unfused layers run, and raise."""
    hidden, weight, bias, target, class_weight, mix_target, share = tensors
    given = [t for t in tensors if t is not None and not isinstance(t, float)]
    allowed = FLOATS if references.autocast_dtype(hidden) else (dtype,)
    return (
        all(type(t) in torch_autograd.PLAIN_TYPES and t.device == hidden.device for t in given)
        and not (hidden.is_meta or torch_autograd.transforming() or torch_autograd.exporting())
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


def _saves_memory(problem: Problem, needs: Sequence[bool]) -> bool:
    """Whether working in chunks takes less memory than holding all the logits at once.

    Chunks need the weight's gradient in fp32. With few rows that outweighs the logits, and holding
    them all is then also quicker.
    """
    hidden, weight, dtype = problem.hidden, problem.weight, problem.dtype
    by_kernels = _forces_kernels() or (hidden.is_cuda and forced_backend() is None)
    if by_kernels and weight.shape[0] % 8 == 0:
        each = dtype.itemsize * (1 + any(needs))  # the logits and their gradient
    else:
        # Just under what torch holds: three fp32 tensors, or two with no backward. Chunks pad the
        # classes, which makes the products quicker, so they may take up to that much memory.
        each = 10 if any(needs) else 6
    whole = hidden.shape[0] * weight.shape[0] * each
    if weight.dtype != dtype and needs[0]:
        whole += weight.numel() * dtype.itemsize  # autocast's copy, which backward keeps
    limit = max(whole, FEW_BYTES) if _forces_kernels() else whole
    return _holds(problem.peak_bytes(needs, by_kernels) <= limit)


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
    r"""A language model's output layer and its loss, without holding all the logits.

    .. math::
        \ell = \mathrm{CrossEntropy}(h W^\top + b, \, t)

    It works through the rows in chunks wherever that takes less memory. A mean or a sum then
    computes its gradients during forward, so evaluate under :class:`torch.no_grad`. The labels are
    not shifted.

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
        chunk_rows: Always work in chunks of at most this many rows. By default the size follows the
            number of classes.

    Returns:
        The loss: a scalar, or one value for each position if ``reduction`` is ``"none"``.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> hidden, head = torch.randn(2, 5, 16), torch.zeros(4, 16)
        >>> fused.linear_cross_entropy(hidden, head, torch.randint(4, (2, 5)), chunk_rows=4)
        tensor(1.3863)
    """
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"chunk_rows must be positive, but got {chunk_rows}")
    if (chunk_rows or _forces_kernels() or _many_logits(hidden, weight)) and hidden.dtype in FLOATS:
        options = loss.options_for(hidden, reduction, ignore_index, label_smoothing, out_dtype)
        share = loss.checked_share(mix_target, mix_weight, hidden)
        dtype = references.autocast_dtype(hidden) or hidden.dtype
        tensors = hidden, weight, bias, target, class_weight, mix_target, share
        if _can_sweep(options, dtype, *tensors):
            needs = [loss.differentiates(t) for t in (hidden, weight, bias)]
            problem = _problem(options, dtype, chunk_rows, needs, *tensors)
            if chunk_rows or _saves_memory(problem, needs):
                return _swept(problem, options.out_dtype, hidden.shape[:-1])
            hidden = problem.hidden.view(hidden.shape)  # in case flattening has made a copy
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


def _problem(
    options: CrossEntropyOptions,
    dtype: torch.dtype,
    chunk_rows: int | None,
    needs: Sequence[bool],
    *tensors: Any,
) -> Problem:
    hidden, weight, bias, target, class_weight, mix_target, share = tensors
    most_logits = MOST_LOGITS if hidden.is_cuda else MOST_CPU_LOGITS
    chunk_rows = chunk_rows or max(256, min(MOST_ROWS, most_logits // weight.shape[0] // 128 * 128))
    in_forward = options.reduction != "none"  # or each row has an upstream gradient of its own
    if dtype == torch.float16:  # see `FP16_SCALE`
        plain_labels = class_weight is None and not target.is_floating_point()
        in_forward = in_forward and plain_labels and multiplies_into_fp32(hidden.device, dtype)
    if mix_target is not None and isinstance(share, float):
        share = hidden.new_full((), share, dtype=torch.float32)
    return Problem(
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
        [in_forward and need for need in needs],
    )


def _swept(problem: Problem, out_dtype: torch.dtype | None, leading: torch.Size) -> Tensor:
    total, dtype = torch.ops.fusedopt.linear_cross_entropy(*problem)[0], problem.dtype
    total = total.view(leading) if problem.reduction == "none" else total
    for tensor in (problem.target, problem.class_weight):
        if tensor is not None and tensor.is_floating_point():
            dtype = torch.promote_types(dtype, tensor.dtype)
    return total.to(out_dtype or dtype)
