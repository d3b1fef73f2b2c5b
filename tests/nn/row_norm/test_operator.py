"""Formulas around a row norm, which is how `fuse` calls it."""

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn import functional as fused
from fusedopt.nn.core import operator
from fusedopt.nn.core.formula_reference import evaluate
from fusedopt.nn.pointwise.operator import ACTIVATION
from fusedopt.nn.pointwise.operator import apply as pointwise_apply
from fusedopt.nn.row_norm.operator import NORM, RowNorm, RowNormOptions, bound
from fusedopt.runtime.replay.plan import Gpu
from fusedopt.tracing.formula import normalized, trace
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, randn, strides_that_matter
from tests.nn.row_norm.test_api import assert_add_norm_matches, assert_norm_matches, tensors

LAYER_NORM = RowNorm((), True, 1e-5)


def apply(formula, norm, *operands):
    return bound(formula, norm)(*operands)[: formula.outputs]


def ada_layer_norm(x, branch, bias, gate, scale, shift, norm=normalized):
    total = x + gate * (branch + bias)
    return norm(total) * (1 + scale) + shift, total


def ada_inputs(rows, device, width=24):
    x, branch = (randn(3, rows, width, device=device) for _ in range(2))
    return x, branch, randn(width, device=device), randn(3, 1, 3 * width, device=device)


ADA = trace(ada_layer_norm, 6)
POST_NORM = trace(lambda x, r, weight: [normalized(F.dropout(x, 0.25) + r, weight)] * 2, 3)


def fused_ada(x, branch, bias, modulation):
    return tuple(apply(ADA, LAYER_NORM, x, branch, bias, *modulation.chunk(3, -1)))


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "adaLN": Layer(fused_ada, ada_inputs),
        "post-norm, listed twice": Layer(
            lambda *inputs: tuple(apply(POST_NORM, LAYER_NORM, *inputs)),
            lambda *arguments: ada_inputs(*arguments)[:3],
            random=True,
        ),
    }


@pytest.mark.parametrize(("rows", "width"), [(70, 24), (2, 8200), (2, 32776)])
def test_ada_layer_norm_matches_torch(bounds_checked, device, rows, width):
    def theirs(x, branch, bias, modulation):
        parts = modulation.chunk(3, -1)
        return ada_layer_norm(x, branch, bias, *parts, lambda x: F.layer_norm(x, (width,)))

    assert_matches(fused_ada, theirs, *ada_inputs(rows, device, width))


@pytest.mark.parametrize("width", [24, 27, 8200])
def test_programs_walk_down_many_tiles(bounds_checked, device, monkeypatch, width):
    monkeypatch.setattr(operator, "gpu_of", lambda device: Gpu(1, 227 * 1024))
    for each in (NORM, ACTIVATION):
        monkeypatch.setattr(each, "calls", {})
    x, _, weight, modulation = ada_inputs(700 if width < 100 else 2, device, width)
    scaled = trace(lambda x, scale: F.silu(x * scale), 2)

    def ours(x, weight, scale):
        return pointwise_apply(scaled, fused.layer_norm(x, (width,), weight, weight), scale)

    def theirs(x, weight, scale):
        return F.silu(F.layer_norm(x, (width,), weight, weight) * scale)

    assert_matches(ours, theirs, x, weight, modulation[..., :width])


@pytest.mark.parametrize(("rows", "width"), [(5, 24584), (10, 24573)])
def test_a_program_keeps_a_weight_and_most_sums_for_the_widest_rows(
    bounds_checked, device, monkeypatch, rows, width
):
    monkeypatch.setattr(operator, "gpu_of", lambda device: Gpu(2, 64 * 1024))
    monkeypatch.setattr(NORM, "calls", {})
    shapes = (rows, width), (width,), (width,)
    assert_matches(
        lambda x, *parameters: fused.layer_norm(x, shapes[1], *parameters),
        lambda x, *parameters: F.layer_norm(x, shapes[1], *parameters),
        *(randn(*shape, device=device, dtype=torch.bfloat16) for shape in shapes),
    )


