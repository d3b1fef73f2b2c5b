"""Checks, converts and completes one parameter's state. Each function returns a new dict."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.rows import fits_storage, is_flat, memory_order
from fusedopt.optim.rule import Rule
from fusedopt.optim.state import layouts, sharding
from fusedopt.optim.state.formats import Coded, CodedSquares, CopiedMaster, Format, SplitMaster
from fusedopt.optim.state.layouts import EMA, Storage
from fusedopt.tracing.program import WEIGHT, Column

STEP = "step"
MASTER_KEYS = tuple(format.columns[1].key for format in (SplitMaster(), CopiedMaster()))
# An attribute of a new moment: a 0-d tensor that is 1 until a step has written the moment. Only the
# device knows whether a step was skipped.
UNWRITTEN = "_fusedopt_unwritten"
_CONVERT = "`optimizer.load_state_dict(optimizer.state_dict())` converts the state."


class MisfitError(ValueError, RuntimeError):
    """State or a gradient that does not fit its parameter. torch raises either type for that."""


def check_memory(name: str, tensor: Tensor) -> None:
    """Offloading code frees memory under a tensor with `untyped_storage().resize_(0)`."""
    part = sharding.shard(tensor)
    if part.is_sparse or part.is_meta or not part.numel():
        return
    if not fits_storage(part):
        raise MisfitError(f"the memory of {name} has been freed")


def check_fit(name: str, tensor: Any, param: Tensor, shape: tuple[int, ...]) -> None:
    """Raise unless this is a tensor of this shape, split over ranks as the parameter is."""
    if not isinstance(tensor, Tensor):
        raise MisfitError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise MisfitError(
            f"{name} has shape {tuple(tensor.shape)}, but a parameter of shape "
            f"{tuple(param.shape)} needs {tuple(shape)}"
        )
    whole = tensor.shape == param.shape
    if not sharding.same_sharding(tensor, param) or (
        whole and sharding.shard(tensor).shape != sharding.shard(param).shape
    ):
        raise MisfitError(f"{name} is not sharded like its parameter")


def _holds_int16(key: object) -> bool:
    return key == MASTER_KEYS[0] or f"_{CodedSquares.tag}_header" in str(key)


def paired(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state with int16 viewed as two bytes each. Neither NCCL nor gloo can gather int16."""
    result = dict(state)
    for key, tensor in state.items():
        if _holds_int16(key) and tensor.dtype is torch.int16:
            part = sharding.shard(tensor).unsqueeze(-1).view(torch.uint8)
            result[key] = sharding.sharded_like(tensor, part, (*tensor.shape, 2))
    return result


def unpaired(state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """The state with its 16-bit integers as int16, from any form in which they are saved.

    ZeroRedundancyOptimizer puts a checkpoint's state in place without `load_state_dict`.
    """
    result = dict(state)
    for key in filter(_holds_int16, state):
        saved, dtype = state[key], getattr(state[key], "dtype", None)
        if dtype is torch.uint8 and saved.shape[-1:] == (2,):
            low, high = sharding.shard(saved).unbind(-1)
            part = high.view(torch.int8).short().mul_(256).add_(low)
            result[key] = sharding.sharded_like(saved, part, saved.shape[:-1])
        elif dtype is torch.float32 and key == MASTER_KEYS[0] and saved.shape == param.shape:
            result[key] = saved.short()  # from FSDP1
        elif dtype is not torch.int16:
            raise MisfitError(f"optimizer state {key!r} must hold pairs of bytes")
    return result


def _check_column(column: Column, state: Mapping[str, Any], param: Tensor, order: Any) -> None:
    name, tensor = f"optimizer state {column.key!r}", state.get(column.key)
    check_fit(name, tensor, param, layouts.shape_of(column, param.shape, order))
    wanted = layouts.dtype_of(column, param), param.device
    if (state[column.key].dtype, state[column.key].device) != wanted:
        found = f"{state[column.key].dtype} on {state[column.key].device}"
        raise MisfitError(f"{name} is {found}, not {wanted[0]} on {wanted[1]}. {_CONVERT}")


def stored_moments(rule: Rule, state: Mapping[str, Any], param: Tensor) -> dict[str, Format]:
    """The moments that a state holds, checked to be whole."""
    candidates = {name: layouts.stored_format(rule, name, state) for name in rule.moments}
    found = {name: format for name, format in candidates.items() if format}
    for format in found.values():
        order = format.order if isinstance(format, Coded) else ()
        if order and sorted(order) != list(range(param.dim())):
            raise MisfitError(f"{format.columns[1].key!r} does not fit a {param.dim()}-d parameter")
        for column in format.columns:
            _check_column(column, state, param, order)
    required = [name for name, moment in rule.moments.items() if moment.when is None]
    missing = [name for name in required if name not in found]
    missing += [STEP] * (rule.counts_steps and STEP not in state)
    if missing and (found or STEP in state):
        raise MisfitError(f"a parameter's optimizer state lacks {', '.join(map(repr, missing))}")
    return found


def converted(
    found: Mapping[str, Format],
    wanted: Mapping[str, Format],
    state: Mapping[str, Any],
    param: Tensor,
) -> dict[str, Any]:
    """The state with its moments in the wanted formats. If they all are, it is exactly the same."""
    if all(format.columns == wanted[name].columns for name, format in found.items()):
        return dict(state)
    old = {column.key for format in found.values() for column in format.columns}
    values = {wanted[name]: layouts.decoded(f, state, param) for name, f in found.items()}
    return {k: v for k, v in state.items() if k not in old} | layouts.encoded(values, param)


def laid_out(tensor: Tensor, param: Tensor) -> Tensor:
    """The tensor, or a copy of it whose memory is in the parameter's order."""
    if tensor.shape != param.shape:
        return tensor.contiguous()
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    if sharding.is_dtensor(param) or is_flat(tensor, memory_order(param)):
        return tensor
    copy = torch.empty_permuted(
        param.shape, memory_order(param), dtype=tensor.dtype, device=tensor.device
    )
    vars(copy).update(vars(tensor))
    return copy.copy_(tensor)


def step_dtype(count: Any) -> torch.dtype:
    """The dtype in which a step count is kept: its own, or else the one that torch would use."""
    if getattr(count, "dtype", None) in (torch.float32, torch.float64):
        return count.dtype
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def step_device(group: Mapping[str, Any], param: Tensor) -> torch.device:
    """Where torch keeps a step count."""
    on_device = (group.get("fused") or group.get("capturable")) and not param.is_meta
    return param.device if on_device else torch.device("cpu")


def moved(scalar: Tensor, device: torch.device) -> Tensor:
    """A 0-d tensor on this device. A copy from the host would wait for all that is queued there."""
    if scalar.is_cpu and device.type != "cpu":
        return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)
    return scalar.to(device)


