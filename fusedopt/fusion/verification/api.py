"""`verify`, and what it returns."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fusedopt.fusion import api, instances
from fusedopt.fusion.report import counted
from fusedopt.fusion.runtime import subclasses
from fusedopt.fusion.verification import noise
from fusedopt.fusion.verification.steps import Results, Step
from fusedopt.optim.state.sharding import is_dtensor
from fusedopt.runtime.compat import torch_distributed

# The noise is about three times a rounding's error, and two correct results differ by about 1.4
# times that error. So this leaves a margin of four.
MULTIPLE = 2
# One run can leave a small tensor almost unchanged by luck. More are made only if they are needed.
MOST_NOISY_RUNS = 6
_SHOWN = 10


class Difference(NamedTuple):
    """How far a fused result is from the unfused one, and how far rounding could take it.

    Both are Euclidean distances, divided by the unfused result's norm unless that is zero. `error`
    is infinite if the two differ in type or shape, or in where they are not finite.
    """

    error: float
    bound: float


@dataclass
class Verification:
    """What :func:`~fusedopt.verify` found. Print it for a summary. It is true if all results match.

    Attributes:
        differences (dict[str, Difference]): The ``error`` and the ``bound`` of each output,
            gradient and buffer, relative to its norm.
        kernels (dict[str, list[str]]): For each module's name, the fused operators that did its
            work. A run with a norm counts for that norm.
        in_torch (dict[str, list[str]]): Likewise, each ``"norm"`` and ``"rotary embedding"`` that
            still ran on PyTorch's operators.
        class_names (dict[str, str]): For each module, the name of its class.

    Example:
        >>> import fusedopt, torch
        >>> result = fusedopt.verify(torch.nn.LayerNorm(8), torch.randn(4, 8))
        >>> list(result.differences), result.mismatches
        (['output', 'weight.grad', 'bias.grad'], [])
    """

    differences: dict[str, Difference]
    kernels: dict[str, list[str]]
    in_torch: dict[str, list[str]]
    class_names: dict[str, str]

    @property
    def mismatches(self) -> list[str]:
        """The names of the results that differ by more than rounding explains."""
        return [name for name, found in self.differences.items() if found.error > found.bound]

    def __bool__(self) -> bool:
        return not self.mismatches

    def __str__(self) -> str:
        count, wrong = len(self.differences), self.mismatches
        lines = [f"Fused and unfused agree on all {count} tensors, within rounding"]
        if wrong:
            lines = [f"Fused and unfused DIFFER on {len(wrong)} of {count} tensors"]
        for name in wrong[:_SHOWN]:
            error, bound = self.differences[name]
            how = f"off by {error:.1e}, where rounding explains {bound:.1e}"
            how = (
                how if math.isfinite(error) else "missing, not finite, or of another type or shape"
            )
            lines.append(f"  {name}: {how}")
        lines += ["Kernels that ran" if self.kernels else "No kernel ran"]
        lines += counted(self.kernels, self.class_names)
        lines += ["Still in PyTorch"] if self.in_torch else []
        return "\n".join(lines + counted(self.in_torch, self.class_names))

    __repr__ = __str__


def verify(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Verification:
    """Run a step with and without fusing, compare the two, and say what really ran.

    It compares the outputs, the buffers, and the gradients of the parameters and of inputs that
    need one. Each may differ by twice as much as it does when the unfused model's operators round
    a little worse. Both steps draw the same random numbers and dropout masks.

    The model, its gradients and buffers, the arguments and the random state are left as they were.
    The steps run in the model's present mode, and under the caller's autocast. They work on a copy
    of the weights, so they need about as much memory as training with Adam does.

    Args:
        model: A model on a real device, before it is sharded. If it is not fused, it is fused for
            the length of this call.
        *inputs: The model's positional arguments.
        **keywords: Its keyword arguments.

    Returns:
        The comparison, which is true if everything matches, with the kernels that ran and the norms
        and rotary embeddings that PyTorch still computed.

    Raises:
        TypeError: If ``model`` is not a ``torch.nn.Module``.
        ValueError: If its weights are sharded or on the meta device, or it returns no tensor.

    Example:
        >>> import fusedopt, torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout())
        >>> report = fusedopt.fuse(model)
        >>> assert fusedopt.verify(model, torch.randn(4, 8))
    """
    if isinstance(model := api.checked(model), nn.parallel.DistributedDataParallel):
        model = cast(
            nn.Module, model.module
        )  # its reducer would wait for gradients that never come
    unusable = is_dtensor, torch_distributed.belongs_to_fsdp1, lambda weight: weight.is_meta
    if any(test(weight) for weight in model.parameters() for test in unusable):
        raise ValueError("`verify` needs whole weights with values: none sharded, none on `meta`")
    step = Step(model, inputs, keywords)
    with _keeping_fusions(model):
        if not any(map(subclasses.is_fused, model.modules())):
            api.fuse(model)
        skips_logits = any(map(instances.has_linear_loss, model.modules()))
        fused = step.run()
        if not any(name.startswith("output") for name in fused):
            raise ValueError("the model returned no tensor, so there is nothing to compare")
        watcher = step.watch()
        for module in model.modules():
            instances.unfuse_module(module)
        differences = _compare(step, fused, skips_logits)
    class_names = {name: type(module).__name__ for name, module in model.named_modules()}
    return Verification(differences, dict(watcher.kernels), dict(watcher.in_torch), class_names)


@contextlib.contextmanager
def _keeping_fusions(model: nn.Module) -> Iterator[None]:
    before = [(module, instances.fusion_of(module)) for module in model.modules()]
    try:
        yield
    finally:
        for module, fusion in before:
            instances.set_fusion(module, fusion)


def _compare(step: Step, fused: Results, skips_logits: bool) -> dict[str, Difference]:
    """`fused` is emptied, to make room for the other runs."""
    only = list(fused)
    unfused = step.run(only)
    if skips_logits:
        unfused = {n: t for n, t in unfused.items() if n in fused or not n.startswith("output")}
    errors = {name: _distance(fused.pop(name, None), wanted) for name, wanted in unfused.items()}
    extra = dict.fromkeys(fused, Difference(math.inf, 0.0))
    bounds = {name: _least_bound(wanted) for name, wanted in unfused.items()}
    for run in range(MOST_NOISY_RUNS):
        if run and not any(bounds[name] < error < math.inf for name, error in errors.items()):
            break
        shaken = step.run(only, functools.partial(noise.Noise, run))
        for name, wanted in unfused.items():
            if math.isfinite(distance := _distance(shaken.pop(name, None), wanted)):
                bounds[name] = max(bounds[name], MULTIPLE * distance)
    return {name: Difference(errors[name], bounds[name]) for name in unfused} | extra


def _least_bound(wanted: Tensor) -> float:
    return noise.amplitude(wanted.dtype) if wanted.is_floating_point() else 0.0


def _distance(got: Tensor | None, wanted: Tensor) -> float:
    if got is None or (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return math.inf
    # Squares of fp32 values need float64's range, which only some accelerators lack.
    device = wanted.device if wanted.is_cuda else "cpu"
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    got, wanted = (tensor.to_dense().to(device).to(wide) for tensor in (got, wanted))
    finite = wanted.isfinite()
    alike = torch.where(finite, got.isfinite(), (got == wanted) | (got.isnan() & wanted.isnan()))
    if not alike.all():
        return math.inf
    error, size = (tensor.where(finite, 0).norm().item() for tensor in (got - wanted, wanted))
    return error / (size or 1.0)
