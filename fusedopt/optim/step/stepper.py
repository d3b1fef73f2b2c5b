"""Keeps a plan between steps, and makes a new one when it no longer fits."""

import bisect
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusedopt.engine.dispatch import BackendError
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.features.skips import SkipWatch
from fusedopt.optim.options import Group
from fusedopt.optim.state.sharding import is_dtensor
from fusedopt.optim.step import routing
from fusedopt.optim.step.batching import Batching
from fusedopt.optim.step.pipeline import GradientScaling
from fusedopt.optim.step.plan import StepPlan, run
from fusedopt.runtime import backend, cuda_driver
from fusedopt.tracing.program import off_host

_WARM_UP = "Take a step before the capture, with every gradient that the graph will have."
_CHANGED = "the parameters or their state changed during the step"
# In units of planning one parameter: the fixed cost of a plan, and that of a parameter left out.
_PLAN_COST, _SCAN_COST = 8, 0.1


def _check_capture(plan: StepPlan, groups: Sequence[Group]) -> None:
    """A replay repeats the Python numbers that it was captured with, and no work of the host."""
    for group in groups:
        if "initial_lr" in group and not off_host(group["lr"]):
            raise RuntimeError(
                "a CUDA graph would freeze this scheduled learning rate. Give the optimizer a "
                "tensor on the GPU: lr=torch.tensor(1e-3, device='cuda')."
            )
        if "max_momentum" in group:
            raise RuntimeError(
                "a CUDA graph would freeze this scheduled momentum. Give the scheduler "
                "cycle_momentum=False."
            )
    if plan.uses_host:
        raise RuntimeError(
            "this step does work on the host, which a CUDA graph cannot replay. Keep all "
            "parameters on the GPU with dense gradients, and pass capturable=True."
        )


def _built(optimizer: OptimizerCore, make: Callable[[], StepPlan]) -> StepPlan:
    """A plan on the best back ends whose kernels build."""
    # State and tables outlive the step, so they must not be inference tensors.
    with torch.inference_mode(False), torch.no_grad():
        while True:
            try:
                return make()
            except BackendError as error:
                routing.avoid(optimizer, error)


def _subset(groups: Sequence[Group], ordinals: Sequence[int]) -> list[Group]:
    """Copies of the groups that have only the parameters with these ordinals, which are sorted."""
    copies: list[Group] = []
    start = 0
    for group in groups:
        params = group["params"]
        first, last = (bisect.bisect_left(ordinals, at) for at in (start, start + len(params)))
        if first < last:
            copies.append({**group, "params": [params[i - start] for i in ordinals[first:last]]})
        start += len(params)
    return copies


def _scaling(optimizer: OptimizerCore, scaler: dict[str, Tensor]) -> GradientScaling:
    return GradientScaling("grad_scale" in scaler, "found_inf" in scaler, optimizer._clipping.on)


@dataclass
class Latecomers:
    """Parameters whose first gradient came after the plan was made, as a rare expert's does.

    A new plan for each would take quadratic time. So each step gives them a small plan of their
    own, until those have cost as much as one new plan for all.
    """

    # len(optimizer.state), if a state that someone else adds could hold an average to update.
    states: int | None = None
    averaged: set[int] = field(default_factory=set)  # these need every step
    spent: int = 0  # on small plans, except for first gradients, which need planning anyway

    def costs_more(self, ordinals: Collection[int], stepped: set[int], total: int) -> bool:
        """Whether a new plan for all `total` parameters is due. If not, charge for a small one."""
        cost, first_timers = _PLAN_COST + len(ordinals), len(set(ordinals) - stepped)
        if self.spent + cost >= len(stepped) + first_timers + _SCAN_COST * total:
            return True
        self.spent += cost * (first_timers < len(ordinals))
        return False

    def add(self, ordinals: Collection[int], averaged: bool, states: int) -> None:
        """Note that these have had a small plan, which may have made their state."""
        self.averaged.update(ordinals if averaged else ())
        self.states = None if self.states is None else states


