"""Whatever the Python in a traced function asks, it takes the branch that it takes in torch."""

import functools
import itertools
import math
import warnings
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, initial_seed, is_grad_enabled, nn

from fusedopt import elementwise
from fusedopt.nn import functional as fused
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.pointwise import decorator
from fusedopt.ops import TraceError
from fusedopt.tracing.stand_ins import StandIns

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def formulas(monkeypatch):
    """On a CPU the function itself would run. Run its formulas, and list them."""
    used = []

    def apply(formula, *operands):
        used.append(formula)
        return evaluate(formula, operands)

    monkeypatch.setattr(decorator, "may_use_kernels", lambda tensor: True)
    monkeypatch.setattr(decorator, "apply", apply)
    return used


@pytest.fixture(params=["kept", "traced on each call"])
def reached(request):
    """The function itself, and then one whose code only a call can find."""

    def through_an_object(function):
        holder = SimpleNamespace(function=function)
        return lambda *args: holder.function(*args)

    return through_an_object if request.param != "kept" else lambda function: function


class Subclass(Tensor):
    pass


def tagged(**attributes):
    x = torch.ones(2)
    vars(x).update(attributes)
    return x


X = torch.tensor([-1.5, 2.0])
TENSORS = [X, X.half(), X.bfloat16(), X[0], nn.Parameter(X), X.as_subclass(Subclass)]
QUESTIONS = {
    "dtype is": lambda x, y: x.dtype is torch.half,
    "dtype in": lambda x, y: x.dtype in (torch.half, torch.bfloat16),
    "same dtype": lambda x, y: x.dtype is y.dtype,
    "a temporary's dtype": lambda x, y: (x * y + 1).dtype is torch.float32,
    "finfo": lambda x, y: torch.finfo(x.dtype).max > 1e5,
    "Parameter": lambda x, y: isinstance(x, nn.Parameter),
    "type": lambda x, y: type(y) is Tensor,
    "subclass": lambda x, y: isinstance(y, Subclass),
    "one tensor twice": lambda x, y: x is y,
    "a cast that copies nothing": lambda x, y: x.float() is x,
}


