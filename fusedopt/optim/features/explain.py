"""`optimizer.explain()`: how parameters are stored and updated, and what a step costs."""

import collections
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from fusedopt.optim import naming
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.rule_by_group import RuleByGroup
from fusedopt.optim.state import sharding
from fusedopt.optim.state.formats import Coded, CopiedMaster, Format, SplitMaster
from fusedopt.optim.state.layouts import Storage
from fusedopt.optim.step import pipeline, routing
from fusedopt.optim.step.pipeline import GradientScaling

_HEADINGS = (
    "device",
    "weights",
    "moments",
    "tensors",
    "elements",
    "state MB",
    "MB a step",
    "back end",
)
_NUMERIC = _HEADINGS[3:7]
_SHORT_NAMES = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}


@dataclass(frozen=True)
class Entry:
    """Parameters that are updated alike.

    Attributes:
        device: Where they are.
        dtype: Their dtype.
        backend: The back end that updates them, or ``"torch.optim"`` for torch's own code.
        reason: Why that one.
        weights: How the weights are stored, such as ``"bf16 + master"``.
        moments: How the moments are stored, such as ``"8-bit"``.
        tensors: How many parameters there are.
        elements: How many real numbers they hold on this rank.
        bytes_per_step: Read plus written by the step's passes, which leaves out Muon's iteration.
            None for torch's own code.
        state_bytes: Of moments, master bits and averages. None for torch's own code.
        rule: The name of their update rule, which for Muon is ``"Muon"`` or ``"AdamW"``.
        names: The names of those that have one, from the model or the groups.
    """

    device: torch.device
    dtype: torch.dtype
    backend: str
    reason: str
    weights: str
    moments: str
    tensors: int
    elements: int
    bytes_per_step: int | None
    state_bytes: int | None
    rule: str
    names: tuple[str, ...]


class Explanation(tuple[Entry, ...]):
    """One :class:`Entry` for each set of parameters. It prints as a table.

    Printing reads the count of skipped steps, and so waits for the GPU.
    """

    _max_grad_norm: float | None = None
    _skipped_steps: Tensor | None = None
    _ema_decays: Sequence[float | Tensor] = ()
    _averages_buffers = False
    _chooses_rules = False

    def __repr__(self) -> str:
        reasons = list(dict.fromkeys(entry.reason for entry in self))
        rows = [_row(entry, reasons.index(entry.reason) + 1) for entry in self]
        notes = [f"[{number}] {reason}" for number, reason in enumerate(reasons, 1)]
        headings: tuple[str, ...] = _HEADINGS
        if self._chooses_rules:
            headings = ("rule", *headings)
            rows = [(entry.rule, *row) for entry, row in zip(self, rows, strict=True)]
            notes += self._split()
        return "\n".join([*_aligned([headings, *rows]), *notes, *self._settings()])

    def _split(self) -> list[str]:
        """The parameters of each rule, with a `*` for the number of a repeated layer."""
        lines = []
        for rule in dict.fromkeys(entry.rule for entry in self):
            names = [name for entry in self if entry.rule == rule for name in entry.names]
            if listed := ", ".join(self._shortened(names)):
                lines += textwrap.wrap(f"{rule}: {listed}", 100, subsequent_indent="    ")
        return lines

    def _shortened(self, names: Sequence[str]) -> list[str]:
        """A pattern stands for several names only if no other rule has one that fits it."""
        everyones = collections.Counter(_pattern(name) for entry in self for name in entry.names)
        these = collections.Counter(map(_pattern, names))
        whole = {pattern for pattern, count in these.items() if 1 < count == everyones[pattern]}
        return list(dict.fromkeys(_pattern(n) if _pattern(n) in whole else n for n in names))

    def _settings(self) -> list[str]:
        clipping, averaging, skipped = "off", "off", "counted only with max_grad_norm"
        if self._max_grad_norm is not None and self._skipped_steps is not None:
            clipping = f"max_grad_norm={float(self._max_grad_norm):g}"
            skipped = f"{int(self._skipped_steps):,}"
        if decays := dict.fromkeys(f"{float(decay):g}" for decay in self._ema_decays):
            averaged = "weights and buffers" if self._averages_buffers else "weights"
            averaging = f"ema_decay={', '.join(decays)}, of the {averaged}"
        return [f"Clipping: {clipping}", f"Averaging: {averaging}", f"Skipped steps: {skipped}"]


