"""How a weight or a moment is stored, in the traced language. Zeroed memory reads as zero."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from fusedopt.tracing.language import (
    Operand,
    Value,
    bits,
    block_max,
    from_bits,
    lift,
    maximum,
    normal_rsqrt,
    normal_sqrt,
    rounded,
    shift_right_logical,
    to_int,
    where,
)
from fusedopt.tracing.program import INDEX, OFFSET, POSITION, WEIGHT, Column

VERSION = 1  # of every format here; a checkpoint's groups carry it as "storage_version"
HALF_DRAW = 0x8000  # the draw that rounds to nearest
_UPPER_HALF, _SIGN = 0xFFFF0000, 0x80000000
_GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio, a multiplier that spreads bits well
_TINY, _HUGE = 2.0**-126, 2.0**126


def _mix(x: Value) -> Value:
    """Chris Wellons's public-domain hash "lowbias32"."""
    x = (x ^ shift_right_logical(x, 16)) * 0x7FEB352D
    x = (x ^ shift_right_logical(x, 15)) * 0x846CA68B
    return x ^ shift_right_logical(x, 16)


def draw(step: Value, inputs: Sequence[Value], use: int) -> Value:
    """16 random bits for one use on one element. An element's uses share one hash.

    They depend on no rank, address or generator, so replicas and resumed runs agree. Each new
    optimizer repeats the step counts, so the bits of the element's `inputs` are hashed too.
    """
    key = INDEX + (_mix(_mix(to_int(step)) + POSITION) + OFFSET)
    for place, value in enumerate(inputs):  # unequal factors, so that no two changes cancel
        key = key + (bits(value) * pow(_GOLDEN, place, 2**32) if place else bits(value))
    noise = _mix(key)
    if use == 0:
        return noise & 0xFFFF
    return shift_right_logical(noise * pow(_GOLDEN, use - 1, 2**32) if use > 1 else noise, 16)


def _quiet_bits(x: Value) -> Value:
    """A GPU's NaN is 0x7FFFFFFF, which rounding by addition would carry into -0."""
    return where(x != x, 0x7FC00000, bits(x))


def _scale_for(magnitude: Value, top_code: float) -> Value:
    """A block's bf16 scale, rounded up, under which no magnitude exceeds `top_code`."""
    largest = from_bits(block_max(bits(magnitude)))
    return from_bits((bits(largest * (1 / top_code) + _TINY) + 0xFFFF) & _UPPER_HALF)


@dataclass(frozen=True)
class Written:
    """The result of encoding a value."""

    stores: Mapping[Column, Value]
    value: Value | None = None  # what reading it back gives, where something needs that
    in_range: Value | None = None


@dataclass(frozen=True)
class Plain:
    """A floating-point tensor, rounded to nearest."""

    name: str
    dtype: torch.dtype
    needs_noise: ClassVar[bool] = False

    @property
    def columns(self) -> tuple[Column, ...]:
        return (Column(self.name, self.dtype),)

    @property
    def resolution(self) -> float:
        """The relative error that repeated storing builds up; 0 for full precision."""
        return 2.0**-7 if self.dtype.itemsize == 2 else 0.0

    def read(self) -> Value:
        return self.columns[0].read()

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        kept = rounded(value, self.dtype)
        return Written({self.columns[0]: kept}, kept)


@dataclass(frozen=True)
class Stochastic(Plain):
    """bf16, rounded up or down with odds that make it right on average."""

    dtype: torch.dtype = torch.bfloat16
    needs_noise: ClassVar[bool] = True

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        kept = from_bits((_quiet_bits(value) + noise) & _UPPER_HALF)
        return Written({self.columns[0]: kept}, kept)


@dataclass(frozen=True)
class StochasticHalf(Plain):
    """The same for fp16. NaN and what exceeds its largest number round to nearest."""

    dtype: torch.dtype = torch.float16
    needs_noise: ClassVar[bool] = True

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        limits, magnitude = torch.finfo(self.dtype), abs(value)
        # Subnormal numbers have the spacing of the least normal ones, so they round among those.
        shift = where(magnitude < limits.tiny, limits.tiny, 0.0)
        pattern = (bits(magnitude + shift) + (lift(noise) >> 3)) & ~0x1FFF  # fp32 has 13 more bits
        signed = from_bits(bits(from_bits(pattern) - shift) | (bits(value) & _SIGN))
        return super().write(where(magnitude < limits.max, signed, value), noise, earlier)


@dataclass(frozen=True)
class SplitMaster(Plain):
    """An fp32 weight as its nearest bf16 (ties away from zero) and a signed 16-bit remainder."""

    name: str = WEIGHT
    dtype: torch.dtype = torch.bfloat16

    @property
    def columns(self) -> tuple[Column, ...]:
        return Column(WEIGHT, self.dtype), Column("weight_remainder", torch.int16)

    def read(self) -> Value:
        weight, remainder = (column.read() for column in self.columns)
        master = from_bits(bits(weight) + remainder)
        return where(master != master, weight, master)  # zero plus a negative remainder is NaN

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        pattern = _quiet_bits(value)
        halves = from_bits((pattern + HALF_DRAW) & _UPPER_HALF), pattern
        return Written(dict(zip(self.columns, halves, strict=True)), value)


