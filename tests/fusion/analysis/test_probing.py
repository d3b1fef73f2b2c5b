"""Decomposed activations and RMS norms that are known by what they compute on probe values."""

import copy
import enum
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.analysis import layers
from tests.fusion import compare
from tests.fusion.blocks import SCALE, chains, formula, inputs, rms

pytestmark = pytest.mark.usefixtures("references")


def recognized(module):
    """The label of the layer that it is, if any. The module is fused as well."""
    layer = layers.recognize(module)
    chains(module)
    return [layer.label] if layer else []


def tanh_gelu(self, x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + self.cubic * x**3)))


def swish(self, x):
    return x * torch.sigmoid(x)


Size = enum.IntEnum("Size", {"HUGE": 2**60})


def swish_with_a_slope(self, x):
    return x * torch.sigmoid(x) + x / self.base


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
        (tanh_gelu, {"cubic": np.float64(0.044715)}, ["gelu_tanh"]),
        (tanh_gelu, {"cubic": np.float32(0.044715)}, []),
        (swish_with_a_slope, {"base": math.inf}, ["silu"]),
        (swish_with_a_slope, {"base": Size.HUGE}, ["silu"]),
        (swish, {}, ["silu"]),
        (swish_in_place, {}, []),
        (clipped_gelu, {}, []),
        (swish_of_a_global, {}, []),
        (swish_in_training, {}, []),
        (noise, {}, []),
        (rms, {"tiny": 1e-6}, ["rms_norm"]),
        (rms, {"tiny": np.float64(1e-6)}, ["rms_norm"]),
        (rms_with_eps_outside, {"tiny": 1e-6}, []),
        (rms_with_a_second_eps, {"tiny": 1e-6}, []),
        (rms_of_a_fixed_dimension, {"tiny": 1e-6}, []),
    ],
)
def test_a_formula_is_known_by_what_it_computes(function, attributes, wanted):
    gain = {"gain": nn.Parameter(torch.randn(6))} if "tiny" in attributes else {}
    model = formula(function, **attributes, **gain)
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    assert recognized(twin) == wanted and torch.equal(state, torch.get_rng_state())
    compare.assert_same_step(model, twin, inputs()[:1])
    for name in attributes:
        for each in (model, twin):
            setattr(each, name, 0.5)
    compare.assert_same_step(model, twin, inputs()[:1])


def test_a_constant_that_becomes_a_parameter_is_trained():
    model = compare.fused_copy(formula(tanh_gelu, cubic=0.044715))
    model.cubic = nn.Parameter(torch.tensor(model.cubic, dtype=torch.float64))
    assert model(torch.randn(4)).requires_grad


def test_an_epsilon_that_becomes_a_parameter_is_trained():
    model = formula(rms, tiny=1e-6, gain=nn.Parameter(torch.ones(6)))
    twin = compare.fused_copy(model)
    model.tiny, twin.tiny = (nn.Parameter(torch.tensor(0.5)) for _ in range(2))
    compare.assert_same_step(model, twin, inputs()[:1])


def swish_with_a_keyword(self, x, *, beta=1.0):
    return x * torch.sigmoid(beta * x)


def swish_with_any_keyword(self, x, **options):
    return x * torch.sigmoid(options.get("beta", 1.0) * x)


def swish_that_ignores_keywords(self, x, **options):
    return x * torch.sigmoid(x)


def rms_with_a_keyword(self, x, *, beta=1.0):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain * beta


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (swish_with_a_keyword, []),
        (swish_with_any_keyword, []),
        (swish_that_ignores_keywords, ["silu"]),
        (rms_with_a_keyword, []),
    ],
)
def test_keyword_arguments_take_effect(function, wanted):
    model = formula(function, tiny=1e-6, gain=nn.Parameter(torch.randn(6)))
    twin = copy.deepcopy(model)
    assert recognized(twin) == wanted
    compare.assert_same_step(model, twin, {"x": inputs()[0], "beta": 5.0})


def test_a_formula_of_numpys_numbers_compiles_whole():
    model, x = formula(tanh_gelu, cubic=np.float64(0.044715)), inputs()[0]
    twin = compare.fused_copy(model)
    twin.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(twin(x), model(x))


@pytest.mark.gpu
def test_a_decomposed_gelu_keeps_the_fp32_result_of_gpu_autocast(device):
    model = compare.fused_copy(formula(tanh_gelu, cubic=0.044715))
    with torch.autocast("cuda"):
        assert model(torch.randn(4, device=device).half()).dtype == torch.float32


def test_a_model_on_the_meta_device_can_be_fused():
    with torch.device("meta"):
        model = nn.Sequential(formula(rms, tiny=1e-6, gain=nn.Parameter(torch.ones(6))), nn.SiLU())
        assert chains(model) == ["rms_norm + silu"]
