"""Turns a recorded graph into a list of calls: of kernels for its groups, and of torch between."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from fusedopt.fusion.deferral.graph import Constants, Kind, Node
from fusedopt.fusion.deferral.operations import ALIGN, BIAS, COMMON_NUMBERS, DROPOUT
from fusedopt.fusion.deferral.programs.grouping import Group, Grouping
from fusedopt.fusion.deferral.programs.simplifying import Wanted, simplified
from fusedopt.nn.channel_norm import modules as channel_modules
from fusedopt.nn.channel_norm import operator as channel_norm
from fusedopt.nn.pointwise import operator as pointwise
from fusedopt.nn.row_norm import operator as row_norm
from fusedopt.tracing.formula import normalized, trace

MOST_GRADIENTS = 4  # of one result that a kernel's backward adds up: enough for q, k, v and a sum
_CHEAP_POWERS = -2, -0.5, 4  # as constants, these need no logarithm


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[list[Any]], Any]  # picks them from the list of values
    place: int  # of its result
    outputs: int | None  # for an operator: how many of its outputs are the formula's
    spent: list[int]  # the values that no later call reads


class Program(NamedTuple):
    """It works on a list of values, which starts with the recording's inputs."""

    rest: list[Any]  # constants, and room for each call's results
    calls: list[Call]
    results: Callable[[list[Any]], Any]

    def run(self, values: list[Any]) -> Any:
        values += self.rest
        for function, arguments, place, outputs, spent in self.calls:
            if outputs is None:
                values[place] = function(*arguments(values))
            else:
                values[place : place + outputs] = function(*arguments(values))[:outputs]
            for index in spent:
                values[index] = None
        return self.results(values)


def build(inputs: list[Node], nodes: list[Node], wanted: Wanted, autocast: Any) -> Program:
    """The program whose results are the wanted nodes' tensors, in their order."""
    nodes, wanted = simplified(nodes, wanted, autocast)
    return _Builder(inputs, Grouping(nodes, wanted)).program()


def _picker(indices: list[int]) -> Callable[[list[Any]], Any]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _settable_numbers(node: Node) -> list[float]:
    """An activation's bounds, slope or exponent, which a schedule may change on every step."""
    args, keywords = node.settings if isinstance(node.settings, Constants) else Constants()
    given = (*args, *dict(keywords).values())
    numbers = [float(each) for each in given if type(each) in (int, float)]
    return [each for each in numbers if node.name != "pow" or each not in _CHEAP_POWERS]


def _function_of(node: Node, symbols: dict[float, Any] | None = None) -> Callable[..., Any]:
    """It takes the node's arguments, as tensors or as a formula's symbols.

    `symbols` stand for some of its constants.
    """
    function, settings = node.operation.function, node.settings
    if node.kind is Kind.ROW_NORM:
        return normalized
    if node.kind is Kind.CHANNEL_NORM:
        return lambda x, norm: normalized(x)
    if node.kind is Kind.REDUCTION:
        correction = {"correction": settings.correction} if node.name in ("var", "std") else {}
        return functools.partial(function, dim=settings.dim, keepdim=True, **correction)
    if isinstance(settings, Constants):
        given = symbols or {}
        args = [given.get(each, each) for each in settings.args]
        keywords = {name: given.get(each, each) for name, each in settings.keywords}
        return lambda x: function(x, *args, **keywords)
    return function


