"""Where the device is not the host, a step mixes no devices and waits for none."""

import threading

import pytest
import torch

import fusedopt
from fusedopt.runtime import driver
from tests import cuda_shim
from tests.optim import fake_gpu
from tests.optim import harness as h

EVERYTHING = {"max_grad_norm": 1.0, "ema_decay": 0.5, "max_weight_norm": 1.0, "fused": True}
EVERYTHING |= {"master_weights": True, "state_dtype": torch.int8}
PLACES = ("cuda:0", torch.bfloat16), ("cuda:1", torch.float32), ("cuda:0", torch.float16)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="test_gpu.py uses the real one")
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="fake GPUs need a CUDA build")
@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "AdamW"])
@pytest.mark.parametrize(
    ("backend", "widest"),
    [("cuda", torch.float64), ("torch", torch.float64), ("torch", torch.float32)],
    ids=str,
)
def test_neither_the_first_step_nor_a_resumed_one_waits(backend, widest, name, options):
    with fake_gpu.installed(widest) as waits, fusedopt.use_backend(backend):
        params = [torch.zeros(64, 64, device=device, dtype=dtype) for device, dtype in PLACES]
        optimizer = h.ours(name, params, **options)
        if options:
            one = torch.ones((), device=params[0].device)
            optimizer.param_groups[0]["lr"] = optimizer.grad_scale = optimizer.found_inf = one
        for param in params:
            param.grad = torch.zeros_like(param)
        optimizer.step(), optimizer.step()
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = torch.tensor(2.0)  # where a checkpoint leaves it
        optimizer.step()
    assert len(optimizer.state) == 3 and waits == []


def test_a_launch_leaves_a_new_thread_on_its_own_device():
    """torch reads a thread's current device from its current context."""
    contexts = []

    def step():
        optimizer.step()
        contexts.append(driver.library().thread.context)

    weight = torch.zeros(3)
    weight.grad, optimizer = torch.ones(3), fusedopt.SGD([weight], lr=1.0)
    with cuda_shim.installed(), fusedopt.use_backend("cuda"):
        thread = threading.Thread(target=step)
        thread.start(), thread.join()
        step()
    assert contexts == [None, cuda_shim.CONTEXT] and weight.tolist() == [-2] * 3
