"""Which format holds each value of a parameter's state, and conversions between formats."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.backends.eager.backend import run_once
from fusedopt.engine.rows import memory_order
from fusedopt.optim.rule import Rule, is_on
from fusedopt.optim.state import formats, sharding
from fusedopt.optim.state.formats import Coded, CodedRatio, CodedSigned, CodedSquares, Format, Plain
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.language import BLOCK
from fusedopt.tracing.program import WEIGHT, Column, Program

EMA = "ema"
# What an average holds after a first step with lr=0, by which torch's distributed checkpoints make
# state before the weights are loaded. A value in the tensor itself survives any way of saving it.
UNSTARTED = 2.0**-120
MIN_CODED_SIZE = 4096  # smaller tensors are mostly biases and norms: sensitive, and cheap to keep


@dataclass(frozen=True)
class Storage:
    """The formats of one parameter."""

    weight: Plain
    moments: tuple[Format, ...]
    ema: Plain | None
    rule_counts_steps: bool

    @property
    def has_noise(self) -> bool:
        return any(format.needs_noise for format in (self.weight, *self.moments))

    @property
    def is_coded(self) -> bool:
        """Whether it has 8-bit moments, whose step is bound by arithmetic and not by memory."""
        return any(isinstance(format, Coded) for format in self.moments)

    @property
    def counts_steps(self) -> bool:
        """Noise is drawn from the step count, and an average starts at the first step."""
        return self.rule_counts_steps or self.has_noise or self.ema is not None

    @property
    def real(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return torch.promote_types(self.weight.dtype, torch.float32)

    @property
    def columns(self) -> list[Column]:
        """The tensors in the state, the step count aside."""
        held = self.weight, *self.moments, *filter(None, [self.ema])
        return [column for format in held for column in format.columns if column.key != WEIGHT]


def block_order(param: Tensor) -> tuple[int, ...]:
    """The order of dimensions along which blocks run; () for row-major."""
    order = memory_order(param)
    return () if order == tuple(range(param.dim())) or sharding.is_dtensor(param) else order


def _can_be_coded(param: Any) -> bool:
    if param.numel() < MIN_CODED_SIZE or param.is_complex():
        return False
    if not sharding.is_dtensor(param):
        return True
    # Blocks stay within rows, so that a checkpoint can be cut up again for other ranks.
    if param.dim() < 2 or math.prod(param.shape[1:]) % BLOCK or not param.is_contiguous():
        return False
    cuts = [(param.device_mesh.size(i), dim) for i, dim in sharding.splits(param) if dim]
    parts = math.prod(size for size, _ in cuts)
    if cuts and (any(dim != 1 for _, dim in cuts) or param.shape[1] % (parts * BLOCK)):
        raise RuntimeError(
            f"state_dtype=torch.int8 keeps blocks of {BLOCK} elements along each row, which the "
            f"placements {param.placements} of a {tuple(param.shape)} parameter would cut. "
            "Give this parameter's group another state_dtype."
        )
    return True


def _coded(rule: Rule, name: str, order: tuple[int, ...]) -> Coded:
    moment = rule.moments[name]
    if moment.relative_to:
        return CodedRatio(name, order, squares=CodedSquares(moment.relative_to, order))
    return (CodedSquares if moment.squares else CodedSigned)(name, order)


def is_trainable(dtype: torch.dtype) -> bool:
    """Whether weights of this dtype can be updated. Integers and 8-bit floats cannot."""
    return (dtype.is_floating_point or dtype.is_complex) and dtype.itemsize > 1


def has_formats(param: Tensor) -> bool:
    """Whether a parameter's state is ours to make. Frozen quantized weights are among the rest."""
    return is_trainable(param.dtype) and not sharding.is_foreign(param)


