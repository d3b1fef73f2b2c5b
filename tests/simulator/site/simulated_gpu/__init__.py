"""Puts the simulator under torch, Triton and NVRTC. Nothing is loaded until one is imported."""

import importlib
import itertools
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# The function in adapters.py that is given each module once it has been imported.
ADAPTERS = {
    "torch": "adapt_torch",
    "torch.distributed._functional_collectives": "adapt_collectives",
    "torch.distributed.distributed_c10d": "adapt_process_groups",
    "torch.nn.parallel.comm": "adapt_data_parallel",
    "triton.backends.nvidia.compiler": "adapt_triton",
    "cuda.bindings.nvrtc": "adapt_nvrtc",
}
DRIVER_USERS = "torch", "triton", "cuda"


def visible_devices() -> int:
    """As with a real driver, CUDA_VISIBLE_DEVICES ends at the first entry that names no card."""
    cards = [str(index) for index in range(int(os.environ.get("SIMGPU_DEVICES", 2)))]
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(cards)).split(",")
    return len(list(itertools.takewhile(cards.__contains__, wanted)))


def active() -> bool:
    if any(name in sys.modules for name in DRIVER_USERS):
        return "simulated_gpu.device" in sys.modules
    return _hook in sys.meta_path and visible_devices() > 0


def install() -> None:
    if "SIMGPU_LIBRARY" in os.environ and _hook not in sys.meta_path:
        sys.meta_path.insert(0, _hook)


class _ImportHook:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in DRIVER_USERS and active():
            importlib.import_module("simulated_gpu.device")
        # With no GPU in sight the compilers are still adapted, since they fill the same caches.
        if name not in ADAPTERS or (name.startswith("torch") and not active()):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                getattr(importlib.import_module("simulated_gpu.adapters"), ADAPTERS[name])(module)

            spec.loader.exec_module = execute_and_adapt
        return spec


_hook = _ImportHook()
