"""What `fuse` returns."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from fusedopt.fusion.analysis import syntax
from fusedopt.fusion.findings import LINEAR_LOSS, NORM, Miss, is_excluded
from fusedopt.fusion.planning import RewritePlan
from fusedopt.fusion.runtime.subclasses import PREFIX, original_class

Outcome = RewritePlan | str  # what was done to a module, or why nothing could be
NOTHING = "nothing to fuse"
_NORM_NAME = re.compile(r"^[A-Za-z].*Norm(?![a-z])|^Norm$")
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
        fused (dict[str, list[str]]): For each module that runs a kernel, the chains of layers that
            now run as one operator.
        left (dict[str, str]): For each other module, the reason why it was left as it was.
        missed (dict[str, list[Miss]]): The norms, rotary embeddings, elementwise runs and requested
            linear losses that stay on PyTorch's operators. Each has a ``what`` and a ``reason``.
        inside (dict[str, str]): For each module whose work is part of another's chain, that other.
            A norm is in ``fused`` too, since it also runs fused when it is called alone.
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
        outer = {name: found for name, found in self.fused.items() if name not in self.inside}
        more = f", and {len(self.inside)} more as parts of their chains" if self.inside else ""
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

    return ast.unparse(ast.fix_missing_locations(syntax.copied(tree, renamed))).replace(PREFIX, "_")


def make_report(
    modules: dict[str, nn.Module], outcomes: dict[str, Outcome], linear_loss: bool
) -> Report:
    report, names = Report(), {id(module): name for name, module in modules.items()}
    for name, outcome in outcomes.items():
        report.class_names[name] = type(modules[name]).__name__
        plan = RewritePlan() if isinstance(outcome, str) else outcome
        if plan.labels:
            report.fused[name] = plan.labels
        else:
            report.left[name] = outcome if isinstance(outcome, str) else NOTHING
        if plan.methods:
            report._trees[name] = [vars(f)["__fusedopt_tree__"] for f in plan.methods.values()]
        if plan.misses:
            report.missed[name] = list(plan.misses)
        report.inside |= {names[id(child)]: name for child in plan.absorbed if id(child) in names}
    for name, module in modules.items():
        if reason := _why_norm_is_missed(report, name, module):
            report.missed.setdefault(name, []).append(Miss(NORM, reason))
    if linear_loss and not _mentions_linear_loss(report):
        reason = report.left.get("", NOTHING)
        reason = "no head and loss were found together" if reason == NOTHING else reason
        report.missed.setdefault("", []).append(Miss(LINEAR_LOSS, reason))
    return report


def _mentions_linear_loss(report: Report) -> bool:
    labels = [label for found in report.fused.values() for label in found]
    missed = [miss.what for found in report.missed.values() for miss in found]
    return LINEAR_LOSS in missed or any("linear + " in x and "cross_entropy" in x for x in labels)


def _is_norm(module: nn.Module) -> bool:
    """By its name or a base's, unless it only wraps layers, as a `ConvNormAct` does."""
    named = any(_NORM_NAME.search(cls.__name__) for cls in type(module).__mro__)
    if not named or isinstance(module, nn.Sequential):
        return False
    return not any(_is_norm(child) or list(child.parameters()) for child in module.children())


def _why_norm_is_missed(report: Report, name: str, module: nn.Module) -> str | None:
    """For a norm of which no pattern has spoken."""
    if name in report.inside or is_excluded(module) or not _is_norm(module):
        return None
    told = [*report.fused.get(name, ()), *(miss.what for miss in report.missed.get(name, ()))]
    if any(NORM in text for text in told):
        return None
    if original_class(module).__module__.startswith("fusedopt."):  # it needs no fusing
        return None
    reason = report.left.get(name, NOTHING)
    return "no kernel computes what its code does" if reason == NOTHING else reason
