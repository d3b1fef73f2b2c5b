"""Models, wrappers and groups that are copied, compiled or changed along the way."""

import copy
import gc
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import update_bn

import fusedopt
from fusedopt.integrations import parallelism
from tests.optim import harness as h
from tests.optim.features.test_whole_models import (
    DECAY,
    assert_averages,
    averaging,
    batch,
    fit,
    network,
)

REFUSAL = "live statistics of a BatchNorm1d"


def trained(given=nn.Module.parameters):
    model = network()
    optimizer = averaging(given(model))
    fit(model, optimizer)
    return model.eval(), optimizer


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_in_the_block_needs_statistics_that_are_computed_anew(copied):
    model, optimizer = trained()
    with optimizer.ema_weights():
        with pytest.raises(RuntimeError, match=REFUSAL):
            copied(model)
        update_bn([batch(7)], model)
        twin, averaged = copied(model), model(batch())
    assert torch.equal(twin(batch()), averaged) and not twin[1]._forward_pre_hooks


def test_a_model_that_was_compiled_before_the_block_is_refused_too():
    model, optimizer = trained()
    runs = []
    compiled = torch.compile(model, backend=lambda graph, _: lambda *x: runs.append(1) or graph(*x))
    before = compiled(batch())
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match=REFUSAL):
        compiled(batch())
    assert torch.equal(compiled(batch()), before) and len(runs) == 2


def test_a_few_passes_in_training_mode_do_not_make_the_statistics_new():
    model, optimizer = trained()
    with optimizer.ema_weights():
        model.train()(batch())
        with pytest.raises(RuntimeError, match=REFUSAL):
            model.eval()(batch())
        for _ in range(43):  # 0.9 ** 44 is under 1%
            model.train()(batch())
        assert model.eval()(batch()).isfinite().all()


def test_a_parameter_list_is_no_model():
    model, optimizer = trained(lambda model: nn.ParameterList(model.parameters()))
    with optimizer.ema_weights(), pytest.raises(RuntimeError, match=REFUSAL):
        model(batch())


@pytest.mark.parametrize("name", ["mask", "late"])
def test_a_resized_or_new_buffer_restarts_only_its_own_average(name):
    model = network()
    optimizer = averaging(model)
    means = fit(model, optimizer)
    model.register_buffer(name, torch.arange(5.0, device=h.DEVICE))
    assert_averages(optimizer, means)
    means += fit(model, optimizer, range(3, 5))
    assert_averages(optimizer, means)
    assert optimizer.ema_state_dict()[name].tolist() == [0, 1, 2, 3, 4]


def test_the_buffers_of_an_added_layer_are_averaged_from_its_first_step():
    model = network()
    optimizer = averaging(model)
    means = fit(model, optimizer)
    model.append(nn.BatchNorm1d(2, device=h.DEVICE))
    optimizer.add_param_group({"params": model[3].parameters()})
    means += fit(model, optimizer, [3])
    first = model[3].running_mean.clone()
    means += fit(model, optimizer, [4])
    assert_averages(optimizer, means)
    expected = DECAY * first + (1 - DECAY) * model[3].running_mean
    torch.testing.assert_close(optimizer.ema_state_dict()["3.running_mean"], expected)


def test_a_loaded_average_fits_a_model_whose_layers_were_replaced():
    source, model = network(), network()
    saved, optimizer = averaging(source), averaging(model)
    means = fit(source, saved)
    fit(model, optimizer, [9])
    model[1].__dict__["_buffers"] = dict(model[1]._buffers)  # as in a rebuilt layer
    optimizer.load_state_dict(saved.state_dict())
    assert_averages(optimizer, means)


def test_a_search_freezes_nothing_where_python_starts_with_frozen_objects(monkeypatch):
    gc.unfreeze()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "get_freeze_count", lambda: 375)
        layer = nn.Identity()
        assert layer in parallelism.instances(nn.Identity)
    assert gc.get_freeze_count() == 0


def test_a_limit_set_on_a_wrapper_that_was_imported_late_holds(monkeypatch):
    class Wrapper:
        def __init__(self, optimizer):
            self.optimizer = optimizer

    weight = nn.Parameter(torch.zeros(4, device=h.DEVICE))
    wrapper = Wrapper(fusedopt.SGD([weight], lr=1.0))
    # An earlier test may have imported the real Accelerate, which is then no longer waited for.
    monkeypatch.setattr("fusedopt.integrations.wrappers._waiting", ("accelerate.optimizer",))
    module = types.SimpleNamespace(AcceleratedOptimizer=Wrapper)
    monkeypatch.setitem(sys.modules, "accelerate.optimizer", module)
    wrapper.max_grad_norm, weight.grad = 1.0, torch.full_like(weight, 10)
    wrapper.optimizer.step()
    assert wrapper.grad_norm == 20
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, -0.5))


def test_an_added_group_steps_in_a_backward_pass_that_reaches_nothing_else():
    old, new = (nn.Parameter(torch.zeros(4, device=h.DEVICE)) for _ in range(2))
    optimizer = fusedopt.SGD([old], lr=1.0)
    with optimizer.step_in_backward():
        optimizer.add_param_group({"params": new})
        new.sum().backward()
    assert new.tolist() == [-1] * 4 and new.grad is None


@pytest.mark.parametrize("name", ["lr", "betas", "eps", "weight_decay"])
def test_a_number_that_is_edited_to_none_is_refused(name):
    model = network()
    optimizer = averaging(model)
    fit(model, optimizer, [0])
    optimizer.param_groups[0][name], before = None, model[0].weight.clone()
    with pytest.raises(ValueError, match=f"Invalid {name} value: None"):
        fit(model, optimizer, [1])
    assert torch.equal(model[0].weight, before)


def test_a_step_under_autocast_averages_a_buffer_of_the_other_16_bit_type():
    model = torch.nn.Linear(4, 4, device=h.DEVICE)
    model.register_buffer("count", torch.zeros(3, dtype=torch.float16, device=h.DEVICE))
    optimizer = fusedopt.SGD(model, lr=0.1, ema_decay=0.5)
    for count in (1, 3):
        model.count.fill_(count)
        h.give_gradients(0, optimizer)
        with torch.autocast(h.DEVICE.type, torch.bfloat16):
            optimizer.step()
    assert optimizer.ema_state_dict()["count"].tolist() == [2] * 3
