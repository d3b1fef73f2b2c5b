"""The channel norms' values, layouts and memory.

Each mix of tile, types and fusions compiles its own kernels. So options are varied one at a time on
a few shapes, and the tests of odd values reuse the kernels of `SHAPES`.
"""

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

from fusedopt.nn import functional as fused
from fusedopt.nn.channel_norm.launch.launcher import Launcher
from fusedopt.nn.core import activations
from fusedopt.runtime.replay.plan import Gpu
from tests.nn import oracle
from tests.nn.channel_norm.cases import Case, channels_last, in_several_passes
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
    Case(2, (2, 16, 32, 40)),
    Case(12, (2, 120, 3, 5), last=True),
    Case(1, (2, 6, 5, 3, 3), last=True),
    Case(1, (1, 8, 20, 64), last=True),
    Case("batch", (65, 5, 257)),
    Case("batch", (9, 3, 8, 9)),
    Case("batch", (5, 64, 3, 7), last=True),
    Case("batch", (3, 56, 5)),
]
FUSED = [replace(case, activation="relu", residual=F32, p=0.25) for case in SHAPES]
# Planar and ragged; in rows; and both of those, with statistics for each sample.
BATCH, BATCH_LAST, INSTANCE, GROUP_LAST = FUSED[3], FUSED[6], FUSED[8], FUSED[17]


@pytest.fixture(params=["single_pass", "multi_pass"])
def path(request):
    """The single read wherever it fits, and then never."""
    with in_several_passes() if request.param == "multi_pass" else contextlib.nullcontext():
        yield


def on_paths(single_pass, multi_pass):
    """Runs a test on some cases in a single pass, and on others in several."""
    pairs = [(case, "single_pass") for case in single_pass] + [
        (case, "multi_pass") for case in multi_pass
    ]
    return pytest.mark.parametrize(("case", "path"), pairs, indirect=["path"], ids=str)


def varied(case, activation=None, residual=None, p=0.0, **changes):
    return replace(case, activation=activation, residual=residual, p=p, **changes)


def check_with_layout(case, device):
    inputs = case.inputs(device)
    y, x_grad, *_ = case.check(device, inputs)
    assert strides_that_matter(y) == strides_that_matter(inputs[0])
    return strides_that_matter(x_grad) == strides_that_matter(y)


@pytest.mark.parametrize("case", FUSED, ids=str)
def test_every_shape_matches_torch_in_its_layout_and_in_bounds(bounds_checked, path, device, case):
    assert check_with_layout(case, device)


@pytest.mark.parametrize("launches", [1, 2])
@pytest.mark.parametrize("case", FUSED, ids=str)
def test_phases_may_share_a_launch(bounds_checked, device, case, launches):
    with in_several_passes(launches):
        case.check(device)


@pytest.mark.parametrize("case", SHAPES, ids=str)
def test_the_reference_matches_torch_and_keeps_the_layout(case):
    check_with_layout(replace(case, activation="silu", residual=F32, contiguous_rival=False), "cpu")


FUSIONS = [
    varied(BATCH_LAST, None, F32),
    varied(BATCH_LAST, "leaky_relu", F32),
    varied(BATCH_LAST, "silu"),
    varied(INSTANCE, "relu", p=1e-4),
    varied(INSTANCE, "gelu", F32),
]


@on_paths(
    [
        *FUSIONS,
        replace(BATCH, p=1.0),
        Case("batch", (2, 3, 8), activation="gelu_tanh"),
        Case(2, (2, 4, 8), activation="silu"),
        Case(1, (2, 8, 3), True),
    ],
    [
        varied(BATCH, None, F32, 1e-4),
        Case("instance", (2, 4, 16), True, "leaky_relu"),
    ],
)
def test_every_fusion_matches_torch(kernels, path, device, case):
    case.check(device)


@pytest.mark.parametrize("activation", [None, *activations.NAMED, F.hardswish])
@pytest.mark.parametrize("residual", [None, F32])
def test_the_reference_takes_every_fusion(activation, residual):
    varied(GROUP_LAST, activation, residual, contiguous_rival=False).check("cpu")


@on_paths(
    [
        varied(BATCH, "silu", BF16, dtype=BF16, parameters=BF16),
        varied(INSTANCE, "silu", dtype=F16, parameters=F16),
        varied(GROUP_LAST, "silu", F16),
    ],
    [
        varied(BATCH_LAST, "silu", F16, dtype=F16, parameters=F16),
        varied(INSTANCE, "silu", F32, dtype=BF16),
    ],
)
def test_mixed_types_match_torch(kernels, path, device, case):
    case.check(device)