@pytest.mark.every_card
@pytest.mark.parametrize(("width", "rows"), [(601, 19), (27, 75)], ids=["shifted", "flat"])
def test_rows_that_start_anywhere_keep_their_mask_and_share_no_nan(
    bounds_checked, device, monkeypatch, width, rows
):
    monkeypatch.setattr(operator, "gpu_of", lambda device: Gpu(1, 64 * 1024))
    monkeypatch.setattr(NORM, "calls", {})
    inputs = tensors(rows, device, width)
    assert_add_norm_matches(inputs, True, 0.1)
    inputs[1].data[3, [0, -1]] = torch.nan
    results = oracle.outputs_and_grads(lambda *a: fused.dropout_add_layer_norm(*a, 0.1), inputs)
    for result in results[:4]:
        assert result.isnan().any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize(("width", "rows"), [(27, 601), (150, 61)])
def test_rows_taken_as_flat_runs_match_torch_and_share_no_nan(
    bounds_checked, device, monkeypatch, width, rows
):
    monkeypatch.setattr(operator, "gpu_of", lambda device: Gpu(1, 64 * 1024))
    monkeypatch.setattr(NORM, "calls", {})
    x, _, weight, bias = tensors(rows, device, width, (torch.bfloat16,) * 4)
    assert_norm_matches(x, weight, bias, True)
    x.data[[3, -2], [0, -1]] = torch.nan
    results = oracle.outputs_and_grads(
        lambda x, *a: fused.layer_norm(x, (width,), *a), [x, weight, bias]
    )
    for result in results[:2]:
        assert result.isnan().any(1).nonzero().tolist() == [[3], [rows - 2]]


def test_backward_keeps_the_sum_and_not_its_terms(kernels, device):
    saved, inputs = [], ada_inputs(5, device)[:3]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), print):
        first, second = apply(POST_NORM, LAYER_NORM, *inputs)
    assert sorted(saved) == [1, 24, 2 * 15, 15 * 24]  # the seed, the weight and the statistics
    assert first is not second and first.data_ptr() == second.data_ptr()


def channels_first(x, weight, bias):
    centered = x - x.mean(1, keepdim=True)
    y = centered / (centered.square().mean(1, keepdim=True) + 1e-5).sqrt()
    return y * weight[:, None, None] + bias[:, None, None]


def permuted(x, weight, bias):
    return F.layer_norm(x.permute(0, 2, 3, 1), (8,), weight, bias).permute(0, 3, 1, 2)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("theirs", [channels_first, permuted])
def test_a_norm_over_the_channels_has_torchs_values_and_strides(backend, device, theirs, order):
    x = oracle.laid_out(torch.randn(2, 8, 3, 5, device=device), order).requires_grad_()
    inputs = x, randn(8, device=device), randn(8, device=device)
    norm = LAYER_NORM._replace(dim=1, decomposed=theirs is channels_first)
    formula = trace(normalized, 3)
    y, *_ = assert_matches(lambda *given: apply(formula, norm, *given), theirs, *inputs)
    assert strides_that_matter(y) == strides_that_matter(theirs(*inputs))
    assert NORM.accepts(RowNormOptions(formula, *norm), *inputs)


DIVISORS = {
    "added": lambda x: x.norm(dim=-1, keepdim=True) / 24**0.5 + 0.5,
    "floor": lambda x: (x.norm(dim=-1, keepdim=True) / 24**0.5).clamp_min(0.5),
}


@pytest.mark.parametrize("mode", DIVISORS)
def test_eps_may_be_outside_the_root(backend, device, mode):
    x = torch.randn(3, 24, device=device) * torch.tensor([[0.0], [0.1], [2.0]], device=device)
    norm, formula = RowNorm((24,), False, 0.5, True, eps_mode=mode), trace(normalized, 1)
    assert_matches(
        lambda x: apply(formula, norm, x), lambda x: x / DIVISORS[mode](x), x.requires_grad_()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_gated_norm_has_torchs_types_under_autocast(kernels, decomposed):
    formula = trace(lambda x, gate, mask: normalized(x * mask) * F.silu(gate), 3)
    options = RowNormOptions(formula, (), True, 1e-5, decomposed)
    x, gate = (randn(3, 5, 24, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    mask = torch.rand(3, 5, 1, device="cuda") < 0.7
    with torch.autocast("cuda", torch.bfloat16):
        got = assert_matches(
            lambda *given: NORM(options, *given)[0],
            lambda *given: evaluate(formula, given, NORM.norm(options)),
            *(x, gate, mask),
        )
    assert got[0].dtype == (torch.bfloat16 if decomposed else torch.float32)
