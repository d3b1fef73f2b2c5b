import pytest
import torch
import torch.nn.functional as F

import fusedopt.nn
from fusedopt.nn import functional as fused
from fusedopt.nn.references import ACTIVATIONS, activate
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, assert_same_bits, randn

DTYPES = torch.float32, torch.bfloat16, torch.float16


def pair(rows, device):
    return randn(rows, 24, device=device), randn(rows, 24, device=device)


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "dropout": Layer(
            lambda x, r: fused.dropout(x, 0.3, activation="silu", residual=r), pair, random=True
        ),
        "gated halves": Layer(
            lambda x: fused.gated_activation(*x.chunk(2, -1)),
            lambda rows, device: pair(rows, device)[:1],
        ),
    }


def assert_dropout_matches(x, residual, p, activation=None):
    noise = oracle.dropout_noise(x, p)

    def theirs(x, residual):
        y = (activate(x, activation) * noise).to(x.dtype)
        return y if residual is None else residual + y

    def ours(x, residual):
        return fused.dropout(x, p, activation=activation, residual=residual)

    return assert_matches(ours, theirs, x, residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_dropout_matches_torch(kernels, device, activation, dtype):
    x, residual = (randn(7, 301, device=device, dtype=dtype, std=3) for _ in range(2))
    assert_dropout_matches(x, residual, 0.1, activation)
