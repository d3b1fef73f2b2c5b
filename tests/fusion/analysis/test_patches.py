"""Classes and functions that are patched, before or after a model is fused."""

import copy
import functools
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedopt
from fusedopt.runtime.compat import torch_modules
from tests.fusion import compare
from tests.fusion.blocks import block, chains, formula, inputs, residual_block

pytestmark = pytest.mark.usefixtures("references")


def sigmoid(x):
    return torch.sigmoid(x)


def swish(x):
    return x * sigmoid(x)


def calls_helpers(self, x):
    return swish(x)


def own_layer_norm(self, x):
    return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
        self.instance, self.swish = nn.InstanceNorm1d(4), formula(calls_helpers)
        self.norm = type("Norm", (nn.LayerNorm,), {"forward": own_layer_norm})(6)
        self.head, self.criterion = nn.Linear(6, 5), nn.CrossEntropyLoss()

    def forward(self, x, labels):
        x = self.swish(self.instance(self.stem(x)))
        logits = self.head(F.gelu(self.norm(x)))
        loss = F.cross_entropy(logits.view(-1, 5), labels)
        return loss + self.criterion(x.view(-1, 6), labels)


def bent(function):
    """A patch that looks like the original as far as `functools.wraps` can make it."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((cls, "forward") for cls in (nn.BatchNorm1d, nn.ReLU, nn.Dropout, nn.Sequential)),
        *((cls, "forward") for cls in (nn.Linear, nn.CrossEntropyLoss)),
        (nn.BatchNorm1d.__base__, "forward"),
        (nn.InstanceNorm1d, "_apply_instance_norm"),
        (nn.ReLU, "__call__"),
        (nn.Module, "__call__"),
        *((F, name) for name in ("batch_norm", "layer_norm", "relu", "gelu", "dropout")),
        *((F, name) for name in ("linear", "cross_entropy")),
        (torch, "sigmoid"),
        *((sys.modules[__name__], name) for name in ("swish", "sigmoid")),
    ],
    ids=lambda part: getattr(part, "__name__", part),
)
def test_a_patch_takes_effect(owner, name, when):
    model, given = compare.shaken(Everything()), (inputs()[0], torch.arange(12) % 5)
    twin = compare.fused_copy(model, linear_loss=True)
    with mock.patch.object(owner, name, bent(getattr(owner, name))):
        if when == "before":
            fusedopt.unfuse(twin)
            fusedopt.fuse(twin, linear_loss=True)
        compare.assert_same_step(model, twin, given)


def test_that_model_has_a_chain_for_each_patch_to_turn_off():
    report = fusedopt.fuse(Everything(), linear_loss=True)
    assert report.fused["stem"] == ["bias + batch_norm + relu + dropout"]
    assert "linear + cross_entropy" in report.fused[""]
    assert any("instance_norm + silu" in label for label in report.fused[""])
    assert any("layer_norm + gelu" in label for label in report.fused[""])


def test_the_report_says_that_a_layer_was_patched():
    with mock.patch.object(nn.LayerNorm, "forward", nn.RMSNorm.forward):
        assert "patched" in fusedopt.fuse(nn.LayerNorm(6)).left[""]


@pytest.mark.parametrize("helper", [swish, sigmoid])
def test_a_helper_that_is_reloaded_in_place_takes_effect(helper, monkeypatch):
    twin, x = formula(calls_helpers), inputs()[0]
    assert chains(twin) == ["silu"]
    monkeypatch.setattr(helper, "__code__", (lambda x: x.cos()).__code__)
    assert torch.equal(twin(x), swish(x))


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_patch_to_a_fused_class_takes_effect(when):
    model = block(residual_block)
    twin = compare.fused_copy(model)
    model.bn.forward = bent(model.bn.forward)
    with mock.patch.object(type(twin.bn), "forward", bent(type(twin.bn).forward)):
        if when == "before":
            assert "patched" in fusedopt.fuse(twin).left["bn"]
        compare.assert_same_step(model, twin, inputs())


def without(name):
    """A torch in which modules have no attribute of this name."""
    plain_init = nn.Module.__init__

    def init(self):
        plain_init(self)
        del vars(self)[name]

    return mock.patch.object(nn.Module, "__init__", init)


@pytest.mark.parametrize(
    "change",
    [
        *(functools.partial(without, name) for name in ("_modules", "_parameters")),
        *(functools.partial(without, name) for name in ("_forward_hooks", "_backward_pre_hooks")),
        lambda: mock.patch.object(nn.Module, "_compiled_call_impl", property()),
        lambda: mock.patch.object(nn.Module, "register_forward_pre_hook", lambda self, hook: None),
        lambda: mock.patch.object(torch_modules, "torch_module", nn),
        lambda: mock.patch.object(nn.modules.module, "register_module_forward_hook", lambda _: 0),
    ],
)
def test_a_torch_without_the_private_names_leaves_modules_unfused(change):
    model = block(residual_block)
    fused_earlier, twin = compare.fused_copy(model), copy.deepcopy(model)
    torch_modules.why_unusable.cache_clear()
    try:
        with change():
            report = fusedopt.fuse(twin)
        loaded = copy.deepcopy(fused_earlier)
    finally:
        torch_modules.why_unusable.cache_clear()
    assert not report.fused and all("version of torch" in why for why in report.left.values())
    assert not any(map(compare.is_fused, [*twin.modules(), *loaded.modules()]))
    compare.assert_same_step(model, loaded, inputs())
