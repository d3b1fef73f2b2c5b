"""How a weight or a moment is stored, in the traced language. Zeroed memory reads as zero.

The bit tricks rest on three facts about fp32, whose bits are a sign, 8 of exponent and 23 of
mantissa:

- Its upper 16 bits are a bf16 number.
- For numbers that are not negative, the bits as an integer rise with the number. So an integer
  maximum is a float maximum, and a carry out of the mantissa gives the next power of two.
- Adding uniform random bits to the low bits, and then dropping those, rounds up with a
  probability equal to the fraction that is dropped. That is stochastic rounding.

Checkpoints hold these bytes, so their meaning can change only with `VERSION`.
"""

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
_TINY, _HUGE = 2.0**-126, 2.0**126  # the least normal fp32 number, and what counts as overflow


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
    # The first two uses take the hash's two halves. Later ones take the top of a multiple of it.
    if use == 0:
        return noise & 0xFFFF
    return shift_right_logical(noise * pow(_GOLDEN, use - 1, 2**32) if use > 1 else noise, 16)


def _quiet_bits(x: Value) -> Value:
    """The bits of x, with 0x7FC00000 for NaN. Adding to a GPU's NaN, 0x7FFFFFFF, would give -0."""
    return where(x != x, 0x7FC00000, bits(x))


def _scale_for(magnitude: Value, top_code: float) -> Value:
    """A block's bf16 scale, rounded up, under which no magnitude exceeds `top_code`."""
    largest = from_bits(block_max(bits(magnitude)))
    # _TINY keeps the scale above zero. Adding 0xFFFF before the mask rounds up to a bf16 number.
    return from_bits((bits(largest * (1 / top_code) + _TINY) + 0xFFFF) & _UPPER_HALF)


@dataclass(frozen=True)
class Written:
    """The result of encoding a value."""

    stores: Mapping[Column, Value]
    value: Value | None = None  # what reading it back gives, where something needs that
    in_range: Value | None = None  # false where an 8-bit moment overflowed or was NaN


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
        # The 16 random bits carry into the upper half as often as the lower half calls for.
        kept = from_bits((_quiet_bits(value) + noise) & _UPPER_HALF)
        return Written({self.columns[0]: kept}, kept)


@dataclass(frozen=True)
class StochasticHalf(Plain):
    """The same for fp16. NaN and what exceeds its largest number round to nearest."""

    dtype: torch.dtype = torch.float16
    needs_noise: ClassVar[bool] = True

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        limits, magnitude = torch.finfo(self.dtype), abs(value)
        # fp16's subnormal numbers are spaced like its least normal ones. So move them up among
        # those, round there, and move them back.
        shift = where(magnitude < limits.tiny, limits.tiny, 0.0)
        # fp32 has 13 more mantissa bits than fp16: add 13 random bits, and clear them.
        pattern = (bits(magnitude + shift) + (lift(noise) >> 3)) & ~0x1FFF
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
        # If the user zeroes a weight, a negative remainder borrows from it and gives a NaN's bits.
        return where(master != master, weight, master)

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        pattern = _quiet_bits(value)
        # The weight rounds up exactly when the lower half, read as an int16, is negative. So the
        # two add up to the pattern again. Storing `pattern` as int16 keeps its lower half.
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
    """A logarithmic code for a mean or sum of squares.

    A number's *level* is its fp32 bits shifted right by 18 + `cut`: the exponent and 5 - `cut`
    mantissa bits. Codes 1 to 255 are the 255 consecutive levels that end at the block's *ceiling*,
    and code 0 is zero. A cut of 0, 1, 2 or 3 makes them span a factor of about 2^8, 2^16, 2^32 or
    2^64. The header is the upper half of the ceiling's fp32 bits, with the cut in its last two
    bits, which no level uses.

    A value below the range rounds up to code 1, never to zero: a step is divided by it.
    """

    tag = "log8"
    header_dtype = torch.int16

    def decode(self, code: Value, header: Value) -> Value:
        unit = 0x40000 << (header & 3)  # 2^(18 + cut): from one level's bits to the next's
        ceiling_bits = (header & ~3) << 16
        return from_bits(where(code > 0, code * unit + (ceiling_bits - 255 * unit), 0))

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        # 1. Take the bits, with zero for an overflow or a NaN.
        in_range = value < _HUGE
        pattern = where(in_range, bits(value), 0)
        # 2. Find the distance from the block's least positive pattern to its largest. There is no
        #    block minimum, so take the maximum of the negated patterns, which zeros cannot win.
        positive, top = pattern > 0, block_max(pattern)
        span = top + block_max(where(positive, 0 - pattern, -0x7F000000))
        # 3. Cut the fewest mantissa bits, up to 3, that fit the span into 253 levels. The other
        #    two codes leave room to round outwards at both ends.
        cut = to_int(span >= 253 << 18) + to_int(span >= 253 << 19) + to_int(span >= 253 << 20)
        shift = 18 + cut
        # 4. Code 255 is the level above the largest value, which may round up to it. The lowest
        #    level is that of code 1, but at least 1, since level 0 is the number zero.
        ceiling = (top >> shift) + 1
        lowest = maximum(ceiling, 255) - 254
        # 5. Round stochastically: 4 << cut stretches the 16 random bits over the `shift` dropped.
        level = maximum((noise * (4 << cut) + pattern) >> shift, lowest)
        # 6. Count down from the ceiling to get the code, and pack the header.
        code = where(positive, level - (ceiling - 255), 0)
        kept = from_bits(where(positive, level << shift, 0))
        return Written(self.stores(code, (ceiling << (shift - 16)) | cut), kept, in_range)


