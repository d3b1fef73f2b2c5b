"""Every family of models is really fused, and computes what it did before."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedopt
from fusedopt.fusion.verification.watching import Watcher
from tests.fusion import compare
from tests.fusion.models import FAMILIES

DROPPING = [name for name in FAMILIES if "resnet" not in name and name not in ("llama", "gemma")]
DROPPING.remove("timm_norm_act")


@pytest.fixture(params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


def built(family, device="cpu", p=0.0):
    return compare.shaken(family.build(p)).to(device), compare.moved(family.inputs(), device)


def test_the_report_names_the_runs(family):
    model = family.build(0.1)
    report = fusedopt.fuse(model)
    assert family.chains <= {chain for found in report.fused.values() for chain in found}
    assert set(report.left.values()) <= {"nothing to fuse", "its parent only reads its probability"}
    assert report.fused.keys() | report.left.keys() == dict(model.named_modules()).keys()
    assert not report.missed


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["fp32", "autocast"])
def test_kernels_give_the_outputs_gradients_and_buffers(
    family, autocast, device, kernels, launched
):
    model, inputs = built(family, device)
    twin = compare.fused_copy(model)
    compare.assert_as_accurate(model, inputs, autocast, twin)
    assert family.operators <= launched.keys()
    with Watcher(twin) as watcher, torch.autocast(device.type, autocast, autocast is not None):
        compare.call(twin, inputs)
    assert watcher.kernels and not watcher.in_torch


@pytest.mark.parametrize("name", DROPPING)
def test_dropout_falls_where_it_did(name, references, launched):
    model, inputs = built(FAMILIES[name], p=0.25)
    compare.assert_same_step(model, compare.fused_copy(model), inputs)
    assert launched


def test_eval_mode_is_followed_after_fusing_in_training_mode(family, references):
    model, inputs = built(family, p=0.25)
    twin = compare.fused_copy(model)
    compare.assert_same_step(model.eval(), twin.eval(), inputs)
    with torch.inference_mode():
        got, wanted = compare.call(twin, inputs), compare.call(model, inputs)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma", "gpt2", "timm_resnet"])
def test_a_bfloat16_model_keeps_its_types(name, device, kernels):
    model, inputs = built(FAMILIES[name], device)
    compare.assert_as_accurate(model.bfloat16(), compare.moved(inputs, dtype=torch.bfloat16))


def test_on_a_cpu_torchs_layers_run(family, launched):
    model, inputs = built(family, p=0.25)
    compare.assert_same_step(model, compare.fused_copy(model), inputs)
    assert not launched


def classes_of(model):
    return [type(module) for module in model.modules()]


def test_a_model_keeps_its_state_and_unfuse_leaves_no_trace(family):
    model = family.build(0.1)

    def facts(hidden=()):
        states = [{k: v for k, v in vars(m).items() if not k.startswith(hidden)} for m in modules]
        return [type(m).__name__ for m in modules], states, repr(model), list(model.state_dict())

    modules = list(model.modules())
    classes, before = classes_of(model), facts()
    first = fusedopt.fuse(model)
    fused = classes_of(model)
    assert fused != classes and facts(hidden="_fusedopt_") == before
    assert len(set(fused)) == len(set(classes))
    assert fusedopt.fuse(model) == first and classes_of(model) == fused
    fusedopt.unfuse(model)
    assert classes_of(model) == classes and facts() == before


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_a_copy_is_fused_and_independent(family, duplicate, references, launched):
    model, inputs = built(family)
    original = compare.fused_copy(model)
    twin = duplicate(original)
    assert classes_of(twin) == classes_of(original)
    compare.step(compare.shaken(original), inputs)
    once = launched.copy()
    compare.assert_same_step(model, twin, inputs)
    assert launched == once + once


LOAD = """
import sys, torch
for model, inputs, wanted, fused in torch.load(sys.argv[1], weights_only=False):
    import fusedopt
    from tests.fusion import compare
    assert [compare.is_fused(m) for m in model.modules()] == fused and any(fused)
    with fusedopt.use_backend("torch"):
        torch.testing.assert_close(compare.step(model, inputs), wanted, rtol=1e-4, atol=1e-4)
"""


def test_pickles_load_fused_in_a_fresh_process(tmp_path, pytestconfig):
    cases = []
    for name in ("sequential", "encoder_layer"):
        model, inputs = built(FAMILIES[name])
        twin = compare.fused_copy(model)
        fused = list(map(compare.is_fused, twin.modules()))
        cases.append((twin, inputs, compare.step(model, inputs), fused))
    torch.save(cases, tmp_path / "models")
    command = [sys.executable, "-c", LOAD, tmp_path / "models"]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)


def test_a_pickle_of_the_first_release_loads_fused(references, launched):
    """The file has a model that was fused with the linear loss, a batch, and its loss."""
    path = Path(__file__).with_name("first_release.pickle")
    model, inputs, loss = torch.load(path, weights_only=False)
    got, logits = model(*inputs)
    torch.testing.assert_close(got, loss)
    assert logits is None and {"channel_norm", "row_norm"} <= launched.keys()


def graph_targets(model, inputs):
    """Compiles with no graph break, runs a step, and gives the operators in the graph."""
    targets = set()

    def backend(graph, examples):
        targets.update(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    model.compile(backend=backend, fullgraph=True)
    return compare.step(model, inputs), {
        t.split(".")[1] for t in targets if t.startswith("fusedopt.")
    }


COMPILED = ["sequential", "encoder_layer", "timm_resnet", "gpt2", "bert", "llama", "diffusers"]


@pytest.mark.parametrize("name", COMPILED)
def test_compiles_whole_with_the_kernels_in_the_graph(name, device, kernels):
    model, inputs = built(FAMILIES[name], device)
    got, operators = graph_targets(compare.fused_copy(model), inputs)
    torch.testing.assert_close(got, compare.step(model, inputs), rtol=2e-3, atol=2e-3)
    # Runs and rotary sites are made only in eager mode.
    assert FAMILIES[name].operators & {"channel_norm", "cross_entropy"} <= operators


@pytest.mark.parametrize("name", ["encoder_layer", "llama"])
def test_by_default_runs_are_left_to_the_compiler(name, device):
    model, inputs = built(FAMILIES[name], device)
    got, operators = graph_targets(compare.fused_copy(model), inputs)
    torch.testing.assert_close(got, compare.step(model, inputs), rtol=1e-4, atol=1e-4)
    assert not operators
