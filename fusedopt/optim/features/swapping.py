"""Context managers that change the weights for a while, and restore them bit for bit."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedopt.integrations import parallelism
from fusedopt.optim.state import sharding
from fusedopt.runtime.compat import torch_distributed, torch_optim

_borrowed: list[tuple[set[Tensor], str]] = []


def refuse_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Raise if restoring some weights would undo a step of this optimizer."""
    for params, context in _borrowed:
        if any(not params.isdisjoint(group["params"]) for group in optimizer.param_groups):
            raise RuntimeError(f"a step inside `with {context}` would be lost. Step after it.")


def _drop_copies(params: Sequence[Tensor], model: nn.Module | None, context: str) -> list[Tensor]:
    """Make the next forward pass read these weights, and no cast or gathered copy of them."""
    if any(map(parallelism.is_hidden_shard, params)):
        wrapper = parallelism.imported("torch.distributed.fsdp", "FullyShardedDataParallel")
        if model is None or not isinstance(torch_optim.uncompiled(model), wrapper):
            raise RuntimeError(
                f"{context} cannot reach the gathered copies that FSDP1 and DeepSpeed keep of "
                "these weights. Under FSDP1, pass the wrapped model in place of its parameters."
            )
        torch_distributed.reshard_fsdp1(model)
    torch.clear_autocast_cache()
    return sharding.resharded(params)


@contextlib.contextmanager
def borrowed(
    params: Iterable[Tensor], model: nn.Module | None, context: str
) -> Iterator[list[Tensor]]:
    """Yield the distinct parameters, to be overwritten at once. No optimizer may step on them."""
    weights = list(dict.fromkeys(_drop_copies(list(params), model, context)))
    originals = [weight.detach().clone() for weight in weights]
    entry = set(weights), context
    _borrowed.append(entry)
    try:
        with register_optimizer_step_pre_hook(refuse_step):
            yield weights
    finally:
        _borrowed[:] = [other for other in _borrowed if other is not entry]
        try:
            _drop_copies(weights, model, context)
        finally:
            with torch.no_grad():
                for weight, original in zip(weights, originals, strict=True):
                    weight.copy_(original)


@contextlib.contextmanager
def weight_noise(
    params: nn.Module | Iterable[Tensor], std: float, *, generator: torch.Generator | None = None
) -> Iterator[None]:
    r"""Add Gaussian noise to the weights for the length of a ``with`` block.

    .. math::

        \tilde w = w + \mathrm{std} \cdot z, \qquad z \sim \mathcal{N}(0, 1)

    Run the forward and backward pass inside, and step after it. The weights return bit for bit,
    also after an exception. A step inside would be lost, so it raises.

    Args:
        params: A model, or some of its parameters.
        std: The noise's standard deviation.
        generator: Draws the noise; torch's default generator if None.

    Example:
        >>> import torch, fusedopt
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = fusedopt.AdamW(model)
        >>> with fusedopt.weight_noise(model, std=0.01):
        ...     model(torch.ones(4)).sum().backward()
        >>> optimizer.step()

    References:
        Graves, "Practical Variational Inference for Neural Networks" (2011).
    """
    if not 0 <= std < float("inf"):
        raise ValueError(f"Invalid std value: {std}")
    model = params if isinstance(params, nn.Module) else None
    given = params.parameters() if isinstance(params, nn.Module) else params
    given = [given] if isinstance(given, Tensor) else given
    numbers = (p for p in given if p.is_floating_point() or p.is_complex())  # not quantized codes
    with borrowed(numbers, model, "weight_noise()") as weights:
        with torch.no_grad():
            for weight in weights:
                weight.add_(torch.empty_like(weight).normal_(std=std, generator=generator))
        yield
