"""The accuracy of a fused model's predictions, for a caller that gets no logits."""

from typing import Any

from torch import Tensor

ACTIVE: list["TokenAccuracy"] = []  # no context variable, which Dynamo could not trace


class TokenAccuracy:
    r"""Counts how often a fused model's logits have their largest value at the label.

    .. math::
        \mathrm{accuracy} = \frac{\#\{i : \arg\max_c x_{i,c} = t_i\}}{\#\{i : t_i \text{ counts}\}}

    While it is entered, each cross-entropy with class indices in a model that
    :func:`~fusedopt.fuse` has changed adds to its counts, on any thread. The loss's kernel does the
    counting, so it needs no logits and does not wait for the GPU. Enter it again to add more.

    Attributes:
        correct (Tensor | None): The number of right predictions so far, on the loss's device.
        total (Tensor | None): The number of labels so far, without the ignored ones.

    Example:
        >>> import torch
        >>> import fusedopt
        >>> criterion = torch.nn.CrossEntropyLoss()  # or a language model
        >>> report = fusedopt.fuse(criterion)
        >>> with fusedopt.TokenAccuracy() as accuracy:
        ...     loss = criterion(torch.eye(4), torch.tensor([0, 1, 2, 0]))
        >>> accuracy.compute()
        tensor(0.7500)
    """

    def __init__(self) -> None:
        self.correct: Tensor | None = None
        self.total: Tensor | None = None

    def __enter__(self) -> "TokenAccuracy":
        ACTIVE.append(self)
        return self

    def __exit__(self, *error: Any) -> None:
        ACTIVE.remove(self)

    def compute(self) -> Tensor:
        """The fraction of right predictions.

        Returns:
            A 0-d tensor on the loss's device. It is NaN if every label was ignored.

        Raises:
            RuntimeError: If no loss has been counted.
        """
        if self.correct is None or self.total is None:
            raise RuntimeError(
                "no loss was counted: call a fused model with labels inside the `with` block, and "
                "see that the report of `fusedopt.fuse` names its cross_entropy"
            )
        return self.correct / self.total


def is_counting() -> bool:
    return len(ACTIVE) > 0


def count(accuracy: Tensor, counted: Tensor, is_mean: bool) -> None:
    """Add what a loss gave with `return_accuracy`. `counted` says which labels were not ignored."""
    total = counted.sum()
    correct = (accuracy * total).nan_to_num(0).round() if is_mean else accuracy.sum()
    for each in ACTIVE:
        each.correct, each.total = _plus(each.correct, correct.long()), _plus(each.total, total)


def _plus(so_far: Tensor | None, more: Tensor) -> Tensor:
    return more if so_far is None else so_far + more.to(so_far.device)
