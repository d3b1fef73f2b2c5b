import contextlib
import functools
import itertools
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import fusedopt
from fusedopt.nn import functional as fused
from fusedopt.nn.cross_entropy import linear as chunked
from fusedopt.nn.cross_entropy import sweep as loss_sweep
from fusedopt.nn.cross_entropy import whole
from tests.nn import oracle
from tests.nn.cross_entropy.test_api import CAPPED, by_torch
from tests.nn.guarantees import Guarantees, Layer, assert_near
from tests.nn.oracle import assert_matches, assert_raises_like, randn

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def head(rows, device, classes=37, dtype=F32, features=16):
    """hidden, weight, target and bias."""
    target = torch.randint(classes, (rows,), device=device)
    target[1::4] = -100
    shapes = (rows, features), (classes, features), (classes,)
    hidden, weight, bias = (randn(*s, device=device, dtype=dtype, std=0.7) for s in shapes)
    return hidden, weight, target, bias


def unfused(hidden, weight, target, bias=None, class_weight=None, chunk_rows=None, **options):
    """BLAS sums in another order for fewer rows, so `chunk_rows` gives torch the same products."""
    parts = hidden.flatten(0, -2).split(chunk_rows) if chunk_rows else [hidden]
    products = [F.linear(part, weight, bias) for part in parts]
    logits = torch.cat(products) if chunk_rows else products[0]
    flat = target.flatten(0, -2) if target.is_floating_point() else target.flatten()
    definition = by_torch if options.keys() & CAPPED else F.cross_entropy
    loss = definition(logits.flatten(0, -2), flat, class_weight, **options)
    return loss.view(hidden.shape[:-1]) if loss.dim() else loss


def in_chunks(hidden, weight, target, bias=None, class_weight=None, **options):
    return fused.linear_cross_entropy(
        hidden, weight, target, bias, class_weight=class_weight, chunk_rows=4, **options
    )


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "gradients in forward": Layer(in_chunks, head),
        "one pass": Layer(
            lambda *inputs: in_chunks(*inputs, **CAPPED), functools.partial(head, classes=1027)
        ),
        "gradients in backward": Layer(lambda *inputs: in_chunks(*inputs, reduction="none"), head),
    }

    def test_passes_opcheck(self, layer, inputs, kernels):
        with mock.patch.object(loss_sweep, "_sweep", wraps=loss_sweep._sweep) as spy:
            layer.function(*inputs)
        torch.library.opcheck(loss_sweep.sweep, oracle.copies(spy.call_args.args))


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("mean", F32), ("sum", F32), ("none", F32), ("mean", BF16), ("sum", F16)],
)
def test_matches_the_unfused_layers(backend, device, reduction, dtype):
    options = {"reduction": reduction, "label_smoothing": 0.1}
    assert_matches(
        lambda *inputs: in_chunks(*inputs, **options),
        lambda *inputs: unfused(*inputs, **options),
        *head(9, device, dtype=dtype),
        torch.rand(37, device=device, dtype=dtype),
    )


@pytest.mark.parametrize(
    ("classes", "soft", "reduction"),
    [(37, False, "none"), (1027, False, "mean"), (64, True, "mean"), (1027, True, "none")],
)
def test_takes_leading_dimensions_and_either_kind_of_target(
    backend, device, classes, soft, reduction
):
    hidden, weight, target, _ = head(6, device, classes)
    target = torch.rand(2, 3, classes, device=device) if soft else target.view(2, 3)
    inputs = hidden.detach().view(2, 3, -1).requires_grad_(), weight, target

    def theirs(*inputs):
        return unfused(*inputs, reduction=reduction)

    assert_matches(
        lambda *inputs: in_chunks(*inputs, reduction=reduction),
        lambda *inputs: unfused(*inputs, chunk_rows=4, reduction=reduction),
        *inputs,
    )
    with fusedopt.use_backend("torch"):  # so few logits are then left whole
        assert_matches(
            lambda *inputs: fused.linear_cross_entropy(*inputs, reduction=reduction),
            theirs,
            *inputs,
        )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_two_labels_give_the_mix_of_two_losses(backend, device, reduction):
    second = torch.randint(37, (9,), device=device)
    options = {"reduction": reduction, "label_smoothing": 0.1}

    def theirs(hidden, weight, first, *rest):
        losses = [unfused(hidden, weight, t, *rest, **options) for t in (first, second)]
        return 0.3 * losses[0] + 0.7 * losses[1]

    assert_matches(
        lambda *inputs: in_chunks(*inputs, mix_target=second, mix_weight=0.3, **options),
        theirs,
        *head(9, device),
        torch.rand(37, device=device),
    )


