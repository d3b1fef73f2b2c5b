"""The fused optimizers. Each is also at the top of the package, as in ``fusedopt.AdamW``."""

from fusedopt.optim.custom import Optimizer
from fusedopt.optim.lamb import Lamb
from fusedopt.optim.lion import Lion
from fusedopt.optim.muon import Muon
from fusedopt.optim.optimizers import NAG, SGD, Adadelta, Adagrad, Adam, AdamW, Momentum, RMSprop

__all__ = [
    "NAG",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Lion",
    "Momentum",
    "Muon",
    "Optimizer",
    "RMSprop",
]
