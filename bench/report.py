"""Benchmark records as tables, JSON and plots."""

import collections
import importlib.metadata
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cpuinfo  # comes with pytest-benchmark
import torch
from matplotlib.figure import Figure
from tabulate import tabulate

import fusedopt
from bench import timing
from bench.race import OURS
from fusedopt.runtime.replay.plan import ceil_div

Records = Mapping[str, Mapping[str, Any]]  # what `race` left, by the name of the case
MOST_BARS = 80
PACKAGES = "triton", "transformers", "liger_kernel", "torch-optimi", "bitsandbytes", "flashoptim"


def _beside_target(value: float, target: float | None, form: str) -> str:
    shown = form.format(value)
    if target is None:
        return shown
    return f"{shown} (target {form.format(target)}{'' if value >= target else ', MISSED'})"


def table(records: Records) -> str:
    """One Markdown row for each case."""
    rows = []
    for name, record in records.items():
        share = record["share"].get(OURS)
        speedups = (
            _beside_target(ratio, record["speedup_targets"].get(peer), "{:.2f}x") + f" {peer}"
            for peer, ratio in record["speedup"].items()
        )
        rows.append(
            {
                "case": name,
                "time, us": f"{record['time_us'][OURS]:,.0f}",
                "copy rate": share and _beside_target(share, record["share_target"], "{:.0%}"),
                "speed against": "; ".join(speedups),
                "notes": "; ".join(f"{k} {v:.3g}" for k, v in record["notes"].items()),
            }
        )
    return tabulate(rows, headers="keys", tablefmt="github", disable_numparse=True)


def machine() -> dict[str, Any]:
    """The hardware and the versions behind a run."""
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    return {
        "GPU": torch.cuda.get_device_name() if timing.ON_GPU else "none",
        "CPU": cpuinfo.get_cpu_info().get("brand_raw"),
        "cores": os.cpu_count(),
        "torch threads": torch.get_num_threads(),
        "copy rate, GB/s": round(timing.copy_bytes_per_us() / 1000),
        "fusedopt": fusedopt.__version__,
        "torch": torch.__version__,
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def _described(facts: Mapping[str, Any]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in facts.items())


def comparison(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The cases that two runs share, the greatest slowdown first."""
    rows = [
        (name, before, after, before / after)
        for name in old["cases"].keys() & new["cases"].keys()
        for before, after in [(run["cases"][name]["time_us"][OURS] for run in (old, new))]
    ]
    headers = "case", "old, us", "new, us", "speed-up"
    text = tabulate(sorted(rows, key=lambda row: row[-1]), headers, "github", ",.2f")
    return f"Old: {_described(old['machine'])}\nNew: {_described(new['machine'])}\n\n{text}"


def plot(records: Records, field: str, label: str, path: Path) -> None:
    """One panel for each feature: a field of every contender against the input's size."""
    panels: dict[str, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
    for record in records.values():
        for name, value in record[field].items():
            series = record["label"] if name == OURS else name
            panels[record["feature"]][series].append((record["size"], value))
    if not panels:
        return
    columns = min(4, len(panels))
    rows = ceil_div(len(panels), columns)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    colours: dict[str, str] = {}
    for number, (feature, contenders) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=feature, xscale="log")
        for name, points in contenders.items():
            style = "o" if name.startswith(OURS) else "x"
            colour = colours.setdefault(name, f"C{len(colours)}")
            axes.plot(*zip(*points, strict=True), style, color=colour, label=name)
        axes.set(yscale="log") if field == "time_us" else axes.set_ylim(bottom=0)
        axes.set(xlabel="elements", ylabel=label)
        axes.legend(fontsize="small")
    figure.savefig(path)


def plot_speedups(records: Records, path: Path) -> None:
    """One bar for each case and peer: the peer's time over ours. A long run shows its worst."""
    worst = sorted(records, key=lambda name: min(records[name]["speedup"].values()))[:MOST_BARS]
    records = {name: record for name, record in records.items() if name in worst}
    figure = Figure(figsize=(9, 1 + 0.4 * len(records)), layout="constrained")
    axes = figure.add_subplot(xlabel="the peer's time over fusedopt's")
    bars = collections.defaultdict(list)
    for row, record in enumerate(records.values()):
        height = 0.8 / max(1, len(record["speedup"]))
        for place, (peer, ratio) in enumerate(record["speedup"].items()):
            bars[peer].append((row - 0.4 + (place + 0.5) * height, ratio, height))
    for peer, columns in bars.items():
        axes.bar_label(axes.barh(*zip(*columns, strict=True), label=peer), fmt="%.2f", padding=2)
    axes.axvline(1, color="0.3", linestyle=":")
    axes.set_yticks(range(len(records)), list(records))
    axes.set_ylim(len(records) - 0.5, -0.5)
    figure.legend(loc="outside upper center", ncols=len(bars))
    figure.savefig(path)


def write(records: Records, folder: Path) -> None:
    """Save results.md, results.json, time.png, share.png and speedup.png."""
    folder.mkdir(parents=True, exist_ok=True)
    facts = machine()
    (folder / "results.json").write_text(json.dumps({"machine": facts, "cases": records}, indent=1))
    (folder / "results.md").write_text(f"{_described(facts)}\n\n{table(records)}\n")
    plot(records, "time_us", "time, us", folder / "time.png")
    plot(records, "share", "share of the copy rate", folder / "share.png")
    plot_speedups(records, folder / "speedup.png")
