"""The models that the benchmarks train, and the ways to take a step."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedopt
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
LLAMA_135M = {  # the shape of SmolLM2's smallest
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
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
