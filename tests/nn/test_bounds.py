"""Memory safety: accesses out of bounds, and offsets past 32 bits."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

from fusedopt.nn import functional as fused
from tests.nn import oracle
from tests.nn.oracle import randn


def labels(*shape, classes, device):
    drawn = torch.randint(classes, shape, device=device)
    drawn.view(-1)[1::3] = -100  # reading at this class would be out of bounds
    return drawn


def add_norm(rows, width):
    return lambda device: (
        lambda *inputs: fused.dropout_add_layer_norm(*inputs, p=0.1, activation="relu"),
        [randn(*shape, device=device) for shape in [(rows, width)] * 2 + [(width,)] * 2],
    )


def loss(rows, classes, *positions, soft=False):
    def make(device):
        logits, weight = (
            randn(rows, classes, *positions, device=device),
            torch.rand(classes, device=device),
        )
        target = (
            torch.rand_like(logits)
            if soft
            else labels(rows, *positions, classes=classes, device=device)
        )
        return lambda *i: fused.cross_entropy(*i, label_smoothing=0.1), [logits, target, weight]

    return make


RAGGED = {
    "narrow rows": add_norm(131, 3),
    "flat runs": add_norm(35, 27),
    "one block": add_norm(2, 1025),
    "wide rows": add_norm(1, 8195),
    "gated halves": lambda device: (
        lambda x: fused.gated_activation(*x.chunk(2, -1)),
        [randn(7, 2 * 301, device=device)],
    ),
    "few classes": loss(5, 3),
    "many classes": loss(3, 2051),
    "many probabilities": loss(3, 2051, soft=True),
    "segmentation": loss(2, 19, 3, 47),
    "linear": lambda device: (
        lambda *inputs: fused.linear_cross_entropy(*inputs, chunk_rows=2),
        [
            randn(3, 8, device=device),
            randn(1027, 8, device=device),
            labels(3, classes=1027, device=device),
        ],
    ),
}


@pytest.mark.parametrize("name", RAGGED)
@pytest.mark.every_card
def test_ragged_tiles_stay_in_bounds(bounds_checked, device, name):
    assert all(t.isfinite().all() for t in oracle.outputs_and_grads(*RAGGED[name](device)))


@pytest.mark.real_gpu("compute-sanitizer runs the machine code")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
def test_compute_sanitizer_finds_nothing():
    tests = f"{__file__}::test_ragged_tiles_stay_in_bounds"
    command = ["compute-sanitizer", "--error-exitcode=1", sys.executable, "-m", "pytest", tests]
    uncached = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    assert subprocess.run(command, env=uncached, check=False).returncode == 0


@pytest.mark.gpu
def test_a_target_out_of_range_is_a_device_assertion():
    script = """
import torch, fusedopt.nn
logits, target = torch.zeros(2, 5, device="cuda"), torch.tensor([1, 5], device="cuda")
fusedopt.nn.functional.cross_entropy(logits, target).item()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert result.returncode and "a target is out of range" in result.stdout + result.stderr


@pytest.mark.real_gpu("the simulator would take many minutes and 30 GiB")
@pytest.mark.parametrize(
    ("width", "layer"),
    [
        (4096, lambda x: fused.dropout_add_rms_norm(x, x)[0]),
        (40000, lambda x: fused.layer_norm(x, x.shape[1:])),
        (4096, lambda x: fused.gated_activation(*x.chunk(2, -1))),
        (50257, lambda x: fused.cross_entropy(x, x[:, :9].argmax(1), reduction="none")),
    ],
    ids=["add and norm", "wide norm", "gated", "cross-entropy"],
)
def test_rows_past_2_to_the_31_elements_match_the_same_rows_alone(kernels, device, width, layer):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")

    def last_rows(x):
        y = layer(x.requires_grad_())
        return y[-8:].detach().clone(), torch.autograd.grad(y, x, y.detach())[0][-8:].clone()

    x = torch.randn((2**31 // width // 8 + 2) * 8, width, dtype=torch.bfloat16, device=device)
    oracle.assert_same_bits(last_rows(x), last_rows(x.detach()[-8:].clone()))
