"""Each fusion as a module of ordinary layers, and as the one call that stands for them.

A block takes its layers from `torch.nn` or from `fusedopt.nn`. Its `forward` and `fused` take
`operands` tensors of one shape.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedopt
from bench.layers import Shape
from fusedopt.nn import functional as fused


class Block(nn.Module):
    """`fused` is None where only `fuse` reaches the kernels."""

    images = False  # it takes [N, C, H, W], and not rows
    operands = 1
    fused: Callable[..., Any] | None = None

    def __init__(self, layers: Any, shape: Shape) -> None:
        super().__init__()
        self.build(layers, shape[1], shape[0])

    def build(self, layers: Any, width: int, rows: int) -> None:
        raise NotImplementedError


class Dropout(Block):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.dropout = layers.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(x)

    def fused(self, x: Tensor) -> Tensor:
        return fused.dropout(x, self.dropout.p)


class GeluDropoutAdd(Dropout):
    operands = 2

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return residual + self.dropout(F.gelu(x))

    def fused(self, x: Tensor, residual: Tensor) -> Tensor:
        return fused.dropout(x, self.dropout.p, activation="gelu", residual=residual)


class SwiGlu(Block):
    operands = 2

    def build(self, layers: Any, width: int, rows: int) -> None:
        self.activation = nn.SiLU()

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * up

    def fused(self, gate: Tensor, up: Tensor) -> Tensor:
        return fused.gated_activation(gate, up)


def scaled_branch(x: Tensor, bias: Tensor, scale: Tensor, residual: Tensor) -> Tensor:
    """A user's own function: a bias, a squared ReLU and a LayerScale, added to a residual."""
    return residual + scale * F.relu(x + bias).square()


fused_scaled_branch = fusedopt.elementwise(scaled_branch)


class ScaledBranch(Block):
    operands = 2

    def build(self, layers: Any, width: int, rows: int) -> None:
        self.bias, self.scale = (nn.Parameter(torch.rand(width)) for _ in range(2))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return scaled_branch(x, self.bias, self.scale, residual)

    def fused(self, x: Tensor, residual: Tensor) -> Tensor:
        return fused_scaled_branch(x, self.bias, self.scale, residual)


class LayerNorm(Block):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.norm = layers.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def fused(self, x: Tensor) -> Tensor:
        return fused.layer_norm(x, self.norm.normalized_shape, self.norm.weight, self.norm.bias)


class RmsNorm(LayerNorm):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.norm = layers.RMSNorm(width, 1e-6)

    def fused(self, x: Tensor) -> Tensor:
        return fused.rms_norm(x, self.norm.normalized_shape, self.norm.weight, 1e-6)


class AddLayerNorm(Block):
    operands = 2

    def build(self, layers: Any, width: int, rows: int) -> None:
        self.dropout, self.norm = layers.Dropout(0.1), layers.LayerNorm(width)

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = residual + self.dropout(x)
        return self.norm(total), total

    def fused(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        norm = self.norm
        return fused.dropout_add_layer_norm(x, residual, norm.weight, norm.bias, self.dropout.p)


class AddRmsNorm(AddLayerNorm):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.dropout, self.norm = layers.Dropout(0.1), layers.RMSNorm(width, 1e-6)

    def fused(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return fused.dropout_add_rms_norm(x, residual, self.norm.weight, self.dropout.p, eps=1e-6)


class CrossEntropy(Block):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.loss = layers.CrossEntropyLoss(label_smoothing=0.1)
        self.register_buffer("target", torch.randint(width, (rows,)))
        self.register_buffer("mix_target", torch.randint(width, (rows,)))

    def forward(self, logits: Tensor) -> Tensor:
        return self.loss(logits, self.target)

    def fused(self, logits: Tensor) -> Tensor:
        return fused.cross_entropy(logits, self.target, label_smoothing=0.1)


class Mixup(CrossEntropy):
    def forward(self, logits: Tensor) -> Tensor:
        return 0.7 * self.loss(logits, self.target) + 0.3 * self.loss(logits, self.mix_target)

    def fused(self, logits: Tensor) -> Tensor:
        mix = {"mix_target": self.mix_target, "mix_weight": 0.7}
        return fused.cross_entropy(logits, self.target, label_smoothing=0.1, **mix)


class CappedLoss(CrossEntropy):
    def forward(self, logits: Tensor) -> Tensor:
        return self.loss(30 * torch.tanh(logits / 30), self.target)

    def fused(self, logits: Tensor) -> Tensor:
        return fused.cross_entropy(logits, self.target, label_smoothing=0.1, softcap=30.0)


class LinearLoss(Block):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.head = nn.Linear(width, 4 * width + 1, bias=False)
        self.register_buffer("target", torch.randint(4 * width, (rows,)))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.cross_entropy(self.head(hidden), self.target)

    def fused(self, hidden: Tensor) -> Tensor:
        return fused.linear_cross_entropy(hidden, self.head.weight, self.target)


def rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + turned(q) * sin, k * cos + turned(k) * sin


def turned(x: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return torch.cat((-high, low), -1)


class Rotary(Block):
    """A row is one position's two heads."""

    operands = 2

    def build(self, layers: Any, width: int, rows: int) -> None:
        self.attention, self.shape = nn.Identity(), (1, rows, 2, width // 2)
        self.register_buffer("angles", torch.rand(2, 1, rows, width // 2))

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = self.angles
        q, k = q.view(self.shape).transpose(1, 2), k.view(self.shape).transpose(1, 2)
        q, k = rotated(q, k, cos, sin)
        return q, k

    def fused(self, q: Tensor, k: Tensor) -> Any:
        q, k = q.view(self.shape).transpose(1, 2), k.view(self.shape).transpose(1, 2)
        return fused.rotary_embedding(q, k, *self.angles, heads_dim=1)


class BatchNorm(Block):
    images = True

    def build(self, layers: Any, width: int, rows: int) -> None:
        self.norm = layers.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)

    def fused(self, x: Tensor) -> Tensor:
        return fused.apply_channel_norm(self.norm, x)


class GroupNorm(BatchNorm):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.norm = layers.GroupNorm(32, width)


class InstanceNorm(BatchNorm):
    def build(self, layers: Any, width: int, rows: int) -> None:
        self.norm = layers.InstanceNorm2d(width, affine=True)


class BatchNormAddRelu(BatchNorm):
    operands = 2

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return F.relu(self.norm(x) + residual)

    def fused(self, x: Tensor, residual: Tensor) -> Tensor:
        return fused.apply_channel_norm(self.norm, x, residual=residual, activation="relu")


class GroupNormSilu(GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.norm(x))

    def fused(self, x: Tensor) -> Tensor:
        return fused.apply_channel_norm(self.norm, x, activation="silu")


class MaxPool(Block):
    images = True

    def build(self, layers: Any, width: int, rows: int) -> None:
        self.pool = nn.MaxPool2d(3, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(x)


BLOCKS: list[type[Block]] = [
    *(Dropout, GeluDropoutAdd, SwiGlu, LayerNorm, RmsNorm, AddLayerNorm, AddRmsNorm, Rotary),
    *(ScaledBranch, CrossEntropy, Mixup, CappedLoss, LinearLoss),
    *(BatchNorm, GroupNorm, InstanceNorm, BatchNormAddRelu, GroupNormSilu, MaxPool),
]
