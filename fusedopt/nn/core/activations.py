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
    """The formula of a name or a function. Under Dynamo, see `left_to_compiler` first."""
    if activation is None or isinstance(activation, Formula):
        return activation
    if not callable(activation):
        _function_named(activation)
        return _formula_named(activation)
    return _formula_of(activation) if torch.compiler.is_compiling() else _one_output(activation)


def _one_output(function: Callable[[Any], Any]) -> Formula:
    formula = traced(function)
    if formula.outputs != 1:
        raise ValueError(f"an activation must return one tensor, not {formula.outputs}")
    return formula


_formula_of = cached(_one_output)


def left_to_compiler(activation: Any) -> bool:
    """Whether to call this activation after the layer, where Dynamo guards all that it reads."""
    return callable(activation) and torch.compiler.is_compiling()


def activate(x: Any, activation: Any) -> Any:
    """Apply a name, a function, a formula or None to a tensor or to a traced value."""
    if activation is None:
        return x
    if isinstance(activation, Formula):
        return (activation.inline(x) if isinstance(x, Symbol) else evaluate(activation, (x,)))[0]
    return activation(x) if callable(activation) else _function_named(activation)(x)
