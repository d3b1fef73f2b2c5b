"""The totals of one pass's sums, in one tensor, so that one all-reduce serves all parameters."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedopt.engine.rows import Row, scalar_dtype
from fusedopt.tracing.program import Sum


class Totals:
    """Gives each row a place for each total. Ranks agree on the order, whatever their batches."""

    def __init__(self, sums: Sequence[tuple[Row, Sum]], device: torch.device) -> None:
        by_groups: dict[tuple[Any, ...], list[tuple[Row, Sum]]] = collections.defaultdict(list)
        for row, total in sorted(sums, key=lambda pair: (pair[0].ordinal, pair[1].key)):
            by_groups[() if total.local else row.sharing[total.per].groups].append((row, total))
        self.buffers: list[Tensor] = []
        self.shared: list[tuple[Tensor, Tensor | None, tuple[Any, ...]]] = []
        for groups, members in by_groups.items():
            counts = [row.units if total.per == "unit" else 1 for row, total in members]
            buffer = torch.zeros(sum(counts), dtype=scalar_dtype(device), device=device)
            self.buffers.append(buffer)
            for (row, total), part in zip(members, buffer.split_with_sizes(counts), strict=True):
                if total.per == "unit":
                    row.per_unit[total.key] = part
                else:
                    row.scalar_state[total.key] = part[0]
            if groups:
                replicas = [row.sharing[total.per].replicas for row, total in members]
                pairs = zip(counts, replicas, strict=True)
                parts = (buffer.new_full((count,), each) for count, each in pairs)
                divisors = torch.cat(list(parts)) if max(replicas) > 1 else None
                self.shared.append((buffer, divisors, groups))

    def clear(self, _: object) -> None:
        """Kernels overwrite a total, but PyTorch's operators add to it."""
        for buffer in self.buffers:
            buffer.zero_()

    def add_over_ranks(self, _: object) -> None:
        """Replicas take part too, so that all of them get the same bits."""
        for buffer, divisors, groups in self.shared:
            if divisors is not None:
                buffer.div_(divisors)
            for group in groups:
                dist.all_reduce(buffer, group=group)
