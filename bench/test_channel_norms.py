"""BatchNorm, GroupNorm and InstanceNorm with their fusions: forward + backward in bf16."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedopt.nn
from bench.race import Case
from bench.test_layers import DEPTH, DTYPE, Race, both_ways, contest, full, quick
from bench.timing import DEVICE, ON_GPU

LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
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
        """Against contiguous fp32, since torch misreads a lone image's channels-last gradient."""
        inputs, upstream = (
            [tensor.detach().float().contiguous().requires_grad_() for tensor in tensors]
            for tensors in (self.inputs, self.upstream)
        )
        got = both_ways(self.ours, self.inputs, self.upstream)()
        assert_agree(got, both_ways(self.eager, inputs, upstream)())

    def contest(self, passes: int) -> dict[str, Any]:
        self.check()
        return contest(self.ours, {"eager": self.eager}, self.inputs, self.upstream, passes)


def assert_agree(got: Any, wanted: Any) -> None:
    for mine, theirs in zip(got, wanted, strict=True):
        assert (mine.float() - theirs).norm() <= (1e-2 if ON_GPU else 1e-3) * theirs.norm()


@pytest.mark.gpu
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


@pytest.mark.gpu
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


@each_layout
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("name", ["BatchNorm2d", "GroupNorm", "InstanceNorm2d"])
def test_small_norms_in_a_chain(race: Race, name: str, activation: str | None, layout: str) -> None:
    block = Block("batch", (8, 64, 14, 14), layout)
    arguments = (8, 64) if name == "GroupNorm" else (64,)
    options = {"affine": True, "device": DEVICE, "dtype": DTYPE if name == "GroupNorm" else None}
    norms = [getattr(nn, name)(*arguments, **options) for _ in range(DEPTH)]

    def ours(x: Tensor, *parameters: Tensor, depth: int = DEPTH) -> Tensor:
        for norm in norms[:depth]:
            x = fusedopt.nn.functional.apply_channel_norm(norm, x, activation=activation)
        return x

    def eager(x: Tensor, *parameters: Tensor, depth: int = DEPTH) -> Tensor:
        for norm in norms[:depth]:
            x = F.relu(norm.forward(x)) if activation else norm.forward(x)
        return x

    x = block.inputs[0]
    assert_agree([ours(x, depth=2)], [eager(x, depth=2).float()])
    inputs = [x, *nn.ModuleList(norms).parameters()]
    race(
        Case(
            f"Small {name}, {activation or 'alone'}, {layout}",
            x.numel(),
            both_ways(ours, inputs, block.upstream),
            {"eager": both_ways(eager, inputs, block.upstream)},
            speedup_targets={"eager": 1.0} if ON_GPU else {},
            repeats=DEPTH,
        )
    )
