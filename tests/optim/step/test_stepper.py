"""A step stays right and cheap under late gradients, edits, threads and Ctrl-C."""

import itertools
import sys
import threading
import weakref

import pytest
import torch

import fusedopt
from fusedopt.optim.step import batching, plan, stepper
from tests.optim import harness as h
from tests.optim.features.test_averaging import LOOSE


@pytest.fixture
def planned_rows(monkeypatch):
    """The size of each plan that gets made."""
    sizes, plain = [], plan.StepPlan.__init__

    def counted(self, *args, **kwargs):
        plain(self, *args, **kwargs)
        sizes.append(len(self.ordinals))

    monkeypatch.setattr(plan.StepPlan, "__init__", counted)
    return sizes


@pytest.mark.parametrize("habit", ["gradients go", "gradients stay", "weights thaw"])
def test_first_gradients_do_not_plan_everything_again(planned_rows, habit):
    params = [torch.zeros(2, requires_grad=habit != "weights thaw") for _ in range(150)]
    optimizer = fusedopt.Adam(params)
    for param in params:
        param.requires_grad_().grad = torch.ones(2)
        optimizer.step()
        optimizer.zero_grad(set_to_none=habit != "gradients stay")
    assert sum(planned_rows) < 150 * (15 if habit == "gradients stay" else 2)  # against 150 * 75
    counts = [optimizer.state[param]["step"] for param in params]
    assert counts == (list(range(150, 0, -1)) if habit == "gradients stay" else [1] * 150)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.bfloat16, {}), (torch.float32, LOOSE | {"max_grad_norm": 1.0, "ema_decay": 0.5})],
    ids=["noise", "clipped and averaged"],
)
def test_latecomers_are_stepped_as_under_one_plan(walker, planned_rows, dtype, options):
    def build():
        params = h.parameters([(3,)] * 30, dtype)
        return h.ours(
            "AdamW", [{"params": params[:2], "lr": 0.01}, {"params": params[2:]}], **options
        )

    late, fresh = build(), build()
    for seed, absent in enumerate([(1, 7, 29), (1, 29), (7,), (0, 1), (), (), ()]):
        h.give_gradients(seed, late, fresh)
        for optimizer, index in itertools.product((late, fresh), absent):
            h.held(optimizer)[index].grad = None
        fresh._stepper = stepper.Stepper()
        late.step(), fresh.step()
    h.assert_follows(late, fresh, roundings=4 if options else 0)
    assert 1 in planned_rows and len(late._stepper.plan.ordinals) == 30


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("max_weight_norm", 1.0, -1.0),
        ("ema_decay", 0.5, 1.5),
        ("l1_decay", 0.1, float("nan")),
        ("rounding", "nearest", "up"),
        ("max_grad_norm", None, 1.0),
    ],
)
def test_an_edit_to_a_group_is_checked(walker, name, good, bad):
    optimizer = h.ours("AdamW", h.parameters(), **{name: good})
    h.train(optimizer, steps=[0])
    optimizer.param_groups[0][name], before = bad, h.snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(ValueError, match=name):
            optimizer.step()
    h.assert_identical(h.snapshot(optimizer), before)
    optimizer.param_groups[0][name] = good
    optimizer.step()


def test_an_option_in_a_tensor_is_checked_when_it_is_overwritten():
    optimizer = h.ours("AdamW", h.parameters(), ema_decay=(decay := torch.tensor(0.5)))
    h.train(optimizer, steps=[0])
    decay.fill_(2)
    with pytest.raises(ValueError, match="ema_decay"):
        optimizer.step()


def test_a_step_holds_what_another_thread_may_free(backend, monkeypatch):
    (weight,) = params = h.parameters([(5,)])
    optimizer, update = h.ours("AdamW", params), plan.StepPlan.update
    h.train(optimizer, steps=[0])
    state = optimizer.state[weight]
    memory = [weakref.ref(t.untyped_storage()) for t in (weight.grad, state["exp_avg"])]

    def freed_midway(self):
        weight.grad = None
        if backend == "cpp":  # whose loops run without the GIL
            state["exp_avg"] = torch.zeros_like(weight)
        assert all(reference() is not None for reference in memory)
        update(self)

    monkeypatch.setattr(plan.StepPlan, "update", freed_midway)
    optimizer.step(), state.clear()
    assert [reference() for reference in memory] == [None, None]


class Tagged(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("cls", [torch.nn.Parameter, Tagged])
def test_zero_grad_unlinks_a_gradient_before_it_frees_it(walker, cls):
    weight, idle = (cls(torch.zeros(3, device=h.DEVICE)) for _ in range(2))
    weight.grad, seen = torch.ones_like(weight), []
    optimizer = fusedopt.SGD([{"params": idle}, {"params": weight}])
    optimizer.step()
    weakref.finalize(weight.grad.untyped_storage(), lambda: seen.append(weight.grad))
    optimizer.zero_grad()
    assert seen == [None] and idle.grad is None


def test_threads_take_their_steps_in_turn():
    weight = torch.zeros(50_000, device=h.DEVICE)
    weight.grad, optimizer = torch.ones_like(weight), fusedopt.SGD([weight], lr=1.0, fused=True)
    threads = [
        threading.Thread(target=lambda: [optimizer.step() for _ in range(30)]) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (weight == -90).all()


def interrupted(call, files, line):
    """Raise KeyboardInterrupt at the so-manieth line that runs in these files. True if it came."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and frame.f_code.co_name != "step" and next(lines) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename in files else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def test_ctrl_c_anywhere_in_planning_keeps_the_state():
    for line in itertools.count():
        weight = torch.zeros(2)
        weight.grad, optimizer = torch.ones(2), fusedopt.Adam([weight], betas=(0.5, 0.5))
        optimizer.step()
        optimizer.state[weight]["step"] = 1  # so the next step replaces this state
        if not interrupted(optimizer.step, {batching.__file__}, line):
            break
        optimizer.step()
        assert optimizer.state[weight]["exp_avg"].tolist() == [0.75] * 2
    assert line > 30