class Stepper:
    """Steps one set of parameters. `positions` are theirs in the optimizer, if it has more."""

    def __init__(self, positions: Sequence[int] | None = None) -> None:
        self.positions = positions
        self.lock = threading.RLock()
        self.plan: StepPlan | None = None
        self.key: object = None  # what the plan was made for, or None if it must not run again
        self.watch: SkipWatch | None = None
        self.swaps_gradients = self.has_stepped = False
        self.stepped: set[int] = set()  # the ordinals that the next plan should have
        self.latecomers = Latecomers()

    def step(self, optimizer: OptimizerCore, groups: Sequence[Group]) -> None:
        with self.lock:
            try:
                self._step(optimizer, groups)
            except BaseException:  # Ctrl-C can leave the tables half written
                self.key = None
                raise
            plan = self.plan
            if plan and plan.watch and not (plan.in_graph and cuda_driver.capturing()):
                plan.watch.after_step()

    def _step(self, optimizer: OptimizerCore, groups: Sequence[Group]) -> None:
        scaler = {}  # GradScaler sets these attributes for the length of a step
        for name in ("grad_scale", "found_inf"):
            # With no gradient to check, `found_inf` is the integer 0.
            if (tensor := getattr(optimizer, name, None)) is not None and torch.is_tensor(tensor):
                scaler[name] = tensor
        clips = optimizer._clipping.on
        if clips:
            groups = [*groups, optimizer._clipping.group]
        key = backend.forced_backend(), clips, *scaler
        if key == self.key and not self.swaps_gradients and self._repeat(optimizer, groups, scaler):
            return
        scaling = _scaling(optimizer, scaler)
        with routing.usable_gradients(optimizer, groups, scaling) as self.swaps_gradients:
            if key == self.key and self._repeat(optimizer, groups, scaler):
                return
            plan = self._replan(optimizer, groups, scaling)
            try:
                if not self._repeat(optimizer, groups, scaler):
                    raise RuntimeError(_CHANGED)
                self.key, self.has_stepped = key, True
            finally:
                if plan.made_in_capture:  # its tables are filled only when the graph replays
                    self.plan = self.key = None

    def _repeat(
        self, optimizer: OptimizerCore, groups: Sequence[Group], scaler: dict[str, Tensor]
    ) -> bool:
        """Take the step. If that needs a new plan, do nothing and return False."""
        plan, late = self.plan, self.latecomers
        assert plan is not None
        capturing = bool(plan.gpus) and cuda_driver.capturing()
        if capturing:
            _check_capture(plan, groups)
        elif (plan.provisional and self.has_stepped) or (plan.gpus and not plan.on_its_streams()):
            return False
        if late.states is not None and late.states != len(optimizer.state):
            return False
        try:
            missed = plan.read(optimizer.state, groups, capturing)
            if missed is None:
                return False
            if missed or late.averaged:
                return self._repeat_with(missed, plan, optimizer, groups, scaler)
            if capturing and not plan.in_graph:
                plan.enter_graph(groups)
            run((plan,), optimizer, scaler)
        finally:
            plan.release()
        return True

    def _repeat_with(
        self,
        missed: list[int],
        plan: StepPlan,
        optimizer: OptimizerCore,
        groups: Sequence[Group],
        scaler: dict[str, Tensor],
    ) -> bool:
        """Step with a small second plan for the missed parameters, or return False to replan."""
        late, scaling = self.latecomers, _scaling(optimizer, scaler)
        ordinals = sorted({*missed, *late.averaged})
        if late.costs_more(ordinals, self.stepped, plan.size):
            return False
        part = _subset(groups, ordinals) + [groups[-1]] * scaling.clips
        # Ranks must agree on the order of their collectives, and a graph needs one lasting plan.
        sharded = plan.unwrap or any(is_dtensor(p) for group in part for p in group["params"])
        shares_work = optimizer._replicas and optimizer._replicas.group
        if sharded or shares_work or (torch.cuda.is_initialized() and cuda_driver.capturing()):
            return False
        positions = [self.positions[i] for i in ordinals] if self.positions else ordinals

        def make() -> StepPlan:
            batching = Batching(optimizer, part, scaling, positions, (), plan.scope)
            return StepPlan(batching, part, watch=None)

        with routing.usable_gradients(optimizer, part, scaling):
            second = _built(optimizer, make)
            late.add(ordinals, second.averages, len(optimizer.state))
            self.stepped.update(ordinals)
            try:
                if second.read(optimizer.state, part, capturing=False) != []:
                    raise RuntimeError(_CHANGED)
                run((plan, second), optimizer, scaler)
            finally:
                second.release()
        return True

    def _replan(
        self, optimizer: OptimizerCore, groups: Sequence[Group], scaling: GradientScaling
    ) -> StepPlan:
        def make() -> StepPlan:
            batching = Batching(optimizer, groups, scaling, self.positions, self.stepped)
            on_gpu = any(batch.device.type == "cuda" for batch in batching.batches)
            new_reports = scaling.clips and optimizer._clipping.grad_norm.device.type != "cuda"
            in_capture = on_gpu and cuda_driver.capturing()
            if in_capture and (batching.new_states or new_reports):
                raise RuntimeError(f"each replay would make the optimizer's state anew. {_WARM_UP}")
            if scaling.clips:
                home = optimizer._clipping.move_beside(batching.params)
                if self.watch is None or self.watch.device != home:
                    self.watch = SkipWatch(home)
            watch = self.watch if scaling.clips else None
            return StepPlan(batching, groups, watch, in_capture, first_step=not self.has_stepped)

        self.plan = self.key = None
        plan = self.plan = _built(optimizer, make)
        self.stepped = set(plan.ordinals)
        complete = len(plan.ordinals) == plan.size
        averages = any(group.get("ema_decay") is not None for group in groups)
        self.latecomers = Latecomers(len(optimizer.state) if averages and not complete else None)
        return plan
