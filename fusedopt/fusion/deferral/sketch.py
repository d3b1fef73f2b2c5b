"""The graph that a preview builds. It knows no shapes, so it takes activations to be alike."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.graph import Constants, Kind, Node, Operation, Reduced
from fusedopt.fusion.deferral.operations import CAST, DROPOUT, INPUT
from fusedopt.fusion.deferral.programs.grouping import Grouping
from fusedopt.fusion.deferral.programs.simplifying import Wanted, simplified
from fusedopt.fusion.deferral.recorders import harmless, table
from fusedopt.fusion.runtime.deferred import Deferred
from fusedopt.nn import functional as fused

UNKNOWN: Any = object()
NUMBER = float("1.25")  # stands for a number or a size that is not known; compare it with `is`
_RANK, _WIDTH, _AUTOCAST = 4, 64, torch.bfloat16
_CASTS = {"float": torch.float32, "to": None, "type": None, "type_as": None}
_LAYERS = {"layer_norm": operations.LAYER_NORM, "rms_norm": operations.RMS_NORM}
_LAYERS |= {"linear": operations.LINEAR, "addmm": operations.ADDMM}
_LAYERS |= operations.CHANNEL_NORMS | operations.CONVOLUTIONS
_KNOWN = *operations.BINARY, *operations.UNARY, *operations.REDUCTIONS, *operations.VIEWS, *_LAYERS
_NAMES = {
    function: name
    for base in (*_KNOWN, "dropout", "normalize")
    for name in (base, f"{base}_", f"__i{base}__")
    for function in operations.functions_named(name)
    if function in table.FUNCTIONS
}
_NAMES |= {torch.linalg.vector_norm: "norm", torch.linalg.norm: "norm"}
_NAMES[fused.apply_channel_norm] = "channel_norm"


class Sketch:
    """The recordings of one call. A tensor is a `Deferred`, whose `value` marks it as computed."""

    def __init__(self, module: nn.Module) -> None:
        self.origin: tuple[nn.Module, ...] = (module,)  # the modules whose calls are running
        self.recordings: list[tuple[list[Node], Wanted]] = [([], {})]
        self.recorded: dict[Node, Wanted] = {}  # the table of the recording that has each node
        self.small: set[Node] = set()  # parameters and masks, and what is made from those alone
        self.inputs: dict[Node, Node] = {}  # for earlier results, in the current recording

    def groupings(self) -> Iterator[Grouping]:
        for nodes, wanted in self.recordings:
            if nodes:
                yield Grouping(*simplified(nodes, wanted, _AUTOCAST))

    def tensor(self, is_small: bool = False, **changes: Any) -> Deferred:
        node = replace(Node(INPUT, ndim=_RANK, dtype=torch.float32, needs_grad=True), **changes)
        self.small.update([node] * is_small)
        return Deferred(node, torch.Size())

    def parameter(self, value: torch.Tensor) -> Deferred:
        return self.tensor(True, needs_grad=value.requires_grad, is_parameter=True)

    def is_pending(self, value: Any) -> bool:
        return (
            isinstance(value, Deferred) and self.recorded.get(value.node) is self.recordings[-1][1]
        )

    def expose(self, *values: Any) -> None:
        """Other code runs, and gets these values."""
        for value in values:
            if type(value) is tuple:
                self.expose(*value)
            elif isinstance(value, Deferred) and value.node in self.recorded:
                self.recorded[value.node][value.node] = True
        if self.recordings[-1][0]:
            self.recordings.append(([], {}))
            self.inputs = {}

    def item(self, value: Any) -> Any:
        return self.call("__getitem__", [value], {}) if isinstance(value, Deferred) else value

    def knows(self, function: Any) -> bool:
        hashable = type(function).__hash__ is not None
        return hashable and (function in _NAMES or function in harmless.FUNCTIONS)

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """`function` may be the name of a tensor's method."""
        is_method, known = type(function) is str, self.knows(function)
        name = function if is_method else _NAMES.get(function) if known else None
        if name == "channel_norm":
            name, args = operations.channel_norm_name(args[0]), args[1:]
        elif name == "addmm" and len(args) == 3:
            args = [*args[1:], args[0]]
        if "input" in kwargs:
            args = [kwargs.pop("input"), *args]
        tensors = [each for each in args if isinstance(each, Deferred)]
        if name and tensors and (result := self._record(name, args, kwargs)):
            return result
        if function in harmless.METHODS if is_method else known and function in harmless.FUNCTIONS:
            label = function if is_method else getattr(function, "__name__", "")
            if label in harmless.NEW_TENSORS or label == "rand":
                return self.tensor(True, needs_grad=False)
            if label in ("size", "dim", "numel", "len", "isinstance") or not tensors:
                return NUMBER
            writes = (
                label.endswith("_") and label != "__getitem__" and tensors[0].node not in self.small
            )
            if not (writes or any(map(self.is_pending, tensors))):
                return self._like(tensors[0])
        self.expose(*args, *kwargs.values())
        return self.tensor()

    def _like(self, x: Deferred) -> Deferred:
        node = x.node
        kept = {"needs_grad": node.needs_grad, "is_parameter": node.is_parameter}
        return self.tensor(node in self.small, dtype=node.dtype, **kept)

    def _node(self, value: Any) -> Any:
        """An argument as the current recording has it."""
        if not isinstance(value, Deferred):
            return float(value) if isinstance(value, int | float) else NUMBER
        node = value.node
        if node not in self.recorded or self.is_pending(value):
            return node
        self.recorded[node].setdefault(node, False)
        return self.inputs.setdefault(node, self._like(value).node)

    def _add(self, operation: Operation, args: Any, settings: Any = None, dtype: Any = None) -> Any:
        tensors = [each for each in args if isinstance(each, Node)]
        large = [each for each in tensors if each not in self.small and not each.is_statistic]
        whole = tuple(each in (large or tensors) for each in args)
        # What is added to a batch norm's result has that result's type, whatever was assumed of it.
        normed = [each for each in tensors if each.name in ("batch_norm", "instance_norm")]
        wide = any(each.dtype is torch.float32 for each in normed or tensors)
        node = Node(operation, tuple(args), settings, whole, _RANK, origin=self.origin)
        node.dtype = dtype or (torch.float32 if wide else _AUTOCAST)
        node.needs_grad = any(each.needs_grad for each in tensors)
        node.is_statistic = node.kind is Kind.REDUCTION or all(n.is_statistic for n in tensors)
        self.small.update([node] * self.small.issuperset(tensors))
        self.recordings[-1][0].append(node)
        self.recorded[node] = self.recordings[-1][1]
        return Deferred(node, torch.Size())

    def _record(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> Deferred | None:
        x, *rest = args
        base = name if name == "__getitem__" else name.removeprefix("__i").strip("_")
        if base in operations.BINARY and len(args) == 2:
            operation, given, settings = operations.BINARY[base], args, None
        elif not isinstance(x, Deferred):
            return None
        elif base == "dropout":
            options = dict(zip(("p", "training"), rest, strict=False)) | kwargs
            drops = options.get("p", True) and options.get("training", True)
            return self._add(DROPOUT, [self._node(x), 0.5]) if drops else x
        elif base in operations.UNARY:
            if kwargs.pop("inplace", False) is True or any(each is True for each in rest):
                name = f"{base}_"
            constants = [each for each in rest if type(each) is not bool]
            if not table.LITERALS.issuperset(map(type, (*constants, *kwargs.values()))):
                return None
            operation, given = operations.UNARY[base], [x]
            settings = Constants(tuple(constants), tuple(kwargs.items()))
        else:
            return self._other(name, x, rest, kwargs)
        if name == base:
            return self._add(operation, [*map(self._node, given)], settings)
        if not self.is_pending(x):
            return None
        x.node = self._add(operation, [*map(self._node, given)], settings).node
        return x

    def _other(self, name: str, x: Deferred, rest: list[Any], kwargs: dict[str, Any]) -> Any:
        given = [*rest, *kwargs.values()]
        if name in _CASTS:
            dtypes = [each.dtype if isinstance(each, Deferred) else each for each in given]
            dtype = next((d for d in dtypes if isinstance(d, torch.dtype)), _CASTS[name] or x.dtype)
            return x if dtype is x.dtype else self._add(CAST, [self._node(x), dtype], None, dtype)
        if name in operations.VIEWS:
            return self._view(name, x, rest) if self.is_pending(x) else self._like(x)
        if name == "normalize":
            length = self._other("norm", x, [True], {})
            floor = self._add(operations.UNARY["clamp_min"], [length.node], Constants((1e-12,)))
            return self._add(operations.DIV, [self._node(x), floor.node])
        if name in operations.REDUCTIONS:
            several = any(type(each) is tuple and each[1:] for each in given)
            if several or not any(each is True for each in given):
                return None
            settings = Reduced(-1, None if name == "mean" else _WIDTH)
            return self._add(operations.REDUCTIONS[name], [self._node(x)], settings)
        return self._layer(_LAYERS[name], x, rest, kwargs) if name in _LAYERS else None

    def _view(self, name: str, x: Deferred, rest: list[Any]) -> Deferred:
        dims = rest[0] if len(rest) == 1 and type(rest[0]) is tuple else tuple(rest)
        moves = [(-1, -1)] * (x.node.operation is operations.ADDMM)
        if name == "permute" and all(type(dim) is int for dim in dims):
            moves = [(dim % len(dims) - len(dims), at - len(dims)) for at, dim in enumerate(dims)]
        return self._add(operations.VIEWS[name], [x.node], tuple(moves))

    def _layer(self, operation: Operation, x: Deferred, rest: list[Any], kwargs: Any) -> Any:
        if operation.kind is not Kind.MATMUL:
            dtype = x.dtype if operation.name in ("batch_norm", "instance_norm") else torch.float32
            weight = self.tensor(True, is_parameter=True)
            return self._add(operation, [self._node(x), weight.node], None, dtype)
        matrix, bias = [*rest, kwargs.get("bias"), None][:2]
        if not isinstance(matrix, Deferred) or self.is_pending(matrix):
            return None
        given = [self._node(x), matrix.node, bias.node if isinstance(bias, Deferred) else None]
        return self._add(operation, given, None, _AUTOCAST)
