"""Foresees the kernels that a module will run, for the report. Nothing of the model is called.

It walks the source as the tape would run it, in training under autocast, and builds the same graph.
A test of the module's settings is decided. After any other test, it takes the `else`.
"""

import ast
import functools
import inspect
import itertools
import operator
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from fusedopt.fusion.analysis import dataflow, rewriting, syntax
from fusedopt.fusion.analysis.source import Source
from fusedopt.fusion.deferral import following
from fusedopt.fusion.deferral.recorders import harmless
from fusedopt.fusion.deferral.sketch import NUMBER, UNKNOWN, Sketch
from fusedopt.fusion.deferral.source.expressions import OPERATORS
from fusedopt.fusion.runtime import subclasses
from fusedopt.fusion.runtime.deferred import METADATA, Deferred
from fusedopt.runtime.compat import torch_modules

LARGEST_CHILD = 32  # modules. A larger child is a stage or a model, which has its own preview.
DEEPEST = 12  # calls, in case of recursion
_PLAIN = (*syntax.LITERALS, tuple, list, torch.dtype)
_TESTS = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b, ast.NotIn: lambda a, b: a not in b,
}  # fmt: skip


def preview(module: nn.Module, source: Source) -> Sketch:
    sketch = Sketch(module)
    given = [sketch.tensor() for _ in source.parameters[1:2]]
    sketch.expose(_Frame(sketch, source, 0).run(source.tree.body, [module, *given], {}))
    return sketch


def _is_known(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_known, value))
    return isinstance(value, _PLAIN) and value is not NUMBER


def _truth(value: Any) -> bool | None:
    if type(value) in _PLAIN or type(value) is dict:
        return bool(value) if value is not NUMBER else None
    return True if isinstance(value, nn.Module | FunctionType) else None


class _Return(Exception):
    pass


