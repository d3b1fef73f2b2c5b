import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusedopt.nn
from fusedopt.nn import functional as fused
from fusedopt.nn.core.activations import NAMED as ACTIVATIONS
from fusedopt.nn.core.activations import activate
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, assert_raises_like, assert_same_bits, randn

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def tensors(rows, device, width=24, dtypes=(F32,) * 4):
    """x, residual, weight and bias."""
    shapes = (rows, width), (rows, width), (width,), (width,)
    return [t and randn(*s, device=device, dtype=t) for s, t in zip(shapes, dtypes, strict=True)]


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "layer_norm": Layer(
            lambda x, w, b: fused.layer_norm(x, w.shape, w, b, activation="gelu"),
            lambda rows, device: tensors(rows, device)[1:],
        ),
        "dropout_add_layer_norm": Layer(
            lambda *inputs: fused.dropout_add_layer_norm(*inputs, p=0.2), tensors, random=True
        ),
        "add_rms_norm": Layer(
            fused.dropout_add_rms_norm, lambda rows, device: tensors(rows, device)[:3]
        ),
    }


def torch_norm(x, weight, bias, centered, activation=None, out_dtype=None, shape=None):
    """In fp32 or wider and rounded once, as torch's own kernels do."""
    shape, wide = shape or x.shape[-1:], torch.promote_types(x.dtype, F32)
    weight, bias = (t if t is None else t.to(wide) for t in (weight, bias))
    if centered:
        y = F.layer_norm(x.to(wide), shape, weight, bias)
    else:
        y = F.rms_norm(x.to(wide), shape, weight, 1e-5)
    return activate(y, activation).to(out_dtype if out_dtype and wide == F32 else x.dtype)


def assert_norm_matches(x, weight, bias, centered, shape=None, **options):
    def ours(x, weight, bias):
        if centered:
            return fused.layer_norm(x, shape or x.shape[-1:], weight, bias, **options)
        return fused.rms_norm(x, shape or x.shape[-1:], weight, 1e-5, **options)

    def theirs(*inputs):
        return torch_norm(*inputs, centered, shape=shape, **options)

    return assert_matches(ours, theirs, x, weight, bias if centered else None)


def assert_add_norm_matches(inputs, centered, p, used=slice(None), **options):
    noise = oracle.dropout_noise(inputs[0], p) if p else 1

    def ours(x, residual, weight, bias):
        if centered:
            return fused.dropout_add_layer_norm(x, residual, weight, bias, p, **options)[used]
        return fused.dropout_add_rms_norm(x, residual, weight, p, eps=1e-5, **options)[used]

    def theirs(x, residual, weight, bias):
        total = (x * noise).to(x.dtype)
        total = total if residual is None else residual + total
        return (torch_norm(total, weight, bias, centered, **options), total)[used]

    return assert_matches(ours, theirs, *inputs[:3], inputs[3] if centered else None)


both_norms = pytest.mark.parametrize("centered", [True, False], ids=["layer", "rms"])
# Each width compiles its own kernels. The two norms differ only where a row is summed.
SHAPES = [(300, 1), (41, 100), (6, 768), (5, 1023), (3, 8200), (2, 9001), (2, 20000)]
RMS_SHAPES = [(131, 3), (70, 64), (3, 8192), (2, 16384), (2, 16385)]


@pytest.mark.parametrize(
    ("rows", "width", "centered"),
    [*((*shape, True) for shape in SHAPES), *((*shape, False) for shape in RMS_SHAPES)],
)
@pytest.mark.every_card
def test_every_width_matches_torch(kernels, device, centered, rows, width):
    x, _, weight, bias = tensors(rows, device, width)
    assert_norm_matches(x, weight, bias, centered)


def test_the_widest_row_matches_torch(kernels, device):
    assert_norm_matches(*(tensors(1, device, 262_144)[1:]), centered=True)


@pytest.mark.parametrize(("rows", "width"), [(131, 3), (9, 100), (3, 1023), (2, 12288), (2, 16387)])
def test_dropout_and_add_match_torch_at_any_alignment(kernels, device, rows, width):
    assert_add_norm_matches(tensors(rows, device, width), True, 0.1)


@pytest.mark.parametrize(
    ("dtypes", "out_dtype", "centered"),
    [
        ((BF16, BF16, BF16, BF16), None, True),
        ((F16, F16, F16, F16), None, False),
        ((BF16, F32, F32, F32), BF16, False),
        ((F16, F16, F16, F32), F32, True),
        ((F32, BF16, BF16, BF16), F16, True),
        ((F32, None, None, F32), None, True),
        ((F32, F32, F32, None), None, True),
        ((BF16, BF16, None, None), None, False),
    ],
    ids=str,
)
def test_any_mix_of_types_and_absent_inputs_matches_torch(
    kernels, device, centered, dtypes, out_dtype
):
    inputs = tensors(7, device, 24, dtypes)
    assert_add_norm_matches(inputs, centered, 0.25 * centered, out_dtype=out_dtype)


