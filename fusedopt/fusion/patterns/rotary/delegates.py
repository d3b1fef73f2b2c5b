"""Rotations in an object to which a module hands its work, as attention does to a processor.

Such an object has no fused class. The tape follows its `__call__`, and runs the copy edited here.
"""

import ast
import functools
from types import FunctionType

from torch import nn

from fusedopt.fusion.analysis import dataflow
from fusedopt.fusion.analysis.rewriting import Edits
from fusedopt.fusion.analysis.scope import Scope
from fusedopt.fusion.analysis.source import Source, read
from fusedopt.fusion.deferral import following
from fusedopt.fusion.errors import CannotFuse
from fusedopt.fusion.patterns.rotary.edits import fuse_rotations


@functools.cache
def _edits_of(source: Source) -> Edits | None:
    if source.tree.name != "__call__":
        return None
    edits, body = Edits(source), dataflow.Region(source, source.tree.body, lambda test: None)
    for region in body.with_inner_regions():
        fuse_rotations(None, region, edits)
    return edits


following.EDITORS.append(_edits_of)


def describe_delegates(scope: Scope, edits: Edits) -> None:
    """Tell the report of the rotations in the objects that this method calls."""
    for node in dataflow.nodes_in(scope.source.tree):
        found = scope.member(node.func) if isinstance(node, ast.Call) else None
        if found is None or isinstance(found.value, nn.Module):
            continue
        method = getattr(type(found.value), "__call__", None)  # noqa: B004
        try:
            inner = _edits_of(read(method)) if isinstance(method, FunctionType) else None
        except CannotFuse:
            continue
        if inner and (inner.misses or inner.labels) and following.variant_for(method, True):
            edits.labels += dict.fromkeys(inner.labels)
            edits.misses += inner.misses