@on_paths(
    [
        varied(BATCH_LAST, "relu", weight=False, bias=False),
        varied(BATCH_LAST, "relu", bias=False),
        varied(INSTANCE, "relu", weight=False),
    ],
    [
        varied(BATCH_LAST, "relu", weight=False),
        varied(GROUP_LAST, "relu", weight=False, bias=False),
    ],
)
def test_parameters_and_tracking_are_optional(kernels, path, device, case):
    replace(case, tracked=False).check(device)


@pytest.mark.parametrize(
    ("case", "learns"), [(BATCH, True), (BATCH_LAST, False), (INSTANCE, True)], ids=str
)
def test_running_statistics_give_gradients_and_stay_put(kernels, device, case, learns):
    case = replace(case, training=False)
    inputs = case.inputs(device)
    for parameter in inputs[1:3]:
        parameter.requires_grad_(learns)
    before = oracle.copies(inputs)
    case.check(device, inputs)
    assert_same_bits(inputs[4:], before[4:])


def test_an_eval_backward_uses_the_statistics_of_its_forward(kernels, device):
    case = replace(BATCH, training=False)
    inputs = case.inputs(device)
    y = case.ours(*inputs)
    wanted = torch.autograd.grad(y.sum(), inputs[:3], retain_graph=True)
    replace(case, training=True).ours(*inputs)
    assert_same_bits(torch.autograd.grad(y.sum(), inputs[:3]), wanted)


def test_buffers_may_be_shared_with_an_earlier_call_of_torchs(kernels, device):
    x, weight, bias, _, mean, variance = inputs = BATCH.inputs(device)
    first = F.batch_norm(x, mean, variance, weight, bias, True)
    (first + BATCH.ours(*inputs)).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("case", [*FUSED, replace(BATCH, training=False)], ids=str)
def test_a_large_mean_does_not_cancel_the_variance(kernels, path, device, case):
    case = replace(case, mean=100.0, std=0.01)
    inputs = case.inputs(device)
    inputs[3].data += 20  # away from ReLU's kink, which the input's rounding could cross
    case.check(device, inputs)


def test_buffers_with_gaps_are_updated_where_torch_would_update_a_copy():
    def as_with_cudnn(x, mean, variance, *rest, batch_norm=F.batch_norm):
        return batch_norm(x, mean.contiguous(), variance.contiguous(), *rest)

    x, spaced, wanted = torch.randn(3, 4, 5), torch.ones(4, 2).t(), torch.ones(2, 4)
    F.batch_norm(x, *wanted, training=True)
    with mock.patch.object(F, "batch_norm", as_with_cudnn):
        fused.batch_norm(x, *spaced, training=True, activation="relu")
    assert_same_bits(spaced, wanted)


@pytest.mark.parametrize("case", [BATCH, INSTANCE, FUSED[15]], ids=str)
def test_constant_input_and_zero_weights_match_torch(kernels, path, device, case):
    inputs = case.inputs(device)
    inputs[0].data[:, :3], inputs[1].data[2:4] = 3.0, 0.0
    case.check(device, inputs)


@pytest.mark.parametrize(
    "case", [BATCH, BATCH_LAST, INSTANCE, FUSED[9], FUSED[15], GROUP_LAST], ids=str
)
def test_a_nan_spoils_its_own_statistic_and_no_other(kernels, path, device, case):
    inputs = case.inputs(device)
    inputs[0].data[1, 2][(-1,) * (len(case.shape) - 2)] = math.nan  # in a vector of two channels
    case.check(device, inputs)


@pytest.mark.every_case  # Triton 3.6 can misnumber a lane of the last
@pytest.mark.parametrize(
    ("groups", "shape"),
    [(5, (71, 5, 7, 7)), (4, (9, 40, 7, 7)), (3, (19, 21, 13, 13)), (3, (3, 3, 14, 14))],
    ids=["eight in a tile", "one in a tile", "three blocks of two warps", "two in a tile"],
)
def test_groups_that_share_vectors_keep_to_their_own_elements(
    bounds_checked, device, groups, shape
):
    case = replace(FUSED[15], norm=groups, shape=shape)
    inputs = case.inputs(device)
    # With one multiprocessor, each program takes several steps.
    with mock.patch("fusedopt.nn.core.operator.gpu_of", return_value=Gpu(1, 48 * 1024)):
        case.check(device, inputs)
        rows = inputs[0].data.view(shape[0] * groups, -1)
        rows[1, 0] = rows[groups + 1, -1] = math.nan
        case.check(device, inputs)