@pytest.mark.parametrize(("out_dtype", "centered"), [(None, True), (F32, False)], ids=str)
def test_a_lone_norm_takes_16_bit_input_and_fp32_parameters(kernels, device, centered, out_dtype):
    x, _, weight, bias = tensors(7, device, 24, (BF16, None, F32, F32))
    assert_norm_matches(x, weight, bias, centered, out_dtype=out_dtype)


@both_norms
@pytest.mark.parametrize("dtypes", [(BF16, F16), (F32, BF16), (F16, F16)], ids=str)
@pytest.mark.parametrize("out_dtype", [None, F32, BF16], ids=str)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_reference_takes_mixed_types(where, centered, dtypes, out_dtype):
    x, _, weight, _ = tensors(7, where, 72, (dtypes[0], None, dtypes[1], None))
    with fusedopt.use_backend("torch"):
        assert_norm_matches(x, weight, None, centered, out_dtype=out_dtype)


@pytest.mark.parametrize(
    ("activation", "width"),
    [*((name, 24) for name in ACTIVATIONS), ("gelu", 8200), ("silu", 16392)],
)
def test_activations_match_torch(backend, device, activation, width):
    x, _, weight, bias = tensors(3, device, width)
    assert_norm_matches(x, weight, bias, True, activation=activation)


@pytest.mark.parametrize(("output", "p"), [(0, 0), (0, 1), (0, 1e-3), (1, 0), (1, 0.3), (1, 1)])
def test_either_output_may_be_used_alone(kernels, device, output, p):
    inputs = tensors(9, device)
    if output:
        inputs[2:] = (t.detach() for t in inputs[2:])
    assert_add_norm_matches(inputs, True, p, used=slice(output, output + 1))


def test_one_tensor_may_be_both_inputs_and_both_gradients(launcher, device):
    def gradient(layer, x, other, create_graph):
        outputs = layer(x, x)
        return torch.autograd.grad(outputs, x, (other, other), create_graph=create_graph)[0]

    x, other = tensors(5, device)[:2]
    wanted = gradient(lambda x, r: (F.layer_norm(x + r, (24,)), x + r), x, other, False)
    for create_graph in (False, True):
        got = gradient(fused.dropout_add_layer_norm, x, other, create_graph)
        torch.testing.assert_close(got, wanted)
    assert_add_norm_matches([x, other, None, None], True, 0)  # by the plan recorded above


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
    "misaligned": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_may_have_any_layout(kernels, device, layout):
    inputs = tensors(6, device)
    assert_add_norm_matches(inputs, True, 0.2)
    inputs[:2] = (LAYOUTS[layout](t.detach()).requires_grad_() for t in inputs[:2])
    inputs[2] = randn(24, 2, device=device).detach()[:, 1].requires_grad_()
    assert_add_norm_matches(inputs, True, 0.2)


@both_norms
@pytest.mark.parametrize(
    ("shape", "row"),
    [((24,), (24,)), ((2, 3, 4, 6), (4, 6)), ((2, 1, 3, 24), (24,)), ((0, 8), (8,))],
)
def test_any_leading_shape_matches_torch(kernels, device, centered, shape, row):
    x, weight, bias = (randn(*size, device=device) for size in (shape, row, row))
    assert_norm_matches(x, weight, bias, centered, shape=row)


@pytest.mark.parametrize("width", [768, 20000, 40957])
def test_a_large_mean_does_not_swamp_a_small_deviation(backend, device, width):
    x = randn(3, width, device=device, mean=100, std=0.01)
    assert_norm_matches(x, *tensors(1, device, width)[2:], centered=True)


@pytest.mark.parametrize("width", [100, 20000, 40957])
def test_a_constant_row_normalizes_to_zero(kernels, device, width):
    x = torch.tensor([[100.1], [0.3], [-7777.7]], device=device).repeat(1, width)
    assert fused.layer_norm(x, (width,), eps=1e-12).abs().max() < 1e-3


@both_norms
def test_a_zero_weight_still_gets_its_gradient(kernels, device, centered):
    x, _, weight, bias = tensors(5, device)
    weight.data[::2] = 0
    assert_norm_matches(x, weight, bias, centered)


@both_norms
def test_a_nan_spoils_its_row_and_no_other(kernels, device, centered):
    x = randn(5, 24, device=device, dtype=BF16)
    x.data[2, 3] = torch.nan
    norm = fused.layer_norm if centered else fused.rms_norm
    y = norm(x, (24,), activation="relu")
    for result in (y, *torch.autograd.grad(y.sum(), x)):
        assert result[2].isnan().all() and result[[0, 1, 3, 4]].isfinite().all()


@pytest.mark.parametrize("dtype", [F32, F16])
def test_the_default_rms_eps_is_torchs(backend, device, dtype):
    x = torch.full((2, 24), 1e-4, dtype=dtype, device=device)
    wanted = F.rms_norm(x, (24,))
    torch.testing.assert_close(fused.rms_norm(x, (24,)), wanted)
    torch.testing.assert_close(fused.dropout_add_rms_norm(x, None)[0], wanted)


