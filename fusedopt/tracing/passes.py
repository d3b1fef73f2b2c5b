"""Cuts a program into passes at each operation that needs a whole tensor.

The pass before a `sum` adds up its argument, and later passes read the total as scalar state. The
pass before an `orthogonalize` writes its argument to a temporary column, and later passes read the
result there. Nothing else is kept between passes: a later pass computes again what it needs.

So a column is overwritten early only if no later pass needs its old value. An fp32 moment reads
back exactly, and later passes take the stored one. A rounded or 8-bit moment that they need is
stored last. Either way every pass sees the same numbers, and a norm is that of what is applied.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from fusedopt.tracing.language import Value, node, rounded
from fusedopt.tracing.program import Column, Program, ScalarState, Sum, ordered
from fusedopt.tracing.reductions import REDUCTIONS, NewtonSchulz


@dataclass(frozen=True)
class Pass:
    """A program, and the temporary columns to orthogonalize after it, by key."""

    program: Program
    matrices: Mapping[str, NewtonSchulz] = field(default_factory=dict)


def _schedule(roots: Collection[Value]) -> list[list[Value]]:
    """The reductions that each pass but the last feeds. Each comes as late as it can."""
    graph = ordered(roots)
    passes_after = dict.fromkeys(graph, 0)  # how many follow the first pass that needs a value
    for value in reversed(graph):
        for arg in value.args:
            needed = passes_after[value] + (value.op in REDUCTIONS)
            passes_after[arg] = max(passes_after[arg], needed)
    reductions = [value for value in graph if value.op in REDUCTIONS]
    return [
        [value for value in reductions if passes_after[value] == count]
        for count in reversed(range(max(passes_after.values(), default=0)))
    ]


def _needed(roots: Iterable[Value], known: Collection[Value]) -> list[Value]:
    """What must be computed or read for the roots, if some values are known."""
    graph = ordered(roots, lambda value: () if value in known else value.args)
    return [value for value in graph if value not in known]


def _substituted(root: Value, known: Mapping[Value, Value]) -> Value:
    new = dict(known)
    for value in _needed([root], known):
        args = (new[arg] for arg in value.args)
        new[value] = node(
            value.op, *args, kind=value.kind, extent=value.extent, detail=value.detail
        )
    return new[root]


def _read_back(stores: Mapping[Column, Value], real: torch.dtype) -> dict[Value, Value]:
    """The values that reading these columns gives exactly, once they are stored."""
    found = {}
    for column, value in stores.items():
        if column.dtype.is_floating_point:  # an integer loses its high bits
            found[value] = column.read()
            if value.op == "round_float32" and real is torch.float32:
                found[value.args[0]] = column.read()
    return {value: read for value, read in found.items() if value.extent is read.extent}


def _early_stores(
    pending: Mapping[Column, Value],
    known: Mapping[Value, Value],
    later: Collection[Value],
    real: torch.dtype,
) -> dict[Column, Value]:
    """The stores that a pass can make, if it knows some values and the `later` ones follow it."""
    stores = {
        column: value
        for column, value in pending.items()
        if not any(needed.op in REDUCTIONS for needed in _needed([value], known))
    }
    fed = {value for value in ordered([*later, *pending.values()]) if value.op in REDUCTIONS}
    while True:  # putting one store off can make a later pass need another's old value
        roots = [*later, *(value for column, value in pending.items() if column not in stores)]
        old = set(_needed(roots, {*known, *fed, *_read_back(stores, real)}))
        safe = {column: value for column, value in stores.items() if column.read() not in old}
        if len(safe) == len(stores):
            return stores
        stores = safe


def _cut(
    program: Program, total_dtype: torch.dtype, matrix_dtype: torch.dtype, store_early: bool
) -> list[Pass]:
    schedule = _schedule([*program.stores.values(), *program.sums.values()])
    pending = dict(program.stores)
    known: dict[Value, Value] = {}  # what earlier passes have left, and how to read it
    passes = []

    def rewritten(stores: Mapping[Column, Value], sums: Mapping[Sum, Value]) -> Program:
        return dataclasses.replace(
            program,
            stores={column: _substituted(value, known) for column, value in stores.items()},
            sums={total: _substituted(value, known) for total, value in sums.items()},
        )

    for number, reductions in enumerate(schedule):
        later = [value.args[0] for values in schedule[number + 1 :] for value in values]
        later += program.sums.values()
        stores = _early_stores(pending, known, later, program.real) if store_early else {}
        pending = {column: value for column, value in pending.items() if column not in stores}
        results, sums, matrices = _read_back(stores, program.real), {}, {}
        for place, value in enumerate(reductions):
            key = f"{value.op} {number}.{place}"  # no moment can have this name
            if value.op == "sum":
                sums[Sum(key, squares=value.detail)] = value.args[0]
                results[value] = ScalarState(key, total_dtype).read()
            else:
                matrices[key] = value.detail
                operand = Column(key, torch.bfloat16, temporary=True)
                stores[operand] = rounded(value.args[0], operand.dtype)
                # This spares the iteration a read of the matrix for its norm.
                sums[Sum(key, squares=True, local=True)] = stores[operand]
                results[value] = Column(key, matrix_dtype, temporary=True).read()
        # Scalar state changes last, so that every pass reads the same step count.
        passes.append(
            Pass(dataclasses.replace(rewritten(stores, sums), scalar_stores={}), matrices)
        )
        known = results | known
    return [*passes, Pass(rewritten(pending, program.sums))]


def cut(program: Program, total_dtype: torch.dtype, matrix_dtype: torch.dtype) -> list[Pass]:
    """The passes that do what a program does, with the least memory traffic.

    Totals are read in `total_dtype`, and orthogonalized matrices in `matrix_dtype`.
    """
    if not program.uses(*REDUCTIONS):
        return [Pass(program)]
    choices = [_cut(program, total_dtype, matrix_dtype, early) for early in (True, False)]
    return min(choices, key=lambda passes: sum(each.program.bytes_per_element for each in passes))
