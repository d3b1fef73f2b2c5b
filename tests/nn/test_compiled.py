"""The kernels as real GPUs would run them."""

import re

import pytest
import torch

from fusedopt.nn.core.activations import activation_formula
from fusedopt.nn.pointwise import api as pointwise
from fusedopt.nn.pointwise.operator import ACTIVATION, DROPOUT, PointwiseOptions
from fusedopt.nn.row_norm import api as row_norm
from fusedopt.nn.row_norm.operator import NORM, RowNormOptions
from fusedopt.tracing.formula import normalized, trace
from tests.gpu_compiler import assert_streams, compile_all, launches, meta

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
SMALL_KERNELS = "column_sums", "reduce_losses"


def norm(width, centered=True, p=0.0, residual=None, dtype=BF16, rows=16384, **options):
    weight = meta(width, dtype=residual or dtype)
    parts = activation_formula(options.get("activation")), options.get("out_dtype")
    formula = row_norm.norm_formula(*parts, residual and p, bool(residual), True, centered)
    return (
        NORM,
        RowNormOptions(formula, (width,), centered, 1e-5),
        *(meta(rows, width, dtype=dtype), residual and meta(rows, width, dtype=residual)),
        *(weight, weight if centered else None),
    )


def dropout(p, activation=None, shape=(4099, 1001), dtype=BF16):
    x = meta(*shape, dtype=dtype)
    formula = pointwise.dropout_formula(activation_formula(activation), p, bool(activation))
    return DROPOUT, PointwiseOptions(formula), x, activation and x


def gated(gate, up, activation="silu"):
    formula = pointwise.gated_formula(activation_formula(activation))
    return ACTIVATION, PointwiseOptions(formula), gate, up


def ada_layer_norm(batch, length, width):
    formula = trace(lambda x, scale, shift: normalized(x) * (1 + scale) + shift, 3)
    operands = meta(batch, length, width), *meta(batch, 1, 2 * width).chunk(2, -1)
    return NORM, RowNormOptions(formula, (), True, 1e-6), *operands


BIAS_RELU = trace(lambda x, bias: torch.dropout((x + bias).relu(), 0.1, True), 2)
HOT = {
    "dropout, add and LayerNorm, 768": norm(768, p=0.1, residual=BF16),
    "dropout, add and LayerNorm, 4096": norm(4096, p=0.1, residual=BF16),
    "LayerNorm, 64": norm(64),
    "RMSNorm, 16384": norm(16384, centered=False),
    "dropout": dropout(0.1),
    "gated halves": gated(*meta(4096, 2 * 11008).chunk(2, -1)),
}
WARM = {
    "fp32 residual": norm(768, p=0.1, residual=F32, out_dtype=BF16),
    "LayerNorm, 256": norm(256),
    "LayerNorm, 1000, fp16": norm(1000, dtype=F16, activation="relu"),
    "LayerNorm, 8192, fp32": norm(8192, dtype=F32),
    "LayerNorm, 262144": norm(262_144, p=0.1, residual=BF16, rows=64),
    "past 2^31 elements": dropout(0.001, "gelu", (2**16, 2**16)),
    "a bias and a bit": (DROPOUT, PointwiseOptions(BIAS_RELU), meta(4096, 3072), meta(3072)),
    "adaLN": ada_layer_norm(64, 256, 1024),
    "gated": gated(meta(4096, 11008), meta(4096, 11008), "gelu_tanh"),
}
# These need not have vectors or fit the registers.
RARE = {
    "one column": norm(1, p=0.5, residual=F16, dtype=F16, rows=1, activation="leaky_relu"),
    "misaligned": (*norm(768)[:2], meta(769 * 768)[1:769], *norm(768)[3:]),
    "odd and wide": norm(20001, centered=False, activation="silu"),
    "rows past 2^31": norm(2, rows=2**31 + 5),
    "gated odd halves": gated(*meta(7, 2 * 301).chunk(2, -1)),
}


def assert_all_stream(call, arch):
    for kernel in compile_all(*call, arch=arch):
        if kernel.name not in SMALL_KERNELS:
            assert_streams(kernel)
            assert kernel.widest("store") == 16 or kernel.name == "wide_input_grad"


@pytest.mark.parametrize("arch", [80, 90, 100])
@pytest.mark.parametrize("name", HOT)
def test_hot_kernels_move_16_bytes_at_a_time_and_spill_nothing(name, arch):
    assert_all_stream(HOT[name], arch)


