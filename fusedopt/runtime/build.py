"""The C++ in csrc/, built by ninja on first use: the host modules, and loops for the CPU."""

import ctypes
import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from types import ModuleType
from typing import Any

import ninja
import torch

from fusedopt.runtime import cache, progress

_PACKAGE = Path(__file__).parents[1]
# An installed package holds csrc/; a checkout has it next door.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"
HOST, OPTIMIZER = CSRC / "host", CSRC / "optimizer"
# Without NDEBUG, which torch is built with too, pybind11 checks the GIL at every reference count.
# The last flag keeps torch's headers from declaring all of its operators, which takes seconds.
_HOST_FLAGS = "-O2", "-DNDEBUG", "-fvisibility=hidden", "-DAT_PER_OPERATOR_HEADERS"


class BuildError(RuntimeError):
    """Some C++ did not compile."""


def in_background(function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Call a function in a thread. Python waits for it at exit, so a short program fills the cache.

    An executor would refuse once the main thread has ended, while training may go on in another.
    """
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=False).start()
    return future


def module_names() -> list[str]:
    """Each .cpp file in csrc/host/ is one module."""
    return sorted(path.stem for path in HOST.glob("*.cpp"))


def _compiler() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise BuildError(f"CXX is not a command: {error}") from error


def _compile(name: str) -> bytes:
    torch_dir = Path(torch.__file__).parent
    includes = "include", "include/torch/csrc/api/include", sysconfig.get_path("include")
    arguments = [
        *(*_HOST_FLAGS, str(HOST / f"{name}.cpp")),
        f"-DTORCH_EXTENSION_NAME=fusedopt_{name}",
        *(f"-isystem{torch_dir / folder}" for folder in includes),
        *(f"-L{torch_dir / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    return _run_compiler(arguments)


def _run_compiler(arguments: Sequence[str], source: str = "") -> bytes:
    """Build a shared library in a private folder, which holds `source` as source.cpp."""
    command = [*_compiler(), "-std=c++20", "-shared", "-fPIC", *arguments, "-o", "module.so"]
    with tempfile.TemporaryDirectory(prefix="fusedopt-build-") as folder:
        Path(folder, "source.cpp").write_text(source)
        rule = shlex.join(command).replace("$", "$$")
        Path(folder, "build.ninja").write_text(f"rule c\n command = {rule}\nbuild module.so: c\n")
        result = subprocess.run(
            [Path(ninja.BIN_DIR, "ninja")], cwd=folder, capture_output=True, errors="replace"
        )
        if result.returncode:
            raise BuildError(result.stdout + result.stderr)
        return Path(folder, "module.so").read_bytes()


def started(name: str) -> Future[Path]:
    """The library made from csrc/host/<name>.cpp. Unless it is cached, a thread builds it."""
    return _started(name, os.getpid())  # a forked process has none of its parent's threads


@cache.once
def _started(name: str, process: int) -> Future[Path]:
    sources = [path.read_text() for path in (HOST / f"{name}.cpp", *sorted(HOST.glob("*.h")))]
    key = (
        sources,
        _HOST_FLAGS,
        torch.__version__,
        torch.version.git_version,
        sys.version,
        sysconfig.get_platform(),
    )
    file = f"{name}.so"
    if found := cache.find(file, key):
        done: Future[Path] = Future()
        done.set_result(found)
        return done
    return in_background(cache.cached_file, file, key, lambda: _compile(name))


def start_all() -> list[str]:
    """Build all host modules side by side, and give their names."""
    names = module_names()
    for name in names:
        started(name)
    return names


@cache.once
def host_module(name: str) -> ModuleType:
    """The module made from csrc/host/<name>.cpp, once it is built."""
    if not started(name).done():
        with progress.waiting_for(f"building its C++ module `{name}`"):
            wait([started(name)])
    path = started(name).result()
    spec = importlib.util.spec_from_file_location(f"fusedopt_{name}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


# These flags change no result: the source says where to fuse a multiply and an add.
_LOOP_FLAGS = "-O3", "-fopenmp", "-fno-math-errno", "-fno-trapping-math"
_VECTOR_FLAGS = {
    "AVX2": ["-march=x86-64-v3"],
    "AVX512": ["-march=x86-64-v4", "-mprefer-vector-width=512"],
}


def cpu_library(source: str, flags: Sequence[str] | None = None) -> ctypes.CDLL:
    """Kernel source, compiled for this CPU or with these flags. It includes no torch header."""
    if flags is None:
        flags = [*_LOOP_FLAGS, *_VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])]
    source = (OPTIMIZER / "cpu_builtins.hpp").read_text() + source
    arguments = [*flags, "-ffp-contract=off", "-fno-strict-aliasing", "source.cpp"]
    key = source, arguments, sysconfig.get_platform()
    with progress.waiting_for("compiling its loops for this CPU"):
        path = cache.cached_file("loops.so", key, lambda: _run_compiler(arguments, source))
    return ctypes.CDLL(str(path))


def why_no_cpu_library() -> str | None:
    """The reason that `cpu_library` cannot work on this machine, or None if it can."""
    try:
        # The key holds the compiler's path, so that a shared cache cannot vouch for a missing one.
        cpu_library(f"// {shutil.which(_compiler()[0])}")
    except (BuildError, OSError):
        return "no C++ compiler with OpenMP works here"
    return None


@functools.cache
def warn_once() -> None:
    warnings.warn(
        "fusedopt could not build some of its code, and uses Python and PyTorch for that part, "
        "which compute the same more slowly. `python -m fusedopt` and `python -m fusedopt build` "
        "show the reason.",
        stacklevel=2,
    )


@functools.cache
def load(name: str) -> ModuleType | None:
    """The module, or None after one warning if this machine cannot build it."""
    try:
        return host_module(name)
    except (BuildError, ImportError, OSError):
        warn_once()
        return None
