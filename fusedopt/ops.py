"""The functions that a custom rule may call, beside Python's operators and ``abs``.

They work on the traced values that a :class:`fusedopt.Optimizer` passes to its rule, and not on
tensors. torch's functions of the same names work there too.
"""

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
