"""What only a GPU can show."""

import pytest
import torch

import fusedopt
from tests.optim import harness as h

pytestmark = pytest.mark.gpu
EVERYTHING = {"max_grad_norm": 1.0, "ema_decay": 0.9, "max_weight_norm": 5.0, "fused": True}


@pytest.mark.parametrize("name", h.EIGHT)
def test_no_step_waits_for_the_gpu(gpu_backend, name):
    lr = torch.tensor(0.01, device=h.DEVICE)
    optimizer = h.ours(name, h.parameters(h.CODED_SHAPES), lr=lr, **EVERYTHING)
    optimizer.grad_scale, optimizer.found_inf = lr * 100, lr * 0
    h.give_gradients(0, optimizer)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step(), optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[h.held(optimizer)[0]]["step"] == 2


def test_the_host_can_run_far_ahead_on_a_side_stream(kernels):
    both = [h.ours("AdamW", h.parameters(), max_grad_norm=1.0) for _ in range(2)]
    h.train(*both)
    grads = [[torch.randn_like(param) for param in h.held(both[0])] for _ in range(40)]
    torch.cuda.synchronize()
    for optimizer, waits in zip(both, (True, False), strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(300_000_000 * (not waits))
            for number, step_grads in enumerate(grads):
                optimizer.param_groups[0]["lr"] = 0.1 / (1 + number)
                for param, grad in zip(h.held(optimizer), step_grads, strict=True):
                    param.grad = grad
                optimizer.step()
                if waits:
                    torch.cuda.synchronize()
    torch.cuda.synchronize()
    h.assert_identical(*map(h.snapshot, both))


def test_every_device_and_the_cpu_share_one_group_and_one_norm(kernels):
    devices = ["cpu", *range(torch.cuda.device_count())]
    params = [torch.nn.Parameter(torch.randn(3000).to(device)) for device in devices]
    optimizer = h.ours("AdamW", params, max_grad_norm=1.0)
    reference = h.theirs("AdamW", h.copies(params, torch.float64))
    for seed in range(3):
        h.give_gradients(seed, optimizer, reference)
        torch.nn.utils.clip_grad_norm_(h.held(reference), 1.0)
        optimizer.step(), reference.step()
    h.assert_follows(optimizer, reference)


@pytest.mark.real_gpu("the simulator would take many minutes")
def test_a_tensor_past_2_to_the_31_elements(kernels):
    size = 2**31 + 4099
    if torch.cuda.mem_get_info()[0] < 8 * size:
        pytest.skip("needs 17 GB of GPU memory")
    weight = torch.zeros(size, dtype=torch.bfloat16, device=h.DEVICE)
    weight.grad = torch.ones_like(weight)
    weight.grad[-1] = 2
    optimizer = fusedopt.SGD([weight], lr=0.5, max_grad_norm=1e9)
    optimizer.step()
    assert weight[-1] == -1 and weight[:-1].aminmax() == (-0.5, -0.5)
    assert optimizer.grad_norm.item() == pytest.approx((size + 3) ** 0.5)


def test_a_step_needs_no_large_temporary(kernels):
    optimizer = fusedopt.AdamW(h.parameters([(1024, 2048)]), **EVERYTHING)
    h.train(optimizer, steps=[0])
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
