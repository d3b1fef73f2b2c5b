"""`fuse` and `unfuse`, and what users do to a model before or after them."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import fusedopt
from tests.fusion import blocks, compare
from tests.fusion.blocks import (
    block,
    inputs,
    residual_block,
    transformer_block,
)

pytestmark = pytest.mark.usefixtures("references")


def hook(kind):
    def double(module, first, second=None):
        if torch.is_tensor(second):
            return second * 2
        return tuple(t if t is None else t * 2 for t in first)

    return lambda module: getattr(module, f"register_{kind}")(double)


class OtherNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * 3


class Twice(nn.Module):
    def forward(self, x):
        return x * 2


CHANGES = {
    "forward hook": lambda m: [hook("forward_hook")(part) for part in (m.bn, m.drop)],
    "forward pre-hook": lambda m: [hook("forward_pre_hook")(part) for part in (m.relu, m.norm)],
    "backward hook": lambda m: [hook("full_backward_hook")(part) for part in (m.norm, m.drop)],
    "backward pre-hook": lambda m: hook("full_backward_pre_hook")(m.norm),
    "own forward": lambda m: [setattr(p, "forward", torch.tanh) for p in (m.relu, m.norm)],
    "replaced child": lambda m: [setattr(m, name, nn.Tanh()) for name in ("relu", "drop")],
    "function for a child": lambda m: (delattr(m, "relu"), setattr(m, "relu", torch.tanh)),
    "subclass": lambda m: setattr(m, "bn", OtherNorm(4)),
    "optional child": lambda m: setattr(m, "gate", Twice()),
    "settings": lambda m: [vars(part).update(eps=1.0, p=0.1) for part in (m.bn, m.norm, m.drop)],
    "cumulative average": lambda m: setattr(m.bn, "momentum", None),
    "in place": lambda m: setattr(m.drop, "inplace", True),
    "one child in eval": lambda m: (m.bn.eval(), m.drop.eval()),
    "pruning": lambda m: [prune.l1_unstructured(p, "weight", 0.5) for p in (m.bn, m.norm)],
    "parametrization": lambda m: parametrize.register_parametrization(m.norm, "weight", Twice()),
    "no weights": lambda m: [setattr(m.norm, name, None) for name in ("weight", "bias")],
}  # fmt: skip


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("forward", [residual_block, transformer_block])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_change_to_the_model_takes_effect(forward, change, when):
    model = block(forward)
    twin = compare.fused_copy(model) if when == "after" else copy.deepcopy(model)
    for each in (model, twin):
        CHANGES[change](each)
    if when == "before":
        fusedopt.fuse(twin)
    compare.assert_same_step(model, twin, inputs())
    fusedopt.unfuse(twin)
    assert not any(map(compare.is_fused, twin.modules()))
    compare.assert_same_step(model, twin, inputs())


@pytest.mark.parametrize(
    "patch",
    [
        lambda model: mock.patch.object(nn.ReLU, "forward", lambda self, x: x.tanh()),
        lambda model: mock.patch.object(nn.BatchNorm1d, "forward", lambda self, x: x * 2),
        lambda model: mock.patch.object(type(model), "forward", lambda self, x, y: self.bn(x)),
        lambda model: mock.patch.object(blocks, "SCALE", 3.0),
        lambda model: nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1),
    ],
    ids=["child's class", "fused child's class", "own class", "global", "hook on all modules"],
)
def test_a_change_outside_the_model_takes_effect(patch):
    model = block(residual_block)
    twin = compare.fused_copy(model)
    with patch(model):
        compare.assert_same_step(model, twin, inputs())


def test_hooks_fire_in_their_order_and_fusion_resumes_without_them(launched):
    model, fired = compare.fused_copy(block(residual_block)), []
    handles = [
        part.register_forward_hook(lambda *_, name=name: fired.append(name))
        for name, part in model.named_children()
    ]
    model(*inputs())
    assert fired == ["conv", "bn", "skip", "relu"]
    for handle in handles:
        handle.remove()
    with mock.patch.object(
        nn.Module, "_call_impl", autospec=True, side_effect=nn.Module._call_impl
    ) as calls:
        model(*inputs())
    assert {type(call.args[0]).__name__ for call in calls.call_args_list} == {"Block"}


def test_a_watched_matmul_gets_its_input_in_fp32():
    model, seen = compare.fused_copy(block(transformer_block)), []
    with torch.autocast("cpu"), compare.Calls(F.linear) as linear:
        model(*inputs())
        model.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
        model(*inputs())
    assert linear.arguments[0][0].dtype == torch.bfloat16 and seen == [torch.float32]


def test_keyword_calls_and_errors_are_the_originals():
    model, (x, y) = block(transformer_block).eval(), inputs()
    twin = compare.fused_copy(model)
    compare.assert_same_step(model, twin, {"y": y, "x": x})
    assert torch.equal(twin.norm(input=x), model.norm(x))
    for bad in [(x,), (x, y[..., :5]), (x[..., :5], y[..., :5]), ()]:
        compare.oracle.assert_raises_like(twin, model, *bad)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.append(nn.Tanh()),
        lambda m: m.insert(1, nn.Tanh()),
        lambda m: m.__delitem__(1),
        lambda m: m.__setitem__(1, nn.Tanh()),
        lambda m: m[:1],
        lambda m: m[1:],
    ],
)
def test_a_sequential_can_be_edited_and_sliced(edit):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    model, twin = (edit(each) or each for each in (model, compare.fused_copy(model)))
    compare.assert_same_step(model, twin, inputs()[:1])


def test_a_model_that_refers_to_its_parent_can_be_copied_from_either():
    model = compare.fused_copy(block(residual_block))
    model.bn.__dict__["parent"] = model
    for twin in (copy.deepcopy(model), copy.deepcopy(model.bn).parent):
        compare.assert_same_step(copy.deepcopy(model), twin, inputs())


@pytest.mark.parametrize(
    "trace", [torch.fx.symbolic_trace, lambda m: torch.export.export(m, inputs()).module()]
)
def test_a_fused_model_can_be_traced_and_exported(trace):
    model, given = block(residual_block).eval(), inputs()
    torch.testing.assert_close(trace(compare.fused_copy(model))(*given), model(*given))


def test_an_interrupt_leaves_nothing_half_fused():
    model = block(residual_block)
    before = [dict(vars(module)) for module in model.modules()]
    failing = mock.patch("fusedopt.fusion.planning.plan_method", side_effect=KeyboardInterrupt)
    with failing, pytest.raises(KeyboardInterrupt):
        fusedopt.fuse(model)
    assert [vars(module) for module in model.modules()] == before
    assert not any(map(compare.is_fused, model.modules()))


class Touchy(nn.Module):
    """Its setting cannot be compared, which its own code finds out only if it is given no `x`."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Tanh()
        self.size = type("Size", (int,), {"__bool__": lambda self: 1 / 0})()

    def forward(self, x):
        if x is not None:
            return self.inner(x)
        if self.size:
            return None


def test_a_fault_in_one_modules_analysis_leaves_only_that_module():
    model = nn.ModuleList([Touchy(), block(residual_block)])
    report = fusedopt.fuse(model)
    assert "ZeroDivisionError" in report.left["0"] and not compare.is_fused(model[0])
    assert report.fused["1"] == ["mul + bias + batch_norm + add + relu"]


@pytest.mark.parametrize("function", [fusedopt.fuse, fusedopt.unfuse])
def test_anything_but_a_module_is_refused(function):
    with pytest.raises(TypeError, match="Module, but got partial"):
        function(functools.partial(print))
