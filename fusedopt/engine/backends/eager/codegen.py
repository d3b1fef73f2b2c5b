"""Turns a program's body into straight-line PyTorch calls on lists of tensors.

A call works in place wherever its operand is dead, and `add` with `alpha`, `addcmul` and `addcdiv`
each stand for several operations, so a step makes no more passes than one written by hand.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.backends.eager.operations import METHODS, dtype_of, operation
from fusedopt.runtime.compat import torch_optim
from fusedopt.tracing.language import Extent, Kind, Value
from fusedopt.tracing.program import WEIGHT, Column, Program, ordered

_VIEWS = ("bits", "from_bits", "round_float32")
_COMMUTING = ("add", "mul", "and", "or", "xor", "maximum", "minimum")


@dataclass(frozen=True)
class Code:
    """`run(add, index, *columns, *scalars)` takes a list for `index` and for each program column.

    It calls `add(sum, tensors)` for each of the program's sums.
    """

    run: Callable[..., None]
    passes: int  # how many times it goes through the elements


@dataclass(frozen=True)
class _Call:
    """`first.method(*rest)`, with a Python number as the `factor` where the method takes one."""

    method: str | None
    operands: tuple[Value, ...]
    factor: Value | None = None


def _is_scalar(value: Value) -> bool:
    return value.extent is Extent.TENSOR


class _Writer:
    def __init__(
        self, program: Program, known: Mapping[Value, bool] | None, device: torch.device, first: str
    ) -> None:
        self.program, self.known, self.device = program, known, device
        self.namespace: dict[str, Any] = {"repeat": itertools.repeat, "torch": torch}
        self.namespace |= {"chain": itertools.chain, "copy": Tensor.copy_}
        self.columns = {column: f"column{i}" for i, column in enumerate(program.columns)}
        self.stores = {column: self.stored(column, v) for column, v in program.stores.items()}
        self.sums = {total: self.resolved(value) for total, value in program.sums.items()}
        results = [*self.stores.values(), *self.sums.values()]
        graph = ordered(results, self.args)
        self.uses = collections.Counter(
            [*(arg for value in graph for arg in self.args(value)), *results]
        )
        self.calls = {value: self.call(value) for value in graph if not _is_scalar(value)}
        roots = sorted(self.stores, key=lambda column: column.key != first)
        order = ordered([*map(self.stores.__getitem__, roots), *results], self.operands)
        self.order = [value for value in order if not _is_scalar(value)]
        self.last_use = {
            self.buffer(operand): time
            for time, value in enumerate(self.order)
            for operand in self.operands(value)
        } | {self.buffer(value): len(self.order) for value in results}
        self.spines = {column: self.spine(column) for column in self.stores}
        self.homes: dict[Value, Column] = {}  # the values that live in a column's own memory
        self.passes = 0

    def resolved(self, value: Value) -> Value:
        """Skip a `where` whose outcome is known, and a rounding that changes nothing."""
        if value.op == "round_float32" and self.program.real is torch.float32:
            return self.resolved(value.args[0])
        if value.op == "where" and self.known and value.args[0] in self.known:
            chosen = self.resolved(value.args[1 if self.known[value.args[0]] else 2])
            return chosen if chosen.extent is value.extent else value
        return value

    def stored(self, column: Column, value: Value) -> Value:
        """A copy into a column rounds by itself."""
        rounds = value.op == f"round_{str(column.dtype).removeprefix('torch.')}"
        return self.resolved(value.args[0] if rounds else value)

    def args(self, value: Value) -> tuple[Value, ...]:
        return () if _is_scalar(value) else tuple(map(self.resolved, value.args))

    def operands(self, value: Value) -> tuple[Value, ...]:
        return () if _is_scalar(value) else self.calls[value].operands

    def buffer(self, value: Value) -> Value:
        return self.buffer(self.args(value)[0]) if value.op in _VIEWS else value

    def call(self, value: Value) -> _Call:
        args = self.args(value)
        if value.op != "fma":
            swap = value.op in _COMMUTING and args[0].extent < args[1].extent
            return _Call(METHODS.get(value.op), args[::-1] if swap else args)
        a, b, c = args
        if self.known is not None and not _is_scalar(c):
            if _is_scalar(a):
                if b.op == "div" and self.uses[b] == 1 and not any(map(_is_scalar, b.args)):
                    return _Call("addcdiv", (c, *self.args(b)), a)
                return _Call("add", (c, b), a)
            for scaled, other in ((a, b), (b, a)):
                if scaled.op == "mul" and self.uses[scaled] == 1 and _is_scalar(scaled.args[0]):
                    return _Call("addcmul", (c, self.args(scaled)[1], other), scaled.args[0])
        return _Call("addcmul", (c, a, b))

    def spine(self, column: Column) -> set[Value]:
        """The chain of first operands that turns a column's old value into its new one."""
        chain = [self.stores[column]]
        while self.operands(chain[-1]) and self.calls[chain[-1]].method:
            chain.append(self.operands(chain[-1])[0])
        return set(chain) if chain[-1].detail == column else set()

    def may_overwrite(self, value: Value, time: int) -> bool:
        first = self.operands(value)[0]
        buffer = self.buffer(first)
        if first.extent < value.extent or self.last_use[buffer] > time or buffer.op == "index":
            return False
        return buffer not in self.homes or value in self.spines.get(self.homes[buffer], ())

    def overwrites_second(self, value: Value, time: int) -> bool:
        """Whether a sum or a lerp replaces its second operand, which takes one pass with `out=`."""
        call = self.calls[value]
        scaled_sum = call.method == "add" and call.factor is not None
        mix = call.method == "lerp" and self.takes_lists(value) and _is_scalar(call.operands[2])
        if not (scaled_sum or mix) or call.operands[1] not in self.homes:
            return False
        old = call.operands[1]
        return self.stores.get(self.homes[old]) is value and self.last_use[old] == time

    def bound(self, thing: object) -> str:
        name = f"bound{len(self.namespace)}"
        self.namespace[name] = thing
        return name

    def number(self, value: Value) -> str:
        return self.bound(value.detail) if value.op == "constant" else self.program.names[value]

    def tensors(self, value: Value) -> str:
        """An iterable with one tensor for each in the lists."""
        if not _is_scalar(value):
            return self.program.names[value]
        return f"repeat({self.scalar_tensor(value)})"

    def scalar_tensor(self, value: Value) -> str:
        if self.known is None and value.op != "constant":
            return self.number(value)
        dtype = dtype_of(value, self.program.real)
        tensor = self.bound(functools.partial(torch.scalar_tensor, dtype=dtype, device=self.device))
        if value.op == "constant" and self.device.type == "cpu":
            return self.bound(self.namespace[tensor](value.detail))
        return f"{tensor}({self.number(value)})"

    def takes_lists(self, value: Value) -> bool:
        """Whether torch's list form of the call accepts these operands."""
        call = self.calls[value]
        tensors = {"addcmul": 3, "lerp": 2}.get(call.method or "", 1)
        if self.known is None or value.kind is not Kind.REAL or call.method is None:
            return False
        return not any(map(_is_scalar, call.operands[:tensors]))

    def compute(self, value: Value, time: int) -> str:
        call, name = self.calls[value], self.program.names[value]
        if self.overwrites_second(value, time):
            self.passes += 1
            self.homes[value] = self.homes[call.operands[1]]
            first, second = map(self.number, call.operands[:2])
            last = (
                f"alpha={self.number(call.factor)}"
                if call.factor is not None
                else self.number(call.operands[2])
            )
            loop = f"for a, b in zip({first}, {second})"
            return f"{name} = [torch.{call.method}(a, b, {last}, out=b) {loop}]"
        in_place = call.method is not None and self.may_overwrite(value, time)
        if in_place and call.operands[0] in self.homes:
            self.homes[value] = self.homes[call.operands[0]]
        method = f"{call.method}{'_' * in_place}"
        self.passes += value.op not in _VIEWS
        if self.takes_lists(value):
            args = [self.number(v) for v in call.operands]
            if self.device.type == "cpu" and len(args) == 2 and _is_scalar(call.operands[1]):
                # Each call would turn a Python number into a tensor again: 1 us for each tensor.
                args[1] = f"[{self.scalar_tensor(call.operands[1])}] * len({args[0]})"
            if call.factor is not None:
                args.append("alpha=" * (call.method == "add") + self.number(call.factor))
            text = f"{self.bound(torch_optim.foreach(method))}({', '.join(args)})"
            return f"{text}; {name} = {args[0]}" if in_place else f"{name} = {text}"
        function = getattr(Tensor, method) if call.method else operation(value, self.program.real)
        lists = ", ".join(map(self.tensors, call.operands))
        return f"{name} = list(map({self.bound(function)}, {lists}))"

    def load(self, value: Value) -> str:
        column, dtype = value.detail, dtype_of(value, self.program.real)
        name, source = self.program.names[value], self.columns[column]
        if column.dtype is dtype:
            self.homes[value] = column
            return f"{name} = {source}"
        self.passes += 1
        return f"{name} = [tensor.to({dtype}) for tensor in {source}]"

    def lines(self) -> Iterator[str]:
        names = self.program.names
        for time, value in enumerate(self.order):
            if value.op == "index":
                yield f"{names[value]} = index"
            else:
                yield self.load(value) if value.op == "column" else self.compute(value, time)
            for operand in dict.fromkeys(self.operands(value)):
                if not _is_scalar(operand) and self.last_use[self.buffer(operand)] == time:
                    yield f"del {names[operand]}"
        for total, value in self.sums.items():
            yield f"add({self.bound(total)}, {names[value]})"
        copies = {c: v for c, v in self.stores.items() if self.homes.get(v) != c}
        for value in dict.fromkeys(copies.values()):
            if self.homes.get(self.buffer(value)) in copies:  # about to be overwritten
                yield f"{names[value]} = [tensor.clone() for tensor in {names[value]}]"
        self.passes += len(copies)
        maps = (f"map(copy, {self.columns[c]}, {self.tensors(v)})" for c, v in copies.items())
        if copies:  # in one call, so that Ctrl-C cannot part 8-bit codes from their headers
            yield f"list(chain({', '.join(maps)}))"


@functools.cache
def code(program: Program, device: torch.device, outcomes: tuple[bool, ...] | None) -> Code:
    """The body for Python scalars whose comparisons came out so, or, given None, for tensors."""
    conditions = [value for value in program.scalars if value.kind is Kind.BOOL]
    known = None if outcomes is None else dict(zip(conditions, outcomes, strict=True))
    # A rule that steps by a moment's old value can overwrite it only after the weight is done.
    writers = [_Writer(program, known, device, first) for first in ("", WEIGHT)]
    bodies = {writer: list(writer.lines()) for writer in writers}
    writer = min(writers, key=lambda writer: writer.passes)
    parameters = [
        "add",
        "index",
        *writer.columns.values(),
        *map(program.names.get, program.scalars),
    ]
    lines = [f"def run({', '.join(map(str, parameters))}):", *bodies[writer], "pass"]
    exec("\n    ".join(lines), writer.namespace)
    return Code(writer.namespace["run"], writer.passes)
