"""Reads from a DTensor's placements which part of each of its matrices each rank holds.

It needs no collective, since one rank may make a new plan alone.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from fusedopt.engine.orthogonalize.ranks import Cut, Level
from fusedopt.runtime.compat import torch_distributed
from fusedopt.runtime.replay.plan import ceil_div
from fusedopt.tracing.reductions import NewtonSchulz


def is_distributed(param: Any) -> bool:
    """Whether a parameter is a DTensor on a mesh that this rank belongs to."""
    return hasattr(param, "placements") and param.device_mesh.get_coordinate() is not None


def shard_shape(param: Any, coordinate: Sequence[int]) -> list[int]:
    """The shape of the shard at a place in the mesh. Each cut is that of `torch.chunk`."""
    shape, placements = list(param.shape), param.placements
    cutting = [index for index, placement in enumerate(placements) if not placement.is_replicate()]
    # FSDP2 cuts what tensor parallelism has left, though its dimension of the mesh comes first.
    for index in sorted(cutting, key=lambda index: torch_distributed.is_strided(placements[index])):
        length = shape[placements[index].dim]
        chunk = ceil_div(length, param.device_mesh.size(index))
        shape[placements[index].dim] = max(0, min(chunk, length - chunk * coordinate[index]))
    return shape


def _axis(param: Any, settings: NewtonSchulz, dim: int) -> int:
    """Whether a dimension of the tensor counts matrices (0), their rows (1) or columns (2)."""
    probe = [2 if index == dim % param.dim() else 1 for index in range(param.dim())]
    return settings.matrices(probe).index(2)


def levels_and_cuts(
    param: Any, settings: NewtonSchulz
) -> tuple[tuple[Level, ...], tuple[Cut, ...]]:
    """The dimensions of the mesh that share work on the parameter, and how they cut a matrix.

    One that only deals out whole experts shares none. Replicas come first, so that each set of
    them has fewer matrices to gather.
    """
    mesh, here = param.device_mesh, list(param.device_mesh.get_coordinate())
    if list(torch_distributed.local_shard(param).shape) != shard_shape(param, here):
        raise RuntimeError(
            "to orthogonalize a DTensor, its shards must have the sizes that torch.chunk gives"
        )
    spread = [(index, p) for index, p in enumerate(param.placements) if mesh.size(index) > 1]
    levels = [Level(mesh.get_group(index), False) for index, p in spread if p.is_replicate()]
    axes = {index: _axis(param, settings, p.dim) for index, p in spread if not p.is_replicate()}
    cuts = []
    gathered: list[int] = []
    for index, axis in axes.items():
        if axis == 0:
            continue
        # A rank's part by now spans the earlier dimensions of the mesh that cut the same axis.
        spans = [
            range(mesh.size(other)) if other in gathered and axes[other] == axis else [place]
            for other, place in enumerate(here)
        ]
        sizes = []
        for rank in range(mesh.size(index)):
            places = itertools.product(*spans[:index], [rank], *spans[index + 1 :])
            sizes.append(sum(settings.matrices(shard_shape(param, at))[axis] for at in places))
        levels.append(Level(mesh.get_group(index), True))
        cuts.append(Cut(axis, tuple(sizes)))
        gathered.append(index)
    return tuple(levels), tuple(cuts)
