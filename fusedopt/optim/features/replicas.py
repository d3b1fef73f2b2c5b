"""Decides whether the ranks of a DistributedDataParallel may divide a step's orthogonalizations.

They may only if all take the step, and with the same matrices. Plain tensors say neither, so:

1. Every step needs a pass through the wrapper that averaged the gradients. That is a collective,
   so all ranks have made it.
2. Once, the ranks show in their store that each has the same optimizer. One that never comes
   costs the others a time-out there, where a collective would hang.
3. Every step compares checksums of the matrices. A GPU is waited for only while there is a doubt,
   as at a parameter's first gradient. Its other verdicts are read as they arrive.

A late verdict leaves a few steps with another rank's results. Only a wait could avoid that, since
the host launches the products. To drop those results on the device would be further from the truth:
the ranks still have most of their momentum in common.
"""

import collections
import functools
import hashlib
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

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


def _all_come(group: Any, description: str) -> bool:
    """Whether every rank of a group calls this with the same text. All that do get one answer."""
    digest = hashlib.sha256(f"{group.group_name} {description}".encode()).hexdigest()
    _meetings[digest] += 1
    store, key = group.get_group_store(), f"fusedopt/{digest}/{_meetings[digest]}"
    is_last = store.add(f"{key}/arrived", 1) == group.size()
    deadline = time.monotonic() + MEETING_SECONDS
    while not (is_last or store.check([key])) and time.monotonic() < deadline:
        time.sleep(0.005)
    return bool(store.compare_set(key, "", "all" if is_last else "some") == b"all")


def _checksums(buffer: Tensor) -> Tensor:
    """Integer sums of a 16-bit buffer's bits, which no order of summation changes."""
    whole = len(buffer) - len(buffer) % (4 * _CHECKSUMS)
    sums = buffer[:whole].view(torch.int64).view(-1, _CHECKSUMS).sum(0)
    return torch.cat([sums, buffer[whole:].view(torch.int16).long()])


class Replicas:
    """One optimizer's view of its data-parallel ranks. `group` is theirs in a step they share."""

    def __init__(self) -> None:
        self.group: Any = None
        # For each wrapper that has run since the last step, whether its last pass averaged.
        self.passes: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._groups: dict[tuple[Any, ...], Any] = {}  # what `_meet` has found
        self._confirmed = False  # whether a step has waited for its checksums, and they agreed
        self._seen: set[int] = set()  # the places of the parameters that have had a gradient
        self._waits = True  # whether this step does
        self._has_differed = False
        self._retired = False  # whether all ranks have stopped sharing
        self._alarms: dict[torch.device, tuple[Tensor, Tensor]] = {}  # there, and on the host
        _watch_all_wrappers()
        _watchers.add(self)

    def begin_step(self, groups: Sequence[Group]) -> None:
        """Choose `group` for this step, which `end_step` ends."""
        if not self.passes or self._retired:
            return self.doubt()  # a step alone may part the moments
        wrappers = [wrapper for wrapper, averaged in self.passes.items() if averaged]
        self.passes.clear()
        params = (param for group in groups for param in group["params"])
        running = {place for place, param in enumerate(params) if param.grad is not None}
        if not running <= self._seen:  # DDP does not average one that was frozen as it wrapped
            self._seen |= running
            self.doubt()
        key = *map(weakref.ref, wrappers), *(len(group["params"]) for group in groups)
        if key not in self._groups:
            self._groups[key] = self._meet(wrappers, groups)
        self.group = self._groups[key]
        if any(on_host.item() for _, on_host in self._alarms.values()):
            self._note_mixing()
        self._confirmed &= self.group is not None
        self._waits = self._has_differed or not self._confirmed

    def _note_mixing(self) -> None:
        if not self._has_differed:
            self._has_differed = True
            warnings.warn(
                "Muon's matrices have begun to differ between the ranks of DistributedDataParallel,"
                " so in the last few steps each rank applied some updates of the others. If you "
                "change gradients or state on single ranks, pass split_across_replicas=False.",
                stacklevel=2,
            )

    def doubt(self) -> None:
        """Make the next shared step wait for its checksums, as the first one does."""
        self._confirmed = False

    def end_step(self) -> None:
        self.group = None

    def _meet(self, wrappers: Sequence[Any], groups: Sequence[Group]) -> Any:
        """The process group that averages all gradients, if its ranks all have this optimizer.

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
        return found if found.size() > 1 and _all_come(found, repr(description)) else None

    def agree(self, buffer: Tensor) -> bool:
        """Whether the ranks go on to share this buffer. They all ask, and get one answer."""
        if buffer.is_cuda and cuda_driver.capturing():  # no replay could act on a verdict
            return not self._waits
        waits = self._waits or not buffer.is_cuda
        sums = _checksums(buffer)
        # If any two ranks differ, each finds a maximum that is not its own.
        mine = torch.cat([sums, ~sums, sums.new_full((1,), not waits)])
        largest = mine.clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        differ = (largest[:-1] != mine[:-1]).any()
        if not waits:
            self._report_later(differ)
        elif not differ:
            self._confirmed |= bool(sums.any())  # a skipped step leaves zeros, and shows nothing
        elif not largest[-1]:  # every rank has waited, so all know that they stop here
            self._retired, self.group = True, None
        else:
            self._note_mixing()
        return not self._retired

    def _report_later(self, differ: Tensor) -> None:
        if differ.device not in self._alarms:
            on_host = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
            self._alarms[differ.device] = torch.zeros_like(differ), on_host
        on_device, on_host = self._alarms[differ.device]
        on_host.copy_(on_device.logical_or_(differ), non_blocking=True)
