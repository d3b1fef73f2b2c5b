"""Activations and norms that are spelled as several ops."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion import compare
from tests.fusion.blocks import (
    SCALE,
    chains,
    inputs,
)

pytestmark = pytest.mark.usefixtures("references")


def formula(function, **attributes):
    module = type("Formula", (nn.Module,), {"forward": function})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def tanh_gelu(self, x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + self.cubic * x**3)))


def swish(self, x):
    return x * torch.sigmoid(x)


def swish_in_place(self, x):
    return x.mul_(torch.sigmoid(x))


def clipped_gelu(self, x):
    return F.gelu(x).clamp(max=1e4)


def swish_of_a_global(self, x):
    return x * torch.sigmoid(SCALE * x)


def swish_in_training(self, x):
    return x * torch.sigmoid(x) if self.training else x


def noise(self, x):
    return x + torch.randn_like(x)


def rms(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain


def rms_with_eps_outside(self, x):
    return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.tiny) * self.gain


def rms_with_a_second_eps(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny + 1e-6) * self.gain


def rms_of_a_fixed_dimension(self, x):
    return x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + self.tiny) * self.gain


@pytest.mark.parametrize(
    ("function", "attributes", "wanted"),
    [
        (tanh_gelu, {"cubic": 0.044715}, ["gelu_tanh"]),
        (tanh_gelu, {"cubic": 0.0447}, []),
        (swish, {}, ["silu"]),
        (swish_in_place, {}, []),
        (clipped_gelu, {}, []),
        (swish_of_a_global, {}, []),
        (swish_in_training, {}, []),
        (noise, {}, []),
        (rms, {"tiny": 1e-6}, ["rms_norm"]),
        (rms_with_eps_outside, {"tiny": 1e-6}, []),
        (rms_with_a_second_eps, {"tiny": 1e-6}, []),
        (rms_of_a_fixed_dimension, {"tiny": 1e-6}, []),
    ],
)
def test_a_formula_is_known_by_what_it_computes(function, attributes, wanted):
    gain = {"gain": nn.Parameter(torch.randn(6))} if "tiny" in attributes else {}
    model = formula(function, **attributes, **gain)
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    assert chains(twin) == wanted and torch.equal(state, torch.get_rng_state())
    compare.assert_same_step(model, twin, inputs()[:1])
    for name in attributes:
        for each in (model, twin):
            setattr(each, name, 0.5)
    compare.assert_same_step(model, twin, inputs()[:1])


def test_a_constant_that_becomes_a_parameter_is_trained():
    model = compare.fused_copy(formula(tanh_gelu, cubic=0.044715))
    model.cubic = nn.Parameter(torch.tensor(model.cubic, dtype=torch.float64))
    assert model(torch.randn(4)).requires_grad


def test_a_spelled_gelu_keeps_the_fp32_result_of_gpu_autocast():
    model = compare.fused_copy(formula(tanh_gelu, cubic=0.044715))
    with mock.patch("fusedopt.nn.references.autocasting", return_value=True):
        assert model(torch.randn(4).bfloat16()).dtype == torch.float32


def test_a_model_on_the_meta_device_can_be_fused():
    with torch.device("meta"):
        model = nn.Sequential(formula(rms, tiny=1e-6, gain=nn.Parameter(torch.ones(6))), nn.SiLU())
        assert chains(model) == ["rms_norm + silu"]
