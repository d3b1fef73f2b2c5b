"""The four ways to run a traced program: CUDA, Triton, compiled CPU loops and eager PyTorch."""
