"""Decides who updates each parameter, and with which recipe."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.dispatch import BackendError
from fusedopt.engine.orthogonalize.stacks import result_dtype
from fusedopt.engine.rows import is_flat, memory_order, scalar_dtype
from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.options import Group
from fusedopt.optim.state import sharding, validation
from fusedopt.optim.state.layouts import storage_for
from fusedopt.optim.step.pipeline import GradientScaling, Recipe
from fusedopt.runtime import backend, fallback
from fusedopt.tracing.program import off_host

TORCH_OPTIM = "torch.optim"  # in place of a back end: torch's own step code
CPU = torch.device("cpu")
# The back ends on which a kernel of each optimizer has failed to build.
_failed: weakref.WeakKeyDictionary[OptimizerCore, set[str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Route:
    """Where a parameter's update runs, and why."""

    backend: str
    reason: str
    scalar_device: torch.device = CPU  # where its step count lives


def extras(optimizer: OptimizerCore, group: Group, scaling: GradientScaling) -> list[str]:
    """What this step does that torch's own code would not."""
    harmless = {"fused", "capturable", "rounding", *optimizer._torch_options()}
    used = [name for name in options.changed(group) if name not in harmless]
    has_scaler = scaling.unscales or scaling.checks_overflow
    return used + ["max_grad_norm"] * scaling.clips + ["fused gradient scaling"] * has_scaler


def _needs_dense_grad(
    optimizer: OptimizerCore, group: Group, param: Tensor, scaling: GradientScaling
) -> bool:
    if not optimizer._takes_sparse_gradients:
        advice = ", please consider SparseAdam instead" * isinstance(optimizer, torch.optim.Adam)
        raise RuntimeError(f"{type(optimizer).__name__} does not support sparse gradients{advice}")
    exact = param.dtype.to_real().itemsize > 2 and param.grad.is_sparse  # type: ignore[union-attr]
    return not exact or bool(group["weight_decay"]) or bool(extras(optimizer, group, scaling))


def _stand_in(
    optimizer: OptimizerCore, group: Group, param: Any, scaling: GradientScaling
) -> Tensor | None:
    """A gradient in the form that the step needs, if it is not in that form already."""
    grad = param.grad
    if grad is None:
        return None
    if grad.layout is not torch.strided and param.layout is torch.strided:
        return grad.to_dense() if _needs_dense_grad(optimizer, group, param, scaling) else None
    if sharding.is_dtensor(grad) and sharding.is_dtensor(param):
        same = grad.placements == param.placements
        return None if same else grad.redistribute(param.device_mesh, param.placements)
    return grad.resolve_conj() if grad.is_conj() else None


@contextlib.contextmanager
def usable_gradients(
    optimizer: OptimizerCore, groups: Sequence[Group], scaling: GradientScaling
) -> Iterator[bool]:
    """Swap in stand-ins for sparse, partial and conjugate gradients. Yields whether any were."""
    originals = []
    try:
        for group in groups:
            for param in group["params"]:
                if (stand_in := _stand_in(optimizer, group, param, scaling)) is not None:
                    originals.append((param, param.grad))
                    param.grad = stand_in
        yield bool(originals)
    finally:
        for param, grad in originals:
            param.grad = grad


def _reads_device_numbers(optimizer: OptimizerCore, group: Group) -> bool:
    return any(
        off_host(hyperparameter.of(group))
        for hyperparameter in optimizer._fused_rule.hyperparameters
    )


def _has_dense_units(weight: Tensor) -> bool:
    """Whether each slice along dim 0 of a gapless tensor is one run of memory."""
    return (
        weight.is_contiguous()
        or len(weight) == 1
        or len(weight) * weight.stride(0) == weight.numel()
    )


def avoid(optimizer: OptimizerCore, error: BackendError) -> None:
    """Send an optimizer's parameters to the next back end, unless the failed one was forced."""
    if backend.forced_backend():
        raise error
    _failed.setdefault(optimizer, set()).add(error.backend)
    fallback.note(f"its {error.backend} back end for an optimizer", error.__cause__)


