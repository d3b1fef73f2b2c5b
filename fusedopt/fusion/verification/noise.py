"""Measures what rounding can do to a step, by rounding each operator's results a little worse.

This is Monte Carlo arithmetic. Unlike a run in float64, it works for any model on any device, and
draws the same dropout masks. It also shows where rounding tips a ReLU or the choice of an expert.
"""

import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedopt.runtime.compat import torch_dispatch

# Operators that only move or select elements must stay exact, since code may compare their results.
_ROUNDS = re.compile(
    r"mm$|conv|attention|norm|softmax|loss|gelu|silu|tanh|sigmoid|swish|softplus|mish|avg_pool"
    r"|^(add|sub|rsub|mul|div|addcmul|pow|sqrt|rsqrt|exp|log|erf|sum|mean|var|var_mean)_?$"
)


def amplitude(dtype: torch.dtype) -> float:
    """The largest relative error that an operator is allowed.

    A 16-bit result is computed in fp32 and rounded once. An fp32 result also has the errors of a
    sum's order and of approximate instructions, which are a few units in the last place.
    """
    return torch.finfo(dtype).eps * (1 if dtype.itemsize < 4 else 16)


class Noise(torch_dispatch.DispatchMode):
    """Runs 2n and 2n + 1 have opposite noise, so one of them tips whatever is close to a step."""

    def __init__(self, run: int, leaves: Iterable[Tensor]) -> None:
        super().__init__()
        self.seed, self.sign = run // 2, (-1) ** run
        self.generators: dict[torch.device, torch.Generator] = {}
        # Masks, positions and the like are computed alike with and without fusing, so only what
        # comes from a weight or from an input that needs a gradient gets noise.
        leaves = [leaf for leaf in leaves if leaf.layout == torch.strided]
        weights = [t for t in leaves if t.requires_grad or isinstance(t, torch.nn.Parameter)]
        self.inexact = weakref.WeakSet(leaf.untyped_storage() for leaf in weights or leaves)

    def see(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        inputs, name = _floats_in(args, kwargs), torch_dispatch.name_of(operator)
        if any(tensor.untyped_storage() in self.inexact for tensor in inputs):
            for tensor in _floats_in(result):
                self.inexact.add(tensor.untyped_storage())
                narrows = name == "_to_copy" and inputs and tensor.itemsize < inputs[0].itemsize
                if narrows or _ROUNDS.search(name):
                    self._shake(tensor)
        return result

    def _shake(self, tensor: Tensor) -> None:
        if tensor.device not in self.generators:
            self.generators[tensor.device] = torch.Generator(tensor.device).manual_seed(self.seed)
        if tensor.itemsize > 1 and 0 not in tensor.stride():
            wide = torch.promote_types(tensor.dtype, torch.float32)
            noise = torch.empty_like(tensor, dtype=wide)
            noise.uniform_(-1, 1, generator=self.generators[tensor.device])
            shaken = noise.mul_(self.sign * amplitude(tensor.dtype)).add_(1).mul_(tensor)
            # A masked score may be the lowest float, and must stay finite.
            tensor.copy_(shaken.where(shaken.abs() <= torch.finfo(tensor.dtype).max, tensor))


def _floats_in(*trees: Any) -> list[Tensor]:
    tensors = (leaf for leaf in torch_dispatch.leaves(trees) if isinstance(leaf, Tensor))
    return [t for t in tensors if t.is_floating_point() and t.layout == torch.strided]
