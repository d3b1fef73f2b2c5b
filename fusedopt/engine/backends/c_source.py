"""Writes a program as C++ for the engines in csrc/, which NVRTC and a CPU's compiler both read."""

import math
import struct
from collections.abc import Iterator

import torch

from fusedopt.engine import tables
from fusedopt.runtime.build import OPTIMIZER
from fusedopt.tracing.language import BLOCK, Extent, Kind, Value
from fusedopt.tracing.program import GRAD, Column, Program, spell

_TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.int64: "Word",
    torch.int16: "short",
    torch.uint8: "unsigned char",
}
_SPECIAL = {
    # Signed overflow is undefined in C++, so integers wrap by way of unsigned.
    "int add": "(unsigned){} + {}",
    "int sub": "(unsigned){} - {}",
    "int mul": "(unsigned){} * {}",
    "shift_left": "(unsigned){} << {}",
    "shift_right_logical": "(unsigned){} >> {}",
    "to_int": "(Word){}",
    "to_real": "{}",
}
_SUBSCRIPTS = {Extent.TENSOR: "", Extent.BLOCK: "[block]", Extent.ELEMENT: "[lane]"}


def _type(value: Value, real: str) -> str:
    return {Kind.REAL: real, Kind.INT: "int", Kind.BOOL: "op::Truth"}[value.kind]


def _operation(value: Value, args: list[str]) -> str:
    if value.op in ("to_int", "to_real") and value.args[0].kind is Kind.BOOL:
        return f"{args[0]} & 1"
    text = spell(value, args, _SPECIAL, "op::")
    return f"op::truth({text})" if value.op in ("lt", "le", "eq", "ne") else text


def _constant(number: float) -> str:
    if isinstance(number, bool):
        return f"op::truth({int(number)})"
    if math.isfinite(number):
        return repr(number)
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', number))[0]}LL)"


def _prologue(program: Program) -> Iterator[str]:
    names, places = program.names, tables.row_words(program)
    for value in program.prologue:
        if value.op == "constant":
            text = _constant(value.detail)
        elif value.op == "hyperparameter":
            text = f"hyperparameters[{value.detail.slot}]"
        elif value.op == "scalar_state":
            text = f"*({_TYPES[value.detail.dtype]}*)row[{places[value.detail]}]"
        elif value.op == "attribute":
            text = f"row[{places[value.detail]}]"
        else:
            text = _operation(value, [names[arg] for arg in value.args])
        yield f"const {_type(value, 'double')} {names[value]} = {text};"
    if program.skip is not None:
        yield f"if ({names[program.skip]}) return false;"
    for scalar, value in program.scalar_stores.items():
        yield f"*({_TYPES[scalar.dtype]}*)row[{places[scalar]}] = {names[value]};"
    for place, value in enumerate(program.scalars, 1):
        yield f"*({_type(value, 'REAL')}*)(scalars + {place}) = {names[value]};"
    yield "return true;"


def _scales_or_not(value: Value) -> bool:
    """Whether this is `where(condition, factor * x, x)`, with the first two the same for all x."""
    if value.op != "where" or value.kind is not Kind.REAL or value.args[1].op != "mul":
        return False
    condition, (factor, x), otherwise = value.args[0], value.args[1].args, value.args[2]
    return x is otherwise and condition.extent is factor.extent is Extent.TENSOR < x.extent


