"""Checks of each update rule, the clip and each storage mode."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fusedopt
from fusedopt.runtime import backend
from fusedopt.selfcheck.compare import CPU, Check, CheckFailed, expect_close, precision, randn

# Several chunks with a ragged end, which also is large enough for 8-bit state; and a few elements.
SHAPES = (129, 131), (7,)
GRADIENT_SCALES = 3, 1, 0.3  # at one scale, clipping would not change Adam's steps
# The steps are as large as the weights, so that a wrong step cannot hide in their rounding.
WEIGHT_SCALE = 0.1
LR, DECAY = 0.1, 0.5
SETTINGS: dict[str, Any] = {"lr": LR, "weight_decay": DECAY}
MATRIX = 67, 259  # wide enough for Muon's Gram form, and with no correction of its learning rate
EPS: dict[str, Any] = {"eps": 1e-2}  # a tiny one would magnify a tiny gradient's rounding
INT8_PRECISION = 2**-5  # of a step: a code of 3 mantissa bits or more, under a square root


def backend_of(optimizer: Any, device: torch.device) -> str:
    """The back end that steps this optimizer. On a GPU it must be the expected one."""
    used, wanted = {entry.backend for entry in optimizer.explain()}, backend.backend_for(device)
    if wanted != "torch" and used != {wanted}:
        raise CheckFailed(f"the {wanted} back end did not run:\n{optimizer.explain()}")
    return min(used)


@dataclass(frozen=True)
class Steps:
    """Three steps of one of our optimizers, beside torch's."""

    name: str
    shared: dict[str, Any]  # the arguments that torch's optimizer takes too
    options: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    forced: str | None = None

    def __call__(self, device: torch.device) -> str:
        with backend.use_backend(self.forced) if self.forced else contextlib.nullcontext():
            return self.compare(device)

    def compare(self, device: torch.device) -> str:
        start = [randn(*shape, dtype=self.dtype) * WEIGHT_SCALE for shape in SHAPES]
        ours = [weight.to(device, copy=True).requires_grad_() for weight in start]
        exact = [weight.double() for weight in start]
        arguments = SETTINGS | self.shared
        optimizer = getattr(fusedopt, self.name)(ours, **arguments, **self.options)
        reference = getattr(torch.optim, self.name, torch.optim.SGD)(exact, **arguments)
        for scale in GRADIENT_SCALES:
            for mine, other in zip(ours, exact, strict=True):
                grad = randn(*other.shape, dtype=self.dtype) * scale
                mine.grad, other.grad = grad.to(device), grad.double()
            optimizer.step()
            if limit := self.options.get("max_grad_norm"):
                norm = {"the gradients' norm": torch.nn.utils.clip_grad_norm_(exact, limit)}
                expect_close(dict.fromkeys(norm, optimizer.grad_norm), norm, self.precision)
            reference.step()
        if self.options.get("master_weights"):
            ours = list(map(optimizer.master_weight, ours))
        expect_close(_named(ours), _named(exact), self.precision)
        return backend_of(optimizer, device)

    @property
    def precision(self) -> float:
        """That of the coarsest thing that is stored."""
        weights = torch.float32 if self.options.get("master_weights") else self.dtype
        state = self.options.get("state_dtype", torch.float32)
        return max(precision(weights), INT8_PRECISION if state == torch.int8 else precision(state))


def _named(weights: list[Tensor]) -> dict[str, Tensor]:
    return {f"the weight of shape {list(weight.shape)}": weight for weight in weights}


@dataclass(frozen=True)
class FirstStep:
    """The first step of a matrix, beside a formula in float64, for what torch has no class for."""

    name: str
    options: dict[str, Any]
    change: Callable[[Tensor, Tensor], Tensor]  # from the weight and its gradient, at `SETTINGS`
    precision: float = precision(torch.float32)

    def __call__(self, device: torch.device) -> str:
        start, grad = randn(*MATRIX) * WEIGHT_SCALE, randn(*MATRIX)
        weight = start.to(device, copy=True).requires_grad_()
        weight.grad = grad.to(device)
        optimizer = getattr(fusedopt, self.name)([weight], **SETTINGS, **self.options)
        optimizer.step()
        got = start.double() - weight.detach().to(CPU).double()
        wanted = self.change(start.double(), grad.double())
        expect_close({"the step": got}, {"the step": wanted}, self.precision)
        return backend_of(optimizer, device)


def _lion(weight: Tensor, grad: Tensor) -> Tensor:
    return LR * (grad.sign() + DECAY * weight)


def _lamb(weight: Tensor, grad: Tensor) -> Tensor:
    update = grad / (grad.abs() + EPS["eps"]) + DECAY * weight
    return LR * weight.norm() / update.norm() * update


def _muon(weight: Tensor, grad: Tensor) -> Tensor:
    x = grad / grad.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return LR * (x + DECAY * weight)


def _max_norm(weight: Tensor, grad: Tensor) -> Tensor:
    return weight - (weight - LR * (grad + DECAY * weight)).renorm(2, 0, 1.0)


def small_updates(device: torch.device) -> str:
    """A step of an eighth of bf16's spacing must move an eighth of the weights."""
    weight = torch.full(SHAPES[0], 1.5, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight.grad, spacing, share = torch.ones_like(weight), torch.finfo(weight.dtype).eps, 1 / 8
    optimizer = fusedopt.AdamW([weight], lr=share * spacing, weight_decay=1e-6)
    optimizer.step()
    moved = (1.5 - weight.detach().float()).mean().item() / spacing
    if not abs(moved - share) <= 5 * (share / weight.numel()) ** 0.5:  # five standard errors
        raise CheckFailed(f"{moved:.1%} of the weights moved, where {share:.1%} should")
    return backend_of(optimizer, device)


def _adamw(dtype: torch.dtype = torch.float32, **options: Any) -> Steps:
    return Steps("AdamW", EPS, options, dtype)


def in_backend(name: str) -> Check:
    """AdamW with its clip, on a back end that is not the default."""
    return Steps("AdamW", EPS, {"max_grad_norm": 1.0}, forced=name)


CHECKS: dict[str, Check] = {
    "SGD": Steps("SGD", {}),
    "Momentum": Steps("Momentum", {"momentum": 0.9}),
    "NAG": Steps("NAG", {"momentum": 0.9, "nesterov": True}),
    **{name: Steps(name, EPS) for name in ("Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW")},
    "Lion": FirstStep("Lion", {}, _lion),
    "Lamb": FirstStep("Lamb", EPS | {"max_grad_norm": None}, _lamb),
    "Muon": FirstStep("Muon", {}, _muon, precision(torch.bfloat16) * 2),  # over five iterations
    "max-norm": FirstStep("SGD", {"max_weight_norm": 1.0}, _max_norm),
    "gradient clipping": _adamw(max_grad_norm=1.0),
    "bf16 weights": _adamw(torch.bfloat16),
    "bf16 weights, small updates": small_updates,
    "bf16 weights, nearest rounding": _adamw(torch.bfloat16, rounding="nearest"),
    "bf16 master weights": _adamw(torch.bfloat16, master_weights=True),
    "fp16 weights": _adamw(torch.float16),
    "fp16 master weights": _adamw(torch.float16, master_weights=True),
    "bf16 state": _adamw(state_dtype=torch.bfloat16),
    "8-bit state": _adamw(state_dtype=torch.int8),
}
