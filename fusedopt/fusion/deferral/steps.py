"""Notes what the recorders do with a call, so that csrc/host/steps.h can repeat it without them.

C++ knows no operation. It makes a key of all that a recorder can see: the position, each constant,
each tensor's type and shape, and what the tape knows of that tensor. So a recorder must depend on
nothing else, apart from the memory that `Recording.written` guards, which C++ checks each time.
The key leaves out the sizes that may follow the batch or the length: see free_sizes.py.
A call that the recorders decline here is offered to them again, and they must decline again.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.fusion.deferral import free_sizes
from fusedopt.fusion.deferral.graph import Kind, Node
from fusedopt.fusion.deferral.recorders.table import LITERALS
from fusedopt.fusion.deferral.recording import Recording, count_growth
from fusedopt.fusion.runtime.deferred import Bundle, Deferred, current, is_pending

RUNS_AT_ONCE = object()  # as a step's result: the call is harmless, and the tape stays as it is
BY_SIZES = object()  # in place of a step: there is one for each value of the free sizes
_CONSTANTS = LITERALS | {torch.Size, operator.methodcaller}


@dataclass(slots=True)
class Step:
    """A *place* is an index into the call's arguments, with those given by keyword last."""

    position: Any  # where the recording is afterwards
    draws: bool
    result: Any  # a constant, or stand-ins to copy
    returned: int | None  # the place of the result, if it is an argument
    inputs: tuple[Any, ...]  # what the tape's inputs gain: a constant, or a place as an integer
    leaves: tuple[tuple[int, Deferred], ...]  # the places of the tensors that are new to the tape
    reads: bool  # one of those needs no gradient, so it might be a norm's statistic
    changed: tuple[tuple[int, Any, bool], ...]  # a stand-in's place, node and `shares_memory`
    sizes: tuple[int, ...]  # the free sizes of the call that it was learned from
    is_small: bool | None  # `free_sizes.is_small` of that call, which a repeat must match
    kept: Any  # the key has the addresses of these objects


def attempt(tape: Recording, recorders: Any, args: Any, kwargs: Any) -> Any:
    """The result of the first recorder that takes the call, or else `NotImplemented`."""
    for recorder in recorders:
        try:
            result = recorder(tape, *args, **kwargs)
        except TypeError:
            continue
        if result is not NotImplemented:
            return result
    return NotImplemented


def learn(
    tape: Recording,
    steps: Any,
    key: bytes,
    sizes: tuple[int, ...],
    recorders: Any,
    function: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """As `attempt`, and `steps[key]` becomes the step, or None if it cannot be repeated.

    `sizes` are the call's free sizes. `function` is what the recorders stand for, or None if that
    is a layer. Learning takes longer than recording, and a shape may never come again. So at first
    the key is only marked as seen.
    """
    if key not in steps:
        steps[key] = ...
        count_growth()
        return attempt(tape, recorders, args, kwargs)
    given = [*args, *kwargs.values()]
    inputs, count, leaves = tape.inputs, len(tape.inputs), len(tape.leaves)
    before, guarded = tape.position, bool(tape.written)
    result = attempt(tape, recorders, args, kwargs)
    steps[key] = None
    # Whether a table is a new tensor or the argument itself may depend on strides.
    if result is NotImplemented or tape.inputs is not inputs or id(result) in tape.tables:
        return result
    places = {id(current(each)): at for at, each in enumerate(given) if _varies(each)}
    tensors = [each for each in given if isinstance(each, Tensor | Deferred)]
    made, returned = _copy(result), places.get(id(current(result)))
    if function is not None and not is_pending(result):
        # The call has either run on real tensors, or asked a question of stand-ins, as `size` does.
        if not any(map(is_pending, tensors)):
            if guarded or tape.position is not before or tape.scratch is not None:
                return result
            made, returned = RUNS_AT_ONCE, None
        elif not (all(map(is_pending, tensors)) and _is_constant(result)):
            return result
    nodes = _nodes_since(before, tape.position)
    has_sizes = sizes and made is not RUNS_AT_ONCE
    if has_sizes and not free_sizes.only_copies(sizes, nodes, function, args, kwargs, result):
        steps[key] = BY_SIZES
        return result
    new = [(places.get(each), leaf) for each, leaf in [*tape.leaves.items()][leaves:]]
    gained = [places.get(id(each), each) for each in inputs[count:]]
    if all(map(_is_constant, gained)) and all(at is not None for at, _ in new):
        stand_ins = [(at, each) for at, each in enumerate(given) if is_pending(each)]
        steps[key] = Step(
            position=tape.position,
            draws=tape.draws,
            result=made if returned is None else None,
            returned=returned,
            inputs=tuple(gained),
            leaves=tuple(new),  # type: ignore[arg-type]
            reads=any(not current(given[at]).requires_grad for at, _ in new),  # type: ignore[index]
            changed=tuple([(at, each.node, each.shares_memory) for at, each in stand_ins]),
            sizes=sizes,
            is_small=free_sizes.is_small(nodes, result) if sizes else None,
            kept=(recorders, [*kwargs], [each for each in given if not _varies(each)]),
        )
    return result


def _nodes_since(before: Any, position: Any) -> list[Node]:
    """The operations that a call has recorded."""
    nodes = []
    while position is not before and position.previous:
        nodes.append(position.node)
        position = position.previous
    return [node for node in reversed(nodes) if node.kind is not Kind.INPUT]


def _varies(value: Any) -> bool:
    """Whether another object in this one's place could give the same key."""
    return isinstance(value, Tensor | Deferred | nn.Module)


def _is_constant(value: Any) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(_is_constant, value)))


def _copy(result: Any) -> Any:
    """The stand-ins that the caller gets will be changed and computed, so a step keeps its own."""
    if type(result) is Bundle:
        return Bundle(map(_copy, result))
    if type(result) is not Deferred:
        return result
    copy = Deferred(result.node, result.shape)
    copy.shares_memory = result.shares_memory
    return copy
