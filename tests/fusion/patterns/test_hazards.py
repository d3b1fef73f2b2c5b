"""Code in which deferring an operation, or joining it to the next, could change the meaning."""

import contextlib
import warnings
import weakref
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusedopt.nn.row_norm import operator as row_norm
from tests.fusion import compare
from tests.fusion.blocks import (
    Parts,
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


case("mul + bias + batch_norm + add + relu")(residual_block)
case("bias + dropout + add", "layer_norm")(transformer_block)


@case("batch_norm")
def intermediate_is_returned(self, x, y):
    normed = self.bn(x)
    return self.silu(normed), normed


@case("batch_norm")
def intermediate_is_stored(self, x, y):
    self.last = normed = self.bn(x)
    return self.relu(normed) + self.last


@case("batch_norm")
def intermediate_is_captured(self, x, y):
    normed = self.bn(x)
    return self.silu(normed) + (lambda: normed)()


@case("batch_norm + silu + add")
def intermediate_leaves_a_branch(self, x, y):
    if y is not None:
        normed = self.bn(x)
        x = self.silu(normed)
    return x + normed


@case("batch_norm + silu", "batch_norm + silu + add")
def intermediate_goes_round_a_loop(self, x, y):
    for turn in range(2):
        if turn:
            y = y + normed  # noqa: F821
        normed = self.bn(x)
        x = self.silu(normed)
    return x + y


@case("batch_norm")
def input_changes_before_the_chain_ends(self, x, y):
    with torch.no_grad():
        return self.bn(x) + doubled_in_place(x)


@case()
def gate_changes_before_the_product(self, x, y):
    return self.silu(x) * doubled_in_place(x)


@case("bias + batch_norm + add")
def residual_changes_before_the_activation(self, x, y):
    total = self.bn(self.conv(x)) + y
    doubled_in_place(y)
    return self.silu(total)


@case("bias + batch_norm + add")
def residual_changes_after_a_smooth_activation(self, x, y):
    out = self.silu(self.bn(self.conv(x)) + y)
    return out, doubled_in_place(y)


@case("bias + relu + dropout + add")
def input_of_a_relu_changes_afterwards(self, x, y):
    x = self.conv(x)
    out = self.drop(F.relu(x)) + y
    x += out
    return x


@case("batch_norm + silu + mul")
def state_is_replaced_while_its_method_waits_for_arguments(self, x, y):
    self.state = x
    return self.state.mul(self.silu(self.bn(self.remember(y))))


@case("add + mul + layer_norm")
def sum_changes_before_the_norm(self, x, y):
    total = x + y
    total.mul_(x)
    return self.norm(total)


@case("dropout", "layer_norm")
def adds_into_an_argument(self, x, y):
    y += self.drop(x)
    return self.norm(y)


@case("dropout")
def activation_writes_to_an_argument(self, x, y):
    return self.drop(self.relu(x))


@case("dropout + add")
def dropout_may_return_the_argument_that_is_then_added_to(self, x, y):
    out = self.drop(x)
    out += y
    return out


@case("bias + batch_norm", "softplus + silu")
def a_helper_changes_a_setting_inside_the_chain(self, x, y):
    out = self.bn(self.conv(x))
    self.add_gate()
    if self.gate is not None:
        out = self.gate(out)
    return self.silu(out)


@case("layer_norm")
def leaves_a_loop_with_the_value_that_a_matmul_read(self, x, y):
    for turn in range(2):
        x = self.norm(x)
        if turn:
            y = self.linear(x)
            break
        x = y
    return x, y


@case()
def loss_with_an_assignment_expression(self, x, y):
    if y is not None:
        loss = F.cross_entropy(x, target := y.softmax(1))
    return loss, target


@case("bias + batch_norm", "batch_norm + exp + add")
def one_norm_on_both_branches(self, x, y):
    return self.bn(self.conv(x)) + self.bn(y).exp()


@case("bias + batch_norm")
def leaves_before_the_chain_ends(self, x, y):
    normed = self.bn(self.conv(x))
    if y is not None:
        return y
    return self.silu(normed)


@case("bias + batch_norm")
def no_grad_starts_inside_the_chain(self, x, y):
    normed = self.bn(self.conv(x))
    with torch.no_grad():
        return self.silu(normed)


@case("bias + dropout")
def another_mask_is_drawn_while_a_dropout_waits(self, x, y):
    return self.drop(self.conv(x)) + torch.rand_like(y)


@case("dropout + add")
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


@case("bias + add + layer_norm")
def relies_on_the_layout_of_a_sum(self, x, y):
    x = x.transpose(1, 2).contiguous().transpose(1, 2)
    total = x + self.conv(y)
    return self.norm(total), total.transpose(1, 2).view(-1)


@case("dropout + add + layer_norm + relu")
def functional_layers(self, x, y):
    return F.relu(self.norm(F.dropout(x, p=0.25, training=self.training) + y), inplace=True)


@case("batch_norm + leaky_relu", "layer_norm + leaky_relu")
def activation_with_other_arguments(self, x, y):
    return F.leaky_relu(self.bn(x), 0.2), F.leaky_relu(self.norm(x), negative_slope=0.2)


@case("batch_norm + silu")
def python_keeps_running(self, x, y, *, extra=None):
    self.calls += 1
    x = x * self.calls if x.sum() > 0 and extra is None else x
    return self.silu(self.bn(x))


@case("bias + batch_norm + silu")
@torch.no_grad()
def decorated(self, x, y):
    return self.silu(self.bn(self.conv(x)))


@case("layer_norm")
def matmul_runs_with_autocast_off(self, x, y):
    normed = self.norm(x)
    with torch.autocast("cpu", enabled=False):
        return self.linear(normed)


@case("layer_norm")
def looks_at_the_type_before_a_matmul(self, x, y):
    normed = self.norm(x)
    return self.linear(normed).to(normed.dtype)


@case("batch_norm", "batch_norm + add")
def reads_the_statistics_before_and_after_their_update(self, x, y):
    before = x - self.bn.running_mean[:, None]
    out = self.bn(y)
    after = self.bn.running_var[:, None] * self.bn.num_batches_tracked
    return before, out, self.bn(x) + after


@case("layer_norm")
def weight_changes_after_the_norm_has_read_it(self, x, y):
    weight = torch.ones(6)
    out = F.layer_norm(x, (6,), weight)
    weight.mul_(2)
    return out


@case("bias + mul + add")
def mask_changes_after_it_was_applied(self, x, y):
    mask = x.new_empty(3, 1, 1).bernoulli_(0.5)
    out = self.conv(x) * mask + y
    mask.add_(1)
    return out.detach(), mask


@case("bias + silu")
def a_view_sees_a_write_to_its_base(self, x, y):
    out = F.silu(self.conv(x))
    row = out[0]
    out += y
    return row


@case("layer_norm")
def a_list_of_sizes_changes_after_the_view(self, x, y):
    sizes = [3, 24]
    out = self.norm(x).view(sizes)
    sizes.append(1)
    return out, self.norm(y)[[0, 2]]


@case("layer_norm")
def an_error_is_caught_while_a_norm_waits(self, x, y):
    out = self.norm(x)
    with contextlib.suppress(RuntimeError):
        out = out + y[..., :5]
    return out


@case("layer_norm")
def an_error_is_caught_before_a_waiting_value_is_replaced(self, x, y):
    with contextlib.suppress(RuntimeError):
        out = self.norm(x)
        out = y.softmax(0) + y[..., :5]
    return out


@case("layer_norm")
def looks_a_function_up_by_name(self, x, y):
    return globals()["doubled_in_place"](self.norm(x).clone())


@case("layer_norm")
def asks_for_a_legacy_type(self, x, y):
    return x if isinstance(self.norm(x), (int, torch.FloatTensor)) else y


@case("batch_norm")
def picks_from_the_statistics(self, x, y):
    return self.bn(x), self.bn.running_var[[0, 1]]


@case("bias + tanh + batch_norm + dropout + add")
def an_unused_result_still_draws_and_updates(self, x, y):
    out = self.conv(x).tanh()
    self.drop(self.bn(out))
    return out + y, torch.rand(())


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_fuses_only_what_is_safe(name, training, planned):
    forward, wanted = CASES[name]
    model = block(forward).train(training)
    twin = compare.fused_copy(model)
    for _ in range(2):
        compare.assert_same_step(model, twin, inputs())
    assert not training or list(dict.fromkeys(planned)) == wanted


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
    torch.testing.assert_close(got, wanted, rtol=0.02, atol=0.05)


def test_del_frees_a_tensor():
    def forward(self, x, y):
        out = self.norm(x + y).softmax(0)
        seen = weakref.ref(out)
        del out
        return seen()

    assert compare.fused_copy(block(forward))(*inputs()) is None


def test_a_warning_names_the_models_own_file():
    def forward(self, x, y):
        warnings.warn("deprecated", stacklevel=1)
        return self.norm(x + y)

    model = compare.fused_copy(block(forward))
    with pytest.warns(UserWarning, match="deprecated") as caught:
        model(*inputs())
    assert caught[0].filename == __file__


def test_a_private_method_of_another_object_is_found():
    class Pair(Parts):
        def __doubled(self, x):
            return x * 2

        def forward(self, x, other):
            return other.__doubled(self.norm(x + 1))

    model, (x, _) = Pair(), inputs()
    torch.testing.assert_close(compare.fused_copy(model)(x, model), model(x, model))


def test_a_tensor_that_another_objects_method_gets_has_its_whole_gradient(planned):
    def forward(self, x, store):
        total = x + self.linear(x)
        out = (self.linear(self.norm(total)) + self.linear(total)).softmax(0)
        store.add(total)
        return out

    compare.fused_copy(block(forward))(inputs()[0], set())
    assert planned == ["bias + add", "layer_norm", "bias + add"]


def test_a_frozen_branch_gets_no_result_of_a_kernel_that_trains(planned):
    def forward(self, x, y):
        total = x + y
        return self.norm(total), self.linear(total)

    model = compare.fused_copy(block(forward))
    model.linear.requires_grad_(False)
    assert not model(*inputs())[1].requires_grad
    assert planned == ["layer_norm"]


def test_scheduled_bounds_slopes_and_exponents_share_a_formula(monkeypatch):
    def forward(self, x, y):
        gate = self.norm(x).sigmoid() ** self.number
        return F.leaky_relu(y, self.number).clamp(max=self.number) * gate

    texts, bound = set(), row_norm.bound
    monkeypatch.setattr(row_norm, "bound", lambda f, norm: texts.add(f.text) or bound(f, norm))
    model = block(forward)
    twin = compare.fused_copy(model)
    for number in (0.3, 0.4):
        model.number = twin.number = number
        compare.assert_same_step(model, twin, inputs())
    assert len(texts) == 1


def test_a_layer_whose_result_is_unused_gets_no_gradient():
    def forward(self, x, y):
        x = self.norm(x)
        return self.silu(self.gate(x)), self.silu(self.up(x))

    model = block(forward)
    model.gate, model.up = nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False)
    twin = compare.fused_copy(model)
    twin(*inputs())[0].sum().backward()
    assert twin.up.weight.grad is None


def test_a_method_that_changes_its_own_mode_returns_whole_gradients(planned):
    def forward(self, x, y):
        total = x + self.linear(x)
        out = self.norm(total).softmax(0)
        if self.mode == "first":
            self.mode = "later"
            if self.mode == "later":
                return out, total
        return out

    model = compare.fused_copy(block(forward))
    model.mode = "first"
    model(*inputs())
    assert planned == ["bias + add", "layer_norm"]
