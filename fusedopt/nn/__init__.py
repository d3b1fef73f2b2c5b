"""Fused layers. Each is a subclass of its namesake in `torch.nn`."""

from fusedopt.nn import functional as functional
from fusedopt.nn.elementwise import Dropout as Dropout
