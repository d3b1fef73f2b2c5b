"""What the patterns tell the report, and the mark by which a user keeps them off a module."""

from typing import NamedTuple

from torch import nn

# What a `Miss` can be.
NORM, ROTARY, ELEMENTWISE, LINEAR_LOSS = "norm", "rotary embedding", "elementwise", "linear loss"
# A plain attribute, so that copies and pickles keep it whether or not the module's class is fused.
EXCLUDED = "_excluded_from_fusedopt"


class Miss(NamedTuple):
    """Work that a kernel is made for, and that stays on torch's operators."""

    what: str
    reason: str  # a clause in lower case, such as "something else reads the logits"


class RunLabel(str):
    """A run's name, which also knows its operations. A parent's longer run has all of them."""

    operations: frozenset[tuple[int, str]]  # the id of the module that does each, and its name


def is_excluded(module: nn.Module) -> bool:
    """Whether `fuse` must neither edit the module nor run its work inside another's run."""
    return EXCLUDED in vars(module)