@pytest.mark.parametrize(
    ("classes", "dtype", "soft", "options"),
    [
        (37, F32, False, {**CAPPED, "label_smoothing": 0.1}),
        (37, F32, True, CAPPED),
        (37, F16, False, CAPPED),
        (1027, F32, False, {**CAPPED, "reduction": "none"}),
        (1027, BF16, False, {}),
    ],
    ids=str,
)
def test_a_function_of_the_logits_and_a_z_loss_match_their_definitions(
    backend, device, classes, dtype, soft, options
):
    hidden, weight, target, bias = head(9, device, classes, dtype)
    target = torch.rand(9, classes, device=device) if soft else target
    assert_matches(
        lambda *inputs: in_chunks(*inputs, **options),
        lambda *inputs: unfused(*inputs, chunk_rows=4, **options),
        *(hidden, weight, target, bias, torch.rand(classes, device=device, dtype=dtype)),
    )


@pytest.mark.every_card
@pytest.mark.parametrize("first", [-torch.inf, -200.0, -23.0, -15.0, 50.0])
def test_one_pass_follows_logits_that_rise_along_a_row(kernels, device, first):
    hidden, weight, target, bias = head(3, device, 8195)
    bias.data[:4096] += first
    bias.data[-2], target[:] = 12, torch.tensor([8193, 5000, 8194])
    assert_matches(in_chunks, unfused, hidden, weight, target, bias)


def test_one_pass_survives_a_z_loss_that_cancels_the_softmaxs_gradient(kernels, device):
    hidden, weight, target, bias = head(3, device, 1027)
    weight.data.zero_(), bias.data.fill_(-torch.inf)
    bias.data[0], target[:] = -1, 0
    assert_matches(
        lambda *inputs: in_chunks(*inputs, z_loss=0.5),
        lambda *inputs: unfused(*inputs, z_loss=0.5),
        *(hidden, weight, target, bias),
    )


@pytest.mark.parametrize(("classes", "learns"), [(37, True), (1027, True), (1027, False)])
def test_the_accuracy_needs_no_logits(backend, device, classes, learns):
    hidden, weight = (torch.randint(2, (n, 16), device=device).float() for n in (12, classes))
    logits = hidden @ weight.T  # with many ties
    target = logits.argmax(1)
    target[::3], target[4] = classes - 1 - logits.flip(1).argmax(1)[::3], -100
    inputs = hidden.view(3, 4, 16), weight.requires_grad_(learns), target.view(3, 4)
    hits = (logits.argmax(1) == target).float().view(3, 4)
    for reduction, wanted in ("none", hits), ("mean", hits.sum() / 11):
        for way in (in_chunks, fused.linear_cross_entropy):
            loss, accuracy = way(*inputs, reduction=reduction, return_accuracy=True)
            torch.testing.assert_close(loss, unfused(*inputs, reduction=reduction))
            torch.testing.assert_close(accuracy, wanted)


def test_rows_losses_of_a_frozen_head_need_no_second_sweep(kernels, device):
    hidden, weight, target, _ = head(9, device, 1027)
    with mock.patch.object(loss_sweep, "_sweep", wraps=loss_sweep._sweep) as spy:
        assert_matches(
            lambda *inputs: in_chunks(*inputs, reduction="none"),
            lambda *inputs: unfused(*inputs, chunk_rows=4, reduction="none"),
            *(hidden, weight.detach(), target),
        )
    assert spy.call_count == 1


