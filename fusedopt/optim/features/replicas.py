"""Decides whether the ranks of a DistributedDataParallel may divide a step's orthogonalizations.

They may only if all take the step, and with the same matrices. Plain tensors say neither, so:

1. Every step needs a pass through the wrapper that averaged the gradients. That is a collective,
   so all ranks have made it.
2. The ranks meet in their store, once to show that each has the same optimizer, and then at every
   step. One that never comes costs the others a time-out there, where a collective would hang.
3. Every step compares checksums of the matrices, and waits for the verdict. The host launches the
   products, so a later verdict would leave some steps with another rank's results.

After one failure each rank does its own work for good. A user who vouches for the ranks gets only
the first meeting.
"""

import collections
import contextlib
import datetime
import functools
import hashlib
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fusedopt.integrations import parallelism
from fusedopt.optim.options import Group
from fusedopt.runtime import cuda_driver
from fusedopt.runtime.compat import torch_distributed, torch_optim

MEETING_SECONDS = 10.0  # the ranks have just left one all-reduce, and a time-out only costs speed
_CHECKSUMS = 251  # a prime, so that equal values in other places give other sums
_SETTINGS = ("use_muon", "flatten", "ns_steps", "ns_coefficients", "eps")

_watchers: "weakref.WeakSet[Replicas]" = weakref.WeakSet()
_watched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()
_meetings: collections.Counter[str] = collections.Counter()


@torch_optim.never_compiled
def _note_forward(wrapper: Any, *_: object) -> None:
    if torch.is_grad_enabled():
        averages = wrapper.require_backward_grad_sync
        averages = averages and not torch_distributed.may_have_uneven_inputs(wrapper)
        for replicas in _watchers:
            replicas.passes[wrapper] = averages
            replicas.pass_counts[wrapper.process_group.group_name] += averages


def _watch(module: nn.Module, *_: object) -> None:
    if isinstance(module, DistributedDataParallel) and module not in _watched:
        _watched.add(module)
        module.register_forward_hook(_note_forward)


@functools.cache
def _watch_all_wrappers() -> None:
    """Hook those that exist, and each later one as it takes its module."""
    nn.modules.module.register_module_module_registration_hook(_watch)
    for wrapper in parallelism.instances(DistributedDataParallel):
        _watch(wrapper)


class _Party(NamedTuple):
    """Ranks that have the same optimizer."""

    group: Any
    key: str  # the start of their keys in the store
    device: torch.device  # on which this rank averages its gradients


def _digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


def _await_backward(device: torch.device) -> None:
    """Wait until the gradients are averaged, and so until every rank is about to step.

    The host runs ahead. Another rank may still be a long way back, as when it writes a checkpoint.
    """
    if device.type != "cpu" and not (device.type == "cuda" and cuda_driver.capturing()):
        torch.accelerator.current_stream(device).synchronize()


def _all_come(party: _Party, key: str, spent_key: str | None = None) -> bool:
    """Whether every rank calls this with the key. All that do get one answer.

    If so, all are past the earlier meeting at `spent_key`, which is deleted.
    """
    store = party.group.get_group_store()
    with contextlib.suppress(RuntimeError):  # the rank that hosts the store has ended
        if is_last := store.add(f"{key}/arrived", 1) == party.group.size():
            for each in (spent_key, f"{spent_key}/arrived") if spent_key else ():
                store.delete_key(each)
        else:
            _await_backward(party.device)
            with contextlib.suppress(RuntimeError):  # a time-out
                store.wait([key], datetime.timedelta(seconds=MEETING_SECONDS))
        return bool(store.compare_set(key, "", "all" if is_last else "some") == b"all")
    return False


def _checksums(buffer: Tensor) -> Tensor:
    """Integer sums of a 16-bit buffer's bits, which no order of summation changes."""
    whole = len(buffer) - len(buffer) % (4 * _CHECKSUMS)
    sums = buffer[:whole].view(torch.int64).view(-1, _CHECKSUMS).sum(0)
    return torch.cat([sums, buffer[whole:].view(torch.int16).long()])


