"""The rotary embedding's operator."""

from unittest import mock

import pytest
import torch

from fusedopt.nn.rotary import api as rotary
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer


def theirs(q, k, cos, sin):
    def turned(x):
        half = x.shape[-1] // 2
        return torch.cat((-x[..., half:], x[..., :half]), -1)

    return tuple(x * cos.unsqueeze(1) + turned(x) * sin.unsqueeze(1) for x in (q, k))


def ours(*inputs):
    return rotary.rotate(theirs, False, *inputs)


def projected(function):
    """Takes q and k as `[batch, positions, heads, width]`, which is how they lie in memory."""
    return lambda q, k, cos, sin: function(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def inputs(positions, device, width=8, tables=1, dtype=torch.float32, table_dtype=torch.float32):
    q, k = (oracle.randn(2, positions, n, width, device=device, dtype=dtype) for n in (3, 1))
    return [q, k, *torch.randn(2, tables, positions, width, device=device).to(table_dtype)]


FULL, AUTOCAST, HALF = (torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2


@pytest.mark.parametrize(
    ("positions", "width", "tables", "dtypes"),
    [
        (1, 2, 1, HALF),
        (5, 8, 2, FULL),
        (7, 80, 1, AUTOCAST),
        (33, 64, 2, HALF),
        (300, 8, 1, FULL),
    ],
    ids=str,
)
def test_matches_the_formula(positions, width, tables, dtypes, device, backend):
    given = inputs(positions, device, width, tables, *dtypes)
    with mock.patch.object(rotary, "ROTARY", wraps=rotary.ROTARY) as operator:
        oracle.assert_matches(projected(ours), projected(theirs), *given)
    assert operator.call_count == 2


def test_other_layouts_and_learned_angles_get_the_formula(device, kernels):
    q, k, cos, sin = inputs(3, device)
    oracle.assert_matches(ours, theirs, q, oracle.copies([q])[0], cos, sin)
    oracle.assert_matches(projected(ours), projected(theirs), q, k, cos.requires_grad_(), sin)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_compiles_to_wide_accesses_with_no_spills(arch):
    pytest.importorskip("triton")
    from tests.gpu_compiler import compile_all

    x = torch.empty(4, 1024, 32, 64, dtype=torch.bfloat16, device="meta").transpose(1, 2)
    table = torch.empty(1, 1024, 64, device="meta")
    given = x.requires_grad_(), table, table
    compiled = compile_all(rotary.ROTARY, rotary.RotaryOptions(torch.bfloat16), *given, arch=arch)
    facts = [(k.widest("load"), k.widest("store"), k.spilled_bytes) for k in compiled]
    assert facts == [(16, 16, 0)] * 2


class TestGuarantees(Guarantees):
    layers = {"rotary": Layer(projected(ours), inputs)}  # noqa: RUF012
