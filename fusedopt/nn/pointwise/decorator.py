"""The decorator that turns a user's elementwise function into one kernel each way."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusedopt.nn.core.escapes import may_escape
from fusedopt.nn.core.operator import may_use_kernels
from fusedopt.nn.core.user_functions import dtype_of, mean_the_same
from fusedopt.nn.pointwise.operator import apply
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.tracing.closures import CONSTANTS, STEADY_NAMES, traces_of
from fusedopt.tracing.formula import MOST_CACHED, Formula, trace_in_callers_mode
from fusedopt.tracing.stand_ins import NeedsRealTensors, StandIns, is_stand_in, symbol_of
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
    floats: Sequence[int],
) -> _Traced:
    """The operands are the distinct tensors, and the floats at these places."""
    tensors = {id(each): at for at, each in enumerate(arguments) if isinstance(each, Tensor)}
    # The kernels serve only if the first operand is a tensor on their device.
    places = [*sorted(tensors.values(), key=lambda at: not arguments[at].is_cuda), *floats]
    results: list[int] = []
    containers: list[Any] = []

    def call(*symbols: Symbol) -> list[Any]:
        given = dict(zip(places, symbols, strict=True))
        tracer = StandIns(functools.partial(dtype_of, [arguments[at] for at in places]))
        values = list(arguments)
        for at, each in enumerate(arguments):
            if isinstance(each, Tensor):
                values[at] = tracer.stand_in(given[tensors[id(each)]], type(each))
                vars(values[at]).update(vars(each))
            elif at in floats:
                values[at] = tracer.stand_in(given[at], float)
        positional = len(values) - len(names)
        returned = tracer.run(
            function, *values[:positional], **dict(zip(names, values[positional:], strict=True))
        )
        many = isinstance(returned, tuple | list)
        containers.append(getattr(returned, "_make", type(returned)) if many else None)
        outputs: list[Any] = []
        for result in map(symbol_of, returned if many else [returned]):
            place = next((at for at, symbol in given.items() if symbol is result), None)
            if place is None and isinstance(result, float):
                place = next((at for at, each in enumerate(values) if each is result), None)
            if place is None and not any(result is output for output in outputs):
                outputs.append(result)
            known = (at for at, output in enumerate(outputs) if output is result)
            results.append(next(known) if place is None else ~place)
        return outputs or [symbols[0]]

    formula = trace_in_callers_mode(call, len(places))
    slots = set(range(len(tensors)))
    sources = enumerate(formula.differentiable_in(step) & slots for step in formula.results)
    partial = {at: [places[slot] for slot in found] for at, found in sources if found != slots}
    return _Traced(formula, places, results, containers[0], partial)


def _most_general(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    names: Sequence[str],
    floats: Sequence[int],
) -> _Traced:
    """A float is an operand unless Python needs it, as for an `if`, a dropout or `type(number)`."""

    def call_of(traced: _Traced) -> tuple[Formula, list[Any]]:
        return traced.formula, [arguments[place] for place in traced.places]

    best = _trace(function, arguments, names, ())
    operands: list[int] = []
    for place in floats:
        with contextlib.suppress(TypeError):
            other = _trace(function, arguments, names, [*operands, place])
            returns_alike = (other.results, other.container) == (best.results, best.container)
            if returns_alike and mean_the_same(call_of(other), call_of(best)):
                best, operands = other, [*operands, place]
    return best


def _traced(
    function: Callable[..., Any], arguments: Sequence[Any], names: tuple[str, ...]
) -> _Traced | None:
    """The trace for these kinds of argument, or None if the function itself must run."""
    if any(map(is_stand_in, arguments)):  # inside another traced function
        return None
    kinds: list[Any] = [names]
    objects = []  # such as an activation, which counts as a part of the function
    first_places: dict[int, int] = {}
    for at, each in enumerate(arguments):
        kind = type(each)
        if kind in PLAIN_TYPES:
            first = first_places.setdefault(id(each), at)
            kinds += kind, each.dtype, each.is_cuda, not each.ndim, first
        elif isinstance(each, Tensor):  # a subclass gives operations its own meaning
            return None
        elif isinstance(each, float):
            kinds.append(kind)
        elif kind in CONSTANTS:
            kinds += kind, each
        else:
            kinds.append(object)
            objects.append(each)
    if not first_places:
        return None
    whole = (function, *objects) if objects else function
    traces = traces_of(whole)
    key = tuple(kinds)
    needed = traces.get(key, ())  # the places of the floats whose values choose the trace
    traced = traces.get((key, needed, *[arguments[at].hex() for at in needed]))
    if traced is None:
        attributes = [vars(arguments[at]) for at in first_places.values()]
        if not traces.is_kept and may_escape((whole, attributes), first_places):
            return None
        floats = [at for at, each in enumerate(arguments) if isinstance(each, float)]
        try:
            traced = _most_general(function, arguments, names, floats)
        except NeedsRealTensors:
            return None
        needed = tuple(
            at
            for at in floats
            if at in needed or at not in traced.places or traces.inspects_numbers
        )
        if len(traces) >= MOST_CACHED:
            traces.clear()
        # A kept function may read `weight.eps`, which is no part of the key.
        if all(map(STEADY_NAMES.isdisjoint, attributes)):
            traces[key] = needed
            traces[key, needed, *[arguments[at].hex() for at in needed]] = traced
    return traced


def elementwise(function: _Function) -> _Function:
    r"""Run an elementwise function of tensors as one kernel, and its gradient as another.

    .. math::
        y_i = f(a_i, b_i, \ldots), \qquad
        \frac{\partial L}{\partial a_i} = \frac{\partial L}{\partial y_i}
        \frac{\partial f}{\partial a}(a_i, b_i, \ldots)

    The function is traced, and its derivatives are derived. The results have the types and strides
    that torch gives them. Arguments broadcast as in torch, and the gradient of a broadcast one is
    summed in the same pass. On a CPU, and under ``torch.compile``, the function itself runs.

    Python in the function may branch on settings, numbers, dtypes and classes: it is traced for
    each combination that it is called with. A function that prints a tensor, or that can reach
    TorchScript, a custom operator or a C++ extension, runs as it is.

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
        traced = not torch.compiler.is_compiling() and _traced(function, arguments, tuple(kwargs))
        if not traced:
            return function(*args, **kwargs)
        formula, places, results, container, partial = traced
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
