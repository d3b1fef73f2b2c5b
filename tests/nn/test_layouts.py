"""Every layer's result has torch's strides, for inputs in any order of strides."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn import functional as fused
from fusedopt.nn.core import layouts
from fusedopt.nn.max_pool import api as pooling
from fusedopt.nn.row_norm import api as row_norm
from fusedopt.nn.row_norm.operator import NORM, RowNormOptions
from fusedopt.runtime.replay.record import Recording, specs_of
from fusedopt.tracing.formula import trace
from tests.nn import oracle
from tests.nn.guarantees import assert_near
from tests.nn.oracle import every_order, laid_out, strides_that_matter

SHAPE = 2, 3, 5, 24


def odd_views(x):
    """With gaps, with elements that repeat, and with dimensions of size 1."""
    return [x[:, ::2], x[:1].expand_as(x), x[..., :1].expand_as(x), x[:1], x[:, :1], x[:, :, :1]]


def test_a_sums_strides_and_the_suggested_format_are_torchs():
    formula = trace(lambda x, residual: residual + x.relu(), 2)
    for shape in (2, 3, 4, 5), (2, 1, 3, 1), (1, 3, 1, 1):
        dense = every_order(torch.empty(shape))
        views = [*dense, *(view for x in dense[::5] for view in odd_views(x))]
        for x, residual in itertools.product(views, repeat=2):
            if x.shape == residual.shape:
                (strides,) = layouts.output_strides(formula, (x, residual), tuple(x.shape))
                got = torch.empty_strided(x.shape, strides)
                assert strides_that_matter(got) == strides_that_matter(residual + x.relu())
        for x in views:
            kept = F.max_pool2d(x, 1).stride() != torch.empty(x.shape).stride()
            same = torch.empty(x.shape).is_contiguous(memory_format=torch.channels_last)
            assert same or layouts.suggests_channels_last(x.shape, x.stride()) == kept


def added(norm):
    return lambda x, residual: (norm(residual + x, (24,)), residual + x)


# Ours and torch's. torch's CPU operators give the strides that its CUDA ones do.
LAYERS = {
    "layer_norm": (lambda x, _: fused.layer_norm(x, (24,)), lambda x, _: F.layer_norm(x, (24,))),
    "rms_norm": (lambda x, _: fused.rms_norm(x, (24,)), lambda x, _: F.rms_norm(x, (24,))),
    "add_rms_norm": (fused.dropout_add_rms_norm, added(F.rms_norm)),
    "activation": (
        lambda x, residual: fused.dropout(x, 0, activation="silu", residual=residual),
        lambda x, residual: residual + F.silu(x),
    ),
    "gate": (fused.gated_activation, lambda gate, up: F.silu(gate) * up),
}


def assert_same_results_and_strides(ours, theirs, x, other, device):
    def results(function, device):
        inputs = [t.new_empty_strided(t.shape, t.stride(), device=device) for t in (x, other)]
        inputs = [mine.copy_(t) for mine, t in zip(inputs, (x, other), strict=True)]
        found = oracle.outputs_and_grads(function, [inputs[0].requires_grad_(), inputs[1]])
        return [t.cpu() for t in found], [strides_that_matter(y) for y in found[:-1]]

    (got, strides), (wanted, torchs) = results(ours, device), results(theirs, "cpu")
    assert strides == torchs, (x.stride(), other.stride())
    assert_near(got, wanted)


@pytest.mark.parametrize("name", LAYERS)
def test_any_order_of_strides_gives_torchs_strides_and_values(bounds_checked, device, name):
    inputs, others = (every_order(torch.randn(SHAPE)) for _ in range(2))
    for at, x in enumerate(inputs):
        for other in others[0], others[at], others[(at + 6) % 24]:
            assert_same_results_and_strides(*LAYERS[name], x, other, device)


@pytest.mark.parametrize("name", ["rms_norm", "add_rms_norm", "activation"])
def test_compiled_layers_give_torchs_strides(kernels, device, name):
    torch.compiler.reset()
    ours, theirs = LAYERS[name]
    compiled = torch.compile(
        ours, fullgraph=True, dynamic=name == "add_rms_norm", backend="aot_eager"
    )
    for order in (0, 2, 1, 3), (0, 2, 3, 1):
        x, other = (laid_out(torch.randn(SHAPE), order) for _ in range(2))
        assert_same_results_and_strides(compiled, theirs, x, other, device)


def test_max_pooling_keeps_channels_last_only_where_torch_does(kernels, device):
    for x in every_order(torch.randn(2, 8, 5, 6)):
        got = pooling.max_pool(torch.nn.MaxPool2d(3, 2, 1), x.to(device))
        assert got.stride() == F.max_pool2d(x, 3, 2, 1).stride()


VIEWS = {
    "heads": lambda new, width: new(2, 5, 3, width).transpose(1, 2),
    "positions first": lambda new, width: new(5, 2, width).transpose(0, 1),
    "a third of a projection": lambda new, width: new(2, 5, 3, 2, width)[:, :, 1].transpose(1, 2),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("adds", [False, True])
def test_contiguous_rows_are_read_where_they_lie(view, adds):
    pytest.importorskip("triton")
    x = VIEWS[view](torch.empty, 24)
    formula = row_norm.norm_formula(None, None, 0.0 if adds else None, adds, False, False)
    options = RowNormOptions(formula, (24,), False, 1e-5)
    inputs = x, torch.empty(x.shape) if adds else None, None, None
    plan = Recording(NORM.request(options, x.device, [True]), specs_of((*inputs, None))).plan
    assert NORM.accepts(options, *inputs)
    assert len(plan.buffers) == formula.outputs + 1  # and the statistics


@pytest.mark.parametrize(
    ("view", "width"),
    [("a third of a projection", 24), ("heads", 27), ("heads", 8200), ("positions first", 16392)],
)
def test_scattered_rows_match_torch_in_every_tiling(bounds_checked, device, view, width):
    def new(*shape):
        return torch.randn(shape, device=device)

    x, residual = (VIEWS[view](new, width).requires_grad_() for _ in range(2))
    noise = oracle.dropout_noise(x, 0.25)

    def theirs(x, residual):
        total = residual + (x * noise).to(x.dtype)
        return F.layer_norm(total, (width,)), total

    oracle.assert_matches(lambda *i: fused.dropout_add_layer_norm(*i, p=0.25), theirs, x, residual)


@pytest.mark.parametrize("adds", [False, True])
def test_a_transposed_residual_stream_keeps_its_strides_and_the_mask(kernels, device, adds):
    stream = torch.randn(2, 24, 5, device=device).mT
    x = (stream.contiguous() if adds else stream).clone().requires_grad_()
    noise = oracle.dropout_noise(x, 0.25)  # torch's dropout would draw another

    def ours(x, residual):
        return fused.dropout_add_layer_norm(x, residual, p=0.25)

    def theirs(x, residual):
        total = (x * noise).to(x.dtype) + (residual if adds else 0)
        return F.layer_norm(total, (24,)), total

    residual = stream.requires_grad_() if adds else None
    y, total, *_ = oracle.assert_matches(ours, theirs, x, residual)
    assert y.is_contiguous() and total.stride() == stream.stride()


def test_tritons_own_launcher_takes_scattered_rows(launcher, device):
    x = VIEWS["positions first"](torch.randn, 24)
    assert_same_results_and_strides(*LAYERS["add_rms_norm"], x, x.cos(), device)
