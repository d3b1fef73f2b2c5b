"""Records matrix products, convolutions and views.

torch runs them all. They wait only so that the work on either side of them can be seen together.
"""

import functools
import operator
from typing import Any

import torch

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Operation
from fusedopt.fusion.deferral.recorders import shapes, table
from fusedopt.fusion.deferral.recording import SETTING, TRAINED, Recording
from fusedopt.fusion.runtime.calls import SMALL_PROJECTION
from fusedopt.fusion.runtime.deferred import Bundle, Deferred
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES

_SIZES = frozenset({int, tuple, torch.Size})


def _matmul(
    operation: Operation,
    tape: Recording,
    x: Deferred,
    shape: Any,
    weight: Any,
    bias: Any,
    settings: Any = None,
) -> Any:
    """`settings` are a convolution's. The node's own are the weight's type, if it may be merged."""
    if shape is None:
        return NotImplemented
    args: Any = x.node, TRAINED if weight.requires_grad else SETTING, None
    inputs: Any = (weight,)
    mergeable = None
    if bias is None:
        if not settings and max(shape.numel(), weight.numel()) <= SMALL_PROJECTION:
            mergeable = weight.dtype
    else:
        # It may be added later, so it must be one that the layer would accept.
        fits = type(bias) in PLAIN_TYPES and bias.shape == (shape[1 if settings else -1],)
        if not fits or bias.dtype is not weight.dtype:
            return NotImplemented
        args, inputs = (*args[:2], TRAINED if bias.requires_grad else SETTING), (weight, bias)
    if settings:
        args, inputs = (*args, SETTING), (*inputs, settings)
    return tape.record((operation, args, mergeable, (), len(shape)), shape, inputs)


@table.records("linear")
def linear(tape: Recording, input: Any, weight: Any, bias: Any = None) -> Any:
    if type(weight) not in PLAIN_TYPES or not (x := tape.operand(input)):
        return NotImplemented
    return _matmul(operations.LINEAR, tape, x, shapes.linear(x.shape, *weight.shape), weight, bias)


@table.records("addmm")
def _addmm(tape: Recording, input: Any, mat1: Any, mat2: Any) -> Any:
    if input is None or type(mat2) not in PLAIN_TYPES or not (x := tape.operand(mat1)):
        return NotImplemented
    shape = shapes.linear(x.shape, *reversed(mat2.shape)) if x.ndim == 2 else None
    return _matmul(operations.ADDMM, tape, x, shape, mat2, input)


def convolution(
    operation: Operation,
    tape: Recording,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Any:
    if type(weight) not in PLAIN_TYPES or not (x := tape.operand(input)):
        return NotImplemented
    settings = stride, padding, dilation, groups
    shape = shapes.convolution(x.shape, weight.shape, settings)
    return _matmul(operation, tape, x, shape, weight, bias, settings)


def _real_view(name: str, tape: Recording, input: Any, args: Any, kwargs: Any) -> Any:
    """It is taken at once. `harmless` has the rarer cases."""
    usual = type(input) in PLAIN_TYPES and not (tape.written or tape.tables or kwargs)
    if usual and _SIZES.issuperset(map(type, args)):
        return getattr(input, name)(*args)
    return NotImplemented


def _view(operation: Operation, tape: Recording, input: Any, *args: Any, **kwargs: Any) -> Any:
    if type(input) is not Deferred or input.value is not None:
        return _real_view(operation.name, tape, input, args, kwargs)
    if operation.name == "__getitem__" and not shapes.is_basic_index(*args):
        return NotImplemented
    keywords = tuple(kwargs.items()) if kwargs else ()
    try:
        viewed = shapes.view(operation, input.shape, args, keywords)
    except TypeError:  # a slice or a list, which cannot be hashed
        viewed = shapes.view(operation, input.shape, shapes.frozen(args), shapes.frozen(keywords))
    if viewed is None:
        return NotImplemented
    shape, is_split = viewed.shapes, type(viewed.shapes) is tuple
    rank = len(input.shape if is_split else shape)
    key = operation, (input.node, SETTING), viewed.moves, (), rank
    result = tape.record(key, shape, (viewed.take,))
    input.shares_memory = result.shares_memory = True
    if not is_split:
        return result
    keys = [
        (operations.PIECE, (result.node, at), (), (), len(each)) for at, each in enumerate(shape)
    ]
    pieces = Bundle(map(tape.record, keys, shape))
    for piece in pieces:
        piece.shares_memory = True
    return pieces


for _name, _operation in operations.CONVOLUTIONS.items():
    table.register(_name, functools.partial(convolution, _operation))
for _name, _operation in operations.VIEWS.items():
    table.register(_name, functools.partial(_view, _operation))
table.FUNCTIONS[operator.getitem] = table.METHODS["__getitem__"]
