"""The rotary embedding's operator: every form that the kernels know, and its PyTorch reference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedopt.nn.core.operator import FLOATS, Operator

WIDEST_HEAD = 8192  # a program holds at least one whole head in registers
MOST_ROWS = 2**30  # the kernels count rows in 32 bits, past the end of the last tile too
TABLE_TYPES = *FLOATS, torch.float64


class RotaryOptions(NamedTuple):
    """Pair i of a head takes its angle from column `i * pair_step` of the tables."""

    out_dtype: torch.dtype
    pairs: int
    last: bool = False  # the pairs are a head's last elements, not its first
    interleaved: bool = False  # a pair is two neighbours, and not one element from each half
    interleaved_out: bool = False  # the same for the result
    pair_step: int = 1
    cos_step: int = 0  # from the column for a pair's first element to that for its second
    sin_step: int = 0
    signs: tuple[int, ...] = (-1, 1)  # of the sine in a pair's first and second result
    prefix: tuple[int, ...] = ()  # a dimension, and how many of its first entries are not rotated
    norm: str | None = None  # "rms" or "layer"
    weight_offset: float = 0.0  # added to the norm's weight
    has_k: bool = False
    # The results' leading dimensions as they lie in memory, outermost first. By default, as in q.
    q_order: tuple[int, ...] = ()
    k_order: tuple[int, ...] = ()


def memory_order(x: Any) -> list[int]:
    """The dimensions before the last, outermost first. `x` is a tensor or a spec."""
    strides = x.stride()
    return sorted(range(x.dim() - 1), key=lambda dim: -strides[dim])


def _normalized(options: RotaryOptions, x: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    if options.norm == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    if weight is not None:
        x = x * (weight.to(x.dtype) + options.weight_offset)
    return x if bias is None else x + bias


def _rotated(options: RotaryOptions, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs, step = options.pairs, options.pair_step

    def columns(table: Tensor, start: int) -> Tensor:
        return table[..., start : start + pairs * step : step].to(x.dtype)

    rest = x.shape[-1] - 2 * pairs
    part = x[..., rest:] if options.last else x[..., : 2 * pairs]
    first, second = (part[..., ::2], part[..., 1::2]) if options.interleaved else part.chunk(2, -1)
    results = [
        first * columns(cos, 0) + second * (columns(sin, 0) * options.signs[0]),
        second * columns(cos, options.cos_step)
        + first * (columns(sin, options.sin_step) * options.signs[1]),
    ]
    if options.interleaved_out:
        results = [torch.stack(results, -1).reshape(part.shape)]
    if rest:
        results = [x[..., :rest], *results] if options.last else [*results, x[..., 2 * pairs :]]
    return torch.cat(results, -1) if len(results) > 1 else results[0]


def _laid_out(y: Tensor, order: Sequence[int]) -> Tensor:
    order = [*order, y.dim() - 1]
    return y.permute(order).contiguous().permute([order.index(dim) for dim in range(y.dim())])


def _covers(options: RotaryOptions, table: Tensor, x: Tensor) -> bool:
    """Whether the table has a row for each row of `x` that turns."""
    sizes = list(x.shape[:-1])
    if options.prefix:
        sizes[options.prefix[0]] -= options.prefix[1]
    pairs = zip(list(table.shape[:-1])[::-1], sizes[::-1], strict=False)
    return table.dim() <= x.dim() and all(own == 1 or own == size for own, size in pairs)


class _Rotary(Operator):
    name = "rotary"
    host = "fusedopt.nn.rotary.launch"
    options = RotaryOptions
    inputs = (
        "Tensor q, Tensor? k, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? q_bias, "
        "float q_eps, Tensor? k_weight, Tensor? k_bias, float k_eps"
    )
    inductor_matches = True

    def reference(self, options: RotaryOptions, *inputs: Any) -> list[Tensor]:
        q, k, cos, sin = inputs[:4]
        results = []
        for x, norm, order in ((q, inputs[4:7], options.q_order), (k, inputs[7:], options.k_order)):
            if x is None:
                continue
            y = x.to(torch.promote_types(x.dtype, torch.float32))
            y = _normalized(options, y, *norm) if options.norm else y
            if options.prefix:
                dim, count = options.prefix
                kept, y = y.split([count, y.shape[dim] - count], dim)
                y = torch.cat([kept, _rotated(options, y, cos, sin)], dim)
            else:
                y = _rotated(options, y, cos, sin)
            y = y.to(options.out_dtype)
            # A compiler chooses its own layouts, and sorting symbolic strides would add guards.
            compiling = torch.compiler.is_compiling()
            results.append(y if compiling else _laid_out(y, order or memory_order(x)))
        return results

    def output_places(self, options: RotaryOptions) -> Sequence[int]:
        return (0, 1) if options.has_k else (0,)

    def accepts(self, options: RotaryOptions, *inputs: Any) -> bool:
        q, k, cos, sin, q_weight, q_bias, _, k_weight, k_bias, _ = inputs
        given = [t for t in (q, k, q_weight, q_bias, k_weight, k_bias) if t is not None]
        return (
            options.out_dtype in FLOATS
            and all(t.dtype in FLOATS for t in given)
            and all(t.dtype in TABLE_TYPES for t in (cos, sin))
            and not (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
            and q.dim() > 1
            and q.shape[-1] <= WIDEST_HEAD
            and all(t is None or t.shape == q.shape[-1:] for t in (*inputs[4:6], *inputs[7:9]))
            and all(x is None or _covers(options, t, x) for x in (q, k) for t in (cos, sin))
            and all(t.numel() < MOST_ROWS * q.shape[-1] for t in given)
        )


ROTARY = _Rotary()
