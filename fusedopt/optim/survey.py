"""Looks at every parameter before a plan is made: checks it, and sorts it into a batch.

Nothing is changed until `commit`, so bad input leaves the optimizer as it was.
"""

import collections
import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedopt.engine.program import GRAD, WEIGHT, off_host
from fusedopt.engine.rows import Row, span_bytes
from fusedopt.optim import options, routing, sharding, stages, state
from fusedopt.optim.routing import CPU, TORCH_OPTIM, Group
from fusedopt.optim.sharding import NormScope
from fusedopt.optim.stages import Gate, Recipe
from fusedopt.optim.storage import EMA

if TYPE_CHECKING:
    from fusedopt.optim.base import FusedOptimizer


@dataclass(frozen=True)
class Batch:
    """What the rows of one launch have in common."""

    device: torch.device
    backend: str
    cell_device: torch.device
    recipe: Recipe
    replicas: int
    wave: int  # parameters that share memory take turns


def _waves(params: Sequence[Tensor]) -> list[int]:
    """For each parameter, how many before it in a run of overlapping memory there are."""
    spans = []
    for ordinal, param in enumerate(params):
        part = sharding.shard(param)
        if not sharding.is_foreign(part) and part.numel() and not part.is_meta:
            start = part.data_ptr()
            spans.append((str(part.device), start, ordinal, start + span_bytes(part)))
    waves, reach, wave = [0] * len(params), ("", 0), 0
    for device, start, ordinal, end in sorted(spans):
        wave = waves[ordinal] = wave + 1 if (device, start) < reach else 0
        reach = max(reach, (device, end))
    return waves


def is_averaged(optimizer: "FusedOptimizer", group: Group, param: Tensor) -> bool:
    """Whether a parameter may have an average that has started, and so needs every step."""
    if group.get("ema_decay") is None:
        return False
    entries = optimizer.state.get(param, {})
    return EMA in entries and (off_host(count := entries.get(state.STEP)) or bool(count != 0))


def _check_group(optimizer: "FusedOptimizer", group: Any) -> None:
    """A group may have been edited. Numbers on a device are left out: reading one would wait."""
    ours = {n: group[n] for n in options.DEFAULTS if n in group and not off_host(group[n])}
    options.check(ours)
    group.update(ours)  # as `check` has normalized them
    if group["params"] and group.get("max_grad_norm") is not None:
        raise ValueError("max_grad_norm is for all groups together. Set `optimizer.max_grad_norm`.")
    optional = {*options.DEFAULTS, "max_grad_norm"}
    for name in {hyper.key for hyper in optimizer.fused_rule.hypers} - optional:
        if group["params"] and group.get(name, 0) is None:  # a step would read it as 0
            raise ValueError(f"Invalid {name} value: None. It must be a number.")


