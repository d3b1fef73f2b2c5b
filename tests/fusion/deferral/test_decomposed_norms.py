"""A norm is found however it is written, and a formula that only resembles one is left."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion import compare
from tests.fusion.blocks import chains, formula

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("references")]
CASES = {}


def finds(label):
    def register(forward):
        CASES[forward.__name__] = forward, label
        return forward

    return register


@finds("layer_norm")
def functional(self, x):
    return F.layer_norm(x, self.weight.shape, self.weight, None, self.eps)


@finds("layer_norm")
def functional_in_fp32_without_a_weight(self, x):
    return F.layer_norm(x.to(dtype=torch.float32), (6,), None, None, eps=self.eps).to(x.dtype)


@finds("rms_norm")
def functional_with_an_offset_weight(self, x):
    return F.rms_norm(x, (x.size(-1),), 1 + self.weight, self.eps)


@finds("layer_norm")
def between_permutations(self, x):
    return F.layer_norm(x.permute(0, 2, 1), (6,), self.weight, eps=self.eps).permute(0, 2, 1)


@finds("rms_norm")
def cast_before_the_weight(self, x):
    dtype, x = x.dtype, x.to(torch.float32)
    return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)).to(dtype)


@finds("rms_norm")
def only_the_statistic_in_fp32(self, x):
    x = x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + self.eps)
    if self.weight.dtype in [torch.float16, torch.bfloat16]:
        x = x.to(self.weight.dtype)
    return self.weight * x


@finds("rms_norm")
def by_a_sum_and_a_power(self, x):
    return x * ((x * x).sum(dim=2, keepdim=True) / 6 + self.eps) ** -0.5 * (1.0 + self.weight)


@finds("rms_norm")
def by_a_length_with_eps_outside(self, x):
    return self.weight * x / (x.norm(2, dim=-1, keepdim=True) * 6**-0.5 + self.eps)


@finds("rms_norm")
def by_a_clamped_length(self, x):
    length = torch.linalg.norm(x, dim=-1, keepdim=True) * 0.2
    return x / length.clamp(min=self.eps) * self.weight


@finds("rms_norm")
def by_normalize_over_channels(self, x):
    return F.normalize(x, dim=1) * self.weight[:, None]


@finds("layer_norm")
def centered_twice(self, x):
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).pow(2).mean(-1, keepdim=True)
    return self.weight * ((x - mean) * torch.rsqrt(variance + self.eps))


@finds("layer_norm")
def channels_first(self, x):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).square().mean(1, keepdim=True) + self.eps)
    return self.weight[:, None] * x


@finds("layer_norm")
def by_an_unbiased_deviation(self, x):
    return self.weight * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + self.eps)


@finds("layer_norm")
def by_a_variance(self, x):
    variance = torch.var(x, dim=1, unbiased=False, keepdim=True)
    return (x - torch.mean(x, dim=1, keepdim=True)) * (variance + self.eps).rsqrt()


@finds("layer_norm")
def by_two_means(self, x):
    mean = x.mean(dim=1, keepdim=True)
    variance = ((x * x).mean(dim=1, keepdim=True) - mean * mean).clamp(0)
    return (x - mean) * torch.rsqrt(variance + self.eps)


@finds("silu + mul + rms_norm")
def gated(self, x):
    x = x * F.silu(x.flip(0))
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)


@finds(None)
def centered_over_another_dimension(self, x):
    return (x - x.mean(1, keepdim=True)) / (x.var(-1, keepdim=True) + self.eps).sqrt()


@finds(None)
def not_centered(self, x):
    return x / (x.std(-1, keepdim=True) + self.eps)


@finds(None)
def statistic_of_another_value(self, x):
    return x * torch.rsqrt(x.tanh().pow(2).mean(-1, keepdim=True) + self.eps)


@finds(None)
def fourth_power(self, x):
    return x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + self.eps)


@finds(None)
def without_a_root(self, x):
    return x / (x.pow(2).mean(-1, keepdim=True) + self.eps)


@finds(None)
def with_eps_inside_and_outside(self, x):
    return x / ((x.pow(2).mean(-1, keepdim=True) + self.eps).sqrt() + self.eps)


@finds(None)
def returns_its_statistic(self, x):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return x * scale, scale


@pytest.mark.parametrize("name", CASES)
def test_a_norm_is_found_by_what_it_computes(name, planned):
    forward, label = CASES[name]
    norm = formula(forward, weight=nn.Parameter(torch.randn(6)), eps=0.5)
    # The input then needs a gradient, and the model records even if its formula is no norm.
    model = nn.Sequential(nn.PReLU(), nn.Dropout(0), norm)
    twin = compare.fused_copy(model)
    compare.assert_same_step(model, twin, (torch.randn(3, 6, 6) + 0.5,))
    norms = [each for each in planned if "norm" in each]
    assert norms == ([label] if label else [])
    if name != "centered_over_another_dimension":  # a preview knows no dimensions
        assert [each for each in chains(twin[2]) if "norm" in each] == norms


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1]])
def test_a_norm_of_16_bits_has_the_type_that_its_code_gives(name):
    for dtype in (torch.float32, torch.bfloat16)["functional" in name or "permut" in name :]:
        model = formula(CASES[name][0], weight=nn.Parameter(torch.randn(6, dtype=dtype)), eps=0.5)
        x = torch.randn(3, 6, 6).bfloat16()
        torch.testing.assert_close(
            compare.fused_copy(model)(x), model(x), rtol=0.05, atol=0.05, check_stride=True
        )
