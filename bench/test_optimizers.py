"""Optimizer steps beside torch.optim, and beside optimi, bitsandbytes and flashoptim if present."""

import contextlib
import importlib.util
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim.swa_utils import get_ema_multi_avg_fn

import fusedopt
from bench.parameter_lists import shapes_of, size_of
from bench.race import Case
from bench.timing import DEVICE, ON_GPU, Work
from examples.custom_optimizer import Lion
from fusedopt.runtime.backend import forced_backend

Race = Callable[[Case], None]
Builder = Callable[[list[Tensor]], Work]  # from parameters to the function that steps them
DEFAULT, FUSED = "torch", "torch fused"
gpu, full = pytest.mark.gpu, pytest.mark.full

# Each optimizer's namesake in torch.optim, and the arguments that both get.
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


def peer(cls: Any, clip: bool = False, ema: bool = False, **options: Any) -> Builder:
    def build(params: list[Tensor]) -> Work:
        step = cls(params, lr=1e-3, **options).step
        averages, average = [p.detach().clone() for p in params if ema], get_ema_multi_avg_fn(0.99)

        def steps() -> None:
            clip_grad_norm_(params, 1.0)
            step()
            if ema:
                average(averages, params, None)

        return steps if clip else step

    return build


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

    def parameters(self, shapes: Iterable[tuple[int, ...]]) -> list[Tensor]:
        torch.manual_seed(0)
        params = [torch.randn(shape, dtype=self.dtype, device=DEVICE) * 0.02 for shape in shapes]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param)
        return params

    def check(self) -> None:
        """Ours and the first peer agree on three steps, as closely as their storage allows."""
        shapes = [shape for shape in shapes_of(self.model) if torch.Size(shape).numel() < 2**22]
        start, ours, theirs = (self.parameters(shapes[:20] or [(4099,)]) for _ in range(3))
        for step in (self.ours(ours).step, next(iter(self.peers.values()))(theirs)):
            step(), step(), step()
        start, ours, theirs = (torch.cat([p.flatten() for p in ps]) for ps in (start, ours, theirs))
        rounding = 3 * torch.finfo(self.dtype).eps * theirs.norm()
        assert (ours - theirs).norm() <= 1e-4 * (theirs - start).norm() + rounding

    def case(self) -> Case:
        self.check()
        params = self.parameters(shapes_of(self.model))
        # On a GPU there is room for one copy of a large model. On a CPU it would favour the cache.
        own = (lambda: params) if ON_GPU else (lambda: self.parameters(shapes_of(self.model)))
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


@pytest.fixture(params=["cuda", "triton"] if ON_GPU else ["default", "cpp"])
def backend(request: pytest.FixtureRequest) -> Iterator[None]:
    """On a CPU, `cpp` is what `fused=True` selects."""
    default = request.param == "default"
    with contextlib.nullcontext() if default else fusedopt.use_backend(request.param):
        yield


def ours(name: str, **extras: Any) -> Callable[[list[Tensor]], Any]:
    return lambda params: getattr(fusedopt, name)(params, lr=1e-3, **EIGHT[name][1], **extras)


def plain_step(name: str, model: str, **changes: Any) -> Contest:
    peers = torch_peers(name) | installed(name, **EIGHT[name][1])
    speedups = {DEFAULT: 1.1 if name == "AdamW" else 1.0}
    if (
        ON_GPU
        and name == "AdamW"
        and model in (ratios := {"mlp": 2, "resnet50": 1.9, "densenet201": 6})
    ):
        speedups[FUSED] = 1.0 if forced_backend() == "triton" else ratios[model]
    share = 0.97 if ON_GPU and model in ("gpt2", "llama1b") else None
    return Contest(name, model, ours(name), peers, speedups=speedups, share=share, **changes)


LARGE, HUGE = ("gpt2", "llama1b") if ON_GPU else ("resnet50", "gpt2")
OTHERS = [pytest.param(name, marks=full) for name in ("densenet201", HUGE, "ragged", "crumbs")]


@pytest.mark.parametrize("name", EIGHT)
@pytest.mark.parametrize("model", ["mlp", LARGE, *OTHERS])
def test_step(race: Race, backend: None, name: str, model: str) -> None:
    race(plain_step(name, model).case())


@pytest.mark.parametrize("model", ["resnet50", "densenet201"])
@pytest.mark.parametrize("moves_all", [False, pytest.param(True, marks=full)], ids=["one", "all"])
def test_moving_gradients(race: Race, model: str, moves_all: bool) -> None:
    contest = plain_step("AdamW", model, moves_all=moves_all)
    contest.speedups = {DEFAULT: 1.0} if moves_all else contest.speedups
    race(contest.case())


@pytest.mark.parametrize("name", EIGHT)
def test_your_parameters(race: Race, name: str, your_parameters: str) -> None:
    race(plain_step(name, your_parameters).case())


