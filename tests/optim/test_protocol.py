"""Whatever training code does between two steps, the next one is still torch's."""

import copy
import gc
import pickle
import threading
import weakref

import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import fusedopt
from fusedopt.optim.step import pipeline
from fusedopt.optim.step.plan import StepPlan
from tests.optim import harness as h

SHAPES = [(4, 3, 2, 2), (5, 4), (6,)]


def moments(optimizer, index=0):
    state = optimizer.state[h.held(optimizer)[index]]
    return state, [key for key in state if key != "step"]


def swap_data(optimizer):
    for param in h.held(optimizer):
        param.data = param.data * 2


def reuse_the_address_for_another_size(optimizer):
    param, (state, keys) = h.held(optimizer)[0], moments(optimizer)
    param.data = param.data[:2]
    state.update({key: state[key][:2] for key in keys})


def transpose_in_place(optimizer):
    param, (state, keys) = h.held(optimizer)[0], moments(optimizer)
    for tensor in (param, *map(state.get, keys[:1])):
        tensor.data = tensor.data.transpose(2, 3)


def go_channels_last(optimizer):
    param = h.held(optimizer)[0]
    param.data = param.data.contiguous(memory_format=torch.channels_last)


def replace_moments(optimizer):
    state, keys = moments(optimizer)
    state.update({key: state[key] * 0.5 for key in keys})


def replace_the_state_dict(optimizer):
    optimizer.state = copy.copy(optimizer.state)
    for param, state in list(optimizer.state.items()):
        optimizer.state[param] = {key: value.clone() for key, value in state.items()}


def zero_one_state(optimizer):
    for value in moments(optimizer)[0].values():
        value.zero_()


def delete_one_state(optimizer):
    del optimizer.state[h.held(optimizer)[1]]


def write_a_step_count(optimizer):
    state, _ = moments(optimizer)
    if "step" in state:
        state["step"] = torch.tensor(40.0)


def reorder_the_list(optimizer):
    optimizer.param_groups[0]["params"] = h.held(optimizer)[::-1]


def replace_a_parameter(optimizer):
    params = optimizer.param_groups[0]["params"]
    new = torch.nn.Parameter(params[1].detach() + 1)
    optimizer.state[new], params[1] = optimizer.state.pop(params[1]), new


def add_a_group(optimizer):
    params = h.parameters([(3,)], h.held(optimizer)[0].dtype)
    optimizer.add_param_group({"params": params, "lr": 0.3})
    optimizer.add_param_group({"params": []})


def edit_hyperparameters(optimizer):
    optimizer.param_groups[0].update(lr=0.02, weight_decay=0.3, maximize=True, momentum=0.4)


def reload(optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


SURGERY = [
    *(swap_data, reuse_the_address_for_another_size, transpose_in_place, go_channels_last),
    *(replace_moments, replace_the_state_dict, zero_one_state, delete_one_state),
    *(write_a_step_count, reorder_the_list, replace_a_parameter, add_a_group),
    *(edit_hyperparameters, reload),
]


@pytest.mark.parametrize("change", SURGERY)
@pytest.mark.parametrize("name", ["Momentum", "AdamW"])
def test_changes_between_steps_are_seen(walker, name, change):
    both = h.pair(name, SHAPES)
    h.train(*both)
    for optimizer in both:
        change(optimizer)
    h.train(*both, steps=range(3, 5))
    h.assert_follows(*both)


@pytest.fixture
def plans(monkeypatch):
    """Counts the plans that get made."""
    made, plain = [], StepPlan.__init__
    monkeypatch.setattr(
        StepPlan, "__init__", lambda *args, **k: (made.append(1), plain(*args, **k))[1]
    )
    return made


@pytest.mark.parametrize("name", h.EIGHT)
def test_missing_gradients_mean_no_decay_no_count_and_no_state(backend, plans, name):
    both = h.pair(name, SHAPES, weight_decay=0.1)
    for seed in range(5):
        h.give_gradients(seed, *both)
        for optimizer in both:
            h.held(optimizer)[seed % 3].grad = None
            optimizer.step()
        h.assert_follows(*both)
    assert len(plans) == 2  # one more when the first parameter's gradient first comes


def test_a_schedule_and_moving_gradients_need_no_new_plan_or_program(walker, plans):
    both, kept, traced = h.pair("AdamW", SHAPES), [], set()
    schedules = [lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8) for optimizer in both]
    for seed in range(6):
        h.train(*both, steps=[seed])
        traced.add(pipeline.passes.cache_info().misses)
        kept += [param.grad for param in h.held(both[0])]
        for schedule in schedules:
            schedule.step()
    h.assert_follows(*both)
    assert len(plans) == len(traced) == 1


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_weights_that_move_on_every_step_need_no_new_plan(backend, plans, name):
    both, old = h.pair(name, [*SHAPES, (2, 1050), (0,)], extras={"max_grad_norm": 1e9}), []
    for seed in range(4):
        h.train(*both, steps=[seed])
        old += [(param.data, param.data.clone()) for param in h.held(both[0])]
        for param in (p for optimizer in both for p in h.held(optimizer)):
            padded = torch.cat([param.new_zeros(seed), param.data.flatten() * 0.9])
            param.data = padded[seed:].view_as(param)  # in every alignment
    h.assert_follows(*both)
    h.assert_identical(*zip(*old, strict=True))
    assert len(plans) == 1


