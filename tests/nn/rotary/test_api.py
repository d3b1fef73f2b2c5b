"""The rotary embedding, against the formula as models write it."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn.functional import rotary_embedding
from fusedopt.nn.rotary.operator import ROTARY, RotaryOptions
from fusedopt.runtime.compat import triton_compiler
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer

PARAMETERS = "q_weight", "k_weight", "q_bias", "k_bias"


def formula(x, cos, sin, weight, bias, interleaved=False, rotary_dim=None, **options):
    dtype, width = options.get("out_dtype", x.dtype), x.shape[-1]
    x, count = x.to(torch.promote_types(x.dtype, torch.float32)), rotary_dim or width
    if norm := options.get("norm"):
        x = (F.rms_norm if norm == "rms" else F.layer_norm)(x, [width], eps=1e-6)
        x = x if weight is None else x * (weight.to(x) + options.get("weight_offset", 0))
        x = x if bias is None else x + bias
    if cos.shape[-1] < count:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else t.tile(2) for t in (cos, sin))
    start = width - count if options.get("rotate_last") else 0
    before, part, after = x.split([start, count, width - count - start], -1)
    if interleaved:
        turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-part[..., count // 2 :], part[..., : count // 2]], -1)
    return torch.cat([before, part * cos + turned * sin, after], -1).to(dtype)


def theirs(q, k, cos, sin, q_weight=None, k_weight=None, q_bias=None, k_bias=None, **options):
    sides = (q, q_weight, q_bias), (k, k_weight, k_bias)
    return [formula(x, cos, sin, *norm, **options) for x, *norm in sides if x is not None]


def ours(q, k, cos, sin, *parameters, **options):
    named = dict(zip(PARAMETERS, parameters, strict=False))
    return rotary_embedding(q, k, cos, sin, **named, **options)


def projected(function, **options):
    """Takes q, k and v from one projection, as `[batch, heads, positions, width]`."""

    def layer(qkv, *others):
        q, k, _ = qkv.transpose(1, 2).split([3, 1, 1], 1)
        return function(q, k, *others, **options)

    return layer


def inputs(positions, device, width=16, columns=16, parameters=0, dtype=torch.float32):
    qkv = oracle.randn(2, positions, 5, width, device=device, dtype=dtype, mean=0.5)
    tables = torch.randn(2, 2, 1, positions, columns, device=device)
    return [qkv, *tables, *(oracle.randn(width, device=device) for _ in range(parameters))]


NORMED = {"norm": "rms"}
PARTIAL = {"norm": "layer", "interleaved": True, "rotary_dim": 24, "rotate_last": True}
CASES = {
    "halves": ({}, {}),
    "RMS norm": (NORMED, {"parameters": 2}),
    "Gemma in bf16": (
        NORMED | {"weight_offset": 1.0},
        {"parameters": 2, "columns": 8, "dtype": torch.bfloat16},
    ),
    "layer norm, last pairs": (PARTIAL, {"parameters": 4, "width": 40, "columns": 24}),
    "odd width, first halves": (
        {"rotary_dim": 6, "norm": "layer"},
        {"width": 11, "columns": 3, "dtype": torch.float16},
    ),
}


@pytest.mark.parametrize(("options", "sizes"), CASES.values(), ids=CASES)
def test_matches_the_formula(options, sizes, device, backend, own_allocations):
    for positions in (1, 131):
        given = inputs(positions, device, **sizes)
        oracle.assert_matches(projected(ours, **options), projected(theirs, **options), *given)


@pytest.mark.gpu
def test_every_order_in_memory_is_kept_and_no_length_compiles_again(device, kernels, monkeypatch):
    compiler = mock.Mock(wraps=triton_compiler.compile_kernel)
    monkeypatch.setattr(triton_compiler, "compile_kernel", compiler)
    for length, order in enumerate([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (3, 2, 1, 0)], 14):
        q, k = (
            oracle.laid_out(torch.randn(2, n, length, 16, device=device), order) for n in (4, 2)
        )
        cos, sin = torch.randn(2, length, 16, device=device)
        got = rotary_embedding(q, k, cos, sin)
        torch.testing.assert_close(list(got), theirs(q, k, cos, sin))
        assert order[-1] != 3 or [y.stride() for y in got] == [q.stride(), k.stride()]
        assert length == 14 or not compiler.called
        compiler.reset_mock()


@pytest.mark.parametrize("heads_dim", [1, 2, -2])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_tables_may_lack_the_heads(heads_dim, batch):
    q, (cos, sin) = torch.randn(3, 3, 3, 8), torch.randn(2, *batch, 3, 4)
    whole = [t.expand(3, 3, 4).unsqueeze(heads_dim) for t in (cos, sin)]
    got = rotary_embedding(q, None, cos, sin, heads_dim=heads_dim, out_dtype=torch.float16)
    torch.testing.assert_close([got], theirs(q, None, *whole, out_dtype=torch.float16))


@pytest.mark.cpu_only
def test_autocast_to_another_type_changes_nothing():
    q, (cos, sin) = torch.randn(2, 3, 8).half(), torch.randn(2, 3, 4).half()
    with torch.autocast("cpu", torch.bfloat16):
        got = rotary_embedding(q, None, cos, sin)
    oracle.assert_same_bits(got, rotary_embedding(q, None, cos, sin))


@pytest.mark.every_card
def test_either_result_may_go_unused_and_angles_may_be_learned(device, kernels):
    qkv, cos, sin = inputs(5, device)

    def keys(function):
        return lambda *given: projected(function)(*given)[1]

    oracle.assert_matches(keys(ours), keys(theirs), qkv, cos, sin)
    oracle.assert_matches(projected(ours), projected(theirs), qkv, cos.requires_grad_(), sin)


X, TABLE = torch.ones(2, 3, 5, 8), torch.ones(5, 8)
BAD = {
    "give `rotary_dim`": (X, X, TABLE[:, :2], TABLE[:, :2], {}),
    "cannot rotate 3": (X, X, TABLE, TABLE, {"rotary_dim": 3}),
    "differ in shape": (X, X, TABLE, TABLE[:, :4], {}),
    "do not broadcast to `q`": (X.transpose(1, 2), None, TABLE, TABLE, {}),
    "do not broadcast to `k`": (X, X[:, :, :4], TABLE, TABLE, {}),
    "rank or head width": (X, X[..., :4], TABLE, TABLE, {}),
    "`heads_dim` must": (X, X, TABLE, TABLE, {"heads_dim": 3}),
    "`norm` must": (X, X, TABLE, TABLE, {"norm": "batch"}),
    "without `norm`": (X, X, TABLE, TABLE, {"q_weight": TABLE[0]}),
    "without `k`": (X, None, TABLE, TABLE, {"norm": "rms", "k_bias": TABLE[0]}),
    "must have shape": (X, X, TABLE, TABLE, {"norm": "rms", "k_weight": TABLE}),
    "`q` must be a floating-point": (X.long(), X, TABLE, TABLE, {}),
    "expected a tensor": (X, X, 1.0, 0.0, {}),
    "out_dtype must": (X, X, TABLE, TABLE, {"out_dtype": torch.int32}),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_refused(message):
    *given, options = BAD[message]
    with pytest.raises((TypeError, ValueError), match=message):
        rotary_embedding(*given, **options)


@pytest.mark.parametrize(("arch", "norm"), [(80, None), (90, "rms"), (100, "rms")])
def test_compiles_to_wide_accesses_with_no_spills(arch, norm):
    pytest.importorskip("triton")
    from tests.gpu_compiler import compile_all

    empty = functools.partial(torch.empty, device="meta", requires_grad=True)
    q, k = (empty(4, 1024, heads, 128, dtype=torch.bfloat16).transpose(1, 2) for heads in (16, 8))
    table, affine = empty(1024, 128).detach(), (empty(128) if norm else None, None, 1e-6)
    options = RotaryOptions(torch.bfloat16, 64, cos_step=64, sin_step=64, norm=norm, has_k=True)
    compiled = compile_all(ROTARY, options, q, k, table, table, *affine, *affine, arch=arch)
    facts = [(k.widest("load"), k.widest("store"), k.spilled_bytes) for k in compiled[:2]]
    assert facts == [(16, 16, 0)] * 2


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "plain": Layer(projected(ours), inputs),
        "normed": Layer(projected(ours, **NORMED), functools.partial(inputs, parameters=2)),
    }
