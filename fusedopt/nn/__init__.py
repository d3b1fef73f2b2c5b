"""Fused layers. Each is a subclass of its namesake in `torch.nn`."""

from fusedopt.nn import functional as functional
from fusedopt.nn.channel_modules import BatchNorm1d as BatchNorm1d
from fusedopt.nn.channel_modules import BatchNorm2d as BatchNorm2d
from fusedopt.nn.channel_modules import BatchNorm3d as BatchNorm3d
from fusedopt.nn.channel_modules import GroupNorm as GroupNorm
from fusedopt.nn.channel_modules import InstanceNorm1d as InstanceNorm1d
from fusedopt.nn.channel_modules import InstanceNorm2d as InstanceNorm2d
from fusedopt.nn.channel_modules import InstanceNorm3d as InstanceNorm3d
from fusedopt.nn.cross_entropy import CrossEntropyLoss as CrossEntropyLoss
from fusedopt.nn.elementwise import Dropout as Dropout
from fusedopt.nn.row_norm import LayerNorm as LayerNorm
from fusedopt.nn.row_norm import RMSNorm as RMSNorm
