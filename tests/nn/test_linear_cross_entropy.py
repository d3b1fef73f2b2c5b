from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from fusedopt.nn import functional as fused
from fusedopt.nn import linear_cross_entropy as chunked
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, assert_raises_like, randn

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


def head(rows, device, classes=37, dtype=F32, features=16):
    """hidden, weight, target and bias."""
    target = torch.randint(classes, (rows,), device=device)
    target[1::4] = -100
    shapes = (rows, features), (classes, features), (classes,)
    hidden, weight, bias = (randn(*s, device=device, dtype=dtype, std=0.7) for s in shapes)
    return hidden, weight, target, bias


def unfused(hidden, weight, target, bias=None, class_weight=None, **options):
    logits = F.linear(hidden, weight, bias)
    flat = target.flatten(0, -2) if target.is_floating_point() else target.flatten()
    loss = F.cross_entropy(logits.flatten(0, -2), flat, class_weight, **options)
    return loss.view(hidden.shape[:-1]) if loss.dim() else loss


def in_chunks(hidden, weight, target, bias=None, class_weight=None, **options):
    return fused.linear_cross_entropy(
        hidden, weight, target, bias, class_weight=class_weight, chunk_rows=4, **options
    )


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "gradients in forward": Layer(in_chunks, head),
        "gradients in backward": Layer(lambda *inputs: in_chunks(*inputs, reduction="none"), head),
    }

    def test_passes_opcheck(self, layer, inputs, kernels):
        with mock.patch.object(chunked, "_sweep", wraps=chunked._sweep) as spy:
            layer.function(*inputs)
        torch.library.opcheck(chunked.sweep, oracle.copies(spy.call_args.args))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_matches_the_unfused_layers(backend, device, reduction, dtype):
    options = {"reduction": reduction, "label_smoothing": 0.1}
    assert_matches(
        lambda *inputs: in_chunks(*inputs, **options),
        lambda *inputs: unfused(*inputs, **options),
        *head(9, device, dtype=dtype),
        torch.rand(37, device=device, dtype=dtype),
    )


@pytest.mark.parametrize("classes", [64, 1027])
@pytest.mark.parametrize("soft", [False, True], ids=["labels", "probabilities"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_takes_leading_dimensions_and_either_kind_of_target(
    backend, device, classes, soft, reduction
):
    hidden, weight, target, _ = head(6, device, classes)
    target = torch.rand(2, 3, classes, device=device) if soft else target.view(2, 3)
    inputs = hidden.detach().view(2, 3, -1).requires_grad_(), weight, target

    def theirs(*inputs):
        return unfused(*inputs, reduction=reduction)

    assert_matches(lambda *inputs: in_chunks(*inputs, reduction=reduction), theirs, *inputs)
    assert_matches(lambda *i: fused.linear_cross_entropy(*i, reduction=reduction), theirs, *inputs)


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


def test_the_weight_gradient_adds_up_in_fp32(device):
    hidden, weight, target, _ = head(1, device, dtype=BF16)
    one, many = (
        torch.autograd.grad(
            fused.linear_cross_entropy(
                hidden.expand(rows, -1), weight, target.expand(rows), reduction="sum", chunk_rows=1
            ),
            weight,
        )[0]
        for rows in (1, 512)
    )
    torch.testing.assert_close(many, 512 * one, rtol=2**-7, atol=0)  # bf16 sums stall near 256


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has the real operator")
def test_the_gpus_product_into_fp32_is_called_as_its_schema_says():
    def addmm(total, left, right, out_dtype, *, beta=1, alpha=1, out):
        assert (left.dtype, right.dtype, total.dtype, out_dtype) == (BF16, BF16, F32, F32)
        betas.append(beta)
        return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)

    betas = []
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(chunked, "_multiplies_into_fp32", return_value=True),
    ):
        library.impl("addmm.dtype_out", addmm, "CPU")
        assert_matches(in_chunks, unfused, *head(9, "cpu", dtype=BF16))
    assert betas == [0, 1, 1]


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_torchs_gpu_product_takes_an_fp32_accumulator():
    """Some releases refuse one. With CPU tensors, the check of the device comes after that one."""
    total, factor = torch.zeros(4, 4), torch.zeros(4, 4, dtype=BF16)
    on_gpu = torch.DispatchKeySet(torch.DispatchKey.CUDA)
    with pytest.raises(RuntimeError, match="expected it to be on GPU"):
        torch.ops.aten.addmm.dtype_out.redispatch(on_gpu, total, factor, factor, F32, out=total)


def test_no_tensor_holds_all_the_logits(device):
    hidden, weight, target, bias = head(4100, device, 8192, features=4)
    with torch.profiler.profile(profile_memory=True) as trace:
        fused.linear_cross_entropy(hidden, weight, target, bias).backward()
    sizes = [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in trace.events()]
    assert 0 < max(sizes) < 0.6 * 4100 * 8192 * 4


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_it_leaves_few_logits_unfused_unless_their_number_may_grow(device, dynamic):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        fused.linear_cross_entropy, fullgraph=True, dynamic=dynamic, backend=counter
    )
    inputs = head(9, device)
    torch.testing.assert_close(compiled(*inputs), unfused(*inputs))
    assert ("fusedopt.linear_cross_entropy" in counter.graphs[-1].code) == dynamic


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


def test_a_chunk_needs_a_row(device):
    with pytest.raises(ValueError, match="chunk_rows"):
        fused.linear_cross_entropy(*head(6, device), chunk_rows=0)