def test_weights_that_move_onto_each_other_are_stepped_in_turn(walker, plans):
    both = h.pair("AdamW", [(6,), (6,)])
    h.train(*both)
    for first, second in map(h.held, both):
        base = torch.cat([first.data, second.data])
        first.data, second.data = base[:6], base[3:9]
    h.train(*both)
    h.assert_follows(*both)
    assert len(plans) == 2


def test_momentum_switched_on_later_starts_from_the_gradient(walker):
    both = h.pair("SGD", SHAPES, dampening=0.5)
    h.train(*both)
    assert not both[0].state
    for optimizer in both:
        optimizer.param_groups[0]["momentum"] = 0.9
    h.train(*both)
    h.assert_follows(*both)


def test_no_gradient_moment_or_old_weight_is_kept_alive(walker):
    optimizer = h.ours("AdamW", h.parameters(SHAPES), max_grad_norm=1.0, max_weight_norm=1.0)
    h.train(optimizer)
    param = h.held(optimizer)[0]
    tensors = param, param.grad, optimizer.state[param]["exp_avg"]
    references = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    param.grad, param.data = None, param.data.clone()
    del tensors, optimizer.state[param]["exp_avg"]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_share_memory_are_stepped_in_turn(walker):
    def build(cls, dtype):
        (base,) = h.parameters([(9,)], dtype)
        views = [torch.nn.Parameter(base.data[start : start + 6]) for start in (0, 3)]
        return cls("AdamW", [*views, views[1]], foreach=False)

    both = build(h.ours, torch.float32), build(h.theirs, torch.float64)
    h.train(*both)
    h.assert_follows(*both)


def test_gradients_are_left_as_they_were(backend):
    optimizer = h.ours("NAG", h.parameters(), max_grad_norm=0.1, maximize=True, weight_decay=0.1)
    h.give_gradients(0, optimizer)
    before = [param.grad.clone() for param in h.held(optimizer)]
    optimizer.step(), optimizer.step()
    h.assert_identical([param.grad for param in h.held(optimizer)], before)


def test_autograd_catches_a_step_between_forward_and_backward(walker):
    optimizer = h.ours("Adam", h.parameters(SHAPES))
    h.train(optimizer)
    loss = h.held(optimizer)[0].square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_new_thread_and_inference_mode_can_step(walker):
    both = h.pair("AdamW", SHAPES, extras={"max_grad_norm": 1e9})
    with torch.inference_mode():
        h.give_gradients(0, both[0])
        both[0].step()
    h.train(both[1], steps=[0])
    thread = threading.Thread(target=h.train, args=both)
    thread.start(), thread.join()
    h.assert_follows(*both)
    assert both[0].state[h.held(both[0])[0]]["step"] == 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies_keep_every_option_and_go_their_own_way(walker, clone):
    options = {"max_grad_norm": 0.5, "ema_decay": 0.5, "fused": True, "state_dtype": torch.int8}
    original = h.ours("RMSprop", h.parameters(h.CODED_SHAPES, torch.bfloat16), **options)
    h.train(original)
    twin, before = clone(original), h.snapshot(original)
    h.train(twin)
    h.assert_identical(h.snapshot(original), before)
    h.train(original)
    h.assert_identical(h.snapshot(twin), h.snapshot(original))
    assert twin._step_supports_amp_scaling and twin.grad_norm == original.grad_norm


