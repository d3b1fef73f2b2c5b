"""Gives transformers' Trainer, and its subclasses in TRL, a fused optimizer.

The trainer builds torch's AdamW as it always does, at the time and on the model that it chooses.
That holds no state yet, and ours takes over its groups and settings. So whatever a subclass does
to the groups carries over.

Trainer has no public way to replace its clip, and with `max_grad_norm=0` it still scales every
gradient to get a norm for its log. So two private methods are replaced on the instance.
"""

import ast
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fusedopt.integrations import wrappers
from fusedopt.integrations.chosen_class import ChosenClass
from fusedopt.integrations.deferred_clip import DeferredClip
from fusedopt.integrations.parallelism import imported
from fusedopt.runtime import fallback

_CLIP, _NORM = "_clip_grad_norm", "_get_grad_norm"


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.capitalize())  # "true" too
    except (ValueError, SyntaxError):
        return text


def _optim_args(text: str | None) -> dict[str, Any]:
    """Trainer's `optim_args`, such as "momentum=0.9, nesterov=true"."""
    pairs = [pair.partition("=") for pair in (text or "").replace(" ", "").split(",") if pair]
    if not all(name and value for name, _, value in pairs):
        raise ValueError(f"optim_args must look like 'name=value, name=value', but is {text!r}")
    return {name: _literal(value) for name, _, value in pairs}


@contextlib.contextmanager
def _overridden(arguments: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(arguments, name) for name in values}
    vars(arguments).update(values)
    try:
        yield
    finally:
        vars(arguments).update(before)


def _groups(template: torch.optim.Optimizer) -> list[dict[str, Any]]:
    """The template's groups as the trainer wrote them, before its defaults were filled in."""
    filled = {k: v for k, v in template.defaults.items() if k != "weight_decay"}
    return [
        {k: v for k, v in group.items() if k not in filled or v != filled[k]}
        for group in template.param_groups
    ]


def _settings(chosen: ChosenClass, adamw: Mapping[str, Any], fused: bool) -> dict[str, Any]:
    """Those of AdamW's settings that mean the same to the chosen class.

    As in Trainer, `adam_epsilon` is not for RMSprop's or Adagrad's `eps`.
    """
    betas = chosen.keywords.get("betas")
    two_betas = len(betas) == 2 if isinstance(betas, tuple | list) else betas is not None
    names = ("lr", "betas", "eps") if two_betas or chosen.is_hybrid else ("lr",)
    settings = {name: adamw[name] for name in names if name in adamw}
    settings = chosen.renamed(settings | ({"fused": True} if fused else {}))
    return {name: value for name, value in settings.items() if name in chosen.keywords}


