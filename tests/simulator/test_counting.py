"""Launches, bytes and waits are counted exactly."""

import pytest
import torch

from tests import simulator
from tests.simulator.counting import Launch, count, large_kernels_skipped

pytestmark = pytest.mark.skipif(not simulator.active(), reason="the simulated GPU is not in use")
triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit(do_not_specialize=["stride"])
def gather_kernel(source, target, stride):
    at = tl.arange(0, 256)
    tl.store(target + 256 * tl.program_id(0) + at, tl.load(source + at * stride))


def gather(source, target, stride):
    gather_kernel[(len(target) // 256,)](source, target, stride, enable_fp_fusion=False)


def floats(*shape):
    return torch.ones(shape, device="cuda")


@pytest.mark.parametrize(("stride", "read"), [(0, 32), (1, 1024), (2, 2048), (16, 256 * 32)])
def test_a_kernel_moves_its_distinct_sectors(stride, read):
    source, target = floats(4096), floats(3 * 256)  # three blocks read the same
    counts = count(lambda: gather(source, target, stride))
    assert counts.launches == [Launch("gather_kernel", read + target.nbytes, ours=True)]
    assert counts.waits == 0


def test_a_sector_that_is_read_and_written_counts_twice():
    x = floats(256)
    assert count(lambda: gather(x, x, 1)).bytes == 2 * x.nbytes


@pytest.mark.parametrize(
    ("operate", "passes"),
    [
        (lambda x, y: x + y, 3),
        (lambda x, y: x * x, 2),
        (lambda x, y: x.add_(y), 3),
        (lambda x, y: x.copy_(y), 2),
        (lambda x, y: x.zero_(), 1),
        (lambda x, y: torch.neg(x, out=y), 2),
        (lambda x, y: x + y[0].expand(8, 64), 2 + 1 / 8),
        (lambda x, y: torch._foreach_mul_([x, y], 2), 4),
    ],
)
def test_an_operator_moves_its_operands_once(operate, passes):
    x, y = floats(8, 64), floats(8, 64)
    (launch,) = count(lambda: operate(x, y)).launches
    assert launch.bytes == passes * x.nbytes and not launch.ours


def test_a_wait_is_counted_and_a_query_is_not():
    x, event = floats(1), torch.cuda.Event()
    event.record()
    calls = x.item, torch.cuda.synchronize, event.synchronize, event.query
    assert [count(call).waits for call in calls] == [1, 1, 1, 0]


def test_a_replay_counts_as_the_calls_that_it_holds():
    x, graph = floats(256), torch.cuda.CUDAGraph()

    def work():
        gather(x, x.neg(), 1)

    eager = count(work)
    with torch.cuda.graph(graph):
        work()
    assert count(graph.replay) == eager and len(eager.launches) == 2


@pytest.mark.parametrize(("blocks", "left"), [(2, 1), (3, 2)])
def test_a_warm_up_skips_large_kernels_alone(blocks, left):
    target = floats(256 * blocks) * 2
    with large_kernels_skipped(most_blocks=2):
        gather(floats(256), target, 1)
    assert target.eq(left).all()
