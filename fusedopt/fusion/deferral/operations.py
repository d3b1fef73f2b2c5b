"""The operations that can be deferred, and the ways in which torch spells each."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedopt.fusion.deferral.graph import Kind, Operation, Saves
from fusedopt.fusion.runtime.guards import defined_by_torch
from fusedopt.nn import functional as fused
from fusedopt.nn.channel_norm.modules import BATCH_NORMS, INSTANCE_NORMS


def _elementwise(name: str, function: Any, saves: Saves = Saves.NOTHING) -> Operation:
    return Operation(name, Kind.ELEMENTWISE, function, saves)


def _named(saves: Saves, names: str) -> dict[str, Operation]:
    """torch's builtins are preferred, as nobody can have patched what those call."""
    return {
        name: _elementwise(name, getattr(torch, name, None) or getattr(F, name), saves)
        for name in names.split()
    }


# These are compiled into kernels. Other numbers are operands, so that a schedule compiles nothing.
COMMON_NUMBERS = frozenset({-1, 0, 0.5, 1, 2, 3, 6})
INPUT = Operation("input", Kind.INPUT)
ADD, SUB = _elementwise("add", operator.add), _elementwise("sub", operator.sub)
MUL = _elementwise("mul", operator.mul, Saves.FACTORS)
DIV = _elementwise("div", operator.truediv, Saves.QUOTIENT)
BINARY = {"add": ADD, "sub": SUB, "mul": MUL, "div": DIV}
BINARY |= {"subtract": SUB, "multiply": MUL, "divide": DIV, "true_divide": DIV, "truediv": DIV}
# One tensor, and then constants.
UNARY = {
    **_named(Saves.NOTHING, "neg"),
    **_named(Saves.RESULT, "relu sigmoid tanh exp expm1 sqrt rsqrt reciprocal"),
    **_named(Saves.ARGUMENTS, "abs square pow erf log log1p sin cos clamp clamp_min clamp_max"),
    **_named(Saves.ARGUMENTS, "gelu silu mish relu6 hardtanh hardswish hardsigmoid leaky_relu"),
    **_named(Saves.ARGUMENTS, "elu selu celu softplus logsigmoid"),
}
UNARY["clip"] = UNARY["clamp"]
CAST = _elementwise("cast", lambda x, dtype: x.to(dtype))
DROPOUT = _elementwise("dropout", functools.partial(torch.dropout, train=True))
COPY = _elementwise("copy", torch.clone)  # torch always runs it
BIAS = _elementwise("bias", lambda x, bias: x + bias.to(x.dtype))

REDUCTIONS = {
    "mean": Operation("mean", Kind.REDUCTION, torch.mean),
    "sum": Operation("sum", Kind.REDUCTION, torch.sum),
    "var": Operation("var", Kind.REDUCTION, torch.var, Saves.ARGUMENTS),
    "std": Operation("std", Kind.REDUCTION, torch.std, Saves.ARGUMENTS),
    "norm": Operation("norm", Kind.REDUCTION, torch.linalg.vector_norm, Saves.ARGUMENTS),
}
LAYER_NORM = Operation("layer_norm", Kind.ROW_NORM, saves=Saves.ARGUMENTS)
RMS_NORM = Operation("rms_norm", Kind.ROW_NORM, saves=Saves.ARGUMENTS)
CHANNEL_NORMS = {
    name: Operation(name, Kind.CHANNEL_NORM, saves=Saves.ARGUMENTS)
    for name in ("batch_norm", "group_norm", "instance_norm")
}


def _addmm(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight)


def _merged(x: Tensor, *weights: Tensor) -> Any:
    sizes = [weight.shape[0] for weight in weights]
    return LINEAR.function(x, torch.cat(weights)).split_with_sizes(sizes, -1)


def _convolution(function: Callable[..., Tensor]) -> Operation:
    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Any) -> Tensor:
        return function(x, weight, bias, *settings)

    return Operation("convolution", Kind.MATMUL, convolve, Saves.ARGUMENTS)


LINEAR = Operation("linear", Kind.MATMUL, F.linear, Saves.ARGUMENTS)
MERGED = Operation("linears", Kind.MATMUL, _merged, Saves.ARGUMENTS)
ADDMM = Operation("linear", Kind.MATMUL, _addmm, Saves.ARGUMENTS)
CONVOLUTIONS = {f"conv{n}d": _convolution(getattr(torch, f"conv{n}d")) for n in (1, 2, 3)}


PERMUTATIONS = {"permute", "transpose", "movedim", "t"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "unsqueeze", "squeeze", "contiguous"}
SPLITS = {"chunk", "split", "split_with_sizes", "unbind"}
# A node of one has two arguments: the tensor, and the `operator.methodcaller` that takes it.
VIEWS = {
    name: Operation(name, Kind.VIEW, operator.call)
    for name in (*PERMUTATIONS, *RESHAPES, *SPLITS, "__getitem__")
}
PIECE = Operation("piece", Kind.VIEW, operator.getitem)  # one result of a split
UNBIND = Operation("unbind", Kind.VIEW, Tensor.unbind)  # these two take constants
PERMUTE = Operation("permute", Kind.VIEW, Tensor.permute)
# A bias, viewed so that it broadcasts along the dimension that is this far from the end.
ALIGN = Operation("align", Kind.VIEW, lambda bias, place: bias.view(-1, *[1] * (place - 1)))


def channel_norm_name(module: Any) -> str | None:
    kinds = {"batch_norm": BATCH_NORMS, "group_norm": nn.GroupNorm, "instance_norm": INSTANCE_NORMS}
    return next((name for name, classes in kinds.items() if isinstance(module, classes)), None)  # type: ignore[arg-type]


def names_a_write(name: str) -> bool:
    """Whether torch would give this name to a function or a method that works in place."""
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


def functions_named(name: str) -> list[Any]:
    """The functions of torch's own, and fusedopt's stand-ins for them, that have this name."""
    found = [getattr(home, name, None) for home in (torch, F)]
    own = [each for each in found if defined_by_torch(each)]
    return [*own, *filter(None, [getattr(operator, name, None), getattr(fused, name, None)])]


@functools.cache
def _readers() -> set[Any]:
    names = {*BINARY, *REDUCTIONS, *CHANNEL_NORMS, *CONVOLUTIONS, "pow", "square", "size", "dim"}
    names |= {"layer_norm", "rms_norm", "linear"}
    return {*names, *(function for name in names for function in functions_named(name))}


def only_reads(called: Any) -> bool:
    """Whether a function, or a tensor's method of this name, only computes from its arguments."""
    return type(called).__hash__ is not None and called in _readers()
