import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusedopt.nn
from fusedopt.nn import functional as fused
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, assert_raises_like, assert_same_bits, randn

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def labels_for(logits, ignored=None):
    """Classes that include the first and the last, with every third one ignored on request."""
    classes = logits.shape[min(1, logits.dim() - 1)]
    shape = logits.shape[:1] + logits.shape[2:] if logits.dim() > 1 else ()
    labels = torch.randint(classes, shape, device=logits.device)
    labels.view(-1)[:1], labels.view(-1)[-1:] = 0, classes - 1
    if ignored is not None:
        labels.view(-1)[1::3] = ignored
    return labels


def batch(rows, device, classes=20, dtype=F32):
    logits = randn(rows, classes, device=device, dtype=dtype, std=3)
    return logits, labels_for(logits, -100), labels_for(logits), torch.rand_like(logits[0]) + 0.1


class TestGuarantees(Guarantees):
    layers = {  # noqa: RUF012
        "mixed labels": Layer(
            lambda logits, first, second, weight: fused.cross_entropy(
                logits, first, weight, label_smoothing=0.1, mix_target=second, mix_weight=0.3
            ),
            batch,
        ),
        "probabilities": Layer(
            lambda logits, target: fused.cross_entropy(logits, target, reduction="none"),
            lambda rows, device: (
                randn(rows, 6, 4, device=device),
                torch.rand(rows, 6, 4, device=device),
            ),
        ),
    }


def assert_loss_matches(logits, target, weight=None, **options):
    return assert_matches(
        lambda *inputs: fused.cross_entropy(*inputs, **options),
        lambda *inputs: F.cross_entropy(*inputs, **options),
        *(logits, target, weight),
    )


@pytest.mark.parametrize(
    ("rows", "classes", "smoothing"),
    [
        (300, 1, 0),
        (300, 2, 0.1),
        (9, 1000, 0),
        (3, 4096, 0.1),
        *((9, classes, smoothing) for classes in (1025, 2051) for smoothing in (0, 0.1)),
        (2, 50257, 0),
        (2, 50257, 0.1),
    ],
)
def test_every_class_count_matches_torch(kernels, device, rows, classes, smoothing):
    assert_loss_matches(*batch(rows, device, classes)[:2], label_smoothing=smoothing)


@pytest.mark.parametrize(
    ("reduction", "smoothing", "soft", "classes"),
    [
        ("mean", 0, False, 20),
        ("sum", 0.2, False, 20),
        ("none", 0, False, 1027),
        ("mean", 0.2, False, 1027),
        ("mean", 1, False, 1027),
        *(("none", smoothing, True, 20) for smoothing in (0, 0.2, 1)),
        *(("mean", smoothing, True, 1027) for smoothing in (0, 0.2, 1)),
    ],
)
def test_weights_and_smoothing_match_torch(kernels, device, reduction, smoothing, soft, classes):
    logits, target, _, weight = batch(3, device, classes)
    target = torch.rand_like(logits) if soft else target
    assert_loss_matches(logits, target, weight, reduction=reduction, label_smoothing=smoothing)


@pytest.mark.parametrize(("dtype", "soft"), [(BF16, False), (F16, True)], ids=str)
def test_16_bit_logits_match_torch(kernels, device, dtype, soft):
    logits, target, _, weight = batch(4, device, 1501, dtype)
    target = torch.randn_like(logits, dtype=F32).softmax(1) if soft else target
    assert_loss_matches(logits, target, weight, label_smoothing=0.1)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.mark.parametrize(
    ("shape", "layout", "reduction", "soft"),
    [
        ((20,), torch.clone, "none", False),
        ((20,), torch.clone, "mean", True),
        ((1, 1031), torch.clone, "mean", False),
        ((2, 21, 13, 11), torch.clone, "none", False),
        ((2, 21, 13, 11), torch.clone, "mean", True),
        ((2, 20, 1, 1), torch.clone, "mean", False),
        ((3, 1, 4), torch.clone, "mean", False),
        ((2, 20, 3, 5), channels_last, "none", False),
        ((2, 20, 3, 5), channels_last, "mean", True),
        ((2, 1027, 3), channels_last, "none", False),
        ((5, 20), lambda x: x.T.contiguous().T, "mean", True),
        ((5, 20), lambda x: torch.cat([x, x], 1)[:, :20], "none", False),
        ((2, 1040), lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view_as(x), "mean", False),
    ],
)
def test_any_rank_and_layout_matches_torch(kernels, device, shape, layout, reduction, soft):
    logits = layout(torch.randn(shape, device=device)).requires_grad_()
    target = torch.rand(shape, device=device) if soft else labels_for(logits, 0)
    assert_loss_matches(logits, target, reduction=reduction, label_smoothing=0.1)


