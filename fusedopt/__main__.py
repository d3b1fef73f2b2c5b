"""Checks fusedopt against torch on this machine. `build` only compiles the C++ modules ahead."""

import argparse
import sys

from fusedopt.runtime import native
from fusedopt.selfcheck.run import check_machine


def build() -> bool:
    try:
        for name in native.module_names():
            print(f"{name}: {native.build(name).__file__}")
        native.cpu_library("")
    except native.BuildError as error:
        print(f"The build failed, so fusedopt uses its Python path.\n{error}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusedopt", description=__doc__)
    parser.add_argument("command", nargs="?", choices=["build"])
    command = build if parser.parse_args().command == "build" else check_machine
    return 0 if command() else 1


if __name__ == "__main__":
    sys.exit(main())
