"""The fused optimizers. Each is also at the top of the package, as in ``fusedopt.AdamW``."""

from fusedopt.optim.custom import Optimizer
from fusedopt.optim.optimizers import NAG, SGD, Adadelta, Adagrad, Adam, AdamW, Momentum, RMSprop

__all__ = ["NAG", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Momentum", "Optimizer", "RMSprop"]
