"""An optimizer that is given a model averages its buffers, and a swap reaches the forward pass."""

import copy
import gc
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as dcp
from torch.optim.swa_utils import update_bn

import fusedopt
from tests.optim import harness as h
from tests.optim.state.test_checkpoint import through_a_file

DECAY = 0.75


def network(affine=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, affine=affine), nn.Linear(4, 2))
    model.register_buffer("mask", torch.tensor([[0, -torch.inf], [1, torch.inf]]))
    model.register_buffer("ones", torch.ones(1, dtype=torch.bfloat16).expand(3))
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    return model.to(h.DEVICE)


def batch(seed=0):
    return (torch.randn(8, 6, generator=torch.Generator().manual_seed(seed)) + seed).to(h.DEVICE)


def fit(model, optimizer, steps=range(3)):
    """Returns the running means that the steps saw."""
    means = []
    for seed in steps:
        model(batch(seed)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        means.append(model[1].running_mean.clone())
    return means


def assert_averages(optimizer, means):
    average = means[0]
    for mean in means[1:]:
        average = DECAY * average + (1 - DECAY) * mean
    h.assert_near({"mean": optimizer.ema_state_dict()["1.running_mean"]}, {"mean": average}, 4)


def averaging(given, **options):
    return h.ours("AdamW", given, ema_decay=DECAY, **options)


class Plain(fusedopt.Optimizer):
    @staticmethod
    def rule(grad, *, lr=0.1):
        return lr * grad


@pytest.mark.parametrize("cls", [*(getattr(fusedopt, name) for name in h.EIGHT), Plain])
def test_every_optimizer_takes_a_model_as_it_takes_its_parameters(cls):
    model = network()
    given, listed = cls(model), cls(model.parameters())
    assert list(map(id, h.held(given))) == list(map(id, model.parameters()))
    assert given.state_dict()["param_groups"] == listed.state_dict()["param_groups"]


@pytest.mark.parametrize("in_groups", [False, True])
def test_buffers_are_averaged_swapped_and_restored(in_groups):
    model = network()
    groups = [{"params": model[0].parameters(), "lr": 0.01}, {"params": model[1:].parameters()}]
    optimizer = averaging(groups, model=model) if in_groups else averaging(model)
    h.assert_identical(optimizer.ema_state_dict(), model.state_dict())
    assert_averages(optimizer, fit(model, optimizer))
    before, averaged = copy.deepcopy(model.state_dict()), optimizer.ema_state_dict()
    h.assert_identical(averaged["0.weight"], optimizer.state[model[0].weight]["ema"])
    h.assert_identical(*([saved["mask"], saved["ones"]] for saved in (averaged, before)))
    with pytest.raises(KeyError), optimizer.ema_weights():
        h.assert_identical(model.state_dict(), averaged)
        update_bn([batch(5)], model)
        model.mask = model.mask * 2
        raise KeyError
    h.assert_identical(model.state_dict(), before)


def test_the_average_follows_a_model_that_is_moved_or_rebuilt_before_training():
    model = network().cpu()
    optimizer = averaging(model)
    nn.SyncBatchNorm.convert_sync_batchnorm(model).to(h.DEVICE, torch.float64).float()
    assert_averages(optimizer, fit(model, optimizer))


@pytest.mark.parametrize("options", [{"max_grad_norm": 9.0}, {"fused": True}], ids=str)
@pytest.mark.filterwarnings("ignore:.*skip")
def test_a_skipped_step_leaves_the_average(options):
    model = network()
    optimizer, means = averaging(model, **options), []
    scaler = torch.amp.GradScaler(h.DEVICE.type, enabled="fused" in options)
    for seed, factor in enumerate([torch.inf, 1, torch.inf, 1]):
        scaler.scale(model(batch(seed)).square().mean() * factor).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        means += [model[1].running_mean.clone()] * (factor == 1)
    assert_averages(optimizer, means)


def test_buffers_are_averaged_by_steps_in_backward():
    model = network()
    optimizer, means = averaging(model), []
    with optimizer.step_in_backward(bucket_bytes=0):
        for seed in range(3):
            model(batch(seed)).square().mean().backward()
            means.append(model[1].running_mean.clone())
        optimizer.state[model[2].bias]["exp_avg"] = torch.zeros(9)
        with pytest.raises(ValueError, match=r"parameter '2\.bias'"):
            model[2].bias.sum().backward()
    assert_averages(optimizer, means)


@pytest.mark.gpu
def test_a_graph_averages_buffers_also_after_loading():
    model = network()
    optimizer = averaging(model, max_grad_norm=9.0)
    means = fit(model, optimizer)
    saved = through_a_file(optimizer.state_dict())
    h.give_gradients(0, optimizer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    graph.replay()
    optimizer.load_state_dict(saved)
    for _ in range(2):
        means.append(model[1].running_mean.add_(1).clone())
        graph.replay()
    assert_averages(optimizer, means)


def by_file(model, optimizer):
    twin = copy.deepcopy(model)
    resumed = fusedopt.AdamW(twin)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    return twin, resumed


def by_pickle(model, optimizer):
    return pickle.loads(pickle.dumps((model, optimizer)))


def by_distributed_checkpoint(model, optimizer, flatten=False):
    options, twin = dcp.StateDictOptions(flatten_optimizer_state_dict=flatten), copy.deepcopy(model)
    saved = copy.deepcopy(dcp.get_optimizer_state_dict(model, optimizer, options=options))
    dcp.set_optimizer_state_dict(twin, resumed := averaging(twin), saved, options=options)
    return twin, resumed


def by_flat_checkpoint(model, optimizer):
    return by_distributed_checkpoint(model, optimizer, flatten=True)


@pytest.mark.parametrize(
    "resume", [by_file, by_pickle, by_distributed_checkpoint, by_flat_checkpoint]
)
def test_the_average_of_buffers_resumes(resume):
    model = network()
    optimizer = averaging(model)
    means = fit(model, optimizer)
    twin, resumed = resume(model, optimizer)
    assert_averages(resumed, means + fit(twin, resumed, steps=[3]))
    assert_averages(optimizer, means)


def test_an_empty_step_does_not_start_the_average_of_buffers():
    model = network()
    dcp.get_optimizer_state_dict(model, optimizer := averaging(model))
    assert_averages(optimizer, fit(model, optimizer))


def test_checkpoints_move_between_models_and_parameters_but_not_other_models():
    model = network()
    given, listed = averaging(model), averaging(model.parameters())
    fit(model, given)
    saved = copy.deepcopy(given.state_dict())
    listed.load_state_dict(saved)
    assert (
        "ema_buffers" not in listed.param_groups[0] | given.export_state_dict()["param_groups"][0]
    )
    given.load_state_dict(listed.state_dict())
    assert_averages(given, fit(model, given))
    model.register_buffer("more", torch.ones(5, device=h.DEVICE))
    with pytest.raises(ValueError, match="averages 15 buffer elements, and the model has 20"):
        given.load_state_dict(saved)


@pytest.mark.parametrize("affine", [True, False])
def test_given_only_parameters_live_statistics_are_refused_until_computed_anew(affine):
    model, other = network(affine), network(affine).eval()
    fit(model, optimizer := averaging(model.parameters()))
    before = copy.deepcopy(model.eval().state_dict())
    gc.freeze()
    try:
        with optimizer.ema_weights():
            other(batch())
            for use in (lambda: model(batch()), model.state_dict):
                with pytest.raises(RuntimeError, match="live statistics of a BatchNorm1d"):
                    use()
            update_bn([batch()], model)
            assert model(batch()).isfinite().all()
    finally:
        gc.unfreeze()
    h.assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("has_model", [True, False])
def test_an_average_of_an_engines_copies_is_refused(has_model, monkeypatch):
    model = network()
    optimizer = averaging(model if has_model else model.parameters())
    optimizer.param_groups[0]["params"] = [torch.zeros(3, requires_grad=True)]
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    with pytest.raises(RuntimeError, match="copies of the weights"), optimizer.ema_weights():
        pass


def test_the_averaged_state_dict_outlives_training_and_keeps_tied_weights():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).to(h.DEVICE)
    model[1].weight = model[0].weight
    h.train(optimizer := averaging(model.parameters()))
    with pytest.raises(ValueError, match="needs one"):
        optimizer.ema_state_dict()
    with pytest.raises(ValueError, match="none of that model's parameters"):
        optimizer.ema_state_dict(copy.deepcopy(model))
    saved, wanted = optimizer.ema_state_dict(model), optimizer.state[model[0].weight]["ema"].clone()
    h.train(optimizer)
    h.assert_identical(saved["0.weight"], wanted)
    assert saved["0.weight"].data_ptr() == saved["1.weight"].data_ptr()


def test_swaps_reach_past_autocasts_cache():
    model, x = nn.Linear(6, 4, device=h.DEVICE), batch()
    h.train(optimizer := averaging(model.parameters()))
    with optimizer.ema_weights(), torch.autocast(h.DEVICE.type, torch.bfloat16):
        averaged = model(x)
    with torch.autocast(h.DEVICE.type, torch.bfloat16):
        plain = model(x)
        with optimizer.ema_weights():
            assert torch.equal(model(x), averaged)
        assert torch.equal(model(x), plain) and not torch.equal(plain, averaged)
        with fusedopt.weight_noise(model, std=1.0):
            assert not torch.equal(model(x), plain)
        assert torch.equal(model(x), plain)
