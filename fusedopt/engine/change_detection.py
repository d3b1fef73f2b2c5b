"""The per-step walk over all parameters, which notices any change to what a plan relies on.

It compares descriptions and holds no tensor between steps: a freed address may come back as
something else, and users free state. csrc/host/walk.cpp is the same walk, about ten times faster.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine.rows import Live
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.tracing.program import Hyper, off_host

# In `Watched.places`: a parameter that the plan leaves out, and one that it has but no kernel does.
UNPLANNED, NO_WORD = -2, -1
PLAIN = frozenset(PLAIN_TYPES)


@dataclass(frozen=True)
class Watched:
    """What a walk looks at, and where it leaves what may change."""

    switches: tuple[str, ...]  # group keys whose values must stay the same
    hypers: tuple[Hyper, ...]  # must stay zero, non-zero, None or a device tensor
    state_keys: tuple[str, ...]
    places: Sequence[int]  # for each parameter, the word for its gradient's address
    words: np.ndarray | None  # None when no kernel runs
    exact: bool  # whether the plan relies on strides, or writes around the parameters' backs
    unwrap: Callable[[Tensor], tuple[Tensor, int]]  # a subclass's memory, and a tag for the rest


_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_SHAPE, _DTYPE, _DEVICE = map(operator.attrgetter, ("shape", "dtype", "device"))


def _fits_storage(tensor: Tensor) -> bool:
    end = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize
    return bool(end <= tensor.untyped_storage().nbytes())


def _has_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() != 0


Questions = Sequence[Callable[[Tensor], object]]
# What to ask of each parameter and state tensor, and of each gradient. An address implies a
# device. torch's operators cope with any strides, and torch checks a gradient as it is assigned.
_FOR_KERNELS: tuple[Questions, Questions] = (
    (Tensor.data_ptr, _DTYPE, _SHAPE, Tensor.stride, Tensor.is_neg, Tensor.is_conj),
    (_fits_storage, _DTYPE, _SHAPE, Tensor.stride, _DEVICE, Tensor.is_neg, Tensor.is_conj),
)
_FOR_OPERATORS: tuple[Questions, Questions] = (
    (Tensor.data_ptr, _DTYPE, _SHAPE),
    (_has_memory, _DTYPE),
)


def _same(found: Iterable[object], expected: Iterable[object]) -> bool:
    """It drops each answer at once: thousands of live shapes would set off garbage collections."""
    try:
        return all(map(operator.eq, found, expected))
    except RuntimeError:  # a tensor has turned sparse, and has no memory to ask about
        return False


class Walk:
    """Remembers how things stand at its making. `read` says whether they still do."""

    def __init__(self, watched: Watched, groups: Any, state: Any) -> None:
        self.watched = watched
        self.numbers = None if watched.words is None else watched.words.view(np.float64)
        self.keys = [(hyper.key, hyper.item) for hyper in watched.hypers]
        self.of_tensors, self.of_grads = _FOR_KERNELS if watched.exact else _FOR_OPERATORS
        self.planned = [place != UNPLANNED for place in watched.places]
        self.unplanned = [i for i, planned in enumerate(self.planned) if not planned]
        self.held: list[Any] = []
        self.idle = False  # whether the last `read` found a planned parameter with no gradient
        live = Live(groups, state)
        params, states, grads = map(self._planned, (live.params, live.states, live.grads))
        self.groups, self.group_count = self._groups(groups), len(groups)
        self.all_strided = all(
            getattr(tensor, "layout", torch.strided) is torch.strided
            for tensor in (*self._held(params, states), *grads)
        )
        self.tensors = list(self._tensors(params, states))
        # A gradient that is missing now must, when it comes, be laid out like its parameter.
        grads = [p if g is None else g for p, g in zip(params, grads, strict=True)]
        self.grads = list(self._ask(self.of_grads, grads))
        self.worded = [i for i, place in enumerate(watched.places) if place >= 0]
        self.words = np.array([watched.places[i] for i in self.worded], np.int64)
        self.release()

    def _planned(self, items: list[Any]) -> list[Any]:
        return list(itertools.compress(items, self.planned)) if self.unplanned else items

    def _groups(self, groups: Sequence[Mapping[str, Any]]) -> list[Any]:
        found: list[Any] = []
        numbers = []
        for group in groups:
            found += len(group["params"]), *map(group.get, self.watched.switches)
            for key, item in self.keys:
                value = group.get(key)
                if item is not None and value is not None:
                    value = value[item]
                if type(value) is not float:
                    if value is None or (type(value) is not int and off_host(value)):
                        found.append(None if value is None else "on a device")
                        numbers.append(0.0)
                        continue
                    value = float(value)
                found.append(value != 0)
                numbers.append(value)
        if self.numbers is not None:
            self.numbers[: len(numbers)] = numbers
        return found

    def _answers(self, questions: Questions, value: Any) -> list[object]:
        if not isinstance(value, Tensor):
            return [type(value)] * len(questions)
        tensor, tag = (value, 0) if type(value) in PLAIN else self.watched.unwrap(value)
        if tensor.layout is not torch.strided:
            return [(tensor.layout, tensor.dtype, tensor.shape)] * len(questions)
        return [(ask(tensor), tag) if tag else ask(tensor) for ask in questions]

    def _ask(self, questions: Questions, values: list[Any]) -> Iterable[object]:
        """Every value's answer to the first question, then to the second, and so on."""
        if self.all_strided and PLAIN.issuperset(map(type, values)):
            return chain.from_iterable(map(map, questions, itertools.repeat(values)))
        return chain(*zip(*[self._answers(questions, value) for value in values], strict=True))

    def _held(self, params: list[Tensor], states: list[Any]) -> list[Any]:
        if not (keys := self.watched.state_keys):
            return params
        return params + [s[key] for s in states if s for key in keys if key in s]

    def _tensors(self, params: list[Tensor], states: list[Any]) -> Iterable[object]:
        """The keys come first: while they are the same, so is the number of tensors."""
        keys = (tuple(state or ()) for state in states) if self.watched.state_keys else ()
        self.held = self._held(params, states)
        return chain(keys, map(_REQUIRES_GRAD, params), self._ask(self.of_tensors, self.held))

    def _address(self, grad: Tensor | None) -> int:
        if grad is None:
            return 0
        plain = grad if type(grad) in PLAIN else self.watched.unwrap(grad)[0]
        return plain.data_ptr() or 16  # an empty tensor's address is 0

    def expect(self, addresses: list[int]) -> None:
        """Take these as the parameters' addresses from now on."""
        addresses = self._planned(addresses)
        first = len(addresses) * (2 if self.watched.state_keys else 1)
        self.tensors[first : first + len(addresses)] = addresses

    def read(self, groups: Any, state: Any, live: Live) -> list[int] | None:
        """The unplanned parameters that have a gradient, or None if something else has changed.

        It fills in the words, bumps the versions of what will be written, and holds the tensors
        until `release`: another thread could free one under a running kernel.
        """
        if len(groups) != self.group_count:  # the words have room for no more
            return None
        if self._groups(groups) != self.groups:
            return None
        written, states, grads = live.params, live.states, live.grads
        if self.unplanned:
            written, states, grads = map(self._planned, (written, states, grads))
        if not _same(self._tensors(written, states), self.tensors):
            return None
        expected = self.grads
        self.idle = not live.has_all_grads and type(None) in map(type, grads)
        if self.idle:
            present = [grad is not None for grad in grads]
            written, grads = (list(itertools.compress(each, present)) for each in (written, grads))
            expected = list(itertools.compress(expected, itertools.cycle(present)))
        if not _same(self._ask(self.of_grads, grads), expected):
            return None
        if self.watched.words is not None:
            self.watched.words[self.words] = [self._address(live.grads[i]) for i in self.worded]
        if self.watched.exact:  # torch's operators do this themselves
            torch.autograd.graph.increment_version(written)
        return [i for i in self.unplanned if live.grads[i] is not None]

    def release(self) -> None:
        """Let go of the tensors that `read` saw."""
        self.held = []
