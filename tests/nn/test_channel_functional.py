"""The channel norms' values, layouts and memory."""

import contextlib
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fusedopt.kernels import channel_tiling
from fusedopt.nn import functional as fused
from fusedopt.nn import references
from tests.nn import oracle
from tests.nn.channel_cases import Case, channels_last, streaming
from tests.nn.oracle import assert_same_bits, randn, strides_that_matter

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
NORMS = "batch", "instance", 2

SHAPES = [
    Case("batch", (37, 3)),
    Case("batch", (70, 72)),
    Case("batch", (2, 5, 3)),
    Case("batch", (9, 8, 7, 7)),
    Case("batch", (2, 3, 57, 57)),
    Case("batch", (3, 3, 33, 35), last=True),
    Case("batch", (3, 24, 2, 3, 4), last=True),
    Case("batch", (1, 1, 130, 131)),
    Case("instance", (3, 5, 7)),
    Case("instance", (2, 16, 11), last=True),
    Case("instance", (2, 3, 57, 57), last=True),
    Case("instance", (2, 3, 57, 57)),
    Case("instance", (2, 3, 4, 4, 4)),
    Case(4, (3, 24)),
    Case(3, (3, 9, 1, 1), last=True),
    Case(3, (3, 9, 7, 7)),
    Case(2, (2, 20, 32, 32)),
    Case(12, (2, 120, 3, 5), last=True),
    Case(1, (2, 6, 5, 3, 3), last=True),
    Case(1, (1, 8, 20, 64), last=True),
]


@pytest.fixture(params=["resident", "streamed"])
def path(request):
    """The single read wherever it fits, and then never."""
    with streaming() if request.param == "streamed" else contextlib.nullcontext():
        yield


def check_with_layout(case, device):
    inputs = case.inputs(device)
    y, x_grad, *_ = case.check(device, inputs)
    assert strides_that_matter(y) == strides_that_matter(inputs[0])
    return strides_that_matter(x_grad) == strides_that_matter(y)


@pytest.mark.parametrize("case", SHAPES, ids=str)
def test_every_shape_matches_torch_in_its_layout_and_in_bounds(bounds_checked, path, device, case):
    assert check_with_layout(replace(case, activation="relu", residual=F32, p=0.25), device)


@pytest.mark.parametrize("case", SHAPES, ids=str)
def test_the_reference_matches_torch_and_keeps_the_layout(case):
    check_with_layout(replace(case, activation="silu", residual=F32, contiguous_rival=False), "cpu")


@pytest.mark.parametrize("activation", [None, *references.ACTIVATIONS])
@pytest.mark.parametrize("residual", [None, F32])
def test_every_fusion_matches_torch(kernels, path, device, activation, residual):
    Case(2, (2, 8, 8), True, activation, residual).check(device)
    Case("batch", (2, 9, 19), False, activation, residual, p=0.5).check(device)


@pytest.mark.parametrize("p", [1e-4, 1.0])
def test_extreme_probabilities_match_torch(kernels, device, p):
    Case("batch", (4, 8, 8), activation="relu", p=p).check(device)


@pytest.mark.parametrize(
    ("dtype", "parameters", "residual"),
    [(BF16, BF16, BF16), (BF16, F32, F32), (F16, F16, None), (F16, F32, BF16), (F32, F32, F16)],
)
@pytest.mark.parametrize("norm", NORMS)
def test_mixed_types_match_torch(kernels, path, device, norm, dtype, parameters, residual):
    case = Case(norm, (3, 8, 5, 5), norm == 2, "silu", residual, 0.0, dtype, parameters)
    case.check(device)


