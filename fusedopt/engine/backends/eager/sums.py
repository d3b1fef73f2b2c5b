"""Adds a program's terms to their totals with PyTorch's operators."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fusedopt.runtime.compat import torch_optim
from fusedopt.tracing.program import Sum


def _reduced(total: Sum, terms: Tensor, dims: tuple[int, ...] | None = None) -> Tensor:
    return torch.linalg.vector_norm(terms, 2, dims).square_() if total.squares else terms.sum(dims)


def add_tensors(
    targets: Sequence[Mapping[Sum, Tensor]], total: Sum, tensors: Sequence[Tensor]
) -> None:
    """Add whole tensors, each to its own totals."""
    totals = [target[total] for target in targets]
    if total.per == "unit":
        for units, tensor in zip(totals, tensors, strict=True):
            units += _reduced(
                total, tensor, tuple(range(1, tensor.dim())) if len(units) != 1 else None
            )
    elif total.squares:
        norms = torch.stack(torch_optim.foreach("norm")(tensors)).to(totals[0].dtype)
        torch_optim.foreach("add_")(totals, norms.square_().unbind())
    else:
        torch_optim.foreach("add_")(totals, [tensor.sum() for tensor in tensors])


def add_piece(
    target: Mapping[Sum, Tensor], start: int, stride: int, total: Sum, pieces: Sequence[Tensor]
) -> None:
    """Add a tensor's elements from `start` on. Its units take turns, for `stride` elements each."""
    totals, terms = target[total], pieces[0].reshape(-1)
    if totals.numel() == 1:
        totals += _reduced(total, terms)
        return
    head = min(-start % stride, len(terms))
    tail = (len(terms) - head) % stride
    parts = terms.split_with_sizes([head, len(terms) - head - tail, tail])
    matrices = [part.view(-1, min(stride, len(part))) for part in parts if len(part)]
    runs = torch.cat([_reduced(total, matrix, (1,)) for matrix in matrices])
    first, count = start // stride % len(totals), len(totals)
    if first + len(runs) <= count:
        totals[first : first + len(runs)] += runs
    else:  # dimension 0 is not the outermost, so each unit comes round again
        padding = first, -(first + len(runs)) % count
        totals += torch.nn.functional.pad(runs, padding).view(-1, count).sum(0)
