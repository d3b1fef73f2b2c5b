"""Loads the library. Its symbols are global, so torch finds them before the CUDA runtime's."""

import ctypes
import os

from simulated_gpu import visible_devices

# Calls keep the GIL: they are short, or call back into Python.
library = ctypes.PyDLL(os.environ["SIMGPU_LIBRARY"], ctypes.RTLD_GLOBAL)
library.simgpu_bytes.restype = ctypes.c_void_p
library.simgpu_take_log.restype = library.cudaGetErrorString.restype = ctypes.c_char_p
library.simgpu_set_devices(visible_devices())
