"""Runs a model and its fused twin, and compares all that a training step leaves behind."""

import copy
import math

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

import fusedopt
from tests.nn import oracle


class Calls(TorchFunctionMode):
    """Notes the arguments of a torch function's calls. A mock would turn its chains off."""

    def __init__(self, function):
        super().__init__()
        self.function, self.arguments = function, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.arguments += [args] if func is self.function else []
        return func(*args, **(kwargs or {}))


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


def is_fused(module):
    return hasattr(module, "_fusedopt_base")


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
    """Each tensor of the fused step is about as near to float64's as torch's own tensor is."""
    twin = twin or fused_copy(model)
    exact = step(copy.deepcopy(model).cpu().double(), moved(inputs, "cpu", torch.float64))
    got, baseline = step(twin, inputs, autocast), step(model, inputs, autocast)
    assert_steps_as_accurate(got, baseline, exact, autocast)


def assert_steps_as_accurate(got, baseline, exact, autocast=None):
    assert {k: (t.dtype, t.shape) for k, t in got.items()} == {
        k: (t.dtype, t.shape) for k, t in baseline.items()
    }
    dtypes = [autocast or torch.float32, *(t.dtype for t in got.values() if t.is_floating_point())]
    # torch can be exact by luck, which no other arithmetic can be held to.
    least = max(torch.finfo(torch.float32).eps, *(torch.finfo(dtype).eps / 64 for dtype in dtypes))
    for name, tensor in got.items():
        if not tensor.is_floating_point():
            assert torch.equal(tensor, baseline[name]), name
            continue
        ours, theirs = ((t.cpu().double() - exact[name]).abs() for t in (tensor, baseline[name]))
        floor = least * _scale(name, exact)
        # Two roundings' errors are alike on average, and differ more the fewer elements they have.
        luck = 8 / math.sqrt(tensor.numel())
        for measure, multiple in ((torch.max, oracle.MULTIPLE), (_root_mean_square, 2)):
            error, allowed = measure(ours), (multiple + luck) * measure(theirs).clamp(min=floor)
            assert error <= allowed, f"{name}: off by {error:.3g}, torch by {measure(theirs):.3g}"


def _root_mean_square(errors):
    return errors.square().mean().sqrt()


def _scale(name, exact):
    """A bias before a norm, or of attention's keys, has a gradient of zero. Its weight's counts."""
    names = name, name.replace("bias.grad", "weight.grad")
    return max(exact.get(n, exact[name]).abs().max().item() for n in names) or 1.0


def assert_same_step(model, twin, inputs, autocast=None):
    """For the `references` fixture, where the arithmetic and the dropout masks are torch's own."""
    wanted, got = step(model, inputs, autocast), step(twin, inputs, autocast)
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
