"""`optimizer.explain()`: who updates which parameters, why, and how much memory that moves."""

import collections
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch.nn.parameter import is_lazy

from fusedopt.optim.state import sharding
from fusedopt.optim.step import pipeline, routing
from fusedopt.optim.step.pipeline import Gate

if TYPE_CHECKING:
    from fusedopt.optim.base import FusedOptimizer


@dataclass(frozen=True)
class Entry:
    """Parameters that are updated alike. The byte counts are None where torch's code runs."""

    device: torch.device
    dtype: torch.dtype
    backend: str
    reason: str
    tensors: int
    elements: int
    bytes_per_step: int | None  # read plus written, if everything is done in one pass
    state_bytes: int | None

    def __str__(self) -> str:
        text = (
            f"{self.tensors} tensors, {self.elements:,} elements, {self.dtype} on {self.device}: "
            f"{self.backend} ({self.reason})"
        )
        if self.bytes_per_step is None:
            return text
        return f"{text}; {self.bytes_per_step:,} bytes a step, {self.state_bytes:,} of state"


class Explanation(tuple[Entry, ...]):
    """One entry for each set of parameters. It prints as one line each."""

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


def _bytes_per_element(recipe: pipeline.Recipe) -> tuple[float, float]:
    traffic = pipeline.update_program(recipe).bytes_per_element
    traffic += recipe.grad_dtype.itemsize * recipe.gate.clips
    if recipe.projects:
        traffic += recipe.storage.weight.dtype.itemsize
        traffic += pipeline.projection_program(recipe).bytes_per_element
    return traffic, sum(column.bytes_per_element for column in recipe.storage.columns)


def explain(optimizer: "FusedOptimizer") -> Explanation:
    gate, sizes = Gate(clips=optimizer.clipping.on), collections.defaultdict(list)
    with torch.no_grad(), routing.usable_gradients(optimizer, optimizer.param_groups, gate):
        for group in optimizer.param_groups:
            for param in group["params"]:
                if (param.requires_grad or param.grad is not None) and not is_lazy(param):
                    route, cost = routing.route(optimizer, group, param, gate), None
                    if route.backend != routing.TORCH_OPTIM:
                        cost = _bytes_per_element(routing.recipe(optimizer, group, param, gate))
                    key = param.device, param.dtype, route.backend, route.reason
                    sizes[key, cost].append(
                        sharding.shard(param).numel() * (1 + param.is_complex())
                    )
    entries = []
    for (key, cost), counts in sizes.items():
        traffic, held = (round(each * sum(counts)) for each in cost) if cost else (None, None)
        entries.append(Entry(*key, len(counts), sum(counts), traffic, held))
    return Explanation(entries)
