"""A user's rule becomes a fused optimizer with every option."""

import math
import pickle

import numpy as np
import pytest
import torch

import fusedopt
from fusedopt import ops
from tests.optim import harness as h


class OwnAdam(fusedopt.Optimizer):
    @staticmethod
    def rule(grad, m, v, *, lr=0.05, eps=1e-3, step):
        m, v = 0.8 * m + 0.2 * grad, 0.95 * v + 0.05 * grad**2
        return lr * m / (1 - 0.8**step) / (torch.sqrt(v / (1 - 0.95**step)) + eps), m, v


class Lion(fusedopt.Optimizer):
    @staticmethod
    def rule(grad, exp_avg, *, lr=1e-4, betas=(0.9, 0.99)):
        return lr * ops.sign(ops.lerp(grad, exp_avg, betas[0])), ops.lerp(grad, exp_avg, betas[1])


def optimizer_for(function, params, **options):
    return type("Custom", (fusedopt.Optimizer,), {"rule": staticmethod(function)})(
        params, **options
    )


def test_lion_follows_its_equations(backend):
    (weight,) = params = h.parameters([(2100,)], torch.float64)
    optimizer = Lion(params, 0.01, weight_decay=0.5, decoupled_weight_decay=True, betas=(0.8, 0.9))
    expected, average = weight.detach().clone(), 0
    for seed in range(3):
        h.train(optimizer, steps=[seed])
        expected = expected * (1 - 0.01 * 0.5) - 0.01 * (0.8 * average + 0.2 * weight.grad).sign()
        average = 0.9 * average + 0.1 * weight.grad
    wanted = {"0.weight": expected, "0.exp_avg": average, "0.step": torch.tensor(3.0)}
    h.assert_near(h.snapshot(pickle.loads(pickle.dumps(optimizer))), wanted)


def test_a_custom_rule_takes_every_option(backend):
    options = {"max_grad_norm": 5.0, "l1_decay": 0.05, "max_weight_norm": 9.0, "ema_decay": 0.7}
    options |= {"master_weights": True, "maximize": True, "weight_decay": 0.1}
    custom = OwnAdam(h.parameters(dtype=torch.bfloat16), **options)
    builtin = h.ours("Adam", h.parameters(dtype=torch.bfloat16), **options)
    h.train(custom, builtin)
    averages = [dict(enumerate(s["ema"] for s in o.state.values())) for o in (custom, builtin)]
    h.assert_near(*averages)


def test_an_undeclared_divisor_is_kept_out_of_8_bits():
    class Declared(OwnAdam):
        moments = {"m": fusedopt.Moment(relative_to="v"), "v": fusedopt.Moment(squares=True)}  # noqa: RUF012

    keys = []
    for cls in (OwnAdam, Declared):
        optimizer = cls(h.parameters([(4096,)]), state_dtype=torch.int8)
        h.train(optimizer)
        keys.append({key for key in optimizer.state_dict()["state"][0] if "header" not in key})
    assert keys == [{"step", "m_float8_code", "v"}, {"step", "m_ratio8_code", "v_log8_code"}]


# Each takes `m`, which is `ops` when traced and `torch` when not, two elements and a scalar.
EXPRESSIONS = {
    "reversed operands": lambda m, a, b, s: (s - a) + s / (b * b + 1) + (2 - b) - 3 / (1 + a * a),
    "powers": lambda m, a, b, s: a**3 + abs(b) ** 0.5 + (1 + abs(a)) ** -1.5 + 2**b + abs(a) ** s,
    "exp and log": lambda m, a, b, s: m.exp(-a) * m.log(1 + b.abs()) + m.log(s) * m.exp(s),
    "masks": lambda m, a, b, s: (
        (a * b > 0) * a + ((a >= 1) | ~(b <= s)) * s - ((a < 0) & (b != 0)) * b
    ),
    "choices": lambda m, a, b, s: (
        m.where(a > b, s, 2 * s) + m.where(s > 9, a, s) * m.where(s < 9, a, b)
    ),
    "bounds": lambda m, a, b, s: m.maximum(s, a) * m.minimum(a, b) + m.clamp(b, -0.5, 0.25),
    "lerp": lambda m, a, b, s: m.lerp(s, a, b) + m.lerp(a, s, s) + m.lerp(a, b, 1 - s),
    "shared values": lambda m, a, b, s: (
        (a * s) * (a * s) + (a * s) / (b * b + s) + a * b + a * b * s
    ),
    "scalars alone": lambda m, a, b, s: (
        m.sqrt(s) * m.sign(-s) + abs(m.minimum(s, -s)) + m.lerp(s, 2 * s, s)
    ),
    "numpy and whole numbers": lambda m, a, b, s: (
        np.float64(0.5) * a + np.sqrt(2.0) * b + m.where(a > 0, 100_000, 0) * 100_000 * 1e-10
    ),
    "the gradient itself": lambda m, a, b, s: a,
}


