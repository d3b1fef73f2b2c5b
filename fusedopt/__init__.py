"""Fused CUDA and Triton kernels for PyTorch training."""

from fusedopt.runtime.backend import use_backend

__all__ = ["use_backend"]
