"""The per-step walk over all parameters, which notices any change to what a plan relies on.

It compares descriptions and holds no tensor: a freed address may come back as something else,
and users free state between steps. csrc/walk.cpp is the same walk, about ten times faster.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine.program import Hyper
from fusedopt.engine.rows import Live

UNPLANNED, NO_WORD = -2, -1  # in `Watched.places`, for parameters that no kernel updates
PLAIN = frozenset({Tensor, torch.nn.Parameter})


@dataclass(frozen=True)
class Watched:
    """What a walk looks at, and where it leaves what may change."""

    switches: tuple[str, ...]  # group keys whose values must stay the same
    hypers: tuple[Hyper, ...]  # must stay zero, non-zero, None or a device tensor
    state_keys: tuple[str, ...]
    places: Sequence[int]  # for each parameter, the word for its gradient's address
    words: np.ndarray | None  # None when no kernel runs
    unwrap: Callable[[Tensor], tuple[Tensor, int]]  # a subclass's memory, and a tag for the rest


def fits_storage(tensor: Tensor) -> bool:
    """False after `untyped_storage().resize_(0)`, which offloading code uses to free memory."""
    end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    return end <= tensor.untyped_storage().nbytes()


class Walk:
    """Remembers how things stand at its making. `read` says whether they still do."""

    def __init__(self, watched: Watched, groups: Any, state: Any) -> None:
        self.watched = watched
        self.numbers = None if watched.words is None else watched.words.view(np.float64)
        live = Live(groups, state)
        self.groups, self.tensors = self._groups(groups), self._tensors(live)
        # A gradient that is missing now must, when it comes, be laid out like its parameter.
        pairs = zip(live.params, live.grads, strict=False)
        self.grads = self._layouts([param if grad is None else grad for param, grad in pairs])

    def _groups(self, groups: Sequence[Mapping[str, Any]]) -> list[Any]:
        found: list[Any] = []
        numbers = []
        for group in groups:
            found += len(group["params"]), *map(group.get, self.watched.switches)
            for hyper in self.watched.hypers:
                value = hyper.of(group)
                if value is None or (type(value) is not float and not getattr(value, "is_cpu", 1)):
                    found.append(None if value is None else "on a device")
                    numbers.append(0.0)
                else:
                    numbers.append(float(value))
                    found.append(numbers[-1] != 0)
        if self.numbers is not None:
            self.numbers[: len(numbers)] = numbers
        return found

    def _layout(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return type(tensor)
        tensor, tag = (tensor, 0) if type(tensor) in PLAIN else self.watched.unwrap(tensor)
        if tensor.layout is not torch.strided:
            return tensor.layout, tensor.dtype, tensor.shape
        described = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tag
        return described, tensor.is_neg(), self.numbers is None or fits_storage(tensor)

    def _layouts(self, tensors: list[Any]) -> list[Any]:
        return list(map(self._layout, tensors))

    def _address(self, tensor: Any) -> int:
        if type(tensor) not in PLAIN and isinstance(tensor, Tensor):
            tensor = self.watched.unwrap(tensor)[0]
        return tensor.data_ptr() if getattr(tensor, "layout", None) is torch.strided else 0

    def _tensors(self, live: Live) -> Any:
        keys = self.watched.state_keys
        held = [state.get(key) for state in live.states if state for key in keys]
        tensors = live.params + held
        return (
            [len(state) if state else 0 for state in live.states],
            list(map(operator.attrgetter("requires_grad"), live.params)),
            self._layouts(tensors),
            list(map(self._address, tensors)),
        )

    def read(self, groups: Any, state: Any, live: Live) -> bool:
        """If nothing changed, fill in the words and bump the versions of what will be written."""
        if self._groups(groups) != self.groups or self._tensors(live) != self.tensors:
            return False
        places, words = self.watched.places, self.watched.words
        written = []
        for param, grad, place, expected in zip(live.params, live.grads, places, self.grads):
            if grad is not None:
                if place == UNPLANNED or self._layout(grad) != expected:
                    return False
                written.append(param)
            if words is not None and place >= 0:  # an empty tensor's address is 0
                words[place] = 0 if grad is None else self._address(grad) or 16
        torch.autograd.graph.increment_version(written)
        return True
