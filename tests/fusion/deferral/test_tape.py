"""What a tape joins and saves, and what other code can still see."""

import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedopt
from fusedopt.fusion.deferral import recording, tape
from tests.fusion import compare
from tests.fusion.blocks import block, formula, inputs
from tests.fusion.deferral import bodies
from tests.fusion.models import FAMILIES

pytestmark = [
    pytest.mark.cpu_only,
    pytest.mark.usefixtures("references"),
    pytest.mark.parametrize("tape_language", ["Python", "C++"], indirect=True),
]


def stack():
    return compare.shaken(nn.Sequential(nn.Linear(4, 4), *(bodies.Block() for _ in range(3))))


def test_a_run_goes_from_one_block_into_the_next(planned):
    model = stack()
    compare.assert_same_step(model, compare.fused_copy(model), (torch.randn(2, 3, 4),))
    assert planned == ["layer_norm", "bias + add + layer_norm", "bias + add"]


@pytest.mark.parametrize("watched", ["output", "next input"])
def test_a_hooked_hidden_state_has_its_whole_gradient(watched):
    model, x, gradients = stack(), torch.randn(2, 3, 4), []
    for each in (model, compare.fused_copy(model)):
        seen = []
        if watched == "output":
            each[1].register_forward_hook(lambda module, args, y, seen=seen: seen.append(y))
        else:
            each[2].register_forward_pre_hook(lambda module, args, seen=seen: seen.append(*args))
        gradients.append(torch.autograd.grad(each(x).square().sum(), seen))
    torch.testing.assert_close(*gradients)


class Store:
    def add(self, value):
        self.value = value


def stores_later(self, x, y):
    total = self.conv(x) + y
    out = self.norm(total).softmax(-1)
    (store := Store()).add(total)
    return out * total, store.value


def passes_on_later(self, x, y):
    total = self.conv(x) + y
    out = self.norm(total).softmax(-1)
    return out * total, self.skip(total)


@pytest.mark.parametrize("forward", [stores_later, passes_on_later])
def test_a_value_that_leaves_after_its_run_has_its_whole_gradient(forward):
    model, given, gradients = block(forward), inputs(), []
    for each in (model, compare.fused_copy(model)):
        out, total = each(*given)
        gradients.append(torch.autograd.grad(out.square().sum(), total))
    torch.testing.assert_close(*gradients)


def test_a_frozen_branch_is_no_result_of_a_kernel_that_trains(planned):
    def forward(self, x, y):
        total = x + self.conv(x)
        return self.norm(total), self.conv(total)

    model = block(forward)
    model.conv.requires_grad_(False)
    compare.fused_copy(model)(*inputs())
    assert planned == ["layer_norm"]


def test_a_new_size_or_number_makes_no_new_program(planned):
    def forward(self, x, y):
        return self.norm(self.linear(x) * self.calls + y)

    twin = compare.fused_copy(model := block(forward))
    for rows in (7, 8, 9):
        model.calls = twin.calls = rows / 10
        compare.assert_same_step(model, twin, tuple(torch.randn(2, rows, 6)))
    assert planned == ["bias + mul + add + layer_norm"]


def test_a_long_loop_and_a_full_cache_are_cut_and_stay_right(monkeypatch, planned):
    def forward(self, x, y):
        for _ in range(20):
            x = self.norm(self.linear(x) + y)
        return x

    monkeypatch.setattr(recording, "LONGEST", 8)
    monkeypatch.setattr(recording, "MOST_POSITIONS", 12)
    model = block(forward)
    compare.assert_same_step(model, compare.fused_copy(model), inputs())
    assert sum("layer_norm" in label for label in planned) >= 4


def test_the_small_layers_of_a_gate_are_one_matmul():
    def forward(self, x, y):
        return F.silu(self.gate(x)) * self.up(x), self.up(y).view(-1)

    model = block(forward)
    model.gate, model.up = nn.Linear(6, 8, bias=False), nn.Linear(6, 8, bias=False)
    twin = compare.fused_copy(model)
    compare.assert_same_step(model, twin, inputs())
    with compare.Calls(F.linear) as linear:
        twin(*inputs())
    assert [weight.shape[0] for _, weight, *_ in linear.arguments] == [16, 8]


def test_unbinding_after_a_permutation_keeps_values_strides_and_gradients():
    def forward(self, x, y):
        return self.linear(self.norm(x)).reshape(3, 4, 3, 2).permute(2, 0, 3, 1).unbind(0)

    twin, given = compare.fused_copy(model := block(forward)), inputs()
    compare.assert_same_step(model, twin, given)
    torch.testing.assert_close(twin(*given), model(*given), check_stride=True)


def test_a_decorator_that_replaces_forward_still_reaches_a_fused_helper(planned):
    def replaced(function):
        return functools.wraps(function)(lambda self, x: function and self.gated(x))

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.activation = nn.SiLU()

        @replaced
        def forward(self, x):
            return x

        def gated(self, x):
            gate, up = x.chunk(2, dim=-1)
            return self.activation(gate) * up

    compare.fused_copy(Experts())(torch.randn(2, 8, requires_grad=True))
    assert planned == ["silu + mul"]


class StaticSwish(nn.Module):
    @staticmethod
    def forward(x):
        return x * torch.sigmoid(x)


class StaticCallable:
    @staticmethod
    def __call__(x):
        return x * 2


def test_static_methods_get_no_instance():
    def forward(self, x, y):
        return self.swish(self.norm(x)), StaticCallable()(self.norm(y))

    model = block(forward)
    model.swish = StaticSwish()
    compare.assert_same_step(model, compare.fused_copy(model), inputs())


def test_a_function_that_is_made_on_each_call_is_not_kept():
    def forward(self, x, y):
        return functools.wraps(bodies.halved)(lambda t: t * y)(self.norm(x))

    twin, (x, y) = compare.fused_copy(block(forward)), inputs()
    twin(x, y)
    reference, y = weakref.ref(y), None
    gc.collect()
    assert reference() is None


def test_a_dropout_outside_the_fused_modules_draws_alike_with_and_without_a_hook(launched):
    model = compare.fused_copy(nn.Sequential(nn.LayerNorm(6), nn.Identity()))
    model[1] = formula(lambda self, x: F.dropout(x, 0.5))
    model.append(nn.Dropout())
    model(*inputs()[:1])
    assert launched == {"row_norm": 1}


def first_dropped(pair):
    return F.dropout(pair[0])


def test_a_dropout_in_a_helper_of_a_tuple_draws_alike_with_and_without_a_hook(planned):
    def forward(self, x, y):
        return first_dropped((self.norm(x + y), y))

    model = compare.fused_copy(block(forward))
    model(*inputs())
    model.norm.register_forward_hook(lambda *_: None)
    model(*inputs())
    assert planned == ["add + layer_norm", "layer_norm"]


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "timm_vit", "torchvision_resnet"])
def test_a_deleted_model_is_freed_without_the_collector(name):
    model, given = FAMILIES[name].build(0.1), FAMILIES[name].inputs()
    gc.disable()
    try:
        fusedopt.fuse(model, linear_loss=True)
        compare.step(model, given)
        weights = [weakref.ref(parameter) for parameter in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_an_idle_dropout_starts_no_tape_and_heeds_a_patch(references, monkeypatch):
    model, x = compare.fused_copy(nn.Dropout()), torch.ones(64)
    assert not model.train()(x).all()
    with mock.patch.object(tape.Tape, "__init__", pytest.fail):
        assert model.eval()(x) is x
    monkeypatch.setattr(F, "dropout", lambda x, *settings: -x)
    assert torch.equal(model.eval()(x), -x)
