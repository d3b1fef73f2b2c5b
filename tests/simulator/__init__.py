"""An NVIDIA GPU for a machine without one. README.md says what it shows, and what it is not."""

import importlib
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

from tests.simulator import build

# What a process needs to use the built library. Children find it through PYTHONPATH.
SITE = Path(__file__).parent / "site"

_DRIVER_FINDS_A_GPU = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def active() -> bool:
    """Whether the GPUs that torch sees in this process are simulated."""
    package = sys.modules.get("simulated_gpu")
    return package is not None and package.active()


def start(*, even_with_a_gpu: bool = False) -> str | None:
    """Give this process and its Python children a simulated GPU, unless there is a real one.

    Call it before torch is imported. Returns None if there is now a GPU of either kind.
    Otherwise it returns the reason, and has changed nothing.
    """
    if active():
        return None
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    version = _torch_cuda_version()
    if version is None:
        return "this build of torch has no CUDA"
    if not even_with_a_gpu and _has_real_gpu():
        return None
    if "torch" in sys.modules:
        return "torch was imported before the simulator started"
    if sys.platform != "linux" or not version.startswith("13."):
        return f"the simulator needs Linux and CUDA 13, not {sys.platform} and CUDA {version}"
    try:
        library = build.cached_library(_home())
    except (build.BuildError, OSError) as error:
        return f"the simulator could not be built: {error}"
    _export(library)
    sys.path.append(str(SITE))
    importlib.import_module("simulated_gpu").install()
    return None


def _home() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("SIMGPU_HOME") or caches / "fusedopt-simulator").absolute()


def _torch_cuda_version() -> str | None:
    spec = importlib.util.find_spec("torch")
    return spec and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]


def _has_real_gpu() -> bool:
    """Another process asks, since a driver that is loaded here could not be replaced."""
    command = [sys.executable, "-I", "-S", "-c", _DRIVER_FINDS_A_GPU]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


def _export(library: Path) -> None:
    os.environ["SIMGPU_LIBRARY"] = str(library)
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
    paths = [str(SITE), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.pop("TRITON_INTERPRET", None)
    # Compiled kernels carry their PTX here, so they get caches of their own.
    for name in ("TRITON", "TORCHINDUCTOR", "FUSEDOPT"):
        os.environ.setdefault(f"{name}_CACHE_DIR", str(_home() / name.lower()))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # each worker would import torch
