"""Records a call of one of torch's commonest layers in one step.

Following the layer's `forward` would record the same, in three times as long. That still happens
wherever one of these declines, as for a pruned weight or a patched function.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis import patches
from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.recorders import elementwise, layers, norms, table
from fusedopt.fusion.deferral.recording import Recording
from fusedopt.runtime.compat.torch_modules import BUFFERS, PARAMETERS

# It takes the tape, the layer and the input. A missing parameter is a `KeyError`.
Shortcut = Callable[[Recording, Any, Any], Any]


def shortcut_for(cls: type) -> Shortcut | None:
    """It stands for the `forward` that the class has now."""
    make = _MAKERS.get(cls)
    return make(cls) if make and patches.stock_layer(cls) is not None else None


def _function(name: str) -> tuple[Any, Any]:
    function = getattr(F, name)
    return function, table.FUNCTIONS.get(function, lambda *_: NotImplemented)


def _linear(cls: type) -> Shortcut:
    function, record = _function("linear")

    def shortcut(tape: Recording, layer: Any, x: Any) -> Any:
        given = layer.__dict__[PARAMETERS]
        stock = F.linear is function
        return record(tape, x, given["weight"], given["bias"]) if stock else NotImplemented

    return shortcut


def _convolution(cls: Any) -> Shortcut:
    name, helper = cls.__name__.lower(), cls._conv_forward
    function, operation, functions = getattr(F, name), operations.CONVOLUTIONS[name], vars(F)

    def shortcut(tape: Recording, layer: Any, x: Any) -> Any:
        state = layer.__dict__
        stock = functions[name] is function and cls._conv_forward is helper
        if not stock or state["padding_mode"] != "zeros" or "_conv_forward" in state:
            return NotImplemented
        given, steps = state[PARAMETERS], (state["stride"], state["padding"], state["dilation"])
        weight, bias = given["weight"], given["bias"]
        return layers.convolution(operation, tape, x, weight, bias, *steps, state["groups"])

    return shortcut


def _layer_norm(cls: type) -> Shortcut:
    function, record = _function("layer_norm")

    def shortcut(tape: Recording, layer: Any, x: Any) -> Any:
        if F.layer_norm is not function:
            return NotImplemented
        state = layer.__dict__
        weight, bias = state[PARAMETERS]["weight"], state[PARAMETERS]["bias"]
        return record(tape, x, state["normalized_shape"], weight, bias, state["eps"])

    return shortcut


def _batch_norm(cls: Any) -> Shortcut:
    function, helper = F.batch_norm, cls._check_input_dim

    def shortcut(tape: Any, layer: Any, x: Any) -> Any:
        state = layer.__dict__
        stock = F.batch_norm is function and cls._check_input_dim is helper
        if not (stock and tape.is_fused) or "_check_input_dim" in state:
            return NotImplemented
        return norms.channel_norm("batch_norm", tape, x, layer, state[BUFFERS].values())

    return shortcut


def _dropout(cls: type) -> Shortcut:
    function, record = _function("dropout")

    def shortcut(tape: Recording, layer: Any, x: Any) -> Any:
        state = layer.__dict__
        if F.dropout is not function or state["inplace"]:
            return NotImplemented
        return record(tape, x, state["p"], state["training"])

    return shortcut


def _activation(cls: type) -> Shortcut:
    name, functions = cls.__name__.lower(), vars(F)
    function, plain = functions[name], functools.partial(elementwise.unary, operations.UNARY[name])
    in_place = functools.partial(elementwise.in_place, plain)

    def shortcut(tape: Recording, layer: Any, x: Any) -> Any:
        record = in_place if layer.__dict__["inplace"] else plain
        return record(tape, x) if functions[name] is function else NotImplemented

    return shortcut


_MAKERS: dict[type, Callable[[Any], Shortcut]] = {
    nn.Linear: _linear,
    nn.LayerNorm: _layer_norm,
    nn.Dropout: _dropout,
    nn.Identity: lambda cls: lambda tape, layer, x: x,
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _convolution),
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), _batch_norm),
    **dict.fromkeys((nn.ReLU, nn.SiLU, nn.Hardswish), _activation),
}