class Survey:
    """The rows of one step, by batch, and the state that they need."""

    def __init__(
        self,
        optimizer: "FusedOptimizer",
        groups: Sequence[Group],
        gate: Gate,
        positions: Sequence[int] | None,
        stepped_before: Collection[int],
        scope: NormScope | None = None,
    ) -> None:
        self.optimizer, self.gate = optimizer, gate
        for group in groups:
            _check_group(optimizer, group)
        members = [
            (index, param) for index, group in enumerate(groups) for param in group["params"]
        ]
        self.params = [param for _, param in members]
        self.scope = scope or NormScope((), 1)
        if gate.clips and scope is None:
            self.scope = NormScope.of(self.params, optimizer.clipping.process_group)
        self.batches: dict[Batch, list[Row]] = collections.defaultdict(list)
        self.delegated: dict[int, list[int]] = collections.defaultdict(list)  # by group
        self.new_states: dict[Tensor, dict[str, Any]] = {}
        self.state_keys: dict[str, None] = {}
        self.has_idle_rows = False
        self.written_cells: dict[torch.device, Tensor] = {}
        for ordinal, ((index, param), wave) in enumerate(
            zip(members, _waves(self.params), strict=True)
        ):
            row = Row(ordinal, index, {}, {}, positions[ordinal] if positions else ordinal)
            if param.grad is not None or is_averaged(optimizer, groups[index], param):
                self._add(row, groups[index], param, wave, needed=True)
            elif ordinal in stepped_before and param.requires_grad:
                # It keeps its row, so that gradients which come and go need no new plan.
                with contextlib.suppress(state.MisfitError):
                    self._add(row, groups[index], param, wave, needed=False)

    def _add(self, row: Row, group: Group, param: Tensor, wave: int, needed: bool) -> None:
        optimizer = self.optimizer
        route = routing.route(optimizer, group, param, self.gate)
        old = self.new_states.get(param) or optimizer.state.get(param, {})
        if route.backend == TORCH_OPTIM:
            if param.grad is not None:
                self._delegate(row, group, param, route.reason)
            return
        routing.check_gradient(param)
        recipe = routing.recipe(optimizer, group, param, self.gate)
        layout, settings = recipe.storage, {**optimizer.defaults, **group}
        if not needed and not all(column.key in old for column in layout.columns):
            return
        new = state.completed(recipe.rule, layout, settings, old, param, route.cell_device)
        if any(old.get(key) is not value for key, value in new.items()):
            if not needed:
                return
            self.new_states[param] = new
        tensors = {column.key: new[column.key] for column in layout.columns}
        self.state_keys |= dict.fromkeys([*tensors, *[state.STEP] * layout.counts_steps])
        tensors |= {WEIGHT: param, GRAD: param if param.grad is None else param.grad}
        row.columns = {key: sharding.local(tensor) for key, tensor in tensors.items()}
        row.offset = sharding.element_offset(param)
        if layout.counts_steps:
            row.cells[state.STEP] = new[state.STEP]
        if stages.UNWRITTEN in stages.update_program(recipe).cells:
            moment = new[layout.moments[0].columns[0].key]
            row.cells[stages.UNWRITTEN.key] = self._unwritten(moment, route.cell_device)
        replicas = self.scope.replicas(param) if self.gate.clips else 1
        batch = Batch(param.device, route.backend, route.cell_device, recipe, replicas, wave)
        self.batches[batch].append(row)
        self.has_idle_rows |= param.grad is None

    def _unwritten(self, moment: Tensor, device: torch.device) -> Tensor:
        if hasattr(moment, state.UNWRITTEN):
            cell = state.moved(getattr(moment, state.UNWRITTEN), device)
            setattr(moment, state.UNWRITTEN, cell)
            return cell
        if device not in self.written_cells:
            self.written_cells[device] = torch.zeros((), dtype=torch.float32, device=device)
        return self.written_cells[device]

    def _delegate(self, row: Row, group: Group, param: Tensor, reason: str) -> None:
        optimizer = self.optimizer
        extras = routing.extras(optimizer, group, self.gate)
        if extras or optimizer.torch_class() is None:
            needed = extras[0] if extras else "a custom rule"
            raise RuntimeError(
                f"only torch's own code can update a {reason}, and it lacks {needed}"
            )
        old = optimizer.state.get(param, {})
        if state.STEP in old:
            self.new_states[param] = {**old, state.STEP: state.step_count(old[state.STEP], CPU)}
        elif optimizer.makes_state_early:
            self.new_states[param] = optimizer.initial_state(group, param)
        self.state_keys[state.STEP] = None
        self.delegated[row.group].append(row.ordinal)

    def commit(self) -> None:
        """Put the new state in place, each in one call, which Ctrl-C cannot cut in two."""
        for param, new in self.new_states.items():
            entries = self.optimizer.state.get(param)
            if entries is not None and entries.keys() <= new.keys():
                entries.update(new)
            else:
                self.optimizer.state[param] = new
