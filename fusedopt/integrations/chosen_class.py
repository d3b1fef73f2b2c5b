"""A fused optimizer's class, as a framework that knows only AdamW's settings must call it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class ChosenClass:
    """The class that a user has chosen, and the defaults of all keywords that it takes."""

    cls: type
    keywords: Mapping[str, Any]

    @property
    def is_hybrid(self) -> bool:
        """Whether it leaves some parameters to AdamW, as Muon does."""
        return "adamw_betas" in self.keywords

    def renamed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The settings, with Adam's own going to the AdamW within a hybrid."""
        adams = ("betas", "eps") if self.is_hybrid else ()
        return {f"adamw_{k}" if k in adams else k: v for k, v in settings.items()}

    def make(self, groups: Any, model: nn.Module | None, options: Mapping[str, Any]) -> Any:
        """With the model it averages buffers, names parameters in errors, and splits for Muon."""
        given = {"model": model} if "model" in self.keywords else {}
        optimizer = self.cls(groups, **given | dict(options))
        # It is only a default, and a framework gives each group a decay. Its no-decay group stays.
        if (decay := options.get("adamw_weight_decay")) is not None:
            for group in optimizer.param_groups:
                if not group.get("use_muon", True) and group["weight_decay"]:
                    group["weight_decay"] = decay
        return optimizer
