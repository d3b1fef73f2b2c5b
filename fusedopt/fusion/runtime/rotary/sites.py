"""What rewritten code calls in place of a rotation's statements."""

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusedopt.fusion.runtime import guards
from fusedopt.fusion.runtime.rotary import lengths
from fusedopt.fusion.runtime.rotary.recipes import Builder, Norm, Recipe
from fusedopt.fusion.runtime.rotary.recording import NoRotation, Recorder, values_in
from fusedopt.fusion.runtime.subclasses import original_class
from fusedopt.nn.core import references
from fusedopt.nn.core.operator import may_use_kernels
from fusedopt.runtime.compat import torch_autograd, torch_dispatch
from fusedopt.runtime.compat.torch_autograd import PLAIN_TYPES
from fusedopt.runtime.compat.torch_modules import no_global_hooks

MOST_RECIPES = 4096  # for each site: every sequence length of a long context
_DEFAULT_EPS = torch.finfo(torch.float32).eps  # of `nn.RMSNorm`, also for 16-bit input
_UNKNOWN = object()
_CONSTANTS = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size}


@guards.takes_deferred
def is_eager() -> bool:
    """Whether statements may be put off. A compiler fuses them itself."""
    return not is_compiling() and no_global_hooks()


@guards.takes_deferred
def norm_of(style: Any, module: Any) -> Norm:
    """A norm module that computes in this `RowNormStyle`, as it is now."""
    weight, eps = getattr(module, style.weight), getattr(module, style.eps)
    if style.decomposed:
        shape = None if weight is None else weight.shape
    else:
        shape = module.normalized_shape
    width = None if shape is None else shape[0] if len(shape) == 1 else 0
    kind, bias = ("layer", module.bias) if style.centered else ("rms", None)
    eps = _DEFAULT_EPS if eps is None else float(eps)
    return Norm(module, weight, bias, eps, kind, float(style.offset), width)


def settings(methods: Sequence[tuple[str, Any]], names: Sequence[str], *values: Any) -> Any:
    """What stands in for `self` in a site's statements: some of its methods and attributes."""
    stand_in = types.SimpleNamespace(**dict(zip(names, values, strict=True)))
    vars(stand_in).update((name, method.__get__(stand_in)) for name, method in methods)
    return stand_in


class _Unusual(Exception):
    """An argument that a recipe cannot stand for, such as a DTensor."""


class _Failed(Exception):
    """The statements raise an error for such arguments."""


