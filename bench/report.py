"""Benchmark records as a table."""

from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from bench.race import OURS

Records = Mapping[str, Mapping[str, Any]]  # what `race` left, by the name of the case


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
