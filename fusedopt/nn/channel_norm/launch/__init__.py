"""The channel norms' host functions: what to allocate, and which kernels to launch.

With statistics that stay on chip, each direction is one launch. Otherwise it is a sum, a merge and
an elementwise pass, in one to three launches, or two for small maps. With running statistics it is
the pass alone.
"""

from fusedopt.nn.channel_norm.launch.backward_pass import backward
from fusedopt.nn.channel_norm.launch.forward_pass import forward

__all__ = ["backward", "forward"]