class Subclass(fusedopt.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("cls", [fusedopt.AdamW, Subclass])
def test_hooks_fire_once_around_the_closure_and_the_profiler_sees_the_step(cls):
    optimizer, events = cls(h.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    with register_optimizer_step_post_hook(lambda *_: events.append("after")):
        assert optimizer.step(lambda: events.append(torch.is_grad_enabled()) or "loss") == "loss"
    assert events == ["before", True, "after"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        cls(h.parameters()).step()
    assert [e.count for e in trace.key_averages() if e.key.startswith("Optimizer.step#")] == [1]


def test_a_compiled_function_can_step():
    both = h.pair("AdamW", SHAPES)
    step = torch.compile(lambda: both[0].step(), backend="eager")
    for seed in range(3):
        h.give_gradients(seed, *both)
        step(), both[1].step()
    h.assert_follows(*both)


@pytest.mark.parametrize("name", h.EIGHT)
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_skips_overflows_and_unscales(backend, name, fused):
    optimizer, reference = h.pair(name, SHAPES, extras={"fused": fused})
    scaler = torch.amp.GradScaler(h.DEVICE.type, init_scale=1024.0)
    for seed, overflows in enumerate([True, False, True, False]):
        h.give_gradients(seed, optimizer, reference)
        for param in h.held(optimizer):
            param.grad = scaler.scale(param.grad)
        if overflows:
            h.held(optimizer)[-1].grad[0] = torch.inf
        else:
            reference.step()
        scaler.step(optimizer), scaler.update()
        if seed == 0 and name in ("Momentum", "NAG"):
            assert optimizer.state_dict()["state"] == {}
    h.assert_follows(optimizer, reference)
    h.assert_identical(h.held(optimizer)[0].grad.double(), h.held(reference)[0].grad)


def test_fused_scaling_after_unscale_has_no_scale_but_still_skips(walker):
    optimizer = h.ours("Adam", h.parameters(SHAPES), fused=True)
    h.train(optimizer)
    before = h.snapshot(optimizer)
    optimizer.grad_scale, optimizer.found_inf = None, torch.tensor([2.0], device=h.DEVICE)
    optimizer.step()
    h.assert_identical(h.snapshot(optimizer), before)


def test_explain_counts_bytes_and_changes_nothing(kernels):
    params = h.parameters([(10, 10), (4, 6)])
    params[1].data = params[1].data[:, ::2]
    optimizer = fusedopt.AdamW(params, max_grad_norm=1.0)
    dense, strided = optimizer.explain()
    assert (dense.backend, dense.bytes_per_step, dense.state_bytes) == (kernels, 3200, 800)
    assert strided.backend == "torch" and "gaps" in str(optimizer.explain())
    assert not optimizer.state


def test_many_groups_can_be_added_at_once(walker):
    both = h.pair("Adam", SHAPES)
    h.train(*both, steps=[0])
    for optimizer in both:
        for param in h.parameters([(2,)] * 80, h.held(optimizer)[0].dtype):
            optimizer.add_param_group({"params": [param]})
    h.train(*both, steps=[1])
    h.assert_follows(*both)


def test_a_gradient_that_becomes_conjugate_is_seen(walker):
    weight = torch.zeros(2, dtype=torch.complex64, device=h.DEVICE)
    weight.grad, optimizer = torch.full_like(weight, 1j), fusedopt.SGD([weight], lr=1.0)
    optimizer.step()
    weight.grad = weight.grad.conj()
    optimizer.step()
    assert weight.tolist() == [0, 0]


@pytest.mark.parametrize("moved", [False, True])
def test_a_weight_that_becomes_conjugate_is_seen(walker, moved):
    weight = torch.zeros(2, dtype=torch.complex64, device=h.DEVICE)
    weight.grad, optimizer = torch.full_like(weight, 1j), fusedopt.SGD([weight], lr=1.0)
    optimizer.step()
    weight.data = (weight.clone() if moved else weight).conj()
    with pytest.raises(RuntimeError, match="conjugate"):
        optimizer.step()
    assert weight.tolist() == [1j, 1j]


def test_a_scaler_can_step_an_optimizer_that_got_no_gradient(walker):
    optimizer = h.ours("Adam", h.parameters(SHAPES), fused=True, max_grad_norm=1.0)
    scaler = torch.amp.GradScaler(h.DEVICE.type)
    scaler.scale(torch.ones((), device=h.DEVICE))
    h.train(optimizer, steps=[0])
    before = h.snapshot(optimizer)
    optimizer.zero_grad()
    scaler.step(optimizer)
    h.assert_identical(h.snapshot(optimizer), before)


def test_a_lazy_layer_can_join_late(walker):
    layer = torch.nn.LazyLinear(3, device=h.DEVICE)
    (weight,) = h.parameters([(2,)])
    optimizer = fusedopt.Adam([*layer.parameters(), weight], max_grad_norm=1.0)
    for loss in (weight.sum, weight.sum, lambda: layer(weight).sum()):
        assert optimizer.explain()
        loss().backward()
        optimizer.step()
    assert [optimizer.state[param]["step"] for param in h.held(optimizer)] == [1, 1, 3]


@pytest.mark.parametrize("name", ["Adagrad", "AdamW"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=str)
def test_frozen_quantized_weights_are_left_alone(name, dtype):
    codes = torch.nn.Parameter(torch.ones(3, device=h.DEVICE).to(dtype), requires_grad=False)
    (weight,) = h.parameters([(2,)])
    weight.grad, optimizer = torch.ones_like(weight), h.ours(name, [codes, weight], ema_decay=0.5)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    with optimizer.ema_weights():
        pass
    assert codes._version == 0  # never restored, so it needed no copy
    assert optimizer.state[weight]["step"] == 2
