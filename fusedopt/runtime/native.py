"""The C++ host modules in csrc/, built by ninja against the installed torch on first use."""

import functools
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path
from types import ModuleType

import ninja
import torch

from fusedopt.runtime import cache

_PACKAGE = Path(__file__).parents[1]
# An installed package holds csrc/; a checkout has it next door.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


class BuildError(RuntimeError):
    """A host module did not compile."""


def module_names() -> list[str]:
    """Each .cpp file in csrc/ is one module."""
    return sorted(path.stem for path in CSRC.glob("*.cpp"))


def _compile(name: str) -> bytes:
    torch_dir = Path(torch.__file__).parent
    includes = "include", "include/torch/csrc/api/include", sysconfig.get_path("include")
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-O2", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-DTORCH_EXTENSION_NAME=fusedopt_{name}",
        *(f"-isystem{torch_dir / folder}" for folder in includes),
        *(str(CSRC / f"{name}.cpp"), "-o", "module.so", f"-L{torch_dir / 'lib'}"),
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    with tempfile.TemporaryDirectory(prefix="fusedopt-build-") as folder:
        rule = shlex.join(command).replace("$", "$$")
        Path(folder, "build.ninja").write_text(f"rule c\n command = {rule}\nbuild module.so: c\n")
        result = subprocess.run(
            [Path(ninja.BIN_DIR, "ninja")], cwd=folder, capture_output=True, text=True
        )
        if result.returncode:
            raise BuildError(result.stdout + result.stderr)
        return Path(folder, "module.so").read_bytes()


@functools.cache
def build(name: str) -> ModuleType:
    """The module made from csrc/<name>.cpp, from the cache if it is there."""
    sources = [path.read_text() for path in (CSRC / f"{name}.cpp", *sorted(CSRC.glob("*.h")))]
    key = (
        sources,
        torch.__version__,
        torch.version.git_version,
        sys.version,
        sysconfig.get_platform(),
    )
    path = cache.cached_file(f"{name}.so", key, lambda: _compile(name))
    spec = importlib.util.spec_from_file_location(f"fusedopt_{name}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "fusedopt could not build its C++ host code and uses its Python path, which gives the "
        "same results with more time per call. `python -m fusedopt build` shows the reason.",
        stacklevel=2,
    )


@functools.cache
def load(name: str) -> ModuleType | None:
    """The module, or None after one warning if this machine cannot build it."""
    try:
        return build(name)
    except (BuildError, ImportError, OSError):
        _warn_once()
        return None
