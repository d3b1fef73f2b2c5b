"""The simulator shows each fault that it claims to."""

import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from tests import simulator

pytestmark = pytest.mark.skipif(not simulator.active(), reason="tests the simulated GPU")


@triton.jit
def add_one(source, target, count, N: tl.constexpr, HINT: tl.constexpr = 1):
    at = tl.arange(0, N)
    tl.store(target + at, tl.load(tl.multiple_of(source + at, HINT), at < count) + 1, at < count)


@triton.jit
def reverse_through_memory(x, scratch, N: tl.constexpr, BARRIER: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(scratch + at, tl.load(x + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + at, tl.load(scratch + N - 1 - at))


def ones(count=1024):
    return torch.ones(count, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_inductors_kernels_agree_with_the_cpu(dtype):
    def function(x, w):
        y = torch.nn.functional.layer_norm(x, w.shape, w).tanh() + x.t().contiguous().t().erf()
        return (
            y.log_softmax(0).sum(1),
            (x.abs() + 1).pow(w).cumsum(1),
            x.argmax(1) % 7,
            (x * 3).floor().sin(),
        )

    x, w = torch.randn(67, 130, dtype=dtype), torch.rand(130, dtype=dtype)
    tolerance = 30 * torch.finfo(dtype).eps
    for got, wanted in zip(
        torch.compile(function)(x.cuda(), w.cuda()), function(x.double(), w.double()), strict=True
    ):
        torch.testing.assert_close(
            got.cpu().double(), wanted.double(), rtol=tolerance, atol=tolerance
        )


def test_the_host_cannot_read_device_memory():
    code = (
        "import ctypes, torch; x = torch.ones(1, device='cuda'); ctypes.string_at(x.data_ptr(), 4)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -11


def test_a_read_past_an_allocation_is_caught():
    x = ones(2**23)  # large enough to have an allocation of its own
    add_one[(1,)](x[-512:], ones(), 1024, 1024)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()


def test_a_misaligned_vector_is_caught():
    add_one[(1,)](ones(2048)[1:], ones(), 1024, 1024, 16)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()


def test_another_devices_memory_is_caught():
    add_one[(1,)](ones().to("cuda:1"), ones(), 1024, 1024)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_stream_wait_reads_old_values(waits):
    x, side = ones(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        add_one[(1,)](x, x, 1024, 1024)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert x.sum().item() == 1024 * (1 + waits)
    torch.cuda.synchronize()


@pytest.mark.parametrize("barrier", [True, False])
def test_a_missing_barrier_reads_old_values(barrier):
    x = torch.arange(1024.0, device="cuda")
    reverse_through_memory[(1,)](x, ones(), 1024, barrier)
    assert torch.equal(x.cpu(), torch.arange(1024.0).flip(0)) == barrier


def test_a_pinned_buffer_is_read_late():
    host, x = torch.zeros(4).pin_memory(), ones(4)
    x.copy_(host, non_blocking=True)
    host += 5
    assert x.tolist() == [5] * 4


def test_a_graph_does_nothing_until_it_is_replayed():
    x, graph = ones(), torch.cuda.CUDAGraph()
    add_one[(1,)](x, x, 1024, 1024)
    with torch.cuda.graph(graph):
        add_one[(1,)](x, x, 1024, 1024)
        y, noise = x * 2, torch.rand_like(x)
    assert x[0] == 2
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert (x[0], y[0]) == (4, 8) and not torch.equal(first, noise)


def test_a_wait_breaks_a_capture():
    code = "import torch\nx = torch.ones(1, device='cuda')\nwith torch.cuda.graph(torch.cuda.CUDAGraph()): x.item()"
    assert (
        "capturing"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
