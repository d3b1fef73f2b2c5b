"""What a module or a function is, as far as fusion goes."""

import ast
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import fusedopt.nn
from fusedopt.fusion import flow, probing
from fusedopt.fusion.calls import RowNorm
from fusedopt.fusion.scope import Scope, original_class
from fusedopt.fusion.source import Unreadable


@dataclass(frozen=True)
class Layer:
    kind: str  # "activation", "channel_norm", "dropout", "identity", "loss", "pool", "row_norm"
    label: str  # for the report; an activation's is its name in `fusedopt.nn.functional`
    conditions: tuple[str, ...] = ()  # on the layer, as `self`
    style: RowNorm | None = None
    spelled: bool = False  # an activation of several ops
    widens: bool = False  # ...of which autocast on a GPU runs one in fp32


def _activation(name: str, *conditions: str) -> Layer:
    return Layer("activation", name, conditions)


_LAYER_NORM = Layer("row_norm", "layer_norm", style=RowNorm(centered=True))
_BY_NAME = {
    "LayerNorm": _LAYER_NORM,
    "RMSNorm": Layer("row_norm", "rms_norm", style=RowNorm(centered=False)),
    "GroupNorm": Layer("channel_norm", "group_norm"),
    **{f"BatchNorm{n}d": Layer("channel_norm", "batch_norm") for n in (1, 2, 3)},
    **{f"InstanceNorm{n}d": Layer("channel_norm", "instance_norm") for n in (1, 2, 3)},
    "Dropout": Layer("dropout", "dropout"),
    "CrossEntropyLoss": Layer("loss", "cross_entropy"),
}
# By exact class: a subclass may compute anything.
_CLASSES: dict[type, Layer] = {
    **{getattr(home, name): v for name, v in _BY_NAME.items() for home in (nn, fusedopt.nn)},
    nn.MaxPool2d: Layer("pool", "max_pool"),
    nn.Identity: Layer("identity", "identity"),
    nn.ReLU: _activation("relu"),
    nn.SiLU: _activation("silu"),
}
FUNCTIONS: dict[Any, Layer] = {
    F.relu: _activation("relu"),
    torch.relu: _activation("relu"),
    F.leaky_relu: _activation("leaky_relu"),
    F.gelu: _activation("gelu"),
    F.silu: _activation("silu"),
    F.dropout: Layer("dropout", "dropout"),
    F.batch_norm: Layer("channel_norm", "batch_norm"),
    F.group_norm: Layer("channel_norm", "group_norm"),
    F.instance_norm: Layer("channel_norm", "instance_norm"),
}
_LAYER_NORM_ARGUMENTS = ["self.normalized_shape", "self.weight", "self.bias", "self.eps"]


def recognize(module: nn.Module) -> Layer | None:
    cls = original_class(module)
    if cls in _CLASSES:
        return _CLASSES[cls]
    if cls is nn.GELU and module.approximate in ("none", "tanh"):
        name = "gelu" if module.approximate == "none" else "gelu_tanh"
        return _activation(name, f"self.approximate == {module.approximate!r}")
    if cls is nn.LeakyReLU and module.negative_slope == 0.01:
        return _activation("leaky_relu", "self.negative_slope == 0.01")
    if module._modules or cls.__call__ is not nn.Module.__call__:
        return None
    try:
        scope = Scope(module)
    except Unreadable:
        return None
    layer = _from_formula(scope) if len(scope.source.parameters) == 2 else None
    assumed = scope.body.assumed(0, len(scope.body.steps))
    return layer and replace(layer, conditions=(*assumed, *layer.conditions))


def _from_formula(scope: Scope) -> Layer | None:
    found = probing.settings(scope)
    if found is None:
        return None
    if _only_calls_layer_norm(scope):
        return _LAYER_NORM
    weights = [name for name, value in found.items() if isinstance(value, torch.Tensor)]
    if not weights:
        conditions = probing.conditions_for(found)
        match = conditions is not None and probing.activation(scope.module)
        if not match or conditions is None:
            return None
        name, operations = match
        spelled, widens = len(operations) > 1, "pow" in operations
        return Layer("activation", name, tuple(conditions), None, spelled, widens)
    floats = [name for name, value in found.items() if type(value) is float]
    if len(weights) != 1 or len(floats) != 1:
        return None
    rest = {name: value for name, value in found.items() if name not in weights + floats}
    conditions = probing.conditions_for(rest)
    style = conditions is not None and probing.rms_norm(scope.module, weights[0], floats[0])
    return Layer("row_norm", "rms_norm", tuple(conditions or ()), style) if style else None


def _only_calls_layer_norm(scope: Scope) -> bool:
    """Whether the method is torch's own, written out again as timm does."""
    steps = [step for step in scope.body.steps if not isinstance(step, ast.Pass | ast.Expr)]
    if [type(step) for step in steps] != [ast.Assign] * 5 + [ast.Return]:
        return False
    *before, last = steps
    call, values = before[4].value, [ast.unparse(step.value) for step in before[:4]]
    found = scope.find(call.func) if isinstance(call, ast.Call) and not call.keywords else None
    return (
        found is not None
        and found.value is F.layer_norm
        and values == _LAYER_NORM_ARGUMENTS
        and [*map(flow.name_of, call.args)]
        == [scope.source.parameters[1], *map(flow.target_of, before[:4])]
        and flow.name_of(last.value) == flow.target_of(before[4])
    )
