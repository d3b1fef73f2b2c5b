"""The CUDA back end: a program inside the engine in csrc/, compiled by NVRTC."""

import ctypes
import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.backends import c_source
from fusedopt.engine.backends.compiling import Compiling
from fusedopt.engine.tables import THREADS, UPLOAD_WORDS, Argument, Launcher, Memory, vector_width
from fusedopt.runtime import cuda_driver
from fusedopt.tracing.program import Program

_GPU: dict[str, Any] = {"THREADS": THREADS, "ON_GPU": 1}
_SHARED_BYTES = 2**15  # for the terms of a chunk's sums; a kernel may declare 48 KiB


def lanes(program: Program) -> int:
    """Elements for each thread: 16 bytes of the weights, or of 8-bit codes where there are any."""
    has_codes = any(column.dtype.itemsize == 1 for column in program.columns)
    count = 16 if has_codes else vector_width(program)
    while len(program.sums) * THREADS * count * program.real.itemsize > _SHARED_BYTES and count > 1:
        count //= 2
    return count


def chunk(program: Program) -> int:
    """Elements for each block of threads."""
    return THREADS * lanes(program)


@functools.cache
def update_source(program: Program) -> str:
    """The `prepare` and `update` kernels of a program."""
    constants = {"WIDTH": lanes(program), "APPROXIMATE": int(program.approximate), **_GPU}
    # An 8-bit program that loads more than AdamW does for bf16 weights takes up to 166 registers,
    # which leaves room for one block. Asking for two would make the smaller programs take more.
    large = program.has_blocks and sum(column.bytes_per_element for column in program.loads) > 7
    constants["UPDATE_BOUNDS"] = "THREADS, 2" if large else "THREADS"
    return c_source.program_source(program, "update.cu", chunk(program), **constants)


@functools.cache
def square_sums_source(dtype: torch.dtype) -> str:
    """The kernel that sums the squares of gradients of one dtype."""
    return c_source.square_sums_source(dtype, "square_sums.cu", WIDTH=16 // dtype.itemsize, **_GPU)


@functools.cache
def totals_source(dtype: torch.dtype) -> str:
    """The kernel that adds partial sums of one dtype."""
    return c_source.totals_source(dtype, ON_GPU=1)


@functools.cache
def upload_source() -> str:
    """The kernel that receives a part of the argument buffer as its own argument."""
    return c_source.source("upload.cu", UPLOAD_WORDS=UPLOAD_WORDS, **_GPU)


def _launch(source: str, name: str, blocks: int, *args: Any) -> Compiling:
    device = args[0].device
    packed = [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args]

    def bind(function: int) -> Launcher:
        return cuda_driver.PackedLaunch(function, device, blocks, THREADS, packed)

    return Compiling(bind, cuda_driver.load_function, source, name, device)


def joined(launches: Sequence[Any], module: ModuleType) -> Launcher:
    """One call that makes these launches from C++. The module is csrc/host/walk.cpp."""
    packed = [
        (each.shape[0].value, each.shape[1], THREADS, ctypes.addressof(each.pointers))
        for each in launches
    ]
    native = module.Launches(cuda_driver.entry_points(), launches[0].context, packed).run

    def launch(stream: int) -> None:
        if not native(stream):
            for each in launches:
                each(stream)

    return launch


def program_kernel(program: Program, name: str, blocks: int, *args: Argument) -> Compiling:
    """A program's "prepare" or "update" kernel."""
    return _launch(update_source(program), name, blocks, *args)


def square_sums_kernel(dtype: torch.dtype, blocks: int, *args: Tensor | int) -> Compiling:
    """The kernel that sums the squares of gradients of one dtype."""
    return _launch(square_sums_source(dtype), "square_sums", blocks, *args)


def totals_kernel(dtype: torch.dtype, blocks: int, *args: Tensor) -> Compiling:
    """The kernel that adds partial sums of one dtype."""
    return _launch(totals_source(dtype), "totals", blocks, *args)


def uploads(memory: Memory) -> list[Compiling]:
    """Send the argument buffer as kernel arguments: no pinned memory, and a graph keeps a copy."""
    source, buffer = upload_source(), memory.argument_buffer
    parts = [slice(start, start + UPLOAD_WORDS) for start in range(0, buffer.count, UPLOAD_WORDS)]
    targets = [memory.device_arguments[part] for part in parts]
    return [
        _launch(source, "upload", 1, target, len(target), buffer.host[part])
        for part, target in zip(parts, targets, strict=True)
    ]
