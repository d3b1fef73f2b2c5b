"""The channel norms under checkpointing, double backward, torch.compile and graph capture."""

from dataclasses import replace

import pytest
import torch

from tests.nn import oracle
from tests.nn.channel_norm.cases import Case
from tests.nn.guarantees import Guarantees, Layer, assert_near

F32 = torch.float32


def layer(case):
    """The case with its batch size free, and with only the inputs that are tensors."""
    present = [tensor is not None for tensor in case.inputs("cpu")]

    def inputs(rows, device):
        tensors = replace(case, shape=(rows, *case.shape[1:])).inputs(device)
        return [tensor for tensor in tensors if tensor is not None]

    def function(*tensors):
        given = list(tensors)
        return case.ours(*[given.pop(0) if is_present else None for is_present in present])

    return Layer(function, inputs, case.p > 0, case.training and present[-1])


class TestChannelNorms(Guarantees):
    layers = {  # noqa: RUF012
        "batch": layer(Case("batch", (1, 3, 4, 6), True, "silu", F32)),
        "frozen": layer(Case("batch", (1, 3, 7), False, "gelu", training=False)),
        "group": layer(Case(2, (1, 8, 3, 4), True, "silu", p=0.25)),
        "instance": layer(Case("instance", (1, 3, 7))),
    }


@pytest.mark.parametrize(
    ("activation", "last", "training"),
    [("leaky_relu", False, True), ("relu", True, True), ("relu", False, False)],
)
def test_a_gradient_penalty_goes_through_saved_signs(kernels, device, activation, last, training):
    case = Case("batch", (3, 8, 3, 3), last, activation, F32, p=0.25, training=training)
    inputs = case.inputs(device)
    noise = oracle.dropout_noise(inputs[0], case.p)

    def penalized(function, inputs):
        torch.manual_seed(1)
        leaves = oracle.needing_grad(inputs)
        slopes = torch.autograd.grad(function(*inputs).sin().sum(), leaves, create_graph=True)
        grads = torch.autograd.grad(sum(slope.square().sum() for slope in slopes), leaves)
        return [tensor.double() for tensor in (*grads, *inputs[4:])]

    exact = oracle.copies(inputs, torch.float64)
    wanted = penalized(lambda *inputs: case.theirs(*inputs, noise=noise), exact)
    assert_near(penalized(case.ours, inputs), wanted)
