"""What `python -m bench --counts` counts. Each side gets the same tensors and does the same job."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedopt
from bench import blocks, models
from bench.counts import Contender, Counted
from bench.layers import DTYPE, Layer, Shape, both_ways, leaves
from bench.parameter_lists import shapes_of
from bench.race import OURS
from bench.steps import WITH_PEERS, parameters
from bench.targets import FIGURES, TITLE
from bench.timing import DEVICE, Work
from fusedopt.nn import functional as fused

ADAMW = {
    "fp32": (torch.float32, {}),
    "fp32, clipped": (torch.float32, {"max_grad_norm": 1.0}),
    "bf16": (torch.bfloat16, {}),
    "bf16, clipped": (torch.bfloat16, {"max_grad_norm": 1.0}),
    "bf16, ours with 8-bit state": (torch.bfloat16, {"state_dtype": torch.int8}),
}
TRAINED = {
    "GPT-2, 4 x 1,024 tokens": functools.partial(models.text, "GPT2", "LMHeadModel", 4, 1024),
    "Llama 135M, 4 x 1,024 tokens": functools.partial(
        models.text, "Llama", "ForCausalLM", 4, 1024, **models.LLAMA_135M
    ),
    "ResNet-50, 32 images": functools.partial(models.images, "resnet50", 32),
}
LINEAR_LOSSES = (512, 768, 50257), (2048, 768, 50257), (8192, 768, 50257), (2048, 2048, 128256)


def optimizer_step(cls: Any, model: str, dtype: torch.dtype, **options: Any) -> Work:
    params = parameters(shapes_of(model), dtype)
    if cls is fusedopt.AdamW:
        return cls(params, **options).step
    step = cls(params, fused=options["fused"]).step
    if "max_grad_norm" not in options:
        return step
    return lambda: (nn.utils.clip_grad_norm_(params, options["max_grad_norm"]), step())


def optimizers(model: str) -> Iterator[Counted]:
    for name, (dtype, options) in ADAMW.items():
        step = functools.partial(optimizer_step, model=model, dtype=dtype, **options)
        contenders = {
            OURS: functools.partial(step, fusedopt.AdamW),
            "torch": functools.partial(step, torch.optim.AdamW, fused=None),
            "torch fused": functools.partial(step, torch.optim.AdamW, fused=True),
        }
        yield Counted("Optimizer step", f"AdamW on {model}, {name}", contenders)


def beside_peer(name: str, model: str, **most: float | None) -> Counted:
    """One of `steps.WITH_PEERS`, with the most that each figure may be, or None to only show it."""
    pair, dtype = WITH_PEERS[name], torch.bfloat16 if "llama" in model else torch.float32
    contenders = {
        OURS: lambda: pair.ours(parameters(shapes_of(model), dtype)).step,
        "peer": lambda: pair.peer(parameters(shapes_of(model), dtype)),
    }
    row = f"{name} on {model}{', bf16' * (dtype is torch.bfloat16)}, against {pair.peer_name}"
    return Counted(TITLE, row, contenders, most)


def beyond_adamw() -> list[Counted]:
    shown = dict.fromkeys(FIGURES)
    return [
        beside_peer("Muon", "gpt2_matrices", launches=100, bytes_a_parameter=30, scratch_mib=None),
        beside_peer("Muon", "llama1b_matrices", launches=None, scratch_mib=1024),
        beside_peer("LAMB", "resnet50", **shown | {"launches": 6}),
        beside_peer("LAMB", "vit_b_16", **shown | {"launches": 6}),
        beside_peer("Lion", "resnet50", **shown),
        beside_peer("AdamW with max-norm", "resnet50", **shown),
    ]


def layer(
    name: str, shape: Shape, inputs: Callable[[], list[Tensor]], ours: Layer, eager: Layer
) -> Counted:
    """Forward and backward. Integer inputs are targets, and get no gradient."""

    def contender(function: Layer) -> Work:
        tensors = inputs()
        trained = [tensor for tensor in tensors if tensor.requires_grad]

        def call(*_: Tensor) -> Any:
            return function(*tensors)

        outputs = call()
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return both_ways(call, trained, [torch.ones_like(output) for output in outputs])

    contenders = {
        OURS: lambda: contender(ours),
        "torch": lambda: contender(eager),
        "compiled": lambda: contender(torch.compile(eager, dynamic=False)),
    }
    return Counted("Layer", f"{name}, {' x '.join(f'{size:,}' for size in shape)}", contenders)


def row_layers(shape: Shape) -> Iterator[Counted]:
    width = shape[-1:]

    def add_norm(x: Tensor, residual: Tensor, *affine: Tensor) -> tuple[Tensor, Tensor]:
        total = residual + F.dropout(x, 0.1)
        return F.layer_norm(total, width, *affine), total

    yield layer(
        "Dropout + add + LayerNorm",
        shape,
        lambda: leaves(shape, shape, width, width),
        lambda *tensors: fused.dropout_add_layer_norm(*tensors, 0.1),
        add_norm,
    )
    yield layer(
        "RMSNorm",
        shape,
        lambda: leaves(shape, width),
        lambda x, weight: fused.rms_norm(x, width, weight),
        lambda x, weight: F.rms_norm(x, width, weight),
    )
    yield layer(
        "SwiGLU",
        shape,
        lambda: leaves(shape, shape),
        fused.gated_activation,
        lambda gate, up: F.silu(gate) * up,
    )
    yield layer(
        "`elementwise`: bias, squared ReLU, scale and add",
        shape,
        lambda: leaves(shape, width, width, shape),
        blocks.fused_scaled_branch,
        blocks.scaled_branch,
    )


def rotary(batch: int, length: int, heads: int, width: int) -> Counted:
    shape = batch, length, heads, width

    def inputs() -> list[Tensor]:
        tables = torch.rand(2, 1, length, width, device=DEVICE, dtype=DTYPE)
        return [*leaves(shape, shape, (width,), (width,)), *tables]

    def eager(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *tables: Tensor) -> Any:
        q, k = F.rms_norm(q, (width,), q_weight, 1e-6), F.rms_norm(k, (width,), k_weight, 1e-6)
        return blocks.rotated(q.transpose(1, 2), k.transpose(1, 2), *tables)

    def ours(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, *tables: Tensor) -> Any:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
        return fused.rotary_embedding(
            q, k, *tables, heads_dim=1, norm="rms", q_weight=q_weight, k_weight=k_weight
        )

    return layer("RMSNorm of q and k + rotary embedding", shape, inputs, ours, eager)


def batch_norm(shape: Shape) -> Counted:
    def inputs() -> list[Tensor]:
        x = torch.randn(shape, device=DEVICE, dtype=DTYPE).to(memory_format=torch.channels_last)
        norm = nn.BatchNorm2d(shape[1], device=DEVICE)
        return [x.requires_grad_(), norm.running_mean, norm.running_var, norm.weight, norm.bias]

    return layer(
        "BatchNorm + ReLU, channels-last",
        shape,
        inputs,
        lambda *tensors: fused.batch_norm(*tensors, True, activation="relu"),
        lambda *tensors: F.batch_norm(*tensors, True).relu_(),
    )


def targets(rows: int, classes: int) -> Tensor:
    return torch.randint(classes, (rows,), device=DEVICE)


def cross_entropy(rows: int, classes: int) -> Counted:
    return layer(
        "Cross-entropy",
        (rows, classes),
        lambda: [*leaves((rows, classes)), targets(rows, classes)],
        fused.cross_entropy,
        lambda logits, target: F.cross_entropy(logits, target),
    )


def linear_loss(rows: int, features: int, classes: int) -> Counted:
    return layer(
        "Linear loss",
        (rows, features, classes),
        lambda: [*leaves((rows, features), (classes, features)), targets(rows, classes)],
        fused.linear_cross_entropy,
        lambda hidden, weight, target: F.cross_entropy(F.linear(hidden, weight), target),
    )


def training_steps() -> Iterator[Counted]:
    def contender(build: Callable[[], tuple[nn.Module, models.Loss]], way: models.Way) -> Contender:
        def prepare() -> Work:
            with DEVICE:
                model, loss = build()
            # Under torch.compile too, transformers would build a mask that an eager step does not.
            return models.without_masks()(models.training_step(model.train(), loss, way))

        return prepare

    for name, build in TRAINED.items():
        peers = {
            "torch": contender(build, models.PEERS["eager"]),
            "compiled": contender(build, models.PEERS["compile"]),
        }
        ways = {name: models.FUSED}
        if build.func is models.text:
            ways[f"{name}, ours with the linear loss"] = models.LINEAR_LOSS
        for row, way in ways.items():
            yield Counted("Training step", row, {OURS: contender(build, way), **peers})


def chosen(own_models: list[str], own_shapes: list[str], with_compiled: bool) -> list[Counted]:
    """The usual cases, or those for a user's own parameters and shapes."""
    cases = [case for model in own_models for case in optimizers(model)]
    for model in own_models:
        only_matrices = all(len(shape) == 2 for shape in shapes_of(model))
        names = [name for name in WITH_PEERS if name != "Muon" or only_matrices]
        cases += [beside_peer(name, model, **dict.fromkeys(FIGURES)) for name in names]
    for text in own_shapes:
        *rows, width = map(int, text.split("x"))
        cases += [*row_layers((*rows, width)), cross_entropy(math.prod(rows), width)]
    cases = cases or [
        *optimizers("gpt2"),
        *beyond_adamw(),
        *row_layers((8192, 4096)),
        rotary(4, 1024, 16, 128),
        batch_norm((32, 256, 56, 56)),
        cross_entropy(2048, 50257),
        *(linear_loss(*sizes) for sizes in LINEAR_LOSSES),
        *training_steps(),
    ]
    if not with_compiled:
        for case in cases:
            case.contenders.pop("compiled", None)
    return cases
