"""Max pooling's operator."""

from unittest import mock

import pytest
import torch
from torch import nn

from fusedopt.nn.max_pool import api as pooling
from tests.fusion import compare
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last).detach().requires_grad_()


# Whole vectors, several blocks of channels with a remainder, and less than one vector
WHOLE, WIDE = ((2, 16, 8, 8), torch.bfloat16), ((1, 70, 7, 4), torch.float32)
NARROW = (3, 3, 3, 9), torch.half


@pytest.mark.parametrize(
    ("options", "shape", "dtype"),
    [
        *(((3, 2, 1), *tensor) for tensor in (WHOLE, WIDE, NARROW)),
        ((2, 2, 0), *NARROW),
        ((3, 1, 1), (2, 8, 5, 7), torch.float32),
        ((2, 3, 1), *WIDE),
        ((5, 2, 2), *WHOLE),
    ],
    ids=str,
)
def test_matches_torch_also_where_values_tie(options, shape, dtype, device, kernels):
    x, pool = (
        channels_last(torch.randn(shape, device=device).relu().to(dtype)),
        nn.MaxPool2d(*options),
    )
    with mock.patch.object(pooling, "MAX_POOL", wraps=pooling.MAX_POOL) as operator:
        y, grad = oracle.assert_matches(compare.fused_copy(pool), pool, x)
    assert (
        operator.call_count == 1 and torch.equal(y, pool(x)) and y.stride(1) == grad.stride(1) == 1
    )


@pytest.mark.parametrize("value", [float("nan"), float("-inf"), float("inf")])
def test_special_values_win_as_they_do_in_torch(value, device, kernels):
    x, pool = torch.randn(1, 4, 6, 6), nn.MaxPool2d(3, 2, 1)
    x[..., :2, :2] = x[..., 3, 3] = value
    got = oracle.outputs_and_grads(compare.fused_copy(pool), [channels_last(x.to(device))])
    oracle.assert_same_bits(
        [t.cpu() for t in got], oracle.outputs_and_grads(pool, [x.requires_grad_()])
    )


@pytest.mark.parametrize(
    "options",
    [{"ceil_mode": True}, {"dilation": 2}, {"stride": (1, 2)}, {"return_indices": True}],
    ids=str,
)
def test_other_options_are_torchs(options, device, kernels):
    pool, x = nn.MaxPool2d(3, **options), channels_last(torch.randn(2, 4, 8, 8, device=device))
    oracle.assert_same_bits(compare.fused_copy(pool)(x), pool(x))


def test_other_layouts_and_bad_input_are_torchs(device, kernels):
    pool, x = nn.MaxPool2d(3), torch.randn(2, 4, 8, 8, device=device)
    twin = compare.fused_copy(pool)
    for given in (x, x[0], channels_last(x)[..., ::2], x[:0]):
        oracle.assert_same_bits(twin(given), pool(given))
    oracle.assert_raises_like(twin, pool, channels_last(x[..., :2]))


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_compiles_to_wide_accesses_with_no_spills(arch):
    pytest.importorskip("triton")
    from tests.gpu_compiler import compile_all

    x = channels_last(torch.empty(256, 64, 112, 112, dtype=torch.bfloat16, device="meta"))
    compiled = compile_all(pooling.MAX_POOL, pooling.MaxPoolOptions(3, 2, 1), x, arch=arch)
    facts = [(k.widest("load"), k.widest("store"), k.spilled_bytes) for k in compiled]
    assert facts == [(16, 16, 0)] * 2


def pooled(x):
    return pooling.MAX_POOL(pooling.MaxPoolOptions(3, 2, 1), x.movedim(-1, 1))[0]


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "max_pool": Layer(pooled, lambda rows, device: [oracle.randn(rows, 5, 6, 4, device=device)])
    }
