"""What `state_dict` and `export_state_dict` return."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.options import EMA_BUFFERS, Group
from fusedopt.optim.rule import Rule
from fusedopt.optim.state import in_place, layouts, validation
from fusedopt.optim.state.checkpoint import StateDict, Transient, members
from fusedopt.optim.state.formats import Plain
from fusedopt.optim.state.layouts import EMA
from fusedopt.optim.state.validation import MASTER_KEYS, STEP, UNWRITTEN, step_device
from fusedopt.runtime.compat import torch_distributed, torch_state_dicts


def _decoded(rule: Rule, entries: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """The state with its 8-bit moments as fp32."""
    entries = validation.unpaired(entries, param)
    found = validation.stored_moments(rule, entries, param)
    wide = {n: f if isinstance(f, Plain) else Plain(n, torch.float32) for n, f in found.items()}
    return validation.converted(found, wide, entries, param)


def _for_fsdp1(optimizer: OptimizerCore, entries: StateDict, param: Tensor) -> StateDict:
    """FSDP1 regroups only state in its parameter's shape, all of one dtype and the same keys."""
    rule, groups = optimizer._fused_rule, optimizer.param_groups
    columns = [c for group in groups for c in layouts.storage_for(rule, group, param).columns]
    wide = torch.promote_types(param.dtype, torch.float32)  # it holds 16-bit integers exactly
    entries, keys = _decoded(rule, entries, param), {column.key for column in columns}
    for key in keys & {EMA, *MASTER_KEYS} - entries.keys():  # only another group keeps it
        entries[key] = param.detach().clone() if key == EMA else torch.zeros_like(param)
    if {column.dtype for column in columns} == {param.dtype}:
        return entries
    held = entries.keys() & {EMA, *MASTER_KEYS, *rule.moments}
    return entries | {key: entries[key].to(wide) for key in held}


def _drop_unwritten(rule: Rule, entries: StateDict) -> None:
    """Take the attribute `UNWRITTEN` out of a copied state, and the moments that it holds for."""
    for key, first in list(entries.items()):
        if (unwritten := getattr(first, UNWRITTEN, None)) is None:
            continue
        if unwritten.item():
            stored = [layouts.stored_format(rule, name, entries) for name in rule.moments]
            for column in (c for f in stored if f and f.columns[0].key == key for c in f.columns):
                del entries[column.key]
        elif first.is_cpu:  # only a CUDA graph's state can become unwritten again
            delattr(first, UNWRITTEN)
        else:
            entries[key] = first.detach()  # a new tensor object has no attributes


def _has_unwritten(states: Iterable[StateDict]) -> bool:
    for entries in states:
        for value in entries.values():
            if hasattr(value, UNWRITTEN):
                return True
    return False


@torch.no_grad()
def _convert_for_saving(optimizer: OptimizerCore, saved: StateDict, loans: in_place.Loans) -> None:
    for key, param, index in members(optimizer, saved):
        entries = saved["state"][key]
        if isinstance(entries.get(STEP), Tensor):
            entries[STEP] = entries[STEP].to(step_device(optimizer.param_groups[index], param))
        regrouped = (
            entries and torch_distributed.is_fsdp1_shard(param) and layouts.has_formats(param)
        )
        entries = _for_fsdp1(optimizer, entries, param) if regrouped else validation.paired(entries)
        saved["state"][key] = {k: loans.lend(v, alias=k == STEP) for k, v in entries.items()}
    for group in saved["param_groups"]:
        group.update({name: loans.lend(value, alias=True) for name, value in group.items()})


def _needs_converting(groups: Iterable[Group]) -> bool:
    """False in the usual case on a CPU, which spares `_convert_for_saving` for each parameter."""
    for group in groups:
        if options.has_own_formats(group) or torch_distributed.has_fsdp1_shard(group["params"]):
            return True
        for param in group["params"]:
            if not param.is_cpu:
                return True
    return False


def _prepare(transient: Transient, optimizer: OptimizerCore, saved: StateDict) -> None:
    """Make packed state look as torch's own would. Each parameter's dict in it must be a copy."""
    rule, states, groups = optimizer._fused_rule, saved["state"], saved["param_groups"]
    if states and "first" in rule.supplied and _has_unwritten(states.values()):
        for key, entries in list(states.items()):
            if entries:
                _drop_unwritten(rule, entries)
                if not entries:
                    del states[key]
    if _needs_converting(optimizer.param_groups):
        _convert_for_saving(optimizer, saved, transient.loans)
    for group in groups:
        if "state_dtype" in group and type(dtype := group["state_dtype"]) is torch.dtype:
            # torch's distributed checkpoints refuse a dtype under `full_state_dict`.
            group["state_dtype"] = str(dtype).removeprefix("torch.")
    transient.marks.put(optimizer, groups)


def _prepare_as_hook(transient: Transient, optimizer: OptimizerCore, saved: StateDict) -> None:
    """torch has packed the live dicts, and whatever the user keeps under keys of their own."""
    states = saved["state"]
    own = {key: states.pop(key) for key in list(states) if type(key) is not int}
    states.update({key: live.copy() for key, live in states.items()})
    _prepare(transient, optimizer, saved)
    states.update(own)


def save(
    optimizer: OptimizerCore, inherited: Callable[[], StateDict], transient: Transient
) -> StateDict:
    """The optimizer's state dict. `inherited` is the method of torch's class."""
    if (saved := torch_state_dicts.packed(optimizer, inherited)) is not None:
        _prepare(transient, optimizer, saved)
        return saved
    hook: Any = functools.partial(_prepare_as_hook, transient)
    with optimizer.register_state_dict_post_hook(hook, prepend=True):
        return inherited()


@torch.no_grad()
def exported(optimizer: OptimizerCore) -> StateDict:
    """A checkpoint that the same optimizer in torch.optim can load."""
    saved = optimizer.state_dict()
    for key, param, index in members(optimizer, saved):
        rule = optimizer._fused_rule.for_group(optimizer.param_groups[index])
        dropped = EMA, *MASTER_KEYS, *[STEP] * (not rule.counts_steps)
        # torch's loader casts them to the parameter's dtype.
        entries = _decoded(rule, saved["state"][key], param)
        saved["state"][key] = {k: v for k, v in entries.items() if k not in dropped}
    ours = {*options.DEFAULTS, options.VERSION, EMA_BUFFERS} - optimizer._torch_options()
    groups = [{k: v for k, v in group.items() if k not in ours} for group in saved["param_groups"]]
    return {**saved, "param_groups": copy.deepcopy(groups)}
