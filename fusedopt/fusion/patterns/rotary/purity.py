"""Tells whether code only computes on its arguments, so that it can run later, or be recorded."""

import ast
import builtins
import copy
import functools
import importlib.util
import inspect
import sys
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from fusedopt.fusion.analysis import dataflow, patches
from fusedopt.fusion.analysis.source import Source, read
from fusedopt.fusion.analysis.syntax import LITERALS, SELF, assign, attribute, expression, same
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.runtime import guards
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.integrations import transformers_models

# Tensor methods and torch functions, by what they do to the elements.
TRANSPOSES = {"transpose", "permute", "movedim", "swapaxes"}
RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
RESHAPES |= {"squeeze", "unsqueeze"}
SPLITS = {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}
VIEWS = TRANSPOSES | RESHAPES | SPLITS | {"narrow", "select", "expand", "expand_as"}
COPIES = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "contiguous", "clone"}
JOINS = {"cat", "concat", "concatenate", "stack"}
_OPERATIONS = {
    *(VIEWS | COPIES | JOINS),
    *("add", "sub", "mul", "neg", "sum", "flip", "roll", "view_as_complex", "view_as_real"),
    *("repeat", "repeat_interleave", "tile", "cos", "sin", "polar", "outer", "arange"),
    *("empty_like", "zeros_like", "ones_like", "new_empty", "promote_types"),
    *("size", "dim", "numel", "is_complex", "is_floating_point"),
}
_ATTRIBUTES = {"shape", "dtype", "device", "ndim", "type", "real", "imag"}
_ALONG_A_DIM = {"chunk", "split", "split_with_sizes", "flip", "roll"}
_READ_OR_CUT = _ALONG_A_DIM | {"shape", "size", "numel", "len", "narrow", "select", "tensor_split"}
_BUILTINS = {"len", "range", "enumerate", "zip", "tuple", "list", "int", "min", "max", "sum"}
_BUILTINS |= {"isinstance", "ValueError", "RuntimeError", "NotImplementedError"}
_SYNTAX = (
    *(ast.Assign, ast.Return, ast.If, ast.Assert, ast.Raise, ast.Pass, ast.Expr),
    *(ast.With, ast.withitem, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow),
    *(ast.Constant, ast.Tuple, ast.List, ast.Starred, ast.Subscript, ast.Slice, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.JoinedStr),
    *(ast.FormattedValue, ast.ListComp, ast.GeneratorExp, ast.comprehension),
    *(ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)
_MISSING = object()


class Frame(NamedTuple):
    """The code in which a name is read."""

    tree: ast.FunctionDef
    function: Any  # has the globals
    module: nn.Module | None  # what `self` is
    enclosing: "Frame | None" = None  # for a function that is defined inside another

    def is_local(self, name: str) -> bool:
        if name.startswith(dataflow.TEMPORARY) or name in _bound_in(self.tree):
            return True
        return self.enclosing is None and name in self.function.__code__.co_freevars


@functools.cache
def _bound_in(tree: ast.FunctionDef) -> list[str]:
    """Each binding of a name, so a name that is bound twice is listed twice."""
    names = []
    for node in dataflow.nodes_in(tree)[1:]:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.arg):
            names.append(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.alias):
            names.append(getattr(node, "asname", None) or node.name)
    return names


@dataclass
class Needs:
    """What pure code depends on, other than local variables."""

    conditions: list[ast.expr] = field(default_factory=list)
    settings: dict[str, None] = field(default_factory=dict)  # attributes of `self`, in order
    methods: dict[str, Any] = field(default_factory=dict)
    definitions: dict[str, ast.stmt] = field(default_factory=dict)  # of local functions
    reads_lengths: bool = False  # a size other than a last dimension's could change what it does


class Helper(NamedTuple):
    frame: Frame
    bound: bool  # its first parameter is `self`


class _Impure(Exception):
    pass


