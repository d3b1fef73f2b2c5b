"""The work of one step, prepared once and repeated for as long as the walk sees no change."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.device import KERNELS, Device, Work
from fusedopt.engine.moves import Moves
from fusedopt.engine.program import off_host
from fusedopt.engine.rows import ALWAYS, Live, Row, scalar_dtype
from fusedopt.engine.tables import Words
from fusedopt.engine.walk import NO_WORD, UNPLANNED, Walk, Watched
from fusedopt.optim import sharding, stages
from fusedopt.optim.projection import UnitFactors
from fusedopt.optim.routing import CPU, Group
from fusedopt.optim.state import STEP
from fusedopt.optim.survey import Batch, Survey
from fusedopt.runtime import native, private

if TYPE_CHECKING:
    from fusedopt.optim.base import FusedOptimizer


class _DevicePlan:
    """What one device does in a step, in three phases."""

    def __init__(
        self, device: torch.device, survey: Survey, words: Words, groups: Sequence[Group]
    ) -> None:
        batches = {batch: rows for batch, rows in survey.batches.items() if batch.device == device}
        backend = next((batch.backend for batch in batches if batch.backend in KERNELS), None)
        self.device, self.engine = device, Device(device, backend, words)
        self.stream = private.current_stream(device)
        self.controls: dict[str, Tensor] = {}
        if survey.gate:
            cells = torch.zeros(len(stages.CONTROLS), dtype=scalar_dtype(device), device=device)
            self.controls = dict(zip(stages.CONTROLS, cells.unbind(), strict=True))
            self.controls["grad_scale"].fill_(1)
        self.uploads = self.engine.uploads()
        self.updates: list[Work] = []
        self.measures: list[Work] = []
        # Numbers in device tensors go over the uploaded ones without visiting the host.
        self.device_numbers = [
            (self.engine.memory.numbers[index * words.hypers + hyper.slot], index, hyper)
            for index, group in enumerate(groups if backend else ())
            for hyper in survey.optimizer.fused_rule.hypers
            if off_host(hyper.of(group))
        ]
        if survey.gate.clips:
            self._add_clipping(survey, batches, backend or "torch", len(groups) - 1)
        for batch in sorted(batches, key=lambda batch: batch.wave):
            self._add_update(batch, batches[batch], survey.params)

    def _add_clipping(
        self, survey: Survey, batches: dict[Batch, list[Row]], backend: str, group: int
    ) -> None:
        parts = [(rows, batch.backend, batch.replicas) for batch, rows in batches.items()]
        controls, clipping = self.controls, survey.optimizer.clipping
        self.measures = self.engine.square_sum(
            parts, controls["grad_scale"], controls["square_sum"]
        )
        reports = {
            stages.GRAD_NORM.key: clipping.grad_norm,
            stages.SKIPPED_STEPS.key: clipping.skipped_steps,
        }
        if clipping.grad_norm.device != self.device:  # the same verdict, which nobody reads here
            reports = {k: torch.zeros_like(v, device=self.device) for k, v in reports.items()}
        program = stages.verdict_program(survey.optimizer.fused_rule, scalar_dtype(self.device))
        row = Row(ALWAYS, group, {}, controls | reports)
        self.updates += self.engine.update(program, [row], backend, self.device == CPU)

    def _add_update(self, batch: Batch, rows: list[Row], params: Sequence[Tensor]) -> None:
        for row in rows:
            row.cells |= self.controls
        where = batch.backend, batch.cell_device == CPU
        self.updates += self.engine.update(stages.update_program(batch.recipe), rows, *where)
        if batch.recipe.projects:
            self.updates.append(Work(UnitFactors(batch.recipe.storage, rows, params), True))
            self.updates += self.engine.update(
                stages.projection_program(batch.recipe), rows, *where
            )

    def perform(self, work: list[Work], live: Live | None) -> None:
        stream = private.current_stream(self.device)
        for call, takes_live in work:
            call(live if takes_live else stream)

    def receive(self, groups: Sequence[Group], scaler: dict[str, Tensor]) -> None:
        """Copy in the tensors that steer this step."""
        pairs = [(self.controls[name], tensor) for name, tensor in scaler.items()]
        pairs += [(word, hyper.of(groups[index])) for word, index, hyper in self.device_numbers]
        sources = [sharding.shard(source).reshape(()) for _, source in pairs]
        private.foreach("copy_")([target for target, _ in pairs], sources)


class Plan:
    """Holds addresses and tiny tensors, but no parameter, gradient or moment."""

    def __init__(self, survey: Survey, groups: Sequence[Group], in_capture: bool) -> None:
        optimizer, batches = survey.optimizer, survey.batches
        rule, self.norm_groups = optimizer.fused_rule, survey.scope.groups
        on_kernels = [
            r.ordinal for b, rows in batches.items() if b.backend in KERNELS for r in rows
        ]
        words = self.words = Words(len(groups), len(rule.hypers), [*on_kernels, ALWAYS])
        devices = [batch.device for batch in batches]
        self.clips = survey.gate.clips
        if self.clips:
            devices.insert(0, optimizer.clipping.move_beside(survey.params))
        self.devices = [_DevicePlan(d, survey, words, groups) for d in dict.fromkeys(devices)]
        self.gpus = [plan for plan in self.devices if plan.device.type == "cuda"]
        self.delegated = dict(survey.delegated)
        self.ordinals = {row.ordinal for rows in batches.values() for row in rows}
        self.ordinals.update(*self.delegated.values())
        # A graph would replay the kernels of such a step, but not what its host did.
        self.uses_host = bool(self.delegated) or any(
            batch.cell_device == CPU and (batch.device == CPU or rows[0].cells)
            for batch, rows in batches.items()
            if batch.backend in ("torch", "cpp")
        )
        special = any(sharding.is_dtensor(p) or p.is_complex() for p in survey.params)
        self.unwrap = sharding.local if special else None
        self.sent: bytes | None = None  # the words that the devices hold
        self.in_graph, self.made_in_capture = False, in_capture
        counts = [row.cells.get(STEP) for rows in batches.values() for row in rows]
        self.counters = counts, optimizer.clipping.grad_norm, optimizer.clipping.skipped_steps

        survey.commit()
        unplanned = dict.fromkeys(self.ordinals, NO_WORD) | words.places
        gates = [moment.when for moment in rule.moments.values() if moment.when]
        switches = {*stages.SWITCHES, *rule.switches, *gates} - {hyper.key for hyper in rule.hypers}
        watched = Watched(
            switches=tuple(switches),
            hypers=rule.hypers,
            state_keys=tuple(survey.state_keys),
            places=[unplanned.get(ordinal, UNPLANNED) for ordinal in range(len(survey.params))],
            words=words.host if on_kernels else None,
            exact=special
            or any(b.backend in KERNELS or b.recipe.storage.has_noise for b in batches),
            unwrap=sharding.described,
        )
        module = native.load("walk") if on_kernels else None  # PyTorch's operators need no build
        self.walk: Any = (module.Walk if module else Walk)(watched, groups, optimizer.state)
        work = [item for plan in self.devices for item in (*plan.measures, *plan.updates)]
        self.needs_live = not module or bool(self.delegated) or any(w.takes_live for w in work)
        self.uploads, self.moves = bool(on_kernels), Moves(survey.params)

    def on_its_streams(self) -> bool:
        """Whether each GPU's current stream is the one that the tables belong to."""
        return all(plan.stream == private.current_stream(plan.device) for plan in self.gpus)

    def enter_graph(self, groups: Sequence[Group]) -> None:
        """Keep what replays use while the weights exist: a graph can outlive its optimizer.

        Tables that were made in the capture are the graph's own temporaries, which each replay
        fills. To keep one would keep the graph's memory after the graph is gone.
        """
        self.in_graph, kept = True, self.counters if self.made_in_capture else self
        for param in (p for group in groups for p in group["params"] if p.grad is not None):
            weakref.finalize(sharding.shard(param).untyped_storage(), lambda kept: None, kept)

    def run(
        self, optimizer: "FusedOptimizer", groups: Sequence[Group], scaler: dict[str, Tensor]
    ) -> bool:
        """Take the step. If something has changed since the plan was made, do nothing: False."""
        live: Any = Live(groups, optimizer.state, self.unwrap) if self.needs_live else None
        read, state = self.walk.read, optimizer.state
        if not (read(groups, state, live) or (self._follow(groups) and read(groups, state, live))):
            return False
        if self.delegated:  # first, because torch's code may still refuse its input
            optimizer.step_with_torch(self._delegated_groups(live))
        if self.uploads:
            words = self.words.host[: self.words.count].tobytes()
            if words != self.sent or self.in_graph:  # a replay leaves its own words behind
                for plan in self.devices:
                    plan.perform(plan.uploads, live)
                self.sent = words
        for plan in self.devices:
            if scaler or plan.device_numbers:
                plan.receive(groups, scaler)
        if self.clips:
            self._measure(live)
        for plan in self.devices:
            plan.perform(plan.updates, live)
        return True

    def _follow(self, groups: Sequence[Group]) -> bool:
        """Follow weights that have moved. A graph's tables must stay as they were captured."""
        params = [param for group in groups for param in group["params"]]
        if self.in_graph or (addresses := self.moves.new_addresses(params)) is None:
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

    def _measure(self, live: Live | None) -> None:
        """Leave the global sum of squared gradients on every device."""
        for plan in self.devices:
            plan.perform(plan.measures, live)
        total, *others = (plan.controls["square_sum"] for plan in self.devices)
        for other in others:
            total += other.to(total.dtype).to(total.device)
        for group in self.norm_groups:
            dist.all_reduce(total, group=group)
        for other in others:
            other.copy_(total)
