"""A checkpoint repeats a forward pass faithfully, although a hook has turned chains off in it."""

import contextlib
import copy
import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.runtime.compat import torch_checkpoint
from tests.fusion import compare
from tests.fusion.models import FAMILIES, images

pytestmark = pytest.mark.gpu  # and no back end is forced: small layers are torch's by default


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout, self.norm = nn.Linear(16, 16), dropout, nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(x + self.dropout(self.linear(x)))


class Functional(Block):
    def forward(self, x):
        return self.norm(x + F.dropout(self.linear(x), 0.1, self.training))


class Transposed(Block):
    def forward(self, x):
        branch = self.dropout(self.linear(x.transpose(0, 1)).transpose(0, 1))
        return self.norm(x + branch) + self.dropout(F.gelu(x.transpose(1, 2))).transpose(1, 2)


class ChannelsLast(nn.Module):
    """torch's instance norms give a contiguous result, and fusedopt's keep the layout."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.InstanceNorm1d(5), nn.Dropout(0.1)

    def forward(self, x):
        x = x.mT.contiguous().mT
        first = self.dropout(self.norm(x))
        second = self.dropout(F.instance_norm(x))
        return first + second


def sequences():
    return (torch.randn(2, 5, 16),)


CASES = {
    "module": (lambda: Block(nn.Dropout(0.1)), sequences),
    "fusedopt's module": (lambda: Block(fusedopt.nn.Dropout(0.1)), sequences),
    "in place": (lambda: Block(nn.Dropout(0.1, inplace=True)), sequences),
    "function": (lambda: Functional(None), sequences),
    "transposed": (lambda: Transposed(nn.Dropout(0.1)), sequences),
    "in a callee": (lambda: FAMILIES["encoder_layer"].build(0.1), sequences),
    "after a channel norm": (lambda: FAMILIES["sequential"].build(0.1)[:4], images),
    "after a norm with a layout of its own": (ChannelsLast, sequences),
}


@contextlib.contextmanager
def hooks_on_each(model):
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(lambda *_: None))
        yield


def hook_on_all(model):
    return nn.modules.module.register_module_forward_hook(lambda *_: None)


def gradients(model, x, watch, **options):
    torch.manual_seed(1)
    model.zero_grad()
    x = x.clone().requires_grad_()
    with watch(model):
        y = checkpoint(model, x, **options) if options else model(x)
    y.backward(compare.oracle.upstream_for([y])[0])
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("watch", [hooks_on_each, hook_on_all])
@pytest.mark.parametrize("name", CASES)
def test_a_hook_during_forward_alone_changes_no_gradient(name, watch, device):
    build, inputs = CASES[name]
    model, x = build().to(device), inputs()[0].to(device)
    assert any(" + dropout" in c or "dropout + " in c for c in fusedopt.fuse(model).fused[""])
    wanted = gradients(model, x, contextlib.nullcontext)
    for twin, reentrant in ((model, False), (model, True), (copy.deepcopy(model), True)):
        got = gradients(twin, x, watch, use_reentrant=reentrant)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


class Mixed(Block):
    def forward(self, x, y):
        first = self.norm(y + self.dropout(x))
        second = self.norm(self.dropout(x) + y)
        third = self.dropout(F.gelu(x)) + y
        return first, second, third, y + self.dropout(x), self.dropout(self.bn(x) + y)


@pytest.mark.parametrize("shape", [(2, 8, 16), (2, 8, 2, 16)], ids=str)
def test_a_mask_is_the_same_with_its_chain_off_in_every_layout(shape, device):
    model = Mixed(nn.Dropout(0.1))
    model.bn = (nn.BatchNorm1d if len(shape) == 3 else nn.BatchNorm2d)(8)
    assert len(fusedopt.fuse(model.to(device)).fused[""]) == 5
    dense = torch.randn(shape, device=device)
    for order in itertools.permutations(range(len(shape))):
        x = torch.empty_permuted(shape, order, device=device).normal_()
        for given in ((x, dense), (dense, x), (x, x)):
            results = []
            for watch in (contextlib.nullcontext, hooks_on_each):
                torch.manual_seed(1)
                with watch(model), torch.no_grad():
                    results.append(model(*given))
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_stride=True)


def test_passes_with_and_without_a_hook_can_share_a_backward_pass(device, launched):
    model, x = compare.fused_copy(Block(nn.Dropout(0.1))).to(device), sequences()[0].to(device)
    first = checkpoint(model, x, use_reentrant=False)
    with hooks_on_each(model):
        second = checkpoint(model, x, use_reentrant=False)
    (first + second + checkpoint(model, x, use_reentrant=False)).sum().backward()
    assert launched == {"dropout_add_row_norm": 4, "dropout": 2, "row_norm": 2}
    del first, second
    gc.collect()
    assert not torch_checkpoint.HOOKED