class Purity:
    """For the steps of one function, which is a method of `module` unless that is None."""

    def __init__(self, source: Source, module: nn.Module | None) -> None:
        self.source, self.frame = source, Frame(source.tree, source.function, module)

    def needs(self, nodes: list[Any], frame: Frame | None = None) -> Needs | None:
        """None unless the nodes are pure."""
        needs = Needs()
        try:
            for node in nodes:
                self._check(node, frame or self.frame, needs, ())
                needs.reads_lengths |= _reads_lengths(node)
        except _Impure:
            return None
        return needs

    def operation(self, call: ast.Call, frame: Frame) -> tuple[str, list[ast.expr]] | None:
        """The name of the tensor method or torch function that is called, and its operands."""
        value = self._global(call.func, frame, Needs())
        if value is not _MISSING:
            return (value.__name__, call.args) if guards.defined_by_torch(value) else None
        if isinstance(call.func, ast.Attribute) and not self._is_self(call.func.value, frame):
            return call.func.attr, [call.func.value, *call.args]
        return None

    def helper(self, node: ast.expr, frame: Frame, needs: Needs) -> Helper | None:
        """The model's own function that this names: a global, a method or a local one."""
        if isinstance(node, ast.Attribute) and self._is_self(node.value, frame):
            assert frame.module is not None
            cls = original_class(frame.module)
            method = inspect.getattr_static(cls, node.attr, None)
            bound = isinstance(method, FunctionType)
            if node.attr in vars(frame.module) or not (bound or type(method) is staticmethod):
                return None
            needs.methods[node.attr] = method
            needs.conditions += [patches.not_on_instance(node.attr)]
            needs.conditions += patches.same_method(cls, node.attr)
            return _helper(getattr(cls, node.attr), frame.module if bound else None)
        if isinstance(node, ast.Name) and frame.is_local(node.id):
            if _bound_in(frame.tree).count(node.id) > 1:
                return None
            local = self._local_function(node.id, frame, needs)
            return local or (self._imported(node.id, needs) if frame is self.frame else None)
        function: Any = transformers_models.unwrap_hub_kernel(self._global(node, frame, needs))
        needs.conditions += patches.same_code(function)
        return None if guards.defined_by_torch(function) else _helper(function, None)

    def _local_function(self, name: str, frame: Frame, needs: Needs) -> Helper | None:
        for node in dataflow.nodes_in(frame.tree)[1:]:
            if _is_plain_definition(node) and node.name == name:
                if frame is self.frame:
                    needs.definitions[name] = _without_annotations(node)
                return Helper(Frame(node, frame.function, None, frame), False)
        return None

    def _imported(self, name: str, needs: Needs) -> Helper | None:
        """A function that a `from ... import` inside the method names."""
        package = self.source.function.__globals__.get("__package__")
        for node in dataflow.nodes_in(self.source.tree):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name and (package or not node.level):
                    path = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), package
                    )
                    function = getattr(home := sys.modules.get(path), alias.name, None)
                    needs.conditions.append(same(attribute(home, alias.name), function))
                    needs.conditions += patches.same_code(function)
                    (needs.definitions[name],) = assign(name, function)
                    return _helper(function, None)
        return None

    @staticmethod
    def _is_self(node: ast.AST, frame: Frame) -> bool:
        return frame.module is not None and dataflow.name_of(node) == "self"

    def _global(self, node: ast.AST, frame: Frame, needs: Needs) -> Any:
        """The object behind a global name and its Python modules' attributes, or `_MISSING`."""
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path, node = [node.attr, *path], node.value
        name = dataflow.name_of(node)
        if name is None or frame.is_local(name) or dataflow.is_mangled(name):
            return _MISSING
        if frame.enclosing and frame.enclosing.is_local(name):
            return _MISSING
        if name not in frame.function.__globals__:
            return _MISSING if path else vars(builtins).get(name, _MISSING)
        value = frame.function.__globals__[name]
        for part in path:
            value = vars(value).get(part, _MISSING) if isinstance(value, ModuleType) else _MISSING
        found = expression("{}.__globals__[{}]", frame.function, name)
        if value is not _MISSING:
            test = "{} == {}" if isinstance(value, LITERALS) else "{} is {}"
            found = functools.reduce(attribute, path, found)
            needs.conditions.append(expression(test, found, value))
        return value

    def _check(self, node: Any, frame: Frame, needs: Needs, callers: tuple[Any, ...]) -> None:
        children: list[Any] = list(ast.iter_child_nodes(node))
        if _is_plain_definition(node) and frame is not self.frame:
            children = []  # its body is checked where it is called
        elif isinstance(node, ast.Call):
            children = [*self._check_callee(node, frame, needs, callers), *children[1:]]
        elif isinstance(node, ast.Name | ast.Attribute):
            children = self._check_lookup(node, frame, needs)
        elif not isinstance(node, _SYNTAX) or getattr(node, "arg", "") in (None, "out"):
            raise _Impure
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            scratch = () if frame is self.frame else _scratch_in(frame.tree)
            if dataflow.name_of(node.value) not in scratch:
                raise _Impure
        for child in children:
            self._check(child, frame, needs, callers)

    def _check_callee(
        self, call: ast.Call, frame: Frame, needs: Needs, callers: tuple[Any, ...]
    ) -> list[ast.expr]:
        """Returns the part of the callee that is still to be checked."""
        value = self._global(call.func, frame, needs)
        if _is_builtin(value) or value is torch.autocast:
            return []
        if operation := self.operation(call, frame):
            if operation[0] not in _OPERATIONS:
                raise _Impure
            return operation[1][:1] if value is _MISSING else []
        helper = self.helper(call.func, frame, needs)
        if helper is None or helper.frame.tree in callers:
            raise _Impure
        for statement in helper.frame.tree.body:
            self._check(statement, helper.frame, needs, (*callers, helper.frame.tree))
            needs.reads_lengths |= _reads_lengths(statement)
        return []

    def _check_lookup(self, node: Any, frame: Frame, needs: Needs) -> list[ast.expr]:
        value = self._global(node, frame, needs)
        if (
            value is torch.Tensor
            or isinstance(value, (*LITERALS, torch.dtype))
            or _is_builtin(value)
        ):
            return []
        if isinstance(node, ast.Name):
            if not frame.is_local(node.id) or self._is_self(node, frame):
                raise _Impure
            return []
        if isinstance(node.ctx, ast.Load) and self._is_self(node.value, frame):
            if not _is_setting(frame.module, node.attr):
                raise _Impure
            needs.settings[node.attr] = None
            needs.conditions.append(expression("{}({}, {})", hasattr, SELF, node.attr))
            return []
        if node.attr not in _ATTRIBUTES or not isinstance(node.ctx, ast.Load):
            raise _Impure
        return [node.value]


