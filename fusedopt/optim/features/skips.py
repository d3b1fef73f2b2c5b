"""Tells the user of steps that `max_grad_norm` skips, without waiting for the device.

The program that decides on a skip keeps a tally in pinned host memory. Each step looks at
whatever has arrived there so far.
"""

import warnings

import torch
from torch import Tensor

from fusedopt.tracing.language import Value, where
from fusedopt.tracing.program import ScalarState

LONG_RUN = 100  # skipped steps in a row that are an error
# Steps from the end of a long run to its error. The host runs less far ahead than this, so all
# ranks have seen the run by then and raise in the same step, and none is left in a collective.
LAG = 20
# Skips that no GradScaler explains; all steps; such skips in a row; the step that ended a long run.
TALLY = tuple(
    ScalarState(key, torch.int64) for key in ("unexplained", "steps", "run", "stalled_at")
)
_CAUSE = (
    "because the norm of the gradients was not finite. `max_grad_norm` skips such steps. To find "
    "the cause, look for a `.grad` that is not finite, or use torch.autograd.detect_anomaly()."
)
# Tallies that a graph writes to, for which torch's allocator cannot tell when the writes end.
_captured: set[Tensor] = set()


def tallied(skip: Value, unexplained: Value) -> dict[ScalarState, Value]:
    """The tally after one more step. A skip that a GradScaler explains leaves a run as it is."""
    total, steps, run, stalled_at = (scalar.read() for scalar in TALLY)
    run = where(skip, run + unexplained, 0)
    ended = where(run < LONG_RUN, run, 0), where(run < LONG_RUN, stalled_at, steps + 1)
    return dict(zip(TALLY, (total + unexplained, steps + 1, *ended), strict=True))


class SkipWatch:
    """One optimizer's tally, and what has been reported of it."""

    def __init__(self, device: torch.device) -> None:
        self.device, pinned = device, device.type == "cuda"
        self.tally = torch.zeros(len(TALLY), dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.numbers = self.tally.numpy().data
        self.steps, self.warned, self.raised_for = 0, False, 0

    def enter_graph(self) -> None:
        """Never free the tally, since a graph's replays write to it."""
        _captured.add(self.tally)

    def after_step(self) -> None:
        """Warn of the first unexplained skip, and raise for each long run of them."""
        self.steps += 1
        if not self.numbers[0]:
            return
        _, steps, _, stalled_at = self.numbers.tolist()
        self.steps = max(self.steps, steps)  # a graph's replays are steps too
        due = stalled_at + (0 if self.device.type == "cpu" else LAG)
        if stalled_at > self.raised_for and self.steps >= due:
            self.raised_for = stalled_at
            raise RuntimeError(f"the optimizer skipped {LONG_RUN} steps in a row, {_CAUSE}")
        if not self.warned:
            self.warned = True
            warnings.warn(f"the optimizer skipped a step, {_CAUSE}", stacklevel=2)
