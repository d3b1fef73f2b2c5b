"""Dropout and gated activations."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS, Operator, may_use_kernels, torch_is_quicker

# Reasoned, not measured: below this an unfused dropout takes less time than its launch.
SMALL_DROPOUT = 2**21


class PointwiseOptions(NamedTuple):
    activation: str | None
    p: float


class _Pointwise(Operator):
    """`residual + dropout(activation(x)) * up`."""

    name = "dropout"
    host = "fusedopt.nn.pointwise.launch"
    options = PointwiseOptions
    inputs = "Tensor x, Tensor? up, Tensor? residual"

    def reference(  # type: ignore[override]
        self,
        options: PointwiseOptions,
        x: Tensor,
        up: Tensor | None,
        residual: Tensor | None,
        noise: Tensor | None = None,
    ) -> tuple[Tensor]:
        y = references.dropout(references.activate(x, options.activation), options.p, noise)
        y = y if up is None else y * up
        return (y if residual is None else residual + y,)

    def accepts(self, options: PointwiseOptions, *inputs: Any) -> bool:
        return references.known_activation(options.activation) and all(
            t is None or (t.dtype in FLOATS and t.shape == inputs[0].shape) for t in inputs
        )


class _Activation(_Pointwise):
    """The same without dropout, which Inductor can fuse with its neighbours."""

    name = "activation"
    inductor_matches = True


DROPOUT, ACTIVATION = _Pointwise(), _Activation()


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    activation: str | None = None,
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
            ``"gelu_tanh"`` or ``"silu"``. ``None`` applies none.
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
    if activation is None and residual is None:
        if inplace or not p_now or torch_is_quicker(input, SMALL_DROPOUT):
            return F.dropout(input, p, training, inplace)
    elif inplace:
        # The activation's backward needs the values that are about to be overwritten.
        source = input.clone() if activation else input
        return input.copy_(dropout(source, p, training, activation=activation, residual=residual))
    elif not p_now and (activation is None or residual is None):  # one torch kernel does it
        return references.activate(input, activation) if residual is None else residual + input
    return (DROPOUT if p_now else ACTIVATION)(
        PointwiseOptions(activation, p_now), input, None, residual
    )[0]


def gated_activation(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    r"""The gate of a gated linear unit, such as SwiGLU or GEGLU, in one pass.

    .. math::
        y = f(g) \odot u

    The two inputs may be halves of one projection, and are then read without a copy.

    Args:
        gate: The tensor :math:`g`.
        up: The tensor :math:`u`, of the same shape.
        activation: The function :math:`f`: ``"relu"``, ``"leaky_relu"`` (slope 0.01), ``"gelu"``,
            ``"gelu_tanh"`` or ``"silu"``.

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
    if not may_use_kernels(gate):
        return references.activate(gate, activation) * up
    return ACTIVATION(PointwiseOptions(activation, 0.0), gate, up, None)[0]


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