@dataclass
class _Frame:
    sketch: Sketch
    source: Source
    depth: int
    variables: dict[str, Any] = field(default_factory=dict)

    def run(self, body: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function, signature = self.source.function, self.source.tree.args
        names, defaults = self.source.parameters, function.__defaults__ or ()
        self.variables = {name: self.sketch.tensor() for name in names}
        self.variables |= dict(zip(names[::-1], defaults[::-1], strict=False))
        self.variables |= (function.__kwdefaults__ or {}) | dict(zip(names, args, strict=False))
        self.variables |= kwargs
        if signature.vararg:
            self.variables[signature.vararg.arg] = tuple(args[len(names) :])
        if signature.kwarg:
            self.variables[signature.kwarg.arg] = {}
        try:
            self.block(body)
        except _Return as returned:
            return returned.args[0]
        return None

    def block(self, body: Any) -> None:
        for node in body:
            match node:
                case ast.Return(value):
                    raise _Return(value and self.value(value))
                case ast.Assign(targets, value):
                    result = self.value(value)
                    for target in targets:
                        self.assign(target, result)
                case ast.AnnAssign(target, _, value) if value:
                    self.assign(target, self.value(value))
                case ast.AugAssign(ast.Name() as target, op, value):
                    name = f"__i{OPERATORS[type(op)]}__"
                    self.assign(target, self.binary(name, self.value(target), self.value(value)))
                case ast.Expr(value) | ast.Assert(value):
                    self.value(value)
                case ast.If(test, body, orelse):
                    raises = any(isinstance(each, ast.Raise) for each in orelse)
                    taken = _is_guard(test) or _truth(self.value(test))
                    self.block(body if taken or (taken is None and raises) else orelse)
                case ast.For(target, items, body, []):
                    for item in self.items(self.value(items)):
                        self.assign(target, item)
                        self.block(body)
                case ast.With(_, body):
                    self.sketch.expose()
                    self.block(body)
                    self.sketch.expose()
                case ast.Pass() | ast.Continue() | ast.Break():
                    pass
                case _:
                    self.unknown(node)

    def unknown(self, node: ast.AST) -> Any:
        names = [each for each in dataflow.nodes_in(node) if isinstance(each, ast.Name)]
        self.sketch.expose(*(self.variables.get(each.id) for each in names))
        stored = [each.id for each in names if isinstance(each.ctx, ast.Store)]
        self.variables |= {name: self.sketch.tensor() for name in stored}
        return self.sketch.tensor()

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.variables[target.id] = value
        elif isinstance(target, ast.Tuple):
            fits = type(value) is tuple and len(value) == len(target.elts)
            for at, element in enumerate(target.elts):
                self.assign(element, value[at] if fits else self.sketch.item(value))
        else:
            self.sketch.expose(value)

    def items(self, value: Any) -> list[Any]:
        """Of a row of like layers, the first two and the last show all that joins them."""
        if not isinstance(value, nn.ModuleList | nn.Sequential | tuple | list):
            return [self.sketch.tensor()]
        items = [*torch_modules.children(value).values()] if isinstance(value, nn.Module) else value
        kinds = [type(each[-1] if type(each) is tuple and each else each) for each in items]
        repeats = [kinds[max(at - 2, 0) : at + 2] == [kind] * 4 for at, kind in enumerate(kinds)]
        return [each for each, repeated in zip(items, repeats, strict=True) if not repeated]

    def value(self, node: Any) -> Any:
        match node:
            case None:
                return None
            case ast.Constant(value):
                return value
            case ast.Name(name):
                scopes = self.variables, syntax.BOUND, self.source.function.__globals__, _BUILTINS
                return next((each[name] for each in scopes if name in each), UNKNOWN)
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.Tuple(elements) | ast.List(elements):
                values = tuple(self.arguments(elements))
                if isinstance(node, ast.List) and any(map(self.sketch.is_pending, values)):
                    self.sketch.expose(values)
                return values
            case ast.BinOp(left, op, right):
                return self.binary(
                    f"__{OPERATORS[type(op)]}__", self.value(left), self.value(right)
                )
            case ast.UnaryOp(ast.Not(), operand):
                truth = _truth(self.value(operand))
                return UNKNOWN if truth is None else not truth
            case ast.UnaryOp(ast.USub(), operand):
                return self.binary("__mul__", self.value(operand), -1)
            case ast.IfExp(test, first, second):
                return self.value(first if _truth(self.value(test)) else second)
            case ast.BoolOp(op, values):
                return self.either(isinstance(op, ast.Or), values)
            case ast.Compare(left, [op], [right]):
                return self.compare(op, self.value(left), self.value(right))
            case ast.Subscript(owner, index):
                return self.item(self.value(owner), self.value(index))
            case ast.Slice(lower, upper, step):
                return slice(self.value(lower), self.value(upper), self.value(step))
            case ast.Call(function, args, keywords):
                return self.call(function, args, keywords)
            case ast.JoinedStr() | ast.Compare() | ast.Dict(keys=[]):
                return UNKNOWN
        harmless_comprehension = isinstance(node, ast.ListComp | ast.DictComp) and not any(
            isinstance(each, ast.Call) and each.args for each in dataflow.nodes_in(node)
        )
        return UNKNOWN if harmless_comprehension else self.unknown(node)

    def arguments(self, nodes: list[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            values += value if isinstance(node, ast.Starred) and type(value) is tuple else [value]
        return values

    def either(self, stops_at: bool, nodes: list[ast.expr]) -> Any:
        sure, value = True, None
        for node in nodes:
            truth = _truth(value := self.value(node))
            if truth is stops_at:
                return value
            sure &= truth is not None
        return value if sure else UNKNOWN

    def compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            unsure = left is UNKNOWN or right is UNKNOWN
            return UNKNOWN if unsure else (left is right) == isinstance(op, ast.Is)
        try:
            return bool(_TESTS[type(op)](left, right)) if _is_known((left, right)) else UNKNOWN
        except TypeError:
            return UNKNOWN

    def binary(self, name: str, left: Any, right: Any) -> Any:
        if isinstance(left, Deferred) or isinstance(right, Deferred):
            return self.sketch.call(getattr(operator, name), [left, right], {})
        if type(left) is tuple and type(right) is tuple:
            return left + right
        try:
            return getattr(operator, name)(left, right) if _is_known((left, right)) else NUMBER
        except (TypeError, ArithmeticError):
            return UNKNOWN

    def item(self, owner: Any, index: Any) -> Any:
        if isinstance(owner, nn.ModuleList | nn.Sequential):
            owner = tuple(torch_modules.children(owner).values())
        if not isinstance(owner, tuple | list | dict):
            return self.sketch.item(owner)
        try:
            return owner[index]
        except (TypeError, LookupError):
            return owner if type(index) is slice else UNKNOWN

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Deferred):
            if name in METADATA:
                return owner.dtype if name == "dtype" else NUMBER
            self.sketch.expose(owner)
            return self.sketch.tensor()
        if isinstance(owner, nn.Module) and name == "training":
            return True
        if isinstance(owner, _Super):
            later = owner.module.__class__.__mro__
            found = (vars(c)[name] for c in later[later.index(owner.cls) + 1 :] if name in vars(c))
            return MethodType(next(found, print), owner.module)
        value = inspect.getattr_static(owner, name, UNKNOWN)
        if isinstance(owner, nn.Module) and value is UNKNOWN:
            value = torch_modules.members(owner).get(name, UNKNOWN)
        if isinstance(value, torch.Tensor):
            return self.sketch.parameter(value)
        if isinstance(value, staticmethod):
            return value.__func__
        if isinstance(value, FunctionType) and name not in getattr(owner, "__dict__", ()):
            return MethodType(value, owner)
        return UNKNOWN if inspect.isdatadescriptor(value) else value

    def call(self, node: ast.expr, nodes: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        owner = self.value(node.value) if isinstance(node, ast.Attribute) else None
        args = self.arguments(nodes)
        kwargs = {each.arg: self.value(each.value) for each in keywords if each.arg}
        if not isinstance(node, ast.Attribute):
            return self.apply(self.value(node), args, kwargs)
        if isinstance(owner, Deferred):
            return self.sketch.call(node.attr, [owner, *args], kwargs)
        if (
            owner is UNKNOWN or type(owner) in harmless.DATA
        ) and node.attr in harmless.DATA_METHODS:
            if any(map(self.sketch.is_pending, args)):
                self.sketch.expose(*args)
            return None if node.attr in ("get", "pop") and args[1:] in ([], [None]) else UNKNOWN
        return self.apply(self.attribute(owner, node.attr), args, kwargs)

    def apply(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(function) is functools.partial:
            return self.apply(function.func, [*function.args, *args], function.keywords | kwargs)
        if function is super:
            return self.parent(args)
        if function is enumerate and isinstance(args[0], nn.ModuleList | nn.Sequential | tuple):
            return tuple(enumerate(self.item(args[0], slice(None))))
        if function is hasattr and isinstance(args[0], nn.Module) and type(args[1]) is str:
            return self.attribute(*args) is not UNKNOWN
        if function is len and type(args[0]) is tuple:
            return len(args[0])
        variant, origin = None, self.sketch.origin
        if self.sketch.knows(function) or self.depth > DEEPEST:
            pass
        elif isinstance(function, nn.Module):
            small = next(itertools.islice(function.modules(), LARGEST_CHILD, None), None) is None
            variant, args = following.forward_of(function) if small else None, [function, *args]
            self.sketch.origin = (*origin, function)
        elif type(function) is MethodType and isinstance(function.__self__, nn.Module):
            variant = following.method_of(function.__self__, function.__func__)
            args = [function.__self__, *args]
        elif type(function) is FunctionType:
            variant = following.variant_for(function, False)
        elif callable(function) and not isinstance(function, type | MethodType):
            variant = following.method_of(function, type(function).__call__)
            args = [function, *args] if variant else args
        try:
            if variant is None:
                return self.sketch.call(function, args, kwargs)
            frame = _Frame(self.sketch, variant.source, self.depth + 1)
            return frame.run(_body_of(function, variant.source), args, kwargs)
        finally:
            self.sketch.origin = origin

    def parent(self, args: list[Any]) -> Any:
        function = self.source.function
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if not args and "__class__" in cells:
            args = [cells["__class__"].cell_contents, self.variables[self.source.parameters[0]]]
        valid = len(args) == 2 and isinstance(args[0], type) and args[0] in type(args[1]).__mro__
        return _Super(*args) if valid else UNKNOWN


@dataclass
class _Super:
    cls: type
    module: Any


_BUILTINS = vars(inspect.getmodule(len))


def _body_of(function: Any, source: Source) -> Any:
    """A known layer's edit stands for the layer. Any other pattern's edits are left out."""
    if isinstance(function, nn.Module) and not torch_modules.children(function):
        edited = subclasses.method_to_run(function, type(function).forward)
        return rewriting.EDITED.get(edited, (source, source.tree.body))[1]
    return source.tree.body


def _is_guard(test: ast.expr) -> bool:
    first = test.values[0] if isinstance(test, ast.BoolOp) else test
    return isinstance(first, ast.Call) and dataflow.name_of(first.func) in syntax.BOUND
