"""The channel norms with every order of strides, in the input and in its gradient."""

import pytest
import torch
import torch.nn.functional as F

from tests.nn import oracle
from tests.nn.channel_norm.cases import Case, channels_last
from tests.nn.oracle import every_order, strides_that_matter

SHAPES = [(3, 6), (1, 6, 7), (3, 6, 7), (1, 6, 3, 5), (2, 6, 1, 5), (2, 6, 3, 5)]
CASES = [Case(norm, shape) for norm in ("batch", "instance", 2) for shape in SHAPES]
CASES.remove(Case("instance", (3, 6)))
CASES += [
    Case("batch", (1, 6, 7), training=False),
    Case("batch", (1, 6, 3, 5), mean=20.0),
    Case("batch", (1, 6, 3, 5), activation="silu"),
    Case("instance", (1, 6, 3, 5), training=False),
    Case("instance", (1, 6, 3, 5), tracked=False),
    Case("instance", (2, 6, 1, 5), tracked=False),
]


def assert_any_orders_are_right(case, device, inputs_step=1, grads_step=1):
    x, *others = case.inputs(device)
    upstream = torch.randn_like(x)
    exact = oracle.copies([x, *others], torch.float64)
    y = case.theirs(*exact)
    wanted = torch.cat([g.flatten() for g in torch.autograd.grad(y, exact[:3], upstream.double())])
    upstreams = every_order(upstream)[::grads_step]
    for given in every_order(x.detach())[::inputs_step]:
        inputs = given.requires_grad_(), *oracle.copies(others)
        ours = case.ours(*inputs)
        assert (ours - y).abs().max() < 1e-4, given.stride()
        for grad in upstreams:
            got = torch.autograd.grad(ours, inputs[:3], grad, retain_graph=True)
            error = (torch.cat([g.flatten() for g in got]) - wanted).abs().max()
            assert error < 1e-4, (given.stride(), grad.stride())


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_cpu_takes_every_pair_of_orders(case):
    assert_any_orders_are_right(case, "cpu")


@pytest.mark.parametrize("norm", ["batch", "instance", 2])
def test_a_cpu_takes_volumes_in_any_order(norm):
    assert_any_orders_are_right(Case(norm, (1, 6, 2, 3, 4)), "cpu", 3, 3)


@pytest.mark.parametrize("norm", ["batch", "instance", 2])
def test_the_kernels_take_any_order(kernels, device, norm):
    assert_any_orders_are_right(Case(norm, (2, 8, 3, 3)), device, grads_step=9)


@pytest.mark.parametrize("norm", ["batch", "instance", 2])
def test_channels_last_is_kept_and_any_other_order_gives_torchs_strides(backend, device, norm):
    case = Case(norm, (2, 8, 3, 3))
    x, weight, bias, _, mean, variance = inputs = case.inputs(device)
    for given in every_order(x.detach()):
        kept = given.stride() == channels_last(given).stride()
        wanted = given if kept else case.norm_by(F, given, weight, bias, mean, variance)
        assert strides_that_matter(case.ours(given, *inputs[1:])) == strides_that_matter(wanted)
