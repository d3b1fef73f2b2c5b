import pytest
import torch
import torch.nn.functional as F

import fusedopt.nn
from fusedopt.nn import functional as fused
from fusedopt.nn.core.activations import NAMED as ACTIVATIONS
from fusedopt.nn.core.activations import activate, activation_formula
from fusedopt.nn.pointwise.api import gated_formula
from fusedopt.nn.pointwise.operator import ACTIVATION, PointwiseOptions
from fusedopt.runtime.replay.record import Recording, specs_of
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, assert_same_bits, randn

DTYPES = torch.float32, torch.bfloat16, torch.float16


def pair(rows, device):
    return randn(rows, 24, device=device), randn(rows, 24, device=device)


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "dropout": Layer(
            lambda x, r: fused.dropout(x, 0.3, activation="silu", residual=r), pair, random=True
        ),
        "gated halves": Layer(
            lambda x: fused.gated_activation(*x.chunk(2, -1)),
            lambda rows, device: pair(rows, device)[:1],
        ),
    }


def assert_dropout_matches(x, residual, p, activation=None):
    noise = oracle.dropout_noise(x, p)

    def theirs(x, residual):
        y = (activate(x, activation) * noise).to(x.dtype)
        return y if residual is None else residual + y

    def ours(x, residual):
        return fused.dropout(x, p, activation=activation, residual=residual)

    return assert_matches(ours, theirs, x, residual)


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [*zip([None, *ACTIVATIONS], [*DTYPES, *DTYPES[::-1]], strict=True)],
    ids=str,
)
def test_dropout_matches_torch(kernels, device, activation, dtype):
    x, residual = (randn(7, 301, device=device, dtype=dtype, std=3) for _ in range(2))
    assert_dropout_matches(x, residual, 0.1, activation)


@pytest.mark.parametrize("shape", [(), (1,), (2047,), (2048,), (3, 1400), (0, 4)], ids=str)
def test_any_size_matches_torch(kernels, device, shape):
    assert_dropout_matches(randn(*shape, device=device), None, 0.5)


def test_an_fp32_residual_gives_an_fp32_sum(kernels, device):
    x = randn(5, 40, device=device, dtype=torch.bfloat16)
    assert_dropout_matches(x, randn(5, 40, device=device), 0.1)


def test_a_broadcast_residual_is_added(kernels, device):
    x, residual = torch.ones(50, 40, device=device), torch.randn(40, device=device)
    dropped = (fused.dropout(x, 0.5, residual=residual) - residual).round()
    assert dropped.unique().tolist() == [0, 2]


def test_a_number_may_be_the_residual_or_the_factor(backend, device):
    x = randn(5, 8, device=device)
    assert_matches(lambda x: fused.gated_activation(x, 2.0), lambda x: F.silu(x) * 2, x)
    assert_same_bits(fused.dropout(x, 1, residual=3.0), torch.full_like(x, 3))


def test_a_sum_follows_the_layout_of_the_residual(kernels, device):
    x, residual = randn(2, 3, 4, 5, device=device), torch.randn(2, 3, 4, 5, device=device)
    residual = residual.contiguous(memory_format=torch.channels_last).requires_grad_()
    y, *_ = assert_dropout_matches(x, residual, 0.3, "silu")
    assert y.stride() == residual.stride()


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [*((name, DTYPES[0]) for name in ACTIVATIONS), ("silu", DTYPES[1]), ("gelu_tanh", DTYPES[2])],
    ids=str,
)
def test_gated_activation_matches_torch(backend, device, activation, dtype):
    assert_matches(
        lambda gate, up: fused.gated_activation(gate, up, activation),
        lambda gate, up: activate(gate, activation) * up,
        *(randn(7, 301, device=device, dtype=dtype, std=3) for _ in range(2)),
    )


@pytest.mark.parametrize(
    ("shape", "split", "copies"),
    [
        ((5, 2 * 1000), lambda x: x.chunk(2, -1), 0),
        ((3, 100, 2 * 12), lambda x: x.chunk(2, -1), 0),
        ((700, 2 * 3), lambda x: x.chunk(2, -1), 0),
        ((2, 2 * 2500), lambda x: x.chunk(2, -1)[::-1], 0),
        ((4, 30), lambda x: (x[:, 1:11], x[:, 20:].contiguous()), 0),
        ((4, 6, 8), lambda x: x.chunk(2, 1), 0),
        ((4, 16), lambda x: (x[:, ::2], x[:, 1::2]), 2),
        ((4, 4), lambda x: (x, x.T), 1),
        ((4, 4), lambda x: (x[:1].expand(4, 4), x), 0),
    ],
)
def test_gate_and_up_may_be_parts_of_one_tensor(kernels, device, shape, split, copies):
    x = randn(*shape, device=device)
    assert_matches(
        lambda x: fused.gated_activation(*split(x)), lambda x: F.silu(split(x)[0]) * split(x)[1], x
    )
    request = ACTIVATION.request(
        PointwiseOptions(gated_formula(activation_formula("silu"))), device
    )
    plan = Recording(request, specs_of((*split(x), None))).plan
    assert len(plan.buffers) == 1 + copies


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_follow_torch_at_extreme_values(kernels, device, activation):
    values = [0.0, -0.0, 1e-30, -1e-30, 30, -30, 200, -200, 1e12, -1e12, torch.nan]
    x = torch.tensor(values, device=device, requires_grad=True)
    up = torch.ones_like(x, requires_grad=True)
    got, wanted = (
        oracle.outputs_and_grads(layer, [x])
        for layer in (lambda x: fused.gated_activation(x, up, activation), ACTIVATIONS[activation])
    )
    torch.testing.assert_close(got, wanted, equal_nan=True)


