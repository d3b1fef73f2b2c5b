"""The passes and the in-place code for random rules compute what a naive evaluation does."""

import random
import types

import pytest
import torch

import fusedopt
from fusedopt import ops
from tests.optim import harness as h
from tests.optim.conftest import running_on

# Each takes `m`, which is `ops` when traced and `torch` when not, a comparison and three values.
OPERATIONS = [
    lambda m, mask, a, b, c: a - b,
    lambda m, mask, a, b, c: a * b + c,
    lambda m, mask, a, b, c: 0.25 * a + b,
    lambda m, mask, a, b, c: a + 0.5 * b * c,
    lambda m, mask, a, b, c: c + a * (b / (abs(c) + 1)),
    lambda m, mask, a, b, c: 2 - m.sqrt(1 + a * a),
    lambda m, mask, a, b, c: m.lerp(a, b, c),
    lambda m, mask, a, b, c: m.maximum(a, b),
    lambda m, mask, a, b, c: m.where(mask, a, b),
    lambda m, mask, a, b, c: mask * a,
]
REDUCTIONS = [
    lambda m, mask, a, b, c: a / (1 + m.norm(b)),
    lambda m, mask, a, b, c: a - m.mean(b) / 2,
]
EXACT = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("sqrt", "lerp", "maximum", "where")},
    norm=lambda x: x.expand(9).norm(),
    mean=lambda x: x.expand(9).mean(),
)


def random_results(seed, m, *leaves):
    draw, values = random.Random(seed), list(leaves)
    operations = OPERATIONS + REDUCTIONS * 3 * (seed % 2)
    for _ in range(draw.randint(1, 8)):
        left, right = draw.sample(leaves, 2)
        values.append(draw.choice(operations)(m, left > right, *draw.choices(values, k=3)))
    return tuple(draw.choices(values + values[-3:] * 3, k=3))


@pytest.mark.parametrize("backend", ["torch", "torch-device-scalars"])
@pytest.mark.parametrize("seed", range(120))
def test_no_value_is_overwritten_while_it_is_needed(backend, seed):
    class Random(fusedopt.Optimizer):
        @staticmethod
        def rule(grad, a, b, *, lr=0.3, other=0.7, weight):
            return random_results(seed, ops, grad, a, b, weight, lr, other)

    weight, grad, a, b = torch.randn(4, 9, dtype=torch.float64)
    leaves = grad, a, b, weight, *weight.new_tensor([0.3, 0.7])
    change, *moments = random_results(seed, EXACT, *leaves)
    wanted = [value.expand(9).clone() for value in (weight - change, grad, *moments)]
    weight.grad, optimizer = grad, Random([weight])
    optimizer.state[weight].update(step=1, a=a, b=b)
    with running_on(backend):
        optimizer.step()
    h.assert_near(dict(enumerate([weight, grad, a, b])), dict(enumerate(wanted)))
