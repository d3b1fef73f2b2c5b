"""Muon for the hidden matrices, and AdamW for the rest of the model, in one optimizer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from fusedopt.optim import options, rules
from fusedopt.optim.base import FusedOptimizer, Params
from fusedopt.optim.docstrings import with_shared_arguments
from fusedopt.optim.features import hidden_layers
from fusedopt.optim.features.hidden_layers import Role
from fusedopt.optim.features.replicas import Replicas
from fusedopt.optim.options import Group, Rounding
from fusedopt.optim.state.validation import MisfitError
from fusedopt.runtime.compat import torch_optim

_MUON_KEYS = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps")
_ADAMW_KEYS = ("lr", "betas", "eps", "weight_decay")


def _uses_muon(group: Group) -> bool:
    return bool(group.get("use_muon", True))


def _split(group: Group, roles: Mapping[Tensor, Role | None]) -> list[dict[str, Any]]:
    """A group as up to three: Muon's matrices, its 3-d filters, and what AdamW takes."""
    matrices, filters, others = parts = [], [], []  # type: ignore[var-annotated]
    for entry in group["params"]:
        param = entry[1] if isinstance(entry, tuple) else entry  # torch takes named parameters too
        if not isinstance(param, Tensor):
            return [dict(group)]  # for torch to refuse
        role = roles.get(param, Role.MATRIX if param.dim() > 1 else None)
        if role is None and "use_muon" not in group:
            others.append(entry)
        elif role is Role.FILTER and param.dim() == 3 and group.get("flatten") is None:
            filters.append(entry)
        else:
            matrices.append(entry)
    shared = {key: value for key, value in group.items() if key != "eps"}  # this one is Muon's
    settings = group, {**group, "flatten": True}, shared | {"use_muon": False}
    groups = [{**keys, "params": part} for keys, part in zip(settings, parts, strict=True) if part]
    return groups or [dict(group)]


