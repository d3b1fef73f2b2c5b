"""The rotary position embedding, with the norm of q and k before it, in one pass each way."""

import functools
from typing import Any, Literal

import torch
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.rotary.operator import ROTARY, RotaryOptions


def rotary_embedding(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    heads_dim: int | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    rotate_last: bool = False,
    norm: Literal["rms", "layer"] | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Any:
    r"""Rotate the queries and keys of attention by their positions, after an optional norm.

    Each pair :math:`(a, b)` of a head's elements becomes

    .. math:: (a \cos\theta - b \sin\theta, \; b \cos\theta + a \sin\theta)

    as in Su et al., `RoFormer <https://arxiv.org/abs/2104.09864>`_. One kernel does this for both
    tensors, in fp32, and one more does backward. They read ``q`` and ``k`` where they lie, so
    transposed views and slices of one projection need no copy.

    Args:
        q: The queries, with a head's elements last: ``[batch, heads, positions, width]``,
            ``[batch, positions, heads, width]``, ``[tokens, heads, width]`` or the like.
        k: The keys, which may have fewer heads. ``None`` rotates ``q`` alone.
        cos: The angles' cosines. The last dimension has one entry for each pair, or one for each
            rotated element, in the elements' order. The others broadcast against those of ``q``
            and ``k``. If ``cos`` or ``sin`` needs a gradient, PyTorch's operators run.
        sin: Their sines, in the same shape.
        heads_dim: The dimension of ``q`` that has the heads, if the tables have no such dimension.
            With it, a table is ``[positions, width]`` or ``[batch, positions, width]``.
        interleaved: Whether a pair is two neighbouring elements, as in GPT-J. By default it is one
            element from each half, as in transformers' Llama.
        rotary_dim: How many of a head's elements are rotated. By default, all.
        rotate_last: Whether those are the head's last elements, and not its first.
        norm: ``"rms"`` or ``"layer"`` normalizes each whole head first.
        q_weight: The norm's weight for ``q``, of shape ``[width]``.
        k_weight: Its weight for ``k``.
        q_bias: Its bias for ``q``.
        k_bias: Its bias for ``k``.
        eps: What the norm adds to the variance.
        weight_offset: A number that is added to both weights. It is 1 in Gemma.
        out_dtype: The results' type. By default it is that of ``q``, also under autocast.

    Returns:
        The rotated ``q`` and ``k``, or only ``q`` if ``k`` is ``None``. Each has its input's shape
        and its order of dimensions in memory.

    Raises:
        TypeError: If an input is not a floating-point tensor.
        ValueError: If the shapes or the options do not fit together.

    Example:
        >>> import torch
        >>> from fusedopt.nn.functional import rotary_embedding
        >>> q, k = torch.randn(2, 8, 10, 64), torch.randn(2, 2, 10, 64)
        >>> angles = torch.outer(torch.arange(10.0), 1e4 ** -(torch.arange(32) / 32))
        >>> q, k = rotary_embedding(q, k, angles.cos(), angles.sin(), norm="rms")
        >>> k.shape
        torch.Size([2, 2, 10, 64])
    """
    parameters = q_weight, q_bias, k_weight, k_bias
    check = _checked if torch.compiler.is_compiling() else _checked_once
    given = q, k, cos, sin, *parameters
    settings = heads_dim, interleaved, rotary_dim, rotate_last, norm, weight_offset, out_dtype
    options, missing_dim = check(*settings, *map(_described, given))
    if missing_dim is not None:
        cos, sin = cos.unsqueeze(missing_dim), sin.unsqueeze(missing_dim)
    eps = float(eps)
    results = ROTARY(options, q, k, cos, sin, q_weight, q_bias, eps, k_weight, k_bias, eps)
    return results[0] if k is None else (results[0], results[1])


Described = tuple[tuple[int, ...], torch.dtype] | None
_NAMES = "q", "k", "cos", "sin", "q_weight", "q_bias", "k_weight", "k_bias"


def _described(tensor: Any) -> Described:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise TypeError(f"rotary_embedding expected a tensor, but got {type(tensor).__name__}")
    return tensor.shape, tensor.dtype


def _checked(
    heads_dim: int | None,
    interleaved: bool,
    rotary_dim: int | None,
    rotate_last: bool,
    norm: str | None,
    weight_offset: float,
    out_dtype: torch.dtype | None,
    *tensors: Any,
) -> tuple[RotaryOptions, int | None]:
    """The operator's options, and the dimension that the tables lack. Raises on bad input."""
    shapes = {}
    for name, described in zip(_NAMES, tensors, strict=True):
        if described is None and name not in ("q", "cos", "sin"):
            continue
        if described is None or not described[1].is_floating_point:
            raise TypeError(f"`{name}` must be a floating-point tensor")
        if not described[0]:
            raise ValueError(f"`{name}` must have at least one dimension")
        shapes[name] = list(described[0])
    references.check_out_dtype(out_dtype)
    width, columns = shapes["q"][-1], shapes["cos"][-1]
    rotated = width if rotary_dim is None else int(rotary_dim)
    if rotated % 2 or not 0 < rotated <= width:
        raise ValueError(f"cannot rotate {rotated} elements of a head of {width} in pairs")
    if columns != rotated and 2 * columns != rotated:
        raise ValueError(
            f"`cos` must have {rotated // 2} or {rotated} columns, but has {columns}. "
            "To rotate part of a head, give `rotary_dim`."
        )
    missing_dim = _check_tables(shapes, heads_dim)
    _check_norm(shapes, norm)
    pairs, interleaved = rotated // 2, bool(interleaved)
    steps = (1, 0, 0) if columns != rotated else (2, 1, 1) if interleaved else (1, pairs, pairs)
    form = bool(rotate_last), interleaved, interleaved, *steps
    dtype, offset = out_dtype or tensors[0][1], float(weight_offset)
    options = RotaryOptions(
        dtype, pairs, *form, norm=norm, weight_offset=offset, has_k="k" in shapes
    )
    return options, missing_dim


_checked_once = functools.lru_cache(4096)(_checked)


def _check_tables(shapes: dict[str, list[int]], heads_dim: int | None) -> int | None:
    q, table, missing_dim = shapes["q"], list(shapes["cos"]), None
    if table != shapes["sin"]:
        raise ValueError(f"`cos` and `sin` differ in shape: {table} and {shapes['sin']}")
    if heads_dim is not None:
        if not -len(q) <= heads_dim < len(q) or heads_dim % len(q) == len(q) - 1:
            raise ValueError(f"`heads_dim` must be one of the first {len(q) - 1} dimensions of `q`")
        from_end = heads_dim % len(q) - len(q)
        if len(table) >= -from_end:
            missing_dim = from_end
            table.insert(len(table) + from_end + 1, 1)
    for name in ("q", "k") if "k" in shapes else ("q",):
        shape = shapes[name]
        if len(shape) != len(q) or shape[-1] != q[-1]:
            raise ValueError(f"`q` and `k` differ in their rank or head width: {q} and {shape}")
        sizes = zip(table[-2::-1], shape[-2::-1], strict=False)
        if len(table) > len(shape) or any(own != 1 and own != size for own, size in sizes):
            raise ValueError(
                f"tables of shape {shapes['cos']} do not broadcast to `{name}` of shape {shape}. "
                "Give `heads_dim` if, and only if, they have no dimension for the heads."
            )
    return missing_dim


def _check_norm(shapes: dict[str, list[int]], norm: str | None) -> None:
    if norm not in (None, "rms", "layer"):
        raise ValueError(f"`norm` must be 'rms', 'layer' or None, but got {norm!r}")
    for name in _NAMES[4:]:
        if name in shapes and (norm is None or name[0] not in shapes):
            raise ValueError(f"`{name}` was given without `{name[0] if norm else 'norm'}`")
        if name in shapes and shapes[name] != shapes["q"][-1:]:
            raise ValueError(f"`{name}` must have shape {shapes['q'][-1:]}, but has {shapes[name]}")
