"""For each of torch's functions and methods that the tape knows, what it does in place of a call.

A recorder takes the tape and then the call's own arguments, and returns what the call would. If
torch must run the call, as for unusual or wrong arguments, it returns `NotImplemented` or raises
`TypeError`.
"""

from fusedopt.fusion.deferral.recorders import elementwise, harmless, layers, norms, table

__all__ = ["elementwise", "harmless", "layers", "norms", "table"]