class _Hooks:
    """The methods that stand in for one trainer's. It can be pickled with the trainer."""

    def __init__(self, trainer: Any, chosen: ChosenClass, options: Mapping[str, Any]) -> None:
        self.trainer, self.chosen, self.given = trainer, chosen, options
        self.clip: DeferredClip | None = None
        self.optimizer: Any = None
        self.has_own_limit = False
        self.norm: Tensor | None = None

    def _template(self, weight_decay: float, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        """The optimizer that the trainer makes for torch's AdamW."""
        trainer = self.trainer
        adamw = type(trainer.args.optim)("adamw_torch")
        try:
            with _overridden(trainer.args, optim=adamw, weight_decay=weight_decay):
                type(trainer).create_optimizer(trainer, *args, **kwargs)
            template = trainer.optimizer
        finally:
            trainer.optimizer = None  # after an error, another call must not train with torch's
        if not type(template).__module__.startswith("torch.optim."):
            raise TypeError(
                f"{type(trainer).__name__} makes a {type(template).__name__} in its own way, "
                "which fusedopt cannot replace"
            )
        return template

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Its one argument, if it has any, is the model after FSDP1 has wrapped it."""
        trainer, arguments = self.trainer, self.trainer.args
        if trainer.optimizer is not None:  # a later call of `train`
            return trainer.optimizer
        options = _optim_args(arguments.optim_args) | dict(self.given)
        decay = options.get("weight_decay", arguments.weight_decay)
        template = self._template(decay, *args, **kwargs)
        settings = _settings(self.chosen, template.defaults, arguments.optim == "adamw_torch_fused")
        model = next((m for m in (*args, *kwargs.values()) if m is not None), trainer.model)
        optimizer = self.chosen.make(_groups(template), model, settings | options)
        if trainer.accelerator.is_fsdp2:
            optimizer.state.clear()  # Adagrad's is of the parameters that FSDP2 will now replace
        self.optimizer = trainer.optimizer = optimizer
        self.has_own_limit = options.get("max_grad_norm") is not None
        self.clip = DeferredClip(optimizer)
        optimizer.register_step_post_hook(self._report_norm)
        return optimizer

    def _can_defer(self) -> bool:
        """DeepSpeed clips in its engine, and only FSDP1 and XLA know their own shards."""
        accelerator, optimizer = self.trainer.accelerator, self.optimizer
        engine = accelerator.distributed_type.value
        return (
            (engine == "NO" or engine.startswith("MULTI_") or accelerator.is_fsdp2)
            and optimizer is not None
            and wrappers.wrapped(self.trainer.optimizer, type(optimizer)) is optimizer
        )

    def _defer(self, limit: float) -> Tensor:
        """Have the next step clip. Trainer reads the norm after it, so the step fills it in."""
        assert self.clip is not None
        # Under fp16 the scaler makes this pass in any case. Callbacks expect it to be done by now.
        self.trainer.accelerator.unscale_gradients()
        self.clip.limit = math.inf if self.has_own_limit else limit
        # It stays infinite if the scaler finds an overflow and takes no step.
        self.norm = torch.full((), math.inf, dtype=torch.float32, device=self.trainer.args.device)
        return self.norm

    def _report_norm(self, optimizer: Any, *_: object) -> None:
        if self.norm is not None:
            self.norm.copy_(optimizer.grad_norm)
            self.norm = None

    def clip_grad_norm(self, model: nn.Module) -> Any:
        if self._can_defer():
            return self._defer(self.trainer.args.max_grad_norm)
        return getattr(type(self.trainer), _CLIP)(self.trainer, model)

    def get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self._can_defer():
            return self._defer(math.inf)
        return getattr(type(self.trainer), _NORM)(self.trainer, model, grad_norm=grad_norm)


def _check(trainer: Any) -> None:
    if not isinstance(trainer, imported("transformers.trainer", "Trainer")):
        raise TypeError(f"trainer must be a transformers.Trainer, not {type(trainer).__name__}")
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        raise ValueError(
            "this trainer already has an optimizer. Leave out `optimizers` and "
            "`optimizer_cls_and_kwargs`, and call set_trainer_optimizer before it trains."
        )
    plugin = trainer.accelerator.state.deepspeed_plugin if trainer.is_deepspeed_enabled else None
    if plugin and "optimizer" in plugin.deepspeed_config:
        raise ValueError(
            'DeepSpeed would use its own optimizer. Remove "optimizer" from its config.'
        )


def install(
    trainer: Any, chosen: ChosenClass, options: Mapping[str, Any], trainer_clips: bool
) -> None:
    """Have the trainer make optimizers of the chosen class, and leave the clip to them."""
    _check(trainer)
    hooks = _Hooks(trainer, chosen, options)
    trainer.create_optimizer = hooks.create_optimizer
    for name in (_CLIP, _NORM):
        vars(trainer).pop(name, None)  # of an earlier call
    try:
        methods = [getattr(type(trainer), name) for name in (_CLIP, _NORM)]
    except AttributeError as error:
        return fallback.note("this Trainer's private methods, to clip within the step", error)
    # A subclass with a clip of its own keeps it.
    if not trainer_clips and all(m.__module__ == "transformers.trainer" for m in methods):
        vars(trainer).update({_CLIP: hooks.clip_grad_norm, _NORM: hooks.get_grad_norm})
