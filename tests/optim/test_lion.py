"""Lion computes what timm's does in float64, and every optimizer can decay cautiously."""

import copy
import inspect

import pytest
import torch

import fusedopt
from fusedopt import Lion
from tests.optim import harness as h

SETTINGS = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.2}


@pytest.fixture(scope="module")
def timms():
    return pytest.importorskip("timm.optim").Lion


def pair(timms, **options):
    params = h.parameters()
    reference = timms(h.copies(params, torch.float64), **SETTINGS | options, foreach=False)
    return Lion(params, **SETTINGS | options), reference


@pytest.mark.parametrize(
    "options", [{}, {"caution": True, "corrected_weight_decay": True, "maximize": True}], ids=str
)
def test_it_follows_timm_under_a_schedule(backend, timms, options):
    both = pair(timms, **options)
    for step in range(3):
        h.train(*both, steps=[step])
        for optimizer in both:
            optimizer.param_groups[0]["lr"] *= 0.5
    h.assert_follows(*both)


def test_checkpoints_move_to_and_from_timm(timms):
    optimizer, reference = pair(timms, corrected_weight_decay=True)
    h.train(optimizer, reference)
    ours, theirs = (copy.deepcopy(each.state_dict()) for each in (optimizer, reference))
    assert ours["param_groups"] == [theirs["param_groups"][0] | {"foreach": None}]
    del theirs["param_groups"][0]["max_lr_snapshot"]  # as an older timm saves it
    optimizer.load_state_dict(theirs), reference.load_state_dict(ours)
    h.train(optimizer, reference, steps=[3])
    h.assert_follows(optimizer, reference)


@pytest.mark.cpu_only
def test_it_has_timms_signature_and_refuses_bad_values(timms):
    wanted, got = (
        [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (timms, Lion)
    )
    assert got[: len(wanted)] == wanted
    for options in ({"lr": -1}, {"betas": (0.9, 1.0)}, {"betas": (0.9,)}, {"weight_decay": -1}):
        with pytest.raises(ValueError, match=f"Invalid {min(options)}"):
            Lion(h.parameters(), **options)
    with pytest.raises(ValueError, match="peak"):
        Lion(h.parameters(), lr=0, corrected_weight_decay=True)
    with pytest.raises(ValueError, match="always decoupled"):
        Lion([{"params": h.parameters(), "decoupled_weight_decay": False}])


@pytest.mark.parametrize("cls", [fusedopt.AdamW, Lion])
def test_cautious_decay_spares_what_the_step_moves_away_from_zero(backend, cls):
    params = h.parameters()
    optimizer = cls(params, **SETTINGS, cautious_weight_decay=True)
    undecayed = cls(h.copies(params), **SETTINGS | {"weight_decay": 0})
    for step in range(2):
        before = h.copies(h.held(undecayed))
        h.train(optimizer, undecayed, steps=[step])
        for old, new in zip(before, h.held(undecayed), strict=True):
            new.data -= 0.05 * 0.2 * old * ((old - new) * old >= 0)
    h.assert_follows(optimizer, undecayed)


def test_cautious_decay_needs_decoupled_decay():
    with pytest.raises(ValueError, match="L2 penalty"):
        fusedopt.Adam(h.parameters(), cautious_weight_decay=True)
    groups = [{"params": h.parameters(), "cautious_weight_decay": True}]
    optimizer = fusedopt.SGD(groups, decoupled_weight_decay=True)
    h.train(optimizer, steps=[0])
    optimizer.param_groups[0]["decoupled_weight_decay"] = False
    with pytest.raises(ValueError, match="L2 penalty"):
        optimizer.step()


@pytest.mark.cpu_only
def test_adams_checkpoint_is_refused():
    params = h.parameters()
    with pytest.raises(ValueError, match="no checkpoint of Lion"):
        Lion(params).load_state_dict(torch.optim.AdamW(params).state_dict())
