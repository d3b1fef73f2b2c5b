"""Measures each output unit's norm, between the update and the projection of `max_weight_norm`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fusedopt.engine.rows import Live, Row
from fusedopt.optim import sharding, storage
from fusedopt.optim.stages import UNIT_NORM
from fusedopt.optim.storage import Storage
from fusedopt.runtime import private


class UnitNorms:
    """Gives each row a scratch column, and fills it with norms when called."""

    def __init__(self, layout: Storage, rows: Sequence[Row], params: Sequence[Any]) -> None:
        self.layout = layout
        for row in rows:
            if private.is_hidden_shard(params[row.ordinal]):
                raise RuntimeError(
                    "max_weight_norm needs whole units, and FSDP1 and DeepSpeed flatten and cut "
                    "their parameters. Use FSDP2."
                )
            part = sharding.shard(params[row.ordinal])
            units = len(part) if part.dim() > 1 else 1
            row.scratch[UNIT_NORM] = part.new_zeros(units, dtype=layout.real)
        self.norms = {row.ordinal: row.scratch[UNIT_NORM] for row in rows}

    def __call__(self, live: Live) -> None:
        for ordinal, norms in self.norms.items():
            if live.grads[ordinal] is None:
                continue
            param: Any = live.params[ordinal]
            whole = storage.decoded(self.layout.weight, live.states[ordinal] or {}, param)
            weight = sharding.local(whole)
            weight = weight if param.dim() > 1 else weight.reshape(1, -1)
            dims = tuple(range(1, weight.dim()))
            torch.linalg.vector_norm(weight, dim=dims, dtype=norms.dtype, out=norms)
            for mesh_dim, dim in sharding.splits(param):
                if dim > 0 or param.dim() == 1:  # other ranks hold the rest of each unit
                    dist.all_reduce(norms.square_(), group=param.device_mesh.get_group(mesh_dim))
                    norms.sqrt_()
