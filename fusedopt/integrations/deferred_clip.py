"""Moves a framework's clip into the optimizer's own pass."""

from typing import Any


class DeferredClip:
    """Sets a fused optimizer's `max_grad_norm` for the next step, where a framework would clip.

    So a loop that clips in some other way is never clipped twice. An optimizer with a limit of its
    own, as LAMB has, keeps it: two clips in a row equal one by the smaller limit.
    """

    def __init__(self, optimizer: Any) -> None:
        self.limit: float | None = None  # what the framework has asked of the next step
        self._own = self._applied = optimizer.max_grad_norm
        optimizer.register_step_pre_hook(self._apply)

    def _apply(self, optimizer: Any, *_: object) -> None:
        if optimizer.max_grad_norm is not self._applied:  # the user has set it since
            self._own = optimizer.max_grad_norm
        limits = [limit for limit in (self._own, self.limit) if limit is not None]
        # It stays until the next step, since `grad_norm` is None without a limit.
        self._applied = optimizer.max_grad_norm = min(limits, default=None)
        self.limit = None