def test_100_groups(race: Race) -> None:
    def grouped(build: Callable[[Any], Any]) -> Callable[[list[Tensor]], Any]:
        return lambda params: build([{"params": params[i::100]} for i in range(100)])

    peers = {name: grouped(build) for name, build in torch_peers("AdamW").items()}
    speedups = {FUSED: 3.0} if ON_GPU else {DEFAULT: 1.0}
    model = ",".join(["64x64,64"] * 100)
    race(
        Contest("AdamW, 100 groups", model, grouped(ours("AdamW")), peers, speedups=speedups).case()
    )


@gpu
@pytest.mark.parametrize("model", ["mlp", "densenet201"])
def test_in_a_graph(race: Race, model: str) -> None:
    def replay(build: Builder, params: list[Tensor]) -> Work:
        step, graph = build(params), torch.cuda.CUDAGraph()
        step()
        with torch.cuda.graph(graph):
            step()
        return lambda: (step, graph.replay())  # the graph needs the optimizer alive

    contest = plain_step("AdamW", model)
    contest.check()
    params = contest.parameters(shapes_of(model))
    peers = {FUSED: replay(peer(torch.optim.AdamW, fused=True, capturable=True), params)}
    work = replay(peer(fusedopt.AdamW), params)
    race(Case("AdamW in a graph", size_of(model), work, peers, speedup_targets={FUSED: 1.0}))


BF16, INT8 = torch.bfloat16, torch.int8
CLIP = {"max_grad_norm": 1.0}
# Our options, the dtype, the peers' extra passes, and on a GPU the targets for the largest list.
MODES: dict[
    str, tuple[dict[str, Any], torch.dtype, dict[str, Any], dict[str, float], float | None]
] = {
    "clip": (CLIP, torch.float32, {"clip": True}, {FUSED: 1.4}, None),
    "clip, EMA": (CLIP | {"ema_decay": 0.99}, torch.float32, {"clip": True, "ema": True}, {}, 0.96),
    "bf16": ({}, BF16, {}, {}, None),
    "bf16, nearest": ({"rounding": "nearest"}, BF16, {}, {}, None),
    "bf16, clip": (CLIP, BF16, {"clip": True}, {FUSED: 1.65}, None),
    "bf16, master": ({"master_weights": True}, BF16, {}, {}, 0.96),
    "bf16, 8 bits": ({"state_dtype": INT8}, BF16, {}, {"flashoptim": 2.2}, 0.83),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("model", [LARGE, *(pytest.param(m, marks=full) for m in ("mlp", HUGE))])
def test_mode(race: Race, backend: None, mode: str, model: str) -> None:
    options, dtype, passes, speedups, share = MODES[mode]
    peers = torch_peers("AdamW", **passes) | installed("AdamW, 8 bits" * (mode == "bf16, 8 bits"))
    contest = Contest(f"AdamW, {mode}", model, ours("AdamW", **options), peers, dtype)
    if model == "llama1b":
        contest.speedups, contest.share = speedups, share
    race(contest.case())


@pytest.mark.parametrize(("model", "speedup"), [("densenet201", 12.0), ("resnet50", 4.5)])
@gpu
def test_clip_many_tensors(race: Race, model: str, speedup: float) -> None:
    peers, step = torch_peers("AdamW", clip=True), ours("AdamW", **CLIP)
    race(Contest("AdamW, clip", model, step, peers, speedups={FUSED: speedup}).case())


@pytest.mark.parametrize("model", [LARGE, pytest.param(HUGE, marks=full)])
def test_custom_lion(race: Race, backend: None, model: str) -> None:
    def by_hand(params: list[Tensor]) -> Work:
        averages = [torch.zeros_like(param) for param in params]

        @torch.no_grad()
        def step() -> None:
            for param, average in zip(params, averages, strict=True):
                param.add_(average.lerp(param.grad, 0.1).sign_(), alpha=-1e-4)
                average.lerp_(param.grad, 0.01)

        return step

    contest = Contest("Lion", model, Lion, {DEFAULT: by_hand}, share=0.96 if ON_GPU else None)
    race(contest.case())


@gpu
def test_step_in_backward(race: Race) -> None:
    """A whole step of a deep bf16 MLP on one sample, so that activations weigh nothing."""
    sample, steps, notes = torch.ones(1, 2048, dtype=BF16, device=DEVICE), {}, {}

    def stepping(model: torch.nn.Module, optimizer: Any) -> Work:
        return lambda: (model(sample).sum().backward(), optimizer.step(), optimizer.zero_grad())

    for name in ("in backward", "after backward"):
        before = torch.cuda.memory_allocated()
        layers = (torch.nn.Linear(2048, 2048, dtype=BF16, device=DEVICE) for _ in range(256))
        model = torch.nn.Sequential(*layers)
        optimizer = fusedopt.AdamW(model.parameters(), state_dtype=INT8)
        if name == "in backward":
            optimizer.step_in_backward()
        steps[name] = stepping(model, optimizer)
        steps[name]()
        torch.cuda.reset_peak_memory_stats()
        steps[name]()
        size = sum(param.numel() for param in model.parameters())
        notes[f"peak bytes a parameter, {name}"] = (
            torch.cuda.max_memory_allocated() - before
        ) / size
    race(Case("step_in_backward", size, steps.pop("in backward"), steps, notes=notes))
