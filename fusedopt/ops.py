"""The functions that a rule may call, beside Python's operators and `abs`."""

from fusedopt.tracing.language import (
    TraceError,
    Value,
    clamp,
    exp,
    lerp,
    log,
    maximum,
    minimum,
    sign,
    sqrt,
    where,
)

__all__ = [
    "TraceError",
    "Value",
    "clamp",
    "exp",
    "lerp",
    "log",
    "maximum",
    "minimum",
    "sign",
    "sqrt",
    "where",
]