def test_llamas_rms_norm_is_within_rounding(kernels, device):
    def llama(x, weight):
        wide = x.to(torch.promote_types(x.dtype, F32))
        return weight * (wide * (wide.square().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)

    x, _, weight, _ = tensors(5, device, 24, (BF16, None, F32, None))
    assert_matches(lambda x, w: fused.rms_norm(x, (24,), w, 1e-6, out_dtype=F32), llama, x, weight)


def test_backward_keeps_only_the_sum_the_weight_and_a_little_more(kernels, device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), print):
        fused.dropout_add_layer_norm(*tensors(5, device), p=0.1)
    assert sorted(saved) == [8, 5 * 8, 24 * 4, 5 * 24 * 4]


def test_eval_mode_drops_nothing_and_draws_nothing(backend, device):
    x, residual, *_ = tensors(5, device)
    torch.manual_seed(0)
    total = fused.dropout_add_layer_norm(x, residual, p=0.5, training=False)[1]
    drawn = torch.rand(4, device=device)
    torch.manual_seed(0)
    assert_same_bits((total, drawn), (x + residual, torch.rand(4, device=device)))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, F32), (BF16, BF16)], ids=str)
def test_autocast_gives_the_type_that_torch_gives(backend, device, name, dtypes):
    x, _, weight, _ = tensors(5, device, 24, (dtypes[0], None, dtypes[1], None))
    with torch.autocast(device.type, BF16):
        got, wanted = (getattr(module, name)(x, (24,), weight) for module in (fused, F))
    assert got.dtype == wanted.dtype
    oracle.assert_close(got, getattr(F, name)(x.double(), (24,), weight.double()), wanted)


BAD_CALLS = {
    "wrong width": lambda x, w: (x, (23,)),
    "too many dimensions": lambda x, w: (x, (2, 5, 24)),
    "no dimensions": lambda x, w: (x, ()),
    "short weight": lambda x, w: (x, (24,), w[:8]),
    "eps in the weight's place": lambda x, w: (x, (24,), 1e-5),
    "integer input": lambda x, w: (x.long(), (24,)),
}


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("fault", BAD_CALLS)
def test_bad_input_raises_what_torch_raises(kernels, device, name, fault):
    x, _, weight, _ = tensors(5, device)
    assert_raises_like(getattr(fused, name), getattr(F, name), *BAD_CALLS[fault](x, weight))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_the_shape_and_eps_may_be_numpy_numbers(kernels, device, name):
    ours, theirs = (
        getattr(package, name)(np.int64(24), np.float64(0.125), device=device)
        for package in (fusedopt.nn, torch.nn)
    )
    x = randn(3, 24, device=device)
    torch.compiler.reset()
    for layer in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(layer(x), theirs(x))


def test_an_eps_tensor_is_read_on_every_call(kernels, device):
    x, eps = randn(3, 24, device=device), torch.tensor(1e-5)
    for _ in range(2):
        torch.testing.assert_close(*(m.layer_norm(x, (24,), eps=eps) for m in (fused, F)))
        eps += 1


def test_bad_fusion_arguments_raise(kernels, device):
    x, residual, weight, _ = tensors(5, device)
    with pytest.raises(ValueError, match="between 0 and 1"):
        fused.dropout_add_rms_norm(x, residual, p=1.5, training=False)
    with pytest.raises(ValueError, match="unknown activation 'swish'"):
        fused.layer_norm(x, (24,), activation="swish")
    with pytest.raises(RuntimeError, match="must match the size"):
        fused.dropout_add_layer_norm(x, residual[:3])
    with pytest.raises(RuntimeError, match="device"):
        fused.dropout_add_layer_norm(x, residual.to("meta"))
    with pytest.raises(RuntimeError, match=r"dtype|scalar type"):
        fused.layer_norm(x, (24,), weight.double())


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("affine", [True, False])
def test_modules_stand_in_for_torchs(backend, device, name, affine):
    ours, theirs = (
        getattr(package, name)((4, 6), eps=1e-3, elementwise_affine=affine, device=device)
        for package in (fusedopt.nn, torch.nn)
    )
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = randn(3, 4, 6, device=device)
    assert isinstance(ours, type(theirs)) and repr(ours) == repr(theirs)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), theirs(x))


def test_a_bias_with_no_weight_has_its_second_derivative(backend, device):
    x, bias, upstream = (randn(*shape, device=device) for shape in [(1, 24), (24,), (1, 24)])
    y, _ = fused.dropout_add_layer_norm(x, None, None, bias)
    (grad,) = torch.autograd.grad(y, bias, upstream, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(grad.square().sum(), upstream)[0], 2 * upstream)


@pytest.mark.cpu_only
def test_an_out_dtype_that_is_no_float_type_is_named():
    with pytest.raises(TypeError, match="out_dtype must be"):
        fused.layer_norm(torch.ones(4), (4,), out_dtype="bf16")
