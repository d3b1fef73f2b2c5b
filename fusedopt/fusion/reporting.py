"""Makes the report from each module's plan, and adds the misses of which no pattern has spoken."""

import ast
import re
from typing import Any

from torch import nn

from fusedopt.fusion.analysis import dataflow
from fusedopt.fusion.analysis.scope import Scope
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.findings import LINEAR_LOSS, NORM, Miss, RunLabel, is_excluded
from fusedopt.fusion.planning import RewritePlan
from fusedopt.fusion.report import Report
from fusedopt.fusion.runtime.subclasses import original_class

Outcome = RewritePlan | str  # what was done to a module, or why nothing could be
NOTHING = "nothing to fuse"
_NORM_NAME = re.compile(r"^[A-Za-z].*Norm(?![a-z])|^Norm$")


def make_report(
    modules: dict[str, nn.Module], outcomes: dict[str, Outcome], linear_loss: bool
) -> Report:
    report, names = Report(), {id(module): name for name, module in modules.items()}
    for name, outcome in outcomes.items():
        report.class_names[name] = type(modules[name]).__name__
        plan = RewritePlan() if isinstance(outcome, str) else outcome
        if plan.labels and _is_only_a_setting(modules, name):
            report.left[name] = "its parent only reads its probability"
        elif plan.labels:
            report.fused[name] = list(map(str.__str__, plan.labels))
        else:
            report.left[name] = outcome if isinstance(outcome, str) else NOTHING
        if plan.methods:
            report._trees[name] = [vars(f)["__fusedopt_tree__"] for f in plan.methods.values()]
        if plan.misses:
            report.missed[name] = list(plan.misses)
        report.inside |= {names[id(child)]: name for child in plan.absorbed if id(child) in names}
    _find_lengthened_runs(report, {name: outcomes[name] for name in report.fused})
    for name, module in modules.items():
        if reason := _why_norm_is_missed(report, name, module):
            report.missed.setdefault(name, []).append(Miss(NORM, reason))
    if linear_loss and not _mentions_linear_loss(report):
        reason = report.left.get("", NOTHING)
        reason = "no head and loss were found together" if reason == NOTHING else reason
        report.missed.setdefault("", []).append(Miss(LINEAR_LOSS, reason))
    return report


def _ancestors(name: str) -> list[str]:
    """The innermost first."""
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _find_lengthened_runs(report: Report, plans: dict[str, Any]) -> None:
    """A parent lists a child's run again if it makes it longer, and the summary shows it once."""
    always: dict[tuple[str, str], bool] = {}
    parents = {}
    for name, plan in plans.items():
        longer = [(up, run) for up in _ancestors(name) if up in plans for run in plans[up].labels]
        for run in plan.labels:
            parent = next((up for up, other in longer if _is_part(run, other)), None)
            kind = report.class_names[name], str.__str__(run)
            always[kind] = always.get(kind, True) and parent is not None
            parents[name] = parent or ""
    report._lengthened = {kind for kind, holds in always.items() if holds}
    for name, runs in report.fused.items():
        if all((report.class_names[name], run) in report._lengthened for run in runs):
            report.inside.setdefault(name, parents[name])


def _is_part(run: str, other: str) -> bool:
    known = isinstance(run, RunLabel) and isinstance(other, RunLabel)
    return known and run.operations <= other.operations  # type: ignore[attr-defined]


def _is_only_a_setting(modules: dict[str, nn.Module], name: str) -> bool:
    """Whether this is a dropout that only keeps `p` for an attention function."""
    if not (name and isinstance(modules[name], nn.Dropout)):
        return False
    parent, _, own = name.rpartition(".")
    try:
        steps = Scope(modules[parent]).body.steps
    except (CannotFuse, KeyError):
        return False
    lookups = [n for step in steps for n in dataflow.nodes_in(step) if isinstance(n, ast.Attribute)]
    reads = sum(n.attr == "p" and getattr(n.value, "attr", None) == own for n in lookups)
    return 0 < reads == sum(node.attr == own for node in lookups)


def _mentions_linear_loss(report: Report) -> bool:
    labels = [label for found in report.fused.values() for label in found]
    missed = [miss.what for found in report.missed.values() for miss in found]
    return LINEAR_LOSS in missed or any("linear + " in x and "cross_entropy" in x for x in labels)


def is_norm(module: nn.Module) -> bool:
    """By its name or a base's, unless it only wraps layers, as a `ConvNormAct` does."""
    named = any(_NORM_NAME.search(cls.__name__) for cls in type(module).__mro__)
    if not named or isinstance(module, nn.Sequential):
        return False
    return not any(is_norm(child) or list(child.parameters()) for child in module.children())


def _why_norm_is_missed(report: Report, name: str, module: nn.Module) -> str | None:
    """For a norm of which no pattern has spoken."""
    if name in report.inside or is_excluded(module) or not is_norm(module):
        return None
    told = [*report.fused.get(name, ()), *(miss.what for miss in report.missed.get(name, ()))]
    if any(NORM in text for text in told):
        return None
    if original_class(module).__module__.startswith("fusedopt."):  # it needs no fusing
        return None
    reason = report.left.get(name, NOTHING)
    return "no kernel computes what its code does" if reason == NOTHING else reason
