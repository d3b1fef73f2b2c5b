"""The per-step walk over all parameters, which notices any change to what a plan relies on.

It compares descriptions and holds no tensor: a freed address may come back as something else,
and users free state between steps. csrc/walk.cpp is the same walk, about ten times faster.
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

from fusedopt.engine.program import Hyper, off_host
from fusedopt.engine.rows import Live
from fusedopt.runtime.private_autograd import PLAIN_TYPES

UNPLANNED, NO_WORD = -2, -1  # in `Watched.places`, for parameters that no kernel updates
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
        live = Live(groups, state)
        self.groups, self.group_count = self._groups(groups), len(groups)
        self.all_strided = all(
            getattr(tensor, "layout", torch.strided) is torch.strided
            for tensor in (*self._held(live), *live.grads)
        )
        self.tensors = list(self._tensors(live))
        # A gradient that is missing now must, when it comes, be laid out like its parameter.
        grads = [p if g is None else g for p, g in zip(live.params, live.grads, strict=True)]
        self.grads = list(self._ask(self.of_grads, grads))
        self.unplanned = [i for i, place in enumerate(watched.places) if place == UNPLANNED]
        self.worded = [i for i, place in enumerate(watched.places) if place >= 0]
        self.words = np.array([watched.places[i] for i in self.worded], np.int64)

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

    def _held(self, live: Live) -> list[Any]:
        if not (keys := self.watched.state_keys):
            return live.params
        return live.params + [s[key] for s in live.states if s for key in keys if key in s]

    def _tensors(self, live: Live) -> Iterable[object]:
        """The keys come first: while they are the same, so is the number of tensors."""
        keys = (tuple(state or ()) for state in live.states) if self.watched.state_keys else ()
        trained = map(_REQUIRES_GRAD, live.params)
        return chain(keys, trained, self._ask(self.of_tensors, self._held(live)))

    def _address(self, grad: Tensor | None) -> int:
        if grad is None:
            return 0
        plain = grad if type(grad) in PLAIN else self.watched.unwrap(grad)[0]
        return plain.data_ptr() or 16  # an empty tensor's address is 0

    def expect(self, addresses: list[int]) -> None:
        """Take these as the parameters' addresses from now on."""
        first = len(addresses) * (2 if self.watched.state_keys else 1)
        self.tensors[first : first + len(addresses)] = addresses

    def read(self, groups: Any, state: Any, live: Live) -> bool:
        """If nothing changed, fill in the words and bump the versions of what will be written."""
        if len(groups) != self.group_count:  # the words have room for no more
            return False
        if self._groups(groups) != self.groups or not _same(self._tensors(live), self.tensors):
            return False
        written, grads, expected = live.params, live.grads, self.grads
        if self.unplanned and any(grads[i] is not None for i in self.unplanned):
            return False
        if not live.has_all_grads:
            present = [grad is not None for grad in grads]
            written, grads = (list(itertools.compress(each, present)) for each in (written, grads))
            expected = list(itertools.compress(expected, itertools.cycle(present)))
        if not _same(self._ask(self.of_grads, grads), expected):
            return False
        if self.watched.words is not None:
            self.watched.words[self.words] = [self._address(live.grads[i]) for i in self.worded]
        if self.watched.exact:  # torch's operators do this themselves
            torch.autograd.graph.increment_version(written)
        return True
