import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import fusedopt.nn
from fusedopt.nn import functional as fused
from fusedopt.nn.cross_entropy.operator import CROSS_ENTROPY
from tests.nn import oracle
from tests.nn.guarantees import Guarantees, Layer
from tests.nn.oracle import assert_matches, assert_raises_like, assert_same_bits, randn

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
every_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
CAPPED = {"softcap": 4.0, "logit_scale": 1.5, "z_loss": 0.1}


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
        "capped, with a z-loss": Layer(
            lambda logits, target, *_: fused.cross_entropy(logits, target, **CAPPED), batch
        ),
        "probabilities": Layer(
            lambda logits, target: fused.cross_entropy(logits, target, reduction="none"),
            lambda rows, device: (
                randn(rows, 6, 4, device=device),
                torch.rand(rows, 6, 4, device=device),
            ),
        ),
    }


def by_torch(logits, target, weight=None, *, reduction="mean", **options):
    """The loss with the arguments that torch lacks, from its definition."""
    logits = options.pop("logit_transform", torch.clone)(logits) * options.pop("logit_scale", 1)
    if cap := options.pop("softcap", None):
        logits = cap * torch.tanh(logits / cap)
    z_losses = options.pop("z_loss", 0) * logits.logsumexp(1).square()
    loss = F.cross_entropy(logits, target, weight, reduction=reduction, **options)
    if target.is_floating_point():
        return loss + (z_losses if reduction == "none" else getattr(z_losses, reduction)())
    spread = -z_losses.unsqueeze(1).expand_as(logits)  # to weigh and reduce them as torch does
    return loss + F.nll_loss(spread, target, weight, reduction=reduction)


def assert_extras_match(*inputs, **options):
    return assert_matches(
        lambda *inputs: fused.cross_entropy(*inputs, **options),
        lambda *inputs: by_torch(*inputs, **options),
        *inputs,
    )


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
        (601, 3, 0.1),
        (301, 101, 0.1),
        (9, 1000, 0),
        (3, 4096, 0.1),
        *((9, classes, smoothing) for classes, smoothing in ((1025, 0), (2051, 0.1))),
        (3, 50257, 0.1),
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
        ((2, 3, 1030), torch.clone, "mean", False),
        ((2, 70, 5), torch.clone, "mean", False),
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


def sigmoid_cap(logits):
    return 8 * torch.sigmoid((logits.float() + 1) / 2).to(logits.dtype)


@pytest.mark.parametrize(
    ("shape", "dtype", "soft", "options"),
    [
        ((7, 20), F32, False, {"z_loss": 0.1, "reduction": "none"}),
        ((7, 21), F32, False, {**CAPPED, "label_smoothing": 0.1}),
        ((7, 21), F32, True, {**CAPPED, "reduction": "sum"}),
        ((2, 5, 9), BF16, False, {"logit_scale": -0.5}),
        ((3, 2051), F16, False, {"logit_transform": sigmoid_cap, **CAPPED}),
    ],
    ids=["z-loss", "smoothing", "probabilities", "scale", "a function"],
)
def test_a_function_of_the_logits_and_a_z_loss_match_their_definitions(
    backend, device, shape, dtype, soft, options
):
    logits = randn(*shape, device=device, dtype=dtype, std=3)
    target = torch.rand_like(logits) if soft else labels_for(logits, -100)
    weight = torch.rand(shape[1], device=device, dtype=dtype) + 0.1
    assert_extras_match(logits, target, weight, **options)


def test_each_of_two_labels_weighs_its_share_of_the_z_loss(backend, device):
    def ours(logits, first, second, weight):
        return fused.cross_entropy(
            logits, first, weight, mix_target=second, mix_weight=0.3, z_loss=0.1
        )

    def theirs(logits, first, second, weight):
        losses = [by_torch(logits, target, weight, z_loss=0.1) for target in (first, second)]
        return 0.3 * losses[0] + 0.7 * losses[1]

    assert_matches(ours, theirs, *batch(8, device))


@pytest.mark.parametrize("options", [CAPPED, {"logit_scale": 2.0, "z_loss": 0.1}], ids=str)
def test_masked_logits_and_ignored_rows_give_no_nan_under_a_function(backend, device, options):
    logits, target, *_ = batch(5, device)
    logits.data[:, 3:11], target[target > 0] = -torch.inf, 15
    assert assert_extras_match(logits, target, **options)[1].isfinite().all()
    assert not assert_extras_match(logits, target.fill_(-100), **options)[1].any()


