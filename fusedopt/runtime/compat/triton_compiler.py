"""Every use of Triton's private API. Triton itself is imported only when a kernel compiles.

Any of it may raise under a new Triton. Plans then run through Triton's public launcher.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_POINTERS: dict[Any, Any] = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int16: "*i16",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.bool: "*u1",
}
SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters
OPTIONS = {
    "enable_fp_fusion": True,  # Triton's default is about to change
    "sanitize_overflow": False,  # or a kernel with assertions would check every integer operation
}


@dataclass(frozen=True)
class Variable:
    """The kind of an argument that a kernel gets at run time."""

    type: Any  # a pointer's dtype, "i32", "i64" or "fp32"
    divisor: int  # a power of two that divides it


class KernelSignature(NamedTuple):
    """All that one compiled variant of a kernel depends on."""

    kernel: Any
    # The kind of each run-time parameter: None or 1 if it is that constant, or else a `Variable`.
    # A group has a tuple of kinds.
    kinds: tuple[Any, ...]
    constants: tuple[tuple[str, Any], ...]
    warps: int


class Binary(NamedTuple):
    """What the driver needs to load and launch a compiled kernel."""

    cubin: bytes
    name: str
    threads: int
    shared_bytes: int


def flattened(parameters: Iterable[Any]) -> tuple[Any, ...]:
    """Parameters with each group replaced by its members, which is how Triton passes them."""
    members: list[Any] = []
    for parameter in parameters:
        if isinstance(parameter, tuple):
            members += flattened(parameter)
        else:
            members.append(parameter)
    return tuple(members)


def map_members(function: Callable[[Any], Any], parameter: Any) -> Any:
    """`function` of a plain parameter, or a group with `function` of each member."""
    if not isinstance(parameter, tuple):
        return function(parameter)
    members = [map_members(function, member) for member in parameter]
    return getattr(parameter, "_make", tuple)(members)


def _paths(group: tuple[Any, ...], path: tuple[int, ...] = ()) -> Iterator[tuple[Any, Any]]:
    for position, member in enumerate(group):
        if isinstance(member, tuple):
            yield from _paths(member, (*path, position))
        else:
            yield (*path, position), member


def why_driver_fails() -> str | None:
    """The reason that Triton cannot build the C module which loads its kernels, if it cannot."""
    import triton

    try:
        _ = triton.runtime.driver.active
    except Exception as error:  # its type depends on what is missing: compiler, header or library
        return f"Triton could not start ({error})"
    return None


@functools.cache
def unspecialized(kernel: Any) -> frozenset[int]:
    """The positions of the parameters named in `do_not_specialize`. Missing one costs compiles."""
    params = getattr(kernel, "params", ())
    return frozenset(at for at, each in enumerate(params) if getattr(each, "do_not_specialize", 0))


def _triton_type(kind: Any) -> Any:
    return _POINTERS.get(kind.type, kind.type) if type(kind) is Variable else "constexpr"


def compile_kernel(signature: KernelSignature, target: Any = None) -> Any:
    """Compile for the current device, or with no GPU for a `GPUTarget`. Triton caches on disk."""
    import triton

    names = signature.kernel.arg_names
    types: dict[str, Any] = dict.fromkeys(names, "constexpr")
    hints = {}
    constants: dict[Any, Any] = dict(signature.constants)
    for position, parameter in enumerate(signature.kinds):
        types[names[position]] = map_members(_triton_type, parameter)
    for path, kind in _paths(signature.kinds):
        if type(kind) is not Variable:
            constants[path] = kind
        elif kind.divisor > 1:
            hints[path] = [["tt.divisibility", kind.divisor]]
    limits = {"num_warps": signature.warps, "maxnreg": constants.pop("maxnreg", None)}
    source = triton.compiler.ASTSource(signature.kernel, types, constants, hints)
    # `debug` is what turns a kernel's assertions on.
    return triton.compile(source, target, OPTIONS | limits | {"debug": signature.kernel.debug})


def plain_binary(compiled: Any, signature: KernelSignature) -> Binary:
    """Raises unless cuLaunchKernel is enough, with the signature's arguments and null pointers."""
    facts = compiled.metadata
    extras = "global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"
    if facts.target.backend != "cuda" or facts.num_ctas != 1:
        raise ValueError(f"{facts.name} is no plain CUDA kernel")
    if needed := [name for name in extras if getattr(facts, name)]:
        raise ValueError(f"{facts.name} has a {needed[0]}")
    if "ptx" not in compiled.asm:
        raise ValueError("TRITON_STORE_BINARY_ONLY drops the PTX, which declares the parameters")
    parameters = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", parameters)]
    kinds = [kind for kind in flattened(signature.kinds) if type(kind) is Variable]
    passed = [32 if kind.type in ("i32", "fp32") else 64 for kind in kinds]
    if declared != passed + [64] * SCRATCH_POINTERS:
        raise ValueError(f"{facts.name} has other parameters than its signature gives")
    return Binary(compiled.asm["cubin"], facts.name, 32 * facts.num_warps, facts.shared)
