"""Lamb has timm's arguments and results, and their checkpoints move both ways."""

import copy
import inspect

import pytest
import torch

from fusedopt.optim.lamb import Lamb
from tests.optim import harness as h

timm_lamb = pytest.importorskip("timm.optim.lamb")

SHAPES = [(2, 1050), (5, 3), (), (7,)]
VARIANTS = [
    {"max_grad_norm": None, "bias_correction": False, "grad_averaging": False},
    {"trust_clip": True, "always_adapt": True},
    {"decoupled_decay": True},
    {"decoupled_decay": True, "corrected_weight_decay": True, "caution": True},
]


def pair(**options):
    """Ours, and timm's in float64. The second group has no decay, and one weight starts at zero."""
    params = h.parameters(SHAPES)
    params[1].detach().zero_()

    def groups(params):
        return [{"params": params[:3]}, {"params": params[3:], "weight_decay": 0.0}]

    options = {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-3} | options
    exact = h.copies(params, torch.float64)
    return Lamb(groups(params), **options), timm_lamb.Lamb(groups(exact), **options, foreach=False)


def assert_follows(ours, theirs):
    got = {key: value for key, value in h.snapshot(ours).items() if not key.endswith("step")}
    h.assert_near(got, {key: value for key, value in h.snapshot(theirs).items() if key in got})


def check_against_timm(**options):
    both = pair(**options)
    for seed, scale in enumerate([1, 0.001, 1]):  # the second step is not clipped
        h.give_gradients(seed, *both, scale=scale)
        for optimizer in both:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
    assert_follows(*both)


@pytest.mark.cpu_only
def test_the_arguments_are_timms():
    ours, theirs = (list(inspect.signature(c).parameters.values()) for c in (Lamb, timm_lamb.Lamb))
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [
        (p.name, p.default) for p in theirs
    ]


def test_it_follows_timm(backend):
    check_against_timm()


@pytest.mark.parametrize("backend", ["torch", "cuda"], indirect=True)
@pytest.mark.parametrize("options", [{"caution": True}, *VARIANTS], ids=lambda o: "-".join(o))
def test_each_of_timms_options(backend, options):
    check_against_timm(**options)


def test_a_tiny_limit_clips_as_timm_does():
    both = pair(max_grad_norm=1e-7)
    h.give_gradients(0, *both, scale=1e-7)
    both[0].step(), both[1].step()
    assert_follows(*both)


# For each step, the parameters that have no gradient. The last one is a group of its own.
ABSENT = [(0, 3), (1, 3), (0, 1, 2), (3,), (), (2,), ()]


def step_without(absent, seed, *optimizers):
    h.give_gradients(seed, *optimizers)
    for optimizer in optimizers:
        for index in absent:
            h.held(optimizer)[index].grad = None
        optimizer.step()


@pytest.mark.parametrize("backend", ["torch", "cuda"], indirect=True)
@pytest.mark.parametrize("saver", [None, 0, 1], ids=["unbroken", "ours", "timm's"])
def test_steps_without_a_gradient_count_as_in_timm(backend, saver):
    both = pair()
    for seed, absent in enumerate(ABSENT):
        step_without(absent, seed, *both)
        if saver is not None and seed == 1:
            both[0].load_state_dict(copy.deepcopy(both[saver].state_dict()))
    assert_follows(*both)
    assert [state["step"] for state in both[0].state.values()] == [len(ABSENT)] * 4


@pytest.mark.cpu_only
def test_a_skipped_or_refused_step_counts_for_no_parameter():
    first, idle, late = h.held(optimizer := Lamb(h.parameters([(3,)] * 3)))
    step_without([2], 0, optimizer)
    first.grad[0], idle.grad = torch.nan, None
    with pytest.warns(match="skipped a step"):
        optimizer.step()
    late.grad = torch.ones_like(late).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


@pytest.mark.cpu_only
def test_an_average_starts_from_the_weights_whatever_the_count():
    params = h.parameters([(3,)] * 3)
    optimizer, start = Lamb(params, lr=0, ema_decay=0.5), h.copies(params)
    step_without([2], 0, optimizer)  # as a warm-up begins, which starts no average
    optimizer.param_groups[0]["lr"] = 0.1
    for seed, absent in enumerate([(1, 2), (1, 2), ()]):
        step_without(absent, seed, optimizer)
    for param, old in zip(params[1:], start[1:], strict=True):
        torch.testing.assert_close(optimizer.state[param]["ema"], (param + old) / 2)


@pytest.mark.parametrize("timm_first", [False, True])
@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
def test_a_run_can_move_between_it_and_timm(timm_first):
    source, unbroken = pair()[timm_first], pair()[1]
    h.train(source, unbroken, steps=[0])
    for seed in (1, 2, 3):
        target = pair()[(seed + timm_first) % 2]
        for param, value in zip(h.held(target), h.held(source), strict=True):
            param.detach().copy_(value)
        target.load_state_dict(copy.deepcopy(source.state_dict()))
        h.train(source := target, unbroken, steps=[seed])
        if isinstance(target, Lamb):
            assert_follows(target, unbroken)


@pytest.mark.parametrize("decoupled", [False, True])
def test_cautious_decay_spares_the_weights_that_grow(decoupled):
    weight = torch.tensor([2.0, 2.0], device=h.DEVICE)
    weight.grad = torch.tensor([0.1, -0.1], device=h.DEVICE)
    options = {"weight_decay": 0.5, "eps": 0.0, "decoupled_decay": decoupled}
    Lamb([weight], lr=0.1, cautious_weight_decay=True, **options).step()
    start, update = torch.tensor([[1.9, 2], [1, -1]] if decoupled else [[2.0, 2], [2, -1]])
    torch.testing.assert_close(weight.cpu(), start - 0.1 * start.norm() / update.norm() * update)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"eps": -1}, {"betas": (0.9, 1)}, {"lr": 0, "corrected_weight_decay": True}],
    ids=str,
)
def test_bad_arguments_raise(options):
    with pytest.raises(ValueError, match=next(reversed(options))):
        Lamb(h.parameters(), **options)