def _helper(function: Any, module: nn.Module | None) -> Helper | None:
    if not isinstance(function, FunctionType) or function.__closure__:
        return None
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    try:
        source = read(function)
    except CannotFuse:
        return None
    if not all(isinstance(value, (*LITERALS, torch.dtype)) for value in defaults):
        return None
    if module is not None and source.parameters[:1] != ["self"]:
        return None
    return Helper(Frame(source.tree, function, module), module is not None)


def _is_plain_definition(node: Any) -> bool:
    if not isinstance(node, ast.FunctionDef) or node.decorator_list:
        return False
    defaults = *node.args.defaults, *node.args.kw_defaults
    return all(value is None or isinstance(value, ast.Constant) for value in defaults)


def _is_builtin(value: Any) -> bool:
    name = getattr(value, "__name__", None)
    return name in _BUILTINS and value is getattr(builtins, name)


def _is_setting(module: Any, name: str) -> bool:
    """Whether the attribute is a plain number, a tensor or the like, and no property."""
    if inspect.isdatadescriptor(inspect.getattr_static(type(module), name, None)):
        return False
    value = getattr(module, name, _MISSING)
    return isinstance(value, (*LITERALS, tuple, list, torch.Tensor, torch.dtype))


@functools.cache
def _scratch_in(tree: ast.FunctionDef) -> set[str]:
    """The variables that only ever hold a new tensor, to which the function may so write."""
    names = set()
    for node in dataflow.nodes_in(tree):
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, maker))):
                if maker in ("empty_like", "zeros_like", "new_empty", "clone"):
                    names.add(name)
    return {name for name in names if _bound_in(tree).count(name) == 1}


@functools.cache
def _reads_lengths(statement: ast.AST) -> bool:
    """Whether it reads a leading size other than to keep it in a reshape, or may cut one short."""
    allowed: list[Any] = []
    for node in dataflow.nodes_in(statement):
        match node:
            case ast.Subscript(ast.Attribute(_, "shape") as read, index) if _is_last(index):
                allowed.append(read)
            case ast.Call(ast.Attribute(_, "size") as read, [index]) if _is_last(index):
                allowed.append(read)
            case ast.Call(ast.Attribute(_, "view" | "reshape"), [first, *_]):
                sizes = first.value if isinstance(first, ast.Starred) else first
                allowed += [sizes, getattr(sizes, "value", None), getattr(sizes, "slice", None)]
            case ast.Call(ast.Attribute(_, name) as read, [*_, dim], keywords) if (
                name in _ALONG_A_DIM
            ):
                dims = [each.value for each in keywords if each.arg in ("dim", "dims")] or [dim]
                allowed += [read] if _is_last(dims[0]) else []
            case ast.Subscript(_, ast.Tuple([ast.Constant(builtins.Ellipsis), last])):
                allowed.append(last)
        word = getattr(node, "attr", None) or dataflow.name_of(node)
        bounded = isinstance(node, ast.Slice) and (node.lower or node.upper)
        if (bounded or word in _READ_OR_CUT) and node not in allowed:
            return True
    return False


def _is_last(index: ast.expr) -> bool:
    return ast.unparse(index) == "-1"


@functools.cache
def _without_annotations(definition: ast.FunctionDef) -> ast.FunctionDef:
    """They would be evaluated, and may name the enclosing function's variables."""
    bare = copy.deepcopy(definition)
    bare.returns = None
    for node in ast.walk(bare.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return bare
