"""A fused model's tensors have the strides that torch gives them, which `view` depends on."""

import itertools

import pytest
import torch
from torch import nn

from tests.fusion import compare
from tests.fusion.blocks import block, formula, rms

ORDERS = list(itertools.permutations(range(4)))


def laid_out(order, device):
    """A tensor of one shape, whose dimensions lie in memory in this order."""
    return torch.empty_permuted((2, 3, 4, 16), order, device=device).normal_()


def swish(self, x):
    return x * torch.sigmoid(x)


def decomposed_norm(self, x, y):
    return self.decomposed(x), self.swish(x), self.silu(self.decomposed(y))


def sum_and_norm(self, x, y):
    total = x + y
    other = self.drop(x) + y
    normed = self.norm(other)
    return self.decomposed(total), total, normed, other


def gate_and_dropout(self, x, y):
    return self.silu(x) * y, y + self.drop(self.silu(x))


@pytest.mark.parametrize("forward", [decomposed_norm, sum_and_norm, gate_and_dropout])
def test_every_order_of_strides_is_kept(forward, device, kernels):
    model = block(forward)
    model.decomposed = formula(rms, tiny=1e-6, gain=nn.Parameter(torch.randn(16)))
    model.swish, model.norm, model.drop.p = formula(swish), nn.LayerNorm(16), 1e-9
    twin = compare.fused_copy(model.to(device))
    dense = laid_out(ORDERS[0], device)
    expanded, gapped = dense[:, :1].expand_as(dense), dense.repeat(1, 1, 1, 2)[..., :16]
    for x in (*(laid_out(order, device) for order in ORDERS), expanded, gapped):
        for given in ((x, dense), (dense, x)):
            with torch.no_grad():
                got, wanted = twin(*given), model(*given)
            torch.testing.assert_close(got, wanted, check_stride=True)


def test_a_residual_on_the_left_of_a_channel_norm_gives_the_sum_its_layout(references):
    def forward(self, x, y):
        return self.relu(x + self.group(x))

    model = block(forward)
    model.group = nn.GroupNorm(1, 3)
    twin = compare.fused_copy(model)
    for x in (laid_out(order, "cpu") for order in ORDERS):
        torch.testing.assert_close(twin(x, None), model(x, None), check_stride=True)
    x = torch.randn(2, 2, 3, 4, 16).mT
    torch.testing.assert_close(*(torch.vmap(each, (0, None))(x, None) for each in (twin, model)))


def test_a_norm_of_transposed_heads_has_torchs_gradients(device, kernels, launched):
    model = formula(rms, tiny=1e-6, gain=nn.Parameter(torch.randn(16))).to(device)
    x = laid_out((0, 2, 1, 3), device).detach().requires_grad_()
    compare.oracle.assert_matches(compare.fused_copy(model), lambda x: rms(model, x), x)
    assert launched["row_norm"] == 1


def test_a_sum_of_sequences_that_were_transposed_keeps_its_layout(device, kernels):
    def forward(self, x, y):
        total = x.transpose(0, 1) + y
        return self.norm(total), total.transpose(0, 1).view(-1)

    model = block(forward)
    model.norm = nn.LayerNorm(16)
    given = torch.randn(5, 2, 16, device=device), torch.randn(2, 5, 16, device=device)
    compare.assert_as_accurate(model.to(device), given)
