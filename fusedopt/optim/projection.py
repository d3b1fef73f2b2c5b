"""Measures each output unit's norm, between the update and the projection of `max_weight_norm`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.program import WEIGHT
from fusedopt.engine.rows import Live, Row
from fusedopt.engine.torch_backend import piece_size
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

    def _measure(self, columns: dict[str, Tensor], norms: Tensor) -> None:
        """A few units at a time, because decoding or widening the weight makes a copy."""
        shape = columns[WEIGHT].shape
        dims = tuple(range(1, len(shape)))
        count = piece_size(norms.device) // (shape[1:].numel() or 1) or 1
        for start in range(0, len(norms), count):
            out, parts = norms, columns
            if count < len(norms):
                out = norms[start : start + count]
                parts = {key: part[start : start + count] for key, part in columns.items()}
            weight = storage.decoded(self.layout.weight, parts, parts[WEIGHT])
            torch.linalg.vector_norm(weight, dim=dims, dtype=out.dtype, out=out)

    def __call__(self, live: Live) -> None:
        for ordinal, norms in self.norms.items():
            if live.grads[ordinal] is None:
                continue
            param: Any = live.params[ordinal]
            keys = [column.key for column in self.layout.weight.columns]
            parts = [live.column(key, [ordinal])[0] for key in keys]
            parts = parts if param.dim() > 1 else [part.reshape(1, -1) for part in parts]
            self._measure(dict(zip(keys, parts, strict=True)), norms)
            for mesh_dim, dim in sharding.splits(param):
                if dim > 0 or param.dim() == 1:  # other ranks hold the rest of each unit
                    dist.all_reduce(norms.square_(), group=param.device_mesh.get_group(mesh_dim))
                    norms.sqrt_()
