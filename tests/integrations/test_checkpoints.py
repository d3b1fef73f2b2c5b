"""Checkpoints of apex and bitsandbytes resume mid-run, or are refused with nothing changed.

Neither library is installed, so torch's optimizers take the steps and their checkpoints are laid
out as apex's sources and bitsandbytes 0.51 lay theirs out.
"""

import copy

import pytest
import torch

import fusedopt
from tests.optim import harness as h
from tests.optim.state.test_checkpoint import through_a_file

pytestmark = pytest.mark.cpu_only
WRAPPED = "__bnb_optimizer_quant_state__"
SHARED = {"lr": 0.05, "weight_decay": 0.1}
OPTIONS = {
    "AdamW": {"betas": (0.8, 0.95), "eps": 1e-3},
    "Adam": {"betas": (0.8, 0.95), "eps": 1e-3},
    "SGD": {"momentum": 0.8},
    "RMSprop": {"alpha": 0.9, "eps": 1e-3},
    "Adagrad": {"eps": 1e-3},
}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(h, "DEVICE", torch.device("cpu"))


def trained(name):
    optimizer = getattr(torch.optim, name)(h.parameters(), **SHARED, **OPTIONS[name])
    h.train(optimizer)
    return optimizer


def moments(optimizer):
    states = copy.deepcopy(optimizer.state_dict()["state"])
    return {key: {k: v for k, v in each.items() if k != "step"} for key, each in states.items()}


def as_apex(optimizer):
    name, states = type(optimizer).__name__, moments(optimizer)
    others = {"SGD": {"dampening": 0, "nesterov": False}, "Adagrad": {}}
    group = SHARED | OPTIONS[name] | others.get(name, {"bias_correction": True, "step": 3})
    return {"state": states, "param_groups": [group | {"params": list(states)}]}


def as_bitsandbytes(optimizer, wrapped=True):
    options, states = OPTIONS[type(optimizer).__name__], {}
    for key, entries in moments(optimizer).items():
        numbered = {f"state{n}": moment for n, moment in enumerate(entries.values(), 1)}
        for moment in numbered.values():
            moment.is_paged, moment.page_deviceid = True, 0
        states[key] = {"step": 3} | ({WRAPPED: numbered} if wrapped else numbered)
    betas = options.get("betas", (options.get("momentum") or options.get("alpha", 0.0), 0.0))
    group = SHARED | {"betas": betas, "eps": options.get("eps", 0.0), "params": list(states)}
    if "betas" in options:
        group |= {"alpha": 0.0, "t_alpha": None, "t_beta3": None}
    return {"state": states, "param_groups": [group]}


def as_older_bitsandbytes(optimizer):
    return as_bitsandbytes(optimizer, wrapped=False)


@pytest.mark.parametrize(
    ("layout", "source", "target"),
    [
        *((as_apex, name, name) for name in ("AdamW", "Adam", "SGD", "Adagrad")),
        *((as_bitsandbytes, name, name) for name in ("AdamW", "SGD", "RMSprop", "Adagrad")),
        (as_bitsandbytes, "AdamW", "Adam"),  # its Adam decouples the decay too
        (as_older_bitsandbytes, "AdamW", "AdamW"),
    ],
)
def test_a_run_goes_on_from_the_checkpoint(layout, source, target):
    theirs = trained(source)
    saved = layout(theirs)
    before = copy.deepcopy(saved)
    ours = getattr(fusedopt, target)(h.copies(h.held(theirs)), lr=9.0)
    ours.load_state_dict(saved)
    assert saved["param_groups"] == before["param_groups"]
    h.assert_identical(saved["state"], before["state"])
    ours.load_state_dict(through_a_file(layout(theirs)))
    h.train(theirs, ours, steps=[3, 4])
    h.assert_near(*(dict(enumerate(p.detach() for p in h.held(o))) for o in (ours, theirs)))
    state = ours.state_dict()
    assert state["param_groups"][0].keys() == theirs.param_groups[0].keys()
    assert not any(vars(value) for value in state["state"][0].values())


