"""The operations of the traced language that need a whole tensor.

`passes.py` cuts a program at each of them, so no back end ever sees one.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from fusedopt.tracing.language import Extent, Kind, Operand, TraceError, Value, lift, node, sqrt
from fusedopt.tracing.program import Attribute

REDUCTIONS = ("sum", "orthogonalize")
ELEMENTS = Attribute("elements")
# The rows and columns of a parameter's matrix, for each value of `batched`.
MATRIX_SHAPES = {
    batched: (Attribute(f"rows, {batched=}"), Attribute(f"columns, {batched=}"))
    for batched in (None, False, True)
}


def _matrices(shape: Sequence[int], batched: bool | None) -> tuple[int, int, int]:
    if len(shape) == 3 if batched is None else batched and len(shape) > 2:
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, math.prod(shape[:1]), math.prod(shape[1:])


def shape_attributes(shape: Sequence[int]) -> dict[Attribute, int]:
    """The attributes of a parameter that has this shape over all ranks."""
    found = {ELEMENTS: math.prod(shape)}
    for batched, attributes in MATRIX_SHAPES.items():
        found.update(zip(attributes, _matrices(shape, batched)[1:], strict=True))
    return found


@dataclass(frozen=True)
class NewtonSchulz:
    """The arguments of one call of `orthogonalize`."""

    steps: int
    coefficients: tuple[float, float, float]
    eps: float
    batched: bool | None

    def matrices(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """How many matrices a tensor of this shape holds, and their rows and columns."""
        return _matrices(shape, self.batched)


def _real(x: Operand) -> Value:
    x = lift(x)
    return x if x.kind is Kind.REAL else x * 1.0


def _sum(x: Value, squares: bool) -> Value:
    if x.extent is Extent.TENSOR:
        return (x * x if squares else x) * ELEMENTS.read()
    return node("sum", x, kind=Kind.REAL, extent=Extent.TENSOR, detail=squares)


def norm(x: Operand) -> Value:
    r"""The 2-norm of a value over the whole parameter, also where that is split over ranks.

    .. math:: \sqrt{\textstyle\sum_i x_i^2}

    What depends on it runs in a later pass over the parameter. Norms that do not depend on one
    another share a pass. The result has the same bits on every run and on every replica.

    Args:
        x: A traced value.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1, weight):
        ...     return lr * ops.norm(weight) / (ops.norm(grad) + 1e-8) * grad
    """
    return sqrt(_sum(_real(x), squares=True))


def mean(x: Operand) -> Value:
    r"""The mean of a value over the whole parameter. It costs what :func:`norm` does.

    .. math:: \frac{1}{n} \sum_i x_i

    Args:
        x: A traced value, or a comparison, which counts as 0 or 1.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.1):
        ...     return lr * ops.mean(abs(grad)) * ops.sign(grad)
    """
    return _sum(_real(x), squares=False) / ELEMENTS.read()


def orthogonalize(
    x: Value,
    *,
    steps: int = 5,
    coefficients: Sequence[float] = (3.4445, -4.7750, 2.0315),
    eps: float = 1e-7,
    batched: bool | None = None,
) -> Value:
    r"""A value as a matrix, with its singular values moved near 1 by a Newton-Schulz iteration.

    .. math::

        X &\leftarrow X / \max(\lVert X \rVert_F, \epsilon) \\
        X &\leftarrow a X + b (X X^T) X + c (X X^T)^2 X \quad \text{(repeated)}

    The matrix is held in 16 bits, and is the whole one where a parameter is split over ranks.
    The iteration is from Jordan et al., "Muon: An optimizer for hidden layers in neural
    networks" (2024).

    Args:
        x: A traced value that differs by element. The parameter needs two dimensions or more.
        steps: How many times the iteration runs. Like the rest, it is a Python value.
        coefficients: :math:`a`, :math:`b` and :math:`c`.
        eps: The least norm to divide by.
        batched: If True, the last two dimensions are the matrix, as in a stack of experts. If
            False, dimension 0 has the rows and all others the columns, as in a convolution's
            filter. None means True for three dimensions, and False for any other number.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, momentum, *, lr=0.02):
        ...     momentum = ops.lerp(momentum, grad, 0.05)
        ...     return lr * ops.orthogonalize(momentum), momentum
    """
    if lift(x).extent is not Extent.ELEMENT:
        raise TraceError("`orthogonalize` on a value that is the same for all elements")
    settings = steps, *coefficients, eps
    if not all(isinstance(setting, numbers.Real) for setting in settings):
        raise TraceError("anything but Python numbers as the settings of `orthogonalize`")
    if len(coefficients) != 3 or steps != int(steps) or steps < 0:
        raise ValueError(
            "orthogonalize needs three coefficients and a whole number of steps from 0 up, not "
            f"{tuple(coefficients)} and {steps}"
        )
    a, b, c = map(float, coefficients)
    iteration = NewtonSchulz(int(steps), (a, b, c), float(eps), batched)
    return node("orthogonalize", _real(x), detail=iteration)


def matrix_shape(batched: bool | None = None) -> tuple[Value, Value]:
    """The rows and the columns of the matrix that :func:`orthogonalize` makes of the parameter.

    A vector is one column.

    Args:
        batched: As for :func:`orthogonalize`.

    Example:
        >>> from fusedopt import ops
        >>> def rule(grad, *, lr=0.02):
        ...     rows, columns = ops.matrix_shape()
        ...     return lr * ops.sqrt(rows / columns) * ops.orthogonalize(grad)
    """
    rows, columns = MATRIX_SHAPES[batched]
    return rows.read(), columns.read()
