"""Both GPU back ends compile for real GPUs, with 16-byte accesses and no spills."""

import re
from unittest import mock

import pytest
import torch

import fusedopt
from fusedopt.engine.backends import cuda as cuda_backend
from fusedopt.engine.backends.triton import backend as triton_backend
from fusedopt.optim.lamb import Lamb
from fusedopt.optim.step import pipeline, routing
from fusedopt.runtime import cuda_driver
from tests.gpu_compiler import registers_and_stack, target
from tests.optim.harness import EIGHT

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

F32, BF16 = torch.float32, torch.bfloat16
EVERYTHING = {"max_grad_norm": 1.0, "ema_decay": 0.9, "l1_decay": 0.1, "max_weight_norm": 1.0}
VARIANTS = {
    **{name: (getattr(fusedopt, name), F32, {}) for name in EIGHT},
    "Lamb": (Lamb, F32, {}),
    "fp64": (fusedopt.AdamW, torch.float64, {}),
    "bf16": (fusedopt.AdamW, BF16, {}),
    "bf16 nearest": (fusedopt.AdamW, BF16, {"rounding": "nearest"}),
    "bf16 master": (fusedopt.AdamW, BF16, {"master_weights": True}),
    "fp16 master": (fusedopt.AdamW, torch.float16, {"master_weights": True}),
    "int8": (fusedopt.AdamW, BF16, {"state_dtype": torch.int8}),
    "int8 momentum": (fusedopt.Momentum, BF16, {"state_dtype": torch.int8}),
    "everything": (fusedopt.Adam, BF16, {"amsgrad": True, "master_weights": True, **EVERYTHING}),
}
CASES = [(name, 90) for name in VARIANTS]
CASES += [(name, arch) for name in ("AdamW", "int8", "everything") for arch in (80, 100)]


def programs(variant):
    cls, dtype, options = VARIANTS[variant]
    param = torch.zeros(64, 64, dtype=dtype, requires_grad=True)
    optimizer = cls([param], **options)
    scaling = pipeline.GradientScaling(*[variant == "everything"] * 3)
    recipe = routing.recipe(optimizer, optimizer.param_groups[0], param, scaling)
    found = [each for each in pipeline.passes(recipe).programs if not each.over_units]
    return found + [pipeline.clip_program(recipe.rule, torch.float64)] * scaling.clips


def vector_accesses(ptx, opcode):
    found = re.findall(rf"\b{opcode}(?:\.global)?(?:\.nc)?\.v(\d)\.[a-z](\d+)\s", ptx)
    return sum(int(count) * int(bits) == 128 for count, bits in found)


def from_nvrtc(source, kernel, arch):
    ptx, cubin = (cuda_driver.compile_cuda(source, arch, output) for output in ("PTX", "CUBIN"))
    return ptx.decode(), *registers_and_stack(cubin, kernel)


def from_triton(kernel, arch, types, **constants):
    import triton
    from triton.compiler import ASTSource

    gpu = target(arch)
    signature = dict(
        zip(kernel.arg_names, [*types.split(), *["constexpr"] * len(constants)], strict=True)
    )
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, gpu, triton_backend.OPTIONS)
    return compiled.asm["ptx"], *registers_and_stack(compiled.asm["cubin"], kernel.__name__)


def compile_update(backend, variant, arch):
    results = []
    for program in programs(variant):
        if backend == "cuda":
            results.append(from_nvrtc(cuda_backend.update_source(program), "update", arch))
            continue
        module = triton_backend.kernels(program)
        from_triton(module.prepare, arch, "*i64 *i64 *i64 *i64 i32")
        if program.columns:
            results.append(from_triton(module.update, arch, "*i64 *i32 *i64 i64"))
    return results


def compile_square_sums(backend, dtype):
    if backend == "cuda":
        return from_nvrtc(cuda_backend.square_sums_source(dtype), "square_sums", 90)
    from fusedopt.engine.backends.triton.kernels import square_sums, tl

    element = getattr(tl, str(dtype).removeprefix("torch."))
    return from_triton(square_sums, 90, "*i64 *i32 *i64 *fp64 *fp64 i32", dtype=element)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize(("variant", "arch"), CASES)
def test_updates_stream_every_column(backend, variant, arch):
    compiled = compile_update(backend, variant, arch)
    for program, (ptx, registers, spilled) in zip(programs(variant), compiled, strict=False):
        narrowest = 1 if backend == "cuda" else 2  # Triton's threads take 8 bytes of 8-bit codes
        wide = [c for c in program.columns if c.per == "element" and c.dtype.itemsize >= narrowest]
        assert vector_accesses(ptx, "ld") >= len([c for c in wide if c in program.loads])
        assert vector_accesses(ptx, "st") >= len([c for c in wide if c in program.stores])
        assert spilled == 0 and registers <= 128


@pytest.mark.parametrize("backend", ["cuda", "triton"])
@pytest.mark.parametrize("dtype", [torch.float64, F32, BF16, torch.float16], ids=str)
def test_the_norm_streams(backend, dtype):
    ptx, _, spilled = compile_square_sums(backend, dtype)
    assert vector_accesses(ptx, "ld") >= 8 and spilled == 0


def test_tritons_debug_mode_lets_the_noise_wrap():
    (program,) = programs("bf16")
    with mock.patch.dict(triton_backend.OPTIONS, debug=True):
        ptx, *_ = from_triton(triton_backend.kernels(program).update, 90, "*i64 *i32 *i64 i64")
    assert "assertfail" not in ptx


def test_the_upload_reads_its_argument_in_place():
    ptx, _, stack = from_nvrtc(cuda_backend.upload_source(), "upload", 80)
    assert stack == 0 and int(re.search(r"upload_param_2\[(\d+)\]", ptx)[1]) + 16 <= 4096
