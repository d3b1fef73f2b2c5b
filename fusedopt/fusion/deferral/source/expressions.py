"""Rewrites an expression so that its calls and operators go through the tape.

Each of the tape's methods first takes `live`: the variables that are read after it, and then a
tuple with the usage of each. The tape computes only those. Liveness runs backwards, so each method
here takes what is live after a node, and returns the new node with what is live before it.
"""

import ast
import copy
import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from fusedopt.fusion.analysis import dataflow, syntax
from fusedopt.fusion.analysis.source import Source
from fusedopt.fusion.deferral import operations
from fusedopt.fusion.deferral.source import liveness
from fusedopt.fusion.deferral.source.liveness import (
    EXPOSED,
    PRIVATE,
    WRITTEN,
    Live,
    Usage,
    Use,
    joined,
    without,
    writes_of,
)
from fusedopt.fusion.runtime import deferred, guards
from fusedopt.fusion.runtime.subclasses import PREFIX
from fusedopt.runtime.compat import torch_modules

TAPE = f"{PREFIX}tape"  # the rewritten function's extra keyword argument
OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow",
    ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.MatMult: "matmul", ast.BitAnd: "and",
    ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift",
}  # fmt: skip
# A deferred norm has yet to update these, so reading one may need it to run.
_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}
# Their parts are evaluated in order, and each must be a real value.
_CONTAINERS = ast.List, ast.Set, ast.JoinedStr, ast.FormattedValue, ast.Slice, ast.UnaryOp
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp
# These give a built-in value, or one that was made after all that is pending had been computed.
_BUILT_IN = *_CONTAINERS, *_COMPREHENSIONS, ast.Constant, ast.Compare, ast.Dict, ast.Tuple
# Called by the tape, these would give its globals, or name its line as theirs.
_SEE_THEIR_CALLER = {"globals", "warn", "warning", "warning_once", "info", "debug", "set_trace"}
_GUARD_MODULES = guards.__name__, torch_modules.__name__
Rewritten = tuple[Any, Live]


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def bound(function: Any) -> ast.Name:
    return load(syntax.node_for(function).id)


def plain_call(function: Any, *arguments: Any) -> ast.Call:
    return ast.Call(bound(function), list(arguments), [])


def shadow_of(name: str) -> str:
    """A copy of a variable that may be unbound. It is None until then, so it is safe to read."""
    return f"{PREFIX}s_{name}"


class _Receiver(ast.expr):
    """The `owner.name` of a method's call, where the owner may be a stand-in."""

    _fields = "value", "attr"
    value: ast.expr
    attr: str


