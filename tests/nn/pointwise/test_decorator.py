"""A user's elementwise function, through the kernels."""

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn.pointwise.decorator import elementwise
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, randn


def layer_scale(x, branch, bias, gamma, keep):
    return x + keep * (gamma * (branch + bias))


def scaled_inputs(rows, device):
    shapes = (2, rows, 24), (2, rows, 24), (24,), (2, 1, 24), (2, 1, 1)
    return [randn(*shape, device=device) for shape in shapes]


@elementwise
def joined(x, other):
    return F.dropout(torch.tanh(x + other), 0.25) * 2


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "layer scale": Layer(elementwise(layer_scale), scaled_inputs),
        "a saved sum": Layer(joined, lambda *a: scaled_inputs(*a)[:2], random=True),
    }
    test_compiles_once_for_all_row_counts = None  # Inductor gets the function itself


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 50, 40), (40,), (3, 1, 40), (3, 1, 1)],
        [(3, 5, 300), (3, 5, 1), (1, 5, 300), ()],
        [(2, 6, 7, 7), (6, 1, 1), (2, 6, 1, 1), (2, 1, 7, 7)],
        [(2, 1, 3, 1, 8), (1, 3, 1, 2, 1), (2, 3, 1, 1, 8), (3, 2, 8)],
    ],
    ids=str,
)
def test_every_kind_of_broadcast_matches_torch(bounds_checked, device, shapes):
    def function(a, b, c, d):
        return F.silu(a * b + c) * d

    inputs = [randn(*shape, device=device) for shape in shapes]
    assert "Replay" in elementwise(function)(*inputs).grad_fn.name() or device.type == "cpu"
    assert_matches(elementwise(function), function, *inputs)