@pytest.mark.parametrize("upstream", [1.0, 0.25])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_weights_gradient_is_handed_over_without_a_copy(where, upstream):
    hidden, weight, target, _ = head(9, where, 64)
    wanted = torch.autograd.grad(unfused(hidden, weight, target) * upstream, weight)[0]
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.update({t.shape: t.data_ptr()}) or t.detach(), lambda t: t
    ):
        loss = in_chunks(hidden, weight, target) * upstream
    loss.backward()
    assert_near(weight.grad, wanted)
    assert weight.grad.data_ptr() == saved[weight.shape]


@pytest.fixture
def all_rows_at_once():
    """Makes the sizes of these tests large enough for that way, and checks that it is taken."""
    with (
        mock.patch.multiple(chunked, FEW_BYTES=0),
        mock.patch.object(whole, "peak_bytes", return_value=0),
        mock.patch.object(whole, "whole_loss", wraps=whole.whole_loss) as spy,
    ):
        yield
    assert spy.called


@pytest.mark.parametrize(
    ("rows", "classes", "dtype", "options"),
    [
        (5, 1032, F32, {}),  # the logits lie in the weight's gradient
        (5, 40, F32, {"label_smoothing": 0.1, "reduction": "none"}),
        (9, 1027, F32, {**CAPPED, "reduction": "none"}),
        pytest.param(5, 1032, BF16, {}, marks=pytest.mark.gpu),
        pytest.param(9, 1027, "autocast", {}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_all_rows_at_once_match_the_unfused_layers(
    kernels, device, all_rows_at_once, rows, classes, dtype, options
):
    if dtype != F32 and torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("needs a card with bf16")
    autocast = torch.autocast(device.type, BF16, enabled=dtype == "autocast")
    ours = autocast(functools.partial(fused.linear_cross_entropy, **options))
    inputs = head(rows, device, classes, F32 if dtype == "autocast" else dtype)
    assert_matches(ours, autocast(functools.partial(unfused, **options)), *inputs)


def test_all_rows_at_once_allow_a_second_and_a_double_backward(kernels, device, all_rows_at_once):
    inputs = head(5, device, 1032)
    leaves, loss = oracle.needing_grad(inputs), fused.linear_cross_entropy(*inputs)
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    oracle.assert_same_bits(torch.autograd.grad(loss, leaves), first)

    def penalty_grads(way):
        grads = torch.autograd.grad(way(*inputs, **CAPPED), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    assert_near(penalty_grads(fused.linear_cross_entropy), penalty_grads(unfused))


@pytest.mark.parametrize("frozen", [0, 1], ids=["hidden", "weight"])
def test_a_frozen_input_is_left_out(backend, device, frozen):
    inputs = head(6, device)
    inputs[frozen].requires_grad_(False)
    assert_matches(in_chunks, unfused, *inputs)


@pytest.mark.parametrize("rows", [0, 5])
def test_no_rows_that_count_give_nan_and_zero_gradients(backend, device, rows):
    hidden, weight, target, bias = head(rows, device)
    assert_matches(in_chunks, unfused, hidden, weight, target.fill_(-100), bias)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_autocast_matches_the_unfused_layers(backend, device, dtype):
    def under_autocast(layer):
        return torch.autocast(device.type, dtype)(layer)

    assert_matches(under_autocast(in_chunks), under_autocast(unfused), *head(9, device))


def test_the_loss_scale_saves_small_fp16_gradients(backend, device):
    hidden, weight, target, bias = head(4, device, dtype=F16)
    bias.data[5], target[:] = -22, 0  # class 5's gradients are far below fp16's smallest number
    loss = in_chunks(hidden, weight, target, bias, out_dtype=F32)
    exact = F.cross_entropy(F.linear(hidden, weight, bias).double(), target)
    got, wanted = (torch.autograd.grad(each * 2**15, bias)[0][5] for each in (loss, exact))
    assert wanted > 0
    torch.testing.assert_close(got, wanted, rtol=2**-8, atol=4 * 2**-24)


def test_the_weight_gradient_adds_up_in_fp32(backend, device):
    hidden, weight, target, _ = head(1, device, dtype=BF16)
    one, many = (
        torch.autograd.grad(
            in_chunks(hidden.expand(rows, -1), weight, target.expand(rows), reduction="sum"), weight
        )[0]
        for rows in (4, 512)
    )
    torch.testing.assert_close(many, 128 * one, rtol=2**-7, atol=0)  # bf16 sums are 20% off


@contextlib.contextmanager
def products():
    """Collects the operand type and the `out_dtype` of each matrix product in a sweep."""
    seen = []

    def spy(function):
        def product(*arguments, **options):
            out_dtype = arguments[-1] if isinstance(arguments[-1], torch.dtype) else None
            seen.append((arguments[-2 if out_dtype else -1].dtype, out_dtype))
            return function(*arguments, **options)

        return product

    with (
        mock.patch.multiple(torch, mm=spy(torch.mm), addmm=spy(torch.addmm)),
        mock.patch.multiple(
            torch.Tensor, addmm_=spy(torch.Tensor.addmm_), __matmul__=spy(torch.Tensor.matmul)
        ),
    ):
        yield seen


@contextlib.contextmanager
def fp16_accumulation(allowed):
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_fp16_accumulation = matmul.allow_fp16_accumulation, allowed
    try:
        yield
    finally:
        matmul.allow_fp16_accumulation = before


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "capability", "accumulates_in_fp16", "wanted"),
    [
        (BF16, (8, 0), True, [(BF16, None), (BF16, None), (BF16, F32)]),
        (BF16, (7, 5), False, [(BF16, None), (BF16, None), (F32, None)]),
        (F16, (7, 5), False, [(F16, None), (F16, F32), (F16, F32)]),
        (F16, (8, 0), True, [(F16, None)] * 4),
    ],
    ids=str,
)
def test_a_chunk_takes_the_quickest_products_that_torch_allows(
    kernels, device, dtype, capability, accumulates_in_fp16, wanted
):
    """torch has no fp32 result of bf16 before sm_80, nor of fp16 that it may accumulate in fp16."""
    if dtype == BF16 and torch.cuda.get_device_capability(device) < capability:
        pytest.skip("needs a card with bf16")
    inputs = head(9, device, dtype=dtype)
    in_chunks(*inputs).backward()  # Triton asks for the capability too
    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=capability),
        fp16_accumulation(accumulates_in_fp16),
        products() as seen,
    ):
        assert_matches(in_chunks, unfused, *inputs)
    assert seen == wanted * 3


