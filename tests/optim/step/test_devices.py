"""Where the device is not the host, a step mixes no devices and waits for none."""

import contextlib
import ctypes
import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fusedopt
from fusedopt.engine import dispatch, totals
from fusedopt.engine.backends.eager import backend as eager_backend
from fusedopt.engine.backends.eager import scalars
from fusedopt.optim.step import plan, routing
from fusedopt.runtime import cuda_driver
from tests.optim import harness as h

pytestmark = pytest.mark.gpu
EVERYTHING = {"max_grad_norm": 1.0, "ema_decay": 0.5, "max_weight_norm": 1.0, "fused": True}
EVERYTHING |= {"master_weights": True, "state_dtype": torch.int8}


@contextlib.contextmanager
def waits_are_errors():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class NoFloat64(TorchDispatchMode):
    """As on Apple's GPU."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        tensors = filter(torch.is_tensor, tree_leaves(result))
        assert not any(t.is_cuda and t.dtype == torch.float64 for t in tensors), op
        return result


def first_and_resumed_steps(name, options):
    last = torch.cuda.device_count() - 1
    places = (0, torch.bfloat16), (last, torch.float32), (0, torch.float16)
    params = [torch.zeros(64, 64, device=index, dtype=dtype) for index, dtype in places]
    with waits_are_errors():
        optimizer = h.ours(name, params, **options)
        if options:
            optimizer.param_groups[0]["lr"] = optimizer.grad_scale = torch.ones((), device=0)
            optimizer.found_inf = torch.zeros((), device=0)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step(), optimizer.step()
        for state in optimizer.state.values():
            if "step" in state:
                state["step"] = torch.tensor(2.0)  # where torch's checkpoints leave it
        optimizer.step()
    assert all((param < 0).all() for param in params)


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "AdamW"])
@pytest.mark.parametrize("backend_name", ["cuda", "torch"])
def test_neither_the_first_step_nor_a_resumed_one_waits(backend_name, name, options):
    with fusedopt.use_backend(backend_name):
        first_and_resumed_steps(name, options)


@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("name", ["Momentum", "Adagrad", "AdamW"])
def test_a_device_needs_no_float64(name, options, monkeypatch):
    for module in (dispatch, totals, eager_backend, scalars, plan, routing):
        monkeypatch.setattr(module, "scalar_dtype", lambda _: torch.float32)
    with fusedopt.use_backend("torch"), NoFloat64():
        first_and_resumed_steps(name, options)


def test_a_launch_leaves_a_new_thread_on_its_own_device():
    """torch reads a thread's current device from its current context."""
    weight = torch.zeros(3, device=torch.cuda.device_count() - 1)
    weight.grad, optimizer = torch.ones_like(weight), fusedopt.SGD([weight], lr=1.0)
    optimizer.step()
    context = ctypes.c_void_p()

    def step():
        optimizer.step()
        cuda_driver.library().cuCtxGetCurrent(ctypes.byref(context))

    thread = threading.Thread(target=step)
    thread.start(), thread.join()
    assert context.value in (None, cuda_driver.primary_context(0)) and weight.tolist() == [-2] * 3
