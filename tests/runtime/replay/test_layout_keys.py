"""The C++ key of a call and its Python twin tell the same calls apart."""

import itertools
import random

import pytest
import torch

from fusedopt.runtime import build
from fusedopt.runtime.replay import execute


class Subclass(torch.Tensor):
    pass


CHANGES = [
    lambda x: x.clone(),
    lambda x: x.mT,
    lambda x: x[:1],
    lambda x: x[:, 1:],
    lambda x: x[::2],
    lambda x: x[:1].expand(3, -1),
    lambda x: x.half(),
    lambda x: x.detach(),
    lambda x: x.detach().requires_grad_(),
    lambda x: torch.nn.Parameter(x.detach()),
    lambda x: x.as_subclass(Subclass),
    lambda x: x.cpu(),
    torch._neg_view,
]
LAST_CHANGES = [*[lambda x: x] * 6, lambda x: None, lambda x: 0.5, lambda x: 1]


@pytest.mark.parametrize("grad_mode", [True, False])
def test_both_keys_agree_under_random_changes(device, grad_mode):
    draws, module, keys = random.Random(0), build.host_module("replay"), []

    def value():
        x = torch.ones(4, 8, device=device)
        for change in draws.choices(CHANGES, k=draws.randrange(3)):
            x = change(x)
        return draws.choice(LAST_CHANGES)(x)

    for _ in range(300):
        inputs = tuple(value() for _ in range(draws.randint(1, 2)))
        with torch.set_grad_enabled(grad_mode):
            keys.append((module.layout_key(inputs), execute._layout_key(inputs)))
    assert all((cpp is None) == (python is None) for cpp, python in keys)
    assert all((a == b) == (c == d) for (a, c), (b, d) in itertools.combinations(keys, 2))
    assert 30 < len(set(keys)) < 200 and (None, None) in keys
