"""Fused layers. Each is a subclass of its namesake in `torch.nn`."""

from fusedopt.nn import functional as functional
from fusedopt.nn.channel_norm.modules import BatchNorm1d as BatchNorm1d
from fusedopt.nn.channel_norm.modules import BatchNorm2d as BatchNorm2d
from fusedopt.nn.channel_norm.modules import BatchNorm3d as BatchNorm3d
from fusedopt.nn.channel_norm.modules import GroupNorm as GroupNorm
from fusedopt.nn.channel_norm.modules import InstanceNorm1d as InstanceNorm1d
from fusedopt.nn.channel_norm.modules import InstanceNorm2d as InstanceNorm2d
from fusedopt.nn.channel_norm.modules import InstanceNorm3d as InstanceNorm3d
from fusedopt.nn.cross_entropy.api import CrossEntropyLoss as CrossEntropyLoss
from fusedopt.nn.pointwise.api import Dropout as Dropout
from fusedopt.nn.row_norm.api import LayerNorm as LayerNorm
from fusedopt.nn.row_norm.api import RMSNorm as RMSNorm