@pytest.mark.parametrize("p", [0.5, 1])
def test_a_dropped_nan_stays_nan(kernels, device, p):
    bits = torch.full((64,), 0x7FFFFFFF, dtype=torch.int32, device=device)  # a GPU's NaN
    zeros = torch.zeros(64, dtype=torch.bfloat16, device=device)
    y = fused.dropout_add_rms_norm(bits.view(torch.float32), None, p=p, out_dtype=torch.bfloat16)[0]
    assert y.isnan().all() and fused.dropout(zeros / 0, p).isnan().all()


def test_p_of_one_gives_zeros_and_p_of_zero_or_eval_gives_the_input(backend, device):
    x = randn(5, 8, device=device)
    assert not fused.dropout(x, 1).any()
    assert fused.dropout(x, 0) is x and fusedopt.nn.Dropout().eval()(x) is x
    assert_same_bits(fused.dropout(x, 0.5, False, activation="relu", residual=x), x + x.relu())


@pytest.mark.parametrize("activation", [None, "silu"])
def test_inplace_writes_to_the_input(backend, device, activation):
    x = randn(50, 8, device=device)
    target = x * 1
    y = fused.dropout(target, 0.5, inplace=True, activation=activation)
    wanted = activate(x, activation) * 2 * (y != 0)
    assert y is target and 0 < y.count_nonzero() < y.numel()
    torch.testing.assert_close(y, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, wanted)))


def test_backward_keeps_only_the_seed(kernels, device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), print):
        fused.dropout(*pair(5, device)[:1], 0.5, residual=randn(5, 24, device=device))
    assert saved == [8]


@pytest.mark.parametrize(
    ("p", "dtype"), [(-0.1, torch.float32), (1.1, torch.float32), (0.5, torch.int64)]
)
def test_bad_input_raises_what_torch_raises(kernels, device, p, dtype):
    oracle.assert_raises_like(
        fused.dropout, F.dropout, torch.ones(4, dtype=dtype, device=device), p
    )


def test_the_module_stands_in_for_torchs(backend, device):
    module = fusedopt.nn.Dropout(0.25)
    assert isinstance(module, torch.nn.Dropout) and repr(module) == repr(torch.nn.Dropout(0.25))
    assert module(torch.full((200,), 3.0, device=device)).unique().tolist() == [0, 4]


def kept(shape, p, device):
    return (fused.dropout(torch.ones(shape, device=device), p) != 0).double()


def assert_within_chance(mean, p, count):
    """Of `count` independent trials. Five deviations: by chance, once in 1.7 million."""
    assert abs(mean - p) < 5 * (p * (1 - p) / count) ** 0.5


@pytest.mark.parametrize("p", [0.1, 0.5, 0.998, 0.002])
def test_the_keep_rate_is_right_in_every_lane(kernels, device, p):
    mask = kept((8192, 8), p, device)
    assert_within_chance(mask.mean(), 1 - p, mask.numel())
    for lane in mask.T:
        assert_within_chance(lane.mean(), 1 - p, len(lane))


def test_masks_are_independent_across_elements_rows_calls_and_layers(kernels, device):
    first, second = kept((32, 1024), 0.5, device), kept((32, 1024), 0.5, device)
    in_norm = fused.dropout_add_rms_norm(torch.ones_like(first).float(), None, p=0.5)[1] != 0
    shifted = [first.flatten().roll(by).view_as(first) for by in (1, 2, 8, 1024, 2048)]
    for other in (second, in_norm, *shifted):
        assert_within_chance((first == other).double().mean(), 0.5, first.numel())


def test_the_seed_decides_the_mask(kernels, device):
    def mask(seed):
        torch.manual_seed(seed)
        return kept((256,), 0.5, device)

    assert torch.equal(mask(5), mask(5)) and not torch.equal(mask(5), mask(6))
