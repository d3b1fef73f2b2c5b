"""The layers on CPU tensors with no back end chosen, where most calls go straight to torch."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusedopt.nn
from fusedopt.nn import functional as fused
from tests.nn.oracle import assert_matches, assert_same_bits, outputs_and_grads, randn

LABELS = torch.tensor([0, 7, -100, 3, 3])
# Functions of a library, a [5, 8] input and an [8] weight.
PLAIN = {
    "layer_norm": lambda f, x, weight: f.layer_norm(x, (8,), weight, weight),
    "rms_norm": lambda f, x, weight: f.rms_norm(x, (8,), weight),
    "batch_norm": lambda f, x, w: f.batch_norm(x[..., None] * w, None, None, w, w, True),
    "instance_norm": lambda f, x, w: f.instance_norm((x[..., None] * w).unflatten(2, (2, 4))),
    "group_norm": lambda f, x, weight: f.group_norm(x, 2, weight, weight),
    "dropout": lambda f, x, weight: f.dropout(x * weight, 0.3),
    "cross_entropy": lambda f, x, weight: f.cross_entropy(x * weight, LABELS, label_smoothing=0.1),
}
FUSED = {
    "norm and activation": (
        lambda x, weight: fused.layer_norm(x, (8,), weight, activation="gelu"),
        lambda x, weight: F.gelu(F.layer_norm(x, (8,), weight)),
    ),
    "add and norm": (
        lambda x, weight: fused.dropout_add_rms_norm(x, x.cos(), weight, eps=1e-5),
        lambda x, weight: (F.rms_norm(x + x.cos(), (8,), weight, 1e-5), x + x.cos()),
    ),
    "gate": (fused.gated_activation, lambda gate, up: F.silu(gate) * up),
    "linear loss": (
        lambda x, weight: fused.linear_cross_entropy(x, weight.diag(), LABELS),
        lambda x, weight: F.cross_entropy(x * weight, LABELS),
    ),
}


@pytest.fixture
def inputs():
    return randn(5, 8, device="cpu"), randn(8, device="cpu")


@pytest.mark.parametrize("name", PLAIN)
def test_a_layer_with_nothing_to_fuse_gives_torchs_bits(inputs, name):
    got, wanted = (outputs_and_grads(PLAIN[name], [library, *inputs]) for library in (fused, F))
    assert_same_bits(got, wanted)


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_layer_matches_torch(inputs, name):
    assert_matches(*FUSED[name], *inputs)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["BatchNorm2d", "InstanceNorm2d"])
def test_a_checkpoint_advances_the_buffers_as_in_torch(name, reentrant):
    x = randn(1, 4, 3, 3, device="cpu")
    norms = [getattr(nn, name)(4, track_running_stats=True) for nn in (fusedopt.nn, torch.nn)]
    for norm in norms:
        checkpoint(norm, x, use_reentrant=reentrant).sum().backward()
    assert_same_bits(*(norm.state_dict() for norm in norms))
