"""A torch that has lost its private names costs speed, and changes no result."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from fusedopt.runtime import backend, fallback
from fusedopt.runtime.compat import torch_distributed, torch_optim

# torch needs these names itself, so they are gone only while the probes run.
WITHOUT_PRIVATE_NAMES = """
import importlib.util, sys, warnings, torch, torch._dynamo

names = [(torch, "_disable_dynamo"), (torch.autograd.profiler, "_is_profiler_enabled")]
names += [(torch._C._functorch, "is_legacy_batchedtensor")]
for name in '''dispatch_has_kernel_for_dispatch_key are_functorch_transforms_active has_storage
        len_torch_dispatch_stack current_autograd_node cuda_getCurrentRawStream'''.split():
    names += [(torch._C, f"_{name}")] * hasattr(torch._C, f"_{name}")
kept = [getattr(*pair) for pair in names]
spec = importlib.util.find_spec("fusedopt")
fusedopt = sys.modules["fusedopt"] = importlib.util.module_from_spec(spec)
for pair in names:
    delattr(*pair)
with warnings.catch_warnings(record=True) as caught:
    from fusedopt.runtime import fallback
    from fusedopt.runtime.compat import torch_autograd, torch_optim
for pair, value in zip(names, kept):
    setattr(*pair, value)
assert len(fallback.REASONS) == len(names) <= len(caught), fallback.REASONS
spec.loader.exec_module(fusedopt)

results, hooks = [], []
for layers, optimizers in [(fusedopt.nn, fusedopt), (torch.nn, torch.optim)]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), layers.BatchNorm1d(8)).to(sys.argv[1])
    optimizer = optimizers.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: hooks.append(1))
    x, target = torch.randn(4, 8).to(sys.argv[1]), torch.arange(4, device=sys.argv[1])
    layers.CrossEntropyLoss()(model(x), target).backward()
    optimizer.step()
    results.append(model.state_dict())
torch.testing.assert_close(*results)
assert len(hooks) == 2
"""


def test_this_torch_passes_every_probe():
    assert not [what for what in fallback.REASONS if "private interface" in what]


def test_training_goes_on_without_the_private_names(device):
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES, str(device)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
def test_both_ways_find_the_current_stream(device):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert (
            torch_optim.current_stream(device)
            == torch_optim._public_stream(device)
            == side.cuda_stream
        )


def test_the_interpreter_is_noticed_without_tritons_settings(monkeypatch):
    monkeypatch.delattr(pytest.importorskip("triton"), "knobs")
    for value, wanted in ("1", True), ("True", True), ("0", False), ("", False):
        monkeypatch.setenv("TRITON_INTERPRET", value)
        assert backend.interpreting.__wrapped__() is wanted


def test_a_mesh_that_hides_its_root_is_a_pipelines_unless_it_has_every_rank(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    for size, names in (4, ("dp",)), (2, ("dp", "pp")):
        mesh = SimpleNamespace(mesh_dim_names=("dp",), size=lambda size=size: size)
        assert torch_distributed.mesh_names(mesh) == names


def test_without_torchs_lookup_only_the_default_group_is_found(monkeypatch):
    world = SimpleNamespace(group_name="0")
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=world))
    monkeypatch.delattr(dist.distributed_c10d, "_resolve_process_group")
    assert torch_distributed.process_group("0") is world
    with pytest.raises(RuntimeError, match="only be the default group"):
        torch_distributed.process_group("1")