def format_settings(rule: Rule, group: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """The items of a group with the same `storage_for`, unless its state is in 8 bits."""
    settings = [
        ("rounding", group.get("rounding")),
        ("master_weights", bool(group.get("master_weights"))),
        ("state_dtype", group.get("state_dtype")),
        ("ema_decay", None if group.get("ema_decay") is None else 0),
    ]
    for moment in rule.moments.values():
        if moment.when:
            settings.append((moment.when, is_on(group.get(moment.when))))
    return tuple(settings)


def storage_for(rule: Rule, group: Mapping[str, Any], param: Tensor) -> Storage:
    """The formats that a group's options choose for a parameter."""
    if not has_formats(param):
        raise RuntimeError(f"cannot update a parameter of dtype {param.dtype}")
    dtype, simple = param.dtype.to_real(), param.is_complex()
    real = torch.promote_types(dtype, torch.float32)
    master = bool(group.get("master_weights")) and dtype.itemsize == 2 and not simple

    def floating(name: str, dtype: torch.dtype) -> Plain:
        if dtype.itemsize > 2 or group.get("rounding") == "nearest":
            return Plain(name, dtype)
        return formats.Stochastic(name) if dtype is torch.bfloat16 else formats.StochasticHalf(name)

    names, wanted = rule.active(group), None if simple else group.get("state_dtype")
    moments: list[Format]
    if wanted is torch.int8 and _can_be_coded(param):
        # A divisor that is not known to be squares could round to zero in 8 bits.
        risky = rule.divisors(group) - set(rule.declared) if set(names) - set(rule.declared) else ()
        order = block_order(param)
        moments = [formats.Stochastic(n) if n in risky else _coded(rule, n, order) for n in names]
    else:
        wide = wanted is torch.int8 or (wanted is None and (master or dtype is torch.float16))
        moments = [floating(name, real if wide else wanted or dtype) for name in names]
    weight = floating(WEIGHT, dtype)
    if master:
        weight = formats.SplitMaster() if dtype is torch.bfloat16 else formats.CopiedMaster()
    ema = None if group.get("ema_decay") is None else Plain(EMA, real)
    return Storage(weight, tuple(moments), ema, rule.counts_steps)


def stored_format(rule: Rule, name: str, state: Mapping[str, Any]) -> Format | None:
    """The format in which a state holds a moment, going by its keys."""
    if isinstance(state.get(name), Tensor):
        return Plain(name, state[name].dtype.to_real())
    for key in state:
        if match := re.fullmatch(rf"{name}_[a-z]+8_header((?:_\d+)*)", str(key)):
            coded = _coded(rule, name, tuple(map(int, match[1].split("_")[1:])))
            if coded.columns[1].key != key:
                raise ValueError(f"the state holds {key!r}, a format that this rule does not use")
            return coded
    return None


def shape_of(column: Column, shape: torch.Size, order: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a column, for a parameter of this shape."""
    if column.per == "element":
        return tuple(shape)
    row = math.prod(shape[1:])
    if len(shape) > 1 and not order and row % BLOCK == 0:
        return shape[0], row // BLOCK
    return (ceil_div(shape.numel(), BLOCK),)


def dtype_of(column: Column, param: Tensor) -> torch.dtype:
    return column.dtype.to_complex() if param.is_complex() else column.dtype


def zeros(column: Column, param: Tensor) -> Tensor:
    """A new state tensor, laid out and sharded like its parameter."""
    if column.per == "element":
        return torch.zeros_like(param, dtype=dtype_of(column, param))
    part, order = sharding.shard(param), block_order(param)
    header = part.new_zeros(shape_of(column, part.shape, order), dtype=column.dtype)
    return sharding.sharded_like(param, header, shape_of(column, param.shape, order))


def _run(program: Program, tensors: Mapping[str, Tensor], order: tuple[int, ...]) -> None:
    parts = {column.key: sharding.local(tensors[column.key]) for column in program.columns}
    dims = max(parts[c.key].dim() for c in program.columns if c.per == "element")
    run_once(program, parts, order or tuple(range(dims)))


@functools.cache
def _decoder(format: Format) -> Program:
    return Program(torch.float32, {Column("decoded", torch.float32): format.read()})


def decoded(format: Format, state: Mapping[str, Tensor], param: Tensor) -> Tensor:
    """A stored value as one floating-point tensor."""
    tensors = {**state, WEIGHT: param.detach()}
    if len(format.columns) == 1:
        return tensors[format.name]
    tensors["decoded"] = torch.empty_like(param, dtype=torch.float32)
    order = format.order if isinstance(format, Coded) else memory_order(sharding.shard(param))
    _run(_decoder(format), tensors, order)
    return tensors["decoded"]


@functools.cache
def _encoder(coded: tuple[Format, ...]) -> Program:
    by_name = {format.name: format for format in coded}
    values = {name: Column(name, torch.float32).read() for name in by_name}
    written = formats.write_all(by_name, values, dict.fromkeys(by_name, formats.HALF_DRAW))
    return Program(torch.float32, {c: v for w in written.values() for c, v in w.stores.items()})


def encoded(values: Mapping[Format, Tensor], param: Tensor) -> dict[str, Tensor]:
    """New state tensors that hold these moments, rounded to nearest."""
    state = {column.key: zeros(column, param) for format in values for column in format.columns}
    coded = {format: value for format, value in values.items() if isinstance(format, Coded)}
    for format, value in values.items():
        if format not in coded:
            state[format.name].copy_(value)
    if coded:
        sources = {format.name: value.float() for format, value in coded.items()}
        _run(_encoder(tuple(coded)), state | sources, block_order(param))
    return state
