"""Heads and losses as people write them by hand, and code that only looks like those."""

import copy
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedopt
from fusedopt.fusion import instances
from fusedopt.fusion.runtime import losses
from fusedopt.fusion.runtime.accuracy import TokenAccuracy
from tests.fusion import blocks

pytestmark = pytest.mark.cpu_only
CLASSES, CAP = 7, 2.0


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.squash, self.cap, self.width = nn.Linear(6, CLASSES), nn.Tanh(), 2.0, 6
        self.offsets, self.gain = nn.Parameter(torch.randn(CLASSES)), nn.Parameter(torch.ones(()))
        self.criterion = nn.CrossEntropyLoss(torch.rand(CLASSES), ignore_index=-1)
        self.ours = fusedopt.nn.CrossEntropyLoss(ignore_index=-1, z_loss=0.1, softcap=3.0)

    def score(self, x, targets):
        logits = self.head(x)
        return self.criterion(logits.view(-1, CLASSES), targets.view(-1)), logits

    def get_cap(self):
        return self.cap


def soft_cap(values, cap):
    return values if cap is None else cap * torch.tanh(values / cap)


def global_cap(values):
    return CAP * torch.tanh(values / CAP)


def nano_gpt(self, x, targets=None):
    if targets is not None:
        logits = self.head(x)
        loss = F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)
    else:
        logits, loss = self.head(x[:, [-1], :]), None
    return logits, loss


def unpacked_shape(self, x, targets=None):
    logits = self.head(x)
    if targets is None:
        loss = None
    else:
        batch, length, classes = logits.shape
        logits = logits.view(batch * length, classes)
        targets = targets.view(batch * length)
        loss = F.cross_entropy(logits, targets, None, None, -1)
    return logits, loss


def sliced_and_capped(self, x, targets=None):
    cap = 15
    logits = self.head(x)[..., :5].float()
    logits = cap * torch.tanh(logits / cap)
    if targets is None:
        return logits
    return F.cross_entropy(logits.reshape(-1, 5), targets.view(-1), ignore_index=-1)


def shifted(self, x, targets):
    logits = self.head(x).to(torch.float32) / math.sqrt(self.width)
    early = logits[..., :-1, :].contiguous()
    late = targets[..., 1:].to(early.device)
    loss = self.criterion(early.flatten(0, 1), late.reshape(-1))
    rest = (logits,)
    return (loss,) + rest if loss is not None else rest  # noqa: RUF005


def transposed(self, x, targets):
    logits = -self.squash(F.linear(x, self.head.weight))
    loss = nn.CrossEntropyLoss(ignore_index=-1, reduction="none")(logits.transpose(1, 2), targets)
    return {"loss": loss, "logits": logits}


def by_a_helper(self, x, targets):
    logits = x @ self.head.weight.T
    cap = getattr(self, "cap", None)
    if cap is not None:
        logits = soft_cap(logits, cap)
    logits *= 0.5
    return self.ours(logits.view(-1, CLASSES), targets.view(-1))


def masked_with_a_bias(self, x, targets):
    logits = self.head(x) + self.offsets
    logits = logits * torch.sigmoid(logits)
    kept = targets >= 0
    return F.cross_entropy(logits[kept], targets[kept])


def decided_on_each_call(self, x, targets):
    logits = self.head(x)
    if (cap := self.get_cap()) is not None:
        logits = cap * torch.tanh(logits / cap)
    if logits.shape[1] > 3:
        flat, wanted = logits[..., 1:, :][targets[:, 1:] >= 0], targets[:, 1:][targets[:, 1:] >= 0]
    else:
        flat, wanted = logits.flatten(0, 1), targets.flatten()
    return self.criterion(flat, wanted), logits


def returned_in_one_branch(self, x, targets):
    extra = x
    logits = self.head(x)
    if x.dim() == 2:
        extra = logits
    return self.criterion(logits.view(-1, CLASSES), targets.view(-1)), extra


def read_by_a_metric(self, x, targets):
    logits = self.head(x)
    return self.criterion(logits.view(-1, CLASSES), targets.view(-1)), logits.argmax(-1)


