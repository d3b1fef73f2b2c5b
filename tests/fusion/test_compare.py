"""The comparison that the other tests rest on fails for planted faults."""

import copy
import functools

import pytest
import torch

from tests.fusion import compare
from tests.fusion.models import FAMILIES


@functools.cache
def steps(name, autocast):
    """torch's step and the exact one. A ResNet's gradients have errors of 20% under bf16."""
    torch.manual_seed(0)
    model, inputs = compare.shaken(FAMILIES[name].build(0.0)), FAMILIES[name].inputs()
    exact = compare.step(copy.deepcopy(model).double(), compare.moved(inputs, dtype=torch.float64))
    return compare.step(model, inputs, autocast), exact


def scaled(factor):
    return lambda tensor: tensor * factor


def largest_is(value):
    return lambda tensor: tensor.masked_fill(tensor == tensor.max(), value)


@pytest.mark.parametrize(
    ("family", "autocast", "name", "fault"),
    [
        ("torchvision_resnet", torch.bfloat16, "output 0", scaled(1.05)),
        ("torchvision_resnet", torch.bfloat16, "fc.weight.grad", scaled(1.05)),
        ("torchvision_resnet", torch.bfloat16, "conv1.weight.grad", scaled(0.5)),
        ("torchvision_resnet", torch.bfloat16, "bn1.running_var", scaled(1.01)),
        ("torchvision_resnet", torch.bfloat16, "bn1.num_batches_tracked", scaled(2)),
        ("torchvision_resnet", None, "bn1.weight.grad", scaled(1 + 1e-4)),
        ("encoder_layer", torch.bfloat16, "output 0", scaled(1.01)),
        ("encoder_layer", torch.bfloat16, "norm1.weight.grad", scaled(1.03)),
        ("encoder_layer", torch.bfloat16, "linear1.weight.grad", largest_is(0.0)),
        ("encoder_layer", None, "output 0", scaled(1 + 1e-5)),
        ("encoder_layer", None, "output 0", largest_is(float("nan"))),
    ],
)
def test_a_fault_in_one_tensor_fails(family, autocast, name, fault):
    baseline, exact = steps(family, autocast)
    compare.assert_steps_as_accurate(baseline, baseline, exact, autocast)
    with pytest.raises(AssertionError, match=name):
        compare.assert_steps_as_accurate(
            baseline | {name: fault(baseline[name])}, baseline, exact, autocast
        )


def test_a_wrong_output_of_a_fused_model_fails(references):
    family = FAMILIES["torchvision_resnet"]
    model = compare.shaken(family.build(0.0))
    twin = compare.fused_copy(model)
    twin.register_forward_hook(lambda module, args, y: y + y.detach() * 0.05)
    with pytest.raises(AssertionError, match="output 0"):
        compare.assert_as_accurate(model, family.inputs(), torch.bfloat16, twin)
