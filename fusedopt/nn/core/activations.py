"""What the layers' `activation=` takes: a name, or any elementwise function of one tensor."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.core.user_functions import traced
from fusedopt.tracing.formula import Formula, cached, trace
from fusedopt.tracing.symbols import Symbol

Activation = str | Callable[[torch.Tensor], torch.Tensor] | None

NAMED: dict[str, Callable[[Any], Any]] = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def _function_named(name: Any) -> Callable[[Any], Any]:
    if not isinstance(name, str) or name not in NAMED:
        raise ValueError(
            f"unknown activation {name!r}: choose from {', '.join(NAMED)}, or give a function"
        )
    return NAMED[name]


@cached
def _formula_named(name: str) -> Formula:
    return trace(_function_named(name), 1)


def activation_formula(activation: Any) -> Formula | None:
    """The formula of a name, or of what `prepared` has made of a function."""
    if activation is None or isinstance(activation, Formula):
        return activation
    _function_named(activation)
    return _formula_named(activation)


def prepared(activation: Any) -> Any:
    """A function's formula, or the function itself if it must be called apart from the layer.

    It must if it needs real tensors, and under Dynamo, which then guards all that it reads.
    """
    if not callable(activation) or torch.compiler.is_compiling():
        return activation
    formula = traced(activation)
    if formula is not None and formula.outputs != 1:
        raise ValueError(f"an activation must return one tensor, not {formula.outputs}")
    return formula or activation


def activate(x: Any, activation: Any) -> Any:
    """Apply a name, a function, a formula or None to a tensor or to a traced value."""
    if activation is None:
        return x
    if isinstance(activation, Formula):
        return (activation.inline(x) if isinstance(x, Symbol) else evaluate(activation, (x,)))[0]
    return activation(x) if callable(activation) else _function_named(activation)(x)
