"""Compiles an operator's kernels for any card, at sizes that are too large to run here."""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import pytest
import torch

from fusedopt.runtime import backend
from fusedopt.runtime.compat import triton_compiler
from fusedopt.runtime.replay.plan import Gpu
from fusedopt.runtime.replay.record import Recording, specs_of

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
    needs = [getattr(value, "requires_grad", False) for value in (*inputs, None)]
    request = operator.request(options, torch.device("cpu"), needs)
    request = request._replace(gpu=(GPUS | SMALL_GPU)[arch])
    recording = Recording(request, specs_of((*inputs, None)))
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
        kernel = _compile(launch.signature, arch)
        assert kernel.shared_bytes <= (GPUS | SMALL_GPU)[arch].shared_bytes
        assert launch.grid[0] < 2**31 and max(launch.grid[1:]) < 2**16
        kernels.append(kernel)
    return kernels


def assert_streams(kernel):
    """A kernel that moves the bulk of the data does so 16 bytes at a time, and spills nothing."""
    assert (kernel.widest("load"), kernel.spilled_bytes) == (16, 0), kernel.name


def target(arch):
    """What Triton compiles for."""
    compiler = pytest.importorskip("triton.backends.compiler")
    if backend.interpreting():
        pytest.skip("nothing compiles in Triton's interpreter")
    return compiler.GPUTarget("cuda", arch, 32)


def registers_and_stack(cubin, kernel):
    """What each thread of a kernel uses. The stack holds the registers that spilled."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin), file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-fun", kernel, file.name]
        usage = subprocess.check_output(command, text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def _compile(signature, arch):
    compiled = triton_compiler.compile_kernel(signature, target(arch))
    binary = triton_compiler.plain_binary(compiled, signature)
    text = compiled.asm["ptx"], compiled.asm["ttgir"]
    usage = registers_and_stack(binary.cubin, binary.name)
    return Compiled(binary.name, *text, *usage, binary.shared_bytes)
