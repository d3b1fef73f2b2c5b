"""Dropout and gated activations."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedopt.nn.core import references
from fusedopt.nn.core.operator import FLOATS, Operator, may_use_kernels, torch_is_quicker

# Reasoned, not measured: below this a lone dropout's kernels take less time than any launch.
SMALL_DROPOUT = 2**21


class PointwiseOptions(NamedTuple):
    activation: str | None
    p: float


class _Elementwise(Operator):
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


class _Activation(_Elementwise):
    """The same without dropout, which Inductor can fuse with its neighbours."""

    name = "activation"
    inductor_matches = True


DROPOUT, ACTIVATION = _Elementwise(), _Activation()


def dropout(
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + dropout(activation(input))`, in one pass and with no stored mask.

    With `inplace` the result is written to `input`, by torch's operators.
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
    """`activation(gate) * up`, as in SwiGLU. The two may be halves of one projection."""
    if not may_use_kernels(gate):
        return references.activate(gate, activation) * up
    return ACTIVATION(PointwiseOptions(activation, 0.0), gate, up, None)[0]


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` that stores no mask."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)