@pytest.mark.parametrize(
    ("groups", "channels"), [(2, 512), (1, 255)], ids=["whole vectors", "shared vectors"]
)
def test_a_group_of_several_rows_has_one_statistic(bounds_checked, device, groups, channels):
    case = replace(FUSED[15], norm=groups, shape=(3, channels, 7, 7))
    with (
        mock.patch("fusedopt.nn.core.operator.gpu_of", return_value=Gpu(1, 48 * 1024)),
        mock.patch.object(
            Launcher, "row_pairs", side_effect=Launcher.row_pairs, autospec=True
        ) as spy,
    ):
        inputs = case.inputs(device)
        inputs[0].data[:, :50] += 5  # so that the rows' means differ
        case.check(device, inputs)
        inputs[0].data[1, -1, -1, -1] = math.nan
        case.check(device, inputs)
        inputs = replace(case, shape=(2, channels, 7, 7), mean=100.0, std=0.01).inputs(device)
        inputs[3].data += 20  # away from ReLU's kink
        case.check(device, inputs)
    in_parts = {each.args[0].backward for each in spy.mock_calls if each.args[1].tile.parts > 1}
    assert in_parts == {False, True}, "both directions should cut the group"


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 2:],
        lambda x: channels_last(x)[:, 2:],
        lambda x: x[:, 2:].transpose(2, 3),
        lambda x: x[:1, 2:].expand(9, -1, -1, -1),
        lambda x: x.flatten()[1 : 1 + 9 * 8 * 49].view(9, 8, 7, 7),
    ],
    ids=["sliced", "sliced channels-last", "transposed", "expanded", "unaligned"],
)
def test_inputs_may_have_any_strides(kernels, device, view):
    case = replace(BATCH, last=True, p=0.0)
    inputs = case.inputs(device)
    inputs[0] = view(torch.randn(9, 10, 7, 7, device=device)).requires_grad_()
    inputs[1] = torch.randn(16, device=device)[::2].requires_grad_()
    case.check(device, inputs)


def test_strided_buffers_and_a_broadcast_residual_are_served(kernels, device):
    case = Case("batch", (3, 4, 5), activation="relu", residual=F32)
    for position, tensor in (3, randn(4, 1, device=device)), (4, torch.ones(8, device=device)[::2]):
        inputs = case.inputs(device)
        inputs[position] = tensor
        case.check(device, inputs)


@st.composite
def cases(draw):
    shape = draw(st.integers(1, 5)), draw(st.sampled_from([1, 3, 8, 10, 40]))
    shape += tuple(draw(st.lists(st.integers(1, 12), max_size=2)))
    norm = draw(st.sampled_from(["batch", "instance", 1, math.gcd(shape[1], 4)]))
    pooled = {"batch": shape[0], "instance": 1}.get(norm) or shape[1] // norm
    assume(pooled * math.prod(shape[2:]) > 3)
    return Case(norm, shape, draw(st.booleans()), "relu", F32, 0.25)


@settings(max_examples=8)
@given(cases(), st.booleans())
def test_drawn_cases_match_torch(kernels, device, case, multi_pass):
    torch.manual_seed(0)
    with in_several_passes() if multi_pass else contextlib.nullcontext():
        case.check(device)


@pytest.mark.parametrize(
    ("case", "extra_bits"), [*zip(FUSIONS, (0, 1, 0, 0, 32), strict=True), (BATCH, 1)], ids=str
)
def test_backward_keeps_the_input_statistics_and_little_else(kernels, device, case, extra_bits):
    inputs, saved = case.inputs(device), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        case.ours(*inputs)
    known = {tensor.data_ptr() for tensor in inputs[:3]}
    statistics = case.shape[1] * (1 if case.norm == "batch" else case.shape[0])
    extra = sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in known)
    seed = 8 if case.p else 0
    assert extra == 2 * statistics * 4 + seed + extra_bits * math.prod(case.shape) // 8


def test_a_numpy_integer_counts_groups(kernels, device):
    x = randn(3, 4, 9, device=device)
    oracle.assert_matches(
        lambda x: fused.group_norm(x, np.int64(2)), lambda x: F.group_norm(x, 2), x
    )


@pytest.mark.parametrize("launches", [2, 3])
def test_a_merge_loops_over_many_partial_results(kernels, device, launches):
    with in_several_passes(launches):
        replace(FUSED[5], shape=(1, 3, 370, 370)).check(device)


@pytest.mark.parametrize("shape", [(1, 20, 64, 64), (1, 60, 28, 28), (2, 130, 14, 14)])
def test_the_largest_single_pass_groups_match_torch(kernels, device, shape):
    Case(2, shape, activation="silu", dtype=BF16).check(device)


def test_the_output_may_be_changed_in_place(kernels, device):
    x = randn(3, 4, 9, device=device)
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


@pytest.mark.real_gpu("the simulator would take many minutes")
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


@pytest.mark.real_gpu("the simulator would take many minutes and 30 GiB")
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
