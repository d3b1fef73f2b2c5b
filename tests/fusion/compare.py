"""Runs a model and its fused twin, and compares all that a training step leaves behind."""

import copy

import torch
from torch.utils import _pytree as pytree

import fusedopt
from tests.nn import oracle


def shaken(model):
    """Norms start at one and zero, and some heads at zero, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def fused_copy(model, **options):
    twin = copy.deepcopy(model)
    fusedopt.fuse(twin, **options)
    return twin


def moved(inputs, device=None, dtype=None):
    """Copies, since a model may write to its arguments."""

    def move(t):
        return t.to(device or t.device, dtype if t.is_floating_point() else None, copy=True)

    return pytree.tree_map_only(torch.Tensor, move, inputs)


def call(model, inputs):
    return model(**inputs) if isinstance(inputs, dict) else model(*inputs)


def step(model, inputs, autocast=None):
    """Outputs, gradients, buffers and the arguments afterwards, by name."""
    inputs = moved(inputs)
    device = pytree.tree_leaves(inputs)[0].device
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        result = call(model, inputs)
    outputs = [t for t in pytree.tree_leaves(result) if torch.is_tensor(t)]
    roots = [t for t in outputs if t.requires_grad]
    torch.autograd.backward(roots, oracle.upstream_for(roots))
    found = {f"output {i}": t.detach() for i, t in enumerate(outputs)}
    found |= {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    found |= {name: buffer.clone() for name, buffer in model.named_buffers()}
    arguments = [t for t in pytree.tree_leaves(inputs) if torch.is_tensor(t)]
    return found | {f"argument {i}": t.detach() for i, t in enumerate(arguments)}


def assert_as_accurate(model, inputs, autocast=None, twin=None):
    """The fused model is about as near to the model in float64 as the unfused one is."""
    twin = twin or fused_copy(model)
    exact = step(copy.deepcopy(model).double(), moved(inputs, dtype=torch.float64))
    rival, got = step(model, inputs, autocast), step(twin, inputs, autocast)
    assert {k: (t.dtype, t.shape) for k, t in got.items()} == {
        k: (t.dtype, t.shape) for k, t in rival.items()
    }
    # Errors pass from layer to layer, so torch's own is a matter of luck in any one small tensor.
    # Each is held to torch's worst relative error in the step.
    floats = [name for name, t in got.items() if t.is_floating_point()]
    scales = {name: _scale(name, exact) for name in floats}
    worst = max((rival[name].double() - exact[name]).abs().max() / scales[name] for name in floats)
    for name in floats:
        error = (got[name].double() - exact[name]).abs().max() / scales[name]
        assert error <= oracle.MULTIPLE * worst, f"{name}: {error:.3g}; torch's worst {worst:.3g}"
    for name in got.keys() - floats:
        assert torch.equal(got[name], rival[name]), name


def _scale(name, exact):
    """A bias before a norm, or of attention's keys, has a gradient of zero. Its weight's counts."""
    names = name, name.replace("bias.grad", "weight.grad")
    return max(exact.get(n, exact[name]).abs().max().item() for n in names) or 1.0


def assert_same_step(model, twin, inputs, autocast=None):
    """For the `references` fixture, where the arithmetic and the dropout masks are torch's own."""
    wanted, got = step(model, inputs, autocast), step(twin, inputs, autocast)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
