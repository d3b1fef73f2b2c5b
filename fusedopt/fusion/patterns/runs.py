"""The general pattern's edit: the method starts a tape, and runs its rewritten copy on that."""

import ast

from torch import nn

from fusedopt.fusion.analysis import patches
from fusedopt.fusion.analysis.rewriting import Edits
from fusedopt.fusion.analysis.syntax import SELF, all_of, call, expression, statements, variable
from fusedopt.fusion.deferral import operations, tape
from fusedopt.fusion.deferral.graph import Kind, Node
from fusedopt.fusion.deferral.preview import preview
from fusedopt.fusion.deferral.programs.grouping import Group, Grouping
from fusedopt.fusion.deferral.programs.simplifying import FOR_MATMULS
from fusedopt.fusion.deferral.source.statements import variant_of
from fusedopt.fusion.findings import NORM, Miss, RunLabel
from fusedopt.fusion.runtime import guards
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.runtime.compat import torch_modules

_ARITHMETIC = {*operations.BINARY, "cast", "neg", "abs", "pow", "exp", "log", "sin", "cos", "clamp"}
_FURTHER: dict[ast.arguments, list[ast.AST]] = {}  # the same nodes, so that modules share code


def defer(module: nn.Module, edits: Edits) -> None:
    """It must be the last edit, since the copy includes the others."""
    signature, names = edits.source.tree.args, edits.source.parameters
    variant = variant_of(edits.source, edits.body())
    given: list[ast.AST] = [*map(variable, names), *_further_arguments(signature)]
    name = names[1] if names[1:] else signature.vararg and signature.vararg.arg
    first = variable(name) if name else None
    run = call(tape.run, variant.body, *given)
    edits.entry = statements("if {}: return {}", call(tape.can_defer, first), run)
    if original_class(module) is nn.Dropout:  # an idle one gives its input, and needs no tape
        idle = expression("not {0}.training and 0 <= {0}.p <= 1", SELF)
        stock = patches.stock_layer(nn.Dropout) or ()
        test = all_of([call(guards.uses_kernels, first), idle, *stock])
        edits.entry = statements("if {}: return {}", test, first) + edits.entry
    edits.shown = variant.tree


def _further_arguments(signature: ast.arguments) -> list[ast.AST]:
    extra, keywords = signature.vararg, signature.kwarg
    nodes: list[ast.AST] = [ast.Starred(variable(extra.arg), ast.Load())] if extra else []
    nodes += [ast.keyword(each.arg, variable(each.arg)) for each in signature.kwonlyargs]
    nodes += [ast.keyword(None, variable(keywords.arg))] if keywords else []
    return _FURTHER.setdefault(signature, nodes)


def describe(module: nn.Module, edits: Edits) -> bool:
    """Tell the report of the kernels that do this module's own work, or join its children's.

    Returns whether it may run any. Only those that it is sure to run get a label.
    """
    found = False
    for grouping in preview(module, edits.source).groupings():
        for step in grouping.steps:
            nodes = step.members if isinstance(step, Group) else [step]
            children = {node.origin[1:2] for node in nodes}
            if len(children) == 1 and children != {()}:
                continue  # it is in that child's own report
            found |= isinstance(step, Group)
            if isinstance(step, Group) and _is_on_activations(step, grouping):
                edits.labels.append(label := RunLabel(label_of(step)))
                label.operations = frozenset(
                    (id(n.origin[-1]), n.name) for n in nodes if n.name != "cast"
                )
                own = [n for n in nodes if n.operation not in (operations.BIAS, operations.CAST)]
                inner = dict.fromkeys(node.origin[-1] for node in own if node.origin[1:])
                edits.absorbed += [each for each in inner if not torch_modules.children(each)]
            elif isinstance(step, Node) and _is_deviation(step):
                edits.misses.append(Miss(NORM, "its formula is no layer norm and no RMS norm"))
    return found


def _is_on_activations(group: Group, grouping: Grouping) -> bool:
    """Arithmetic on an argument may as well make a position table, which is left to torch."""
    trains = any(each.is_parameter and each.needs_grad for each in group.operands)
    activates = any(node.name not in _ARITHMETIC for node in group.members)
    return trains or activates or not grouping.in_layers.isdisjoint(group.members)


def _is_deviation(node: Node) -> bool:
    """Whether a node is the spread of a row, which no norm has taken in."""
    if node.kind is not Kind.REDUCTION:
        return False
    return node.name in ("var", "std") or node.args[0].name in ("pow", "square")


def label_of(group: Group) -> str:
    """The operations' names, without a norm's weight and bias, or the casts inside."""
    names, affine = [], set(group.norms)
    whole = [node for node in group.members if node not in group.broadcast]
    for node in whole:
        others = [each for each in node.operands if each not in affine]
        is_weight = all(each.is_parameter or each in group.broadcast for each in others)
        if node.name in ("mul", "add", "cast") and others != node.operands and is_weight:
            affine.add(node)
        elif node.name != "cast":
            names.append(node.name)
    last = whole[-1]
    for_matmul = last.operation is operations.CAST and last.settings is FOR_MATMULS
    return " + ".join([*dict.fromkeys(names), *["cast"] * for_matmul])
