"""The `@triton.jit` functions of a formula, which a kernel takes as one `tl.constexpr`.

They are pure arithmetic on fp32 tiles and scalars that broadcast together. `values` has an entry
for each operand, and in backward for each output too. `noise` is dropout's factor, and `normed` the
norm's result before its weight and bias. The compiler removes whatever a kernel does not use.

    norm_input, early = prologue(values, noise)            # `early` and `late`: for each output
    late, bit = epilogue(values, noise, normed)

    norm_input = recompute(values, noise)                  # `early` and `late`: for each operand
    normed_grad, early = epilogue_grads(values, noise, normed, grads, bit)
    late = prologue_grads(values, noise, normed, grads, bit, norm_input_grad)

Without a norm, `epilogue` and `epilogue_grads` give everything. Gradients are not summed over a
broadcast, and need not be zero outside a kernel's mask.
"""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from fusedopt.runtime import backend, cache
from fusedopt.tracing.derivatives import NORM_GRAD, NORMED, ZERO, Gradients
from fusedopt.tracing.language import Kind, Value
from fusedopt.tracing.operations import OPERATIONS
from fusedopt.tracing.program import ordered

_HEADER = """\
import triton
import triton.language as tl

from fusedopt.nn.core import numerics
"""
_LEAVES = {"operand": "values[{}]", "grad": "grads[{}]"}
_LARGEST_FLOAT = 3.4028235677973362e38  # that does not round to fp32's infinity


@dataclass(frozen=True, eq=False, repr=False)
class Code:
    """One direction's functions, as attributes. Equal code is one object."""

    source: str
    early: tuple[bool, ...]  # which of the two tuples has each result
    present: tuple[bool, ...]  # false for an operand with no gradient
    same_as: tuple[int, ...]  # the first result that is equal
    is_backward: bool = False
    reads: tuple[int, ...] = ()  # of `values`, in backward
    passes: tuple[int | None, ...] = ()  # the output whose gradient is this operand's too
    reads_normed: bool = False
    needs_dz: bool = False  # whether a gradient goes through the norm
    is_dn: tuple[bool, ...] = ()  # an operand's gradient is that of `normed`
    late_reads_epilogue: bool = False  # `prologue_grads` reads `normed`, `grads` or `bit`

    def __getattr__(self, name: str) -> Any:
        if f"def {name}(" not in self.source:
            raise AttributeError(name)
        return getattr(cache.module_from_source("formula", self.source), name)

    @functools.cached_property
    def _digest(self) -> str:
        """Covers the functions that ours call, as Triton's disk cache goes by `repr`."""
        members = vars(cache.module_from_source("formula", self.source)).values()
        keys = [getattr(member, "cache_key", "") for member in members]
        facts = *astuple(self), keys
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    @property
    def length(self) -> int:
        """How many values its functions compute."""
        return self.source.count("\n    v")

    def __repr__(self) -> str:
        return f"Code_{self._digest}"


_interned = functools.cache(Code)


def _literal(number: float) -> str:
    if abs(number) > _LARGEST_FLOAT:
        number = math.copysign(math.inf, number)
    return (
        f"tl.full([], {number if math.isfinite(number) else f'float({str(number)!r})'}, tl.float32)"
    )


