"""Compares a layer with torch in float64, allowing a small multiple of torch's own error."""

import itertools

import torch

from fusedopt.nn.pointwise.operator import lone_dropout

MULTIPLE = 4


def randn(*shape, device, dtype=torch.float32, mean=0.0, std=1.0):
    """A leaf that needs a gradient."""
    return (torch.randn(shape, device=device) * std + mean).to(dtype).requires_grad_()


def laid_out(tensor, order):
    """The same values, with the dimensions in memory in this order, outermost first."""
    ordered = tensor.permute(order).clone(memory_format=torch.contiguous_format)
    return ordered.permute([order.index(dim) for dim in range(tensor.dim())])


def every_order(tensor):
    return [laid_out(tensor, order) for order in itertools.permutations(range(tensor.dim()))]


def strides_that_matter(tensor):
    return [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def as_tuple(outputs):
    return (outputs,) if torch.is_tensor(outputs) else tuple(outputs)


def needing_grad(inputs):
    return [t for t in inputs if torch.is_tensor(t) and t.requires_grad]


def copies(inputs, dtype=None):
    """New leaves with the same values, and with floats cast to `dtype` if one is given."""

    def copy(t):
        wanted = dtype if dtype and t.is_floating_point() else t.dtype
        return t.detach().to(wanted, copy=True).requires_grad_(t.requires_grad)

    return [copy(t) if torch.is_tensor(t) else t for t in inputs]


def outputs_and_grads(function, inputs, upstream=None):
    """The outputs, then the gradients. The same seed draws masks and upstream gradients."""
    torch.manual_seed(1)
    outputs = as_tuple(function(*inputs))
    if upstream is None:
        upstream = upstream_for(outputs)
    upstream = [g.to(y.dtype) for g, y in zip(upstream, outputs, strict=True)]
    leaves = needing_grad(inputs)
    grads = torch.autograd.grad(outputs, leaves, upstream) if leaves else ()
    return [y.detach() for y in outputs] + list(grads)


def upstream_for(outputs):
    """Values that every float type holds exactly, laid out like the outputs."""
    generator = torch.Generator().manual_seed(2)
    values = [(torch.randn(y.shape, generator=generator) * 32).round() / 32 for y in outputs]
    return [torch.empty_like(y).copy_(g) for y, g in zip(outputs, values, strict=True)]


def assert_close(got, exact, baseline, name="result"):
    """Every element is within a few of `baseline`'s largest errors, plus its own rounding."""
    assert got.shape == exact.shape, name
    finite = exact.isfinite()
    torch.testing.assert_close(got[~finite].double(), exact[~finite], equal_nan=True)
    if not finite.any():
        return
    facts, got, exact = torch.finfo(got.dtype), got[finite].double(), exact[finite].double()
    baseline_error = (baseline[finite].double() - exact).abs().nan_to_num(0, 0).max()
    # torch can be exact by luck on a few elements; fp32 arithmetic cannot be held to that.
    floor = torch.finfo(torch.float32).eps * exact.abs().max() + facts.tiny * facts.eps
    allowed = MULTIPLE * torch.maximum(baseline_error, floor) + facts.eps * exact.abs()
    error = (got - exact).abs()
    assert (error <= allowed).all(), (
        f"{name}: off by {error.max():.3g}, torch by {baseline_error:.3g}"
    )


def assert_matches(ours, theirs, *inputs):
    """`ours(*inputs)` has the dtypes, values and gradients of `theirs(*inputs)`. Returns ours."""
    baseline = outputs_and_grads(theirs, copies(inputs))
    exact = outputs_and_grads(theirs, copies(inputs, torch.float64))
    got = outputs_and_grads(ours, inputs)
    assert [t.dtype for t in got] == [t.dtype for t in baseline]
    for position, tensors in enumerate(zip(got, exact, baseline, strict=True)):
        assert_close(*tensors, name=f"result {position}")
    return got


def assert_same_bits(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def assert_raises_like(ours, theirs, *inputs):
    """Both raise, with the same type and message."""
    errors = []
    for function in (theirs, ours):
        try:
            function(*inputs)
        except Exception as error:
            errors.append((type(error), str(error)))
    assert len(errors) == 2 and errors[0] == errors[1], errors


def dropout_noise(like, p):
    """The factors, 0 or 1 / (1 - p), of the first dropout in `outputs_and_grads`, in float64.

    `like` has the layout of the dropout's input.
    """
    torch.manual_seed(1)
    ones = torch.ones_like(like, dtype=torch.float32)
    kept = lone_dropout(ones, float(p)) != 0
    return kept.double() / (1 - p) if p < 1 else kept.double()
