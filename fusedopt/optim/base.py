"""What every fused optimizer has in common, ahead of its torch.optim class."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fusedopt.integrations import parallelism, wrappers
from fusedopt.optim import options
from fusedopt.optim.core import OptimizerCore
from fusedopt.optim.features import averaging, buffers
from fusedopt.optim.features.clipping import Clipping
from fusedopt.optim.features.explain import Explanation, explain
from fusedopt.optim.features.in_backward import StepInBackward
from fusedopt.optim.state import checkpoint, layouts, saving, sharding, validation
from fusedopt.optim.state.checkpoint import StateDict
from fusedopt.optim.state.loading import Loading
from fusedopt.optim.step.stepper import Stepper
from fusedopt.runtime import cold_start, cuda_driver
from fusedopt.runtime.compat import torch_optim

Params = ParamsT | nn.Module


class FusedOptimizer(OptimizerCore):
    """The methods that every fused optimizer has, beside those of ``torch.optim.Optimizer``."""

    _pickled: ClassVar[tuple[str, ...]] = (
        *("_clipping", "_buffer_average", "_under_zero", "_choices"),
        torch_optim.HANDLES_GRAD_SCALER,
    )
    _constructing = False  # while it holds, `defaults` lacks our options, so groups are not checked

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
        if process_group is not None and not hasattr(process_group, "group_name"):
            raise TypeError(
                "process_group must be a torch.distributed.ProcessGroup that this rank is in, not "
                f"{type(process_group).__name__}. For a DeviceMesh, pass its `get_group()`."
            )
        if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList):
            model = params if model is None else model
            # Unnamed, so that checkpoints are the same as those of `model.parameters()`.
            params = sharding.resharded(list(params.parameters()))
        ours = {
            n: kwargs.pop(n) for n in options.DEFAULTS.keys() - self._torch_options() if n in kwargs
        }
        options.check(ours)
        self._choices = checkpoint.Choices(frozenset(ours.keys() & options.STORAGE))
        ours = options.changed(ours)
        self._refuse_unread(kwargs)
        self._clipping = Clipping(process_group_name=process_group and process_group.group_name)
        self.max_grad_norm = max_grad_norm
        self._buffer_average = None if model is None else buffers.BufferAverage(model)
        self._forget_plans()
        self._constructing = True
        self._construct(params, *args, **kwargs)
        del self._constructing
        self.defaults.update(ours)
        for group in self.param_groups:
            self._admit(group)
        held = [param for group in self.param_groups for param in group["params"]]
        cold_start.begin(held, ["walk"])
        self._under_zero = bool(
            parallelism.calling_zero(held) or parallelism.called_on_a_partition()
        )
        self._fit_buffer_average()
        if ours.get("fused"):
            setattr(self, torch_optim.HANDLES_GRAD_SCALER, True)
        if self._makes_state_early and not self.defaults["differentiable"]:
            for group in self.param_groups:
                for param in group["params"]:
                    self.state[param] = self._initial_state(group, param)

    def _construct(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        """Run the constructor of the torch class, which makes the defaults and the groups."""
        super().__init__(params, *args, **kwargs)

    def _forget_plans(self) -> None:
        self._stepper = Stepper()
        self._in_backward: StepInBackward | None = None
        self._transient = checkpoint.Transient()
        self._norms_nearby = buffers.NormsNearby()
        wrappers.forward_attributes(FusedOptimizer)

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
        self._refuse_unread(merged)
        self._check_group({**self.defaults, **merged})
        used = set(options.changed(merged)) - self._torch_options()
        if self.defaults.get("differentiable") and (used or self._clipping.on):
            name = min(used, default="max_grad_norm")
            raise RuntimeError(f"`{name}` does not support `differentiable`")
        group.update(merged)
        options.stamp(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with options of their own, as in torch.

        Args:
            param_group: A dict with ``"params"``, and any option but ``model``, ``max_grad_norm``
                and ``process_group``.

        Example:
            >>> import torch, fusedopt
            >>> model = torch.nn.Linear(4, 2)
            >>> optimizer = fusedopt.AdamW([model.weight])
            >>> optimizer.add_param_group({"params": [model.bias], "weight_decay": 0})
        """
        if isinstance(param_group, dict) and not self._constructing:
            self._admit(param_group)
        super().add_param_group(param_group)
        if self._buffer_average:
            self._buffer_average.search_again()
        if self._in_backward and self._in_backward._active:
            self._in_backward._hook(param_group["params"])

    @torch_optim.hooked_step
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. It does not wait for the GPU.

        Only :class:`Muon` under ``DistributedDataParallel`` does, to compare the ranks.

        The order is: unscale, clip, negate for ``maximize``, add L2 and L1 to the gradient, the
        rule, decoupled decay, the L1 threshold, rounding, the average.

        Args:
            closure: Computes the loss and its gradients before the update.

        Returns:
            The closure's result, or None.

        Example:
            >>> import torch, fusedopt
            >>> model = torch.nn.Linear(4, 2)
            >>> optimizer = fusedopt.AdamW(model)
            >>> model(torch.ones(4)).sum().backward()
            >>> optimizer.step()
            >>> optimizer.zero_grad()
        """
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
                    return self._step_with_torch(self.param_groups)
                self._stepper.step(self, self.param_groups)
            except Exception as error:
                self._name_parameter(error)
                raise
            if not (plan := self._stepper.plan) or plan.in_graph:  # spares a steady step the call
                self._note_capture()
            if self._buffer_average:
                self._average_buffers()

    @torch_optim.never_compiled
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as in torch. It is safe while another thread steps.

        Args:
            set_to_none: Free the gradients. If False, fill them with zeros.
        """
        if not set_to_none:
            return super().zero_grad(set_to_none)
        if (plan := self._stepper.plan) and plan.module:
            return plan.module.drop_gradients(self.param_groups)
        for group in self.param_groups:
            for param in group["params"]:
                # Hold it until it is unlinked: torch would free it first, without the GIL.
                _unlinked, param.grad = param.grad, None

    def _fit_buffer_average(self) -> None:
        if self._buffer_average and (group := buffers.averaging_group(self.param_groups)):
            self._buffer_average.fit(group)

    def _note_capture(self) -> None:
        self._transient.captured |= torch.cuda.is_initialized() and cuda_driver.capturing()

    @torch.no_grad()
    def _after_backward(self) -> None:
        """What follows the weights' update when `step_in_backward` has made it."""
        torch_optim.mark_stepped(self)
        self._note_capture()
        self._average_buffers()

    def _average_buffers(self) -> None:
        if self._buffer_average and (group := buffers.averaging_group(self.param_groups)):
            # Only the device knows whether the step was skipped.
            stepped = [self._clipping.grad_norm < torch.inf] if self._clipping.on else []
            if isinstance(found_inf := getattr(self, "found_inf", None), Tensor):
                stepped.append(sharding.shard(found_inf).reshape(()) == 0)
            self._buffer_average.update(group, stepped)

    @property
    def max_grad_norm(self) -> float | None:
        """The limit on the 2-norm of all gradients together. It may be changed between steps."""
        return self._clipping.group["max_grad_norm"]

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        options.check({"max_grad_norm": limit})
        if limit is not None and getattr(self, "defaults", {}).get("differentiable"):
            raise RuntimeError("`max_grad_norm` does not support `differentiable`")
        self._clipping.group["max_grad_norm"] = limit

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, on the device. None without a limit."""
        return self._clipping.grad_norm.clone() if self._clipping.on else None

    @property
    def skipped_steps(self) -> Tensor | None:
        """How many steps a non-finite norm has skipped, on the device. None without a limit."""
        return self._clipping.skipped_steps.clone() if self._clipping.on else None

    def explain(self) -> Explanation:
        """Report how the parameters are stored and updated, and what a step costs.

        Returns:
            A tuple with one :class:`~fusedopt.optim.features.explain.Entry` for each set of
            parameters that are updated alike. It prints as a table in MB, followed by clipping,
            averaging and skipped steps. Printing it waits for the GPU if the optimizer clips.

        Example:
            >>> import torch, fusedopt
            >>> optimizer = fusedopt.AdamW(torch.nn.Linear(1000, 1000, bias=False))
            >>> (entry,) = optimizer.explain()
            >>> entry.backend, entry.state_bytes, entry.bytes_per_step
            ('torch', 8000000, 28000000)
        """
        return explain(self)

    def ema_weights(self) -> contextlib.AbstractContextManager[None]:
        r"""Swap the averages of ``ema_decay`` into the model for the length of a ``with`` block.

        Each step moves the average :math:`a` of a weight :math:`w`:

        .. math::

            a \leftarrow \mathrm{ema\_decay} \cdot a + (1 - \mathrm{ema\_decay}) \, w

        An optimizer that was given the model averages its buffers too, and swaps those. The
        model's own values return bit for bit. A step inside the block raises.

        Example:
            >>> import torch, fusedopt
            >>> model = torch.nn.Linear(4, 2)
            >>> optimizer = fusedopt.AdamW(model, ema_decay=0.999)
            >>> model(torch.ones(4)).sum().backward()
            >>> optimizer.step()
            >>> with optimizer.ema_weights():
            ...     predictions = model(torch.ones(4))
        """
        return averaging.swapped_in(self)

    def ema_state_dict(self, model: nn.Module | None = None) -> StateDict:
        """A copy of the model's ``state_dict()`` with the averages of ``ema_decay`` in it.

        Args:
            model: The module to take it from. By default, the one that the optimizer was given.

        Example:
            >>> import torch, fusedopt
            >>> optimizer = fusedopt.AdamW(torch.nn.Linear(4, 2), ema_decay=0.999)
            >>> list(optimizer.ema_state_dict())
            ['weight', 'bias']
        """
        if model is None:
            if self._buffer_average is None:
                raise ValueError("this optimizer was given no model, so ema_state_dict needs one")
            model = self._buffer_average.model
        with self.ema_weights():
            averaging.refuse_another_model(self, model)
            return copy.deepcopy(model.state_dict())

    @torch.no_grad()
    def master_weight(self, param: Tensor) -> Tensor:
        """A copy of a parameter in at least fp32, with the bits that ``master_weights`` keeps.

        Args:
            param: One of this optimizer's parameters.

        Example:
            >>> import torch, fusedopt
            >>> model = torch.nn.Linear(4, 2, dtype=torch.bfloat16)
            >>> fusedopt.AdamW(model, master_weights=True).master_weight(model.bias).dtype
            torch.float32
        """
        groups = (g for g in self.param_groups if any(param is p for p in g["params"]))
        if (group := next(groups, None)) is None:
            raise ValueError("this tensor is not one of the optimizer's parameters")
        entries, weight = validation.unpaired(self.state.get(param, {}), param), param.detach()
        if layouts.has_formats(param):
            format = layouts.storage_for(self._fused_rule.for_group(group), group, param).weight
            if all(column.key in entries for column in format.columns[1:]):
                weight = layouts.decoded(format, entries, param)
        return weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)

    def step_in_backward(self, bucket_bytes: int = 2**25) -> StepInBackward:
        """From now on, update parameters during ``backward()`` and free their gradients.

        Do not call ``step()`` meanwhile. It raises with ``max_grad_norm``, DDP, FSDP1 and a
        ``GradScaler``, all of which need the gradients before the weights move.

        Args:
            bucket_bytes: How many bytes of gradients gather before they are applied.

        Returns:
            The hooks. Their ``remove()``, or the end of a ``with`` block on them, ends this.
            Inside their ``accumulating()``, gradients only add up.

        Example:
            >>> import torch, fusedopt
            >>> model = torch.nn.Linear(4, 2)
            >>> with fusedopt.AdamW(model).step_in_backward():
            ...     model(torch.ones(4)).sum().backward()
            >>> model.weight.grad is None
            True
        """
        if self._in_backward and self._in_backward._active:
            raise RuntimeError("this optimizer already steps in backward")
        self._in_backward = StepInBackward(self, bucket_bytes, self._after_backward)
        return self._in_backward

    @torch_optim.never_compiled
    def state_dict(self) -> StateDict:
        """The state and the groups, as in torch. It loads with ``weights_only=True``.

        Moments stay in their storage format. With default options, ``torch.optim`` can load it.
        """
        # Accelerate, which may be imported after the constructor ran, calls this as it wraps.
        wrappers.forward_attributes(FusedOptimizer, late=True)
        transient = self._transient
        with transient.lock:
            if self._buffer_average:
                self._fit_buffer_average()
            return saving.save(self, super().state_dict, transient)

    def export_state_dict(self) -> StateDict:
        """A checkpoint for the same optimizer in ``torch.optim``, whatever the storage options.

        It decodes 8-bit moments, and leaves out averages, master bits and fusedopt's options.

        Example:
            >>> import torch, fusedopt
            >>> model = torch.nn.Linear(4, 2)
            >>> checkpoint = fusedopt.AdamW(model, state_dtype="int8").export_state_dict()
            >>> torch.optim.AdamW(model.parameters()).load_state_dict(checkpoint)
        """
        return saving.exported(self)

    @torch_optim.never_compiled
    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a checkpoint of any storage mode, or of torch's. On an error nothing changes.

        A storage option that the constructor was given stays, and the state is converted to it.
        One that was not given follows the checkpoint.

        Args:
            state_dict: The result of an optimizer's ``state_dict()``.

        Example:
            >>> import torch, fusedopt
            >>> model = torch.nn.Linear(4, 2)
            >>> optimizer = fusedopt.AdamW(model)
            >>> optimizer.load_state_dict(fusedopt.AdamW(model, state_dtype="int8").state_dict())
            >>> optimizer.param_groups[0]["state_dtype"]
            torch.int8
        """
        with self._transient.lock:
            try:
                loading = Loading(self._choices, self._transient)
                loading.run(self, super().load_state_dict, state_dict)
            except Exception as error:
                self._name_parameter(error)
                raise

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {k: v for k, v in vars(self).items() if k in self._pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "clipping" in state:  # a pickle of release 0.1.0
            state = {"_buffer_average": None, "_under_zero": False, **state}
            state |= {"_clipping": state.pop("clipping"), "_choices": checkpoint.Choices()}
        if "_clipping" in state:  # a copy, and not load_state_dict
            self._forget_plans()
        super().__setstate__(state)
