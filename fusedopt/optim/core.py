"""What steps, checkpoints and features need of an optimizer, so that none imports `base.py`."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusedopt.optim import naming, options
from fusedopt.optim.features.buffers import BufferAverage, NormsNearby
from fusedopt.optim.features.clipping import Clipping
from fusedopt.optim.features.replicas import Replicas
from fusedopt.optim.options import Group
from fusedopt.optim.rule import Rule
from fusedopt.optim.state import layouts, validation

# Beside a rule's own options and ours, a step reads these of torch's. `foreach` changes no result.
_ALWAYS_READ = ("params", "weight_decay", "maximize", "differentiable", "foreach")


class OptimizerCore(torch.optim.Optimizer):
    """The members that all of `fusedopt.optim` shares. Their underscores hide them from users."""

    _fused_rule: ClassVar[Rule]
    _takes_sparse_gradients: ClassVar[bool] = False
    _makes_state_early: ClassVar[bool] = False  # in the constructor, as torch's Adagrad does
    _optional_keys: ClassVar[tuple[str, ...]] = ()  # a group keeps these if a checkpoint lacks them
    _clipping: Clipping
    _buffer_average: BufferAverage | None  # None unless the model was given
    _norms_nearby: NormsNearby
    _under_zero: bool  # whether a ZeRO wrapper made it, for one rank's parameters
    _replicas: Replicas | None = None  # the ranks that may share a rule's orthogonalizations

    @classmethod
    @functools.cache
    def _torch_class(cls) -> Any:
        """The class in torch.optim that this one stands in for, or None for a custom rule."""
        bases = (base for base in cls.__mro__ if f"{base.__module__}.".startswith("torch.optim."))
        return next((base for base in bases if base is not torch.optim.Optimizer), None)

    @classmethod
    @functools.cache
    def _torch_options(cls) -> frozenset[str]:
        """The options that the torch class has too."""
        return frozenset(options.torch_defaults(cls._torch_class()))

    @classmethod
    @functools.cache
    def _lasting_keys(cls) -> frozenset[str]:
        """All keys that a group keeps if a checkpoint lacks them."""
        ours = options.DEFAULTS.keys() - cls._torch_options() - set(options.CHOICES)
        return frozenset([*ours, *cls._optional_keys])

    @classmethod
    @functools.cache
    def _unread_options(cls) -> Mapping[str, Any]:
        """The options of the torch class that the fused step would ignore, with their defaults."""
        rule = cls._fused_rule
        of_moments = (name for m in rule.moments.values() for name in (m.initial, m.when) if name)
        read = {*_ALWAYS_READ, *options.DEFAULTS, *rule.options, *of_moments}
        defaults = options.torch_defaults(cls._torch_class())
        return {name: default for name, default in defaults.items() if name not in read}

    def _refuse_unread(self, group: Group) -> None:
        """Raise if a group uses one of those."""
        # `differentiable` runs torch's own code.
        if (unread := self._unread_options()) and not group.get("differentiable"):
            options.refuse_unread(group, unread)

    def _check_group(self, group: Group) -> None:
        """Raise if a group's options do not go together. Each new step plan asks again."""
        rule = self._fused_rule.for_group(group)
        if rule.decay_rate and group.get("decoupled_weight_decay") is False:
            raise ValueError(f"{type(self).__name__}'s decay is always decoupled")
        decoupled = rule.decay_rate or rule.applies_decay or group.get("decoupled_weight_decay")
        if group.get("cautious_weight_decay") and not decoupled:
            raise ValueError(
                "cautious_weight_decay masks decoupled decay, and this group's decay is an L2 "
                "penalty. Pass decoupled_weight_decay=True, or use AdamW."
            )
        corrects = "max_lr_snapshot" in rule.options and group.get("corrected_weight_decay")
        if corrects and not group["max_lr_snapshot"] > 0:
            raise ValueError("corrected_weight_decay needs the peak lr in the constructor, not 0")

    def _check_saved_group(self, saved: Group, live: Group) -> None:
        """Raise if a checkpoint's group must not take the place of this one."""

    def _check_parameter(self, group: Group, param: Tensor) -> None:
        """Raise if the group's rule cannot update this parameter."""

    def _first_counts(self) -> Mapping[Tensor, Any]:
        """The step counts from which parameters with no state start, where that is not 0."""
        return {}

    def _rule_name(self, group: Group) -> str:
        """What `explain` calls a group's rule."""
        return type(self).__name__

    @torch.no_grad()
    def _initial_state(self, group: Group, param: Tensor) -> dict[str, Any]:
        """A parameter's state before its first step."""
        rule, settings = self._fused_rule.for_group(group), {**self.defaults, **group}
        if not layouts.has_formats(param):
            return self.state.get(param, {})  # as torch made it
        layout = layouts.storage_for(rule, group, param)
        return validation.completed(
            rule, layout, settings, {}, param, validation.step_device(group, param)
        )

    def _step_with_torch(self, groups: Sequence[Group], torch_class: Any = None) -> None:
        """Run the torch class's own step on these groups and our state, without firing hooks."""
        plain = object.__new__(torch_class or self._torch_class())
        vars(plain).update(vars(self), param_groups=groups)
        inspect.unwrap(type(plain).step)(plain)

    def _name_parameter(self, error: Exception) -> None:
        naming.name_parameter(error, self.param_groups, self._model)

    @property
    def _model(self) -> torch.nn.Module | None:
        return self._buffer_average.model if self._buffer_average else None
