"""Tensors that are not plain local memory: DTensors, complex tensors and other subclasses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from fusedopt.engine.change_detection import PLAIN
from fusedopt.engine.rows import Sharing
from fusedopt.integrations import parallelism
from fusedopt.runtime.compat import torch_distributed, torch_optim


def _dtensor_class() -> Any:
    """Importing it is slow, and no DTensor can exist before someone has."""
    return parallelism.imported("torch.distributed.tensor", "DTensor")


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) not in PLAIN and isinstance(tensor, _dtensor_class())


def shard(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor."""
    return torch_distributed.local_shard(tensor) if is_dtensor(tensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, with complex numbers as pairs of reals."""
    part = shard(tensor)
    return torch.view_as_real(part) if part.is_complex() else part


def is_foreign(tensor: Tensor) -> bool:
    """Whether only torch's own operators can reach this tensor's values."""
    part = shard(tensor)
    return is_lazy(part) or part.layout is not torch.strided or torch_optim.has_own_dispatch(part)


def described(tensor: Tensor) -> tuple[Tensor, int]:
    """For the walk: a subclass's plain memory, and a number that stands for the rest of it."""
    if is_foreign(tensor):
        return torch.empty(0, device="cpu"), hash((type(tensor), tensor.size(), tensor.dtype))
    return shard(tensor), torch_distributed.sharding_hash(tensor) if is_dtensor(tensor) else 0


def same_sharding(a: Any, b: Any) -> bool:
    if not (is_dtensor(a) and is_dtensor(b)):
        return is_dtensor(a) == is_dtensor(b)
    return (a.device_mesh, a.placements) == (b.device_mesh, b.placements)


def sharded_like(param: Any, part: Tensor, shape: Sequence[int]) -> Tensor:
    """`part` as this rank's share of a tensor that is split as the parameter is."""
    if not is_dtensor(param):
        return part
    return torch_distributed.dtensor_like(param, part, torch.empty(tuple(shape), device="meta"))


def splits(param: Any) -> list[tuple[int, int]]:
    """Each (mesh dimension, tensor dimension) along which a tensor is cut."""
    if not is_dtensor(param):
        return []
    if any(placement.is_partial() for placement in param.placements):
        raise RuntimeError("a parameter cannot be updated while its placement is Partial")
    return [(i, p.dim) for i, p in enumerate(param.placements) if not p.is_replicate()]


def element_offset(param: Tensor) -> int:
    """The index of this shard's first element in the whole tensor."""
    if not splits(param):
        return 0
    return sum(
        a * b for a, b in zip(torch_distributed.shard_start(param), param.stride(), strict=True)
    )


def sharing(param: Any, per: str) -> Sharing:
    """The ranks that hold the terms of a sum over a parameter, or over each of its units."""
    whole = per == "tensor" or param.dim() == 1
    cut = [mesh_dim for mesh_dim, dim in splits(param) if whole or dim > 0]
    if not cut:
        return Sharing()
    mesh = param.device_mesh
    copied = [i for i, placement in enumerate(param.placements) if placement.is_replicate()]
    replicas = math.prod(map(mesh.size, copied))
    if len(cut + copied) == mesh.ndim and mesh.size() == dist.get_world_size():
        return Sharing((dist.group.WORLD,), replicas)
    return Sharing(tuple(map(mesh.get_group, cut + copied)), replicas)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def are_flat_partitions(params: Sequence[Tensor]) -> bool:
    """Whether another library's ZeRO steps these as one rank's cut of its flattened weights."""
    return all(param.dim() == 1 for param in params) and parallelism.called_on_a_partition()


def is_plain_slice(param: Tensor) -> bool:
    """Whether other ranks hold the rest of a plain tensor, under another library's parallelism."""
    return parallelism.is_tensor_parallel_shard(param) and _is_distributed()


def resharded(params: Sequence[Tensor]) -> list[Tensor]:
    """Free the copies of these parameters that FSDP2 has gathered, and return the lasting ones.

    After a forward pass the root's `parameters()` are such copies.
    """
    lasting: dict[Tensor, Tensor] = {}
    if modules := parallelism.fsdp2_modules():
        given, any_shards = set(params), any(map(is_dtensor, params))
        for module in modules:
            gathered = list(module.parameters())
            if any_shards or not given.isdisjoint(gathered):
                module.reshard()
                pairs = zip(gathered, module.parameters(), strict=True)
                lasting |= {copy: shard for copy, shard in pairs if copy is not shard}
    return [lasting.get(param, param) for param in params]


def _is_part_of_a_model(params: Sequence[Tensor], mesh: Any) -> bool:
    """Whether other ranks hold parameters of this model that no DTensor here accounts for."""
    if any(map(parallelism.is_hidden_shard, params)):
        return True
    if mesh is not None and "pp" in torch_distributed.mesh_names(mesh):
        return True
    return _is_distributed() and (
        any(map(parallelism.is_tensor_parallel_shard, params))
        or parallelism.called_on_a_partition()
        or parallelism.in_a_pipeline(params)
    )


@dataclass(frozen=True)
class NormScope:
    """The ranks over which a sum of squares is global."""

    groups: tuple[Any, ...]  # to sum over, one after the other
    mesh_size: int

    @classmethod
    def of(cls, params: Sequence[Any], process_group: Any) -> "NormScope":
        meshes = list(dict.fromkeys(param.device_mesh for param in params if is_dtensor(param)))
        ranks = {mesh: set(mesh.mesh.flatten().tolist()) for mesh in meshes}
        mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        if any(not ranks[other] <= ranks[mesh] for other in meshes):
            raise RuntimeError("max_grad_norm needs one device mesh that spans all the others")
        if process_group is None and _is_part_of_a_model(params, mesh):
            raise RuntimeError(
                "other ranks hold the rest of these parameters, so max_grad_norm needs "
                "`process_group`: the ranks that together hold one copy of the model"
            )
        if process_group is None and (zero := parallelism.calling_zero(params)):
            process_group = zero.process_group
        given = () if process_group is None else (process_group,)
        if mesh is None:
            return cls(given, 1)
        if given and ranks[mesh] <= set(dist.get_process_group_ranks(process_group)):
            return cls(given, mesh.size())
        whole = mesh.size() == dist.get_world_size()
        return cls((dist.group.WORLD,) if whole else (*mesh.get_all_groups(), *given), mesh.size())

    def replicas(self, param: Any) -> int:
        """How many ranks hold each element, so that the norm can count it once."""
        return self.mesh_size // math.prod(param.device_mesh.size(i) for i, _ in splits(param))
