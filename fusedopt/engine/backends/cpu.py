"""The C++ back end: the CUDA back end's program as vector loops, for CPU tensors."""

import ctypes
from collections.abc import Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from fusedopt.engine.backends import c_source
from fusedopt.engine.backends.compiling import Compiling
from fusedopt.engine.tables import NORM_CHUNK, Argument, Launcher, Memory
from fusedopt.runtime import build, cache
from fusedopt.tracing.language import BLOCK
from fusedopt.tracing.program import Program

_ENGINE = "cpu_engine.hpp"


def chunk(program: Program) -> int:
    """Elements that a thread takes at a time."""
    return NORM_CHUNK


@cache.once
def _update_library(program: Program) -> ctypes.CDLL:
    # Two blocks of one-byte codes fill a 512-bit vector. More measured no faster, on an AMD EPYC.
    width = BLOCK * (2 if program.has_blocks else 1)
    source = c_source.program_source(program, _ENGINE, chunk(program), ON_GPU=0, WIDTH=width)
    return build.cpu_library(source)


@cache.once
def _square_sums_library(dtype: torch.dtype) -> ctypes.CDLL:
    return build.cpu_library(c_source.square_sums_source(dtype, _ENGINE, ON_GPU=0, WIDTH=BLOCK))


@cache.once
def _totals_library(dtype: torch.dtype) -> ctypes.CDLL:
    return build.cpu_library(c_source.totals_source(dtype, ON_GPU=0))


def _word(argument: Argument) -> ctypes.c_int64:
    if isinstance(argument, np.ndarray):
        return ctypes.c_int64.from_buffer(argument.data)
    return ctypes.c_int64(argument.data_ptr() if isinstance(argument, Tensor) else argument)


def _launch(
    load: Callable[..., ctypes.CDLL], key: Hashable, name: str, *args: Argument
) -> Compiling:
    packed = list(map(_word, args))

    def bind(library: ctypes.CDLL) -> Launcher:
        function = getattr(library, name)
        return lambda stream: function(torch.get_num_threads(), *packed)

    return Compiling(bind, load, key)


def program_kernel(program: Program, name: str, blocks: int, *args: Argument) -> Compiling:
    """A program's "prepare" or "update" loop."""
    return _launch(_update_library, program, name, blocks, *args)


def square_sums_kernel(dtype: torch.dtype, blocks: int, *args: Tensor | int) -> Compiling:
    """The loop that sums the squares of gradients of one dtype."""
    return _launch(_square_sums_library, dtype, "square_sums", blocks, *args)


def totals_kernel(dtype: torch.dtype, blocks: int, *args: Tensor) -> Compiling:
    """The loop that adds partial sums of one dtype."""
    return _launch(_totals_library, dtype, "totals", blocks, *args)


def uploads(memory: Memory) -> list[Launcher]:
    """What copies the argument buffer to where the loops read it."""
    source, target = memory.argument_buffer.used, memory.device_arguments.numpy()
    return [lambda stream: target.__setitem__(..., source)]