class Replicas:
    """One optimizer's view of its data-parallel ranks. `group` is theirs in a step they share."""

    def __init__(self, checks: bool) -> None:
        self.checks = checks
        self.group: Any = None
        # For each wrapper that has run since the last step, whether its last pass averaged.
        self.passes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        # By process group, all passes that averaged. They tell a step from one that was left out.
        self.pass_counts: collections.Counter[str] = collections.Counter()
        self._parties: dict[tuple[Any, ...], _Party | None] = {}  # what `_meet` has found
        self._step_count = 0
        self._last_key: str | None = None
        self._retired = False
        _watch_all_wrappers()
        _watchers.add(self)

    def begin_step(self, groups: Sequence[Group], state: Mapping[Tensor, Any]) -> None:
        """Choose `group` for this step, which `end_step` ends."""
        if not self.passes or self._retired:
            return
        wrappers = [wrapper for wrapper, averaged in self.passes.items() if averaged]
        self.passes.clear()
        if self.checks and torch.cuda.is_initialized() and cuda_driver.capturing():
            return  # no replay could act on a verdict
        key = *map(weakref.ref, wrappers), *(len(group["params"]) for group in groups)
        if key not in self._parties:
            self._parties[key] = self._meet(wrappers, groups)
        party = self._parties[key]
        if party and (not self.checks or self._all_step(party, groups, state)):
            self.group = party.group

    def _all_step(
        self, party: _Party, groups: Sequence[Group], state: Mapping[Tensor, Any]
    ) -> bool:
        """Whether every rank takes this step, and will make the same collectives in it."""
        settings = [[group.get(name) for name in _SETTINGS] for group in groups]
        rows = bytes(
            param.requires_grad + 2 * (param.grad is None) + 4 * bool(state.get(param))
            for group in groups
            for param in group["params"]
        )
        self._step_count += 1
        counts = self.pass_counts[party.group.group_name], self._step_count
        key = f"{party.key}/{_digest((counts, settings, rows))}"
        self._retired = not _all_come(party, key, self._last_key)
        self._last_key = key
        if self._retired:
            warnings.warn(
                "some rank of DistributedDataParallel did not join this step of Muon within "
                f"{MEETING_SECONDS:g} seconds, so from now on each rank orthogonalizes all its "
                "matrices. If ranks step differently on purpose, pass split_across_replicas=False.",
                stacklevel=2,
            )
        return not self._retired

    def end_step(self) -> None:
        self.group = None

    def _meet(self, wrappers: Sequence[Any], groups: Sequence[Group]) -> _Party | None:
        """The ranks that average all gradients, if they all have this optimizer.

        AdamW's count too. Through a clip or an overflow, one that differs could at any step give
        its rank other matrices, or make it leave the step out.
        """
        places = {
            param: (wrapper.process_group, index)
            for wrapper in wrappers
            for index, param in enumerate(torch_distributed.averaged_parameters(wrapper))
        }
        process_groups, description = set(), []
        for group in groups:
            description.append([group.get(name) for name in _SETTINGS])
            for param in (p for p in group["params"] if p.requires_grad or p.grad is not None):
                process_group, index = places.get(param, (None, None))
                process_groups.add(process_group)
                description.append([index, param.shape, param.device.type, param.grad is None])
        if len(process_groups) != 1 or (found := process_groups.pop()) is None:
            return None
        device = next(param.device for param, place in places.items() if place[0] is found)
        digest = _digest((found.group_name, description))
        _meetings[digest] += 1
        party = _Party(found, f"fusedopt/{digest}/{_meetings[digest]}", device)
        return party if found.size() > 1 and _all_come(party, party.key) else None

    def agree(self, buffer: Tensor) -> bool:
        """Whether the ranks go on to share this buffer. They all ask, and get one answer."""
        if self.checks:
            sums = _checksums(buffer)
            # If any two ranks differ, each finds a maximum that is not its own.
            mine = torch.cat([sums, ~sums])
            largest = mine.clone()
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
            if not torch.equal(largest, mine):
                self._retired, self.group = True, None
        return not self._retired
