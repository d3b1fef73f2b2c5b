"""Triton functions that convert bf16 by its bits, for the optimizers' and the layers' kernels.

Triton's interpreter truncates where a GPU rounds, and mangles subnormal numbers. These give the
same result on both.
"""

import triton
import triton.language as tl


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """bf16 as fp32, of which it is the upper half."""
    return (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest number that bf16 can hold, in the dtype of x. NaN stays NaN."""
    # A GPU's NaN is 0x7FFFFFFF, which the addition would carry into -0.
    pattern = tl.where(x != x, 0x7FC00000, x.to(tl.float32).to(tl.int32, bitcast=True))
    # Add just under half a unit, and one more if the kept half is odd, so that ties go to even.
    pattern = (pattern + 0x7FFF + ((pattern >> 16) & 1)) & -0x10000
    return pattern.to(tl.float32, bitcast=True).to(x.dtype)


@triton.jit
def truncate(x: tl.tensor) -> tl.tensor:
    """The upper half of x's fp32 bits, as bf16."""
    upper = x.to(tl.float32).to(tl.int32, bitcast=True) >> 16
    return upper.to(tl.int16).to(tl.bfloat16, bitcast=True)
