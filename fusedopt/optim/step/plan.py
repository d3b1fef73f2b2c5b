"""The work of one step, prepared once and repeated for as long as the walk sees no change."""

import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.change_detection import NO_SLOT, UNPLANNED, Walk, Watched, WeightAddresses
from fusedopt.engine.dispatch import KERNELS, Device, Job, Work
from fusedopt.engine.rows import ALWAYS, Live, Row, scalar_dtype
from fusedopt.engine.tables import ArgumentBuffer
from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.features.skips import TALLY, SkipWatch
from fusedopt.optim.options import Group
from fusedopt.optim.state import sharding
from fusedopt.optim.state.validation import STEP
from fusedopt.optim.step import pipeline
from fusedopt.optim.step.batching import Batching
from fusedopt.optim.step.rounds import Round, rounds
from fusedopt.optim.step.routing import CPU
from fusedopt.runtime import build, cold_start
from fusedopt.runtime.compat import torch_optim
from fusedopt.tracing.program import off_host


class _DevicePlan:
    """What one device does in a step: its `uploads`, the norm's `measures`, then its `updates`."""

    def __init__(
        self,
        device: torch.device,
        batching: Batching,
        all_rounds: Sequence[Round],
        argument_buffer: ArgumentBuffer,
        groups: Sequence[Group],
        watch: SkipWatch | None,
    ) -> None:
        own_rounds = [each for each in all_rounds if each.device == device]
        batches = [pair for each in own_rounds for pair in each.batches.items()]
        backend = next((batch.backend for batch, _ in batches if batch.backend in KERNELS), None)
        self.device, self.engine = device, Device(device, backend, argument_buffer)
        self.stream = torch_optim.current_stream(device)
        self.controls: dict[str, Tensor] = {}
        if batching.scaling:
            shared = torch.zeros(len(pipeline.CONTROLS), dtype=scalar_dtype(device), device=device)
            self.controls = dict(zip(pipeline.CONTROLS, shared.unbind(), strict=True))
            self.controls["grad_scale"].fill_(1)
            self.summed = shared[: len(pipeline.SUMMED)]
        self.uploads = self.engine.uploads()
        self.updates: list[Work] = []
        self.idle_updates: list[Work] = []
        self.measures: list[Work] = []
        # A hyperparameter that is a device tensor is copied over its slot on the device.
        self.device_numbers = [
            (self.engine.memory.numbers[index * argument_buffer.per_group + each.slot], index, each)
            for index, group in enumerate(groups if backend else ())
            for each in batching.optimizer._fused_rule.hyperparameters
            if off_host(each.of(group))
        ]
        if batching.scaling.clips:
            parts = [(rows, batch.backend, batch.replicas) for batch, rows in batches]
            scale, total = self.controls["grad_scale"], self.controls["square_sum"]
            self.measures = self.engine.square_sum(parts, scale, total)
            self._add_clip_program(batching, backend or "torch", len(groups) - 1, watch)
        for row in (row for _, rows in batches for row in rows):
            row.scalar_state |= self.controls
        for each in own_rounds:
            self.updates += each.work(self.engine)
            if batching.has_idle_rows:
                self.idle_updates += each.idle_work(self.engine)

    def finish(self, module: ModuleType | None) -> None:
        """Wait for the kernels to compile."""
        for work in (self.uploads, self.measures, self.updates, self.idle_updates):
            work[:] = self.engine.finished(work, module)

    def _add_clip_program(
        self, batching: Batching, backend: str, group: int, watch: SkipWatch | None
    ) -> None:
        clipping, device = batching.optimizer._clipping, self.device
        reports = [clipping.grad_norm, clipping.skipped_steps]
        if watch is None:  # another device or plan reports the norm, so this writes to scratch
            reports = [torch.zeros_like(report, device=device) for report in reports]
            tally = reports[1].new_zeros(len(TALLY))
        else:
            # After this copy, torch reuses the pinned tally only when the stream is done with it.
            tally = watch.tally.to(device, non_blocking=True)
            if backend in KERNELS:  # these write to the host themselves, which saves a launch
                tally = watch.tally
        keys = (scalar.key for scalar in (pipeline.GRAD_NORM, pipeline.SKIPPED_STEPS, *TALLY))
        scalar_state = self.controls | dict(zip(keys, (*reports, *tally), strict=True))
        program = pipeline.clip_program(batching.optimizer._fused_rule, scalar_dtype(device))
        row = Row(ALWAYS, group, {}, scalar_state)
        self.updates += self.engine.update([Job(program, [row], backend, device == CPU)])
        if watch and tally is not watch.tally:
            self.updates.append(Work(lambda _: watch.tally.copy_(tally, non_blocking=True), False))

    def perform(self, work: list[Work], live: Live | None) -> None:
        stream = torch_optim.current_stream(self.device)
        for call, takes_live in work:
            call(live if takes_live else stream)

    def receive(self, groups: Sequence[Group], scaler: dict[str, Tensor]) -> None:
        """Copy in a GradScaler's tensors, and the hyperparameters that are device tensors."""
        pairs = [(self.controls[name], tensor) for name, tensor in scaler.items()]
        pairs += [(slot, each.of(groups[index])) for slot, index, each in self.device_numbers]
        sources = [sharding.shard(source).reshape(()) for _, source in pairs]
        torch_optim.foreach("copy_")([target for target, _ in pairs], sources)


