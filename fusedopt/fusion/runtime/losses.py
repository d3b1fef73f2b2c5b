"""What rewritten code calls in place of a loss, and of the projection before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedopt.fusion.runtime import accuracy, calls, guards
from fusedopt.fusion.runtime.deferred_logits import DeferredLogits, Projection, computed
from fusedopt.integrations.transformers_losses import find_replacements, replacement_for
from fusedopt.nn.cross_entropy import api
from fusedopt.nn.cross_entropy.linear import linear_loss
from fusedopt.nn.cross_entropy.problem import ALIGNMENT, PADDING
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.compat.torch_modules import no_global_hooks

# Estimated, not measured: from here up, a projection with unaligned rows loses more to cuBLAS's
# slower kernels than padding costs in launches and in one copy of the logits each way.
MANY_LOGITS = 2**28
TORCH_FUNCTION, _TORCH_FORWARD = F.cross_entropy, nn.CrossEntropyLoss.forward
_WERE_STOCK = guards.defined_by_torch(TORCH_FUNCTION) and guards.defined_by_torch(_TORCH_FORWARD)
_POSITIONAL = "weight", "size_average", "ignore_index", "reduce", "reduction", "label_smoothing"
_TORCH_SETTINGS = "weight", "ignore_index", "reduction", "label_smoothing"
_OUR_SETTINGS = *_TORCH_SETTINGS, "softcap", "logit_scale", "logit_transform", "z_loss"


def is_stock() -> bool:
    """Whether torch's cross-entropy is free of patches."""
    same = F.cross_entropy is TORCH_FUNCTION and nn.CrossEntropyLoss.forward is _TORCH_FORWARD
    return same and _WERE_STOCK


def can_skip_module() -> bool:
    """Whether a loss module with no hook of its own only calls torch's function."""
    return is_stock() and no_global_hooks()


class Criterion:
    """Stands in for a loss module. Dynamo cannot look into one that `forward` makes on the spot."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self.args, self.keywords = args, keywords

    def __call__(self, input: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(input, target, *self.args, **self.keywords)


def criterion_of(module: nn.CrossEntropyLoss) -> Criterion:
    names = _OUR_SETTINGS if isinstance(module, api.CrossEntropyLoss) else _TORCH_SETTINGS
    return Criterion(**{name: getattr(module, name) for name in names})


@guards.takes_deferred
def is_wanted(logits: Any) -> bool:
    """Whether a loss should run fused. Counting the accuracy needs that on any device."""
    return accuracy.is_counting() or guards.can_fuse_in_eager(logits)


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


def call_loss(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, fused if it is a loss that we know."""
    if is_stock():
        if type(function) is Criterion:
            return _with_criterion(function, *args, **kwargs)
        if function is TORCH_FUNCTION or function is api.cross_entropy:
            return _counted_loss(*args, **kwargs)
        if (ours := replacement_for(function)) is not None:
            return ours(_counted_loss, *args, **kwargs)
    return function(*map(computed, args), **{k: computed(v) for k, v in kwargs.items()})


def _with_criterion(criterion: Criterion, /, input: Any, target: Tensor, **keywords: Any) -> Any:
    return _counted_loss(input, target, *criterion.args, **criterion.keywords, **keywords)


def of_module(module: nn.CrossEntropyLoss, logits: Any, target: Tensor) -> Tensor:
    return _with_criterion(criterion_of(module), logits, target)


def _counted_loss(input: Any, target: Any, *args: Any, **keywords: Any) -> Any:
    """`_loss` with torch's signature, which also counts for each active `TokenAccuracy`."""
    keywords = dict(**dict(zip(_POSITIONAL[: len(args)], args, strict=True)), **keywords)
    legacy = keywords.pop("size_average", None), keywords.pop("reduce", None)
    if legacy[0] is not None or legacy[1] is not None:
        keywords["reduction"] = torch_autograd.legacy_reduction(*legacy)
    if not accuracy.is_counting() or not isinstance(target, Tensor) or target.is_floating_point():
        return _loss(input, target, **keywords)
    results = _loss(input, target, **{**keywords, "return_accuracy": True})
    is_mean = keywords.get("reduction", "mean") == "mean"
    accuracy.count(results[1], target != keywords.get("ignore_index", -100), is_mean)
    return results if keywords.get("return_accuracy") else results[0]


def _loss(
    logits: Any, target: Any, weight: Any = None, divisor: Any = None, **keywords: Any
) -> Any:
    """`cross_entropy` of logits that may be deferred. A sum is divided by `divisor`."""
    if isinstance(logits, DeferredLogits) and keywords.get("logit_transform") is None:
        logits, keywords["logit_transform"] = logits.source, logits.prologue
    if isinstance(logits, Projection) and _is_linear_loss(logits, target):
        tensors = logits.hidden, logits.weight, target, logits.bias, weight
        if (folded := _as_divisor(divisor, logits.hidden)) is not None or divisor is None:
            return linear_loss(*tensors, keywords, divisor=folded)
        found = linear_loss(*tensors, keywords)
    else:
        logits = logits.computed() if isinstance(logits, (DeferredLogits, Projection)) else logits
        found = api.cross_entropy(logits, target, weight, **keywords)
    if divisor is None:
        return found
    return (found[0] / divisor, found[1]) if isinstance(found, tuple) else found / divisor


def _is_linear_loss(logits: Projection, target: Any) -> bool:
    """Whether torch's loss, which has the classes in dimension 1, is that over the last one."""
    if not isinstance(target, Tensor):
        return False
    return not target.is_floating_point() if logits.transposed else logits.hidden.dim() == 2


def _as_divisor(divisor: Any, like: Tensor) -> Tensor | None:
    """A count as `linear_loss` takes it, or None if it is anything else."""
    if type(divisor) is int:
        return like.new_ones((), dtype=torch.float32) * divisor
    is_count = type(divisor) is Tensor and divisor.dim() == 0 and not divisor.is_floating_point()
    return divisor if is_count else None


def knows_transformers_losses() -> bool:
    return is_stock() and find_replacements(_loss)
