"""A user's elementwise function, through the kernels."""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusedopt
from fusedopt import elementwise
from fusedopt.nn import functional as fused
from fusedopt.nn.core.binding import bind
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.core.user_functions import traced
from fusedopt.tracing.formula import trace
from fusedopt.tracing.operations import OPERATIONS
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, randn
from tests.tracing.programs import random_function, random_operands


def layer_scale(x, branch, bias, gamma, keep):
    return x + keep * (gamma * (branch + bias))


def scaled_inputs(rows, device):
    shapes = (2, rows, 24), (2, rows, 24), (24,), (2, 1, 24), (2, 1, 1)
    return [randn(*shape, device=device) for shape in shapes]


@elementwise
def joined(x, other):
    return F.dropout(torch.tanh(x + other), 0.25) * 2


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "layer scale": Layer(elementwise(layer_scale), scaled_inputs),
        "a saved sum": Layer(joined, lambda *a: scaled_inputs(*a)[:2], random=True),
    }
    test_compiles_once_for_all_row_counts = None  # Inductor gets the function itself


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 50, 40), (40,), (3, 1, 40), (3, 1, 1)],
        [(3, 5, 300), (3, 5, 1), (1, 5, 300), ()],
        [(2, 6, 7, 7), (6, 1, 1), (2, 6, 1, 1), (2, 1, 7, 7)],
        [(2, 1, 3, 1, 8), (1, 3, 1, 2, 1), (2, 3, 1, 1, 8), (3, 2, 8)],
    ],
    ids=str,
)
def test_every_kind_of_broadcast_matches_torch(bounds_checked, device, shapes):
    def function(a, b, c, d):
        return F.silu(a * b + c) * d

    inputs = [randn(*shape, device=device) for shape in shapes]
    assert "Replay" in elementwise(function)(*inputs).grad_fn.name() or device.type == "cpu"
    assert_matches(elementwise(function), function, *inputs)


def second_derivatives(function, inputs):
    outputs, leaves = function(*inputs), oracle.needing_grad(inputs)
    loss = sum(y.sin().sum() for y in outputs)
    grads = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
    total = sum(grad.sin().sum() for grad in grads)
    return [g.double() for g in torch.autograd.grad(total, leaves, materialize_grads=True)]


