"""Records arithmetic, activations, casts and dropout, also in their in-place forms."""

import functools
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import DEFERRED_DTYPES, Constants, Operation
from fusedopt.fusion.deferral.operations import CAST, COMMON_NUMBERS, DROPOUT
from fusedopt.fusion.deferral.recorders import shapes, table
from fusedopt.fusion.deferral.recorders.table import Recorder, is_number
from fusedopt.fusion.deferral.recording import SETTING, Recording
from fusedopt.fusion.runtime.deferred import TENSORS, Deferred, current

_BOTH, _FIRST, _SECOND = (True, True), (True, False), (False, True)


def binary(operation: Operation, tape: Recording, input: Any, other: Any) -> Any:
    if type(other) not in TENSORS:
        return _with_number(operation, tape, input, other, _FIRST)
    if type(input) not in TENSORS:
        return _with_number(operation, tape, other, input, _SECOND)
    if id(input) in tape.tables and id(other) in tape.tables:
        return NotImplemented
    if not ((x := tape.operand(input)) and (y := tape.operand(other))):
        return NotImplemented
    shape, whole = x.shape, _BOTH
    if shape != y.shape:
        if (broadcast := shapes.broadcast(shape, y.shape)) is None:
            return NotImplemented
        shape, whole = broadcast, (shape == broadcast, y.shape == broadcast)
    return tape.record((operation, (x.node, y.node), None, whole, len(shape)), shape)


def _with_number(
    operation: Operation, tape: Recording, tensor: Any, number: Any, whole: tuple[bool, bool]
) -> Any:
    if not is_number(number) or id(tensor) in tape.tables or not (x := tape.operand(tensor)):
        return NotImplemented
    # A norm's epsilon is needed to recognize it. Any other number may change on each call.
    is_constant = x.node.is_statistic or number in COMMON_NUMBERS
    given, inputs = (float(number), ()) if is_constant else (SETTING, (float(number),))
    args = (x.node, given) if whole is _FIRST else (given, x.node)
    return tape.record((operation, args, None, whole, len(x.shape)), x.shape, inputs)


def _divide(tape: Recording, input: Any, other: Any) -> Any:
    """`2 / x` takes a reciprocal, which autocast widens, and `torch.div(2, x)` does not."""
    return binary(operations.DIV, tape, input, other) if type(input) in TENSORS else NotImplemented


def unary(operation: Operation, tape: Recording, input: Any, *args: Any, **kwargs: Any) -> Any:
    constants = None
    if args or kwargs:
        if not table.LITERALS.issuperset(map(type, (*args, *kwargs.values()))):
            return NotImplemented
        constants = Constants(args, tuple(kwargs.items()))
    if id(input) in tape.tables or not (x := tape.operand(input)):
        return NotImplemented
    return tape.record((operation, (x.node,), constants, (True,), len(x.shape)), x.shape)


def cast(tape: Recording, input: Any, *, dtype: torch.dtype) -> Any:
    if current(input).dtype is dtype:
        return input
    if dtype not in DEFERRED_DTYPES or id(input) in tape.tables or not (x := tape.operand(input)):
        return NotImplemented
    return tape.record((CAST, (x.node, dtype), None, _FIRST, len(x.shape)), x.shape)


def _to(tape: Recording, input: Any, *args: Any, **kwargs: Any) -> Any:
    """`to`, `type` and `type_as`, if the tensor stays on its device."""
    dtype = input.dtype
    for value in (*args, *kwargs.values()):
        if type(value) is torch.dtype:
            dtype = value
        elif type(value) in TENSORS and current(value).device == input.device:
            dtype = current(value).dtype
        elif type(value) is not torch.device or value != input.device:
            return NotImplemented
    return cast(tape, input, dtype=dtype) if args or kwargs else NotImplemented


def _is_writable(x: Any) -> bool:
    """Whether a write to `x` can be recorded as a new value, since nothing else can see `x`."""
    return type(x) is Deferred and x.value is None and not x.shares_memory


def in_place(recorder: Recorder, tape: Recording, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_writable(input):
        return NotImplemented
    result = recorder(tape, input, *args, **kwargs)
    if result is NotImplemented or result.shape != input.shape:
        return NotImplemented
    dtype = input.node.dtype
    input.node = (result if result.node.dtype is dtype else cast(tape, result, dtype=dtype)).node
    return input


def _with_inplace_argument(recorder: Recorder, position: int) -> Recorder:
    """For the functions of `torch.nn.functional` that end in `inplace`."""

    def record(tape: Recording, input: Any, *args: Any, inplace: Any = False, **kwargs: Any) -> Any:
        if len(args) == position:
            args, inplace = args[:-1], args[-1]
        if inplace:
            return in_place(recorder, tape, input, *args, **kwargs)
        return recorder(tape, input, *args, **kwargs)

    return record


@table.records("dropout")
def dropout(
    tape: Any, input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False, **options: Any
) -> Any:
    usual = type(input) in TENSORS and is_number(p) and 0 <= p <= 1 and type(training) is bool
    if not usual or (options and not table.are_unused(options)):
        return NotImplemented
    if not (p and training):
        return input
    if inplace:
        # Which of the two draws must not depend on whether a hook has had the input computed.
        if _is_writable(input):
            return in_place(dropout, tape, input, p)
        if tape.position or (dropped := dropout(tape, input, p)) is NotImplemented:
            return NotImplemented
        tape.compute(((),), dropped)
        return current(input).copy_(dropped.value)
    if not tape.is_fused or not (x := tape.operand(input)):
        return NotImplemented
    tape.draws = True
    return tape.record((DROPOUT, (x.node, float(p)), None, _FIRST, len(x.shape)), x.shape)


def _register(name: str, recorder: Recorder) -> None:
    writer = functools.partial(in_place, recorder)
    table.register(name, recorder)
    table.register(f"{name}_", writer)
    if hasattr(operator, f"__i{name}__"):
        table.FUNCTIONS[getattr(operator, f"__i{name}__")] = writer
    function = getattr(F, name, None)
    names = [*inspect.signature(function).parameters] if inspect.isfunction(function) else []
    if function in table.FUNCTIONS and "inplace" in names:
        table.FUNCTIONS[function] = _with_inplace_argument(recorder, names.index("inplace"))


for _name, _operation in operations.BINARY.items():
    _register(_name, functools.partial(binary, _operation))
for _name in ("div", "divide", "true_divide"):
    table.FUNCTIONS[getattr(torch, _name)] = _divide
for _name, _operation in operations.UNARY.items():
    _register(_name, functools.partial(unary, _operation))
for _name in ("float", "half", "bfloat16", "double"):
    table.METHODS[_name] = functools.partial(cast, dtype=getattr(torch, _name))
table.METHODS.update(dict.fromkeys(("to", "type", "type_as"), _to))
