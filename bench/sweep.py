"""Verify `fuse` on many tiny architectures, and count those whose norms and rotations all fuse.

    python -m bench.sweep [-v] [--autocast] [PATTERN or transformers/MODEL_TYPE ...]

Without a GPU it starts the simulator. The kernels are forced, as the models are tiny. It fails if
a result differs, if the report contradicts what ran, or if a share is below its target.
"""

import argparse
import fnmatch
import functools
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch

import fusedopt
from bench.architectures import ARCHITECTURES, Case, from_transformers
from fusedopt.fusion.findings import NORM, ROTARY
from fusedopt.runtime.compat import torch_dispatch

TARGETS = {NORM: 0.95, ROTARY: 0.75}  # the share of architectures in which all of a kind is fused


class Result(NamedTuple):
    report: fusedopt.Report
    verification: fusedopt.Verification

    def in_torch(self, what: str) -> list[str]:
        """The modules in which torch ran such a thing."""
        return [name for name, found in self.verification.in_torch.items() if what in found]

    def has(self, what: str) -> bool:
        kernels = [kernel for own in self.verification.kernels.values() for kernel in own]
        return bool(self.in_torch(what)) or any(what.split()[0] in kernel for kernel in kernels)

    def contradictions(self) -> list[str]:
        """Where the report claims a rotation that torch runs, or is silent on what torch runs."""
        missed = {miss.what for own in self.report.missed.values() for miss in own}
        claimed = [n for n in self.in_torch(ROTARY) if ROTARY in str(self.report.fused.get(n))]
        found = [f"a rotary embedding is claimed in {name}" for name in claimed]
        silent = [what for what in TARGETS if self.in_torch(what) and what not in missed]
        return found + [f"a missed {what} is not reported" for what in silent]


def examine(build: Callable[[], Case], device: torch.device, autocast: bool = False) -> Result:
    torch.manual_seed(0)
    model, *arguments = build()
    with torch.no_grad():  # norms start at one and some layers at zero, which would hide a mix-up
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    inputs, keywords = torch_dispatch.map_leaves(torch.Tensor, lambda t: t.to(device), arguments)
    report = fusedopt.fuse(model.to(device).train())
    with fusedopt.use_backend("triton"), torch.autocast(device.type, torch.bfloat16, autocast):
        return Result(report, fusedopt.verify(model, *inputs, **keywords))


def _chosen(patterns: list[str]) -> dict[str, Callable[[], Case]]:
    chosen = {}
    for pattern in patterns or ["*"]:
        names, (library, _, kind) = fnmatch.filter(ARCHITECTURES, pattern), pattern.partition("/")
        if not names and library != "transformers":
            raise SystemExit(f"no architecture matches {pattern!r}")
        other = {pattern: functools.partial(from_transformers, kind)}
        chosen |= {name: ARCHITECTURES[name] for name in names} or other
    return chosen


def _summary(result: Result) -> str:
    parts = [
        "matches" if result.verification else f"DIFFERS in {result.verification.mismatches[0]}"
    ]
    for what in filter(result.has, TARGETS):
        classes = sorted({result.report.class_names[name] for name in result.in_torch(what)})
        parts.append(f"{what} IN TORCH in {', '.join(classes)}" if classes else f"{what} fused")
    return "; ".join(parts + result.contradictions())


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="such as 'timm/*' or transformers/olmoe")
    parser.add_argument("--autocast", action="store_true", help="run under bf16 autocast")
    parser.add_argument("-v", action="store_true", help="print each report and comparison")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        again = [sys.executable, "-m", "bench.sweep", *sys.argv[1:]]
        return subprocess.call([sys.executable, "-m", "tests.simulator", *again])
    chosen, results = _chosen(options.patterns), []
    for name, build in chosen.items():
        try:
            results.append(examine(build, torch.device("cuda"), options.autocast))
        except Exception as error:  # one architecture must not hide the others
            print(f"{name:32} FAILED with {error!r:.300}", flush=True)
            continue
        print(f"{name:32} {_summary(results[-1])}", flush=True)
        if options.v:
            print(*results[-1], sep="\n")
    right = sum(bool(result.verification) for result in results)
    truthful = sum(not result.contradictions() for result in results)
    print(f"Results match in {right} of {len(chosen)}, and the report holds in {truthful}")
    passed = right == truthful == len(chosen)
    for what, target in TARGETS.items():
        having = [result for result in results if result.has(what)]
        fused = sum(not result.in_torch(what) for result in having)
        print(f"Every {what} is fused in {fused} of {len(having)}; the target is {target:.0%}")
        passed &= fused >= target * len(having)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
