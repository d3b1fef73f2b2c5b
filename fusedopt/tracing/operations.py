"""The operations that a formula is made of, each with the torch call that it stands for.

A *primitive* has a line of Triton and its partial derivatives. Every other operation is defined by
primitives, and its derivative follows from that. Both are written for `Symbol` arguments.

A definition's `where` decides the derivative at a kink and at NaN, so each comparison is the one in
torch's backward kernel.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import where

Function = Callable[..., Any]


@dataclass(frozen=True)
class Operation:
    """One row of the table."""

    reference: Function
    definition: Function | None = None
    code: str = ""  # of a primitive; `numerics` is fusedopt.nn.core.numerics
    slopes: Function | None = None  # of a primitive: (result, *arguments) -> one for each argument
    upcasts: bool = False  # autocast on a GPU runs it in fp32
    boolean: bool = False  # its result


def _clamp_passes_at_bounds() -> bool:
    """Whether an input that equals a bound gets all the gradient. Newer torch gives it none."""
    with torch.inference_mode(False), torch.enable_grad():
        node: Any = torch.ones((), device="cpu", requires_grad=True).clamp(min=1).grad_fn
        return bool(node(torch.ones((), device="cpu")))


_PASSES_AT_BOUNDS = _clamp_passes_at_bounds()
_within = operator.le if _PASSES_AT_BOUNDS else operator.lt


def _primitive(reference: Function, code: str, slopes: Function, **traits: bool) -> Operation:
    return Operation(reference, None, code, slopes, **traits)


def _comparison(reference: Function, code: str) -> Operation:
    return Operation(reference, code=code, boolean=True)


def _larger_share(a: Any, b: Any) -> Any:
    return where(a < b, 0, where(a == b, 0.5, 1))


def _power_slopes(y: Any, base: Any, exponent: Any) -> tuple[Any, Any]:
    by_base = where(exponent == 0, 0, exponent * base.real_power(exponent - 1))
    return by_base, where((base == 0) & (exponent >= 0), 0, y * base.log())


_PRIMITIVES = {
    "add": _primitive(operator.add, "{} + {}", lambda y, a, b: (1, 1)),
    "sub": _primitive(operator.sub, "{} - {}", lambda y, a, b: (1, -1)),
    "mul": _primitive(operator.mul, "{} * {}", lambda y, a, b: (b, a)),
    "quotient": _primitive(operator.truediv, "{} / {}", lambda y, a, b: (1 / b, -(y / b))),
    "real_power": _primitive(operator.pow, "numerics.power({}, {})", _power_slopes),
    "abs": _primitive(operator.abs, "tl.abs({})", lambda y, x: [x.sign()]),
    "sqrt": _primitive(torch.sqrt, "tl.sqrt_rn({})", lambda y, x: [0.5 / y]),
    "rsqrt": _primitive(torch.rsqrt, "tl.rsqrt({})", lambda y, x: [-0.5 * y * y * y], upcasts=True),
    "exp": _primitive(torch.exp, "numerics.exp({})", lambda y, x: [y], upcasts=True),
    "exp2": _primitive(torch.exp2, "tl.exp2({})", lambda y, x: [math.log(2) * y]),
    "expm1": _primitive(torch.expm1, "numerics.expm1({})", lambda y, x: [x.exp()], upcasts=True),
    "log": _primitive(torch.log, "tl.log({})", lambda y, x: [1 / x], upcasts=True),
    "log1p": _primitive(
        torch.log1p, "numerics.log1p({})", lambda y, x: [1 / (1 + x)], upcasts=True
    ),
    "sin": _primitive(torch.sin, "tl.sin({})", lambda y, x: [x.cos()]),
    "cos": _primitive(torch.cos, "tl.cos({})", lambda y, x: [-x.sin()]),
    "tanh": _primitive(torch.tanh, "numerics.tanh({})", lambda y, x: [1 - y * y]),
    "erf": _primitive(
        torch.erf,
        "tl.erf({})",
        lambda y, x: [2 / math.sqrt(math.pi) * (-math.log2(math.e) * x * x).exp2()],
    ),
    "sigmoid": _primitive(
        torch.sigmoid, "numerics.sigmoid({})", lambda y, x: [y * x.sigmoid_complement()]
    ),
    "sigmoid_complement": Operation(
        lambda x: torch.sigmoid(-x), code="numerics.sigmoid_complement({})"
    ),
    "maximum": _primitive(
        torch.maximum,
        "tl.maximum({}, {}, tl.PropagateNan.ALL)",
        lambda y, a, b: (_larger_share(a, b), _larger_share(b, a)),
    ),
    "minimum": _primitive(
        torch.minimum,
        "tl.minimum({}, {}, tl.PropagateNan.ALL)",
        lambda y, a, b: (_larger_share(b, a), _larger_share(a, b)),
    ),
    "where": _primitive(
        where, "tl.where({}, {}, {})", lambda y, c, a, b: (0, where(c, 1, 0), where(c, 0, 1))
    ),
    # The value of the first argument, with the derivative of the second.
    "sloped_as": _primitive(lambda value, like: value, "{}", lambda y, value, like: (0, 1)),
    "floor": Operation(torch.floor, code="tl.floor({})"),
    "ceil": Operation(torch.ceil, code="tl.ceil({})"),
    "round": Operation(torch.round, code="numerics.round_to_even({})"),
    "detach": Operation(lambda x: x.detach(), code="{}"),
    "lt": _comparison(operator.lt, "{} < {}"),
    "le": _comparison(operator.le, "{} <= {}"),
    "gt": _comparison(operator.gt, "{} > {}"),
    "ge": _comparison(operator.ge, "{} >= {}"),
    "eq": _comparison(operator.eq, "{} == {}"),
    "ne": _comparison(operator.ne, "{} != {}"),
    "bitwise_and": _comparison(operator.and_, "{} & {}"),
    "bitwise_or": _comparison(operator.or_, "{} | {}"),
    "bitwise_xor": _comparison(operator.xor, "{} ^ {}"),
    "bitwise_not": _comparison(operator.invert, "~{}"),
}


def _divide(input: Any, other: Any) -> Any:
    """torch's GPU kernel, too, multiplies by the reciprocal of a number."""
    return input * (1 / other.number) if other.number else input.quotient(other)


