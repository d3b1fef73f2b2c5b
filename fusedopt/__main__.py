"""Checks fusedopt against torch on this machine. `build` only compiles the C++ modules ahead."""

import argparse
import sys

from fusedopt.runtime import build
from fusedopt.selfcheck.run import check_machine


def build_ahead() -> bool:
    try:
        for name in build.start_all():
            print(f"{name}: {build.host_module(name).__file__}")
        build.cpu_library("")
    except build.BuildError as error:
        print(f"The build failed, so fusedopt uses its Python path.\n{error}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusedopt", description=__doc__)
    parser.add_argument("command", nargs="?", choices=["build"])
    command = build_ahead if parser.parse_args().command == "build" else check_machine
    return 0 if command() else 1


if __name__ == "__main__":
    sys.exit(main())
