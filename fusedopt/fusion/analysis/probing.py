"""Recognizes activations and RMSNorms in decomposed form.

The code must be one formula: no branch on data, and only the smooth operations listed here. Two
such formulas that agree on varied input agree everywhere, however they are written.
"""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedopt.fusion.analysis import dataflow, patches
from fusedopt.fusion.analysis.scope import Found, Scope
from fusedopt.fusion.analysis.source import Source, read
from fusedopt.fusion.analysis.syntax import LITERALS, SELF, attribute, expression, same
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.runtime import guards
from fusedopt.fusion.runtime.calls import RowNormStyle
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.nn.core.activations import activate
from fusedopt.nn.core.operator import FLOATS
from fusedopt.runtime.compat import torch_modules
from fusedopt.tracing.closures import STEADY_NAMES

_ARITHMETIC = {"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "neg", "pow"}
_POINTWISE = _ARITHMETIC | {"tanh", "erf", "sigmoid", "gelu", "silu"}
_ROW = _ARITHMETIC | {"square", "mean", "sqrt", "rsqrt", "to", "float", "type_as", "dtype"}
_STEADY = _ROW | {name for name in STEADY_NAMES if not name.startswith("is_")}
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
            for n in dataflow.nodes_in(step)
        )
        docstring = isinstance(step, ast.Expr) and isinstance(step.value, ast.Constant)
        if not (named or docstring or isinstance(step, ast.Return | ast.Pass)):
            return False
        if any(isinstance(node, _NOT_FORMULAS) for node in dataflow.nodes_in(step)):
            return False
        for name in dataflow.reads(step):
            value = source.function.__globals__.get(name)
            known = source.is_local(name) or any(value is library for library in _LIBRARIES)
            if not (known or _is_formula_function(value, callers)):
                return False
    library = [found for found in patches.lookups(source.function) if found.owner]
    functions = [found for found in library if callable(found.value)]
    unpatched = all(
        guards.defined_by_torch(f.value) or isinstance(f.value, type) for f in functions
    )
    # `torch.is_grad_enabled()` would give another answer than it gave to the probe.
    steady = all(found.path[-1] in _STEADY for found in library)
    return unpatched and steady and not source.wrappers and not source.function.__closure__


def _is_formula_function(value: Any, callers: tuple[Any, ...] = ()) -> bool:
    try:
        source = read(value) if isinstance(value, FunctionType) else None
    except CannotFuse:
        return False
    if source is None or value in callers:
        return False
    return _is_formula(source, source.tree.body, (*callers, value))


def _is_torch_function(value: Any) -> bool:
    return guards.defined_by_torch(value) and any(
        value is getattr(library, value.__name__, None) for library in (F, torch)
    )


class Formula(NamedTuple):
    settings: dict[str, Any]  # the attributes that it reads, through helper methods too
    helpers: list[ast.expr]  # guards that the functions which it calls stay the same


def formula_of(scope: Scope) -> Formula | None:
    """What a method depends on, other than its positional arguments. None if it is no formula."""
    steps = scope.body.steps
    found: dict[str, Any] = {}
    if not _is_formula(scope.source, steps):
        return None
    nodes = [node for step in steps for node in dataflow.nodes_in(step)]
    names, signature = [dataflow.name_of(node) for node in nodes], scope.source.tree.args
    others = [*signature.kwonlyargs, signature.vararg, signature.kwarg]
    if any(other and other.arg in names for other in others):
        return None  # probing would see only their defaults
    reads = [
        n for n in nodes if isinstance(n, ast.Attribute) and dataflow.name_of(n.value) == "self"
    ]
    if len(reads) != names.count("self") or any(dataflow.is_mangled(node.attr) for node in reads):
        return None
    helpers = patches.same_helpers(scope.source.function)
    for node in reads:
        helper = scope.callee(node) if scope.is_helper(node) else None
        if helper:
            inner, owner = helper
            more = formula_of(inner)
            if more is None or inner.body.assumed(0, len(inner.body.steps)):
                return None
            found |= more.settings | {node.attr: owner}
            helpers += more.helpers
        else:
            found[node.attr] = getattr(scope.module, node.attr, None)
    return Formula(found, helpers)


def same_type(name: str, value: Any) -> ast.expr:
    """Guards a setting's type, since a trainable parameter could compare equal to a number."""
    return expression("{}({}) is {}", type, attribute(SELF, name), type(value))


def conditions_for(found: dict[str, Any]) -> list[ast.expr] | None:
    """Guards that these settings keep their values. None if one cannot be checked."""
    conditions: list[ast.expr] = []
    for name, value in found.items():
        setting = attribute(SELF, name)
        if isinstance(value, LITERALS) and name != "training":
            conditions += [same_type(name, value), expression("{} == {}", setting, value)]
        elif _is_torch_function(value):
            conditions.append(same(setting, value))
        elif type(value) is functools.partial and _is_torch_function(value.func):
            if value.args or not all(isinstance(v, LITERALS) for v in value.keywords.values()):
                return None
            pairs = itertools.chain(*value.keywords.items())
            keywords = expression("{{" + "{}: {}, " * len(value.keywords) + "}}", *pairs)
            conditions += [
                same(attribute(setting, "__class__"), functools.partial),
                expression("{0}.func is {1} and not {0}.args", setting, value.func),
                expression("{}.keywords == {}", setting, keywords),
            ]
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
    name = next((n for n in names if _agree(result, activate(x, n), 1e-8)), None)
    return (name, set(seen)) if name else None


def rms_norm(module: nn.Module, weight: str, eps: str) -> RowNormStyle | None:
    """The style of RMSNorm that the module computes from these two attributes, if it is one."""
    twin = torch_modules.copy_without_parameters(module, original_class(module))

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
    # Its result must have the input's type, or the one that the input and the weight promote to.
    pairs = list(itertools.product(FLOATS, FLOATS))
    dtypes = [getattr(run(inputs[1].to(a), scale.to(b))[0], "dtype", None) for a, b in pairs]
    usual = [torch.promote_types(*pair) for pair in pairs], [first for first, _ in pairs]
    return RowNormStyle(False, eps, weight, True, offset) if dtypes in usual else None
