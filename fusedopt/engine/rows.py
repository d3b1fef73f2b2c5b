"""What the engine is told about the tensors that it runs a program on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusedopt.tracing.program import GRAD, WEIGHT

ALWAYS = -1  # the ordinal of a row that has only scalar state, and needs no gradient to run


@dataclass
class Row:
    """One parameter's tensors. Plans do not keep `columns`, which users may free between steps."""

    ordinal: int  # among the parameters that the walk visits
    group: int
    columns: dict[str, Tensor]
    scalar_state: dict[str, Tensor]
    position: int = 0
    offset: int = 0
    scratch: dict[str, Tensor] = field(default_factory=dict)  # the per-unit columns, which are kept

    @property
    def size(self) -> int:
        return self.columns[WEIGHT].numel() if self.columns else 0


class Live:
    """The groups and tensors of one step, by ordinal."""

    def __init__(
        self,
        groups: Sequence[Mapping[str, Any]],
        state: Mapping[Tensor, Mapping[str, Any]],
        unwrap: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.groups, self.unwrap = groups, unwrap
        self.params: list[Tensor] = [param for group in groups for param in group["params"]]
        self.grads: list[Any] = [param.grad for param in self.params]
        self.has_all_grads = type(None) not in map(type, self.grads)
        self.states: list[Any] = (
            list(map(state.get, self.params)) if state else [None] * len(self.grads)
        )

    def running(self, ordinal: int) -> bool:
        """Whether a row has a gradient in this step, or needs none."""
        return ordinal == ALWAYS or self.grads[ordinal] is not None

    def column(self, key: str, ordinals: Sequence[int]) -> list[Tensor]:
        """One column of some parameters, as plain real tensors."""
        if key in (WEIGHT, GRAD):
            source = self.params if key == WEIGHT else self.grads
            tensors = [source[ordinal] for ordinal in ordinals]
        else:
            states = self.states
            tensors = [states[ordinal][key] for ordinal in ordinals]
        return list(map(self.unwrap, tensors)) if self.unwrap else tensors


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost."""
    dims = range(tensor.dim())
    if tensor.is_contiguous():
        return tuple(dims)
    strides = tensor.stride()
    return tuple(sorted(dims, key=lambda dim: -strides[dim]))


def is_flat(tensor: Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor is one gapless array when its dimensions are taken in this order."""
    shape, strides, expected = tensor.shape, tensor.stride(), 1
    for dim in reversed(order):
        if shape[dim] != 1 and strides[dim] != expected:
            return tensor.numel() == 0
        expected *= shape[dim]
    return not tensor.is_neg()


def span_bytes(tensor: Tensor) -> int:
    """From the start of the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def fits_storage(tensor: Tensor) -> bool:
    """Whether the storage holds every element: offloading code frees it under the tensor."""
    end = tensor.storage_offset() * tensor.itemsize + span_bytes(tensor)
    return bool(end <= tensor.untyped_storage().nbytes())


def scalar_dtype(device: torch.device) -> torch.dtype:
    """The widest float that a device has."""
    return torch.float32 if device.type == "mps" else torch.float64
