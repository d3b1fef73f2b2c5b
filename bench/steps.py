"""What the optimizers' benchmarks share: the peers, the check, and gradients that move."""

import importlib.util
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fusedopt
from bench.parameter_lists import shapes_of, size_of
from bench.race import Case
from bench.timing import DEVICE, ON_GPU, Work

Builder = Callable[[list[Tensor]], Work]  # from parameters to the function that works on them
DEFAULT, FUSED = "torch", "torch fused"
LARGE, HUGE = ("gpt2", "llama1b") if ON_GPU else ("resnet50", "gpt2")

# Each optimizer's class in torch.optim, and the arguments that both get.
EIGHT: dict[str, tuple[str, dict[str, Any]]] = {
    "SGD": ("SGD", {}),
    "Momentum": ("SGD", {"momentum": 0.9, "weight_decay": 1e-4}),
    "NAG": ("SGD", {"momentum": 0.9, "weight_decay": 1e-4, "nesterov": True}),
    **{name: (name, {"weight_decay": 1e-4}) for name in ("Adagrad", "Adadelta", "RMSprop")},
    **{name: (name, {"weight_decay": 1e-2}) for name in ("Adam", "AdamW")},
}
LIBRARIES = {
    "Momentum": ["optimi.SGD", "bitsandbytes.optim.SGD32bit"],
    "Adagrad": ["bitsandbytes.optim.Adagrad32bit"],
    "RMSprop": ["bitsandbytes.optim.RMSprop32bit"],
    "Adam": ["optimi.Adam", "bitsandbytes.optim.Adam32bit"],
    "AdamW": ["optimi.AdamW", "bitsandbytes.optim.AdamW32bit"],
    "AdamW, 8 bits": ["flashoptim.FlashAdamW", "bitsandbytes.optim.AdamW8bit"],
}

MAX_NORM = 0.5

# The error that moments of each dtype leave in a step: in one element, and on average.
STATE_ERROR, MOST_BIAS = {torch.bfloat16: 2**-7, torch.int8: 2**-3}, 2**-5


def peer(
    cls: Any, before: Sequence[Builder] = (), after: Sequence[Builder] = (), **options: Any
) -> Builder:
    """An optimizer's step, between the passes that stand in for options which it lacks."""

    def build(params: list[Tensor]) -> Work:
        step = cls(params, lr=1e-3, **options).step
        works = [*(extra(params) for extra in before), step, *(extra(params) for extra in after)]
        return (lambda: [work() for work in works]) if before or after else step

    return build


def timm_peer(name: str, **options: Any) -> Builder:
    """timm's foreach step. Importing timm takes seconds, so that waits until a case needs it."""
    return lambda params: peer(pkgutil.resolve_name(f"timm.optim.{name}"), foreach=True, **options)(
        params
    )


def project(params: list[Tensor]) -> Work:
    units = [param.detach() if param.dim() > 1 else param.detach()[None] for param in params]
    return lambda: [matrix.renorm_(2, 0, MAX_NORM) for matrix in units]


def installed(kind: str, **options: Any) -> dict[str, Builder]:
    paths = {path.split(".")[0]: path for path in LIBRARIES.get(kind, ()) if ON_GPU}
    present = filter(importlib.util.find_spec, paths)
    return {name: peer(pkgutil.resolve_name(paths[name]), **options) for name in present}


def torch_peers(name: str, **extras: Any) -> dict[str, Builder]:
    cls, options = getattr(torch.optim, EIGHT[name][0]), EIGHT[name][1] | extras
    peers = {DEFAULT: peer(cls, **options)}
    if cls.__name__ in ("SGD", "Adam", "AdamW") or (name == "Adagrad" and not ON_GPU):
        peers[FUSED] = peer(cls, fused=True, **options)
    return peers


