"""Which steps move the average of `ema_decay`."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import fusedopt
from tests.optim import harness as h

# These limits never bind. With `ema_decay` they make a program that other tests have compiled.
LOOSE = {"max_grad_norm": 1e9, "max_weight_norm": 1e9, "l1_decay": 1e-30, "l1_proximal": True}


@pytest.mark.filterwarnings("ignore:the optimizer skipped")
@pytest.mark.parametrize("habit", ["idle", "frozen", "resumed"])
def test_an_idle_weights_average_goes_on_except_in_a_skipped_step(backend, habit):
    def build():
        return h.ours("AdamW", params, ema_decay=0.5, **LOOSE)

    busy, idle, unused = params = h.parameters([(3,), (2, 1050), (3,)])
    optimizer, start = build(), idle.detach().clone()
    busy.grad, idle.grad = torch.ones_like(busy), torch.ones_like(idle)
    optimizer.step()
    idle.requires_grad_(habit != "frozen").grad, stepped = None, idle.detach().clone()
    if habit == "resumed":
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), build()
        optimizer.load_state_dict(saved)
    for gradient in (1, torch.nan, 1):
        busy.grad.fill_(gradient)
        optimizer.step()
    state = optimizer.state[idle]
    h.assert_near({"ema": state["ema"]}, {"ema": start.double().lerp(stepped.double(), 7 / 8)}, 2)
    assert torch.equal(idle, stepped) and state["step"] == 1 and unused not in optimizer.state


def test_an_idle_average_follows_the_master_weight():
    (weight,) = params = h.parameters([(64,)], torch.bfloat16)
    optimizer = fusedopt.SGD(params, lr=1e-3, ema_decay=0.5, master_weights=True)
    h.train(optimizer, steps=[0])
    optimizer.zero_grad()
    for _ in range(30):
        optimizer.step()
    h.assert_near({0: optimizer.state[weight]["ema"]}, {0: optimizer.master_weight(weight)}, 2)


def test_an_average_that_is_loaded_for_a_weight_outside_the_plan_goes_on():
    busy, idle = params = [torch.zeros(2), torch.zeros(2)]
    busy.grad, optimizer = torch.ones(2), fusedopt.SGD(params, ema_decay=0.5)
    optimizer.step()
    optimizer.state[idle] = {"step": torch.tensor(3.0), "ema": torch.ones(2)}
    optimizer.step()
    assert optimizer.state[idle]["ema"].tolist() == [0.5] * 2


@pytest.mark.parametrize("extras", [{}, LOOSE], ids=["one pass", "projected"])
def test_the_checkpoint_apis_empty_step_does_not_start_the_average(backend, extras):
    model = torch.nn.ParameterList(h.parameters([(3,), (3,)]))
    optimizer = h.ours("AdamW", model.parameters(), ema_decay=0.75, **extras)
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    busy, idle = (param.detach().fill_(8) for param in model)  # as loading pretrained weights does
    with optimizer.ema_weights():
        assert busy.tolist() == idle.tolist() == [8] * 3
    model[0].grad = torch.ones_like(busy)
    optimizer.step()
    wanted = {0: 6 + busy / 4, 1: idle.clone()}
    with optimizer.ema_weights():
        h.assert_near({0: busy, 1: idle}, wanted, roundings=2)
