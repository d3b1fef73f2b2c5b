"""Checks a checkpoint, and makes it fit the optimizer that loads it."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt.integrations import checkpoints
from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.features import buffers
from fusedopt.optim.options import EMA_BUFFERS, Group
from fusedopt.optim.state import formats, in_place, layouts, validation
from fusedopt.optim.state.checkpoint import Choices, StateDict, Transient, members
from fusedopt.optim.state.exact_fit import ExactFit
from fusedopt.optim.state.formats import Format
from fusedopt.optim.state.layouts import EMA
from fusedopt.optim.state.validation import MASTER_KEYS, STEP, step_device
from fusedopt.runtime.compat import torch_distributed, torch_state_dicts

_NO_TENSORS = frozenset([bool, int, float, str, type(None), tuple, list])


def _from_another_library(optimizer: OptimizerCore, translated: StateDict) -> StateDict:
    """Complete a translated checkpoint of apex, bitsandbytes or timm with the live options."""
    groups = [
        {k: v for k, v in live.items() if k in optimizer.defaults and k not in options.CHOICES}
        | group
        for group, live in zip(translated["param_groups"], optimizer.param_groups, strict=True)
    ]
    for key, param, index in members(optimizer, translated):
        moments = (v for k, v in translated["state"][key].items() if k != STEP)
        if param.dtype is torch.bfloat16 and any(m.dtype is torch.float32 for m in moments):
            groups[index]["state_dtype"] = torch.float32  # or loading would round them
    return {**translated, "param_groups": groups}


def _merged_group(
    optimizer: OptimizerCore, saved: Group, live: Group, chosen: set[str]
) -> dict[str, Any]:
    version = saved.get(options.VERSION, formats.VERSION)
    if version != formats.VERSION:
        raise ValueError(
            f"this checkpoint has fusedopt storage version {version!r}, and this release reads "
            f"only version {formats.VERSION}. Upgrade fusedopt."
        )
    optimizer._check_saved_group(saved, live)
    # The checkpoint's options stand, but for those that were chosen. Ours stay where it has none.
    group = {**saved}
    for name in optimizer._lasting_keys().intersection(live):
        group.setdefault(name, live[name])
    for name in optimizer._fused_rule.for_group(group).numbers:
        if name not in group and name != "momentum":
            raise ValueError(
                f"this is no checkpoint of {type(optimizer).__name__}: its groups lack {name!r}"
            )
    for name in chosen:
        if name in live:
            group[name] = live[name]
        else:
            group.pop(name, None)
    if not _NO_TENSORS.issuperset(map(type, live.values())):
        for name, value in live.items():  # a graph can follow a learning rate only on its GPU
            if isinstance(value, Tensor) and value.is_cuda and isinstance(group.get(name), Tensor):
                group[name] = group[name].to(value.device)
    options.check(group)
    optimizer._refuse_unread(group)
    optimizer._check_group(group)
    options.stamp(group)
    return group


def _fit_buffer_average(optimizer: OptimizerCore, groups: list[dict[str, Any]]) -> None:
    """The average of the buffers needs the model that they belong to."""
    saved = [group.pop(EMA_BUFFERS) for group in groups if EMA_BUFFERS in group]
    average = optimizer._buffer_average
    if average is None or (group := buffers.averaging_group(groups)) is None:
        return
    blank = average.blank()
    sizes = [0 if each is None else len(each) for each in (*saved[:1], blank)]
    if len(set(sizes)) > 1:
        raise validation.MisfitError(
            f"this checkpoint averages {sizes[0]} buffer elements, and the model has {sizes[1]}"
        )
    if blank is not None:
        group[EMA_BUFFERS] = blank.copy_(saved[0].detach()) if saved else blank


@torch.no_grad()
def _fitted_state(
    optimizer: OptimizerCore, group: Group, saved: Mapping[str, Any], param: Tensor
) -> dict[str, Any]:
    rule = optimizer._fused_rule.for_group(group)
    layout = layouts.storage_for(rule, group, param)
    ours = {column.key: column for column in layout.columns}
    unused = {*MASTER_KEYS, *[EMA] * torch_distributed.is_fsdp1_shard(param)} - ours.keys()
    entries = {
        key: value.to(param.device) if isinstance(value, Tensor) and key != STEP else value
        for key, value in validation.unpaired(saved, param).items()
        if key not in unused
    }
    found = validation.stored_moments(rule, entries, param)
    wanted: dict[str, Format] = found | {format.name: format for format in layout.moments}
    sparse = any(entries[f.columns[0].key].is_sparse for f in found.values())
    if sparse and any(format.columns != wanted[name].columns for name, format in found.items()):
        entries |= {name: entries[name].to_dense() for name in found}
    entries = validation.converted(found, wanted, entries, param)
    for key in (EMA, *MASTER_KEYS):
        if key in entries:
            validation.check_fit(f"optimizer state {key!r}", entries[key], param, param.shape)
    if EMA in entries:
        entries[EMA] = entries[EMA].to(torch.promote_types(param.dtype, torch.float32))
    # Lay the state out now: the next step may be captured in a graph, and then cannot move it.
    for key in ours.keys() & entries.keys():
        if not entries[key].is_sparse:
            entries[key] = validation.laid_out(entries[key], param)
    if STEP in entries:
        device = param.device if param.is_cuda else step_device(group, param)
        entries[STEP] = validation.step_count(entries[STEP], device)
    return entries


def _sizes(groups: Iterable[Group]) -> list[int]:
    return [len(group["params"]) for group in groups]


class Loading:
    """One call of `load_state_dict`: `take`, which changes nothing, torch's part, then `put`."""

    def __init__(self, choices: Choices, transient: Transient) -> None:
        self.choices, self.transient = choices, transient
        self.states: dict[Tensor, dict[str, Any]] = {}

    def run(
        self, optimizer: OptimizerCore, inherited: Callable[[StateDict], None], saved: StateDict
    ) -> None:
        """Load a checkpoint. `inherited` is the method of torch's class."""
        if not torch_state_dicts.loads_unobserved(optimizer, inherited):
            # Our hooks run between the user's, so that those see the whole state.
            with (
                optimizer.register_load_state_dict_pre_hook(self.take),  # type: ignore[arg-type]
                optimizer.register_load_state_dict_post_hook(self.put, prepend=True),  # type: ignore[arg-type]
            ):
                return inherited(saved)
        rest = self.take(optimizer, saved)
        if rest is saved or rest["state"]:
            inherited(rest)
        else:
            torch_state_dicts.load_groups(optimizer, rest["param_groups"])
        self.put(optimizer)

    def take(self, optimizer: OptimizerCore, saved: StateDict) -> StateDict:
        """Fit the checkpoint, and keep back from torch the state that it must not cast."""
        self.old_state, self.old_groups = optimizer.state, optimizer.param_groups
        self.chosen = [*map(self.choices.made, itertools.count(), self.old_groups)]
        translated = checkpoints.translated(saved, type(optimizer))  # its errors say more
        fits = _sizes(saved["param_groups"]) == _sizes(self.old_groups)
        if not fits or optimizer.defaults.get("differentiable"):
            return saved  # torch loads it, or raises its own error for a wrong size
        if translated is not None:
            saved = _from_another_library(optimizer, translated)
        triples = saved["param_groups"], self.old_groups, self.chosen
        groups = [*map(_merged_group, itertools.repeat(optimizer), *triples)]
        _fit_buffer_average(optimizer, groups)
        if rest := dict(saved["state"]):
            exact = [ExactFit(optimizer._fused_rule.for_group(group), group) for group in groups]
            for key, param, index in members(optimizer, saved):
                if exact[index].holds(rest[key], param):
                    self.states[param] = dict(rest.pop(key))
                elif layouts.has_formats(param):
                    fitted = _fitted_state(optimizer, groups[index], rest.pop(key), param)
                    self.states[param] = fitted
        if self.transient.captured:  # a replay goes on to use state that the checkpoint may lack
            for group, old in zip(groups, self.old_groups, strict=True):
                for param in old["params"]:
                    if param.is_cuda and self.old_state.get(param) and layouts.has_formats(param):
                        self.states[param] = self._completed(optimizer, group, param)
        return {**saved, "state": rest, "param_groups": groups}

    @torch.no_grad()
    def _completed(self, optimizer: OptimizerCore, group: Group, param: Tensor) -> StateDict:
        rule, settings = optimizer._fused_rule.for_group(group), {**optimizer.defaults, **group}
        layout, loaded = layouts.storage_for(rule, group, param), self.states.get(param, {})
        return validation.completed(rule, layout, settings, loaded, param, param.device)

    def put(self, optimizer: OptimizerCore) -> None:
        """Put the state in place, once torch has accepted the rest."""
        optimizer.state.update(self.states)
        if optimizer._buffer_average:
            optimizer._buffer_average.loaded()
        for index, group in enumerate(optimizer.param_groups):
            adopted = self.choices.adopted[index] = {}
            for name in options.CHOICES:
                if name in group and name not in self.chosen[index]:
                    adopted[name] = group[name]
        if optimizer._clipping.on and torch.cuda.is_initialized():  # a capture may come next
            optimizer._clipping.move_beside(
                [p for g in optimizer.param_groups for p in g["params"]]
            )
        if self.transient.captured:
            self._reuse_memory(optimizer)

    def _reuse_memory(self, optimizer: OptimizerCore) -> None:
        overwriter = in_place.Overwriter(self.transient.loans)
        for param, entries in self.states.items():
            old = self.old_state.get(param, {})
            for key in entries.keys() & old.keys():
                entries[key] = old[key] = overwriter.state(old[key], entries[key])
        read = {
            EMA_BUFFERS,
            *(hyperparameter.key for hyperparameter in optimizer._fused_rule.hyperparameters),
        }
        for group, old in zip(optimizer.param_groups, self.old_groups, strict=True):
            for name in group.keys() & old.keys() & read:
                group[name] = overwriter.option(old[name], group[name])
