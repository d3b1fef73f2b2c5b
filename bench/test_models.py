"""Whole training steps under bf16 autocast, against torch's clip and fused AdamW.

Each case has its own pair of contenders, since six copies of a large model would not fit on one
GPU. The notes give peak memory, and how much longer than a steady step the first one took. That
includes `fuse`, and compiling unless an earlier run has filled the caches.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedopt
from bench import timing
from bench.race import FULL, GPU, Case, Race
from bench.timing import DEVICE, ON_GPU
from examples.cuda_graph import captured

Loss = Callable[[Callable], Tensor]  # of the model, or of its compiled form


def text(
    family: str, head: str, batch: int, length: int, **sizes: object
) -> tuple[nn.Module, Loss]:
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(use_cache=False, **sizes)
    model, tokens = (
        getattr(transformers, family + head)(config),
        torch.randint(config.vocab_size, (batch, length)),
    )
    if family == "GPT2":
        model.loss_type = "ForCausalLM"  # or transformers logs a warning, which breaks the graph
    return model, lambda run: run(input_ids=tokens, labels=tokens).loss


def images(name: str, batch: int, size: int = 224) -> tuple[nn.Module, Loss]:
    model = getattr(pytest.importorskip("torchvision").models, name)()
    x = torch.randn(batch, 3, size, size).to(memory_format=torch.channels_last)
    y = torch.randint(1000, (batch,))
    model = model.to(memory_format=torch.channels_last)
    return model, lambda run: F.cross_entropy(run(x), y, label_smoothing=0.1)


LLAMA_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 503}
MODELS = {
    "gpt2": functools.partial(text, "GPT2", "LMHeadModel", 16, 1024),
    "resnet50": functools.partial(images, "resnet50", 256),
    "llama1b": functools.partial(text, "Llama", "ForCausalLM", 4, 1024, **LLAMA_1B),
    "bert": functools.partial(text, "Bert", "ForMaskedLM", 32, 128),
    "resnet50_batch32": functools.partial(images, "resnet50", 32),
    "vit_b16": functools.partial(images, "vit_b_16", 96),  # nothing was tuned to this one
    "tiny_gpt2": functools.partial(
        text, "GPT2", "LMHeadModel", 4, 32, **TINY, bos_token_id=0, eos_token_id=0
    ),
    "tiny_bert": functools.partial(
        text, "Bert", "ForMaskedLM", 4, 32, **TINY, intermediate_size=256
    ),
    "tiny_llama": functools.partial(
        text, "Llama", "ForCausalLM", 4, 32, **TINY, intermediate_size=256
    ),
    "tiny_resnet18": functools.partial(images, "resnet18", 4, 32),
}


@dataclass(frozen=True)
class Way:
    """How a contender trains."""

    fused: bool = False
    keeps_optimizer: bool = False  # torch's, although the model is fused
    linear_loss: bool = False
    compiled: bool = False
    in_graph: bool = False


PEERS = {"eager": Way(), "compile": Way(compiled=True), "eager in a graph": Way(in_graph=True)}
FUSED, LINEAR_LOSS = Way(fused=True), Way(fused=True, linear_loss=True)


def built(name: str) -> tuple[nn.Module, Loss]:
    torch.manual_seed(0)
    with DEVICE:
        return MODELS[name]()


def autocast(enabled: bool = ON_GPU) -> torch.autocast:
    """Off on a CPU, where bf16 matmuls may be slow enough to hide all else."""
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=enabled)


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
    rival = error(gradients(True))
    assert fusedopt.fuse(model, linear_loss=way.linear_loss).fused
    assert error(gradients(True)) <= 2 * rival


@contextlib.contextmanager
def without_masks() -> Iterator[None]:
    """No batch here is padded or packed, so an eager step builds no attention mask.

    Under capture transformers cannot look, and builds one. The graph would then hold slower
    attention kernels than the eager step, and ones that the warm-up has never run.
    """
    masks = pytest.importorskip("transformers.masking_utils")
    masks.AttentionMaskInterface.register("sdpa", lambda **_: None)
    try:
        yield
    finally:
        masks.AttentionMaskInterface.register("sdpa", masks.sdpa_mask)


def training_step(model: nn.Module, loss: Loss, way: Way) -> Callable[[], Tensor]:
    parameters = list(model.parameters())
    if way.fused:
        fusedopt.fuse(model, linear_loss=way.linear_loss)
    our_optimizer = way.fused and not way.keeps_optimizer
    options = {"lr": 1e-4, "fused": True, "capturable": way.in_graph}
    if our_optimizer:
        optimizer = fusedopt.AdamW(parameters, **options, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(parameters, **options)
    run = torch.compile(model) if way.compiled else model

    def step() -> Tensor:
        with autocast():
            value = loss(run)
        value.backward()
        if not our_optimizer:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    if not way.in_graph:
        return step
    with without_masks() if hasattr(model, "config") else contextlib.nullcontext():
        return captured(step)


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
