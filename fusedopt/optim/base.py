"""What every fused optimizer has in common, ahead of its torch.optim class."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fusedopt.integrations import parallelism, wrappers
from fusedopt.optim import naming, options
from fusedopt.optim.features import averaging, buffers
from fusedopt.optim.features.clipping import Clipping
from fusedopt.optim.features.explain import Explanation, explain
from fusedopt.optim.features.in_backward import StepInBackward
from fusedopt.optim.rule import Rule
from fusedopt.optim.state import checkpoint, layouts, sharding, validation
from fusedopt.optim.state.checkpoint import StateDict
from fusedopt.optim.step.routing import Group
from fusedopt.optim.step.stepper import Stepper
from fusedopt.runtime import cuda_driver
from fusedopt.runtime.compat import torch_optim

Params = ParamsT | nn.Module
# Beside a rule's own options and ours, a step reads these of torch's. `foreach` changes no result.
_ALWAYS_READ = ("params", "weight_decay", "maximize", "differentiable", "foreach")


class FusedOptimizer(torch.optim.Optimizer):
    """Takes fusedopt's options, and hands every other argument to the torch class behind it."""

    fused_rule: ClassVar[Rule]
    takes_sparse_gradients: ClassVar[bool] = False
    makes_state_early: ClassVar[bool] = False  # in the constructor, as torch's Adagrad does
    buffer_average: buffers.BufferAverage | None  # None unless the model was given
    under_zero: bool  # whether a ZeRO wrapper made it, for one rank's parameters

    def __init__(
        self,
        params: Params,
        *args: Any,
        model: nn.Module | None = None,
        max_grad_norm: float | None = None,
        process_group: Any = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(model, nn.Module | None):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            model = params if model is None else model
            # Unnamed, so that checkpoints are the same as those of `model.parameters()`.
            params = sharding.resharded(list(params.parameters()))
        ours = {
            n: kwargs.pop(n) for n in options.DEFAULTS.keys() - self.torch_options() if n in kwargs
        }
        options.check(ours)
        self._choices = checkpoint.Choices(frozenset(ours.keys() & options.STORAGE))
        ours = options.changed(ours)
        self.refuse_unread(kwargs)
        self.clipping = Clipping(process_group_name=process_group and process_group.group_name)
        self.max_grad_norm = max_grad_norm
        self.buffer_average = None if model is None else buffers.BufferAverage(model)
        self._forget_plans()
        super().__init__(params, *args, **kwargs)
        self.defaults.update(ours)
        for group in self.param_groups:
            self._admit(group)
        held = [param for group in self.param_groups for param in group["params"]]
        self.under_zero = bool(
            parallelism.calling_zero(held) or parallelism.called_on_a_partition()
        )
        self._fit_buffer_average()
        if ours.get("fused"):
            self._step_supports_amp_scaling = True
        if self.makes_state_early and not self.defaults["differentiable"]:
            for group in self.param_groups:
                for param in group["params"]:
                    self.state[param] = self.initial_state(group, param)

    def _forget_plans(self) -> None:
        self._stepper = Stepper()
        self._in_backward: StepInBackward | None = None
        self._transient = checkpoint.Transient()
        self.norms_nearby = buffers.NormsNearby()
        wrappers.forward_attributes(FusedOptimizer)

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
        return frozenset(options.torch_defaults(cls.torch_class()))

    def refuse_unread(self, group: Group) -> None:
        """Raise if a group uses an option of the namesake that the fused step would ignore."""
        if not group.get("differentiable"):  # that runs torch's own code
            rule = self.fused_rule
            of_moments = (
                name for m in rule.moments.values() for name in (m.initial, m.when) if name
            )
            read = {*_ALWAYS_READ, *options.DEFAULTS, *rule.options, *of_moments}
            options.refuse_unread(group, self.torch_class(), read)

    def _admit(self, group: dict[str, Any]) -> None:
        """Give a group the defaults of our options, and check them."""
        for name in ("max_grad_norm", "process_group"):
            if group.get(name) is not None:
                raise ValueError(
                    f"{name} is for all groups together, so only the optimizer's constructor takes "
                    "it. Under ZeroRedundancyOptimizer, pass `optimizer_class=functools.partial("
                    "fusedopt.AdamW, max_grad_norm=...)`."
                )
        merged = options.changed(self.defaults) | group
        options.check(merged)
        self.refuse_unread(merged)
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
        if self.buffer_average:
            self.buffer_average.search_again()
        if self._in_backward and self._in_backward.active:
            self._in_backward.hook(param_group["params"])

    @torch.no_grad()
    def initial_state(self, group: Group, param: Tensor) -> dict[str, Any]:
        """A parameter's state before its first step."""
        rule, settings = self.fused_rule, {**self.defaults, **group}
        if not layouts.has_formats(param):
            return self.state.get(param, {})  # as torch made it
        layout = layouts.storage_for(rule, group, param)
        return validation.completed(
            rule, layout, settings, {}, param, validation.step_device(group, param)
        )

    @torch_optim.hooked_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. It never waits for the GPU."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update()
        return loss

    @torch_optim.never_compiled
    def _update(self) -> None:
        if self._stepper.plan is None:
            wrappers.forward_attributes(FusedOptimizer, late=True)
        differentiable = bool(self.defaults.get("differentiable"))
        with torch.set_grad_enabled(differentiable):
            try:
                if differentiable:
                    return self.step_with_torch(self.param_groups)
                self._stepper.step(self, self.param_groups)
            except Exception as error:
                self._name_parameter(error)
                raise
            if not (plan := self._stepper.plan) or plan.in_graph:  # spares a steady step the call
                self._note_capture()
            if self.buffer_average:
                self._average_buffers()

    @torch_optim.never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, and safe while another thread steps."""
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                # Left to itself, torch frees a gradient without the GIL and only then unlinks it.
                _unlinked, param.grad = param.grad, None

    def _name_parameter(self, error: Exception) -> None:
        model = self.buffer_average.model if self.buffer_average else None
        naming.name_parameter(error, self.param_groups, model)

    def _fit_buffer_average(self) -> None:
        if self.buffer_average and (group := buffers.averaging_group(self.param_groups)):
            self.buffer_average.fit(group)

    def _note_capture(self) -> None:
        self._transient.captured |= torch.cuda.is_initialized() and cuda_driver.capturing()

    def _average_buffers(self) -> None:
        if self.buffer_average and (group := buffers.averaging_group(self.param_groups)):
            # Only the device knows whether the step was skipped.
            stepped = [self.clipping.grad_norm < torch.inf] if self.clipping.on else []
            if isinstance(found_inf := getattr(self, "found_inf", None), Tensor):
                stepped.append(sharding.shard(found_inf).reshape(()) == 0)
            self.buffer_average.update(group, stepped)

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

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        """Swap the averages of `ema_decay` into the model, and its own values back afterwards.

        An optimizer that was given the model averages its buffers too, and swaps those.
        """
        return averaging.swapped_in(self)

    def ema_state_dict(self, model: nn.Module | None = None) -> StateDict:
        """A copy of the model's `state_dict()` with the averages in it.

        Args:
            model: The module to take it from. By default, the one that the optimizer was given.
        """
        if model is None:
            if self.buffer_average is None:
                raise ValueError("this optimizer was given no model, so ema_state_dict needs one")
            model = self.buffer_average.model
        with self.ema_weights():
            return copy.deepcopy(model.state_dict())

    @torch.no_grad()
    def master_weight(self, param: Tensor) -> Tensor:
        """A copy of a parameter in at least fp32, with the bits that `master_weights` keeps."""
        groups = (g for g in self.param_groups if any(param is p for p in g["params"]))
        if (group := next(groups, None)) is None:
            raise ValueError("this tensor is not one of the optimizer's parameters")
        entries, weight = validation.unpaired(self.state.get(param, {}), param), param.detach()
        if layouts.has_formats(param):
            format = layouts.storage_for(self.fused_rule, group, param).weight
            if all(column.key in entries for column in format.columns[1:]):
                weight = layouts.decoded(format, entries, param)
        return weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)

    def step_in_backward(self, bucket_bytes: int = 2**25) -> StepInBackward:
        """From now on, update parameters during `backward()` and free their gradients."""
        if self._in_backward and self._in_backward.active:
            raise RuntimeError("this optimizer already steps in backward")
        self._in_backward = StepInBackward(self, bucket_bytes)
        return self._in_backward

    def state_dict(self) -> StateDict:
        # Accelerate, which may be imported after the constructor ran, calls this as it wraps.
        wrappers.forward_attributes(FusedOptimizer, late=True)
        hook = functools.partial(checkpoint.handed_over, loans=self._transient.loans)
        with self._transient.lock, self.register_state_dict_post_hook(hook, prepend=True):  # type: ignore[arg-type]
            self._fit_buffer_average()
            return super().state_dict()

    def export_state_dict(self) -> StateDict:
        """A checkpoint for the namesake in torch.optim, whatever the storage options."""
        return checkpoint.exported(self)

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint of any storage mode or of torch.optim. On an error nothing changes."""
        loading = checkpoint.Loading(self._choices, self._transient)
        # Inside the user's hooks, so that those see the whole state.
        with (
            self._transient.lock,
            self.register_load_state_dict_pre_hook(loading.take),  # type: ignore[arg-type]
            self.register_load_state_dict_post_hook(loading.put, prepend=True),  # type: ignore[arg-type]
        ):
            try:
                super().load_state_dict(state_dict)
            except Exception as error:
                self._name_parameter(error)
                raise

    def __getstate__(self) -> dict[str, Any]:
        kept = "clipping", "buffer_average", "under_zero", "_choices", "_step_supports_amp_scaling"
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "clipping" in state:  # a copy, and not load_state_dict
            # Pickles of release 0.1.0 lack these.
            absent = {"buffer_average": None, "under_zero": False, "_choices": checkpoint.Choices()}
            state = absent | state
            self._forget_plans()
        super().__setstate__(state)
