"""A first step does not wait for the C++ module, and the second one does."""

from concurrent.futures import Future

import pytest
import torch

from fusedopt.engine.change_detection import Walk
from fusedopt.runtime import build, cold_start
from tests.optim import harness as h

OPTIONS = {"max_grad_norm": 1.0, "fused": True}


@pytest.fixture
def calls(monkeypatch):
    """The build never seems to end. Lists who has started it, and who has waited for it."""
    module, made = build.load("walk"), []
    monkeypatch.setattr(cold_start, "ended", set())
    monkeypatch.setattr(build, "started", lambda name: made.append("start") or Future())
    monkeypatch.setattr(build, "load", lambda name: made.append("wait") or module)
    return made


def warm_twin(monkeypatch, steps):
    with monkeypatch.context() as patch:
        patch.setattr(cold_start, "ended", {"walk"})
        twin = h.ours("AdamW", h.parameters(), **OPTIONS)
        h.train(twin, steps=steps)
    return h.snapshot(twin)


def test_only_the_second_step_waits_and_no_result_changes(calls, monkeypatch):
    optimizer = h.ours("AdamW", h.parameters(), **OPTIONS)
    assert calls == ["start"] * (h.DEVICE.type == "cuda")
    h.train(optimizer, steps=[0])
    assert set(calls) == {"start"}
    h.train(optimizer, steps=[1, 2])
    assert calls.count("wait") == 1 and type(optimizer._stepper.plan.walk) is not Walk
    h.assert_identical(h.snapshot(optimizer), warm_twin(monkeypatch, range(3)))


@pytest.mark.gpu
def test_a_graph_of_the_first_plan_outlasts_the_switch(calls, monkeypatch):
    optimizer = h.ours("AdamW", h.parameters(), **OPTIONS)
    h.train(optimizer, steps=[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    assert "wait" not in calls
    graph.replay(), optimizer.step(), graph.replay()
    assert "wait" in calls
    h.assert_identical(h.snapshot(optimizer), warm_twin(monkeypatch, [0] * 4))
