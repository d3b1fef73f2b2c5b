"""A traced program as Triton kernels."""
