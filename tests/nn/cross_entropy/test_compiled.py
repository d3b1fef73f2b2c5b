"""The losses' kernels at full size, compiled for real cards."""

import pytest
import torch

from fusedopt.nn.cross_entropy.chunk import CHUNK, ONE_PASS_CHUNK
from fusedopt.nn.cross_entropy.operator import CROSS_ENTROPY, CrossEntropyOptions
from fusedopt.nn.cross_entropy.prologue import prologue_for
from tests.gpu_compiler import assert_streams, compile_all, meta

F32 = torch.float32


def loss(*shape, smoothing=0.1, soft=False, extras=False, reduction="mean"):
    labels = meta(shape[0], *shape[2:], dtype=torch.int64)
    weight, share = meta(shape[1], grad=False), meta(dtype=F32, grad=False)
    return (
        CROSS_ENTROPY,
        CrossEntropyOptions(reduction, -100, smoothing, None),
        *(meta(*shape), meta(*shape, dtype=F32, grad=False) if soft else labels),
        *((weight, labels, share) if extras else (None, None, None)),
        1.0,
    )


def chunk(operator, rows=4096, cap=None):
    formula, numbers = prologue_for(None, None, cap)
    options = CrossEntropyOptions("none", -100, 0.0, F32, 0.0, bool(cap), formula, padding=47)
    logits, upstream = meta(rows, 50304, grad=False), meta(rows, dtype=F32, grad=False)
    labels = meta(rows, dtype=torch.int64), None, None, None
    return operator, options, logits, *labels, upstream, *numbers


CALLS = {
    "50257 classes": loss(8192, 50257),
    "one pass": chunk(ONE_PASS_CHUNK),
    "100 classes": loss(2_000_000, 100),
    "probabilities": loss(256, 1000, soft=True),
    "two passes": chunk(CHUNK),
    "one pass with a cap and the accuracy": chunk(ONE_PASS_CHUNK, cap=30.0),
    "segmentation": loss(16, 21, 512, 512, extras=True, reduction="none"),
}


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *((name, 90) for name in CALLS),
        *((name, arch) for name in [*CALLS][:2] for arch in (80, 100)),
    ],
)
def test_the_kernels_move_16_bytes_at_a_time_and_spill_nothing(name, arch):
    first, *others = compile_all(*CALLS[name], arch=arch)
    assert ("__assertfail" in first.ptx) == (name != "probabilities")  # for a label out of range
    for kernel in (first, *others):
        if kernel.name != "reduce_losses":
            assert_streams(kernel)
            assert kernel.widest("store") == 16 or kernel.name == "row_losses"
