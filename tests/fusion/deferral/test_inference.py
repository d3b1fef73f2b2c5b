"""Small inference is left to torch, unless a kernel pays at any size."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.fusion.deferral import tape
from tests.fusion import compare
from tests.fusion.blocks import formula, rms

pytestmark = pytest.mark.cpu_only
WIDTH = 8


@pytest.fixture
def taped(monkeypatch):
    """Has an item for each tape that is started, as if the tensors were on a GPU."""
    started, start = [], tape.Tape.__init__
    monkeypatch.setattr(tape, "can_defer", lambda first: True)
    monkeypatch.setattr(tape, "SMALL_INFERENCE", 4 * WIDTH)
    monkeypatch.setattr(tape.Tape, "__init__", lambda self: started.append(start(self)))
    return started


def fused(*more):
    layers = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()
    return compare.fused_copy(nn.Sequential(*more, *layers)).eval()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("rows", "tapes"), [(3, 0), (4, 1)])
def test_only_large_inference_is_recorded(taped, mode, rows, tapes):
    with mode():
        fused()(torch.randn(rows, WIDTH))
        assert len(taped) == tapes
        fused(nn.Embedding(5, WIDTH))(torch.zeros(rows, dtype=torch.long))
        assert len(taped) == 2 * tapes


def test_gradients_training_and_a_forced_back_end_are_recorded_at_any_size(taped):
    model, x = fused(), torch.randn(1, WIDTH)
    model(x)
    with torch.no_grad():
        with fusedopt.use_backend("torch"):
            model(x)
        model.train()(x)
    assert len(taped) == 3


def test_a_child_decides_for_itself(taped):
    model = fused(nn.Linear(1, WIDTH))
    with torch.no_grad():
        model(torch.randn(4, 1))
    assert len(taped) == 1


def test_a_decomposed_norm_is_recorded_at_any_size(taped):
    model = fused(formula(rms, tiny=1e-6, gain=nn.Parameter(torch.ones(WIDTH))))
    with torch.no_grad():
        model(torch.randn(1, WIDTH))
    assert len(taped) == 1


def test_an_idle_dropout_starts_no_tape_and_heeds_a_patch(taped, references, monkeypatch):
    model, x = compare.fused_copy(nn.Dropout()), torch.ones(64)
    assert model.eval()(x) is x and not taped
    assert not model.train()(x).all()
    monkeypatch.setattr(F, "dropout", lambda x, *settings: -x)
    assert torch.equal(model.eval()(x), -x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("mode", "tapes"), [(nullcontext, 1), (torch.no_grad, 1), (torch.inference_mode, 0)]
)
def test_both_passes_of_a_checkpoint_decide_alike(taped, reentrant, mode, tapes):
    model, x = fused(), torch.randn(1, WIDTH, requires_grad=True)

    def region(x):
        with mode():
            y = model(x)
        return F.silu(x * y.clone())

    y = checkpoint(region, x, use_reentrant=reentrant)
    assert len(taped) == tapes
    y.sum().backward()
    assert len(taped) == 2 * tapes