@pytest.mark.parametrize("expression", EXPRESSIONS.values(), ids=EXPRESSIONS)
def test_the_language_means_what_torch_means(backend, expression):
    def rule(grad, result, previous, *, lr=0.3, weight):
        return grad, expression(ops, grad, weight, lr), result

    (weight,) = params = h.parameters([(50,)])
    optimizer, results = optimizer_for(rule, params), []
    for seed in range(2):
        old = weight.detach().double()
        h.train(optimizer, steps=[seed])
        exact = expression(torch, weight.grad.double(), old, old.new_tensor(0.3))
        results.append(exact.expand(50))
    state = optimizer.state[weight]
    h.assert_near({0: state["previous"], 1: state["result"]}, dict(enumerate(results)))


def test_a_power_takes_any_base_and_exponent(backend):
    def rule(grad, by_number, by_element, of_numbers, *, lr=1.0, p=2, weight):
        return 0.0, grad**p, grad**weight, (-2 * lr) ** p

    weight = torch.zeros(7, device=h.DEVICE)
    weight.grad = weight.new_tensor([-3, -1, -0.5, 0, 0.5, 1, 3])
    optimizer = optimizer_for(rule, [weight])
    for p in (2, 3, -1, -2, 0, 0.5, 1.3, 2.0**40):
        optimizer.param_groups[0]["p"] = p
        weight.fill_(p)
        optimizer.step()
        got = [optimizer.state[weight][key] for key in ("by_number", "by_element", "of_numbers")]
        wanted = [base**weight for base in (weight.grad, weight.grad, -2)]
        torch.testing.assert_close(got, wanted, equal_nan=True)


@pytest.mark.parametrize(("options", "wanted"), [({}, -1), ({"eps_inside_sqrt": False}, -2)])
def test_a_rule_sets_its_own_default_for_eps_inside_sqrt(options, wanted):
    def rule(grad, *, lr=1.0, eps_inside_sqrt=True):
        return grad if eps_inside_sqrt else 2 * grad

    weight = torch.zeros(())
    weight.grad = torch.ones(())
    optimizer_for(rule, [weight], **options).step()
    assert weight == wanted


@pytest.mark.parametrize("other", ["v", "w"])
def test_a_ratio_needs_a_moment_of_squares(other):
    with pytest.raises(TypeError, match="squares=True"):
        type("Custom", (OwnAdam,), {"moments": {"m": fusedopt.Moment(relative_to=other)}})


def test_moments_can_swap_places(backend):
    def rule(grad, a, b, *, lr=1.0):
        return lr * grad, b, a

    (weight,) = params = h.parameters([(3,)])
    optimizer = optimizer_for(rule, params)
    h.train(optimizer, steps=[0])
    optimizer.state[weight]["a"].fill_(5)
    optimizer.step()
    assert [optimizer.state[weight][key].tolist() for key in "ab"] == [[0] * 3, [5] * 3]


UNTRACEABLE = {
    "`norm`": lambda grad: grad.norm(),
    "`tanh`": torch.tanh,
    "`if`": lambda grad: grad if grad > 0 else -grad,
    "`math`": math.sqrt,
    "indexing": lambda grad: grad[0],
    "`@`": lambda grad: grad @ grad,
    "`mul_`": lambda grad: grad.mul_(2),
    "Tensor": lambda grad: grad * torch.ones(1),
}


@pytest.mark.parametrize("operation", UNTRACEABLE)
def test_an_untraceable_rule_is_told_what_it_used_and_what_it_may(operation):
    with pytest.raises(ops.TraceError, match=f"{operation}.*sqrt, exp, log"):
        optimizer_for(lambda grad, *, lr=1.0: UNTRACEABLE[operation](grad), h.parameters())


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (lambda grad: grad, {}, "must take `lr`"),
        (lambda self, grad, *, lr=1.0: grad, {}, "staticmethod"),
        (lambda grad, lr: grad, {}, "after a `\\*`"),
        (lambda grad, *, lr: grad, {}, "missing the keyword argument 'lr'"),
        (lambda grad, m, *, lr=1.0: grad, {}, "must return the step, m"),
        (lambda grad, *, lr=1.0: grad, {"beta": 0.9}, "unexpected keyword argument 'beta'"),
        (lambda grad, *, lr=1.0, weight_decay=0.1: grad, {}, "applies that option around"),
    ],
)
def test_a_malformed_rule_is_refused(rule, options, message):
    with pytest.raises(TypeError, match=message):
        optimizer_for(rule, h.parameters(), **options)
