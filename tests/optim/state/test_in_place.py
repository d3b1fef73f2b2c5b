"""CUDA graphs and `load_state_dict`, in either order."""

import copy

import pytest
import torch

from tests.optim import harness as h
from tests.optim.state.test_checkpoint import MODES, through_a_file

pytestmark = pytest.mark.gpu
RUNS = {
    "AdamW": ("AdamW", {}),
    "Momentum": ("Momentum", {}),
    "narrow and clipped": ("AdamW", MODES["master, int8, ema"] | {"max_grad_norm": 9.0}),
    "capturable": ("Adagrad", {"capturable": True}),
}
each_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


def built(run):
    name, options = run
    lr = torch.tensor(0.05, device=h.DEVICE)
    return h.ours(name, h.parameters(h.CODED_SHAPES, torch.bfloat16), lr=lr, **options)


def captured(optimizer):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return graph


def copy_weights_and_gradients(source, target):
    for theirs, ours in zip(h.held(source), h.held(target), strict=True):
        ours.data.copy_(theirs)
        ours.grad.copy_(theirs.grad)


@each_run
def test_a_new_optimizer_can_be_captured_straight_after_loading(run):
    eager, graphed = built(run), built(run)
    h.give_gradients(0, graphed)
    h.train(eager)
    copy_weights_and_gradients(eager, graphed)
    graphed.load_state_dict(through_a_file(eager.state_dict()))
    graph = captured(graphed)
    for _ in range(2):
        graph.replay(), eager.step()
    h.assert_identical(h.snapshot(graphed), h.snapshot(eager))


@each_run
@pytest.mark.parametrize("steps", [0, 3], ids=["from before any step", "from mid-run"])
def test_an_earlier_graph_goes_on_from_a_checkpoint(run, steps):
    eager, graphed = built(run), built(run)
    h.train(graphed, steps=[7])
    graph = captured(graphed)
    graph.replay()
    h.train(eager, steps=range(steps))
    h.give_gradients(9, eager)
    eager.param_groups[0]["lr"].fill_(0.02)
    graphed.load_state_dict(through_a_file(eager.state_dict()))
    copy_weights_and_gradients(eager, graphed)
    for step in (graph.replay, graphed.step, graph.replay):
        step(), eager.step()
        for optimizer in (eager, graphed):
            optimizer.param_groups[0]["lr"].mul_(0.5)
    h.assert_identical(h.snapshot(graphed), h.snapshot(eager))


@each_run
def test_loading_changes_no_state_dict_that_the_user_holds(run):
    def tensors(saved):
        return {"state": saved["state"], "lr": saved["param_groups"][0]["lr"]}

    optimizer, other = built(run), built(run)
    h.train(optimizer, steps=[0]), h.train(other)
    other.param_groups[0]["lr"].fill_(0.02)
    both = optimizer.state_dict(), other.state_dict()
    before, graph = copy.deepcopy(both), captured(optimizer)
    for saved in reversed(both):
        optimizer.load_state_dict(saved)
        h.assert_identical(tensors(optimizer.state_dict()), tensors(saved))
        graph.replay()
    h.assert_identical([*map(tensors, both)], [*map(tensors, before)])
