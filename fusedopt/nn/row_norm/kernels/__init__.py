"""Kernels for any formula around a LayerNorm or an RMSNorm.

`forward.py` and `backward.py` have one direction each, and `rows.py` has what they share.
`flat.py` takes short rows together. `nn/core/tiles.py` reads, writes and sums the tensors.
"""
