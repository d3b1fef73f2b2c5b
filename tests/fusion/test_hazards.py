"""Code that looks like a chain and is not, and things that users do to a model once it is fused."""

import copy
import functools
import importlib.util
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

import fusedopt
from tests.fusion import compare

pytestmark = pytest.mark.usefixtures("references")
SCALE = 1.0


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.ReLU(inplace=True)
        self.linear, self.norm, self.drop = nn.Linear(6, 6), nn.LayerNorm(6), nn.Dropout(0.5)
        self.silu, self.skip, self.gate, self.calls = nn.SiLU(), nn.Identity(), None, 0

    def doubled_in_place(self, x):
        return x.mul_(2)


def block(forward):
    """A model with these parts and this forward."""
    return compare.shaken(type("Block", (Parts,), {"forward": forward})())


def inputs():
    return torch.randn(3, 4, 6), torch.randn(3, 4, 6)


def chains(model):
    return fusedopt.fuse(model).fused.get("", [])


CASES = {}


def case(*wanted):
    def register(forward):
        CASES[forward.__name__] = forward, list(wanted)
        return forward

    return register


@case("batch_norm + add + relu")
def residual_block(self, x, y):
    out = self.bn(self.conv(x))
    if self.gate is not None:
        out = self.gate(out)
    shortcut = self.skip(y) * SCALE
    out += shortcut
    return self.relu(out)


@case("dropout + add + layer_norm + cast")
def transformer_block(self, x, y=None):
    x = y + self.drop(self.conv(x))
    kept = x
    return self.linear(self.norm(x)), kept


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
        return self.bn(x) + self.doubled_in_place(x)


@case()
def gate_changes_before_the_product(self, x, y):
    return self.silu(x) * self.doubled_in_place(x)


@case("batch_norm + add")
def residual_changes_before_the_activation(self, x, y):
    total = self.bn(self.conv(x)) + y
    self.doubled_in_place(y)
    return self.silu(total)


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
    assert not any(hasattr(module, "_fusedopt_base") for module in twin.modules())
    compare.assert_same_step(model, twin, inputs())


@pytest.mark.parametrize(
    "patch",
    [
        lambda model: mock.patch.object(nn.ReLU, "forward", lambda self, x: x.tanh()),
        lambda model: mock.patch.object(nn.BatchNorm1d, "forward", lambda self, x: x * 2),
        lambda model: mock.patch.object(type(model), "forward", lambda self, x, y: self.bn(x)),
        lambda model: mock.patch.dict(globals(), SCALE=3.0),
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
    assert {type(call.args[0]).__name__ for call in calls.call_args_list} == {
        "Block",
        "Conv1d",
        "Identity",
    }


def test_a_watched_matmul_gets_its_input_in_fp32():
    model, seen = compare.fused_copy(block(transformer_block)), []
    with torch.autocast("cpu"), mock.patch.object(F, "linear", wraps=F.linear) as linear:
        model(*inputs())
        model.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0].dtype))
        model(*inputs())
    assert linear.call_args_list[0].args[0].dtype == torch.bfloat16 and seen == [torch.float32]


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


def formula(function, **attributes):
    module = type("Formula", (nn.Module,), {"forward": function})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def tanh_gelu(self, x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + self.cubic * x**3)))


def swish(self, x):
    return x * torch.sigmoid(x)


def swish_in_place(self, x):
    return x.mul_(torch.sigmoid(x))


def clipped_gelu(self, x):
    return F.gelu(x).clamp(max=1e4)


def swish_of_a_global(self, x):
    return x * torch.sigmoid(SCALE * x)


def swish_in_training(self, x):
    return x * torch.sigmoid(x) if self.training else x


def rms(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.tiny) * self.gain


def rms_with_eps_outside(self, x):
    return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.tiny) * self.gain


def rms_of_a_fixed_dimension(self, x):
    return x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + self.tiny) * self.gain