def route(optimizer: OptimizerCore, group: Group, param: Tensor, scaling: GradientScaling) -> Route:
    """The route of a parameter with the gradient that it has now, or else with an ordinary one."""
    grad = param if param.grad is None else param.grad
    if optimizer.defaults.get("differentiable"):
        return Route(TORCH_OPTIM, "differentiable=True")
    if sharding.is_foreign(param) or sharding.is_foreign(grad):
        sparse = grad.layout is not torch.strided
        return Route(TORCH_OPTIM, "sparse gradient" if sparse else "tensor subclass")
    weight, device = sharding.local(param), param.device
    # PyTorch's operators take dozens of passes to round or decode narrow storage. After a norm
    # they compute the update again, with calls of its own for each tensor.
    narrow = weight.itemsize < 4 or group.get("state_dtype") in (torch.bfloat16, torch.int8)
    sums = optimizer._fused_rule.for_group(group).sums(group)
    name = backend.optimizer_backend_for(device, narrow or sums or bool(group.get("fused")))
    forced, reason = backend.forced_backend() == name, ""
    if not forced and name in (failed := _failed.get(optimizer, ())):
        later = (n for n in backend.BACKENDS[backend.BACKENDS.index(name) :] if n not in failed)
        reason = f"a build failed on {name}"
        name = next(other for other in later if backend.serves(other, device))
    if name == "torch":
        on_device = scaling or group.get("fused") or group.get("capturable")
        on_device = not param.is_meta and (on_device or _reads_device_numbers(optimizer, group))
        on_device = on_device or sums  # the host could read a total only by waiting
        reason = reason or f"the default for {device.type} tensors on this machine"
        return Route(name, "forced" if forced else reason, device if on_device else CPU)
    tensors = [grad, param]
    if sharding.is_dtensor(param):  # other state is copied into the weight's layout
        tensors += optimizer.state.get(param, {}).values()
    shaped = [sharding.local(t) for t in tensors if getattr(t, "shape", None) == param.shape]
    if not all(t.dim() == weight.dim() and is_flat(t, memory_order(weight)) for t in shaped):
        return Route("torch", "the weight has gaps, or its gradient another layout", device)
    if group.get("max_weight_norm") is not None and not _has_dense_units(weight):
        return Route("torch", "max_weight_norm, and dim 0 is not outermost in memory", device)
    usual = "fused=True, narrow storage or norms" if name == "cpp" else "the fastest for this GPU"
    return Route(name, "forced" if forced else reason or usual, device)


def recipe(
    optimizer: OptimizerCore, group: Group, param: Tensor, scaling: GradientScaling
) -> Recipe:
    """The recipe for a parameter that one of our back ends updates."""
    rule = optimizer._fused_rule.for_group(group)
    count = optimizer.state.get(param, {}).get(validation.STEP, 0)
    return Recipe(
        rule=rule,
        switches=rule.switch_values(group),
        storage=storage_for(rule, group, param),
        scaling=scaling,
        grad_dtype=(param if param.grad is None else param.grad).dtype.to_real(),
        step_dtype=validation.step_dtype(count),
        control_dtype=scalar_dtype(param.device),
        matrix_dtype=result_dtype(param.device),
        **Recipe.options(group),
    )


def check_gradient(param: Tensor) -> None:
    """`.data` can be swapped after a gradient was made, and torch then checks nothing."""
    validation.check_memory("a parameter", param)
    if (grad := param.grad) is not None:
        validation.check_fit("a gradient", grad, param, param.shape)
        validation.check_memory("a gradient", grad)
        if (grad.device, grad.is_complex()) != (param.device, param.is_complex()):
            raise validation.MisfitError(
                f"a gradient is {grad.dtype} on {grad.device}, "
                f"but its parameter is {param.dtype} on {param.device}"
            )
