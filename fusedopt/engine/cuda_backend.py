"""The CUDA back end: a program becomes two functions of the engine in csrc/, built by NVRTC."""

import functools
import math
import struct
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine import tables
from fusedopt.engine.language import BLOCK, Extent, Kind, Value
from fusedopt.engine.program import GRAD, WEIGHT, Column, Program, spell
from fusedopt.engine.tables import NORM_CHUNK, THREADS, UPLOAD_WORDS, Launch, Memory
from fusedopt.runtime import driver
from fusedopt.runtime.native import CSRC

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
    "where": "{} ? {} : {}",
    "to_int": "{}",
    "to_real": "{}",
}


def _source(file: str, real: torch.dtype = torch.float32, **constants: object) -> str:
    constants |= {name: place for place, name in enumerate(tables.FIELDS)}
    constants |= {"THREADS": THREADS, "BLOCK": BLOCK, "REAL": _TYPES[real]}
    defines = "".join(f"#define {name} {value}\n" for name, value in constants.items())
    return defines + (CSRC / "elements.cuh").read_text() + (CSRC / file).read_text()


def lanes(program: Program) -> int:
    """Elements for each thread: 16 bytes of the weights, or of 8-bit codes where there are any."""
    widths = [c.dtype.itemsize for c in program.columns if c.key == WEIGHT or c.dtype.itemsize == 1]
    return 16 // min(widths, default=4)


def chunk(program: Program) -> int:
    """Elements for each block of threads."""
    return THREADS * lanes(program)


def _type(value: Value, real: str) -> str:
    return real if value.kind is Kind.REAL else value.kind.value


def _constant(number: float) -> str:
    if math.isfinite(number):
        return repr(number).lower()
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', number))[0]}LL)"


def _prologue(program: Program) -> Iterator[str]:
    names, places = program.names, tables.row_words(program)
    for value in program.prologue:
        if value.op == "constant":
            text = _constant(value.detail)
        elif value.op == "hyper":
            text = f"hypers[{value.detail.slot}]"
        elif value.op == "cell":
            text = f"*({_TYPES[value.detail.dtype]}*)row[{places[value.detail]}]"
        elif not value.args:
            text = f"row[{value.op.upper()}]"
        else:
            text = spell(value, [names[arg] for arg in value.args], _SPECIAL, "op::")
        yield f"const {_type(value, 'double')} {names[value]} = {text};"
    if program.skip is not None:
        yield f"if ({names[program.skip]}) return false;"
    for cell, value in program.cell_stores.items():
        yield f"*({_TYPES[cell.dtype]}*)row[{places[cell]}] = {names[value]};"
    for place, value in enumerate(program.scalars, 1):
        yield f"*({_type(value, 'REAL')}*)(scalars + {place}) = {names[value]};"
    yield "return true;"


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
        return f"({_TYPES[column.dtype]}*)" + (
            "scalars[0]" if column.key == GRAD else f"row[{word}]"
        )

    def name(self, value: Value) -> str:
        return self.names[value] + ("[lane]" if value.extent is Extent.ELEMENT else "")

    def expression(self, value: Value) -> str:
        if value.op == "constant":
            return _constant(value.detail)
        if value.op == "index":
            return "slice.start + lane"
        if value.op == "block_max":
            return f"slice.block_max({self.names[value.args[0]]})"
        if value.op == "column":
            lane = "" if value.detail.per == "block" else ".at[lane]"
            return f"widen({self.packs[value.detail]}{lane})"
        return spell(value, list(map(self.name, value.args)), _SPECIAL, "op::")

    def phase(self, number: int) -> Iterator[str]:
        values = [value for value in self.program.body if self.phases[value] == number]
        per_element = [value for value in values if value.extent is Extent.ELEMENT]
        for value in values:
            declared = f"{_type(value, 'REAL')} {self.names[value]}"
            if value.extent is Extent.ELEMENT:
                yield f"{declared}[LANES];"
            else:
                yield f"const {declared} = {self.expression(value)};"
        yield "EACH_LANE {"
        yield from (f"  {self.name(value)} = {self.expression(value)};" for value in per_element)
        for column, value in self.program.stores.items():
            if self.phases[value] == number and column.per == "element":
                yield f"  narrow({self.packs[column]}.at[lane], {self.name(value)});"
        yield "}"

    def lines(self) -> Iterator[str]:
        for column, pack in self.packs.items():
            yield f"auto {pack} = slice.load_{column.per}({self.address(column)});"
        for place, value in enumerate(self.program.scalars, 1):
            kind = _type(value, "REAL")
            yield f"const {kind} {self.names[value]} = *(const {kind}*)(scalars + {place});"
        for number in range(max(self.phases.values(), default=0) + 1):
            yield from self.phase(number)
        for column, value in self.program.stores.items():
            stored = self.packs[column] if column.per == "element" else self.name(value)
            yield f"slice.store_{column.per}({self.address(column)}, {stored});"


@functools.cache
def update_source(program: Program) -> str:
    """The engine, with this program as its `prepare_row` and `update_slice`."""
    body = _Body(program)
    addresses = [f"(Word){body.address(c)}" for c in program.columns if c.per == "element"]
    engine = _source(
        "update.cu",
        program.real,
        LANES=lanes(program),
        APPROXIMATE=int(program.approximate),
        ROW_WORDS=len(tables.FIELDS) + len(tables.row_words(program)),
        SCALAR_WORDS=tables.scalar_words(program),
        ADDRESS_BITS=f"({' | '.join(addresses) or 0})",
    )
    functions = {"PREPARE_ROW": _prologue(program), "UPDATE_SLICE": body.lines()}
    return engine + "".join(
        f"\n{head} {{\n  " + "\n  ".join(lines) + "\n}\n" for head, lines in functions.items()
    )


@functools.cache
def square_sums_source(dtype: torch.dtype) -> str:
    """The kernel that sums the squares of gradients of one dtype."""
    return _source(
        "square_sums.cu",
        torch.promote_types(dtype, torch.float32),
        GRADIENT=_TYPES[dtype],
        LANES=16 // dtype.itemsize,
        CHUNK=NORM_CHUNK,
        ROW_WORDS=len(tables.FIELDS),
    )


@functools.cache
def upload_source() -> str:
    """The kernel that receives a step's words as its argument."""
    return _source("upload.cu", LANES=1, UPLOAD_WORDS=UPLOAD_WORDS)


def _launch(source: str, name: str, blocks: int, *args: Any) -> Launch:
    device = args[0].device
    words = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]
    return driver.Launch(driver.load_function(source, name, device), device, blocks, THREADS, words)


def program_kernel(program: Program, name: str, blocks: int, *args: Tensor | int) -> Launch:
    """A program's "prepare" or "update" kernel, ready to launch."""
    return _launch(update_source(program), name, blocks, *args)


def square_sums_kernel(dtype: torch.dtype, blocks: int, *args: Tensor | int) -> Launch:
    """The kernel that sums the squares of gradients of one dtype, ready to launch."""
    return _launch(square_sums_source(dtype), "square_sums", blocks, *args)


def uploads(memory: Memory) -> list[Launch]:
    """Send a step's words as kernel arguments: no pinned buffer, and a graph keeps its copy."""
    source, words = upload_source(), memory.words
    parts = [slice(start, start + UPLOAD_WORDS) for start in range(0, words.count, UPLOAD_WORDS)]
    targets = [memory.device_words[part] for part in parts]
    return [
        _launch(source, "upload", 1, target, len(target), words.host[part])
        for part, target in zip(parts, targets, strict=True)
    ]
