"""`verify(model, ...)`: compares a fused step with an unfused one, and says what really ran.

`steps` runs a step and leaves no trace, `noise` finds out how much rounding can change its results,
and `watching` sees which kernels, norms and rotary embeddings run.
"""