@pytest.mark.parametrize("seed", range(8))
def test_random_functions_match_autograd_in_float64(bounds_checked, device, seed):
    function = random_function(seed)
    inputs = random_operands(seed, [torch.float32], device=device)
    exact = oracle.copies(inputs, torch.float64)
    got, wanted = (
        oracle.outputs_and_grads(*each)
        for each in [(elementwise(function), inputs), (function, exact)]
    )
    torch.testing.assert_close([t.double() for t in got], wanted, rtol=1e-4, atol=1e-5)
    assert got[0].stride() == function(*inputs)[0].stride()
    got, wanted = (
        second_derivatives(elementwise(function), inputs),
        second_derivatives(function, exact),
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


def test_every_primitive_is_accurate(kernels, device):
    names = "sqrt rsqrt exp exp2 expm1 log log1p sin cos tanh erf sigmoid floor ceil round abs"

    def function(x, y):
        return [x**y, x / y, x.maximum(y), x.minimum(y), *(getattr(x, n)() for n in names.split())]

    x = torch.tensor(
        [-200, -2.5, -1e-6, 0, 1e-6, 0.02, 0.5, 1.5, 3, 20, 200, torch.nan], device=device
    )
    y = torch.tensor([2, 3, 0.5, 0] * 3, device=device)
    wanted = [each.float() for each in function(x.double(), y.double())]
    torch.testing.assert_close(
        elementwise(function)(x, y), wanted, rtol=1e-6, atol=0, equal_nan=True
    )


@pytest.mark.gpu
def test_autocast_gives_the_types_that_it_gives_torch():
    names = [n for n, op in OPERATIONS.items() if not op.boolean and hasattr(torch.Tensor, n)]
    functions = [F.softplus, F.mish, F.gelu, F.logsigmoid, lambda x: 1 / x, lambda x: 2**x]
    for name in set(names) - {"where", "masked_fill", "lerp", "clamp"}:
        takes_two = name in [
            "add",
            "sub",
            "mul",
            "div",
            "pow",
            "maximum",
            "minimum",
            "clamp_min",
            "clamp_max",
        ]
        functions.append(lambda x, n=name, k=takes_two: getattr(x, n)(*[x] * k))
    x = torch.ones(4, dtype=torch.bfloat16, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        for function in functions:
            formula = trace(function, 1)
            assert bind(formula, [x], x.shape, True).dtypes == (function(x).dtype,), formula


def saved_sizes(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), print):
        elementwise(function)(*inputs)
    return sorted(saved)


def test_backward_keeps_only_what_a_derivative_reads(kernels, device):
    x, branch, bias, gamma, keep = scaled_inputs(5, device)
    assert saved_sizes(layer_scale, x, branch, bias, gamma.detach(), keep.detach()) == [8, 192]
    assert saved_sizes(joined.__wrapped__, x, branch) == [8, x.nbytes]
    assert saved_sizes(lambda x, bias: (x + bias).relu(), x, bias) == [x.numel() // 8]


@pytest.mark.parametrize("shape", [(300, 8), (3, 5, 24)], ids=str)
def test_a_bit_for_each_element_serves_relu(bounds_checked, device, shape):
    def function(x, bias):
        return (F.leaky_relu(x + bias, 0.2),)

    inputs = randn(*shape, device=device), randn(*shape[2:], device=device) if shape[2:] else 0.5
    assert_matches(elementwise(function), function, *inputs)
    pair = (second_derivatives(each, inputs) for each in (elementwise(function), function))
    torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4)


def test_numbers_masks_and_settings_may_be_arguments(backend, device):
    def function(scale, x, mask, *, beta, negate=False):
        y = torch.where(mask, x * scale, 1) / (1 - beta)
        return -y if negate else y, x

    x, mask = randn(5, 8, device=device), torch.rand(5, 1, device=device) < 0.5
    for scale, beta, negate in [(2.0, 0.999999, False), (3, 0.5, True)]:
        got = elementwise(function)(scale, x, mask, negate=negate, beta=beta)
        torch.testing.assert_close(got, function(scale, x, mask, beta=beta, negate=negate))
        assert got[1] is x


def test_a_float_that_python_needs_becomes_a_constant(kernels, device):
    function = elementwise(lambda x, p: F.dropout(x, p) if p > 0 else -x)
    x = torch.ones(200, device=device)
    assert [function(x, p).unique().tolist() for p in (0.5, 0.75, 0.0)] == [[0, 2], [0, 4], [-1]]


def test_a_change_to_what_the_function_reads_is_seen(kernels, device):
    factor, module, x = 2.0, torch.nn.LeakyReLU(0.5), -torch.ones(8, device=device)
    by_variable, by_module = elementwise(lambda x: x * factor), elementwise(lambda x: module(x))
    assert (by_variable(x)[0], by_module(x)[0]) == (-2, -0.5)
    factor, module.negative_slope = 3.0, 0.25
    assert (by_variable(x)[0], by_module(x)[0]) == (-3, -0.25)


@pytest.mark.cpu_only
def test_no_trace_outlives_what_a_wrapper_or_an_attribute_gave_it():
    plain, factor = elementwise(lambda x: x * factor), 2

    @functools.wraps(plain)
    def tripled(x):
        return 3 * plain(x)

    def by_attribute(x):
        return x * tripled.factor

    def by_import(x):
        import this_module

        return x * this_module.factor

    functions = plain, tripled, by_attribute, by_import, torch.enable_grad()(plain.__wrapped__)
    for factor in (2, 5):
        tripled.factor = factor
        with mock.patch.dict(sys.modules, this_module=SimpleNamespace(factor=factor)):
            for function in functions:
                one = torch.ones(())
                assert fused.gated_activation(one, one, function) == function(one), function


def test_a_gradient_is_zeros_or_none_as_in_torch(kernels, device):
    def function(x, rounded, detached, factor):
        doubled = same = factor + 1
        doubled *= 2
        return x * same + doubled + rounded.round(), detached.detach() * 2

    inputs = [randn(8, device=device) for _ in range(3)]
    found = []
    for each in (elementwise(function), function):
        y, constant = each(*inputs, 1.5)
        assert not constant.requires_grad
        found.append((y, *torch.autograd.grad(y.sum(), inputs, allow_unused=True)))
    torch.testing.assert_close(*found)


def test_a_number_is_compared_in_the_tensors_type(kernels, device):
    def function(x, low):
        return torch.where((x <= low) | (x.clamp(max=0.1) == 0.1), 0, x)

    x = torch.tensor([-1e4, -3, 3], dtype=torch.bfloat16, device=device)
    assert elementwise(function)(x, -1e4).tolist() == function(x, -1e4).tolist() == [0, -3, 0]


@pytest.mark.every_card
def test_a_scalars_comparison_joins_a_tensors(kernels, device):
    def function(x, same, switch):
        floor = torch.finfo(x.dtype).eps
        return torch.where((switch > 0) & (x > 0), x.float() * same, floor).to(x.dtype)

    x = randn(5, 8, dtype=torch.bfloat16, device=device)
    found = []
    for each in (elementwise(function), function):
        y = each(x, x, torch.ones((), device=device))
        found.append((y, *torch.autograd.grad(y.sum(), x)))
    torch.testing.assert_close(*found)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class ReversedInPlace(Reversed):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x)