def test_apexs_lamb_and_bitsandbytes_lion_resume():
    timm = pytest.importorskip("timm.optim")
    lamb, lion = (cls(h.parameters(h.SHAPES[:2]), **SHARED) for cls in (timm.Lamb, timm.Lion))
    h.train(lamb, lion)
    keys = (
        "lr",
        "bias_correction",
        "betas",
        "eps",
        "weight_decay",
        "grad_averaging",
        "max_grad_norm",
    )
    apex = {key: lamb.defaults[key] for key in keys} | {"step": 3}
    wrapped = {k: {"step": 3, WRAPPED: {"state1": v["exp_avg"]}} for k, v in moments(lion).items()}
    bitsandbytes = SHARED | {"betas": (0.9, 0.99), "eps": 0.0}
    for theirs, state, group in ((lamb, moments(lamb), apex), (lion, wrapped, bitsandbytes)):
        ours = getattr(fusedopt, type(theirs).__name__)(h.copies(h.held(theirs)))
        ours.load_state_dict({"state": state, "param_groups": [group | {"params": [0, 1]}]})
        h.train(theirs, ours, steps=[3, 4])
        h.assert_near(*(dict(enumerate(p.detach() for p in h.held(o))) for o in (ours, theirs)))


def test_an_option_that_the_checkpoint_cannot_hold_stays():
    theirs = trained("AdamW")
    ours = fusedopt.Adam(h.copies(h.held(theirs)), decoupled_weight_decay=True, ema_decay=0.5)
    ours.load_state_dict(as_apex(theirs))
    assert ours.param_groups[0]["decoupled_weight_decay"] and ours.param_groups[0]["ema_decay"]


@pytest.mark.parametrize("layout", [as_apex, as_bitsandbytes])
def test_fp32_moments_of_bf16_weights_stay_exact_unless_asked(layout):
    theirs = trained("AdamW")
    for options, dtype in (({}, torch.float32), ({"state_dtype": None}, torch.bfloat16)):
        ours = fusedopt.AdamW(h.copies(h.held(theirs), torch.bfloat16), **options)
        ours.load_state_dict(layout(theirs))
        wanted = moments(theirs)[0]["exp_avg_sq"].to(dtype)
        h.assert_identical(moments(ours)[0]["exp_avg_sq"], wanted)


def with_state(**entries):
    return lambda saved: saved["state"][1][WRAPPED].update(entries)


def with_options(**options):
    return lambda saved: saved["param_groups"][0].update(options)


EIGHT_BITS = {"state1": torch.zeros(5, 3).byte(), "qmap1": torch.zeros(256)}
REFUSED = {
    "in 8 bits": (as_bitsandbytes, "AdamW", with_state(**EIGHT_BITS)),
    "LAMB and LARS": (as_bitsandbytes, "AdamW", with_state(unorm_vec=torch.zeros(1))),
    "no AdEMAMix": (as_bitsandbytes, "AdamW", with_options(betas=(0.9, 0.999, 0.9999))),
    "only into fusedopt.RMSprop": (as_bitsandbytes, "RMSprop", with_options()),
    "only into fusedopt.Lion": (as_bitsandbytes, "SGD", with_options(betas=(0.9, 0.99))),
    "has shape": (as_bitsandbytes, "AdamW", with_state(state2=torch.zeros(2))),
    "bias_correction=False": (as_apex, "AdamW", with_options(bias_correction=False)),
    "only into fusedopt.Lamb": (as_apex, "AdamW", with_options(grad_averaging=True)),
    "only into fusedopt.Adagrad": (as_apex, "Adagrad", with_options()),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_loaded_is_named_and_changes_nothing(message):
    layout, source, change = REFUSED[message]
    change(saved := layout(trained(source)))
    ours = fusedopt.AdamW(h.parameters(), lr=0.3)
    h.train(ours, steps=[7])
    before = h.snapshot(ours)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved)
    h.assert_identical(h.snapshot(ours), before)
    assert ours.param_groups[0]["lr"] == 0.3
