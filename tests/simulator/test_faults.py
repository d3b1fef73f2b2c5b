"""The simulator shows each fault that it claims to."""

import ctypes
import os

import pytest
import torch

from tests import simulator

pytestmark = pytest.mark.skipif(not simulator.active(), reason="the simulated GPU is not in use")
triton = pytest.importorskip("triton")
tl = triton.language
WIDTH = 1024


@triton.jit
def add_one_kernel(source, target, WIDTH: tl.constexpr, ALIGNMENT: tl.constexpr):
    at = tl.arange(0, WIDTH)
    tl.store(target + at, tl.load(tl.multiple_of(source + at, ALIGNMENT)) + 1)


@triton.jit
def reverse_through_memory(x, scratch, WIDTH: tl.constexpr, BARRIER: tl.constexpr):
    at = tl.arange(0, WIDTH)
    tl.store(scratch + at, tl.load(x + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(x + at, tl.load(scratch + WIDTH - 1 - at))


def add_one(source, target, alignment=1, grid=(1,)):
    add_one_kernel[grid](source, target, WIDTH, alignment, enable_fp_fusion=False)


def ones(count=WIDTH):
    return torch.ones(count, device="cuda")


def assert_faults(capfd, reason):
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.cuda.synchronize()
    message = capfd.readouterr().err
    assert reason in message and "test_faults.py:" in message


def test_the_host_cannot_read_device_memory():
    x, write = ones(), ctypes.CDLL(None).write
    reader, writer = os.pipe()  # the system refuses where the process itself would crash
    assert write(writer, ctypes.c_void_p(x.data_ptr()), 4) == -1
    assert write(writer, b"host", 4) == 4
    os.close(reader)
    os.close(writer)


def test_new_memory_reads_as_nan(own_allocations):
    assert torch.empty(100, device="cuda").isnan().all()


def test_a_read_past_an_allocation_is_caught(own_allocations, capfd):
    add_one(ones(WIDTH - 4), ones())
    assert_faults(capfd, "illegal address")


def test_a_misaligned_vector_is_caught(capfd):
    add_one(ones(2 * WIDTH)[1:], ones(), alignment=16)
    assert_faults(capfd, "misaligned address")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
def test_another_devices_memory_is_caught(capfd):
    add_one(ones().to("cuda:1"), ones())
    assert_faults(capfd, "another device's memory")


def test_a_grid_out_of_range_is_refused():
    with pytest.raises(RuntimeError, match="invalid argument"):
        add_one(ones(), ones(), grid=(1, 65536))


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_stream_wait_reads_old_values(waits):
    x, side = ones(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        add_one(x, x)
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    assert x.sum().item() == WIDTH * (1 + waits)


@pytest.mark.parametrize("barrier", [True, False])
def test_a_missing_barrier_reads_old_values(barrier):
    x = torch.arange(WIDTH, device="cuda").float()
    wanted = x.flip(0)
    reverse_through_memory[(1,)](x, ones(), WIDTH, barrier, enable_fp_fusion=False)
    assert torch.equal(x, wanted) == barrier


def test_a_pinned_buffer_is_read_late():
    host, x = torch.zeros(4).pin_memory(), ones(4)
    x.copy_(host, non_blocking=True)
    host += 5
    assert x.tolist() == [5] * 4


def test_a_graph_does_nothing_until_it_is_replayed():
    x, count, graph = ones(), ones(1), torch.cuda.CUDAGraph()
    add_one(x, x)
    with torch.cuda.graph(graph):
        add_one(x, x)
        count += 1
        y, noise = x * 2, torch.rand_like(x)
    assert (x[0], count) == (2, 1)
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert (x[0], count, y[0]) == (4, 3, 8) and not torch.equal(first, noise)


def test_a_wait_breaks_a_capture():
    """Through the runtime itself, since torch does not recover from a failed capture."""
    runtime, stream = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(torch.cuda.Stream().cuda_stream)
    unsupported, invalidated = 900, 901
    assert runtime.cudaStreamBeginCapture(stream, 0) == 0
    assert runtime.cudaStreamSynchronize(stream) == unsupported
    assert runtime.cudaStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())) == invalidated
    assert runtime.cudaGetLastError() == invalidated
