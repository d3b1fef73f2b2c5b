"""Race fusedopt against torch and each installed peer, and write a table, JSON and plots."""

import argparse
import json
import sys
from pathlib import Path

import pytest

from bench import report


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--full", action="store_true", help="every case, not just the quick set")
    parser.add_argument("-k", metavar="WORDS", help="only matching cases, as in pytest")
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
    arguments = parser.parse_args()
    if arguments.compare:
        old, new = (
            json.loads((folder / "results.json").read_text()) for folder in arguments.compare
        )
        print(report.comparison(old, new))
        return 0
    own = [f"--parameters={text}" for text in arguments.parameters]
    own += [f"--shape={text}" for text in arguments.shape]
    chosen = " and ".join(f"({words})" for words in (arguments.k, own and "your_") if words)
    options = ["-k", chosen, f"--out={arguments.out}", *own, *["--full"] * arguments.full]
    return pytest.main([str(Path(__file__).parent), "-v", "--benchmark-quiet", *options])


if __name__ == "__main__":
    sys.exit(main())
