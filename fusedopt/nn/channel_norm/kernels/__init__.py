"""The channel norms' Triton kernels."""
