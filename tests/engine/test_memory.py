"""The kernels stay inside their tensors, and their tables stay small."""

import gc
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity

import fusedopt
from fusedopt.engine.tables import Table
from tests.optim import harness as h
from tests.optim.conftest import running_on

SANITIZED = """
import torch, fusedopt
from fusedopt.runtime import build

build.load, fusedopt.runtime.cold_start.ended = lambda name: None, ["walk"]
build._LOOP_FLAGS = ("-O1", "-fsanitize=address")
params = [torch.randn(s).bfloat16() for s in [(1,), (0,), (3, 5471), (4097,), (64, 64)]]
options = dict(max_grad_norm=1.0, max_weight_norm=1.0, ema_decay=0.5, master_weights=True)
optimizer = fusedopt.AdamW(params, state_dtype=torch.int8, **options)
for offset in (0, 1):
    for param in params:
        param.grad = torch.ones(offset + param.numel()).bfloat16()[offset:].view_as(param)
    optimizer.step()
print("clean", flush=True)
optimizer._stepper.plan.devices[0].engine.memory.kept[0].rows[0, 0] = 4000  # a wrong size
optimizer.step()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
@pytest.mark.every_card
def test_ragged_and_unaligned_tensors_stay_in_bounds(name, own_allocations):
    options = {"max_weight_norm": 1.0, "ema_decay": 0.5, "master_weights": True}
    with running_on(name):
        params = h.parameters([(1,), (0,), (3, 5471), (4097,), (64, 64)], torch.bfloat16)
        optimizer = fusedopt.AdamW(params, state_dtype=torch.int8, max_grad_norm=1.0, **options)
        for offset in (0, 1):
            for param in params:
                param.grad = param.new_ones(offset + param.numel())[offset:].view_as(param)
            optimizer.step()
    assert all(param.isfinite().all() for param in params)


@pytest.mark.cpu_only
def test_address_sanitizer_finds_only_the_planted_fault_in_the_cpus_loops():
    libraries = [
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    result = subprocess.run(
        [sys.executable, "-c", SANITIZED],
        env=os.environ | environment | {"CUDA_VISIBLE_DEVICES": ""},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.stdout == "clean\n" and "heap-buffer-overflow" in result.stderr, result.stderr


@pytest.mark.parametrize("shapes", [[(256, 1024)], [(1,)] * 300], ids=["large", "many"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tables_are_under_half_a_percent_plus_256_bytes_a_tensor(shapes, dtype):
    with running_on("cuda"):
        params = h.parameters(shapes, dtype)
        optimizer = fusedopt.AdamW(params, max_grad_norm=1.0)
        h.train(optimizer, steps=[0])
    memory = optimizer._stepper.plan.devices[0].engine.memory
    tables = [table for table in memory.kept if isinstance(table, Table)]
    used = sum(t.rows.nbytes + t.owners.nbytes for t in tables) + tables[-1].scalars.nbytes
    used += memory.device_arguments.nbytes + 8 * tables[0].chunks  # the norm's partial sums
    assert used < 0.005 * sum(param.nbytes for param in params) + 256 * len(params)


@pytest.mark.parametrize("backend_name", ["torch", "cuda"])
def test_10_000_steps_with_changing_shapes_and_addresses_leak_nothing(backend_name):
    def run(steps):
        for step in steps:
            if step % 20 == 0:
                optimizer.state.clear()
                param.data = param.new_ones(1 + step % 1019)
            param.grad = torch.ones_like(param)
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4,096 names that C code has looked up
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated()

    with running_on(backend_name):
        (param,) = h.parameters([(1,)])
        optimizer = fusedopt.Adam([param], max_grad_norm=1.0)
        run(range(200))
        tracemalloc.start()
        try:
            before, after = run(range(200)), run(range(10_000, 0, -1))
        finally:
            tracemalloc.stop()
    assert after[0] - before[0] < 50_000 and after[1] <= before[1]  # 5 bytes a step


@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
def test_projection_makes_no_copy_of_a_large_weight(options):
    with running_on("cpp"):
        (weight,) = params = h.parameters([(1500, 1000)], torch.bfloat16)
        optimizer = fusedopt.SGD(params, max_weight_norm=2.0, **options)
        h.train(optimizer, steps=[0])
        with torch.profiler.profile(
            activities=[ProfilerActivity.CPU], profile_memory=True
        ) as trace:
            optimizer.step()
    assert all(event.self_cpu_memory_usage < weight.nbytes / 2 for event in trace.events())
    assert (weight.float().norm(dim=1) - 2).abs().max() < 2 * torch.finfo(weight.dtype).eps


def test_the_cpu_code_converts_every_fp16_number_as_torch_does():
    """Each fp16 weight, moved a quarter, a half and three quarters of the way to the next."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    gap = (every.view(torch.int16) + 1).view(torch.float16).float() - every.float()
    for share in (0, 0.25, 0.5, 0.75):
        weight = every.clone()
        weight.grad_dtype = torch.float32
        weight.grad = -gap.nan_to_num(0, 32, -32) * share
        with fusedopt.use_backend("cpp"):
            fusedopt.SGD([weight], lr=1.0, rounding="nearest").step()
        h.assert_identical(weight, (every.float() - weight.grad).half())
