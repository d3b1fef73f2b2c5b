"""The operator `fusedopt::linear_cross_entropy`: a linear layer and its loss, in chunks of rows.

One sweep over the chunks makes each chunk's logits, turns them into their gradients in place, and
multiplies those out. Where it can, the forward sweep does all that, and backward only scales the
results. Otherwise backward sweeps again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.nn.core.autograd import must_retrace
from fusedopt.nn.cross_entropy.chunk import rescale
from fusedopt.nn.cross_entropy.problem import (
    FP16_SCALE,
    TENSORS,
    Head,
    Problem,
    add_column_sums,
    add_product,
    gradient_scale,
    multiplies_into_fp32,
    scaled_rows,
    unpadded,
)
from fusedopt.runtime.compat import torch_autograd
from fusedopt.runtime.replay.plan import ceil_div

_SCHEMA = (
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "Tensor? mix_target, Tensor? share, Tensor? divisor, Tensor? upstream, str reduction, "
    "SymInt ignore_index, float smoothing, float z_loss, bool accuracy, str? formula, "
    "float[]? numbers, ScalarType dtype, SymInt chunk_rows, bool one_pass, bool[] wanted) "
    "-> Tensor[]"
)


def peak_bytes(problem: Problem, needs: Sequence[bool], by_kernels: bool) -> int:
    """A bound on the memory that forward and backward allocate, for these gradients."""
    (rows, features), classes = problem.hidden.shape, problem.padded_classes()
    item, chunk = problem.dtype.itemsize, min(rows, problem.chunk_rows)
    sizes = rows * features, classes * features, classes
    sums = problem.hidden_grad_dtype().itemsize, 4, 4
    held = results = 0
    for like, size, each, need in zip(problem[:3], sizes, sums, needs, strict=True):
        if need and like is not None:
            held += size * each
            # A CPU narrows a result by way of an fp32 copy.
            narrows = like.is_cpu and like.dtype != torch.float32
            results += size * (like.dtype.itemsize + (4 if narrows else 0))

    scratch = chunk * (classes * item + features * (item + 4))
    if problem.copies_weight():
        scratch += sizes[1] * item
    narrow_products = needs[1] and not multiplies_into_fp32(problem.hidden.device, problem.dtype)
    if not by_kernels:
        # Up to four fp32 tensors in the reference, and as many again for a prologue.
        scratch += chunk * classes * (16 if problem.formula is None else 32)
    elif narrow_products or problem.target.is_floating_point():
        scratch += chunk * classes * 4
    if narrow_products and problem.dtype == torch.float16:
        scratch += sizes[1] * item
    return held + max(scratch, results) + 32 * rows + 8 * classes  # and a few vectors


def _chunk_size(rows: int, most: int) -> int:
    """Even chunks, in whole tiles of a matrix product."""
    even = ceil_div(rows, ceil_div(rows, most))
    return min(most, rows, ceil_div(even, 128) * 128)


def _new_grads(problem: Problem) -> list[Any]:
    """Those of the weight and the bias include the padding."""
    hidden, classes, wanted = problem.hidden, problem.padded_classes(), problem.wanted
    return [
        hidden.new_empty(hidden.shape, dtype=problem.hidden_grad_dtype()) if wanted[0] else None,
        hidden.new_empty((classes, hidden.shape[1]), dtype=torch.float32) if wanted[1] else None,
        hidden.new_zeros((classes,), dtype=torch.float32) if wanted[2] else None,
    ]


def _joined(parts: tuple[Any, ...], like: Tensor) -> Tensor:
    if parts[0] is None:
        return like.new_empty(0, dtype=torch.float32)
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _sweep(*arguments: Any) -> list[Tensor]:
    """The fp32 loss, the rows' hits and factors, and the wanted gradients.

    The hits and the factors are empty where there are none. Only the hidden states' gradient
    still lacks the factors.
    """
    problem = Problem(*arguments)
    head, hidden, dtype = Head(problem), problem.hidden, problem.dtype
    hidden_grad, weight_grad, bias_grad = grads = _new_grads(problem)
    size = _chunk_size(len(hidden), problem.chunk_rows)
    scratch = hidden.new_empty((size, len(head.matrix)), dtype=dtype)
    done = []
    for start in range(0, len(hidden), size):
        here = slice(start, start + size)
        x = hidden[here].to(dtype)
        logits = scratch[: len(x)]
        done.append(rows := head.run(here, x, logits, hidden_grad))
        if weight_grad is not None:
            x = x if rows.factors is None else scaled_rows(x, rows.factors, dtype)
            add_product(weight_grad, logits.T, x, int(start > 0), problem.uses_fp16_scale())
        if bias_grad is not None:
            add_column_sums(bias_grad, logits, rows.factors)
    losses, hits, factors = (_joined(parts, hidden) for parts in zip(*done, strict=True))
    return [head.total(losses), hits, factors, *(grad for grad in grads if grad is not None)]


@torch.library.custom_op("fusedopt::linear_cross_entropy", mutates_args=(), schema=_SCHEMA)
def sweep(*arguments: Any) -> list[Tensor]:
    with torch.autocast(arguments[0].device.type, enabled=False), torch.no_grad():
        return _sweep(*arguments)


@sweep.register_fake
def _fake_sweep(*arguments: Any) -> list[Tensor]:
    problem = Problem(*arguments)
    rows, has_factors = problem.hidden.shape[:1], problem.one_pass and any(problem.wanted)
    shapes: list[Any] = [rows if problem.reduction == "none" else ()]
    shapes += [rows if present else (0,) for present in (problem.accuracy, has_factors)]
    vectors = [problem.hidden.new_empty(shape, dtype=torch.float32) for shape in shapes]
    return [*vectors, *(grad for grad in _new_grads(problem) if grad is not None)]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    ctx.settings = inputs[TENSORS + 1 :]
    ctx.save_for_backward(*inputs[:TENSORS], *output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def may_overwrite(saved: Tensor) -> bool:
    """Whether backward may write to a tensor that its own forward made and saved."""
    traced = torch.compiler.is_compiling() or torch_autograd.intercepted()
    return not (traced or torch_autograd.keeps_graph()) and torch_autograd.holds_its_values(saved)


def _scaled(grad: Tensor, upstream: Tensor, like: Tensor) -> Tensor:
    """The upstream gradient is mostly 1, and then the weight's gradient need not be touched."""
    if grad.dtype == like.dtype and upstream.dim() == 0 and may_overwrite(grad):
        return rescale(grad, upstream)
    return scaled_rows(grad, upstream, like.dtype)


