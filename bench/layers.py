"""What the layers' benchmarks share. They time forward + backward, in bf16 on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pytest
import torch
from torch import Tensor

from bench.race import FULL, GPU
from bench.timing import DEVICE, ON_GPU, Work

Layer = Callable[..., Any]
Shape = tuple[int, ...]
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}
DEPTH = 24  # layers in a chain: one `autograd.grad` call costs more than a small layer


def quick(*values: Any) -> Any:
    return pytest.param(*values, marks=GPU)


def full(*values: Any) -> Any:
    return pytest.param(*values, marks=[GPU, FULL])


def leaves(*shapes: Shape) -> list[Tensor]:
    return [torch.randn(s, device=DEVICE, dtype=DTYPE, requires_grad=True) for s in shapes]


def both_ways(layer: Layer, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> Work:
    def work() -> tuple[Tensor, ...]:
        outputs = layer(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return *outputs, *torch.autograd.grad(outputs, inputs, upstream)

    return work


def widened(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous too, since torch misreads a lone image's channels-last gradient."""
    return [tensor.detach().float().contiguous().requires_grad_() for tensor in tensors]


def assert_agree(got: Any, wanted: Any, baseline: Any = None) -> None:
    """A `baseline`'s error is allowed too: where rounding flips a ReLU, its gradient jumps."""
    for mine, exact, theirs in zip(got, wanted, baseline or wanted, strict=True):
        allowed = (1e-2 if ON_GPU else 1e-4) * exact.norm() + 2 * exact.dist(theirs.float())
        assert exact.dist(mine.float()) <= allowed


def check(ours: Layer, eager: Layer, inputs: Sequence[Tensor], upstream: Sequence[Tensor]) -> None:
    """Each result is within a few roundings of torch's in fp32."""
    wanted = both_ways(eager, widened(inputs), widened(upstream))()
    assert_agree(both_ways(ours, inputs, upstream)(), wanted)


def assert_keeps_nine_tenths(kept: Tensor) -> None:
    assert abs(kept.sum() / kept.numel() - 0.9) < 1e-3 + 2 * kept.numel() ** -0.5


def contest(
    ours: Layer,
    peers: Mapping[str, Layer | None],
    inputs: Sequence[Tensor],
    upstream: Sequence[Tensor],
    passes: float,
) -> dict[str, Any]:
    """The fields of a case whose least traffic is `passes` over its first input."""
    peers = {name: layer for name, layer in peers.items() if layer}
    if ON_GPU:
        torch.compiler.reset()
        peers["compile"] = torch.compile(peers["eager"], dynamic=False)
    return {
        "size": inputs[0].numel(),
        "ours": both_ways(ours, inputs, upstream),
        "peers": {name: both_ways(layer, inputs, upstream) for name, layer in peers.items()},
        "traffic": int(passes * inputs[0].nbytes) if ON_GPU else None,
        "by_kernel_time": True,
    }
