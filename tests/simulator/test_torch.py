"""torch works on the simulated GPU as it does on a real one."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from tests import simulator

pytestmark = pytest.mark.skipif(not simulator.active(), reason="the simulated GPU is not in use")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_inductors_kernels_agree_with_the_cpu(dtype):
    """They use many instructions, and were not written with the simulator in mind."""

    def function(x, weight):
        y = F.layer_norm(x, weight.shape, weight).tanh() + x.erf()
        powers = (x.abs() + 1).pow(weight).cumsum(1)
        return y.log_softmax(1), powers, x.argmax(1) % 7, (x * 4).floor().sin()

    x, weight = torch.randn(67, 130, dtype=dtype), torch.rand(130, dtype=dtype)
    tolerance = 30 * torch.finfo(dtype).eps
    results = torch.compile(function, dynamic=False)(x.cuda(), weight.cuda())
    for got, wanted in zip(results, function(x.double(), weight.double()), strict=True):
        torch.testing.assert_close(
            got.cpu().double(), wanted.double(), rtol=tolerance, atol=tolerance
        )


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(()).add_(torch.ones((), device="cuda"))


def test_an_out_argument_does_not_grow_into_its_neighbour(recwarn):
    small, neighbour = torch.zeros(1, device="cuda"), torch.zeros(100, device="cuda")
    with pytest.raises(RuntimeError, match="not resizable"):
        torch.neg(torch.ones(1000, device="cuda"), out=small)
    assert not neighbour.any()


@pytest.mark.parametrize("second", ["cuda", "cpu"])
def test_an_operator_on_a_list_bumps_each_version_once(second):
    tensors = [torch.ones(3, device="cuda"), torch.ones(3, device=second)]
    before = [tensor._version for tensor in tensors]
    torch._foreach_mul_(tensors, 2)
    assert [tensor._version - 1 for tensor in tensors] == before
    assert all(tensor.tolist() == [2] * 3 for tensor in tensors)


def test_random_numbers_follow_the_gpus_generator_alone():
    before, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(9, device="cuda"), torch.rand(9, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(9, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.cpu, torch.Tensor.nonzero])
def test_torchs_debug_mode_sees_a_wait(wait, recwarn):
    x = torch.ones(1, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.SparseAdam])
def test_sparse_gradients_train_as_on_the_cpu(cls):
    def trained(device):
        table = torch.ones(5, 3, device=device, requires_grad=True)
        F.embedding(torch.tensor([1, 3, 1], device=device), table, sparse=True).sum().backward()
        cls([table], lr=0.1).step()
        return table.cpu(), table.grad.to_dense().to_sparse(1).cpu()

    torch.testing.assert_close(trained("cuda"), trained("cpu"))


def test_the_profiler_sees_the_hosts_operators():
    x = torch.ones(4, device="cuda")
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        x.exp()
    assert [event.name for event in trace.events()].count("aten::exp") == 1
