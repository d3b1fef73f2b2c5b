"""Notices any change, between two steps, to what a step plan relies on.

A plan holds raw addresses, and users may replace any tensor or option at any time. So a `Walk`
describes every group, weight, gradient and state tensor when the plan is made, and each step
describes them again and compares. It holds no tensor between steps: users free state, and a freed
address may come back as something else.

csrc/host/walk.cpp is the same walk, about ten times faster.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine.rows import Live, fits_storage, span_bytes
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.tracing.program import Hyperparameter, off_host

# In `Watched.places`: a parameter that the plan leaves out, and one that no kernel updates.
UNPLANNED, NO_SLOT = -2, -1
PLAIN = frozenset(PLAIN_TYPES)


@dataclass(frozen=True)
class Watched:
    """What a walk looks at, and where it leaves what may change."""

    switches: tuple[str, ...]  # group keys whose values must stay the same
    hyperparameters: tuple[Hyperparameter, ...]  # must stay zero, non-zero, None or a device tensor
    state_keys: tuple[str, ...]
    places: Sequence[int]  # for each parameter, the buffer's slot for its gradient's address
    argument_buffer: np.ndarray | None  # None when no kernel runs
    exact: bool  # whether the plan relies on strides, or writes without torch's version counters
    unwrap: Callable[[Tensor], tuple[Tensor, int]]  # a subclass's memory, and a tag for the rest


_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_SHAPE, _DTYPE, _DEVICE = map(operator.attrgetter, ("shape", "dtype", "device"))


def _has_memory(tensor: Tensor) -> bool:
    return tensor.data_ptr() != 0


Getters = Sequence[Callable[[Tensor], object]]
# Each pair has what describes a parameter or state tensor, address first, and then a gradient.
# A gradient's address may change freely, since each step sends it to the kernels.
_LAYOUT = fits_storage, _DTYPE, _SHAPE, Tensor.stride, _DEVICE, Tensor.is_neg, Tensor.is_conj
_FOR_KERNELS: tuple[Getters, Getters] = (Tensor.data_ptr, *_LAYOUT), _LAYOUT
# torch's operators cope with any strides, and torch checks a gradient as it is assigned.
_FOR_OPERATORS: tuple[Getters, Getters] = (Tensor.data_ptr, _DTYPE, _SHAPE), (_has_memory, _DTYPE)


def _same(found: Iterable[object], expected: Iterable[object]) -> bool:
    """Compare lazily: a list of thousands of shapes would set off garbage collections."""
    try:
        return all(map(operator.eq, found, expected))
    except RuntimeError:  # a tensor has turned sparse, and has no memory to ask about
        return False


class Walk:
    """Describes the groups and their tensors when it is made. `read` compares them with that."""

    def __init__(self, watched: Watched, groups: Any, state: Any) -> None:
        self.watched = watched
        self.numbers = (
            None if watched.argument_buffer is None else watched.argument_buffer.view(np.float64)
        )
        self.keys = [
            (hyperparameter.key, hyperparameter.item) for hyperparameter in watched.hyperparameters
        ]
        self.tensor_getters, self.grad_getters = _FOR_KERNELS if watched.exact else _FOR_OPERATORS
        self.planned = [place != UNPLANNED for place in watched.places]
        self.unplanned = [i for i, planned in enumerate(self.planned) if not planned]
        self.held: list[Any] = []
        self.idle = False  # whether the last `read` found a planned parameter with no gradient
        live = Live(groups, state)
        params, states, grads = map(self._planned, (live.params, live.states, live.grads))
        self.expected_groups, self.group_count = self._describe_groups(groups), len(groups)
        self.all_strided = all(
            getattr(tensor, "layout", torch.strided) is torch.strided
            for tensor in (*self._with_state(params, states), *grads)
        )
        self.expected_tensors = list(self._describe_tensors(params, states))
        # A gradient that is missing now must, when it comes, be laid out like its parameter.
        grads = [p if g is None else g for p, g in zip(params, grads, strict=True)]
        self.expected_grads = list(self._describe(self.grad_getters, grads))
        self.on_kernels = [i for i, place in enumerate(watched.places) if place >= 0]
        self.slots = np.array([watched.places[i] for i in self.on_kernels], np.int64)
        self.release()

    def _planned(self, items: list[Any]) -> list[Any]:
        return list(itertools.compress(items, self.planned)) if self.unplanned else items

    def _describe_groups(self, groups: Sequence[Mapping[str, Any]]) -> list[Any]:
        """Sizes, switches and each number's kind. The numbers go to the argument buffer."""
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
                    value = math.ldexp(value, 0)  # as float(), but it refuses a string
                found.append(value != 0)
                numbers.append(value)
        if self.numbers is not None:
            self.numbers[: len(numbers)] = numbers
        return found

    def _describe_one(self, getters: Getters, value: Any) -> list[object]:
        """The slow way, for a subclass, a sparse tensor or something that is no tensor."""
        if not isinstance(value, Tensor):
            return [type(value)] * len(getters)
        tensor, tag = (value, 0) if type(value) in PLAIN else self.watched.unwrap(value)
        if tensor.layout is not torch.strided:
            return [(tensor.layout, tensor.dtype, tensor.shape)] * len(getters)
        return [(get(tensor), tag) if tag else get(tensor) for get in getters]

    def _describe(self, getters: Getters, values: list[Any]) -> Iterable[object]:
        """The first getter's result for every value, then the second's, and so on."""
        if self.all_strided and PLAIN.issuperset(map(type, values)):
            return chain.from_iterable(map(map, getters, itertools.repeat(values)))
        return chain(*zip(*[self._describe_one(getters, value) for value in values], strict=True))

    def _with_state(self, params: list[Tensor], states: list[Any]) -> list[Any]:
        if not (keys := self.watched.state_keys):
            return params
        return params + [s[key] for s in states if s for key in keys if key in s]

    def _describe_tensors(self, params: list[Tensor], states: list[Any]) -> Iterable[object]:
        """The states' keys come first: while they are the same, so is the number of tensors."""
        keys = (frozenset(state or ()) for state in states) if self.watched.state_keys else ()
        self.held = self._with_state(params, states)
        return chain(
            keys, map(_REQUIRES_GRAD, params), self._describe(self.tensor_getters, self.held)
        )

    def _address(self, grad: Tensor | None) -> int:
        if grad is None:
            return 0
        plain = grad if type(grad) in PLAIN else self.watched.unwrap(grad)[0]
        return plain.data_ptr() or 16  # 0 means no gradient, and is an empty tensor's address

    def expect(self, addresses: list[int]) -> None:
        """Take these as the parameters' addresses from now on."""
        addresses = self._planned(addresses)
        # In the description, the addresses follow the states' keys and `requires_grad`.
        first = len(addresses) * (2 if self.watched.state_keys else 1)
        self.expected_tensors[first : first + len(addresses)] = addresses

    def read(self, groups: Any, state: Any, live: Live) -> list[int] | None:
        """The unplanned parameters that have a gradient, or None if something else has changed.

        It fills in the argument buffer, bumps the versions of what will be written, and holds the
        tensors until `release`: another thread could free one under a running kernel.
        """
        if len(groups) != self.group_count:  # the argument buffer has room for no more
            return None
        if self._describe_groups(groups) != self.expected_groups:
            return None
        written, states, grads = live.params, live.states, live.grads
        if self.unplanned:
            written, states, grads = map(self._planned, (written, states, grads))
        if not _same(self._describe_tensors(written, states), self.expected_tensors):
            return None
        expected = self.expected_grads
        self.idle = not live.has_all_grads and type(None) in map(type, grads)
        if self.idle:
            present = [grad is not None for grad in grads]
            written, grads = (list(itertools.compress(each, present)) for each in (written, grads))
            expected = list(itertools.compress(expected, itertools.cycle(present)))
        if not _same(self._describe(self.grad_getters, grads), expected):
            return None
        if self.watched.argument_buffer is not None:
            self.watched.argument_buffer[self.slots] = [
                self._address(live.grads[i]) for i in self.on_kernels
            ]
        if self.watched.exact:  # torch's operators do this themselves
            torch.autograd.graph.increment_version(written)
        return [i for i in self.unplanned if live.grads[i] is not None]

    def release(self) -> None:
        """Let go of the tensors that `read` saw."""
        self.held = []


