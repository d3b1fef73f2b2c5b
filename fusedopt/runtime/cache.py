"""Caches of compiled code. The one on disk takes no lock, so a killed build blocks nobody."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import torch

T = TypeVar("T")


def once(function: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    """`functools.cache`, except that threads which miss together share one call."""
    cached = functools.cache(function)
    locks: dict[object, threading.RLock] = {}

    @functools.cache  # a hit takes no lock
    @functools.wraps(function)
    def in_turn(*arguments: object) -> T:
        with locks.setdefault(arguments, threading.RLock()):
            return cached(*arguments)

    return in_turn


def cache_dir() -> Path:
    """FUSEDOPT_CACHE_DIR, or a folder in torch's own cache."""
    return Path(os.environ.get("FUSEDOPT_CACHE_DIR") or Path(torch.hub.get_dir(), "fusedopt"))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    warnings.warn(
        f"fusedopt cannot write to {cache_dir()}, so each process compiles its kernels again. "
        "Set FUSEDOPT_CACHE_DIR to a writable folder.",
        stacklevel=2,
    )
    return tempfile.TemporaryDirectory(prefix="fusedopt-")


def _write(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    private = path.with_name(f".{os.urandom(8).hex()}")
    private.write_bytes(content)
    return private.replace(path)


def _folder(name: str, key: object) -> str:
    return _digest(repr((name, key)).encode())


def find(name: str, key: object) -> Path | None:
    """The intact file for `repr(key)`, if there is one.

    A file is named after its own digest. That exposes a damaged one, which would crash the
    process that loaded it.
    """
    for path in (cache_dir() / _folder(name, key)).glob(f"*-{name}"):
        with contextlib.suppress(OSError):
            if path.name.startswith(_digest(path.read_bytes())):
                return path
    return None


def cached_file(name: str, key: object, build: Callable[[], bytes]) -> Path:
    """A file holding `build()`, which runs only if `find` gives none."""
    if found := find(name, key):
        return found
    content = build()
    entry = Path(_folder(name, key), f"{_digest(content)}-{name}")
    try:
        return _write(cache_dir() / entry, content)
    except OSError:
        return _write(_scratch().name / entry, content)


@once
def module_from_source(name: str, text: str) -> ModuleType:
    """A module of generated code. Triton reads a kernel's source from its file, so it has one."""
    path = cached_file(f"{name}.py", text, text.encode)
    module = ModuleType(f"fusedopt_{name}_{path.parent.name}")
    sys.modules[module.__name__] = module
    exec(compile(text, path, "exec"), vars(module))
    return module
