"""A step that was learned at one batch size and length serves others, but only where it holds."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.deferral import steps
from fusedopt.fusion.runtime.calls import SMALL_PROJECTION
from fusedopt.runtime.replay import execute
from tests.fusion import compare
from tests.fusion.blocks import formula

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("references")]
WIDTH = 48


def attention(self, x):
    batch, length = x.size(0), x.shape[1]
    q, k, v = self.wide(self.norm(x)).chunk(3, -1)
    q = q.view(batch, length, -1, 8).transpose(1, 2)
    y = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).reshape(batch, length, -1) + k * v
    heads = self.linear(x).view([batch, -1, 6, 8]).permute(0, 2, 1, 3)
    return self.norm(x + F.gelu(self.linear(y))), heads, heads.size(2)


def merged_rows(self, x):
    y = self.norm(x).view(-1, WIDTH)
    z = self.linear(y).view(x.shape)
    return z, y.shape, z.shape, z.numel(), z.size(), z.flatten(0, 1).shape


def sizes_by_chance(self, x):
    y = self.norm(x)
    return (
        y.view(*x.shape[:2], -1, 2).shape,
        y.view(-1, x.shape[1], 24).shape,
        y.chunk(2, -1)[0].shape,
    )


def slices(self, x):
    y = self.norm(x)
    return y[:, :30].shape, y.split(30, 1)[0].shape, len(y.unbind(1)), y.chunk(2, 1)[0].shape


def length_as_a_number(self, x):
    return self.norm(x) / x.shape[1], F.layer_norm(x, x.shape[1:])


def norm_along_the_length(self, x):
    return x * torch.rsqrt(x.square().sum(1, keepdim=True) + 1), self.norm(x).mean(0, True).shape


def convolution(self, x):
    y = F.conv2d(self.norm(x).unsqueeze(1), self.window, stride=2)
    return y.shape, y.relu()


def broadcasts(self, x):
    y = self.norm(x)
    return y + x[0], y * x[:, :1], (y.unsqueeze(1) + x[:1, :2, None, :1].mT).shape


def twins(forward):
    layers = {"linear": nn.Linear(WIDTH, WIDTH), "wide": nn.Linear(WIDTH, 3 * WIDTH, bias=False)}
    window = nn.Parameter(torch.ones(1, 1, 3, 3))
    model = compare.shaken(formula(forward, norm=nn.LayerNorm(WIDTH), window=window, **layers))
    return model.double(), compare.fused_copy(model)


def assert_same(pair, batch, length):
    x = torch.randn(batch, length, WIDTH, dtype=torch.float64)
    torch.testing.assert_close(*(model(x) for model in pair))


def test_a_new_batch_size_and_length_ask_no_recorder():
    pair = twins(attention)
    for _ in range(2):
        assert_same(pair, 18, 20)
    with mock.patch.object(steps, "attempt", pytest.fail):
        for batch, length in (18, 21), (20, 18), (33, 50):
            assert_same(pair, batch, length)


@pytest.mark.parametrize(
    "forward",
    [
        *(attention, merged_rows, sizes_by_chance, slices, length_as_a_number),
        *(norm_along_the_length, convolution, broadcasts),
    ],
)
@pytest.mark.parametrize("first", [(2, 24), (20, 40), (18, 18)])
@pytest.mark.usefixtures("programs")  # which forgets the steps of earlier tests
def test_other_sizes_give_torchs_results(forward, first):
    pair, batch = twins(forward), first[0]
    for sizes in *[first] * 4, (batch, 26), (batch, 35), (19, 19), (batch, WIDTH), (17, 34), (1, 3):
        assert_same(pair, *sizes)


def gated(self, x):
    return F.silu(self.gate(x)) * self.up(x)


def test_layers_are_merged_by_their_size_as_in_python(programs, monkeypatch):
    """A checkpoint may run its two passes one in each language."""
    width = 4096
    layers = {name: nn.Linear(2, width, bias=False) for name in ("gate", "up")}
    model, found = compare.fused_copy(formula(gated, **layers)), []
    for host_module in (None, execute.loaded):
        monkeypatch.setattr(execute, "loaded", host_module)
        for rows in (20, 20, 20, SMALL_PROJECTION // width + 1, 21):
            model(torch.randn(rows, 2))
        found.append(programs.copy())
        programs.clear()
    assert found[0] == found[1] and found[0][0] is found[0][4] is not found[0][3]
