"""A linear layer and its loss with all rows at once, for when their logits are small.

Forward turns the logits into their gradients in place, and keeps those. Backward multiplies out the
weight's gradient, with the upstream gradient in the product's small operand. So that gradient is
written once, in the weight's type.

With very few rows, the weight's gradient is nearly all the memory. The logits then lie in its last
rows, and only the classes of those rows have to be copied out of the way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.nn.core.autograd import must_retrace
from fusedopt.nn.cross_entropy.problem import (
    PADDING,
    TENSORS,
    Head,
    Problem,
    add_column_sums,
    add_product,
    scaled_rows,
    unpadded,
)
from fusedopt.nn.cross_entropy.sweep import may_overwrite

# From a quarter of a row for each feature, torch's fp32 logits outweigh the weight's gradient.
# A little beyond that, sharing the memory is no longer worth the copy.
FEATURES_FOR_EACH_ROW = 3


def _shares_memory(problem: Problem) -> bool:
    """Whether the logits lie within the weight's gradient."""
    rows, features = problem.hidden.shape
    return FEATURES_FOR_EACH_ROW * rows <= features and not problem.copies_weight()


def _weight_grad_dtype(problem: Problem) -> torch.dtype:
    return problem.dtype if problem.weight.dtype == problem.dtype else torch.float32


def _clear_classes(problem: Problem) -> int:
    """How many first rows of the weight's gradient hold no logits, in whole tiles of a product."""
    (rows, features), classes = problem.hidden.shape, problem.padded_classes()
    return classes * (features - rows) // features // PADDING * PADDING


def peak_bytes(problem: Problem) -> int:
    """A bound on the memory that forward and backward allocate."""
    (rows, features), classes = problem.hidden.shape, problem.padded_classes()
    held = classes - _clear_classes(problem) if _shares_memory(problem) else classes
    logits = rows * held * problem.dtype.itemsize
    if problem.target.is_floating_point():
        logits += rows * classes * 4
    weight_grad = classes * features * _weight_grad_dtype(problem).itemsize
    # The hidden states' gradient in fp32 and in their own type, their scaled copy, a few vectors.
    each_feature = 4 + problem.hidden.element_size() + problem.dtype.itemsize
    return logits + weight_grad + rows * features * each_feature + 32 * rows + 8 * classes


def _logits_in(memory: Tensor, problem: Problem) -> Tensor:
    rows, classes = len(problem.hidden), problem.padded_classes()
    return memory.view(-1)[-rows * classes :].view(rows, classes)


def _weight_grad(problem: Problem, memory: Tensor, hidden: Tensor) -> Tensor:
    logits = _logits_in(memory, problem)
    shape, dtype = (logits.shape[1], hidden.shape[1]), _weight_grad_dtype(problem)
    if not _shares_memory(problem):
        add_product(grad := memory.new_empty(shape, dtype=dtype), logits.T, hidden, 0)
        return grad
    grad, clear = (
        memory if may_overwrite(memory) else torch.empty_like(memory),
        _clear_classes(problem),
    )
    add_product(grad[:clear], logits[:, :clear].T, hidden, 0)
    add_product(grad[clear:], logits[:, clear:].clone().T, hidden, 0)
    return grad


class _WholeLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        problem = Problem(*arguments)
        hidden, dtype = problem.hidden, problem.dtype
        with torch.autocast(hidden.device.type, enabled=False):
            head, hidden_grad = Head(problem), None
            if problem.wanted[0]:
                hidden_grad = hidden.new_empty(hidden.shape, dtype=problem.hidden_grad_dtype())
            shape = (
                head.matrix.shape if _shares_memory(problem) else (len(hidden), len(head.matrix))
            )
            memory = hidden.new_empty(shape, dtype=dtype)
            rows = head.run(slice(None), hidden.to(dtype), _logits_in(memory, problem), hidden_grad)
        ctx.settings = problem[TENSORS + 1 :]
        ctx.save_for_backward(*problem[:TENSORS], memory, hidden_grad, rows.factors)
        if rows.hits is not None:
            ctx.mark_non_differentiable(rows.hits)
        ctx.set_materialize_grads(False)
        return head.total(rows.losses), rows.hits

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Any, ...]:
        (*inputs, memory, hidden_grad, factors), needs = ctx.saved_tensors, ctx.needs_input_grad[:3]
        problem = Problem._make((*inputs, upstream, *ctx.settings))
        grads: list[Any] = [None] * len(problem)
        if upstream is None:
            return tuple(grads)
        if must_retrace([upstream]):
            return *problem.retraced_grads(needs), *grads[3:]
        hidden, dtype, memory = problem.hidden, problem.dtype, memory.contiguous()
        factors = upstream.expand(len(hidden)) if factors is None else factors * upstream
        with torch.autocast(hidden.device.type, enabled=False):
            if needs[0]:
                grads[0] = scaled_rows(hidden_grad, factors, hidden.dtype)
            if needs[2] and problem.bias is not None:  # first, while the logits' gradients last
                sums = hidden.new_zeros(problem.padded_classes(), dtype=torch.float32)
                add_column_sums(sums, _logits_in(memory, problem), factors)
                grads[2] = unpadded(sums, problem.bias)
            if needs[1]:
                grad = _weight_grad(problem, memory, scaled_rows(hidden.to(dtype), factors, dtype))
                grads[1] = unpadded(grad, problem.weight)
        return tuple(grads)


def whole_loss(problem: Problem, needs: Sequence[bool]) -> Any:
    """The fp32 loss, and the rows' hits or None. Not for fp16, whose range is too narrow."""
    return _WholeLoss.apply(*problem._replace(wanted=needs))
