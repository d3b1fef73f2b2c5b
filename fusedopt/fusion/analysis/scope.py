"""Resolves the names in one method of one module, with guards that they keep their meaning."""

import ast
import functools
import inspect
import weakref
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from fusedopt.fusion.analysis import dataflow, patches, syntax
from fusedopt.fusion.analysis.source import Source, from_tree, read
from fusedopt.fusion.analysis.syntax import LITERALS, SELF, attribute, expression, same, seen_from
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.findings import is_excluded
from fusedopt.fusion.runtime import guards, hidden_code, subclasses
from fusedopt.fusion.runtime.deferred import METADATA
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.runtime.compat import torch_modules

MISSING = object()
_IN_TESTS = (
    *(ast.Attribute, ast.Constant, ast.Load, ast.Name),
    *(ast.BoolOp, ast.boolop, ast.Compare, ast.cmpop, ast.UnaryOp, ast.Not),
)


def is_called_plainly(module: nn.Module) -> bool:
    """Whether calling the module is what torch makes of it: the hooks, and `forward`."""
    own = type(module).__call__ is nn.Module.__call__
    return own and guards.defined_by_torch(nn.Module.__call__) and not is_excluded(module)


def unchanged(module: nn.Module, check: Any = torch_modules.is_plain) -> list[ast.expr]:
    """Guards that calling this module, as `self`, still runs only the code that it runs now."""
    cls = type(module)
    called = same(attribute(cls, "__call__"), cls.__call__)
    return [syntax.call(check, SELF, cls), called, *_same_method(module, "forward")]


def _same_method(module: nn.Module, name: str) -> list[ast.expr]:
    cls, conditions = type(module), patches.same_method(original_class(module), name)
    if subclasses.is_fused(module) and name in vars(cls):  # which can be patched on its own
        conditions.append(same(attribute(cls, name), getattr(cls, name)))
    return conditions


@dataclass(frozen=True)
class Found:
    """The object that an expression evaluates to now."""

    value: Any
    code: ast.expr  # a quick way to evaluate it
    conditions: tuple[ast.expr, ...] = ()  # under which `code` is safe to evaluate


def as_matmul(found: Found) -> list[ast.expr] | None:
    """Guards that this is still a plain linear or convolution layer. None if it is not one now.

    Under autocast, the first thing that such a layer does is to cast its input.
    """
    module = found.value
    if not (guards.is_matmul(type(module)) and is_called_plainly(module)):
        return None
    stock = patches.stock_layer(type(module))
    if stock is None:
        return None
    checks = seen_from(found.code, unchanged(module, torch_modules.is_plain_matmul) + stock)
    return [*found.conditions, *checks]


def children_of(owner: ast.expr) -> ast.expr:
    return attribute(owner, torch_modules.CHILDREN)


def _child(owner: ast.expr, name: Any) -> ast.expr:
    return expression("{}.get({})", children_of(owner), name)


@functools.cache
def _unrolled(names: tuple[str, ...]) -> Source:
    """`nn.Sequential.forward` with a statement for each child."""
    (tree,) = syntax.statements("def forward(self, input): return input")
    children = children_of(SELF)
    steps = [syntax.statements("input = {}[{}](input)", children, name)[0] for name in names]
    function = syntax.copied(tree)
    function.body[:0] = syntax.copied(steps)
    return from_tree(function)


def _is_sequential(cls: Any) -> bool:
    """Whether the class runs its children in turn, by torch's own code."""
    return all(
        getattr(cls, name, None) is getattr(nn.Sequential, name)
        and patches.is_own_method(nn.Sequential, name)
        for name in ("forward", "__iter__")
    )


@functools.cache
def _compiled(test: ast.expr) -> CodeType:
    return compile(ast.Expression(test), "<fusedopt>", "eval")


