"""Runs a forward and a backward pass on copies of a model's tensors, and then restores it."""

import contextlib
import copy
import dataclasses
import random
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.overrides import TorchFunctionMode

from fusedopt.fusion.runtime import calls
from fusedopt.fusion.verification.watching import Watcher
from fusedopt.nn.core.operator import may_use_kernels

Results = dict[str, Tensor]


class _SameMasks(TorchFunctionMode):
    """Gives every dropout the kernels' mask, so that a fused and an unfused model drop alike."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_dropout if func is F.dropout else func)(*args, **(kwargs or {}))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    dropout: Any = calls.dropout if may_use_kernels(input) else F.dropout
    return dropout(input, p, training, inplace)


class _Copies:
    """One copy of each tensor, so that tied weights stay tied. The copies have no hooks."""

    def __init__(self) -> None:
        self.by_id: dict[int, Any] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.by_id:
            if type(tensor) is Tensor:  # it may be no leaf
                twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            else:
                twin = copy.deepcopy(tensor)
            vars(twin).update(vars(tensor) | vars(twin))
            self.by_id[id(tensor)] = twin
        return self.by_id[id(tensor)]


@contextlib.contextmanager
def _on_copies(model: nn.Module, copies: _Copies) -> Iterator[None]:
    """Afterwards every attribute is as it was, and so is each dict or list that one holds."""
    tables = [vars(module) for module in model.modules()]
    held = [v for table in tables for v in table.values() if isinstance(v, dict | list)]
    before: list[tuple[Any, Any]] = [(holder, copy.copy(holder)) for holder in (*tables, *held)]
    try:
        for holder, contents in before:
            entries = contents.items() if isinstance(contents, dict) else enumerate(contents)
            for key, value in entries:
                if isinstance(value, Tensor):
                    holder[key] = copies.of(value)
        yield
    finally:
        for holder, contents in before:
            if isinstance(holder, list):
                holder[:] = contents
            elif list(map(id, holder.values())) != list(map(id, contents.values())):
                holder.clear()
                holder.update(contents)


@contextlib.contextmanager
def _same_random_numbers(devices: Collection[torch.device]) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [device for device in devices if device.type != "cpu"]
    try:
        with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cpu"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _uncompiled() -> Any:
    compiles = "torch._dynamo" in sys.modules  # importing it takes seconds
    return torch.compiler.set_stance("force_eager") if compiles else contextlib.nullcontext()


def tensors_in(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(part, f"{name}[{key!r}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None), f"{name}.{field.name}")


def _upstream(output: Tensor, name: str) -> Tensor:
    """Random, since a sum would hide a norm's gradient. A loss gets 1."""
    if output.dim() == 0:
        return torch.ones_like(output)
    generator = torch.Generator().manual_seed(sum(name.encode()))
    return torch.randn(output.shape, generator=generator, device="cpu").to(output)


class Step:
    """A model with its arguments. Each run starts from the same values and random state."""

    def __init__(self, model: nn.Module, inputs: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.model, self.arguments = model, (inputs, keywords)
        self.inputs = dict([*tensors_in(inputs, "inputs"), *tensors_in(keywords, "keywords")])
        tensors = *model.parameters(), *model.buffers(), *self.inputs.values()
        self.devices = {tensor.device for tensor in tensors}

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[tuple[Callable[[], Any], Results]]:
        """Gives the forward pass as a function, and the leaves that it starts from."""
        copies = _Copies()
        with torch.inference_mode(False), torch.enable_grad(), _on_copies(self.model, copies):
            leaves = {name: copies.of(tensor) for name, tensor in self.inputs.items()}
            # A model may write to its arguments, such as a cache, but not to a leaf.
            memo = {id(t): copies.of(t).clone() for t in self.inputs.values()}
            inputs, keywords = copy.deepcopy(self.arguments, memo)
            leaves |= dict(self.model.named_parameters())
            try:
                with _same_random_numbers(self.devices), _uncompiled(), _SameMasks():
                    yield lambda: self.model(*inputs, **keywords), leaves
            finally:
                torch.clear_autocast_cache()

    def watch(self) -> Watcher:
        """Run only the forward pass, to see its operators."""
        with self._isolated() as (forward, _), Watcher(self.model) as watcher:
            forward()
        return watcher

    def run(self, only: Collection[str] | None = None, mode: Any = None) -> Results:
        """The outputs, gradients and buffers. Backward starts from the outputs named in `only`.

        `mode` makes a context for both passes, from the leaves.
        """
        with self._isolated() as (forward, leaves), contextlib.ExitStack() as contexts:
            if mode:
                contexts.enter_context(mode(leaves.values()))
            outputs = dict(tensors_in(forward(), "output"))
            results = {name: output.detach().clone() for name, output in outputs.items()}
            results |= {
                name: buffer.detach().clone() for name, buffer in self.model.named_buffers()
            }
            roots = {n: y for n, y in outputs.items() if y.requires_grad and n in (only or outputs)}
            for kind in {device.type for device in self.devices}:
                contexts.enter_context(torch.autocast(kind, enabled=False))
            if roots:
                upstream = [_upstream(output, name) for name, output in roots.items()]
                # Given tensors, backward would turn `_SameMasks` off for a checkpoint's repeat.
                torch.autograd.backward(list(map(get_gradient_edge, roots.values())), upstream)
            grads = {f"{name}.grad": leaf.grad for name, leaf in leaves.items()}
        return results | {name: grad for name, grad in grads.items() if grad is not None}
