"""Keeps a plan between steps, and makes a new one when it no longer fits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fusedopt.engine.program import off_host
from fusedopt.optim import routing
from fusedopt.optim.plan import Plan
from fusedopt.optim.routing import Group
from fusedopt.optim.stages import Gate
from fusedopt.optim.survey import Survey
from fusedopt.runtime import backend, driver

if TYPE_CHECKING:
    from fusedopt.optim.base import FusedOptimizer

_WARM_UP = "Take a step before the capture, with every gradient that the graph will have."


def _check_schedules(groups: Sequence[Group]) -> None:
    """A replay repeats the Python numbers that it was captured with."""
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


class Stepper:
    """Steps one set of parameters. `positions` are theirs in the optimizer, if it has more."""

    def __init__(self, positions: Sequence[int] | None = None) -> None:
        self.positions = positions
        self.plan: Plan | None = None
        self.key: object = None
        self.stepped: set[int] = set()  # the ordinals that the last plan had
        self.swaps_gradients = False

    def step(self, optimizer: "FusedOptimizer", groups: Sequence[Group]) -> None:
        scaler = {}  # GradScaler sets these attributes for the length of a step
        for name in ("grad_scale", "found_inf"):
            # With no gradient to check, `found_inf` is the integer 0.
            if (tensor := getattr(optimizer, name, None)) is not None and torch.is_tensor(tensor):
                scaler[name] = tensor
        clips = optimizer.clipping.on
        if clips:
            groups = [*groups, optimizer.clipping.group]
        key = backend.forced_backend(), clips, *scaler
        if key == self.key and not self.swaps_gradients and self._repeat(optimizer, groups, scaler):
            return
        gate = Gate("grad_scale" in scaler, "found_inf" in scaler, clips)
        with routing.usable_gradients(optimizer, groups, gate) as self.swaps_gradients:
            if key != self.key or not self._repeat(optimizer, groups, scaler):
                self.key = None
                plan = self._replan(optimizer, groups, gate)
                try:
                    if not self._repeat(optimizer, groups, scaler):
                        raise RuntimeError("the parameters or their state changed during the step")
                finally:
                    if plan.made_in_capture:  # only a replay fills its tables
                        self.plan = None
                self.key = key if self.plan else None

    def _repeat(
        self, optimizer: "FusedOptimizer", groups: Sequence[Group], scaler: dict[str, Tensor]
    ) -> bool:
        plan = self.plan
        assert plan is not None
        if not plan.gpus:
            return plan.run(optimizer, groups, scaler)
        if not driver.capturing():
            return plan.on_its_streams() and plan.run(optimizer, groups, scaler)
        _check_schedules(groups)
        if plan.uses_host:
            raise RuntimeError(
                "this step does work on the host, which a CUDA graph cannot replay. Keep all "
                "parameters on the GPU with dense gradients, and pass capturable=True."
            )
        if not plan.in_graph:
            plan.enter_graph(groups)
        return plan.run(optimizer, groups, scaler)

    def _replan(self, optimizer: "FusedOptimizer", groups: Sequence[Group], gate: Gate) -> Plan:
        self.plan = None
        # State and tables outlive the step, so they must not be inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            survey = Survey(optimizer, groups, gate, self.positions, self.stepped)
            on_gpu = any(batch.device.type == "cuda" for batch in survey.batches)
            new_reports = gate.clips and optimizer.clipping.grad_norm.device.type != "cuda"
            in_capture = on_gpu and driver.capturing()
            if in_capture and (survey.new_states or new_reports):
                raise RuntimeError(f"each replay would make the optimizer's state anew. {_WARM_UP}")
            self.plan = Plan(survey, groups, in_capture)
        self.stepped = self.plan.ordinals
        return self.plan
