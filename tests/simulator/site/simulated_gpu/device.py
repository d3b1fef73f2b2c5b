"""Loads the library. Its symbols are global, so torch finds them before the CUDA runtime's."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_uint64, c_void_p

from simulated_gpu import visible_devices


class Card(ctypes.Structure):
    """The same fields as in csrc/api/machine.hpp."""

    _fields_ = (
        ("name", c_char_p),
        ("arch", c_int),
        ("multiprocessors", c_int),
        ("threads_per_multiprocessor", c_int),
        ("shared_kib", c_int),
        ("l2_mib", c_int),
        ("memory_gib", c_int),
    )


CARDS = [
    Card(b"GTX 1080", 61, 20, 2048, 48, 2, 8),
    Card(b"T4", 75, 40, 1024, 64, 4, 15),
    Card(b"A100", 80, 108, 2048, 163, 40, 80),
    Card(b"RTX 3090", 86, 82, 1536, 99, 6, 24),
    Card(b"RTX 4090", 89, 128, 1536, 99, 72, 24),
    Card(b"H100", 90, 132, 2048, 227, 50, 80),
    Card(b"B200", 100, 148, 2048, 227, 126, 180),
    Card(b"RTX 5090", 120, 170, 1536, 99, 96, 32),
]


def _choice(variable: str, default: str, choices: dict) -> object:
    value = os.environ.get(variable) or default
    if value not in choices:
        raise ValueError(f"{variable} must be one of {', '.join(choices)}, not {value!r}")
    return choices[value]


CARD = _choice("SIMGPU_ARCH", "90", {str(card.arch): card for card in CARDS})
COUNTS_ONLY = _choice("SIMGPU_MODE", "exact", {"exact": False, "counts": True})

# Calls keep the GIL, which saves handing it over for each of torch's operators.
library = ctypes.PyDLL(os.environ["SIMGPU_LIBRARY"], ctypes.RTLD_GLOBAL)
library.simgpu_set_up.argtypes = c_void_p, c_int, c_bool
library.simgpu_catch_up.argtypes = c_int, c_void_p
library.simgpu_add_node.argtypes = c_void_p, c_void_p
library.simgpu_save.argtypes = library.simgpu_limit_blocks.argtypes = (c_uint64,)
library.simgpu_clear.argtypes = c_uint64, c_uint64
library.simgpu_note.argtypes = c_char_p, c_char_p, c_uint64
library.simgpu_set_counting.restype = library.cudaGetErrorString.restype = c_char_p
library.simgpu_set_up(ctypes.byref(CARD), visible_devices(), COUNTS_ONLY)

counting = c_bool.in_dll(library, "simgpu_counting")  # whether the log is being kept


def address_space() -> tuple[int, int, int]:
    """The first device address, how many there are, and where the host finds their bytes."""
    fields = c_uint64(), c_uint64(), c_uint64()
    library.simgpu_address_space(*map(ctypes.byref, fields))
    return tuple(field.value for field in fields)
