"""Records the ATen operators of a few statements, and the memory that each reads and writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.runtime.compat import torch_dispatch

NORM = "norm"  # the name of a step that calls a norm module
_SCRATCH = {"empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros", "clone"}


class NoRotation(Exception):
    """The statements are not a rotation that the kernel knows. The message says why."""


class Geometry(NamedTuple):
    """Where a tensor lies in its memory, counted in real numbers.

    A complex tensor has one more dimension, for its two parts.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


@dataclass(eq=False)
class Memory:
    """The storage of an argument, or of an operator's new result."""

    number: int
    device: torch.device
    sources: set["Memory"]  # all that its contents were computed from
    learned: bool  # it needs a gradient
    values: list["Value"] = field(default_factory=list)  # the tensor that it came as, then views
    writes: list["Step"] = field(default_factory=list)  # the later copies into it
    read: bool = False


@dataclass(eq=False)
class Value:
    """A tensor, without its data."""

    memory: Memory
    geometry: Geometry
    dtype: torch.dtype
    step: "Step | None"  # None for an argument
    position: int  # among the step's results, or among the tensor arguments


class Step(NamedTuple):
    name: str
    operator: Any  # for a norm, its position among the norms
    args: Sequence[Any]  # with values in the place of tensors
    kwargs: dict[str, Any]


def _geometry(tensor: Tensor) -> Geometry:
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
    if tensor.is_complex():
        return Geometry((*shape, 2), (*(2 * stride for stride in strides), 1), 2 * offset)
    return Geometry(shape, strides, offset)


def values_in(*trees: Any) -> list[Value]:
    return [leaf for leaf in torch_dispatch.leaves(trees) if isinstance(leaf, Value)]


class Recorder(torch_dispatch.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.memories: list[Memory] = []
        self.steps: list[Step] = []
        # These keep each tensor and storage alive, so that no id is used twice.
        self._values: dict[int, tuple[Tensor, Value]] = {}
        self._storages: dict[int, tuple[Any, Memory]] = {}

    def add(self, tensor: Tensor, step: Step | None, position: int, learned: bool = False) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            read = [value.memory for value in values_in(step.args, step.kwargs)] if step else []
            self.memories.append(Memory(len(self.memories), tensor.device, set(), learned))
            self._storages[id(storage)] = storage, self.memories[-1]
            _fill(self.memories[-1], read)
        memory = self._storages[id(storage)][1]
        memory.values.append(Value(memory, _geometry(tensor), tensor.dtype, step, position))
        self._values[id(tensor)] = tensor, memory.values[-1]

    def values_of(self, tree: Any) -> Any:
        def value_of(tensor: Tensor) -> Value:
            if id(tensor) not in self._values:
                raise NoRotation("it reads a tensor that it was not given")
            return self._values[id(tensor)][1]

        return torch_dispatch.map_leaves(Tensor, value_of, tree)

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        step = Step(torch_dispatch.name_of(operator), operator, *self.values_of((args, kwargs)))
        written = list(torch_dispatch.written_by(operator, args, kwargs))
        if written:
            _note_write(step)
        elif _has_shape_by_values(step):
            raise NoRotation("it depends on a tensor's values")
        result = operator(*args, **kwargs)
        self.steps.append(step)
        for position, tensor in enumerate(() if written else torch_dispatch.leaves(result)):
            if isinstance(tensor, Tensor):
                self.add(tensor, step, position)
            elif values_in(step.args):
                raise NoRotation("it depends on a tensor's values")
        return result

    def norm(
        self, number: int, forward: Callable[[Tensor], Tensor], learned: bool, x: Tensor
    ) -> Tensor:
        """Run a norm as a single step."""
        with torch_dispatch.without_modes():
            result = forward(x)
        self.add(result, Step(NORM, number, (self.values_of(x),), {}), 0, learned)
        return result


def _has_shape_by_values(step: Step) -> bool:
    if step.name == "index":
        return any(each.dtype in (torch.bool, torch.uint8) for each in values_in(step.args[1]))
    return torch.Tag.dynamic_output_shape in step.operator.tags


def _fill(memory: Memory, read: Sequence[Memory]) -> None:
    for source in read:
        memory.sources |= {source, *source.sources}
        memory.learned |= source.learned
        source.read = True


def _note_write(step: Step) -> None:
    """Allow only the filling of a new tensor that nothing has read, so that order never matters."""
    memory = step.args[0].memory if step.name == "copy_" else None
    origin = memory and memory.values[0].step
    if not memory or not origin or origin.name not in _SCRATCH or memory.read:
        raise NoRotation("it changes a tensor in place")
    source = step.args[1].memory
    if source is memory or source.device != memory.device or step.args[0].dtype.is_complex:
        raise NoRotation("it changes a tensor in place")
    memory.writes.append(step)
    _fill(memory, [source])