class _Body:
    """Writes the per-element code: one loop over a thread's elements between block maxima."""

    def __init__(self, program: Program) -> None:
        self.program, self.names = program, program.names
        self.packs = {column: f"column{i}" for i, column in enumerate(program.columns)}
        self.phases: dict[Value, int] = dict.fromkeys(program.scalars, 0)
        for value in program.body:
            latest = max((self.phases[arg] for arg in value.args), default=0)
            self.phases[value] = latest + (value.op == "block_max")

    def address(self, column: Column) -> str:
        word = tables.row_words(self.program).get(column)
        address = "scalars[0]" if column.key == GRAD else f"row[{word}]"
        return f"({_TYPES[column.dtype]}*)({'scratch + ' * column.temporary}{address})"

    def name(self, value: Value) -> str:
        return self.names[value] + _SUBSCRIPTS[value.extent]

    def entry(self, column: Column) -> str:
        return f"{self.packs[column]}.at{_SUBSCRIPTS[column.read().extent]}"

    def expression(self, value: Value) -> str:
        if value.op == "index":
            return "slice.start + lane"
        if value.op == "block_max":
            return f"slice.block_max({self.names[value.args[0]]}, block)"
        if value.op == "column":
            return f"widen({self.entry(value.detail)})"
        if _scales_or_not(value):  # choosing the factor takes one instruction for all lanes
            condition, factor, x = map(self.name, (value.args[0], *value.args[1].args))
            return f"op::where({condition}, {factor}, (REAL)1) * {x}"
        return _operation(value, list(map(self.name, value.args)))

    def statements(self, phase: int, extent: Extent) -> Iterator[str]:
        for value in self.program.body:
            if (self.phases[value], value.extent) == (phase, extent):
                yield f"{self.name(value)} = {self.expression(value)};"
        for column, value in self.program.stores.items():
            if (self.phases[value], column.read().extent) == (phase, extent):
                yield f"narrow({self.entry(column)}, {self.name(value)});"
        for number, (total, value) in enumerate(self.program.sums.items()):
            if (self.phases[value], Extent.ELEMENT) == (phase, extent):
                term = " * ".join([self.name(value)] * (1 + total.squares))
                yield f"terms[{number} * CHUNK + lane] = {term};"

    def lines(self) -> Iterator[str]:
        for column, pack in self.packs.items():
            yield f"auto {pack} = slice.load_{column.per}({self.address(column)});"
        for place, value in enumerate(self.program.scalars, 1):
            kind = _type(value, "REAL")
            yield f"const {kind} {self.names[value]} = *(const {kind}*)(scalars + {place});"
        for value in self.program.body:
            declared = f"{_type(value, 'REAL')} {self.names[value]}"
            if value.op == "constant":
                yield f"const {declared} = {_constant(value.detail)};"
            else:
                yield f"{declared}[{'LANES' if value.extent is Extent.ELEMENT else 'BLOCKS'}];"
        for phase in range(max(self.phases.values(), default=0) + 1):
            yield "EACH_BLOCK {"
            yield from (f"  {line}" for line in self.statements(phase, Extent.BLOCK))
            yield "  EACH_LANE_OF_BLOCK {"
            yield from (f"    {line}" for line in self.statements(phase, Extent.ELEMENT))
            yield from ("  }", "}")
        for column in self.program.stores:
            yield f"slice.store_{column.per}({self.address(column)}, {self.packs[column]});"


def source(*files: str, real: torch.dtype = torch.float32, **constants: object) -> str:
    """Files from csrc/, after the definitions and the element types that they rely on."""
    constants |= {name: place for place, name in enumerate(tables.FIELDS)}
    constants |= {"BLOCK": BLOCK, "REAL": _TYPES[real]}
    defines = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return defines + "".join((OPTIMIZER / file).read_text() for file in ("elements.cuh", *files))


def program_source(program: Program, engine: str, chunk: int, **constants: object) -> str:
    """An engine, with this program as its `prepare_row` and `update_slice`."""
    body = _Body(program)
    addresses = [f"(Word){body.address(c)}" for c in program.columns if c.per == "element"]
    text = source(
        "sums.cuh",
        "program.cuh",
        engine,
        real=program.real,
        ROW_WORDS=tables.row_width(program),
        SCALAR_WORDS=tables.scalar_words(program),
        IDLE=int(program.idle),
        CHUNK=chunk,
        PIECE=tables.partial_size(chunk),
        SUMS=len(program.sums),
        FIRST_SUM=len(tables.FIELDS),
        UNIT_SUMS=sum(1 << i for i, total in enumerate(program.sums) if total.per == "unit"),
        ADDRESS_BITS=f"({' | '.join(addresses) or 0})",
        **constants,
    )
    functions = {"PREPARE_ROW": _prologue(program), "UPDATE_SLICE": body.lines()}
    return text + "".join(
        f"\n{head} {{\n  " + "\n  ".join(lines) + "\n}\n" for head, lines in functions.items()
    )


def square_sums_source(dtype: torch.dtype, engine: str, **constants: object) -> str:
    """An engine's sum of the squares of gradients of one dtype."""
    return source(
        "sums.cuh",
        engine,
        real=torch.promote_types(dtype, torch.float32),
        GRADIENT=_TYPES[dtype],
        CHUNK=tables.NORM_CHUNK,
        ROW_WORDS=tables.NORM_ROW_WORDS,
        **constants,
    )


def totals_source(dtype: torch.dtype, **constants: object) -> str:
    """The kernel that adds partial sums of one dtype."""
    fields = *tables.FIELDS[:2], *tables.TOTAL_FIELDS
    constants |= {name: place for place, name in enumerate(fields)}
    constants |= {"ROW_WORDS": len(fields), "THREADS": tables.THREADS}
    return source("sums.cuh", "totals.cu", real=dtype, **constants)
