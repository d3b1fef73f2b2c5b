"""`step_in_backward`: update parameters in buckets as their gradients arrive, and free those."""

import collections
import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fusedopt.integrations import parallelism
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.features import swapping
from fusedopt.optim.step.batching import is_averaged
from fusedopt.optim.step.stepper import Stepper
from fusedopt.runtime.compat import torch_optim
from fusedopt.tracing.program import off_host

_SPARE_PLANS = 256  # beyond one for each parameter, for gradients that arrive in changing orders
_instances: "weakref.WeakSet[StepInBackward]" = weakref.WeakSet()


@dataclass
class _Bucket:
    params: dict[Tensor, None] = field(default_factory=dict)
    nbytes: int = 0


def _refusal(reason: str) -> RuntimeError:
    return RuntimeError(f"step_in_backward cannot be used with {reason}")


def _refuse_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Only the empty step by which torch's distributed checkpoints make state may pass."""
    groups = optimizer.param_groups
    still = all(not off_host(group["lr"]) and group["lr"] == 0 for group in groups)
    has_gradients = any(param.grad is not None for group in groups for param in group["params"])
    if optimizer.state or not (still and has_gradients):
        raise _refusal(
            "a loop that calls `optimizer.step()`: each backward pass has already updated the "
            "weights, before the loop could accumulate or clip its gradients. Take that call out, "
            "and accumulate inside `accumulating()`."
        )


def _conflict(params: set[Tensor]) -> str | None:
    """Why DDP or a GradScaler rules this out. Neither announces itself, so it searches."""
    for thing in parallelism.instances((DistributedDataParallel, torch.amp.GradScaler)):
        if isinstance(thing, DistributedDataParallel):
            if not params.isdisjoint(thing.parameters()):
                return "DistributedDataParallel: weights would move before gradients are averaged"
        elif torch_optim.scaler_in_use(thing):
            return "a GradScaler: weights would move by scaled gradients before any overflow shows"
    return None


class StepInBackward:
    """The hooks of ``step_in_backward()``. Leaving a ``with`` block on it removes them."""

    def __init__(
        self, optimizer: OptimizerCore, bucket_bytes: int, after_pass: Callable[[], None]
    ) -> None:
        if bucket_bytes < 0:
            raise ValueError(f"Invalid bucket_bytes value: {bucket_bytes}")
        self._optimizer, self._bucket_bytes, self._after_pass = optimizer, bucket_bytes, after_pass
        self._find_places()
        self._check(search=True)
        if any(other._active and other._places.keys() & self._places for other in _instances):
            raise _refusal(
                "weights that another optimizer updates in backward: it would take their "
                "gradients. Call `remove()` on what its step_in_backward returned."
            )
        self._steppers = functools.lru_cache(len(self._places) + _SPARE_PLANS)(Stepper)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._paused, self._searched = False, False
        self._reset()
        self._hooks: list[Any] = [optimizer.register_step_pre_hook(_refuse_step)]
        self._hook(self._places)
        _instances.add(self)

    def _hook(self, params: Iterable[Tensor]) -> None:
        """Hook these parameters. torch refuses a frozen one, so it is unfrozen for a moment."""
        for param in dict.fromkeys(params):
            if param.is_floating_point() or param.is_complex():
                trained = param.requires_grad
                hook = param.requires_grad_().register_post_accumulate_grad_hook(self._arrived)
                self._hooks.append(hook)
                param.requires_grad_(trained)

    def remove(self) -> None:
        """Go back to updating in ``optimizer.step()``."""
        for hook in self._hooks:
            hook.remove()
        self._hooks.clear()

    def __enter__(self) -> "StepInBackward":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @property
    def _active(self) -> bool:
        return bool(self._hooks)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        """Let gradients add up in ``.grad``. The next backward pass outside steps on the sum."""
        previous, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = previous

    def _find_places(self) -> None:
        groups = self._optimizer.param_groups
        members = [(index, p) for index, group in enumerate(groups) for p in group["params"]]
        self._places = {param: (place, index) for place, (index, param) in enumerate(members)}

    def _check(self, search: bool) -> None:
        if self._optimizer._clipping.on:
            raise _refusal("max_grad_norm: the norm needs every gradient before the first update")
        if self._optimizer.defaults.get("differentiable"):
            raise _refusal("differentiable=True: the update would be part of the backward pass")
        if search and any(map(parallelism.is_hidden_shard, self._places)):
            raise _refusal("FSDP1 or DeepSpeed: a weight would move before its gradient is reduced")
        if search and _conflict(set(self._places)):
            gc.collect()  # it may be garbage
            if reason := _conflict(set(self._places)):
                raise _refusal(reason)

    def _reset(self) -> None:
        # By device and stream: a hook may use only gradients that its own stream has made.
        self._buckets: dict[object, _Bucket] = collections.defaultdict(_Bucket)
        self._updated: set[Tensor] = set()
        self._pass: Any = None

    def _begin(self) -> None:
        self._reset()
        self._find_places()
        swapping.refuse_step(self._optimizer)
        self._check(search=not self._searched)
        self._searched = True
        self._pass = torch_optim.after_backward(self._end)

    def _arrived(self, param: Tensor) -> None:
        if self._paused:
            return
        with self._lock:
            if self._pass is None or not self._pass():  # the last pass ended, maybe in an error
                self._begin()
            if param in self._updated:
                self._reset()
                raise _refusal(
                    "a weight that is shared across reentrant checkpoints: its gradient arrives "
                    "in parts. Pass use_reentrant=False to the checkpoint."
                )
            if param in self._places and param.grad is not None:
                queue = param.device, torch_optim.current_stream(param.device)
                bucket = self._buckets[queue]
                bucket.params[param] = None
                bucket.nbytes += param.grad.numel() * param.grad.itemsize
                if bucket.nbytes >= self._bucket_bytes:
                    self._flush(self._buckets.pop(queue).params)

    def _end(self) -> None:
        """Update what is left, and idle weights' averages. Autograd has joined its streams."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        with self._lock:
            left = {param for param in self._places if param.grad is not None}
            for group in (group for group in groups if group.get("ema_decay") is not None):
                missed = (param for param in group["params"] if param not in self._updated)
                left.update(param for param in missed if is_averaged(optimizer, group, param))
            self._flush(left)
            self._reset()
        self._after_pass()

    @torch.no_grad()
    def _flush(self, ready: Iterable[Tensor]) -> None:
        params = sorted(ready, key=self._places.__getitem__)
        if not params:
            return
        groups: dict[int, dict[str, Any]] = {}
        for param in params:
            index = self._places[param][1]
            if index not in groups:
                groups[index] = {**self._optimizer.param_groups[index], "params": []}
            groups[index]["params"].append(param)
        stepper = self._steppers(tuple(self._places[param][0] for param in params))
        try:
            stepper.step(self._optimizer, list(groups.values()))
        except Exception as error:
            self._optimizer._name_parameter(error)
            raise
        self._updated.update(params)
        for param in params:
            param.grad = None
