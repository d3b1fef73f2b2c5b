"""What rewritten code calls in place of a loss, and of the projection before it."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedopt.fusion.analysis import patches
from fusedopt.fusion.runtime import calls, guards
from fusedopt.nn import functional
from fusedopt.nn.cross_entropy.linear import PADDING

# Reasoned, not measured: from here up, a projection with unaligned rows loses more to cuBLAS's
# slower kernels than padding costs in launches and in one copy of the logits each way.
MANY_LOGITS = 2**28
TORCH_FUNCTION, _TORCH_FORWARD = F.cross_entropy, nn.CrossEntropyLoss.forward
_WERE_STOCK = patches.is_torchs(TORCH_FUNCTION) and patches.is_torchs(_TORCH_FORWARD)
_LIBRARY = "transformers.loss.loss_utils"
_HELPER = "fixed_cross_entropy"  # what transformers' losses end in, and users patch
_HELPER_TAKES = ["source", "target", "num_items_in_batch", "ignore_index", "kwargs"]


class _Replacement(NamedTuple):
    """Our version of a library's loss, and the code that it was found to agree with."""

    ours: Callable[..., Tensor]
    code: CodeType
    helper: Any
    helper_code: CodeType


_REPLACEMENTS: dict[Any, _Replacement] = {}


def is_stock() -> bool:
    """Whether torch's cross-entropy is free of patches."""
    same = F.cross_entropy is TORCH_FUNCTION and nn.CrossEntropyLoss.forward is _TORCH_FORWARD
    return same and _WERE_STOCK


class Unprojected:
    """Logits that were not computed. Rewritten code lets only a loss see one."""

    def __init__(self, head: nn.Linear, hidden: Tensor, shape: tuple[int, ...] = ()) -> None:
        self.head, self.hidden, self.viewed_as = head, hidden, shape

    def view(self, *shape: int) -> "Unprojected":
        return Unprojected(self.head, self.hidden, shape)

    reshape = view

    def rows(self) -> Tensor | None:
        """The hidden states, if the logits were viewed as one row for each."""
        hidden, classes = self.hidden, self.head.weight.shape[0]
        flat = self.viewed_as == (-1, classes) if self.viewed_as else hidden.dim() == 2
        return hidden.reshape(-1, hidden.shape[-1]) if flat else None

    def computed(self) -> Tensor:
        logits = self.head(self.hidden)
        return logits.reshape(self.viewed_as) if self.viewed_as else logits


def can_skip_logits(hidden: Any) -> bool:
    return type(hidden) is Tensor and not hidden.is_nested and guards.unobserved()


def aligned_projection(head: nn.Linear, hidden: Tensor) -> Tensor:
    """`head(hidden)`, by matmuls whose rows are aligned although the vocabulary's size is odd."""
    classes, dtype = head.out_features, calls.matmul_dtype(hidden) or hidden.dtype
    many = hidden.numel() * classes >= MANY_LOGITS * head.in_features
    if not many or classes % 8 == 0 or dtype.itemsize != 2:
        return head(hidden)
    weight, extra = head.weight, -classes % PADDING
    bias = None if head.bias is None else F.pad(head.bias, (0, extra))
    padded = F.pad(calls.cast_once(weight), (0, 0, 0, extra))
    return F.linear(hidden, padded, bias)[..., : weight.shape[0]].contiguous()


def _computed(value: Any) -> Any:
    return value.computed() if isinstance(value, Unprojected) else value


def call_loss(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, fused if it is a loss that we know."""
    if is_stock():
        if guards.plain(function, nn.CrossEntropyLoss) and len(args) == 2 and not kwargs:
            return of_module(function, *args)
        if function is TORCH_FUNCTION and len(args) == 2:
            return _cross_entropy(*args, **kwargs)
        if inspect.isfunction(function) and function in _REPLACEMENTS:
            ours, code, helper, helper_code = _REPLACEMENTS[function]
            reloaded = function.__code__ is not code or helper.__code__ is not helper_code
            if function.__globals__[_HELPER] is helper and not reloaded:
                return ours(*args, **kwargs)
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
    hidden = logits.rows() if isinstance(logits, Unprojected) and not legacy else None
    if hidden is None:
        return functional.cross_entropy(_computed(logits), target, weight, **options)
    head = logits.head
    return functional.linear_cross_entropy(
        hidden, head.weight, target, head.bias, class_weight=weight, **options
    )


def _masked_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForMaskedLMLoss`, without its fp32 copy of the logits."""
    source = logits.hidden if isinstance(logits, Unprojected) else logits
    if source.dtype == torch.float64:
        logits = _computed(logits).float()
    loss = _cross_entropy(
        logits.reshape(-1, vocab_size),
        labels.reshape(-1).to(source.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        out_dtype=torch.float32,
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`: each position is scored on the next one's label."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return _masked_lm_loss(logits, shift_labels, vocab_size, num_items_in_batch, ignore_index)


def _takes(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _uses_of_kwargs(function: Any) -> int:
    named = [step.argval for step in dis.get_instructions(function) if "LOAD_" in step.opname]
    return sum("kwargs" in (name if isinstance(name, tuple) else (name,)) for name in named)


@functools.cache
def _adopt(theirs: Any, helper: Any, ours: Callable[..., Tensor]) -> bool:
    """Replace a library's loss only if this version of it takes and gives what ours does."""
    # A patch may agree on the trial below and on nothing else.
    own = [getattr(f, "__globals__", {}).get("__name__") == _LIBRARY for f in (theirs, helper)]
    if not all(own) or (_takes(theirs), _takes(helper)) != (_takes(ours), _HELPER_TAKES):
        return False
    if _uses_of_kwargs(theirs) > 1 or _uses_of_kwargs(helper):  # ours ignores them
        return False
    logits = torch.arange(30, dtype=torch.float64, device="cpu").sin().view(2, 3, 5)
    labels = torch.tensor([[1, 4, -100], [0, 2, 3]], device="cpu")
    trials = (logits, labels, 5), (logits, labels, 5, 7)
    if all(torch.allclose(theirs(*trial), ours(*trial)) for trial in trials):
        _REPLACEMENTS[theirs] = _Replacement(ours, theirs.__code__, helper, helper.__code__)
    return theirs in _REPLACEMENTS


def knows_transformers_losses() -> bool:
    library = sys.modules.get(_LIBRARY) if is_stock() else None
    pairs = ("ForCausalLMLoss", _causal_lm_loss), ("ForMaskedLMLoss", _masked_lm_loss)
    adopted = [
        _adopt(theirs, theirs.__globals__.get(_HELPER), ours)
        for name, ours in pairs
        if inspect.isfunction(theirs := getattr(library, name, None))
    ]
    return any(adopted)