@pytest.mark.parametrize(("weight", "bias"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("norm", NORMS)
def test_parameters_and_tracking_are_optional(kernels, path, device, norm, weight, bias):
    Case(norm, (2, 4, 9), activation="relu", weight=weight, bias=bias, tracked=False).check(device)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("learns", [False, True], ids=["frozen", "eval"])
@pytest.mark.parametrize("norm", ["batch", "instance"])
def test_running_statistics_give_gradients_and_stay_put(kernels, device, norm, learns, last):
    case = Case(norm, (2, 5, 9, 9), last, "relu", F32, training=False)
    inputs = case.inputs(device)
    for parameter in inputs[1:3]:
        parameter.requires_grad_(learns)
    before = oracle.copies(inputs)
    case.check(device, inputs)
    assert_same_bits(inputs[4:], before[4:])


def test_an_eval_backward_uses_the_statistics_of_its_forward(kernels, device):
    case = Case("batch", (3, 4, 9), activation="silu", training=False)
    inputs = case.inputs(device)
    y = case.ours(*inputs)
    wanted = torch.autograd.grad(y.sum(), inputs[:3], retain_graph=True)
    replace(case, training=True).ours(*inputs)
    assert_same_bits(torch.autograd.grad(y.sum(), inputs[:3]), wanted)


def test_buffers_may_be_shared_with_an_earlier_call_of_torchs(kernels, device):
    x, weight, bias, _, mean, variance = Case("batch", (3, 4, 9)).inputs(device)
    first = F.batch_norm(x, mean, variance, weight, bias, True)
    (first + fused.batch_norm(x, mean, variance, weight, bias, True)).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_a_large_mean_does_not_cancel_the_variance(kernels, path, device, norm, last):
    Case(norm, (3, 8, 23, 25), last, "silu", mean=100.0, std=0.01).check(device)


@pytest.mark.parametrize(
    "case",
    [
        Case("batch", (300, 8)),
        Case("batch", (40, 3, 7, 7)),
        Case("batch", (3, 5, 4, 5, 6), True),
        Case("batch", (3, 8, 50), training=False),
        Case("instance", (2, 3, 500), True),
        Case(2, (5, 64)),
    ],
    ids=str,
)
def test_a_large_mean_is_handled_in_every_rank_and_mode(kernels, path, device, case):
    replace(case, mean=100.0, std=0.01).check(device)


def test_buffers_with_gaps_are_updated_where_torch_would_update_a_copy():
    def as_with_cudnn(x, mean, variance, *rest, batch_norm=F.batch_norm):
        return batch_norm(x, mean.contiguous(), variance.contiguous(), *rest)

    x, spaced, wanted = torch.randn(3, 4, 5), torch.ones(4, 2).t(), torch.ones(2, 4)
    F.batch_norm(x, *wanted, training=True)
    with mock.patch.object(F, "batch_norm", as_with_cudnn):
        fused.batch_norm(x, *spaced, training=True, activation="relu")
    assert_same_bits(spaced, wanted)


@pytest.mark.parametrize("norm", NORMS)
def test_constant_input_and_zero_weights_match_torch(kernels, path, device, norm):
    case = Case(norm, (2, 4, 11), activation="gelu_tanh")
    inputs = case.inputs(device)
    inputs[0].data[:, :2], inputs[1].data[1:3] = 3.0, 0.0
    case.check(device, inputs)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_a_nan_spoils_its_own_statistic_and_no_other(kernels, path, device, norm, last):
    case = Case(norm, (3, 8, 3, 3), last, "relu", F32)
    inputs = case.inputs(device)
    inputs[0].data[1, 3, 2, 2] = math.nan  # shares a vector with another channel
    case.check(device, inputs)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 2:],
        lambda x: channels_last(x)[:, 2:],
        lambda x: x[:, 2:].transpose(2, 3),
        lambda x: x[:1, 2:].expand(3, -1, -1, -1),
        lambda x: x.flatten()[1 : 1 + 3 * 8 * 16].view(3, 8, 4, 4),
    ],
    ids=["sliced", "sliced channels-last", "transposed", "expanded", "unaligned"],
)
def test_inputs_may_have_any_strides(kernels, device, view):
    case = Case("batch", (3, 8, 4, 4), last=True, activation="silu", residual=F32)
    inputs = case.inputs(device)
    inputs[0] = view(torch.randn(3, 10, 4, 4, device=device)).requires_grad_()
    inputs[1] = torch.randn(16, device=device)[::2].requires_grad_()
    case.check(device, inputs)


def test_strided_buffers_and_a_broadcast_residual_are_served(kernels, device):
    case = Case("batch", (3, 4, 5), activation="relu", residual=F32)
    for position, tensor in (3, randn(4, 1, device=device)), (4, torch.ones(8, device=device)[::2]):
        inputs = case.inputs(device)
        inputs[position] = tensor
        case.check(device, inputs)


@settings(max_examples=30)
@given(st.data())
def test_drawn_cases_match_torch(kernels, device, data):
    shape = data.draw(st.integers(1, 5)), data.draw(st.sampled_from([1, 3, 8, 10, 40]))
    shape += tuple(data.draw(st.lists(st.integers(1, 12), max_size=2)))
    norm = data.draw(st.sampled_from(["batch", "instance", 1, math.gcd(shape[1], 4)]))
    pooled = {"batch": shape[0], "instance": 1}.get(norm) or shape[1] // norm
    assume(pooled * math.prod(shape[2:]) > 3)
    fusion = data.draw(st.sampled_from([(None, None), ("leaky_relu", F32), ("gelu", None)]))
    torch.manual_seed(0)
    with streaming() if data.draw(st.booleans()) else contextlib.nullcontext():
        Case(norm, shape, data.draw(st.booleans()), *fusion).check(device)


