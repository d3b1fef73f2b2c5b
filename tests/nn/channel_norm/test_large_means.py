"""On a CPU, the channel norms keep their digits where the kernels of torch would lose them."""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from fusedopt.nn import functional as fused
from fusedopt.nn.channel_norm import reference
from tests.nn import oracle
from tests.nn.channel_norm.cases import Case, channels_last

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16

FAR = [
    Case("batch", (20000, 8)),
    Case("batch", (20000, 8, 1, 1)),
    Case("batch", (16, 8, 2000), True),
    Case("batch", (16, 8, 56, 56), True),
    Case("batch", (16, 8, 56, 56), True, "silu", F32, tracked=False),
    Case("batch", (4, 8, 9, 9, 9), True, weight=False, bias=False),
    Case(2, (64, 8)),
    Case(2, (64, 8, 1, 1), True),
    Case(2, (1, 8, 300, 300)),
    Case(2, (3, 8, 23, 25), True, "silu"),
    Case(2, (2, 8, 500), True, "silu"),
]


def assert_far_data_matches_float64(case, function=None, mean=100.0, std=0.01):
    """An absolute bound, since torch in fp32 is no baseline here: it is off by up to 2%."""
    inputs = replace(case, mean=mean, std=std).inputs("cpu")
    doubles = oracle.copies(inputs, torch.float64)
    got = oracle.outputs_and_grads(function or case.ours, inputs)
    for mine, exact in zip(got, oracle.outputs_and_grads(case.theirs, doubles), strict=True):
        assert (mine - exact).abs().max() <= 1e-4 * exact.abs().max()
    torch.testing.assert_close(oracle.copies(inputs, torch.float64), doubles, rtol=3e-7, atol=0)


@pytest.mark.parametrize("watched", [False, True], ids=["eager", "dispatch mode"])
@pytest.mark.parametrize("case", FAR, ids=str)
def test_a_large_mean_costs_the_cpu_no_digits(case, watched):
    with FlopCounterMode(display=False) if watched else contextlib.nullcontext():
        assert_far_data_matches_float64(case)


@pytest.mark.parametrize("case", [FAR[3], FAR[8]], ids=str)
def test_a_large_mean_costs_a_compiled_cpu_norm_no_digits(case):
    torch.compiler.reset()
    compiled = torch.compile(case.ours, fullgraph=True, backend="aot_eager_decomp_partition")
    assert_far_data_matches_float64(case, compiled)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("samples", "tracked"), [(3, True), (3, False), (8, False)])
def test_a_large_mean_does_not_cancel_the_cpu_instance_norms_variance(last, samples, tracked):
    case = Case("instance", (samples, 8, 23, 25), last, "silu", tracked=tracked)
    replace(case, mean=100.0, std=0.01).check("cpu")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(3, 8, 7), (1, 8, 3, 5), (2, 8, 2, 3, 4)])
@pytest.mark.parametrize(
    "changes", [{}, {"weight": False}, {"bias": False}, {"dtype": BF16}, {"mean": 7.0}], ids=str
)
def test_a_small_cpu_instance_norm_matches_torch_in_its_layout(shape, last, changes):
    case = Case("instance", shape, last, tracked=False, **changes)
    assert (case.check("cpu")[0].stride(1) == 1) == last


@pytest.mark.parametrize("last", [False, True])
def test_a_small_cpu_instance_norm_gives_gradients_by_sample(last):
    x, weight, bias, *_ = Case("instance", (3, 8, 3, 5), last).inputs("cpu")

    def by_sample(library):
        def loss(weight, sample):
            return library.instance_norm(sample[None], weight=weight, bias=bias).sin().sum()

        return torch.func.vmap(torch.func.grad(loss, (0, 1)), (None, 0))(weight, x)

    torch.testing.assert_close(by_sample(fused), by_sample(F))


@pytest.mark.parametrize(("dtype", "parameters"), [(F16, F32), (BF16, F32), (BF16, BF16)])
@pytest.mark.parametrize("norm", ["batch", 2])
def test_the_cpu_keeps_a_small_variance_in_16_bits(norm, dtype, parameters):
    case = Case(norm, (8, 8, 40, 40), True, dtype=dtype, parameters=parameters)
    replace(case, mean=100.0, std=0.2, tracked=False).check("cpu")


