"""The stand-ins that rewritten code holds in place of tensors that are not computed yet.

They live only in the local variables of rewritten code. All other code gets real tensors.
"""

from typing import Any

import torch

from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES


class Deferred:
    """A recorded operation's result. One object stands for one tensor, under all of its names."""

    __slots__ = "node", "shape", "shares_memory", "value"

    def __init__(self, node: Any, shape: torch.Size) -> None:
        self.node, self.shape = node, shape
        self.shares_memory = False  # it is a view, or has one
        self.value: Any = None  # the tensor, once it is computed

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def device(self) -> torch.device:
        return self.node.device

    @property
    def is_cuda(self) -> bool:
        return self.node.device.type == "cuda"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()


class Bundle(tuple[Any, ...]):
    """A tuple that has a stand-in somewhere inside. A plain tuple never has."""

    __slots__ = ()


STAND_INS = frozenset({Deferred, Bundle})
TENSORS = frozenset({Deferred, *PLAIN_TYPES})  # the classes of what can be an operand
# The attributes that a stand-in shares with its tensor.
METADATA = frozenset({"shape", "dtype", "device", "is_cuda", "ndim"})


def pack(*values: Any) -> tuple[Any, ...]:
    for value in values:
        if type(value) in STAND_INS:
            return Bundle(values)
    return values


def real(value: Any) -> Any:
    """The value with tensors in the place of its stand-ins, which must have been computed."""
    if type(value) is Deferred:
        assert value.value is not None
        return value.value
    return tuple(map(real, value)) if type(value) is Bundle else value


def current(value: Any) -> Any:
    """The tensor of a stand-in that has one by now, and any other value as it is."""
    return value.value if type(value) is Deferred and value.value is not None else value


def is_pending(value: Any) -> bool:
    if type(value) is Deferred:
        return value.value is None
    return type(value) is Bundle and any(map(is_pending, value))
