"""Builds csrc/ into a library that takes the place of the CUDA driver and runtime."""

import hashlib
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CSRC = Path(__file__).parent / "csrc"
NAME = "libcuda.so.1"
NO_SOURCE = "-xc++", os.devnull
FLAGS = [
    *("-std=c++20", "-march=native", "-fPIC", "-fvisibility=hidden"),
    *("-fno-strict-aliasing", "-fno-math-errno"),
    *("-frounding-math", "-ffp-contract=off"),  # PTX says how each operation rounds
]
# Each folder compiles as one unit, which reads the standard headers once. The slowest is first.
FOLDERS = {"steps": "-O3", "ptx": "-O3", "api": "-O1"}


class BuildError(RuntimeError):
    """The compiler or a header is missing, or the compiler refused."""


def cached_library(home: Path) -> Path:
    """The library, built by the first process that asks for it while the others wait."""
    import fcntl  # Windows has none, and must get as far as the reason

    # The compiler's macros name its version and this CPU's instructions.
    key = hashlib.sha256(_run_compiler(*FLAGS, "-dM", "-E", *NO_SOURCE).encode())
    for path in (Path(__file__), *sorted(CSRC.rglob("*.?pp"))):
        key.update(path.read_bytes())
    library = home / f"library-{key.hexdigest()[:16]}" / NAME
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_name("lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            print("Building the simulated GPU, once.", file=sys.stderr)
            _build(library)
    return library


def _build(library: Path) -> None:
    includes = [
        f"-isystem{_folder_in('nvidia', 'cu13/include')}",
        f"-idirafter{_folder_in('triton', 'backends/nvidia/include')}",  # for crt/
    ]
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:

        def compile_one(name: str) -> str:
            sources = [f"-include{path}" for path in sorted(CSRC.glob(f"{name}/*.cpp"))]
            target = f"{folder}/{name}.o"
            _run_compiler(
                *FLAGS, FOLDERS[name], *includes, *sources, "-c", *NO_SOURCE, "-o", target
            )
            return target

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, FOLDERS))
        _run_compiler("-shared", f"-Wl,-soname,{NAME}", *objects, "-o", f"{folder}/{NAME}")
        Path(folder, NAME).replace(library)


def _folder_in(package: str, folder: str) -> Path:
    spec = importlib.util.find_spec(package)
    for root in spec.submodule_search_locations if spec else ():
        if Path(root, folder).is_dir():
            return Path(root, folder)
    raise BuildError(f"the headers in {package}/{folder} are not installed")


def _run_compiler(*arguments: str) -> str:
    command = [*shlex.split(os.environ.get("CXX", "c++")), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"{command[0]} ended with status {result.returncode}\n{result.stderr}")
    return result.stdout
