"""How many kernels a run of batch sizes or lengths would compile. Nothing is compiled here."""

import pytest
import torch

from fusedopt.nn.cross_entropy.chunk import CHUNK, ONE_PASS_CHUNK
from fusedopt.nn.rotary.operator import ROTARY, RotaryOptions
from fusedopt.nn.row_norm.operator import NORM, RowNormOptions
from fusedopt.runtime import backend
from fusedopt.tracing.formula import normalized, trace
from tests.gpu_compiler import launches, meta
from tests.nn.cross_entropy.test_compiled import chunk, loss
from tests.nn.test_compiled import BF16, ada_layer_norm, dropout, gated, norm

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.skipif(backend.interpreting(), reason="the interpreter has no variants"),
]


def rotary(batch, length):
    q, k = (meta(batch, length, heads, 64).transpose(1, 2) for heads in (8, 2))
    table, norm_parts = meta(length, 64, dtype=torch.float32, grad=False), (meta(64), None, 1e-6)
    options = RotaryOptions(BF16, 32, norm="rms", has_k=True)
    return ROTARY, options, q, k, table, table, *norm_parts, *norm_parts


def norm_over_channels(length):
    formula = trace(lambda x, skip, weight, mask: normalized(x + skip, weight) * mask, 4)
    operands = meta(4, 64, length), meta(4, 64, length), meta(64), meta(4, 1, length, grad=False)
    return NORM, RowNormOptions(formula, (), True, 1e-5, dim=1), *operands


def most_variants(call, sizes):
    """Of any one of the call's launches."""
    found = {}
    for size in sizes:
        for place, launch in enumerate(launches(*call(size))):
            found.setdefault(place, set()).add(launch.signature)
    return max(map(len, found.values()))


LEADING = {
    "add and norm": lambda n: norm(1023, p=0.1, residual=BF16, rows=n),
    "shifted rows": lambda n: norm(2731, p=0.1, residual=BF16, rows=n),
    "flat runs": lambda n: norm(77, rows=n),
    "wide norm": lambda n: norm(24576, rows=n),
    "adaLN's batch": lambda n: ada_layer_norm(n, 7, 96),
    "adaLN's length": lambda n: ada_layer_norm(5, n + 1, 96),
    "a norm over the channels": lambda n: norm_over_channels(n + 1),
    "dropout": lambda n: dropout(0.1, shape=(n, 301)),
    "a gate for each sample": lambda n: gated(meta(5, n + 1, 96), meta(5, 1, 96)),
    "rotary's batch": lambda n: rotary(n, 7),
    "rotary's length": lambda n: rotary(5, n),
    "many classes": lambda n: loss(n, 50257),
    "few classes": lambda n: loss(n, 10),
    "a chunk": lambda n: chunk(CHUNK, n),
    "a chunk in one pass": lambda n: chunk(ONE_PASS_CHUNK, n),
}
# The call, and its variants for the lengths from 9 up.
TRAILING = {
    "a gate for each channel": (lambda n: gated(meta(4, 64, n), meta(64, 1)), 4),
    "a gate for each position": (lambda n: gated(meta(4, 64, n), meta(4, 1, n)), 4),
    "attention scores": (lambda n: gated(meta(2, 4, n, n), meta(2, 1, 1, n, grad=False)), 4),
    "a loss at each position": (lambda n: loss(4, 5000, n), 2),
}


@pytest.mark.parametrize("name", LEADING)
def test_a_new_batch_size_or_length_needs_no_new_kernel(name):
    assert most_variants(LEADING[name], (1, 2, 48, 1001, 100_003)) == 1


@pytest.mark.parametrize("name", TRAILING)
def test_a_length_that_lies_last_needs_a_kernel_with_vectors_and_one_without(name):
    call, with_short_ones = TRAILING[name]
    assert most_variants(call, range(384, 4000, 37)) == 2
    assert most_variants(call, range(9, 1000, 7)) <= with_short_ones


def test_a_contrastive_loss_needs_two_kernels_for_each_range_of_batch_sizes():
    assert most_variants(lambda n: loss(n, n), range(96, 384, 3)) == 2
