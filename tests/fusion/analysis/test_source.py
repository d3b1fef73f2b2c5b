"""Classes and functions that use Python's less common features, which must keep their meaning."""

import copy
import functools
import importlib.util
import inspect
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedopt
from tests.fusion import compare
from tests.fusion.blocks import OptionalKernel, Parts, block, chains, inputs, residual_block

pytestmark = pytest.mark.usefixtures("references")


class Private(Parts):
    def __scaled(self, x):
        return x * 2

    def forward(self, x, y):
        super().add_gate()
        normed = self.norm(y)
        return self.__scaled(self.silu(self.bn(x))), self.linear(normed), self.__scaled(normed)


def test_private_names_and_super_work():
    model = Private()
    twin = copy.deepcopy(model)
    assert chains(twin) == ["batch_norm + silu"]
    compare.assert_same_step(model, twin, inputs(), torch.bfloat16)


def test_a_wrapper_that_outlives_unfuse_runs_the_original_code(launched):
    def forward(self, x, y):
        return self.conv(F.silu(x) * y)

    model = compare.fused_copy(block(forward))
    model.__class__ = type("Wrapped", (type(model),), {"forward": type(model).forward})
    fusedopt.unfuse(model)
    model(*inputs())
    assert not launched


class Forwarding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.add_module("inner", inner)

    def __setattr__(self, name, value):
        setattr(self.inner, name, value)

    def forward(self, x):
        return self.inner(x)


def test_a_wrapper_that_passes_assignments_on_leaves_its_module_its_class():
    model = Forwarding(nn.Tanh())
    for change in (fusedopt.fuse, fusedopt.unfuse):
        change(model)
        assert type(model.inner) is nn.Tanh


class Placeholder(nn.Module):
    def forward(self, x):
        """Left for later."""


def test_a_forward_with_no_code_is_left():
    assert fusedopt.fuse(Placeholder()).left == {"": "nothing to fuse"}


def binds_arguments(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        return function(*args, **kwargs) + given["y"]

    return wrapper


def test_a_decorator_still_sees_the_signature_of_what_it_wraps():
    model = block(binds_arguments(torch.enable_grad()(residual_block)))
    twin = copy.deepcopy(model)
    assert chains(twin)
    compare.assert_same_step(model, twin, inputs())


def test_a_childs_globals_are_not_looked_up_in_its_parent():
    def forward(self, x, y):
        return self.child(self.norm(x))

    model = block(forward)
    model.child = OptionalKernel()
    compare.assert_same_step(model, compare.fused_copy(model), inputs(), torch.bfloat16)


TEXT = """from torch import nn
class Model(nn.Sequential):
    def forward(self, x):
        if self.training:
            x = x + 1
        x = x * 2
        return self._modules["1"](self._modules["0"](x))
"""


@pytest.mark.parametrize(
    "edit", [("* 2", "* 3"), ("* 2", "* 2.0"), ("x = x * 2", "    x = x * 2")], ids=str
)
def test_code_whose_source_is_missing_or_stale_is_left_and_reported(edit, tmp_path):
    path, scope = tmp_path / "stale.py", {}
    path.write_text(TEXT)
    spec = importlib.util.spec_from_file_location("stale", path)
    spec.loader.exec_module(stale := importlib.util.module_from_spec(spec))
    path.write_text(TEXT.replace(*edit))
    exec(TEXT, scope)
    for cls, reason in ((stale.Model, "differs"), (scope["Model"], "not available")):
        model = cls(nn.BatchNorm1d(4), nn.ReLU())
        report = fusedopt.fuse(model)
        assert type(model) is cls and reason in report.left[""] and reason in str(report)
        assert report.fused == {"0": ["batch_norm"]}


@pytest.mark.parametrize("whose", ["own", "child's"])
def test_code_that_is_reloaded_in_place_takes_effect(whose):
    """IPython's autoreload keeps a function and swaps its code."""

    def forward(self, x, y):
        return self.act(self.bn(x))

    def edited(self, x, y=None):
        return x * 3

    class Act(nn.Module):
        def forward(self, x):
            return F.silu(x)

    model = block(forward)
    model.act = Act()
    twin = copy.deepcopy(model)
    assert chains(twin) == ["batch_norm + silu"]
    function = forward if whose == "own" else Act.forward
    function.__code__, function.__defaults__ = edited.__code__, edited.__defaults__
    compare.assert_same_step(model, twin, inputs())
    assert "batch_norm + silu" not in chains(twin)


class Chooses(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.second = kind, nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        if self.kind == "causal-self {flag} {0} \\1 'x\"":
            return self.first(x)
        else:
            return self.second(x).exp() * x


def test_strings_in_a_childs_code_stay_as_they_are():
    def forward(self, x, y):
        return self.child(self.norm(x))

    model = block(forward)
    model.child = Chooses("causal-self {flag} {0} \\1 'x\"")
    twin = copy.deepcopy(model)
    assert chains(twin) == ["layer_norm + cast"]
    with torch.autocast("cpu"), compare.Calls(F.linear) as linear:
        got, wanted = (each(*[torch.ones(2, 6).cumsum(1)] * 2) for each in (twin, model))
    assert torch.equal(got, wanted) and linear.arguments[0][0].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["self", "{flag} \\g<0>", 'it\'s "so"\n', np.str_("numpy")])
def test_a_sequentials_children_may_have_any_name(name):
    parts = {name: nn.BatchNorm1d(4), f"{name}!": nn.SiLU()}
    model = nn.Sequential(OrderedDict(parts))
    twin = copy.deepcopy(model)
    assert chains(twin) == ["batch_norm + silu"]
    compare.assert_same_step(model, twin, inputs()[:1])


def test_each_class_has_its_own_allowance_of_compilations():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for layer in (nn.LayerNorm(6), nn.RMSNorm(6)):
            twin, x = compare.fused_copy(layer), torch.randn(2, 6)
            twin.compile(backend="eager", fullgraph=True)
            torch.testing.assert_close(twin(x), layer(x))
