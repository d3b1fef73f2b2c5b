"""The optimizers' uses of private names in DTensor, device meshes, DDP, FSDP and pipelining."""

import itertools
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

_FSDP1_MARK = "_fsdp_flattened"


def local_shard(tensor: Any) -> Tensor:
    """A DTensor's own local tensor. `to_local` makes a new view on every call."""
    part: Any = getattr(tensor, "_local_tensor", None)
    part = tensor.to_local() if part is None else part
    return part.wait() if hasattr(part, "trigger_wait") else part  # a collective's pending result


def sharding_hash(tensor: Any) -> int:
    """Stands for a DTensor's mesh, placements and global shape."""
    spec = getattr(tensor, "_spec", None)
    return hash(spec or (tensor.device_mesh, tensor.placements, tensor.shape))


def dtensor_like(template: Any, part: Tensor, whole: Tensor) -> Tensor:
    """`part` as a shard of a tensor like `whole`, split as the template is.

    `DTensor.from_local` would move it to the mesh's device, which undoes offloading to the CPU.
    """
    layout = template.device_mesh, template.placements
    try:
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

        spec = DTensorSpec(*layout, TensorMeta(whole.shape, whole.stride(), part.dtype))
        return type(template)(part, spec, requires_grad=False)
    except (ImportError, TypeError):
        return type(template).from_local(part, *layout, shape=whole.shape, stride=whole.stride())


def shard_start(tensor: Any) -> tuple[int, ...]:
    """Where this rank's shard starts in a DTensor. It only seeds the noise of rounding."""
    try:
        from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

        layout = tensor.shape, tensor.device_mesh, tensor.placements
        return compute_local_shape_and_global_offset(*layout)[1]
    except (ImportError, TypeError):
        return (0,) * tensor.dim()


def is_strided(placement: Any) -> bool:
    """Whether a placement cuts the shards that a later dimension of the mesh has made."""
    return hasattr(placement, "split_factor")


def mesh_names(mesh: Any) -> tuple[str, ...]:
    """The dimension names of the mesh that this one was cut from.

    If that is hidden, the ranks that this one leaves out are taken to be pipeline stages.
    """
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh().mesh_dim_names or ()
    return (mesh.mesh_dim_names or ()) + ("pp",) * (mesh.size() < dist.get_world_size())


def process_group(name: str) -> Any:
    """The process group with this `group_name`."""
    if resolve := getattr(dist.distributed_c10d, "_resolve_process_group", None):
        return resolve(name)
    if name != getattr(dist.group.WORLD, "group_name", None):
        raise RuntimeError("in this version of torch, process_group can only be the default group")
    return dist.group.WORLD


def pipeline_stage_class() -> Any:
    """The base class of pipeline stages, or None until someone imports it."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    return getattr(module, "_PipelineStageBase", None) or getattr(module, "PipelineStage", None)


def averaged_parameters(wrapper: Any) -> list[Tensor]:
    """The parameters whose gradients a DistributedDataParallel makes the same on all its ranks.

    None, if it has a communication hook that is not known to do that, as that of local SGD.
    """
    known = ("default_hooks", "powerSGD_hook")
    hooks = getattr(wrapper, "_comm_hooks", None)
    modules = (str(getattr(hook, "__module__", "")) for hook, _ in hooks or ())
    if hooks is None or not all(module.endswith(known) for module in modules):
        return []
    ignored = wrapper.parameters_to_ignore
    return [param for name, param in wrapper.module.named_parameters() if name not in ignored]


def may_have_uneven_inputs(wrapper: Any) -> bool:
    """Whether a DistributedDataParallel has been under `Join`, where some ranks stop stepping."""
    return getattr(getattr(wrapper, "_join_config", None), "enable", True)


def composable_modules() -> Any:
    """The modules that `fully_shard` and its like have been applied to, or None if unknown."""
    module = sys.modules.get("torch.distributed._composable_state")
    return getattr(module, "_module_state_mapping", None)


def is_fsdp1_shard(param: Tensor) -> bool:
    """Whether FSDP1 has flattened this parameter."""
    return hasattr(param, _FSDP1_MARK)


def has_fsdp1_shard(params: Sequence[Tensor]) -> bool:
    """Whether FSDP1 has flattened any of these. It cannot without a process group."""
    return "torch.distributed.fsdp" in sys.modules and (
        dist.is_initialized() and any(map(hasattr, params, itertools.repeat(_FSDP1_MARK)))
    )


def belongs_to_fsdp1(param: Tensor) -> bool:
    """Whether this is one of FSDP1's flat parameters, or a part of one."""
    return hasattr(param, "_is_flat_param") or is_fsdp1_shard(param)


def reshard_fsdp1(model: nn.Module) -> None:
    """Free the gathered weights that FSDP1 keeps after a forward pass with no backward pass."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp._runtime_utils import _reshard

    for module in FullyShardedDataParallel.fsdp_modules(model):
        handle = module._handle
        if handle and hasattr(handle.flat_param, "_full_param_padded"):  # it has gathered before
            _reshard(module, handle, free_unsharded_flat_param=True)
