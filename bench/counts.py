"""Counts each contender's launches, bytes and peak memory on the simulated GPU."""

import collections
import contextlib
import gc
import importlib.metadata
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch.optim.optimizer import register_optimizer_step_post_hook
from tqdm import tqdm

import fusedopt
from bench import targets
from bench.timing import Work
from tests.simulator.counting import count, large_kernels_skipped

Contender = Callable[[], Work]  # allocates what it needs, and returns the call to count
Records = dict[str, dict[str, dict[str, Any]]]  # by table, case and contender
COLUMNS = {"launches": "Launches", "bytes": "MB moved", "peak_bytes": "Peak MB"}
# Inductor would choose by timing, which means nothing here. Padding would only add to its bytes.
UNTIMED = {"deterministic": True, "triton.autotune_pointwise": False, "shape_padding": False}

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}


@dataclass
class Counted:
    """One row of a table. A contender that rows share is counted once."""

    table: str
    name: str
    contenders: dict[str, Contender]
    # The figures of `targets.FIGURES` to show in place of the usual three, and the most allowed.
    targets: dict[str, float | None] = field(default_factory=dict)

    @property
    def needs_bytes(self) -> bool:
        """Only bytes need every block to be executed, which takes minutes for a large model."""
        return not self.targets or "bytes_a_parameter" in self.targets


def _requested_bytes(which: str) -> int:
    """What tensors asked for. The allocator's own rounding depends on what ran before."""
    return torch.cuda.memory_stats().get(f"requested_bytes.all.{which}", 0)


def _steps_taken(optimizers: Iterable[torch.optim.Optimizer]) -> list[int]:
    states = (state for each in optimizers for state in each.state.values())
    return [int(state["step"]) for state in states if "step" in state]


def _per_optimizer(
    optimizers: Iterable[torch.optim.Optimizer], by_name: Mapping[str, Any], peak: int
) -> dict[str, float]:
    """Scratch is all that is neither a weight, a gradient nor state, also if a plan keeps it."""
    params = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    state = [v for each in optimizers for entries in each.state.values() for v in entries.values()]
    held = [*params, *(param.grad for param in params), *state]
    lasting = sum(each.nbytes for each in held if torch.is_tensor(each) and each.is_cuda)
    others = (each for name, each in by_name.items() if PRODUCTS.isdisjoint(name.split(".")))
    return {
        "bytes_a_parameter": sum(each["bytes"] for each in others) / sum(map(torch.numel, params)),
        "scratch_mib": (peak - lasting) / 2**20,
    }


def figures(contender: Contender, needs_bytes: bool = True) -> dict[str, Any]:
    """Of a steady call. The peak includes all that the contender holds, such as its inputs."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    others = _requested_bytes("current")
    optimizers = set()
    with (
        large_kernels_skipped(),
        torch._inductor.config.patch(UNTIMED),
        register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.add(optimizer)),
    ):
        work = contender()
        for _ in range(2):  # the first call makes state and plans, and the second may settle them
            work()
    before = _steps_taken(optimizers)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with contextlib.nullcontext() if needs_bytes else large_kernels_skipped():
        counts = count(work)
    peak = _requested_bytes("peak") - others
    if _steps_taken(optimizers) != [steps + 1 for steps in before]:
        raise RuntimeError("The optimizer skipped its step, and so moved too few bytes")
    by_name = collections.defaultdict(lambda: {"launches": 0, "bytes": 0})
    for launch in counts.launches:
        by_name[launch.name]["launches"] += 1
        by_name[launch.name]["bytes"] += launch.bytes
    return {
        "launches": len(counts.launches),
        "bytes": counts.bytes,
        "peak_bytes": peak,
        "waits": counts.waits,
        "by_name": dict(by_name),
        **(_per_optimizer(optimizers, by_name, peak) if optimizers else {}),
    }


def run(cases: Iterable[Counted]) -> Records:
    records: Records = collections.defaultdict(dict)
    known: dict[Contender, dict[str, Any]] = {}
    for case in (progress := tqdm(cases, disable=None)):
        for name, contender in case.contenders.items():
            progress.set_description(f"{case.name}: {name}")
            known[contender] = known.get(contender) or figures(contender, case.needs_bytes)
            records[case.table].setdefault(case.name, {})[name] = known[contender]
        if case.targets:  # the other figures may be of kernels that were cut short
            row = records[case.table][case.name]
            row |= {name: {key: each[key] for key in case.targets} for name, each in row.items()}
            row["targets"] = case.targets
    return records


def _shown(figure: str, value: int) -> str:
    if figure == "launches":
        return f"{value:,}"
    return f"{value / 1e6:,.0f}" if value >= 1e7 else f"{value / 1e6:.3g}"


def table(title: str, cases: Mapping[str, Mapping[str, Any]]) -> str:
    """Each cell has every contender's figure, in the order that the first heading gives."""
    if title == targets.TITLE:
        return tabulate(targets.rows(cases), targets.HEADINGS, "github", disable_numparse=True)
    rows = [
        [
            name,
            *(" / ".join(_shown(key, each[key]) for each in row.values()) for key in COLUMNS),
        ]
        for name, row in cases.items()
    ]
    order = " / ".join(next(iter(cases.values())))
    return tabulate(rows, [f"{title}: {order}", *COLUMNS.values()], "github", disable_numparse=True)


def write(records: Records, folder: Path) -> str:
    """Save counts.md and counts.json, and return the first one's text."""
    facts = {
        "GPU": torch.cuda.get_device_name(),
        "fusedopt": fusedopt.__version__,
        "torch": torch.__version__,
        **{name: importlib.metadata.version(name) for name in ("triton", "transformers")},
    }
    versions = "; ".join(f"{name}: {value}" for name, value in facts.items())
    tables = [table(title, cases) for title, cases in records.items()]
    text = "\n\n".join([f"Counted on a simulator, not measured on a GPU. {versions}", *tables])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "counts.md").write_text(text + "\n")
    (folder / "counts.json").write_text(json.dumps({"machine": facts, "tables": records}, indent=1))
    return text
