"""Tensors that claim to be on a GPU and hold nothing, for machines that have none.

torch then refuses operands on different devices, and whatever would wait for the GPU is recorded.
CPU tensors stay real, and no kernel runs.
"""

import contextlib
import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fusedopt.engine import device, torch_scalars
from fusedopt.optim import plan, routing
from fusedopt.runtime import backend, driver, native, private
from tests import cuda_shim

aten = torch.ops.aten


class Watch(TorchDispatchMode):
    def __init__(self, widest):
        super().__init__()
        self.widest = widest
        self.fake, self.waits = FakeTensorMode(allow_non_fake_inputs=True), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        leaves = tree_leaves((args, kwargs))
        kinds = {leaf.type for leaf in leaves if isinstance(leaf, torch.device)}
        kinds |= {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)}
        if kinds <= {"cpu", "meta"}:
            return op(*args, **kwargs)
        copies = op in (aten._to_copy.default, aten.copy_.default, aten._foreach_copy_.default)
        if copies and "cpu" in kinds and not (kwargs.get("non_blocking") or args[2:] == (True,)):
            self.waits.append(op)
        with self.fake:  # it raises for a read of a value
            result = op(*args, **kwargs)
        assert self.widest is torch.float64 or getattr(result, "dtype", None) != torch.float64, op
        return result


@contextlib.contextmanager
def installed(widest):
    """Yields the list of copies that waited. With a `widest` of float32 it is like Apple's GPU."""
    counter, addresses = itertools.count(2**40, 2**32), {}

    def data_ptr(tensor):
        storage = tensor.untyped_storage()
        start = addresses.setdefault(storage._cdata, (next(counter), storage))[0]
        return start + tensor.storage_offset() * tensor.itemsize

    with pytest.MonkeyPatch.context() as patch, Watch(widest) as watch:
        for module in (device, torch_scalars, plan, routing):
            patch.setattr(module, "scalar_dtype", lambda _: widest)
        patch.setattr(FakeTensor, "data_ptr", data_ptr)
        patch.setattr(torch.cuda, "_lazy_init", lambda: None)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        patch.setattr(private, "current_stream", lambda device: 0)
        patch.setattr(private, "has_own_dispatch", lambda tensor: False)
        patch.setattr(native, "load", lambda name: None)
        patch.setattr(backend, "why_unusable", lambda name: None)
        patch.setattr(driver, "load_function", lambda *_: 0)
        patch.setattr(driver, "library", cuda_shim.Driver)
        patch.setattr(driver, "primary_context", lambda index: cuda_shim.CONTEXT)
        patch.setattr(driver.Launch, "_launch", lambda *_: None)
        with watch.fake:  # entering it once makes torch's device guards do without a driver
            pass
        yield watch.waits
