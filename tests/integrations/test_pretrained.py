"""Fine-tuning a pretrained ResNet on the kernels follows the loss curve of plain torch."""

import pytest
import torch
import torch.nn.functional as F

import fusedopt
from tests.fusion import compare
from tests.integrations.hub import fetch

STEPS = 3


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


def assert_same_curve(model, loss):
    twin = compare.fused_copy(model)
    wanted, got = curve(model, loss, False), curve(twin, loss, True)
    fall = wanted[0] - wanted[-1]
    assert fall > 0.3
    assert got == pytest.approx(wanted, abs=fall / 500)


@pytest.fixture(autouse=True)
def needs_triton():
    pytest.importorskip("triton")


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