class _Writer:
    """The body of one function. `given` has the text of the values that it does not compute."""

    def __init__(self, given: Mapping[Value, str]) -> None:
        self.given, self.names = given, dict(given)
        self.lines: list[str] = []

    def inputs(self, value: Value) -> Sequence[Value]:
        return () if value in self.given else value.args

    def text(self, value: Value, kind: Kind = Kind.REAL) -> str:
        for each in ordered([value], lambda v: () if v in self.names else v.args):
            if each not in self.names:
                expression, self.names[each] = self._expression(each), f"v{len(self.lines)}"
                self.lines.append(f"{self.names[each]} = {expression}")
        name = self.names[value]
        if value.kind is kind:
            return name
        return f"({name} != 0)" if kind is Kind.BOOL else f"{name}.to(tl.float32)"

    def _expression(self, value: Value) -> str:
        op, args = value.op, value.args
        if op == "number":
            return _literal(float(value.detail))
        if op == "step":
            text, rounding = self.text(args[0], value.kind), value.detail[1]
            if rounding is None or value.kind is Kind.BOOL:
                return text
            return (
                f"numerics.widen(numerics.narrow({text}, {str(rounding).replace('torch', 'tl')}))"
            )
        if not args:
            return _LEAVES.get(op, op).format(value.detail)
        conditions = len(args) if op.startswith("bitwise") else int(op == "where")
        kinds = [Kind.BOOL] * conditions + [Kind.REAL] * (len(args) - conditions)
        used = args[: OPERATIONS[op].code.count("{}")]
        text = OPERATIONS[op].code.format(*map(self.text, used, kinds))
        if value.kind is Kind.BOOL and backend.interpreting():
            # The interpreter gives a comparison its operands' type, and broadcasts it as that.
            return f"tl.where({text}, True, False)"
        return text

    def listed(self, values: Sequence[Value | None]) -> str:
        return f"({''.join(self.text(ZERO if v is None else v) + ', ' for v in values)})"

    def function(self, signature: str, *results: str) -> str:
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"\n\n@triton.jit\ndef {signature}:\n{body}    return {', '.join(results)}\n"


def _chosen(values: Sequence[Any], flags: Sequence[bool], wanted: bool) -> list[Any]:
    return [value if flag is wanted else None for value, flag in zip(values, flags, strict=True)]


def _firsts(values: Sequence[Any]) -> tuple[int, ...]:
    identities = list(map(id, values))  # `==` on values would record a comparison
    return tuple(map(identities.index, identities))


def forward(norm_input: Value | None, outputs: Sequence[Value], bit: Value | None) -> Code:
    early = tuple(
        norm_input is not None and not any(v is NORMED for v in ordered([output]))
        for output in outputs
    )
    before, after = _Writer({}), _Writer({})
    source = _HEADER
    if norm_input is not None:
        results = before.text(norm_input), before.listed(_chosen(outputs, early, True))
        source += before.function("prologue(values, noise)", *results)
    late = after.listed(_chosen(outputs, early, False))
    condition = "False" if bit is None else after.text(bit, Kind.BOOL)
    source += after.function("epilogue(values, noise, normed)", late, condition)
    return _interned(source, early, (True,) * len(outputs), _firsts(outputs))


def backward(
    norm_input: Value | None, gradients: Gradients, stored: Mapping[Value, int], bit: Value | None
) -> Code:
    """`stored` has the place in `values` of each step that was saved."""
    given = {value: f"values[{slot}]" for value, slot in stored.items()}
    if bit is not None:
        given[bit] = "bit"
    again, after, before = (_Writer(given) for _ in range(3))
    grads = gradients.operands
    reached = [set(ordered([] if grad is None else [grad], after.inputs)) for grad in grads]
    early = tuple(NORM_GRAD not in each for each in reached)
    needs_dz = not all(early)
    used = set().union(*reached)
    normed_grad = gradients.normed
    used.update(ordered([] if normed_grad is None else [normed_grad], after.inputs))
    reads_normed = normed_grad is not None or NORMED in used

    source = _HEADER
    if norm_input is not None:
        recomputed = norm_input if reads_normed else ZERO
        used.update(ordered([recomputed], after.inputs))
        source += again.function("recompute(values, noise)", again.text(recomputed))
        late = before.listed(_chosen(grads, early, False))
        source += before.function(
            "prologue_grads(values, noise, normed, grads, bit, norm_grad)", late
        )
    first = after.text(ZERO if normed_grad is None else normed_grad)
    results = first, after.listed(_chosen(grads, early, True))
    source += after.function("epilogue_grads(values, noise, normed, grads, bit)", *results)

    reads = {v.detail for v in used if v.op == "operand"} | {stored[v] for v in used if v in stored}
    late_values = [value for each in reached if NORM_GRAD in each for value in each]
    return _interned(
        source,
        early,
        present=tuple(grad is not None for grad in grads),
        same_as=_firsts(grads),
        is_backward=True,
        reads=tuple(sorted(reads)),
        passes=tuple(g.detail if g is not None and g.op == "grad" else None for g in grads),
        reads_normed=reads_normed,
        needs_dz=needs_dz,
        is_dn=tuple(grad is not None and grad is normed_grad for grad in grads),
        late_reads_epilogue=any(v is NORMED or v is bit or v.op == "grad" for v in late_values),
    )
