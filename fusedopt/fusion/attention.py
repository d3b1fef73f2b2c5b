"""What can be fused inside attention: the rotary embedding, and the casts of a shared input."""

import ast
import inspect
from types import FunctionType

from torch import nn

from fusedopt.fusion import calls, flow, guards, narrowing, probing, rotary, tails
from fusedopt.fusion.edits import Edit, Edits, all_of
from fusedopt.fusion.scope import Scope
from fusedopt.fusion.source import constant

_SDPA = "self.config._attn_implementation == 'sdpa'"  # transformers' choice of attention


def share_casts(scope: Scope, edits: Edits) -> None:
    """Cast an argument once where autocast would cast it for each of several matmuls."""
    for name in scope.source.parameters[1:]:
        readers = narrowing.matmul_readers(scope, scope.body, -1, name)
        if readers and readers.matmuls > 1:
            wide = (
                f"{constant(guards.ready_in_eager)}({name}) and {constant(calls.narrows)}({name})"
            )
            cast = f"{name} = {constant(calls.cast_once)}({name})"
            edits.prologue.append(f"if {all_of([wide, *readers.conditions])}: {cast}")
            edits.labels.append("shared cast")


def fuse_rotary(scope: Scope, region: flow.Region, at: int, edits: Edits) -> None:
    step = region.steps[at]
    match region.steps[at]:
        case ast.Assign(
            _, ast.Call(function, [ast.Name(q), ast.Name(), ast.Name(), ast.Name()], [])
        ):
            found = scope.find(function)
        case _:
            return
    formula = _function_behind(found.value) if found and flow.name_of(function) else None
    if not (found and formula and flow.target_of(step) and probing.is_rotary(formula)):
        return
    flag, narrow = edits.new_flag("rotary embedding"), _only_attention_reads(scope, region, at + 1)
    given = f"{found.text}, {narrow}, {tails.arguments_of(step.value)}"
    conditions = [f"{constant(guards.ready_in_eager)}({q})", *probing.same_function(formula)]
    conditions.append(f"{found.text} is {constant(found.value)}")
    edits.steps[step] = Edit(
        flag,
        f"{flow.target_of(step)} = {constant(rotary.rotate)}({given})",
        f"{flag} = {all_of(conditions)}",
    )


def _function_behind(value: object) -> FunctionType | None:
    """Where the `kernels` package is installed, transformers wraps the function in a module."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value if isinstance(value, FunctionType) else None


def _only_attention_reads(scope: Scope, region: flow.Region, at: int) -> str:
    """An expression for whether the unpacked q and k go straight to torch's attention."""
    config = vars(scope.module).get("config")
    match region.steps[at : at + 1]:
        case [ast.Assign([ast.Tuple([ast.Name(q), ast.Name(k)])], ast.Name(pair))]:
            uses = [region.uses(at, name) for name in (q, k)]
        case _:
            return "False"
    if not hasattr(config, "_attn_implementation") or not pair.startswith(flow.TEMPORARY):
        return "False"
    conditions = [_SDPA]
    for found in uses:
        if found is None:
            return "False"
        conditions += found.assumed
        for position in found.positions:
            match region.steps[position]:
                case ast.Assign(_, ast.Call(ast.Name("attention_interface"))):
                    pass
                case ast.If(orelse=[]) as branch if cache := flow.optional(scope.source, branch):
                    conditions.append(f"{cache} is None")
                case _:
                    return "False"
    return all_of(conditions)
