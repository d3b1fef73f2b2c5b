"""torch's functional layers, with keyword-only fusions."""

from fusedopt.nn.channel_norm.api import batch_norm as batch_norm
from fusedopt.nn.channel_norm.api import group_norm as group_norm
from fusedopt.nn.channel_norm.api import instance_norm as instance_norm
from fusedopt.nn.channel_norm.modules import apply_channel_norm as apply_channel_norm
from fusedopt.nn.cross_entropy.api import cross_entropy as cross_entropy
from fusedopt.nn.cross_entropy.linear import linear_cross_entropy as linear_cross_entropy
from fusedopt.nn.pointwise.api import dropout as dropout
from fusedopt.nn.pointwise.api import gated_activation as gated_activation
from fusedopt.nn.row_norm.api import dropout_add_layer_norm as dropout_add_layer_norm
from fusedopt.nn.row_norm.api import dropout_add_rms_norm as dropout_add_rms_norm
from fusedopt.nn.row_norm.api import layer_norm as layer_norm
from fusedopt.nn.row_norm.api import rms_norm as rms_norm
