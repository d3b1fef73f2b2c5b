"""The CUDA graph example, and that a fused step asks nothing of the host that a capture forbids."""

import contextlib
from unittest import mock

import pytest
import torch

from examples import cuda_graph
from tests.fusion import compare
from tests.fusion.models import FAMILIES


def test_capture_warms_up_and_then_only_replays():
    step = mock.Mock()
    with contextlib.ExitStack() as stack:
        names = "Stream", "current_stream", "stream", "CUDAGraph", "graph"
        fakes = {
            n: stack.enter_context(mock.patch.object(torch.cuda, n, autospec=n == "graph" or None))
            for n in names
        }
        replay = cuda_graph.captured(step)
    assert replay() is replay() is step.return_value
    assert step.call_count == cuda_graph.WARM_UP + 1
    assert fakes["CUDAGraph"].return_value.replay.call_count == 2


@pytest.mark.parametrize("name", ["timm_resnet", "gpt2", "bert", "llama"])
def test_fusion_reads_no_more_values_back_than_the_model_did(name, device, kernels):
    def reads(model):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
            output = compare.call(model, inputs)
            (output.sum() if torch.is_tensor(output) else output.loss).backward()
        waits = "aten::_local_scalar_dense", "aten::nonzero"
        return sum(event.count for event in trace.key_averages() if event.key in waits)

    model, inputs = (
        FAMILIES[name].build(0.1).to(device),
        compare.moved(FAMILIES[name].inputs(), device),
    )
    assert reads(compare.fused_copy(model, linear_loss=True)) <= reads(model)


@pytest.mark.gpu
def test_replays_follow_the_eager_loss_curve():
    eager, graphed = (cuda_graph.train(60, "cuda", in_graph) for in_graph in (False, True))
    assert len(set(graphed)) > 50 and graphed[-1] < graphed[0] / 4
    assert graphed[-1] == pytest.approx(eager[-1], rel=0.5)  # the graph had three steps more
