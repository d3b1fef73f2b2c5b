"""What the checks share: their inputs, the tolerance, and the proof that a kernel ran."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fusedopt.nn.core.operator import Operator
from fusedopt.runtime import backend

CPU = torch.device("cpu")
# A check raises if something is wrong, and otherwise names the back end that did the work.
Check = Callable[[torch.device], str]


class CheckFailed(Exception):
    """A result is wrong, or did not come from the code that was to be checked."""


def randn(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Values on the CPU, which every device and float64 then hold exactly."""
    return torch.randn(shape, device=CPU).to(dtype)


def precision(dtype: torch.dtype) -> float:
    """The relative error of storing in `dtype` what some dozens of fp32 operations gave."""
    return torch.finfo(dtype).eps + 32 * torch.finfo(torch.float32).eps


def expect_close(got: Mapping[str, Tensor], exact: Mapping[str, Tensor], unit: float) -> None:
    """The typical error is within two units of the typical value, and none exceeds four."""
    for name, wanted in exact.items():
        if got[name].shape != wanted.shape:
            raise CheckFailed(f"{name} has shape {list(got[name].shape)}, not {list(wanted.shape)}")
        error = got[name].detach().to(CPU).double() - wanted.detach()
        for order, allowed in ((2, 2 * unit), (torch.inf, 4 * unit)):
            size, scale = (torch.linalg.vector_norm(t.detach(), order) for t in (error, wanted))
            if not size <= allowed * scale:  # NaN fails too
                raise CheckFailed(f"{name} is off by {size / scale:.1e}; {allowed:.1e} is allowed")


def layer_backend(device: torch.device) -> str:
    """Who should run the layers on this device."""
    wanted = backend.backend_for(device) != "torch"
    return "triton" if wanted and backend.serves("triton", device) else "torch"


@contextlib.contextmanager
def on_kernels(device: torch.device, *names: str) -> Iterator[None]:
    """Run layers of any size on the kernels, and fail unless the named operators did so.

    An operator that declines its input runs PyTorch's operators, which would pass every check.
    """
    called, declined, call = set(), set(), Operator.__call__

    def noting(operator: Operator, method: str) -> Callable[..., Any]:
        plain = getattr(operator, method)

        def in_torch(*arguments: Any, **keywords: Any) -> Any:
            declined.add(operator.name)
            return plain(*arguments, **keywords)

        return in_torch

    def watched(operator: Operator, *arguments: Any) -> Any:
        if operator.name not in called:
            called.add(operator.name)
            for method in ("reference", "retrace"):  # PyTorch's forward and backward
                patches.enter_context(mock.patch.object(operator, method, noting(operator, method)))
        return call(operator, *arguments)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(Operator, "__call__", watched))
        patches.enter_context(backend.use_backend(backend.backend_for(device)))
        yield
    if layer_backend(device) == "triton" and (missing := (set(names) - called) | declined):
        raise CheckFailed(f"PyTorch ran in place of the kernels of {', '.join(sorted(missing))}")
