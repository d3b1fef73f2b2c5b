"""Race fusedopt against torch and each installed peer, and write a table, JSON and plots."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

import pytest

from bench import publish
from tests import simulator


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--full", action="store_true", help="every case, not just the quick set")
    parser.add_argument(
        "--counts",
        action="store_true",
        help="count launches, bytes and peak memory on a simulated GPU, and time nothing",
    )
    parser.add_argument(
        "-k", metavar="WORDS", help="only matching cases: as in pytest, or a regex for --counts"
    )
    parser.add_argument(
        "--parameters",
        action="append",
        default=[],
        metavar="LIST",
        help="time the optimizers on your shapes (4096x1024,1024) or on a torchvision model",
    )
    parser.add_argument(
        "--shape", action="append", default=[], help="time the layers on your shape (8192x1024)"
    )
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="output folder")
    parser.add_argument(
        "--compare", nargs=2, type=Path, metavar=("OLD", "NEW"), help="compare two output folders"
    )
    parser.add_argument(
        "--publish",
        action="store_true",
        help="run the cases of docs/benchmarks.md, then rewrite it and the README's figures",
    )
    arguments = parser.parse_args()
    if arguments.publish and (arguments.k or arguments.parameters or arguments.shape):
        parser.error("--publish runs a fixed set, so it takes no -k, --parameters or --shape")
    arguments.full |= arguments.publish
    # Each of these imports torch only once it has settled which GPU torch is to see.
    if arguments.compare:
        return compare(*arguments.compare)
    status = count(arguments) if arguments.counts else race(arguments)
    if arguments.publish and status == 0:
        publish.publish(arguments.out / ("counts.json" if arguments.counts else "results.json"))
    return status


def compare(*folders: Path) -> int:
    from bench import report

    old, new = (json.loads((folder / "results.json").read_text()) for folder in folders)
    print(report.comparison(old, new))
    return 0


def count(arguments: argparse.Namespace) -> int:
    try:
        wanted = re.compile(arguments.k or "", re.IGNORECASE)
    except re.error as error:
        sys.exit(f"With --counts, -k takes a regular expression: {error}")
    os.environ["SIMGPU_MODE"] = "counts"
    if reason := simulator.start(even_with_a_gpu=True):
        sys.exit(f"--counts needs the simulated GPU, but {reason}")
    from bench import count_cases, counts

    cases = count_cases.chosen(arguments.parameters, arguments.shape, arguments.full)
    cases = [case for case in cases if wanted.search(case.name)]
    if not cases:
        sys.exit(f"No case's name matches {arguments.k!r}")
    print(counts.write(counts.run(cases), arguments.out))
    print(f"The table and JSON are in {arguments.out}")
    return 0


def race(arguments: argparse.Namespace) -> int:
    if simulator.active():
        print("A simulated GPU's times mean nothing, so this times the CPU. See --counts.")
    if simulator.active() or arguments.publish:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    own = [f"--parameters={text}" for text in arguments.parameters]
    own += [f"--shape={text}" for text in arguments.shape]
    chosen = " and ".join(f"({words})" for words in (arguments.k, own and "your_") if words)
    options = ["-k", chosen, f"--out={arguments.out}", *own, *["--full"] * arguments.full]
    options += ["--published"] * arguments.publish
    return pytest.main([str(Path(__file__).parent), "-v", "--benchmark-quiet", *options])


if __name__ == "__main__":
    sys.exit(main())
