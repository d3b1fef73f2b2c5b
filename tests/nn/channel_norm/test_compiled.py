"""The channel norms' kernels as real GPUs would run them."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from fusedopt.nn.channel_norm.operator import CHANNEL_NORM, ChannelNormOptions
from fusedopt.nn.core.activations import activate
from fusedopt.tracing.formula import normalized, trace
from tests.gpu_compiler import assert_streams, compile_all, launches, meta, target

F32, BF16 = torch.float32, torch.bfloat16
SMALL_KERNELS = "count_batch", "parameter_grads", "track_instances", "bytes_to_bits"


def call(norm, shape, last=False, activation="relu", residual=False, dtype=BF16, p=0.0, **changes):
    def function(x, *residual):
        y = normalized(x) + residual[0] if residual else normalized(x)
        return F.dropout(activate(y, activation), p) if p else activate(y, activation)

    x = meta(*shape, dtype=dtype)
    if last:
        x = meta(shape[0], *shape[2:], shape[1], dtype=dtype).movedim(-1, 1)
    name, groups = ("group", norm) if isinstance(norm, int) else (norm, 0)
    options = ChannelNormOptions(trace(function, 1 + residual), name, groups, True, False, 1e-5)
    parameter, statistic = meta(shape[1], dtype=F32), meta(shape[1], dtype=F32, grad=False)
    buffers = [None] * 3 if groups else [statistic, statistic, None]
    if norm == "batch":
        buffers[2] = meta(dtype=torch.int64)
    inputs = x, parameter, parameter, *buffers, 0.1, *[x] * residual
    return CHANNEL_NORM, options._replace(**changes), *inputs


HOT = {
    "group": call(32, (64, 640, 32, 32), activation="silu"),
    "group, channels-last": call(32, (32, 320, 64, 64), True, "silu"),
    "instance": call("instance", (16, 128, 128, 128)),
    "batch with a residual, channels-last": call("batch", (256, 256, 56, 56), True, residual=True),
}
WARM = {
    "batch": call("batch", (128, 256, 56, 56)),
    "7 x 7": call("batch", (256, 2048, 7, 7), residual=True, cumulative=True),
    "57 x 57": call("batch", (64, 129, 57, 57), residual=True),
    "57 x 57 groups": call(32, (64, 128, 57, 57)),
    "3 channels": call("instance", (3, 3, 2001, 2001), True),
    "groups of ten with dropout": call(32, (64, 320, 8, 8), True, "silu", p=0.1),
    "frozen, fp32": call("batch", (8, 256, 200, 304), True, dtype=F32, use_input_stats=False),
    "past 2^31 elements": call(2, (1, 2, 2**31 + 3), activation="gelu"),
}


def layouts_of_tiles(kernel, elements):
    """(copies of a value, threads of a warp along the memory) for each large fp32 tile."""
    numbers = r"\[(.*?)\]"
    pattern = rf"(#blocked\d*) = .*Thread = {numbers}, .*Warp = {numbers}, .*CTA = {numbers}"
    layouts = {
        name: [list(map(int, sizes.split(","))) for sizes in rest]
        for name, *rest in re.findall(pattern, kernel.ttgir)
    }
    for sizes, name in set(re.findall(r"tensor<(\d+x\d+)xf32, (#blocked\d*)>", kernel.ttgir)):
        shape, (own, threads, warps) = list(map(int, sizes.split("x"))), layouts[name]
        if math.prod(shape) >= elements:
            spread = zip(shape, own, threads, warps, strict=True)
            held = math.prod(max(mine, size // (t * w)) for size, mine, t, w in spread)
            yield held * 32 * math.prod(warps) // math.prod(shape), threads[shape[1] > 8]


@pytest.mark.parametrize(
    ("name", "arch"), [*((n, a) for n in HOT for a in (80, 90, 100)), *((n, 90) for n in WARM)]
)
def test_bulk_kernels_use_coalesced_vectors_and_do_not_spill(name, arch):
    for kernel in compile_all(*(HOT | WARM)[name], arch=arch):
        if kernel.name not in SMALL_KERNELS:
            assert_streams(kernel)
            assert "atom." not in kernel.ptx
            tiles = list(layouts_of_tiles(kernel, 2048))
            assert tiles and all(copies == 1 and along >= 8 for copies, along in tiles), kernel.name
            assert all(copies < 32 for copies, _ in layouts_of_tiles(kernel, 256)), kernel.name
            assert kernel.widest("store") == 16, kernel.name


NEAR_THE_CAPACITY = {
    # These three fill the registers. Holding less would read more from L2 than the spills move.
    "groups of 30": (call(32, (8, 960, 32, 32), activation="silu"), 64),
    "groups of 10": (call(32, (32, 320, 64, 64), activation="silu"), 64),
    "loops in rows": (call(32, (16, 512, 64, 64), True, "silu"), 32),
    "groups of 16": (call(32, (8, 512, 40, 40), activation="silu"), 0),
    "gelu": (call(32, (8, 320, 64, 64), activation="gelu"), 0),
    "loops": (call(32, (16, 512, 64, 64), activation="silu"), 0),
    "7 x 7": (call(32, (1024, 512, 7, 7), activation="silu"), 0),
    "a group in parts": (call(1, (128, 512, 7, 7), activation="silu"), 0),
    "three blocks": (call(32, (256, 512, 12, 12), activation="silu"), 0),
}


@pytest.mark.parametrize("name", NEAR_THE_CAPACITY)
def test_statistics_near_the_capacity_spill_little_or_nothing(name):
    case, most_bytes = NEAR_THE_CAPACITY[name]
    for kernel in compile_all(*case):
        assert kernel.spilled_bytes <= most_bytes, kernel.name
        assert all(copies == 1 for copies, _ in layouts_of_tiles(kernel, 2048)), kernel.name


def test_instances_of_7_by_7_and_their_bits_move_as_whole_vectors():
    for kernel in compile_all(*call("instance", (1024, 512, 7, 7), residual=True)):
        assert kernel.name != "bytes_to_bits"
        if kernel.name not in SMALL_KERNELS:
            assert kernel.widest("load") == kernel.widest("store") == 16
            assert not re.search(r"(ld|st)\.global\.b16", kernel.ptx)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        (HOT["group"], 3),
        (HOT["instance"], 4),
        (call("batch", (16, 512, 4, 4), True), 2),
        (call("batch", (32, 512, 28, 28)), 2),
        (call("batch", (32, 512, 28, 28), True), 4),
        (WARM["frozen, fp32"], 3),
        (call(1, (128, 256, 7, 7)), 4),
        (call(1, (128, 512, 7, 7)), 5),
        (WARM["batch"], 6),
    ],
)
def test_no_more_launches_are_made_than_needed(case, wanted):
    assert len(launches(*case)) == wanted


def signatures(*case):
    target(90)  # skips in the interpreter, whose kernels do not say what they specialize on
    return frozenset(each.signature for each in launches(*case))


def variants(norm, shapes, **options):
    """The kernels that these shapes would compile between them."""
    return frozenset().union(*(signatures(*call(norm, shape, **options)) for shape in shapes))


@pytest.mark.cpu_only
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("norm", ["batch", "instance", 1, 8])
@pytest.mark.parametrize("sample", [(24, 3, 3), (512, 7, 7), (64, 32, 32), (72, 75, 75)], ids=str)
def test_a_new_batch_size_compiles_nothing(norm, sample, last):
    options = {"last": last, "residual": sample[0] != 64}
    shapes = [(samples, *sample) for samples in (1, 2, 7, 32, 97, 256, 1001)]
    assert variants(norm, shapes, **options) == variants(norm, shapes[3:4], **options)


@pytest.mark.cpu_only
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("kind", "side"), [("batch", 14), ("group", 8), ("group", 200)])
def test_a_new_batch_size_compiles_nothing_for_a_time_embedding(kind, side, last):
    formula = trace(lambda x, time: F.silu(normalized(x + time)), 2)
    found = set()
    for samples in (2, 7, 32, 300):
        operator, options, *inputs = call(
            32 if kind == "group" else kind, (samples, 128, side, side), last
        )
        inputs = options._replace(formula=formula), *inputs, meta(samples, 128, 1, 1)
        found.add(signatures(operator, *inputs))
    assert len(found) == 1


@pytest.mark.cpu_only
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("norm", "most"), [("batch", 2), ("instance", 8), (32, 5)])
def test_lengths_within_a_factor_of_four_share_one_or_two_sets_of_kernels(norm, most, last):
    shapes = [(8, 256, length) for length in (300, 512, 777, 800, 1001, 1024, 1200)]
    assert len(variants(norm, shapes, last=last)) <= most
