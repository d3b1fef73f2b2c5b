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

from fusedopt.engine.program import GRAD, WEIGHT
from fusedopt.engine.rows import Row, span_bytes
from fusedopt.optim import routing, sharding, stages, state
from fusedopt.optim.routing import CPU, TORCH_OPTIM, Group
from fusedopt.optim.sharding import NormScope
from fusedopt.optim.stages import Gate, Recipe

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


class Survey:
    """The rows of one step, by batch, and the state that they need."""

    def __init__(
        self,
        optimizer: "FusedOptimizer",
        groups: Sequence[Group],
        gate: Gate,
        positions: Sequence[int] | None,
        stepped_before: Collection[int],
    ) -> None:
        self.optimizer, self.gate = optimizer, gate
        members = [
            (index, param) for index, group in enumerate(groups) for param in group["params"]
        ]
        self.params = [param for _, param in members]
        self.scope = NormScope((), 1)
        if gate.clips:
            self.scope = NormScope.of(self.params, optimizer.clipping.process_group)
        self.batches: dict[Batch, list[Row]] = collections.defaultdict(list)
        self.delegated: dict[int, list[int]] = collections.defaultdict(list)  # by group
        self.new_states: dict[Tensor, dict[str, Any]] = {}
        self.state_keys: dict[str, None] = {}
        self.written_cells: dict[torch.device, Tensor] = {}
        for ordinal, ((index, param), wave) in enumerate(
            zip(members, _waves(self.params), strict=True)
        ):
            row = Row(ordinal, index, {}, {}, positions[ordinal] if positions else ordinal)
            if param.grad is not None:
                self._add(row, groups[index], param, wave)
            elif ordinal in stepped_before and param.requires_grad:
                # It keeps its row, so that gradients which come and go need no new plan.
                with contextlib.suppress(state.MisfitError):
                    self._add(row, groups[index], param, wave)

    def _add(self, row: Row, group: Group, param: Tensor, wave: int) -> None:
        optimizer = self.optimizer
        route = routing.route(optimizer, group, param, self.gate)
        old = self.new_states.get(param) or optimizer.state.get(param, {})
        if route.backend == TORCH_OPTIM:
            if param.grad is not None:
                self._delegate(row, group, param, route.reason)
            return
        routing.check_gradient(param)
        recipe = routing.recipe(optimizer, group, param, self.gate)
        layout, options = recipe.storage, {**optimizer.defaults, **group}
        if param.grad is None and not all(column.key in old for column in layout.columns):
            return
        new = state.completed(recipe.rule, layout, options, old, param, route.cell_device)
        if any(old.get(key) is not value for key, value in new.items()):
            if param.grad is None:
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
        """Put the new state in place."""
        for param, new in self.new_states.items():
            entries = self.optimizer.state[param]
            entries.clear()
            entries.update(new)