def _backward(ctx: Any, output_grads: list[Any]) -> tuple[Any, ...]:
    upstream, saved, needs = output_grads[0], ctx.saved_tensors, ctx.needs_input_grad[:3]
    problem = Problem._make((*saved[:TENSORS], upstream, *ctx.settings))
    rest = [None] * (len(ctx.needs_input_grad) - 3)
    if upstream is None:
        return None, None, None, *rest
    if must_retrace([upstream]):
        return *problem.retraced_grads(needs), *rest
    if any(need and not has for has, need in zip(problem.wanted, needs, strict=True)):
        problem, upstream = problem._replace(wanted=needs, accuracy=False), None
        factors, *found = sweep(*problem)[2:]
    else:
        factors, *found = saved[TENSORS:]
        if problem.dtype == torch.float16:
            upstream = upstream * gradient_scale(problem.scale_and_share()[0]) / FP16_SCALE
    scales = [upstream] * 3
    if problem.one_pass:
        scales[0] = factors if upstream is None else factors * upstream
    grads = []
    for like, has, need, scale in zip(problem[:3], problem.wanted, needs, scales, strict=True):
        grad = unpadded(found.pop(0), like) if has and like is not None else None
        if grad is not None and like is not None and need and scale is not None:
            grad = _scaled(grad, scale, like)
        grads.append(grad if need else None)  # autograd casts each to its input's type
    return *grads, *rest


sweep.register_autograd(_backward, setup_context=_setup_context)
