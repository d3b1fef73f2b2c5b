"""Dropout and gated activations."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.activations import (
    Activation,
    activate,
    activation_formula,
    prepared,
)
from fusedopt.nn.core.operator import Operator, torch_is_quicker
from fusedopt.nn.pointwise.operator import ACTIVATION, DROPOUT, PointwiseOptions, operator_for
from fusedopt.tracing.formula import MOST_CACHED, Formula, cached, trace

# Estimated: around here torch's two passes take an H100 the 30 us that the host needs for them.
SMALL_DROPOUT = 2**22


@cached
def dropout_formula(activation: Formula | None, p: float, adds: bool) -> Formula:
    def function(x: Any, residual: Any) -> Any:
        y = F.dropout(activate(x, activation), p)
        return residual + y if adds else y

    return trace(function, 2)


@cached
def gated_formula(activation: Formula | None) -> Formula:
    return trace(lambda gate, up: activate(gate, activation) * up, 2)


def _call(build: Any, activation: Any, *settings: Any) -> tuple[Operator, PointwiseOptions]:
    formula = build(activation_formula(activation), *settings)
    return operator_for(formula), PointwiseOptions(formula)


_known_call = functools.lru_cache(MOST_CACHED)(_call)  # a CPU resolves every call


def _resolve(*arguments: Any) -> tuple[Operator, PointwiseOptions]:
    *settings, _, _ = arguments
    return (_call if torch.compiler.is_compiling() else _known_call)(*settings)


def _fused(
    operator: Operator, operands: tuple[Any, Any], build: Any, activation: Any, *settings: Any
) -> Tensor:
    named = activation if type(activation) is str else activation_formula(activation)
    return operator((_resolve, build, named, *settings), *operands)[0]


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    activation: Activation = None,
    residual: Tensor | None = None,
) -> Tensor:
    r"""Dropout, with an optional activation before it and residual add after it, in one pass.

    .. math::
        y = r + \frac{m \odot f(x)}{1 - p}, \qquad m_i \sim \mathrm{Bernoulli}(1 - p)

    Backward draws the mask again from a seed, so none is stored. The seed comes from torch's
    generator, but on a GPU the masks differ from torch's.

    Args:
        input: The tensor :math:`x`, of any shape.
        p: The probability of zeroing an element.
        training: If false, nothing is dropped or scaled.
        inplace: Write the result to ``input``. This costs a copy if there is something to fuse, and
            otherwise runs torch's dropout.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"`` or any elementwise function. ``None`` applies none.
        residual: The tensor :math:`r`, added last.

    Returns:
        The tensor :math:`y`.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> x = torch.tensor([-1.0, 2.0])
        >>> fused.dropout(x, training=False, activation="relu", residual=torch.ones(2))
        tensor([1., 3.])

    References:
        Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting",
        2014.
    """
    p_now = references.active_p(p, training)
    if callable(activation) and not inplace and callable(activation := prepared(activation)):
        input, activation = activate(input.clone(), activation), None
    if activation is None and residual is None:
        if inplace or not p_now or torch_is_quicker(input, SMALL_DROPOUT):
            return F.dropout(input, p, training, inplace)
    elif inplace:
        # The activation's backward needs the values that are about to be overwritten.
        source = input.clone() if activation else input
        return input.copy_(dropout(source, p, training, activation=activation, residual=residual))
    elif not p_now and type(activation) is not Formula and (activation is None or residual is None):
        # One torch kernel does it.
        return activate(input, activation) if residual is None else residual + input
    operator, adds = DROPOUT if p_now else ACTIVATION, residual is not None
    return _fused(operator, (input, residual), dropout_formula, activation, p_now, adds)


def gated_activation(gate: Tensor, up: Tensor, activation: Activation = "silu") -> Tensor:
    r"""The gate of a gated linear unit, such as SwiGLU or GEGLU, in one pass.

    .. math::
        y = f(g) \odot u

    The two inputs may be halves of one projection, and are then read without a copy.

    Args:
        gate: The tensor :math:`g`.
        up: The tensor :math:`u`, of the same shape.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"`` or any elementwise function.

    Returns:
        The tensor :math:`y`.

    Example:
        >>> import torch
        >>> from fusedopt.nn import functional as fused
        >>> projected = torch.tensor([-1.0, 2.0, 3.0, 4.0])
        >>> fused.gated_activation(*projected.chunk(2, -1), activation="relu")
        tensor([0., 8.])

    References:
        Shazeer, "GLU Variants Improve Transformer", 2020.
    """
    if callable(activation) and callable(activation := prepared(activation)):
        return activate(gate.clone(), activation) * up
    return _fused(ACTIVATION, (gate, up), gated_formula, activation)


class Dropout(torch.nn.Dropout):
    r"""Dropout that stores no mask.

    .. math::
        y = \frac{m \odot x}{1 - p}, \qquad m_i \sim \mathrm{Bernoulli}(1 - p)

    A subclass of :class:`torch.nn.Dropout`, with the same arguments and ``state_dict``. Backward
    draws the mask again from a seed, so none is stored. The seed comes from torch's generator, but
    on a GPU the masks differ from torch's.

    Args:
        p: The probability of zeroing an element in training mode.
        inplace: Write the result to the input. This runs torch's dropout, which stores its mask.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> fusedopt.nn.Dropout(p=0.5)(torch.ones(1000)).unique()
        tensor([0., 2.])

    References:
        Srivastava et al., "Dropout: A Simple Way to Prevent Neural Networks from Overfitting",
        2014.
    """

    def forward(self, input: Tensor) -> Tensor:
        """Drop elements of ``input`` in training mode, and return it unchanged in eval mode."""
        return dropout(input, self.p, self.training, self.inplace)
