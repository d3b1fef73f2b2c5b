"""Stepping during backward gives the weights that stepping after it gives."""

import contextlib
import copy
import gc
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.optim.step.stepper import Stepper
from fusedopt.runtime.compat import torch_optim
from tests.optim import harness as h


def models(dtype=torch.float32):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3))).to(h.DEVICE, dtype)
    return model, copy.deepcopy(model)


def loss(model, seed=0):
    (x,) = h.parameters([(4, 6)], model[0].weight.dtype)
    return model(x + seed).float().square().mean()


@pytest.mark.parametrize("bucket_bytes", [0, 100, 2**25])
def test_it_equals_an_ordinary_step_with_a_scheduler(backend, bucket_bytes):
    both = models(torch.bfloat16)  # the rounding noise must be the same too
    groups = [
        [{"params": m[0].parameters(), "lr": 0.01}, {"params": m[1:].parameters()}] for m in both
    ]
    early, late = (h.ours("AdamW", g, ema_decay=0.5) for g in groups)
    schedules = [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (early, late)]
    with early.step_in_backward(bucket_bytes), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*lr_scheduler.*")
        for seed in range(2):
            loss(both[0], seed).backward(), loss(both[1], seed).backward()
            assert all(param.grad is None for param in both[0].parameters())
            late.step(), late.zero_grad()
            for schedule in schedules:
                schedule.step()
    h.assert_identical(h.snapshot(early), h.snapshot(late))
    loss(both[0]).backward()
    assert both[0][0].weight.grad is not None


def test_gradients_are_freed_before_the_pass_ends():
    model, _ = models()
    h.ours("Adam", model.parameters()).step_in_backward(bucket_bytes=0)
    seen = []
    model[0].weight.register_hook(lambda _: seen.append(model[2].weight.grad))
    loss(model).backward()
    assert seen == [None]


def test_accumulation_includes_weights_that_the_last_pass_misses():
    both = models()
    early, late = (h.ours("Adam", model.parameters()) for model in both)
    hooks = early.step_in_backward(bucket_bytes=0)
    for model, pause in zip(both, (hooks.accumulating, contextlib.nullcontext), strict=True):
        with pause():
            loss(model).backward()
        loss(model[:2], 1).backward()
    late.step()
    h.assert_identical(h.snapshot(early), h.snapshot(late))


def test_the_average_of_a_weight_that_a_pass_misses_goes_on():
    both = models()
    early, late = (h.ours("AdamW", model.parameters(), ema_decay=0.5) for model in both)
    early.step_in_backward(bucket_bytes=0)
    for depth in (2, 1, 1):
        loss(both[0][:depth]).backward(), loss(both[1][:depth]).backward()
        late.step(), late.zero_grad()
    h.assert_identical(h.snapshot(early), h.snapshot(late))


@pytest.mark.parametrize("lr", [0.0, 0.1], ids=["warming up", "training"])
def test_a_loop_that_calls_step_is_refused(lr):
    model, _ = models()
    optimizer = fusedopt.SGD(model.parameters(), lr=lr)
    with optimizer.step_in_backward():
        loss(model).backward()
        for closure in (None, pytest.fail):
            with pytest.raises(RuntimeError, match=r"step_in_backward.*optimizer.step\(\)"):
                optimizer.step(closure)
    optimizer.step()


def test_torchs_checkpoint_api_can_still_make_the_state():
    model, _ = models()
    optimizer = h.ours("AdamW", model.parameters())
    with optimizer.step_in_backward():
        assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_blocks(reentrant):
    both = models()
    early, late = (h.ours("Adam", model.parameters()) for model in both)
    early.step_in_backward()
    for model in (*both, *both):
        (x,) = h.parameters([(4, 6)])
        for layer in (*model, model[0]):  # the first layer's gradient comes in two parts
            x = checkpoint(layer, x, use_reentrant=reentrant)
        x.sum().backward()
        late.step(), late.zero_grad()
    h.assert_identical(h.snapshot(early), h.snapshot(late))


