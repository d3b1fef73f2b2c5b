"""A captured step replays as the eager step would run."""

import contextlib
import gc
import weakref

import pytest
import torch

import fusedopt
from tests.optim import harness as h

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu_backend")]


@contextlib.contextmanager
def capture():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        yield graph.replay


@pytest.mark.parametrize("name", h.EIGHT)
@pytest.mark.parametrize("moved", [False, True], ids=["warm plan", "plan made in the capture"])
def test_replays_and_eager_steps_can_alternate(name, moved):
    graphed, eager = (
        h.ours(name, h.parameters(dtype=torch.bfloat16), capturable=True) for _ in "ab"
    )
    h.train(graphed, eager, steps=[0])
    static = [param.grad for param in h.held(graphed)]
    if moved:
        for param in h.held(graphed):
            param.data = param.data.clone()
    with capture() as replay:
        graphed.step()
    for seed in range(1, 6):
        h.give_gradients(seed, graphed, eager)
        eager.step()
        if seed % 2:
            graphed.step()
        else:
            for target, param in zip(static, h.held(graphed), strict=True):
                target.copy_(param.grad)
            replay()
    h.assert_identical(h.snapshot(graphed), h.snapshot(eager))


def test_a_graph_keeps_the_weights_that_it_was_captured_with():
    (weight,) = h.parameters([(5,)])
    weight.grad, optimizer = torch.ones_like(weight), fusedopt.SGD([weight], lr=1.0)
    optimizer.step()
    with capture() as replay:
        optimizer.step()
    captured, weight.data = weight.data.zero_(), torch.zeros_like(weight)
    optimizer.step(), optimizer.step(), replay()
    assert captured.tolist() == [-1] * 5 and weight.tolist() == [-2] * 5


def test_a_graph_follows_a_schedule_and_clips():
    both = [
        h.ours("AdamW", h.parameters(), lr=torch.tensor(0.1, device=h.DEVICE), max_grad_norm=1.0)
        for _ in range(2)
    ]
    schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in both]
    h.train(*both, steps=[0])
    with capture() as replay:
        both[0].step()
    for _ in range(3):
        replay(), both[1].step()
        for schedule in schedules:
            schedule.step()
    h.assert_identical(*map(h.snapshot, both))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_a_graph_would_get_wrong_is_refused():
    optimizer = fusedopt.AdamW(h.parameters(), capturable=True)
    h.give_gradients(0, optimizer)
    with pytest.raises(RuntimeError, match="state anew"), capture():
        optimizer.step()
    assert not optimizer.state
    optimizer.step()
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(RuntimeError, match="freeze this scheduled learning rate"), capture():
        optimizer.step()


def test_a_graph_outlives_its_optimizer_and_its_tables_go_with_the_weights():
    (weight,) = h.parameters([(5,)])
    weight.grad, before = torch.ones_like(weight), weight.detach().clone()
    optimizer = fusedopt.SGD([weight], lr=1.0)
    optimizer.step()
    with capture() as replay:
        optimizer.step()
    plan = weakref.ref(optimizer._stepper.plan)
    del optimizer
    gc.collect()
    assert plan() is not None
    replay()
    h.assert_identical(weight.detach(), before - 1 - 1)
    del weight
    gc.collect()
    assert plan() is None


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_plan_from_a_refused_capture_is_not_used_again():
    """Only a replay of that capture would have filled its tables."""
    optimizer = fusedopt.AdamW(h.parameters(), capturable=True)
    h.train(optimizer, steps=[0])
    optimizer.max_grad_norm, optimizer.param_groups[0]["initial_lr"] = 1.0, 0.1
    optimizer.step()
    optimizer.max_grad_norm = None
    with pytest.raises(RuntimeError, match="freeze"), capture():
        optimizer.step()
    del optimizer.param_groups[0]["initial_lr"]
    with capture() as replay:
        optimizer.step()
    replay()
    assert [state["step"] for state in optimizer.state.values()] == [3] * len(h.SHAPES)


def test_a_plan_made_in_a_capture_lives_and_dies_with_its_graph():
    weight = torch.zeros(5, device=h.DEVICE)
    weight.grad = torch.ones_like(weight)
    optimizer = fusedopt.SGD([weight], lr=1.0, max_grad_norm=9.0)
    optimizer.step()
    optimizer.param_groups[0]["maximize"] = True  # this calls for a new plan
    with capture() as replay:
        optimizer.step()
        torch.full((64,), -1, device=h.DEVICE)  # over the tables, which are free by now
    pool = replay.__self__.pool()
    del optimizer
    weight.zero_(), replay(), replay()
    assert weight.tolist() == [2] * 5
    del replay
    torch.cuda.empty_cache()
    assert pool not in [segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()]
