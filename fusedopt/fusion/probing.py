"""Recognizes activations, RMSNorms and rotary embeddings that are spelled as several ops.

The code must be one formula: no branch on data, and only the smooth operations listed here. Two
such formulas that agree on varied input agree everywhere, however they are written.
"""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedopt.fusion import flow
from fusedopt.fusion.calls import RowNorm
from fusedopt.fusion.scope import SETTINGS, Found, Scope, original_class
from fusedopt.fusion.source import Source, Unreadable, constant, read
from fusedopt.nn import references, rotary
from fusedopt.nn.operator import FLOATS

_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "pow"}
_POINTWISE = _ARITHMETIC | {"tanh", "erf", "sigmoid", "gelu", "silu"}
_ROW = _ARITHMETIC | {"square", "mean", "sqrt", "rsqrt", "to", "float", "type_as", "dtype"}
_ROTARY = _ARITHMETIC | {"unsqueeze", "getitem", "cat", "chunk", "shape"}
_NOT_FORMULAS = ast.IfExp, ast.BoolOp, ast.Compare, ast.Lambda, ast.comprehension, ast.NamedExpr
_LIBRARIES = math, torch, F, nn


class _Recorder(TorchFunctionMode):
    """Notes the type of each operation's result, and stops at one that is not allowed.

    That one must not run: it may draw random numbers, or wait for other processes.
    """

    def __init__(self, allowed: set[str]) -> None:
        super().__init__()
        self.allowed = allowed
        self.seen: dict[str, Any] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = name[2:-2] if name.startswith("__") else name
        if name not in self.allowed or kwargs.get("inplace") or kwargs.get("out") is not None:
            raise NotImplementedError(name)
        result = func(*args, **kwargs)
        self.seen[name] = getattr(result, "dtype", None)
        return result


def _run(function: Callable[..., Any], allowed: set[str], *inputs: Any) -> tuple[Any, Any]:
    """The result and the operations seen, or None for both if the function is something else."""
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), _Recorder(allowed) as recorder:
            return function(*inputs), recorder.seen
    except Exception:  # anything may be raised by code that was not meant for this input
        return None, None