def test_a_new_cap_or_scale_records_nothing(kernels, device):
    logits, target, *_ = batch(5, device)
    fused.cross_entropy(logits, target, **CAPPED)
    recorded = len(CROSS_ENTROPY.calls)
    assert_extras_match(logits, target, **{**CAPPED, "softcap": 2, "logit_scale": np.float32(3)})
    assert len(CROSS_ENTROPY.calls) == recorded


@pytest.mark.parametrize(
    ("shape", "reduction"), [((40, 5), "mean"), ((40, 2051), "none"), ((4, 5, 10), "sum")]
)
def test_the_accuracy_follows_torchs_argmax(backend, device, shape, reduction):
    """Ties everywhere, and rows with NaN, infinities or nothing but -inf."""
    logits = torch.randint(3, shape, device=device).float()
    rows = logits.movedim(1, -1)
    rows[..., 0, 1::2], rows[..., 1, 2:4], rows[..., 2, :] = torch.nan, torch.inf, -torch.inf
    rows[..., 3, 1], rows[..., 3, -1], rows[..., -1, -1] = torch.inf, torch.nan, 7
    best, last = logits.argmax(1), shape[1] - 1
    for target in (best, last - logits.flip(1).argmax(1), labels_for(logits, -100), best * 0 + 1):
        hits = (best == target).float()
        wanted = {"none": hits, "sum": hits.sum(), "mean": hits.sum() / (target >= 0).sum()}
        loss, accuracy = fused.cross_entropy(
            logits.requires_grad_(), target, reduction=reduction, return_accuracy=True
        )
        assert loss.requires_grad and not accuracy.requires_grad
        assert_same_bits(accuracy, wanted[reduction])


def test_the_accuracy_is_that_of_the_transformed_logits_and_compiles(kernels, device):
    logits = randn(6, 20, device=device)
    target = logits.argmin(1)

    def step(logits):
        loss, accuracy = fused.cross_entropy(logits, target, logit_scale=-1, return_accuracy=True)
        return loss + accuracy

    torch.compiler.reset()
    for way in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        assert_matches(way, lambda logits: F.cross_entropy(-logits, target) + 1, logits)


@pytest.mark.cpu_only
def test_a_compiled_transform_in_place_leaves_the_callers_logits():
    logits, target = torch.ones(2, 3), torch.tensor([0, 1])
    torch.compiler.reset()
    compiled = torch.compile(fused.cross_entropy, fullgraph=True, backend="eager")
    compiled(logits, target, logit_transform=lambda x: x.div_(2))
    assert (logits == 1).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softcap": 0.0}, ValueError, "softcap must be finite and above 0"),
        ({"logit_scale": torch.ones(())}, TypeError, "logit_scale must be a number"),
        ({"z_loss": -1.0}, ValueError, "z_loss must not be negative"),
        ({"z_loss": torch.nan}, ValueError, "z_loss must be finite"),
        ({"logit_transform": "tanh"}, TypeError, "must be a function"),
        ({"logit_transform": lambda x: x.softmax(1)}, TypeError, "softmax"),
        ({"logit_transform": lambda x: F.dropout(x, 0.5)}, ValueError, "dropout"),
    ],
)
@pytest.mark.cpu_only
def test_a_bad_function_or_z_loss_raises(options, error, message):
    with pytest.raises(error, match=message):
        fused.cross_entropy(*batch(5, "cpu")[:2], **options)
    with pytest.raises(error, match=message):
        fusedopt.nn.CrossEntropyLoss(**options)


@pytest.mark.cpu_only
def test_probabilities_have_no_accuracy():
    with pytest.raises(ValueError, match="class indices"):
        fused.cross_entropy(torch.ones(2, 3), torch.ones(2, 3), return_accuracy=True)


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


@pytest.mark.cpu_only
def test_the_module_takes_the_functions_other_arguments():
    logits, target, *_ = batch(5, "cpu")
    options = {**CAPPED, "logit_transform": torch.nn.SiLU()}
    module = copy.deepcopy(fusedopt.nn.CrossEntropyLoss(**options))
    loss, accuracy = module(logits, target, return_accuracy=True)
    torch.testing.assert_close(loss, by_torch(logits, target, **options))
    assert accuracy == (logits.argmax(1) == target).sum() / 3


@pytest.mark.cpu_only
def test_a_module_from_before_those_arguments_loads():
    logits, target, *_ = batch(5, "cpu")
    module = object.__new__(fusedopt.nn.CrossEntropyLoss)
    module.__setstate__(vars(torch.nn.CrossEntropyLoss()))
    assert_same_bits(module(logits, target), F.cross_entropy(logits, target))