class Scope:
    """A method, read with a module's children and settings at hand."""

    def __init__(self, module: nn.Module, name: str = "forward") -> None:
        self.module, self.name = module, name
        self.conditions: list[ast.expr] = []  # under which `source` stands for the method
        base = original_class(module)
        if name in vars(module):
            raise CannotFuse(f"`{name}` was replaced on the instance")
        if subclasses.is_patched(type(module), name):
            raise CannotFuse(f"`{name}` was replaced on its fused class")
        method = inspect.getattr_static(base, name)
        if name == "forward" and _is_sequential(base):
            # A key may be a subclass of `str`, such as NumPy's.
            names = tuple(map(str.__str__, torch_modules.children(module)))
            self.source = _unrolled(names)
            self.conditions = [expression("(*{},) == {}", children_of(SELF), names)]
            self.conditions += patches.same_method(base, "__iter__")
        elif isinstance(method, FunctionType):
            self.source = read(method)
        else:
            raise CannotFuse("its code is not a Python function")
        self._stored = _attributes_stored(self.source)
        # A cycle of references would keep a deleted model's memory until Python collects it.
        decide = functools.partial(Scope._decide, weakref.proxy(self))
        self.body = dataflow.Region(self.source, self.source.tree.body, decide)

    def _decide(self, test: ast.expr) -> bool | None:
        """The outcome of a test of nothing but the module's settings and children."""
        for node in dataflow.nodes_in(test):
            if not isinstance(node, _IN_TESTS) or dataflow.name_of(node) not in (None, "self"):
                return None
            if isinstance(node, ast.Attribute):
                found = self.find(node) if dataflow.name_of(node.value) else None
                if not found or node.attr == "training":
                    return None
                if not isinstance(found.value, (*LITERALS, nn.Module)):
                    return None
        try:
            return bool(eval(_compiled(test), {"self": self.module}))
        except TypeError:  # such as None < 1, in a branch that is never reached
            return None

    def find(self, node: ast.AST) -> Found | None:
        """The object behind `self.a.b` or a global, if that can be known without running code."""
        if isinstance(node, ast.Name):
            if node.id == "self":
                return Found(self.module, SELF)
            value = self.source.function.__globals__.get(node.id, MISSING)
            hidden = self.source.is_local(node.id) or dataflow.is_mangled(node.id)
            return None if hidden or value is MISSING else Found(value, syntax.variable(node.id))
        match node:
            case ast.Subscript(
                ast.Attribute(ast.Name("self"), torch_modules.CHILDREN), ast.Constant(key)
            ):
                child = torch_modules.children(self.module).get(key)  # type: ignore[arg-type]
                return child if child is None else Found(child, _child(SELF, key))
            case ast.Attribute(value, name) if not (
                name in self._stored or dataflow.is_mangled(name)
            ):
                owner = self.find(value)
                return owner and _attribute(owner, name)
        return None

    def member(self, node: ast.AST) -> Found | None:
        """`find` for what starts at `self`. A caller's guards cannot see this method's globals."""
        return self.find(node) if "self" in map(dataflow.name_of, dataflow.nodes_in(node)) else None

    def callee(self, node: ast.AST) -> "tuple[Scope, Found] | None":
        """The method that a call runs, and its `self`, with conditions for skipping `__call__`."""
        found = self.member(node)
        if found is None:
            return None
        try:
            if isinstance(found.value, nn.Module):
                if not is_called_plainly(found.value):
                    return None
                scope, owner, checks = Scope(found.value), found.code, unchanged(found.value)
            elif isinstance(node, ast.Attribute) and self.is_helper(node):
                scope, owner = Scope(self.module, node.attr), SELF
                checks = [patches.not_on_instance(node.attr), *_same_method(self.module, node.attr)]
            else:
                return None
        except CannotFuse:
            return None
        checks += patches.same_code(scope.source.function) if scope.source.wrappers else []
        conditions = (*found.conditions, *seen_from(owner, [*checks, *scope.conditions]))
        usable = scope.source.transparent and scope.source is not self.source
        return (scope, Found(scope.module, owner, conditions)) if usable else None

    def is_helper(self, node: ast.Attribute) -> bool:
        """Whether this is `self.method`, for a method that the model's own classes define."""
        method = inspect.getattr_static(original_class(self.module), node.attr, None)
        own = dataflow.name_of(node.value) == "self" and not hasattr(nn.Module, node.attr)
        return own and isinstance(method, FunctionType)


def only_binds(step: ast.stmt, source: Source, module: nn.Module | None) -> bool:
    """`dataflow.is_inert`, unless its look-up may run a property or other code of the model's."""
    if not dataflow.is_inert(step):
        return False
    chain = [n for n in ast.walk(step) if isinstance(n, ast.Attribute | ast.Subscript)]
    root = dataflow.name_of(chain[-1].value) if chain else None
    if root != "self" or module is None:
        names = [node.attr for node in chain if isinstance(node, ast.Attribute)]
        return not (root and source.is_local(root)) or METADATA.issuperset(names)
    value: Any = module
    for node in reversed(chain):
        if isinstance(node, ast.Subscript):
            return node is chain[0] and not hidden_code.has_operators(value)
        if hidden_code.reader(value, node.attr):
            return False
        value = getattr(value, node.attr, None)
    return True


@functools.cache
def _attributes_stored(source: Source) -> set[str]:
    nodes = dataflow.nodes_in(source.tree)
    stores = [n for n in nodes if not isinstance(getattr(n, "ctx", ast.Load()), ast.Load)]
    if source.parameters[:1] != ["self"] or "self" in map(dataflow.name_of, stores):
        raise CannotFuse("its first argument is not a lasting `self`")
    return {node.attr for node in stores if isinstance(node, ast.Attribute)}


def _attribute(owner: Found, name: str) -> Found | None:
    parent, code, conditions = owner.value, attribute(owner.code, name), owner.conditions
    if isinstance(parent, ModuleType):
        return Found(vars(parent)[name], code, conditions) if name in vars(parent) else None
    if not isinstance(parent, nn.Module):
        return None
    if owner.code is not SELF:
        conditions += (same(attribute(owner.code, "__class__"), type(parent)),)
    on_class = inspect.getattr_static(original_class(parent), name, MISSING)
    if name in vars(parent) and not inspect.isdatadescriptor(on_class):
        return Found(vars(parent)[name], code, conditions)
    if on_class is not MISSING:
        return None if inspect.isdatadescriptor(on_class) else Found(on_class, code, conditions)
    if name in (children := torch_modules.children(parent)):  # quicker than `Module.__getattr__`
        return Found(children[name], _child(owner.code, name), conditions)
    return None if hasattr(parent, name) else Found(MISSING, code, conditions)
