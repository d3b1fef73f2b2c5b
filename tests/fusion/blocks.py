"""Small blocks that are put together from a `forward` function."""

import torch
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


def doubled_in_place(x):
    return x.mul_(2)


def block(forward):
    """A model with these parts and this forward."""
    return compare.shaken(type("Block", (Parts,), {"forward": forward})())


def inputs():
    return torch.randn(3, 4, 6), torch.randn(3, 4, 6)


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