@pytest.mark.parametrize(
    ("reduction", "as_tensor"), [("mean", False), ("mean", True), ("sum", False), ("none", True)]
)
def test_two_labels_give_the_mix_of_two_losses(backend, device, reduction, as_tensor):
    options = {"reduction": reduction, "label_smoothing": 0.1}
    for share in (0.3, 1.0):

        def ours(logits, first, second, weight, share=share):
            share = torch.tensor(share) if as_tensor else share
            return fused.cross_entropy(
                logits, first, weight, mix_target=second, mix_weight=share, **options
            )

        def theirs(logits, first, second, weight, share=share):
            losses = [F.cross_entropy(logits, t, weight, **options) for t in (first, second)]
            return share * losses[0] + (1 - share) * losses[1]

        assert_matches(ours, theirs, *batch(8, device))


@every_reduction
@pytest.mark.parametrize("ignored", [slice(1, None, 2), slice(None)], ids=["some", "all"])
def test_a_real_class_can_be_ignored(kernels, device, reduction, ignored):
    logits, _, target, _ = batch(6, device)
    target[ignored] = 3
    assert_loss_matches(logits, target, ignore_index=3, reduction=reduction, label_smoothing=0.1)


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("masked", [-torch.inf, -1e9])
def test_masked_logits_match_torch(kernels, device, masked, smoothing):
    logits = randn(3, 4101, device=device)
    logits.data[:, :2100] = masked  # a whole first block
    target = torch.tensor([4100, 3000, 2100], device=device)
    assert_loss_matches(logits, target, reduction="none", label_smoothing=smoothing)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_its_row(kernels, device, value):
    logits, _, target, weight = batch(4, device, 1027)
    logits.data[1, 5] = value
    assert_loss_matches(logits, target, weight, reduction="none")


def test_a_large_offset_costs_no_digits(kernels, device):
    logits = randn(4, 4099, device=device, mean=1e4)
    assert_loss_matches(logits, labels_for(logits), reduction="none", label_smoothing=0.1)


def test_an_empty_batch_matches_torch(kernels, device):
    target = torch.zeros(0, dtype=torch.int64, device=device)
    assert_loss_matches(randn(0, 5, device=device), target, reduction="sum")


def test_targets_and_weights_that_need_gradients_get_them(kernels, device):
    logits, target = randn(4, 9, device=device), randn(4, 9, device=device)
    assert_loss_matches(logits, target, randn(9, device=device))


def test_an_fp32_loss_is_the_loss_of_fp32_logits(backend, device):
    logits, target, _, weight = batch(6, device, dtype=BF16)
    assert_matches(
        lambda *inputs: fused.cross_entropy(*inputs, out_dtype=F32),
        lambda x, t, w: F.cross_entropy(x.to(w.dtype), t, w),
        *(logits, target, weight.float()),
    )


def test_the_loss_scale_reaches_fp16_gradients_before_they_round(kernels, device):
    logits, _, target, _ = batch(8, device, 1000, F16)
    loss = fused.cross_entropy(logits, target, out_dtype=F32)
    exact = F.cross_entropy(logits.double(), target)
    grad, wanted = (torch.autograd.grad(each * 2**15, logits)[0] for each in (loss, exact))
    torch.testing.assert_close(grad, wanted, rtol=2**-10, atol=2**-24)


def test_autocast_gives_an_fp32_loss(backend, device):
    logits, target, _, weight = batch(6, device, dtype=BF16)
    with torch.autocast(device.type, BF16):
        got, baseline = (m.cross_entropy(logits, target, weight.float()) for m in (fused, F))
    assert got.dtype == baseline.dtype == F32
    oracle.assert_close(got, F.cross_entropy(logits.double(), target, weight.double()), baseline)


