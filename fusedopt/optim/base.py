"""What every fused optimizer has in common, ahead of its torch.optim class."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedopt.optim import checkpoint, options, state, storage, weights
from fusedopt.optim.checkpoint import StateDict
from fusedopt.optim.clipping import Clipping
from fusedopt.optim.explain import Explanation, explain
from fusedopt.optim.in_backward import StepInBackward
from fusedopt.optim.routing import Group
from fusedopt.optim.rule import Rule
from fusedopt.optim.stepper import Stepper
from fusedopt.runtime import private


class FusedOptimizer(torch.optim.Optimizer):
    """Takes fusedopt's options, and hands every other argument to the torch class behind it."""

    fused_rule: ClassVar[Rule]
    takes_sparse_gradients: ClassVar[bool] = False
    makes_state_early: ClassVar[bool] = False  # in the constructor, as torch's Adagrad does

    def __init__(
        self,
        params: ParamsT,
        *args: Any,
        max_grad_norm: float | None = None,
        process_group: Any = None,
        **kwargs: Any,
    ) -> None:
        ours = {
            n: kwargs.pop(n) for n in options.DEFAULTS.keys() - self.torch_options() if n in kwargs
        }
        options.check(ours)
        ours = options.changed(ours)
        self.clipping = Clipping(process_group_name=process_group and process_group.group_name)
        self.max_grad_norm = max_grad_norm
        self._forget_plans()
        super().__init__(params, *args, **kwargs)
        self.defaults.update(ours)
        for group in self.param_groups:
            self._admit(group)
        if ours.get("fused"):
            self._step_supports_amp_scaling = True
        if self.makes_state_early and not self.defaults["differentiable"]:
            for group in self.param_groups:
                for param in group["params"]:
                    self.state[param] = self.initial_state(group, param)

    def _forget_plans(self) -> None:
        self._stepper = Stepper()
        self._in_backward: StepInBackward | None = None

    @classmethod
    @functools.cache
    def torch_class(cls) -> Any:
        """The namesake in torch.optim, or None for a custom rule."""
        bases = (base for base in cls.__mro__ if base.__module__.startswith("torch.optim."))
        return next((base for base in bases if base is not torch.optim.Optimizer), None)

    @classmethod
    @functools.cache
    def torch_options(cls) -> frozenset[str]:
        """The options that the namesake has too."""
        bases = cls.torch_class().__mro__[:-2] if cls.torch_class() else ()
        return frozenset(name for base in bases for name in inspect.signature(base).parameters)

    def _admit(self, group: dict[str, Any]) -> None:
        """Give a group the defaults of our options, and check them."""
        for name in ("max_grad_norm", "process_group"):
            if group.get(name) is not None:
                raise ValueError(
                    f"{name} is for all groups together, so only the optimizer's constructor takes "
                    "it. Under ZeroRedundancyOptimizer, pass `optimizer_class=functools.partial("
                    "fusedopt.AdamW, max_grad_norm=..., process_group=...)`."
                )
        merged = options.changed(self.defaults) | group
        options.check(merged)
        used = set(options.changed(merged)) - self.torch_options()
        if self.defaults.get("differentiable") and (used or self.clipping.on):
            name = min(used, default="max_grad_norm")
            raise RuntimeError(f"`{name}` does not support `differentiable`")
        group.update(merged)
        options.stamp(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            self._admit(param_group)
        super().add_param_group(param_group)

    @torch.no_grad()
    def initial_state(self, group: Group, param: Tensor) -> dict[str, Any]:
        """A parameter's state before its first step."""
        rule, settings = self.fused_rule, {**self.defaults, **group}
        if not storage.has_formats(param):
            return self.state.get(param, {})  # as torch made it
        layout = storage.storage_for(rule, group, param)
        return state.completed(rule, layout, settings, {}, param, state.step_device(group, param))

    @private.hooked_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. It never waits for the GPU."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @private.never_compiled
    def _update(self) -> None:
        differentiable = bool(self.defaults.get("differentiable"))
        with torch.set_grad_enabled(differentiable):
            if differentiable:
                self.step_with_torch(self.param_groups)
            else:
                self._stepper.step(self, self.param_groups)

    def step_with_torch(self, groups: Sequence[Group]) -> None:
        """Run the namesake's own step on these groups and our state, without firing hooks."""
        twin = object.__new__(self.torch_class())
        vars(twin).update(vars(self), param_groups=groups)
        inspect.unwrap(type(twin).step)(twin)

    @property
    def max_grad_norm(self) -> float | None:
        """The limit on the 2-norm of all gradients together. It may be changed between steps."""
        return self.clipping.group["max_grad_norm"]

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        options.check({"max_grad_norm": limit})
        if limit is not None and getattr(self, "defaults", {}).get("differentiable"):
            raise RuntimeError("`max_grad_norm` does not support `differentiable`")
        self.clipping.group["max_grad_norm"] = limit

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on the device. None without a limit."""
        return self.clipping.grad_norm.clone() if self.clipping.on else None

    @property
    def skipped_steps(self) -> Tensor | None:
        """How many steps a non-finite norm has skipped, on the device. None without a limit."""
        return self.clipping.skipped_steps.clone() if self.clipping.on else None

    def explain(self) -> Explanation:
        """For each set of parameters: the back end, the reason and the bytes that a step moves."""
        return explain(self)

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Swap the averages of `ema_decay` into the model, and the weights back afterwards."""
        groups = [group for group in self.param_groups if group.get("ema_decay") is not None]
        if not groups:
            raise RuntimeError("this optimizer keeps no average. Give it `ema_decay`.")
        states = {p: self.state.get(p, {}) for group in groups for p in group["params"]}
        averaged = [param for param, entries in states.items() if storage.EMA in entries]
        trained = [param for param in states if param.requires_grad]  # frozen ones need no copy
        with weights.borrowed(averaged + trained, "optimizer.ema_weights()"):
            with torch.no_grad():
                for param in averaged:
                    if states[param].get(state.STEP) != 0:  # else the weights are the average
                        param.copy_(states[param][storage.EMA])
            yield

    @torch.no_grad()
    def master_weight(self, param: Tensor) -> Tensor:
        """A copy of a parameter in at least fp32, with the bits that `master_weights` keeps."""
        groups = (g for g in self.param_groups if any(param is p for p in g["params"]))
        if (group := next(groups, None)) is None:
            raise ValueError("this tensor is not one of the optimizer's parameters")
        entries, weight = self.state.get(param, {}), param.detach()
        if storage.has_formats(param):
            format = storage.storage_for(self.fused_rule, group, param).weight
            if all(column.key in entries for column in format.columns[1:]):
                weight = storage.decoded(format, entries, param)
        return weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)

    def step_in_backward(self, bucket_bytes: int = 2**25) -> StepInBackward:
        """From now on, update parameters during `backward()` and free their gradients."""
        if self._in_backward and self._in_backward.active:
            raise RuntimeError("this optimizer already steps in backward")
        self._in_backward = StepInBackward(self, bucket_bytes)
        return self._in_backward

    def state_dict(self) -> StateDict:
        with self.register_state_dict_post_hook(checkpoint.handed_over, prepend=True):  # type: ignore[arg-type]
            return super().state_dict()

    def export_state_dict(self) -> StateDict:
        """A checkpoint for the namesake in torch.optim, whatever the storage options."""
        return checkpoint.exported(self)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint of any storage mode or of torch.optim. On an error nothing changes."""
        states: dict[Tensor, Any] = {}

        def take_state(_: object, saved: StateDict) -> StateDict:
            rest, fitted = checkpoint.fitted(self, saved)
            states.update(fitted)
            return rest

        def put_state(_: object) -> None:
            self.state.update(states)

        # Inside the user's hooks, so that those see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        kept = "clipping", "_step_supports_amp_scaling"
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "clipping" in state:  # a copy, and not load_state_dict
            self._forget_plans()
