"""Runs the checks on each kind of device, prints their progress, and gives the verdict."""

import contextlib
import logging
import textwrap
import warnings
from collections.abc import Iterator

import torch

from fusedopt.runtime import backend
from fusedopt.selfcheck import layers, machine, optimizers, training
from fusedopt.selfcheck.compare import CPU, Check, CheckFailed

RAN_ON = {
    "cuda": "CUDA kernels",
    "triton": "Triton kernels",
    "cpp": "compiled CPU loops",
    "torch": "PyTorch's operators",
}


def checks_for(device: torch.device) -> dict[str, Check]:
    checks = optimizers.CHECKS | layers.CHECKS | {"fuse": training.fused_model}
    for name in () if backend.forced_backend() else ("triton", "torch"):
        if name != backend.backend_for(device) and backend.serves(name, device):
            checks[f"AdamW on the {name} back end"] = optimizers.in_backend(name)
    if not backend.why_unusable("cpp"):
        checks["AdamW on the cpp back end"] = lambda _: optimizers.in_backend("cpp")(CPU)
    if device.type == "cuda":  # last, because a capture that fails can spoil the device
        checks["a training step in a CUDA graph"] = training.cuda_graph
    return checks


@contextlib.contextmanager
def _working_on(device: torch.device) -> Iterator[None]:
    """With TF32 off, which some containers turn on: it is a thousand times coarser than fp32."""
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            yield
            torch.get_device_module(device).synchronize()  # a kernel's fault shows at a wait
    finally:
        torch.set_float32_matmul_precision(previous)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """The report lists the fallbacks itself, and a progress message would split a check's line."""
    logger = logging.getLogger("fusedopt")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fusedopt (could not build|cannot use)")
            yield
    finally:
        logger.setLevel(level)


def _describe(error: Exception) -> str:
    text = str(error) if isinstance(error, CheckFailed) else f"{type(error).__name__}: {error}"
    return textwrap.indent(text.strip(), " " * 10).lstrip()


def check_device(device: torch.device) -> dict[str, str | None]:
    """For each check, the back end on which it passed, or None if it failed."""
    checks, results = checks_for(device), dict[str, str | None]()
    for number, (name, check) in enumerate(checks.items(), 1):
        print(f"  {number:2}/{len(checks)}   {name:40}", end="", flush=True)
        try:
            with _working_on(device):
                torch.manual_seed(0)
                ran_on = check(device)
            print(f"ok, on {RAN_ON[ran_on]}", flush=True)
            results[name] = ran_on
        except Exception as error:  # whatever goes wrong is this check's failure
            print(f"FAILED: {_describe(error)}", flush=True)
            results[name] = None
    return results


def _print_times(name: str, device: torch.device) -> None:
    if machine.is_simulated(name) or (device == CPU and backend.backend_for(device) == "triton"):
        print("  Not timed, since no real hardware runs these kernels.")
        return
    try:
        with _working_on(device):
            print(f"  {machine.step_times(device)}")
    except RuntimeError as error:  # such as too little free memory
        print(f"  Not timed: {_describe(error)}")


def check_machine() -> bool:
    """Print the whole report, which ends with the verdict. True if every check passed."""
    print(machine.versions())
    try:
        backend.require(backend.forced_backend() or "torch")
        devices = machine.devices()
    except (RuntimeError, ValueError) as error:  # a bad FUSEDOPT_BACKEND, or CUDA does not start
        print(f"\nFAILED: nothing was checked: {error}")
        return False
    failed, total, with_kernels, slower = [], 0, [], False
    for name, device in devices.items():
        print(f"\nChecking on {device}: {name}. A first run is slow, because it compiles.")
        with _without_notices():
            results = check_device(device)
        total += len(results)
        failed += [f"{check} on {device}" for check, ran_on in results.items() if ran_on is None]
        if device.type == "cuda" and {"cuda", "triton"} & set(results.values()):
            with_kernels.append(name)
        if None not in results.values():
            _print_times(name, device)
        for line in machine.fallbacks(device):
            slower = True
            print(f"  Slower fallback: {line}")

    if failed:
        print(f"\nFAILED {len(failed)} of {total} checks: {'; '.join(failed)}")
        return False
    if not with_kernels:
        scope = "No GPU kernel was checked."
    elif all(map(machine.is_simulated, with_kernels)):
        scope = "The GPU kernels ran on a simulator, which is no GPU."
    else:
        scope = f"The kernels agree with torch on {', '.join(with_kernels)}."
    print(f"\nPASSED all {total} checks. {scope}" + " A slower fallback is in use." * slower)
    return True