@dataclass(frozen=True)
class CopiedMaster(Plain):
    """An fp16 weight with an fp32 copy. A weight that someone else has changed wins."""

    name: str = WEIGHT
    dtype: torch.dtype = torch.float16

    @property
    def columns(self) -> tuple[Column, ...]:
        return Column(WEIGHT, self.dtype), Column("master_weight", torch.float32)

    def read(self) -> Value:
        weight, master = (column.read() for column in self.columns)
        return where(rounded(master, self.dtype) == weight, master, weight)

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        return Written({column: rounded(value, column.dtype) for column in self.columns}, value)


@dataclass(frozen=True)
class Coded:
    """One byte for each element and a 16-bit header for each block of 32.

    An element that has overflowed or is NaN restarts from zero, and so spares its block.
    """

    name: str
    order: tuple[int, ...]  # of the dimensions along which blocks run; () for row-major
    tag: ClassVar[str]
    header_dtype: ClassVar[torch.dtype] = torch.bfloat16
    needs_noise: ClassVar[bool] = True
    resolution: ClassVar[float] = 2.0**-3

    @property
    def columns(self) -> tuple[Column, ...]:
        """The keys say what the bytes mean, so no checkpoint can be read as another format."""
        stem, order = f"{self.name}_{self.tag}", "".join(f"_{dim}" for dim in self.order)
        header = Column(f"{stem}_header{order}", self.header_dtype, "block")
        return Column(f"{stem}_code", torch.uint8), header

    def read(self) -> Value:
        return self.decode(*(column.read() for column in self.columns))

    def decode(self, code: Value, header: Value) -> Value:
        raise NotImplementedError

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        raise NotImplementedError

    def stores(self, code: Value, header: Value) -> dict[Column, Value]:
        return dict(zip(self.columns, (code, header), strict=True))


@dataclass(frozen=True)
class CodedSquares(Coded):
    """fp32's own bits, cut to between 5 and 2 mantissa bits as the block's range allows.

    A value below the range rounds up, never to zero: a step is divided by it.
    """

    tag = "log8"
    header_dtype = torch.int16  # the bits of code 255, and in the last two the mantissa cut

    def decode(self, code: Value, header: Value) -> Value:
        unit = 0x40000 << (header & 3)
        return from_bits(where(code > 0, code * unit + (((header & ~3) << 16) - 255 * unit), 0))

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        in_range = value < _HUGE
        pattern = where(in_range, bits(value), 0)
        positive, top = pattern > 0, block_max(pattern)
        span = top + block_max(where(positive, 0 - pattern, -0x7F000000))
        cut = to_int(span >= 253 << 18) + to_int(span >= 253 << 19) + to_int(span >= 253 << 20)
        shift = 18 + cut
        ceiling = (top >> shift) + 1
        lowest = maximum(ceiling, 255) - 254  # of code 1, or of the least number above zero
        level = maximum((noise * (4 << cut) + pattern) >> shift, lowest)
        code = where(positive, level - (ceiling - 255), 0)
        kept = from_bits(where(positive, level << shift, 0))
        return Written(self.stores(code, (ceiling << (shift - 16)) | cut), kept, in_range)


@dataclass(frozen=True)
class CodedRatio(Coded):
    """A mean over the root of its mean square, linearly: near 1 even at an outlier."""

    squares: CodedSquares = field(kw_only=True)
    tag = "ratio8"

    def decode(self, code: Value, header: Value) -> Value:
        level = from_bits(0x43800000 + (code << 15)) - 384  # from 256 to 512, fp32 is fixed point
        return level * header * normal_sqrt(self.squares.read() + _TINY)

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        squares = earlier[self.squares.name]
        assert squares.value is not None and squares.in_range is not None
        ratio = where(squares.in_range, value * normal_rsqrt(squares.value + _TINY), 0)
        scale = _scale_for(abs(ratio), 127)
        fixed = bits(ratio * (1 / scale) + 384)
        return Written(self.stores((fixed * 2 + noise) >> 16, scale))


@dataclass(frozen=True)
class CodedSigned(Coded):
    """A sign, 4 exponent bits and 3 mantissa bits of 1 + |x| / scale.

    Elements 10,000 times smaller than their block's largest keep their sign and rough size,
    where a linear code would turn them into noise.
    """

    tag = "float8"

    def decode(self, code: Value, header: Value) -> Value:
        magnitude = (from_bits(0x3F800000 + ((code & 127) << 20)) - 1) * header
        return from_bits(bits(magnitude) | ((code & 128) << 24))

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        magnitude = where(abs(value) < _HUGE, abs(value), 0)
        scale = _scale_for(magnitude, 61_000)  # code 127 stands for 61,439
        level = (noise * 16 + bits(magnitude * (1 / scale) + 1) - 0x3F800000) >> 20
        return Written(self.stores(level | ((bits(value) >> 24) & 128), scale))


Format = Plain | Coded


def write_all(
    formats: Mapping[str, Format], values: Mapping[str, Value], noises: Mapping[str, Operand]
) -> dict[str, Written]:
    """Encode named values, each ratio after the squares that it refers to."""
    written: dict[str, Written] = {}
    for name in sorted(values, key=lambda name: isinstance(formats[name], CodedRatio)):
        written[name] = formats[name].write(values[name], noises[name], written)
    return written
