"""What the engine is told about the tensors that it runs a program on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedopt.tracing.program import GRAD, WEIGHT, Attribute, Program, Sum

ALWAYS = -1  # the ordinal of a row that has only scalar state, and needs no gradient to run


@dataclass(frozen=True)
class Sharing:
    """The ranks that hold the terms of one sum."""

    groups: tuple[Any, ...] = ()  # the process groups to add over, one after the other
    replicas: int = 1  # how many of their ranks hold each term


@dataclass
class Row:
    """One parameter's tensors. Plans do not keep `columns`, which users may free between steps."""

    ordinal: int  # among the parameters that the walk visits
    group: int
    columns: dict[str, Tensor]
    scalar_state: dict[str, Tensor]
    attributes: dict[Attribute, int] = field(default_factory=dict)
    units: int = 1  # slices along dimension 0. Kernels need each to be one run of memory.
    per_unit: dict[str, Tensor] = field(default_factory=dict)  # columns that the plan owns
    slots: dict[str, int] = field(default_factory=dict)  # of temporary columns, in the `Scratch`
    sharing: dict[str, Sharing] = field(default_factory=dict)  # by a sum's `per`

    @property
    def size(self) -> int:
        return self.columns[WEIGHT].numel() if self.columns else 0

    def size_in(self, program: Program) -> int:
        return self.units if program.over_units else self.size

    def totals(self, total: Sum) -> Tensor:
        """Where a sum's total goes, or those of its units."""
        return (self.per_unit if total.per == "unit" else self.scalar_state)[total.key]


class Scratch:
    """The 16-bit elements of temporary columns. Between steps, torch's allocator has them back."""

    dtype = torch.bfloat16

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.buffer: Any = None
        self.address = np.zeros((), np.int64)  # which each launch reads anew

    def allocate(self, size: int) -> None:
        self.buffer = torch.empty(size, dtype=self.dtype, device=self.device)
        self.address[()] = self.buffer.data_ptr()

    def free(self) -> None:
        self.buffer = None

    def column(self, slot: int, dtype: torch.dtype, weight: Tensor) -> Tensor:
        """A temporary column, with a weight's shape and its order in memory."""
        order = memory_order(weight)
        flat = self.buffer[slot : slot + weight.numel()].view(dtype)
        return flat.view([weight.shape[dim] for dim in order]).permute(np.argsort(order).tolist())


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
