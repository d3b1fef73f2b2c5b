"""C++ repeats the calls that the tape has recorded before, and notices whatever has changed."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedopt.fusion.deferral import recording, steps
from fusedopt.runtime.replay import execute
from tests.fusion import compare
from tests.fusion.blocks import formula

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("references")]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU()
        self.linear, self.norm, self.drop = nn.Linear(4, 8), nn.LayerNorm(4), nn.Dropout(0.0)
        self.other, self.slope, self.dims = nn.BatchNorm1d(4), 0.25, [1, 2]

    def forward(self, x, y):
        x = self.other(self.relu(self.bn(self.conv(x)) + y))
        first, second = self.linear(x.transpose(*self.dims)).chunk(2, dim=-1)
        return self.drop(self.norm(F.leaky_relu(first, self.slope) * second)) / x.size(1)


def inputs(rows=3):
    return [torch.randn(rows, 4, 4, dtype=torch.float64, requires_grad=True) for _ in "xy"]


@pytest.fixture
def twins():
    """The fused one has come far enough for C++ to repeat all of its calls."""
    model = compare.shaken(Net()).double()
    pair = model, compare.fused_copy(model)
    for _ in range(2):
        assert_same(pair, inputs())
    return pair


def assert_same(twins, given):
    found = []
    for model in twins:
        torch.manual_seed(0)
        y = model(*given)
        trained = [each for each in (*given, *model.parameters()) if each.requires_grad]
        grads = y.requires_grad and torch.autograd.grad(y.sin().sum(), trained, allow_unused=True)
        found.append((y, grads, [*model.buffers()]))
    torch.testing.assert_close(*found)


def test_a_steady_call_asks_no_recorder(twins):
    with mock.patch.object(steps, "attempt", pytest.fail):
        assert_same(twins, inputs())


CHANGES = {
    "a hook": lambda net: net.bn.register_forward_hook(lambda *seen: -seen[-1]),
    "a hook before": lambda net: net.relu.register_forward_pre_hook(lambda _, given: -given[0]),
    "a forward": lambda net: setattr(net.norm, "forward", torch.sin),
    "a helper": lambda net: setattr(net.conv, "_conv_forward", lambda x, *_: x),
    "a child": lambda net: setattr(net, "relu", nn.Tanh()),
    "a function for a child": lambda net: vars(net).update(relu=torch.cos),
    "a frozen bias": lambda net: net.linear.bias.requires_grad_(False),
    "no bias": lambda net: setattr(net.conv, "bias", None),
    "a parametrization": lambda net: nn.utils.parametrizations.weight_norm(net.linear),
    "the padding": lambda net: setattr(net.conv, "padding_mode", "circular"),
    "an epsilon": lambda net: setattr(net.norm, "eps", 0.5),
    "a probability": lambda net: setattr(net.drop, "p", 1.0),
    "a number": lambda net: setattr(net, "slope", 0.75),
    "a list's item": lambda net: net.dims.__setitem__(1, 1),
    "eval mode": lambda net: net.eval(),
    "shared statistics": lambda net: setattr(net.other, "running_mean", net.bn.running_mean),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(twins, change):
    for model in twins:
        CHANGES[change](model)
    for _ in range(3):
        assert_same(twins, inputs())


def test_other_arguments_and_modes_are_told_apart(twins):
    x, y = inputs()
    for given in ([x, x], [x.detach(), y], [x, y[0]], inputs(rows=5)):
        for _ in range(3):
            assert_same(twins, given)
    with torch.no_grad():
        assert_same(twins, [x, y])


def test_a_statistic_that_is_an_operand_is_read_after_its_update(twins):
    x = inputs()[0]
    for model in twins:
        for _ in range(3):
            model(x, torch.ones(4, dtype=x.dtype))
    torch.testing.assert_close(*(model(x, model.bn.running_mean) for model in twins))


def dropped(x):
    return F.dropout(x)


def helper_by_keyword(self, x):
    return self.norm(dropped(x=x)), dropped(x)


def bias_that_was_deferred(self, x):
    bias = self.norm.bias + 1
    x = x.softmax(-1)
    return self.norm(F.linear(x, x[0], bias))


def idle_call_beside_a_mask(self, x):
    y = self.norm(x)
    x.float().float()  # twice, so that the step is learned here
    mask = torch.ones(4)
    x.float()
    return y * mask.div_(2)


def table_in_two_layouts(self, x):
    for other in (0, 0, 1):
        table = torch.ones(4, 4).transpose(0, other).contiguous()
        y = self.norm(x) * (table * 2)
        x = y.softmax(-1)
    return x


def integers_beside_a_table(self, x):
    order = x[0, 0].argsort().view(4).view(4)
    table = torch.ones(4)
    return self.norm(x * (table * order.view(4)))


@pytest.mark.parametrize(
    "forward",
    [
        *(helper_by_keyword, bias_that_was_deferred, idle_call_beside_a_mask),
        *(table_in_two_layouts, integers_beside_a_table),
    ],
)
def test_every_call_runs_the_programs_that_python_would(forward, programs, monkeypatch):
    """A checkpoint's two passes may be any two of these."""
    model, found = compare.fused_copy(formula(forward, norm=nn.LayerNorm(4))), []
    assert compare.is_fused(model)
    for host_module in (None, *[execute.loaded] * 3):
        monkeypatch.setattr(execute, "loaded", host_module)
        model(torch.randn(3, 4, 4))
        found.append(programs.copy())
        programs.clear()
    assert found[0] and found == found[:1] * 4


def test_a_patch_of_torch_takes_effect_at_once(twins, monkeypatch):
    monkeypatch.setattr(F, "layer_norm", lambda x, *_: x.cos())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x.sin())
    assert_same(twins, inputs())


def test_steps_are_bounded_and_keep_no_tensor(twins, monkeypatch):
    given = inputs(rows=7)
    references = [torch.multiprocessing.reductions.StorageWeakRef(given[0].untyped_storage())]
    for _ in range(3):
        twins[1](*given)
    del given
    assert all(each.expired() for each in references)
    monkeypatch.setattr(recording, "MOST_POSITIONS", 64)
    for rows in range(8, 40):
        twins[1](*inputs(rows))
    assert recording.Position.count <= 64 and len(recording._ROOTS) <= 64


def test_a_missing_attribute_raises_as_in_torch(twins):
    del twins[1].relu
    with pytest.raises(AttributeError, match="'Net' object has no attribute 'relu'"):
        twins[1](*inputs())
