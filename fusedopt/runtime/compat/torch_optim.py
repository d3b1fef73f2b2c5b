"""The optimizers' uses of torch's private API, in one place for the day that it changes.

Each has a slower substitute that uses only public names, or else refuses clearly.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from fusedopt.runtime.fallback import or_else

F = TypeVar("F", bound=Callable[..., Any])
# The attribute that makes a GradScaler leave unscaling and skipping to the optimizer's step.
HANDLES_GRAD_SCALER = "_step_supports_amp_scaling"


def _public_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


# Calling it would start CUDA, so the probe only looks it up.
@or_else(_public_stream, probe=lambda _: torch.version.cuda and torch._C._cuda_getCurrentRawStream)
def current_stream(device: torch.device) -> int:
    """The raw handle of torch's current stream on a device; 0 off the GPU."""
    return torch._C._cuda_getCurrentRawStream(device.index) if device.type == "cuda" else 0


def foreach(name: str) -> Callable[..., Any]:
    """The form of a torch operator that takes lists of tensors. torch documents these."""
    return getattr(torch, f"_foreach_{name}")


@or_else(torch.compiler.disable, probe=lambda function: function(lambda: None))
def never_compiled(function: F) -> F:
    """`torch.compiler.disable`, without its slow import of dynamo until the first call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def _probe_hooks(hooked: Callable[[Any], Any]) -> None:
    """torch's constructor imports Dynamo, which is slow. Its unpickling makes the same tables."""
    optimizer: Any = object.__new__(type("Probe", (torch.optim.Optimizer,), {}))
    optimizer.__setstate__({"defaults": {}})
    hooked(lambda self: None)(optimizer)


@or_else(lambda step: step, probe=_probe_hooks)  # torch then wraps `step` itself
def hooked_step(step: F) -> F:
    """Give an optimizer's `step` torch's hooks and profiler range, only when one is in use.

    The range alone takes as long as a small step. A subclass's own `step` gets torch's wrapper,
    so the hooks then stay out of this one and fire once.
    """
    observed = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or torch_optimizer._global_optimizer_pre_hooks
            or torch_optimizer._global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        ) and (type(self).step is wrapper or not hasattr(type(self).step, "hooked")):
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper  # type: ignore[return-value]


def mark_stepped(optimizer: Any) -> None:
    """Tell learning-rate schedulers that the optimizer has taken a step."""
    optimizer._opt_called = True


def scaler_in_use(scaler: torch.amp.GradScaler) -> bool:
    """Whether a gradient scaler has scaled a loss."""
    return scaler.is_enabled() and getattr(scaler, "_scale", "unknown") is not None


def _no_end_of_backward(callback: Callable[[], None]) -> NoReturn:
    raise RuntimeError("step_in_backward cannot tell when backward ends in this version of torch")


def _probe_engine(_: object) -> object:
    return (
        torch.autograd.Variable._execution_engine.queue_callback,
        torch._C._current_autograd_node(),
    )


@or_else(_no_end_of_backward, probe=_probe_engine)
def after_backward(callback: Callable[[], None]) -> Callable[[], object]:
    """From inside a backward pass, run `callback` once the outermost pass has ended.

    Returns a weak reference that dies if the pass is dropped first, as after an error.
    """

    def token() -> None:
        """Lives for as long as autograd holds one of the functions below."""

    def queue(held: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(lambda: at_end(held))

    def at_end(held: object) -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
            return

        def when_the_node_ends(*_: object) -> None:
            hook.remove()
            queue(held)

        # A reentrant checkpoint runs a pass of its own inside one node.
        hook = outer.register_hook(when_the_node_ends)

    queue(token)
    return weakref.ref(token)


def uncompiled(model: Any) -> Any:
    """The module inside a `torch.compile` wrapper, or else the argument."""
    return getattr(model, "_orig_mod", model)


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether a tensor's class defines `__torch_dispatch__`."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