@pytest.mark.parametrize("parameters", [F32, BF16])
def test_the_cpu_tracks_a_large_mean_of_16_bit_input(parameters):
    case = Case("batch", (8, 8, 40, 40), True, dtype=BF16, parameters=parameters, mean=100.0)
    inputs = case.inputs("cpu")
    doubles = oracle.copies(inputs, torch.float64)
    case.ours(*inputs), case.theirs(*doubles)
    for got, exact, rtol in zip(inputs[4:], doubles[4:], (3e-7, 1e-4), strict=True):
        rtol += torch.finfo(parameters).eps
        torch.testing.assert_close(got.double(), exact, rtol=rtol, atol=0)


@pytest.mark.parametrize("mean", [1.0, 2.5, 3.5, 7.0, 9.0])
@pytest.mark.parametrize("case", [FAR[4], FAR[8], FAR[9]], ids=str)
def test_no_mean_between_near_and_far_costs_digits(case, mean):
    assert_far_data_matches_float64(case, mean=mean, std=1.0)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:1],
        lambda x: x[:, :4],
        lambda x: x[:, :, :1],
        lambda x: x[:1].as_strided((1, 8, 3, 5), (1, 1, 40, 8)),
        lambda x: x[:, :, None, None],
    ],
    ids=["one image", "gaps", "one row", "any batch stride", "rank 6"],
)
def test_a_cpu_group_norm_takes_any_channels_last_strides(view):
    case = Case(2, (2, 8, 3, 5), True, weight=False, bias=False, contiguous_rival=False)
    x, *others = case.inputs("cpu")
    y, _ = case.check("cpu", [view(x.detach()).requires_grad_(), *others])
    assert y.stride(1) == 1


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("norm", ["batch", "instance", 2])
@pytest.mark.parametrize("step", [0, 2], ids=["expanded", "gaps"])
def test_a_cpu_norm_takes_parameters_with_any_stride(norm, last, step):
    case = Case(norm, (3, 8, 3, 5), last, tracked=False)
    x, _, _, *others = case.inputs("cpu")
    weight, bias = (oracle.randn(16, device="cpu") for _ in range(2))

    def results(function):
        y = function(x, *(v.as_strided((8,), (step,)) for v in (weight, bias)), *others)
        return y, *torch.autograd.grad(y.sin().sum(), (x, weight, bias))

    torch.testing.assert_close(results(case.ours), results(case.theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 8, 5), (2, 8, 5, 5)])
def test_a_cpu_group_norm_can_learn_from_channels_last_input_that_needs_no_gradient(shape):
    case = Case(2, shape, True)
    x, *others = case.inputs("cpu")
    losses = (norm(x.detach(), *others).sin().sum() for norm in (case.ours, case.theirs))
    torch.testing.assert_close(*(torch.autograd.grad(loss, others[:2]) for loss in losses))


def test_a_nan_does_not_hide_another_groups_large_mean():
    x = channels_last(torch.randn(2, 4, 30, 30) / 100 + 100)
    x[0, 0, 0, 0] = torch.nan
    exact = F.group_norm(x[1:].double().contiguous(), 2)
    assert (fused.group_norm(x, 2)[1:] - exact).abs().max() <= 1e-4 * exact.abs().max()


@pytest.mark.parametrize(
    "case",
    [Case("batch", (9, 4, 5, 5), True), Case(2, (3, 4, 9)), Case(2, (3, 4, 9, 5), True)],
    ids=str,
)
def test_ordinary_data_on_a_cpu_is_saved_as_it_came(case):
    if case.norm == 2 and case.last and reference.GROUP_KERNEL_CRASHES:
        pytest.skip("this torch needs a contiguous copy")
    inputs, saved = case.inputs("cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.ours(*inputs)
    assert [t.data_ptr() for t in saved if t.dim() > 2] == [inputs[0].data_ptr()]


def test_a_cpu_batch_norm_may_see_near_and_far_data_before_one_backward():
    case = Case("batch", (50, 4))
    x, *others = case.inputs("cpu")
    sum(case.ours(x + shift, *others).sin().sum() for shift in (0, 1000, 0)).backward()
    assert x.grad.isfinite().all()