def read_from_the_output(self, x, targets):
    logits = self.head(x)
    scores = blocks.Scores(self.criterion(logits.view(-1, CLASSES), targets.view(-1)), logits)
    return scores.loss + scores.logits.mean()


def read_from_a_helper(self, x, targets):
    loss, logits = self.score(x, targets)
    return loss, logits.argmax(-1)


def scaled_then_overwritten(self, x, targets):
    raw = self.head(x)
    loss = F.cross_entropy((raw / self.cap).view(-1, CLASSES), targets.view(-1), ignore_index=-1)
    raw[..., 0] = -1e4
    return loss, raw.argmax(-1)


def viewed_then_overwritten(self, x, targets):
    raw = self.head(x)
    loss = F.cross_entropy(raw.float().view(-1, CLASSES), targets.view(-1), ignore_index=-1)
    raw.mul_(2)
    return loss, raw


def read_through_an_alias(self, x, targets):
    logits = self.head(x)
    loss = self.criterion(logits.view(-1, CLASSES), targets.view(-1))
    kept = logits
    return loss, kept + 1


def read_by_a_closure(self, x, targets):
    logits = self.head(x)
    loss = self.criterion(logits.view(-1, CLASSES), targets.view(-1))
    return loss, [logits[row] for row in range(2)]


def input_overwritten(self, x, targets):
    hidden = x * 2
    logits = F.linear(hidden, self.head.weight.detach())
    hidden = hidden.zero_()
    return self.criterion(logits.view(-1, CLASSES), targets.view(-1))


def alias_overwritten(self, x, targets):
    logits = self.head(x)
    flat = logits.view(-1, CLASSES)
    logits /= 2
    return self.criterion(flat, targets.view(-1))


def learned_gain(self, x, targets):
    return self.criterion((self.head(x) * self.gain).view(-1, CLASSES), targets.view(-1))


def helper_reads_a_global(self, x, targets):
    return self.criterion(global_cap(self.head(x)).view(-1, CLASSES), targets.view(-1))


def labels_decided_late(self, x, targets):
    logits = self.head(x)
    targets = targets if x.dim() == 2 else None
    if targets is not None:
        return self.criterion(logits, targets)
    return logits


def in_a_loop(self, x, targets):
    total = 0
    for row in range(2):
        total = total + self.criterion(self.head(x[row]), targets[row])
    return total


def a_tensor_at_run_time(self, x, targets):
    temperature = x.std()
    logits = torch.tanh(self.head(x)) / temperature * 2
    return self.criterion(logits.view(-1, CLASSES), targets.view(-1))


def classes_reordered(self, x, targets):
    logits = self.head(x)
    logits = logits[..., [3, 2, 1, 0, 4, 5, 6]].permute(1, 0, 2) / self.cap
    return self.criterion(logits.reshape(-1, CLASSES), targets.reshape(-1))


def both(forward, linear_loss=True):
    """A model, its fused twin, and that one's plan."""
    model = type("Model", (Parts,), {"forward": forward})()
    fusedopt.fuse(twin := copy.deepcopy(model), linear_loss=linear_loss)
    return model, twin, instances.fuse_module(twin, linear_loss)


def step(model):
    """The tensors of the result, and the gradients of the first one."""
    torch.manual_seed(0)
    x, targets = torch.randn(2, 4, 6, requires_grad=True), torch.randint(5, (2, 4))
    targets[1, 2] = -1
    leaves = torch.utils._pytree.tree_leaves(model(x, targets))
    loss = min((leaf for leaf in leaves if leaf is not None), key=torch.Tensor.dim)
    grads = torch.autograd.grad(loss.sum(), [x, *model.parameters()], allow_unused=True)
    return leaves, [loss, *grads]


@pytest.fixture
def linear_losses(references):
    with mock.patch.object(losses, "linear_loss", wraps=losses.linear_loss) as spy:
        yield spy


SERVED = [nano_gpt, unpacked_shape, sliced_and_capped, shifted, transposed, by_a_helper]


