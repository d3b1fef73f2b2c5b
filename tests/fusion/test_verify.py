"""`verify` accepts rounding, finds faults, says what ran, and leaves no trace."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedopt
from fusedopt.fusion.findings import NORM, ROTARY
from fusedopt.fusion.runtime import subclasses
from fusedopt.nn.core.operator import Operator
from tests.fusion import compare
from tests.fusion.patterns import test_rotary as rotations


class Block(nn.Module):
    """Every source of randomness and of state that a step may have."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(16, 16), nn.LayerNorm(16), nn.Dropout(0.25)
        self.statistics, self.reentrant, self.calls = nn.BatchNorm1d(16), reentrant, []
        self.register_buffer("steps", torch.zeros(()))

    def branch(self, x):
        return self.norm(x + self.drop(self.linear(x)))

    def forward(self, x, scale=1.0):
        self.calls.append(1)
        self.steps, self.latest = self.steps + 1, x
        x = F.dropout(x * scale * (1 + random.random() + np.random.rand()), 0.5)
        if self.reentrant is None:
            x = self.branch(x)
        else:
            x = checkpoint(self.branch, x, use_reentrant=self.reentrant)
        kept = x.new_empty(len(x), 1).bernoulli_(0.7)  # as DropPath draws it
        return {"features": self.statistics(x * kept), "extras": [x.argmax(1), None]}


def built(device, **options):
    model = compare.shaken(Block(**options)).to(device)
    return model, torch.randn(24, 16, device=device, requires_grad=True)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_dropout_matches_also_where_it_is_recomputed(reentrant, device, kernels):
    model, x = built(device, reentrant=reentrant)
    fusedopt.fuse(model)
    result = fusedopt.verify(model, x, scale=2.0)
    assert result, result
    names = "output['extras'][0]", "inputs[0].grad", "norm.bias.grad", "statistics.running_var"
    assert result.differences.keys() >= set(names)
    assert 0 < result.differences["linear.weight.grad"].bound < 1e-4
    assert (
        result.kernels.keys() >= {"norm", "statistics"}
        and not result.in_torch
        and "agree on all" in str(result)
    )


def state_of(model, x):
    attributes = [{name: id(value) for name, value in vars(m).items()} for m in model.modules()]
    tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), x]
    generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all() * x.is_cuda]
    return (
        (attributes, list(map(type, model.modules())), list(map(id, model.parameters()))),
        ([t.tolist() for t in tensors + generators], len(model.calls), x.grad),
        (random.getstate(), np.random.get_state()[2]),
    )


@pytest.mark.parametrize("fused", [False, True])
def test_it_leaves_no_trace_even_if_the_model_raises(fused, device, kernels):
    (model, x), fired = built(device), []
    model(x.detach())["features"].square().sum().backward()
    model.linear.weight.register_post_accumulate_grad_hook(fired.append)
    if fused:
        fusedopt.fuse(model)
    before = state_of(model, x)
    assert fusedopt.verify(model, x).kernels
    with pytest.raises(RuntimeError):
        fusedopt.verify(model, x[:, :3])
    assert state_of(model, x) == before and not fired


FAULTS = {
    "value": (lambda y: y * 1.0002, "output['features']"),
    "gradient": (lambda y: y + (y - y.detach()) * 2e-4, "linear.weight.grad"),
    "one NaN": (lambda y: y.index_fill(0, y.new_zeros(1).long(), torch.nan), "output['features']"),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize(("fault", "name"), FAULTS.values(), ids=FAULTS)
def test_a_small_fault_in_an_operator_is_found(fault, name, references, monkeypatch):
    (model, x), call = built("cpu"), Operator.__call__

    def faulty(operator, *arguments):
        results = call(operator, *arguments)
        return list(map(fault, results)) if operator.name == "channel_norm" else results

    assert fusedopt.verify(model, x)
    monkeypatch.setattr(Operator, "__call__", faulty)
    result = fusedopt.verify(model, x)
    assert not result and name in result.mismatches and f"{result.mismatches[0]}: " in str(result)


def test_under_autocast_the_bound_follows_the_type(device, kernels):
    model, x = built(device)
    with torch.autocast(device.type, torch.bfloat16):
        result = fusedopt.verify(model, x)
    assert 1e-3 < result.differences["linear.weight.grad"].bound < 0.1
    assert result, result


@pytest.mark.cpu_only
@pytest.mark.parametrize("rotate", rotations.LAUNCHES, ids=lambda function: function.__name__)
def test_each_rotation_that_torch_runs_is_seen(rotate):
    result = fusedopt.verify(rotations.attention(rotate), *rotations.inputs())
    assert ROTARY in result.in_torch[""] and "No kernel ran" in str(result)


class Decomposed(nn.Module):
    def forward(self, x):
        return x / (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()


def test_norms_that_a_hook_or_an_exclusion_leaves_to_torch_are_named(device, kernels):
    model = nn.Sequential(nn.LayerNorm(16), Decomposed(), nn.GroupNorm(2, 16)).to(device)
    fusedopt.fuse(model, exclude=["1", "2"])
    result = fusedopt.verify(model, torch.randn(24, 16, device=device))
    assert result.in_torch == {"1": [NORM], "2": [NORM]} and len(result.kernels) == 1


@pytest.mark.cpu_only
def test_a_linear_loss_may_leave_out_the_logits(references):
    from tests.fusion import models

    model = models.FAMILIES["llama"].build(0.0)
    fusedopt.fuse(model, linear_loss=True)
    result = fusedopt.verify(model, **models.tokens())
    assert result and "output['loss']" in result.differences and subclasses.is_fused(model)
    assert "output['logits']" not in result.differences


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (print, TypeError, "Module"),
        (nn.Linear(2, 2, device="meta"), ValueError, "meta"),
        (nn.Identity(), ValueError, "no tensor"),
    ],
)
def test_what_cannot_be_compared_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        fusedopt.verify(model, None)
