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


def _factors(options: RotaryOptions, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """For each element of a result, the factor of its own input and that of its partner's."""
    span, step = options.pairs * options.pair_step, options.pair_step

    def widened(table: Tensor, second: int, signs: Sequence[int]) -> Tensor:
        # A CPU's autocast refuses to stack the 16-bit type that is not its own.
        table = table.to(torch.promote_types(table.dtype, torch.float32))
        sides = [table[..., start : start + span : step] for start in (0, second)]
        sides = [
            side if sign == 1 else side * sign for side, sign in zip(sides, signs, strict=True)
        ]
        return torch.stack(sides, -1 if options.interleaved_out else -2)

    return [widened(cos, options.cos_step, (1, 1)), widened(sin, options.sin_step, options.signs)]


def _rotated(options: RotaryOptions, x: Tensor, own: Tensor, partners: Tensor) -> Tensor:
    """`x` is split and never sliced, since each slice's gradient would have its full size."""
    pairs = options.pairs
    if rest := x.shape[-1] - 2 * pairs:
        a, b = x.split([rest, 2 * pairs] if options.last else [2 * pairs, rest], -1)
        turned = _rotated(options, b if options.last else a, own, partners)
        return torch.cat([a, turned] if options.last else [turned, b], -1)
    paired = x.reshape(*x.shape[:-1], *((pairs, 2) if options.interleaved else (2, pairs)))
    paired = paired if options.interleaved == options.interleaved_out else paired.mT
    swapped = paired.roll(1, -1 if options.interleaved_out else -2)
    return (paired * own.to(x.dtype)).addcmul(swapped, partners.to(x.dtype)).flatten(-2)


def _embedded(
    options: RotaryOptions, x: Tensor, factors: Sequence[Tensor], norm: Any, order: Sequence[int]
) -> Tensor:
    """One result. It is computed with its dimensions in `order`, so that it needs no last copy."""
    order = [*order, x.dim() - 1]
    factors = [each[(None,) * (x.dim() + 1 - each.dim())].permute(*order, -1) for each in factors]
    y = x.permute(order).to(torch.promote_types(x.dtype, torch.float32))
    y = _normalized(options, y, *norm) if options.norm else y
    if options.prefix:
        dim, count = order.index(options.prefix[0] % x.dim()), options.prefix[1]
        kept, y = y.split([count, y.shape[dim] - count], dim)
        y = torch.cat([kept, _rotated(options, y, *factors)], dim)
    else:
        y = _rotated(options, y, *factors)
    y = y.to(options.out_dtype).contiguous()
    return y.permute([order.index(dim) for dim in range(x.dim())])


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
        factors, results = _factors(options, cos, sin), []
        for x, norm, order in ((q, inputs[4:7], options.q_order), (k, inputs[7:], options.k_order)):
            if x is None:
                continue
            # A compiler chooses its own layouts, and sorting symbolic strides would add guards.
            compiling = torch.compiler.is_compiling()
            dims = range(x.dim() - 1) if compiling else order or memory_order(x)
            results.append(_embedded(options, x, factors, norm, dims))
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
