"""Looks at every parameter before a plan is made: checks it, and sorts it into a batch.

Nothing is changed until `commit`, so bad input leaves the optimizer as it was.
"""

import collections
import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.rows import Row, span_bytes
from fusedopt.integrations import parallelism
from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.options import Group
from fusedopt.optim.state import sharding, validation
from fusedopt.optim.state.layouts import EMA
from fusedopt.optim.state.sharding import NormScope
from fusedopt.optim.step import pipeline, routing
from fusedopt.optim.step.pipeline import GradientScaling, Passes, Recipe
from fusedopt.optim.step.routing import CPU, TORCH_OPTIM
from fusedopt.tracing.program import GRAD, OFFSET, POSITION, WEIGHT, off_host
from fusedopt.tracing.reductions import shape_attributes


@dataclass(frozen=True)
class Batch:
    """What the rows of one launch have in common."""

    device: torch.device
    backend: str
    scalar_device: torch.device
    recipe: Recipe
    replicas: int
    wave: int  # parameters that share memory are updated in separate launches, in this order


def _waves(params: Sequence[Tensor]) -> list[int]:
    """Number the parameters of each run of overlapping memory from 0. Any other gets 0."""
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


def is_averaged(optimizer: OptimizerCore, group: Group, param: Tensor) -> bool:
    """Whether a parameter may have an average that has started, and so needs every step."""
    if group.get("ema_decay") is None:
        return False
    entries = optimizer.state.get(param, {})
    return EMA in entries and (off_host(count := entries.get(validation.STEP)) or bool(count != 0))


def _check_group(optimizer: OptimizerCore, group: Any) -> None:
    """A group may have been edited. Numbers on a device are left out: reading one would wait."""
    ours = {n: group[n] for n in options.DEFAULTS if n in group and not off_host(group[n])}
    options.check(ours)
    group.update(ours)  # as `check` has normalized them
    if group["params"] and group.get("max_grad_norm") is not None:
        raise ValueError("max_grad_norm is for all groups together. Set `optimizer.max_grad_norm`.")
    numbers = {number.key for number in optimizer._fused_rule.hyperparameters}
    for name in numbers - {*options.DEFAULTS, *options.FOR_ALL_GROUPS}:
        if group["params"] and group.get(name, 0) is None:  # a step would read it as 0
            raise ValueError(f"Invalid {name} value: None. It must be a number.")
    if group["params"]:
        optimizer._check_group(group)


def _describe(row: Row, param: Tensor, passes: Passes) -> None:
    """Tell a row what its passes need to know of the whole parameter."""
    if passes.attributes:
        row.attributes |= {OFFSET.detail: sharding.element_offset(param)}
        row.attributes |= shape_attributes(param.shape)
    row.sharing = {per: sharding.sharing(param, per) for per in passes.sums_per}
    if "unit" in passes.sums_per and param.dim() > 1:
        row.units = len(sharding.shard(param))