def parameters(
    shapes: Iterable[tuple[int, ...]], dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    """With gradients, and the same on every call."""
    torch.manual_seed(0)
    params = [torch.randn(shape, dtype=dtype, device=DEVICE) * 0.02 for shape in shapes]
    for param in params:
        param.requires_grad_().grad = torch.randn_like(param)
    return params


def _joined(params: list[Tensor]) -> Tensor:
    return torch.cat([param.detach().flatten() for param in params]).double()


def _assert_same_move(got: Tensor, wanted: Tensor, share: float, rounding: Tensor) -> None:
    """Coarse state scatters each element by `share`, but that averages out along the move."""
    error, size = got - wanted, wanted.norm()
    assert error.norm() <= share * size + rounding, f"off by {error.norm() / size:.2g} of the move"
    excess = error @ wanted / size
    assert excess.abs() <= min(share, MOST_BIAS) * size + rounding, (
        f"moved {1 + excess / size:.3g} times as far"
    )


@dataclass
class Contest:
    """One model's parameters, stepped by each contender with gradients that move."""

    feature: str
    model: str
    ours: Callable[[list[Tensor]], Any]
    peers: Mapping[str, Builder]
    dtype: torch.dtype = torch.float32
    speedups: Mapping[str, float] = field(default_factory=dict)
    share: float | None = None
    moves_all: bool = False
    error: float = 1e-4  # of a step with fp32 state, as a share of the step

    def check(self) -> None:
        """Three steps agree with the first peer's in fp32, as closely as the storage allows.

        Ordinary weights show decay and projection, but in 16 bits their rounding is as large as a
        step. Weights that start at zero are the sum of their steps, so they show its size.
        """
        shapes = [shape for shape in shapes_of(self.model) if torch.Size(shape).numel() < 2**22]
        ordinary = parameters(shapes[:20] or [(4099,)], self.dtype)
        for weights in (ordinary, [torch.zeros_like(p, requires_grad=True) for p in ordinary]):
            self._check_from(weights)

    def _check_from(self, ours: list[Tensor]) -> None:
        wide = torch.promote_types(self.dtype, torch.float32)
        theirs = [param.detach().to(wide, copy=True).requires_grad_() for param in ours]
        optimizer, their_step = self.ours(ours), next(iter(self.peers.values()))(theirs)
        decay = optimizer.defaults.get("ema_decay")
        start = average = _joined(theirs)
        facts, rounding = torch.finfo(self.dtype), 0.0
        for scale in (10, 1, 0.1):  # at one scale, clipping would not change Adam's steps
            for mine, other in zip(ours, theirs, strict=True):
                mine.grad = torch.randn_like(mine) * scale
                other.grad = mine.grad.to(wide, copy=True)
            optimizer.step(), their_step()
            average = average.lerp(_joined(theirs), 1 - (decay or 0))
            # Each step can leave a weight off by the spacing of its dtype.
            rounding += facts.eps * _joined(theirs).abs().clamp(min=facts.tiny).norm()
        share = STATE_ERROR.get(optimizer.defaults.get("state_dtype") or self.dtype, self.error)
        _assert_same_move(_joined(ours) - start, _joined(theirs) - start, share, rounding)
        if decay:
            with optimizer.ema_weights():
                _assert_same_move(_joined(ours) - start, average - start, share, rounding)

    def case(self) -> Case:
        self.check()
        params = parameters(shapes_of(self.model), self.dtype)
        # On a GPU there is room for one copy of a large model. On a CPU it would favour the cache.
        own = (
            (lambda: params) if ON_GPU else (lambda: parameters(shapes_of(self.model), self.dtype))
        )
        optimizer = self.ours(params)
        explanation, size = optimizer.explain(), size_of(self.model)
        held = sum(entry.state_bytes for entry in explanation) / size + 2 * self.dtype.itemsize
        return Case(
            self.feature,
            size,
            self.moving(params, lambda _: optimizer.step),
            {name: self.moving(own(), build) for name, build in self.peers.items()},
            traffic=sum(entry.bytes_per_step for entry in explanation),
            speedup_targets=self.speedups,
            share_target=self.share,
            notes={"bytes a parameter": held},
        )

    def moving(self, params: list[Tensor], build: Builder) -> Work:
        """Give the smallest gradient a new address before each step, or else all of them.

        One is enough to defeat a cache of addresses, and assigning hundreds takes longer than
        the step.
        """
        moved = params if self.moves_all else [min(params, key=Tensor.numel)]
        turns = itertools.cycle([[(p, torch.randn_like(p)) for p in moved] for _ in range(2)])
        step = build(params)

        def work() -> None:
            for param, grad in next(turns):
                param.grad = grad
            step()

        return work


def ours(name: str, **extras: Any) -> Callable[[list[Tensor]], Any]:
    options = (EIGHT[name][1] if name in EIGHT else {}) | extras
    return lambda params: getattr(fusedopt, name)(params, lr=1e-3, **options)


@dataclass(frozen=True)
class Pair:
    """A step that torch has no fused form of, and the quickest way to take it without fusedopt."""

    ours: Callable[[list[Tensor]], Any]
    peer_name: str
    peer: Builder
    error: float = Contest.error

    def contest(self, feature: str, model: str, speedup: float = 1.0) -> Contest:
        peers, speedups = {self.peer_name: self.peer}, {self.peer_name: speedup}
        return Contest(feature, model, self.ours, peers, speedups=speedups, error=self.error)


WITH_PEERS = {
    # Both sides iterate in bf16, in different orders.
    "Muon": Pair(ours("Muon"), DEFAULT, peer(torch.optim.Muon), error=2**-4),
    "LAMB": Pair(ours("Lamb", max_grad_norm=None), "timm", timm_peer("Lamb", max_grad_norm=None)),
    # Rounding flips the sign of about one element in a million.
    "Lion": Pair(
        ours("Lion", weight_decay=0.1), "timm", timm_peer("Lion", weight_decay=0.1), error=2**-7
    ),
    "AdamW with max-norm": Pair(
        ours("AdamW", max_weight_norm=MAX_NORM),
        f"{FUSED} and renorm_",
        peer(torch.optim.AdamW, after=[project], fused=True, **EIGHT["AdamW"][1]),
    ),
}
