"""A fused training step in a CUDA graph, captured as the example does it."""

import pytest
import torch

import fusedopt
from examples import cuda_graph
from tests.fusion import compare
from tests.fusion.models import FAMILIES

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["timm_resnet", "gpt2", "bert", "llama"])
def test_replays_train_a_model_as_eager_steps_do(name, device, kernels):
    """A capture also raises if anything in the step waits for the GPU."""

    def losses(in_graph):
        model = compare.fused_copy(original, linear_loss=True)
        optimizer = fusedopt.AdamW(model.parameters(), max_grad_norm=1.0)

        def step():
            optimizer.zero_grad()
            output = compare.call(model, inputs)
            loss = output.square().mean() if torch.is_tensor(output) else output.loss
            loss.backward()
            optimizer.step()
            return loss.detach()

        run = cuda_graph.captured(step) if in_graph else step
        return [run().item() for _ in range(2 if in_graph else 2 + cuda_graph.WARM_UP)]

    original = FAMILIES[name].build(0.0).to(device)
    inputs = compare.moved(FAMILIES[name].inputs(), device)
    eager, replayed = losses(False), losses(True)
    assert replayed == pytest.approx(eager[-2:], abs=abs(eager[-2] - eager[-1]) / 100)