def _power(input: Any, exponent: Any) -> Any:
    """Small whole and half powers are products, as in torch."""
    n = exponent.number
    if n in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [input] * int(n))
    if n in (-1, -2):
        return (1 / input) ** -n
    if n in (0.5, -0.5):
        return input.sqrt() if n > 0 else input.rsqrt()
    return input.real_power(exponent)


def _hardtanh(input: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    flat = (input <= min_val) | (input >= max_val)
    return input.maximum(min_val).minimum(max_val).sloped_as(where(flat, 0, input))


def _clamp_between_numbers(x: Any, low: Any, high: Any) -> Any:
    inside = _within(low, x) & _within(x, high)
    return x.maximum(low).minimum(high).sloped_as(where(inside, x, 0))


def _clamp_between_tensors(x: Any, low: Any, high: Any) -> Any:
    y = x.maximum(low).minimum(high)
    if not _PASSES_AT_BOUNDS:
        return y.sloped_as(where(low == high, where(x < low, low, where(x > high, high, x)), y))
    at_bound = where((x < low) & (low < high), low, where((x > high) | (high < low), high, 0))
    return y.sloped_as(where((low <= x) & (x <= high), x, at_bound))


def _elu(input: Any, alpha: Any = 1.0) -> Any:
    return where(input <= 0, alpha * input.expm1(), input)


def _softplus(input: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    return where(input * beta > threshold, input, (input * beta).exp().log1p() / beta)


def _shrunk(x: Any, bound: Any, outside: Any) -> Any:
    return where((-bound <= x) & (x <= bound), 0, outside)


def _defined(reference: Function, definition: Function, **traits: bool) -> Operation:
    return Operation(reference, definition, "", None, **traits)


_DEFINED = {
    "neg": _defined(operator.neg, lambda input: input * -1),
    "div": _defined(operator.truediv, _divide),
    "pow": _defined(operator.pow, _power, upcasts=True),
    "square": _defined(torch.square, lambda input: input * input, upcasts=True),
    "reciprocal": _defined(torch.reciprocal, lambda input: 1 / input, upcasts=True),
    "sign": _defined(torch.sign, lambda input: where(input > 0, 1, where(input < 0, -1, 0))),
    "trunc": _defined(torch.trunc, lambda input: where(input < 0, input.ceil(), input.floor())),
    "log2": _defined(torch.log2, lambda input: input.log() / math.log(2), upcasts=True),
    "log10": _defined(torch.log10, lambda input: input.log() / math.log(10), upcasts=True),
    "tan": _defined(torch.tan, lambda input: input.sin() / input.cos(), upcasts=True),
    "isnan": _defined(torch.isnan, lambda input: input != input, boolean=True),
    "isinf": _defined(torch.isinf, lambda input: abs(input) == math.inf, boolean=True),
    "isfinite": _defined(torch.isfinite, lambda input: abs(input) < math.inf, boolean=True),
    "lerp": _defined(
        torch.lerp,
        lambda input, end, weight: where(
            abs(weight) < 0.5, input + weight * (end - input), end - (end - input) * (1 - weight)
        ),
    ),
    "masked_fill": _defined(
        torch.masked_fill, lambda input, mask, value: where(mask, value, input)
    ),
    "clamp": _defined(torch.clamp, _clamp_between_numbers),
    "clamp_min": _defined(
        torch.clamp_min, lambda x, low: x.maximum(low).sloped_as(where(_within(low, x), x, 0))
    ),
    "clamp_max": _defined(
        torch.clamp_max, lambda x, high: x.minimum(high).sloped_as(where(_within(x, high), x, 0))
    ),
    "relu": _defined(F.relu, lambda input: where(input <= 0, 0, input)),
    "relu6": _defined(F.relu6, lambda input: F.hardtanh(input, 0.0, 6.0)),
    "hardtanh": _defined(F.hardtanh, _hardtanh),
    "leaky_relu": _defined(
        F.leaky_relu,
        lambda input, negative_slope=0.01: where(input > 0, input, input * negative_slope),
    ),
    "threshold": _defined(
        F.threshold, lambda input, threshold, value: where(input <= threshold, value, input)
    ),
    "hardsigmoid": _defined(
        F.hardsigmoid,
        lambda input: (
            (input / 6 + 0.5).maximum(0).minimum(1).sloped_as(where(abs(input) < 3, input / 6, 0))
        ),
    ),
    "hardswish": _defined(F.hardswish, lambda input: input * F.hardsigmoid(input)),
    "elu": _defined(F.elu, _elu),
    "celu": _defined(
        F.celu, lambda input, alpha=1.0: where(input <= 0, alpha * (input / alpha).expm1(), input)
    ),
    "selu": _defined(F.selu, lambda input: 1.0507009873554805 * _elu(input, 1.6732632423543772)),
    "silu": _defined(F.silu, lambda input: input * input.sigmoid()),
    "gelu": _defined(F.gelu, lambda input: input * (0.5 + 0.5 * (input * 0.5**0.5).erf())),
    # (1 + tanh(u)) / 2 equals sigmoid(2u), which is cheaper and does not cancel.
    "gelu_tanh": _defined(
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x * (x * (1.5957691216057308 + 0.07135481627260025 * (x * x))).sigmoid(),
    ),
    "softplus": _defined(F.softplus, _softplus, upcasts=True),
    "mish": _defined(F.mish, lambda input: input * _softplus(input, 1.0, 40.0).tanh()),
    "log_sigmoid": _defined(F.logsigmoid, lambda input: -_softplus(-input, 1.0, 40.0)),
    "softsign": _defined(F.softsign, lambda input: input / (abs(input) + 1)),
    "tanhshrink": _defined(F.tanhshrink, lambda input: input - input.tanh()),
    "hardshrink": _defined(F.hardshrink, lambda input, lambd=0.5: _shrunk(input, lambd, input)),
    "softshrink": _defined(
        F.softshrink, lambda input, lambd=0.5: _shrunk(input, lambd, input - lambd * input.sign())
    ),
}

OPERATIONS: dict[str, Operation] = _PRIMITIVES | _DEFINED

# What a clamp is if its bounds turn out to be tensors, for which torch has other derivatives.
CLAMPS_TO_TENSORS: dict[str, Function] = {"clamp": _clamp_between_tensors}
if _PASSES_AT_BOUNDS:
    CLAMPS_TO_TENSORS |= {
        "clamp_min": lambda x, low: x.maximum(low).sloped_as(where(x < low, low, x)),
        "clamp_max": lambda x, high: x.minimum(high).sloped_as(where(x > high, high, x)),
    }
else:
    CLAMPS_TO_TENSORS |= {"clamp_min": torch.maximum, "clamp_max": torch.minimum}