@pytest.mark.parametrize("forward", [*SERVED, masked_with_a_bias, decided_on_each_call])
def test_the_linear_loss_makes_no_logits(forward, linear_losses):
    model, twin, plan = both(forward)
    assert "linear + cross_entropy" in plan.labels and not plan.misses
    leaves, got = step(twin)
    assert linear_losses.call_count == 1
    assert all(leaf is None or leaf is got[0] for leaf in leaves)
    torch.testing.assert_close(got, step(model)[1])
    torch.testing.assert_close(step(twin.eval()), step(model))


@pytest.mark.parametrize("forward", SERVED)
def test_it_compiles_as_one_graph(forward):
    model, twin, _ = both(forward)
    torch.compiler.reset()
    twin.compile(backend="eager", fullgraph=True)
    with TokenAccuracy() as accuracy:
        leaves, got = step(twin)
    assert all(leaf is None or leaf is got[0] for leaf in leaves)
    torch.testing.assert_close(got, step(model)[1])
    assert accuracy.total == (5 if forward is shifted else 7)


@pytest.mark.parametrize("forward", [nano_gpt, unpacked_shape, sliced_and_capped])
def test_without_labels_the_logits_are_made(forward):
    model, twin, _ = both(forward)
    x = torch.randn(2, 4, 6)
    torch.testing.assert_close(twin(x), model(x))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (read_by_a_metric, "something else reads the logits"),
        (read_from_the_output, "something else reads the logits"),
        (read_from_a_helper, "something else reads the logits"),
        (read_through_an_alias, "something else reads the logits"),
        (read_by_a_closure, "something else reads the logits"),
        (returned_in_one_branch, "something else reads the logits"),
        (input_overwritten, "other code runs between"),
        (alias_overwritten, "changed in place"),
        (learned_gain, "combined with another tensor"),
        (helper_reads_a_global, "more than views and elementwise steps"),
        (labels_decided_late, "whether the loss runs"),
        (in_a_loop, "inside a loop"),
    ],
)
def test_it_is_declined_with_a_reason_where_it_could_change_the_result(
    forward, reason, linear_losses
):
    model, twin, plan = both(forward)
    assert reason in plan.misses[0].reason and "linear + cross_entropy" not in plan.labels
    torch.testing.assert_close(step(twin), step(model))
    assert not linear_losses.called


@pytest.mark.parametrize("forward", [a_tensor_at_run_time, classes_reordered])
def test_what_cannot_be_deferred_after_all_is_computed(forward, linear_losses):
    model, twin, _ = both(forward)
    torch.testing.assert_close(step(twin), step(model))
    assert not linear_losses.called


@pytest.mark.parametrize(
    ("forward", "labels"), [(scaled_then_overwritten, 1), (viewed_then_overwritten, 0)]
)
def test_the_loss_keeps_no_tensor_that_the_method_goes_on_to_overwrite(forward, labels, references):
    model, twin, plan = both(forward, linear_loss=False)
    assert [label for label in plan.labels if "cross_entropy" in label] == [
        "cross_entropy"
    ] * labels
    torch.testing.assert_close(step(twin), step(model))


def test_a_hook_on_the_loss_module_gets_the_logits(references):
    model, twin, _ = both(shifted)
    for each in (model, twin):
        each.criterion.register_forward_hook(lambda module, inputs, loss: loss + inputs[0].sum())
    torch.testing.assert_close(step(twin)[1], step(model)[1])


@pytest.mark.parametrize(
    ("forward", "joins"),
    [(by_a_helper, True), (masked_with_a_bias, True), (transposed, False), (learned_gain, False)],
)
def test_steps_that_only_the_loss_reads_run_inside_it(forward, joins, references):
    model, twin, plan = both(forward, linear_loss=False)
    assert ("elementwise + cross_entropy" in plan.labels) == joins
    with mock.patch.object(losses.api, "cross_entropy", wraps=losses.api.cross_entropy) as spy:
        torch.testing.assert_close(step(twin), step(model))
    assert any(call.kwargs.get("logit_transform") for call in spy.call_args_list) == joins


def test_an_accuracy_with_no_loss_says_so():
    with TokenAccuracy() as accuracy:
        step(type("Model", (Parts,), {"forward": nano_gpt})())
    with pytest.raises(RuntimeError, match="no loss was counted"):
        accuracy.compute()