def test_fp16_gradients_do_not_overflow_before_they_are_scaled_back(backend, device):
    hidden, weight, target, bias = head(9, device, dtype=F16)
    hidden.data *= 64
    weight.data *= 8
    assert_matches(in_chunks, unfused, hidden, weight, target, bias)


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torchs_gpu_product_takes_an_fp32_accumulator():
    """Some releases refuse one. With CPU tensors, the check of the device comes after that one.

    An isolated process has torch's own operator, where the simulator has a stand-in.
    """
    code = """import torch
total, factor = torch.zeros(4, 4), torch.zeros(4, 4).bfloat16()
on_gpu = torch.DispatchKeySet(torch.DispatchKey.CUDA)
torch.ops.aten.addmm.dtype_out.redispatch(on_gpu, total, factor, factor, total.dtype, out=total)"""
    result = subprocess.run([sys.executable, "-I", "-c", code], capture_output=True, text=True)
    assert "expected it to be on GPU" in result.stderr


@pytest.fixture
def small_limits():
    """The default choices, at sizes that are quick to test."""
    with mock.patch.multiple(chunked, FEW_LOGITS=0, MOST_ROWS=256):
        yield


def peak_bytes(work, device):
    if device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as trace:
        work()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("dtype", "autocast", "classes", "learns"),
    [
        (BF16, False, 256, True),
        (BF16, False, 251, True),
        (BF16, False, 251, False),
        (BF16, True, 256, True),
        (BF16, True, 251, False),
        (F32, False, 251, True),
    ],
    ids=str,
)
def test_the_peak_memory_is_at_most_torchs_and_far_less_with_many_rows(
    small_limits, where, dtype, autocast, classes, learns
):
    def in_fp32(hidden, weight, target, bias):
        return F.cross_entropy(F.linear(hidden, weight, bias).float(), target)

    def peak(loss, rows):
        inputs = head(rows, where, classes, F32 if autocast else dtype, features=32)
        inputs[1].requires_grad_(learns), inputs[3].requires_grad_(learns)
        loss = torch.autocast(where, dtype)(loss) if autocast else loss
        return peak_bytes(lambda: loss(*inputs).backward(), torch.device(where))

    peak(in_fp32, 8)  # cuBLAS allocates its workspace
    for rows in (8, 24, 48, 96, 300, 2048):
        theirs, ours = peak(in_fp32, rows), peak(fused.linear_cross_entropy, rows)
        assert ours <= theirs * (0.35 if rows == 2048 else 1), rows


