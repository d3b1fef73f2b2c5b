"""Recognizes saved state that needs no conversion, in a tenth of the time that fitting it takes."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusedopt.engine.change_detection import PLAIN
from fusedopt.optim.options import Group
from fusedopt.optim.rule import Rule
from fusedopt.optim.state import layouts
from fusedopt.optim.state.validation import STEP

_STRIDED = torch.strided
_Wanted = list[tuple[str, torch.dtype]]  # each tensor's key and dtype


@functools.cache
def _wanted(
    rule: Rule, settings: tuple[tuple[str, Any], ...], dtype: torch.dtype
) -> _Wanted | None:
    """The state of a plain weight of this dtype, or None if that state is not ours to make."""
    if not layouts.is_trainable(dtype):
        return None
    param = torch.empty(0, dtype=dtype, device="cpu")
    layout = layouts.storage_for(rule, dict(settings), param)
    return [(column.key, layouts.dtype_of(column, param)) for column in layout.columns]


def _is_step_count(value: Any) -> bool:
    if type(value) is not Tensor or value.dtype is not torch.float32:
        return False
    return value.is_cpu and not value.ndim and not value.requires_grad


class ExactFit:
    """For one group on a CPU. Whatever it does not recognize is fitted and checked in full."""

    def __init__(self, rule: Rule, group: Group) -> None:
        self.rule, self.settings = rule, layouts.format_settings(rule, group)
        self.coded = group.get("state_dtype") is torch.int8  # then the formats vary with the size
        self.wanted: dict[torch.dtype, _Wanted | None] = {}

    def holds(self, saved: Mapping[str, Any], param: Tensor) -> bool:
        """Whether this state has just the tensors that a step needs, each laid out like the weight.

        A rule such as SGD's needs no step count, but has one to round stochastically.
        """
        if self.coded or type(param) not in PLAIN or not param.is_cpu:
            return False
        if (columns := self.wanted.get(param.dtype)) is None:
            columns = self.wanted[param.dtype] = _wanted(self.rule, self.settings, param.dtype)
        has_step = STEP in saved
        if columns is None or len(saved) != len(columns) + has_step or param.layout is not _STRIDED:
            return False
        shape, strides = param.shape, param.stride()
        for key, dtype in columns:
            tensor: Any = saved.get(key)
            if not (
                type(tensor) is Tensor
                and tensor.dtype is dtype
                and tensor.is_cpu
                and tensor.layout is _STRIDED
                and tensor.stride() == strides
                and tensor.shape == shape
            ):
                return False
        return _is_step_count(saved[STEP]) if has_step else not self.rule.counts_steps
