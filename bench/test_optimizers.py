"""Optimizer steps beside torch.optim and timm, and optimi, bitsandbytes and flashoptim if there."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.parameter_lists import shapes_of, size_of
from bench.race import FULL, GPU, Case, Race
from bench.steps import (
    DEFAULT,
    EIGHT,
    FUSED,
    HUGE,
    LARGE,
    WITH_PEERS,
    Contest,
    installed,
    ours,
    parameters,
    peer,
    torch_peers,
)
from bench.timing import ON_GPU
from examples.cuda_graph import captured
from fusedopt.runtime.backend import forced_backend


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


OTHERS = [pytest.param(name, marks=FULL) for name in ("densenet201", HUGE, "ragged", "crumbs")]


@pytest.mark.parametrize("name", EIGHT)
@pytest.mark.parametrize("model", ["mlp", LARGE, *OTHERS])
def test_step(race: Race, backend: None, name: str, model: str) -> None:
    race(plain_step(name, model).case())


@pytest.mark.parametrize("model", ["resnet50", "densenet201"])
@pytest.mark.parametrize("moves_all", [False, pytest.param(True, marks=FULL)], ids=["one", "all"])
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


@GPU
@pytest.mark.parametrize("model", ["mlp", "densenet201"])
@pytest.mark.parametrize("name", [pytest.param(n, marks=[FULL] * (n != "AdamW")) for n in EIGHT])
def test_in_a_graph(race: Race, backend: None, name: str, model: str) -> None:
    contest = plain_step(name, model)
    contest.check()
    params, (torch_class, options) = parameters(shapes_of(model)), EIGHT[name]
    cls = getattr(torch.optim, torch_class)
    quickest = {"fused": True} if FUSED in contest.peers else {}
    if "capturable" in inspect.signature(cls).parameters:
        quickest["capturable"] = True
    theirs = peer(cls, **options, **quickest)(params)
    peers = (
        {"torch in a graph": captured(theirs)}
        if quickest
        else {"torch, which has no graph": theirs}
    )
    work, targets = captured(contest.ours(params).step), dict.fromkeys(peers, 1.0)
    race(Case(f"{name} in a graph", size_of(model), work, peers, speedup_targets=targets))


@FULL
@pytest.mark.parametrize("model", ["mlp", "resnet18"])
@pytest.mark.parametrize("name", ["Momentum", "AdamW"])
def test_compiled(race: Race, backend: None, name: str, model: str) -> None:
    """`torch.compile(optimizer.step)`, which fuses torch's step and leaves ours as it is."""

    def compiled(params: list[Tensor]) -> Any:
        optimizer = ours(name)(params)
        optimizer.step = torch.compile(optimizer.step)
        return optimizer

    torch.compiler.reset()
    eager = torch_peers(name)[DEFAULT]
    peers = {DEFAULT: eager, "compile": lambda params: torch.compile(eager(params))}
    race(Contest(f"{name}, compiled", model, compiled, peers, speedups={DEFAULT: 1.0}).case())


# By list. The smallest leaves a GPU idle, and so times the host. On a CPU the whole list takes
# minutes, so a quarter of its width stands in for it on the benchmarks page.
MUON_SPEEDUPS = (
    {"gpt2_matrices": 2.0, "gpt2_matrices/16": 8.0}
    if ON_GPU
    else {"gpt2_matrices": 1.2, "gpt2_matrices/4": 1.0, "gpt2_matrices/16": 1.2}
)


@pytest.mark.parametrize(
    "model",
    [pytest.param(m, marks=[FULL] * (m == "gpt2_matrices" and not ON_GPU)) for m in MUON_SPEEDUPS],
)
def test_muon(race: Race, backend: None, model: str) -> None:
    race(WITH_PEERS["Muon"].contest("Muon", model, MUON_SPEEDUPS[model]).case())


@pytest.mark.parametrize(("name", "share"), [("LAMB", 0.9), ("Lion", 0.94)], ids=["LAMB", "Lion"])
@pytest.mark.parametrize(
    "model", ["mlp", "resnet50", pytest.param("vit_b_16", marks=[FULL] * (not ON_GPU))]
)
def test_beside_timm(race: Race, backend: None, name: str, share: float, model: str) -> None:
    contest = WITH_PEERS[name].contest(name, model)
    contest.share = share if ON_GPU and model != "mlp" else None
    race(contest.case())