def _pattern(name: str) -> str:
    return re.sub(r"\b\d+\b", "*", name)


def _row(entry: Entry, note: int) -> tuple[str, ...]:
    sizes = entry.state_bytes, entry.bytes_per_step
    return (
        *(str(entry.device), entry.weights, entry.moments),
        *(f"{entry.tensors:,}", f"{entry.elements:,}"),
        *("-" if size is None else f"{size / 1e6:,.2f}" for size in sizes),
        f"{entry.backend} [{note}]",
    )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    columns = []
    for column in zip(*rows, strict=True):
        justify = str.rjust if column[0] in _NUMERIC else str.ljust
        columns.append([justify(text, max(map(len, column))) for text in column])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _dtype_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype, str(dtype).removeprefix("torch."))


def _format_name(format: Format) -> str:
    if isinstance(format, Coded):
        return "8-bit"
    if isinstance(format, SplitMaster | CopiedMaster):
        return f"{_dtype_name(format.dtype)} + master"
    return _dtype_name(format.dtype) + " stochastic" * format.needs_noise


def _storage_names(storage: Storage) -> tuple[str, str]:
    moments = ", ".join(dict.fromkeys(map(_format_name, storage.moments)))
    return _format_name(storage.weight), moments or "none"


def _bytes_per_element(recipe: pipeline.Recipe) -> tuple[float, float]:
    """What a step moves, and what the state holds."""
    traffic = pipeline.passes(recipe).bytes_per_element
    traffic += recipe.grad_dtype.itemsize * recipe.scaling.clips
    return traffic, sum(column.bytes_per_element for column in recipe.storage.columns)


def _entries(optimizer: OptimizerCore) -> Iterator[Entry]:
    scaling, alike = GradientScaling(clips=optimizer._clipping.on), collections.defaultdict(list)
    with torch.no_grad(), routing.usable_gradients(optimizer, optimizer.param_groups, scaling):
        members = ((group, p) for group in optimizer.param_groups for p in group["params"])
        for group, param in members:
            if (param.requires_grad or param.grad is not None) and not is_lazy(param):
                route = routing.route(optimizer, group, param, scaling)
                storage, cost = (_dtype_name(param.dtype), "-"), None
                if route.backend != routing.TORCH_OPTIM:
                    recipe = routing.recipe(optimizer, group, param, scaling)
                    storage, cost = _storage_names(recipe.storage), _bytes_per_element(recipe)
                key = param.device, param.dtype, route.backend, route.reason, *storage
                alike[key, cost, optimizer._rule_name(group)].append(param)
    known = naming.known_names(optimizer.param_groups, optimizer._model)
    for (key, cost, rule), params in alike.items():
        counts = [sharding.shard(param).numel() * (1 + param.is_complex()) for param in params]
        names = tuple(known[param] for param in params if param in known)
        traffic, held = (round(each * sum(counts)) for each in cost) if cost else (None, None)
        yield Entry(*key, len(counts), sum(counts), traffic, held, rule, names)


def explain(optimizer: OptimizerCore) -> Explanation:
    """The report for an optimizer as it is now. Making it does not wait for the GPU."""
    report, clipping = Explanation(_entries(optimizer)), optimizer._clipping
    if clipping.on:
        report._max_grad_norm = clipping.group["max_grad_norm"]
        report._skipped_steps = clipping.skipped_steps.clone()
    decays = (group.get("ema_decay") for group in optimizer.param_groups)
    report._ema_decays = [decay for decay in decays if decay is not None]
    report._averages_buffers = optimizer._buffer_average is not None
    report._chooses_rules = isinstance(optimizer._fused_rule, RuleByGroup)
    return report