class _Builder:
    def __init__(self, inputs: list[Node], grouping: Grouping) -> None:
        self.grouping, self.count = grouping, len(inputs)
        self.rest: list[Any] = []
        self.calls: list[tuple[Any, list[int], int, int | None]] = []
        self.places: dict[Any, int] = {node: index for index, node in enumerate(inputs)}
        self.step_of: dict[Node, Any] = {
            node: step for step in grouping.steps for node in getattr(step, "members", [step])
        }

    def program(self) -> Program:
        groups = [step for step in self.grouping.steps if isinstance(step, Group)]
        biases = [node for group in groups for node in group.members if node.operation is BIAS]
        unbiased, read = {node.settings for node in biases}, {node.args[1] for node in biases}
        for step in self.grouping.steps:
            if isinstance(step, Group):
                self._kernel(step)
            elif step.operation is BIAS:  # it joined no kernel, so its layer has added it
                self.places[step] = self._place(step.args[0], step)
            elif step.operation is not ALIGN or step in read:
                args = [*step.args[:2], None, *step.args[3:]] if step in unbiased else step.args
                args = args[::-1] if step.operation.function is operator.call else args
                arguments = [self._place(each, step) for each in args]
                self.places[step] = self._room(None)
                self.calls.append((_function_of(step), arguments, self.places[step], None))
        results = [self.places[node] for node in self.grouping.wanted]
        calls, later = [], set(results)
        for function, arguments, place, outputs in reversed(self.calls):
            spent = [index for index in arguments if index not in later]
            calls.append(Call(function, _picker(arguments), place, outputs, spent))
            later.update(arguments)
        return Program(self.rest, calls[::-1], _picker(results))

    def _room(self, value: Any) -> int:
        self.rest.append(value)
        return self.count + len(self.rest) - 1

    def _place(self, value: Any, reader: Any) -> int:
        if not isinstance(value, Node):
            return self._room(value)
        return self.places.get((value, reader), self.places[value])

    def _outputs(self, group: Group) -> list[tuple[Node, Any]]:
        """Each result, once for itself and once more for each further step that reads it.

        Backward then gets the gradients one by one and adds them as it goes, which saves autograd's
        pass. Nobody can see that, unless the result is exposed.
        """
        grouping, outputs = self.grouping, []
        for node in group.members:
            readers = [self.step_of[each] for each in grouping.consumers[node]]
            readers = [step for step in dict.fromkeys(readers) if step is not group]
            # A view may be wanted in its turn, so it shares the first.
            apart = [step for step in readers if getattr(step, "kind", None) is not Kind.VIEW]
            is_wanted = node in grouping.wanted
            # Backward must find a norm's argument as it was, whatever becomes of its terms.
            is_kept = node in grouping.fragile and any(node is n.args[0] for n in group.norms)
            # A dropout or a norm that nothing reads must still draw, or update its statistics.
            is_last = not grouping.consumers[node]
            if (
                readers
                or is_wanted
                or is_last
                or (is_kept and node.needs_grad and node.name != "cast")
            ):
                outputs.append((node, None))
            if node.needs_grad and not self._is_exposed(node):
                further = apart if is_wanted or apart != readers else apart[1:]
                outputs += [(node, step) for step in further[: MOST_GRADIENTS - 1]]
        return outputs

    def _is_exposed(self, node: Node) -> bool:
        views = [each for each in self.grouping.consumers[node] if each.kind is Kind.VIEW]
        return bool(self.grouping.wanted.get(node)) or any(map(self._is_exposed, views))

    def _kernel(self, group: Group) -> None:
        outputs, norm = self._outputs(group), next(iter(group.norms), None)
        first = norm or group.members[-1]
        while first in group.members:  # the kernels want a tensor of the full shape first
            first = first.args[first.whole.index(True)] if any(first.whole) else first.operands[0]
        layer = [norm.args[1]] if norm and norm.kind is Kind.CHANNEL_NORM else []
        operands: list[Any] = [first, *(n for n in group.operands if n not in (first, *layer))]
        # As operands, numbers such as a norm's scale compile no further kernel.
        arithmetic = [node for node in group.members if node.operation is not DROPOUT]
        numbers = [each for node in arithmetic for each in node.args if type(each) is float]
        numbers += [each for node in arithmetic for each in _settable_numbers(node)]
        operands += [number for number in dict.fromkeys(numbers) if number not in COMMON_NUMBERS]

        def function(*symbols: Any) -> list[Any]:
            values = dict(zip(operands, symbols, strict=True))
            for node in group.members:
                own = 1 if node.operation is DROPOUT else len(node.args)
                args = [values.get(each, each) for each in node.args[:own]]
                given = {number: values.get(number, number) for number in _settable_numbers(node)}
                values[node] = _function_of(node, given)(*args, *node.args[own:])
            return [values[node] for node, _ in outputs]

        formula = trace(function, len(operands))
        apply: Any
        if norm is None:
            apply = pointwise.bound(formula)
        elif layer:
            apply = functools.partial(
                (channel_modules if norm.settings else channel_norm).apply, formula
            )
        else:
            apply = row_norm.bound(formula, norm.settings)
        arguments = [self._place(each, group) for each in (*layer, *operands)]
        places = [self._room(None) for _ in outputs]
        for (node, reader), place in zip(outputs, places, strict=True):
            self.places[node if reader is None else (node, reader)] = place
        self.calls.append((apply, arguments, places[0], len(places)))
