"""Kernels are launched from C++, or else by Triton's public launcher, or else left to torch."""

import functools
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from fusedopt.nn import functional as fused
from fusedopt.nn.row_norm import api
from fusedopt.nn.row_norm import operator as row_norm
from fusedopt.runtime import build, cache, cuda_driver, fallback
from fusedopt.runtime.compat import triton_compiler
from fusedopt.runtime.replay import binaries, execute, plan, python_plans
from fusedopt.runtime.replay.record import Recording, specs_of
from tests.nn.oracle import assert_matches, randn

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")
GPU = torch.device("cuda", 0)


def norm(x):
    return fused.layer_norm(x, x.shape[-1:], activation="silu")


def torch_norm(x):
    return F.silu(F.layer_norm(x, x.shape[-1:]))


def norm_plan(rows=6):
    x, weight = torch.zeros(rows, 768), torch.zeros(768)
    formula = api.norm_formula(None, None, 0.1, True, True, False)
    options = row_norm.RowNormOptions(formula, (768,), True, 1e-5)
    values = x, x, weight, None, torch.zeros(1, dtype=torch.int64)
    return Recording(row_norm.ADD_NORM.request(options, GPU), specs_of(values)).plan


@pytest.fixture
def first_use(monkeypatch):
    """As in a new process, nothing has been loaded, recorded or warned about."""
    monkeypatch.setattr(execute, "replayer", functools.cache(execute.replayer.__wrapped__))
    keywords_for = cache.once(binaries.keywords_for.__wrapped__.__wrapped__)
    monkeypatch.setattr(python_plans, "keywords_for", keywords_for)
    monkeypatch.setattr(binaries, "HANDLES", {})
    monkeypatch.setattr(row_norm.NORM, "calls", {})
    monkeypatch.setattr(fallback, "REASONS", {})


def test_a_plan_compiles_what_tritons_own_launcher_would():
    signature = norm_plan().launches[0].signature
    examples = binaries._examples(signature, GPU)
    theirs = signature.kernel.warmup(*examples, grid=(1,), **binaries.keywords_for(signature, GPU))
    assert triton_compiler.compile_kernel(signature).asm["ttgir"] == theirs.asm["ttgir"]


@pytest.mark.parametrize(
    ("facts", "dropped", "complaint"),
    [
        ({}, 1, "other parameters"),
        ({"global_scratch_size": 128}, 0, "global_scratch_size"),
        ({"num_ctas": 2}, 0, "no plain CUDA kernel"),
        ({"target": SimpleNamespace(backend="hip")}, 0, "no plain CUDA kernel"),
    ],
)
def test_only_a_plain_kernel_with_the_expected_parameters_is_replayed(facts, dropped, complaint):
    signature = norm_plan().launches[0].signature
    real = triton_compiler.compile_kernel(signature)
    changed = SimpleNamespace(metadata=real.metadata._replace(**facts), asm=real.asm)
    with pytest.raises(ValueError, match=complaint):
        triton_compiler.plain_binary(changed, signature._replace(kinds=signature.kinds[dropped:]))


def test_the_example_of_a_kind_has_that_kind():
    numbers = [0, 1, -1, 2, 3, 4, 8, 16, 24, 32, -100, 2**31 - 16, 2**31, -(2**31), 2**40 + 1]
    dtypes = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8
    specs = [plan.Spec(0, (), (), dtype, aligned) for dtype in dtypes for aligned in (True, False)]
    for value in [*numbers, *specs, None, 1.0, plan.Scalar(0)]:
        kind = plan._kind(value, False)
        example = binaries._example(kind, GPU)
        example = specs_of([example])[0] if torch.is_tensor(example) else example
        assert plan._kind(example, False) == kind


def test_no_row_count_needs_a_kernel_of_its_own():
    assert len({norm_plan(rows).launches[0].signature for rows in (1, 2, 16, 17, 4096)}) == 1


def test_threads_that_first_use_a_kernel_together_compile_it_once(first_use):
    inputs = [torch.randn(rows, 16, device=GPU) for rows in range(2, 6)]
    spy = mock.patch.object(triton_compiler, "compile_kernel", wraps=triton_compiler.compile_kernel)
    with spy as compile_kernel, ThreadPoolExecutor(4) as threads:
        first = list(threads.map(norm, inputs))
    assert compile_kernel.call_count == 1
    for results in (first, list(map(norm, inputs))):
        torch.testing.assert_close(results, list(map(torch_norm, inputs)))


