"""What release 0.1.0 saved opens whole, and training goes on from it. record.py made the files."""

import io
import zipfile
from pathlib import Path

import pytest
import torch

import fusedopt
from tests.optim import harness as h
from tests.released import record

ARCHIVE = zipfile.Path(Path(__file__).with_name("0.1.0.zip"))


def opened(name, device="cpu"):
    file = io.BytesIO((ARCHIVE / name).read_bytes())
    return torch.load(file, map_location=device, weights_only=name.startswith("checkpoints/"))


def assert_whole_and_goes_on(optimizer, run):
    saved = opened(f"checkpoints/{run}")
    for got, wanted in (
        (optimizer.state_dict()["state"], saved["checkpoint"]["state"]),
        (optimizer.export_state_dict()["state"], saved["exported"]["state"]),
        ([optimizer.master_weight(param) for param in h.held(optimizer)], saved["masters"]),
    ):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_device=False)
    (group,) = saved["checkpoint"]["param_groups"]
    assert all(optimizer.param_groups[0][key] == group[key] for key in group.keys() - {"params"})
    record.step(optimizer, 2)
    # The noise of stochastic rounding may differ, and so a weight may round the other way.
    for got, wanted in zip(h.held(optimizer), saved["next weights"], strict=True):
        h.assert_near({"weight": got.detach()}, {"weight": wanted}, 1 if got.itemsize == 2 else 4)


@pytest.mark.parametrize("run", record.RUNS)
def test_checkpoints_resume_without_their_options(run, device):
    saved, (name, _, options) = opened(f"checkpoints/{run}"), record.RUNS[run]
    params = [torch.nn.Parameter(weight.to(device)) for weight in saved["weights"]]
    optimizer = getattr(fusedopt, name)(params, max_grad_norm=options.get("max_grad_norm"))
    optimizer.load_state_dict(saved["checkpoint"])
    assert_whole_and_goes_on(optimizer, run)


@pytest.mark.parametrize("run", record.RUNS)
def test_pickled_optimizers_resume(run, device):
    optimizer, options = opened(f"optimizers/{run}", device), record.RUNS[run][2]
    assert optimizer.max_grad_norm == options.get("max_grad_norm")
    assert_whole_and_goes_on(optimizer, run)
    optimizer.load_state_dict(optimizer.state_dict())
    if "ema_decay" in options:
        (weight, _), average = h.held(optimizer), optimizer.state_dict()["state"][0]["ema"]
        with optimizer.ema_weights():
            h.assert_identical(weight.detach(), average.to(weight))


@pytest.mark.parametrize("name", [path.name for path in (ARCHIVE / "modules").iterdir()])
def test_pickled_layers_and_fused_models_compute_what_they_did(name, device):
    module, inputs, output = opened(f"modules/{name}", device)
    if name.startswith("fused"):
        assert type(module) is not getattr(torch.nn, type(module).__name__)  # it is fused again
    else:
        assert type(module) is getattr(fusedopt.nn, name)
    torch.testing.assert_close(module(*inputs), output)
    assert module.train()(*inputs).isfinite().all()
