"""Checkpoints: what `state_dict` hands over, and how any of them is made to fit an optimizer."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedopt.optim import formats, options, sharding, state, storage
from fusedopt.optim.formats import Format, Plain
from fusedopt.optim.routing import Group
from fusedopt.optim.state import MASTER_KEYS, STEP, UNWRITTEN, step_device
from fusedopt.optim.storage import EMA

if TYPE_CHECKING:
    from fusedopt.optim.base import FusedOptimizer

StateDict = dict[str, Any]


def _members(optimizer: "FusedOptimizer", saved: StateDict) -> Iterator[tuple[Any, Tensor, int]]:
    """Each parameter that has saved state: its key there, itself, and the number of its group."""
    pairs = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    for index, (saved_group, group) in enumerate(pairs):
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            if key in saved["state"]:
                yield key, param, index


def _has_16_bit_integers(key: object) -> bool:
    return key == MASTER_KEYS[0] or f"_{formats.CodedSquares.tag}_header" in str(key)


def _as_byte_pairs(tensor: Tensor) -> Tensor:
    """A view of int16 as two bytes each. Neither NCCL nor gloo can gather int16."""
    part = sharding.shard(tensor).unsqueeze(-1).view(torch.uint8)
    return sharding.sharded_like(tensor, part, (*tensor.shape, 2))


def _unpaired(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Saved state, with what `_as_byte_pairs` made as int16 again."""
    result = dict(entries)
    for key in filter(_has_16_bit_integers, entries):
        pairs = entries[key]
        if not isinstance(pairs, Tensor) or (pairs.dtype, pairs.shape[-1:]) != (torch.uint8, (2,)):
            raise state.MisfitError(f"optimizer state {key!r} must hold pairs of bytes")
        low, high = sharding.shard(pairs).unbind(-1)
        part = high.view(torch.int8).short().mul_(256).add_(low)
        result[key] = sharding.sharded_like(pairs, part, pairs.shape[:-1])
    return result


def handed_over(optimizer: "FusedOptimizer", saved: StateDict) -> None:
    """Make torch's packed state look as torch's own would, without touching the live state."""
    rule = optimizer.fused_rule
    for key, param, index in _members(optimizer, saved):
        live = saved["state"][key]
        entries = {k: _as_byte_pairs(v) if _has_16_bit_integers(k) else v for k, v in live.items()}
        if isinstance(entries.get(STEP), Tensor):
            entries[STEP] = entries[STEP].to(step_device(optimizer.param_groups[index], param))
        for format in filter(None, (storage.stored_format(rule, n, live) for n in rule.moments)):
            first = live.get(format.columns[0].key)
            if hasattr(first, UNWRITTEN):
                entries[format.columns[0].key] = first.detach()  # without the attribute
                for column in format.columns if getattr(first, UNWRITTEN) else ():
                    del entries[column.key]
        saved["state"][key] = entries
        if live and not entries:
            del saved["state"][key]


def _merged_group(optimizer: "FusedOptimizer", saved: Group, live: Group) -> dict[str, Any]:
    version = saved.get(options.VERSION, formats.VERSION)
    if version != formats.VERSION:
        raise ValueError(
            f"this checkpoint has fusedopt storage version {version!r}, and this release reads "
            f"only version {formats.VERSION}. Upgrade fusedopt."
        )
    rule, theirs = optimizer.fused_rule, optimizer.torch_options()
    missing = [name for name in rule.options if name not in (*saved, *rule.switches, "momentum")]
    if missing:
        name = type(optimizer).__name__
        raise ValueError(f"this is no checkpoint of {name}: its groups lack {missing[0]!r}")
    kept = {name: live[name] for name in options.DEFAULTS if name in live and name not in theirs}
    group = kept | {name: value for name, value in saved.items() if name not in options.STORAGE}
    group |= {name: live[name] for name in options.STORAGE if name in live}
    options.check(group)
    options.stamp(group)
    return group


def _fitted_state(
    optimizer: "FusedOptimizer", group: Group, saved: Mapping[str, Any], param: Tensor
) -> dict[str, Any]:
    rule, layout = optimizer.fused_rule, storage.storage_for(optimizer.fused_rule, group, param)
    ours = {column.key: column for column in layout.columns}
    entries = {
        key: value.to(param.device) if isinstance(value, Tensor) and key != STEP else value
        for key, value in _unpaired(saved).items()
        if key in ours or key not in MASTER_KEYS
    }
    found = state.stored_moments(rule, entries, param)
    wanted: dict[str, Format] = found | {format.name: format for format in layout.moments}
    sparse = any(entries[f.columns[0].key].is_sparse for f in found.values())
    if sparse and any(format.columns != wanted[name].columns for name, format in found.items()):
        entries |= {name: entries[name].to_dense() for name in found}
    entries = state.converted(found, wanted, entries, param)
    for key in (EMA, *MASTER_KEYS):
        if key in entries:
            state.check_fit(f"optimizer state {key!r}", entries[key], param, param.shape)
    if EMA in entries:
        entries[EMA] = entries[EMA].to(torch.promote_types(param.dtype, torch.float32))
    if STEP in entries:
        entries[STEP] = state.step_count(entries[STEP], step_device(group, param))
    return entries


def fitted(optimizer: "FusedOptimizer", saved: StateDict) -> tuple[StateDict, dict[Tensor, Any]]:
    """Split a checkpoint into what torch should load, and state that it must not cast."""
    sizes = (
        [len(group["params"]) for group in groups]
        for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if next(sizes) != next(sizes) or optimizer.defaults.get("differentiable"):
        return saved, {}  # torch has the words for a wrong size
    pairs = zip(saved["param_groups"], optimizer.param_groups, strict=True)
    groups = list(itertools.starmap(lambda *pair: _merged_group(optimizer, *pair), pairs))
    rest, states = dict(saved["state"]), {}
    with torch.no_grad():
        for key, param, index in _members(optimizer, saved):
            if storage.has_formats(param):
                states[param] = _fitted_state(optimizer, groups[index], saved["state"][key], param)
                rest.pop(key, None)
    return {**saved, "state": rest, "param_groups": groups}, states


@torch.no_grad()
def exported(optimizer: "FusedOptimizer") -> StateDict:
    """A checkpoint that the optimizer's namesake in torch.optim can load."""
    saved, rule = optimizer.state_dict(), optimizer.fused_rule
    for key, param, _ in _members(optimizer, saved):
        entries = _unpaired(saved["state"][key])
        found = state.stored_moments(rule, entries, param)
        # torch's loader casts them to the parameter's dtype.
        wide = {n: f if isinstance(f, Plain) else Plain(n, torch.float32) for n, f in found.items()}
        dropped = EMA, *MASTER_KEYS, *[STEP] * (not rule.counts_steps)
        entries = state.converted(found, wide, entries, param)
        saved["state"][key] = {k: v for k, v in entries.items() if k not in dropped}
    ours = {*options.DEFAULTS, options.VERSION} - optimizer.torch_options()
    groups = [{k: v for k, v in group.items() if k not in ours} for group in saved["param_groups"]]
    return {**saved, "param_groups": copy.deepcopy(groups)}
