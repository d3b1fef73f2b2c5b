"""Notices weights that have only moved, as after `param.data = param.data * mask`.

Some training code does that on every step, and a new plan takes a hundred times as long as this.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, strided

from fusedopt.engine.change_detection import PLAIN
from fusedopt.engine.rows import fits_storage, span_bytes


def _layout(weight: Any) -> tuple[Any, ...] | None:
    if type(weight) not in PLAIN or weight.layout is not strided:
        return None
    lazy = weight.is_neg(), weight.is_conj()
    return weight.device, weight.dtype, weight.shape, weight.stride(), lazy


class Moves:
    """Remembers where and how the weights lie, and holds none of them."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.layouts = list(map(_layout, weights))
        plain = weights if all(self.layouts) else ()
        self.spans, self.addresses = list(map(span_bytes, plain)), list(map(Tensor.data_ptr, plain))

    def new_addresses(self, weights: Sequence[Tensor]) -> list[int] | None:
        """All addresses, if some have changed and the weights are as they were in all else."""
        if not self.spans or list(map(_layout, weights)) != self.layouts:
            return None
        addresses = list(map(Tensor.data_ptr, weights))
        if addresses == self.addresses:
            return None
        if not all(map(fits_storage, weights, self.spans)):
            return None
        in_order = sorted(zip(addresses, self.spans, strict=True))
        if any(start + span > later for (start, span), (later, _) in itertools.pairwise(in_order)):
            return None  # weights that share memory must take turns
        self.addresses = addresses
        return addresses