class Expressions:
    def __init__(
        self, source: Source, holders: set[str], only_reads: Callable[[Any], bool]
    ) -> None:
        """`only_reads` tells the functions and method names that keep no reference to a tensor."""
        self.source, self.holders, self.only_reads = source, holders, only_reads
        self._parameters = {a.arg for a in ast.walk(source.tree.args) if isinstance(a, ast.arg)}
        self.shadowed: set[str] = set()
        self.temporaries: list[str] = []  # those of the current statement
        self.in_guard = False  # another pattern's guard runs none of the model's code

    def tape(self, method: str, live: Live, *arguments: Any) -> ast.Call:
        names = sorted(live)
        values = [load(shadow_of(name) if name in self.shadowed else name) for name in names]
        usages: Any = tuple(liveness.summary(live[name]) for name in names)
        names_children = any(type(each) is tuple and each for each in usages)
        values += [load("self")] * names_children
        function = ast.Attribute(load(TAPE), method, ast.Load())
        return ast.Call(
            function, [ast.Tuple([*values, ast.Constant(usages)], ast.Load()), *arguments], []
        )

    def may_defer(self, node: ast.AST) -> bool:
        """Whether the expression may give a stand-in."""
        match node:
            case ast.Name(name):
                return name in self.holders
            case ast.Call(function):
                return not self._is_native(function)
            case _Receiver():
                return True
            case ast.BinOp(left, _, right):
                return not (isinstance(left, ast.Constant) and isinstance(right, ast.Constant))
            case ast.UnaryOp(ast.USub(), operand):
                return not isinstance(operand, ast.Constant)
            case ast.Subscript(value) | ast.Starred(value) | ast.BoolOp(_, [*_, value]):
                return self.may_defer(value)
            case ast.IfExp(_, first, second):
                return self.may_defer(first) or self.may_defer(second)
            case ast.Tuple(elements):
                return any(map(self.may_defer, elements))
        return False

    def narrow(self, body: Sequence[ast.stmt]) -> None:
        """Drop from `holders` the variables that only ever get real values, such as shapes."""
        nodes = [node for line in body for node in ast.walk(line)]
        assigned: Any = [n for n in nodes if isinstance(n, ast.Assign | ast.AnnAssign) and n.value]
        candidates = set(self.holders)
        updated = {dataflow.name_of(n.target) for n in nodes if isinstance(n, ast.AugAssign)}
        self.holders, before = candidates & (self._parameters | updated), None
        while before != self.holders:
            before = set(self.holders)
            for node in assigned:
                if self.may_defer(node.value):
                    self.holders |= candidates & set(liveness.names_in(node, ast.Store))

    def rewrite(self, node: Any, live: Live, usage: Usage = EXPOSED) -> Rewritten:
        """`usage` is what the enclosing code does with the value."""
        new, live = self._rewrite(node, live, usage)
        return (new if new is node else ast.copy_location(new, node)), live

    def _rewrite(self, node: Any, live: Live, usage: Usage) -> Rewritten:
        match node:
            case ast.Constant() | ast.BinOp() if not self.may_defer(node):
                return node, live
            case ast.Name(name):
                return node, joined(live, {name: usage}) if name in self.holders else live
            case ast.Call(function) if not _must_stay_in_place(function):
                return self._call(node, live, usage)
            case ast.BinOp(left, op, right):
                return self.operation(f"__{OPERATORS[type(op)]}__", left, right, live)
            case ast.UnaryOp(ast.USub(), operand) if self.may_defer(node):
                operand, before = self.rewrite(operand, live, PRIVATE)
                return self.tape("call", live, bound(operator.neg), operand), before
            case _Receiver(value=owner, attr=name):
                new, before = self.rewrite(owner, live, usage)
                return self.tape("receiver", live, new, ast.Constant(name)), before
            case ast.Attribute(owner, name) if not dataflow.is_mangled(name):
                usage = PRIVATE if name in deferred.METADATA else EXPOSED | writes_of(usage)
                new, before = self.rewrite(owner, live, usage)
                if self._is_read_natively(node):
                    return ast.Attribute(new, name, ast.Load()), before
                return self.tape("attribute", live, new, ast.Constant(name)), before
            case ast.Subscript(owner, index):
                return self._subscript(owner, index, live, usage)
            case ast.Starred(value):
                value, before = self.rewrite(value, live)
                return ast.Starred(self.tape("items", live, value), ast.Load()), before
            case ast.Tuple(elements):
                new, before = self.operands(elements, live, [EXPOSED] * len(elements))
                packed = self.may_defer(node)
                return plain_call(deferred.pack, *new) if packed else ast.Tuple(
                    new, node.ctx
                ), before
            case ast.IfExp(test, first, second):
                (first, one), (second, other) = (
                    self.rewrite(each, live, usage) for each in (first, second)
                )
                test, before = self.forced(test, joined(one, other))
                return ast.IfExp(test, first, second), before
            case ast.BoolOp(op, [*tests, last]):
                last, live = self.rewrite(last, live, usage)
                tests, live = self.all_forced(tests, live)
                return ast.BoolOp(op, [*tests, last]), live
            case ast.Compare(left, [ast.Is() | ast.IsNot()] as ops, [ast.Constant()] as right):
                left, before = self.rewrite(left, live, PRIVATE)
                return ast.Compare(left, ops, right), before
            case ast.Compare(left, ops, others):
                by_identity = all(isinstance(op, ast.Is | ast.IsNot) for op in ops)
                method = None if by_identity else "inspected"
                (left, *others), before = self.all_forced([left, *others], live, method)
                return ast.Compare(left, ops, others), before
            case ast.Dict(keys, values):
                parts: Any = [part for pair in zip(keys, values, strict=True) for part in pair]
                parts, before = self.all_forced(parts, live)
                return ast.Dict(parts[::2], parts[1::2]), before
        if isinstance(node, _CONTAINERS):
            return self._container(node, live)
        before = joined(live, self.reads(node))
        if isinstance(node, _COMPREHENSIONS) and (harmless := self._comprehension(node, before)):
            return harmless, before
        return ast.BoolOp(ast.Or(), [self.tape("compute", before), self.unwrapped(node)]), before

    def forced(self, node: Any, live: Live, method: str | None = "value") -> Rewritten:
        """The expression, made to give a real value.

        `method` is the tape's that prepares it for an operator, or None if no operator gets it.
        """
        if node is None:
            return None, live
        if isinstance(node, ast.Starred):
            value, before = self.rewrite(node.value, live)
            return ast.Starred(self.tape("iterator", live, value), ast.Load()), before
        new, before = self.rewrite(node, live)
        is_tensor = self.may_defer(node) or getattr(node, "attr", None) in _STATISTICS
        if is_tensor or (method and self._may_have_operators(node, method == "inspected")):
            new = ast.copy_location(self.tape(method or "value", live, new), node)
        return new, before

    def all_forced(
        self, nodes: Sequence[Any], live: Live, method: str | None = "value"
    ) -> tuple[list[Any], Live]:
        results = []
        for node in reversed(nodes):
            new, live = self.forced(node, live, method)
            results.append(new)
        return results[::-1], live

    def operands(
        self, nodes: Sequence[Any], live: Live, usages: Sequence[Usage]
    ) -> tuple[list[Any], Live]:
        """Expressions that are evaluated in turn. Each result is live while the later ones run."""
        names: list[str | None] = []
        for at, node in enumerate(nodes):
            name = None
            if self.may_defer(node) and not all(map(self._is_inert, nodes[at + 1 :])):
                name = dataflow.name_of(node.value if isinstance(node, ast.Starred) else node)
                name = name or self._temporary()
            names.append(name)
        results = []
        for at in reversed(range(len(nodes))):
            waiting = [{n: usage} for n, usage in zip(names[:at], usages, strict=False) if n]
            new, live = self.rewrite(nodes[at], joined(live, *waiting), usages[at])
            live = without(live, [n for n in names if n and n not in self.holders])
            if (name := names[at]) and name not in self.holders:
                starred = isinstance(new, ast.Starred)
                new = ast.NamedExpr(ast.Name(name, ast.Store()), new.value if starred else new)
                new = ast.Starred(new, ast.Load()) if starred else new
            results.append(new)
        return results[::-1], live

    def operation(self, name: str, left: Any, right: Any, live: Live) -> Rewritten:
        writes = name.startswith("__i")  # such as `__iadd__`
        new, before = self.operands([left, right], live, [WRITTEN if writes else PRIVATE, PRIVATE])
        return self.tape("binary", live, bound(getattr(operator, name)), *new), before

    def reads(self, node: ast.AST) -> Live:
        """What is live before code that is not rewritten, on account of that code."""
        updated = [n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign)]
        names = [*liveness.names_in(node, ast.Load), *map(dataflow.name_of, updated)]
        usages = dict.fromkeys(names, EXPOSED) | dict.fromkeys(liveness.written_in(node), WRITTEN)
        return {name: usage for name, usage in usages.items() if name in self.holders}

    def unwrapped(self, node: Any) -> Any:
        """A copy of code that is not rewritten, which reads tensors and not their stand-ins."""
        return _Unwrapper(self.holders).visit(copy.deepcopy(node))

    def _is_read_natively(self, node: ast.Attribute) -> bool:
        """Whether the tape need not see an attribute. C++ finds a module's members more quickly."""
        if self.may_defer(node.value):
            return False
        if self.in_guard:
            return dataflow.name_of(node.value) != "self" or node.attr.startswith("_")
        return self._global(node) is not None

    def _may_have_operators(self, node: ast.expr, in_items: bool) -> bool:
        """Whether an operator on a value that is no stand-in might run the model's code."""
        if self.in_guard or liveness.is_flag(dataflow.name_of(node)):
            return False
        if in_items and isinstance(node, ast.Tuple | ast.List | ast.Set):
            return not all(isinstance(each, ast.Constant) for each in node.elts)
        if isinstance(node, ast.BoolOp):
            return self._may_have_operators(node.values[-1], in_items)
        return not isinstance(node, _BUILT_IN) and (in_items or not self._is_own_keywords(node))

    def _is_own_keywords(self, node: ast.expr) -> bool:
        """Whether this is the dictionary that Python has made for the function's `**kwargs`."""
        keywords, name = self.source.tree.args.kwarg, dataflow.name_of(node)
        stored = liveness.names_in(self.source.tree, ast.Store)
        return keywords is not None and name == keywords.arg and name not in stored

    def _is_inert(self, node: ast.AST) -> bool:
        """Whether evaluating the expression cannot compute what is pending."""
        if isinstance(node, ast.Attribute):
            return self._global(node) is not None
        return isinstance(node, ast.Name | ast.Constant)

    def _is_native(self, function: ast.expr) -> bool:
        """Whether a call stays as it is: `super()`, or part of another pattern's guard."""
        match function:
            case ast.Name("super"):
                return True
            case ast.Name(name) if name in syntax.BOUND:
                value = syntax.BOUND[name]
                guard = getattr(value, "__module__", None) in _GUARD_MODULES
                return guard or value is type or value in guards.TAKE_DEFERRED
            case ast.Attribute(ast.Attribute(_, torch_modules.CHILDREN), "get"):
                return True
        return False

    def _call(self, node: ast.Call, live: Live, usage: Usage) -> Rewritten:
        function: Any = node.func
        count = len(node.args)
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        if self._is_native(function):
            if syntax.BOUND.get(dataflow.name_of(function) or "") in guards.TAKE_DEFERRED:
                given, before = self.operands(given, live, [PRIVATE] * len(given))
            else:
                given, before = self.all_forced(given, live, None)
                before = joined(before, self.reads(function))
                function = self.unwrapped(function)
            new = ast.Call(function, given[:count], [])
        else:
            method = isinstance(function, ast.Attribute) and self.may_defer(function.value)
            usages = self._usages(node, function.attr if method else self._global(function))
            if method:  # `store.add(x)` and `block.norm(x)` are no methods of a tensor
                usages[1:] = [EXPOSED] * len(given)
            first = function.value if method else function
            if method and function.attr in operations.VIEWS:
                usages[0] |= writes_of(usage)
            written = liveness.written_by(node)
            pairs = zip([first, *given], usages, strict=True)
            usages = [WRITTEN if each in written else usual for each, usual in pairs]
            for at, keyword in enumerate(node.keywords, count):
                if keyword.arg is None and not self._is_own_keywords(keyword.value):
                    given[at] = ast.copy_location(ast.Dict([None], [keyword.value]), keyword.value)
            if method:
                parts: Any = {"value": first, "attr": function.attr}
                first = ast.copy_location(_Receiver(**parts), function)
            (first, *given), before = self.operands([first, *given], live, usages)
            head = [first, ast.Constant(function.attr)] if method else [first]
            new = self.tape("method" if method else "call", live, *head, *given[:count])
        named = zip(node.keywords, given[count:], strict=True)
        new.keywords = [ast.keyword(keyword.arg, value) for keyword, value in named]
        return new, before

    def _usages(self, node: ast.Call, called: Any) -> list[Usage]:
        """What a call does with the object that it is called on, and with each argument."""
        places = [*range(len(node.args)), *(keyword.arg for keyword in node.keywords)]
        if called is not None and self.only_reads(called):
            return [PRIVATE] * (1 + len(places))
        match node.func:
            case ast.Attribute(ast.Name("self"), child) if (
                self.source.parameters[:1] == ["self"]
                and not any(isinstance(argument, ast.Starred) for argument in node.args)
                and "self" not in liveness.names_in(self.source.tree, ast.Store)
            ):
                passed = [Use() if at is None else Use(child, at) for at in places]
                return [EXPOSED, *(frozenset({use}) for use in passed)]
        return [EXPOSED] * (1 + len(places))

    def _global(self, node: ast.expr) -> Any:
        """What a global name, or one inside a Python module, means now."""
        if isinstance(node, ast.Attribute):
            owner = self._global(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        name = dataflow.name_of(node)
        if name is None or name in syntax.BOUND or self.source.is_local(name):
            return syntax.BOUND.get(name or "")
        return self.source.function.__globals__.get(name)

    def _subscript(self, owner: Any, index: Any, live: Live, usage: Usage) -> Rewritten:
        def with_slices(part: Any) -> Any:
            if not isinstance(part, ast.Slice):
                return part
            bounds = [each or ast.Constant(None) for each in (part.lower, part.upper, part.step)]
            return plain_call(slice, *bounds)

        parts = index.elts if isinstance(index, ast.Tuple) else [index]
        deferring, name = self.may_defer(owner), dataflow.name_of(owner)
        temporary = self._temporary() if deferring and not name and liveness.names_in(index) else ""
        usage = EXPOSED | writes_of(usage)
        waiting = {name or temporary: usage} if deferring and (name or temporary) else {}
        parts, before = self.all_forced(parts, joined(live, waiting))
        parts = [*map(with_slices, parts)] if deferring else parts
        index = ast.Tuple(parts, ast.Load()) if isinstance(index, ast.Tuple) else parts[0]
        if not deferring:
            new, before = self.forced(owner, before)
            return ast.Subscript(new, index, ast.Load()), before
        new, before = self.rewrite(owner, without(before, [temporary]), usage)
        new = ast.NamedExpr(ast.Name(temporary, ast.Store()), new) if temporary else new
        return self.tape("item", live, new, index), before

    def _temporary(self) -> str:
        """A name for an operand that waits on Python's stack, where the tape cannot see it."""
        self.temporaries.append(f"{PREFIX}w{len(self.temporaries)}")
        return self.temporaries[-1]

    def _container(self, node: Any, live: Live) -> Rewritten:
        new = copy.copy(node)
        for field, value in reversed(list(ast.iter_fields(node))):
            if isinstance(value, list):
                value, live = self.all_forced(value, live)
            elif isinstance(value, ast.expr):
                method = "inspected" if isinstance(node, ast.FormattedValue) else "value"
                value, live = self.forced(value, live, method)
            setattr(new, field, value)
        return new, live

    def _comprehension(self, node: Any, live: Live) -> ast.expr | None:
        """A comprehension that only filters a container, and so need not stop the recording."""
        items = node.generators[0].iter
        is_method = isinstance(items, ast.Call) and not (items.args or items.keywords)
        owner = getattr(items.func, "value", None) if is_method else items
        inner = copy.deepcopy(node)
        inner.generators[0].iter = owner
        if len(node.generators) > 1 or not isinstance(owner, ast.Name):
            return None
        if any(isinstance(n, ast.Call | ast.BinOp | ast.Attribute) for n in ast.walk(inner)):
            return None
        targets = liveness.names_in(node, ast.Store)
        read = sorted(set(liveness.names_in(inner, ast.Load)).difference(targets) | {owner.id})
        if not all(self._is_bound(name, node) for name in read):
            return None
        new = self.unwrapped(node)
        new.generators[0].iter = self.tape("iterator", live, self.rewrite(items, live)[0])
        values: Any = [load(shadow_of(name) if name in self.shadowed else name) for name in read]
        release = self.tape("inspected", live, plain_call(deferred.pack, *values))
        return ast.BoolOp(ast.And(), [release, new])

    def _is_bound(self, name: str, reader: ast.expr) -> bool:
        """Whether the variable, or its shadow, is sure to have a value as this expression runs."""
        if not self.source.is_local(name):
            return name in self.source.function.__globals__
        if name in self.holders:
            return True
        body = self.source.tree.body
        earlier = [line for line in body if (line.end_lineno or 0) < reader.lineno]
        targets = [each for line in earlier if type(line) is ast.Assign for each in line.targets]
        is_set = name in self._parameters or name in map(dataflow.name_of, targets)
        return is_set and name not in liveness.deleted(body)


def _must_stay_in_place(function: ast.expr) -> bool:
    name = getattr(function, "attr", None) or dataflow.name_of(function) or ""
    return name in _SEE_THEIR_CALLER or dataflow.is_mangled(name)


class _Unwrapper(ast.NodeTransformer):
    def __init__(self, holders: set[str]) -> None:
        self.holders = holders

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.holders and isinstance(node.ctx, ast.Load):
            return ast.copy_location(plain_call(deferred.real, node), node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if (name := dataflow.name_of(node.target)) not in self.holders:
            return node
        value = plain_call(deferred.real, load(str(name)))
        return [ast.copy_location(ast.Assign([node.target], value), node), node]