def _layout(weight: Any) -> tuple[Any, ...] | None:
    if type(weight) not in PLAIN or weight.layout is not torch.strided:
        return None
    lazy = weight.is_neg(), weight.is_conj()
    return weight.device, weight.dtype, weight.shape, weight.stride(), lazy


class WeightAddresses:
    """Notices weights that have only moved, as after `param.data = param.data * mask`.

    Some training code does that on every step, and a new plan takes a hundred times as long.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.layouts = list(map(_layout, weights))
        plain = weights if all(self.layouts) else ()
        self.spans, self.addresses = list(map(span_bytes, plain)), list(map(Tensor.data_ptr, plain))

    def new_addresses(self, weights: Sequence[Tensor]) -> list[int] | None:
        """All addresses, if some have changed and the weights are as they were in all else."""
        if not self.spans or list(map(_layout, weights)) != self.layouts:
            return None
        addresses = list(map(Tensor.data_ptr, weights))
        if addresses == self.addresses:
            return None
        if not all(map(fits_storage, weights)):
            return None
        in_order = sorted(zip(addresses, self.spans, strict=True))
        if any(start + span > later for (start, span), (later, _) in itertools.pairwise(in_order)):
            return None  # weights that share memory need separate launches
        self.addresses = addresses
        return addresses
