"""The Triton back end: a program becomes a module with a `prepare` and an `update` kernel."""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine import tables
from fusedopt.engine.tables import FIELDS, THREADS, Argument, Launcher, Memory
from fusedopt.runtime import cache
from fusedopt.tracing.language import BLOCK, Kind, Value
from fusedopt.tracing.program import GRAD, Column, Program, spell

# The program says where to fuse a multiply and an add, so that every code path rounds alike.
OPTIONS = {"num_warps": THREADS // 32, "enable_fp_fusion": False}
OPTIONS["sanitize_overflow"] = False  # integers wrap on purpose, also under TRITON_DEBUG=1
# Threads that compile one kernel together each load a copy, and Triton unloads all but the last.
_FIRST_USE = threading.Lock()

_MODULE = """\
import triton
import triton.language as tl

from fusedopt.engine.backends.triton import kernels as op
from fusedopt.runtime import bfloat16


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["grads"])
def prepare(rows, arguments, grads, all_scalars, count):
    index = tl.program_id(0).to(tl.int64) * {threads} + tl.arange(0, {threads})
    inside = index < count
    index = tl.minimum(index, count - 1)
    row, scalars = rows + index * {row_words}, all_scalars + index * {scalar_words}
    grad = {grad}
    runs = inside & (grad != 0)
    {prologue}
    tl.store(scalars, tl.where(runs, grad, 0), inside)


@triton.jit
def update_part(row, scalars, scratch, base, size, count: tl.constexpr, aligned: tl.constexpr):
    # Only `base` has 64 bits. With 64-bit indices, Triton 3.6 spills 8-bit programs on sm_100.
    block, within = tl.arange(0, count // {block})[:, None], {within}
    if aligned:
        inside: tl.constexpr = None
        block_inside: tl.constexpr = None
    else:
        left = tl.minimum(size - base, count).to(tl.int32)
        inside, block_inside = within < left, block * {block} < left
    {body}


@triton.jit(do_not_specialize=["scratch"])
def update(rows, owners, all_scalars, scratch: tl.int64):
    owner, row, size, base = op.locate(rows, owners, {row_words}, {chunk})
    scalars = all_scalars + owner * {scalar_words}
    runs = tl.load(scalars) != 0
    # Only a body with no mask gets 16-byte accesses.
    if runs & (({address_bits}) % 16 == 0) & (base + {chunk} <= size):
        update_part(row, scalars, scratch, base, size, {chunk}, True)
    elif runs:
        for start in range(0, tl.minimum(size - base, {chunk}).to(tl.int32), {part}):
            update_part(row, scalars, scratch, base + start, size, {part}, False)
"""

_OFFSETS = {
    "element": "base + within",
    "block": f"base // {BLOCK} + block",
    "unit": "op.unit_of(row, base, within, count)",
}


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def _type(value: Value, real: torch.dtype) -> str:
    return {Kind.REAL: _dtype(real), Kind.INT: "tl.int32", Kind.BOOL: "tl.int1"}[value.kind]


def _scalar(value: Value, place: int, real: torch.dtype) -> str:
    kind = _dtype(real) if value.kind is Kind.REAL else "tl.int32"
    return f"(scalars + {place}).to(tl.pointer_type({kind}))"


def _expression(program: Program, value: Value, real: torch.dtype, approximate: bool) -> str:
    if value.op == "constant":
        number = f"float('{value.detail}')" if value.kind is Kind.REAL else int(value.detail)
        return f"tl.full([], {number}, {_type(value, real)})"
    special = {name: f"tl.{name}({{}})" for name in ("exp", "log", "abs")} | {
        "where": "tl.where({}, {}, {})",
        "normal_sqrt": "tl.sqrt({})",
        "normal_rsqrt": "tl.rsqrt({})",
        "int maximum": "tl.maximum({}, {})",
        "int minimum": "tl.minimum({}, {})",
        "block_max": "op.block_max({}, inside)",
        "to_int": "{}.to(tl.int32)",
        "to_real": f"{{}}.to({_dtype(real)})",
        "from_bits": f"{{}}.to(tl.float32, bitcast=True).to({_dtype(real)})",
        "round_float32": f"{{}}.to(tl.float32).to({_dtype(real)})",
        "round_bfloat16": f"bfloat16.nearest({{}}.to(tl.float32)).to({_dtype(real)})",
        "round_float16": f"{{}}.to(tl.float16).to({_dtype(real)})",
    }
    if approximate:
        special |= {"sqrt": "op.approximate_sqrt({})", "div": "{} / {}"}
    return spell(value, [program.names[arg] for arg in value.args], special, "op.")


def _prologue(program: Program) -> Iterator[str]:
    names, places = program.names, tables.row_words(program)
    scalar_state = {
        c: f"op.pointer(tl.load(row + {places[c]}), {_dtype(c.dtype)})"
        for c in program.scalar_state
    }
    for value in program.prologue:
        if value.op == "hyperparameter":
            group = f"arguments + tl.load(row + {FIELDS.index('HYPERPARAMETERS')})"
            text = f"tl.load({group} + {value.detail.slot}).to(tl.float64, bitcast=True)"
        elif value.op == "scalar_state":
            text = f"tl.load({scalar_state[value.detail]}, inside).to(tl.float64)"
        elif value.op == "attribute":
            text = f"tl.load(row + {places[value.detail]}).to({_type(value, torch.float64)})"
        else:
            text = _expression(program, value, torch.float64, approximate=False)
        yield f"{names[value]} = {text}"
    if program.skip is not None:
        yield f"runs = runs & ({names[program.skip]} == 0)"
    for scalar, value in program.scalar_stores.items():
        yield f"tl.store({scalar_state[scalar]}, {names[value]}, runs)"
    for place, value in enumerate(program.scalars, 1):
        yield f"tl.store({_scalar(value, place, program.real)}, {names[value]}, runs)"


def _address(program: Program, column: Column) -> str:
    word = tables.row_words(program).get(column)
    address = "tl.load(scalars)" if column.key == GRAD else f"tl.load(row + {word})"
    return f"(scratch + {address})" if column.temporary else address


def _body(program: Program) -> Iterator[str]:
    names, access = program.names, {}
    for number, column in enumerate(program.columns):
        aligned = "aligned" if column.per == "element" else "False"
        start = f"op.pointer({_address(program, column)}, {_dtype(column.dtype)}, {aligned})"
        yield f"column{number} = {start} + {_OFFSETS[column.per]}"
        access[column] = f"column{number}", "block_inside" if column.per == "block" else "inside"
    for place, value in enumerate(program.scalars, 1):
        load = f"tl.load({_scalar(value, place, program.real)})"
        yield f"{names[value]} = {load}" + " != 0" * (value.kind is Kind.BOOL)
    for value in sorted(program.body, key=lambda value: value.op != "column"):
        if value.op == "column":
            load = f"tl.load({', '.join(access[value.detail])})"
            text = f"op.widen({load}, {_type(value, program.real)})"
        elif value.op == "index":
            text = "base.to(tl.int32) + within"
        else:
            text = _expression(program, value, program.real, program.approximate)
        yield f"{names[value]} = {text}"
    if program.has_blocks:
        yield "tl.debug_barrier()  # a block's header has several readers and one writer"
    for column, value in program.stores.items():
        yield f"op.store({access[column][0]}, {names[value]}, {access[column][1]})"
    piece = tables.partial_size(chunk(program))
    for total, value in program.sums.items():
        terms = " * ".join([names[value]] * (1 + total.squares))
        partials = f"tl.load(row + {tables.row_words(program)[total]})"
        yield f"op.store_{total.per}_partials({terms}, row, {partials}, base, size, count, {piece})"


def chunk(program: Program) -> int:
    """Elements for each block of threads: 16 bytes of the weights for each thread."""
    return THREADS * tables.vector_width(program)


def source(program: Program) -> str:
    """The text of the program's module."""
    tiled = f"tl.arange(0, count // {BLOCK})[:, None] * {BLOCK} + tl.arange(0, {BLOCK})[None, :]"
    addresses = [_address(program, c) for c in program.columns if c.per == "element"]
    grad = "tl.load(grads + index)"
    return _MODULE.format(
        threads=THREADS,
        chunk=chunk(program),
        # One element for each thread keeps the masked path from setting the register count.
        # But each partial sum is written at once.
        part=tables.partial_size(chunk(program)) if program.sums else THREADS,
        block=BLOCK,
        row_words=tables.row_width(program),
        scalar_words=tables.scalar_words(program),
        within=tiled if program.has_blocks else "tl.arange(0, count)",
        address_bits=" | ".join(addresses) or "0",
        grad=f"({grad} == 0).to(tl.int64)" if program.idle else grad,
        prologue="\n    ".join(_prologue(program)),
        body="\n    ".join(_body(program)) or "pass",
    )


@cache.once
def kernels(program: Program) -> ModuleType:
    """The program's module. Triton reads a kernel's source from its file, so it needs one."""
    text = source(program)
    path = cache.cached_file("program.py", text, text.encode)
    spec = importlib.util.spec_from_file_location(f"fusedopt_program_{path.parent.name}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec"), vars(module))
    return module