@dataclass(frozen=True)
class CodedRatio(Coded):
    """A linear code for a mean that has a mean of squares beside it, as Adam's has.

    It stores mean / sqrt(squares), which is about 1 or less even where the gradient is an outlier.
    That ratio is (code - 128) * scale, and the header is the block's scale.

    No instruction converts between integers and floats here. From 256 to 512 fp32 has a fixed
    exponent, so its mantissa is a fixed-point number: 8 whole bits, then 15 of fraction.
    """

    squares: CodedSquares = field(kw_only=True)
    tag = "ratio8"

    def decode(self, code: Value, header: Value) -> Value:
        # 0x43800000 is 256.0. With the code in its whole bits it is 256 + code.
        level = from_bits(0x43800000 + (code << 15)) - 384
        return level * header * normal_sqrt(self.squares.read() + _TINY)

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        squares = earlier[self.squares.name]
        assert squares.value is not None and squares.in_range is not None
        # 1. Divide by the root of the squares as they will read back, so that their rounding
        #    cancels. Where they restart from zero, so does the mean.
        ratio = where(squares.in_range, value * normal_rsqrt(squares.value + _TINY), 0)
        # 2. Scale the block into [-127, 127], and add 256 + 128: the whole bits are now the code.
        scale = _scale_for(abs(ratio), 127)
        fixed = bits(ratio * (1 / scale) + 384)
        # 3. Doubling makes 16 bits of fraction, to match the noise. Round and drop them. The store
        #    keeps only the low byte, which drops the exponent.
        return Written(self.stores((fixed * 2 + noise) >> 16, scale))


@dataclass(frozen=True)
class CodedSigned(Coded):
    """A floating-point code for any other moment, such as SGD's momentum.

    It is the sign of x, then 4 exponent bits and 3 mantissa bits of 1 + |x| / scale. The header
    is the block's scale. Adding 1 makes code 0 stand for zero, with even spacing near it.

    Elements 10,000 times smaller than their block's largest keep their sign and rough size,
    where a linear code would turn them into noise.
    """

    tag = "float8"

    def decode(self, code: Value, header: Value) -> Value:
        # 0x3F800000 is 1.0. Bit 20 is the last of the three mantissa bits that a code keeps.
        magnitude = (from_bits(0x3F800000 + ((code & 127) << 20)) - 1) * header
        return from_bits(bits(magnitude) | ((code & 128) << 24))  # the sign, from bit 7 to bit 31

    def write(self, value: Value, noise: Operand, earlier: Mapping[str, Written]) -> Written:
        # 1. Take the magnitude, with zero for an overflow or a NaN.
        magnitude = where(abs(value) < _HUGE, abs(value), 0)
        # 2. Scale the block to just under code 127, which stands for 1.875 * 2^15 - 1 = 61,439.
        scale = _scale_for(magnitude, 61_000)
        # 3. Subtracting the bits of 1.0 leaves an exponent from 0 to 15. Round stochastically:
        #    the factor 16 stretches the 16 random bits over the 20 that are dropped.
        level = (noise * 16 + bits(magnitude * (1 / scale) + 1) - 0x3F800000) >> 20
        # 4. Move the sign from bit 31 to bit 7.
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
