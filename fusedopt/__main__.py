"""`python -m fusedopt` checks and times this machine's back ends; `build` compiles ahead."""

import argparse
import importlib.metadata
import platform
import sys
import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusedopt
from fusedopt.runtime import backend, cache, native

OPTIMIZERS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    **{name: {"eps": 1e-3} for name in ("Adagrad", "Adadelta", "RMSprop", "Adam", "AdamW")},
}
CHECKED_SHAPES = [(33, 65), (7,)]
TIMED_SHAPES = [(512, 512), (512,)] * 32
TOLERANCE = 1e-5  # of the largest value: about a hundred fp32 roundings


def _tensors(shapes: list[Any], device: torch.device, seed: int) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def _optimizer(
    cls: Any, shapes: list[Any], device: torch.device, wide: bool, **options: Any
) -> Any:
    params, grads = (_tensors(shapes, device, seed) for seed in (0, 1))
    params = [param.double() if wide else param for param in params]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.to(param.dtype)
    return cls(params, lr=0.01, weight_decay=0.1, **options)


def _after_steps(name: str, device: torch.device, ours: bool) -> list[Tensor]:
    cls = getattr(fusedopt if ours else torch.optim, name)
    optimizer = _optimizer(cls, CHECKED_SHAPES, device, not ours, **OPTIMIZERS[name])
    for _ in range(3):
        optimizer.step()
    return optimizer.param_groups[0]["params"]


LAYERS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "layer_norm": lambda f, x, weight: f.layer_norm(x.transpose(1, 2), (8,), weight),
    "rms_norm": lambda f, x, weight: f.rms_norm(x.transpose(1, 2), (8,), weight, 1e-6),
    "batch_norm": lambda f, x, weight: f.batch_norm(x, None, None, weight, training=True),
    "group_norm": lambda f, x, weight: f.group_norm(x, 2, weight),
    "cross_entropy": lambda f, x, weight: f.cross_entropy(x * weight[:, None], x.argmin(1)),
}


def _through_layer(name: str, device: torch.device, ours: bool) -> list[Tensor]:
    inputs = _tensors([(3, 8, 20), (8,)], device, 0)
    inputs = [(tensor if ours else tensor.double()).requires_grad_() for tensor in inputs]
    output = LAYERS[name](fusedopt.nn.functional if ours else torch.nn.functional, *inputs)
    return [output, *torch.autograd.grad(output.sin().sum(), inputs)]


def _mismatches(device: torch.device) -> list[str]:
    """The features whose results differ from torch's in float64."""
    checks = dict.fromkeys(OPTIMIZERS, _after_steps) | dict.fromkeys(LAYERS, _through_layer)
    wrong = []
    for name, run in checks.items():
        pairs = zip(run(name, device, True), run(name, torch.device("cpu"), False), strict=True)
        if not all((a.cpu() - b).abs().max() <= TOLERANCE * b.abs().max() for a, b in pairs):
            wrong.append(name)
    return wrong


def _step_us(cls: Any, device: torch.device, **options: Any) -> float:
    step = _optimizer(cls, TIMED_SHAPES, device, False, **options).step

    def ten_steps() -> None:
        for _ in range(10):
            step()
        torch.get_device_module(device).synchronize()

    return min(timeit.repeat(ten_steps, number=1, repeat=3)) / 10 * 1e6


def _report(name: str) -> bool:
    """Print one back end's line. False if it computes something wrong."""
    if reason := backend.why_unusable(name):
        print(f"{name:7} not usable: {reason}")
        return True
    interpreted = name == "triton" and backend.interpreting()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    on_cpu = accelerator is None or interpreted or name == "cpp"
    device = torch.device("cpu" if on_cpu else str(accelerator))
    with fusedopt.use_backend(name):
        if wrong := _mismatches(device):
            print(f"{name:7} MISMATCH on {device}: {', '.join(wrong)}")
            return False
        timing = "not timed in the interpreter"
        if not interpreted:
            ours, default = (_step_us(lib.AdamW, device) for lib in (fusedopt, torch.optim))
            fused = _step_us(torch.optim.AdamW, device, fused=True)
            timing = f"AdamW {ours:,.0f} us; torch.optim {default:,.0f} us, fused {fused:,.0f} us"
    print(f"{name:7} matches torch on {device}. {timing}")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fusedopt", description=__doc__)
    parser.add_argument("command", nargs="?", choices=["build"])
    if parser.parse_args().command == "build":
        try:
            for name in native.module_names():
                print(f"{name}: {native.build(name).__file__}")
            native.cpu_library("")
        except native.BuildError as error:
            print(f"The build failed, so fusedopt uses its Python path.\n{error}", file=sys.stderr)
            return 1
        return 0
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = [f"{n} {installed[n]}" for n in ("triton", "cuda-bindings") if n in installed]
    print(f"fusedopt {fusedopt.__version__}, Python {platform.python_version()}", end=", ")
    print(f"torch {torch.__version__}", *versions, sep=", ")
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"GPUs: {', '.join(gpus) or 'none'}. Cache: {cache.cache_dir()}")
    print(f"Timed on {len(TIMED_SHAPES)} fp32 tensors of 8.4 million elements in all.")
    return 0 if all(list(map(_report, backend.BACKENDS))) else 1


if __name__ == "__main__":
    sys.exit(main())
