"""Fine-tuning real pretrained models on the kernels follows the loss curve of plain torch."""

import pytest
import torch
import torch.nn.functional as F

import fusedopt
from tests.fusion import compare

STEPS = 3
TEXT = [
    "The harbour froze early that winter, and the boats stayed in.",
    "She added the flour slowly so that the sauce would not thicken.",
]


def curve(model, loss, fused):
    options = {"lr": 2e-5, "eps": 1e-6}
    parameters, losses = list(model.parameters()), []
    if fused:
        optimizer = fusedopt.AdamW(parameters, **options, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(parameters, **options, fused=True)
    for _ in range(STEPS):
        # Triton's interpreter would take many minutes over the optimizer's millions of elements.
        with fusedopt.use_backend("triton"):
            value = loss(model)
            value.backward()
        if not fused:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(value.item())
    return losses


def assert_same_curve(model, loss, **options):
    twin = compare.fused_copy(model, **options)
    wanted, got = curve(model, loss, False), curve(twin, loss, True)
    fall = wanted[0] - wanted[-1]
    assert fall > 0.3
    assert got == pytest.approx(wanted, abs=fall / 500)


@pytest.fixture(autouse=True)
def needs_triton():
    pytest.importorskip("triton")


def fetch(name):
    """The model's name, once its weights are in Hugging Face's cache."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "model.safetensors")
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("Hugging Face cannot be reached, and the model is not in its cache")
    return name


@pytest.mark.parametrize("linear_loss", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_distilgpt2(linear_loss, device, launched):
    transformers, name = pytest.importorskip("transformers"), fetch("distilbert/distilgpt2")
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout).to(device).train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=8).input_ids.to(device)
    assert_same_curve(model, lambda run: run(ids, labels=ids).loss, linear_loss=linear_loss)
    assert launched["dropout_add_row_norm"] == 6 * STEPS
    assert launched["cross_entropy_chunk" if linear_loss else "cross_entropy"] == STEPS


def test_resnet18(device, launched):
    timm = pytest.importorskip("timm")
    name = fetch("timm/resnet18.a1_in1k")
    model = timm.create_model(f"hf_hub:{name}", pretrained=True).to(device).train()
    photos = torch.from_numpy(
        pytest.importorskip("sklearn.datasets").load_sample_image("china.jpg").copy()
    )
    crops = photos.permute(2, 0, 1)[:, :384, :384].unflatten(1, (2, 192)).unflatten(3, (2, 192))
    x = F.avg_pool2d(crops.permute(1, 3, 0, 2, 4).flatten(0, 1) / 64 - 2, 4)
    x, y = x.to(device, memory_format=torch.channels_last), torch.arange(4, device=device)
    assert_same_curve(model, lambda run: F.cross_entropy(run(x), y))
    assert launched["channel_norm"] == 20 * STEPS
