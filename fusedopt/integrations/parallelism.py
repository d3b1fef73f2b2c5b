"""How to tell that an engine has split a model over ranks. No engine says so in public."""

import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from fusedopt.runtime.compat import torch_distributed

# Modules whose code steps an optimizer on one rank's part of the model.
_PARTITIONING_CALLERS = (
    *("deepspeed.runtime.zero.", "deepspeed.runtime.pipe.", "deepspeed.runtime.bf16_optimizer"),
    *("fairscale.optim.oss", "megatron.core.optimizer.distrib_optimizer"),
)


def imported(module: str, name: str) -> Any:
    """A name in a module, or () until someone imports that. `isinstance` takes either."""
    return getattr(sys.modules.get(module), name, ())


def instances(cls: Any) -> list[Any]:
    """Every living instance of a class. It takes about as long as a garbage collection."""
    # Python 3.12 counts its immortal objects as frozen, so look for one that any freeze takes.
    frozen = gc.get_freeze_count() and not any(thing is sys.modules for thing in gc.get_objects())
    if frozen:
        gc.unfreeze()  # `get_objects` leaves frozen objects out
        gc.collect()  # or freezing again would keep the garbage for good
    found = [thing for thing in gc.get_objects() if issubclass(type(thing), cls)]
    if frozen:
        gc.freeze()
    return found


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def calling_zero(params: Sequence[Tensor]) -> Any:
    """The ZeroRedundancyOptimizer over these parameters from which this call comes, or None."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    frames = (frame for frame in _callers() if frame.f_globals.get("__name__") == module)
    for caller in (frame.f_locals.get("self") for frame in frames):
        groups = getattr(caller, "param_groups", ())
        if groups and set(params) <= {param for group in groups for param in group["params"]}:
            return caller
    return None


def called_on_a_partition() -> bool:
    """Whether this call comes from another library's ZeRO or pipeline engine."""
    names = (str(frame.f_globals.get("__name__")) for frame in _callers())
    return any(name.startswith(_PARTITIONING_CALLERS) for name in names)


def is_tensor_parallel_shard(param: Tensor) -> bool:
    """Whether Megatron's layers, or FairScale's, have marked a plain tensor as one rank's part."""
    return any(getattr(param, mark, False) for mark in ("tensor_model_parallel", "model_parallel"))


def in_a_pipeline(params: Sequence[Tensor]) -> bool:
    """Whether a stage of a torch pipeline over several ranks holds one of these parameters."""
    stage_class = torch_distributed.pipeline_stage_class()
    stages = instances(stage_class) if stage_class else ()
    spread = (stage for stage in stages if getattr(stage, "group_size", 1) > 1)
    return any(not set(params).isdisjoint(stage.submod.parameters()) for stage in spread)


def is_hidden_shard(param: Tensor) -> bool:
    """Whether FSDP1 or DeepSpeed made this plain-looking tensor one rank's part of a larger one."""
    return torch_distributed.belongs_to_fsdp1(param) or hasattr(param, "ds_id")


def may_step_copies() -> bool:
    """Whether DeepSpeed or Megatron is imported. They give an optimizer fp32 copies to step."""
    return "deepspeed" in sys.modules or "megatron.core" in sys.modules


def fsdp2_modules() -> list[Any]:
    """Every module that `fully_shard` has been applied to."""
    if not (fsdp_module := imported("torch.distributed.fsdp", "FSDPModule")):
        return []
    registry = torch_distributed.composable_modules()
    modules = instances(fsdp_module) if registry is None else registry
    return [module for module in modules if isinstance(module, fsdp_module)]
