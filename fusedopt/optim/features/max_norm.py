"""Works out how far `max_weight_norm` shrinks each output unit, between the two passes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.backends.eager.backend import piece_size
from fusedopt.engine.rows import Live, Row
from fusedopt.integrations import parallelism
from fusedopt.optim.state import layouts, sharding
from fusedopt.optim.state.layouts import Storage
from fusedopt.optim.step.pipeline import UNIT_FACTOR
from fusedopt.tracing.program import off_host


class UnitFactors:
    """Each call leaves every unit's shrink factor in its row's scratch column."""

    def __init__(self, layout: Storage, rows: Sequence[Row], params: Sequence[Any]) -> None:
        if any(parallelism.is_hidden_shard(params[row.ordinal]) for row in rows):
            raise RuntimeError(
                "max_weight_norm needs whole units, and FSDP1 and DeepSpeed flatten and cut "
                "their parameters. Use FSDP2."
            )
        self.format, self.keys = layout.weight, [column.key for column in layout.weight.columns]
        self.by_group: dict[int, Tensor] = {}  # each in one tensor, so that a few calls serve it
        for group in dict.fromkeys(row.group for row in rows):
            members = [row for row in rows if row.group == group]
            parts = [sharding.shard(params[row.ordinal]) for row in members]
            units = [len(part) if part.dim() > 1 else 1 for part in parts]
            whole = self.by_group[group] = parts[0].new_zeros(sum(units), dtype=layout.real)
            for row, column in zip(members, whole.split_with_sizes(units), strict=True):
                row.scratch[UNIT_FACTOR] = column
        self.norms = {row.ordinal: row.scratch[UNIT_FACTOR] for row in rows}

    def _measure(self, parts: list[Tensor], norms: Tensor) -> None:
        """A few units at a time where decoding or widening the weight makes a copy."""
        shape = parts[0].shape
        count = piece_size(norms.device) // (math.prod(shape[1:]) or 1) or 1
        if parts[0].dtype != norms.dtype and count < shape[0]:
            for *pieces, out in zip(*(t.split(count) for t in (*parts, norms)), strict=True):
                self._measure(pieces, out)
            return
        columns = dict(zip(self.keys, parts, strict=True))
        weight = layouts.decoded(self.format, columns, parts[0]) if parts[1:] else parts[0]
        torch.linalg.vector_norm(
            weight, 2, tuple(range(1, len(shape))), dtype=norms.dtype, out=norms
        )

    def __call__(self, live: Live) -> None:
        ordinals = list(filter(live.running, self.norms))
        columns = [live.column(key, ordinals) for key in self.keys]
        for ordinal, *parts in zip(ordinals, *columns, strict=True):
            param: Any = live.params[ordinal]
            norms = self.norms[ordinal]
            self._measure(parts if param.dim() > 1 else [p.reshape(1, -1) for p in parts], norms)
            for mesh_dim, dim in sharding.splits(param):
                if dim > 0 or param.dim() == 1:  # other ranks hold the rest of each unit
                    dist.all_reduce(norms.square_(), group=param.device_mesh.get_group(mesh_dim))
                    norms.sqrt_()
        for group, norms in self.by_group.items():
            limit = live.groups[group]["max_weight_norm"]
            limit = limit.to(norms).reshape(()) if off_host(limit) else float(limit)
            norms.copy_(torch.where(norms > limit, limit / (norms + 1e-7), 1.0))
