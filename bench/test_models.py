"""Whole training steps under bf16 autocast, against torch's clip and fused AdamW.

Each case has its own pair of contenders, since six copies of a large model would not fit on one
GPU. The notes give peak memory, and how much longer than a steady step the first one took. That
includes `fuse`, and compiling unless an earlier run has filled the caches.
"""

import gc
from collections.abc import Callable

import pytest
import torch
from torch import Tensor, nn

import fusedopt
from bench import timing
from bench.models import FUSED, LINEAR_LOSS, MODELS, PEERS, Way, autocast, built, training_step
from bench.race import FULL, GPU, Case, Race
from bench.timing import ON_GPU


def check(name: str, way: Way) -> None:
    """The fused model's gradients are about as near to fp32's as those of autocast alone."""
    model, loss = built(name)
    for module in model.modules():  # no dropout, but batch statistics and the linear loss
        module.training = module is model or isinstance(module, nn.BatchNorm2d)

    def gradients(narrow: bool) -> list[Tensor]:
        with autocast(narrow):
            value = loss(model)
        return list(torch.autograd.grad(value, list(model.parameters())))

    def error(found: list[Tensor]) -> float:
        return torch.stack([a.dist(b) for a, b in zip(found, exact, strict=True)]).norm().item()

    torch.backends.cudnn.benchmark = False
    exact = gradients(False)
    torch.backends.cudnn.benchmark = True
    baseline = error(gradients(True))
    assert fusedopt.fuse(model, linear_loss=way.linear_loss).fused
    assert error(gradients(True)) <= 2 * baseline


def contender(name: str, way: Way) -> tuple[Callable[[], Tensor], dict[str, float], int]:
    """A step that is ready to time, its other figures, and the number of parameters."""
    gc.collect()
    others = torch.cuda.memory_allocated() if ON_GPU else 0
    model, loss = built(name)
    start = timing.clock()
    step = training_step(model.train(), loss, way)
    step()
    first = timing.clock() - start
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    notes = {"first step adds, s": first - timing.wall_us(step, 2) / 1e6}
    if ON_GPU and not way.in_graph:  # a replay allocates nothing
        notes["peak GiB"] = (torch.cuda.max_memory_allocated() - others) / 2**30
    assert step().isfinite()
    return step, notes, sum(parameter.numel() for parameter in model.parameters())


def run(race: Race, feature: str, name: str, way: Way, targets: dict[str, float]) -> None:
    """Race against the peers that `targets` names."""
    torch.compiler.reset()
    check(name, way)
    peers, notes = {}, {}
    for peer in targets:
        peers[peer], figures, _ = contender(name, PEERS[peer])
        notes |= {f"{peer}'s {figure}": value for figure, value in figures.items()}
    ours, figures, size = contender(name, way)
    if "peak GiB" in figures and "eager's peak GiB" in notes:
        figures["share of eager's memory"] = figures["peak GiB"] / notes["eager's peak GiB"]
    race(Case(feature, size, ours, peers, speedup_targets=targets, notes=figures | notes))


def row(name: str, targets: dict[str, float], *marks: pytest.MarkDecorator) -> object:
    return pytest.param(name, targets, marks=marks, id=name)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        row("gpt2", {"eager": 1.8}, GPU),
        row("bert", {"eager": 1.25}, GPU),
        row("resnet50_batch32", {"eager": 1.25}, GPU),
        row("resnet50", {"eager": 1.5, "compile": 1.0}, GPU, FULL),
        row("llama1b", {"eager": 1.3}, GPU, FULL),
        row("vit_b16", {"eager": 1.0}, GPU, FULL),
        *(row(name, {"eager": 1.0}, *[FULL] * ON_GPU) for name in MODELS if "tiny" in name),
    ],
)
def test_step(race: Race, name: str, targets: dict[str, float]) -> None:
    run(race, "training step", name, FUSED, targets)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        row("gpt2", {"eager": 2.2}, GPU),  # and in 60% of the memory
        row("llama1b", {"eager": 1.3}, GPU, FULL),
        row("tiny_gpt2", {"eager": 1.0}, *[FULL] * ON_GPU),
    ],
)
def test_step_with_linear_loss(race: Race, name: str, targets: dict[str, float]) -> None:
    run(race, "training step with the linear loss", name, LINEAR_LOSS, targets)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[FULL] * ON_GPU) for name in MODELS if "tiny" in name]
)
def test_fuse_alone(race: Race, name: str) -> None:
    run(race, "fuse alone", name, Way(fused=True, keeps_optimizer=True), {"eager": 1.0})


@GPU
@FULL
@pytest.mark.parametrize("name", ["gpt2", "resnet50", "llama1b", "bert", "resnet50_batch32"])
def test_compiled_step(race: Race, name: str) -> None:
    run(race, "compiled training step", name, Way(fused=True, compiled=True), {"compile": 1.0})


@GPU
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        row("bert", {"eager": 2.1, "eager in a graph": 1.0}),
        row("resnet50_batch32", {"eager": 3.0, "eager in a graph": 1.0}, FULL),
        *(row(name, {"eager in a graph": 1.0}, FULL) for name in ("gpt2", "resnet50", "llama1b")),
    ],
)
def test_step_in_a_graph(race: Race, name: str, targets: dict[str, float]) -> None:
    run(race, "training step in a CUDA graph", name, Way(fused=True, in_graph=True), targets)
