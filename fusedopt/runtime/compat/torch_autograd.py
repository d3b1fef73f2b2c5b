"""The layers' uses of torch's private API: what is tracing or transforming the current call.

Where a probe fails, the substitute gives the cautious answer, which sends the call to PyTorch.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

from fusedopt.runtime.fallback import or_else

PLAIN_TYPES = torch.Tensor, torch.nn.Parameter
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _on_a_tensor(function: Callable[[torch.Tensor], bool]) -> None:
    function(torch.empty(1, device="cpu"))


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the time that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@or_else(lambda: True, probe=operator.call)
def transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work. Dynamo can trace this."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@constant_when_compiled
def exporting() -> bool:
    """Called and not traced: torch 2.11's Dynamo takes `is_exporting()` to be always true."""
    return torch.compiler.is_exporting()


@or_else(lambda: True, probe=operator.call)
def watched() -> bool:
    """Whether a dispatch mode, such as selective checkpointing's, expects to see every operator."""
    return torch._C._len_torch_dispatch_stack() > 0


@or_else(lambda: True, probe=operator.call)
def keeps_graph() -> bool:
    """Whether the backward pass that is running keeps its saved tensors for another one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def intercepted() -> bool:
    """Whether a transform, a dispatch mode or a tracer expects to see every operator."""
    return transforming() or watched() or torch.jit.is_tracing()


@or_else(lambda tensor: False, probe=_on_a_tensor)
def holds_its_values(tensor: torch.Tensor) -> bool:
    """Whether the memory at `data_ptr()` is all there is to a tensor."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.layout == torch.strided
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and not torch._is_functional_tensor(tensor)
    )


@or_else(lambda tensor: True, probe=_on_a_tensor)
def batched(tensor: torch.Tensor) -> bool:
    """Whether this is a gradient of `is_grads_batched=True`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


@or_else(lambda name: True, probe=lambda function: function("layer_norm"))
def _has_autocast_rule(name: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA")


_known_autocast_rule = functools.cache(_has_autocast_rule)


@constant_when_compiled
def autocast_covers(name: str) -> bool:
    """Whether this torch's autocast changes an ATen operator's types on a GPU."""
    return _known_autocast_rule(name)


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """The reduction that the deprecated arguments of a loss mean, with torch's warning."""
    return torch.nn.L1Loss(size_average, reduce).reduction
