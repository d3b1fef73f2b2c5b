"""The base of the operators whose inputs are the operands of the formula in their options."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.nn.core import binding, layouts
from fusedopt.nn.core.autograd import Retrace
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.core.operator import Operator
from fusedopt.runtime.replay.record import specs_of
from fusedopt.tracing.formula import Formula, cached, trace


@cached
def _without_number_steps(formula: Formula, are_numbers: tuple[bool, ...]) -> Any:
    """A formula for the steps on numbers alone, and one that takes those as further operands.

    Python computes `1 - beta` in fp64. From an fp32 `beta` near 1, few digits would be right.
    """
    steps = [
        index
        for index, sources in enumerate(formula.sources)
        if index >= formula.operands and sources and all(are_numbers[each] for each in sources)
    ]
    if not steps:
        return None
    count = formula.operands

    def numbers(*operands: Any) -> list[Any]:
        values = formula.replay(operands)
        return [values[step] for step in steps]

    def rest(*operands: Any) -> list[Any]:
        values = formula.replay(operands[:count], dict(zip(steps, operands[count:], strict=True)))
        return [values[result] for result in formula.results]

    return trace(numbers, count), trace(rest, count + len(steps))


class FormulaOperator(Operator):
    """Its options have a field `formula`. It may return further outputs, which backward keeps."""

    inputs = "*operands"

    def norm(self, options: Any) -> Callable[[Any, Any, Any], Any] | None:
        """What `normalized` stands for, in PyTorch."""
        return None

    def operands(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The formula's operands, if a subclass has other inputs too. They end the inputs."""
        return inputs

    def accepts(self, options: Any, *operands: Any) -> bool:
        formula = options.formula
        return binding.supports(formula, operands) and layouts.has_one_shape(formula, operands)

    def keeps_mask(self, options: Any, operands: Sequence[Any]) -> bool:
        """Whether the kernels can number a dropout's elements as a lone dropout does.

        A checkpoint may run one way and recompute the other. A compiled graph never does.
        """
        if not options.formula.p or torch.compiler.is_compiling():
            return True
        tensors = [each for each in operands if isinstance(each, Tensor)]
        if getattr(options, "dim", None) is None and all(t.is_contiguous() for t in tensors):
            return True
        return self.host_functions.keeps_mask(options, specs_of(operands, symbolic=True))

    def dropout_p(self, options: Any) -> float:
        return options.formula.p

    def output_places(self, options: Any) -> Sequence[int]:
        return options.formula.places

    def retrace(self, options: Any, call: Retrace) -> Sequence[Tensor]:
        host, recorded = self.host_functions, (options, call.specs, call.autocast)
        bound = host.bound(*recorded)
        bit = host.unpacked(*recorded, call.saved[-1]) if bound.bit else None
        saved, count = dict(zip(bound.saved, call.saved, strict=False)), len(call.inputs)
        outputs = [saved.get(count + output) for output in range(len(bound.results))]
        return bound.retrace(
            call.inputs, outputs, self.norm(options), call.noise, bit, cuts=call.cuts
        )

    def _by_way_of_numbers(self, options: Any, inputs: Sequence[Any]) -> Any:
        operands = self.operands(inputs)
        are_numbers = tuple([isinstance(each, (float, int)) for each in operands])
        if True not in are_numbers or len(operands) != options.formula.operands:
            return None
        parts = _without_number_steps(options.formula, are_numbers)
        if parts is None:
            return None
        numbers, rest = parts[0], options._replace(formula=parts[1])
        return lambda inputs: self(rest, *inputs, *evaluate(numbers, self.operands(inputs)))

    def _record(self, options: Any, inputs: tuple[Any, ...]) -> Callable[[Any], Any]:
        return self._by_way_of_numbers(options, inputs) or super()._record(options, inputs)

    def _traced(self, options: Any, inputs: tuple[Any, ...]) -> Sequence[Tensor]:
        call = self._by_way_of_numbers(options, inputs)
        return super()._traced(options, inputs) if call is None else call(inputs)
