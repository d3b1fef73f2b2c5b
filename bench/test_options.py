"""AdamW with each option, beside torch's step and the passes that its users add to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_
from torch.optim.swa_utils import get_ema_multi_avg_fn

import fusedopt
from bench.race import FULL, GPU, Race
from bench.steps import (
    DEFAULT,
    FUSED,
    HUGE,
    LARGE,
    MAX_NORM,
    WITH_PEERS,
    Builder,
    Contest,
    installed,
    ours,
    project,
    torch_peers,
)
from bench.timing import Work

BF16, INT8 = torch.bfloat16, torch.int8
CLIP = {"max_grad_norm": 1.0}


def clip(params: list[Tensor]) -> Work:
    return lambda: clip_grad_norm_(params, 1.0)


def average(params: list[Tensor]) -> Work:
    averages, update = [param.detach().clone() for param in params], get_ema_multi_avg_fn(0.99)
    return lambda: update(averages, params, None)


def add_signs(params: list[Tensor]) -> Work:
    @torch.no_grad()
    def work() -> None:
        torch._foreach_add_([p.grad for p in params], torch._foreach_sign(params), alpha=1e-2)

    return work


def threshold(params: list[Tensor]) -> Work:
    return torch.no_grad()(lambda: [param.sub_(param.clamp(-1e-5, 1e-5)) for param in params])


@dataclass
class Mode:
    options: Mapping[str, Any]
    dtype: torch.dtype = torch.float32
    before: Sequence[Builder] = ()
    after: Sequence[Builder] = ()
    speedups: Mapping[str, float] = field(default_factory=dict)  # on a GPU, for the largest list
    share: float | None = None
    main: bool = True  # in the quick set, and timed on the largest list too


MODES = {
    "clip": Mode(CLIP, before=[clip], speedups={FUSED: 1.4}),
    "clip, EMA": Mode(CLIP | {"ema_decay": 0.99}, before=[clip], after=[average], share=0.96),
    "L1": Mode({"l1_decay": 1e-2}, before=[add_signs], main=False),
    "L1, proximal": Mode({"l1_decay": 1e-2, "l1_proximal": True}, after=[threshold], main=False),
    "max-norm": Mode({"max_weight_norm": MAX_NORM}, after=[project], main=False),
    "bf16 state": Mode({"state_dtype": BF16}, main=False),
    "8-bit state": Mode({"state_dtype": INT8}, main=False),
    "bf16": Mode({}, BF16),
    "bf16, nearest": Mode({"rounding": "nearest"}, BF16),
    "bf16, clip": Mode(CLIP, BF16, before=[clip], speedups={FUSED: 1.65}),
    "bf16, master": Mode({"master_weights": True}, BF16, share=0.96),
    "bf16, 8 bits": Mode({"state_dtype": INT8}, BF16, speedups={"flashoptim": 2.2}, share=0.83),
    "fp16": Mode({}, torch.float16, main=False),
    "fp16, master": Mode({"master_weights": True}, torch.float16, main=False),
    "fp64": Mode({}, torch.float64, main=False),
}


def in_mode(name: str, model: str) -> Contest:
    mode = MODES[name]
    peers = torch_peers("AdamW", before=mode.before, after=mode.after)
    peers |= installed("AdamW, 8 bits" * (name == "bf16, 8 bits"))
    contest = Contest(f"AdamW, {name}", model, ours("AdamW", **mode.options), peers, mode.dtype)
    contest.speedups = {DEFAULT: 1.0}
    if model == "llama1b":
        contest.speedups, contest.share = {DEFAULT: 1.0, **mode.speedups}, mode.share
    return contest


@pytest.mark.parametrize(
    ("model", "name"),
    [
        pytest.param(model, name, marks=[FULL] * (model != LARGE or not mode.main))
        for name, mode in MODES.items()
        for model in ("mlp", LARGE, *[HUGE] * mode.main)
    ],
)
def test_mode(race: Race, backend: None, name: str, model: str) -> None:
    race(in_mode(name, model).case())


@FULL
@pytest.mark.parametrize("model", ["mlp", "resnet50"])
@pytest.mark.parametrize("name", ["clip", "bf16", "bf16, 8 bits"])
def test_on_torchs_operators(race: Race, name: str, model: str) -> None:
    """As on a machine that can compile nothing."""
    with fusedopt.use_backend("torch"):
        race(in_mode(name, model).case())


@GPU
@pytest.mark.parametrize(("model", "speedup"), [("densenet201", 12.0), ("resnet50", 4.5)])
def test_clip_many_tensors(race: Race, model: str, speedup: float) -> None:
    peers, step = torch_peers("AdamW", before=[clip]), ours("AdamW", **CLIP)
    race(Contest("AdamW, clip", model, step, peers, speedups={FUSED: speedup}).case())


@GPU
@pytest.mark.parametrize("model", ["resnet50", "resnet50/16"])
def test_max_norm(race: Race, model: str) -> None:
    """The small list leaves the GPU idle, so it times the host, against a step with no option."""
    contest = WITH_PEERS["AdamW with max-norm"].contest("AdamW, max-norm", model)
    contest.peers = {**contest.peers, FUSED: torch_peers("AdamW")[FUSED]}
    if model == "resnet50":
        contest.share = 0.8
    else:
        contest.speedups = {FUSED: 2.5}
    race(contest.case())