@pytest.mark.parametrize(
    ("activation", "residual", "extra_bits"),
    [
        ("silu", None, 0),
        (None, F32, 0),
        ("relu", F32, 1),
        ("leaky_relu", F32, 1),
        ("gelu", F32, 32),
    ],
)
@pytest.mark.parametrize("shape", [(2, 8, 8, 8), (2, 4, 7, 7)])
def test_backward_keeps_the_input_statistics_and_little_else(
    kernels, device, shape, activation, residual, extra_bits
):
    case, saved = Case(2, shape, False, activation, residual, p=0.1), []
    inputs = case.inputs(device)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.ours(*inputs)
    known = {tensor.data_ptr() for tensor in inputs[:3]}
    statistics_and_seed = 2 * (shape[0] * 2) * 4 + 8
    extra = sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in known)
    assert extra == statistics_and_seed + extra_bits * math.prod(shape) // 8


def test_a_numpy_integer_counts_groups(kernels, device):
    x = randn(3, 6, 17, device=device)
    oracle.assert_matches(
        lambda x: fused.group_norm(x, np.int64(3)), lambda x: F.group_norm(x, 3), x
    )


@pytest.mark.parametrize("case", [Case("batch", (700, 3, 4), True), Case(1, (2, 40, 9))], ids=str)
def test_a_merge_loops_over_many_partial_results(kernels, device, case):
    with streaming(), mock.patch.object(channel_tiling, "MERGE_TILE", 8):
        case.check(device)


@pytest.mark.parametrize("shape", [(1, 20, 64, 64), (1, 60, 28, 28)])
def test_the_largest_resident_groups_match_torch(kernels, device, shape):
    Case(2, shape, activation="silu", dtype=BF16).check(device)


def test_the_output_may_be_changed_in_place(kernels, device):
    x = randn(3, 4, 5, device=device)
    oracle.assert_matches(
        lambda x: fused.group_norm(x, 2).relu_(), lambda x: F.group_norm(x, 2).relu(), x
    )


def test_out_dtype_rounds_the_result_once(backend, device):
    x = randn(3, 4, 9, device=device)
    oracle.assert_matches(
        lambda x: fused.group_norm(x, 2, activation="silu", out_dtype=BF16).to(x.dtype),
        lambda x: F.silu(F.group_norm(x, 2)).to(BF16 if x.dtype == F32 else x.dtype).to(x.dtype),
        x,
    )
    assert fused.batch_norm(x, None, None, training=True, out_dtype=F16).dtype == F16


@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0)])
def test_empty_input_is_left_to_torch(backend, device, shape):
    x, mean, variance = randn(*shape, device=device), *torch.ones(2, 4, device=device)
    assert fused.batch_norm(x, mean, variance, training=True, activation="relu").shape == shape
    assert mean.eq(1).all() and variance.eq(1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case(32, (8, 320, 64, 64), activation="silu"),
        Case("instance", (4, 64, 128, 128), activation="silu"),
        Case("instance", (1, 3, 2001, 2001), activation="gelu"),
        Case("batch", (64, 256, 14, 14), activation="silu", residual=BF16, p=0.1),
        Case("batch", (32, 65, 57, 57), residual=BF16),
    ],
    ids=str,
)
def test_sizes_that_fill_a_gpu_match_torch(launcher, device, case, last):
    replace(case, last=last, dtype=BF16).check(device)


@pytest.mark.gpu
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_past_2_to_the_31_elements_repeated_samples_match_one_alone(kernels, device, norm, last):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB")
    case = Case(norm, (1, 6, 1001, 1001), last, "silu", dtype=BF16, tracked=False)
    x, *others = case.inputs(device)

    def last_sample(x):
        y = case.ours(x.requires_grad_(), *others)
        return y[-1].detach().clone(), torch.autograd.grad(y, x, y.detach())[0][-1].clone()

    many = x.detach().expand(360, -1, -1, -1)
    got = last_sample(channels_last(many) if last else many.contiguous())
    torch.testing.assert_close(got, last_sample(x), rtol=2**-6, atol=2**-6)
