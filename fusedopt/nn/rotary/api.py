"""The rotary position embedding of Llama and its relatives, in one pass each way."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS, Operator

WIDEST_HEAD = 2048  # a program holds at least one whole head


class RotaryOptions(NamedTuple):
    out_dtype: torch.dtype


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is `[batch, heads, positions, width]`; element `i` pairs with `i + width / 2`."""
    low, high = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-high, low), -1) * sin[:, None]


class _Rotary(Operator):
    name = "rotary"
    host = "fusedopt.nn.rotary.launch"
    options = RotaryOptions
    inputs = "Tensor x, Tensor cos, Tensor sin"
    inductor_matches = True

    def reference(self, options: RotaryOptions, *inputs: Any, **noise: Any) -> tuple[Tensor]:
        return (references.cast(reference(*inputs), options.out_dtype),)

    def accepts(self, options: RotaryOptions, *inputs: Any) -> bool:
        x, cos, sin = inputs
        batch, heads, positions, width = x.shape
        strides = positions * heads * width, width, heads * width, 1  # a projection, transposed
        return (
            all(t.dtype in FLOATS for t in inputs)
            and all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
            and cos.shape == sin.shape
            and cos.shape in ((1, positions, width), (batch, positions, width))
            and width <= WIDEST_HEAD
        )


ROTARY = _Rotary()


def rotate(function: Any, narrow: bool, q: Tensor, k: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    """`function(q, k, cos, sin)`, a model's own rotary embedding, by the kernel where it can serve.

    `narrow` says that only attention's matrix products read the results, so that they may be
    written in autocast's type at once.
    """
    if not (
        type(k) is type(cos) is type(sin) is Tensor
        and (q.dim(), k.dim(), cos.dim(), sin.dim()) == (4, 4, 3, 3)
        and q.dtype == k.dtype
        and cos.dtype == sin.dtype
        and q.dtype in FLOATS
        and cos.dtype in FLOATS
        # Some of these functions rotate only as many elements as there are angles.
        and q.shape[3] == k.shape[3] == cos.shape[2] == sin.shape[2] <= WIDEST_HEAD
        and q.shape[3] % 2 == 0
        and not (cos.requires_grad or sin.requires_grad)
    ):
        return function(q, k, cos, sin)
    dtype = references.autocast_dtype(q) if narrow else None
    options = RotaryOptions(dtype or (q.dtype if q.dtype == cos.dtype else torch.float32))
    return ROTARY(options, q, cos, sin)[0], ROTARY(options, k, cos, sin)[0]
