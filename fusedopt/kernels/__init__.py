"""Triton kernels with their host functions, one family a file. Importing one imports Triton."""
