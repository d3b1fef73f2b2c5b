"""Write docs/benchmarks.md and the README's figures from bench/results.json."""

import argparse
import json
import re
import string
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench import published, targets
from bench.published import Cell

ROOT = Path(__file__).parents[1]
RESULTS, TEMPLATE = ROOT / "bench/results.json", ROOT / "bench/page_template.md"
PAGE, README = ROOT / "docs/benchmarks.md", ROOT / "README.md"

Results = Mapping[str, Any]  # "counts" and "timings". Each has its "machine" and its "cases".
FIGURES = {"launches": ("Launches", 1), "bytes": ("MB moved", 1e6), "peak_bytes": ("Peak MB", 1e6)}
HEADINGS = {"torch fused": "torch, `fused=True`", "compiled": "`torch.compile`"}
HEADLINE_MODEL = "GPT-2, 4 x 1,024 tokens"
NOISE = 0.05  # a ratio of times that is this close to 1 is a tie
NOT_TIMED = "not timed"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], figures: range) -> str:
    """Markdown, with the columns in `figures` aligned to the right."""
    rule = ["--:" if column in figures else "---" for column in range(len(headings))]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _described(machine: Mapping[str, Any]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in machine.items())


def _counts_table(title: str, cases: Mapping[str, Any]) -> str:
    """A row for each figure of each case, with the least in bold."""
    contenders, rows = list(next(iter(cases.values()))), []
    for name, case in cases.items():
        for number, (field, (label, unit)) in enumerate(FIGURES.items()):
            values = [round(case[contender][field] / unit) for contender in contenders]
            cells = [f"**{value:,}**" if value == min(values) else f"{value:,}" for value in values]
            rows.append(["" if number else name, label, *cells])
    headings = [title, "Figure", *(HEADINGS.get(name, name) for name in contenders)]
    return _table(headings, rows, range(2, len(headings)))


def _ratio(results: Results, cell: Cell) -> float | None:
    times = results.get("timings", {}).get("cases", {}).get(cell.case)
    return times and times[cell.baseline] / times["fusedopt"]


def _shown(ratio: float | None) -> str:
    return f"{ratio:.2f}" if ratio else NOT_TIMED


def _timings_table(results: Results, title: str) -> str:
    table = published.TABLES[title]
    rows = [
        [name, *(_shown(_ratio(results, cell)) for cell in cells.values())]
        for name, cells in table.items()
    ]
    headings = [title, *next(iter(table.values()))]
    return _table(headings, rows, range(1, len(headings)))


def _slower_table(results: Results) -> str:
    """Every figure that is under 1 by more than noise, and known weak spots that are not timed."""
    ratios = {name: _ratio(results, cell) for name, cell in published.CELLS.items()}
    rows = [
        [name, _shown(ratios[name]), cell.why_slower]
        for name, cell in published.CELLS.items()
        if (ratios[name] < 1 - NOISE if ratios[name] else cell.why_slower)
    ]
    return _table(["On a CPU", "Speed", "Reason"], rows, range(1, 2))


def page(results: Results) -> str:
    counts, timings = results["counts"], results.get("timings")
    tables = dict(counts["cases"])
    with_targets = targets.rows(tables.pop(targets.TITLE, {}))
    counted = {title: _counts_table(title, cases) for title, cases in tables.items()}
    return string.Template(TEMPLATE.read_text()).substitute(
        counted_on=_described(counts["machine"]),
        optimizer_counts=counted["Optimizer step"],
        target_counts=_table(targets.HEADINGS, with_targets, range(2, 4)),
        layer_counts=counted["Layer"],
        model_counts=counted["Training step"],
        timed_on=_described(timings["machine"]) if timings else "The result file has no timings",
        optimizer_times=_timings_table(results, "Optimizer"),
        peer_times=_timings_table(results, "Beside its peer"),
        option_times=_timings_table(results, "AdamW with"),
        layer_times=_timings_table(results, "Layer"),
        model_times=_timings_table(results, "Training step"),
        slower=_slower_table(results),
        noise=f"{NOISE:.0%}",
    )


def _gain(steps: Mapping[str, Any]) -> str:
    ours, theirs = (steps[HEADLINE_MODEL][name] for name in ("fusedopt", "torch"))
    launches, moved, peak = (f"{1 - ours[field] / theirs[field]:.0%}" for field in FIGURES)
    return (
        f"On a GPU, a GPT-2 training step makes **{launches} fewer launches, moves {moved} fewer "
        f"bytes and needs {peak} less memory** than in eager torch with its fused AdamW."
    )


def _cpu_headline(results: Results) -> str:
    cells = published.TABLES["Optimizer"]["AdamW"]
    large, small = (_ratio(results, cells[f"{n}, `fused=True`"]) for n in ("ResNet-50", "MLP"))
    if not (large and small):
        return ""
    return (
        f"Timed on {results['timings']['machine']['torch threads']} CPU threads, with `fused=True` "
        f"on both sides, an AdamW step runs at {large:.2f} times torch's speed on ResNet-50's "
        f"weights, and at {small:.2f} times on a tiny MLP's."
    )


def readme(results: Results) -> str:
    """The README, with new text in each `<!-- generated: NAME -->` block."""
    steps = results["counts"]["cases"]["Training step"]
    plain = {name: case for name, case in steps.items() if "linear loss" not in name}
    blocks = {
        "gain": textwrap.fill(_gain(steps), 120),
        "counts": _counts_table("Training step", plain),
        "cpu": textwrap.fill(_cpu_headline(results), 120),
    }
    return re.sub(
        r"(<!-- generated: (\w+) -->).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n\n{blocks[match[2]]}\n\n{match[3]}",
        README.read_text(),
        flags=re.DOTALL,
    )


def with_run(results: Results, run: Mapping[str, Any]) -> Results:
    """`results`, with its counts or its timings replaced by what the page needs of `run`."""
    machine = dict(run["machine"])
    if "tables" in run:
        cases = {
            title: {
                name: case
                if title == targets.TITLE
                else {who: {key: each[key] for key in FIGURES} for who, each in case.items()}
                for name, case in table.items()
            }
            for title, table in run["tables"].items()
        }
        if "compiled" not in cases.get("Training step", {}).get(HEADLINE_MODEL, {}):
            raise ValueError("The page needs the counts of `python -m bench --counts --full`")
        return {**results, "counts": {"machine": machine, "cases": cases}}
    cases = {
        name: {who: round(time, 2) for who, time in case["time_us"].items()}
        for name, case in run["cases"].items()
        if name in published.CASES
    }
    if machine.pop("GPU") != "none" or not cases:
        raise ValueError("The page needs the CPU timings of `python -m bench --publish`")
    return {**results, "timings": {"machine": machine, "unit": "us", "cases": cases}}


def publish(run: Path | None = None) -> None:
    """Take in a run's JSON file, if one is given, and write the pages."""
    results = json.loads(RESULTS.read_text())
    if run:
        results = with_run(results, json.loads(run.read_text()))
    texts = {
        RESULTS: json.dumps(results, indent=1) + "\n",
        PAGE: page(results),
        README: readme(results),
    }
    for path, text in texts.items():
        path.write_text(text)
        print(f"Wrote {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument(
        "run", nargs="?", type=Path, help="a finished run's counts.json or results.json, to take in"
    )
    publish(parser.parse_args().run)