class Batching:
    """The rows of one step, by batch, and the state that they need."""

    def __init__(
        self,
        optimizer: OptimizerCore,
        groups: Sequence[Group],
        scaling: GradientScaling,
        positions: Sequence[int] | None,
        stepped_before: Collection[int],
        scope: NormScope | None = None,
    ) -> None:
        self.optimizer, self.scaling = optimizer, scaling
        for group in groups:
            _check_group(optimizer, group)
        members = [
            (index, param) for index, group in enumerate(groups) for param in group["params"]
        ]
        self.params = [param for _, param in members]
        self.scope = scope or NormScope((), 1)
        if scaling.clips and scope is None:
            self.scope = NormScope.of(self.params, optimizer._clipping.process_group)
        self.batches: dict[Batch, list[Row]] = collections.defaultdict(list)
        self.delegated: dict[int, list[int]] = collections.defaultdict(list)  # by group
        self.new_states: dict[Tensor, dict[str, Any]] = {}
        self.state_keys: dict[str, None] = {}
        self.has_idle_rows = False
        self.written_flags: dict[torch.device, Tensor] = {}
        for ordinal, ((index, param), wave) in enumerate(
            zip(members, _waves(self.params), strict=True)
        ):
            position = positions[ordinal] if positions else ordinal
            row = Row(ordinal, index, {}, {}, {POSITION.detail: position})
            if param.grad is not None or is_averaged(optimizer, groups[index], param):
                self._add(row, groups[index], param, wave, needed=True)
            elif ordinal in stepped_before and param.requires_grad:
                # It keeps its row, so that gradients which come and go need no new plan.
                with contextlib.suppress(validation.MisfitError):
                    self._add(row, groups[index], param, wave, needed=False)

    def _add(self, row: Row, group: Group, param: Tensor, wave: int, needed: bool) -> None:
        optimizer = self.optimizer
        if needed:
            optimizer._check_parameter(group, param)
        route = routing.route(optimizer, group, param, self.scaling)
        old = self.new_states.get(param) or optimizer.state.get(param, {})
        if route.backend == TORCH_OPTIM:
            if param.grad is not None:
                self._delegate(row, group, param, route.reason)
            return
        routing.check_gradient(param)
        recipe = routing.recipe(optimizer, group, param, self.scaling)
        layout, settings = recipe.storage, {**optimizer.defaults, **group}
        passes = pipeline.passes(recipe)
        if passes.rule_reduces or recipe.projects:
            self._check_reductions(param, passes)
        if not needed and not all(column.key in old for column in layout.columns):
            return
        new = validation.completed(recipe.rule, layout, settings, old, param, route.scalar_device)
        if not old and (count := self._first_counts.get(param)) is not None:
            new[validation.STEP] = validation.step_count(count, route.scalar_device).clone()
        if any(old.get(key) is not value for key, value in new.items()):
            if not needed:
                return
            self.new_states[param] = new
        tensors = {column.key: new[column.key] for column in layout.columns}
        self.state_keys |= dict.fromkeys([*tensors, *[validation.STEP] * layout.counts_steps])
        tensors |= {WEIGHT: param, GRAD: param if param.grad is None else param.grad}
        row.columns = {key: sharding.local(tensor) for key, tensor in tensors.items()}
        _describe(row, param, passes)
        if layout.counts_steps:
            row.scalar_state[validation.STEP] = new[validation.STEP]
        if passes.reads_first:
            moment = new[layout.moments[0].columns[0].key]
            row.scalar_state[pipeline.UNWRITTEN.key] = self._unwritten(moment, route.scalar_device)
        replicas = self.scope.replicas(param) if self.scaling.clips else 1
        batch = Batch(param.device, route.backend, route.scalar_device, recipe, replicas, wave)
        self.batches[batch].append(row)
        self.has_idle_rows |= param.grad is None

    @functools.cached_property
    def _first_counts(self) -> Mapping[Tensor, Any]:
        return self.optimizer._first_counts()

    @functools.cached_property
    def _flattened(self) -> bool:
        return sharding.are_flat_partitions(self.params)

    def _check_reductions(self, param: Tensor, passes: Passes) -> None:
        """Raise unless these passes can take sums and matrices of the whole parameter."""
        name = type(self.optimizer).__name__
        needs = (
            f"{name} needs whole tensors"
            if passes.rule_reduces
            else "max_weight_norm needs whole units"
        )
        if parallelism.is_hidden_shard(param) or self._flattened:
            raise RuntimeError(
                f"{needs}, and FSDP1 and DeepSpeed flatten and cut their parameters. Use FSDP2."
            )
        if passes.rule_reduces and sharding.is_plain_slice(param):
            raise RuntimeError(f"{needs}, and other ranks hold the rest of this one. Use DTensors.")
        if passes.rule_reduces and param.is_complex():
            raise validation.MisfitError(f"{name} does not support complex parameters")
        if passes.matrices and param.dim() < 2:
            raise validation.MisfitError(
                f"{name} orthogonalizes matrices, and this has shape {tuple(param.shape)}"
            )

    def _unwritten(self, moment: Tensor, device: torch.device) -> Tensor:
        if hasattr(moment, validation.UNWRITTEN):
            scalar = validation.moved(getattr(moment, validation.UNWRITTEN), device)
            setattr(moment, validation.UNWRITTEN, scalar)
            return scalar
        if device not in self.written_flags:
            self.written_flags[device] = torch.zeros((), dtype=torch.float32, device=device)
        return self.written_flags[device]

    def _delegate(self, row: Row, group: Group, param: Tensor, reason: str) -> None:
        optimizer = self.optimizer
        extras = routing.extras(optimizer, group, self.scaling)
        if optimizer._torch_class() is None:
            extras = [f"a custom rule such as {type(optimizer).__name__}'s"]
        if extras:
            raise RuntimeError(
                f"only torch's own code can update a {reason}, and it lacks {extras[0]}"
            )
        old = optimizer.state.get(param, {})
        if validation.STEP in old:
            self.new_states[param] = {
                **old,
                validation.STEP: validation.step_count(old[validation.STEP], CPU),
            }
        elif optimizer._makes_state_early:
            self.new_states[param] = optimizer._initial_state(group, param)
        self.state_keys[validation.STEP] = None
        self.delegated[row.group].append(row.ordinal)

    def commit(self) -> None:
        """Put the new state in place, each in one call, which Ctrl-C cannot cut in two."""
        for param, new in self.new_states.items():
            entries = self.optimizer.state.get(param)
            if entries is not None and entries.keys() <= new.keys():
                entries.update(new)
            else:
                self.optimizer.state[param] = new
