"""What rewritten code calls in place of a loss, and of the projection before it."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fusedopt.fusion.runtime import calls, guards
from fusedopt.integrations.transformers_losses import find_replacements, replacement_for
from fusedopt.nn import functional
from fusedopt.nn.cross_entropy.linear import PADDING
from fusedopt.runtime.compat.torch_modules import is_plain, no_global_hooks

ALIGNMENT = 8  # 16-bit elements: cuBLAS's quick kernels need rows of a multiple of 16 bytes
# Estimated, not measured: from here up, a projection with unaligned rows loses more to cuBLAS's
# slower kernels than padding costs in launches and in one copy of the logits each way.
MANY_LOGITS = 2**28
TORCH_FUNCTION, _TORCH_FORWARD = F.cross_entropy, nn.CrossEntropyLoss.forward
_WERE_STOCK = guards.defined_by_torch(TORCH_FUNCTION) and guards.defined_by_torch(_TORCH_FORWARD)


def is_stock() -> bool:
    """Whether torch's cross-entropy is free of patches."""
    same = F.cross_entropy is TORCH_FUNCTION and nn.CrossEntropyLoss.forward is _TORCH_FORWARD
    return same and _WERE_STOCK


class DeferredLogits:
    """A placeholder for logits that have not been computed. Only a loss ever receives one."""

    def __init__(self, head: nn.Linear, hidden: Tensor, shape: tuple[int, ...] = ()) -> None:
        self.head, self.hidden, self.viewed_as = head, hidden, shape
        self.dtype, self.device = hidden.dtype, hidden.device

    def view(self, *shape: int) -> "DeferredLogits":
        return DeferredLogits(self.head, self.hidden, shape)

    reshape = view

    def rows(self) -> Tensor | None:
        """The hidden states, if the logits were viewed as one row for each."""
        hidden, classes = self.hidden, self.head.weight.shape[0]
        flat = self.viewed_as == (-1, classes) if self.viewed_as else hidden.dim() == 2
        return hidden.reshape(-1, hidden.shape[-1]) if flat else None

    def computed(self) -> Tensor:
        logits = self.head(self.hidden)
        return logits.reshape(self.viewed_as) if self.viewed_as else logits

    def float(self) -> Tensor:
        return self.computed().float()


def can_skip_logits(hidden: Any) -> bool:
    return type(hidden) is Tensor and not hidden.is_nested and no_global_hooks()


def aligned_projection(head: nn.Linear, hidden: Tensor) -> Tensor:
    """`head(hidden)`, by matmuls whose rows are aligned although the vocabulary's size is odd."""
    classes, dtype = head.out_features, calls.matmul_dtype(hidden) or hidden.dtype
    many = hidden.numel() * classes >= MANY_LOGITS * head.in_features
    if not many or classes % ALIGNMENT == 0 or dtype.itemsize != 2:
        return head(hidden)
    weight, extra = head.weight, -classes % PADDING
    bias = None if head.bias is None else F.pad(head.bias, (0, extra))
    padded = F.pad(calls.cast_once(weight), (0, 0, 0, extra))
    return F.linear(hidden, padded, bias)[..., : weight.shape[0]].contiguous()


def _computed(value: Any) -> Any:
    return value.computed() if isinstance(value, DeferredLogits) else value


def call_loss(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, fused if it is a loss that we know."""
    if is_stock():
        if is_plain(function, nn.CrossEntropyLoss) and len(args) == 2 and not kwargs:
            return of_module(function, *args)
        if function is TORCH_FUNCTION and len(args) == 2:
            return _cross_entropy(*args, **kwargs)
        if (ours := replacement_for(function)) is not None:
            return ours(_cross_entropy, *args, **kwargs)
    return function(*map(_computed, args), **{k: _computed(v) for k, v in kwargs.items()})


def of_module(module: nn.CrossEntropyLoss, logits: Any, target: Tensor) -> Tensor:
    return _cross_entropy(
        logits,
        target,
        module.weight,
        ignore_index=module.ignore_index,
        reduction=module.reduction,
        label_smoothing=module.label_smoothing,
    )


def _cross_entropy(logits: Any, target: Tensor, weight: Any = None, **options: Any) -> Tensor:
    legacy = "size_average" in options or "reduce" in options
    hidden = logits.rows() if isinstance(logits, DeferredLogits) and not legacy else None
    if hidden is None:
        return functional.cross_entropy(_computed(logits), target, weight, **options)
    head = logits.head
    return functional.linear_cross_entropy(
        hidden, head.weight, target, head.bias, class_weight=weight, **options
    )


def knows_transformers_losses() -> bool:
    return is_stock() and find_replacements(_cross_entropy)
