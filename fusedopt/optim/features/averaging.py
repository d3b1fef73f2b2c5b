"""Puts the averages of `ema_decay` into a model for a while."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fusedopt.integrations import parallelism
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.features import buffers, swapping
from fusedopt.optim.state import sharding
from fusedopt.optim.state.layouts import EMA, UNSTARTED
from fusedopt.optim.state.validation import STEP


def _refuse_copies(params: Sequence[Tensor], model: nn.Module | None) -> None:
    """Raise if the optimizer steps copies of the weights, which no forward pass reads."""
    if model is not None:
        copies = set(params).isdisjoint(model.parameters())
    else:
        plain_tensors = not any(isinstance(param, nn.Parameter) for param in params)
        copies = plain_tensors and parallelism.may_step_copies()
    if params and copies:
        raise RuntimeError(
            "the optimizer averages copies of the weights and not the model's own parameters, so "
            "ema_weights() would not reach the model"
        )


def refuse_another_model(optimizer: OptimizerCore, model: nn.Module) -> None:
    """Raise for a model that the averages do not reach, such as a copy of the trained one."""
    trained = {param for param in model.parameters() if param.requires_grad}
    held = (param for group in optimizer.param_groups for param in group["params"])
    if trained and trained.isdisjoint(held):
        raise ValueError(
            "this optimizer updates none of that model's parameters, so it has no averages of "
            "them. To fill a copy, write `copy.load_state_dict(optimizer.ema_state_dict(model))`."
        )


@contextlib.contextmanager
def swapped_in(optimizer: OptimizerCore) -> Iterator[None]:
    """The model has the averaged weights and buffers inside the block, and its own after it."""
    first = buffers.averaging_group(optimizer.param_groups)
    if first is None:
        raise RuntimeError("this optimizer keeps no average. Give it `ema_decay`.")
    if optimizer._under_zero:
        raise RuntimeError(
            "under ZeroRedundancyOptimizer each rank averages only its own part of the model. Use "
            "FSDP2, or torch.optim.swa_utils.AveragedModel."
        )
    groups = [group for group in optimizer.param_groups if group.get("ema_decay") is not None]
    states = {p: optimizer.state.get(p, {}) for group in groups for p in group["params"]}
    averaged = [param for param, entries in states.items() if EMA in entries]
    trained = [param for param in states if param.requires_grad]  # frozen ones need no copy
    model = optimizer._buffer_average.model if optimizer._buffer_average else None
    with contextlib.ExitStack() as stack:
        stack.enter_context(swapping.borrowed(averaged + trained, model, "optimizer.ema_weights()"))
        _refuse_copies(trained, model)
        with torch.no_grad():
            for param in averaged:
                if states[param].get(STEP) != 0:  # else the weights are the average
                    weight, average = map(sharding.local, (param, states[param][EMA]))
                    weight.copy_(average.where(average != UNSTARTED, weight))
        if optimizer._buffer_average:
            stack.enter_context(buffers.restored([optimizer._buffer_average.model]))
            optimizer._buffer_average.swap_in(first)
        else:
            norms = optimizer._norms_nearby.find(states)
            stack.enter_context(buffers.restored(norms))
            stack.enter_context(buffers.live_statistics_refused(norms))
        yield
