"""The functions that a custom rule may call, beside Python's operators and ``abs``.

They work on the traced values that a :class:`fusedopt.Optimizer` passes to its rule, and not on
tensors. Most see one element, and torch's functions of the same names work in their place.
:func:`norm`, :func:`mean` and :func:`orthogonalize` see the whole parameter.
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
from fusedopt.tracing.reductions import matrix_shape, mean, norm, orthogonalize

__all__ = [
    "TraceError",
    "Value",
    "clamp",
    "exp",
    "lerp",
    "log",
    "matrix_shape",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "sign",
    "sqrt",
    "where",
]
