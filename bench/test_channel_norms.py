"""BatchNorm, GroupNorm and InstanceNorm with their fusions: forward + backward in bf16."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import fusedopt.nn
from bench.layers import DTYPE, LAYOUTS, both_ways, check, contest, full, quick
from bench.race import GPU, Case, Race
from bench.timing import DEVICE

each_layout = pytest.mark.parametrize("layout", LAYOUTS)

# Channels, side, what follows the norm, and how many such layers there are.
RESNET50 = [
    (64, 112, "relu", 1),
    *[(64, 56, "relu", 6), (256, 56, "add", 3), (256, 56, None, 1), (128, 56, "relu", 1)],
    *[(128, 28, "relu", 7), (512, 28, "add", 4), (512, 28, None, 1), (256, 28, "relu", 1)],
    *[(256, 14, "relu", 11), (1024, 14, "add", 6), (1024, 14, None, 1), (512, 14, "relu", 1)],
    *[(512, 7, "relu", 5), (2048, 7, "add", 3), (2048, 7, None, 1)],
]


@dataclass
class Block:
    """A norm and what follows it. Its layers take x, weight, bias and perhaps a residual."""

    norm: str
    shape: tuple[int, ...]
    layout: str
    activation: str | None = "relu"
    adds: bool = False

    def __post_init__(self) -> None:
        channels = self.shape[1]
        # As in a bf16 model: CUDA's group norm takes one dtype, and batch norms stay in fp32.
        dtype = DTYPE if self.norm == "group" else torch.float32
        parameters = torch.randn(2, channels, device=DEVICE, dtype=dtype)
        self.upstream = [self.full_size()]
        self.inputs = [self.full_size(), *parameters, *[self.full_size()] * self.adds]
        self.inputs = [tensor.detach().requires_grad_() for tensor in self.inputs]
        self.statistics = [torch.ones(channels, device=DEVICE) for _ in range(2)]

    def full_size(self) -> Tensor:
        values = torch.randn(self.shape, device=DEVICE, dtype=DTYPE)
        return (
            values.contiguous(memory_format=LAYOUTS[self.layout]) if values.dim() == 4 else values
        )

    def normalize(self, library: Any, x: Tensor, *parameters: Tensor, **fusions: Any) -> Tensor:
        if self.norm == "group":
            return library.group_norm(x, 32, *parameters, **fusions)
        if self.norm == "instance":
            return library.instance_norm(x, None, None, *parameters, **fusions)
        return library.batch_norm(x, *self.statistics, *parameters, True, **fusions)

    def ours(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Any = None) -> Tensor:
        fusions = {"residual": residual, "activation": self.activation}
        return self.normalize(fusedopt.nn.functional, x, weight, bias, **fusions)

    def eager(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Any = None) -> Tensor:
        y = self.normalize(F, x, weight, bias)
        y = y if residual is None else y + residual
        return getattr(F, self.activation)(y) if self.activation else y

    def check(self) -> None:
        check(self.ours, self.eager, self.inputs, self.upstream)

    def contest(self, passes: int) -> dict[str, Any]:
        self.check()
        return contest(self.ours, {"eager": self.eager}, self.inputs, self.upstream, passes)


@GPU
@each_layout
def test_group_norm_silu(race: Race, layout: str) -> None:
    fields = Block("group", (32, 320, 64, 64), layout, "silu").contest(passes=5)
    race(Case(f"GroupNorm + SiLU, {layout}", **fields, speedup_targets={"compile": 2.5}))


@pytest.mark.parametrize(
    ("layout", "target"), [quick("contiguous", 1.4), quick("channels_last", 2.3)]
)
def test_instance_norm_relu(race: Race, layout: str, target: float) -> None:
    fields = Block("instance", (16, 128, 128, 128), layout).contest(passes=5)
    race(Case(f"InstanceNorm + ReLU, {layout}", **fields, speedup_targets={"compile": target}))


@GPU
@each_layout
def test_batch_norm_relu(race: Race, layout: str) -> None:
    fields = Block("batch", (128, 256, 56, 56), layout).contest(passes=8)
    race(Case(f"BatchNorm + ReLU, {layout}", **fields, share_target=0.94))


@pytest.mark.parametrize("layout", [full("contiguous"), quick("channels_last")])
def test_every_batch_norm_of_resnet50(race: Race, layout: str) -> None:
    ours, eager, size, traffic = [], [], 0, 0
    for channels, side, tail, count in RESNET50:
        block = Block("batch", (256, channels, side, side), layout, tail and "relu", tail == "add")
        block.check()
        ours += [both_ways(block.ours, block.inputs, block.upstream)] * count
        eager += [both_ways(block.eager, block.inputs, block.upstream)] * count
        size += count * block.inputs[0].numel()
        traffic += count * (10 if block.adds else 8) * block.inputs[0].nbytes

    def in_turn(works: Sequence[Any]) -> None:
        for work in works:
            work()

    race(
        Case(
            f"ResNet-50's BatchNorms, {layout}",
            *(size, lambda: in_turn(ours), {"eager": lambda: in_turn(eager)}, traffic),
            speedup_targets={"eager": 2.0},
            by_kernel_time=True,
        )
    )


@each_layout
@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        full("batch", (96, 129, 57, 57)),
        full("batch", (512, 1200, 7, 7)),
        full("batch", (257, 3, 225, 225)),
        full("batch", (50021, 1000)),
        full("instance", (1, 3, 4001, 4001)),
        full("instance", (67, 200, 57, 57)),
        full("group", (1, 128, 1023, 1025)),
        full("group", (40, 960, 28, 28)),
        full("group", (300, 2048, 7, 7)),
    ],
    ids=str,
)
def test_awkward_shapes(race: Race, norm: str, shape: tuple[int, ...], layout: str) -> None:
    fields = Block(norm, shape, layout).contest(passes=8)
    race(Case(f"Awkward {norm} norms, {layout}", **fields, share_target=0.8))
