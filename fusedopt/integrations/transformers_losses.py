"""transformers' language-model losses, written over any cross-entropy that the caller gives.

That has the arguments of fusedopt's, and a `divisor` by which it divides its result.

A loss is replaced only if the installed version is unpatched, takes the same arguments as the
version here, and agrees with it on a small trial.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Callable, Collection
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LossFunction = Callable[..., Tensor]

LOSS_FUNCTION = "self.loss_function"  # how a model names its loss
_LIBRARY = "transformers.loss.loss_utils"
_HELPER = "fixed_cross_entropy"  # which each of those losses calls, and which users patch
_HELPER_PARAMETERS = ["source", "target", "num_items_in_batch", "ignore_index", "kwargs"]


class _Replacement(NamedTuple):
    """Our version of a loss, and the library's code that it was found to agree with."""

    ours: LossFunction
    code: CodeType
    helper: Any
    helper_code: CodeType


_REPLACEMENTS: dict[Any, _Replacement] = {}


def is_language_model_call(positional: int, keywords: Collection[str | None]) -> bool:
    """Whether a call of `LOSS_FUNCTION` with these arguments passes a vocabulary's size."""
    return "vocab_size" in keywords or positional > 2


def find_replacements(cross_entropy: LossFunction) -> bool:
    """Try out the losses of transformers, if it has been imported. True if one can be replaced."""
    library = sys.modules.get(_LIBRARY)
    pairs = ("ForCausalLMLoss", _causal_lm_loss), ("ForMaskedLMLoss", _masked_lm_loss)
    adopted = [
        _adopt(theirs, theirs.__globals__.get(_HELPER), ours, cross_entropy)
        for name, ours in pairs
        if inspect.isfunction(theirs := getattr(library, name, None))
    ]
    return any(adopted)


def replacement_for(function: Any) -> LossFunction | None:
    """Our version of this loss, which takes a cross-entropy and then the loss's own arguments.

    None if there is none, or if the loss has been patched or reloaded since it was tried out.
    """
    if isinstance(function, FunctionType) and function in _REPLACEMENTS:
        ours, code, helper, helper_code = _REPLACEMENTS[function]
        reloaded = function.__code__ is not code or helper.__code__ is not helper_code
        if function.__globals__[_HELPER] is helper and not reloaded:
            return ours
    return None


def _masked_lm_loss(
    cross_entropy: LossFunction,
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    **kwargs: Any,
) -> Tensor:
    """`ForMaskedLMLoss`, without its fp32 copy of the logits.

    `logits` may be a placeholder that has only `dtype`, `device`, `float` and `reshape`.
    """
    if logits.dtype == torch.float64:
        logits = logits.float()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(logits.device)
    return cross_entropy(
        logits.reshape(-1, vocab_size),
        labels.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
        out_dtype=torch.float32,
        divisor=num_items_in_batch,
    )


def _causal_lm_loss(
    cross_entropy: LossFunction,
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """`ForCausalLMLoss`: each position is scored on the next one's label."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return _masked_lm_loss(
        cross_entropy, logits, shift_labels, vocab_size, num_items_in_batch, ignore_index
    )


def _parameter_names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _uses_of_kwargs(function: Any) -> int:
    named = [step.argval for step in dis.get_instructions(function) if "LOAD_" in step.opname]
    return sum("kwargs" in (name if isinstance(name, tuple) else (name,)) for name in named)


@functools.cache
def _adopt(theirs: Any, helper: Any, ours: LossFunction, cross_entropy: LossFunction) -> bool:
    """Register our version of a loss, if it takes and gives what the library's does."""
    # A user's patch might agree on the trial below and on nothing else.
    own = [getattr(f, "__globals__", {}).get("__name__") == _LIBRARY for f in (theirs, helper)]
    if not all(own) or _parameter_names(helper) != _HELPER_PARAMETERS:
        return False
    if _parameter_names(theirs) != _parameter_names(ours)[1:]:
        return False
    # Ours ignores other keywords, so theirs may only pass them on to a helper that ignores them.
    if _uses_of_kwargs(theirs) > 1 or _uses_of_kwargs(helper):
        return False
    logits = torch.arange(30, dtype=torch.float64, device="cpu").sin().view(2, 3, 5)
    labels = torch.tensor([[1, 4, -100], [0, 2, 3]], device="cpu")
    trials = (logits, labels, 5), (logits, labels, 5, 7)
    if all(torch.allclose(theirs(*trial), ours(cross_entropy, *trial)) for trial in trials):
        _REPLACEMENTS[theirs] = _Replacement(ours, theirs.__code__, helper, helper.__code__)
    return theirs in _REPLACEMENTS
