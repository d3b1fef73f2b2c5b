"""Fused CUDA and Triton kernels for PyTorch training."""

from fusedopt import moved, nn, ops, optim
from fusedopt.frameworks import register_with_timm, set_trainer_optimizer
from fusedopt.fusion.api import fuse, unfuse
from fusedopt.fusion.report import Report
from fusedopt.fusion.runtime.accuracy import TokenAccuracy
from fusedopt.fusion.verification.api import Verification, verify
from fusedopt.nn.pointwise.decorator import elementwise
from fusedopt.optim.custom import Optimizer
from fusedopt.optim.features.swapping import weight_noise
from fusedopt.optim.lamb import Lamb
from fusedopt.optim.lion import Lion
from fusedopt.optim.muon import Muon
from fusedopt.optim.optimizers import NAG, SGD, Adadelta, Adagrad, Adam, AdamW, Momentum, RMSprop
from fusedopt.optim.rule import Moment
from fusedopt.runtime.backend import use_backend

__version__ = "0.1.0"
__all__ = [
    "NAG",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Lion",
    "Moment",
    "Momentum",
    "Muon",
    "Optimizer",
    "RMSprop",
    "Report",
    "TokenAccuracy",
    "Verification",
    "elementwise",
    "fuse",
    "nn",
    "ops",
    "optim",
    "register_with_timm",
    "set_trainer_optimizer",
    "unfuse",
    "use_backend",
    "verify",
    "weight_noise",
]

moved.register()
