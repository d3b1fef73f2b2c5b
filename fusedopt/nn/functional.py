"""torch's functional layers, with keyword-only fusions."""

from fusedopt.nn.elementwise import dropout as dropout
from fusedopt.nn.elementwise import gated_activation as gated_activation