@with_shared_arguments
class Muon(FusedOptimizer, torch.optim.Muon):
    r"""Step by the orthogonalized momentum. A drop-in for ``torch.optim.Muon``.

    .. math::

        m &\leftarrow \mu m + (1 - \mu) \, g \\
        w &\leftarrow (1 - \mathrm{lr} \cdot \lambda) \, w
            - \mathrm{lr} \cdot s \cdot \mathrm{orthogonalize}(\mu m + (1 - \mu) \, g)

    Here :math:`w` is a matrix of weights and :math:`g` its gradient. See
    :func:`fusedopt.ops.orthogonalize` for the iteration.

    A group with ``"use_muon": False`` is updated by :class:`AdamW`, and takes its keys. Given the
    model, the optimizer splits each group that lacks this key: hidden matrices and convolution
    filters go to Muon, and embeddings, the output head and vectors to AdamW.

    A tensor of three dimensions is a stack of matrices, and one of more is a filter, whose first
    dimension has the rows. A group's ``"flatten": True`` makes all its tensors filters, and
    ``False`` makes them stacks.

    Args:
        <params>
        weight_decay: :math:`\lambda`. It is always decoupled.
        momentum: The decay :math:`\mu` of the running mean.
        nesterov: If False, orthogonalize :math:`m` itself.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration.
        eps: The least norm by which the iteration divides a matrix.
        ns_steps: How many times the iteration runs.
        adjust_lr_fn: Chooses :math:`s` for a matrix of :math:`r` rows and :math:`c` columns. None
            or ``"original"`` is :math:`\sqrt{\max(1, r / c)}`. ``"match_rms_adamw"`` is
            :math:`0.2 \sqrt{\max(r, c)}`, with which AdamW's ``lr`` suits Muon.
            ``"spectral_unclamped"``, if torch has it, is :math:`\sqrt{r / c}`.
        adamw_lr: The default ``lr`` of AdamW's groups. None means ``lr``.
        adamw_betas: Their default ``betas``.
        adamw_eps: Their default ``eps``.
        adamw_weight_decay: Their default ``weight_decay``. None means ``weight_decay``.
        split_across_replicas: Under ``DistributedDataParallel``, let each rank orthogonalize some
            of the matrices and send the others its results. Each step then waits to see that the
            ranks hold the same matrices. ``"unchecked"`` waits for nothing and also divides the
            work in a CUDA graph, but all ranks must take every step, with the same gradients and
            state. Turn it off if the links between the ranks are slow.
        <options>
        <last options>

    Example:
        >>> import torch, fusedopt
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 50))
        >>> optimizer = fusedopt.Muon(model, lr=0.02, adamw_lr=3e-4)
        >>> model(torch.arange(4)).sum().backward()
        >>> optimizer.step()
        >>> [(entry.rule, entry.tensors) for entry in optimizer.explain()]
        [('Muon', 1), ('AdamW', 4)]

    References:
        Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024). Liu et al.,
        "Muon is Scalable for LLM Training" (2025).
    """

    _fused_rule = rules.MUON
    _optional_keys = ("use_muon", "flatten", "maximize", "amsgrad")
    _pickled = (*FusedOptimizer._pickled, "_adamw_defaults", "_split_across_replicas")

    @options.marks_omitted
    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr: float | Tensor | None = None,
        adamw_betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float | None = None,
        split_across_replicas: bool | Literal["unchecked"] = True,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        cautious_weight_decay: bool = False,
        model: nn.Module | None = None,
        max_grad_norm: float | None = None,
        process_group: Any = None,
        l1_decay: float = 0,
        l1_proximal: bool = False,
        max_weight_norm: float | None = None,
        ema_decay: float | None = None,
        rounding: Rounding = "stochastic",
        master_weights: bool = False,
        state_dtype: torch.dtype | str | None = None,
        eps_inside_sqrt: bool = False,
        **newer_torch_options: Any,
    ) -> None:
        arguments = options.given_arguments(locals())
        given = {name: arguments.pop(f"adamw_{name}") for name in _ADAMW_KEYS}
        self._adamw_defaults = {name: value for name, value in given.items() if value is not None}
        options.check_rule(self._adamw_defaults, prefix="adamw_")
        self._split_across_replicas = arguments.pop("split_across_replicas")
        if split_across_replicas not in (True, False, None, "unchecked"):
            raise ValueError(
                f"Invalid split_across_replicas value: {split_across_replicas!r}. It must be True, "
                "False or 'unchecked'."
            )
        super().__init__(**arguments)
        self._find_replicas()

    def _construct(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        """torch's constructor refuses all but matrices, so it only makes the defaults."""
        maximize = kwargs.pop("maximize")
        torch.optim.Muon.__init__(self, [{"params": []}], *args, **kwargs)
        defaults = self.defaults | ({"maximize": True} if maximize else {})
        torch.optim.Optimizer.__init__(self, params, defaults)
        vars(self).pop("_roles", None)

    def _find_replicas(self) -> None:
        several = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if several and self._split_across_replicas and not self._under_zero:
            self._replicas = Replicas(checks=self._split_across_replicas != "unchecked")

    @functools.cached_property
    def _roles(self) -> Mapping[Tensor, Role | None]:
        """Kept only while groups are being added, since the model may change."""
        return {} if self._model is None else hidden_layers.roles(self._model)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with options of their own. With a model, the group may be split.

        Args:
            param_group: A dict with ``"params"``, and any option but ``model``, ``max_grad_norm``
                and ``process_group``. With ``"use_muon": False`` its options are AdamW's.

        Example:
            >>> import torch, fusedopt
            >>> layer = torch.nn.Linear(4, 2)
            >>> optimizer = fusedopt.Muon([layer.weight], lr=0.02)
            >>> optimizer.add_param_group({"params": [layer.bias], "use_muon": False, "lr": 3e-4})
        """
        count = len(self.param_groups)
        try:
            for group in self._parts(param_group):
                if isinstance(group, dict) and not _uses_muon(group):
                    group.update({"amsgrad": False, **self._adamw_defaults, **group})
                super().add_param_group(group)
            for group in self.param_groups[count:]:
                for param in group["params"]:
                    self._check_parameter(group, param)
        except Exception as error:
            self._name_parameter(error)
            del self.param_groups[count:]
            raise
        finally:
            if not self._constructing:
                vars(self).pop("_roles", None)

    def _parts(self, group: Any) -> Sequence[Any]:
        if self._model is None or not isinstance(group, dict) or not _uses_muon(group):
            return [group]
        if isinstance(params := group["params"], set):
            return [group]  # for torch to refuse
        listed = [params] if isinstance(params, Tensor) else list(params)
        return _split({**group, "params": listed}, self._roles)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        own = {}
        for key in _MUON_KEYS if _uses_muon(group) else _ADAMW_KEYS:
            if key not in group:
                raise ValueError(f"a group that {self._rule_name(group)} updates needs {key!r}")
            own[key] = group[key]
        options.check_rule(own)
        if group.get("adjust_lr_fn") not in (None, *rules.LR_ADJUSTMENTS):
            raise ValueError(
                f"Invalid adjust_lr_fn value: {group['adjust_lr_fn']!r}. It must be None or one "
                f"of {', '.join(map(repr, rules.LR_ADJUSTMENTS))}."
            )

    def _check_saved_group(self, saved: Group, live: Group) -> None:
        # A group of torch's AdamW has neither key, and may load into one that AdamW updates.
        has_rule = "use_muon" in saved or "ns_steps" in saved
        if has_rule and _uses_muon(saved) != _uses_muon(live):
            raise ValueError(
                f"this checkpoint has a group of {self._rule_name(saved)}'s where the optimizer "
                f"has one of {self._rule_name(live)}'s. Give it the groups of the run that saved."
            )

    def _check_parameter(self, group: Group, param: Tensor) -> None:
        if not _uses_muon(group):
            return
        remedy = 'Put it in a group with "use_muon": False, or give Muon the model to split.'
        if param.is_complex():
            raise MisfitError(f"Muon does not support complex parameters. {remedy}")
        if param.layout is not torch.strided:
            raise MisfitError("Muon does not support sparse parameters")
        if param.dim() < 2:
            raise MisfitError(
                "Muon only supports 2D parameters, stacks of them and filters, and this one has "
                f"size {tuple(param.shape)}. {remedy}"
            )

    def _rule_name(self, group: Group) -> str:
        return "Muon" if _uses_muon(group) else "AdamW"

    @torch_optim.never_compiled
    def _update(self) -> None:
        for group in self.param_groups:
            # OneCycleLR and CyclicLR choose one key for all groups, and cycle Adam's first beta.
            if "max_momentum" in group and "momentum" in group and not _uses_muon(group):
                group["betas"] = group["momentum"], group["betas"][1]
        if self._replicas is None:
            self._find_replicas()  # for later steps, if the ranks have started since
            return super()._update()
        with self._stepper.lock:
            self._replicas.begin_step(self.param_groups, self.state)
            try:
                super()._update()
            finally:
                self._replicas.end_step()

    def _step_with_torch(self, groups: Sequence[Group], torch_class: Any = None) -> None:
        matrices = [group for group in groups if _uses_muon(group)]
        for group in matrices:
            if group.get("maximize") or any(param.dim() != 2 for param in group["params"]):
                raise RuntimeError(
                    "only torch's own code can update a tensor subclass, and its Muon has neither "
                    "`maximize` nor stacks and filters"
                )
        implied = {"maximize": False, "differentiable": False, "decoupled_weight_decay": True}
        others = [{**implied, **group} for group in groups if not _uses_muon(group)]
        super()._step_with_torch(matrices)
        super()._step_with_torch(others, torch.optim.AdamW)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_split_across_replicas" in state:  # a copy, and not load_state_dict
            self._find_replicas()
