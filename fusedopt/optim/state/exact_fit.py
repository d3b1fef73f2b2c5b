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
_Wanted = tuple[list[tuple[str, torch.dtype]], bool]  # each tensor's key and dtype; whether `step`


@functools.cache
def _wanted(rule: Rule, settings: tuple[tuple[str, Any], ...], dtype: torch.dtype) -> _Wanted:
    param = torch.empty(0, dtype=dtype, device="cpu")
    layout = layouts.storage_for(rule, dict(settings), param)
    columns = [(column.key, layouts.dtype_of(column, param)) for column in layout.columns]
    return columns, layout.counts_steps


def _is_step_count(value: Any) -> bool:
    if type(value) is not Tensor or value.dtype is not torch.float32:
        return False
    return value.is_cpu and not value.ndim and not value.requires_grad


class ExactFit:
    """For one group on a CPU. Whatever it does not recognize is fitted and checked in full."""

    def __init__(self, rule: Rule, group: Group) -> None:
        self.rule, self.settings = rule, layouts.format_settings(rule, group)
        self.coded = group.get("state_dtype") is torch.int8  # then the formats vary with the size
        self.wanted: dict[torch.dtype, _Wanted] = {}

    def holds(self, saved: Mapping[str, Any], param: Tensor) -> bool:
        """Whether this state has just the keys that a step needs, each laid out like the weight."""
        if self.coded or type(param) not in PLAIN or not param.is_cpu:
            return False
        if (wanted := self.wanted.get(param.dtype)) is None:
            if not layouts.has_formats(param):
                return False
            wanted = self.wanted[param.dtype] = _wanted(self.rule, self.settings, param.dtype)
        columns, counts_steps = wanted
        if len(saved) != len(columns) + counts_steps or param.layout is not _STRIDED:
            return False
        strides = param.stride()
        for key, dtype in columns:
            tensor: Any = saved.get(key)
            if not (
                type(tensor) is Tensor
                and tensor.dtype is dtype
                and tensor.is_cpu
                and tensor.layout is _STRIDED
                and tensor.stride() == strides
                and tensor.shape == param.shape
            ):
                return False
        return not counts_steps or _is_step_count(saved.get(STEP))
