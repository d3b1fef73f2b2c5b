"""Context managers that change the weights for a while, and restore them bit for bit."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

_borrowed: list[tuple[set[Tensor], str]] = []


def refuse_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Raise if restoring some weights would undo a step of this optimizer."""
    for params, context in _borrowed:
        if any(not params.isdisjoint(group["params"]) for group in optimizer.param_groups):
            raise RuntimeError(f"a step inside `with {context}` would be lost. Step after it.")


@contextlib.contextmanager
def borrowed(params: Iterable[Tensor], context: str) -> Iterator[list[Tensor]]:
    """Yield the distinct parameters, free to be overwritten. No optimizer may step on them."""
    originals = {param: param.detach().clone() for param in dict.fromkeys(params)}
    entry = set(originals), context
    _borrowed.append(entry)
    try:
        with register_optimizer_step_pre_hook(refuse_step):
            yield list(originals)
    finally:
        _borrowed[:] = [other for other in _borrowed if other is not entry]
        with torch.no_grad():
            for param, original in originals.items():
                param.copy_(original)


@contextlib.contextmanager
def weight_noise(
    params: Iterable[Tensor], std: float, *, generator: torch.Generator | None = None
) -> Iterator[None]:
    """Add Gaussian noise to the weights for a forward and backward pass, then take it away."""
    if not 0 <= std < float("inf"):
        raise ValueError(f"Invalid std value: {std}")
    given = [params] if isinstance(params, Tensor) else params
    numbers = (p for p in given if p.is_floating_point() or p.is_complex())  # not quantized codes
    with borrowed(numbers, "weight_noise()") as weights:
        with torch.no_grad():
            for weight in weights:
                weight.add_(torch.empty_like(weight).normal_(std=std, generator=generator))
        yield
