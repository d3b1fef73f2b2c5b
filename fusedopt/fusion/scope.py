"""One method of one module: what its names mean now, and how code can check that later."""

import ast
import functools
import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from fusedopt.fusion import flow, guards
from fusedopt.fusion.source import Source, Unreadable, constant, from_text, read

BASE = "_fusedopt_base"  # the attribute of a fused class that names the class it came from
MISSING = object()
SETTINGS = bool, int, float, str, type(None)
_SELF = re.compile(r"""(?<![\w.'"])self\b""")
_IN_TESTS = (
    *(ast.Attribute, ast.Constant, ast.Load, ast.Name),
    *(ast.BoolOp, ast.boolop, ast.Compare, ast.cmpop, ast.UnaryOp, ast.Not),
)


def original_class(module: nn.Module) -> Any:
    return vars(type(module)).get(BASE, type(module))


def seen_from(owner: str, conditions: Iterable[str]) -> list[str]:
    """Conditions on `self`, restated for code in which that module is `owner`."""
    return [_SELF.sub(owner, condition) for condition in conditions]


def unchanged(module: nn.Module, check: Any = guards.plain) -> list[str]:
    """That calling this module, as `self`, still does only what its class did at fusion."""
    is_plain = f"{constant(check)}(self, {constant(type(module))})"
    return [is_plain, *_same_method(original_class(module), "forward")]


def _same_method(cls: type, name: str) -> list[str]:
    """That it has not been patched, nor reloaded in place as IPython's autoreload does."""
    method = getattr(cls, name)
    conditions = [f"{constant(cls)}.{name} is {constant(method)}"]
    if isinstance(method, FunctionType) and not cls.__module__.startswith("torch."):
        conditions.append(f"{constant(method)}.__code__ is {constant(method.__code__)}")
    return conditions


@dataclass(frozen=True)
class Found:
    """What an expression stands for."""

    value: Any
    text: str  # a quick way to evaluate it
    conditions: tuple[str, ...] = ()  # under which `text` is safe to evaluate


@functools.cache
def _unrolled(names: tuple[str, ...]) -> Source:
    steps = "".join(f"    input = self._modules[{name!r}](input)\n" for name in names)
    return from_text(f"def forward(self, input):\n{steps}    return input\n")


class Scope:
    """A method, read with a module's children and settings at hand."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module, self.name = module, name
        self.conditions: list[str] = []  # under which `source` stands for the method
        base = original_class(module)
        if name in vars(module):
            raise Unreadable(f"`{name}` was replaced on the instance")
        method = inspect.getattr_static(base, name)
        if method is nn.Sequential.forward and base.__iter__ is nn.Sequential.__iter__:
            self.source = _unrolled(tuple(module._modules))
            self.conditions = [f"(*self._modules,) == {tuple(module._modules)!r}"]
        elif isinstance(method, FunctionType):
            self.source = read(method)
        else:
            raise Unreadable("its code is not a Python function")
        self._stored = _attributes_stored(self.source)
        self.body = flow.Region(self.source, self.source.tree.body, self._decide)

    def _decide(self, test: ast.expr) -> bool | None:
        """The outcome of a test of nothing but the module's settings and children."""
        for node in flow.nodes_in(test):
            if not isinstance(node, _IN_TESTS) or flow.name_of(node) not in (None, "self"):
                return None
            if isinstance(node, ast.Attribute):
                found = self.find(node) if flow.name_of(node.value) else None
                if not found or node.attr == "training":
                    return None
                if not isinstance(found.value, (*SETTINGS, nn.Module)):
                    return None
        try:
            return bool(eval(ast.unparse(test), {"self": self.module}))
        except TypeError:  # such as None < 1, in a branch that is never reached
            return None

    def find(self, node: ast.AST) -> Found | None:
        """The object behind `self.a.b` or a global, if that can be known without running code."""
        if isinstance(node, ast.Name):
            if node.id == "self":
                return Found(self.module, "self")
            value = self.source.function.__globals__.get(node.id, MISSING)
            hidden = self.source.is_local(node.id) or flow.is_mangled(node.id)
            return None if hidden or value is MISSING else Found(value, node.id)
        match node:
            case ast.Subscript(ast.Attribute(ast.Name("self"), "_modules"), ast.Constant(key)):
                child = self.module._modules.get(key)  # type: ignore[arg-type]
                return child if child is None else Found(child, f"self._modules.get({key!r})")
            case ast.Attribute(value, name) if not (name in self._stored or flow.is_mangled(name)):
                owner = self.find(value)
                return owner and _attribute(owner, name)
        return None

    def member(self, node: ast.AST) -> Found | None:
        """As `find`, for what a caller can check too: it does not see this method's globals."""
        return self.find(node) if "self" in map(flow.name_of, flow.nodes_in(node)) else None

    def callee(self, node: ast.AST) -> "tuple[Scope, Found] | None":
        """The method that a call runs, and its `self`, with conditions for skipping `__call__`."""
        found = self.member(node)
        if found is None:
            return None
        try:
            if isinstance(found.value, nn.Module):
                if type(found.value).__call__ is not nn.Module.__call__:
                    return None
                scope, owner, checks = Scope(found.value), found.text, unchanged(found.value)
            elif isinstance(node, ast.Attribute) and self.is_helper(node):
                scope, owner = Scope(self.module, node.attr), "self"
                checks = [f"{node.attr!r} not in self.__dict__"]
                checks += _same_method(original_class(self.module), node.attr)
            else:
                return None
        except Unreadable:
            return None
        conditions = (*found.conditions, *seen_from(owner, [*checks, *scope.conditions]))
        usable = scope.source.transparent and scope.source is not self.source
        return (scope, Found(scope.module, owner, conditions)) if usable else None

    def is_helper(self, node: ast.Attribute) -> bool:
        """Whether this is `self.method`, for a method that the model's own classes define."""
        method = inspect.getattr_static(original_class(self.module), node.attr, None)
        own = flow.name_of(node.value) == "self" and not hasattr(nn.Module, node.attr)
        return own and isinstance(method, FunctionType)


@functools.cache
def _attributes_stored(source: Source) -> set[str]:
    nodes = flow.nodes_in(source.tree)
    stores = [n for n in nodes if not isinstance(getattr(n, "ctx", ast.Load()), ast.Load)]
    if source.parameters[:1] != ["self"] or "self" in map(flow.name_of, stores):
        raise Unreadable("its first argument is not a lasting `self`")
    return {node.attr for node in stores if isinstance(node, ast.Attribute)}


def _attribute(owner: Found, name: str) -> Found | None:
    parent, text = owner.value, f"{owner.text}.{name}"
    if isinstance(parent, ModuleType):
        return Found(vars(parent)[name], text) if name in vars(parent) else None
    if not isinstance(parent, nn.Module):
        return None
    conditions = owner.conditions
    if owner.text != "self":
        conditions += (f"{owner.text}.__class__ is {constant(type(parent))}",)
    on_class = inspect.getattr_static(original_class(parent), name, MISSING)
    if name in vars(parent) and not inspect.isdatadescriptor(on_class):
        return Found(vars(parent)[name], text, conditions)
    if on_class is not MISSING:
        return None if inspect.isdatadescriptor(on_class) else Found(on_class, text, conditions)
    if name in parent._modules:  # `Module.__getattr__` takes ten times as long
        return Found(parent._modules[name], f"{owner.text}._modules.get({name!r})", conditions)
    return None if hasattr(parent, name) else Found(MISSING, text, conditions)
