"""Records a call of one of torch's commonest layers in one step.

Following the layer's `forward` would record the same, in three times as long. That still happens
wherever one of these declines, as for a pruned weight or a patched function.
"""

import functools
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis import patches
from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Operation
from fusedopt.fusion.deferral.recorders import elementwise, layers, norms, table
from fusedopt.fusion.deferral.recording import Recording
from fusedopt.runtime.compat.torch_modules import BUFFERS, PARAMETERS

_AFFINE = "weight", "bias"


class Shortcut(NamedTuple):
    """How to record a layer's call. csrc/host/tape.h reads the fields by position."""

    recorders: tuple[table.Recorder]
    # What `forward` calls, as (owner, name, function). Nobody may have replaced any of it.
    stock: tuple[tuple[Any, str, Any], ...]
    # After the input, the recorder takes these parameters, these attributes, and maybe the layer.
    parameters: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    takes_layer: bool = False  # then it may update the layer's buffers

    def arguments(self, layer: nn.Module) -> list[Any] | None:
        """Those that follow the input. None if the layer has been changed."""
        state = layer.__dict__
        for owner, name, function in self.stock:
            if name in state or getattr(owner, name) is not function:
                return None
        try:
            found = [state[PARAMETERS][name] for name in self.parameters]
            return found + [state[name] for name in self.settings] + [layer] * self.takes_layer
        except KeyError:
            return None


def _convolution(operation: Operation, tape: Recording, *arguments: Any) -> Any:
    *given, padding_mode = arguments
    return (
        layers.convolution(operation, tape, *given) if padding_mode == "zeros" else NotImplemented
    )


def _layer_norm(tape: Recording, x: Any, weight: Any, bias: Any, shape: Any, eps: Any) -> Any:
    return norms.layer_norm(tape, x, shape, weight, bias, eps)


def _channel_norm(name: str, tape: Any, x: Any, layer: Any) -> Any:
    buffers = layer.__dict__[BUFFERS].values()
    return norms.channel_norm(name, tape, x, layer, buffers) if tape.is_fused else NotImplemented


def _dropout(tape: Recording, x: Any, p: Any, training: Any, inplace: Any) -> Any:
    return NotImplemented if inplace else elementwise.dropout(tape, x, p, training)


def _activation(operation: Operation, tape: Recording, x: Any, inplace: Any) -> Any:
    record = functools.partial(elementwise.unary, operation)
    return elementwise.in_place(record, tape, x) if inplace else record(tape, x)


def _shortcut(cls: Any) -> Shortcut | None:
    def calls(name: str, *methods: str) -> Any:
        own = [(cls, method, getattr(cls, method)) for method in methods]
        return (F, name, getattr(F, name)), *own

    name = cls.__name__.lower()
    match cls:
        case nn.Identity:
            return Shortcut((lambda tape, x: x,), ())
        case nn.Linear:
            return Shortcut((layers.linear,), calls(name), _AFFINE)
        case nn.Conv1d | nn.Conv2d | nn.Conv3d:
            record = functools.partial(_convolution, operations.CONVOLUTIONS[name])
            settings = "stride", "padding", "dilation", "groups", "padding_mode"
            return Shortcut((record,), calls(name, "_conv_forward"), _AFFINE, settings)
        case nn.LayerNorm:
            return Shortcut(
                (_layer_norm,), calls("layer_norm"), _AFFINE, ("normalized_shape", "eps")
            )
        case nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d:
            record = functools.partial(_channel_norm, "batch_norm")
            return Shortcut((record,), calls("batch_norm", "_check_input_dim"), takes_layer=True)
        case nn.GroupNorm:
            record = functools.partial(_channel_norm, "group_norm")
            return Shortcut((record,), calls("group_norm"), takes_layer=True)
        case nn.Dropout:
            return Shortcut((_dropout,), calls(name), (), ("p", "training", "inplace"))
        case nn.ReLU | nn.SiLU | nn.Hardswish:
            record = functools.partial(_activation, operations.UNARY[name])
            return Shortcut((record,), calls(name), (), ("inplace",))
    return None


def shortcut_for(cls: type) -> Shortcut | None:
    """It stands for the `forward` that the class has now."""
    shortcut = _shortcut(cls)
    return shortcut if shortcut and patches.stock_layer(cls) is not None else None