def _launch(kernel: Any, blocks: int, *args: Any) -> Launcher:
    device = args[0].device

    def launch(stream: int, blocks: int = blocks) -> None:
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            values = [arg.item() if type(arg) is np.ndarray else arg for arg in args]
            kernel[blocks,](*values, **OPTIONS)

    with _FIRST_USE:  # an empty grid compiles and loads, so a failure comes before any change
        launch(0, blocks=0)
    return launch


def program_kernel(program: Program, name: str, blocks: int, *args: Argument) -> Launcher:
    """A program's "prepare" or "update" kernel, ready to launch."""
    return _launch(getattr(kernels(program), name), blocks, *args)


def _typed_launch(name: str, dtype: torch.dtype, blocks: int, *args: Tensor | int) -> Launcher:
    module = importlib.import_module("fusedopt.engine.backends.triton.kernels")
    element = getattr(module.tl, str(dtype).removeprefix("torch."))
    return _launch(getattr(module, name), blocks, *args, element)


def square_sums_kernel(dtype: torch.dtype, blocks: int, *args: Tensor | int) -> Launcher:
    """The kernel that sums the squares of gradients of one dtype, ready to launch."""
    return _typed_launch("square_sums", dtype, blocks, *args)


def totals_kernel(dtype: torch.dtype, blocks: int, *args: Tensor) -> Launcher:
    """The kernel that adds partial sums of one dtype, ready to launch."""
    return _typed_launch("totals", dtype, blocks, *args)


def uploads(memory: Memory) -> list[Launcher]:
    """What sends the argument buffer to the device."""
    source = memory.argument_buffer.used
    return [lambda stream: memory.send(source, memory.device_arguments)]