class ReversedWithGrad(Reversed):
    forward = staticmethod(torch.enable_grad()(lambda ctx, x: 2 * x))


def hidden(function):
    """Reached only through an object in a closure."""
    holder = SimpleNamespace(function=function)
    return lambda *args: holder.function(*args)


def hooked():
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda module, grads, _: (-grads[0],))
    return module


def forgiving(x):
    try:
        return x - x.mean()
    except TypeError:
        return x


def test_a_test_of_a_type_takes_the_branch_that_it_takes_in_torch(kernels, device):
    def by_type(x, scale=2.0):
        tests = isinstance(x, torch.Tensor), torch.is_tensor(scale * x), type(-x) is torch.Tensor
        return x * scale if all(tests) and isinstance(1 - scale, float) else x

    x = randn(8, device=device)
    assert_matches(elementwise(hidden(by_type)), by_type, x, 3.0)
    torch.testing.assert_close(fused.gated_activation(x, x, hidden(by_type)), 2 * x * x)


@pytest.mark.cpu_only
def test_operators_and_methods_on_stand_ins_mean_what_they_mean_in_torch():
    def function(x):
        y = (1 - x) / 3 + 2 / x + 2**x - abs(-x) ** 2 + (+x).where(~(x > 0) | (x == 1), x.exp())
        y *= x.float().to(x.dtype)
        y **= 2
        return torch.where(True & (x < 1), y, torch.full_like(x, 0.1)) + torch.ones_like(x)

    x = torch.tensor([-2, 0.5, 1, 3], dtype=torch.float64)
    assert torch.equal(evaluate(traced(function), [x])[0], function(x))


def test_a_filled_tensor_takes_no_value_and_no_gradient(kernels, device):
    def function(x, fill):
        return torch.where(x > 0, x, torch.full_like(x, fill)), torch.zeros_like(x)

    x = torch.tensor([-torch.inf, torch.nan, -1, 2], device=device, requires_grad=True)
    y, zeros = elementwise(function)(x, 0.5)
    assert (y.tolist(), zeros.tolist()) == ([0.5, 0.5, 0.5, 2], [0] * 4)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [0, 0, 0, 1] and not zeros.requires_grad


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.sum(), "`sum`"),
        (lambda x: torch.softmax(x, -1), "`softmax`"),
        (lambda x: x / x.shape[0], "`shape`"),
        (lambda x: x + torch.no_grad()(lambda: x.round() - x)(), "`no_grad`"),
        (hidden(Reversed.apply), "autograd.Function"),
        (hidden(lambda x: ReversedInPlace.apply(2 * x)), "autograd.Function"),
        (hidden(ReversedWithGrad.apply), "autograd.Function"),
        (hidden(hooked()), "`requires_grad`"),
        (forgiving, "`mean`"),
        (lambda x: x[0], "indexing"),
        (lambda x: x if x > 0 else -x, "`if`"),
        (lambda x: x.max(0), "`max` over a dimension"),
        (lambda x: x * torch.ones(3), "not one of its arguments"),
        (lambda x: x.float().mul_(2), "in-place"),
        (lambda x: F.dropout(x) + F.dropout(x), "more than one `dropout`"),
        (lambda x: x if x.requires_grad else -x, "`requires_grad`"),
        (lambda x: x if x.device.type == "cpu" else -x, "`device`"),
        (lambda x: x if hasattr(x, "is_cuda") else -x, "`is_cuda`"),
        (lambda x: x * x.ndim, "`ndim`"),
        (lambda x: x.to(((x > 0) + 1).dtype), "`dtype` of arithmetic on integers"),
    ],
)
def test_an_untraceable_function_gets_an_error_that_names_the_operation(function, named):
    with pytest.raises(fusedopt.ops.TraceError, match=named):
        fusedopt.elementwise(function)(torch.ones(3))


def test_an_activation_may_be_a_function_also_when_compiled(kernels, device):
    def layers(x, residual):
        y = fused.layer_norm(x, (24,), activation=torch.nn.Hardswish(inplace=True))
        return fused.gated_activation(y, residual, lambda x: F.relu(x) ** 2)

    def theirs(x, residual):
        return F.relu(F.hardswish(F.layer_norm(x, (24,)))) ** 2 * residual

    assert_matches(layers, theirs, *scaled_inputs(5, device)[:2])
    torch.compiler.reset()
    compiled = torch.compile(elementwise(layer_scale), fullgraph=True, backend="eager")
    assert_matches(compiled, layer_scale, *scaled_inputs(5, device))
    compiled = torch.compile(
        lambda x: fused.rms_norm(x, (24,), activation=F.mish), fullgraph=True, backend="eager"
    )
    assert_matches(compiled, lambda x: F.mish(F.rms_norm(x, (24,))), randn(5, 24, device=device))
