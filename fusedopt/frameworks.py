"""One line that gives a training framework any fused optimizer, under the framework's settings."""

import inspect
from typing import Any

from fusedopt import optim
from fusedopt.integrations import timm_factory, transformers_trainer
from fusedopt.integrations.chosen_class import ChosenClass
from fusedopt.optim.base import FusedOptimizer


def _built_in() -> dict[str, type[FusedOptimizer]]:
    return {name: getattr(optim, name) for name in optim.__all__ if name != "Optimizer"}


def _resolved(optimizer: Any) -> type[FusedOptimizer]:
    """The class that a user means by a class or a name."""
    if isinstance(optimizer, str):
        classes = {name.lower(): cls for name, cls in _built_in().items()}
        if optimizer.lower() not in classes:
            names = ", ".join(_built_in())
            raise ValueError(f"fusedopt has no optimizer {optimizer!r}. It has {names}.")
        return classes[optimizer.lower()]
    if not (isinstance(optimizer, type) and issubclass(optimizer, FusedOptimizer)):
        raise TypeError(f"expected a fusedopt optimizer's class or its name, but got {optimizer!r}")
    if not hasattr(optimizer, "_fused_rule"):
        raise TypeError(f"{optimizer.__name__} needs a static method `rule`")
    return optimizer


def _keywords(cls: type[FusedOptimizer]) -> dict[str, Any]:
    """The keywords that a class takes, also through `**`, with their defaults."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        if base is FusedOptimizer:
            break
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
        found = {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD} | found
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
        if base is optim.Optimizer:
            found = cls._fused_rule.options | found
    return {name: parameter.default for name, parameter in found.items()}


def _chosen(optimizer: Any) -> ChosenClass:
    cls = _resolved(optimizer)
    return ChosenClass(cls, _keywords(cls))


def set_trainer_optimizer(
    trainer: Any,
    optimizer: str | type[FusedOptimizer] = "AdamW",
    *,
    trainer_clips: bool = False,
    **options: Any,
) -> None:
    """Have a ``Trainer`` of transformers or TRL train with a fused optimizer.

    The trainer's arguments still give the learning rate, Adam's betas and epsilon, the weight decay
    with its no-decay group, the schedule and ``max_grad_norm``. The optimizer clips in its own
    step, and the trainer logs that step's norm. Call this before ``train()``.

    Args:
        trainer: A ``transformers.Trainer``, or a subclass, that has no optimizer yet.
        optimizer: A fusedopt class, also one of your own, or a name such as ``"AdamW"``. It takes
            the place of the arguments' ``optim``.
        trainer_clips: Leave the clip to the trainer, for callbacks that read or change the clipped
            gradients. That takes two more passes over them.
        **options: Keywords for the optimizer, such as ``state_dtype="int8"``. They override the
            trainer's arguments, and those in its ``optim_args``.

    Raises:
        ValueError: If the trainer already has an optimizer, or the name is unknown.

    Example:
        >>> import torch, transformers, fusedopt
        >>> arguments = transformers.TrainingArguments("run", learning_rate=3e-4)
        >>> trainer = transformers.Trainer(torch.nn.Linear(4, 2), arguments)
        >>> fusedopt.set_trainer_optimizer(trainer, "AdamW", ema_decay=0.999)
        >>> optimizer = trainer.create_optimizer()  # `train()` calls this
        >>> type(optimizer) is fusedopt.AdamW, optimizer.param_groups[0]["lr"]
        (True, 0.0003)
    """
    transformers_trainer.install(trainer, _chosen(optimizer), options, trainer_clips)


def register_with_timm(*custom: type[FusedOptimizer]) -> None:
    """Make the fused optimizers known to timm's factory, and so to its train script's ``--opt``.

    Each is named ``"fusedopt."`` and then timm's name for it, such as ``"fusedopt.adamw"``, and has
    timm's defaults for that name. timm still makes the groups, for weight decay and layer decay.
    Its clip by the norm, ``--clip-grad``, moves into these optimizers' step, and
    ``optimizer.grad_norm`` is then the norm. Nothing changes for timm's own optimizers.

    Args:
        *custom: Classes of your own. Each gets its class name in lower case, after ``"fusedopt."``.

    Example:
        >>> import timm.optim, torch, fusedopt
        >>> fusedopt.register_with_timm()
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = timm.optim.create_optimizer_v2(model, "fusedopt.adamw", weight_decay=0.05)
        >>> type(optimizer) is fusedopt.AdamW, [g["weight_decay"] for g in optimizer.param_groups]
        (True, [0.0, 0.05])
    """
    timm_factory.register([*map(_chosen, _built_in())], [*map(_chosen, custom)])
