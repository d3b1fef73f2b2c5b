"""Functions with the signatures of ``torch.nn.functional``, plus keyword-only fusions."""

from fusedopt.nn.channel_norm.api import batch_norm, group_norm, instance_norm
from fusedopt.nn.channel_norm.modules import apply_channel_norm
from fusedopt.nn.cross_entropy.api import cross_entropy
from fusedopt.nn.cross_entropy.linear import linear_cross_entropy
from fusedopt.nn.pointwise.api import dropout, gated_activation
from fusedopt.nn.rotary.api import rotary_embedding
from fusedopt.nn.row_norm.api import (
    dropout_add_layer_norm,
    dropout_add_rms_norm,
    layer_norm,
    rms_norm,
)

__all__ = [
    "apply_channel_norm",
    "batch_norm",
    "cross_entropy",
    "dropout",
    "dropout_add_layer_norm",
    "dropout_add_rms_norm",
    "gated_activation",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rotary_embedding",
]