def assert_same(function, calls):
    traced = elementwise(function)
    for arguments in calls:
        torch.testing.assert_close(traced(*arguments), function(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("name", QUESTIONS)
def test_a_question_about_tensors(reached, name):
    question = QUESTIONS[name]
    function = reached(lambda x, y: x * y if question(x, y) else x - y)
    assert_same(function, itertools.product(TENSORS, repeat=2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x * a if type(a) is float else x,
        lambda x, a: x * a if type(a) is float and a > 1 else x + a,
        lambda x, a: x * a if type(1 - a) in (int, float) else -x,
        lambda x, a: x * a if (a > 1) is True else -x,
        lambda x, a: x * a if isinstance(a > 1, bool) and a > 1 else x + a,
        lambda x, a: x * a if repr(a) == "2.0" else -x,
        lambda x, a: x * math.copysign(1, a),
        lambda x, a: (a - x, a) if isinstance(a, float) else (a < x, x),
    ],
)
def test_a_question_about_a_number(reached, function):
    assert_same(reached(function), [(X, a) for a in (0.5, 2.0, 2, np.float64(3), 0.0, -0.0)])


@pytest.mark.parametrize("function", [lambda x: x * getattr(x, "scale", 1), lambda x: x * x.gamma])
def test_an_attribute_of_a_tensor(function):
    assert_same(function, [[tagged(gamma=2)], [tagged(gamma=3, scale=4)], [tagged(gamma=5)]])


@pytest.mark.parametrize(
    ("question", "change"),
    [
        (lambda: torch.is_grad_enabled(), torch.no_grad),
        (lambda: is_grad_enabled(), torch.no_grad),
        (lambda: torch.is_inference_mode_enabled(), torch.inference_mode),
        (lambda: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
        (lambda: torch.backends.mkldnn.enabled, torch.backends.mkldnn.flags),
        (lambda: initial_seed() == 0, lambda: torch.manual_seed(1) and torch.enable_grad()),
        (lambda: F.relu is not torch.abs, lambda: mock.patch.object(F, "relu", torch.abs)),
    ],
)
def test_a_question_about_torchs_state(question, change):
    def function(x):
        return x * 2 if question() else -x

    def results():
        return function(X), elementwise(function)(X), fused.gated_activation(X, 1, function)

    before = results()
    with change():
        after = results()
    assert not torch.equal(before[0], after[0])
    torch.testing.assert_close([before, after], [before[:1] * 3, after[:1] * 3])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.dtype is torch.bfloat16 else x,
        lambda x: x * (x.dtype == torch.half),
        lambda x: -x if x.float().dtype is x.dtype else x,
        lambda x: -x if isinstance(x.dtype, torch.dtype) else x,
    ],
)
def test_an_activation_that_tests_a_dtype_is_refused(reached, function):
    with pytest.raises(TraceError, match="a test of a dtype"):
        fused.layer_norm(X, (2,), activation=reached(function))


def test_an_activation_may_cast_to_a_dtype_that_it_read(reached):
    function = reached(lambda x: (x.float().exp() + x.double()).to((x * 2).dtype))
    for x in TENSORS[:3]:
        assert torch.equal(fused.gated_activation(x, 1, function), function(x))


def test_a_new_float_needs_no_new_formula(reached, formulas):
    def function(x, a, b):
        return a * x + (1 - b) / x.float().to(x.dtype) - (a < x) * b**x if type(x) is Tensor else x

    assert_same(reached(function), [(X, a, a + 0.25) for a in (0.5, 0.3, 2.0)])
    assert len(set(formulas)) == 1


def test_an_ordinary_function_is_traced_once():
    @elementwise
    def function(x, name, scale):
        y = getattr(F, name)(x.float()) * math.sqrt(2 / math.pi) + torch.nn.functional.silu(x)
        return (scale * y).clamp(max=torch.finfo(x.dtype).max).to(x.dtype)

    function(X, "gelu", 0.5)
    with mock.patch.object(StandIns, "run", pytest.fail):
        function(-X, "gelu", 0.25)


class Scaled(nn.Module):
    """Written as the activations of transformers and timm are."""

    eps, offset = 1.0, 0.0

    def __init__(self):
        super().__init__()
        self.scale, self.inner, self.method = 2.0, nn.LeakyReLU(0.5), self.shifted
        self.function = functools.partial(F.gelu, approximate="tanh")

    def shifted(self, x):
        return x + self.offset

    def forward(self, x):
        y = self.scale * self.method(self.inner(x)) + self.function(x)
        return y if self.training else -y


class Configured(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, x):
        return F.leaky_relu(x, self.config.act.slope) + sum(self.config.terms)


def helper(x, scale=0.5):
    return x * np.sqrt(2 / np.pi) * scale


@pytest.mark.parametrize(
    "make",
    [
        *(nn.GELU, nn.SiLU, nn.ReLU6, nn.Softplus, Scaled, lambda: Scaled().shifted),
        lambda: nn.LeakyReLU(0.2),
        lambda: Tensor.relu,
        lambda: nn.Sequential(nn.ReLU(), nn.Sequential(Scaled())),
        lambda: Configured(SimpleNamespace(act=SimpleNamespace(slope=0.5), terms=[1.0, 2.0])),
        lambda settings={"slope": 0.5}: lambda x: x * settings["slope"] + settings.get("shift", 1),
        lambda scale=np.float64(2): lambda x: helper(x) * scale,  # noqa: B008
    ],
)
def test_a_common_activation_is_traced_once(make):
    def results(activation):
        return fused.gated_activation(X, 1, activation), applied(X, activation)

    applied = elementwise(lambda x, activation: activation(x))
    results(make())
    with mock.patch.object(StandIns, "run", pytest.fail):
        torch.testing.assert_close(results(make()), [make()(X)] * 2)


def doubled(module, arguments, result):
    return 2 * result


class WithProperty(Scaled):
    scale = property(lambda self: self.scales[0], lambda self, value: None)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: mock.patch.object(module, "scale", 3.0),
        lambda module: mock.patch.object(module, "training", False),
        lambda module: mock.patch.object(module, "eps", 2.0),
        lambda module: mock.patch.object(module, "forward", torch.tanh),
        lambda module: mock.patch.object(module.inner, "negative_slope", 0.25),
        lambda module: mock.patch.dict(module.function.keywords, approximate="none"),
        lambda module: mock.patch.object(Scaled, "eps", 2.0),
        lambda module: mock.patch.object(Scaled, "offset", 2.0),
        lambda module: mock.patch.object(Scaled, "__call__", lambda self, x: -x),
        lambda module: mock.patch.object(nn.LeakyReLU, "forward", lambda self, x: -x),
        lambda module: mock.patch.object(F, "leaky_relu", lambda x, *_: -x),
        lambda module: module.inner.register_forward_hook(doubled),
        lambda module: nn.modules.module.register_module_forward_hook(doubled),
    ],
)
def test_a_change_to_a_module_is_seen(change):
    def function(x):
        return module(x) + module.eps

    module = Scaled()
    before = elementwise(function)(X)
    with change(module):
        assert not torch.equal(before, function(X))
        assert torch.equal(elementwise(function)(X), function(X))


BY_NAME = Scaled()


def test_a_module_that_is_read_in_a_roundabout_way_is_traced_anew():
    class Rebinding(Scaled):
        def forward(self, x):
            self = self.inner
            return x * self.scale

    computed, rebinding, chain = WithProperty(), Rebinding(), nn.Sequential(nn.Tanh())
    name = "unread"
    for value in (2.0, 3.0):
        computed.scales, rebinding.inner.scale, BY_NAME.unread = [value], value, value
        chain.append(nn.LeakyReLU(value))
        for function in computed, rebinding, chain, lambda x: x * getattr(BY_NAME, name):
            assert torch.equal(elementwise(function)(X), function(X))


