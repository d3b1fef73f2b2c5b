"""Code that looks like a chain and is not."""

import copy
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.fusion import compare
from tests.fusion.blocks import (
    block,
    chains,
    doubled_in_place,
    inputs,
    residual_block,
    transformer_block,
)

pytestmark = pytest.mark.usefixtures("references")


CASES = {}


def case(*wanted):
    def register(forward):
        CASES[forward.__name__] = forward, list(wanted)
        return forward

    return register


case("batch_norm + add + relu")(residual_block)
case("dropout + add + layer_norm + cast")(transformer_block)


@case()
def intermediate_is_returned(self, x, y):
    normed = self.bn(x)
    return self.silu(normed), normed


@case()
def intermediate_is_stored(self, x, y):
    self.last = normed = self.bn(x)
    return self.relu(normed) + self.last


@case()
def intermediate_is_captured(self, x, y):
    normed = self.bn(x)
    return self.silu(normed) + (lambda: normed)()


@case()
def intermediate_leaves_a_branch(self, x, y):
    if y is not None:
        normed = self.bn(x)
        x = self.silu(normed)
    return x + normed


@case()
def intermediate_goes_round_a_loop(self, x, y):
    for turn in range(2):
        if turn:
            y = y + normed  # noqa: F821
        normed = self.bn(x)
        x = self.silu(normed)
    return x + y


@case()
def input_changes_before_the_chain_ends(self, x, y):
    with torch.no_grad():
        return self.bn(x) + doubled_in_place(x)


@case()
def gate_changes_before_the_product(self, x, y):
    return self.silu(x) * doubled_in_place(x)


@case("batch_norm + add")
def residual_changes_before_the_activation(self, x, y):
    total = self.bn(self.conv(x)) + y
    doubled_in_place(y)
    return self.silu(total)


@case("batch_norm + add")
def residual_changes_after_a_smooth_activation(self, x, y):
    out = self.silu(self.bn(self.conv(x)) + y)
    return out, doubled_in_place(y)


@case("dropout + add")
def input_of_a_relu_changes_afterwards(self, x, y):
    x = self.conv(x)
    out = self.drop(F.relu(x)) + y
    x += out
    return x


@case("batch_norm + silu")
def state_is_replaced_while_its_method_waits_for_arguments(self, x, y):
    self.state = x
    return self.state.mul(self.silu(self.bn(self.remember(y))))


@case()
def sum_changes_before_the_norm(self, x, y):
    total = x + y
    total.mul_(x)
    return self.norm(total)


@case()
def adds_into_an_argument(self, x, y):
    y += self.drop(x)
    return self.norm(y)


@case()
def activation_writes_to_an_argument(self, x, y):
    return self.drop(self.relu(x))


@case()
def dropout_may_return_the_argument_that_is_then_added_to(self, x, y):
    out = self.drop(x)
    out += y
    return out


@case()
def a_helper_changes_a_setting_inside_the_chain(self, x, y):
    out = self.bn(self.conv(x))
    self.add_gate()
    if self.gate is not None:
        out = self.gate(out)
    return self.silu(out)


@case()
def leaves_a_loop_with_the_value_that_a_matmul_read(self, x, y):
    for turn in range(2):
        x = self.norm(x)
        if turn:
            y = self.linear(x)
            break
        x = y
    return x, y


@case("cross_entropy")
def loss_with_an_assignment_expression(self, x, y):
    if y is not None:
        loss = F.cross_entropy(x, target := y.softmax(1))
    return loss, target


@case()
def one_norm_on_both_branches(self, x, y):
    return self.bn(self.conv(x)) + self.bn(y).exp()


@case()
def leaves_before_the_chain_ends(self, x, y):
    normed = self.bn(self.conv(x))
    if y is not None:
        return y
    return self.silu(normed)


@case()
def no_grad_starts_inside_the_chain(self, x, y):
    normed = self.bn(self.conv(x))
    with torch.no_grad():
        return self.silu(normed)


@case()
def another_mask_is_drawn_while_a_dropout_waits(self, x, y):
    return self.drop(self.conv(x)) + torch.rand_like(y)


@case()
def adds_a_value_to_itself(self, x, y):
    dropped = self.drop(x)
    return dropped + dropped


@case("batch_norm + add + relu", "add + layer_norm")
def operands_that_broadcast_or_are_numbers(self, x, y):
    row, number = y[0], 2
    return self.relu(self.bn(x) + row), self.norm(number + x), self.norm(x + 1)


@case("batch_norm + add")
def adds_a_wider_type_in_place(self, x, y):
    wide = y.double()
    out = self.bn(x)
    out += wide
    return out


@case("add + layer_norm")
def relies_on_the_layout_of_a_sum(self, x, y):
    x = x.transpose(1, 2).contiguous().transpose(1, 2)
    total = x + y
    return self.norm(total), total.transpose(1, 2).view(-1)


@case("dropout + add + layer_norm + relu")
def functional_layers(self, x, y):
    return F.relu(self.norm(F.dropout(x, p=0.25, training=self.training) + y), inplace=True)


@case()
def activation_with_other_arguments(self, x, y):
    return F.leaky_relu(self.bn(x), 0.2), F.leaky_relu(self.norm(x), negative_slope=0.2)


@case("batch_norm + silu")
def python_keeps_running(self, x, y, *, extra=None):
    self.calls += 1
    x = x * self.calls if x.sum() > 0 and extra is None else x
    return self.silu(self.bn(x))


@case("batch_norm + silu")
@torch.no_grad()
def decorated(self, x, y):
    return self.silu(self.bn(self.conv(x)))


@case()
def matmul_runs_with_autocast_off(self, x, y):
    normed = self.norm(x)
    with torch.autocast("cpu", enabled=False):
        return self.linear(normed)


@case()
def looks_at_the_type_before_a_matmul(self, x, y):
    normed = self.norm(x)
    return self.linear(normed).to(normed.dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_fuses_only_what_is_safe(name, training):
    forward, wanted = CASES[name]
    model = block(forward).train(training)
    twin = copy.deepcopy(model)
    found = chains(twin)
    assert found == wanted
    for _ in range(2):
        compare.assert_same_step(model, twin, inputs())


def test_a_norm_that_a_child_runs_inside_the_chain_keeps_its_order_of_updates():
    def forward(self, x, y):
        return self.child.bn(self.conv(x)) + self.child(y)

    model = block(forward)
    model.child = nn.Sequential(OrderedDict(bn=nn.BatchNorm1d(4)))
    compare.assert_same_step(model, compare.fused_copy(model), inputs())


def test_temporaries_die_as_soon_as_they_did():
    seen = []

    def note(x):
        seen.append(weakref.ref(x))
        return x + 1

    def forward(self, x, y):
        out = self.silu(self.bn(note(x * 2)))
        return out, seen[0]()

    model = block(forward)
    assert chains(model) == ["batch_norm + silu"]
    with torch.no_grad():
        assert model(*inputs())[1] is None


def test_an_argument_that_changes_between_two_matmuls_is_cast_for_each():
    def forward(self, x, y):
        first = self.linear(x)
        y.mul_(2)
        return first + self.linear(x)

    model, (x, _) = block(forward), inputs()
    with torch.autocast("cpu"):
        got, wanted = (m(z := x.clone(), z) for m in (compare.fused_copy(model), model))
    assert torch.equal(got, wanted)
