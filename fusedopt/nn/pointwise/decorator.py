"""The decorator that turns a user's elementwise function into one kernel each way."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedopt.nn.core.operator import may_use_kernels
from fusedopt.nn.pointwise.operator import apply
from fusedopt.tracing.closures import CONSTANTS, traces_of
from fusedopt.tracing.formula import MOST_CACHED, Formula, trace
from fusedopt.tracing.stand_ins import StandIns, is_stand_in, symbol_of
from fusedopt.tracing.symbols import Symbol

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Traced(NamedTuple):
    formula: Formula  # of the distinct results
    places: Sequence[int]  # of the arguments that are its operands
    results: Sequence[int]  # for each result, its output, or ~place if it is an argument
    container: Any  # makes the returned sequence; None for one tensor
    # The outputs that are not differentiable in every tensor, and the places of those that count.
    partial: dict[int, list[int]]


def _trace(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    constants: Collection[int],
) -> _Traced:
    """Tensors and floats are operands, except at the places in `constants`."""
    operands = (at for at, each in enumerate(arguments) if isinstance(each, Tensor | float))
    places = [at for at in operands if at not in constants]
    # The kernels serve only if the first operand is a tensor on their device.
    places.sort(key=lambda at: not may_use_kernels(arguments[at]))
    results: list[int] = []
    containers: list[Any] = []

    def call(*symbols: Symbol) -> list[Any]:
        given = dict(zip(places, symbols, strict=True))
        tracer, values = StandIns(), list(arguments)
        for at, symbol in given.items():
            values[at] = tracer.stand_in(symbol, isinstance(arguments[at], Tensor))
        positional = len(values) - len(names)
        returned = tracer.run(
            function, *values[:positional], **dict(zip(names, values[positional:], strict=True))
        )
        many = isinstance(returned, tuple | list)
        containers.append(getattr(returned, "_make", type(returned)) if many else None)
        outputs: list[Any] = []
        for result in map(symbol_of, returned if many else [returned]):
            place = next((at for at, symbol in given.items() if symbol is result), None)
            if place is None and not any(result is output for output in outputs):
                outputs.append(result)
            known = (at for at, output in enumerate(outputs) if output is result)
            results.append(next(known) if place is None else ~place)
        return outputs or [symbols[0]]

    formula = trace(call, len(places))
    tensors = {slot for slot, at in enumerate(places) if isinstance(arguments[at], Tensor)}
    sources = enumerate(formula.differentiable_in(step) & tensors for step in formula.results)
    partial = {at: [places[slot] for slot in slots] for at, slots in sources if slots != tensors}
    return _Traced(formula, places, results, containers[0], partial)


def _needed_floats(
    function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str]
) -> list[int]:
    """The places of the floats whose values Python needs, as for an `if` or a dropout."""
    needed = [at for at, each in enumerate(arguments) if isinstance(each, float)]
    for place in list(needed):
        fewer = [at for at in needed if at != place]
        with contextlib.suppress(TypeError):
            _trace(function, arguments, names, fewer)
            needed = fewer
    return needed


def _traced(
    function: Callable[..., Any], arguments: Sequence[Any], names: tuple[str, ...]
) -> _Traced:
    """Floats are operands where they can be, so that a new value compiles nothing."""
    traces = traces_of(function)
    kinds: list[tuple[Any, Any]] = []
    for each in arguments:
        if isinstance(each, Tensor | float):
            kinds.append((isinstance(each, float), may_use_kernels(each)))
        else:
            kinds.append((type(each), each))
            traces = traces if type(each) in CONSTANTS else {}
    key: Any = (*kinds, names) if all(type(kind[1]) in CONSTANTS for kind in kinds) else None
    if len(traces) >= MOST_CACHED:
        traces.clear()
    if key not in traces:
        traces[key] = _needed_floats(function, arguments, names)
    variant = key, *[arguments[at] for at in traces[key]]
    if variant not in traces:
        with contextlib.suppress(TypeError):  # another branch may need other floats
            traces[variant] = _trace(function, arguments, names, traces[key])
    if variant not in traces:
        return _trace(function, arguments, names, _needed_floats(function, arguments, names))
    return traces[variant]


def elementwise(function: _Function) -> _Function:
    r"""Run an elementwise function of tensors as one kernel, and its gradient as another.

    .. math::
        y_i = f(a_i, b_i, \ldots), \qquad
        \frac{\partial L}{\partial a_i} = \frac{\partial L}{\partial y_i}
        \frac{\partial f}{\partial a}(a_i, b_i, \ldots)

    The function is traced, and its derivatives are derived. The results have the types and strides
    that torch gives them. Arguments broadcast as in torch, and the gradient of a broadcast one is
    summed in the same pass. On a CPU, and under ``torch.compile``, the function itself runs.

    Args:
        function: Takes tensors, numbers and settings, and returns a tensor or a tuple of them. It
            may use arithmetic, comparisons, casts, ``torch.where``, one dropout, and torch's common
            elementwise functions and activations. Every tensor that it reads must be an argument.

    Returns:
        A function with the same arguments and results.

    Raises:
        fusedopt.ops.TraceError: From a call, on any device, if the function uses anything else.

    Example:
        >>> import torch, fusedopt
        >>> @fusedopt.elementwise
        ... def squared_relu(x, bias):
        ...     return torch.relu(x + bias) ** 2
        >>> squared_relu(torch.tensor([[-2.0, 1.0]]), torch.ones(2))
        tensor([[0., 4.]])
    """
    if not callable(function):
        raise TypeError(f"elementwise takes a function, not a {type(function).__name__}")

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        arguments = *args, *kwargs.values()
        if torch.compiler.is_compiling() or not any(isinstance(a, Tensor) for a in arguments):
            return function(*args, **kwargs)
        if any(map(is_stand_in, arguments)):  # inside another traced function
            return function(*args, **kwargs)
        formula, places, results, container, partial = _traced(function, arguments, tuple(kwargs))
        if not may_use_kernels(arguments[places[0]]) or max(results) < 0:
            return function(*args, **kwargs)
        outputs = list(apply(formula, *[arguments[place] for place in places]))
        for at, sources in partial.items():
            if not any(arguments[place].requires_grad for place in sources):
                outputs[at] = outputs[at].detach()
        found = [outputs[at] if at >= 0 else arguments[~at] for at in results]
        if len(set(formula.results)) < formula.outputs:  # equal, but each a tensor of its own
            found = [y.clone() for y in found]
        return found[0] if container is None else container(found)

    return fused  # type: ignore[return-value]
