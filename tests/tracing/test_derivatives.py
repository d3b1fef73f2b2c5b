"""A formula's primitives and symbolic gradients, evaluated in float64, against autograd."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn.core import layouts
from fusedopt.nn.core.formula_reference import SCALAR, WHOLE, evaluate, step_dtypes
from fusedopt.tracing.derivatives import Lowered
from fusedopt.tracing.formula import trace
from fusedopt.tracing.language import Kind
from fusedopt.tracing.operations import OPERATIONS
from fusedopt.tracing.program import ordered
from tests.nn.oracle import strides_that_matter
from tests.tracing.programs import SHAPE, random_function, random_operands

pytestmark = pytest.mark.cpu_only


def computed(root, operands, grads):
    values = {}
    for value in ordered([root]):
        op, args = value.op, [values[arg] for arg in value.args]
        if op in ("operand", "grad"):
            values[value] = (operands if op == "operand" else grads)[value.detail]
        elif op == "number":
            values[value] = torch.tensor(value.detail, dtype=torch.float64)
        elif op == "step":
            values[value] = args[0]
        elif op == "sloped_as":
            values[value] = args[0].detach() + (args[1] - args[1].detach()).nan_to_num(0)
        else:
            conditions = len(args) if op.startswith("bitwise") else int(op == "where")
            args = [a.bool() if at < conditions else a.double() for at, a in enumerate(args)]
            values[value] = OPERATIONS[op].reference(*args)
    return values[root] if root.kind is Kind.BOOL else values[root].double()


def symbolic(function, operands, upstream):
    """The outputs, and the gradients of the operands that need one."""
    formula = trace(function, len(operands))
    dtypes = step_dtypes(formula, [(each.dtype, WHOLE) for each in operands], False, False)
    lowered = Lowered(formula, dtypes, ())
    needs = [each.requires_grad for each in operands]
    grads = lowered.gradients(formula.results, needs).operands
    outputs = [computed(lowered.values[step], operands, ()) for step in formula.results]
    return outputs, [
        0 * each.detach().nan_to_num()
        if grad is None
        else computed(grad, operands, upstream).expand_as(outputs[0]).sum_to_size(each.shape)
        for grad, each in zip(grads, operands, strict=True)
        if each.requires_grad
    ]


def gradients(outputs, operands, upstream):
    leaves = [each for each in operands if each.requires_grad]
    total = sum((y * grad).sum() for y, grad in zip(outputs, upstream, strict=True))
    total = total + 0 * leaves[0].nan_to_num().sum()
    return list(torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True))


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_random_functions_match_autograd_also_in_double_backward(first_seed):
    for seed in range(first_seed, first_seed + 50):
        function, operands = random_function(seed), random_operands(seed, [torch.float64])
        wanted = function(*operands)
        upstream = [y.detach().cos() for y in wanted]
        outputs, grads = symbolic(function, operands, upstream)
        exact = gradients(wanted, operands, upstream)
        directions = [grad.detach().sin() for grad in exact]
        second = (gradients(each, operands, directions) for each in (grads, exact))
        torch.testing.assert_close((outputs, grads), (list(wanted), exact), msg=f"seed {seed}")
        torch.testing.assert_close(*second, msg=f"seed {seed}")


def test_random_functions_get_torchs_values_types_and_strides():
    for seed in range(300):
        function = random_function(seed)
        operands = random_operands(seed, [torch.float32, torch.bfloat16, torch.float16])
        formula, wanted = trace(function, 4), function(*operands)
        torch.testing.assert_close(evaluate(formula, operands), wanted, rtol=0, atol=0)
        roles = [(each.dtype, WHOLE if each.dim() else SCALAR) for each in operands]
        dtypes = step_dtypes(formula, roles, False, False)
        strides = layouts.step_strides(formula, operands, SHAPE)
        for step, y in zip(formula.results, wanted, strict=True):
            assert (dtypes[step], list(strides[step])) == (y.dtype, strides_that_matter(y)), seed


POINTS = [-math.inf, -200, -3, -1, -0.5, -0.0, 0, 1e-9, 0.5, 1, 2.5, 3, 6, 200, math.inf]
ONE_ARGUMENT = """abs sqrt rsqrt exp exp2 expm1 log log1p log2 log10 sin cos tan tanh erf sigmoid
    floor ceil round trunc neg square reciprocal sign"""
ACTIVATIONS = """relu relu6 hardtanh leaky_relu hardsigmoid hardswish elu celu selu silu gelu
    softplus mish logsigmoid hardshrink softshrink softsign tanhshrink"""
FUNCTIONS = {
    **{name: getattr(torch, name) for name in ONE_ARGUMENT.split()},
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    **{f"power {n}": lambda x, n=n: x**n for n in (-2, -1, 0, 1, 2, 3, 5, 1.7)},
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "threshold": lambda x: F.threshold(x, 1, 5),
    "clamp": lambda x: x.clamp(-1, 1),
    "clamp below": lambda x: x.clamp(min=1),
    "clamp above": lambda x: x.clamp_max(1),
    "a masked logarithm": lambda x: torch.where(x > 0, x.log(), 0),
}
OF_TWO = {
    "maximum": torch.maximum,
    "minimum": torch.min,
    "power": torch.pow,
    "clamp below": lambda a, b: a.clamp(min=b),
    "clamp above": lambda a, b: a.clamp(max=b),
    "clamp": lambda a, b: a.clamp(b, b * b),
    "lerp": lambda a, b: torch.lerp(a, b * b, b),
    "masked_fill": lambda a, b: a.masked_fill((a > b) & ~(b == 1), 2.0),
}


def assert_follows_torch(function, *operands):
    upstream = [torch.ones_like(operands[0])]
    wanted = [function(*operands)]
    got = symbolic(function, operands, upstream)
    torch.testing.assert_close(got, (wanted, gradients(wanted, operands, upstream)), equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_kinks_and_infinities_follow_torch(name):
    x = torch.tensor(POINTS, dtype=torch.float64, requires_grad=True)
    assert_follows_torch(FUNCTIONS[name], x)
    nan = torch.tensor([math.nan], dtype=torch.float64)
    got = symbolic(FUNCTIONS[name], [nan], ())[0][0]
    torch.testing.assert_close(got, FUNCTIONS[name](nan), equal_nan=True)


@pytest.mark.parametrize("name", OF_TWO)
def test_ties_follow_torch(name):
    values = torch.tensor([-2, -1, 0, 0.25, 0.5, 1, 2, 4], dtype=torch.float64)
    pairs = torch.cartesian_prod(values, values).T
    assert_follows_torch(OF_TWO[name], *(each.clone().requires_grad_() for each in pairs))