@pytest.mark.gpu
def test_with_few_rows_the_logits_take_no_memory_beside_the_weights_gradient(small_limits):
    def peak(loss):
        hidden, weight, target, _ = head(16, "cuda", 4096, BF16, features=128)
        return peak_bytes(lambda: loss(hidden, weight, target).backward(), hidden.device)

    peak(unfused)  # cuBLAS allocates its workspace
    logits_bytes = 16 * 4096 * 2
    assert peak(fused.linear_cross_entropy) < peak(unfused) - logits_bytes / 2


def test_compiled_with_a_free_row_count_it_takes_chunks_from_where_they_pay(small_limits):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        fused.linear_cross_entropy, fullgraph=True, dynamic=True, backend=counter
    )
    for rows, compiles in (9, True), (11, False), (1500, True), (1700, False):
        inputs = head(rows, "cpu")
        with torch.compiler.set_stance("default" if compiles else "fail_on_recompile"):
            assert_near(*(oracle.outputs_and_grads(loss, inputs) for loss in (compiled, unfused)))
        assert ("fusedopt.linear_cross_entropy" in counter.graphs[-1].code) == (rows > 1000)


BAD_CALLS = {
    "features differ": lambda h, w, t, b: (h[:, :8], w, t, b),
    "types differ": lambda h, w, t, b: (h.bfloat16(), w, t, b),
    "short bias": lambda h, w, t, b: (h, w, t, b[:5]),
    "short target": lambda h, w, t, b: (h, w, t[:3], b),
    "float labels": lambda h, w, t, b: (h, w, t[:, None].float(), b),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_bad_input_raises_what_torch_raises(backend, device, fault):
    assert_raises_like(in_chunks, unfused, *BAD_CALLS[fault](*head(6, device)))


@pytest.mark.parametrize("label", [-1, 37])
def test_a_target_out_of_range_is_an_error_on_a_cpu(label):
    hidden, weight, target, _ = head(6, "cpu")
    target[5] = label
    assert_raises_like(in_chunks, unfused, hidden, weight, target, None, torch.rand(37))


def test_a_layer_in_place_of_its_weight_is_explained():
    hidden, weight, target, _ = head(6, "cpu")
    with pytest.raises(TypeError, match=r"not Linear\. Pass the layer's weight"):
        fused.linear_cross_entropy(hidden, torch.nn.Linear(*weight.shape[::-1]), target)


def test_a_chunk_needs_a_row(device):
    with pytest.raises(ValueError, match="chunk_rows"):
        fused.linear_cross_entropy(*head(6, device), chunk_rows=0)
