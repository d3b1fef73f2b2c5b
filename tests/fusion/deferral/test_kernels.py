"""Runs on the kernels, whose backward keeps other tensors than torch's does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fusion import compare
from tests.fusion.blocks import formula, rms
from tests.fusion.deferral import bodies


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)
        self.gain = nn.Parameter(torch.ones(16))
        self.rms = formula(rms, tiny=1e-6, gain=nn.Parameter(torch.ones(16)))


def built(forward, device):
    model = compare.shaken(type("Model", (Parts,), {"forward": forward})())
    return model.to(device), tuple(torch.randn(2, 2, 5, 16, device=device))


def modulated(self, x, y):
    """LayerScale, a residual with two readers, and adaLN."""
    gate, shift = self.linear(y[:, :1]), y[:, 1:2]
    x = x + self.linear(x) * self.gain
    return self.linear(self.norm(x) * (1 + gate) + shift) + x


def test_a_modulated_block_is_as_accurate_as_torchs(device, kernels, planned):
    compare.assert_as_accurate(*built(modulated, device), torch.bfloat16)
    assert any("bias + mul + add + layer_norm" in label for label in planned)


def activation_of_a_sum(self, x, y):
    out = F.silu(self.linear(x) + y)
    return out, bodies.halved(y)


def norm_of_a_sum(self, x, y):
    y = y * self.gain
    y.mul_(y.softmax(-1).detach())
    return self.rms(y + self.gain).softmax(-1), bodies.halved(y)


def relu_of_an_argument(self, x, y):
    y = self.linear(y).clone()
    return F.relu(y).square(), bodies.halved(y)


@pytest.mark.parametrize("forward", [activation_of_a_sum, norm_of_a_sum, relu_of_an_argument])
def test_what_torch_lets_a_model_overwrite_is_not_kept_for_backward(forward, device, kernels):
    compare.assert_as_accurate(*built(forward, device))


def running_mean_in_a_parameter(self, x, y):
    out = F.silu(self.linear(x) + self.mean)
    self.mean.data.add_(1)
    return out


def test_a_frozen_parameter_may_change_before_backward(device, kernels):
    model, inputs = built(running_mean_in_a_parameter, device)
    model.mean = nn.Parameter(torch.zeros(16, device=device), requires_grad=False)
    compare.assert_as_accurate(model, inputs)


@pytest.mark.gpu
def test_a_number_divided_by_a_tensor_has_torchs_type_under_autocast(device):
    def forward(self, x):
        x = self.norm(x).bfloat16()
        return torch.div(2, x).dtype, (2 / x).dtype

    model, x = formula(forward, norm=nn.LayerNorm(16)).to(device), torch.ones(2, 16, device=device)
    with torch.autocast("cuda", torch.bfloat16):
        assert compare.fused_copy(model)(x) == model(x)


@pytest.mark.gpu
def test_enable_grad_inside_inference_mode_makes_no_graph(device, launcher):
    model, (x, y) = built(activation_of_a_sum, device)
    twin = compare.fused_copy(model)
    with torch.inference_mode(), torch.enable_grad():
        got, wanted = (each(x, y.clone())[0] for each in (twin, model))
    assert not got.requires_grad
    torch.testing.assert_close(got, wanted)


def llama_rms(self, x):
    h = x.to(torch.float32)
    return self.gain * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def in_one_run(self, x):
    x += self.linear(self.rms(x))
    return x


def across_runs(self, x):
    residual = x = x + self.linear(x)
    x = self.linear(self.rms(x).softmax(-1))
    return residual.add_(x)


def in_part(self, x):
    y = self.rms(x[:, 1:]).softmax(-1)
    x[:, 1:] += y
    return x


def in_a_helper(self, x):
    return self.rms(x), bodies.halved(x)


@pytest.mark.gpu
@pytest.mark.parametrize("forward", [in_one_run, across_runs, in_part, in_a_helper])
@pytest.mark.parametrize("way", ["plain", "hooked", "checkpointed"])
def test_a_norms_input_may_be_overwritten_where_torch_keeps_a_copy(forward, way, device, kernels):
    if (forward, way) == (in_a_helper, "hooked"):
        pytest.skip("the write is out of sight when the norm runs")
    rms = formula(llama_rms, gain=nn.Parameter(torch.ones(16)))
    model = compare.shaken(formula(forward, rms=rms, linear=nn.Linear(16, 16)))
    x, found = torch.randn(2, 5, 16, device=device, dtype=torch.bfloat16, requires_grad=True), []
    for each in (model.to(x), compare.fused_copy(model)):
        if way == "hooked":
            each.rms.register_forward_hook(lambda *_: None)

        def loss(x, each=each):
            result = each(x.clone())
            return (result[0] if type(result) is tuple else result).float().sin().sum()

        value = checkpoint(loss, x, use_reentrant=False) if way == "checkpointed" else loss(x)
        found.append(torch.autograd.grad(value, [x, each.rms.gain]))
    torch.testing.assert_close(*found, rtol=0.05, atol=0.15)
