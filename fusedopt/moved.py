"""Where the classes are that released pickles name by an older path."""

import importlib
import sys
from types import ModuleType

# The module that a pickle names, and the one that now has its contents.
MOVED = {
    "fusedopt.fusion.classes": "fusedopt.fusion.instances",
    "fusedopt.nn.channel_modules": "fusedopt.nn.channel_norm.modules",
    "fusedopt.nn.cross_entropy": "fusedopt.nn.cross_entropy.api",
    "fusedopt.nn.elementwise": "fusedopt.nn.pointwise.api",
    "fusedopt.nn.row_norm": "fusedopt.nn.row_norm.api",
    "fusedopt.optim.classes": "fusedopt.optim.optimizers",
    "fusedopt.optim.clipping": "fusedopt.optim.features.clipping",
}


def register() -> None:
    """Let `pickle` find each class and function under its old path."""
    for old, new in MOVED.items():
        home = sys.modules.setdefault(old, ModuleType(old))  # some are packages now
        for name, value in vars(importlib.import_module(new)).items():
            if getattr(value, "__module__", None) == new:
                setattr(home, name, value)