def _describe(values: Sequence[Any], tensors: list[Any], layouts: list[Any]) -> tuple[Any, ...]:
    """With the `layouts` that it collects, all that the statements can know of their arguments."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES and not (value.is_nested or value.is_sparse or value.is_conj()):
            tensors.append(value)
            layouts += value.shape, value.stride()
            key += value.dtype, value.device, value.requires_grad
        elif kind in _CONSTANTS:
            key += kind, value
        elif kind is tuple or kind is list:
            key += kind, _describe(value, tensors, layouts)
        else:
            raise _Unusual
    return tuple(key)


def _describe_norm(norm: Norm | None) -> Any:
    return norm and (
        type(norm.module),
        getattr(norm.weight, "dtype", None),
        _learns(norm),
        *norm[4:],
    )


def _learns(norm: Norm) -> bool:
    weight, bias = norm.weight, norm.bias
    return (weight is not None and weight.requires_grad) or (
        bias is not None and bias.requires_grad
    )


class Site:
    """A rotation's statements, as a function of its norms and then the values that they read."""

    def __init__(self, function: Callable[..., Any], reads_lengths: bool) -> None:
        self.function, self.reads_lengths, self.__name__ = function, reads_lengths, "rotation"
        self.recipes: dict[Any, Recipe | None] = {}
        self.shared: dict[Any, lengths.SharedRecipe] = {}
        self.warned = False

    def __call__(self, narrow: tuple[bool, ...], norms: tuple[Norm | None, ...], *args: Any) -> Any:
        """`narrow` says, for each result, that only matrix products read it.

        A norm is None if it has already run.
        """
        slots: list[Any] = []
        layouts: list[Any] = []
        try:
            given = _describe(args, slots, layouts)
        except _Unusual:
            slots = []
        recipe: Any = None
        first = next(filter(may_use_kernels, slots), None)  # a table may be on the CPU
        if first is not None and not _traced():
            autocast, described = references.autocast_dtype(first), map(_describe_norm, norms)
            setting = given, narrow, autocast, torch.is_grad_enabled(), *described
            recipe = self.recipes.get(key := (setting, *layouts), _UNKNOWN)
            if recipe is _UNKNOWN:
                if len(self.recipes) >= MOST_RECIPES:
                    self.recipes, self.shared = {}, {}
                dtypes = [autocast if allowed else None for allowed in narrow]
                learn = functools.partial(self._learn, dtypes, norms, args, len(slots))
                recipe = self.recipes[key] = self._shared_or_new(setting, slots, learn)
        if recipe is None:
            return self.function(*[norm.module if norm else _unchanged for norm in norms], *args)
        slots += norms
        return recipe.run(slots)

    def _shared_or_new(
        self, setting: Any, tensors: Sequence[Tensor], learn: Callable[[], Recipe | None]
    ) -> Recipe | None:
        if self.reads_lengths:
            return learn()
        family, sizes = (setting, lengths.family_of(tensors)), lengths.sizes_of(tensors)
        shared = self.shared.get(family)
        if shared and shared.serves(sizes):
            return shared.recipe
        recipe = learn()
        if shared and shared.recipe == recipe:
            shared.widen(sizes)
        elif recipe:
            self.shared[family] = lengths.SharedRecipe(recipe, [*sizes])
        return recipe

    def _learn(
        self, dtypes: Sequence[Any], norms: Sequence[Norm | None], args: Any, tensors: int
    ) -> Recipe | None:
        try:
            recorder, results = self._record(norms, args)
            empty = any(0 in each.values[0].geometry.shape for each in recorder.memories[:tensors])
            if not (empty or any(value.dtype == torch.float64 for value in values_in(results))):
                return Builder(recorder, tensors, norms).recipe(results, dtypes)
        except NoRotation as reason:
            self._decline(reason)
        except _Failed:
            pass  # the statements raise it again, with the real arguments
        return None

    def _decline(self, reason: NoRotation) -> None:
        """`fuse` has reported this rotation as fused, so the user must hear that it is not."""
        if not self.warned:
            self.warned, code = True, self.function.__code__
            message = f"fusedopt leaves this rotary embedding to PyTorch after all: {reason}"
            warnings.warn_explicit(message, UserWarning, code.co_filename, code.co_firstlineno)

    def _record(self, norms: Sequence[Norm | None], args: Any) -> tuple[Recorder, Any]:
        """Run the statements on copies, which have a memory each and may be written to."""
        recorder, learns = Recorder(), torch.is_grad_enabled()

        def stand_in(like: Tensor) -> Tensor:
            # It has the real values, since they may become indices.
            shape, strides = like.shape, like.stride()
            span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            memory = like.detach().as_strided([span if like.numel() else 0], [1]).clone()
            tensor = memory.as_strided(shape, strides)
            recorder.add(tensor, None, len(recorder.memories), learns and like.requires_grad)
            return tensor

        def recorded(number: int, norm: Norm | None) -> Callable[[Tensor], Tensor]:
            if norm is None:
                return _unchanged
            forward = functools.partial(original_class(norm.module).forward, norm.module)
            return functools.partial(recorder.norm, number, forward, learns and _learns(norm))

        # In inference mode, a dispatch mode would see `reshape` and the like undecomposed.
        with torch_dispatch.without_modes(), torch.inference_mode(False), torch.no_grad():
            args = _replaced(args, stand_in)
            try:
                with recorder:
                    results = self.function(*(recorded(*pair) for pair in enumerate(norms)), *args)
            except (NoRotation, torch.OutOfMemoryError):
                raise
            except Exception as error:
                raise _Failed from error
        return recorder, recorder.values_of(results)


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """The arguments with other tensors, in the order in which `_describe` meets them."""
    if type(value) in (tuple, list):
        return type(value)([_replaced(part, replace) for part in value])
    return replace(value) if isinstance(value, Tensor) else value


def _unchanged(x: Any) -> Any:
    return x


def _traced() -> bool:
    return torch_autograd.transforming() or torch.jit.is_tracing()