@pytest.mark.parametrize("name", WARM)
def test_their_variants_do_too(name):
    assert_all_stream(WARM[name], 90)


@pytest.mark.parametrize("name", RARE)
def test_rare_variants_compile(name):
    assert len(compile_all(*RARE[name])) >= 2


@pytest.mark.parametrize("width", [4096, 8192])
def test_pipelines_fit_a_consumer_gpus_shared_memory(width):
    assert compile_all(*norm(width, p=0.1, residual=F32), arch=86)


@pytest.mark.parametrize(
    "name", ["LayerNorm, 64", "LayerNorm, 256", "dropout, add and LayerNorm, 768"]
)
def test_the_backward_loop_is_pipelined_and_keeps_one_layout(name):
    kernel = compile_all(*(HOT | WARM)[name])[1]
    loop = re.search(r"scf\.for.*scf\.yield", kernel.ttgir, re.DOTALL)[0]
    assert "async_copy_global_to_local" in loop and "convert_layout" not in loop


@pytest.mark.parametrize("width", [383, 1023, 2730, 4099, 8191])
def test_rows_without_vectors_spill_nothing_and_ask_for_their_next_tile(width):
    forward, backward, _ = compile_all(*norm(width))
    assert forward.spilled_bytes == backward.spilled_bytes == 0 and backward.registers <= 128
    assert "prefetch.global.L2" in backward.ptx


def test_rows_and_weights_are_read_as_widely_as_the_width_allows():
    forward = compile_all(*norm(700))[0]
    assert forward.widest("load") == 8 and "ld.global.b16" not in forward.ptx


def test_threads_share_the_draws_of_a_row_that_starts_anywhere():
    def draws(width):
        call = norm(width, p=0.1, residual=BF16)
        pairs = zip(launches(*call), compile_all(*call), strict=True)
        return [launch.warps * kernel.ptx.count("mul.hi.u32") for launch, kernel in pairs]

    assert 0 < sum(draws(1023)) <= 2.5 * sum(draws(1024))


def test_short_rows_are_loaded_ahead_and_stored_as_flat_runs_in_one_layout():
    for kernel in compile_all(*norm(77, rows=2**31 + 5))[:2]:
        loop = re.search(r"scf\.for.*?scf\.yield", kernel.ttgir, re.DOTALL)[0]
        assert "cp.async.cg" in kernel.ptx and kernel.widest("store") == 16
        assert not re.search(r"convert_layout.*x2048x", loop) and loop.count("tt.gather") == 6


def test_shifted_rows_are_loaded_ahead_as_whole_vectors():
    for kernel in compile_all(*norm(601, p=0.1, residual=BF16))[1::2]:
        assert_streams(kernel)
        assert "cp.async.cg" in kernel.ptx and "ld.global.b16" not in kernel.ptx


@pytest.mark.parametrize("width", [12288, 16384])
def test_the_widest_rows_fill_the_registers_and_spill_at_most_four(width):
    """Whether these few spill depends on the version of ptxas."""
    forward, backward, _ = compile_all(*norm(width))
    assert "cp.async" in forward.ptx  # its one program on a multiprocessor loads ahead
    assert compile_all(*norm(width, centered=False))[0].registers <= 64  # or two take turns
    for kernel in (forward, backward):
        assert kernel.widest("load") == kernel.widest("store") == 16 and kernel.spilled_bytes <= 16


@pytest.mark.cpu_only
def test_fewer_programs_walk_rows_that_would_crowd_the_cache():
    def programs(width):
        return launches(*norm(width, p=0.1, residual=F32, dtype=F32))[1].grid[0]

    assert 4 * programs(16384) == 3 * programs(10240)


def test_a_long_activation_leaves_a_wide_rows_sums_in_registers():
    assert compile_all(*norm(12288, activation="gelu"))[1].spilled_bytes <= 16


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["LayerNorm, 64", "adaLN", "LayerNorm, 262144"])
def test_all_of_a_backwards_sums_share_one_buffer(name):
    *_, backward, finish = launches(*(HOT | WARM)[name])
    jobs, row_sums = finish.parameters[0], backward.parameters[5].data
    slots = {job.partials.slot for job in jobs} | ({row_sums.slot} if row_sums else set())
    assert len(jobs) == 2 and len(slots) == 1