class StepPlan:
    """The launches and tables of a step, and the walk that says whether they still fit.

    Between steps it holds addresses and tiny tensors, but no parameter, gradient or moment.
    A plan that clips reports its norm and its skips only if it is given a `watch`. One for a first
    step does not wait for the C++ module, and is `provisional` if it went without.
    """

    def __init__(
        self,
        batching: Batching,
        groups: Sequence[Group],
        watch: SkipWatch | None,
        in_capture: bool = False,
        first_step: bool = False,
    ) -> None:
        optimizer, batches = batching.optimizer, batching.batches
        rule, self.scope, self.watch = optimizer._fused_rule, batching.scope, watch
        all_rounds = rounds(batching)
        on_kernels = [
            row.ordinal
            for each in all_rounds
            for batch, rows in each.batches.items()
            if batch.backend in KERNELS
            for row in rows
        ]
        buffer = self.argument_buffer = ArgumentBuffer(
            len(groups), len(rule.hyperparameters), [*on_kernels, ALWAYS]
        )
        self.provisional = bool(on_kernels) and cold_start.is_building("walk") and first_step
        watches: dict[torch.device, SkipWatch | None] = {watch.device: watch} if watch else {}
        devices = dict.fromkeys([*watches, *(batch.device for batch in batches)])
        self.devices = [
            _DevicePlan(d, batching, all_rounds, buffer, groups, watches.get(d)) for d in devices
        ]
        # PyTorch's operators need no build.
        module = build.load("walk") if on_kernels and not self.provisional else None
        self.module = module
        for plan in self.devices:
            plan.finish(module)
        self.clips = batching.scaling.clips
        self.gpus = [plan for plan in self.devices if plan.device.type == "cuda"]
        self.size, self.delegated = len(batching.params), dict(batching.delegated)
        self.ordinals = {row.ordinal for rows in batches.values() for row in rows}
        self.ordinals.update(*self.delegated.values())
        # A graph would replay the kernels of such a step, but not what its host did.
        self.uses_host = bool(self.delegated) or any(
            batch.scalar_device == CPU and (batch.device == CPU or rows[0].scalar_state)
            for batch, rows in batches.items()
            if batch.backend in ("torch", "cpp")
        )
        special = any(sharding.is_dtensor(p) or p.is_complex() for p in batching.params)
        self.unwrap = sharding.local if special else None
        self.sent: bytes | None = None  # the argument buffer as the devices hold it
        self.in_graph, self.made_in_capture = False, in_capture
        counts = [row.scalar_state.get(STEP) for rows in batches.values() for row in rows]
        self.counters = counts, optimizer._clipping.grad_norm, optimizer._clipping.skipped_steps
        self.averages = any(batch.recipe.storage.ema for batch in batches)
        self.needs_gradients = self.averages and not batching.has_idle_rows
        # A changed number needs no new plan, so `read` checks the ranges of our own options.
        self.checked = [
            (index, hyperparameter.key, number)
            for hyperparameter in rule.hyperparameters
            if hyperparameter.key in options.DEFAULTS
            for index, group in enumerate(groups)
            if (number := hyperparameter.of(group)) is not None and not off_host(number)
        ]
        self.groups: Sequence[Group] = ()
        self.live: Any = None

        batching.commit()
        slots = dict.fromkeys(self.ordinals, NO_SLOT) | buffer.places
        enablers = [moment.when for moment in rule.moments.values() if moment.when]
        numbers = {hyperparameter.key for hyperparameter in rule.hyperparameters}
        switches = ({*pipeline.SWITCHES, *enablers} - numbers) | set(rule.switches)
        watched = Watched(
            switches=tuple(switches),
            hyperparameters=rule.hyperparameters,
            state_keys=tuple(batching.state_keys),
            places=[slots.get(ordinal, UNPLANNED) for ordinal in range(len(batching.params))],
            argument_buffer=buffer.host if on_kernels else None,
            exact=special
            or any(each.stacks for each in all_rounds)
            or any(b.backend in KERNELS or b.recipe.storage.has_noise for b in batches),
            unwrap=sharding.described,
        )
        self.walk: Any = (module.Walk if module else Walk)(watched, groups, optimizer.state)
        work = [item for plan in self.devices for item in (*plan.measures, *plan.updates)]
        self.needs_live = not module or bool(self.delegated) or any(w.takes_live for w in work)
        self.uploads, self.addresses = bool(on_kernels), WeightAddresses(batching.params)

    def on_its_streams(self) -> bool:
        """Whether each GPU's current stream is the one that the tables belong to."""
        return all(plan.stream == torch_optim.current_stream(plan.device) for plan in self.gpus)

    def enter_graph(self, groups: Sequence[Group]) -> None:
        """Keep what replays use while the weights exist: a graph can outlive its optimizer.

        Tables that were made in the capture are the graph's own temporaries, which each replay
        fills. To keep one would keep the graph's memory after the graph is gone.
        """
        if self.watch:
            self.watch.enter_graph()
        self.in_graph, kept = True, self.counters if self.made_in_capture else self
        for param in (p for group in groups for p in group["params"] if p.grad is not None):
            weakref.finalize(sharding.shard(param).untyped_storage(), lambda kept: None, kept)

    def read(self, state: Any, groups: Sequence[Group], capturing: bool) -> list[int] | None:
        """Begin a step, which `release` must end. Returns None if the plan no longer fits.

        Otherwise it returns the ordinals of the parameters that have a gradient but no row.
        """
        self.groups = groups
        live = self.live = Live(groups, state, self.unwrap) if self.needs_live else None
        missed = self.walk.read(groups, state, live)
        if missed is None and not capturing and self._follow(groups):
            missed = self.walk.read(groups, state, live)
        if missed is None or (self.needs_gradients and self.walk.idle):
            return None
        for index, name, checked in self.checked:
            if groups[index][name] is not checked or isinstance(checked, Tensor):
                options.check({name: groups[index][name]})
        return missed

    def release(self) -> None:
        """End a step, and let go of its tensors."""
        self.groups, self.live = (), None
        self.walk.release()

    def send(self, optimizer: OptimizerCore, scaler: dict[str, Tensor]) -> None:
        """Give the devices all that differs from step to step."""
        if self.delegated:  # first, because torch's code may still refuse its input
            optimizer._step_with_torch(self._delegated_groups(self.live))
        if self.uploads:
            contents = self.argument_buffer.used.tobytes()
            if contents != self.sent or self.in_graph:  # a replay overwrites the devices' copies
                for plan in self.devices:
                    plan.perform(plan.uploads, self.live)
                self.sent = contents
        for plan in self.devices:
            if scaler or plan.device_numbers:
                plan.receive(self.groups, scaler)

    def update(self) -> None:
        """Write the weights and their state."""
        for plan in self.devices:
            plan.perform(plan.updates, self.live)
            if plan.idle_updates and self.walk.idle:
                plan.perform(plan.idle_updates, self.live)

    def _follow(self, groups: Sequence[Group]) -> bool:
        """Follow weights that have moved. A graph's tables must stay as they were captured."""
        params = [param for group in groups for param in group["params"]]
        if self.in_graph or (addresses := self.addresses.new_addresses(params)) is None:
            return False
        for plan in self.devices:
            plan.engine.follow(addresses)
        self.walk.expect(addresses)
        return True

    def _delegated_groups(self, live: Live) -> list[dict[str, Any]]:
        plain = {"fused": None, "capturable": False, "foreach": False}
        return [
            {**live.groups[index], **plain, "params": [live.params[i] for i in ordinals]}
            for index, ordinals in self.delegated.items()
        ]


def run(plans: Sequence[StepPlan], optimizer: OptimizerCore, scaler: dict[str, Tensor]) -> None:
    """Take one step with plans that have been read, and that share no parameter."""
    for plan in plans:
        plan.send(optimizer, scaler)
    if plans[0].clips:
        _measure(plans)
    for plan in plans:
        plan.update()


def _measure(plans: Sequence[StepPlan]) -> None:
    """Leave the global sum of squared gradients, and any scaler's overflow, on every device."""
    sums = []
    for plan in plans:
        for device in plan.devices:
            device.perform(device.measures, plan.live)
            sums.append(device.summed)
    total, *others = sums
    for other in others:
        total += other.to(total.dtype).to(total.device)
    for group in plans[0].scope.groups:
        dist.all_reduce(total, group=group)
    for other in others:
        other.copy_(total)
