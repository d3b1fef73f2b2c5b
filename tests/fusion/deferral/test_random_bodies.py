"""Random `forward` bodies keep their values, gradients, strides, aliasing and side effects."""

import copy
import importlib.util
import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

import fusedopt
from fusedopt.runtime.replay import execute
from tests.fusion import compare
from tests.fusion.deferral import bodies

SEEDS = range(150)


@pytest.fixture(scope="module")
def forwards(tmp_path_factory):
    """They are in a file, as `fuse` needs their source."""
    path = tmp_path_factory.mktemp("bodies") / "generated.py"
    path.write_text("\n\n".join([f"from {bodies.__name__} import *", *map(bodies.source, SEEDS)]))
    spec = importlib.util.spec_from_file_location("generated", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return vars(module)


def twins(forward, seed):
    torch.manual_seed(seed)
    model = compare.shaken(type("Model", (bodies.Parts,), {"forward": forward})())
    twin = copy.deepcopy(model)
    assert "" in fusedopt.fuse(twin).class_names and compare.is_fused(twin)
    return model, twin, torch.randn(2, *bodies.SHAPE)


def aliasing(tensors):
    pairs = itertools.combinations(tensors, 2)
    return [(a is b, a.untyped_storage() is b.untyped_storage()) for a, b in pairs]


def observed(model, inputs):
    """What forward shows exactly and within rounding, and the gradients. An error is its type."""
    leaves = [each.clone().requires_grad_() for each in inputs]
    given = [leaves[0] * 1, leaves[1].mT * 1]
    torch.manual_seed(1)
    try:
        result = model(*given)
    except RuntimeError as error:
        return type(error), None, None
    notes = [noted for noted, _ in model.notes]
    tensors = [t for t in pytree.tree_leaves((result, given, model.kept, notes)) if t is not None]
    exact = [(t.dtype, t.stride(), t.requires_grad) for t in tensors], aliasing(tensors)
    exact += pytree.tree_structure(result), model.calls, torch.rand(()).item()
    values = [t.detach() for t in tensors], [then for _, then in model.notes], [*model.buffers()]
    roots = [t for t in pytree.tree_leaves(result) if t.requires_grad]
    for tensor in roots:
        tensor.retain_grad()
    try:
        torch.autograd.backward(roots, compare.oracle.upstream_for(roots))
    except RuntimeError:
        return exact, values, None
    watched = [*leaves, *model.parameters(), *roots, *(t for t in notes if t.retains_grad)]
    return exact, values, [torch.zeros_like(t) if t.grad is None else t.grad for t in watched]


def assert_same_meaning(model, twin, inputs, tolerance):
    wanted, got = observed(model, inputs), observed(twin, inputs)
    assert got[0] == wanted[0]
    torch.testing.assert_close(got[1], wanted[1], rtol=tolerance, atol=tolerance)
    if wanted[2] is not None:  # torch refuses the backward pass of some bodies that write in place
        assert got[2] is not None
        torch.testing.assert_close(got[2], wanted[2], rtol=tolerance, atol=tolerance)


@pytest.mark.cpu_only
@pytest.mark.parametrize("seed", SEEDS)
def test_a_body_keeps_its_meaning(seed, forwards, references, programs, monkeypatch):
    """On the tape in Python, and with its part in C++, which sees, learns and then repeats."""
    model, twin, inputs = twins(forwards[f"forward_{seed}"], seed)
    print(bodies.source(seed))
    for host_module in (None, *[execute.loaded] * 3):
        monkeypatch.setattr(execute, "loaded", host_module)
        copies = [copy.deepcopy(each).double() for each in (model, twin)]
        assert_same_meaning(*copies, inputs.double(), 1e-9)
    assert programs == programs[: len(programs) // 4] * 4


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_a_body_keeps_its_meaning_on_the_kernels(seed, forwards, device, kernels):
    """Without dropout, whose masks are not torch's there."""
    model, twin, inputs = twins(forwards[f"forward_{seed}"], seed)
    for each in (model, twin):
        each.to(device).eval().bn.train()
    assert_same_meaning(model, twin, inputs.to(device), 2e-3)
