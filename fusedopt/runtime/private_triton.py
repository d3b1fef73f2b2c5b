"""Every use of Triton's private API. Triton itself is imported only when a kernel compiles."""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from fusedopt.runtime.plan import Signature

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
}
_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters


@dataclass(frozen=True)
class Handle:
    """What cuLaunchKernel needs to know about a loaded kernel."""

    function: int
    threads: int
    shared_bytes: int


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
    """The positions of the parameters named in `do_not_specialize`."""
    if hasattr(kernel, "params"):
        return frozenset(param.num for param in kernel.params if param.do_not_specialize)
    names = kernel.kwargs.get("do_not_specialize") or ()  # as the interpreter keeps them
    return frozenset(map(kernel.arg_names.index, names))


def constants_in_order(signature: "Signature") -> list[Any]:
    """The values of the `tl.constexpr` parameters, which Triton's launcher takes by position."""
    constants = dict(signature.constants)
    return [constants[name] for name in signature.kernel.arg_names[len(signature.kinds) :]]


def compile_kernel(signature: "Signature", target: Any = None) -> Any:
    """Compile for the current device, or with no GPU for a `GPUTarget`. Triton caches on disk."""
    import triton

    names = signature.kernel.arg_names
    types: dict[str, Any] = dict.fromkeys(names, "constexpr")
    hints = {}
    constants = dict(signature.constants)
    for position, kind in enumerate(signature.kinds):
        if isinstance(kind, tuple):
            types[names[position]] = _POINTERS.get(kind[0], kind[0])
            if kind[1] > 1:
                hints[position,] = [["tt.divisibility", kind[1]]]
        else:
            constants[names[position]] = kind
    limits = {"num_warps": signature.warps, "maxnreg": constants.pop("maxnreg", None)}
    source = triton.compiler.ASTSource(signature.kernel, types, constants, hints)
    # `debug` is what turns a kernel's assertions on. It would also check every integer operation.
    checks = {"debug": bool(signature.kernel.debug), "sanitize_overflow": False}
    return triton.compile(source, target, limits | checks)


def takes_plain_launch(compiled: Any, signature: "Signature") -> bool:
    """Whether it needs only cuLaunchKernel, with the signature's arguments and null pointers."""
    facts = compiled.metadata
    if facts.target.backend != "cuda" or facts.num_ctas != 1:
        return False
    extras = "global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl"
    if any(getattr(facts, name) for name in extras):
        return False
    parameters = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
    declared = [int(bits) for bits in re.findall(r"\.param \.[a-z](\d+)", parameters)]
    passed = [32 if k[0] in ("i32", "fp32") else 64 for k in signature.kinds if type(k) is tuple]
    return declared == passed + [64] * _SCRATCH_POINTERS


def load(compiled: Any) -> Handle:
    """Load a kernel on the current device. It stays loaded as long as `compiled` lives."""
    compiled._init_handles()
    return Handle(compiled.function, 32 * compiled.metadata.num_warps, compiled.metadata.shared)