@pytest.mark.parametrize("trains", [True, False])
def test_a_first_step_does_not_wait_for_the_cpp_build(first_use, monkeypatch, trains):
    build.host_module("replay")
    building, x = Future(), randn(3, 16, device=GPU)
    monkeypatch.setattr(build, "started", lambda name: building)
    monkeypatch.setattr(execute, "first_step", execute.FirstStep())
    monkeypatch.setattr(execute.cold_start, "ended", set())
    with mock.patch.object(python_plans, "keywords_for", pytest.fail):  # no kernel compiles twice
        early = [norm(x), norm(x)]
        assert "PythonNode" in early[1].grad_fn.name()
        if trains:
            torch.autograd.grad(early[0], x, x, retain_graph=True)
        else:
            building.set_result(None)
        norm(x)
        late = norm(x)
    assert "Replay" in late.grad_fn.name()
    grads = [torch.autograd.grad(y, x, x)[0] for y in (*early, late)]
    assert torch.equal(early[0], late) and all(torch.equal(grad, grads[-1]) for grad in grads)


def test_a_launch_on_another_gpu_leaves_the_current_one_current():
    assert_matches(norm, torch_norm, randn(3, 16, device=torch.cuda.device_count() - 1))
    assert torch.cuda.current_device() == 0


def test_a_failed_launch_raises():
    recorded = norm_plan()
    recorded.launches[0].grid = 1, 2**16, 1
    x, seed = torch.zeros(6, 768, device=GPU), torch.zeros(1, dtype=torch.int64, device=GPU)
    with pytest.raises(RuntimeError, match="cuLaunchKernel failed with CUDA error 1"):
        execute.executable(recorded, GPU).run((x, x, x[0], None, seed))


def test_replay_needs_neither_nvrtc_nor_cuda_bindings(first_use, monkeypatch):
    for name in ("nvrtc", "driver"):
        monkeypatch.setitem(sys.modules, f"cuda.bindings.{name}", None)
    assert "NVRTC" in cuda_driver.why_unusable()
    assert "Replay" in norm(randn(3, 16, device=GPU)).grad_fn.name()


@pytest.mark.parametrize(
    ("owner", "name"),
    [(triton.compiler, "ASTSource"), (triton_compiler, "SCRATCH_POINTERS"), (execute, "ctypes")],
    ids=["a private class", "the parameters", "torch's stream"],
)
def test_a_changed_private_interface_costs_only_speed(first_use, owner, name):
    x = randn(3, 16, device=GPU)
    with mock.patch.object(execute, "replayer", lambda: None):
        assert_matches(norm, torch_norm, x)  # Triton's own launcher has now found its classes
    row_norm.NORM.calls.clear()
    with mock.patch.object(owner, name, None), pytest.warns(match="C.. launcher") as warnings:
        assert_matches(norm, torch_norm, x)
        assert "PythonNode" in norm(x).grad_fn.name()
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("broken", "node"), [("normalize", "SiluBackward"), ("input_grad", "Replay")]
)
def test_a_kernel_that_triton_cannot_build_is_left_to_torch(first_use, broken, node):
    from fusedopt.nn.row_norm.kernels import backward, forward

    kernels = forward if broken == "normalize" else backward

    @triton.jit
    def other_parameters(pointer):
        pass

    x = randn(3, 16, device=GPU)
    with mock.patch.object(kernels, broken, other_parameters), pytest.warns() as warnings:
        assert_matches(norm, torch_norm, x)
        assert node in norm(x).grad_fn.name()
        with FlopCounterMode(display=False):  # a dispatch mode sees the `torch.library` operators
            assert_matches(norm, torch_norm, x)
    assert "row_norm kernels" in str(warnings[-1].message)


@pytest.mark.parametrize("binary_only", [False, True])
def test_a_program_starts_and_ends_in_silence(binary_only, tmp_path, monkeypatch):
    """With no PTX to check the parameters against, there is one warning."""
    script = """
import sys, torch, fusedopt
x = torch.randn(3, 16, device="cuda", requires_grad=True)
fusedopt.nn.functional.layer_norm(x, (16,), activation="silu").sum().backward()
assert x.grad.isfinite().all()
sys.setswitchinterval(10)  # so that autograd's thread is still at work as the program ends
torch.autograd.grad(x.sin(), x, x)
"""
    if binary_only:
        monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", "1")
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    lines = [line for line in result.stderr.splitlines() if not line.startswith("fusedopt is ")]
    assert len(lines) == 2 * binary_only, result.stderr
    assert ("TRITON_STORE_BINARY_ONLY" in result.stderr) == binary_only