def test_backward_keeps_the_logits_and_no_copy_of_them(kernels, device):
    logits, target, *_ = batch(4, device, 1000, BF16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, print):
        fused.cross_entropy(logits, target, label_smoothing=0.1)
    assert [t.data_ptr() for t in saved if t.nbytes > 100] == [logits.data_ptr()]


@pytest.mark.parametrize("label", [-1, 20, 2**32 + 1])
def test_a_target_out_of_range_is_an_error(device, label):
    pytest.importorskip("triton")
    if device.type == "cuda":
        pytest.skip("a device assertion ends the process's use of the GPU; see test_bounds.py")
    logits, target, *_ = batch(4, device)
    target[2] = label
    with fusedopt.use_backend("triton"), pytest.raises(Exception, match="out of range"):
        fused.cross_entropy(logits, target)


BAD_CALLS = {
    "batch sizes differ": lambda x, t, w: (x, t[:3]),
    "int32 target": lambda x, t, w: (x, t.int()),
    "integer probabilities": lambda x, t, w: (x, x.long()),
    "float labels": lambda x, t, w: (x, t.float()),
    "short weight": lambda x, t, w: (x, t, w[:5]),
    "weight of another type": lambda x, t, w: (x.bfloat16(), t, w),
    "ignored probabilities": lambda x, t, w: (x, x.detach(), None, None, 1),
    "unknown reduction": lambda x, t, w: (x, t, None, None, -100, None, "average"),
    "too much smoothing": lambda x, t, w: (x, t, None, None, -100, None, "mean", 1.5),
    "no dimensions": lambda x, t, w: (x[0, 0], t[0]),
    "target is a list": lambda x, t, w: (x, t.tolist()),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_bad_input_raises_what_torch_raises(kernels, device, fault):
    logits, target, _, weight = batch(5, device)
    assert_raises_like(
        fused.cross_entropy, F.cross_entropy, *BAD_CALLS[fault](logits, target, weight)
    )


def test_ignore_index_is_any_integer_and_nothing_else(kernels, device):
    logits, _, target, _ = batch(7, device)
    assert_loss_matches(logits, target, ignore_index=np.int64(19))
    module = fusedopt.nn.CrossEntropyLoss(ignore_index=np.int64(19))
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(logits, target), module(logits, target))
    for wrong in (None, 2.5):
        with pytest.raises(TypeError):
            fused.cross_entropy(logits, target, ignore_index=wrong)


def test_a_bad_mix_raises(backend, device):
    logits, first, second, _ = batch(5, device)
    with pytest.raises(ValueError, match="given together"):
        fused.cross_entropy(logits, first, mix_target=second)
    with pytest.raises(ValueError, match="mix_weight must be between"):
        fused.cross_entropy(logits, first, mix_target=second, mix_weight=1.2)
    with pytest.raises(ValueError, match="batch_size"):
        fused.cross_entropy(logits, first, mix_target=second[:2], mix_weight=0.5)


def test_the_deprecated_reduction_arguments_work(kernels, device):
    logits, target, *_ = batch(5, device)
    with pytest.warns(UserWarning, match="reduction='sum'"):
        got = fused.cross_entropy(logits, target, size_average=False)
    assert_same_bits(got, fused.cross_entropy(logits, target, reduction="sum"))


def test_a_new_mix_weight_causes_no_new_compile(kernels, device):
    torch.compiler.reset()
    logits, first, second, _ = batch(5, device)

    def loss(share):
        return fused.cross_entropy(logits, first, mix_target=second, mix_weight=share)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for call, share in enumerate([0.1, 0.2, 0.7]):
        with torch.compiler.set_stance("fail_on_recompile" if call == 2 else "default"):
            torch.testing.assert_close(compiled(share), loss(share))


def test_the_module_stands_in_for_torchs(backend, device):
    logits, first, second, weight = batch(5, device)
    ours, theirs = (
        package.CrossEntropyLoss(weight, ignore_index=-100, reduction="sum", label_smoothing=0.1)
        for package in (fusedopt.nn, torch.nn)
    )
    assert isinstance(ours, type(theirs)) and ours.state_dict().keys() == {"weight"}
    torch.testing.assert_close(ours(logits, first), theirs(logits, first))
    mixed = ours(logits, first, mix_target=second, mix_weight=0.25)
    torch.testing.assert_close(mixed, 0.25 * theirs(logits, first) + 0.75 * theirs(logits, second))