def test_a_gradient_that_comes_after_its_update_is_refused_and_the_next_pass_works():
    model, _ = models()
    optimizer = h.ours("Adam", model.parameters())
    optimizer.step_in_backward(bucket_bytes=0)
    (x,) = h.parameters([(4, 6)])
    twice = checkpoint(model[0], checkpoint(model[0], x, use_reentrant=True), use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        twice.sum().backward()
    optimizer.zero_grad()
    loss(model).backward()
    assert optimizer.state[model[0].weight]["step"] == 2


def test_clipping_and_a_second_call_are_refused():
    with pytest.raises(RuntimeError, match="needs every gradient"):
        fusedopt.Adam(h.parameters(), max_grad_norm=1.0).step_in_backward()
    optimizer = fusedopt.Adam(h.parameters())
    with optimizer.step_in_backward(), pytest.raises(RuntimeError, match="already"):
        optimizer.step_in_backward()


def test_a_scaler_and_weight_noise_are_refused_before_any_update():
    model, before = models()
    with fusedopt.Adam(model.parameters()).step_in_backward(bucket_bytes=0):
        with (
            pytest.raises(RuntimeError, match="lost"),
            fusedopt.weight_noise(model.parameters(), 1),
        ):
            loss(model).backward()
        scaler = torch.amp.GradScaler(h.DEVICE.type)
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.scale(loss(model)).backward()
    h.assert_identical(model.state_dict(), before.state_dict())


def test_a_scaler_is_found_after_gc_freeze():
    (weight,) = params = h.parameters([(3,)])
    before, scaler = weight.detach().clone(), torch.amp.GradScaler(h.DEVICE.type)
    gc.freeze()
    try:
        with fusedopt.SGD(params).step_in_backward(), pytest.raises(RuntimeError, match="Scaler"):
            scaler.scale(weight.sum()).backward()
        assert gc.get_freeze_count() and torch.equal(weight, before)
    finally:
        gc.unfreeze()


def test_weights_that_are_thawed_later_are_stepped():
    model, _ = models()
    optimizer = h.ours("Adam", model.requires_grad_(False).parameters())
    optimizer.step_in_backward()
    assert not any(param.requires_grad for param in model.parameters())
    model[1].requires_grad_()
    loss(model).backward()
    assert set(optimizer.state) == set(model[1].parameters())


def test_an_earlier_optimizer_cannot_take_a_later_ones_gradients():
    model, _ = models()
    later = h.ours("Adam", model.parameters())
    with (
        h.ours("SGD", model[0].parameters()).step_in_backward(),
        pytest.raises(RuntimeError, match="another optimizer"),
    ):
        later.step_in_backward()
    later.step_in_backward()
    loss(model).backward()
    assert len(later.state) == 6


def test_a_bucket_holds_the_gradients_of_one_stream(monkeypatch):
    params = [torch.ones(4, requires_grad=True) for _ in range(4)]
    streams, buckets, now = dict(zip(params, (1, 2, 1, 2), strict=True)), [], []
    for param in params:
        param.register_hook(lambda _, param=param: now.append(streams[param]))
    monkeypatch.setattr(torch_optim, "current_stream", lambda device: now[-1])
    monkeypatch.setattr(Stepper, "step", lambda _, __, groups: buckets.append(groups[0]["params"]))
    fusedopt.SGD(params).step_in_backward(bucket_bytes=32)
    sum(param.sum() for param in params).backward()
    assert sorted([streams[param] for param in bucket] for bucket in buckets) == [[1, 1], [2, 2]]


def test_hundreds_of_buckets_keep_their_plans(monkeypatch):
    params = h.parameters([(1,)] * 300)
    fusedopt.SGD(params).step_in_backward(bucket_bytes=0)
    sum(params).backward()
    monkeypatch.setattr(Stepper, "_replan", lambda *_: pytest.fail("a plan was made again"))
    sum(params).backward()
    assert all(param.grad is None for param in params)


def test_fsdp1_is_refused():
    flat = torch.ones(3, requires_grad=True)
    flat._is_flat_param = True  # FSDP1's mark
    with pytest.raises(RuntimeError, match="FSDP1"):
        fusedopt.Adam([flat]).step_in_backward()
