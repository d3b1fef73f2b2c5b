"""Loads a checkpoint into the memory that a CUDA graph has captured, so that replays go on from it.

A state dict shares memory with the optimizer, as torch's does, and loading another must not
change it. So each tensor that is handed out is remembered, and gets a copy of its own first.
"""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor

from fusedopt.optim.state import sharding
from fusedopt.optim.state.validation import UNWRITTEN


def _memory(tensor: Tensor) -> int:
    return sharding.shard(tensor).untyped_storage().data_ptr()


def _on_a_gpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cuda and not sharding.is_foreign(value)


class Loans:
    """The GPU tensors that one optimizer's state dicts hold."""

    def __init__(self) -> None:
        self.parts: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def lend(self, value: Any, alias: bool) -> Any:
        """Remember a value that a state dict will hold. With `alias`, hold a view in its place."""
        if type(value) is tuple:
            return tuple(self.lend(item, alias) for item in value)
        if _on_a_gpu(value):
            value = value.detach() if alias and not value.requires_grad else value
            self.parts[id(sharding.shard(value))] = sharding.shard(value)
        return value


class Overwriter:
    """Writes the values of one checkpoint into live tensors."""

    def __init__(self, loans: Loans) -> None:
        self.lent: dict[int, list[Tensor]] = collections.defaultdict(list)
        for part in loans.parts.values():
            self.lent[_memory(part)].append(part)
        self.written: set[int] = set()

    def _reclaim(self, live: Tensor) -> Tensor:
        """A tensor in the memory of `live`, which no state dict shares any longer."""
        lent = self.lent.pop(_memory(live), [])
        kept = live.detach() if any(part is sharding.shard(live) for part in lent) else live
        for part in lent:
            part.data = part.clone()
        return kept

    @torch.no_grad()
    def state(self, live: Any, loaded: Any) -> Any:
        """The loaded state tensor: in the live one's memory, if it fits there."""
        if not (_on_a_gpu(live) and _on_a_gpu(loaded) and sharding.same_sharding(live, loaded)):
            return loaded
        if any(getattr(live, a) != getattr(loaded, a) for a in ("shape", "dtype", "device")):
            return loaded
        kept = self._reclaim(live).copy_(loaded)
        if hasattr(live, UNWRITTEN):
            setattr(kept, UNWRITTEN, getattr(live, UNWRITTEN).fill_(hasattr(loaded, UNWRITTEN)))
        return kept

    @torch.no_grad()
    def option(self, live: Any, loaded: Any) -> Any:
        """The loaded option of a group: in the live tensor, if a graph reads it from one."""
        if type(live) is tuple and isinstance(loaded, tuple | list) and len(live) == len(loaded):
            return tuple(map(self.option, live, loaded))
        if not _on_a_gpu(live) or not isinstance(loaded, Tensor | float | int):
            return loaded
        value = torch.as_tensor(loaded, dtype=live.dtype).to(live.device)
        if value.numel() != live.numel():
            return loaded
        if id(live) in self.written:  # groups share this tensor, but their loaded values may differ
            return live if torch.equal(live, value.view_as(live)) else value
        self.written.add(id(live))
        return self._reclaim(live).copy_(value.view_as(live))
