"""Compiles an operator's kernels for real GPUs, with none present.

That takes a second process, because under TRITON_INTERPRET=1 nothing can be compiled.
"""

import atexit
import functools
import importlib
import os
import pickle
import re
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from fusedopt.runtime import private_triton
from fusedopt.runtime.plan import Gpu
from fusedopt.runtime.recording import Recording, specs_of

GPUS = {80: Gpu(108, 163 * 1024), 90: Gpu(132, 227 * 1024), 100: Gpu(148, 227 * 1024)}
SMALL_GPU = {86: Gpu(82, 99 * 1024)}  # consumer cards have little shared memory


@dataclass
class Compiled:
    name: str
    ptx: str
    ttgir: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    replayable: bool

    def widest(self, access):
        """The bytes of the widest global "load" or "store"; 0 if there is none."""
        opcode = {"load": "ld", "store": "st"}[access]
        found = re.findall(rf"\b{opcode}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", self.ptx)
        widths = [int(count or 1) * int(bits) // 8 for count, bits in found]
        if access == "load":  # a pipelined loop loads by cp.async
            copies = re.findall(r"cp\.async\.c[ag]\S* \[[^]]*\], \[[^]]*\], (\w+)", self.ptx)
            widths += [int(size, 0) for size in copies]
        return max(widths, default=0)


def meta(*shape, dtype=torch.bfloat16, grad=True):
    """A tensor of any size with no memory."""
    return torch.empty(
        shape, dtype=dtype, device="meta", requires_grad=grad and dtype.is_floating_point
    )


def launches(operator, options, *inputs, arch=90):
    """The launches of forward and of backward for these meta tensors."""
    pytest.importorskip("triton")
    request = operator.request(options, torch.device("cpu"))._replace(gpu=(GPUS | SMALL_GPU)[arch])
    needs = [getattr(value, "requires_grad", False) for value in (*inputs, None)]
    recording = Recording(request, specs_of((*inputs, None)), any(needs))
    if not any(needs):
        return recording.plan.launches
    given = [
        spec and torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")
        for spec in (*recording.outputs, *recording.saved)
    ]
    return recording.plan.launches + recording.backward(specs_of(given), needs).launches


def compile_all(operator, options, *inputs, arch=90):
    """Each launch's kernel, checked to fit the GPU and to be one that C++ can launch."""
    kernels = []
    for launch in launches(operator, options, *inputs, arch=arch):
        function = launch.signature.kernel.fn
        named = launch.signature._replace(kernel=(function.__module__, function.__name__))
        kernel = in_compiling_process(_compile, named, arch)
        assert kernel.replayable and kernel.shared_bytes <= (GPUS | SMALL_GPU)[arch].shared_bytes
        assert launch.grid[0] < 2**31 and max(launch.grid[1:]) < 2**16
        kernels.append(kernel)
    return kernels


def assert_streams(kernel):
    """A kernel that moves the bulk of the data does so 16 bytes at a time, and spills nothing."""
    assert (kernel.widest("load"), kernel.spilled_bytes) == (16, 0), kernel.name


def _compile(signature, arch):
    import triton
    from triton.backends.compiler import GPUTarget

    module, name = signature.kernel
    signature = signature._replace(kernel=getattr(importlib.import_module(module), name))
    compiled = private_triton.compile_kernel(signature, GPUTarget("cuda", arch, 32))
    cubin = compiled.metadata_group[f"{name}.cubin"]
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin])
    registers, stack = map(int, re.search(rb"REG:(\d+) STACK:(\d+)", usage).groups())
    replayable = private_triton.takes_plain_launch(compiled, signature)
    text = compiled.asm["ptx"], compiled.asm["ttgir"]
    return Compiled(name, *text, registers, stack, compiled.metadata.shared, replayable)


@functools.cache
def _process():
    process = subprocess.Popen(
        [sys.executable, "-c", "from tests.kernels.gpu_compiler import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
    )
    atexit.register(process.communicate)
    return process


def in_compiling_process(function, *arguments):
    process = _process()
    pickle.dump((function, arguments), process.stdin)
    process.stdin.flush()
    result, error = pickle.load(process.stdout)
    assert error is None, error
    return result


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a compiler prints must stay out of the replies
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = function(*arguments), None
        except Exception:
            reply = None, traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()
