"""Counted figures that have a target, as the rows of a table."""

from collections.abc import Iterator, Mapping
from typing import Any

TITLE = "Muon, LAMB, Lion and max-norm"
HEADINGS = ["Optimizer step", "Figure", "fusedopt", "Peer", "Target"]
# Each figure's label, and its format.
FIGURES = {
    "launches": ("Launches", "{:,.0f}"),
    "bytes_a_parameter": ("Bytes a parameter, outside matrix products", "{:.2f}"),
    "scratch_mib": ("Scratch memory, MiB", "{:,.0f}"),
}


def rows(cases: Mapping[str, Mapping[str, Any]]) -> Iterator[list[str]]:
    """A case holds our figures, the peer's, and under "targets" the most that each may be."""
    for name, case in cases.items():
        for number, (figure, most) in enumerate(case["targets"].items()):
            (label, form), ours = FIGURES[figure], case["fusedopt"][figure]
            target = "" if most is None else f"at most {most:,}{', MISSED' * (ours > most)}"
            values = form.format(ours), form.format(case["peer"][figure])
            yield ["" if number else name, label, *values, target]
