"""Recognizes a module or a function as a layer that can be fused."""

import ast
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

import fusedopt.nn
from fusedopt.fusion.analysis import dataflow, patches, probing
from fusedopt.fusion.analysis.scope import Scope, is_called_plainly
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.runtime import subclasses
from fusedopt.fusion.runtime.calls import RowNormStyle
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.runtime.compat import torch_modules


@dataclass(frozen=True)
class Layer:
    kind: str  # "activation", "channel_norm", "elementwise", "loss", "pool", "row_norm"
    label: str  # for the report; an activation's is its name in `fusedopt.nn.functional`
    conditions: tuple[ast.expr, ...] = ()  # guards, in which `self` is the layer
    style: RowNormStyle | None = None
    decomposed: bool = False  # an activation that is written as several operations
    upcasts: bool = False  # one of those is `pow`, which autocast on a GPU runs in fp32


_ELEMENTWISE = Layer("elementwise", "elementwise")  # the tape records it
_LAYER_NORM = Layer("row_norm", "layer_norm", style=RowNormStyle(centered=True))
_BY_NAME = {
    "LayerNorm": _LAYER_NORM,
    "RMSNorm": Layer("row_norm", "rms_norm", style=RowNormStyle(centered=False)),
    "GroupNorm": Layer("channel_norm", "group_norm"),
    **{f"BatchNorm{n}d": Layer("channel_norm", "batch_norm") for n in (1, 2, 3)},
    **{f"InstanceNorm{n}d": Layer("channel_norm", "instance_norm") for n in (1, 2, 3)},
    "Dropout": _ELEMENTWISE,
    "CrossEntropyLoss": Layer("loss", "cross_entropy"),
}
# By exact class: a subclass may compute anything.
_CLASSES: dict[type, Layer] = {
    **{getattr(home, name): v for name, v in _BY_NAME.items() for home in (nn, fusedopt.nn)},
    nn.MaxPool2d: Layer("pool", "max_pool"),
    **dict.fromkeys((nn.Identity, nn.ReLU, nn.LeakyReLU, nn.SiLU, nn.GELU), _ELEMENTWISE),
}
_LAYER_NORM_ARGUMENTS = ["self.normalized_shape", "self.weight", "self.bias", "self.eps"]


def is_listed(module: nn.Module) -> bool:
    """Whether the module is known by its class, and not by reading its code."""
    return original_class(module) in _CLASSES


def is_stock(module: nn.Module) -> bool:
    """Whether the module's class and the functions that it calls are free of patches."""
    own = is_called_plainly(module) and not subclasses.is_patched(type(module), "forward")
    return own and patches.stock_layer(original_class(module)) is not None


def recognize(module: nn.Module) -> Layer | None:
    if is_listed(module):
        layer = _CLASSES[original_class(module)] if is_stock(module) else None
        stock = patches.stock_layer(original_class(module)) or ()
        return layer and replace(layer, conditions=(*stock, *layer.conditions))
    if torch_modules.children(module) or not is_called_plainly(module):
        return None
    try:
        scope = Scope(module)
    except CannotFuse:
        return None
    layer = _from_formula(scope) if len(scope.source.parameters) == 2 else None
    assumed = scope.body.assumed(0, len(scope.body.steps))
    return layer and replace(layer, conditions=(*assumed, *layer.conditions))


def edited_layer(module: nn.Module) -> Layer | None:
    """The layer, if its `forward` is replaced as a whole. The tape follows any other one's code."""
    if not is_listed(module) and any(True for _ in module.parameters()):
        return None
    layer = recognize(module)
    return (
        layer
        if layer and (layer.decomposed or layer.kind in ("channel_norm", "pool", "loss"))
        else None
    )


def _from_formula(scope: Scope) -> Layer | None:
    formula = probing.formula_of(scope)
    if formula is None:
        return None
    found, helpers = formula
    if _only_calls_layer_norm(scope):
        return replace(_LAYER_NORM, conditions=tuple(helpers))
    weights = [name for name, value in found.items() if isinstance(value, torch.Tensor)]
    if not weights:
        conditions = probing.conditions_for(found)
        match = conditions is not None and probing.activation(scope.module)
        if not match or conditions is None:
            return None
        name, operations = match
        decomposed, upcasts = len(operations) > 1, "pow" in operations
        return Layer("activation", name, (*conditions, *helpers), None, decomposed, upcasts)
    floats = [name for name, value in found.items() if isinstance(value, float)]
    if len(weights) != 1 or len(floats) != 1:
        return None
    rest = {name: value for name, value in found.items() if name not in weights + floats}
    conditions = probing.conditions_for(rest)
    style = conditions is not None and probing.rms_norm(scope.module, weights[0], floats[0])
    if not style or conditions is None:
        return None
    conditions.append(probing.same_type(floats[0], found[floats[0]]))
    return Layer("row_norm", "rms_norm", (*conditions, *helpers), style)


def _only_calls_layer_norm(scope: Scope) -> bool:
    """Whether the method only calls `F.layer_norm` as `nn.LayerNorm.forward` does."""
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
        and [*map(dataflow.name_of, call.args)]
        == [scope.source.parameters[1], *map(dataflow.target_of, before[:4])]
        and dataflow.name_of(last.value) == dataflow.target_of(before[4])
    )
