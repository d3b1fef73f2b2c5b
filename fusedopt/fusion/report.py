"""What `fuse` returns."""

import ast
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from fusedopt.fusion.analysis import syntax
from fusedopt.fusion.deferral.source.expressions import TAPE
from fusedopt.fusion.findings import Miss
from fusedopt.fusion.runtime.subclasses import PREFIX

NOT_THE_MODEL = (
    "fusedopt.fuse(model) changes the model in place and returns a report. "
    "Write `fusedopt.fuse(model)`, not `model = fusedopt.fuse(model)`, and go on using `model`."
)


@dataclass
class Report:
    """What :func:`~fusedopt.fuse` did to each module. Print it for a summary.

    Each key is a module's name in ``model.named_modules()``, so the model's own is ``""``. A report
    is not the model: calling it, or asking it for ``parameters()`` or the like, raises an error.

    Attributes:
        fused (dict[str, list[str]]): For each module that runs a kernel, its runs of layers,
            each of which is now one operator.
        left (dict[str, str]): For each other module, the reason why it was left as it was.
        missed (dict[str, list[Miss]]): The norms, rotary embeddings, elementwise runs and requested
            linear losses that stay on PyTorch's operators. Each has a ``what`` and a ``reason``.
        inside (dict[str, str]): For each module whose work is part of another's run, that other.
            It is in ``fused`` too if it runs a kernel when it is called alone.
        class_names (dict[str, str]): For each module, the name of its class.

    Example:
        >>> import fusedopt
        >>> from torch import nn
        >>> report = fusedopt.fuse(nn.Sequential(nn.BatchNorm1d(8), nn.ReLU()))
        >>> report.fused[""]
        ['batch_norm + relu']
        >>> fusedopt.fuse(nn.SyncBatchNorm(8)).missed[""][0].what
        'norm'
    """

    fused: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    class_names: dict[str, str] = field(default_factory=dict)
    missed: dict[str, list[Miss]] = field(default_factory=dict)
    inside: dict[str, str] = field(default_factory=dict)
    # The runs, by class, that are always the start or the end of a longer one in a parent.
    _lengthened: set[tuple[str, str]] = field(default_factory=set)
    _trees: dict[str, list[ast.FunctionDef]] = field(default_factory=dict, compare=False)

    def source(self, name: str) -> str:
        """The rewritten methods of one module, as Python source to read.

        Args:
            name: The module's name in ``model.named_modules()``.

        Raises:
            KeyError: If the model has no such module, or none of its methods was rewritten.
        """
        if name not in self._trees:
            reason = self.left.get(name, "the model has no module of that name")
            raise KeyError(f"no method of {name!r} was rewritten: {reason}")
        return "\n\n\n".join(map(_readable, self._trees[name]))

    def __str__(self) -> str:
        outer = {
            name: [run for run in runs if (self.class_names[name], run) not in self._lengthened]
            for name, runs in self.fused.items()
            if name not in self.inside
        }
        more = f", and {len(self.inside)} more as parts of their runs" if self.inside else ""
        lines = [f"Fused {len(outer)} of {len(self.class_names)} modules{more}"]
        lines += counted(outer, self.class_names)
        if self.missed:
            texts = {n: [f"{m.what} ({m.reason})" for m in own] for n, own in self.missed.items()}
            lines += ["Missed", *counted(texts, self.class_names)]
        told = self.inside.keys() | self.missed.keys()
        left = {name: reason for name, reason in self.left.items() if name not in told}
        for reason in dict.fromkeys(left.values()):
            kinds = Counter(self.class_names[n] for n, why in left.items() if why == reason)
            lines.append(f"Left as they were ({reason})")
            lines.append("  " + ", ".join(f"{count} x {cls}" for cls, count in kinds.items()))
        return "\n".join(lines)

    __repr__ = __str__

    if not TYPE_CHECKING:  # or type checkers would accept any call and any attribute

        def __iter__(self) -> NoReturn:
            raise TypeError(f"A report has no parameters to iterate over. {NOT_THE_MODEL}")

        def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise TypeError(f"A report cannot be called. {NOT_THE_MODEL}")

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"A report has no attribute {name!r}. {NOT_THE_MODEL}")


def counted(entries: Mapping[str, Iterable[str]], class_names: Mapping[str, str]) -> list[str]:
    """A line for each entry of each class, with how often the modules of that class have it."""
    counts = Counter((class_names[name], text) for name, own in entries.items() for text in own)
    return [f"  {count:>4} x {cls}: {text}" for (cls, text), count in counts.items()]


def _readable(tree: ast.FunctionDef) -> str:
    def renamed(node: ast.Name) -> ast.expr | None:
        if node.id not in syntax.BOUND:
            return None
        value = syntax.BOUND[node.id]
        plain = isinstance(value, syntax.LITERALS) or type(value).__module__ == "torch"
        shown = repr(value) if plain else f"<{type(value).__name__}>"
        return ast.Name(getattr(value, "__name__", shown), node.ctx)

    tree = _PlainLookups().visit(syntax.copied(tree, renamed))
    return ast.unparse(ast.fix_missing_locations(tree)).replace(PREFIX, "_")


class _PlainLookups(ast.NodeTransformer):
    """Shows an attribute as the model's source does, and not as a call of the tape."""

    def visit_Call(self, node: ast.Call) -> Any:
        match self.generic_visit(node):
            case ast.Call(ast.Attribute(ast.Name(tape), method), [_, owner, ast.Constant(name)]):
                if tape == TAPE and method == "attribute":
                    return ast.Attribute(owner, str(name), ast.Load())
                if tape == TAPE and method == "receiver":
                    return owner
        return node