def test_a_change_to_a_config_or_a_chain_is_seen():
    config = SimpleNamespace(act=SimpleNamespace(slope=0.5), terms=[1.0])
    chain = nn.Sequential(Configured(config), nn.Tanh())
    for change in (
        lambda: None,
        lambda: setattr(config.act, "slope", 0.25),
        lambda: setattr(config, "act", SimpleNamespace(slope=2.0)),
        lambda: config.terms.append(-0.5),
        lambda: chain.insert(0, chain.pop(1)),
        lambda: chain[0].register_forward_hook(doubled),
    ):
        change()
        assert torch.equal(fused.gated_activation(X, 1, chain), chain(X))


with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
    UNIT = torch.jit.CompilationUnit("def is_vector(x: Tensor) -> bool:\n    return x.dim() > 0\n")
SCRIPTED = SimpleNamespace(tests={"vector": UNIT.is_vector})


@torch.library.custom_op("fusedopt_tests::relu", mutates_args=())
def not_relu(x: Tensor) -> Tensor:
    return x.cos()


def gelu(x):
    """Written as torch's own functions are."""
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(gelu, (x,), x)
    return x * torch.sigmoid(x)


PREDICATES = {
    "repr": lambda x: "meta" in repr(x),
    "str of a temporary": lambda x: "-" in str(x * 2),
    "format": lambda x: len(f"{[x]}") % 2,
    "vars": lambda x: vars(x),
    "__dict__": lambda x: len((x + 1).__dict__),
    "is_tensor": lambda x: torch.is_tensor(x) and not torch.is_tensor(x.__class__),
    "is_scripting": lambda x: torch.jit.is_scripting(),
    "has_torch_function": lambda x: torch.overrides.has_torch_function((x,)),
    "a legacy type": lambda x: isinstance(x, torch.FloatTensor),
    "TorchScript": lambda x: SCRIPTED.tests["vector"](x),
}
REVEALING = {
    **{name: lambda x, ask=ask: x * 2 if ask(x) else -x for name, ask in PREDICATES.items()},
    "a function with an operation's name": gelu,
    "a custom operator with an operation's name": lambda x: torch.ops.fusedopt_tests.relu(x),
}


@pytest.mark.parametrize("name", REVEALING)
def test_a_function_that_could_notice_a_trace_gives_torchs_result(reached, name):
    function, x = reached(REVEALING[name]), torch.tensor([[-1.5, 2.0], [1.0, 0.5]])
    target = torch.tensor([1, 0])
    loss = F.cross_entropy(function(x), target)
    pairs = [
        (elementwise(function)(x), function(x)),
        (fused.gated_activation(x, 1, function), function(x)),
        (fused.dropout(x, 0.0, activation=function), function(x)),
        (fused.layer_norm(x, (2,), activation=function), function(F.layer_norm(x, (2,)))),
        (fused.group_norm(x, 1, activation=function), function(F.group_norm(x, 1))),
        (fused.cross_entropy(x, target, logit_transform=function), loss),
        (fused.linear_cross_entropy(x, torch.eye(2), target, logit_transform=function), loss),
    ]
    torch.testing.assert_close(*zip(*pairs, strict=True))


def test_an_argument_that_is_also_a_global_is_recognized(reached):
    assert_same(reached(lambda x: x * 2 if x is X else -x), [[X + 1], [X], [X + 1]])


def test_only_what_could_notice_a_trace_is_left_unfused(formulas):
    holder = SimpleNamespace(inner=WithProperty(), unused=SCRIPTED)
    holder.inner.scales = [2.0]
    assert_same(lambda x: holder.inner(x) * torch.is_autocast_enabled("cpu") + x, [[X]])
    assert len(formulas) == 1


class Capped(nn.GELU):
    def __init__(self, config):
        super().__init__()
        self.config, self.is_vector = config, SCRIPTED.tests["vector"](X)

    def forward(self, x):
        return super().forward(x) * self.config.initializer_range


def test_a_config_or_a_constructor_leaves_no_function_unfused(formulas):
    config = pytest.importorskip("transformers").BertConfig()
    for function in Capped(config), lambda x: x.tanh() * getattr(config, "cap", 2.0):
        assert_same(function, [[X]])
    assert len(formulas) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_a_function_knows_when_torchscript_traces_it():
    function = elementwise(lambda x: x * 2 if torch.jit.is_tracing() else -x)
    assert torch.equal(function(X), -X)
    assert torch.equal(torch.jit.trace(lambda x: function(x), X, check_trace=False)(X), X * 2)
