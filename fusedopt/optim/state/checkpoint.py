"""Checkpoints: what `state_dict` returns, and how a loaded one is made to fit the optimizer."""

import copy
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt.integrations import checkpoints
from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.features import buffers
from fusedopt.optim.options import EMA_BUFFERS, Group
from fusedopt.optim.rule import Rule
from fusedopt.optim.state import formats, in_place, layouts, unread_options, validation
from fusedopt.optim.state.exact_fit import ExactFit
from fusedopt.optim.state.formats import Format, Plain
from fusedopt.optim.state.layouts import EMA
from fusedopt.optim.state.validation import MASTER_KEYS, STEP, UNWRITTEN, step_device
from fusedopt.runtime.compat import torch_distributed, torch_state_dicts

StateDict = dict[str, Any]
_NO_TENSORS = frozenset([bool, int, float, str, type(None), tuple, list])


@dataclasses.dataclass
class Choices:
    """Which of `options.CHOICES` the user has made. The others follow a checkpoint."""

    given: frozenset[str] = frozenset()  # to the constructor, perhaps at their defaults
    adopted: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # by group

    def made(self, index: int, group: Group) -> set[str]:
        """Those that the constructor was given, or that were written into this group."""
        made, adopted = {*self.given}, self.adopted.get(index, {})
        for name in options.CHOICES:
            if name not in group or (name in adopted and adopted[name] == group[name]):
                continue
            # torch's classes fill in `fused` and `capturable`, whether or not they are given.
            if name in options.STORAGE or group[name] is not options.DEFAULTS[name]:
                made.add(name)
        return made


@dataclasses.dataclass
class Transient:
    """What saving and loading need to know that no copy of the optimizer inherits."""

    # Beside a user's hooks, saving and loading run as hooks too, which all threads share.
    lock: Any = dataclasses.field(default_factory=threading.RLock)
    loans: in_place.Loans = dataclasses.field(default_factory=in_place.Loans)
    marks: unread_options.Marks = dataclasses.field(default_factory=dict)
    captured: bool = False  # whether a CUDA graph has the state's addresses


def _members(optimizer: OptimizerCore, saved: StateDict) -> Iterable[tuple[Any, Tensor, int]]:
    """Each parameter that has saved state, once: its key there, itself, and its group's number."""
    members, states, saved_groups = {}, saved["state"], saved["param_groups"]
    for index, group in enumerate(optimizer.param_groups):
        for key, param in zip(saved_groups[index]["params"], group["params"], strict=True):
            if key in states:
                members[key] = key, param, index
    return members.values()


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


def _drop_marks(rule: Rule, entries: StateDict) -> None:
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


def _has_marks(states: Iterable[StateDict]) -> bool:
    for entries in states:
        for value in entries.values():
            if hasattr(value, UNWRITTEN):
                return True
    return False


@torch.no_grad()
def _convert_for_saving(optimizer: OptimizerCore, saved: StateDict, loans: in_place.Loans) -> None:
    for key, param, index in _members(optimizer, saved):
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
    if states and "first" in rule.supplied and _has_marks(states.values()):
        for key, entries in list(states.items()):
            if entries:
                _drop_marks(rule, entries)
                if not entries:
                    del states[key]
    if _needs_converting(optimizer.param_groups):
        _convert_for_saving(optimizer, saved, transient.loans)
    for group in groups:
        if "state_dtype" in group and type(dtype := group["state_dtype"]) is torch.dtype:
            # torch's distributed checkpoints refuse a dtype under `full_state_dict`.
            group["state_dtype"] = str(dtype).removeprefix("torch.")
    unread_options.mark(optimizer, transient.marks, groups)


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


def _from_another_library(optimizer: OptimizerCore, translated: StateDict) -> StateDict:
    """Complete a translated checkpoint of apex, bitsandbytes or timm with the live options."""
    groups = [
        {k: v for k, v in live.items() if k in optimizer.defaults and k not in options.CHOICES}
        | group
        for group, live in zip(translated["param_groups"], optimizer.param_groups, strict=True)
    ]
    for key, param, index in _members(optimizer, translated):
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
            for key, param, index in _members(optimizer, saved):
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


@torch.no_grad()
def exported(optimizer: OptimizerCore) -> StateDict:
    """A checkpoint that the same optimizer in torch.optim can load."""
    saved = optimizer.state_dict()
    for key, param, index in _members(optimizer, saved):
        rule = optimizer._fused_rule.for_group(optimizer.param_groups[index])
        dropped = EMA, *MASTER_KEYS, *[STEP] * (not rule.counts_steps)
        # torch's loader casts them to the parameter's dtype.
        entries = _decoded(rule, saved["state"][key], param)
        saved["state"][key] = {k: v for k, v in entries.items() if k not in dropped}
    ours = {*options.DEFAULTS, options.VERSION, EMA_BUFFERS} - optimizer._torch_options()
    groups = [{k: v for k, v in group.items() if k not in ours} for group in saved["param_groups"]]
    return {**saved, "param_groups": copy.deepcopy(groups)}
