"""Fused layers. Each is a subclass of the class of the same name in ``torch.nn``."""

from fusedopt.nn import functional
from fusedopt.nn.channel_norm.modules import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
)
from fusedopt.nn.cross_entropy.api import CrossEntropyLoss
from fusedopt.nn.pointwise.api import Dropout
from fusedopt.nn.row_norm.api import LayerNorm, RMSNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CrossEntropyLoss",
    "Dropout",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "functional",
]
