"""Small blocks that are put together from a `forward` function."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import fusedopt
from tests.fusion import compare

SCALE = 1.0
fast_kernel = None  # as after an optional import has failed


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(inplace=True)
        self.linear, self.norm, self.drop = nn.Linear(6, 6), nn.LayerNorm(6), nn.Dropout(0.5)
        self.silu, self.skip, self.gate, self.calls = nn.SiLU(), nn.Identity(), None, 0

    def add_gate(self):
        self.gate = nn.Softplus()

    def remember(self, x):
        self.state = x
        return x


class OptionalKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.fast = nn.Linear(6, 6), False

    def forward(self, x):
        return fast_kernel(x) if self.fast else self.linear(x)


class Scores(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor


class Tagger(nn.Module):
    """`first_release.pickle` names this class."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU())
        self.norm, self.head = nn.LayerNorm(6), nn.Linear(6, 5)

    def forward(self, x, labels):
        logits = self.head(self.norm(x + self.stem(x)))
        loss = F.cross_entropy(logits.view(-1, 5), labels)
        return Scores(loss=loss, logits=logits)


def doubled_in_place(x):
    return x.mul_(2)


def block(forward):
    """A model with these parts and this forward."""
    return compare.shaken(type("Block", (Parts,), {"forward": forward})())


def inputs():
    return torch.randn(3, 4, 6), torch.randn(3, 4, 6)


def formula(function, **attributes):
    """A module with no children, this forward and these attributes."""
    module = type("Formula", (nn.Module,), {"forward": function})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def rms(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain


def chains(model):
    return fusedopt.fuse(model).fused.get("", [])


def residual_block(self, x, y):
    out = self.bn(self.conv(x))
    if self.gate is not None:
        out = self.gate(out)
    shortcut = self.skip(y) * SCALE
    out += shortcut
    return self.relu(out)


def transformer_block(self, x, y=None):
    x = y + self.drop(self.conv(x))
    kept = x
    return self.linear(self.norm(x)), kept
