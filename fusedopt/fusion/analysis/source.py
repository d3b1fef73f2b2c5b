"""Reads a method's source, and compiles an edited copy with the same globals and closure."""

import ast
import bisect
import copy
import dis
import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from fusedopt.fusion.analysis.syntax import BOUND
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.runtime.subclasses import PREFIX
from fusedopt.integrations import transformers_models

_PADDING = "PUSH_NULL", "EXTENDED_ARG", "NOP"
_SEES_LOCALS = {"locals", "vars", "eval", "exec", "breakpoint"}


@dataclass(frozen=True, eq=False)
class Source:
    """A function and its syntax tree, which is shared and never changed."""

    function: FunctionType
    tree: ast.FunctionDef
    wrappers: tuple[FunctionType, ...] = ()  # its decorators' functions, the outermost first

    @property
    def transparent(self) -> bool:
        """Whether a caller's arguments and result are those of the body."""
        return all(map(transformers_models.is_transparent_decorator, self.wrappers))

    @property
    def parameters(self) -> list[str]:
        return [a.arg for a in (*self.tree.args.posonlyargs, *self.tree.args.args)]

    def is_local(self, name: str) -> bool:
        code = self.function.__code__
        own = name in code.co_varnames or name in code.co_cellvars or name in code.co_freevars
        return own or name.startswith(PREFIX)


def read(function: FunctionType) -> Source:
    """The source of a function, under any decorators that used `functools.wraps`."""
    return _read(function, function.__code__)


@functools.cache
def _read(function: Any, code: CodeType) -> Source:
    """`code` is part of the key, since IPython's autoreload swaps a function's code in place."""
    wrappers = []
    while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        if not any(_holds(cell, function.__wrapped__) for cell in function.__closure__ or ()):
            raise CannotFuse("its code is behind a decorator that cannot be reapplied")
        wrappers.append(function)
        function = function.__wrapped__
    if not isinstance(function, FunctionType):
        raise CannotFuse("its code is not a Python function")
    tree = _parse(function.__code__)
    if _instructions(_compile(function, tree, ())) != _instructions(function.__code__):
        raise CannotFuse("its source file differs from the code that is running")
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if inspect.isgeneratorfunction(function) or _SEES_LOCALS & names:
        raise CannotFuse("its code yields, or looks at its own local variables")
    return Source(function, tree, tuple(wrappers))


def from_tree(tree: ast.FunctionDef) -> Source:
    """A function written here, which refers to nothing but its arguments."""
    scope: dict[str, Any] = {"__name__": __name__}
    exec(compile(ast.fix_missing_locations(ast.Module([tree], [])), "<fusedopt>", "exec"), scope)
    return Source(scope[tree.name], tree)


def rebuild(source: Source, body: list[ast.stmt]) -> FunctionType:
    """The function with another body. It shares globals, closure, defaults and decorators."""
    original, tree = source.function, copy.copy(source.tree)
    tree.body = body
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    cells = {name: CellType(BOUND[name]) for name in sorted(names) if name in BOUND}
    code = _compile(original, tree, list(cells))
    cells |= dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
    function = _copy(original, code, [cells[name] for name in code.co_freevars])
    for wrapper in reversed(source.wrappers):
        inner = inspect.getattr_static(wrapper, "__wrapped__")
        closure = [CellType(function) if _holds(c, inner) else c for c in wrapper.__closure__ or ()]
        function = _copy(wrapper, wrapper.__code__, closure)
    return function


def _holds(cell: CellType, value: Any) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _copy(like: FunctionType, code: CodeType, closure: Sequence[CellType]) -> FunctionType:
    function = FunctionType(code, like.__globals__, None, like.__defaults__, tuple(closure))
    for name in ("__kwdefaults__", "__dict__", *functools.WRAPPER_ASSIGNMENTS):
        setattr(function, name, getattr(like, name))  # a decorator may read these on each call
    return function


def _parse(code: CodeType) -> ast.FunctionDef:
    try:
        lines, first = inspect.getsourcelines(code)
        # Dedenting would change strings that span lines.
        indented = lines[0][0].isspace()
        tree: Any = ast.parse("if 1:\n" * indented + "".join(lines)).body[0]
    except (OSError, SyntaxError, IndexError) as error:
        raise CannotFuse("its source is not available") from error
    tree = tree.body[0] if indented else tree
    if not isinstance(tree, ast.FunctionDef):
        raise CannotFuse("its code is not a plain `def`")
    tree.decorator_list = []
    return ast.increment_lineno(tree, first - 1 - indented)


def _compile(like: FunctionType, tree: ast.FunctionDef, constants: Sequence[str]) -> CodeType:
    """Compile, without running anything, inside a class that mangles private names alike."""
    *outer, _ = like.__code__.co_qualname.split(".")
    owner = outer[-1] if outer and outer[-1].isidentifier() else "_"
    free = ", ".join([*like.__code__.co_freevars, *constants])
    module: Any = ast.parse(f"def {PREFIX}scope({free}):\n class {PREFIX}: pass")
    holder = module.body[0].body[0]
    holder.name, holder.body = owner, [tree]
    # The class's own name must stay a global, as it is in `super(Block, self)`.
    if owner not in like.__code__.co_freevars:
        module.body[0].body.insert(0, ast.Global([owner]))
    # Python compiles a call through an imported name in another way.
    used = [name for name in like.__code__.co_names if name != owner]
    imported = [name for name in used if inspect.ismodule(like.__globals__.get(name))]
    module.body += [ast.Import([ast.alias(name)]) for name in imported]
    ast.fix_missing_locations(module)
    code = compile(module, like.__code__.co_filename, "exec", dont_inherit=True)
    for name in (f"{PREFIX}scope", owner, tree.name):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _instructions(code: CodeType) -> list[Any]:
    """The bytecode, less the details that depend on where it was compiled."""
    kept = [i for i in dis.get_instructions(code) if i.opname not in _PADDING]
    offsets, found = [instruction.offset for instruction in kept], []
    for instruction in kept:
        value = instruction.argval
        if instruction.opcode in dis.hasconst:  # `dis` hides the names of keyword arguments
            value = code.co_consts[instruction.arg or 0]
        if isinstance(value, CodeType):
            value = _instructions(value)
        elif instruction.opcode in dis.hasjrel:  # a jump's target, as an index into `kept`
            value = bisect.bisect_left(offsets, value)
        found.append((instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR"), type(value), value))
    return found