def step_count(count: Any, device: torch.device) -> Tensor:
    """A step count as a floating-point tensor on this device: itself, if it is one."""
    if not isinstance(count, Tensor):
        return torch.full((), float(count), dtype=step_dtype(count), device=device)
    count = sharding.shard(count)
    if count.numel() != 1:
        raise MisfitError(f"optimizer state 'step' must be one number, not {tuple(count.shape)}")
    if count.dim() or count.requires_grad:
        count = count.detach().reshape(())
    return moved(count.to(step_dtype(count)), device)


def _new_moments(
    rule: Rule,
    formats: list[Format],
    options: Mapping[str, Any],
    param: Tensor,
    scalar_device: torch.device,
) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for format in formats:
        initial = options.get(rule.moments[format.name].initial or "")
        if initial:
            dtype = torch.promote_types(param.dtype, torch.float32)
            value = torch.empty_like(param, dtype=dtype)
            sharding.local(value).fill_(initial)
            state |= layouts.encoded({format: value}, param)
        else:
            state |= {column.key: layouts.zeros(column, param) for column in format.columns}
        if "first" in rule.supplied:
            scalar = torch.ones((), dtype=torch.float32, device=scalar_device)
            setattr(state[format.columns[0].key], UNWRITTEN, scalar)
    return state


def completed(
    rule: Rule,
    layout: Storage,
    options: Mapping[str, Any],
    old: Mapping[str, Any],
    param: Tensor,
    scalar_device: torch.device,
) -> dict[str, Any]:
    """The state that a step needs. It raises where the old one cannot be what the user meant."""
    old = unpaired(old, param)
    found = stored_moments(rule, old, param)
    wanted = {format.name: format for format in layout.moments}
    found = {name: format for name, format in found.items() if name in wanted}
    for name, format in found.items():
        if isinstance(format, Coded) != isinstance(wanted[name], Coded):
            raise MisfitError(f"optimizer state {name!r} is not in its state_dtype. {_CONVERT}")
        if not isinstance(format, Coded):
            _check_column(wanted[name].columns[0], old, param, ())
    state: dict[str, Any] = {STEP: 0} if layout.counts_steps else {}
    state |= converted(found, wanted, old, param)  # only if the parameter's layout has changed
    missing = [format for name, format in wanted.items() if name not in found]
    state |= _new_moments(rule, missing, options, param, scalar_device)
    for column in layout.weight.columns:
        if column.key != WEIGHT and column.key not in state:
            state[column.key] = layouts.zeros(column, param)
    if layout.ema and EMA not in state:
        weight = layouts.decoded(layout.weight, state, param)
        state |= layouts.encoded({layout.ema: weight}, param)
    for column in layout.columns:
        _check_column(column, state, param, layouts.block_order(param))
        check_memory(f"optimizer state {column.key!r}", state[column.key])
        state[column.key] = laid_out(state[column.key], param)
    if layout.counts_steps:
        state[STEP] = step_count(state[STEP], scalar_device)
    return state