@pytest.mark.parametrize(
    ("function", "attributes", "wanted"),
    [
        (tanh_gelu, {"cubic": 0.044715}, ["gelu_tanh"]),
        (tanh_gelu, {"cubic": 0.0447}, []),
        (swish, {}, ["silu"]),
        (swish_in_place, {}, []),
        (clipped_gelu, {}, []),
        (swish_of_a_global, {}, []),
        (swish_in_training, {}, []),
        (rms, {"tiny": 1e-6}, ["rms_norm"]),
        (rms_with_eps_outside, {"tiny": 1e-6}, []),
        (rms_of_a_fixed_dimension, {"tiny": 1e-6}, []),
    ],
)
def test_a_formula_is_known_by_what_it_computes(function, attributes, wanted):
    gain = {"gain": nn.Parameter(torch.randn(6))} if "tiny" in attributes else {}
    model = formula(function, **attributes, **gain)
    twin, state = copy.deepcopy(model), torch.get_rng_state()
    assert chains(twin) == wanted and torch.equal(state, torch.get_rng_state())
    compare.assert_same_step(model, twin, inputs()[:1])
    for name in attributes:
        for each in (model, twin):
            setattr(each, name, 0.5)
    compare.assert_same_step(model, twin, inputs()[:1])


def test_a_spelled_gelu_keeps_the_fp32_result_of_gpu_autocast():
    model = compare.fused_copy(formula(tanh_gelu, cubic=0.044715))
    with mock.patch("fusedopt.nn.references.autocasting", return_value=True):
        assert model(torch.randn(4).bfloat16()).dtype == torch.float32


class Private(Parts):
    def __scaled(self, x):
        return x * 2

    def forward(self, x, y):
        inherited = super().doubled_in_place
        return self.__scaled(self.silu(self.bn(x))) + inherited(y)


def test_private_names_and_super_work():
    model = Private()
    twin = copy.deepcopy(model)
    assert chains(twin) == ["batch_norm + silu"]
    compare.assert_same_step(model, twin, inputs())


TEXT = """from torch import nn
class Model(nn.Sequential):
    def forward(self, x):
        return self._modules["1"](self._modules["0"](x)) * {}
"""


def test_code_whose_source_is_missing_or_stale_is_left_and_reported(tmp_path):
    path, scope = tmp_path / "stale.py", {}
    path.write_text(TEXT.format(2))
    spec = importlib.util.spec_from_file_location("stale", path)
    spec.loader.exec_module(stale := importlib.util.module_from_spec(spec))
    path.write_text(TEXT.format(3))
    exec(TEXT.format(2), scope)
    for cls, reason in ((stale.Model, "differs"), (scope["Model"], "not available")):
        model = cls(nn.BatchNorm1d(4), nn.ReLU())
        report = fusedopt.fuse(model)
        assert type(model) is cls and reason in report.left[""] and reason in str(report)
        assert report.fused == {"0": ["batch_norm"]}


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


def test_a_model_on_the_meta_device_can_be_fused():
    with torch.device("meta"):
        model = nn.Sequential(formula(rms, tiny=1e-6, gain=nn.Parameter(torch.ones(6))), nn.SiLU())
        assert chains(model) == ["rms_norm + silu"]


def test_a_failure_leaves_nothing_half_fused():
    model = block(residual_block)
    before = [type(module) for module in model.modules()]
    failing = mock.patch("fusedopt.fusion.planning.plan_method", side_effect=KeyboardInterrupt)
    with failing, pytest.raises(KeyboardInterrupt):
        fusedopt.fuse(model)
    assert [type(module) for module in model.modules()] == before


@pytest.mark.parametrize("function", [fusedopt.fuse, fusedopt.unfuse])
def test_anything_but_a_module_is_refused(function):
    with pytest.raises(TypeError, match="Module, but got partial"):
        function(functools.partial(print))