def _values(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(dtype)


def _agree(result: Any, wanted: Tensor, tolerance: float) -> bool:
    alike = type(result) is Tensor and (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
    return alike and torch.allclose(result, wanted, rtol=tolerance, atol=tolerance)


def _is_formula(source: Source, steps: Iterable[ast.stmt], callers: tuple[Any, ...] = ()) -> bool:
    """Whether the steps depend only on their arguments, and change nothing."""
    for step in steps:
        named = isinstance(step, ast.Assign) and not any(
            isinstance(getattr(n, "ctx", None), ast.Store)
            and not isinstance(n, ast.Name | ast.Tuple)
            for n in flow.nodes_in(step)
        )
        docstring = isinstance(step, ast.Expr) and isinstance(step.value, ast.Constant)
        if not (named or docstring or isinstance(step, ast.Return | ast.Pass)):
            return False
        if any(isinstance(node, _NOT_FORMULAS) for node in flow.nodes_in(step)):
            return False
        for name in flow.reads(step):
            value = source.function.__globals__.get(name)
            known = source.is_local(name) or any(value is library for library in _LIBRARIES)
            if not (known or _is_formula_function(value, callers)):
                return False
    return not source.wrappers and not source.function.__closure__


def _is_formula_function(value: Any, callers: tuple[Any, ...] = ()) -> bool:
    try:
        source = read(value) if isinstance(value, FunctionType) else None
    except Unreadable:
        return False
    if source is None or value in callers:
        return False
    return _is_formula(source, source.tree.body, (*callers, value))


def _is_torch_function(value: Any) -> bool:
    return any(
        value is getattr(library, getattr(value, "__name__", ""), 0) for library in (F, torch)
    )


def settings(scope: Scope) -> dict[str, Any] | None:
    """The attributes that a formula reads, through helper methods too. None if it is no formula."""
    steps = scope.body.steps
    found: dict[str, Any] = {}
    if not _is_formula(scope.source, steps):
        return None
    nodes = [node for step in steps for node in flow.nodes_in(step)]
    reads = [n for n in nodes if isinstance(n, ast.Attribute) and flow.name_of(n.value) == "self"]
    if len(reads) != [flow.name_of(node) for node in nodes].count("self"):
        return None
    if any(flow.is_mangled(node.attr) for node in reads):
        return None
    for node in reads:
        helper = scope.callee(node) if scope.is_helper(node) else None
        if helper:
            inner, owner = helper
            more = settings(inner)
            if more is None or inner.body.assumed(0, len(inner.body.steps)):
                return None
            found |= more | {node.attr: owner}
        else:
            found[node.attr] = getattr(scope.module, node.attr, None)
    return found


def conditions_for(found: dict[str, Any]) -> list[str] | None:
    """That these settings keep their values. None if one is of a kind that cannot be checked."""
    conditions: list[str] = []
    for name, value in found.items():
        text = f"self.{name}"
        if isinstance(value, SETTINGS) and name != "training":
            # A parameter that takes a number's place would compare equal to it.
            conditions.append(f"{constant(type)}({text}) is {constant(type(value))}")
            conditions.append(f"{text} == {value!r}")
        elif _is_torch_function(value):
            conditions.append(f"{text} is {constant(value)}")
        elif type(value) is functools.partial and _is_torch_function(value.func):
            if value.args or not all(isinstance(v, SETTINGS) for v in value.keywords.values()):
                return None
            conditions.append(f"{text}.__class__ is {constant(functools.partial)}")
            conditions.append(f"{text}.func is {constant(value.func)} and not {text}.args")
            conditions.append(f"{text}.keywords == {value.keywords!r}")
        elif isinstance(value, Found):  # a helper method
            conditions += value.conditions
        else:
            return None
    return conditions


def activation(module: nn.Module) -> tuple[str, set[str]] | None:
    """The activation that a formula computes, and the operations that it does so with."""
    x = torch.cat([_values(256) * 3, _values(16) * 100])
    result, seen = _run(functools.partial(original_class(module).forward, module), _POINTWISE, x)
    # Constants are often written to ten digits. The nearest other function is 1e-4 away.
    names = ("gelu", "gelu_tanh", "silu")
    name = next((n for n in names if _agree(result, references.activate(x, n), 1e-8)), None)
    return (name, set(seen)) if name else None


def rms_norm(module: nn.Module, weight: str, eps: str) -> RowNorm | None:
    """How a formula of this weight and this epsilon spells RMSNorm, if it does."""
    twin = object.__new__(original_class(module))
    vars(twin).update(vars(module), _parameters={})

    def run(x: Tensor, scale: Tensor, size: float = 1.0) -> tuple[Any, Any]:
        vars(twin).update({weight: scale, eps: size**2 / 4})
        return _run(twin.forward, _ROW, x * size)

    def matches(offset: bool) -> bool:
        # A second, fixed epsilon shows only where the input is tiny.
        return all(
            _agree(run(x, scale, size)[0], F.rms_norm(x, [6], scale + offset, 1 / 4), 1e-5)
            for x, size in zip(inputs, (1.0, 2.0**-30, 1.0, 1.0), strict=True)
        )

    scale = _values(6, dtype=torch.float32)
    inputs = [_values(*shape, 6, dtype=torch.float32) for shape in ((), (3,), (2, 3), (2, 3, 4))]
    offset = next(filter(matches, (False, True)), None)
    if offset is None:
        return None
    pairs = list(itertools.product(FLOATS, FLOATS))
    runs = [run(inputs[1].to(first), scale.to(second)) for first, second in pairs]
    dtypes = [getattr(result, "dtype", None) for result, _ in runs]
    promotes = dtypes == [torch.promote_types(*pair) for pair in pairs]
    if not promotes and dtypes != [first for first, _ in pairs]:
        return None
    # Autocast on a GPU would widen these, and with them the result.
    steps = [seen[name] for _, seen in runs for name in seen.keys() & {"mean", "pow", "rsqrt"}]
    widens = set(steps) == {torch.float32}
    return _style(False, eps, weight, True, offset, promotes, widens)


_style = functools.cache(RowNorm)  # one object for each style, so that classes are shared


@functools.cache
def is_rotary(function: FunctionType) -> bool:
    """Whether `function(q, k, cos, sin)` is the rotary embedding that pairs the two halves."""
    if not _is_formula_function(function):
        return False
    for width in (4, rotary.WIDEST_HEAD):  # a slice of fixed size shows in one of these
        q, k = _values(2, 3, 5, width), _values(2, 1, 5, width)
        cos, sin = _values(2, 2, 5, width)
        results, _ = _run(function, _ROTARY, q, k, cos, sin)
        if type(results) is not tuple or len(results) != 2:
            return False
        wanted = [rotary.reference(x, cos, sin) for x in (q, k)]
        if not all(map(_agree, results, wanted, (1e-12, 1e-12))):
            return False
    return True


def same_function(function: FunctionType) -> list[str]:
    """That the globals which a formula calls, such as `rotate_half`, have not been patched."""
    conditions = []
    for name in function.__code__.co_names:
        if isinstance(value := function.__globals__.get(name), FunctionType):
            conditions.append(f"{constant(function)}.__globals__[{name!r}] is {constant(value)}")
            conditions += same_function(value)
    return conditions
